//! Turns Kubernetes objects into the model. No I/O, no clock.
//!
//! A pod becomes a shape ([`pod_shape`]), to which [`Storage`] adds what its claims demand. A Job
//! says how many pods it wants ([`Wanted`]) and what they are made from ([`anonymous_pod`]).
//! What users ask of Sluice itself is in [`keys`], and the kinds that wait suspended are [`Suspendable`].

mod arrival;
mod asks;
pub mod crd;
mod defaults;
mod endings;
mod exits;
pub mod flux_job;
pub mod godel;
mod job;
pub mod job_set;
mod json;
pub mod keys;
pub mod limits;
mod managed;
mod marks;
mod node;
mod object;
mod pin;
pub mod pod_group;
mod preemption;
mod quantity;
pub mod queue;
mod quota;
mod request;
mod selectors;
mod shape;
pub mod slurm;
mod storage;
mod suspendable;
mod text;

pub use arrival::{Arrival, Prospect, Welcome, daemon_shape};
pub use asks::Asks;
pub use defaults::Defaults;
pub use endings::{final_phase, job_ending, pod_ending};
pub use exits::{FailedExit, ended_at, last_failure};
pub use job::{Wanted, anonymous_pod, personalize};
pub use managed::ManagedPods;
pub use marks::{attempt_token, attempt_token_text, trace};
pub use node::node;
pub use object::{ObjectKind, ObjectRef, created_at, field};
pub use pin::{pin_patch, pinned_to};
pub use pod_group::is_short_of_nodes;
pub use preemption::{PreemptionTerms, budget};
pub use quantity::thousandths;
pub use quota::{headroom, pod_charge};
pub use request::pod_request;
pub use shape::{COMPLETION_INDEX, pod_shape};
pub use slurm::{as_partition, slurm_conditions, slurm_progress};
pub use storage::{
    AttachLimits, ClaimRef, DeviceClaim, DeviceSlice, Storage, Volume, VolumeClaim, VolumeClass,
};
pub use suspendable::{BatchJob, PodSet, Suspendable, joins_a_group};
pub use text::{plain_name, text};

/// The grace period of a pod that states none.
pub const DEFAULT_GRACE_SECONDS: i64 = 30;
