//! Keeps Slurm busy with brief jobs. A CPU would otherwise idle for about a second between two,
//! while one's result is committed and the next is submitted and released.
//!
//! So a matcher is shown a partition that is larger by the room that brief jobs hold in it. What it
//! places in that *surplus* waits in Slurm's queue, for the seconds until they end. It is charged to
//! its quota like any placed job.
//!
//! There is a surplus only while all that waits is brief too. Nothing else is ever planned, promised
//! or preempted for on room that does not exist, or waits for it in Slurm.
//!
//! The partition is also shown larger by the room of *paused* jobs, which Slurm does not take. They
//! use none of it, and would otherwise keep it from other tenants for as long as the refusal lasts.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use sluice_model::{
    Change, Demand, InventoryChange, JobId, Lifetime, Node, NodeName, ResourceName, Resources, Time,
};

use super::{inventory::Inventory, pauses::Pauses};
use crate::job::Job;

/// A job of one pod is brief if it must end within this long, or nine in ten like it do.
pub(super) const BRIEF: Duration = Duration::from_secs(15);
/// More than the bridge can start in the time that a launch takes to reach Slurm.
const MOST_JOBS: usize = 32;

pub(super) fn is_brief(job: &Job, usually_ends_in_time: impl FnOnce() -> bool) -> bool {
    let spec = job.whole_spec();
    let must_end_in_time = matches!(spec.lifetime, Lifetime::Limited(limit) if limit <= BRIEF);
    spec.pods() == 1 && (must_end_in_time || usually_ends_in_time())
}

/// How much larger than it is one Slurm pool is shown.
#[derive(Default)]
pub(super) struct Surplus {
    /// What each brief job that has been placed requests.
    held: BTreeMap<JobId, Resources>,
    /// The jobs that wait and are not brief.
    longer_jobs: BTreeSet<JobId>,
    pub(super) pauses: Pauses,
    /// The partition's node.
    node: Option<NodeName>,
    /// What the matcher was last told, unless that was the truth.
    shown: Option<Arc<Node>>,
}

impl Surplus {
    pub(super) fn follow(&mut self, job: &Job, demand: Option<&Demand>, is_brief: bool, now: Time) {
        let id = job.record.id;
        self.held.remove(&id);
        self.longer_jobs.remove(&id);
        self.pauses.follow(job, now);
        let Some(demand) = demand else {
            return;
        };
        if let Some(slot) = (demand.held.first()).filter(|_| !job.paused_on_slurm().is_empty()) {
            self.node = Some(slot.node.clone());
        } else if !is_brief {
            self.longer_jobs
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
        let node = inventory.nodes().get(self.node.as_ref()?)?;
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

    /// For a dry run, whose job may not be brief.
    pub(super) fn for_trial(&self, inventory: &Inventory) -> Option<Change> {
        let mut node = Node::clone(inventory.nodes().get(self.node.as_ref()?)?);
        self.lend_paused_room(&mut node);
        Some(Change::Inventory(InventoryChange::PutNode(Arc::new(node))))
    }

    fn lend_paused_room(&self, node: &mut Node) {
        (self.pauses.requests()).for_each(|request| node.allocatable.add(request));
    }

    /// Brief jobs make it at most twice its size, and leave its limit on pods, which is the administrator's.
    fn enlarge(&self, node: &Node) -> Option<Arc<Node>> {
        let mut held = Resources::default();
        self.held
            .values()
            .filter(|_| self.longer_jobs.is_empty())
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
        self.lend_paused_room(&mut larger);
        (larger != *node).then(|| Arc::new(larger))
    }
}
