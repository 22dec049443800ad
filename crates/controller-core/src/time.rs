//! Time as plain numbers that the shell passes in, and the timers that every part keeps.

use std::{
    collections::BTreeSet,
    hash::Hash,
    ops::{Add, AddAssign},
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use sluice_model::fair::Turns;
use sluice_model::{Namespace, Time};

use crate::tables::{Map, trim};

/// A reading of a clock that never goes back: nanoseconds from any start. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Instant(pub u64);

impl Instant {
    /// Zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        let nanos = u64::try_from(span.as_nanos()).unwrap_or(u64::MAX);
        Self(self.0.saturating_add(nanos))
    }
}

/// The present moment, by both clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    /// For timers and leases.
    pub instant: Instant,
    /// For comparing with objects' timestamps, and for writing new ones.
    pub wall: Time,
}

impl Now {
    /// When the wall clock will show `time`, or now if it has already.
    pub fn instant_of(self, time: Time) -> Instant {
        self.instant + time.since(self.wall)
    }
}

impl AddAssign<Duration> for Now {
    fn add_assign(&mut self, span: Duration) {
        (self.instant, self.wall) = (self.instant + span, self.wall + span);
    }
}

/// A time as the API server writes it, such as `2026-01-31T12:00:00Z`.
pub fn rfc3339(time: Time) -> String {
    let time = Timestamp::from_millisecond(time.0).unwrap_or_default();
    time.strftime("%FT%TZ").to_string()
}

/// Things that each fall due at some time.
#[derive(Debug)]
pub struct Timers<T>(BTreeSet<(Instant, T)>);

impl<T> Default for Timers<T> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<T: Ord> Timers<T> {
    pub fn set(&mut self, at: Instant, item: T) {
        self.0.insert((at, item));
    }

    pub fn cancel(&mut self, at: Instant, item: T) {
        self.0.remove(&(at, item));
    }

    /// When the first falls due.
    pub fn due(&self) -> Option<Instant> {
        self.0.first().map(|(at, _)| *at)
    }

    /// The first, if it is due.
    pub fn pop(&mut self, now: Instant) -> Option<T> {
        self.due().filter(|at| *at <= now)?;
        self.0.pop_first().map(|(_, item)| item)
    }
}

/// Things to look at, each once, at the first time that was asked for. Namespaces take turns with
/// those whose time has come.
#[derive(Debug)]
pub struct Agenda<K> {
    times: Timers<K>,
    ripe: Turns<K>,
    /// A time by which all of `ripe` were due.
    ripened: Option<Instant>,
    listed: Map<K, Namespace>,
}

impl<K> Default for Agenda<K> {
    fn default() -> Self {
        Self {
            times: Timers::default(),
            ripe: Turns::default(),
            ripened: None,
            listed: Map::default(),
        }
    }
}

impl<K: Clone + Ord + Hash> Agenda<K> {
    pub fn add(&mut self, namespace: &Namespace, item: &K, at: Instant) {
        if !self.listed.contains_key(item) {
            self.listed.insert(item.clone(), namespace.clone());
            self.times.set(at, item.clone());
        }
    }

    pub fn due(&self) -> Option<Instant> {
        let ripened = self.ripened.filter(|_| !self.ripe.is_empty());
        ripened.or(self.times.due())
    }

    /// Something that is due, of a namespace that passes the test.
    pub fn next(&mut self, now: Instant, may_go: impl FnMut(&Namespace) -> bool) -> Option<K> {
        while let Some((at, item)) = self.times.due().zip(self.times.pop(now)) {
            self.ripe.push_back(self.listed.get(&item)?.clone(), item);
            self.ripened = Some(at);
        }
        let item = self.ripe.pop(may_go)?;
        self.listed.remove(&item);
        trim(&mut self.listed);
        Some(item)
    }
}
