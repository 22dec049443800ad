//! Anti-affinity, as counts of the pods that each part of a gang must keep away from.
//!
//! There is one count for each topology key, however many terms have that key.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::{
    Rule,
    rules::{CountedPods, Rules},
};
use crate::{
    fleet::{AntiAffinityTerm, Key, Owner, PodTerms, Postings},
    graph::When,
};

/// The parts of a gang that have the same anti-affinity.
struct Group<'a> {
    pod_terms: &'a PodTerms,
    parts: Vec<usize>,
    /// By key, the counter of the pods that it selects.
    selected: BTreeMap<Key, usize>,
    /// By key, the counter of the group's own pods.
    own: BTreeMap<Key, usize>,
}

impl<'a> Rules<'a> {
    /// The gang's anti-affinity, against other pods and against its own.
    pub(super) fn add_anti_affinity(&mut self) {
        let (fleet, ask) = (self.fleet, self.ask);
        let (mut groups, mut positions) = (Vec::new(), FxHashMap::default());
        let mut index = Postings::default();
        for (part, pod) in ask.pods().enumerate() {
            let Some(pod_terms) = pod.anti_affinity() else {
                continue;
            };
            let at = *positions.entry(pod_terms.id).or_insert(groups.len());
            if at == groups.len() {
                pod_terms.post(&mut index, at, true);
                groups.push(self.group(pod_terms));
            }
            groups[at].parts.push(part);
        }
        for (part, pod) in ask.pods().enumerate().filter(|_| !index.is_empty()) {
            for at in index.under(&pod.shape.labels) {
                let group = &mut groups[at];
                for term_match in fleet.term_matches(group.pod_terms, pod) {
                    let Some(term) = term_match.barred_by.map(|term| group.pod_terms.term(term))
                    else {
                        continue;
                    };
                    let key = term_match.key;
                    let selected = *(group.selected.entry(key))
                        .or_insert_with(|| self.barrier(key, Rule::AntiAffinity(term)));
                    let own = *(group.own.entry(key))
                        .or_insert_with(|| self.barrier(key, Rule::Repelled(term)));
                    self.links[part].feeds.push(selected);
                    self.links[part].tests.push(own);
                }
            }
        }
        for group in groups {
            for part in group.parts {
                let links = &mut self.links[part];
                links.tests.splice(..0, group.selected.values().copied());
                links.feeds.extend(group.own.values());
            }
        }
    }

    /// Counts the pods that are there already.
    fn group(&mut self, pod_terms: &'a PodTerms) -> Group<'a> {
        let (fleet, when, mut selected) = (self.fleet, self.when, BTreeMap::new());
        let selectors = pod_terms.required().filter(|_| when != When::Empty);
        for booking in fleet.bookings.selectable(selectors) {
            if booking.owner == Owner::Placeholder || !when.meets(booking.window) {
                continue;
            }
            for term_match in fleet.term_matches(pod_terms, &booking.pod) {
                if let Some(term) = term_match.barred_by {
                    let (key, rule) = (term_match.key, Rule::AntiAffinity(pod_terms.term(term)));
                    let at = *selected
                        .entry(key)
                        .or_insert_with(|| self.barrier(key, rule));
                    self.counters[at].bar(fleet, booking.node, rule);
                }
            }
        }
        Group {
            pod_terms,
            parts: Vec::new(),
            selected,
            own: BTreeMap::new(),
        }
    }

    /// Other pods' anti-affinity. All that repels the same parts by one key shares a counter.
    pub(super) fn add_anti_affinity_terms(&mut self, anti_affinity_terms: &[AntiAffinityTerm<'a>]) {
        let (fleet, when) = (self.fleet, self.when);
        let mut repelled = BTreeMap::new();
        for it in anti_affinity_terms {
            let entry = repelled.entry((it.pod_terms.id, it.key, it.term));
            entry.or_insert((it.pod_terms, Vec::new())).1.push(it.pod);
        }
        let mut counters = FxHashMap::default();
        for ((_, key, term), (pod_terms, parts)) in repelled {
            let rule = Rule::Repelled(pod_terms.term(term));
            let at = *counters
                .entry((key, parts))
                .or_insert_with_key(|(_, parts)| {
                    let at = self.barrier(key, rule);
                    (parts.iter()).for_each(|&part: &usize| self.links[part].tests.push(at));
                    at
                });
            for booking in fleet.bearers(pod_terms).filter(|it| when.meets(it.window)) {
                self.counters[at].bar(fleet, booking.node, rule);
            }
        }
    }

    fn barrier(&mut self, key: Key, rule: Rule<'a>) -> usize {
        self.counter(key, CountedPods::Barred(rule))
    }
}
