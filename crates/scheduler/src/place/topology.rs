//! Choosing the topology domain that a gang goes in.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Search, Share, pods,
    route::{Order, RoomFirst, Route},
    scores::{Rank, Scoring},
};
use crate::{
    fleet::{Key, Label},
    graph::{Set, VertexId},
};

/// The nodes with room that share the values of some labels.
struct Domain {
    label: Label,
    nodes: Vec<VertexId>,
    /// At most this many of the gang's pods fit.
    fits: u32,
    /// How many would, if the gang had no end of them.
    room: u64,
    /// The rank of the best tier that it has a node of.
    tier: usize,
    /// How many of `fits` do so on nodes that are not left until last.
    fits_well: u32,
    /// If preferences are heeded, what the pods think of each node, and how many it takes.
    ranks: Vec<(Rank, u32)>,
}

impl Domain {
    /// What the pods think of the worst node that they would need, and of the best.
    fn score(&self) -> Option<(Rank, Rank)> {
        let mut ranks = self.ranks.clone();
        ranks.sort_unstable();
        let mut left = self.fits;
        let worst = ranks.iter().find(|(_, room)| {
            left = left.saturating_sub(*room);
            left == 0
        })?;
        Some((worst.0, ranks.first()?.0))
    }

    fn set(&self) -> Set {
        self.nodes.iter().copied().collect()
    }
}

impl Search<'_> {
    /// Room for at least the gang's minimum and as many more as fit, as the policy likes it.
    pub(crate) fn start(&mut self) -> Option<Vec<Share>> {
        let fleet = self.fleet;
        self.limit = match &self.ask.kinds[..] {
            [kind] => self.ask.total.min(self.allowed(kind, None)),
            _ => self.ask.total,
        };
        if self.limit < self.ask.minimum {
            return None;
        }
        let order = Order::from(fleet.policy);
        // Work that can borrow promised nodes should, to leave the others for work that cannot.
        // But where ends are guessed, the reservation may come due at any moment.
        let borrows =
            order == Order::Fullest && !fleet.promised.is_empty() && fleet.uncertain.is_empty();
        let route = Route {
            tried_first: borrows.then_some(&fleet.promised),
            ..Route::new(order)
        };
        let shares = self.find(route)?;
        if self.is_confined || !self.has_preferences {
            return Some(shares);
        }
        self.limit = pods(&shares);
        self.scoring = Scoring::new(self);
        let shares = self.refine(route, shares);
        self.scoring = None;
        Some(shares)
    }

    /// Room for just the gang's minimum.
    pub(crate) fn least(&mut self) -> Option<Vec<Share>> {
        let route = Route::new(self.fleet.policy.into());
        let shares = self.find(route)?;
        Some(self.refine(route, shares))
    }

    /// Whether the whole pool has enough for the minimum, however it is scattered.
    pub(crate) fn could_fit(&self) -> bool {
        self.ask.minimum <= self.ask.total.min(self.bound(&[self.fleet.root]).0)
    }

    pub(crate) fn fits(&mut self) -> bool {
        self.find(Route::new(Order::Lowest)).is_some()
    }

    /// How many pods fit in the roomiest required domain, and one of its nodes.
    pub(crate) fn most(&mut self) -> (u32, Option<VertexId>) {
        let route = Route::new(Order::Lowest);
        if self.ask.required.is_empty() {
            return (pods(&self.attempt(route)), None);
        }
        let Some(domain) = self.domains(&[], route).into_iter().next() else {
            return (0, None);
        };
        let shares = self.attempt(route.within(Some(&domain.set())));
        (pods(&shares), domain.nodes.first().copied())
    }

    /// Honours every hard rule, and no preferred topology.
    pub(super) fn find(&mut self, route: Route<'_>) -> Option<Vec<Share>> {
        let ask = self.ask;
        if !self.could_fit() {
            return None;
        }
        let mut best;
        if ask.required.is_empty() {
            best = self.attempt(route);
        } else {
            best = self.beside_firsts(route);
            self.improve(&mut best, &[], route);
        }
        // A gang's first pod ties the rest to its domain, which may have been too small.
        if ask.has_affinity_or_spread && self.limit > 1 {
            let peers = (0..).zip(&ask.parts).filter(|(at, part)| part.peer == *at);
            let terms = peers.flat_map(|(_, part)| &part.pod.shape.affinity);
            let keys: FxHashSet<_> = terms.map(|term| Key::new(&term.topology_key)).collect();
            let fleet = self.fleet;
            for key in keys.into_iter().filter(|&key| fleet.census(key).nodes > 0) {
                self.improve(&mut best, &[key], route);
            }
        }
        let greedy = (pods(&best) >= ask.minimum).then_some(best);
        if greedy.is_some() || self.is_confined {
            return greedy;
        }
        self.backtrack(route)
    }

    /// The pods that fit in the required domain with the most firsts that has room for the minimum.
    fn beside_firsts(&mut self, route: Route<'_>) -> Vec<Share> {
        if self.firsts.is_empty() {
            return Vec::new();
        }
        let mut firsts = FxHashMap::<_, usize>::default();
        for first in self.firsts {
            *firsts.entry(self.label(first.node, &[])).or_default() += 1;
        }
        let mut domains = self.domains(&[], route);
        domains.retain(|domain| firsts.contains_key(&Some(domain.label)));
        domains.sort_by_key(|domain| Reverse(firsts.get(&Some(domain.label))));
        let minimum = self.ask.minimum;
        let mut tries = (domains.iter()).map(|one| self.attempt(route.within(Some(&one.set()))));
        (tries.find(|shares| pods(shares) >= minimum)).unwrap_or_default()
    }

    /// Replaces `best` with more pods in one domain of `keys`, if any can take more.
    fn improve(&mut self, best: &mut Vec<Share>, keys: &[Key], route: Route<'_>) {
        if pods(best) == self.limit {
            return;
        }
        let mut shortlists = self.shortlists(keys, route);
        let to_beat = |best: &[Share], minimum: u32| minimum.max(pods(best) + 1);
        while pods(best) < self.limit
            && let Some(nodes) = shortlists.next(to_beat(best, self.ask.minimum))
        {
            for domain in self.domains(keys, route.within(nodes.as_ref())) {
                if domain.fits < to_beat(best, self.ask.minimum) {
                    break;
                }
                let shares = self.attempt(route.within(Some(&domain.set())));
                if pods(&shares) > pods(best) {
                    *best = shares;
                }
            }
        }
    }

    /// As many pods as the limit, in the tightest preferred domain that has room for them, or
    /// else in few such domains. `loose` is room for as many, and stands if nothing is better.
    pub(super) fn tighten(&mut self, route: Route<'_>, loose: Vec<Share>) -> Vec<Share> {
        let preferred = &self.ask.preferred;
        if preferred.is_empty() || self.uses_a_first(&loose) {
            return loose;
        }
        let on_last = |shares: &[Share]| -> u32 {
            let last = shares.iter().filter(|it| route.leaves_until_last(it.node));
            last.map(|share| share.count).sum()
        };
        let allowance = on_last(&loose);
        for depth in (0..=preferred.len()).rev() {
            let keys = &preferred[..depth];
            let homes = self.homes(keys);
            let mut shortlists = self.shortlists(keys, route);
            while let Some(nodes) = shortlists.next(self.limit) {
                for domain in self.domains(keys, route.within(nodes.as_ref())) {
                    if domain.fits == self.limit
                        && (homes.is_empty() || homes.contains(&domain.label))
                        && let Some(shares) =
                            self.fill_closely(depth, route.within(Some(&domain.set())))
                        && on_last(&shares) <= allowance
                    {
                        return shares;
                    }
                }
            }
        }
        loose
    }

    fn fill_closely(&mut self, depth: usize, route: Route<'_>) -> Option<Vec<Share>> {
        let is_finest = depth == self.ask.preferred.len();
        let nearest = if is_finest {
            Vec::new()
        } else {
            self.nearest(depth, route)
        };
        let stages = nearest.iter().map(|nodes| RoomFirst {
            nodes: Some(nodes),
            free_already: false,
        });
        let shares = self.attempt(Route {
            stages: &stages.collect::<Vec<_>>(),
            ..route
        });
        (pods(&shares) == self.limit).then_some(shares)
    }

    /// The preferred domains finer than `depth` to fill first: the job's own, then the roomiest.
    fn nearest(&self, depth: usize, route: Route<'_>) -> Vec<Set> {
        let preferred = &self.ask.preferred;
        let mut stages = Vec::new();
        for depth in (depth + 1..=preferred.len()).rev() {
            let homes = self.homes(&preferred[..depth]);
            if !homes.is_empty() {
                let domains = self.domains(&preferred[..depth], route).into_iter();
                let own = domains.filter(|domain| homes.contains(&domain.label));
                stages.push(own.flat_map(|domain| domain.nodes).collect());
            }
        }
        let mut covered = 0;
        for domain in self.domains(&preferred[..=depth], route) {
            if covered >= self.limit {
                break;
            }
            covered += domain.fits;
            stages.push(domain.set());
        }
        stages
    }

    fn homes(&self, keys: &[Key]) -> FxHashSet<Label> {
        let held = self.ask.held.iter();
        held.filter_map(|&node| self.label(node, keys)).collect()
    }

    /// Absent if the node lacks a required label or the last of `keys`. The others only tell
    /// apart domains of one name, such as racks in two zones.
    fn label(&self, node: VertexId, keys: &[Key]) -> Option<Label> {
        let value = |&key: &Key| self.fleet.domain(node, key);
        if keys.last().is_some_and(|key| value(key).is_none()) {
            return None;
        }
        let required = self.ask.domain(self.fleet, node)?;
        Some(keys.iter().filter_map(value).fold(required, Label::and))
    }

    /// The domains of the required labels and `keys` together, best first.
    fn domains(&self, keys: &[Key], route: Route<'_>) -> Vec<Domain> {
        let (fleet, ask) = (self.fleet, self.ask);
        let home = ask.home(fleet);
        let mut domains: Vec<Domain> = Vec::new();
        let mut positions = FxHashMap::default();
        for (index, kind) in ask.kinds.iter().enumerate() {
            let mut counted = FxHashMap::<usize, (u32, u32)>::default();
            let part = || ask.parts.iter().position(|part| part.kind == index);
            let scores = self.scoring.as_ref().and_then(|_| self.scores(part()?));
            let tiers = fleet.eligibility(&kind.eligibility_id).tiers.iter();
            for (tier, (&traits, nodes)) in tiers.enumerate() {
                let candidates = self.candidates(kind);
                for node in candidates
                    .fork()
                    .and([nodes])
                    .and(route.domain)
                    .without(route.barred)
                {
                    let room = self.room(kind, node, false);
                    let is_open = room > 0 && (home.is_none() || home == ask.domain(fleet, node));
                    let Some(label) = self.label(node, keys).filter(|_| is_open) else {
                        continue;
                    };
                    let at = *positions.entry(label).or_insert(domains.len());
                    if at == domains.len() {
                        let (nodes, fits, room) = (Vec::new(), 0, 0);
                        domains.push(Domain {
                            label,
                            nodes,
                            fits,
                            room,
                            tier,
                            fits_well: 0,
                            ranks: Vec::new(),
                        });
                    }
                    let (domain, counted) = (&mut domains[at], counted.entry(at).or_default());
                    let count = |fits: &mut u32, counted: &mut u32| {
                        let more = room.min(kind.count - *counted);
                        *counted += more;
                        *fits = fits.saturating_add(more).min(self.limit);
                    };
                    count(&mut domain.fits, &mut counted.0);
                    if !route.leaves_until_last(node) {
                        count(&mut domain.fits_well, &mut counted.1);
                    }
                    if let Some(scores) = &scores {
                        domain.ranks.push((scores.score(node).rank(traits), room));
                    }
                    domain.room = domain.room.saturating_add(room.into());
                    domain.nodes.push(node);
                }
            }
        }
        domains.sort_by_cached_key(|domain| {
            let by_policy = route.order.rank(domain.room, domain.nodes[0]);
            let fits = Reverse((domain.fits, domain.fits_well));
            (fits, domain.score(), domain.tier, by_policy)
        });
        domains
    }
}
