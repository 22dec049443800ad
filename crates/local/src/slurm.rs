//! A private Slurm of four nodes, all of them this machine.

use std::{
    fs::{self, DirBuilder},
    net::{IpAddr, Ipv4Addr, ToSocketAddrs},
    os::unix::fs::{DirBuilderExt, symlink},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use nix::{
    sys::{signal::Signal, utsname::uname},
    unistd::{User, getuid},
};
use tokio::{
    net::UnixStream,
    process::Command,
    time::{sleep, timeout},
};

use crate::{
    directory::{Directory, replace, unless_missing},
    ports::Ports,
    supervisor::{Process, Supervisor, Tier},
    tether::{output, tethered},
    tools::{self, Kit},
    wait,
};

/// Each node's name, and its process's.
const NODES: [(&str, &str); 4] = [
    ("n1", "slurmd-n1"),
    ("n2", "slurmd-n2"),
    ("n3", "slurmd-n3"),
    ("n4", "slurmd-n4"),
];
const PROGRAMS: [&str; 9] = [
    "munged",
    "slurmctld",
    "slurmd",
    "sbatch",
    "scancel",
    "scontrol",
    "sinfo",
    "squeue",
    "srun",
];
const INSTALL: &str = "sudo apt-get install slurmctld slurmd slurm-client munge";
/// Slurm's sockets lie below the directory, and a socket's path has at most 107 bytes.
const LONGEST_DIRECTORY: usize = 70;
/// Enough for `KillWait`, after which Slurm kills what ignores TERM.
const CANCEL_PATIENCE: Duration = Duration::from_secs(20);

pub(crate) struct Slurm {
    root: PathBuf,
    address: Ipv4Addr,
    pub(crate) apptainer: PathBuf,
}

impl Slurm {
    /// Finds the programs, and checks that Slurm can run here.
    pub(crate) async fn prepare(directory: &Directory) -> Result<Self> {
        for name in PROGRAMS {
            program(name)?;
        }
        let root = directory.path("slurm");
        check_path(&directory.path(""))?;
        ensure!(
            !root.exists() || directory.read("munge.key")?.is_some(),
            "{} would be overwritten: choose an empty --dir",
            root.display()
        );
        directory.keep("munge.key", || {
            let words = rand::random::<[u128; 4]>();
            Ok(words.map(|word| format!("{word:032x}")).concat())
        })?;
        Ok(Self {
            root,
            address: own_address()?,
            apptainer: tools::provide_one(Kit::Apptainer, tools::Caller::Sluice)
                .await?
                .path("apptainer")?,
        })
    }

    pub(crate) fn conf(&self) -> PathBuf {
        self.root.join("slurm.conf")
    }

    /// Where the bridge keeps launches, pods and images.
    pub(crate) fn storage(&self) -> PathBuf {
        self.root.join("bridge")
    }

    /// Returns once every node takes jobs.
    pub(crate) async fn start(&self, directory: &Directory, supervisor: &Supervisor) -> Result<()> {
        // Nodes that are all one machine cannot each have its control groups, nor can most users.
        let version = output(self.command("sinfo")?.arg("--version")).await?;
        let cgroups = self.root.join("cgroup.conf");
        match can_disable_cgroups(&version) {
            true => replace(&cgroups, "CgroupPlugin=disabled\n")?,
            false => unless_missing(fs::remove_file(cgroups)).map(drop)?,
        }

        let socket = self.root.join("munge.sock");
        let mut munged = self.command("munged")?;
        // Without --force it wants a socket that every user can reach, and so submit jobs through.
        munged.args(["--foreground", "--force", "--key-file"]);
        munged.arg(directory.private("munge.key"));
        munged.arg("--socket").arg(&socket);
        munged.arg("--pid-file").arg(self.root.join("munged.pid"));
        munged.arg("--seed-file").arg(self.root.join("munge.seed"));
        supervisor.start(Process::new("munged", Tier::Store, munged));
        wait::until("munged", async || Ok(UnixStream::connect(&socket).await?)).await?;

        let mut controller = self.command("slurmctld")?;
        controller.arg("-D");
        supervisor.start(Process::new("slurmctld", Tier::Server, controller));
        let ping = async || output(self.command("scontrol")?.arg("ping")).await;
        wait::until("slurmctld", ping).await?;
        for (node, name) in NODES {
            let mut daemon = self.command("slurmd")?;
            daemon.args(["-D", "-N", node]);
            supervisor.start(Process::new(name, Tier::Server, daemon));
        }
        wait::until("Slurm's nodes", async || {
            let listed = output(self.command("sinfo")?.args(["-hN", "-o", "%T"])).await?;
            let is_absent = |state: &str| state.starts_with("unknown") || state.ends_with('*');
            ensure!(
                !listed.lines().any(is_absent),
                "their states are {listed:?}"
            );
            Ok(())
        })
        .await
    }

    /// Writes `slurm.conf`, and makes all that it names.
    pub(crate) fn configure(&self, directory: &Directory, ports: &mut Ports) -> Result<()> {
        let mut private = DirBuilder::new();
        private.recursive(true).mode(0o700);
        private.create(self.root.join("state"))?;
        let user = User::from_uid(getuid())?.context("Slurm needs this user to have a name")?;
        let (root, address, user) = (self.root.display(), self.address, user.name);
        let port = ports.take(directory, "slurmctld")?.port();
        let mut text = format!(
            "SlurmctldHost=localhost({address})\n\
             SlurmctldPort={port}\n\
             SlurmUser={user}\n\
             SlurmdUser={user}\n\
             AuthInfo=socket={root}/munge.sock\n\
             StateSaveLocation={root}/state\n\
             SlurmdSpoolDir={root}/%n\n\
             SlurmctldPidFile={root}/slurmctld.pid\n\
             SlurmdPidFile={root}/slurmd-%n.pid\n"
        );
        for (node, name) in NODES {
            private.create(self.root.join(node))?;
            let port = ports.take(directory, name)?.port();
            text += &format!(
                "NodeName={node} NodeHostname=localhost NodeAddr={address} Port={port} \
                 CPUs=4 RealMemory=4096 Gres=gpu:2\n"
            );
        }
        replace(&self.conf(), &(text + include_str!("slurm.conf")))?;

        // Slurm sets CUDA_VISIBLE_DEVICES only for real devices.
        for (name, device) in [("gpu0", "/dev/null"), ("gpu1", "/dev/zero")] {
            unless_missing(fs::remove_file(self.root.join(name)))?;
            symlink(device, self.root.join(name))?;
        }
        let gpus = format!("Name=gpu File={root}/gpu[0-1]\n");
        replace(&self.root.join("gres.conf"), &gpus)
    }

    /// Jobs outlive slurmd, so they must have ended before it is stopped.
    pub(crate) async fn cancel_jobs(&self) -> Result<()> {
        let cancel = async {
            loop {
                let listed = output(self.command("squeue")?.args(["-h", "-o", "%A"])).await?;
                if listed.trim().is_empty() {
                    return Ok(());
                }
                // It fails for a job that has just ended.
                let _ = output(self.command("scancel")?.args(listed.split_whitespace())).await;
                sleep(Duration::from_millis(200)).await;
            }
        };
        let outcome = timeout(CANCEL_PATIENCE, cancel).await;
        let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("they did not end in time")));
        outcome.context("cannot cancel Slurm's jobs, and some may still be running")
    }

    /// The user's own `SLURM_*` variables are about some other cluster.
    fn command(&self, name: &str) -> Result<Command> {
        let mut command = tethered(Signal::SIGKILL)?;
        command.arg(program(name)?).env_clear();
        command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command.env("SLURM_CONF", self.conf());
        Ok(command)
    }
}

/// Debian keeps the daemons off an ordinary user's `PATH`.
fn program(name: &str) -> Result<PathBuf> {
    let found = which::which(name).or_else(|_| which::which_in(name, Some("/usr/sbin"), "/"));
    found.map_err(|_| {
        anyhow!("--slurm needs {name}, which is not installed. On Debian or Ubuntu:\n  {INSTALL}")
    })
}

/// From such as `slurm-wlm 24.11.5`. The setting came in 24.05.
fn can_disable_cgroups(version: &str) -> bool {
    let year = version
        .split([' ', '.'])
        .find_map(|it| it.parse::<u32>().ok());
    year.is_some_and(|year| year >= 24)
}

fn check_path(directory: &Path) -> Result<()> {
    let text = directory.to_string_lossy();
    let is_plain = |c: char| c.is_alphanumeric() || "/._-+@~".contains(c);
    ensure!(
        text.len() <= LONGEST_DIRECTORY && text.chars().all(is_plain),
        "Slurm cannot use --dir {text}: choose a path of under {LONGEST_DIRECTORY} bytes, \
         with only letters, digits and any of /._-+@~"
    );
    Ok(())
}

/// Slurm listens either everywhere or on the address of the host's name.
fn own_address() -> Result<Ipv4Addr> {
    let host = uname()?.nodename().to_string_lossy().into_owned();
    let addresses = (host.as_str(), 0).to_socket_addrs().into_iter().flatten();
    let mut addresses = addresses.filter_map(|address| match address.ip() {
        IpAddr::V4(address) => Some(address),
        IpAddr::V6(_) => None,
    });
    let first = addresses.next().filter(Ipv4Addr::is_loopback);
    first.with_context(|| {
        format!(
            "Slurm listens on the address of this machine's name, which must be a loopback \
             address: put the line `127.0.0.1 {host}` first in /etc/hosts"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_program_is_told_with_its_install_command() {
        let error = program("slurm-absent").unwrap_err().to_string();
        assert!(error.ends_with(INSTALL), "{error}");
    }

    #[test]
    fn control_groups_are_disabled_only_where_slurm_knows_how() {
        let versions = [
            "slurm-wlm 22.05.8\n",
            "slurm 23.11.4\n",
            "slurm-wlm 24.11.5\n",
        ];
        assert_eq!(versions.map(can_disable_cgroups), [false, false, true]);
    }

    #[test]
    fn a_directory_that_slurm_would_misread_is_refused() {
        check_path("/home/me/.local/state/sluice".as_ref()).unwrap();
        for path in ["/my dir", "/100%n", "/a,b", &"/long".repeat(20)] {
            let error = check_path(path.as_ref()).unwrap_err().to_string();
            assert!(error.starts_with("Slurm cannot use --dir"), "{error}");
        }
    }
}
