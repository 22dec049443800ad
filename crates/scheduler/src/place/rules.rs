//! The rules that tie pods to other pods: host ports, affinity, anti-affinity and topology spread.
//!
//! Each becomes a count of pods by topology domain, taken once for a search and kept up to date
//! as the gang's own pods are placed.

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::{HostPort, LabelSelector, PodAffinityTerm, Spread};

use super::Ask;
use crate::{
    fleet::{Booking, Fleet, Key, Label, Owner, Pod, SpreadScope},
    graph::{VertexId, When},
};

/// A rule that kept a pod off a node.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Rule<'a> {
    HostPort(&'a HostPort),
    Affinity(&'a PodAffinityTerm),
    AntiAffinity(&'a PodAffinityTerm),
    /// Another pod's anti-affinity.
    Repelled(&'a PodAffinityTerm),
    Spread(&'a Spread),
}

/// Which pods a counter counts.
#[derive(Clone, Copy)]
pub(super) enum CountedPods<'a> {
    /// Pods to keep away from, by this rule unless [`Counter::causes`] has another.
    Barred(Rule<'a>),
    /// Selected by all of a pod's affinity terms, and counted in the domains of this one.
    Companions(&'a PodAffinityTerm),
    Spread(&'a Spread, &'a SpreadScope),
}

pub(super) struct Counter<'a> {
    subject: CountedPods<'a>,
    key: Key,
    /// No count is zero.
    pods: FxHashMap<Label, i64>,
    /// The rule by which pods that are there already bar each domain.
    causes: FxHashMap<Label, Rule<'a>>,
    /// For topology spread, the count of the emptiest domain, until the counts change.
    least: std::cell::Cell<Option<i64>>,
}

impl<'a> Counter<'a> {
    pub(super) fn bar(&mut self, fleet: &Fleet, node: VertexId, rule: Rule<'a>) {
        if let Some(domain) = fleet.domain(node, self.key) {
            self.pods.insert(domain, 1);
            self.causes.insert(domain, rule);
        }
    }

    fn cause(&self, fleet: &Fleet, node: VertexId) -> Option<Rule<'a>> {
        self.causes.get(&fleet.domain(node, self.key)?).copied()
    }

    fn add(&mut self, fleet: &Fleet, node: VertexId, count: i64) {
        if matches!(self.subject, CountedPods::Spread(_, scope) if !scope.nodes.contains(node)) {
            return;
        }
        if let Some(domain) = fleet.domain(node, self.key) {
            self.least.set(None);
            let pods = self.pods.entry(domain).or_default();
            *pods += count;
            if *pods == 0 {
                self.pods.remove(&domain);
            }
        }
    }

    /// Absent if the node lacks the label.
    fn around(&self, fleet: &Fleet, node: VertexId) -> Option<i64> {
        let domain = fleet.domain(node, self.key)?;
        Some(self.pods.get(&domain).copied().unwrap_or(0))
    }

    fn least(&self, rule: &Spread, scope: &SpreadScope) -> i64 {
        let domains = scope.domains.len();
        if domains < rule.min_domains as usize || self.pods.len() < domains {
            return 0;
        }
        let known = self.least.get();
        let least = known.or_else(|| self.pods.values().copied().min());
        self.least.set(least);
        least.unwrap_or(0)
    }
}

/// The counters that one part of the gang is tested against, and those that count it.
#[derive(Default)]
pub(super) struct Links {
    pub(super) tests: Vec<usize>,
    pub(super) feeds: Vec<usize>,
    /// The first part that no rule and no node can tell from this one.
    twin: usize,
}

pub(super) struct Rules<'a> {
    pub(super) fleet: &'a Fleet,
    pub(super) ask: &'a Ask,
    pub(super) when: When,
    pub(super) counters: Vec<Counter<'a>>,
    /// By part.
    pub(super) links: Vec<Links>,
    /// The gang's own pods with host ports, by node.
    ports: FxHashMap<VertexId, Vec<&'a Pod>>,
}

impl<'a> Rules<'a> {
    /// Absent if no rule bears on the gang.
    pub(super) fn new(fleet: &'a Fleet, ask: &'a Ask, when: When) -> Option<Box<Self>> {
        let anti_affinity_terms = fleet.anti_affinity_terms(ask.pods());
        if !ask.has_rules && anti_affinity_terms.is_empty() {
            return None;
        }
        let mut rules = Box::new(Self {
            fleet,
            ask,
            when,
            counters: Vec::new(),
            links: ask.parts.iter().map(|_| Links::default()).collect(),
            ports: FxHashMap::default(),
        });
        // Pods yet to come could meet these, so they make nothing unsatisfiable.
        if ask.has_affinity_or_spread && when != When::Empty {
            rules.add_affinity_and_spread();
        }
        rules.add_anti_affinity();
        rules.add_anti_affinity_terms(&anti_affinity_terms);
        rules.find_twins();
        Some(rules)
    }

    fn find_twins(&mut self) {
        let mut firsts = FxHashMap::default();
        let parts = self.ask.parts.iter().zip(&self.links).enumerate();
        let twins = parts.map(|(at, (part, links))| {
            let traits = (
                part.kind,
                &links.tests,
                &links.feeds,
                &part.pod.shape.host_ports,
            );
            *firsts.entry(traits).or_insert(at)
        });
        for (twin, links) in Vec::from_iter(twins).into_iter().zip(&mut self.links) {
            links.twin = twin;
        }
    }

    pub(super) fn twin(&self, part: usize) -> usize {
        self.links[part].twin
    }

    fn add_affinity_and_spread(&mut self) {
        let (fleet, ask) = (self.fleet, self.ask);
        for (at, part) in ask.parts.iter().enumerate() {
            let (pod, peer) = (&*part.pod, part.peer as usize);
            if peer < at {
                self.links[at].tests = self.links[peer].tests.clone();
                continue;
            }
            let terms = &pod.shape.affinity;
            if let Some(first) = terms.first() {
                let mut keys = FxHashSet::default();
                let by_key = terms.iter().filter(|term| keys.insert(&term.topology_key));
                let subjects =
                    by_key.map(|term| (&term.topology_key, CountedPods::Companions(term)));
                let covers = |other: &Pod| terms.iter().all(|term| fleet.selects(term, other));
                self.count(at, subjects, &first.selector, covers);
            }
            let scopes = &fleet
                .eligibility(&ask.kinds[part.kind].eligibility_id)
                .spread;
            for (rule, scope) in pod.shape.spread.iter().zip(scopes) {
                let subject = (&rule.topology_key, CountedPods::Spread(rule, scope));
                self.count(at, [subject], &rule.selector, |other| {
                    pod.spreads_from(rule, other)
                });
            }
        }
    }

    /// Has `part` tested against counts of the pods that `covers` accepts, by each topology key.
    /// `selector` matches all of those.
    fn count(
        &mut self,
        part: usize,
        subjects: impl IntoIterator<Item = (&'a String, CountedPods<'a>)>,
        selector: &Option<LabelSelector>,
        covers: impl Fn(&Pod) -> bool,
    ) {
        let (fleet, mut counters) = (self.fleet, Vec::new());
        for (key, subject) in subjects {
            let key = Key::new(key);
            let at = self.counter(key, subject);
            self.links[part].tests.push(at);
            // No node passes this test, so none is put to the next.
            if fleet.census(key).nodes == 0 {
                break;
            }
            counters.push(at);
        }
        let Some(subject) = counters.first().map(|&at| self.counters[at].subject) else {
            return;
        };
        for booking in fleet.bookings.selectable(selector) {
            if self.sees(subject, booking) && covers(&booking.pod) {
                for &at in &counters {
                    self.counters[at].add(fleet, booking.node, booking.count.into());
                }
            }
        }
        for (links, pod) in self.links.iter_mut().zip(self.ask.pods()) {
            if covers(pod) {
                links.feeds.extend(&counters);
            }
        }
    }

    /// Unlike anti-affinity, which lasts throughout, these rules are tested only at the start.
    fn sees(&self, subject: CountedPods<'_>, booking: &Booking) -> bool {
        let is_there = match self.when {
            When::During(window) => booking.window.contains(window.start),
            when => when.meets(booking.window),
        };
        match subject {
            _ if booking.owner == Owner::Placeholder => false,
            CountedPods::Companions(_) => is_there || self.when == When::Eventually,
            _ => is_there && booking.owner != Owner::UnmanagedPod { terminating: true },
        }
    }

    /// Makes a counter of no pods, and gives its position.
    pub(super) fn counter(&mut self, key: Key, subject: CountedPods<'a>) -> usize {
        self.counters.push(Counter {
            subject,
            key,
            pods: FxHashMap::default(),
            causes: FxHashMap::default(),
            least: None.into(),
        });
        self.counters.len() - 1
    }

    /// The first rule that keeps one more pod of `part` off `node`.
    pub(super) fn broken(&self, part: usize, node: VertexId) -> Option<Rule<'a>> {
        let links = &self.links[part];
        let counted = links.tests.iter().find_map(|&at| {
            let counter = &self.counters[at];
            let around = counter.around(self.fleet, node);
            let is_near = around.is_some_and(|pods| pods > 0);
            let counts_itself = || links.feeds.contains(&at);
            match counter.subject {
                CountedPods::Barred(rule) => {
                    is_near.then(|| counter.cause(self.fleet, node).unwrap_or(rule))
                }
                CountedPods::Companions(term) => {
                    let may_lead = || around.is_some() && counts_itself() && self.is_first(links);
                    (!is_near && !may_lead()).then_some(Rule::Affinity(term))
                }
                CountedPods::Spread(rule, scope) => {
                    let most = counter.least(rule, scope) + i64::from(rule.max_skew);
                    let fits = around.is_some_and(|pods| pods + i64::from(counts_itself()) <= most);
                    (!fits).then_some(Rule::Spread(rule))
                }
            }
        });
        counted.or_else(|| self.taken_port(part, node).map(Rule::HostPort))
    }

    /// Whether no pod anywhere meets the part's affinity.
    fn is_first(&self, links: &Links) -> bool {
        let mut counters = links.tests.iter().map(|&at| &self.counters[at]);
        counters.all(|c| !matches!(c.subject, CountedPods::Companions(..)) || c.pods.is_empty())
    }

    fn taken_port(&self, part: usize, node: VertexId) -> Option<&'a HostPort> {
        let wanted = &self.ask.parts[part].pod.shape.host_ports;
        wanted.iter().find(|port| {
            let clashes = |pod: &Pod| pod.shape.host_ports.iter().any(|p| p.conflicts_with(port));
            let mut ours = self.ports.get(&node).into_iter().flatten();
            ours.any(|pod| clashes(pod))
                || self.fleet.has_host_ports(node)
                    && (self.fleet.bookings_on(node))
                        .any(|booking| self.when.meets(booking.window) && clashes(&booking.pod))
        })
    }

    /// Counts pods of the gang in, or with a negative count takes them all out again.
    pub(super) fn record(&mut self, part: usize, node: VertexId, count: i64) {
        for &at in &self.links[part].feeds {
            self.counters[at].add(self.fleet, node, count);
        }
        let pod = &*self.ask.parts[part].pod;
        if count < 0 {
            self.ports.remove(&node);
        } else if !pod.shape.host_ports.is_empty() {
            self.ports.entry(node).or_default().push(pod);
        }
    }
}
