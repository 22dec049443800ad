//! What is to be looked at later, and when.

use std::{
    collections::{BTreeSet, HashMap},
    hash::Hash,
    time::Instant,
};

use sluice_model::Namespace;

use crate::{fair::Turns, tables::trim};

/// Things to look at, each once, at the first time that was asked for. Namespaces take turns with
/// those whose time has come.
#[derive(Debug)]
pub(crate) struct Agenda<K> {
    times: BTreeSet<(Instant, K)>,
    ripe: Turns<K>,
    /// A time by which all of `ripe` were due.
    ripened: Option<Instant>,
    listed: HashMap<K, Namespace>,
}

impl<K> Default for Agenda<K> {
    fn default() -> Self {
        Self {
            times: BTreeSet::new(),
            ripe: Turns::default(),
            ripened: None,
            listed: HashMap::new(),
        }
    }
}

impl<K: Clone + Ord + Hash> Agenda<K> {
    pub(crate) fn add(&mut self, namespace: &Namespace, item: &K, at: Instant) {
        if !self.listed.contains_key(item) {
            self.listed.insert(item.clone(), namespace.clone());
            self.times.insert((at, item.clone()));
        }
    }

    pub(crate) fn due(&self) -> Option<Instant> {
        let ripened = self.ripened.filter(|_| !self.ripe.is_empty());
        ripened.or(self.times.first().map(|(at, _)| *at))
    }

    /// Something that is due, of a namespace that passes the test.
    pub(crate) fn next(
        &mut self,
        now: Instant,
        may_go: impl FnMut(&Namespace) -> bool,
    ) -> Option<K> {
        while self.times.first().is_some_and(|(at, _)| *at <= now) {
            let (at, item) = self.times.pop_first()?;
            self.ripe.push_back(self.listed.get(&item)?.clone(), item);
            self.ripened = Some(at);
        }
        let item = self.ripe.pop(may_go)?;
        self.listed.remove(&item);
        trim(&mut self.listed);
        Some(item)
    }
}
