//! Opens paths below a root that neither `..` nor a symbolic link can lead out of.
//!
//! Each step is taken from an open descriptor and checked after it is opened, so a container that
//! swaps a directory for a link meanwhile gains nothing.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, ErrorKind},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::fs::OpenOptionsExt,
    },
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, ensure};
use nix::fcntl::OFlag;

use crate::files::if_present;

/// What to do where the path does not exist.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Missing {
    Fail,
    MakeDirectory,
    MakeFile,
}

impl Missing {
    fn make(self, path: &Path, is_last: bool) -> io::Result<()> {
        match self == Self::MakeFile && is_last {
            true => File::create_new(path).map(drop),
            false => fs::create_dir(path),
        }
    }
}

/// A file or directory, whatever its name comes to mean.
pub(crate) struct Pinned(File);

impl Pinned {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        options
            .read(true)
            .custom_flags(OFlag::O_PATH.bits())
            .open(path)
            .map(Self)
    }

    /// Valid in this process while `self` lives.
    pub(crate) fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    pub(crate) fn kind(&self) -> io::Result<fs::FileType> {
        Ok(self.0.metadata()?.file_type())
    }

    pub(crate) fn descend(&self, relative: &Path, missing: Missing) -> anyhow::Result<Self> {
        let root = fs::read_link(self.path())?;
        let mut here = Self(self.0.try_clone()?);
        let mut parts = relative.components().peekable();
        while let Some(part) = parts.next() {
            let next = here.path().join(part);
            if missing != Missing::Fail && if_present(next.symlink_metadata())?.is_none() {
                let made = missing.make(&next, parts.peek().is_none());
                made.or_else(|error| match error.kind() {
                    ErrorKind::AlreadyExists => Ok(()),
                    _ => Err(error),
                })
                .context("cannot be made")?;
            }
            here = Self::open(&next).context("cannot be opened")?;
            let inside = fs::read_link(here.path())?.starts_with(&root);
            ensure!(inside, "leads outside what it may reach");
        }
        Ok(here)
    }
}

impl AsFd for Pinned {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Where `path` is in an unpacked image, whose links are relative to `root`. `None` if it is
/// absent and not made. Nothing else may change the image meanwhile.
pub(crate) fn in_image(root: &Path, path: &Path, missing: Missing) -> Option<PathBuf> {
    const MAX_STEPS: usize = 1024;
    let (mut here, mut rest) = (PathBuf::new(), path.to_owned());
    for _ in 0..MAX_STEPS {
        let mut parts = rest.components();
        let Some(part) = parts.next() else {
            return Some(root.join(here));
        };
        let mut tail = parts.as_path().to_owned();
        match part {
            Component::RootDir => here.clear(),
            Component::ParentDir => drop(here.pop()),
            Component::CurDir | Component::Prefix(_) => {}
            Component::Normal(name) => {
                let next = root.join(&here).join(name);
                if missing != Missing::Fail && next.symlink_metadata().is_err() {
                    missing.make(&next, tail.as_os_str().is_empty()).ok()?;
                }
                match next.symlink_metadata().ok()?.is_symlink() {
                    true => tail = next.read_link().ok()?.join(tail).components().collect(),
                    false => here.push(name),
                }
            }
        }
        rest = tail;
    }
    None
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_are_followed_only_inside_the_root() {
        let top = tempfile::tempdir().unwrap();
        let root = top.path().join("root");
        fs::create_dir_all(root.join("real")).unwrap();
        symlink("real", root.join("in")).unwrap();
        symlink("..", root.join("out")).unwrap();
        symlink(top.path().join("new"), root.join("dangling")).unwrap();
        let pinned = Pinned::open(&root).unwrap();
        pinned
            .descend(Path::new("in/a/b"), Missing::MakeFile)
            .unwrap();
        assert!(root.join("real/a/b").is_file());
        for path in ["out/new", "../new", "dangling"] {
            assert!(
                pinned.descend(Path::new(path), Missing::MakeFile).is_err(),
                "{path}"
            );
        }
        assert!(!top.path().join("new").exists());
    }

    #[test]
    fn an_images_links_never_reach_the_host() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        fs::create_dir(root.join("etc")).unwrap();
        symlink("/../etc", root.join("link")).unwrap();
        symlink("loop", root.join("loop")).unwrap();
        let find = |path, missing| in_image(root, Path::new(path), missing);
        assert_eq!(find("/link", Missing::Fail), Some(root.join("etc")));
        assert_eq!(find("/link/passwd", Missing::Fail), None);
        assert_eq!(find("/loop", Missing::MakeFile), None);
        symlink("/run/conf", root.join("etc/dangling")).unwrap();
        find("/link/dangling", Missing::MakeFile).unwrap();
        assert!(root.join("run/conf").is_file());
    }
}
