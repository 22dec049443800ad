//! Deterministic simulation: Sluice's real controller, leader, scheduler and webhook run on one thread
//! and on virtual time, against models of Kubernetes and of the store.
//!
//! A seed decides everything that is left to chance, such as how long each message takes. So one seed
//! gives one history, exactly, and a race that it finds can be replayed until it is understood.
//!
//! [`simulate`] runs any story that a test tells. [`trial`] runs the work and the faults that a seed
//! chooses, and has `sluice_checker` judge the result. `SIM_LOG=debug` prints the services' logs.

mod clock;
mod dice;
mod drafts;
mod kubernetes;
mod network;
mod plan;
mod process;
mod services;
mod shared;
mod simulation;
mod trial;

pub use drafts::{NAMESPACE, Submission, job, node, pod, queue};
pub use kubernetes::{EXIT_CODE, PEERS, Policy, SECONDS, STOP_SECONDS, has_ended, node_of, phase};
pub use network::{Link, Trouble};
pub use services::{Service, Victim};
pub use simulation::{Fault, Settings, Simulation, simulate};
pub use trial::{Verdict, trial};
