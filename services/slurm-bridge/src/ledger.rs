//! Every launch and kept pod, in memory and on shared storage. All methods may block.
//!
//! Beside the runner's files it keeps `launches/NAME/record.json`, `pauses.json`, and `kept/UID` for
//! each pod that has a directory. A record is saved before memory changes, so nobody is told what
//! could be lost.

mod ids;
mod line;
mod pause_file;
mod requests;
mod review;
mod strays;

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File, TryLockError},
    io::{self, ErrorKind},
    mem,
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Context, bail};
use nix::{
    errno::Errno,
    fcntl::{FcntlArg, fcntl},
    libc,
};
use sluice_proto::internal::{KeptPod, Launch, LaunchState, PodState, SlurmCluster, WatchResponse};
use sluice_runner::Store;
use tokio::sync::{broadcast, watch};

pub(crate) use self::review::{Poll, States, Submission};
use self::{
    ids::Ids,
    line::{BacklogId, Line, Refusal},
    pause_file::PauseFile,
    strays::Strays,
};
use crate::{
    judge::{Step, is_final},
    options::Site,
    record::{Member, RECORD_FILE, Record, tidy},
    slurm::{Failure, Partition},
    view::view,
};

/// How many messages a watcher may fall behind before it must start again.
const BACKLOG: usize = 4096;
const PODS_IN_A_MESSAGE: usize = 500;

pub(crate) struct Ledger {
    pub(crate) store: Store,
    root: PathBuf,
    site: Site,
    launches: BTreeMap<String, Tracked>,
    /// The launch of each pod, by UID.
    owners: HashMap<String, String>,
    kept: BTreeMap<String, KeptPod>,
    ids: Ids,
    line: Line,
    pause_file: PauseFile,
    strays: Strays,
    partitions: Option<Vec<Partition>>,
    cluster: SlurmCluster,
    /// What watchers have not been told.
    news: WatchResponse,
    watchers: broadcast::Sender<WatchResponse>,
    _locks: [File; 2],
}

struct Tracked {
    record: Record,
    states: Vec<Option<PodState>>,
    /// Slurm's pending reason, or why the submission has not got through.
    waiting: String,
    /// The refusal that it may have to wait long for. It is kept until Slurm takes the launch, even
    /// if the pause ends first, so that the queue does not take back and give away its room by turns.
    paused_by: Option<Failure>,
    /// When sbatch last ended; `None` while it runs. An earlier poll says nothing of its job.
    quiet_since: Option<Instant>,
    /// A step that is being delayed, and since when.
    delayed: Option<(mem::Discriminant<Step>, Instant)>,
    shown: watch::Sender<Launch>,
}

impl Tracked {
    fn backlog(&self) -> BacklogId {
        BacklogId {
            namespace: self.record.namespace.clone(),
            partition: self.record.partition.clone(),
        }
    }

    fn wait_out(&mut self, refusal: &Refusal) {
        self.waiting = match &refusal.failure {
            Failure::Full(why) => format!("Slurm takes no more jobs until one has ended: {why}"),
            why => format!("Slurm has not taken it yet: {why}"),
        };
        if refusal.persists {
            self.paused_by = Some(refusal.failure.clone());
        }
    }

    fn pods(&self) -> impl Iterator<Item = (&Member, Option<&PodState>)> {
        let states = self.states.iter().map(Option::as_ref);
        self.record.members.iter().zip(states)
    }

    fn unfinished(&self) -> impl Iterator<Item = &Member> {
        let pods = self.pods().filter(|(_, state)| !is_final(*state));
        pods.map(|(member, _)| member)
    }
}

/// Slurm expands `%` in an output's path, and squeue's lines are matched as text.
pub(crate) fn is_plain(path: &Path) -> bool {
    let is_odd = |c: char| c.is_control() || "%\\".contains(c);
    path.to_str().is_some_and(|text| !text.contains(is_odd))
}

fn now() -> i64 {
    sluice_runtime::now().0
}

impl Ledger {
    pub(crate) fn open(
        root: &Path,
        site: Site,
        concurrent_submissions: usize,
    ) -> anyhow::Result<Self> {
        let store = Store::open(root)?;
        let root = root.canonicalize()?;
        if !is_plain(&root) {
            bail!("its path must be UTF-8, without % or \\");
        }

        let locks = lock(&root)?;
        let (pause_file, paused) = PauseFile::open(&root);
        let mut ledger = Self {
            _locks: locks,
            store,
            root,
            site,
            launches: BTreeMap::new(),
            owners: HashMap::new(),
            kept: BTreeMap::new(),
            ids: Ids::default(),
            line: Line::new(concurrent_submissions, paused, Instant::now()),
            pause_file,
            strays: Strays::default(),
            partitions: None,
            cluster: SlurmCluster::default(),
            news: WatchResponse::default(),
            watchers: broadcast::Sender::new(BACKLOG),
        };
        for uid in names_in(&ledger.root.join("kept"))? {
            let text = fs::read_to_string(ledger.kept_file(&uid))?;
            let (namespace, name) = text.split_once('/').unwrap_or_default();
            let pod = KeptPod {
                uid: uid.clone(),
                namespace: namespace.into(),
                name: name.into(),
            };
            ledger.kept.insert(uid, pod);
        }
        for name in names_in(&ledger.launches_dir())? {
            let loaded = ledger.load(&name);
            loaded.with_context(|| format!("cannot load launches/{name}"))?;
        }
        Ok(ledger)
    }

    fn load(&mut self, name: &str) -> io::Result<()> {
        let bytes = match fs::read(self.launches_dir().join(name).join(RECORD_FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return self.store.remove_launch(name);
            }
            other => other?,
        };
        let record: Record = serde_json::from_slice(&bytes)?;
        if let Some(id) = record.job {
            self.ids.take(id, now());
        }
        let states = record.members.iter().map(|m| self.store.state(&m.uid));
        let states = states.map(Result::unwrap_or_default).collect();
        let is_waiting = record.job.is_none() && !record.has_ended();
        self.insert(record, states);
        if let Some(entry) = self.launches.get_mut(name).filter(|_| is_waiting)
            && let Some(refusal) = self.line.refusal_of(&entry.backlog())
        {
            entry.wait_out(refusal);
            self.show(name);
        }
        Ok(())
    }

    fn insert(&mut self, record: Record, states: Vec<Option<PodState>>) {
        let name = record.name.clone();
        let owned = record.members.iter().map(|m| (m.uid.clone(), name.clone()));
        self.owners.extend(owned);
        let entry = Tracked {
            record,
            states,
            waiting: String::new(),
            paused_by: None,
            quiet_since: Some(Instant::now()),
            delayed: None,
            shown: watch::Sender::default(),
        };
        self.launches.insert(name.clone(), entry);
        self.show(&name);
    }

    pub(crate) fn launches_dir(&self) -> PathBuf {
        self.root.join("launches")
    }

    fn kept_file(&self, uid: &str) -> PathBuf {
        self.root.join("kept").join(uid)
    }

    /// Changes a launch's record, if there is one.
    fn amend(&mut self, name: &str, change: impl FnOnce(&mut Record)) -> io::Result<()> {
        let Some(entry) = self.launches.get_mut(name) else {
            return Ok(());
        };
        let mut record = entry.record.clone();
        change(&mut record);
        if record != entry.record {
            record.save(&self.store.launch_dir(name)?)?;
            entry.record = record;
        }
        self.show(name);
        Ok(())
    }

    fn show(&mut self, name: &str) {
        let Some(entry) = self.launches.get(name) else {
            return;
        };
        entry.shown.send_if_modified(|shown| {
            let mut launch = view(&entry.record, &entry.states, &entry.waiting, shown, now());
            launch.paused = entry.paused_by.is_some() && launch.state() == LaunchState::Submitting;
            launch.full = launch.paused && matches!(entry.paused_by, Some(Failure::Full(_)));
            let is_new = launch != *shown;
            if is_new {
                self.news.launches.pop_if(|told| told.name == name);
                self.news.launches.push(launch.clone());
                *shown = launch;
            }
            is_new
        });
    }

    pub(crate) fn partition_of(&self, pool: &str) -> Option<Partition> {
        let mut partitions = self.partitions.iter().flatten();
        partitions.find(|it| it.pool == pool).cloned()
    }

    pub(crate) fn set_partitions(&mut self, partitions: Vec<Partition>) {
        self.set_cluster(SlurmCluster {
            partitions_known: true,
            partitions: partitions.iter().map(Into::into).collect(),
            ..self.cluster.clone()
        });
        self.partitions = Some(partitions);
    }

    fn set_problem(&mut self, problem: Option<&str>) {
        match (problem, self.cluster.answering) {
            (Some(problem), true) => tracing::warn!(problem, "Slurm is not answering"),
            (None, false) => tracing::info!("Slurm is answering"),
            _ => {}
        }
        self.set_cluster(SlurmCluster {
            answering: problem.is_none(),
            problem: tidy(problem.unwrap_or_default()),
            ..self.cluster.clone()
        });
    }

    fn set_cluster(&mut self, cluster: SlurmCluster) {
        if cluster != self.cluster {
            self.news.cluster = Some(cluster.clone());
            self.cluster = cluster;
        }
    }

    pub(crate) fn has_news(&self) -> bool {
        !self.news.launches.is_empty() || !self.news.forgotten_launches.is_empty()
    }

    /// Tells watchers what has changed.
    pub(crate) fn publish(&mut self) {
        let news = mem::take(&mut self.news);
        if news != WatchResponse::default() {
            for message in in_parts(news) {
                // It fails only when nobody is watching.
                let _ = self.watchers.send(message);
            }
        }
    }

    /// A snapshot, and all that follows it.
    pub(crate) fn watch(&mut self) -> (Vec<WatchResponse>, broadcast::Receiver<WatchResponse>) {
        self.publish();
        let launches = self.launches.values();
        let snapshot = in_parts(WatchResponse {
            synced: true,
            cluster: Some(self.cluster.clone()),
            launches: launches.map(|entry| entry.shown.borrow().clone()).collect(),
            kept_pods: self.kept.values().cloned().collect(),
            ..WatchResponse::default()
        });
        (snapshot, self.watchers.subscribe())
    }
}

/// Takes both kinds of lock, since a shared file system may keep either to one machine, as GPFS does
/// `flock`. On NFS they are one kind, so each has its own file. Some file systems have neither.
fn lock(root: &Path) -> anyhow::Result<[File; 2]> {
    let first = File::create(root.join("bridge.lock"))?;
    let second = File::create(root.join("bridge.fcntl.lock"))?;
    let whole = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    if matches!(first.try_lock(), Err(TryLockError::WouldBlock))
        || matches!(
            fcntl(&second, FcntlArg::F_SETLK(&whole)),
            Err(Errno::EAGAIN | Errno::EACCES)
        )
    {
        bail!("another bridge is using it");
    }
    Ok([first, second])
}

/// Splits off launches and pods into messages of bounded size. All else is in the last.
fn in_parts(mut whole: WatchResponse) -> Vec<WatchResponse> {
    let (mut parts, mut part, mut pods) = (Vec::new(), WatchResponse::default(), 0);
    let mut count = |part: &mut WatchResponse, more: usize| {
        pods += more;
        if pods >= PODS_IN_A_MESSAGE {
            parts.push(mem::take(part));
            pods = 0;
        }
    };
    for launch in mem::take(&mut whole.launches) {
        let more = launch.pods.len();
        part.launches.push(launch);
        count(&mut part, more);
    }
    for pod in mem::take(&mut whole.kept_pods) {
        part.kept_pods.push(pod);
        count(&mut part, 1);
    }
    (whole.launches, whole.kept_pods) = (part.launches, part.kept_pods);
    parts.push(whole);
    parts
}

/// Makes the directory if need be. Hidden files, such as NFS leaves, are skipped.
fn names_in(directory: &Path) -> io::Result<Vec<String>> {
    fs::create_dir_all(directory)?;
    let mut names = Vec::new();
    for entry in fs::read_dir(directory)? {
        let name = entry?.file_name().into_string().ok();
        names.extend(name.filter(|name| !name.starts_with('.')));
    }
    Ok(names)
}
