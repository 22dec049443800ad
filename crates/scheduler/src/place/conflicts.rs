//! A quick bound on what host ports and anti-affinity leave of one node.

use sluice_model::HostPort;

use super::Ask;
use crate::{
    fleet::{Fleet, Key, Owner, Pod, PodTerms},
    graph::{VertexId, When},
};

/// With more variants of anti-affinity than this in one kind, the bound would not be quick.
const MOST_POD_TERMS: usize = 8;

/// What all pods of one kind have against a node's other pods, and against each other. It bounds
/// how many a node can take without a look at any other node.
pub(super) struct ConflictBound<'a> {
    ports: &'a [HostPort],
    /// Each of the pods has one of these. Empty if that is not so.
    pod_terms: Vec<&'a PodTerms>,
    /// The topology keys by which every pod of the kind repels every other.
    mutual: Vec<Key>,
}

fn barred(fleet: &Fleet, pod_terms: &PodTerms, pod: &Pod) -> impl Iterator<Item = Key> + use<> {
    let term_matches = fleet.term_matches(pod_terms, pod).into_iter();
    term_matches.filter_map(|term_match| term_match.barred_by.map(|_| term_match.key))
}

impl<'a> ConflictBound<'a> {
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
        let mut pod_terms = all.unwrap_or_default();
        pod_terms.sort_unstable_by_key(|pod_terms| pod_terms.id);
        pod_terms.dedup_by_key(|pod_terms| pod_terms.id);
        if pod_terms.len() > MOST_POD_TERMS {
            pod_terms.clear();
        }
        let is_mutual = |key: &Key| {
            (pod_terms.iter()).all(|pod_terms| {
                pods().all(|pod| barred(fleet, pod_terms, pod).any(|it| it == *key))
            })
        };
        let keys =
            (pod_terms.first().into_iter()).flat_map(|pod_terms| barred(fleet, pod_terms, first));
        let mutual = keys.filter(is_mutual).collect();
        Self {
            ports: if shares_ports { ports } else { &[] },
            pod_terms,
            mutual,
        }
    }

    pub(super) fn most_on(&self, fleet: &Fleet, node: VertexId, when: When) -> u32 {
        let others = || {
            fleet
                .bookings_on(node)
                .filter(|booking| when.meets(booking.window))
        };
        let mut most = u32::MAX;
        if !self.ports.is_empty() {
            let mut taken = others().flat_map(|booking| &booking.pod.shape.host_ports);
            most = (!taken.any(|port| self.ports.iter().any(|p| p.conflicts_with(port)))).into();
        }
        let has = |key: Key| fleet.domain(node, key).is_some();
        let is_kept_off = |pod_terms: &&PodTerms| {
            let mut pods = others().filter(|booking| booking.owner != Owner::Placeholder);
            pods.any(|booking| barred(fleet, pod_terms, &booking.pod).any(has))
        };
        if !self.pod_terms.is_empty() && self.pod_terms.iter().all(is_kept_off) {
            return 0;
        }
        if self.mutual.iter().copied().any(has) {
            most = most.min(1);
        }
        most
    }
}
