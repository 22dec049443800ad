//! A pod's anti-affinity and preferred affinity, taken as a whole.
//!
//! A pod may have thousands of terms, so nothing else goes through them one by one. All that they
//! say of another pod is one [`TermMatch`] for each topology key that nodes have.

use std::{
    hash::{BuildHasher, Hash, Hasher},
    sync::{Arc, Mutex, PoisonError},
};

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::{LabelSelector, Operator, PodAffinityTerm, PodShape};
use smallvec::SmallVec;
use xxhash_rust::xxh3::Xxh3DefaultBuilder;

use super::{
    Booking, Fleet, Key, Label, Pod,
    bookings::BookingId,
    labels::{self, Postings},
};

/// Up to this many tests and values, matching again is as quick as remembering.
const FEW_TESTS: usize = 16;
const MOST_REMEMBERED: usize = 4096;

/// Equal for pods with the same terms.
pub(crate) type PodTermsId = u64;

/// A pod's terms of required anti-affinity, and of preferred affinity and anti-affinity.
#[derive(Debug)]
pub(crate) struct PodTerms {
    pub(crate) id: PodTermsId,
    shape: Arc<PodShape>,
    /// Any pod that the anti-affinity selects bears one of these, or they include the default.
    repelled: Vec<Label>,
    /// The same for the preferred terms.
    weighed: Vec<Label>,
    memory: Option<Box<Memory>>,
}

/// What some [`PodTerms`] say of sharing a domain of `key` with one pod.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TermMatch {
    pub(crate) key: Key,
    /// The first term of anti-affinity that forbids it.
    pub(crate) barred_by: Option<usize>,
    /// The sum of the preferred terms' weights.
    pub(crate) weight: i64,
}

type TermMatches = SmallVec<[TermMatch; 2]>;

/// Remembers how a long list of terms matched, for each kind of pod that they can tell apart.
#[derive(Debug, Default)]
struct Memory {
    tested: FxHashSet<Key>,
    listed: FxHashSet<Label>,
    /// Keys of which every value matters, not just those that are listed.
    compared: FxHashSet<Key>,
    /// The [`Fleet::vocabulary`] that they hold for, and term matches by [`Self::match_key`].
    term_matches: Mutex<(u64, FxHashMap<u64, TermMatches>)>,
}

impl Memory {
    fn new<'a>(selectors: impl Iterator<Item = &'a LabelSelector>) -> Self {
        let mut memory = Self::default();
        for test in selectors.flat_map(|selector| &selector.0) {
            let key = Key::new(&test.key);
            memory.tested.insert(key);
            memory.listed.extend(labels::listed(test));
            if matches!(test.operator, Operator::GreaterThan | Operator::LessThan) {
                memory.compared.insert(key);
            }
        }
        memory
    }

    /// Equal for pods that no term can tell apart.
    fn match_key(&self, pod: &Pod) -> u64 {
        let mut hasher = Xxh3DefaultBuilder.build_hasher();
        pod.namespace.hash(&mut hasher);
        for (key, label) in labels::hashed(&pod.shape.labels) {
            if self.tested.contains(&key) {
                let matters = self.listed.contains(&label) || self.compared.contains(&key);
                (key, matters.then_some(label)).hash(&mut hasher);
            }
        }
        hasher.finish()
    }
}

fn anchors<'a>(selectors: impl Iterator<Item = &'a LabelSelector>) -> Vec<Label> {
    let mut anchors = Vec::new();
    for selector in selectors {
        match labels::anchors(selector).next() {
            Some(test) => anchors.extend(labels::listed(test)),
            None => anchors.push(Label::default()),
        }
    }
    anchors.sort_unstable();
    anchors.dedup();
    anchors
}

impl PodTerms {
    /// Absent if the shape has no such term. `like` is shared if it has the same ones.
    pub(super) fn of(shape: &Arc<PodShape>, like: Option<&Arc<Self>>) -> Option<Arc<Self>> {
        if shape.anti_affinity.is_empty() && shape.preferred_pods.is_empty() {
            return None;
        }
        let id = Xxh3DefaultBuilder.hash_one((&shape.anti_affinity, &shape.preferred_pods));
        if let Some(like) = like.filter(|like| like.id == id) {
            return Some(like.clone());
        }
        let all = || required(shape).chain(preferred(shape));
        let tests = all().flat_map(|selector| &selector.0);
        let size = all().count() + tests.map(|test| test.values.len().max(1)).sum::<usize>();
        Some(Arc::new(Self {
            id,
            repelled: anchors(required(shape)),
            weighed: anchors(preferred(shape)),
            memory: (size > FEW_TESTS).then(|| Box::new(Memory::new(all()))),
            shape: shape.clone(),
        }))
    }

    pub(crate) fn term(&self, at: usize) -> &PodAffinityTerm {
        &self.shape.anti_affinity[at]
    }

    /// The selectors of the anti-affinity.
    pub(crate) fn required(&self) -> impl Iterator<Item = &LabelSelector> {
        required(&self.shape)
    }

    pub(crate) fn preferred(&self) -> impl Iterator<Item = &LabelSelector> {
        preferred(&self.shape)
    }

    /// Lists `id` so that [`Postings::under`] finds it for any pod that the anti-affinity selects.
    pub(crate) fn post<T: Copy + Ord + Hash>(&self, index: &mut Postings<T>, id: T, present: bool) {
        (self.repelled.iter()).for_each(|&label| index.set(label, id, present));
    }
}

fn required(shape: &PodShape) -> impl Iterator<Item = &LabelSelector> {
    shape.anti_affinity.iter().flat_map(|term| &term.selector)
}

fn preferred(shape: &PodShape) -> impl Iterator<Item = &LabelSelector> {
    shape.preferred_pods.iter().flat_map(|it| &it.term.selector)
}

/// The bookings whose pods have [`PodTerms`], and which of those may select a pod.
#[derive(Debug, Default)]
pub(super) struct Bearers {
    by_id: FxHashMap<PodTermsId, (Arc<PodTerms>, FxHashSet<BookingId>)>,
    repelling: Postings<PodTermsId>,
    weighing: Postings<PodTermsId>,
}

impl Bearers {
    pub(super) fn set(&mut self, booking: BookingId, pod_terms: &Arc<PodTerms>, present: bool) {
        let entry = self.by_id.entry(pod_terms.id);
        let (_, bookings) = entry.or_insert_with(|| (pod_terms.clone(), FxHashSet::default()));
        if present {
            bookings.insert(booking);
        } else {
            bookings.remove(&booking);
        }
        let is_first_or_last = bookings.len() == usize::from(present);
        if is_first_or_last {
            pod_terms.post(&mut self.repelling, pod_terms.id, present);
            (pod_terms.weighed.iter())
                .for_each(|&label| self.weighing.set(label, pod_terms.id, present));
            if !present {
                self.by_id.remove(&pod_terms.id);
            }
        }
    }

    fn under(
        &self,
        index: &Postings<PodTermsId>,
        pod: &Pod,
    ) -> impl Iterator<Item = &PodTerms> + use<'_> {
        let ids = index.under(&pod.shape.labels).into_iter();
        ids.filter_map(|id| Some(&*self.by_id.get(&id)?.0))
    }
}

/// Other pods' anti-affinity that keeps one pod out of their domains of one key.
#[derive(Clone, Copy)]
pub(crate) struct AntiAffinityTerm<'a> {
    /// A position among the pods that were asked about.
    pub(crate) pod: usize,
    pub(crate) pod_terms: &'a PodTerms,
    pub(crate) key: Key,
    /// For [`PodTerms::term`].
    pub(crate) term: usize,
}

impl Fleet {
    /// What `pod_terms` say of `pod`.
    pub(crate) fn term_matches(&self, pod_terms: &PodTerms, pod: &Pod) -> TermMatches {
        let Some(memory) = &pod_terms.memory else {
            return self.match_terms(pod_terms, pod);
        };
        let mut known = (memory.term_matches.lock()).unwrap_or_else(PoisonError::into_inner);
        if known.0 != self.vocabulary || known.1.len() >= MOST_REMEMBERED {
            *known = (self.vocabulary, FxHashMap::default());
        }
        let term_matches = known.1.entry(memory.match_key(pod));
        (term_matches.or_insert_with(|| self.match_terms(pod_terms, pod))).clone()
    }

    fn match_terms(&self, pod_terms: &PodTerms, pod: &Pod) -> TermMatches {
        let required = pod_terms.shape.anti_affinity.iter().enumerate();
        let preferred = pod_terms.shape.preferred_pods.iter();
        let terms = (required.map(|(at, term)| (term, Some(at), 0)))
            .chain(preferred.map(|it| (&it.term, None, i64::from(it.weight))));
        let mut term_matches = TermMatches::new();
        for (term, barred_by, weight) in terms.filter(|(term, ..)| self.selects(term, pod)) {
            let key = Key::new(&term.topology_key);
            if let Some(term_match) = term_matches
                .iter_mut()
                .find(|term_match| term_match.key == key)
            {
                term_match.weight += weight;
            } else if self.census(key).nodes > 0 {
                term_matches.push(TermMatch {
                    key,
                    barred_by,
                    weight,
                });
            }
        }
        term_matches
    }

    /// Other pods' anti-affinity that selects any of `pods`, by pod and then by id.
    pub(crate) fn anti_affinity_terms<'a>(
        &self,
        pods: impl Iterator<Item = &'a Pod>,
    ) -> Vec<AntiAffinityTerm<'_>> {
        let (bearers, mut anti_affinity_terms) = (&self.bookings.bearers, Vec::new());
        if bearers.repelling.is_empty() {
            return anti_affinity_terms;
        }
        for (at, pod) in pods.enumerate() {
            for pod_terms in bearers.under(&bearers.repelling, pod) {
                anti_affinity_terms.extend(self.term_matches(pod_terms, pod).iter().filter_map(
                    |term_match| {
                        Some(AntiAffinityTerm {
                            pod: at,
                            pod_terms,
                            key: term_match.key,
                            term: term_match.barred_by?,
                        })
                    },
                ));
            }
        }
        anti_affinity_terms
    }

    /// Other pods' preferred terms that select `pod`, and the weight that they give it by each key.
    pub(crate) fn weighers(&self, pod: &Pod) -> Vec<(&PodTerms, Key, i64)> {
        let (bearers, mut weighers) = (&self.bookings.bearers, Vec::new());
        if bearers.weighing.is_empty() {
            return weighers;
        }
        for pod_terms in bearers.under(&bearers.weighing, pod) {
            let term_matches = self.term_matches(pod_terms, pod).into_iter();
            weighers.extend(
                (term_matches.filter(|it| it.weight != 0)).map(|it| (pod_terms, it.key, it.weight)),
            );
        }
        weighers
    }

    pub(crate) fn bearers(&self, pod_terms: &PodTerms) -> impl Iterator<Item = &Booking> {
        let entry = self.bookings.bearers.by_id.get(&pod_terms.id);
        let ids = entry.into_iter().flat_map(|(_, bookings)| bookings);
        ids.filter_map(|&id| self.bookings.get(id))
    }
}
