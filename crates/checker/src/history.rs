//! All that the checker is told: plain data, from the API server, Postgres and Slurm.

use std::{collections::BTreeMap, fmt, ops::Range, time::Duration};

use crate::Work;

#[derive(Clone, Debug, Default)]
pub struct History {
    /// What was acknowledged to its submitter.
    pub work: Vec<Work>,
    /// Every change to a pod, Job or node, by the revision of etcd that it made.
    pub events: BTreeMap<u64, Event>,
    pub jobs: Vec<JobRecord>,
    pub slots: Vec<SlotRecord>,
    /// The queues that are still charged for something.
    pub charged_queues: Vec<String>,
    /// The UID that each container on Slurm wrote down as it began.
    pub slurm_runs: Vec<String>,
    /// Slurm's jobs, and the bridge's launches.
    pub left_in_slurm: Vec<String>,
    /// What a DaemonSet needs of every node, and the nodes that its pods are bound to.
    pub daemon_cpus: u32,
    pub daemon_nodes: Vec<String>,
    /// For each of the bystander's pods, from its creation until it was bound or given up on.
    /// Like `faults`, these count from the start of the trial.
    pub bystander_waits: Vec<Range<Duration>>,
    pub faults: Vec<Range<Duration>>,
    /// For people only: when each fault began and ended.
    pub diary: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Event {
    /// For people only.
    pub seen_at: jiff::Timestamp,
    pub object: Object,
    pub is_gone: bool,
}

#[derive(Clone, Debug)]
pub enum Object {
    Pod(Pod),
    Job(Job),
    Node { name: String, cpus: u32 },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
}

#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub name: String,
    pub uid: String,
    pub work: String,
    /// Tells apart the sets of pods that are made for a submitted job's tries.
    pub attempt_token: Option<String>,
    pub node: Option<String>,
    pub phase: Phase,
    pub is_deleting: bool,
    pub is_preempted: bool,
    pub finalizers: Vec<String>,
}

impl Pod {
    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Succeeded | Phase::Failed)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Job {
    pub uid: String,
    pub work: String,
    pub is_suspended: bool,
    pub is_complete: bool,
    pub finalizers: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct JobRecord {
    pub name: String,
    pub state: String,
    pub closed: bool,
    pub reason: Option<String>,
    pub steps: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct SlotRecord {
    pub work: String,
    pub node: String,
    pub pod_uid: Option<String>,
    pub slurm_id: Option<i64>,
    pub is_released: bool,
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.diary.iter().try_for_each(|it| writeln!(f, "{it}"))?;
        self.work.iter().try_for_each(|it| writeln!(f, "{it:?}"))?;
        for (revision, event) in &self.events {
            let fate = if event.is_gone { "gone" } else { "is" };
            let (at, object) = (event.seen_at, &event.object);
            writeln!(f, "{at:.3} {revision} {fate} {object:?}")?;
        }
        for job in &self.jobs {
            writeln!(f, "{} {} {:?}", job.name, job.state, job.reason)?;
            (job.steps.iter()).try_for_each(|it| writeln!(f, "{it} ({})", job.name))?;
        }
        self.slots.iter().try_for_each(|it| writeln!(f, "{it:?}"))
    }
}
