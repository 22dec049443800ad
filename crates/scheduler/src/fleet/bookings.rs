//! Which pods are where and when, whether running or only promised.
//!
//! A [`Hold`] is all the room that one owner has for one window of time. It is made of a
//! [`Booking`] for each node and kind of pod.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use sluice_model::{JobId, LabelSelector, Namespace, NumaSet, PodShape, ServiceId, Spread};

use super::{
    NumaNeed, PodTerms,
    labels::{self, Key, Label, Postings},
    pod_terms::Bearers,
};
use crate::graph::{Amounts, ResourceId, VertexId, Window};

/// The labels that a Deployment and a StatefulSet give to the pods of one revision.
const REVISIONS: [&str; 2] = ["pod-template-hash", "controller-revision-hash"];

/// A shape, with what the search needs of it worked out once.
#[derive(Debug)]
pub(crate) struct Pod {
    pub(crate) shape: Arc<PodShape>,
    pub(crate) namespace: Namespace,
    pub(crate) request: Amounts,
    pub(crate) numa: Option<Box<NumaNeed>>,
    pub(crate) pod_terms: Option<Arc<PodTerms>>,
    pub(crate) service: Option<ServiceId>,
    /// All of its job's pods have been told to stop.
    pub(super) is_leaving: bool,
}

impl Pod {
    pub(crate) fn wants(&self, resource: ResourceId) -> u64 {
        let found = self.request.iter().find(|entry| entry.0 == resource);
        found.map_or(0, |entry| entry.1)
    }

    /// Those of its affinity, anti-affinity and topology spread.
    pub(crate) fn selectors(&self) -> impl Iterator<Item = &LabelSelector> {
        let terms = self.shape.affinity.iter().chain(&self.shape.anti_affinity);
        let spread = self.shape.spread.iter().flat_map(|rule| &rule.selector);
        terms.flat_map(|term| &term.selector).chain(spread)
    }

    /// Those of its preferred affinity, anti-affinity and topology spread.
    pub(crate) fn preferred_selectors(&self) -> impl Iterator<Item = &LabelSelector> {
        let spread = self.shape.preferred_spread.iter();
        let terms = self
            .pod_terms
            .iter()
            .flat_map(|pod_terms| pod_terms.preferred());
        terms.chain(spread.flat_map(|rule| &rule.selector))
    }

    /// Its terms about other pods, if it has required anti-affinity.
    pub(crate) fn anti_affinity(&self) -> Option<&PodTerms> {
        (self.pod_terms.as_deref()).filter(|_| !self.shape.anti_affinity.is_empty())
    }

    /// Whether one of its spread constraints counts `other`. For kube-scheduler, an empty selector
    /// counts no pod here.
    pub(crate) fn spreads_from(&self, rule: &Spread, other: &Self) -> bool {
        let selects = |it: &LabelSelector| !it.0.is_empty() && it.matches(&other.shape.labels);
        self.namespace == other.namespace && rule.selector.as_ref().is_some_and(selects)
    }

    fn service_label(&self) -> Option<Label> {
        (self.service).map(|service| Key::new("service").with(&service.0.to_string()))
    }

    /// Another scheduler's pod names no service. This finds the replicas that kube-scheduler
    /// placed before their namespace opted in.
    fn revision_label(&self) -> Option<Label> {
        let revision = (REVISIONS.iter()).find_map(|&key| self.shape.labels.get(key))?;
        Some(Key::new(self.namespace.as_str()).with(revision))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    Job(JobId),
    UnmanagedPod {
        terminating: bool,
    },
    /// It keeps room, but is no pod to affinity or spread.
    Placeholder,
}

/// How far the end of a hold can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// It is enforced, or never comes.
    Known,
    Guessed,
    /// Guessed, and the work was let in beside a reservation as if it would never end.
    GuessedBesideReservation,
    /// Guessed, and the work was let into reserved room because it should end in time.
    Borrowed,
    /// That of a reservation which counts on no guessed end, and must not come to.
    Assured,
}

/// Room set aside for an owner until an end: running work if it has begun, else a reservation.
/// It lasts until it is given to [`Fleet::release`](super::Fleet::release).
#[derive(Debug)]
#[must_use]
pub(crate) struct Hold {
    pub(crate) window: Window,
    pub(super) bookings: smallvec::SmallVec<[BookingId; 2]>,
}

impl Hold {
    /// `other` must have the same window.
    pub(crate) fn absorb(&mut self, other: Self) {
        self.bookings.extend(other.bookings);
    }
}

/// A node, and the NUMA nodes of it that a pod is bound to.
pub(crate) type Spot = (VertexId, NumaSet);

/// The part of a hold that is like pods in one spot.
#[derive(Clone, Debug)]
pub(crate) struct Booking {
    pub(crate) owner: Owner,
    pub(crate) pod: Arc<Pod>,
    pub(crate) node: VertexId,
    pub(crate) numa_nodes: NumaSet,
    pub(crate) count: u32,
    pub(crate) window: Window,
    pub(crate) ending: Ending,
}

impl Booking {
    pub(crate) fn is_of(&self, spot: Spot, shape: &Arc<PodShape>) -> bool {
        (self.node, self.numa_nodes) == spot && self.pod.shape == *shape
    }

    /// Whether it is of pods that are on their node, and have not been told to stop.
    pub(crate) fn is_here_to_stay(&self) -> bool {
        let is_pod = matches!(
            self.owner,
            Owner::Job(_) | Owner::UnmanagedPod { terminating: false }
        );
        is_pod && self.window.has_begun() && !self.pod.is_leaving
    }
}

pub(super) type BookingId = usize;

#[derive(Debug, Default)]
pub(crate) struct Bookings {
    slab: Vec<Option<Booking>>,
    vacant: Vec<BookingId>,
    /// Only keys that some rule selects on are indexed, so plain pods pay nothing.
    watched: FxHashSet<Key>,
    by_label: Postings<BookingId>,
    by_service: Postings<BookingId>,
    pub(super) bearers: Bearers,
}

impl Bookings {
    pub(super) fn get(&self, id: BookingId) -> Option<&Booking> {
        self.slab.get(id)?.as_ref()
    }

    pub(super) fn insert(&mut self, booking: Booking) -> BookingId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.slab.push(None);
            self.slab.len() - 1
        });
        self.post(id, &booking, true);
        self.slab[id] = Some(booking);
        id
    }

    pub(super) fn remove(&mut self, id: BookingId) -> Option<Booking> {
        let booking = self.slab.get_mut(id)?.take()?;
        self.post(id, &booking, false);
        self.vacant.push(id);
        Some(booking)
    }

    fn post(&mut self, id: BookingId, booking: &Booking, present: bool) {
        let pod = &booking.pod;
        if !self.watched.is_empty() {
            for (key, label) in labels::hashed(&pod.shape.labels) {
                if self.watched.contains(&key) {
                    self.by_label.set(label, id, present);
                }
            }
        }
        if let Some(pod_terms) = &pod.pod_terms {
            self.bearers.set(id, pod_terms, present);
        }
        let service = match booking.owner {
            Owner::Job(_) => pod.service_label(),
            _ => pod.revision_label(),
        };
        if let Some(service) = service {
            self.by_service.set(service, id, present);
        }
    }

    /// Must come before [`Self::selectable`] is asked about `selectors`.
    pub(super) fn watch<'a>(&mut self, selectors: impl Iterator<Item = &'a LabelSelector>) {
        let keys = (selectors.flat_map(labels::anchors)).map(|test| Key::new(&test.key));
        let new: FxHashSet<_> = keys.filter(|&key| self.watched.insert(key)).collect();
        if new.is_empty() {
            return;
        }
        for (id, booking) in self.slab.iter().enumerate() {
            let borne =
                (booking.iter()).flat_map(|booking| labels::hashed(&booking.pod.shape.labels));
            for (_, label) in borne.filter(|(key, _)| new.contains(key)) {
                self.by_label.set(label, id, true);
            }
        }
    }

    /// A superset of the bookings whose pods any of `selectors` matches.
    pub(crate) fn selectable<'a>(
        &self,
        selectors: impl IntoIterator<Item = &'a LabelSelector>,
    ) -> Vec<&Booking> {
        match self.by_label.narrow(selectors) {
            Some(ids) => ids.into_iter().filter_map(|id| self.get(id)).collect(),
            None => self.slab.iter().flatten().collect(),
        }
    }

    /// The bookings of the service that `pod` is a replica of, if any.
    pub(crate) fn replicas(&self, pod: &Pod) -> impl Iterator<Item = &Booking> {
        let revision = pod.service.and_then(|_| pod.revision_label());
        let labels = pod.service_label().into_iter().chain(revision);
        (labels.flat_map(|label| self.by_service.of(label))).filter_map(|id| self.get(id))
    }
}
