//! A quick bound on what host ports and anti-affinity leave of one node.

use sluice_model::HostPort;

use super::Ask;
use crate::{
    fleet::{Fleet, Key, Owner, Pod, Ties},
    graph::{VertexId, When},
};

/// With more variants of anti-affinity than this in one kind, the bound would not be quick.
const MOST_TIES: usize = 8;

/// What all pods of one kind have against a node's other pods, and against each other. It bounds
/// how many a node can take without a look at any other node.
pub(super) struct Aversions<'a> {
    ports: &'a [HostPort],
    /// Each of the pods has one of these. Empty if that is not so.
    ties: Vec<&'a Ties>,
    /// The topology keys by which every pod of the kind repels every other.
    mutual: Vec<Key>,
}

fn barred(fleet: &Fleet, ties: &Ties, pod: &Pod) -> impl Iterator<Item = Key> + use<> {
    let stances = fleet.stances(ties, pod).into_iter();
    stances.filter_map(|stance| stance.barred_by.map(|_| stance.key))
}

impl<'a> Aversions<'a> {
    pub(super) fn new(fleet: &Fleet, ask: &'a Ask, kind: usize) -> Self {
        let pods = || {
            (ask.parts.iter())
                .filter(|part| part.kind == kind)
                .map(|part| &*part.pod)
        };
        let first = &ask.kinds[kind].pod;
        let ports = &first.shape.host_ports;
        let shares_ports = !ports.is_empty() && pods().all(|pod| pod.shape.host_ports == *ports);
        let all: Option<Vec<_>> = pods().map(Pod::anti_affinity).collect();
        let mut ties = all.unwrap_or_default();
        ties.sort_unstable_by_key(|ties| ties.id);
        ties.dedup_by_key(|ties| ties.id);
        if ties.len() > MOST_TIES {
            ties.clear();
        }
        let is_mutual = |key: &Key| {
            (ties.iter())
                .all(|ties| pods().all(|pod| barred(fleet, ties, pod).any(|it| it == *key)))
        };
        let keys = (ties.first().into_iter()).flat_map(|ties| barred(fleet, ties, first));
        let mutual = keys.filter(is_mutual).collect();
        Self {
            ports: if shares_ports { ports } else { &[] },
            ties,
            mutual,
        }
    }

    pub(super) fn most_on(&self, fleet: &Fleet, node: VertexId, when: When) -> u32 {
        let others = || {
            fleet
                .claims_on(node)
                .filter(|claim| when.meets(claim.window))
        };
        let mut most = u32::MAX;
        if !self.ports.is_empty() {
            let mut taken = others().flat_map(|claim| &claim.pod.shape.host_ports);
            most = (!taken.any(|port| self.ports.iter().any(|p| p.conflicts_with(port)))).into();
        }
        let has = |key: Key| fleet.domain(node, key).is_some();
        let is_kept_off = |ties: &&Ties| {
            let mut pods = others().filter(|claim| claim.owner != Owner::Placeholder);
            pods.any(|claim| barred(fleet, ties, &claim.pod).any(has))
        };
        if !self.ties.is_empty() && self.ties.iter().all(is_kept_off) {
            return 0;
        }
        if self.mutual.iter().copied().any(has) {
            most = most.min(1);
        }
        most
    }
}
