//! Running pods that are in a bidder's way by a host port or by anti-affinity, whatever their size.

use sluice_model::{JobId, PodAffinityTerm};

use super::{Scheduler, victims::Bid};
use crate::{
    fleet::{Booking, Fleet, Key, Pod},
    graph::Set,
};

/// The topology keys by which `pod` keeps `other` out of its domain.
fn repels(fleet: &Fleet, pod: &Pod, other: &Pod) -> impl Iterator<Item = Key> + use<> {
    let term_matches = pod
        .anti_affinity()
        .map(|pod_terms| fleet.term_matches(pod_terms, other));
    (term_matches.into_iter().flatten()).filter_map(|it| it.barred_by.map(|_| it.key))
}

/// The topology keys by which either keeps the other away.
fn frictions(fleet: &Fleet, one: &Pod, other: &Pod) -> impl Iterator<Item = Key> + use<> {
    repels(fleet, one, other).chain(repels(fleet, other, one))
}

fn share_a_port(one: &Pod, other: &Pod) -> bool {
    let theirs = &other.shape.host_ports;
    (one.shape.host_ports.iter()).any(|port| theirs.iter().any(|it| it.conflicts_with(port)))
}

fn may_repel_other_namespaces(pod: &Pod) -> bool {
    let reaches_out = |term: &PodAffinityTerm| {
        term.namespace_selector.is_some() || term.namespaces.iter().any(|it| *it != pod.namespace)
    };
    pod.shape.anti_affinity.iter().any(reaches_out)
}

impl Scheduler {
    /// Whether the bidder could not share a node with these pods. It only orders a search, so one
    /// pod stands for each kind.
    pub(super) fn obstructs(&self, bid: &Bid, bookings: &[Booking]) -> bool {
        let kinds = (self.waiting(bid.job).into_iter()).flat_map(|(_, it)| &it.ask.kinds);
        kinds.map(|kind| &kind.pod).any(|ours| {
            bookings.iter().any(|Booking { pod, .. }| {
                share_a_port(ours, pod) || frictions(&self.fleet, ours, pod).next().is_some()
            })
        })
    }

    /// Whether these pods, of another namespace, keep the bidder off room that they are not charged
    /// for. A bidder that may do the same to others cannot complain, or each would evict the other.
    pub(super) fn fences_off(&self, bid: &Bid, bookings: &[Booking]) -> bool {
        let Some((job, waiting)) = self.waiting(bid.job) else {
            return false;
        };
        let pods = || waiting.ask.pods();
        let is_fence = |Booking { pod, .. }: &Booking| {
            pod.anti_affinity().is_some()
                && pod.namespace != job.demand.namespace
                && pods().any(|ours| repels(&self.fleet, pod, ours).next().is_some())
        };
        bookings.iter().any(is_fence) && !pods().any(may_repel_other_namespaces)
    }

    /// Whether anti-affinity keeps the job off one of `nodes` while this pod is where it is.
    pub(super) fn bars_from(&self, booking: &Booking, id: JobId, nodes: &Set) -> bool {
        let fleet = &self.fleet;
        let pods = (self.waiting(id).into_iter()).flat_map(|(_, waiting)| waiting.ask.pods());
        let mut keys = Vec::from_iter(pods.flat_map(|ours| frictions(fleet, ours, &booking.pod)));
        keys.sort_unstable();
        keys.dedup();
        keys.into_iter().any(|key| {
            let domain = fleet.domain(booking.node, key);
            domain.is_some() && nodes.iter().any(|node| fleet.domain(node, key) == domain)
        })
    }
}
