//! Putting a gang's pods on nodes, greedily, in the order that a policy gives.

use std::ops::ControlFlow;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{
    Ask, Cap, Kind, Rule, Share, pods,
    route::{Order, Route, Stage, walk},
    rules::Rules,
};
use crate::{
    fleet::{Ending, Entry, Fleet},
    graph::{Filter, Horizon, ResourceId, Set, VertexId, When, Window},
};

/// How many orders of unlike roles are tried, packed and then dealt out, before giving up.
const ORDERS: usize = 6;

/// The pods of parts that are alike to every node and every rule. They are placed together.
#[derive(Clone, Copy)]
struct Batch {
    kind: usize,
    family: usize,
    /// The part that the next pod belongs to, and how many more of it there are.
    part: usize,
    left_in_part: u32,
    left: u32,
}

pub(crate) struct Search<'a> {
    pub(super) fleet: &'a Fleet,
    pub(super) ask: &'a Ask,
    pub(super) when: When,
    /// How many pods to place at most.
    pub(super) limit: u32,
    /// No other node has room.
    pub(super) only: Option<&'a Set>,
    /// If present, guessed ends are believed on these nodes alone.
    pub(super) draining: Option<&'a Set>,
    /// The last rule that kept a pod off a node with room for it.
    pub(crate) obstacle: Option<Rule<'a>>,
    pub(super) caps: &'a [Cap],
    /// By cap.
    pub(super) spent: Vec<u64>,
    entry: Entry,
    rules: Option<Box<Rules<'a>>>,
    shares: Vec<Share>,
    placed: u32,
    taken: FxHashMap<(VertexId, ResourceId), u64>,
}

impl<'a> Search<'a> {
    /// A search for the gang's minimum.
    pub(crate) fn new(fleet: &'a Fleet, ask: &'a Ask, when: When) -> Self {
        Self {
            rules: Rules::new(fleet, ask, when),
            ..Self::without_rules(fleet, ask, when)
        }
    }

    pub(crate) fn without_rules(fleet: &'a Fleet, ask: &'a Ask, when: When) -> Self {
        Self {
            fleet,
            ask,
            when,
            limit: ask.minimum.min(ask.total),
            only: None,
            draining: None,
            obstacle: None,
            caps: &[],
            spent: Vec::new(),
            entry: Entry::As(ask.queue),
            rules: None,
            shares: Vec::new(),
            placed: 0,
            taken: FxHashMap::default(),
        }
    }

    pub(crate) fn entering(self, entry: Entry) -> Self {
        Self { entry, ..self }
    }

    pub(crate) fn among(self, only: Option<&'a Set>) -> Self {
        Self { only, ..self }
    }

    fn is_closed(&self, node: VertexId) -> bool {
        let closures = &self.fleet.closures;
        matches!(self.when, When::During(window) if !closures.is_empty()
            && closures.against(window, self.entry).any(|closure| closure.nodes.contains(node)))
    }

    /// The nodes that may have room for a pod of `kind`.
    pub(super) fn candidates(&self, kind: &Kind) -> Filter<'a> {
        Filter::of(&self.fleet.eligibility(&kind.ticket).nodes)
            .and((self.fleet.graph).with_room(&kind.pod.request, self.when.horizon()))
            .and(self.only)
    }

    /// How many more pods of `kind` the resources of `node`, and the caps, allow.
    pub(super) fn room(&self, kind: &Kind, node: VertexId, free_already: bool) -> u32 {
        let fleet = self.fleet;
        let is_doubted =
            |draining: &Set| fleet.uncertain.contains(node) && !draining.contains(node);
        let when = match self.when {
            When::During(window) if free_already || self.draining.is_some_and(is_doubted) => {
                When::During(Window::until(window.end))
            }
            when => when,
        };
        let mut room = u64::from(u32::MAX);
        for &(resource, amount) in &kind.pod.request {
            let taken = self.taken.get(&(node, resource)).copied().unwrap_or(0);
            let free = self.free(node, resource, when).saturating_sub(taken);
            if free < amount {
                return 0;
            }
            room = room.min(free / amount);
        }
        if self.is_closed(node) {
            return 0;
        }
        (room as u32).min(self.allowed(kind, Some(node)))
    }

    /// Work that was let in beside a reservation goes on counting against what is left beside it,
    /// or a stream of such work could fill the node.
    fn free(&self, node: VertexId, resource: ResourceId, when: When) -> u64 {
        let fleet = self.fleet;
        let free = fleet.graph.free(node, resource, when);
        let is_contested = fleet.promised.contains(node) && fleet.uncertain.contains(node);
        if !is_contested || when.horizon() != Horizon::Now {
            return free;
        }
        let promises = fleet.claims_on(node).map(|claim| claim.window);
        let promises = promises.filter(|&window| !window.has_begun() && when.meets(window));
        promises.fold(free, |free, Window { start, .. }| {
            let lingering = (fleet.claims_on(node))
                .filter(|c| c.ending == Ending::GuessedBesideReservation && c.window.end <= start)
                .filter_map(|claim| {
                    let (_, amount) = claim.pod.request.iter().find(|r| r.0 == resource)?;
                    Some(amount.saturating_mul(claim.count.into()))
                });
            let end = start + std::time::Duration::from_millis(1);
            let then = (fleet.graph).free(node, resource, When::During(Window { start, end }));
            free.min(lingering.fold(then, u64::saturating_sub))
        })
    }

    /// Whether exactly these shares could be placed.
    pub(crate) fn allows(&mut self, shares: &[Share]) -> bool {
        let (fleet, ask) = (self.fleet, self.ask);
        let first = || ask.domain(fleet, shares.first()?.node);
        let Some(home) = ask.home(fleet).or_else(first) else {
            return false;
        };
        self.reset();
        shares.iter().all(|&Share { part, node, count }| {
            let kind = &ask.kinds[ask.parts[part].kind];
            fleet.eligibility(&kind.ticket).nodes.contains(node)
                && ask.domain(fleet, node) == Some(home)
                && self.room(kind, node, false) >= count
                && self.put(part, node, count) == count
        })
    }

    /// The most pods that could be placed along `route`, up to the limit.
    pub(super) fn attempt(&mut self, route: Route<'_>) -> Vec<Share> {
        let mut batches = self.batches();
        let mut best = Vec::new();
        let dealt = Route {
            order: Order::Dealt,
            ..route
        };
        for route in [route, dealt] {
            for _ in 0..batches.len().min(ORDERS) {
                let after = self.run(&batches, route);
                let placed = self.placed;
                let shares = self.reset();
                if placed > pods(&best) {
                    best = shares;
                }
                // The first batch had every node to itself, so no other order does better by it.
                let lacks = after.first().map_or(0, |first| first.left);
                let is_hopeless = !self.ask.is_sociable
                    && self.ask.total.saturating_sub(lacks) < self.ask.minimum;
                if placed == self.limit || placed == 0 || batches.len() == 1 || is_hopeless {
                    return best;
                }
                match after.iter().skip(1).position(|batch| batch.left > 0) {
                    Some(short) => batches[..=short + 1].rotate_right(1),
                    None => break,
                }
            }
        }
        best
    }

    /// Equal for the parts of one batch. It rises with each batch's first part.
    fn family(&self, part: usize) -> usize {
        let rules = self.rules.as_ref();
        rules.map_or(self.ask.parts[part].kind, |rules| rules.twin(part))
    }

    /// Hardest first: those with the fewest nodes to choose from, then the largest.
    fn batches(&self) -> SmallVec<[Batch; 2]> {
        let (fleet, ask) = (self.fleet, self.ask);
        let mut batches = SmallVec::<[Batch; 2]>::new();
        for (at, part) in ask.parts.iter().enumerate() {
            let family = self.family(at);
            match batches.binary_search_by_key(&family, |batch| batch.family) {
                Ok(found) => batches[found].left = batches[found].left.saturating_add(part.count),
                Err(_) => batches.push(Batch {
                    kind: part.kind,
                    family,
                    part: at,
                    left_in_part: part.count,
                    left: part.count,
                }),
            }
        }
        if ask.kinds.len() > 1 {
            batches.sort_by_cached_key(|batch| {
                let kind = &ask.kinds[batch.kind];
                let shares = kind.pod.request.iter().map(|&(resource, amount)| {
                    let all = fleet.graph.room(fleet.root, resource, Horizon::Empty);
                    (u128::from(amount) << 48) / all.max(1)
                });
                let choice = fleet.eligibility(&kind.ticket).nodes.len();
                (choice, std::cmp::Reverse(shares.max()))
            });
        }
        batches
    }

    pub(super) fn reset(&mut self) -> Vec<Share> {
        if let Some(rules) = &mut self.rules {
            for share in &self.shares {
                rules.record(share.part, share.node, -i64::from(share.count));
            }
        }
        self.placed = 0;
        self.taken.clear();
        self.spent.fill(0);
        std::mem::take(&mut self.shares)
    }

    /// Returns the batches with what is left of each.
    fn run(&mut self, batches: &[Batch], route: Route<'_>) -> SmallVec<[Batch; 2]> {
        let mut batches = SmallVec::from_slice(batches);
        loop {
            let before = self.placed;
            for batch in &mut batches {
                let mut stages = route.stages.iter().copied().chain([Stage::default()]);
                let _ = stages.try_for_each(|stage| self.fill(batch, route, stage));
            }
            // With affinity or spread, a pod that was placed may have opened a node to another.
            if !self.ask.is_sociable || self.placed == before || self.placed == self.limit {
                return batches;
            }
        }
    }

    fn fill(&mut self, batch: &mut Batch, route: Route<'_>, stage: Stage<'_>) -> ControlFlow<()> {
        self.go_on(batch)?;
        let (fleet, kind) = (self.fleet, &self.ask.kinds[batch.kind]);
        let candidates = self.candidates(kind);
        let candidates =
            (candidates.fork().and(route.domain).and(stage.nodes)).without(route.avoided);
        if candidates.first(0..VertexId::MAX).is_none() {
            return ControlFlow::Continue(());
        }
        let most = if route.order == Order::Dealt {
            1
        } else {
            u32::MAX
        };
        let is_gang = self.limit > 1 && route.order == Order::Fullest;
        for tier in fleet.eligibility(&kind.ticket).tiers.values() {
            let favoured = route.favoured.map(|nodes| (Some(nodes), None));
            for (these, not_those) in favoured.into_iter().chain([(None, route.favoured)]) {
                let nodes = candidates.fork().and([tier]).and(these).without(not_those);
                loop {
                    let before = self.placed;
                    walk(fleet, &nodes, route.order, is_gang, &mut |node| {
                        let room = self.room(kind, node, stage.free_already);
                        self.take(batch, node, room.min(most));
                        self.go_on(batch)
                    })?;
                    if most > 1 || self.placed == before {
                        break;
                    }
                }
            }
        }
        ControlFlow::Continue(())
    }

    fn go_on(&self, batch: &Batch) -> ControlFlow<()> {
        if batch.left == 0 || self.placed == self.limit {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }

    fn take(&mut self, batch: &mut Batch, node: VertexId, room: u32) {
        let mut wanted = room.min(batch.left).min(self.limit - self.placed);
        while wanted > 0 {
            while batch.left_in_part == 0 {
                batch.part += 1;
                let part = &self.ask.parts[batch.part];
                batch.left_in_part = if self.family(batch.part) == batch.family {
                    part.count
                } else {
                    0
                };
            }
            let offered = wanted.min(batch.left_in_part);
            let put = self.put(batch.part, node, offered);
            batch.left_in_part -= put;
            batch.left -= put;
            wanted = if put < offered { 0 } else { wanted - put };
        }
    }

    /// Places as many of `most` pods, for which there is room, as the rules allow.
    fn put(&mut self, part: usize, node: VertexId, most: u32) -> u32 {
        let mut count = most;
        if let Some(rules) = &mut self.rules {
            for allowed in 0..most {
                if let Some(rule) = rules.broken(part, node) {
                    (count, self.obstacle) = (allowed, Some(rule));
                    break;
                }
                rules.record(part, node, 1);
            }
        }
        if count == 0 {
            return 0;
        }
        self.placed += count;
        self.spend(part, node, count);
        if self.placed != self.limit {
            for &(resource, amount) in &self.ask.parts[part].pod.request {
                *self.taken.entry((node, resource)).or_default() += amount * u64::from(count);
            }
        }
        match self.shares.last_mut() {
            Some(last) if (last.part, last.node) == (part, node) => last.count += count,
            _ => self.shares.push(Share { part, node, count }),
        }
        count
    }
}
