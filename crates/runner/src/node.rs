//! The compute node: its programs, name and address.

use std::{
    env,
    ffi::OsString,
    fs,
    net::{IpAddr, Ipv4Addr, ToSocketAddrs},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Context;
use nix::unistd::{geteuid, gethostname};
use serde::{Deserialize, Serialize};

use crate::Settings;

pub(crate) const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Makes commands that inherit none of the task's environment.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Tools {
    apptainer: PathBuf,
}

impl Tools {
    pub(crate) fn find(name: &Path) -> anyhow::Result<Self> {
        let path = env::var_os("PATH").unwrap_or_default();
        let folders = env::split_paths(&path).chain(env::split_paths(SYSTEM_PATH));
        let apptainer = folders
            .map(|folder| folder.join(name))
            .find(|file| file.is_absolute() && file.is_file());
        Ok(Self {
            apptainer: apptainer
                .with_context(|| format!("{name:?} is not installed on this node"))?,
        })
    }

    /// Apptainer, with `home` in place of the user's home.
    pub(crate) fn apptainer(&self, home: &Path) -> Command {
        let mut command = self.command(&self.apptainer);
        command
            .env("HOME", home)
            .env("APPTAINER_CONFIGDIR", home)
            .current_dir(home);
        command.args(["--silent", "--nocolor"]);
        command
    }

    /// Where `--nv` mounts the driver's programs and files. It passes over any that the image lacks.
    pub(crate) fn gpu_files(&self, home: &Path) -> anyhow::Result<Vec<PathBuf>> {
        let build = self.apptainer(home).arg("buildcfg").output()?.stdout;
        let build = String::from_utf8_lossy(&build);
        let folder = build
            .lines()
            .find_map(|line| line.strip_prefix("APPTAINER_CONFDIR="));
        let list = Path::new(folder.unwrap_or("/etc/apptainer")).join("nvliblist.conf");
        let list = fs::read_to_string(list).unwrap_or_default();
        let names = list
            .lines()
            .map(str::trim)
            .chain(["/var/run/nvidia-persistenced/socket"]);
        let path = self.path();
        Ok(names
            .filter(|name| !name.is_empty() && !name.starts_with('#') && !name.contains(".so"))
            // Joining leaves an absolute name as it is.
            .filter(|name| env::split_paths(&path).any(|folder| folder.join(name).exists()))
            .map(|name| Path::new("/usr/bin").join(name))
            .collect())
    }

    pub(crate) fn unsquashfs(&self) -> anyhow::Result<Command> {
        let path = self.path();
        let mut files = env::split_paths(&path).map(|folder| folder.join("unsquashfs"));
        let program = files
            .find(|file| file.is_file())
            .context("unsquashfs is not installed on this node")?;
        if !geteuid().is_root() {
            return Ok(self.command(&program));
        }
        // As root it would restore owners whom the container's user namespace does not know.
        let mut command = self.command(Path::new("unshare"));
        command.arg("--map-user=1").arg(program);
        Ok(command)
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", self.path());
        command
    }

    /// Apptainer's helpers are beside it, or in its `libexec`.
    fn path(&self) -> OsString {
        let folder = self.apptainer.parent().unwrap_or(&self.apptainer);
        let own = [folder.to_owned(), folder.join("../libexec/apptainer/bin")];
        env::join_paths(own.into_iter().chain(env::split_paths(SYSTEM_PATH)))
            .unwrap_or_else(|_| SYSTEM_PATH.into())
    }
}

pub(crate) fn host_name() -> String {
    gethostname()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

pub(crate) fn name() -> String {
    env::var("SLURMD_NODENAME").unwrap_or_else(|_| host_name())
}

pub(crate) fn address(settings: &Settings) -> IpAddr {
    let resolved = || {
        let found = (host_name(), 0).to_socket_addrs().ok()?;
        found
            .map(|socket| socket.ip())
            .min_by_key(|ip| (ip.is_loopback(), ip.is_ipv6()))
    };
    settings
        .address
        .or_else(resolved)
        .unwrap_or(Ipv4Addr::LOCALHOST.into())
}
