//! One `sluice up`, as a child of the test process.

use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicU32, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use kube::config::{KubeConfigOptions, Kubeconfig};
use nix::sys::signal::Signal;
use sqlx::{PgPool, postgres::PgPoolOptions};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{Answer, Output, PATIENCE, PAUSE, is_alive, pacing, poll, signal};

pub(crate) const SLUICE: &str = env!("CARGO_BIN_EXE_sluice");

const SHORT_TIMEOUTS: &str = "[queue]\nassume_timeout = \"15s\"\nlost_node_grace = \"3s\"\n";

/// Has Go programs collect garbage less often, which saves CPU at the cost of memory. Benchmarks,
/// which are optimised builds, measure Kubernetes with its defaults.
const GO_SETTINGS: Option<(&str, &str)> = match cfg!(debug_assertions) {
    true => Some(("GOGC", "300")),
    false => None,
};

/// Allows for the first start's downloads.
const START_PATIENCE: Duration = Duration::from_secs(900);

/// How many tests may have private stacks at once. Each stack takes most of a gigabyte.
static TURNS: Semaphore = Semaphore::const_new(5);

/// How to start a stack: by default with no nodes and short timeouts.
pub(crate) struct Launch {
    program: PathBuf,
    home: PathBuf,
    dir: PathBuf,
    nodes: u32,
    config: String,
    args: Vec<OsString>,
    turn: Option<SemaphorePermit<'static>>,
}

impl Launch {
    /// Waits until the machine has room for another stack.
    pub(crate) async fn private() -> Self {
        pacing::until_admitted();
        let turn = Some(TURNS.acquire().await.unwrap());
        Self {
            turn,
            ..Self::out_of_turn()
        }
    }

    /// For the second stack of a test that has its turn already.
    pub(crate) fn out_of_turn() -> Self {
        let home = new_home();
        Self {
            program: SLUICE.into(),
            dir: home.join("stack"),
            home,
            nodes: 0,
            config: SHORT_TIMEOUTS.into(),
            args: Vec::new(),
            turn: None,
        }
    }

    pub(crate) fn nodes(self, nodes: u32) -> Self {
        Self { nodes, ..self }
    }

    /// Replaces the whole configuration file, which is TOML.
    pub(crate) fn config(self, text: &str) -> Self {
        Self {
            config: text.into(),
            ..self
        }
    }

    /// Another build of `sluice`.
    pub(crate) fn program(self, program: PathBuf) -> Self {
        Self { program, ..self }
    }

    pub(crate) fn dir(self, dir: PathBuf) -> Self {
        Self { dir, ..self }
    }

    pub(crate) fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.args.push(arg.as_ref().into());
        self
    }

    /// Blocks until the stack is ready.
    pub(crate) fn start(self) -> Arc<Stack> {
        self.try_start().unwrap_or_else(|why| panic!("{why}"))
    }

    fn try_start(self) -> Result<Arc<Stack>, String> {
        fs::write(self.home.join("config.toml"), &self.config).unwrap();
        let stack = Stack {
            child: Mutex::new(self.spawn()),
            launch: self,
            env: Mutex::default(),
        };
        stack.until_ready().map(|()| Arc::new(stack))
    }

    fn spawn(&self) -> Child {
        let mut log = File::options();
        let log = log
            .create(true)
            .append(true)
            .open(self.home.join("up.log"))
            .unwrap();
        let mut command = Command::new(&self.program);
        command
            .args(["tether", "--parent", &std::process::id().to_string()])
            .args(["--signal", "SIGKILL", "--"])
            .arg(&self.program)
            .args(["up", "--nodes", &self.nodes.to_string(), "--dir"])
            .arg(&self.dir)
            .arg("--config")
            .arg(self.home.join("config.toml"))
            .args(&self.args)
            .envs(GO_SETTINGS)
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        // A tethered child dies with the thread that started it, so that one must outlive the test.
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            sender.send(command.spawn()).unwrap();
            loop {
                thread::park();
            }
        });
        receiver.recv().unwrap().unwrap()
    }
}

/// Outside the checkout, whose path may be too long for Slurm's sockets. A failed test's logs stay
/// there until the next run.
fn new_home() -> PathBuf {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
        let all = std::env::temp_dir().join(format!("sluice-{}", nix::unistd::getuid()));
        for run in fs::read_dir(&all).into_iter().flatten().flatten() {
            let owner = run.file_name().to_string_lossy().parse();
            if owner.is_ok_and(|pid| pid == std::process::id() || !is_alive(pid)) {
                let _ = fs::remove_dir_all(run.path());
            }
        }
        all.join(std::process::id().to_string())
    });
    let home = ROOT.join(COUNT.fetch_add(1, Ordering::Relaxed).to_string());
    fs::create_dir_all(&home).unwrap();
    home
}

pub(crate) struct Stack {
    launch: Launch,
    child: Mutex<Child>,
    env: Mutex<HashMap<String, String>>,
}

impl Stack {
    /// Started on first use. Nothing in it may be killed or frozen.
    pub(crate) fn shared() -> Arc<Self> {
        static SHARED: LazyLock<Result<Arc<Stack>, String>> =
            LazyLock::new(|| Launch::out_of_turn().try_start());
        pacing::until_admitted();
        SHARED.clone().unwrap_or_else(|why| panic!("{why}"))
    }

    fn until_ready(&self) -> Result<(), String> {
        let (env, deadline) = (self.dir().join("env"), Instant::now() + START_PATIENCE);
        while !env.exists() {
            let ended = self.child.lock().unwrap().try_wait().unwrap();
            if ended.is_some() || Instant::now() > deadline {
                return Err(format!(
                    "`sluice up` did not get ready\n{}",
                    self.log_tails()
                ));
            }
            thread::sleep(PAUSE);
        }
        let mut shell = Command::new("sh");
        shell
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap());
        let listing = Output::of(shell.args(["-c", r#". "$0" && env -0"#]).arg(env)).ok();
        let variables = listing
            .split('\0')
            .filter_map(|entry| entry.split_once('='));
        *self.env.lock().unwrap() = variables.map(|(k, v)| (k.into(), v.into())).collect();
        Ok(())
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.launch.dir
    }

    /// The process id of `sluice up` itself.
    pub(crate) fn own_pid(&self) -> u32 {
        self.child.lock().unwrap().id()
    }

    /// A variable that `env` exports.
    pub(crate) fn var(&self, name: &str) -> String {
        let value = self.env.lock().unwrap().get(name).cloned();
        value.unwrap_or_else(|| panic!("env does not export {name}"))
    }

    /// Signals `sluice up`, and waits for it to end.
    pub(crate) fn stop(&self, how: Signal) -> ExitStatus {
        let mut child = self.child.lock().unwrap();
        if child.try_wait().unwrap().is_none() {
            signal(child.id(), how);
        }
        let deadline = Instant::now() + PATIENCE;
        while child.try_wait().unwrap().is_none() && Instant::now() < deadline {
            thread::sleep(PAUSE);
        }
        let _ = child.kill();
        child.wait().unwrap()
    }

    /// Runs `sluice up` again on the same directory, after [`Self::stop`].
    pub(crate) fn resume(&self) {
        let _ = fs::remove_file(self.dir().join("env"));
        *self.child.lock().unwrap() = self.launch.spawn();
        self.until_ready().unwrap_or_else(|why| panic!("{why}"));
    }

    /// A program such as `kubectl`, `psql` or `sluice`, as run by a shell that has read `env`.
    pub(crate) fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(self.env.lock().unwrap().iter());
        command.env("HOME", &self.launch.home).envs(GO_SETTINGS);
        command
    }

    /// The administrator's client. It belongs to the calling test's runtime.
    pub(crate) async fn client(&self) -> kube::Client {
        let file = Kubeconfig::read_from(self.var("KUBECONFIG")).unwrap();
        let config =
            kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
        let mut config = config.unwrap();
        config.proxy_url = None;
        config.try_into().unwrap()
    }

    /// A pool that waits out a restart of Postgres. It belongs to the calling test's runtime.
    pub(crate) fn database(&self) -> PgPool {
        let options = PgPoolOptions::new()
            .max_connections(2)
            .acquire_timeout(PATIENCE);
        options.connect_lazy(&self.var("DATABASE_URL")).unwrap()
    }

    /// Asks until the answer is `true` or `Some`.
    pub(crate) async fn eventually<A: Answer>(
        &self,
        what: &str,
        probe: impl AsyncFnMut() -> A,
    ) -> A::Value {
        let answer = poll(probe).await;
        answer.unwrap_or_else(|| panic!("timed out waiting for {what}\n{}", self.log_tails()))
    }

    /// What `sluice up` itself has printed.
    pub(crate) fn printed(&self) -> String {
        fs::read_to_string(self.launch.home.join("up.log")).unwrap_or_default()
    }

    pub(crate) fn log(&self, name: &str) -> String {
        let bytes = fs::read(self.dir().join(format!("logs/{name}.log")));
        String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
    }

    pub(crate) fn log_tails(&self) -> String {
        let names = ["webhook", "controller", "queue", "matcher", "postgres"];
        let logs = names.map(|name| (name, self.log(name)));
        let mut text = format!("logs are in {}\n", self.dir().join("logs").display());
        for (name, log) in [("sluice up", self.printed())].into_iter().chain(logs) {
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(15)..].join("\n");
            text += &format!("--- {name}\n{tail}\n");
        }
        text
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        self.stop(Signal::SIGTERM);
        if !thread::panicking() {
            let _ = fs::remove_dir_all(&self.launch.home);
        }
    }
}
