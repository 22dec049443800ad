//! Private directories, atomic writes and thorough removal.
//!
//! NFS remembers for up to a minute that a name did not exist, but checks with the server whenever
//! a directory is opened. So a file that another machine may have made is looked for with
//! [`list`] or [`read_listed`], never by its name alone.

use std::{
    collections::{BTreeSet, HashSet},
    fs::{self, DirBuilder, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::Path,
};

pub(crate) fn make_private(directory: &Path) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(directory)
}

/// Readers see the old bytes or the new. Only the owner may read them.
pub(crate) fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

/// Turns "not found" into `None`.
pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// The names in `directory`. One that does not exist has none.
pub(crate) fn list(directory: &Path) -> io::Result<BTreeSet<String>> {
    let entries = if_present(fs::read_dir(directory))?.into_iter().flatten();
    entries
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect()
}

/// A file's bytes, if its directory lists it.
pub(crate) fn read_listed(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    match list(path.parent().unwrap_or(path))?.contains(&*name) {
        true => if_present(fs::read(path)),
        false => Ok(None),
    }
}

/// The storage that a tree takes, as `du` counts it. What cannot be read counts for nothing.
pub(crate) fn tree_bytes(root: &Path) -> u64 {
    let (mut pending, mut linked, mut bytes) = (vec![root.to_owned()], HashSet::new(), 0u64);
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            let Ok(about) = entry.metadata() else {
                continue;
            };
            if about.is_dir() {
                pending.push(entry.path());
            } else if about.nlink() > 1 && !linked.insert(about.ino()) {
                continue;
            }
            bytes = bytes.saturating_add(about.blocks().saturating_mul(512));
        }
    }
    bytes
}

/// A word that no other process on any machine will come up with.
pub(crate) fn unique() -> String {
    format!("{:016x}", rand::random::<u64>())
}

/// Removes a tree if it is there, even one in which a container has locked directories.
pub(crate) fn remove_tree(root: &Path) -> io::Result<()> {
    match if_present(fs::remove_dir_all(root)) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            unlock(root)?;
            fs::remove_dir_all(root)
        }
        other => other.map(drop),
    }
}

fn unlock(root: &Path) -> io::Result<()> {
    let mut pending = vec![root.to_owned()];
    while let Some(directory) = pending.pop() {
        fs::set_permissions(&directory, Permissions::from_mode(0o700))?;
        for entry in fs::read_dir(&directory)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                pending.push(entry.path());
            }
        }
    }
    Ok(())
}
