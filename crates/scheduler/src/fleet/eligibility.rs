//! Which nodes would take a shape if they had room, worked out once and kept up to date.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    hash::{Hash, Hasher},
    sync::{Arc, OnceLock},
};

use rustc_hash::{FxHashMap, FxHasher};
use sluice_model::{
    Node, NodeSelectorTerm, Operator, PodShape, Refusal, ResourceName, Resources, Spread,
    TaintEffect,
};

use super::{Fleet, Host, Key, Label, Pod};
use crate::{
    Policy,
    graph::{Filter, Horizon, Set, VertexId},
};

/// Entries that no job uses are kept, up to about this many, for the next job like them.
const SPARE_ENTRIES: usize = 256;

/// The extended resources, such as GPUs.
pub(super) fn devices(resources: &Resources) -> impl Iterator<Item = (&ResourceName, u64)> {
    (resources.iter()).filter(|(name, _)| name.as_str().contains('/'))
}

/// How little a shape wants a node. The least is tried first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tier {
    pub(crate) untolerated_soft_taints: usize,
    pub(crate) preference: Reverse<u64>,
    pub(crate) unneeded_devices: usize,
}

/// The nodes that count towards one topology spread constraint.
#[derive(Debug, Default)]
pub(crate) struct SpreadScope {
    pub(crate) nodes: Set,
    /// How many of them are in each domain.
    pub(crate) domains: FxHashMap<Label, usize>,
}

/// The nodes that refuse a shape for one cause.
#[derive(Debug)]
pub(crate) struct Refusers {
    pub(crate) nodes: usize,
    /// In words, since a [`Refusal`] borrows from its node.
    pub(crate) cause: String,
    pub(crate) is_node_affinity: bool,
    pub(crate) is_closed: bool,
}

/// The nodes that would take a shape if they had room.
#[derive(Debug)]
pub(crate) struct Eligibility {
    shape: Arc<PodShape>,
    spares_devices: bool,
    pub(crate) nodes: Set,
    pub(crate) tiers: BTreeMap<Tier, Set>,
    /// One for each of the shape's constraints.
    pub(crate) spread: Vec<SpreadScope>,
    /// Why the other nodes refuse. Filled when first asked for.
    refusals: OnceLock<Vec<Refusers>>,
}

impl Eligibility {
    fn new(shape: Arc<PodShape>, spares_devices: bool) -> Self {
        Self {
            spread: shape.spread.iter().map(|_| Default::default()).collect(),
            shape,
            spares_devices,
            nodes: Set::default(),
            tiers: BTreeMap::new(),
            refusals: OnceLock::new(),
        }
    }

    /// Takes a node in, or takes it out again while `host` is still as it was.
    pub(super) fn set(&mut self, vertex: VertexId, host: &Host, present: bool) {
        let Some(node) = &host.node else { return };
        self.refusals.take();
        if node.refuses(&self.shape).is_none() {
            self.nodes.set(vertex, present);
            let tier = self.tier(node);
            self.tiers.entry(tier).or_default().set(vertex, present);
        }
        let shape = &self.shape;
        let keys = shape.spread.iter().map(|rule| Key::new(&rule.topology_key));
        let Some(domains) = keys.map(|key| host.domain(key)).collect::<Option<Vec<_>>>() else {
            return;
        };
        for ((rule, scope), domain) in shape.spread.iter().zip(&mut self.spread).zip(domains) {
            if is_in_scope(shape, rule, node) {
                scope.nodes.set(vertex, present);
                let nodes = scope.domains.entry(domain).or_default();
                *nodes = nodes.saturating_add_signed(if present { 1 } else { -1 });
                if *nodes == 0 {
                    scope.domains.remove(&domain);
                }
            }
        }
    }

    fn tier(&self, node: &Node) -> Tier {
        let shape = &self.shape;
        let soft = (node.taints.iter()).filter(|t| t.effect == TaintEffect::PreferNoSchedule);
        let liked = (shape.preferred_nodes.iter()).filter(|score| score.term.matches(node));
        let unneeded = devices(&node.allocatable)
            .filter(|(name, _)| self.spares_devices && shape.request.get(name.as_str()) == 0);
        Tier {
            untolerated_soft_taints: soft.filter(|taint| !shape.tolerates(taint)).count(),
            preference: Reverse(liked.map(|score| u64::from(score.weight)).sum()),
            unneeded_devices: unneeded.count(),
        }
    }
}

/// Whether a node, and the pods on it, count towards one of a shape's spread constraints.
fn is_in_scope(shape: &PodShape, rule: &Spread, node: &Node) -> bool {
    let selected = || shape.node_affinity.iter().all(|rule| rule.matches(node));
    let tolerated = || {
        let mut taints = node.taints.iter();
        taints.all(|taint| taint.effect == TaintEffect::PreferNoSchedule || shape.tolerates(taint))
    };
    (!rule.honor_node_affinity || selected()) && (!rule.honor_taints || tolerated())
}

/// All of a shape that its [`Eligibility`] depends on.
fn eligibility_key(shape: &PodShape) -> impl Eq + Hash {
    let PodShape {
        request,
        node_affinity,
        volume_affinity,
        preferred_nodes,
        tolerations,
        spread,
        // These bear on the pods beside it, and on room. Each search looks at those for itself.
        labels: _,
        host_ports: _,
        affinity: _,
        anti_affinity: _,
        preferred_pods: _,
        preferred_spread: _,
        numa: _,
    } = shape;
    let spread = spread.iter();
    (
        (node_affinity, volume_affinity),
        (tolerations, preferred_nodes),
        Vec::from_iter(devices(request).map(|(name, _)| name)),
        Vec::from_iter(spread.map(|s| (&s.topology_key, s.honor_node_affinity, s.honor_taints))),
    )
}

/// Names an entry, and keeps it from being dropped.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct EligibilityId(Arc<u64>);

#[derive(Debug, Default)]
pub(super) struct Eligibilities {
    entries: FxHashMap<u64, (EligibilityId, Eligibility)>,
    prune_at: usize,
}

impl Eligibilities {
    fn get(&self, eligibility_id: &EligibilityId) -> &Eligibility {
        &self.entries[&*eligibility_id.0].1
    }

    fn find(&self, shape: &PodShape) -> Result<EligibilityId, u64> {
        let wanted = eligibility_key(shape);
        let mut hasher = FxHasher::default();
        wanted.hash(&mut hasher);
        let mut key = hasher.finish();
        while let Some((eligibility_id, entry)) = self.entries.get(&key) {
            if eligibility_key(&entry.shape) == wanted {
                return Ok(eligibility_id.clone());
            }
            key = key.wrapping_add(1);
        }
        Err(key)
    }

    /// `key` is the unused one that [`Self::find`] gave.
    fn insert(&mut self, key: u64, entry: Eligibility) -> EligibilityId {
        if self.entries.len() >= self.prune_at {
            (self.entries)
                .retain(|_, (eligibility_id, _)| Arc::strong_count(&eligibility_id.0) > 1);
            self.prune_at = 2 * self.entries.len() + SPARE_ENTRIES;
        }
        let eligibility_id = EligibilityId(Arc::new(key));
        self.entries.insert(key, (eligibility_id.clone(), entry));
        eligibility_id
    }

    pub(super) fn set(&mut self, vertex: VertexId, host: &Host, present: bool) {
        for (_, entry) in self.entries.values_mut() {
            entry.set(vertex, host, present);
        }
    }
}

impl Fleet {
    /// Readies the indexes that a search for room now reads.
    pub(crate) fn prepare(&mut self, pod: &Pod) -> EligibilityId {
        self.graph.watch(&pod.request, Horizon::Now);
        let shape = &pod.shape;
        (self.bookings).watch(pod.selectors().chain(pod.preferred_selectors()));
        self.eligibilities.find(shape).unwrap_or_else(|key| {
            let mut entry = Eligibility::new(shape.clone(), self.policy == Policy::Pack);
            let narrowed = self.narrow(shape).map(|(nodes, _)| nodes);
            for vertex in narrowed.as_ref().unwrap_or(&self.nodes).iter() {
                entry.set(vertex, &self.hosts[vertex], true);
            }
            self.eligibilities.insert(key, entry)
        })
    }

    /// A superset of the nodes that matter to a shape, and why the rest refuse it, so that a
    /// pinned pod costs no look at any other node.
    fn narrow(&self, shape: &PodShape) -> Option<(Set, Refusal<'static>)> {
        if !shape.spread.is_empty() {
            return None;
        }
        let by_term = |term: &NodeSelectorTerm| match term
            .name
            .iter()
            .find(|test| test.operator == Operator::In)
        {
            Some(test) => {
                let named = (test.values.iter()).filter_map(|v| self.by_name.get(v.as_str()));
                Some(named.copied().collect())
            }
            None => self.by_label.narrow([&term.labels]),
        };
        let own = shape
            .node_affinity
            .iter()
            .map(|rule| (rule, Refusal::NodeAffinity));
        let volumes = shape
            .volume_affinity
            .iter()
            .map(|rule| (rule, Refusal::VolumeAffinity));
        let narrowed = own.chain(volumes).filter_map(|(selector, refusal)| {
            let terms: Option<Vec<_>> = selector.0.iter().map(by_term).collect();
            let nodes = terms?
                .into_iter()
                .flatten()
                .filter(|&node| self.nodes.contains(node));
            Some((nodes.collect::<Set>(), refusal))
        });
        narrowed.min_by_key(|(nodes, _)| nodes.len())
    }

    pub(crate) fn is_in_scope(&self, pod: &Pod, rule: &Spread, node: VertexId) -> bool {
        (self.node(node)).is_some_and(|node| is_in_scope(&pod.shape, rule, node))
    }

    pub(crate) fn eligibility(&self, eligibility_id: &EligibilityId) -> &Eligibility {
        self.eligibilities.get(eligibility_id)
    }

    /// How many nodes refuse a shape for each cause, commonest first.
    pub(crate) fn refusals(&self, eligibility_id: &EligibilityId, shape: &PodShape) -> &[Refusers] {
        let eligibility = self.eligibility(eligibility_id);
        eligibility.refusals.get_or_init(|| {
            let narrowed = self.narrow(shape);
            let looked_at = narrowed.as_ref().map_or(&self.nodes, |(nodes, _)| nodes);
            let rest = self.nodes.len() - looked_at.len();
            let rest = narrowed
                .iter()
                .filter(|_| rest > 0)
                .map(|&(_, cause)| (cause, rest));
            let mut causes = BTreeMap::from_iter(rest);
            let others = Filter::of(looked_at).without(Some(&eligibility.nodes));
            for cause in (others.into_iter()).filter_map(|v| self.node(v)?.refuses(shape)) {
                *causes.entry(cause).or_default() += 1;
            }
            let worded = causes.iter().map(|(cause, &nodes)| Refusers {
                nodes,
                cause: cause.to_string(),
                is_node_affinity: *cause == Refusal::NodeAffinity,
                is_closed: matches!(cause, Refusal::Closed(_)),
            });
            let mut causes: Vec<_> = worded.collect();
            causes.sort_by_key(|refusers| Reverse(refusers.nodes));
            causes
        })
    }
}
