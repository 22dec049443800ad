//! The words that every other crate speaks. No I/O, no clock, no Kubernetes.
//!
//! A controller sees a workload and describes it in a [`Report`], whose [`JobSpec`] has one or
//! more [`Role`]s of identical pods, each with a [`PodShape`]. The queue keeps it as a job in some
//! [`State`], and shows it to a matcher as a [`Demand`]. The matcher answers with a [`Plan`] over
//! the pool's [`Node`]s. Once that is committed, the controller gets an [`Order`].

mod constraints;
pub mod fair;
mod headroom;
mod ids;
mod interner;
mod inventory;
mod numa;
mod planning;
mod reason;
mod resources;
mod run_history;
mod spec;
mod state;
mod tenants;
mod time;
mod trace;
mod workload;

pub use constraints::{
    HostPort, LabelSelector, Labels, NodeSelector, NodeSelectorTerm, Operator, PodAffinityTerm,
    PreferredNodes, PreferredPods, Protocol, Requirement, Spread, Taint, TaintEffect, Toleration,
};
pub use headroom::{Headroom, QuotaCharge};
pub use ids::{
    Attempt, ClusterName, JobId, Namespace, NodeName, PodUid, PoolName, QueueName, RoleId,
    ServiceId, SlurmId,
};
pub use interner::Interner;
pub use inventory::{Backend, InventoryChange, Node, Refusal, UnmanagedPod};
pub use numa::{NumaAsk, NumaNodes, NumaSet};
pub use planning::{
    Change, Demand, Placement, Plan, Preemption, Promise, Retry, Start, Victim, Wait,
};
pub use reason::{Figure, Figures, Measure, Reason, ReasonCode};
pub use resources::{ResourceName, Resources};
pub use run_history::{Fingerprint, PastRun, RunHistory, SimilarityKey};
pub use spec::{JobSpec, Lifetime, PodShape, Role, Topology};
pub use state::{State, SubmitStatus};
pub use tenants::{
    Amounts, Budget, NodeReservation, PreemptionPolicy, QueueSpec, QueueStatus, QueueUsage, Quota,
    Scope, Usage, VictimFilter,
};
pub use time::Time;
pub use trace::Trace;
pub use workload::{
    AttemptToken, Binding, Disruption, Ending, Launch, Member, Notice, Order, Phase, PodRef,
    Progress, Report, SlurmProgress, Suspension, WorkloadKey, WorkloadKind,
};
