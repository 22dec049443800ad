//! Labels as numbers, and indexes from a label to whatever bears it.

use std::hash::Hash;

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::{LabelSelector, Labels, Operator, Requirement};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// A label's key, by its hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key(u64);

impl Key {
    pub(crate) fn new(key: &str) -> Self {
        Self(xxh3_64(key.as_bytes()))
    }

    pub(crate) fn with(self, value: &str) -> Label {
        Label(xxh3_64_with_seed(value.as_bytes(), self.0))
    }
}

/// A key with its value, by their hash. On nodes, it names a topology domain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Label(u64);

impl Label {
    /// Names the part that two domains share.
    pub(crate) fn and(self, other: Self) -> Self {
        Self(xxh3_64_with_seed(&other.0.to_le_bytes(), self.0))
    }
}

pub(super) fn hashed(labels: &Labels) -> impl Iterator<Item = (Key, Label)> {
    labels.iter().map(|(key, value)| {
        let key = Key::new(key);
        (key, key.with(value))
    })
}

/// The tests that only a bearer of one of their listed values passes.
pub(super) fn anchors(selector: &LabelSelector) -> impl Iterator<Item = &Requirement> {
    (selector.0.iter()).filter(|test| test.operator == Operator::In)
}

pub(super) fn listed(test: &Requirement) -> impl Iterator<Item = Label> {
    let key = Key::new(&test.key);
    test.values.iter().map(move |value| key.with(value))
}

#[derive(Debug)]
pub(super) struct Postings<T>(FxHashMap<Label, FxHashSet<T>>);

impl<T> Default for Postings<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T: Copy + Eq + Hash> Postings<T> {
    pub(super) fn set(&mut self, label: Label, bearer: T, present: bool) {
        if present {
            self.0.entry(label).or_default().insert(bearer);
        } else if let Some(bearers) = self.0.get_mut(&label) {
            bearers.remove(&bearer);
            if bearers.is_empty() {
                self.0.remove(&label);
            }
        }
    }

    /// The bearers of each of `labels`. Those of one key's values come once each.
    pub(super) fn bearers(&self, labels: impl IntoIterator<Item = Label>) -> Vec<T> {
        let labels: FxHashSet<_> = labels.into_iter().collect();
        let sets = labels.iter().filter_map(|label| self.0.get(label));
        sets.flatten().copied().collect()
    }

    /// A superset of what `selector` matches. Absent if the index cannot narrow it.
    pub(super) fn narrow(&self, selector: &LabelSelector) -> Option<Vec<T>> {
        let size = |test: &&Requirement| -> usize {
            let sets = listed(test).filter_map(|label| self.0.get(&label));
            sets.map(FxHashSet::len).sum()
        };
        Some(self.bearers(listed(anchors(selector).min_by_key(size)?)))
    }
}
