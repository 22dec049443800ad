//! Learns how long jobs run from the runs of like jobs. No I/O, and no clock.
//!
//! A [`History`] keeps the latest runs under each of a job's
//! [`SimilarityKey`](sluice_model::Similarity keys), and from them gives the [`Runtimes`] that a
//! like job may have. The queue and the simulator record runs in one, and pass its changes on to
//! the scheduler, which keeps a copy.

mod history;
mod runtimes;
mod similarity;
#[cfg(test)]
mod tests;

pub use history::{History, cohort};
pub use runtimes::{Expectation, Runtimes};
pub use similarity::{program, program_of, similarity_keys, stem};
