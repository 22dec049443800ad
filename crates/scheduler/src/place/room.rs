//! How much room one node has for a search.

use std::time::Duration;

use sluice_model::Time;

use super::{Kind, Search};
use crate::{
    fleet::{Booking, Ending, ReservedNodes},
    graph::{Filter, Horizon, ResourceId, Set, VertexId, When, Window},
};

impl<'a> Search<'a> {
    fn is_closed(&self, node: VertexId) -> bool {
        let node_reservations = &self.fleet.node_reservations;
        let covers = |node_reservation: &ReservedNodes| node_reservation.nodes.contains(node);
        match self.when {
            _ if node_reservations.is_empty() => false,
            When::During(window) if self.ask.is_service => node_reservations
                .against_service(window, self.access)
                .any(covers),
            When::During(window) => node_reservations.against(window, self.access).any(covers),
            _ => false,
        }
    }

    /// The nodes that may have room for a pod of `kind`.
    pub(super) fn candidates(&self, kind: &Kind) -> Filter<'a> {
        Filter::of(&self.fleet.eligibility(&kind.eligibility_id).nodes)
            .and((self.fleet.graph).with_room(&kind.pod.request, self.when.horizon()))
            .and(kind.pod.numa.as_ref().map(|_| &self.fleet.divided))
            .and(self.only)
    }

    /// How many more pods of `kind` the resources of `node`, and the caps, allow.
    pub(super) fn room(&self, kind: &Kind, node: VertexId, free_already: bool) -> u32 {
        let when = self.when_on(node, node, free_already);
        let mut room = u64::from(u32::MAX);
        for &(resource, amount) in &kind.pod.request {
            let free = self.left(node, node, resource, when);
            if free < amount {
                return 0;
            }
            room = room.min(free / amount);
        }
        if self.is_closed(node) {
            return 0;
        }
        let room = (room as u32).min(self.allowed(kind, Some(node)));
        match kind.pod.numa {
            None => room,
            Some(_) => self.room_in_numa_nodes(&kind.pod, node, free_already, room.min(kind.count)),
        }
    }

    /// For how long room must be free on `vertex`, which is `node` or one of its NUMA nodes.
    pub(super) fn when_on(&self, node: VertexId, vertex: VertexId, free_already: bool) -> When {
        let is_doubted =
            |draining: &Set| self.fleet.uncertain.contains(node) && !draining.contains(vertex);
        match self.when {
            _ if self.fleet.is_lent(node, self.lenders) => When::During(Window::INSTANT),
            When::During(window) if free_already || self.draining.is_some_and(is_doubted) => {
                When::During(Window::until(window.end))
            }
            // Work that waits for maintenance to pass must not keep a service waiting as long.
            When::During(window) if self.ask.is_service && window.has_begun() => {
                let maintenance = (self.looming()).filter(|node_reservation| {
                    node_reservation.spec.queue.is_none() && node_reservation.nodes.contains(node)
                });
                let starts = maintenance.map(|node_reservation| node_reservation.spec.start);
                When::During(Window::until(starts.fold(window.end, Ord::min)))
            }
            when => when,
        }
    }

    /// What is free on `vertex`, beside the pods that the search has placed.
    pub(super) fn left(&self, node: VertexId, vertex: VertexId, of: ResourceId, when: When) -> u64 {
        let taken = self.taken.get(&(vertex, of)).copied().unwrap_or(0);
        self.free(node, vertex, of, when).saturating_sub(taken)
    }

    /// Work that was let in beside a reservation goes on counting against what is left beside it,
    /// or a stream of such work could fill the node. Beside an assured one, all guessed work does.
    fn free(&self, node: VertexId, vertex: VertexId, resource: ResourceId, when: When) -> u64 {
        let fleet = self.fleet;
        let free = fleet.graph.free(vertex, resource, when);
        let lingering = |start: Time, is_any: bool| {
            let lingers = move |booking: &&Booking| match booking.ending {
                _ if booking.window.end > start => false,
                Ending::Known | Ending::Assured => false,
                Ending::Guessed | Ending::Borrowed => is_any,
                Ending::GuessedBesideReservation => true,
            };
            let bookings = fleet.bookings_on(node).filter(lingers);
            bookings.map(move |booking| fleet.booked(booking, vertex, resource))
        };
        if let (true, When::During(window)) = (self.is_doubting, when) {
            return lingering(window.start, true).fold(free, u64::saturating_sub);
        }
        let is_contested = fleet.promised.contains(node) && fleet.uncertain.contains(node);
        if !is_contested || when.horizon() != Horizon::Now {
            return free;
        }
        let promises = fleet.bookings_on(node);
        let promises = promises.filter(|it| !it.window.has_begun() && when.meets(it.window));
        promises.fold(free, |free, promise| {
            let start = promise.window.start;
            let end = start + Duration::from_millis(1);
            let then = (fleet.graph).free(vertex, resource, When::During(Window { start, end }));
            let lingering = lingering(start, promise.ending == Ending::Assured);
            free.min(lingering.fold(then, u64::saturating_sub))
        })
    }
}
