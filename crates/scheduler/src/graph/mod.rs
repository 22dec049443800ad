//! The containment tree that both pods and Flux jobs are matched against.
//!
//! Each vertex has supplies of resources, each with a timeline. Each also knows the room at and
//! beneath it, and an index turns "which vertices have room for this?" into an intersection of
//! bit sets, so that a search visits only vertices that are likely to fit.

mod index;
mod set;
mod timeline;

use std::collections::{BTreeMap, btree_map::Entry};

use rustc_hash::FxHashMap;
use sluice_model::Time;
use smallvec::SmallVec;

use index::Thresholds;
pub(crate) use set::{Filter, Set};
use timeline::Timeline;
pub(crate) use timeline::Window;

/// Also a vertex's place in the order of search. Reused once the vertex is removed.
pub(crate) type VertexId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct ResourceId(usize);

/// No amount is zero, and no resource comes twice.
pub(crate) type Amounts = SmallVec<[(ResourceId, u64); 4]>;

/// The states of the graph that are indexed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Horizon {
    /// What has begun counts; reservations do not.
    Now,
    /// Only what has begun and never ends counts.
    Eventually,
    /// Nothing counts.
    Empty,
}

const HORIZONS: usize = 3;

/// The state of the graph that a search is made in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum When {
    During(Window),
    Eventually,
    Empty,
}

impl When {
    /// The tightest index that misses no vertex with room.
    pub(crate) fn horizon(self) -> Horizon {
        match self {
            Self::During(window) if window.has_begun() => Horizon::Now,
            Self::During(_) | Self::Eventually => Horizon::Eventually,
            Self::Empty => Horizon::Empty,
        }
    }

    /// Whether a booking for `window` is in the way.
    pub(crate) fn meets(self, window: Window) -> bool {
        match self {
            Self::During(ours) => ours.overlaps(window),
            Self::Eventually => window.is_permanent(),
            Self::Empty => false,
        }
    }
}

/// How much of one resource one vertex has, and its use over time.
#[derive(Debug)]
struct Supply {
    resource: ResourceId,
    /// The vertex's own, like `used` and `permanent`.
    capacity: u64,
    used: Timeline,
    permanent: i128,
    /// Free at and beneath the vertex, at each horizon.
    room: [i128; HORIZONS],
}

impl Supply {
    fn own_room(&self) -> [i128; HORIZONS] {
        [self.used.present(), self.permanent, 0].map(|used| self.left(used).into())
    }

    fn left(&self, used: i128) -> u64 {
        u64::try_from(i128::from(self.capacity) - used).unwrap_or(0)
    }
}

#[derive(Debug, Default)]
struct Vertex {
    parent: Option<VertexId>,
    supplies: Vec<Supply>,
    /// Bookings that have begun, at and beneath it.
    begun: i64,
    /// Its own bookings that have not.
    promised: i64,
}

impl Vertex {
    fn supply(&self, resource: ResourceId) -> Option<&Supply> {
        self.supplies
            .iter()
            .find(|supply| supply.resource == resource)
    }

    fn supply_mut(&mut self, resource: ResourceId) -> &mut Supply {
        let found = self.supplies.iter().position(|s| s.resource == resource);
        let at = found.unwrap_or_else(|| {
            self.supplies.push(Supply {
                resource,
                capacity: 0,
                used: Timeline::default(),
                permanent: 0,
                room: [0; HORIZONS],
            });
            self.supplies.len() - 1
        });
        &mut self.supplies[at]
    }

    fn room(&self, resource: ResourceId, horizon: Horizon) -> i128 {
        self.supply(resource)
            .map_or(0, |supply| supply.room[horizon as usize])
    }
}

#[derive(Debug, Default)]
pub(crate) struct Graph {
    vertices: Vec<Vertex>,
    vacant: Vec<VertexId>,
    names: FxHashMap<Box<str>, ResourceId>,
    /// By resource, then by horizon.
    index: Vec<[Thresholds; HORIZONS]>,
    in_use: Set,
    /// How many bookings end when and where.
    ends: BTreeMap<(Time, VertexId), i64>,
}

impl Graph {
    pub(crate) fn resource(&mut self, name: &str) -> ResourceId {
        self.find_resource(name).unwrap_or_else(|| {
            let id = ResourceId(self.index.len());
            self.index.push(Default::default());
            self.names.insert(name.into(), id);
            id
        })
    }

    pub(crate) fn find_resource(&self, name: &str) -> Option<ResourceId> {
        self.names.get(name).copied()
    }

    pub(crate) fn name(&self, resource: ResourceId) -> &str {
        let found = self.names.iter().find(|entry| *entry.1 == resource);
        found.map_or("", |entry| entry.0)
    }

    pub(crate) fn add(&mut self, parent: Option<VertexId>) -> VertexId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.vertices.push(Vertex::default());
            self.vertices.len() - 1
        });
        self.vertices[id].parent = parent;
        id
    }

    /// The vertex must have no capacity, booking or child left.
    pub(crate) fn remove(&mut self, vertex: VertexId) {
        self.vertices[vertex] = Vertex::default();
        self.vacant.push(vertex);
    }

    pub(crate) fn parent(&self, vertex: VertexId) -> Option<VertexId> {
        self.vertices[vertex].parent
    }

    /// Nearest first.
    pub(crate) fn ancestors(&self, vertex: VertexId) -> impl Iterator<Item = VertexId> {
        std::iter::successors(self.parent(vertex), |&above| self.parent(above))
    }

    /// Moves a vertex with its bookings.
    pub(crate) fn reparent(&mut self, vertex: VertexId, parent: VertexId) {
        let moved = &mut self.vertices[vertex];
        let (old, begun) = (moved.parent.replace(parent), moved.begun);
        let rooms: Vec<_> = moved
            .supplies
            .iter()
            .map(|s| (s.resource, s.room))
            .collect();
        for (above, sign) in [(old, -1), (Some(parent), 1)] {
            self.count_begun(above, sign * begun);
            for &(resource, room) in &rooms {
                self.add_room(above, resource, room.map(|room| room * i128::from(sign)));
            }
        }
    }

    /// Replaces a vertex's own capacity. Its bookings stay, even if they no longer fit.
    pub(crate) fn set_capacity(&mut self, vertex: VertexId, capacity: &[(ResourceId, u64)]) {
        let dropped: Amounts = (self.capacity(vertex))
            .filter(|(resource, _)| capacity.iter().all(|kept| kept.0 != *resource))
            .map(|(resource, _)| (resource, 0))
            .collect();
        for &(resource, amount) in capacity.iter().chain(&dropped) {
            self.alter(vertex, resource, |supply| supply.capacity = amount);
        }
    }

    pub(crate) fn capacity(&self, vertex: VertexId) -> impl Iterator<Item = (ResourceId, u64)> {
        let supplies = self.vertices[vertex].supplies.iter();
        (supplies.map(|supply| (supply.resource, supply.capacity)))
            .filter(|&(_, amount)| amount > 0)
    }

    /// Books `amounts`, `times` over, whether or not they fit. A negative `times` undoes that.
    pub(crate) fn book(
        &mut self,
        vertex: VertexId,
        amounts: &[(ResourceId, u64)],
        times: i64,
        window: Window,
    ) {
        for &(resource, amount) in amounts {
            let amount = i128::from(amount) * i128::from(times);
            self.alter(vertex, resource, |supply| {
                supply.used.add(window, amount);
                if window.is_permanent() {
                    supply.permanent += amount;
                }
            });
        }
        if window.has_begun() {
            self.count_begun(Some(vertex), times);
        } else {
            self.vertices[vertex].promised += times;
        }
        if window.end != Time::NEVER {
            match self.ends.entry((window.end, vertex)) {
                Entry::Occupied(entry) if *entry.get() == -times => drop(entry.remove()),
                entry => *entry.or_default() += times,
            }
        }
    }

    /// How much of the vertex's own supply is free throughout.
    pub(crate) fn free(&self, vertex: VertexId, resource: ResourceId, when: When) -> u64 {
        let vertex = &self.vertices[vertex];
        vertex.supply(resource).map_or(0, |supply| {
            supply.left(match when {
                // Without a promise, usage only falls.
                When::During(window) if window.has_begun() && vertex.promised == 0 => {
                    supply.used.present()
                }
                When::During(window) => supply.used.peak(window),
                When::Eventually => supply.permanent,
                When::Empty => 0,
            })
        })
    }

    /// How much is free at and beneath the vertex.
    pub(crate) fn room(&self, vertex: VertexId, resource: ResourceId, horizon: Horizon) -> u128 {
        self.vertices[vertex].room(resource, horizon).unsigned_abs()
    }

    /// The vertices with a booking that has begun, at or beneath them.
    pub(crate) fn in_use(&self) -> &Set {
        &self.in_use
    }

    /// Has the index cover `amounts` from now on.
    pub(crate) fn watch(&mut self, amounts: &[(ResourceId, u64)], horizon: Horizon) {
        for &(resource, amount) in amounts {
            let has = |id: VertexId, amount: u64| {
                self.vertices[id].room(resource, horizon) >= amount.into()
            };
            self.index[resource.0][horizon as usize].watch(amount, self.vertices.len(), has);
        }
    }

    /// Sets whose intersection has every vertex with room for `amounts`, and few others if
    /// they are watched.
    pub(crate) fn with_room<'a>(
        &'a self,
        amounts: &[(ResourceId, u64)],
        horizon: Horizon,
    ) -> impl Iterator<Item = &'a Set> {
        amounts.iter().filter_map(move |&(resource, amount)| {
            self.index[resource.0][horizon as usize].at_least(amount)
        })
    }

    /// When and where bookings end, earliest first. Nothing else makes room.
    pub(crate) fn ends(&self) -> impl Iterator<Item = (Time, VertexId)> {
        self.ends.keys().copied()
    }

    fn alter(&mut self, vertex: VertexId, resource: ResourceId, change: impl FnOnce(&mut Supply)) {
        let supply = self.vertices[vertex].supply_mut(resource);
        let before = supply.own_room();
        change(supply);
        let after = supply.own_room();
        if before != after {
            let gain = std::array::from_fn(|horizon| after[horizon] - before[horizon]);
            self.add_room(Some(vertex), resource, gain);
        }
    }

    fn add_room(&mut self, from: Option<VertexId>, resource: ResourceId, gain: [i128; HORIZONS]) {
        let mut next = from;
        while let Some(id) = next {
            let vertex = &mut self.vertices[id];
            next = vertex.parent;
            let rooms = vertex.supply_mut(resource).room.iter_mut();
            for ((room, gain), index) in rooms.zip(gain).zip(&mut self.index[resource.0]) {
                if gain != 0 {
                    index.update(id, *room, *room + gain);
                    *room += gain;
                }
            }
        }
    }

    fn count_begun(&mut self, from: Option<VertexId>, bookings: i64) {
        let mut next = from;
        while let Some(id) = next {
            let vertex = &mut self.vertices[id];
            next = vertex.parent;
            vertex.begun += bookings;
            self.in_use.set(id, vertex.begun > 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_and_its_index_follow_a_node_that_shrinks_and_moves() {
        let mut graph = Graph::default();
        let cpu = graph.resource("cpu");
        let (left, right) = (graph.add(None), graph.add(None));
        let node = graph.add(Some(left));
        let four = [(cpu, 4)];
        graph.watch(&four, Horizon::Now);
        let with_four = |graph: &Graph| -> Vec<_> {
            let sets = graph.with_room(&four, Horizon::Now);
            sets.flat_map(Set::iter).collect()
        };

        graph.set_capacity(node, &[(cpu, 8)]);
        graph.book(node, &[(cpu, 3)], 1, Window::until(Time(10)));
        assert_eq!(with_four(&graph), [left, node]);
        graph.reparent(node, right);
        assert_eq!(with_four(&graph), [right, node]);
        assert!(!graph.in_use().contains(left));

        graph.set_capacity(node, &[(cpu, 2)]);
        assert_eq!(with_four(&graph), []);
        assert_eq!(graph.room(right, cpu, Horizon::Now), 0);
        graph.book(node, &[(cpu, 3)], -1, Window::until(Time(10)));
        assert_eq!(graph.room(right, cpu, Horizon::Now), 2);
        assert_eq!(graph.ends().count(), 0);
    }
}
