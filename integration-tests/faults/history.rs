//! All that the checker is told: plain data, from the API server, Postgres and Slurm.

use std::{collections::BTreeMap, fmt, ops::Range, time::Duration};

use sqlx::FromRow;

use super::plan::Work;

#[derive(Clone, Debug, Default)]
pub(super) struct History {
    /// What was acknowledged to its submitter.
    pub(super) work: Vec<Work>,
    /// Every change to a pod, Job or node, by the revision of etcd that it made.
    pub(super) events: BTreeMap<u64, Event>,
    pub(super) jobs: Vec<JobRecord>,
    pub(super) slots: Vec<SlotRecord>,
    /// The queues that are still charged for something.
    pub(super) charged_queues: Vec<String>,
    /// The UID that each container on Slurm wrote down as it began.
    pub(super) slurm_runs: Vec<String>,
    /// Slurm's jobs, and the bridge's launches.
    pub(super) left_in_slurm: Vec<String>,
    /// What a DaemonSet needs of every node, and the nodes that its pods are bound to.
    pub(super) daemon_cpus: u32,
    pub(super) daemon_nodes: Vec<String>,
    /// For each of the bystander's pods, from its creation until it was bound or given up on.
    /// Like `faults`, these count from the start of the trial.
    pub(super) bystander_waits: Vec<Range<Duration>>,
    pub(super) faults: Vec<Range<Duration>>,
    /// For people only: when each fault began and ended.
    pub(super) diary: Vec<String>,
}

#[derive(Clone, Debug)]
pub(super) struct Event {
    /// For people only.
    pub(super) seen_at: jiff::Timestamp,
    pub(super) object: Object,
    pub(super) is_gone: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Object {
    Pod(Pod),
    Job(Job),
    Node { name: String, cpus: u32 },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Phase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Pod {
    pub(super) name: String,
    pub(super) uid: String,
    pub(super) work: String,
    /// Tells apart the sets of pods that are made for a submitted job's tries.
    pub(super) attempt_token: Option<String>,
    pub(super) node: Option<String>,
    pub(super) phase: Phase,
    pub(super) is_deleting: bool,
    pub(super) is_preempted: bool,
    pub(super) finalizers: Vec<String>,
}

impl Pod {
    pub(super) fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Succeeded | Phase::Failed)
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Job {
    pub(super) uid: String,
    pub(super) work: String,
    pub(super) is_suspended: bool,
    pub(super) is_complete: bool,
    pub(super) finalizers: Vec<String>,
}

#[derive(Clone, Debug, Default, FromRow)]
pub(super) struct JobRecord {
    pub(super) name: String,
    pub(super) state: String,
    pub(super) closed: bool,
    pub(super) reason: Option<String>,
    pub(super) steps: Vec<String>,
}

#[derive(Clone, Debug, Default, FromRow)]
pub(super) struct SlotRecord {
    pub(super) work: String,
    pub(super) node: String,
    pub(super) pod_uid: Option<String>,
    pub(super) slurm_id: Option<i64>,
    pub(super) is_released: bool,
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
