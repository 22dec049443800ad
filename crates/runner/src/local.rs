//! Directories on the compute node's own disk.
//!
//! ```text
//! $TMPDIR/sluice-UID-HOST/pods/RANDOM/   what one pod's containers write outside their volumes
//! $TMPDIR/sluice-UID-HOST/images/NAME/   a copy of an image that cannot be run where it is cached
//! ```
//!
//! A supervisor holds each that it uses by a lock, which only this node needs to honour. So the
//! next pod can tell what a killed supervisor has left, and remove it.

use std::{
    env,
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use nix::unistd::{getegid, geteuid};

use crate::{
    files::{if_present, list, make_private, remove_tree, unique},
    node,
    status::now,
};

pub(crate) const FIX: &str =
    "Set TMPDIR in slurm_bridge.environment to a directory on each compute node's own disk";
/// In an image's directory: the whole copy.
pub(crate) const COPY: &str = "root";
const DAY_MILLIS: i64 = 24 * 3600 * 1000;

/// One pod's share of the disk. Dropping it removes what the pod wrote.
pub(crate) struct Local {
    top: PathBuf,
    pod: Held,
    images: Vec<Held>,
}

struct Held {
    path: PathBuf,
    lock: File,
}

impl Local {
    pub(crate) fn open() -> anyhow::Result<Self> {
        let name = format!("sluice-{}-{}", geteuid(), node::host_name());
        let top = env::temp_dir().join(name);
        let open = || {
            make_private(&top)?;
            let about = top.symlink_metadata()?;
            ensure!(
                about.is_dir() && about.uid() == geteuid().as_raw(),
                "another user made it"
            );
            // A group that it inherited would be unknown in the containers' user namespaces.
            if about.mode() & 0o7777 != 0o700 || about.gid() != getegid().as_raw() {
                chown(&top, None, Some(getegid().as_raw()))?;
                fs::set_permissions(&top, Permissions::from_mode(0o700))?;
            }
            let pods = top.join("pods");
            sweep(&pods);
            Ok(Held::new(pods.join(unique()))?)
        };
        let pod = open().with_context(|| format!("{top:?} cannot be used on this node"))?;
        Ok(Self {
            top,
            pod,
            images: Vec::new(),
        })
    }

    pub(crate) fn container(&self, name: &str) -> PathBuf {
        self.pod.path.join(name)
    }

    /// Where this node's copy of an image is, or would be made.
    pub(crate) fn image(&mut self, name: &str) -> io::Result<PathBuf> {
        // A new one each day, since cleaners of /tmp take old files out of a tree one by one.
        let name = format!("{name}-{}", now() / DAY_MILLIS);
        let path = self.top.join("images").join(name);
        self.images.push(Held::new(path.clone())?);
        Ok(path)
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        let _ = remove_tree(&self.pod.path);
        for image in self.images.drain(..) {
            if image.lock.try_lock().is_ok() {
                // Fails, rightly, if it holds a copy.
                let _ = fs::remove_dir(image.path);
            }
        }
    }
}

impl Held {
    fn new(path: PathBuf) -> io::Result<Self> {
        // A sweep may remove it until it is locked.
        loop {
            match make_private(&path) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
            if let Some(lock) = if_present(File::open(&path))? {
                lock.lock_shared()?;
                if is_at(&lock, &path) {
                    return Ok(Self { path, lock });
                }
            }
        }
    }
}

fn is_at(file: &File, path: &Path) -> bool {
    matches!((file.metadata(), path.metadata()), (Ok(a), Ok(b)) if a.ino() == b.ino())
}

/// Removes the directories in `folder` that no supervisor holds.
pub(crate) fn sweep(folder: &Path) {
    for name in list(folder).unwrap_or_default() {
        let path = folder.join(name);
        if let Ok(lock) = File::open(&path)
            && lock.try_lock().is_ok()
            && is_at(&lock, &path)
        {
            // So that half of a copy is never taken for the whole.
            let _ = fs::rename(path.join(COPY), path.join(unique()));
            let _ = remove_tree(&path);
        }
    }
}
