//! Which pods are where and when, whether running or only promised.

use std::sync::Arc;

use sluice_model::{JobId, LabelSelector, Namespace, PodShape};

use super::labels::{self, Key, Label, Postings};
use crate::graph::{Amounts, VertexId, Window};

/// A shape, with what the search needs of it worked out once.
#[derive(Debug)]
pub(crate) struct Pod {
    pub(crate) shape: Arc<PodShape>,
    pub(crate) namespace: Namespace,
    pub(crate) request: Amounts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    Job(JobId),
    Resident { terminating: bool },
}

/// How far the end of a hold can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// It is enforced, or never comes.
    Known,
    Guessed,
    /// Guessed, and the work was let in beside a reservation as if it would never end.
    GuessedBesideReservation,
}

/// Room set aside for an owner until an end: running work if it has begun, else a reservation.
/// It lasts until it is given to [`Fleet::release`](super::Fleet::release).
#[derive(Debug)]
#[must_use]
pub(crate) struct Hold {
    pub(crate) window: Window,
    pub(super) claims: smallvec::SmallVec<[ClaimId; 2]>,
}

impl Hold {
    /// `other` must have the same window.
    pub(crate) fn absorb(&mut self, other: Self) {
        self.claims.extend(other.claims);
    }
}

/// The part of a hold that is like pods on one node.
#[derive(Debug)]
pub(crate) struct Claim {
    pub(crate) owner: Owner,
    pub(crate) pod: Arc<Pod>,
    pub(crate) node: VertexId,
    pub(crate) count: u32,
    pub(crate) window: Window,
    pub(crate) ending: Ending,
}

pub(super) type ClaimId = usize;

#[derive(Debug, Default)]
pub(crate) struct Claims {
    slab: Vec<Option<Claim>>,
    vacant: Vec<ClaimId>,
    /// Only keys that some rule selects on are indexed, so plain pods pay nothing.
    watched: rustc_hash::FxHashSet<Key>,
    by_label: Postings<ClaimId>,
    /// Claims with anti-affinity, under a label that any pod they repel must bear, or else under
    /// the default label.
    repellers: Postings<ClaimId>,
}

impl Claims {
    pub(super) fn get(&self, id: ClaimId) -> Option<&Claim> {
        self.slab.get(id)?.as_ref()
    }

    pub(super) fn insert(&mut self, claim: Claim) -> ClaimId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.slab.push(None);
            self.slab.len() - 1
        });
        self.post(id, &claim.pod.shape, true);
        self.slab[id] = Some(claim);
        id
    }

    pub(super) fn remove(&mut self, id: ClaimId) -> Option<Claim> {
        let claim = self.slab.get_mut(id)?.take()?;
        self.post(id, &claim.pod.shape, false);
        self.vacant.push(id);
        Some(claim)
    }

    fn post(&mut self, id: ClaimId, shape: &PodShape, present: bool) {
        if !self.watched.is_empty() {
            for (key, label) in labels::hashed(&shape.labels) {
                if self.watched.contains(&key) {
                    self.by_label.set(label, id, present);
                }
            }
        }
        for selector in shape.anti_affinity.iter().flat_map(|term| &term.selector) {
            match labels::anchors(selector).next() {
                Some(test) => labels::listed(test).for_each(|l| self.repellers.set(l, id, present)),
                None => self.repellers.set(Label::default(), id, present),
            }
        }
    }

    /// Must come before [`Self::selectable`] is asked about `selector`.
    pub(super) fn watch(&mut self, selector: &LabelSelector) {
        for test in labels::anchors(selector) {
            let key = Key::new(&test.key);
            if !self.watched.insert(key) {
                continue;
            }
            for (id, claim) in self.slab.iter().enumerate() {
                let labels = claim.as_ref().map(|claim| &claim.pod.shape.labels);
                if let Some(value) = labels.and_then(|labels| labels.get(&test.key)) {
                    self.by_label.set(key.with(value), id, true);
                }
            }
        }
    }

    /// A superset of the claims whose pods `selector` matches.
    pub(crate) fn selectable(&self, selector: &LabelSelector) -> Vec<&Claim> {
        match self.by_label.narrow(selector) {
            Some(ids) => ids.into_iter().filter_map(|id| self.get(id)).collect(),
            None => self.slab.iter().flatten().collect(),
        }
    }

    /// A superset of the claims whose anti-affinity selects any of `pods`.
    pub(crate) fn repelling<'a>(&self, pods: impl Iterator<Item = &'a Pod>) -> Vec<&Claim> {
        if self.repellers.is_empty() {
            return Vec::new();
        }
        let borne = pods.flat_map(|pod| labels::hashed(&pod.shape.labels));
        let labels = borne.map(|(_, label)| label).chain([Label::default()]);
        let ids = self.repellers.bearers(labels);
        ids.into_iter().filter_map(|id| self.get(id)).collect()
    }
}
