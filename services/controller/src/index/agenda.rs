//! What is to be looked at later, and when.

use std::{
    collections::{BTreeSet, HashMap},
    hash::Hash,
    time::Instant,
};

use crate::tables::trim;

/// Things to look at, each once, at the first time that was asked for.
#[derive(Debug)]
pub(super) struct Agenda<K> {
    times: BTreeSet<(Instant, K)>,
    listed: HashMap<K, ()>,
}

impl<K> Default for Agenda<K> {
    fn default() -> Self {
        Self {
            times: BTreeSet::new(),
            listed: HashMap::new(),
        }
    }
}

impl<K: Clone + Ord + Hash> Agenda<K> {
    pub(super) fn add(&mut self, item: &K, at: Instant) {
        if self.listed.insert(item.clone(), ()).is_none() {
            self.times.insert((at, item.clone()));
        }
    }

    pub(super) fn due(&self) -> Option<Instant> {
        self.times.first().map(|(at, _)| *at)
    }

    pub(super) fn next(&mut self, now: Instant) -> Option<K> {
        self.due().filter(|at| *at <= now)?;
        let (_, item) = self.times.pop_first()?;
        self.listed.remove(&item);
        trim(&mut self.listed);
        Some(item)
    }
}
