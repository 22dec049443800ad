//! Reservations beyond the depth, for jobs that can use nodes which no reserved job could.
//!
//! Otherwise one job that waits for a GPU would leave every gang on the other nodes unprotected.

use sluice_model::JobId;

use super::Scheduler;
use crate::{
    Backfill,
    graph::{Filter, Horizon, Set, VertexId},
};

/// How many jobs past the depth a pass looks at.
const MOST_LOOKS: usize = 32;

#[derive(Default)]
pub(super) struct Beyond {
    /// Jobs that have reserved in this pass, and are not yet counted in `reached`.
    pub(super) served: Vec<JobId>,
    reached: Set,
    looks: usize,
}

impl Scheduler {
    /// The nodes that could take one of the job's pods if they were empty.
    fn reach(&self, id: JobId) -> impl Iterator<Item = VertexId> {
        let kinds = self
            .waiting(id)
            .into_iter()
            .flat_map(|(_, waiting)| &waiting.ask.kinds);
        kinds.flat_map(|kind| {
            Filter::of(&self.fleet.eligibility(&kind.ticket).nodes).and(
                self.fleet
                    .graph
                    .with_room(&kind.pod.request, Horizon::Empty),
            )
        })
    }

    pub(super) fn looks_beyond(&self, beyond: &mut Beyond) -> bool {
        if self.depth == 0 || matches!(self.backfill, Backfill::Fcfs | Backfill::SmallFirst) {
            return false;
        }
        for id in beyond.served.drain(..) {
            self.reach(id).for_each(|node| {
                beyond.reached.set(node, true);
            });
        }
        beyond.looks += 1;
        beyond.looks <= MOST_LOOKS && beyond.reached.len() < self.fleet.node_count()
    }

    /// Whether the job is barred from every node that a reserved job could use, or is a gang that
    /// could use others too. A single pod that may go anywhere needs no protecting.
    pub(super) fn reaches_beyond(&self, id: JobId, beyond: &Beyond) -> bool {
        let is_new = |node| !beyond.reached.contains(node);
        match self.waiting(id).map(|(_, waiting)| waiting.ask.minimum) {
            Some(1) => self.reach(id).next().is_some() && self.reach(id).all(is_new),
            _ => self.reach(id).any(is_new),
        }
    }
}
