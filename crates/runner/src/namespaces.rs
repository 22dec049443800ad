//! The user namespace in which an ordinary user may mount.

use std::{fs, path::Path};

use anyhow::Context;
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    unistd::{getegid, geteuid},
};

pub(crate) const FIX: &str = "On Ubuntu 23.10 or later, install Sluice's AppArmor profile, \
    deploy/apparmor/sluice, as /etc/apparmor.d/sluice on each compute node, and load it with \
    `apparmor_parser -r /etc/apparmor.d/sluice`. Elsewhere, set the sysctl \
    user.max_user_namespaces above 0, and kernel.unprivileged_userns_clone to 1 if it exists";

/// Moves this process, which must have one thread, into user and mount namespaces of its own.
pub(crate) fn enter(uid: u32, gid: u32) -> anyhow::Result<()> {
    try_enter(uid, gid).map_err(|error| anyhow::anyhow!("{error:#}. {FIX}"))
}

/// As [`enter`], but the error does not name the fix.
pub(crate) fn try_enter(uid: u32, gid: u32) -> anyhow::Result<()> {
    let (outer_uid, outer_gid) = (geteuid(), getegid());
    // AppArmor allows the first step, and refuses a later one.
    let steps = || {
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{uid} {outer_uid} 1"))?;
        fs::write("/proc/self/gid_map", format!("{gid} {outer_gid} 1"))?;
        let (none, flags) = (None::<&str>, MsFlags::MS_REC | MsFlags::MS_SLAVE);
        anyhow::Ok(mount(none, "/", none, flags, none)?)
    };
    steps().context("this node does not let sluice use user namespaces")
}

/// Mounts a file system in memory, of at most `bytes` if that is not 0.
pub(crate) fn mount_memory(at: &Path, bytes: u64) -> nix::Result<()> {
    let size = match bytes {
        0 => "100%".to_owned(),
        // The kernel rounds up to a page, which must not overflow.
        _ => bytes.min(1 << 62).to_string(),
    };
    let options = format!("mode=0777,size={size}");
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    mount(
        Some("tmpfs"),
        at,
        Some("tmpfs"),
        flags,
        Some(options.as_str()),
    )
}
