//! When starting jobs last made progress.
//!
//! A job's time to start does not run while jobs that were placed before it are still getting their
//! pods made and bound, since it may simply be waiting its turn. Later jobs excuse nothing, so a
//! steady stream of them cannot keep a stuck job on its nodes.

use std::{collections::BTreeMap, time::Duration};

use sluice_model::Time;

/// By the time at which a job was placed, when it last made progress. Both rise together, since an
/// entry is dropped once a job that was placed earlier makes progress later.
#[derive(Default)]
pub(super) struct Starts(BTreeMap<Time, Time>);

impl Starts {
    /// Progress that is older than `memory` is forgotten.
    pub(super) fn note(&mut self, placed_at: Time, now: Time, memory: Duration) {
        self.0.split_off(&placed_at);
        self.0.insert(placed_at, now);
        while let Some(first) = self.0.first_entry().filter(|it| *it.get() + memory < now) {
            first.remove();
        }
    }

    /// The last progress of any job that was placed no later than this.
    pub(super) fn last_ahead_of(&self, placed_at: Time) -> Option<Time> {
        self.0.range(..=placed_at).next_back().map(|(_, &at)| at)
    }
}
