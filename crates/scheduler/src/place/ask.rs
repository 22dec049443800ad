//! What a waiting job wants, in the form that a search reads.

use std::{sync::Arc, time::Duration};

use rustc_hash::FxHashMap;
use sluice_model::{Demand, Lifetime, NodeName, PodShape, RoleId, Time};
use smallvec::SmallVec;

use super::Share;
use crate::{
    fleet::{EligibilityId, Fleet, Key, Label, Pod, Spot},
    graph::{ResourceId, VertexId, Window},
    tenants::QueueId,
};

/// The most pods that one job is given at once. Kubernetes is built for 150,000 in all.
pub(crate) const MOST_PODS: u32 = 1 << 20;

/// How long the slots would be held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HoldTime {
    For(Duration),
    /// They join slots whose limit is already running.
    Until(Time),
    Guessed(Duration),
    Forever,
}

impl HoldTime {
    pub(crate) fn expected_end(self, start: Time) -> Time {
        match self {
            Self::For(length) | Self::Guessed(length) => start + length,
            Self::Until(end) => end,
            Self::Forever => Time::NEVER,
        }
    }

    /// The time up to which the room must be free.
    pub(crate) fn latest_end(self, start: Time) -> Time {
        match self {
            Self::Guessed(_) => Time::NEVER,
            _ => self.expected_end(start),
        }
    }

    pub(crate) fn window(self, start: Time) -> Window {
        let end = self.latest_end(start);
        Window { start, end }
    }
}

/// The wanted pods of one role.
#[derive(Debug)]
pub(crate) struct Part {
    pub(crate) role: RoleId,
    pub(crate) pod: Arc<Pod>,
    pub(crate) count: u32,
    /// A position in [`Ask::kinds`].
    pub(crate) kind: usize,
    /// The first part of its kind with the same required affinity and spread.
    pub(super) peer: u32,
}

/// The parts that ask the same of a node, so that roles that differ only in labels cost no more
/// to place than one role.
#[derive(Debug)]
pub(crate) struct Kind {
    pub(crate) pod: Arc<Pod>,
    pub(crate) eligibility_id: EligibilityId,
    pub(crate) count: u32,
}

/// The pods that a job wants placed, and the rules that bind them together.
#[derive(Debug)]
pub(crate) struct Ask {
    pub(crate) queue: QueueId,
    pub(crate) parts: SmallVec<[Part; 1]>,
    pub(crate) kinds: SmallVec<[Kind; 1]>,
    pub(crate) minimum: u32,
    pub(crate) total: u32,
    /// It has host ports, affinity, anti-affinity or topology spread.
    pub(crate) has_rules: bool,
    /// It has affinity or topology spread, so that another pod's arrival may help it.
    pub(crate) has_affinity_or_spread: bool,
    /// It has preferred affinity, anti-affinity or spread, or other replicas to keep away from.
    pub(crate) has_pod_preferences: bool,
    pub(crate) is_service: bool,
    /// Nodes to use only if no other will do.
    pub(crate) avoid: Box<[NodeName]>,
    /// The nodes of the slots that the job has already.
    pub(crate) held: Vec<VertexId>,
    pub(crate) required: Vec<Key>,
    pub(crate) preferred: Vec<Key>,
}

fn has_affinity_or_spread(shape: &PodShape) -> bool {
    !(shape.affinity.is_empty() && shape.spread.is_empty())
}

impl Ask {
    /// Absent if the job wants nothing.
    pub(crate) fn new(demand: &Demand, queue: QueueId, fleet: &mut Fleet) -> Option<Self> {
        let keys = |keys: &[String]| keys.iter().map(|key| Key::new(key)).collect();
        let mut ask = Self {
            queue,
            parts: SmallVec::new(),
            kinds: SmallVec::new(),
            minimum: demand.minimum.max(1),
            total: 0,
            has_rules: false,
            has_affinity_or_spread: false,
            has_pod_preferences: demand.spec.service.is_some(),
            is_service: demand.spec.lifetime == Lifetime::Permanent,
            avoid: (demand.retry.as_ref()).map_or_else(Box::default, |it| it.avoid[..].into()),
            held: Vec::new(),
            required: keys(&demand.spec.topology.required),
            preferred: keys(&demand.spec.topology.preferred),
        };
        for &(id, count) in &demand.wanted {
            if let Some(role) = demand.spec.role(id).filter(|_| count > 0) {
                let pod = fleet.wanted_pod(&role.shape, demand);
                let eligibility_id = fleet.prepare(&pod);
                ask.add(id, pod, eligibility_id, count);
            }
        }
        if ask.parts.is_empty() {
            return None;
        }
        if ask.has_affinity_or_spread {
            ask.find_peers();
        }
        ask.held = demand.held.iter().map(|s| fleet.vertex(&s.node)).collect();
        ask.held.dedup();
        Some(ask)
    }

    fn add(&mut self, role: RoleId, pod: Arc<Pod>, eligibility_id: EligibilityId, count: u32) {
        let shape = &pod.shape;
        self.has_affinity_or_spread |= has_affinity_or_spread(shape);
        self.has_rules |= self.has_affinity_or_spread
            || !shape.host_ports.is_empty()
            || !shape.anti_affinity.is_empty();
        self.has_pod_preferences |=
            !(shape.preferred_pods.is_empty() && shape.preferred_spread.is_empty());
        self.total = self.total.saturating_add(count).min(MOST_PODS);
        let alike = |kind: &Kind| {
            kind.eligibility_id == eligibility_id
                && kind.pod.request == pod.request
                && kind.pod.shape.numa == shape.numa
        };
        let kind = self.kinds.iter().position(alike).unwrap_or_else(|| {
            let (pod, count) = (pod.clone(), 0);
            self.kinds.push(Kind {
                pod,
                eligibility_id,
                count,
            });
            self.kinds.len() - 1
        });
        self.kinds[kind].count = self.kinds[kind].count.saturating_add(count);
        self.parts.push(Part {
            role,
            pod,
            count,
            kind,
            peer: 0,
        });
    }

    fn find_peers(&mut self) {
        let mut firsts = FxHashMap::default();
        for (
            at,
            Part {
                pod, kind, peer, ..
            },
        ) in (0..).zip(&mut self.parts)
        {
            let shape = &pod.shape;
            *peer = *firsts
                .entry((*kind, &shape.affinity, &shape.spread))
                .or_insert(at);
        }
    }

    pub(crate) fn pods(&self) -> impl Iterator<Item = &Pod> + Clone {
        self.parts.iter().map(|part| &*part.pod)
    }

    /// How much of a resource its minimum takes, at the least.
    pub(crate) fn least(&self, resource: ResourceId) -> i128 {
        let kinds = self.kinds.iter();
        let mut sizes: SmallVec<[_; 4]> = kinds.map(|k| (k.pod.wants(resource), k.count)).collect();
        sizes.sort_unstable();
        let mut left = self.minimum;
        let amounts = sizes.into_iter().map(|(amount, count)| {
            let pods = count.min(left);
            left -= pods;
            i128::from(amount) * i128::from(pods)
        });
        amounts.sum()
    }

    /// How much of a resource all its pods take.
    pub(crate) fn most(&self, resource: ResourceId) -> i128 {
        let kinds = self.kinds.iter();
        (kinds.map(|kind| i128::from(kind.pod.wants(resource)) * i128::from(kind.count))).sum()
    }

    /// `shares` in the form that [`Fleet::hold`] takes.
    pub(crate) fn bookings(&self, shares: &[Share]) -> impl Iterator<Item = (Arc<Pod>, Spot, u32)> {
        (shares.iter()).map(|share| {
            (
                self.parts[share.part].pod.clone(),
                (share.node, share.numa_nodes),
                share.count,
            )
        })
    }

    /// The required domain that `node` is in. Absent if it lacks one of the labels.
    pub(crate) fn domain(&self, fleet: &Fleet, node: VertexId) -> Option<Label> {
        let mut keys = self.required.iter();
        keys.try_fold(Label::default(), |domain, &key| {
            Some(domain.and(fleet.domain(node, key)?))
        })
    }

    /// The required domain that the job's held slots tie it to.
    pub(super) fn home(&self, fleet: &Fleet) -> Option<Label> {
        self.held.iter().find_map(|&node| self.domain(fleet, node))
    }
}
