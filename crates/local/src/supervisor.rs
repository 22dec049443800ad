//! Keeps processes running, and stops them in order.

use std::{
    cell::RefCell,
    fs::{self, File},
    io::{Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Error, Result, anyhow};
use futures::future::join_all;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    process::{Child, Command},
    sync::watch,
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    directory::{Directory, replace},
    say,
};

/// A process that dies sooner than this probably failed to start.
const SETTLED: Duration = Duration::from_secs(5);
const FAILED_STARTS_REPORTED: u32 = 3;
const RESTART_STEP: Duration = Duration::from_millis(100);
const LONGEST_RESTART_DELAY: Duration = Duration::from_secs(3);

/// Each tier stops before the next, on which it depends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tier {
    Client,
    Server,
    Store,
}

pub(crate) struct Process {
    name: &'static str,
    tier: Tier,
    command: Command,
    stop_signal: Signal,
    sweep: Box<dyn Fn() + Send + Sync>,
}

impl Process {
    pub(crate) fn new(name: &'static str, tier: Tier, command: Command) -> Self {
        Self {
            name,
            tier,
            command,
            stop_signal: Signal::SIGTERM,
            sweep: Box::new(|| ()),
        }
    }

    pub(crate) fn stopped_by(mut self, signal: Signal) -> Self {
        self.stop_signal = signal;
        self
    }

    /// `sweep` clears what a dead process left, before each start and after the last stop.
    pub(crate) fn swept_by(mut self, sweep: impl Fn() + Send + Sync + 'static) -> Self {
        self.sweep = Box::new(sweep);
        self
    }
}

pub(crate) struct Supervisor {
    logs: PathBuf,
    pids: PathBuf,
    running: RefCell<Vec<(Tier, CancellationToken, JoinHandle<()>)>>,
    failing: watch::Sender<Option<&'static str>>,
}

impl Supervisor {
    pub(crate) fn new(directory: &Directory) -> Self {
        Self {
            logs: directory.logs(),
            pids: directory.path("pids"),
            running: RefCell::default(),
            failing: watch::Sender::new(None),
        }
    }

    pub(crate) fn start(&self, process: Process) {
        let (tier, stop) = (process.tier, CancellationToken::new());
        let restarter = Restarter {
            log: self.logs.join(format!("{}.log", process.name)),
            pid_file: self.pids.join(format!("{}.pid", process.name)),
            process,
            stop: stop.clone(),
            failing: self.failing.clone(),
        };
        let task = tokio::spawn(restarter.run());
        self.running.borrow_mut().push((tier, stop, task));
    }

    /// Resolves when some process has failed to start several times running.
    pub(crate) async fn failure(&self) -> Error {
        let mut failing = self.failing.subscribe();
        let name = failing.wait_for(Option::is_some).await;
        let name = name.ok().and_then(|name| *name).unwrap_or("a process");
        let log = self.logs.join(format!("{name}.log"));
        let tail = tail(&log).unwrap_or_default();
        anyhow!("{name} does not start. {} ends:\n{tail}", log.display())
    }

    pub(crate) async fn stop(mut self) {
        for tier in [Tier::Client, Tier::Server, Tier::Store] {
            self.stop_tier(tier).await;
        }
    }

    pub(crate) async fn stop_tier(&mut self, tier: Tier) {
        let running = self.running.get_mut();
        let members = running.extract_if(.., |(its_tier, ..)| *its_tier == tier);
        join_all(members.map(|(_, stop, task)| {
            stop.cancel();
            task
        }))
        .await;
    }
}

struct Restarter {
    process: Process,
    log: PathBuf,
    pid_file: PathBuf,
    stop: CancellationToken,
    failing: watch::Sender<Option<&'static str>>,
}

impl Restarter {
    async fn run(mut self) {
        let name = self.process.name;
        let mut failed_starts = 0u32;
        while !self.stop.is_cancelled() {
            let started = Instant::now();
            let Err(error) = self.live_once().await else {
                break;
            };
            say!(
                "{name} {error:#}; restarting it (see {})",
                self.log.display()
            );
            failed_starts = match started.elapsed() < SETTLED {
                true => failed_starts.saturating_add(1),
                false => 0,
            };
            if failed_starts >= FAILED_STARTS_REPORTED {
                self.failing.send_replace(Some(name));
            }
            let delay = LONGEST_RESTART_DELAY.min(RESTART_STEP * failed_starts);
            self.stop.run_until_cancelled(sleep(delay)).await;
        }
        (self.process.sweep)();
        let _ = fs::remove_file(&self.pid_file);
    }

    /// Succeeds only if the process ended because it was told to.
    async fn live_once(&mut self) -> Result<()> {
        (self.process.sweep)();
        let mut child = self.spawn().context("could not be started")?;
        match self.stop.run_until_cancelled(child.wait()).await {
            Some(status) => Err(anyhow!("ended with {}", status?)),
            None => {
                self.end(child).await;
                Ok(())
            }
        }
    }

    fn spawn(&mut self) -> Result<Child> {
        let log = File::options().create(true).append(true).open(&self.log)?;
        let command = self.process.command.stdout(log.try_clone()?).stderr(log);
        let child = command.spawn()?;
        let pid = child.id().context("no process id")?;
        replace(&self.pid_file, &format!("{pid}\n"))?;
        Ok(child)
    }

    async fn end(&self, mut child: Child) {
        if let Some(pid) = child.id().and_then(|id| i32::try_from(id).ok()) {
            // A stopped process acts on no signal until it is continued.
            for signal in [self.process.stop_signal, Signal::SIGCONT] {
                let _ = kill(Pid::from_raw(pid), signal);
            }
        }
        // Only the stores have anything to save, and an API server would wait a minute for its watchers.
        let grace = match self.process.tier {
            Tier::Client | Tier::Server => Duration::from_secs(2),
            Tier::Store => Duration::from_secs(10),
        };
        if timeout(grace, child.wait()).await.is_err() {
            let _ = child.kill().await;
        }
    }
}

fn tail(log: &Path) -> Result<String> {
    let mut file = File::open(log)?;
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(4096)))?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let mut lines: Vec<_> = text.lines().rev().take(6).collect();
    lines.reverse();
    Ok(lines.join("\n"))
}
