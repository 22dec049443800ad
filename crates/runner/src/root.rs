//! A container's root file system: its image, under a layer on the node's disk that takes its writes.
//!
//! Apptainer's own layer is in memory, holds 64 MiB unless the user is root, and needs FUSE over
//! Lustre, GPFS and PanFS. So Sluice mounts the kernel's overlay itself, and gives Apptainer that.

mod copy;

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::Context;
use nix::{
    mount::{MsFlags, mount},
    sys::statfs::statfs,
};
use serde::{Deserialize, Serialize};

use self::copy::copy_tree;
use crate::{
    confine::Pinned,
    files::{make_private, remove_tree, unique},
    local::{self, COPY},
    namespaces::mount_memory,
};

/// Lustre, GPFS, PanFS, eCryptfs and FUSE. The kernel refuses an overlay on these, or accepts it
/// and then fails some writes.
const NO_OVERLAY: [u32; 5] = [0x0bd0_0bd0, 0x4750_4653, 0xaad7_aaea, 0xf15f, 0x6573_5546];

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Root {
    /// In the cache.
    pub(crate) image: PathBuf,
    /// Whether its files have another group than the task, as under a set-group-ID directory. The
    /// container's user namespace does not know that group, so an overlay could change none of them.
    pub(crate) has_other_group: bool,
    /// The node's directory for a copy of the image, which its pods share.
    pub(crate) copy: PathBuf,
    /// The container's own directory on the node.
    pub(crate) own: PathBuf,
}

impl Root {
    /// Makes a fresh root that only this mount namespace sees, in the cheapest way that works here.
    pub(crate) fn mount(&self) -> anyhow::Result<PathBuf> {
        let root = self.own.join("root");
        remove_tree(&self.own)?;
        make_private(&root)?;
        let kind = u32::try_from(statfs(&self.image)?.filesystem_type().0);
        let is_fit = !self.has_other_group && !kind.is_ok_and(|kind| NO_OVERLAY.contains(&kind));
        if is_fit && self.overlay(&self.image, &root).is_ok() {
            return Ok(root);
        }
        let no_room = || format!("its image cannot be copied to {:?}", self.copy);
        let copy = self.copy_to_node().with_context(no_room)?;
        if self.overlay(&copy, &root).is_err() {
            // Before Linux 5.11, only root may mount an overlay.
            fs::remove_dir(&root)?;
            copy_tree(&copy, &root).with_context(no_room)?;
        }
        Ok(root)
    }

    /// Writes go to memory only if the kernel will not put them on the node's disk.
    fn overlay(&self, lower: &Path, root: &Path) -> anyhow::Result<()> {
        let attempt = |in_memory| {
            let layer = self.own.join(unique());
            fs::create_dir(&layer)?;
            if in_memory {
                mount_memory(&layer, 0)?;
            }
            let [upper, work] = ["upper", "work"].map(|name| layer.join(name));
            fs::create_dir(&upper)?;
            fs::create_dir(&work)?;
            // By descriptor, since the options cannot carry every path.
            let pins = [
                Pinned::open(lower)?,
                Pinned::open(&upper)?,
                Pinned::open(&work)?,
            ];
            let [lower, upper, work] = pins.each_ref().map(|pin| pin.path().display().to_string());
            // `userxattr` lets a directory of the image be replaced. Without `volatile`, the
            // container's end would wait until the node's whole disk is synced.
            let options =
                format!("lowerdir={lower},upperdir={upper},workdir={work},userxattr,volatile");
            let name = Some("overlay");
            anyhow::Ok(mount(
                name,
                root,
                name,
                MsFlags::empty(),
                Some(options.as_str()),
            )?)
        };
        attempt(false).or_else(|_| attempt(true))
    }

    fn copy_to_node(&self) -> anyhow::Result<PathBuf> {
        let lock = File::create(self.copy.join("lock"))?;
        lock.lock()?;
        let (whole, partial) = (self.copy.join(COPY), self.copy.join("partial"));
        if !whole.try_exists()? {
            // The node keeps no more copies than were in use when it last made one.
            self.copy.parent().into_iter().for_each(local::sweep);
            remove_tree(&partial)?;
            copy_tree(&self.image, &partial).inspect_err(|_| drop(remove_tree(&partial)))?;
            // A crash of the node must not leave a whole tree of empty files.
            nix::unistd::syncfs(&lock)?;
            fs::rename(partial, &whole)?;
        }
        Ok(whole)
    }
}
