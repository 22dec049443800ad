//! Which jobs are on each node, and which nodes have more on them than they offer.
//!
//! A node becomes overfull when other schedulers' pods come to it, or when it shrinks. No pod is
//! evicted for that, but slots that are only kept for successors are given up.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use sluice_model::{JobId, NodeName, Resources};

use super::{demands::Demands, inventory::Inventory, jobs::Jobs};

#[derive(Default)]
pub(super) struct Crowding {
    by_node: BTreeSet<(NodeName, JobId)>,
    /// By how much each node is overfull. A node that is only to be counted again has nothing here.
    excesses: FxHashMap<NodeName, Resources>,
}

impl Crowding {
    pub(super) fn move_job(&mut self, id: JobId, old: &Demands, new: &Demands) {
        for node in old.nodes() {
            self.by_node.remove(&(node.clone(), id));
        }
        (self.by_node).extend(new.nodes().map(|node| (node.clone(), id)));
    }

    pub(super) fn jobs_on(&self, node: &NodeName) -> impl Iterator<Item = JobId> + use<'_> {
        let all = (node.clone(), JobId(i64::MIN))..=(node.clone(), JobId(i64::MAX));
        self.by_node.range(all).map(|on| on.1)
    }

    pub(super) fn mark_dirty(&mut self, node: NodeName) {
        self.excesses.entry(node).or_default();
    }

    /// Counts the overfull and the dirty nodes again, if any job is about to be settled.
    pub(super) fn count(&mut self, jobs: &Jobs, inventory: &Inventory) {
        if self.excesses.is_empty() || jobs.unsettled().is_empty() {
            return;
        }
        // As a term begins, `by_node` is empty and every job is unsettled.
        let mut ids = jobs.unsettled().clone();
        ids.extend(self.excesses.keys().flat_map(|node| self.jobs_on(node)));
        for (node, total) in &mut self.excesses {
            *total = inventory.requests_on(node);
        }
        for (node, request) in
            (ids.into_iter().filter_map(|id| jobs.job(id))).flat_map(|job| job.requests())
        {
            if let Some(total) = self.excesses.get_mut(node) {
                total.add(request);
            }
        }
        self.excesses.retain(|name, total| {
            inventory.nodes().get(name).is_some_and(|node| {
                total.subtract(&node.allocatable);
                !total.is_empty()
            })
        });
        // Every node is dirty as a term begins, and a large map is slow to walk.
        self.excesses.shrink_to_fit();
    }

    /// For jobs to count off the slots that they give up.
    pub(super) fn excesses(&mut self) -> &mut FxHashMap<NodeName, Resources> {
        &mut self.excesses
    }
}
