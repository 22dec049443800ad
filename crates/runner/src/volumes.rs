//! Makes a pod's volumes, and finds their sources.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use nix::{
    mount::{MntFlags, umount2},
    unistd::{getegid, geteuid},
};
use sluice_proto::internal::{
    EmptyVolume, HostPathType, PodStateReason, PodVolume, ResolvedPod, pod_volume::Source,
};

use crate::{
    Settings,
    confine::{Missing, Pinned},
    files::tree_bytes,
    names::under,
    namespaces,
    status::Cause,
};

/// A volume is `path`, which must stay below `root`.
pub(crate) struct Volume {
    pub(crate) root: PathBuf,
    pub(crate) path: PathBuf,
    pub(crate) read_only: bool,
}

/// Where a volume is made, under a pod's private directory.
pub(crate) fn directory(private: &Path, name: &str) -> PathBuf {
    private.join("volumes").join(name)
}

fn empty_dirs(pod: &ResolvedPod) -> impl Iterator<Item = (&str, &EmptyVolume)> {
    pod.volumes
        .iter()
        .filter_map(|volume| match &volume.source {
            Some(Source::Empty(empty)) => Some((volume.name.as_str(), empty)),
            _ => None,
        })
}

/// A pod's volumes in memory. Dropping it frees them.
pub(crate) struct InMemory(Vec<PathBuf>);

impl InMemory {
    /// If there are any, this process, which must have one thread, gets a mount namespace for
    /// them. So its containers share them, and the memory is freed even if it is killed.
    pub(crate) fn mount(pod: &ResolvedPod, private: &Path) -> anyhow::Result<Self> {
        let mut mounted = Self(Vec::new());
        for (name, empty) in empty_dirs(pod).filter(|(_, empty)| empty.in_memory) {
            if mounted.0.is_empty() {
                namespaces::enter(geteuid().as_raw(), getegid().as_raw())?;
            }
            let place = directory(private, name);
            namespaces::mount_memory(&place, empty.size_limit_bytes)
                .with_context(|| format!("volume {name:?}"))?;
            mounted.0.push(place);
        }
        Ok(mounted)
    }
}

impl Drop for InMemory {
    fn drop(&mut self) {
        for place in &self.0 {
            let _ = umount2(place, MntFlags::MNT_DETACH);
        }
    }
}

/// Returns once an `emptyDir` on storage holds more than its limit, for which a kubelet evicts a pod.
pub(crate) async fn overflow(pod: &ResolvedPod, private: &Path) -> Cause {
    let limited =
        empty_dirs(pod).filter(|(_, empty)| !empty.in_memory && empty.size_limit_bytes > 0);
    let limited: Vec<_> = limited.collect();
    let mut pause = Duration::ZERO;
    while !limited.is_empty() {
        tokio::time::sleep(pause.max(Duration::from_secs(1))).await;
        let began = Instant::now();
        for (name, empty) in &limited {
            let (place, limit) = (directory(private, name), empty.size_limit_bytes);
            let bytes = tokio::task::spawn_blocking(move || tree_bytes(&place)).await;
            if bytes.is_ok_and(|bytes| bytes > limit) {
                let message =
                    format!("volume {name:?} holds more than its sizeLimit of {limit} bytes");
                return Cause::new(PodStateReason::VolumeFailed, message);
            }
        }
        // Measuring loads the file server, so it gets a hundredth of the time.
        pause = began.elapsed() * 100;
    }
    std::future::pending().await
}

/// Makes `volume`, in `directory` unless it is the host's.
pub(crate) fn prepare(
    volume: &PodVolume,
    directory: &Path,
    settings: &Settings,
) -> anyhow::Result<Volume> {
    let own = |read_only| Volume {
        root: directory.into(),
        path: PathBuf::new(),
        read_only,
    };
    match &volume.source {
        None => bail!("its kind is not supported"),
        Some(Source::Empty(_)) => {
            fs::create_dir_all(directory)?;
            fs::set_permissions(directory, Permissions::from_mode(0o777))?;
            Ok(own(false))
        }
        Some(Source::Files(source)) => {
            fs::create_dir_all(directory)?;
            for file in &source.files {
                let path = directory.join(&file.path);
                fs::create_dir_all(path.parent().unwrap_or(directory))?;
                // A later file replaces an earlier one, whatever its mode.
                let _ = fs::remove_file(&path);
                fs::write(&path, &file.content).with_context(|| format!("{:?}", file.path))?;
                fs::set_permissions(&path, Permissions::from_mode(file.mode & 0o777))?;
            }
            Ok(own(true))
        }
        Some(Source::Host(host)) => {
            let (root, path) =
                under(Path::new(&host.path), &settings.host_paths).context("is not allowed")?;
            require_kind(root, path, host.r#type())
                .with_context(|| format!("host path {:?}", host.path))?;
            Ok(Volume {
                root: root.into(),
                path: path.into(),
                read_only: false,
            })
        }
    }
}

fn require_kind(root: &Path, path: &Path, wanted: HostPathType) -> anyhow::Result<()> {
    use HostPathType as Type;
    let missing = match wanted {
        Type::Unspecified | Type::DirectoryOrCreate => Missing::MakeDirectory,
        Type::FileOrCreate => Missing::MakeFile,
        _ => Missing::Fail,
    };
    let kind = Pinned::open(root)?.descend(path, missing)?.kind()?;
    let (matches, name) = match wanted {
        Type::Unspecified => return Ok(()),
        Type::Directory | Type::DirectoryOrCreate => (kind.is_dir(), "directory"),
        Type::File | Type::FileOrCreate => (kind.is_file(), "file"),
        Type::Socket => (kind.is_socket(), "socket"),
        Type::CharDevice => (kind.is_char_device(), "character device"),
        Type::BlockDevice => (kind.is_block_device(), "block device"),
    };
    ensure!(matches, "is not a {name}");
    Ok(())
}
