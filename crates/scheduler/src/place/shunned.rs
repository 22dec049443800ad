//! Nodes that a job uses only if no other will do.

use super::{Search, Share, pods, route::Route};
use crate::{
    fleet::Closure,
    graph::{Set, When},
};

impl<'a> Search<'a> {
    /// The operators' reservations that a service may start ahead of, but would rather not.
    pub(super) fn looming(&self) -> impl Iterator<Item = &'a Closure> + use<'a> {
        let (closures, entry) = (&self.fleet.closures, self.entry);
        let window = match self.when {
            When::During(window) if self.ask.is_service => Some(window),
            _ => None,
        };
        (window.into_iter()).flat_map(move |window| closures.looming(window, entry))
    }

    pub(super) fn uses_shunned(&self, shares: &[Share]) -> bool {
        let (fleet, avoid) = (self.fleet, &self.ask.avoid);
        shares.iter().any(|&Share { node, .. }| {
            fleet.avoided.contains(node)
                || !avoid.is_empty() && fleet.name(node).is_some_and(|name| avoid.contains(name))
                || self.looming().any(|closure| closure.nodes.contains(node))
        })
    }

    /// All the shunned nodes, and then ever smaller sets of the worst of them. From bad to worse:
    /// soon to be reserved, avoided by all, avoided by this job, and avoided by both.
    pub(super) fn shunned(&self) -> Vec<Set> {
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
        if self.tastes.is_none() {
            shares = self.tighten(route, shares);
            if !self.uses_shunned(&shares) {
                return shares;
            }
        }
        let shunned = self.shunned();
        for worst in 0..=shunned.len() {
            let route = Route {
                barred: shunned.get(worst),
                last: &shunned[..worst],
                ..route
            };
            if let Some(found) = self.find_all(route) {
                return self.tighten(route, found);
            }
            // A pod that went where it liked may have taken the only place of another.
            if let Some(tastes) = self.tastes.take() {
                if let Some(found) = self.find_all(route) {
                    return self.tighten(route, found);
                }
                self.tastes = Some(tastes);
            }
        }
        shares
    }

    /// Room for as many pods as the limit.
    pub(super) fn find_all(&mut self, route: Route<'_>) -> Option<Vec<Share>> {
        (self.find(route)).filter(|shares| pods(shares) == self.limit)
    }
}
