//! Keeps Slurm busy with brief jobs. A CPU would otherwise idle for about a second between two,
//! while one's result is committed and the next is submitted and released.
//!
//! So a matcher is shown a partition that is larger by the room that brief jobs hold in it. What it
//! places in that *surplus* waits in Slurm's queue, for the seconds until they end. It is charged to
//! its quota like any placed job.
//!
//! There is a surplus only while all that waits is brief too. Nothing else is ever planned, promised
//! or preempted for on room that does not exist, or waits for it in Slurm.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use sluice_model::{
    Change, Demand, InventoryChange, JobId, Node, NodeName, ResourceName, Resources,
};

use super::inventory::Inventory;

/// A job of one pod is brief if nine in ten like it end within this long.
pub(super) const BRIEF: Duration = Duration::from_secs(15);
/// More than the bridge can start in the time that a launch takes to reach Slurm.
const MOST_JOBS: usize = 32;

/// Of one Slurm pool.
#[derive(Default)]
pub(super) struct Surplus {
    /// What each brief job that has been placed requests.
    held: BTreeMap<JobId, Resources>,
    /// The jobs that wait and are not brief.
    objectors: BTreeSet<JobId>,
    /// The partition's node.
    node: Option<NodeName>,
    /// What the matcher was last told, unless that was the truth.
    shown: Option<Arc<Node>>,
}

impl Surplus {
    pub(super) fn follow(&mut self, id: JobId, demand: Option<&Demand>, is_brief: bool) {
        self.held.remove(&id);
        self.objectors.remove(&id);
        let Some(demand) = demand else {
            return;
        };
        if !is_brief {
            self.objectors
                .extend((!demand.wanted.is_empty()).then_some(id));
        } else if let [slot] = demand.held.as_slice()
            && let Some(role) = demand.spec.role(slot.role)
        {
            self.node = Some(slot.node.clone());
            self.held.insert(id, role.shape.request.clone());
        }
    }

    /// What to tell the matcher after these changes, which may have told it the node's true size.
    pub(super) fn news(&mut self, changes: &[Change], inventory: &Inventory) -> Option<Change> {
        let node = inventory.nodes.get(self.node.as_ref()?)?;
        let is_put = |change: &Change| matches!(change, Change::Inventory(InventoryChange::PutNode(it)) if it.name == node.name);
        self.shown.take_if(|_| changes.iter().any(is_put));
        let larger = self.enlarge(node);
        (larger != self.shown).then(|| {
            self.shown.clone_from(&larger);
            Change::Inventory(InventoryChange::PutNode(
                larger.unwrap_or_else(|| node.clone()),
            ))
        })
    }

    /// To at most twice its size. Its limit on pods is the administrator's, and stays.
    fn enlarge(&self, node: &Node) -> Option<Arc<Node>> {
        if self.held.is_empty() || !self.objectors.is_empty() {
            return None;
        }
        let mut held = Resources::default();
        self.held
            .values()
            .take(MOST_JOBS)
            .for_each(|it| held.add(it));
        let mut larger = node.clone();
        for (name, amount) in node.allocatable.iter() {
            if name.as_str() != ResourceName::PODS {
                let more = held.get(name.as_str()).min(amount);
                larger
                    .allocatable
                    .set(name.clone(), amount.saturating_add(more));
            }
        }
        Some(Arc::new(larger))
    }
}
