//! Learns how long jobs run from the runs of like jobs. No I/O, and no clock.
//!
//! A [`History`] keeps the latest runs under each of a job's [`Kin`](sluice_model::Kin), and from
//! them gives the [`Runtimes`] that a like job may have. The queue and the simulator record runs in
//! one, and pass its changes on to the scheduler, which keeps a copy.

mod history;
mod kinship;
mod runtimes;
#[cfg(test)]
mod tests;

use std::time::Duration;

use sluice_model::Time;

pub use history::{History, cohort};
pub use kinship::{kin, program, program_of, stem};
pub use runtimes::{Expectation, Runtimes};

/// A rough estimated start and start-by time for a job that no matcher sees.
///
/// It is `behind` places, from 1, behind a `window` of like jobs, the last of which has the times
/// `edge`. The line is taken to go on moving as fast as the window does.
pub fn extrapolate(edge: (Time, Time), window: usize, behind: usize, now: Time) -> (Time, Time) {
    let later = |time: Time| {
        let wait = time.since(now).max(Duration::from_secs(1));
        let more = wait.as_secs_f64() * behind as f64 / window.max(1) as f64;
        time.max(now) + Duration::try_from_secs_f64(more).unwrap_or(Duration::MAX)
    };
    (later(edge.0), later(edge.1))
}
