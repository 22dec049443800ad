//! Nodes that an operator has reserved, for one queue or for maintenance.
//!
//! No job is planned on a queue's nodes for after its reservation, until that has ended: the
//! promise would keep the queue's own work off them, unless that had a limit. Maintenance has no
//! such work.

use std::{collections::BTreeMap, time::Duration};

use sluice_model::{Node, NodeReservation, Time};

use super::Fleet;
use crate::{
    graph::{Set, VertexId, Window},
    tenants::QueueId,
};

/// Work with no limit is taken to overlap a node reservation that begins within this long of its
/// start.
const HORIZON: Duration = Duration::from_secs(24 * 3600);

/// Whose reserved nodes a search may use.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Access {
    As(QueueId),
    /// All but those for maintenance.
    AsAnyQueue,
    Always,
}

/// One reservation, with the nodes that it selects now.
#[derive(Debug)]
pub(crate) struct ReservedNodes {
    pub(crate) spec: NodeReservation,
    pub(crate) nodes: Set,
    /// The queues that may use it.
    admitted: Set,
}

#[derive(Debug, Default)]
pub(crate) struct NodeReservations {
    by_name: BTreeMap<String, ReservedNodes>,
    now: Time,
}

impl NodeReservations {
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
            self.by_name
                .retain(|_, node_reservation| node_reservation.spec.end > now);
        }
        self.by_name.len() < before
    }

    pub(crate) fn next_end(&self) -> Option<Time> {
        self.by_name
            .values()
            .map(|node_reservation| node_reservation.spec.end)
            .min()
    }

    /// When each node comes back from maintenance, in order.
    pub(crate) fn reopenings(&self) -> Vec<(Time, VertexId)> {
        let maintenance = self.by_name.values().filter(|it| it.spec.queue.is_none());
        let nodes = maintenance.flat_map(|it| it.nodes.iter().map(|node| (it.spec.end, node)));
        let mut reopenings: Vec<_> = nodes.collect();
        reopenings.sort_unstable();
        reopenings
    }

    pub(crate) fn admit(&mut self, mut queues: impl FnMut(&NodeReservation) -> Set) {
        for node_reservation in self.by_name.values_mut() {
            node_reservation.admitted = queues(&node_reservation.spec);
        }
    }

    /// Those that keep work off their nodes if it would run for `window`.
    pub(crate) fn against(
        &self,
        window: Window,
        access: Access,
    ) -> impl Iterator<Item = &ReservedNodes> {
        let end = match window.end {
            Time::NEVER => window.start.max(self.now) + HORIZON,
            end => end,
        };
        self.by_name.values().filter(move |node_reservation| {
            node_reservation.spec.start < end
                && (node_reservation.spec.queue.is_some()
                    || window.start < node_reservation.spec.end)
                && match access {
                    Access::As(queue) => !node_reservation.admitted.contains(queue),
                    Access::AsAnyQueue => node_reservation.spec.queue.is_none(),
                    Access::Always => false,
                }
        })
    }

    /// Those that keep a service off their nodes. It has no end to plan for, so only those that
    /// have begun by its start do.
    pub(crate) fn against_service(
        &self,
        window: Window,
        access: Access,
    ) -> impl Iterator<Item = &ReservedNodes> {
        let start = window.start.max(self.now);
        (self.against(window, access))
            .filter(move |node_reservation| node_reservation.spec.start <= start)
    }

    /// Those that are soon to begin. A service may start on their nodes, but would rather not.
    pub(crate) fn looming(
        &self,
        window: Window,
        access: Access,
    ) -> impl Iterator<Item = &ReservedNodes> {
        let start = window.start.max(self.now);
        let is_near =
            move |it: &&ReservedNodes| start < it.spec.start && it.spec.start < start + HORIZON;
        self.against(window, access).filter(is_near)
    }

    pub(super) fn set(&mut self, vertex: VertexId, node: Option<&Node>) {
        for ReservedNodes { spec, nodes, .. } in self.by_name.values_mut() {
            nodes.set(vertex, node.is_some_and(|node| spec.nodes.matches(node)));
        }
    }
}

impl Fleet {
    /// Adds or replaces a reservation, and says whether that changed anything. No queue may use it
    /// until [`NodeReservations::admit`].
    pub(crate) fn put_node_reservation(&mut self, spec: NodeReservation) -> bool {
        if spec.end <= spec.start {
            return self.node_reservations.remove(&spec.name);
        }
        if (self.node_reservations.by_name.get(&spec.name)).is_some_and(|old| old.spec == spec) {
            return false;
        }
        let is_named = |&at: &VertexId| self.node(at).is_some_and(|node| spec.nodes.matches(node));
        let node_reservation = ReservedNodes {
            nodes: self.nodes.iter().filter(is_named).collect(),
            admitted: Set::default(),
            spec,
        };
        (self.node_reservations.by_name)
            .insert(node_reservation.spec.name.clone(), node_reservation);
        true
    }
}
