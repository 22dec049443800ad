//! A pod's anti-affinity and preferred affinity, taken as a whole.
//!
//! A pod may have thousands of terms, so nothing else goes through them one by one. All that they
//! say of another pod is one [`Stance`] for each topology key that nodes have.

use std::{
    hash::{BuildHasher, Hash, Hasher},
    sync::{Arc, Mutex, PoisonError},
};

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::{LabelSelector, Operator, PodAffinityTerm, PodShape};
use smallvec::SmallVec;
use xxhash_rust::xxh3::Xxh3DefaultBuilder;

use super::{
    Claim, Fleet, Key, Label, Pod,
    claims::ClaimId,
    labels::{self, Postings},
};

/// Up to this many tests and values, matching again is as quick as remembering.
const FEW_TESTS: usize = 16;
const MOST_REMEMBERED: usize = 4096;

/// Equal for pods with the same terms.
pub(crate) type TiesId = u64;

#[derive(Debug)]
pub(crate) struct Ties {
    pub(crate) id: TiesId,
    shape: Arc<PodShape>,
    /// Any pod that the anti-affinity selects bears one of these, or they include the default.
    repelled: Vec<Label>,
    /// The same for the preferred terms.
    weighed: Vec<Label>,
    memory: Option<Box<Memory>>,
}

/// What some [`Ties`] say of sharing a domain of `key` with one pod.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stance {
    pub(crate) key: Key,
    /// The first term of anti-affinity that forbids it.
    pub(crate) barred_by: Option<usize>,
    /// The sum of the preferred terms' weights.
    pub(crate) weight: i64,
}

type Stances = SmallVec<[Stance; 2]>;

#[derive(Debug, Default)]
struct Memory {
    tested: FxHashSet<Key>,
    listed: FxHashSet<Label>,
    /// Keys of which every value matters, not just those that are listed.
    compared: FxHashSet<Key>,
    /// The [`Fleet::vocabulary`] that they hold for, and stances by [`Self::scheduling_key`].
    stances: Mutex<(u64, FxHashMap<u64, Stances>)>,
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
    fn scheduling_key(&self, pod: &Pod) -> u64 {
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

impl Ties {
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

/// The claims whose pods have ties, and which ties may select a pod.
#[derive(Debug, Default)]
pub(super) struct Bearers {
    by_id: FxHashMap<TiesId, (Arc<Ties>, FxHashSet<ClaimId>)>,
    repelling: Postings<TiesId>,
    weighing: Postings<TiesId>,
}

impl Bearers {
    pub(super) fn set(&mut self, claim: ClaimId, ties: &Arc<Ties>, present: bool) {
        let entry = self.by_id.entry(ties.id);
        let (_, claims) = entry.or_insert_with(|| (ties.clone(), FxHashSet::default()));
        if present {
            claims.insert(claim);
        } else {
            claims.remove(&claim);
        }
        let is_first_or_last = claims.len() == usize::from(present);
        if is_first_or_last {
            ties.post(&mut self.repelling, ties.id, present);
            (ties.weighed.iter()).for_each(|&label| self.weighing.set(label, ties.id, present));
            if !present {
                self.by_id.remove(&ties.id);
            }
        }
    }

    fn under(&self, index: &Postings<TiesId>, pod: &Pod) -> impl Iterator<Item = &Ties> + use<'_> {
        let ids = index.under(&pod.shape.labels).into_iter();
        ids.filter_map(|id| Some(&*self.by_id.get(&id)?.0))
    }
}

/// Other pods' anti-affinity that keeps one pod out of their domains of one key.
#[derive(Clone, Copy)]
pub(crate) struct Repeller<'a> {
    /// A position among the pods that were asked about.
    pub(crate) pod: usize,
    pub(crate) ties: &'a Ties,
    pub(crate) key: Key,
    /// For [`Ties::term`].
    pub(crate) term: usize,
}

impl Fleet {
    /// What `ties` say of `pod`.
    pub(crate) fn stances(&self, ties: &Ties, pod: &Pod) -> Stances {
        let Some(memory) = &ties.memory else {
            return self.match_terms(ties, pod);
        };
        let mut known = (memory.stances.lock()).unwrap_or_else(PoisonError::into_inner);
        if known.0 != self.vocabulary || known.1.len() >= MOST_REMEMBERED {
            *known = (self.vocabulary, FxHashMap::default());
        }
        let stances = known.1.entry(memory.scheduling_key(pod));
        (stances.or_insert_with(|| self.match_terms(ties, pod))).clone()
    }

    fn match_terms(&self, ties: &Ties, pod: &Pod) -> Stances {
        let required = ties.shape.anti_affinity.iter().enumerate();
        let preferred = ties.shape.preferred_pods.iter();
        let terms = (required.map(|(at, term)| (term, Some(at), 0)))
            .chain(preferred.map(|it| (&it.term, None, i64::from(it.weight))));
        let mut stances = Stances::new();
        for (term, barred_by, weight) in terms.filter(|(term, ..)| self.selects(term, pod)) {
            let key = Key::new(&term.topology_key);
            if let Some(stance) = stances.iter_mut().find(|stance| stance.key == key) {
                stance.weight += weight;
            } else if self.census(key).nodes > 0 {
                stances.push(Stance {
                    key,
                    barred_by,
                    weight,
                });
            }
        }
        stances
    }

    /// Other pods' anti-affinity that selects any of `pods`, by pod and then by id.
    pub(crate) fn repellers<'a>(&self, pods: impl Iterator<Item = &'a Pod>) -> Vec<Repeller<'_>> {
        let (bearers, mut repellers) = (&self.claims.bearers, Vec::new());
        if bearers.repelling.is_empty() {
            return repellers;
        }
        for (at, pod) in pods.enumerate() {
            for ties in bearers.under(&bearers.repelling, pod) {
                repellers.extend(self.stances(ties, pod).iter().filter_map(|stance| {
                    Some(Repeller {
                        pod: at,
                        ties,
                        key: stance.key,
                        term: stance.barred_by?,
                    })
                }));
            }
        }
        repellers
    }

    /// Other pods' preferred terms that select `pod`, and the weight that they give it by each key.
    pub(crate) fn weighers(&self, pod: &Pod) -> Vec<(&Ties, Key, i64)> {
        let (bearers, mut weighers) = (&self.claims.bearers, Vec::new());
        if bearers.weighing.is_empty() {
            return weighers;
        }
        for ties in bearers.under(&bearers.weighing, pod) {
            let stances = self.stances(ties, pod).into_iter();
            weighers
                .extend((stances.filter(|it| it.weight != 0)).map(|it| (ties, it.key, it.weight)));
        }
        weighers
    }

    pub(crate) fn bearers(&self, ties: &Ties) -> impl Iterator<Item = &Claim> {
        let entry = self.claims.bearers.by_id.get(&ties.id);
        let ids = entry.into_iter().flat_map(|(_, claims)| claims);
        ids.filter_map(|&id| self.claims.get(id))
    }
}
