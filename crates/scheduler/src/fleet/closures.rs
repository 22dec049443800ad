//! Operators' reservations of nodes, called closures here to tell them from jobs' reservations.
//!
//! Nothing is planned past a queue's closure until it has ended: a promise of its nodes for
//! afterwards would keep that queue's open-ended work off them. Maintenance has no such work.

use std::{collections::BTreeMap, time::Duration};

use sluice_model::{Node, NodeReservation, Time};

use super::Fleet;
use crate::{
    graph::{Set, VertexId, Window},
    tenants::QueueId,
};

/// Work with no limit is taken to overlap a closure that begins within this long of its start.
const HORIZON: Duration = Duration::from_secs(24 * 3600);

/// Which closures a search may enter.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Entry {
    As(QueueId),
    /// All but those for maintenance.
    AsAnyQueue,
    Always,
}

#[derive(Debug)]
pub(crate) struct Closure {
    pub(crate) terms: NodeReservation,
    pub(crate) nodes: Set,
    /// The queues that may use it.
    admitted: Set,
}

#[derive(Debug, Default)]
pub(crate) struct Closures {
    by_name: BTreeMap<String, Closure>,
    now: Time,
}

impl Closures {
    pub(crate) fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub(crate) fn remove(&mut self, name: &str) -> bool {
        self.by_name.remove(name).is_some()
    }

    /// Says whether any has ended.
    pub(crate) fn set_time(&mut self, now: Time) -> bool {
        self.now = now;
        let before = self.by_name.len();
        if self.next_end().is_some_and(|end| end <= now) {
            self.by_name.retain(|_, closure| closure.terms.end > now);
        }
        self.by_name.len() < before
    }

    pub(crate) fn next_end(&self) -> Option<Time> {
        self.by_name.values().map(|closure| closure.terms.end).min()
    }

    /// When each node comes back from maintenance, in order.
    pub(crate) fn reopenings(&self) -> Vec<(Time, VertexId)> {
        let maintenance = self.by_name.values().filter(|it| it.terms.queue.is_none());
        let nodes = maintenance.flat_map(|it| it.nodes.iter().map(|node| (it.terms.end, node)));
        let mut reopenings: Vec<_> = nodes.collect();
        reopenings.sort_unstable();
        reopenings
    }

    pub(crate) fn admit(&mut self, mut queues: impl FnMut(&NodeReservation) -> Set) {
        for closure in self.by_name.values_mut() {
            closure.admitted = queues(&closure.terms);
        }
    }

    /// Those that keep work off their nodes if it would run for `window`.
    pub(crate) fn against(&self, window: Window, entry: Entry) -> impl Iterator<Item = &Closure> {
        let end = match window.end {
            Time::NEVER => window.start.max(self.now) + HORIZON,
            end => end,
        };
        self.by_name.values().filter(move |closure| {
            closure.terms.start < end
                && (closure.terms.queue.is_some() || window.start < closure.terms.end)
                && match entry {
                    Entry::As(queue) => !closure.admitted.contains(queue),
                    Entry::AsAnyQueue => closure.terms.queue.is_none(),
                    Entry::Always => false,
                }
        })
    }

    /// Those that keep a service off their nodes. It has no end to plan for, so only those that
    /// have begun by its start do.
    pub(crate) fn against_service(
        &self,
        window: Window,
        entry: Entry,
    ) -> impl Iterator<Item = &Closure> {
        let start = window.start.max(self.now);
        (self.against(window, entry)).filter(move |closure| closure.terms.start <= start)
    }

    /// Those that are soon to begin. A service may start on their nodes, but would rather not.
    pub(crate) fn looming(&self, window: Window, entry: Entry) -> impl Iterator<Item = &Closure> {
        let start = window.start.max(self.now);
        let is_near =
            move |it: &&Closure| start < it.terms.start && it.terms.start < start + HORIZON;
        self.against(window, entry).filter(is_near)
    }

    pub(super) fn set(&mut self, vertex: VertexId, node: Option<&Node>) {
        for Closure { terms, nodes, .. } in self.by_name.values_mut() {
            nodes.set(vertex, node.is_some_and(|node| terms.nodes.matches(node)));
        }
    }
}

impl Fleet {
    /// Says whether that changed anything. It admits nobody until [`Closures::admit`].
    pub(crate) fn close(&mut self, terms: NodeReservation) -> bool {
        if terms.end <= terms.start {
            return self.closures.remove(&terms.name);
        }
        if (self.closures.by_name.get(&terms.name)).is_some_and(|old| old.terms == terms) {
            return false;
        }
        let is_named = |&at: &VertexId| self.node(at).is_some_and(|node| terms.nodes.matches(node));
        let closure = Closure {
            nodes: self.nodes.iter().filter(is_named).collect(),
            admitted: Set::default(),
            terms,
        };
        (self.closures.by_name).insert(closure.terms.name.clone(), closure);
        true
    }
}
