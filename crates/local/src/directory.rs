//! The directory that holds all of a stack's state.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};

/// Marks a directory as a stack's, and is locked while the stack runs.
const LOCK: &str = "sluice.lock";

/// What `sluice up` writes over or removes.
const OWNED: [&str; 8] = [
    "env", "metrics", "bin", "pids", "logs", "private", "etcd", "postgres",
];

pub(crate) struct Directory {
    root: PathBuf,
    _lock: File,
}

impl Directory {
    /// Takes the directory for this process, and clears what an earlier run may have left.
    pub(crate) fn open(root: &Path) -> Result<Self> {
        let unusable = || format!("cannot use {} as --dir", root.display());
        fs::create_dir_all(root).with_context(unusable)?;
        let root = root.canonicalize().with_context(unusable)?;
        ensure!(
            root.to_str().is_some_and(|text| !text.contains(':')),
            "--dir {} cannot be put on PATH: choose a UTF-8 name with no colon",
            root.display()
        );
        if !root.join(LOCK).exists()
            && let Some(name) = OWNED.iter().find(|name| root.join(name).exists())
        {
            bail!(
                "{} has its own `{name}`, which would be overwritten: choose an empty --dir",
                root.display()
            );
        }
        let lock = File::create(root.join(LOCK)).with_context(unusable)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => bail!(
                "another `sluice up` is running in {}: stop it, or choose another --dir",
                root.display()
            ),
            Err(TryLockError::Error(error)) => return Err(error).with_context(unusable),
        }
        let directory = Self { root, _lock: lock };
        directory.prepare().with_context(unusable)?;
        Ok(directory)
    }

    fn prepare(&self) -> io::Result<()> {
        self.withdraw_env()?;
        for name in ["pids", "bin"] {
            unless_missing(fs::remove_dir_all(self.path(name)))?;
            fs::create_dir(self.path(name))?;
        }
        for name in ["private", "logs"] {
            let mut builder = DirBuilder::new();
            builder
                .recursive(true)
                .mode(0o700)
                .create(self.path(name))?;
        }
        Ok(())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    pub(crate) fn logs(&self) -> PathBuf {
        self.path("logs")
    }

    pub(crate) fn private(&self, name: &str) -> PathBuf {
        self.path("private").join(name)
    }

    /// Writes a file that only this user can read.
    pub(crate) fn write(&self, name: &str, text: impl AsRef<str>) -> Result<PathBuf> {
        let path = self.private(name);
        replace(&path, text.as_ref())?;
        Ok(path)
    }

    pub(crate) fn read(&self, name: &str) -> Result<Option<String>> {
        let path = self.private(name);
        unless_missing(fs::read_to_string(&path))
            .with_context(|| format!("cannot read {}", path.display()))
    }

    /// A private file's text, which is made once and then kept across runs.
    pub(crate) fn keep(&self, name: &str, make: impl FnOnce() -> Result<String>) -> Result<String> {
        if let Some(text) = self.read(name)? {
            return Ok(text);
        }
        let text = make()?;
        let path = self.write(name, &text)?;
        File::open(path)?.sync_all()?;
        Ok(text)
    }

    /// A password or token that is kept across runs.
    pub(crate) fn secret(&self, name: &str) -> Result<String> {
        self.keep(name, || Ok(format!("{:032x}", rand::random::<u128>())))
    }

    /// Puts a program on the `PATH` that `env` exports.
    pub(crate) fn link(&self, name: &str, program: &Path) -> Result<()> {
        symlink(program, self.path("bin").join(name)).with_context(|| format!("cannot link {name}"))
    }

    pub(crate) fn publish_env(&self, variables: &[(&str, String)]) -> Result<()> {
        let mut text = String::new();
        for (name, value) in variables {
            text += &format!("export {name}={}\n", quote(value));
        }
        let bin = quote(&self.path("bin").to_string_lossy());
        text += &format!("export PATH={bin}:\"$PATH\"\n");
        replace(&self.path("env"), &text)
    }

    pub(crate) fn withdraw_env(&self) -> io::Result<()> {
        unless_missing(fs::remove_file(self.path("env")))?;
        unless_missing(fs::remove_file(self.path("metrics"))).map(drop)
    }
}

/// Writes a file of mode 0600, so that readers see all of it or none.
pub(crate) fn replace(path: &Path, text: &str) -> Result<()> {
    let write = || -> Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().context("no parent")?)?;
        file.write_all(text.as_bytes())?;
        file.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub(crate) fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// One word for a POSIX shell.
pub(crate) fn quote(text: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "/._-:@".contains(c);
    if !text.is_empty() && text.chars().all(plain) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// A directory of the user's, as the XDG base directory specification names it.
pub(crate) fn user_directory(variable: &str, under_home: &str) -> Result<PathBuf> {
    let chosen = std::env::var_os(variable).map(PathBuf::from);
    let base = chosen
        .filter(|path| path.is_absolute())
        .or_else(|| Some(std::env::home_dir()?.join(under_home)))
        .with_context(|| format!("there is no home directory: set HOME or {variable}"))?;
    Ok(base.join("sluice"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_with_somebody_elses_files_is_left_alone() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("bin")).unwrap();
        fs::write(root.path().join("bin/mine"), "").unwrap();
        let error = Directory::open(root.path()).err().unwrap();
        assert!(error.to_string().contains("has its own `bin`"), "{error}");
        assert!(root.path().join("bin/mine").exists());
    }

    #[test]
    fn secrets_outlive_a_run_and_env_does_not() {
        let root = tempfile::tempdir().unwrap();
        let first = Directory::open(root.path()).unwrap();
        let secret = first.secret("password").unwrap();
        first.publish_env(&[]).unwrap();
        drop(first);
        let second = Directory::open(root.path()).unwrap();
        assert_eq!(second.secret("password").unwrap(), secret);
        assert!(!second.path("env").exists());
    }
}
