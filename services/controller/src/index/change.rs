//! A change to one object, and applying it to a table of its kind.

use std::{
    collections::{BTreeMap, HashMap},
    hash::Hash,
};

/// What happened to the object with this identity.
#[derive(Debug)]
pub(crate) enum Change<I, T> {
    Put(I, T),
    /// With its last state.
    Deleted(I, T),
    /// It was missing from a new listing.
    Vanished(I),
}

pub(super) trait Table<I, T> {
    fn set(&mut self, id: I, value: Option<T>) -> Option<T>;
}

impl<I: Eq + Hash, T> Table<I, T> for HashMap<I, T> {
    fn set(&mut self, id: I, value: Option<T>) -> Option<T> {
        match value {
            Some(value) => self.insert(id, value),
            None => self.remove(&id),
        }
    }
}

impl<I: Ord, T> Table<I, T> for BTreeMap<I, T> {
    fn set(&mut self, id: I, value: Option<T>) -> Option<T> {
        match value {
            Some(value) => self.insert(id, value),
            None => self.remove(&id),
        }
    }
}

impl<I: Clone, T: Clone + PartialEq> Change<I, T> {
    pub(super) fn outcome(self) -> (I, Option<T>) {
        match self {
            Self::Put(id, value) => (id, Some(value)),
            Self::Deleted(id, _) | Self::Vanished(id) => (id, None),
        }
    }

    /// Returns the states before and after, if they differ.
    pub(super) fn apply(self, table: &mut impl Table<I, T>) -> Option<(I, [Option<T>; 2])> {
        let (id, after) = self.outcome();
        let before = table.set(id.clone(), after.clone());
        (before != after).then_some((id, [before, after]))
    }
}
