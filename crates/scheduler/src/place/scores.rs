//! Scoring nodes by the pods around them: preferred pod affinity and anti-affinity,
//! `ScheduleAnyway` spread, and the other replicas of a service.
//!
//! All of that is summed into one score for each topology domain, so a node costs one look-up for
//! each topology key, however many terms there are.

use std::{cell::Cell, cmp::Reverse};

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::Spread;

use super::Search;
use crate::{
    fleet::{Booking, Fleet, Key, Label, Pod, PodTerms, Tier},
    graph::VertexId,
};

const ZONE: &str = "topology.kubernetes.io/zone";

/// How many nodes and pods one search may look at for the sake of preferences. Any pods that are
/// then left go by the policy, so that no gang can hold up a pass.
const MOST_LOOKS: usize = 1 << 22;

/// The skew of a node that lacks a constraint's label. kube-scheduler ranks it last too.
const UNLABELLED: i64 = 1 << 48;

/// How the pods around a node bear on one pod's wish to go there. The least is the best.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Score {
    aversion: i64,
    skew: i64,
    replicas_on_node: i64,
    replicas_in_zone: i64,
}

impl Score {
    fn weighing(weight: i64) -> Self {
        Self {
            aversion: -weight,
            ..Self::default()
        }
    }

    fn skewed(skew: i64) -> Self {
        Self {
            skew,
            ..Self::default()
        }
    }

    fn and(self, other: Self, times: u32) -> Self {
        let sum = |ours: i64, theirs: i64| ours.saturating_add(theirs.saturating_mul(times.into()));
        Self {
            aversion: sum(self.aversion, other.aversion),
            skew: sum(self.skew, other.skew),
            replicas_on_node: sum(self.replicas_on_node, other.replicas_on_node),
            replicas_in_zone: sum(self.replicas_in_zone, other.replicas_in_zone),
        }
    }

    pub(super) fn rank(self, tier: Tier) -> Rank {
        Rank {
            untolerated_soft_taints: tier.untolerated_soft_taints,
            aversion: self.aversion,
            node_preference: tier.preference,
            crowding: [self.skew, self.replicas_on_node, self.replicas_in_zone],
            unneeded_devices: tier.unneeded_devices,
        }
    }
}

/// How little a pod wants a node, all things considered. The least is tried first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    untolerated_soft_taints: usize,
    aversion: i64,
    node_preference: Reverse<u64>,
    crowding: [i64; 3],
    unneeded_devices: usize,
}

/// What a search that heeds preferences for or against pods keeps for all of the gang.
pub(super) struct Scoring {
    /// By part, the first one that no node, rule or preference can tell from it.
    pub(super) twins: Vec<usize>,
    looks_left: Cell<usize>,
}

impl Scoring {
    /// Absent if no preference for or against pods bears on the gang.
    pub(super) fn new(search: &Search<'_>) -> Option<Box<Self>> {
        let (fleet, ask) = (search.fleet, search.ask);
        if !ask.has_pod_preferences && ask.pods().all(|pod| fleet.weighers(pod).is_empty()) {
            return None;
        }
        let selectors = ask.pods().flat_map(Pod::preferred_selectors);
        let tests = selectors.flat_map(|selector| &selector.0);
        let tested: FxHashSet<_> = tests.map(|test| &test.key).collect();
        let mut firsts = FxHashMap::default();
        let twins = ask.pods().enumerate().map(|(at, pod)| {
            let labels = pod.shape.labels.iter();
            let weighers = fleet.weighers(pod).into_iter();
            let traits = (
                search.family(at),
                pod.pod_terms.as_ref().map(|pod_terms| pod_terms.id),
                &pod.shape.preferred_spread,
                Vec::from_iter(labels.filter(|(key, _)| tested.contains(key))),
                Vec::from_iter(
                    weighers.map(|(pod_terms, key, weight)| (pod_terms.id, key, weight)),
                ),
            );
            *firsts.entry(traits).or_insert(at)
        });
        Some(Box::new(Self {
            twins: twins.collect(),
            looks_left: MOST_LOOKS.into(),
        }))
    }
}

/// The scores of the domains of one key. `None` stands for the nodes that lack it.
struct Table {
    key: Key,
    scores: FxHashMap<Option<Label>, Score>,
    /// What one more pod like this one adds to its domain.
    step: Score,
}

/// Every node's score, for a pod of one part.
pub(super) struct Scores<'a> {
    fleet: &'a Fleet,
    pod: &'a Pod,
    tables: Vec<Table>,
    /// The pod's `ScheduleAnyway` constraints, with the skew that each selected pod adds.
    spread: Vec<(&'a Spread, Key, Score)>,
    /// By node.
    replicas: FxHashMap<VertexId, i64>,
}

impl<'a> Search<'a> {
    /// Charges the search for `looks`, and says whether it may go on heeding preferences.
    pub(super) fn may_look(&self, looks: usize) -> bool {
        self.scoring.as_ref().is_some_and(|scoring| {
            let left = scoring.looks_left.get().saturating_sub(looks);
            scoring.looks_left.set(left);
            left > 0
        })
    }

    /// For a pod of `part`, beside those placed so far. Absent if it is to go by the policy.
    pub(super) fn scores(&self, part: usize) -> Option<Scores<'a>> {
        if !self.may_look(self.shares.len()) {
            return None;
        }
        let (fleet, ask) = (self.fleet, self.ask);
        let mut scores = Scores::new(fleet, &ask.parts[part].pod);
        let looks = scores.count_present();
        for share in &self.shares {
            for (key, score) in scores.effects_of(&ask.parts[share.part].pod) {
                scores.add(key, share.node, score, share.count);
            }
            scores.add_replicas(share.node, share.count);
        }
        for (key, score) in scores.effects_of(scores.pod) {
            let table = scores.table(key);
            table.step = table.step.and(score, 1);
        }
        self.may_look(looks).then_some(scores)
    }
}

impl<'a> Scores<'a> {
    fn new(fleet: &'a Fleet, pod: &'a Pod) -> Self {
        let mut scores = Self {
            fleet,
            pod,
            tables: Vec::new(),
            spread: Vec::new(),
            replicas: FxHashMap::default(),
        };
        for rule in &pod.shape.preferred_spread {
            let key = Key::new(&rule.topology_key);
            let domains = fleet.census(key).domains;
            if domains > 0 {
                // As for kube-scheduler, a pod counts for more where there are more domains.
                let skew = ((domains + 2) as f64).ln() * 1024.0;
                scores.spread.push((rule, key, Score::skewed(skew as i64)));
                (scores.table(key).scores).insert(None, Score::skewed(UNLABELLED));
            }
        }
        scores
    }

    /// Counts the pods that run and are to stay, and says how many it looked at.
    fn count_present(&mut self) -> usize {
        let (fleet, pod, mut looks) = (self.fleet, self.pod, 0);
        let mut stays = |booking: &&Booking| {
            looks += 1;
            booking.is_here_to_stay()
        };
        if let Some(pod_terms) = &pod.pod_terms {
            let selectable = fleet.bookings.selectable(pod_terms.preferred());
            for booking in selectable.into_iter().filter(&mut stays) {
                for (key, score) in self.weights(pod_terms, &booking.pod) {
                    self.add(key, booking.node, score, booking.count);
                }
            }
        }
        for (pod_terms, key, weight) in fleet.weighers(pod) {
            for booking in fleet.bearers(pod_terms).filter(&mut stays) {
                self.add(key, booking.node, Score::weighing(weight), booking.count);
            }
        }
        for (rule, key, skew) in self.spread.clone() {
            let selectable = fleet.bookings.selectable(&rule.selector);
            for booking in selectable.into_iter().filter(&mut stays) {
                if pod.spreads_from(rule, &booking.pod)
                    && fleet.is_in_scope(pod, rule, booking.node)
                {
                    self.add(key, booking.node, skew, booking.count);
                }
            }
        }
        for booking in fleet.bookings.replicas(pod).filter(&mut stays) {
            self.add_replicas(booking.node, booking.count);
        }
        looks
    }

    fn weights(
        &self,
        pod_terms: &PodTerms,
        of: &Pod,
    ) -> impl Iterator<Item = (Key, Score)> + use<> {
        let term_matches = self.fleet.term_matches(pod_terms, of).into_iter();
        (term_matches.filter(|it| it.weight != 0)).map(|it| (it.key, Score::weighing(it.weight)))
    }

    /// What a pod of the same gang adds to the domains that it is in, replicas aside.
    fn effects_of(&self, other: &Pod) -> Vec<(Key, Score)> {
        let pod = self.pod;
        let ours = pod
            .pod_terms
            .iter()
            .flat_map(|pod_terms| self.weights(pod_terms, other));
        let theirs = other
            .pod_terms
            .iter()
            .flat_map(|pod_terms| self.weights(pod_terms, pod));
        let spread = (self.spread.iter()).filter(|(rule, ..)| pod.spreads_from(rule, other));
        let skews = spread.map(|&(_, key, skew)| (key, skew));
        ours.chain(theirs).chain(skews).collect()
    }

    fn table(&mut self, key: Key) -> &mut Table {
        let found = self.tables.iter().position(|table| table.key == key);
        let at = found.unwrap_or_else(|| {
            let (scores, step) = Default::default();
            self.tables.push(Table { key, scores, step });
            self.tables.len() - 1
        });
        &mut self.tables[at]
    }

    fn add(&mut self, key: Key, node: VertexId, score: Score, times: u32) {
        if let Some(domain) = self.fleet.domain(node, key) {
            let sum = self.table(key).scores.entry(Some(domain)).or_default();
            *sum = sum.and(score, times);
        }
    }

    /// The nodes that name no zone count as one more.
    fn add_replicas(&mut self, node: VertexId, count: u32) {
        if self.pod.service.is_some() {
            *self.replicas.entry(node).or_default() += i64::from(count);
            let key = Key::new(ZONE);
            let zone = self.fleet.domain(node, key);
            self.table(key)
                .scores
                .entry(zone)
                .or_default()
                .replicas_in_zone += i64::from(count);
        }
    }

    /// Counts one more pod like this one.
    pub(super) fn record(&mut self, node: VertexId) {
        for at in 0..self.tables.len() {
            let Table { key, step, .. } = self.tables[at];
            self.add(key, node, step, 1);
        }
        self.add_replicas(node, 1);
    }

    /// The keys by which a pod that is placed changes the scores of other nodes than its own.
    pub(super) fn shared_keys(&self) -> Vec<Key> {
        let tables = self.tables.iter().filter(|it| it.step != Score::default());
        let is_shared = |key: &Key| {
            let census = self.fleet.census(*key);
            census.domains < census.nodes
        };
        let zone = self.pod.service.map(|_| Key::new(ZONE));
        let keys = tables.map(|table| table.key).filter(is_shared);
        keys.chain(zone).collect()
    }

    pub(super) fn score(&self, node: VertexId) -> Score {
        self.score_without(node, &[])
    }

    pub(super) fn score_without(&self, node: VertexId, keys: &[Key]) -> Score {
        let own = Score {
            replicas_on_node: self.replicas.get(&node).copied().unwrap_or(0),
            ..Score::default()
        };
        let tables = self.tables.iter().filter(|it| !keys.contains(&it.key));
        let scores = tables.filter_map(|it| it.scores.get(&self.fleet.domain(node, it.key)));
        scores.fold(own, |sum, &score| sum.and(score, 1))
    }

    /// No node's score is better.
    pub(super) fn best_possible(&self) -> Score {
        let bests = self.tables.iter().filter_map(|table| {
            let census = self.fleet.census(table.key);
            let unscored = match table.scores.contains_key(&None) {
                true => table.scores.len() <= census.domains,
                false => {
                    table.scores.len() < census.domains || census.nodes < self.fleet.node_count()
                }
            };
            let scores = table.scores.values().copied();
            scores.chain(unscored.then(Score::default)).min()
        });
        bests.fold(Score::default(), |sum, score| sum.and(score, 1))
    }
}
