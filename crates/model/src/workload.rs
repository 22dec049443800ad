//! What a controller tells the queue, and what it is told to do.
//!
//! Both directions carry whole states rather than events, so any message may be repeated, and a
//! newer one for the same workload replaces an older.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{
    Attempt, JobId, JobSpec, Labels, Namespace, NodeName, NumaSet, PodUid, PoolName, Reason,
    RoleId, SlurmId, State, Time, Trace,
};

crate::state::words! {
    WorkloadKind {
        /// One pod, bare or with an owner that cannot be suspended, such as a Deployment.
        Pod,
        /// An object that makes its own pods and can be suspended. Its word is that of the one such
        /// kind that can be submitted.
        Suspendable = "Job",
/// Pods that share `sluice.dev/group`.
        Group,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WorkloadKey {
    pub kind: WorkloadKind,
    pub namespace: Namespace,
    /// The object's UID, or a group's name.
    pub id: Arc<str>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodRef {
    pub uid: PodUid,
    pub name: Arc<str>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    /// Unbound, and free to be given any slot of its role.
    Waiting,
    /// Ungated and tied to this node for good, but not yet bound by the default scheduler.
    Pinned(NodeName),
    Bound(NodeName),
    /// Bound and being deleted, so still using its node.
    Terminating(NodeName),
    Succeeded,
    Failed,
    /// Failed because its node's kubelet would not admit it.
    Rejected,
}

impl Phase {
    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Rejected)
    }
}

/// One of a workload's pods. Unbound pods that are being deleted are left out.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Member {
    pub pod: PodRef,
    /// One of the report's roles, unless the pod has ended.
    pub role: RoleId,
    pub phase: Phase,
    /// Whether a controller owns it, and so may replace it.
    pub owned: bool,
    /// Absent unless it is on a Slurm pool, and something is known of it there.
    pub slurm: Option<Box<SlurmProgress>>,
}

/// How far a pod has got in Slurm.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SlurmProgress {
    pub id: Option<SlurmId>,
    /// The real node, once Slurm has started it.
    pub node: Option<NodeName>,
    /// Why it has not started, or why it failed.
    pub reason: Option<Reason>,
}

/// Pods that start together as one Slurm job, once all are bound to its partition's node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    pub name: Arc<str>,
    /// Its unfinished pods, by slot number.
    pub pods: BTreeMap<u32, PodRef>,
    pub limit: Option<Duration>,
    /// Launches that wait for Slurm to take them go by priority, and then the oldest job first.
    pub priority: i32,
    pub job: JobId,
    /// The id that has been committed. Only that Slurm job may be released from its hold.
    pub slurm_id: Option<SlurmId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Ending {
    Succeeded,
    Failed(Reason),
    /// Seen to be deleted before it had a result.
    Deleted,
    /// Found to be missing, with its last moments unseen.
    Vanished,
}

/// Whether Sluice has suspended or resumed a workload, as by a Job's `spec.suspend`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Suspension {
    /// Suspended by Sluice, which may resume it.
    Suspended,
    /// Resumed by Sluice.
    Resumed,
    /// Suspended by its user, or never suspended at all; and everything that cannot be suspended.
    Untouched,
}

/// Ties objects to the submitted job that they were created for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AttemptToken {
    /// Cannot be guessed: at most 48 lower-case letters, digits and '-'.
    pub token: Arc<str>,
    pub attempt: Attempt,
}

/// Everything that a controller now sees of one workload.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Report {
    pub key: WorkloadKey,
    /// The kind that users are shown: `Pod`, `Group`, or that of the object, such as `Job`.
    pub object_kind: Arc<str>,
    pub name: Arc<str>,
    pub created_at: Time,
    /// The highest attempt in any order received, once no write for an earlier one is in flight.
    pub attempt: Attempt,
    pub spec: Arc<JobSpec>,
    pub members: Vec<Member>,
    pub suspension: Suspension,
    /// An object such as a PodGroup declares this group, and none of its pods has been placed yet.
    /// It is then a job even while it has no pods.
    pub declared: bool,
    /// What keeps it out of the queue, other than a group's missing members.
    pub blocker: Option<Reason>,
    /// For a group, set only when no pod is left at all, or when the last has ended and its owner
    /// says that it succeeded. Otherwise the queue works out its result.
    pub ending: Option<Ending>,
    /// The Pod's or Job's own, or those of a group's oldest pod.
    pub labels: Arc<Labels>,
    /// That of the container that failed last, if any has; 0 if all its pods succeeded before any was deleted.
    pub exit_code: Option<i32>,
    pub attempt_token: Option<AttemptToken>,
    /// It is a party to a joint reservation: once placed it holds its slots, with no deadline, and
    /// is not bound until this is false. A blocker makes it let go.
    pub awaits_quorum: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    pub pod: PodRef,
    pub node: NodeName,
    pub numa_nodes: NumaSet,
    pub slot: u32,
}

/// What remains to be done to a workload. It stands until done or replaced, and may be empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Order {
    pub key: WorkloadKey,
    pub attempt: Attempt,
    /// Whether to resume the workload or to suspend it. `Untouched` asks nothing.
    pub suspension: Suspension,
    /// Bind these pods, or pin and ungate those that the default scheduler binds.
    pub bind: Vec<Binding>,
    /// Delete these pods, each with its own grace period.
    pub evict: Vec<PodRef>,
    /// It is out of time: fail the Job, or else stop and fail its pods on Slurm.
    pub expire: bool,
    pub launches: Vec<Launch>,
    /// Done before anything else in the order stops these pods.
    pub disruption: Option<Disruption>,
    pub trace: Option<Trace>,
}

/// Pods that are being preempted, and are to be marked with the `DisruptionTarget` condition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disruption {
    pub pods: Vec<PodRef>,
    pub reason: Reason,
    /// How long they have to checkpoint. Absent for each pod's own grace period.
    pub grace: Option<Duration>,
    /// A longer grace period is cut to this, even that of a pod which is being deleted already.
    pub most_grace: Option<Duration>,
}

/// Something to tell the workload's user, as an event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    pub key: WorkloadKey,
    pub reason: Reason,
}

/// Where a job stands, for the objects that mirror it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Progress {
    pub key: WorkloadKey,
    pub state: State,
    /// Its owner may make its pods: it has been granted its `minResources` or has none, and nothing
    /// else is in its way.
    pub admitted: bool,
    /// The node of each slot, in Slurm's own terms once it has started there.
    pub nodes: Vec<NodeName>,
    /// It awaits a quorum, with slots committed and pods ready for its minimum.
    pub holding: bool,
    pub pool: Option<PoolName>,
    /// The other pools that it has been offered to.
    pub passed_over: Vec<PoolName>,
    /// The nodes that are reserved for it, or being freed for it.
    pub promised: Vec<NodeName>,
}
