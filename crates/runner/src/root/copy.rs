//! Copies an unpacked image.
//!
//! `cp` would lose this process's capabilities, and with them the right to read a file of mode 0.

use std::{
    collections::{HashMap, hash_map::Entry},
    fs::{self, File, Metadata},
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
    thread,
};

/// A shared file system is slow to open each file, but opens many at once.
const THREADS: usize = 8;

/// Keeps links, modes and times. Python, for one, trusts its compiled files by their sources' times.
pub(super) fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    let (mut directories, mut files, mut links) = (Vec::new(), Vec::new(), Vec::new());
    let mut first_names = HashMap::new();
    let mut pending = vec![(PathBuf::new(), from.metadata()?)];
    while let Some((directory, about)) = pending.pop() {
        fs::create_dir(to.join(&directory))?;
        for entry in fs::read_dir(from.join(&directory))? {
            let entry = entry?;
            let (path, about) = (directory.join(entry.file_name()), entry.metadata()?);
            if about.is_dir() {
                pending.push((path, about));
            } else if about.is_symlink() {
                symlink(fs::read_link(entry.path())?, to.join(path))?;
            } else if about.is_file() && about.nlink() == 1 {
                files.push((path, about));
            } else if about.is_file() {
                match first_names.entry(about.ino()) {
                    Entry::Occupied(first) => links.push((to.join(first.get()), to.join(path))),
                    Entry::Vacant(first) => files.push((first.insert(path).clone(), about)),
                }
            }
        }
        directories.push((directory, about));
    }
    thread::scope(|scope| {
        let share = |first| {
            let mut share = files.iter().skip(first).step_by(THREADS);
            let copy = move || {
                share.try_for_each(|(path, about)| {
                    copy_file(&from.join(path), &to.join(path), about)
                })
            };
            thread::Builder::new().spawn_scoped(scope, copy)
        };
        let threads: Vec<_> = (0..THREADS).map(share).collect();
        threads.into_iter().try_for_each(|thread| {
            thread?
                .join()
                .unwrap_or_else(|_| Err(ErrorKind::Other.into()))
        })
    })?;
    for (first, other) in links {
        fs::hard_link(first, other)?;
    }
    for (path, about) in directories.iter().rev() {
        finish(&File::open(to.join(path))?, about)?;
    }
    Ok(())
}

fn copy_file(from: &Path, to: &Path, about: &Metadata) -> io::Result<()> {
    let mut copy = File::create_new(to)?;
    match File::open(from) {
        // A file server knows of no capabilities, so no container could read it there either.
        Err(error) if error.kind() == ErrorKind::PermissionDenied && about.mode() & 0o400 == 0 => {}
        source => drop(io::copy(&mut source?, &mut copy)?),
    }
    finish(&copy, about)
}

fn finish(copy: &File, about: &Metadata) -> io::Result<()> {
    copy.set_modified(about.modified()?)?;
    copy.set_permissions(about.permissions())
}

#[cfg(test)]
mod tests {
    use std::{fs::Permissions, os::unix::fs::PermissionsExt, time::SystemTime};

    use super::*;

    #[test]
    fn links_modes_and_times_are_kept() {
        let top = tempfile::tempdir().unwrap();
        let [from, to] = ["from", "to"].map(|name| top.path().join(name));
        fs::create_dir_all(from.join("bin")).unwrap();
        fs::write(from.join("bin/a"), "text").unwrap();
        let file = File::open(from.join("bin/a")).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        file.set_permissions(Permissions::from_mode(0o551)).unwrap();
        fs::hard_link(from.join("bin/a"), from.join("b")).unwrap();
        symlink("/etc", from.join("out")).unwrap();
        copy_tree(&from, &to).unwrap();
        let about = to.join("b").metadata().unwrap();
        assert_eq!(
            (about.nlink(), about.mode() & 0o777, about.mtime()),
            (2, 0o551, 0)
        );
        assert_eq!(fs::read(to.join("bin/a")).unwrap(), b"text");
        assert_eq!(fs::read_link(to.join("out")).unwrap(), Path::new("/etc"));
    }
}
