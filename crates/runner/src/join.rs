//! Runs a probe's or a hook's command in a container that is already running.
//!
//! The supervisor starts a helper, and sends it a [`Visit`]. The helper joins the container's
//! namespaces and starts the command there. It kills the command if the supervisor hangs up.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::MetadataExt, net::UnixStream, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::{Command, ExitCode, Stdio},
    time::Duration,
};

use anyhow::{Context, ensure};
use nix::{
    sched::{CloneFlags, setns},
    sys::{
        prctl,
        signal::{Signal, killpg},
    },
    unistd::{Pid, chroot, fchdir},
};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

use crate::{
    cgroup, confine::Pinned, container::exit_code, expand::Variables, files::list,
    privileges::Privileges,
};

const EXIT_POLL: Duration = Duration::from_millis(10);
/// The user namespace comes first, since it gives the right to join the others.
const NAMESPACES: [&str; 5] = ["user", "ipc", "uts", "pid", "mnt"];

#[derive(Serialize, Deserialize)]
pub(crate) struct Visit {
    /// The process of the container's Apptainer.
    pub(crate) apptainer: i32,
    pub(crate) cgroups: Vec<PathBuf>,
    pub(crate) privileges: Privileges,
    pub(crate) working_dir: PathBuf,
    pub(crate) variables: Variables,
    pub(crate) words: Vec<Vec<u8>>,
}

/// Carries out the visit that a supervisor sends on standard input, and returns its exit code.
/// This process must have one thread.
pub fn join_container() -> anyhow::Result<ExitCode> {
    let mut supervisor =
        BufReader::new(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?));
    let mut line = String::new();
    supervisor.read_line(&mut line)?;
    let visit: Visit = serde_json::from_str(&line)?;
    visit.join().context("the container cannot be entered")?;
    let mut child = visit
        .command()?
        .spawn()
        .context("its command cannot be started")?;
    supervisor.get_ref().set_read_timeout(Some(EXIT_POLL))?;
    loop {
        if let Some(exit) = child.try_wait()? {
            return Ok(u8::try_from(exit_code(exit)).unwrap_or(u8::MAX).into());
        }
        if supervisor.read(&mut [0]).is_ok() {
            let _ = killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL);
            // The container cannot end while a process of its is unreaped.
            child.kill()?;
            child.wait()?;
        }
    }
}

impl Visit {
    /// Succeeds if the command does. Dropping the future kills the command.
    pub(crate) async fn run(&self) -> anyhow::Result<()> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let mut ours = tokio::net::UnixStream::from_std(ours)?;
        let helper = tokio::process::Command::new("/proc/self/exe")
            .arg("join-container")
            .env_clear()
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()?;
        ours.write_all(&[serde_json::to_vec(self)?, b"\n".into()].concat())
            .await?;
        let output = helper.wait_with_output().await?;
        let said = String::from_utf8_lossy(&output.stderr);
        let said = said.trim_start_matches("error:");
        ensure!(
            said.is_empty(),
            "{}",
            said.split_whitespace().collect::<Vec<_>>().join(" ")
        );
        ensure!(
            output.status.success(),
            "its command exited with {}",
            exit_code(output.status)
        );
        Ok(())
    }

    fn join(&self) -> anyhow::Result<()> {
        let process = self.first_process().context("it is not running")?;
        let root = Pinned::open(&process.join("root"))?;
        let mut namespaces = Vec::new();
        for name in NAMESPACES {
            let theirs = File::open(process.join("ns").join(name))?;
            if theirs.metadata()?.ino() != Path::new("/proc/self/ns").join(name).metadata()?.ino() {
                namespaces.push(theirs);
            }
        }
        for group in &self.cgroups {
            cgroup::join(group)?;
        }
        for namespace in namespaces {
            setns(namespace, CloneFlags::empty())?;
        }
        fchdir(root)?;
        chroot(".")?;
        self.privileges.apply()?;
        // The container sees the command's process before it has dropped this program's files.
        Ok(prctl::set_dumpable(false)?)
    }

    /// The directory under `/proc` of Apptainer's child that is process 1 in the container.
    fn first_process(&self) -> Option<PathBuf> {
        let parent = format!("\nPPid:\t{}\n", self.apptainer);
        let is_first = |line: &str| line.starts_with("NSpid:") && line.ends_with("\t1");
        let names = list(Path::new("/proc")).ok()?.into_iter();
        names
            .map(|name| Path::new("/proc").join(name))
            .find(|process| {
                fs::read_to_string(process.join("status"))
                    .is_ok_and(|text| text.contains(&parent) && text.lines().any(is_first))
            })
    }

    /// Its output is dropped, since it may hold secrets and has no place in the container's log.
    fn command(&self) -> anyhow::Result<Command> {
        let mut words = self.words.iter().map(|word| OsStr::from_bytes(word));
        let mut command = Command::new(words.next().context("it has no command")?);
        let variables = self.variables.iter();
        command
            .args(words)
            .env_clear()
            .envs(variables.map(|(name, value)| (name, OsStr::from_bytes(value))))
            .current_dir(&self.working_dir)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0);
        Ok(command)
    }
}
