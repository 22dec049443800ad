//! Which pods are where and when, whether running or only promised.

use std::{collections::BTreeSet, hash::Hash, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::{CellSet, JobId, LabelSelector, Namespace, PodAffinityTerm, PodShape};
use xxhash_rust::xxh3::Xxh3Default;

use super::{
    CellNeed,
    labels::{self, Key, Label, Postings},
};
use crate::graph::{Amounts, ResourceId, VertexId, Window};

/// A shape, with what the search needs of it worked out once.
#[derive(Debug)]
pub(crate) struct Pod {
    pub(crate) shape: Arc<PodShape>,
    pub(crate) namespace: Namespace,
    pub(crate) request: Amounts,
    pub(crate) numa: Option<Box<CellNeed>>,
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    Job(JobId),
    Resident {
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

/// A node, and the cells of it that a pod is bound to.
pub(crate) type Spot = (VertexId, CellSet);

/// The part of a hold that is like pods in one spot.
#[derive(Clone, Debug)]
pub(crate) struct Claim {
    pub(crate) owner: Owner,
    pub(crate) pod: Arc<Pod>,
    pub(crate) node: VertexId,
    pub(crate) cells: CellSet,
    pub(crate) count: u32,
    pub(crate) window: Window,
    pub(crate) ending: Ending,
}

impl Claim {
    pub(crate) fn is_of(&self, spot: Spot, shape: &Arc<PodShape>) -> bool {
        (self.node, self.cells) == spot && self.pod.shape == *shape
    }
}

pub(super) type ClaimId = usize;

#[derive(Debug, Default)]
pub(crate) struct Claims {
    slab: Vec<Option<Claim>>,
    vacant: Vec<ClaimId>,
    /// Only keys that some rule selects on are indexed, so plain pods pay nothing.
    watched: FxHashSet<Key>,
    by_label: Postings<ClaimId>,
    repellers: FxHashMap<TermId, Repeller>,
    /// Each is under a label that any pod it selects must bear, or else under the default label.
    repellers_by_label: Postings<TermId>,
}

/// An anti-affinity term, by its hash.
pub(crate) type TermId = u64;

/// An anti-affinity term, and the claims whose pods have it.
#[derive(Debug)]
pub(crate) struct Repeller {
    pub(crate) id: TermId,
    pub(crate) term: PodAffinityTerm,
    bearers: FxHashSet<ClaimId>,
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
        for term in &shape.anti_affinity {
            self.post_term(id, term, present);
        }
    }

    fn post_term(&mut self, claim: ClaimId, term: &PodAffinityTerm, present: bool) {
        let mut hasher = Xxh3Default::new();
        term.hash(&mut hasher);
        let id = hasher.digest();
        let repeller = self.repellers.entry(id).or_insert_with(|| Repeller {
            id,
            term: term.clone(),
            bearers: FxHashSet::default(),
        });
        if present {
            repeller.bearers.insert(claim);
        } else {
            repeller.bearers.remove(&claim);
        }
        let is_borne = !repeller.bearers.is_empty();
        if !is_borne {
            self.repellers.remove(&id);
        }
        let mut post = |label| self.repellers_by_label.set(label, id, is_borne);
        match term.selector.iter().flat_map(labels::anchors).next() {
            Some(test) => labels::listed(test).for_each(post),
            None => post(Label::default()),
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

    /// A superset of the anti-affinity terms that select any of `pods`, in order of id.
    pub(super) fn repellers<'a>(&self, pods: impl Iterator<Item = &'a Pod>) -> Vec<&Repeller> {
        if self.repellers.is_empty() {
            return Vec::new();
        }
        let borne = pods.flat_map(|pod| labels::hashed(&pod.shape.labels));
        let labels = borne.map(|(_, label)| label).chain([Label::default()]);
        let ids: BTreeSet<_> = self
            .repellers_by_label
            .bearers(labels)
            .into_iter()
            .collect();
        ids.iter().filter_map(|id| self.repellers.get(id)).collect()
    }

    pub(crate) fn bearers<'a>(&'a self, of: &'a Repeller) -> impl Iterator<Item = &'a Claim> {
        of.bearers.iter().filter_map(|&id| self.get(id))
    }
}
