//! Decides where and when jobs run. No I/O, no clock, no Kubernetes client.
//!
//! One engine, `graph`, holds a containment tree with usage over time. Two fronts match against it:
//!
//! - [`Scheduler`] plans pods. `fleet` mirrors a pool's nodes and the holds on them, `place` finds
//!   room for one gang, `backlog` orders each queue's waiting jobs, `tenants` shares the pool
//!   between queues, and `scheduler` runs a backfill policy over those, preempts, and explains.
//! - [`flux`] answers Fluxion's operations for jobspecs.

mod backlog;
mod fleet;
pub mod flux;
mod graph;
mod place;
mod scheduler;
mod settings;
mod tenants;

pub use scheduler::Scheduler;
pub use settings::{Backfill, Policy, Settings, UnknownChoice};
