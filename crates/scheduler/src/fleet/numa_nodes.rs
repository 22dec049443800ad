//! The NUMA level of the graph: a node's NUMA nodes, and what a pod that is bound to some books.
//!
//! A NUMA node's supplies have names of their own, so that the room summed on a node counts nothing
//! twice.

use std::iter::once;

use sluice_model::{Node, NumaAsk, NumaSet, ResourceName, Resources};

use super::{Booking, Fleet, Host, Pod};
use crate::graph::{Amounts, ResourceId, VertexId};

/// Each NUMA node has this many seats. A pod that shares it takes one, and an exclusive pod all.
const SEATS: u64 = u32::MAX as u64;

#[derive(Debug)]
pub(crate) struct NumaNode {
    pub(crate) number: u8,
    pub(crate) vertex: VertexId,
    /// Its part of the node's supplies. The parts add up to the node, even if the NUMA nodes do not.
    worth: Amounts,
}

impl NumaNode {
    pub(crate) fn alone(&self) -> NumaSet {
        once(self.number).collect()
    }

    pub(crate) fn is_in(&self, numa_nodes: NumaSet) -> bool {
        self.alone().0 & numa_nodes.0 != 0
    }
}

/// What a pod needs of NUMA nodes, in their own supplies.
#[derive(Debug)]
pub(crate) struct NumaNeed {
    pub(crate) is_exclusive: bool,
    /// What its NUMA nodes must have between them, in the order of [`aligned`].
    pub(crate) amounts: Amounts,
    /// What it books on each.
    pub(crate) booking: Amounts,
}

/// The part of a request that must come from the pod's NUMA nodes.
pub(crate) fn aligned<'a>(
    request: &'a Resources,
    ask: &'a NumaAsk,
) -> impl Iterator<Item = (&'a ResourceName, u64)> {
    request.iter().filter(|(name, _)| {
        [ResourceName::CPU, ResourceName::MEMORY].contains(&name.as_str())
            || ask.aligned.contains(name)
    })
}

impl Fleet {
    pub(crate) fn numa_nodes(&self, node: VertexId) -> &[NumaNode] {
        &self.hosts[node].numa_nodes
    }

    pub(crate) fn numa_nodes_in(
        &self,
        node: VertexId,
        set: NumaSet,
    ) -> impl Iterator<Item = &NumaNode> {
        self.numa_nodes(node)
            .iter()
            .filter(move |numa_node| numa_node.is_in(set))
    }

    /// What one pod takes of its node's own supplies: all of its NUMA nodes, if it is exclusive.
    pub(crate) fn charge(&self, pod: &Pod, node: VertexId, numa_nodes: NumaSet) -> Amounts {
        let mut charge = Amounts::new();
        let is_exclusive = pod.numa.as_ref().is_some_and(|need| need.is_exclusive);
        let whole = self
            .numa_nodes_in(node, numa_nodes)
            .filter(|_| is_exclusive);
        for &entry in whole.flat_map(|numa_node| &numa_node.worth) {
            merge(&mut charge, entry, u64::saturating_add);
        }
        for &entry in &pod.request {
            merge(&mut charge, entry, u64::max);
        }
        charge
    }

    /// All that one pod books, on its node and on its NUMA nodes.
    pub(crate) fn footprint(
        &self,
        pod: &Pod,
        node: VertexId,
        numa_nodes: NumaSet,
    ) -> Vec<(VertexId, Amounts)> {
        let on_numa_nodes = (self.numa_nodes_in(node, numa_nodes))
            .filter_map(|numa_node| Some((numa_node.vertex, pod.numa.as_ref()?.booking.clone())));
        (once((node, self.charge(pod, node, numa_nodes))).chain(on_numa_nodes)).collect()
    }

    /// How much of one supply, of its node or of a NUMA node, a booking takes.
    pub(crate) fn booked(&self, booking: &Booking, vertex: VertexId, resource: ResourceId) -> u64 {
        let each = if booking.numa_nodes == NumaSet::default() {
            booking.pod.wants(resource)
        } else {
            let footprint = self.footprint(&booking.pod, booking.node, booking.numa_nodes);
            let here = footprint.into_iter().filter(|part| part.0 == vertex);
            let found = here.flat_map(|part| part.1).find(|it| it.0 == resource);
            found.map_or(0, |it| it.1)
        };
        each.saturating_mul(booking.count.into())
    }

    pub(super) fn book(&mut self, booking: &Booking, sign: i64) {
        let (times, window) = (sign * i64::from(booking.count), booking.window);
        if booking.numa_nodes == NumaSet::default() {
            return (self.graph).book(booking.node, &booking.pod.request, times, window);
        }
        for (vertex, amounts) in self.footprint(&booking.pod, booking.node, booking.numa_nodes) {
            self.graph.book(vertex, &amounts, times, window);
        }
    }

    pub(super) fn numa_need(&mut self, request: &Resources, ask: &NumaAsk) -> NumaNeed {
        let amounts = self.numa_amounts(aligned(request, ask));
        let booking = match ask.exclusive {
            true => once((self.seat(), SEATS)).collect(),
            false => (once((self.seat(), 1)).chain(amounts.iter().copied())).collect(),
        };
        NumaNeed {
            is_exclusive: ask.exclusive,
            amounts,
            booking,
        }
    }

    /// Gives a node the NUMA nodes that it is about to have. Pods keep the numbers of theirs.
    pub(super) fn divide(&mut self, vertex: VertexId, node: Option<&Node>) {
        fn layout(node: &Node) -> Option<impl Eq> {
            (!node.numa_nodes.is_empty()).then_some((&node.numa_nodes, &node.allocatable))
        }
        if self.node(vertex).and_then(layout) == node.and_then(layout) {
            return;
        }
        let bookings: Vec<_> = self.bookings_on(vertex).cloned().collect();
        bookings.iter().for_each(|booking| self.book(booking, -1));
        let old = std::mem::take(&mut self.hosts[vertex].numa_nodes);
        for numa_node in old.into_iter().rev() {
            self.graph.set_capacity(numa_node.vertex, &[]);
            self.graph.remove(numa_node.vertex);
        }
        if let Some(node) = node {
            for (&number, offered) in node.numa_nodes.range(..u64::BITS as u8) {
                let numa_node = NumaNode {
                    number,
                    vertex: self.add_numa_node(vertex, offered),
                    worth: self.amounts(&worth(node, offered)),
                };
                self.hosts[vertex].numa_nodes.push(numa_node);
            }
        }
        self.divided
            .set(vertex, !self.numa_nodes(vertex).is_empty());
        bookings.iter().for_each(|booking| self.book(booking, 1));
    }

    fn add_numa_node(&mut self, node: VertexId, offered: &Resources) -> VertexId {
        let vertex = self.graph.add(Some(node));
        if vertex >= self.hosts.len() {
            self.hosts.resize_with(vertex + 1, Host::default);
        }
        let mut capacity = self.numa_amounts(offered.iter());
        capacity.push((self.seat(), SEATS));
        self.graph.set_capacity(vertex, &capacity);
        vertex
    }

    fn seat(&mut self) -> ResourceId {
        self.graph.resource("seat in a NUMA node")
    }

    fn numa_amounts<'a>(&mut self, of: impl Iterator<Item = (&'a ResourceName, u64)>) -> Amounts {
        (of.map(|(name, amount)| (self.graph.resource(&format!("NUMA {name}")), amount))).collect()
    }
}

fn worth(node: &Node, numa_node: &Resources) -> Resources {
    let parts = numa_node.iter().map(|(name, amount)| {
        let of = |resources: &Resources| u128::from(resources.get(name.as_str()));
        let all: u128 = node.numa_nodes.values().map(of).sum();
        let part = u128::from(amount) * of(&node.allocatable) / all.max(1);
        (name.clone(), part as u64)
    });
    parts.collect()
}

fn merge(into: &mut Amounts, entry: (ResourceId, u64), combine: fn(u64, u64) -> u64) {
    match into.iter_mut().find(|ours| ours.0 == entry.0) {
        Some(ours) => ours.1 = combine(ours.1, entry.1),
        None => into.push(entry),
    }
}
