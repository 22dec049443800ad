//! Which nodes would take a shape if they had room, worked out once and kept up to date.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    hash::{Hash, Hasher},
    sync::{Arc, OnceLock},
};

use rustc_hash::{FxHashMap, FxHasher};
use sluice_model::{Node, PodShape, ResourceName, Resources, TaintEffect};

use super::{Host, Key, Label};
use crate::graph::{Set, VertexId};

/// Entries that no job uses are kept, up to about this many, for the next job like them.
const SPARE_ENTRIES: usize = 256;

/// The extended resources, such as GPUs.
pub(super) fn devices(resources: &Resources) -> impl Iterator<Item = (&ResourceName, u64)> {
    (resources.iter()).filter(|(name, _)| name.as_str().contains('/'))
}

/// How little a shape wants a node. The least is tried first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tier {
    untolerated_soft_taints: usize,
    preference: Reverse<u64>,
    unneeded_devices: usize,
}

/// The nodes that count towards one topology spread constraint.
#[derive(Debug, Default)]
pub(crate) struct SpreadScope {
    pub(crate) nodes: Set,
    /// How many of them are in each domain.
    pub(crate) domains: FxHashMap<Label, usize>,
}

#[derive(Debug)]
pub(crate) struct Eligibility {
    shape: Arc<PodShape>,
    spares_devices: bool,
    pub(crate) nodes: Set,
    pub(crate) tiers: BTreeMap<Tier, Set>,
    /// One for each of the shape's constraints.
    pub(crate) spread: Vec<SpreadScope>,
    /// Why the other nodes refuse, in words. Filled when first asked for.
    pub(super) refusals: OnceLock<Vec<(usize, String)>>,
}

impl Eligibility {
    pub(super) fn new(shape: Arc<PodShape>, spares_devices: bool) -> Self {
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
        let selected = || shape.node_affinity.iter().all(|rule| rule.matches(node));
        let tolerated = || {
            (node.taints.iter()).all(|taint| {
                taint.effect == TaintEffect::PreferNoSchedule || shape.tolerates(taint)
            })
        };
        for ((rule, scope), domain) in shape.spread.iter().zip(&mut self.spread).zip(domains) {
            if (!rule.honor_node_affinity || selected()) && (!rule.honor_taints || tolerated()) {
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
        let liked = (shape.preferred_nodes.iter()).filter(|liking| liking.term.matches(node));
        let unneeded = devices(&node.allocatable)
            .filter(|(name, _)| self.spares_devices && shape.request.get(name.as_str()) == 0);
        Tier {
            untolerated_soft_taints: soft.filter(|taint| !shape.tolerates(taint)).count(),
            preference: Reverse(liked.map(|liking| u64::from(liking.weight)).sum()),
            unneeded_devices: unneeded.count(),
        }
    }
}

/// All of a shape that its [`Eligibility`] depends on.
fn essence(shape: &PodShape) -> impl Eq + Hash {
    let spread = shape.spread.iter();
    (
        (&shape.node_affinity, &shape.volume_affinity),
        (&shape.tolerations, &shape.preferred_nodes),
        Vec::from_iter(devices(&shape.request).map(|(name, _)| name)),
        Vec::from_iter(spread.map(|s| (&s.topology_key, s.honor_node_affinity, s.honor_taints))),
    )
}

/// Names an entry, and keeps it from being dropped.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ticket(Arc<u64>);

#[derive(Debug, Default)]
pub(super) struct Eligibilities {
    entries: FxHashMap<u64, (Ticket, Eligibility)>,
    prune_at: usize,
}

impl Eligibilities {
    pub(super) fn get(&self, ticket: &Ticket) -> &Eligibility {
        &self.entries[&*ticket.0].1
    }

    pub(super) fn find(&self, shape: &PodShape) -> Result<Ticket, u64> {
        let wanted = essence(shape);
        let mut hasher = FxHasher::default();
        wanted.hash(&mut hasher);
        let mut key = hasher.finish();
        while let Some((ticket, entry)) = self.entries.get(&key) {
            if essence(&entry.shape) == wanted {
                return Ok(ticket.clone());
            }
            key = key.wrapping_add(1);
        }
        Err(key)
    }

    /// `key` is the vacancy that [`Self::find`] gave.
    pub(super) fn insert(&mut self, key: u64, entry: Eligibility) -> Ticket {
        if self.entries.len() >= self.prune_at {
            (self.entries).retain(|_, (ticket, _)| Arc::strong_count(&ticket.0) > 1);
            self.prune_at = 2 * self.entries.len() + SPARE_ENTRIES;
        }
        let ticket = Ticket(Arc::new(key));
        self.entries.insert(key, (ticket.clone(), entry));
        ticket
    }

    pub(super) fn set(&mut self, vertex: VertexId, host: &Host, present: bool) {
        for (_, entry) in self.entries.values_mut() {
            entry.set(vertex, host, present);
        }
    }
}
