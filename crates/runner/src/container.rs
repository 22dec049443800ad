//! One container: its runs, restarts and end.

use std::{
    cell::{Cell, OnceCell},
    convert::Infallible,
    fs::{self, File},
    future::pending,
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
use sluice_proto::internal::{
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
    actions::Target,
    blueprint::Blueprint,
    cgroup::Limits,
    enter::{FAILURE_FILE, PLAN_FILE, SetupFailure},
    files::{if_present, make_private, remove_tree},
    probes::{self, Fault, Health},
    script::{SCRIPT_PATH, STARTED_PATH},
    status::{Cause, STOPPED_BECAUSE, Status, now, terminated, waiting},
};

/// A run this long clears the backoff, as with a kubelet.
const STABLE: Duration = Duration::from_secs(600);
/// From TERM to KILL when `preStop` used up the grace period, as with a kubelet.
const AFTER_HOOK: Duration = Duration::from_secs(2);

/// Once set, the container gets TERM, and KILL at that time.
pub(crate) type Halt = watch::Receiver<Option<Instant>>;

pub(crate) struct Container {
    pub(crate) blueprint: Blueprint,
    pub(crate) policy: RestartPolicy,
    pub(crate) directory: PathBuf,
    pub(crate) log: PathBuf,
    /// The pod's grace period.
    pub(crate) grace: Duration,
    /// Set once its `postStart` hook and its startup probe have passed.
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
            let (end, was_unhealthy) = self.run(status, halt.clone()).await?;
            let succeeded = end.exit_code == 0;
            if began.elapsed() >= STABLE {
                failures = 0;
            }
            let again = match self.policy {
                RestartPolicy::Always => true,
                RestartPolicy::OnFailure => !succeeded || was_unhealthy,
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

    /// Returns its end, and whether a probe or a hook brought that about.
    async fn run(&self, status: &Status, halt: Halt) -> Result<(ContainerTerminated, bool), Cause> {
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
        let run = Run {
            container: self,
            status,
            target: Target {
                blueprint: &self.blueprint,
                apptainer: pid(&child)?,
                cgroups: &limits.groups,
            },
            started_at_millis: now(),
            began: Cell::new(false),
            starting: Cell::new(true),
            killed: Cell::new(false),
            fault: OnceCell::new(),
        };

        let exit = tokio::select! {
            biased;
            never = run.tend(&fifo, &group, halt) => match never {},
            exit = child.wait() => exit?,
        };
        group.kill();
        self.require_setup()?;
        let began = run.began.get() || nix::unistd::read(&fifo, &mut [0]).is_ok();
        let code = exit_code(exit);
        let reason = match code {
            0 => TerminatedReason::Completed,
            _ if limits.killed_for_memory() => TerminatedReason::OomKilled,
            _ if began || run.killed.get() => TerminatedReason::Error,
            _ => TerminatedReason::StartError,
        };
        let mut end = terminated(code, reason, run.started_at_millis);
        if let Some(fault) = run.fault.get() {
            end.message = format!("{STOPPED_BECAUSE} {fault}");
        }
        Ok((end, run.fault.get().is_some()))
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
        plan.bind_unless_taken(script, SCRIPT_PATH);
        plan.bind_unless_taken(fifo, STARTED_PATH);
        if !plan.read_only {
            plan.bind_unless_taken(tmp, "/tmp");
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

/// One run of a container, from the start of its Apptainer.
struct Run<'a> {
    container: &'a Container,
    status: &'a Status,
    target: Target<'a>,
    started_at_millis: i64,
    /// Whether its command has been started.
    began: Cell<bool>,
    /// Whether its `postStart` hook or its startup probe has yet to pass.
    starting: Cell<bool>,
    killed: Cell<bool>,
    /// Why a probe or a hook had it stopped.
    fault: OnceCell<String>,
}

impl Run<'_> {
    /// Probes it, and stops it when it is told to or has a fault. The caller waits for its end.
    async fn tend(&self, fifo: &pipe::Receiver, group: &Group, mut halt: Halt) -> Infallible {
        // Until its command runs, nothing in the container could catch a TERM.
        tokio::select! {
            biased;
            _ = fifo.readable() => self.began.set(true),
            () = until_due(&mut halt, None) => {}
        }
        if self.began.get() {
            let fault = tokio::select! {
                biased;
                fault = self.watch() => Some(fault),
                Ok(_) = halt.wait_for(Option::is_some) => None,
            };
            let own_deadline = fault.map(|fault| {
                self.show(self.starting.get(), true, Some(fault.message.clone()));
                let _ = self.fault.set(fault.message);
                Instant::now() + fault.grace.unwrap_or(self.container.grace)
            });
            self.stop(&mut halt, own_deadline).await;
        }
        self.killed.set(true);
        group.kill();
        pending().await
    }

    async fn watch(&self) -> Fault {
        let (spec, began) = (&self.container.blueprint.spec, Instant::now());

        if spec.post_start.is_some() || spec.startup_probe.is_some() {
            self.show(true, true, None);
        }
        if let Some(hook) = &spec.post_start
            && let Err(error) = self.target.act(hook).await
        {
            let message = format!("its postStart hook failed: {error:#}");
            return Fault {
                message,
                grace: None,
            };
        }
        let tell = |health| {
            match health {
                Health::Ready => self.show(false, false, None),
                Health::Unready(why) => self.show(false, true, why),
            }
            self.container.started.send_replace(true);
        };
        probes::watch(
            spec,
            began,
            async |action| self.target.probe(action).await,
            tell,
        )
        .await
    }

    fn show(&self, starting: bool, unready: bool, why: Option<String>) {
        self.starting.set(starting);
        let running = ContainerRunning {
            started_at_millis: self.started_at_millis,
            starting,
            unready,
        };
        self.status
            .running(&self.container.blueprint.spec.name, running, why);
    }

    /// Runs `preStop`, sends TERM, and returns when KILL is due.
    async fn stop(&self, halt: &mut Halt, own_deadline: Option<Instant>) {
        let spec = &self.container.blueprint.spec;
        let has_time = deadline(halt, own_deadline).is_some_and(|due| due > Instant::now());
        let mut overran = false;
        if let Some(hook) = spec.pre_stop.as_ref().filter(|_| has_time) {
            let outcome = tokio::select! {
                outcome = self.target.act(hook) => outcome,
                () = until_due(halt, own_deadline) => {
                    overran = true;
                    Err(anyhow::anyhow!("it outlasted the grace period"))
                }
            };
            if let Err(error) = outcome {
                self.status.warn(format!(
                    "container {:?}: its preStop hook failed: {error:#}",
                    spec.name
                ));
            }
        }
        let _ = kill(self.target.apptainer, Signal::SIGTERM);
        match overran {
            true => sleep(AFTER_HOOK).await,
            false => until_due(halt, own_deadline).await,
        }
    }
}

fn deadline(halt: &mut Halt, own: Option<Instant>) -> Option<Instant> {
    halt.borrow_and_update().into_iter().chain(own).min()
}

/// Waits for the earlier of two deadlines, of which `halt`'s may be set or moved meanwhile.
async fn until_due(halt: &mut Halt, own: Option<Instant>) {
    loop {
        let due = deadline(halt, own);
        tokio::select! {
            Ok(()) = halt.changed() => {}
            () = async { match due { Some(due) => sleep_until(due).await, None => pending().await } } => return,
        }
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

pub(crate) fn exit_code(exit: ExitStatus) -> i32 {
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
