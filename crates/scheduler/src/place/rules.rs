//! The rules that tie pods to other pods: host ports, affinity, anti-affinity and topology spread.
//!
//! Each becomes a count of pods by topology domain, taken once for a search and kept up to date
//! as the gang's own pods are placed.

use rustc_hash::FxHashMap;
use sluice_model::{HostPort, PodAffinityTerm, Spread};

use super::Ask;
use crate::{
    fleet::{Claim, Fleet, Key, Label, Owner, Pod, SpreadScope},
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
enum Subject<'a> {
    SelectedBy(&'a PodAffinityTerm),
    Bearing(&'a PodAffinityTerm),
    /// Selected by all of a pod's affinity terms, and counted in the domains of one of them.
    Companions(&'a [PodAffinityTerm], &'a PodAffinityTerm),
    Spread(&'a Spread, &'a SpreadScope, &'a Pod),
}

impl Subject<'_> {
    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::SelectedBy(a), Self::SelectedBy(b)) | (Self::Bearing(a), Self::Bearing(b)) => {
                a == b
            }
            (Self::Companions(all, a), Self::Companions(others, b)) => (all, a) == (others, b),
            (Self::Spread(a, ours, _), Self::Spread(b, theirs, _)) => {
                std::ptr::eq(*ours, *theirs) && a == b
            }
            _ => false,
        }
    }

    fn covers(&self, fleet: &Fleet, pod: &Pod) -> bool {
        match *self {
            Self::SelectedBy(term) => fleet.selects(term, pod),
            Self::Bearing(term) => pod.shape.anti_affinity.contains(term),
            Self::Companions(all, _) => all.iter().all(|term| fleet.selects(term, pod)),
            // For kube-scheduler, an empty selector counts no pod here.
            Self::Spread(rule, _, owner) => {
                pod.namespace == owner.namespace
                    && (rule.selector.as_ref())
                        .is_some_and(|s| !s.0.is_empty() && s.matches(&pod.shape.labels))
            }
        }
    }

    /// Avoiding a pod lasts throughout; the other rules are tested only at the start.
    fn sees(&self, claim: &Claim, when: When) -> bool {
        let is_there = match when {
            When::During(window) => claim.window.contains(window.start),
            _ => when.meets(claim.window),
        };
        match self {
            _ if claim.owner == Owner::Placeholder => false,
            Self::SelectedBy(_) | Self::Bearing(_) => when.meets(claim.window),
            Self::Companions(..) => is_there || when == When::Eventually,
            Self::Spread(..) => is_there && claim.owner != Owner::Resident { terminating: true },
        }
    }
}

struct Counter<'a> {
    subject: Subject<'a>,
    key: Key,
    /// No count is zero.
    pods: FxHashMap<Label, i64>,
    /// For topology spread, the count of the emptiest domain, until the counts change.
    least: std::cell::Cell<Option<i64>>,
}

impl Counter<'_> {
    fn add(&mut self, fleet: &Fleet, node: VertexId, count: i64) {
        if matches!(self.subject, Subject::Spread(_, scope, _) if !scope.nodes.contains(node)) {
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
struct Links {
    tests: Vec<usize>,
    feeds: Vec<usize>,
    /// The first part that no rule and no node can tell from this one.
    twin: usize,
}

pub(super) struct Rules<'a> {
    fleet: &'a Fleet,
    ask: &'a Ask,
    when: When,
    counters: Vec<Counter<'a>>,
    /// By part.
    links: Vec<Links>,
    /// The gang's own pods with host ports, by node.
    ports: FxHashMap<VertexId, Vec<&'a Pod>>,
}

impl<'a> Rules<'a> {
    /// Absent if no rule bears on the gang.
    pub(super) fn new(fleet: &'a Fleet, ask: &'a Ask, when: When) -> Option<Box<Self>> {
        let repellers = fleet.repellers(ask.pods());
        if !ask.has_rules && repellers.is_empty() {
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
        for repeller in repellers {
            let counter = rules.counter(Subject::Bearing(&repeller.term));
            for claim in fleet
                .claims
                .bearers(repeller)
                .filter(|c| when.meets(c.window))
            {
                rules.counters[counter].add(fleet, claim.node, claim.count.into());
            }
        }
        (0..ask.parts.len()).for_each(|part| rules.add_own(part));
        for (links, pod) in rules.links.iter_mut().zip(ask.pods()) {
            for (at, counter) in rules.counters.iter().enumerate() {
                if matches!(counter.subject, Subject::Bearing(term) if fleet.selects(term, pod)) {
                    links.tests.push(at);
                }
                if counter.subject.covers(fleet, pod) {
                    links.feeds.push(at);
                }
            }
        }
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

    fn add_own(&mut self, at: usize) {
        let part = &self.ask.parts[at];
        let shape = &*part.pod.shape;
        let mut subjects = Vec::new();
        for term in &shape.anti_affinity {
            self.counter(Subject::Bearing(term));
            subjects.push(Subject::SelectedBy(term));
        }
        // Pods yet to come could meet these, so they make nothing unsatisfiable.
        if self.when != When::Empty {
            let terms = shape.affinity.iter();
            subjects.extend(terms.map(|term| Subject::Companions(&shape.affinity, term)));
            let eligibility = self.fleet.eligibility(&self.ask.kinds[part.kind].ticket);
            let spread = shape.spread.iter().zip(&eligibility.spread);
            subjects.extend(spread.map(|(rule, scope)| Subject::Spread(rule, scope, &part.pod)));
        }
        self.links[at].tests = subjects.into_iter().map(|s| self.counter(s)).collect();
    }

    /// Finds the counter for `subject`, or makes it and counts the pods that are there already.
    fn counter(&mut self, subject: Subject<'a>) -> usize {
        if let Some(at) = self.counters.iter().position(|c| c.subject.is(&subject)) {
            return at;
        }
        let (key, selector) = match subject {
            Subject::Bearing(term) => (&term.topology_key, &None),
            Subject::SelectedBy(term) | Subject::Companions(_, term) => {
                (&term.topology_key, &term.selector)
            }
            Subject::Spread(rule, ..) => (&rule.topology_key, &rule.selector),
        };
        let mut counter = Counter {
            subject,
            key: Key::new(key),
            pods: FxHashMap::default(),
            least: None.into(),
        };
        let fleet = self.fleet;
        for claim in selector.iter().flat_map(|s| fleet.claims.selectable(s)) {
            if subject.sees(claim, self.when) && subject.covers(fleet, &claim.pod) {
                counter.add(fleet, claim.node, claim.count.into());
            }
        }
        self.counters.push(counter);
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
                Subject::SelectedBy(term) => is_near.then_some(Rule::AntiAffinity(term)),
                Subject::Bearing(term) => is_near.then_some(Rule::Repelled(term)),
                Subject::Companions(_, term) => {
                    let may_lead = || around.is_some() && counts_itself() && self.is_first(links);
                    (!is_near && !may_lead()).then_some(Rule::Affinity(term))
                }
                Subject::Spread(rule, scope, _) => {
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
        counters.all(|c| !matches!(c.subject, Subject::Companions(..)) || c.pods.is_empty())
    }

    fn taken_port(&self, part: usize, node: VertexId) -> Option<&'a HostPort> {
        let wanted = &self.ask.parts[part].pod.shape.host_ports;
        wanted.iter().find(|port| {
            let clashes = |pod: &Pod| pod.shape.host_ports.iter().any(|p| p.conflicts_with(port));
            let mut ours = self.ports.get(&node).into_iter().flatten();
            ours.any(|pod| clashes(pod))
                || self.fleet.has_host_ports(node)
                    && (self.fleet.claims_on(node))
                        .any(|claim| self.when.meets(claim.window) && clashes(&claim.pod))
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
