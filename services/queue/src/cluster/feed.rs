//! What each pool's matcher has yet to hear, and whether its answers still hold.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use rustc_hash::FxHashSet;
use sluice_model::{
    Change, InventoryChange, JobId, NodeName, Placement, PoolName, Preemption, QueueName, Start,
    Wait,
};

use super::demands::Demands;

/// A matcher's answer.
#[derive(Default)]
pub(crate) struct Proposals {
    pub(crate) starts: Vec<Start>,
    pub(crate) preemptions: Vec<Preemption>,
    pub(crate) waits: Vec<Wait>,
}

/// What one matcher has yet to hear. Usage and jobs are only named, and are read as they are sent.
#[derive(Default)]
pub(super) struct Unsent {
    pub(super) changes: Vec<Change>,
    pub(super) usage: BTreeSet<QueueName>,
    pub(super) jobs: BTreeSet<JobId>,
    /// For a new matcher, once it has heard of their jobs.
    pub(super) promises: Vec<Change>,
}

#[derive(Default)]
struct Feed {
    unsent: Unsent,
    /// Nodes that may take less than the matcher believes.
    disturbed: FxHashSet<NodeName>,
    /// Whether a rule that any proposal may depend on has changed.
    rules_changed: bool,
}

impl Feed {
    fn push(&mut self, change: Change) {
        match &change {
            Change::Inventory(InventoryChange::PutNode(it)) => {
                self.disturbed.insert(it.name.clone());
            }
            Change::Inventory(InventoryChange::PutUnmanagedPod(it)) => {
                self.disturbed.insert(it.node.clone());
            }
            Change::PutReservation(_) => self.rules_changed = true,
            _ => {}
        }
        self.unsent.changes.push(change);
    }
}

#[derive(Default)]
pub(super) struct Feeds(BTreeMap<PoolName, Feed>);

impl Feeds {
    fn of(&mut self, pool: &PoolName) -> &mut Feed {
        self.0.entry(pool.clone()).or_default()
    }

    pub(super) fn push(&mut self, pool: &PoolName, change: Change) {
        self.of(pool).push(change);
    }

    pub(super) fn push_to_all(&mut self, change: &Change) {
        (self.0.values_mut()).for_each(|feed| feed.push(change.clone()));
    }

    /// Call when a node has less room for a reason that its matcher has yet to hear of.
    pub(super) fn disturb(&mut self, pool: &PoolName, node: &NodeName) {
        self.of(pool).disturbed.insert(node.clone());
    }

    pub(super) fn retell_jobs(&mut self, pool: &PoolName, jobs: impl IntoIterator<Item = JobId>) {
        self.of(pool).unsent.jobs.extend(jobs);
    }

    /// Has a job told again to each pool that is, or was, shown one of these.
    pub(super) fn retell(&mut self, job: JobId, demands: &Demands) {
        demands
            .pools()
            .for_each(|pool| self.retell_jobs(pool, [job]));
    }

    /// Has a queue's usage told again, but not to a pool that sees the change for itself.
    pub(super) fn retell_usage(&mut self, queue: &QueueName, except: Option<&PoolName>) {
        for (_, feed) in self.0.iter_mut().filter(|it| Some(it.0) != except) {
            feed.unsent.usage.insert(queue.clone());
        }
    }

    pub(super) fn has_unsent(&self, pool: &PoolName) -> bool {
        let unsent = self.0.get(pool).map(|feed| &feed.unsent);
        unsent
            .is_some_and(|it| !(it.changes.is_empty() && it.usage.is_empty() && it.jobs.is_empty()))
    }

    /// Whether a proposal was made for a job, a node or a rule that has changed since.
    pub(super) fn is_stale(&self, pool: &PoolName, job: JobId, slots: &[Placement]) -> bool {
        self.0.get(pool).is_some_and(|feed| {
            feed.rules_changed
                || feed.unsent.jobs.contains(&job)
                || slots.iter().any(|at| feed.disturbed.contains(&at.node))
        })
    }

    /// The matcher's next proposals will be made knowing all this.
    pub(super) fn take(&mut self, pool: &PoolName) -> Unsent {
        self.0
            .get_mut(pool)
            .map(mem::take)
            .unwrap_or_default()
            .unsent
    }

    pub(super) fn replace(&mut self, pool: &PoolName, snapshot: Unsent) {
        self.of(pool).unsent = snapshot;
    }
}
