//! Traces, from their text to their figures.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod fuzz;
mod kth;
mod queues;
mod replays;
mod traces;

use sluice_scheduler::{Backfill, Settings};
use sluice_simulator::{Run, Workload};

fn replay(workload: &Workload, backfill: Backfill) -> Run<'_> {
    let settings = Settings {
        backfill,
        ..Settings::default()
    };
    workload.replay(settings, || {}).unwrap()
}
