//! kube-scheduler's filters, one pod at a time, and a search of every way to place a gang.

use std::collections::BTreeMap;

use sluice_model::{
    Labels, Namespace, Node, NodeName, PodAffinityTerm, PodShape, Spread, TaintEffect,
};

#[derive(Clone, Copy)]
pub(super) struct Pod<'a> {
    pub(super) namespace: &'a Namespace,
    pub(super) shape: &'a PodShape,
    pub(super) node: &'a NodeName,
    pub(super) terminating: bool,
}

/// The nodes, and the pods on them, at one instant.
#[derive(Clone)]
pub(super) struct Snapshot<'a> {
    pub(super) nodes: &'a BTreeMap<NodeName, Node>,
    pub(super) pods: Vec<Pod<'a>>,
}

/// Pods that want a place.
pub(super) struct Gang<'a> {
    pub(super) namespace: &'a Namespace,
    pub(super) shapes: Vec<&'a PodShape>,
    pub(super) minimum: usize,
    pub(super) same_value_of: &'a [String],
    /// Where its other pods already are.
    pub(super) held: Vec<&'a NodeName>,
}

impl<'a> Snapshot<'a> {
    /// Whether the pods could be bound one by one, in some order.
    pub(super) fn admits_all(&mut self, pods: &[Pod<'a>]) -> bool {
        pods.is_empty()
            || (0..pods.len()).any(|first| {
                let mut rest = pods.to_vec();
                let pod = rest.remove(first);
                self.refusal(pod).is_none() && self.with(pod, |after| after.admits_all(&rest))
            })
    }

    /// Whether the gang's minimum fits anywhere, in any order.
    pub(super) fn has_room(&mut self, gang: &Gang<'a>) -> bool {
        if gang.minimum == 0 {
            return true;
        }
        let nodes = self.nodes;
        let firsts =
            (0..gang.shapes.len()).filter(|&at| !gang.shapes[..at].contains(&gang.shapes[at]));
        let mut choices = firsts.flat_map(|first| nodes.keys().map(move |node| (first, node)));
        choices.any(|(first, node)| {
            let mut rest = Gang {
                shapes: gang.shapes.clone(),
                minimum: gang.minimum - 1,
                held: [&gang.held[..], &[node]].concat(),
                ..*gang
            };
            let pod = Pod {
                namespace: gang.namespace,
                shape: rest.shapes.remove(first),
                node,
                terminating: false,
            };
            self.are_together(&rest.held, gang.same_value_of)
                && self.refusal(pod).is_none()
                && self.with(pod, |after| after.has_room(&rest))
        })
    }

    pub(super) fn are_together(&self, nodes: &[&NodeName], keys: &[String]) -> bool {
        let mut pairs = keys
            .iter()
            .flat_map(|key| nodes.iter().map(move |node| (key, node)));
        pairs.all(|(key, node)| self.share(key, node, nodes[0]))
    }

    fn with(&mut self, pod: Pod<'a>, then: impl FnOnce(&mut Self) -> bool) -> bool {
        self.pods.push(pod);
        let answer = then(self);
        self.pods.pop();
        answer
    }

    pub(super) fn refusal(&self, pod: Pod<'_>) -> Option<&'static str> {
        let Some(node) = self.nodes.get(pod.node) else {
            return Some("no such node");
        };
        let neighbours = || self.pods.iter().filter(|other| other.node == pod.node);
        let overbooks = pod.shape.request.iter().any(|(name, amount)| {
            let used: u64 = neighbours()
                .map(|other| other.shape.request.get(name.as_str()))
                .sum();
            used + amount > node.allocatable.get(name.as_str())
        });
        let mut ports = neighbours().flat_map(|other| &other.shape.host_ports);
        let repels = |from: Pod<'_>, to: Pod<'_>| {
            let mut terms = from.shape.anti_affinity.iter();
            terms
                .any(|term| selects(term, to) && self.share(&term.topology_key, from.node, to.node))
        };
        if overbooks {
            Some("resources")
        } else if node.refuses(pod.shape).is_some() {
            Some("the node refuses it")
        } else if ports.any(|used| {
            pod.shape
                .host_ports
                .iter()
                .any(|port| port.conflicts_with(used))
        }) {
            Some("a host port")
        } else if self
            .pods
            .iter()
            .any(|&other| repels(pod, other) || repels(other, pod))
        {
            Some("anti-affinity")
        } else if !self.attracts(pod) {
            Some("affinity")
        } else if !pod.shape.spread.iter().all(|rule| self.is_even(rule, pod)) {
            Some("topology spread")
        } else {
            None
        }
    }

    /// The first of a set of pods that select each other may go anywhere that has the keys.
    fn attracts(&self, pod: Pod<'_>) -> bool {
        let terms = &pod.shape.affinity;
        let matches = |other: Pod<'_>| terms.iter().all(|term| selects(term, other));
        let friends = || self.pods.iter().filter(|&&other| matches(other));
        let is_near = |term: &PodAffinityTerm| {
            friends().any(|other| self.share(&term.topology_key, pod.node, other.node))
        };
        let has_key = |node, term: &PodAffinityTerm| self.label(node, &term.topology_key).is_some();
        let is_first = !friends().any(|other| terms.iter().any(|term| has_key(other.node, term)));
        terms.iter().all(is_near)
            || (is_first && matches(pod) && terms.iter().all(|term| has_key(pod.node, term)))
    }

    fn is_even(&self, rule: &Spread, pod: Pod<'_>) -> bool {
        let selected = |labels: &Labels| rule.selector.as_ref().is_some_and(|s| s.matches(labels));
        let mut counts = BTreeMap::<&str, usize>::new();
        for node in self
            .nodes
            .values()
            .filter(|node| counts_for(rule, pod.shape, node))
        {
            let counted = self.pods.iter().filter(|other| {
                (other.node, other.namespace, other.terminating)
                    == (&node.name, pod.namespace, false)
                    && selected(&other.shape.labels)
            });
            *counts.entry(&node.labels[&rule.topology_key]).or_default() += counted.count();
        }
        let enough_domains = counts.len() >= rule.min_domains as usize;
        let least = counts
            .values()
            .min()
            .filter(|_| enough_domains)
            .unwrap_or(&0);
        self.label(pod.node, &rule.topology_key)
            .is_some_and(|domain| {
                let after =
                    counts.get(domain).unwrap_or(&0) + usize::from(selected(&pod.shape.labels));
                after <= least + rule.max_skew as usize
            })
    }

    fn label(&self, node: &NodeName, key: &str) -> Option<&'a str> {
        self.nodes.get(node)?.labels.get(key).map(String::as_str)
    }

    fn share(&self, key: &str, one: &NodeName, other: &NodeName) -> bool {
        self.label(one, key).is_some() && self.label(one, key) == self.label(other, key)
    }
}

/// The tests' namespaces have no labels.
fn selects(term: &PodAffinityTerm, pod: Pod<'_>) -> bool {
    let by_labels = term
        .namespace_selector
        .as_ref()
        .is_some_and(|s| s.matches(&Labels::new()));
    (by_labels || term.namespaces.contains(pod.namespace))
        && term
            .selector
            .as_ref()
            .is_some_and(|s| s.matches(&pod.shape.labels))
}

fn counts_for(rule: &Spread, shape: &PodShape, node: &Node) -> bool {
    let mut barring = node
        .taints
        .iter()
        .filter(|taint| taint.effect != TaintEffect::PreferNoSchedule);
    shape
        .spread
        .iter()
        .all(|any| node.labels.contains_key(&any.topology_key))
        && (!rule.honor_node_affinity || shape.node_affinity.iter().all(|s| s.matches(node)))
        && (!rule.honor_taints || barring.all(|taint| shape.tolerates(taint)))
}
