//! Choosing the NUMA nodes of one node that a pod is bound to.

use rustc_hash::FxHashMap;
use sluice_model::NumaSet;

use super::{Kind, Search};
use crate::{
    fleet::{NumaNeed, NumaNode, Pod},
    graph::{Amounts, ResourceId, VertexId, When},
};

const ANY: NumaSet = NumaSet(u64::MAX);

/// How much of each supply, of nodes and of NUMA nodes, some pods take.
pub(super) type Taken = FxHashMap<(VertexId, ResourceId), u64>;

pub(super) fn note(taken: &mut Taken, footprint: Vec<(VertexId, Amounts)>) {
    for (vertex, amounts) in footprint {
        for (resource, amount) in amounts {
            let sum = taken.entry((vertex, resource)).or_default();
            *sum = sum.saturating_add(amount);
        }
    }
}

/// Which NUMA nodes a pod is to have. An empty set leaves the choice open.
#[derive(Clone, Copy)]
pub(super) enum Aim {
    Exactly(NumaSet),
    Rather(NumaSet),
    FreeAlready,
}

impl Aim {
    pub(super) const ANYWHERE: Self = Self::Rather(NumaSet(0));
}

/// One node as a search sees it, with some more pods on it.
struct NumaFit<'s, 'a> {
    search: &'s Search<'a>,
    pod: &'s Pod,
    node: VertexId,
    free_already: bool,
    more: Taken,
}

impl<'a> Search<'a> {
    /// How many of `most` pods the NUMA nodes of `node` have room for.
    pub(super) fn room_in_numa_nodes(
        &self,
        pod: &Pod,
        node: VertexId,
        free_already: bool,
        most: u32,
    ) -> u32 {
        let mut numa_fit = self.numa_fit(pod, node, free_already);
        let seated = (0..most).map_while(|_| {
            let footprint = self.fleet.footprint(pod, node, numa_fit.choose(ANY)?);
            note(&mut numa_fit.more, footprint);
            Some(())
        });
        seated.count() as u32
    }

    /// Whether any node has room for one pod of `kind`.
    pub(crate) fn has_room_for(&self, kind: &Kind) -> bool {
        (self.candidates(kind).into_iter()).any(|node| self.room(kind, node, false) > 0)
    }

    pub(super) fn numa_nodes_for(&self, pod: &Pod, node: VertexId, aim: Aim) -> Option<NumaSet> {
        let numa_fit = self.numa_fit(pod, node, matches!(aim, Aim::FreeAlready));
        match aim {
            Aim::FreeAlready | Aim::Exactly(NumaSet(0)) => numa_fit.choose(ANY),
            Aim::Rather(numa_nodes) => numa_fit.choose(numa_nodes).or_else(|| numa_fit.choose(ANY)),
            Aim::Exactly(numa_nodes) => (numa_fit.choose(numa_nodes).is_some()
                && numa_fit.fits(numa_nodes))
            .then_some(numa_nodes),
        }
    }

    fn numa_fit<'s>(&'s self, pod: &'s Pod, node: VertexId, free_already: bool) -> NumaFit<'s, 'a> {
        NumaFit {
            search: self,
            pod,
            node,
            free_already,
            more: Taken::default(),
        }
    }
}

impl NumaFit<'_, '_> {
    fn left(&self, vertex: VertexId, resource: ResourceId) -> u64 {
        let when = self.search.when_on(self.node, vertex, self.free_already);
        let more = self.more.get(&(vertex, resource)).copied().unwrap_or(0);
        (self.search.left(self.node, vertex, resource, when)).saturating_sub(more)
    }

    fn has(&self, vertex: VertexId, amounts: &Amounts) -> bool {
        (amounts.iter()).all(|&(resource, amount)| self.left(vertex, resource) >= amount)
    }

    /// The node is asked too, which sees to it that its other pods fit in the other NUMA nodes.
    fn fits(&self, numa_nodes: NumaSet) -> bool {
        let footprint = self.search.fleet.footprint(self.pod, self.node, numa_nodes);
        (footprint.iter()).all(|(vertex, amounts)| self.has(*vertex, amounts))
    }

    fn choose(&self, among: NumaSet) -> Option<NumaSet> {
        let need = self.pod.numa.as_deref()?;
        let numa_nodes = self.search.fleet.numa_nodes_in(self.node, among);
        let open = numa_nodes.filter(|numa_node| self.has(numa_node.vertex, &need.booking));
        let chosen = if need.is_exclusive {
            self.cover(need, open.collect())?
        } else {
            // The NUMA node with the most pods, which leaves whole ones for those that need them.
            let left = |numa_node: &&NumaNode| {
                Vec::from_iter(
                    (need.booking.iter()).map(|&(of, _)| self.left(numa_node.vertex, of)),
                )
            };
            open.min_by_key(left)?.alone()
        };
        self.fits(chosen).then_some(chosen)
    }

    /// Few NUMA nodes that have the need between them: as few as can, if NUMA nodes are alike.
    fn cover(&self, need: &NumaNeed, mut open: Vec<&NumaNode>) -> Option<NumaSet> {
        let fleet = self.search.fleet;
        let after = |lacking: &Amounts, numa_node: &NumaNode| -> Amounts {
            let offers = |of| fleet.graph.free(numa_node.vertex, of, When::Empty);
            let less = |&(of, amount): &(_, u64)| (of, amount.saturating_sub(offers(of)));
            lacking.iter().map(less).collect()
        };
        let (mut lacking, mut chosen) = (need.amounts.clone(), NumaSet::default());
        loop {
            let best = (0..open.len()).min_by_key(|&at| {
                let numa_node = open[at];
                let still = after(&lacking, numa_node).into_iter().zip(&need.amounts);
                let still = still.map(|(lack, all)| (u128::from(lack.1) << 32) / u128::from(all.1));
                // A reservation leaves idle NUMA nodes to others, unless it would be trusting a
                // guess.
                let is_busy = fleet.graph.in_use().contains(numa_node.vertex);
                let is_worse = is_busy == fleet.uncertain.contains(self.node);
                let devices = fleet.graph.capacity(numa_node.vertex).count();
                (still.sum::<u128>(), is_worse, devices)
            });
            let numa_node = open.remove(best?);
            lacking = after(&lacking, numa_node);
            chosen.0 |= numa_node.alone().0;
            if lacking.iter().all(|lack| lack.1 == 0) {
                return Some(chosen);
            }
        }
    }
}
