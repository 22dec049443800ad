//! What the queue tells a matcher, and what it hears back.

use std::{sync::Arc, time::Duration};

use crate::{
    Attempt, Fingerprint, InventoryChange, JobId, JobSpec, Namespace, NodeName, NodeReservation,
    NumaSet, QueueUsage, Reason, RoleId, RunHistory, Time,
};

/// One slot's place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub role: RoleId,
    pub node: NodeName,
    pub numa_nodes: NumaSet,
}

/// All that a matcher needs to know of one job: what it holds, and what more it wants.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Demand {
    pub id: JobId,
    pub attempt: Attempt,
    pub namespace: Namespace,
    /// Jobs rank by priority, then by this, then by id.
    pub submitted_at: Time,
    /// What the job asks for, with every role that `held` and `wanted` name. How many pods to place
    /// comes from `wanted` and `minimum`. The spec's own minimum is only the size below which
    /// preemption may not cut a divisible job.
    pub spec: Arc<JobSpec>,
    /// Committed slots. They count even if their node is unknown, or too small for them.
    pub held: Vec<Placement>,
    /// Those of `held` whose pods have been told to stop. They still count until they are gone.
    pub leaving: Vec<Placement>,
    /// When the limit or estimate of the held slots began to run. Added slots end with them.
    pub started_at: Option<Time>,
    /// Further slots wanted, by role.
    pub wanted: Vec<(RoleId, u32)>,
    /// The fewest of `wanted` worth proposing at once.
    pub minimum: u32,
    /// Whether it has been granted its spec's `min_resources`. Any [`Start`] grants them. A job that
    /// wants no slots yet waits for a `Start` with no placements.
    pub admitted: bool,
    /// Like jobs wait behind this one, unseen. A pass that starts it ends there, so that they get
    /// their turn ahead of younger work.
    pub more_behind: bool,
    /// What it wants replaces slots that it lost with a node. It goes ahead of the waiting work of
    /// its priority, in any queue.
    pub displaced: bool,
    /// Present once one of its pods has failed.
    pub retry: Option<Box<Retry>>,
}

/// Where a job's pods have failed, so that their successors can try other nodes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Retry {
    /// Nodes to use only if no other will do. No job waits for that.
    pub avoid: Vec<NodeName>,
    /// Those of `held` that are empty, on a node to avoid. Each may be exchanged for a slot
    /// elsewhere by a [`Start`] that `vacates` it, and otherwise stays where it is.
    pub movable: Vec<Placement>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Inventory(InventoryChange),
    /// Replaces all that was known or proposed for the job.
    PutJob(Demand),
    RemoveJob(JobId),
    PutUsage(QueueUsage),
    PutReservation(NodeReservation),
    RemoveReservation(String),
    /// In a snapshot, after its job: the start and nodes that an earlier matcher promised it.
    KeepPromise(JobId, Time, Vec<NodeName>),
    /// Replaces what was known of one kind of job's runs.
    PutRunHistory(Arc<RunHistory>),
    RemoveRunHistory(Namespace, Fingerprint),
}

/// A proposal to give a job slots now. Its proposer counts them as held until told otherwise.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Start {
    pub job: JobId,
    pub attempt: Attempt,
    pub placements: Vec<Placement>,
    /// It goes ahead of a job that has a reservation.
    pub backfill: bool,
    /// If not empty, this adds no slot: it exchanges each of these movable ones for the placement
    /// at the same position.
    pub vacates: Vec<Placement>,
}

/// Slots to take from a job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Victim {
    pub job: JobId,
    pub attempt: Attempt,
    /// Empty for the whole job.
    pub slots: Vec<Placement>,
}

/// A proposal to stop all of these victims, or none, so that a job can start once they have left.
/// Its proposer counts them as leaving until told otherwise, and keeps their room for the job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Preemption {
    pub job: JobId,
    pub attempt: Attempt,
    pub victims: Vec<Victim>,
    /// The longest that the victims' pods may take to stop. Absent to leave them all their time.
    pub most_grace: Option<Duration>,
    /// Jobs with pods that are stopping already, and to which `most_grace` applies too.
    pub hurried: Vec<JobId>,
}

/// Why a job does not have all that it wants.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wait {
    pub job: JobId,
    pub reason: Reason,
    /// The likely time.
    pub estimated_start: Option<Time>,
    /// A time that nine jobs in ten meet. Present with `estimated_start`, and no earlier.
    pub start_by: Option<Time>,
    /// It has a reservation and all in its way has a limit, so `start_by` is a promise.
    pub is_promised: bool,
    /// Present for any reservation, whether its time is promised or only expected.
    pub promise: Option<Promise>,
}

/// The nodes that are reserved for a job from its estimated start.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Promise {
    /// Each once, in order.
    pub nodes: Vec<NodeName>,
    /// Absent for a job that is not expected to end.
    pub until: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub starts: Vec<Start>,
    pub preemptions: Vec<Preemption>,
    /// When to plan again even if nothing changes.
    pub wake_at: Option<Time>,
}
