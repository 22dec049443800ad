//! Nodes that a job uses only if no other will do.

use super::{Search, Share, pods, route::Route};
use crate::{
    fleet::ReservedNodes,
    graph::{Set, When},
};

impl<'a> Search<'a> {
    /// The operators' reservations that a service may start ahead of, but would rather not.
    pub(super) fn looming(&self) -> impl Iterator<Item = &'a ReservedNodes> + use<'a> {
        let (node_reservations, access) = (&self.fleet.node_reservations, self.access);
        let window = match self.when {
            When::During(window) if self.ask.is_service => Some(window),
            _ => None,
        };
        (window.into_iter()).flat_map(move |window| node_reservations.looming(window, access))
    }

    pub(super) fn uses_last_resort(&self, shares: &[Share]) -> bool {
        let (fleet, avoid) = (self.fleet, &self.ask.avoid);
        shares.iter().any(|&Share { node, .. }| {
            fleet.avoided.contains(node)
                || !avoid.is_empty() && fleet.name(node).is_some_and(|name| avoid.contains(name))
                || self
                    .looming()
                    .any(|node_reservation| node_reservation.nodes.contains(node))
        })
    }

    /// All the last-resort nodes, and then ever smaller sets of the worst of them. From bad to worse:
    /// soon to be reserved, avoided by all, avoided by this job, and avoided by both.
    pub(super) fn last_resort(&self) -> Vec<Set> {
        let fleet = self.fleet;
        let union = |a: &Set, b: &Set| a.combine(b, |a, b| a | b);
        let names = self.ask.avoid.iter();
        let own: Set = names.filter_map(|name| fleet.find(name)).collect();
        let both = own.combine(&fleet.avoided, |a, b| a & b);
        let either = union(&own, &fleet.avoided);
        let all = (self.looming()).fold(either.clone(), |all, it| union(&all, &it.nodes));
        let mut sets = vec![all, either, own, both];
        sets.retain(|set| !set.is_empty());
        sets.dedup_by_key(|set| set.len());
        sets
    }

    /// As many pods as `shares`, which were found with no regard for preferences, in the places
    /// that the job would rather have. So no preference can make a job wait.
    pub(super) fn refine(&mut self, route: Route<'_>, mut shares: Vec<Share>) -> Vec<Share> {
        if self.scoring.is_none() {
            shares = self.tighten(route, shares);
            if !self.uses_last_resort(&shares) {
                return shares;
            }
        }
        let last_resort = self.last_resort();
        for worst in 0..=last_resort.len() {
            let route = Route {
                barred: last_resort.get(worst),
                last: &last_resort[..worst],
                ..route
            };
            if let Some(found) = self.find_all(route) {
                return self.tighten(route, found);
            }
            // A pod that went where it liked may have taken the only place of another.
            if let Some(scoring) = self.scoring.take() {
                if let Some(found) = self.find_all(route) {
                    return self.tighten(route, found);
                }
                self.scoring = Some(scoring);
            }
        }
        shares
    }

    /// Room for as many pods as the limit.
    pub(super) fn find_all(&mut self, route: Route<'_>) -> Option<Vec<Share>> {
        (self.find(route)).filter(|shares| pods(shares) == self.limit)
    }
}
