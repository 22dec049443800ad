//! Labels as numbers, and indexes from a label to whatever bears it.

use std::hash::Hash;

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::{LabelSelector, Labels, Operator, Requirement};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// A label's key, by its hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Label(u64);

impl Label {
    /// Names the part that two domains share.
    pub(crate) fn and(self, other: Self) -> Self {
        Self(xxh3_64_with_seed(&other.0.to_le_bytes(), self.0))
    }
}

/// How a pool's nodes use one key.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Census {
    pub(crate) nodes: usize,
    pub(crate) domains: usize,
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
pub(crate) struct Postings<T>(FxHashMap<Label, FxHashSet<T>>);

impl<T> Default for Postings<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T: Copy + Ord + Hash> Postings<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn of(&self, label: Label) -> impl ExactSizeIterator<Item = T> {
        let bearers = self.0.get(&label).map(FxHashSet::iter);
        bearers.unwrap_or_default().copied()
    }

    /// What is listed under any of `labels`, or under the default label, once each and in order.
    pub(crate) fn under(&self, labels: &Labels) -> Vec<T> {
        let labels = hashed(labels).map(|(_, label)| label);
        self.bearers(labels.chain([Label::default()]))
    }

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

    /// The bearers of any of `labels`, once each and in order.
    pub(super) fn bearers(&self, labels: impl IntoIterator<Item = Label>) -> Vec<T> {
        let mut bearers = Vec::from_iter(labels.into_iter().flat_map(|label| self.of(label)));
        bearers.sort_unstable();
        bearers.dedup();
        bearers
    }

    /// A superset of what any of `selectors` matches. Absent if the index cannot narrow it.
    pub(super) fn narrow<'a>(
        &self,
        selectors: impl IntoIterator<Item = &'a LabelSelector>,
    ) -> Option<Vec<T>> {
        let size = |test: &&Requirement| listed(test).map(|it| self.of(it).len()).sum::<usize>();
        let mut labels = FxHashSet::default();
        for selector in selectors {
            labels.extend(listed(anchors(selector).min_by_key(size)?));
        }
        Some(self.bearers(labels))
    }
}
