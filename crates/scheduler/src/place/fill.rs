//! Putting a gang's pods on nodes, greedily, in the order that a policy gives.

use std::ops::ControlFlow;

use sluice_model::{JobId, NumaSet};
use smallvec::SmallVec;

use super::{
    Ask, Cap, First, Rule, Share,
    numa_nodes::{self, Aim, Taken},
    pods,
    route::{Order, RoomFirst, Route},
    rules::Rules,
    scores::Scoring,
};
use crate::{
    fleet::{Access, Fleet, Spot},
    graph::{Horizon, Set, VertexId, When},
};

/// How many orders of unlike roles are tried, packed and then dealt out, before giving up.
const ORDERS: usize = 6;

/// The pods of parts that are alike to every node and every rule. They are placed together.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    pub(super) kind: usize,
    family: usize,
    /// The part that the next pod belongs to, and how many more of it there are.
    pub(super) part: usize,
    left_in_part: u32,
    left: u32,
}

/// One search for room for a gang, at one time.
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
    /// Work whose end is guessed is taken never to end.
    pub(super) is_doubting: bool,
    /// The jobs whose reservations are not in the way.
    pub(super) lenders: &'a [JobId],
    /// The last rule that kept a pod off a node with room for it.
    pub(crate) obstacle: Option<Rule<'a>>,
    pub(super) caps: &'a [Cap],
    /// By cap.
    pub(super) spent: Vec<u64>,
    pub(super) firsts: &'a [First],
    /// No pod goes anywhere but to one of `firsts`.
    pub(super) is_confined: bool,
    pub(super) access: Access,
    /// Whether a start goes where the job would rather be, or just where the policy puts it.
    pub(super) has_preferences: bool,
    pub(super) scoring: Option<Box<Scoring>>,
    /// Many searches fail for want of room before they come to a node, so `rules` are worked out
    /// late.
    lacks_rules: bool,
    rules: Option<Box<Rules<'a>>>,
    pub(super) shares: Vec<Share>,
    placed: u32,
    pub(super) taken: Taken,
}

impl<'a> Search<'a> {
    /// A search for the gang's minimum.
    pub(crate) fn new(fleet: &'a Fleet, ask: &'a Ask, when: When) -> Self {
        Self {
            lacks_rules: true,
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
            is_doubting: false,
            lenders: &[],
            obstacle: None,
            caps: &[],
            spent: Vec::new(),
            firsts: &[],
            is_confined: false,
            access: Access::As(ask.queue),
            has_preferences: true,
            scoring: None,
            lacks_rules: false,
            rules: None,
            shares: Vec::new(),
            placed: 0,
            taken: Taken::default(),
        }
    }

    pub(crate) fn with_access(self, access: Access) -> Self {
        Self { access, ..self }
    }

    pub(crate) fn heeding(mut self, preferences: bool) -> Self {
        self.has_preferences = preferences;
        self
    }

    pub(crate) fn doubting(mut self) -> Self {
        self.is_doubting = true;
        self
    }

    pub(crate) fn borrowing_from(self, lenders: &'a [JobId]) -> Self {
        Self { lenders, ..self }
    }

    pub(crate) fn among(self, only: Option<&'a Set>) -> Self {
        Self { only, ..self }
    }

    fn learn_rules(&mut self) {
        if std::mem::take(&mut self.lacks_rules) {
            self.rules = Rules::new(self.fleet, self.ask, self.when);
        }
    }

    /// Whether exactly these shares could be placed. One that names no NUMA nodes may have any.
    pub(crate) fn allows(&mut self, shares: &[Share]) -> bool {
        let (fleet, ask) = (self.fleet, self.ask);
        let first = || ask.domain(fleet, shares.first()?.node);
        let Some(home) = ask.home(fleet).or_else(first) else {
            return false;
        };
        self.learn_rules();
        self.reset();
        shares.iter().all(
            |&Share {
                 part,
                 node,
                 numa_nodes,
                 count,
             }| {
                let kind = &ask.kinds[ask.parts[part].kind];
                fleet.eligibility(&kind.eligibility_id).nodes.contains(node)
                    && ask.domain(fleet, node) == Some(home)
                    && self.room(kind, node, false) >= count
                    && self.put(part, node, count, Aim::Exactly(numa_nodes)) == count
            },
        )
    }

    /// The most pods that could be placed along `route`, up to the limit.
    pub(super) fn attempt(&mut self, route: Route<'_>) -> Vec<Share> {
        self.learn_rules();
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
                let is_hopeless = !self.ask.has_affinity_or_spread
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
    pub(super) fn family(&self, part: usize) -> usize {
        if let Some(scoring) = &self.scoring {
            return scoring.twins[part];
        }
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
                let choice = fleet.eligibility(&kind.eligibility_id).nodes.len();
                (choice, std::cmp::Reverse(shares.max()))
            });
        }
        if self.scoring.is_some() {
            // A pod can go near another only once that one has its place.
            batches.sort_by_key(|batch| {
                let terms = &ask.parts[batch.part].pod.shape.preferred_pods;
                terms.iter().any(|term| term.weight > 0)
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
        for first in self.firsts {
            self.take_first(first, &mut batches, route);
        }
        if self.is_confined {
            return batches;
        }
        for left_out in route.last.iter().map(Some).chain([None]) {
            loop {
                let before = self.placed;
                for batch in &mut batches {
                    let mut stages = route.stages.iter().copied().chain([RoomFirst::default()]);
                    let _ = stages.try_for_each(|stage| self.fill(batch, route, stage, left_out));
                }
                // With affinity or spread, a pod that was placed may have opened a node to another.
                if !self.ask.has_affinity_or_spread
                    || self.placed == before
                    || self.placed == self.limit
                {
                    break;
                }
            }
        }
        batches
    }

    fn fill(
        &mut self,
        batch: &mut Batch,
        route: Route<'_>,
        stage: RoomFirst<'_>,
        left_out: Option<&Set>,
    ) -> ControlFlow<()> {
        self.go_on(batch)?;
        let (fleet, kind) = (self.fleet, &self.ask.kinds[batch.kind]);
        let candidates = self.candidates(kind);
        let candidates = (candidates.fork().and(route.domain).and(stage.nodes))
            .without(route.barred)
            .without(left_out);
        if candidates.is_empty() {
            return ControlFlow::Continue(());
        }
        if self.scoring.is_some() {
            self.fill_as_liked(batch, route, &candidates)?;
            if self.may_look(0) {
                return ControlFlow::Continue(());
            }
        }
        let most = if route.order == Order::Dealt {
            1
        } else {
            u32::MAX
        };
        let aim = if stage.free_already {
            Aim::FreeAlready
        } else {
            Aim::ANYWHERE
        };
        for tier in fleet.eligibility(&kind.eligibility_id).tiers.values() {
            let nodes = candidates.fork().and([tier]);
            loop {
                let before = self.placed;
                route.walk(fleet, &nodes, self.limit > 1, &mut |node| {
                    let room = self.room(kind, node, stage.free_already);
                    self.take(batch, node, room.min(most), aim);
                    self.go_on(batch)
                })?;
                if most > 1 || self.placed == before {
                    break;
                }
            }
        }
        ControlFlow::Continue(())
    }

    /// How many more of the batch's pods are to be placed.
    pub(super) fn left_of(&self, batch: &Batch) -> u32 {
        batch.left.min(self.limit - self.placed)
    }

    pub(super) fn go_on(&self, batch: &Batch) -> ControlFlow<()> {
        match self.left_of(batch) {
            0 => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        }
    }

    /// Says whether it placed any.
    pub(super) fn take(&mut self, batch: &mut Batch, node: VertexId, room: u32, aim: Aim) -> bool {
        let before = self.placed;
        let mut wanted = room.min(self.left_of(batch));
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
            let put = self.put(batch.part, node, offered, aim);
            batch.left_in_part -= put;
            batch.left -= put;
            wanted = if put < offered { 0 } else { wanted - put };
        }
        self.placed > before
    }

    /// Places as many of `most` pods, for which there is room, as the rules allow.
    fn put(&mut self, part: usize, node: VertexId, most: u32, aim: Aim) -> u32 {
        let pod = &*self.ask.parts[part].pod;
        if pod.numa.is_none() {
            return self.put_in(part, (node, NumaSet::default()), most);
        }
        let seated = (0..most).take_while(|_| {
            let numa_nodes = self.numa_nodes_for(pod, node, aim);
            numa_nodes.is_some_and(|numa_nodes| self.put_in(part, (node, numa_nodes), 1) == 1)
        });
        seated.count() as u32
    }

    fn put_in(&mut self, part: usize, (node, numa_nodes): Spot, most: u32) -> u32 {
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
        let pod = &*self.ask.parts[part].pod;
        if pod.numa.is_some() {
            numa_nodes::note(&mut self.taken, self.fleet.footprint(pod, node, numa_nodes));
        } else if self.placed != self.limit {
            for &(resource, amount) in &pod.request {
                *self.taken.entry((node, resource)).or_default() += amount * u64::from(count);
            }
        }
        match self.shares.last_mut() {
            Some(last) if (last.part, last.node, last.numa_nodes) == (part, node, numa_nodes) => {
                last.count += count
            }
            _ => self.shares.push(Share {
                part,
                node,
                numa_nodes,
                count,
            }),
        }
        count
    }
}
