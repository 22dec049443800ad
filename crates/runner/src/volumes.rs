//! Makes a pod's volumes, and finds their sources.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use sluice_proto::v1::{HostPathType, PodVolume, pod_volume::Source};

use crate::{
    Settings,
    confine::{Missing, Pinned},
    names::under,
};

/// A volume is `path`, which must stay below `root`.
pub(crate) struct Volume {
    pub(crate) root: PathBuf,
    pub(crate) path: PathBuf,
    pub(crate) read_only: bool,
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
