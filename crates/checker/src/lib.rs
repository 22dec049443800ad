//! Judges whether Sluice kept its promises during a trial: no work lost or run twice, no node or
//! quota overbooked, no gang left part-started, and nothing leaked.
//!
//! A trial submits some [`Work`] under faults, and writes down a [`History`], which [`check`] reads.
//! The trials on a real stack and the simulated ones share this crate. It uses none of Sluice's code,
//! so that it cannot share a mistake with it.

mod history;
mod objects;
mod rules;
mod work;

pub use history::{Event, History, Job, JobRecord, Object, Phase, Pod, SlotRecord};
pub use rules::{Breach, Violation, check};
pub use work::{Form, Tenant, WORK_LABEL, Work};

/// Reads a list of seeds such as `1..50,72`. Ranges include both ends.
pub fn parse_seeds(seeds: &str) -> Option<Vec<u64>> {
    let mut all = Vec::new();
    for part in seeds.split(',') {
        let (first, last) = part.split_once("..").unwrap_or((part, part));
        all.extend(first.parse::<u64>().ok()?..=last.parse().ok()?);
    }
    Some(all).filter(|all| !all.is_empty())
}
