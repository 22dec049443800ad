//! Putting holds on nodes and taking them off.

use std::sync::Arc;

use sluice_model::{JobId, PodShape, ResourceName};

use super::{
    Booking, Ending, Fleet, Hold, Owner, Pod, Spot, bookings::BookingId, eligibility::devices,
};
use crate::graph::{VertexId, When, Window};

/// How many grades of fullness the policies tell apart.
const GRADES: f64 = 8.0;

/// Nodes that `pack` and `spread` take to be alike. The greatest is the best to pack onto.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Band {
    /// 0 is idle. 1 is nearly so, and has only other schedulers' pods, such as daemons.
    fullness: u8,
    /// Tells idle nodes apart, so that the large ones are broken into last.
    size: std::cmp::Reverse<(u32, u32)>,
}

impl Fleet {
    /// Sets room aside, whether or not there is any.
    pub(crate) fn hold(
        &mut self,
        owner: Owner,
        window: Window,
        ending: Ending,
        pods: impl IntoIterator<Item = (Arc<Pod>, Spot, u32)>,
    ) -> Hold {
        let bookings = pods.into_iter().map(|(pod, (node, numa_nodes), count)| {
            self.stake(Booking {
                owner,
                pod,
                node,
                numa_nodes,
                count,
                window,
                ending,
            })
        });
        let bookings = bookings.collect();
        Hold { window, bookings }
    }

    pub(crate) fn release(&mut self, hold: Hold) {
        for id in hold.bookings {
            self.withdraw(id);
        }
    }

    pub(crate) fn retime(&mut self, hold: &mut Hold, window: Window) {
        if hold.window == window {
            return;
        }
        hold.window = window;
        for id in &mut hold.bookings {
            if let Some(booking) = self.withdraw(*id) {
                *id = self.stake(Booking { window, ..booking });
            }
        }
    }

    /// Takes all of a hold's pods off their nodes, until [`Self::put_back`].
    pub(crate) fn lift_all(&mut self, hold: &mut Hold) -> Vec<Booking> {
        let ids = hold.bookings.drain(..);
        ids.filter_map(|id| self.withdraw(id)).collect()
    }

    pub(crate) fn lift_pod(
        &mut self,
        hold: &mut Hold,
        spot: Spot,
        shape: &Arc<PodShape>,
    ) -> Option<Booking> {
        let at = self.position(hold, spot, shape)?;
        let booking = self.withdraw(hold.bookings.remove(at))?;
        if booking.count > 1 {
            let count = booking.count - 1;
            hold.bookings.insert(
                at,
                self.stake(Booking {
                    count,
                    ..booking.clone()
                }),
            );
        }
        Some(Booking {
            count: 1,
            ..booking
        })
    }

    pub(crate) fn put_back(&mut self, hold: &mut Hold, bookings: Vec<Booking>) {
        hold.bookings
            .extend(bookings.into_iter().map(|booking| self.stake(booking)));
    }

    fn position(&self, hold: &Hold, spot: Spot, shape: &Arc<PodShape>) -> Option<usize> {
        let mut bookings = hold.bookings.iter().map(|&id| self.bookings.get(id));
        bookings.position(|booking| booking.is_some_and(|booking| booking.is_of(spot, shape)))
    }

    pub(crate) fn bookings_of<'a>(&'a self, hold: &'a Hold) -> impl Iterator<Item = &'a Booking> {
        hold.bookings.iter().filter_map(|&id| self.bookings.get(id))
    }

    pub(crate) fn bookings_on(&self, node: VertexId) -> impl Iterator<Item = &Booking> {
        let ids = self.hosts[node].bookings.iter();
        ids.filter_map(|&id| self.bookings.get(id))
    }

    /// Whether the node has reservations, and only those of `lenders`.
    pub(crate) fn is_lent(&self, node: VertexId, lenders: &[JobId]) -> bool {
        let lends =
            |booking: &Booking| matches!(booking.owner, Owner::Job(id) if lenders.contains(&id));
        !lenders.is_empty()
            && self.promised.contains(node)
            && (self.bookings_on(node)).all(|booking| booking.window.has_begun() || lends(booking))
    }

    pub(crate) fn has_host_ports(&self, node: VertexId) -> bool {
        self.hosts[node].with_ports > 0
    }

    fn stake(&mut self, booking: Booking) -> BookingId {
        self.account(&booking, 1);
        let node = booking.node;
        let id = self.bookings.insert(booking);
        self.hosts[node].bookings.push(id);
        id
    }

    fn withdraw(&mut self, id: BookingId) -> Option<Booking> {
        let booking = self.bookings.remove(id)?;
        self.account(&booking, -1);
        let host = &mut self.hosts[booking.node];
        if let Some(at) = host.bookings.iter().rposition(|&other| other == id) {
            host.bookings.swap_remove(at);
        }
        if host.node.is_none() {
            self.departed.push(booking.node);
        }
        Some(booking)
    }

    fn account(&mut self, booking: &Booking, sign: i64) {
        let (node, window) = (booking.node, booking.window);
        self.book(booking, sign);
        let host = &mut self.hosts[node];
        if !booking.pod.shape.host_ports.is_empty() {
            host.with_ports += sign;
        }
        if !window.has_begun() {
            host.promises += sign;
            self.promised.set(node, host.promises > 0);
            return;
        }
        if booking.ending != Ending::Known {
            host.guesses += sign;
            self.uncertain.set(node, host.guesses > 0);
        }
        if matches!(booking.owner, Owner::Job(_)) {
            host.jobs += sign;
        }
        self.regrade(node);
    }

    pub(super) fn regrade(&mut self, node: VertexId) {
        let band = self.band(node);
        let old = std::mem::replace(&mut self.hosts[node].band, band);
        if old != band {
            for (band, present) in [(old, false), (band, true)] {
                if let Some(band) = band {
                    self.bands.entry(band).or_default().set(node, present);
                }
            }
        }
    }

    fn band(&self, vertex: VertexId) -> Option<Band> {
        let host = &self.hosts[vertex];
        host.node.as_ref()?;
        let shares = self.graph.capacity(vertex).map(|(resource, capacity)| {
            let free = (self.graph).free(vertex, resource, When::During(Window::INSTANT));
            1.0 - free as f64 / capacity as f64
        });
        let grade = (shares.fold(0.0, f64::max) * GRADES) as u8;
        let (fullness, size) = match grade {
            0 if host.jobs == 0 => (self.graph.in_use().contains(vertex).into(), host.size),
            _ => (2 + grade, (0, 0)),
        };
        let size = std::cmp::Reverse(size);
        Some(Band { fullness, size })
    }
}

/// The binary orders of magnitude of a node's devices and CPUs.
pub(super) fn size(node: &sluice_model::Node) -> (u32, u32) {
    let magnitude = |amount: u64| u64::BITS - amount.leading_zeros();
    let most_devices = devices(&node.allocatable).map(|(_, count)| count).max();
    let cpu = node.allocatable.get(ResourceName::CPU);
    (magnitude(most_devices.unwrap_or(0)), magnitude(cpu))
}
