//! Nodes that a job tries before any that the policy would give it.

use sluice_model::NumaSet;

use super::{Search, Share, fill::Batch, numa_nodes::Aim, route::Route};
use crate::graph::VertexId;

/// A place for one pod.
#[derive(Clone, Copy, Debug)]
pub(crate) struct First {
    pub(crate) node: VertexId,
    /// The NUMA nodes that it would rather have.
    pub(crate) numa_nodes: NumaSet,
    /// A position in [`Ask::kinds`](super::Ask::kinds). Absent if any will do.
    pub(crate) kind: Option<usize>,
}

impl<'a> Search<'a> {
    pub(crate) fn first_trying(mut self, firsts: &'a [First]) -> Self {
        self.firsts = firsts;
        self
    }

    pub(crate) fn only_trying(mut self, firsts: &'a [First]) -> Self {
        self.is_confined = true;
        self.first_trying(firsts)
    }

    pub(super) fn uses_a_first(&self, shares: &[Share]) -> bool {
        (self.firsts.iter()).any(|first| shares.iter().any(|share| share.node == first.node))
    }

    pub(super) fn take_first(&mut self, first: &First, batches: &mut [Batch], route: Route<'_>) {
        let (ask, node) = (self.ask, first.node);
        if route.leaves_until_last(node) {
            return;
        }
        for batch in batches {
            let kind = &ask.kinds[batch.kind];
            let candidates = self.candidates(kind);
            let candidates = candidates.fork().and(route.domain).without(route.barred);
            if first.kind.is_none_or(|kind| kind == batch.kind)
                && candidates.first(node..node + 1).is_some()
                && self.room(kind, node, false) > 0
                && self.take(batch, node, 1, Aim::Rather(first.numa_nodes))
            {
                return;
            }
        }
    }
}
