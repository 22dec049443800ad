//! Pods and Jobs, and the workloads that they make up.
//!
//! A workload is what the queue sees as one job: a pod, a group of pods, or an object that can be
//! suspended. The last is called a Job here, after the first kind that could be.

mod heard;
mod jobs;
mod owners;
mod pod;
mod table;

#[cfg(test)]
pub(crate) use self::table::OWNER_PATIENCE;
pub(crate) use self::table::{Grouping, Scope};
pub use self::{
    heard::Heard,
    jobs::Job,
    pod::{GroupRef, Pod},
    table::{Workload, Workloads},
};
