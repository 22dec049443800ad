//! One container: its runs, restarts and end.

use std::{
    fs::{self, File},
    io,
    os::unix::process::ExitStatusExt,
    path::PathBuf,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use nix::{
    sys::{
        signal::{Signal, kill, killpg},
        stat::Mode,
    },
    unistd::{Pid, mkfifo},
};
use sluice_proto::v1::{
    ContainerRunning, ContainerTerminated, PodStateReason, RestartPolicy, TerminatedReason,
    WaitingReason, container_report::State,
};
use tokio::{
    net::unix::pipe,
    process::{Child, Command},
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

use crate::{
    blueprint::Blueprint,
    cgroup::Limits,
    enter::{FAILURE_FILE, PLAN_FILE, SetupFailure},
    files::{if_present, make_private, remove_tree},
    script::{SCRIPT_PATH, STARTED_PATH},
    status::{Cause, Status, now, terminated, waiting},
};

/// A run this long clears the backoff, as with a kubelet.
const STABLE: Duration = Duration::from_secs(600);

/// Once set, the container gets TERM, and KILL at that time.
pub(crate) type Halt = watch::Receiver<Option<Instant>>;

pub(crate) struct Container {
    pub(crate) blueprint: Blueprint,
    pub(crate) policy: RestartPolicy,
    pub(crate) directory: PathBuf,
    pub(crate) log: PathBuf,
    pub(crate) started: watch::Sender<bool>,
}

impl Container {
    /// Runs it until its policy or `halt` ends it. Returns whether its last run succeeded.
    pub(crate) async fn supervise(&self, status: &Status, mut halt: Halt) -> Result<bool, Cause> {
        let name = &self.blueprint.spec.name;
        let mut failures = 0;
        let mut previous = None;
        while halt.borrow().is_none() {
            let began = Instant::now();
            let end = self.run(status, &mut halt, previous.clone()).await?;
            let succeeded = end.exit_code == 0;
            if began.elapsed() >= STABLE {
                failures = 0;
            }
            let again = match self.policy {
                RestartPolicy::Always => true,
                RestartPolicy::OnFailure => !succeeded,
                RestartPolicy::Never | RestartPolicy::Unspecified => false,
            };
            if again && halt.borrow().is_none() {
                let pause = backoff(failures);
                failures = failures.saturating_add(1);
                let message = format!("starts again after {} s", pause.as_secs());
                status.update(name, |report| {
                    report.state = Some(waiting(WaitingReason::CrashLoopBackOff, message));
                    report.last_termination = Some(end.clone());
                });
                tokio::select! {
                    () = sleep(pause) => {}
                    _ = halt.wait_for(Option::is_some) => {}
                }
            }
            if !again || halt.borrow().is_some() {
                status.update(name, |report| {
                    report.state = Some(State::Terminated(end));
                    report.last_termination = previous;
                });
                return Ok(succeeded);
            }
            previous = Some(end);
            status.update(name, |report| {
                report.restart_count = report.restart_count.saturating_add(1)
            });
        }
        Ok(false)
    }

    async fn run(
        &self,
        status: &Status,
        halt: &mut Halt,
        previous: Option<ContainerTerminated>,
    ) -> Result<ContainerTerminated, Cause> {
        let name = &self.blueprint.spec.name;
        let limits = Limits::apply(&self.blueprint.spec);
        for controller in &limits.missing {
            status.warn(format!(
                "container {name:?}: its {controller} limit is not enforced, as this node \
                 delegates no such control group"
            ));
        }
        let group = Group::new()?;
        let (mut child, fifo) = self.spawn(&limits, &group)?;
        let started_at_millis = now();
        let pid = pid(&child)?;
        let (mut started, mut termed, mut killed) = (false, false, false);
        let exit = loop {
            let deadline = *halt.borrow_and_update();
            // Until its command runs, nothing in the container could catch the signal.
            if deadline.is_some() && started && !termed {
                termed = true;
                let _ = kill(pid, Signal::SIGTERM);
            }
            tokio::select! {
                biased;
                _ = fifo.readable(), if !started => {
                    started = true;
                    status.update(name, |report| {
                        report.state = Some(State::Running(ContainerRunning { started_at_millis, ..Default::default() }));
                        report.last_termination.clone_from(&previous);
                    });
                    self.started.send_replace(true);
                }
                exit = child.wait() => break exit?,
                Ok(()) = halt.changed() => {}
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() && !killed => {
                    killed = true;
                    group.kill();
                }
            }
        };
        group.kill();
        self.require_setup()?;
        let started = started || nix::unistd::read(&fifo, &mut [0]).is_ok();
        let code = exit_code(exit);
        let reason = match code {
            0 => TerminatedReason::Completed,
            _ if limits.killed_for_memory() => TerminatedReason::OomKilled,
            _ if started || killed => TerminatedReason::Error,
            _ => TerminatedReason::StartError,
        };
        Ok(terminated(code, reason, started_at_millis))
    }

    /// Each run gets a fresh directory, and with it a fresh `/tmp`.
    fn spawn(&self, limits: &Limits, group: &Group) -> io::Result<(Child, pipe::Receiver)> {
        let [script, fifo, tmp] =
            ["script", "started", "tmp"].map(|name| self.directory.join(name));
        remove_tree(&self.directory)?;
        make_private(&self.directory)?;
        fs::create_dir(&tmp)?;
        fs::write(&script, &self.blueprint.script)?;
        mkfifo(&fifo, Mode::S_IRUSR | Mode::S_IWUSR)?;
        let receiver = pipe::OpenOptions::new()
            .read_write(true)
            .open_receiver(&fifo)?;

        let mut plan = self.blueprint.plan.clone();
        plan.cgroups.clone_from(&limits.groups);
        for (root, target) in [(script, SCRIPT_PATH), (fifo, STARTED_PATH), (tmp, "/tmp")] {
            plan.bind_unless_taken(root, target);
        }
        fs::write(self.directory.join(PLAN_FILE), serde_json::to_vec(&plan)?)?;

        let log = File::options().create(true).append(true).open(&self.log)?;
        // Unlike the program's path, this survives an upgrade while the pod runs.
        let mut command = Command::new("/proc/self/exe");
        command
            .args(["run-pod", "--container"])
            .arg(&self.directory)
            .env_clear();
        command
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log);
        Ok((
            command
                .process_group(group.id.as_raw())
                .kill_on_drop(true)
                .spawn()?,
            receiver,
        ))
    }

    fn require_setup(&self) -> Result<(), Cause> {
        let Some(bytes) = if_present(fs::read(self.directory.join(FAILURE_FILE)))? else {
            return Ok(());
        };
        let (reason, message) = match serde_json::from_slice(&bytes).map_err(io::Error::from)? {
            SetupFailure::Mount(message) => (PodStateReason::VolumeFailed, message),
            SetupFailure::Node(message) => (PodStateReason::SupervisorFailed, message),
        };
        Err(Cause::new(
            reason,
            format!("container {:?}: {message}", self.blueprint.spec.name),
        ))
    }
}

/// One run's process group. It holds the first process of the container's PID namespace, with
/// which all others die.
struct Group {
    id: Pid,
    /// Kills the group when its input closes, as happens even if the supervisor is killed.
    _leader: Child,
}

impl Group {
    fn new() -> io::Result<Self> {
        let mut command = Command::new("/bin/sh");
        command
            .args(["-c", "trap '' TERM INT HUP; read line; kill -KILL 0"])
            .env_clear();
        let leader = command.stdin(Stdio::piped()).process_group(0).spawn()?;
        Ok(Self {
            id: pid(&leader)?,
            _leader: leader,
        })
    }

    fn kill(&self) {
        let _ = killpg(self.id, Signal::SIGKILL);
    }
}

fn pid(child: &Child) -> io::Result<Pid> {
    let id = child.id().ok_or(io::ErrorKind::NotFound)?;
    Ok(Pid::from_raw(id.cast_signed()))
}

fn exit_code(exit: ExitStatus) -> i32 {
    exit.code()
        .unwrap_or_else(|| 128 + exit.signal().unwrap_or_default())
}

/// A kubelet's pauses: none, then 10 s, doubling to 5 minutes.
fn backoff(failures: u32) -> Duration {
    let seconds = failures
        .checked_sub(1)
        .map_or(0, |doublings| 10 << doublings.min(5));
    Duration::from_secs(seconds.min(300))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_five_minutes() {
        let pauses = [0, 1, 2, 5, 6, u32::MAX].map(|failures| backoff(failures).as_secs());
        assert_eq!(pauses, [0, 10, 20, 160, 300, 300]);
    }
}
