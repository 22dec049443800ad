//! A quick bound on what host ports and anti-affinity leave of one node.

use sluice_model::{HostPort, PodAffinityTerm};

use super::Ask;
use crate::{
    fleet::{Fleet, Key, Owner},
    graph::{VertexId, When},
};

/// What all pods of one kind have against a node's other pods, and against each other. It bounds
/// how many a node can take without a look at any other node.
pub(super) struct Aversions<'a> {
    ports: &'a [HostPort],
    /// With each, its topology key, and whether it selects every pod of the kind.
    terms: Vec<(&'a PodAffinityTerm, Key, bool)>,
}

impl<'a> Aversions<'a> {
    pub(super) fn new(fleet: &Fleet, ask: &'a Ask, kind: usize) -> Self {
        let pods = || {
            (ask.parts.iter())
                .filter(|part| part.kind == kind)
                .map(|part| &part.pod)
        };
        let first = &ask.kinds[kind].pod.shape;
        let shares_ports = !first.host_ports.is_empty()
            && pods().all(|pod| pod.shape.host_ports == first.host_ports);
        let shared = (first.anti_affinity.iter())
            .filter(|term| pods().all(|pod| pod.shape.anti_affinity.contains(term)));
        let terms = shared.map(|term| {
            let is_mutual = pods().all(|pod| fleet.selects(term, pod));
            (term, Key::new(&term.topology_key), is_mutual)
        });
        Self {
            ports: if shares_ports { &first.host_ports } else { &[] },
            terms: terms.collect(),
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
        for &(term, key, is_mutual) in &self.terms {
            if fleet.domain(node, key).is_none() {
                continue;
            }
            if others()
                .any(|claim| claim.owner != Owner::Placeholder && fleet.selects(term, &claim.pod))
            {
                return 0;
            }
            if is_mutual {
                most = most.min(1);
            }
        }
        most
    }
}
