//! Placing pods one at a time, each on the node that it then likes best.

use std::{cmp::Reverse, collections::BinaryHeap, ops::ControlFlow};

use rustc_hash::FxHashMap;

use super::{
    Search,
    fill::Batch,
    numa_nodes::Aim,
    route::{Order, Route},
    scores::{Rank, Scores},
};
use crate::{
    fleet::{Label, Tier},
    graph::{Filter, VertexId},
};

/// A node that a pod might go to. The least is the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    rank: Rank,
    /// How many pods it has been dealt, under a policy that deals them out.
    dealt: u32,
    /// Where the policy puts it.
    position: usize,
    node: VertexId,
    tier: Tier,
}

impl Search<'_> {
    /// Any pods that it leaves go by the policy.
    pub(super) fn fill_as_liked(
        &mut self,
        batch: &mut Batch,
        route: Route<'_>,
        candidates: &Filter<'_>,
    ) -> ControlFlow<()> {
        let Some(mut scores) = self.scores(batch.part) else {
            return ControlFlow::Continue(());
        };
        let (fleet, kind) = (self.fleet, &self.ask.kinds[batch.kind]);
        let nodes = self.line_up(batch, route, candidates, &scores)?;
        // A pod changes the scores of all nodes that share these domains alike, so their order
        // stands, and only the best of each such group need be compared.
        let shared = scores.shared_keys();
        let mut groups = Vec::<BinaryHeap<_>>::new();
        let mut positions = FxHashMap::default();
        for (position, &(node, tier)) in nodes.iter().enumerate() {
            let domains = (shared.iter()).map(|&key| fleet.domain(node, key).unwrap_or_default());
            let group = domains.fold(Label::default(), Label::and);
            let at = *positions.entry(group).or_insert(groups.len());
            groups.resize_with(groups.len().max(at + 1), BinaryHeap::new);
            groups[at].push(Reverse(Candidate {
                rank: scores.score_without(node, &shared).rank(tier),
                dealt: 0,
                position,
                node,
                tier,
            }));
        }
        while self.may_look(groups.len()) {
            let bests = groups.iter_mut().filter_map(|group| {
                let Reverse(best) = *group.peek()?;
                let rank = scores.score(best.node).rank(best.tier);
                Some((Candidate { rank, ..best }, group))
            });
            let Some((best, group)) = bests.min_by_key(|(best, _)| *best) else {
                break;
            };
            group.pop();
            let room = self.room(kind, best.node, false);
            if self.take(batch, best.node, room.min(1), Aim::ANYWHERE) {
                self.go_on(batch)?;
                scores.record(best.node);
                group.push(Reverse(Candidate {
                    rank: scores.score_without(best.node, &shared).rank(best.tier),
                    dealt: best.dealt + u32::from(route.order == Order::Dealt),
                    ..best
                }));
            }
        }
        ControlFlow::Continue(())
    }

    /// The candidates in the policy's order. If only one pod is left, it stops at a node that
    /// none could beat and puts the pod there, so that a small service is cheap on any pool.
    fn line_up(
        &mut self,
        batch: &mut Batch,
        route: Route<'_>,
        candidates: &Filter<'_>,
        scores: &Scores<'_>,
    ) -> ControlFlow<(), Vec<(VertexId, Tier)>> {
        let (fleet, kind) = (self.fleet, &self.ask.kinds[batch.kind]);
        let ideal = (self.left_of(batch) == 1).then(|| scores.best_possible());
        let mut line = Vec::new();
        for (&tier, nodes) in &fleet.eligibility(&kind.eligibility_id).tiers {
            let ideal = ideal.filter(|_| line.is_empty());
            let nodes = candidates.fork().and([nodes]);
            route.walk(fleet, &nodes, self.limit > 1, &mut |node| {
                if ideal.is_some_and(|ideal| scores.score(node) == ideal) {
                    self.take(batch, node, self.room(kind, node, false), Aim::ANYWHERE);
                } else {
                    line.push((node, tier));
                }
                self.go_on(batch)
            })?;
        }
        self.may_look(line.len());
        ControlFlow::Continue(line)
    }
}
