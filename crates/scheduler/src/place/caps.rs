//! Keeping a search within what its job's queues may still use.

use super::{Kind, Search};
use crate::{fleet::Meter, graph::VertexId};

/// The most that a job's new pods may add to one meter.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cap {
    pub(crate) meter: Meter,
    pub(crate) left: u64,
}

impl Cap {
    pub(crate) fn new(meter: Meter, left: i128) -> Self {
        let left = u64::try_from(left.max(0)).unwrap_or(u64::MAX);
        Self { meter, left }
    }
}

impl<'a> Search<'a> {
    pub(crate) fn within(mut self, caps: &'a [Cap]) -> Self {
        self.spent.resize(caps.len(), 0);
        self.caps = caps;
        self
    }

    /// How many more pods of `kind` the caps allow on `node`, or with `None` anywhere.
    pub(super) fn allowed(&self, kind: &Kind, node: Option<VertexId>) -> u32 {
        let counts = self
            .caps
            .iter()
            .zip(&self.spent)
            .filter_map(|(cap, spent)| {
                let covers = |node| self.fleet.scopes.covers(cap.meter, node);
                let applies = node.map_or(cap.meter.scope.is_none(), covers);
                let amount = kind.pod.wants(cap.meter.resource);
                (cap.left.saturating_sub(*spent).checked_div(amount)).filter(|_| applies)
            });
        counts.fold(u32::MAX.into(), u64::min) as u32
    }

    pub(super) fn spend(&mut self, part: usize, node: VertexId, count: u32) {
        for (cap, spent) in self.caps.iter().zip(&mut self.spent) {
            if self.fleet.scopes.covers(cap.meter, node) {
                let amount = self.ask.parts[part].pod.wants(cap.meter.resource);
                *spent = spent.saturating_add(amount.saturating_mul(count.into()));
            }
        }
    }
}
