//! Hash tables that iterate in the same order in every run, and changes to them.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
};

pub type Map<K, V> = HashMap<K, V, BuildHasherDefault<DefaultHasher>>;
pub type Set<T> = HashSet<T, BuildHasherDefault<DefaultHasher>>;

/// Below this, shrinking would only make a table grow again.
const LEAST_ROOM: usize = 64;

/// Call after a removal. It halves a table that is three quarters empty, so its cost is amortised.
pub fn trim<K: Eq + Hash, V>(table: &mut Map<K, V>) {
    let room = LEAST_ROOM.max(2 * table.len());
    if table.capacity() > 2 * room {
        table.shrink_to(room);
    }
}

/// Adds a value to the set under a key.
pub fn link<K: Clone + Eq + Hash, V: Eq + Hash>(sets: &mut Map<K, Set<V>>, key: &K, value: V) {
    sets.entry(key.clone()).or_default().insert(value);
}

/// Takes a value from the set under a key, and drops that set if it is then empty.
pub fn unlink<K: Eq + Hash, V: Eq + Hash>(sets: &mut Map<K, Set<V>>, key: &K, value: &V) {
    if let Some(set) = sets.get_mut(key)
        && set.remove(value)
        && set.is_empty()
    {
        sets.remove(key);
    }
}

/// What happened to the object with this identity.
#[derive(Debug)]
pub enum Change<I, T> {
    Put(I, T),
    /// With its last state.
    Deleted(I, T),
    /// It was missing from a new listing.
    Vanished(I),
}

/// A map of either sort.
pub trait Table<I, T> {
    /// Inserts or removes, and returns what was there.
    fn set(&mut self, id: I, value: Option<T>) -> Option<T>;
}

impl<I: Eq + Hash, T, S: BuildHasher> Table<I, T> for HashMap<I, T, S> {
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

impl<I, T> Change<I, T> {
    pub fn id(&self) -> &I {
        let (Self::Put(id, _) | Self::Deleted(id, _) | Self::Vanished(id)) = self;
        id
    }

    /// The object, unless it is gone.
    pub fn outcome(self) -> (I, Option<T>) {
        match self {
            Self::Put(id, value) => (id, Some(value)),
            Self::Deleted(id, _) | Self::Vanished(id) => (id, None),
        }
    }

    /// Keeps only what `read` makes of the object. One that it makes nothing of counts as gone.
    pub fn read<J, U>(
        self,
        identify: impl FnOnce(I) -> J,
        read: impl FnOnce(T) -> Option<U>,
    ) -> Change<J, U> {
        let (id, object) = self.outcome();
        match object.and_then(read) {
            Some(digest) => Change::Put(identify(id), digest),
            None => Change::Vanished(identify(id)),
        }
    }

    /// Returns the states before and after, if they differ.
    pub fn apply(self, table: &mut impl Table<I, T>) -> Option<(I, [Option<T>; 2])>
    where
        I: Clone,
        T: Clone + PartialEq,
    {
        let (id, after) = self.outcome();
        let before = table.set(id.clone(), after.clone());
        (before != after).then_some((id, [before, after]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_shrinks_as_it_drains_and_keeps_what_is_left() {
        let mut table: Map<_, _> = (0..10_000).map(|key| (key, key)).collect();
        for key in 10..10_000 {
            table.remove(&key);
            trim(&mut table);
        }
        assert!(table.capacity() <= 2 * LEAST_ROOM);
        assert_eq!(table, (0..10).map(|key| (key, key)).collect());
    }
}
