//! What each pool's matcher has yet to hear, and what becomes of its answers.

use std::{
    collections::{BTreeSet, HashSet},
    mem,
};

use sluice_model::{Change, InventoryChange, JobId, NodeName, PoolName, Start, Time, Wait};

use super::{Cluster, Entry, lanes::Standing};

#[derive(Default)]
pub(super) struct Feed {
    inventory: Vec<InventoryChange>,
    jobs: BTreeSet<JobId>,
    /// Nodes that may take less than the matcher believes.
    pub(super) disturbed: HashSet<NodeName>,
}

impl Feed {
    pub(super) fn push(&mut self, change: InventoryChange) {
        self.disturbed.extend(match &change {
            InventoryChange::PutNode(node) => Some(node.name.clone()),
            InventoryChange::PutResident(resident) => Some(resident.node.clone()),
            _ => None,
        });
        self.inventory.push(change);
    }
}

impl Cluster {
    pub(crate) fn pools(&self) -> impl Iterator<Item = &PoolName> {
        self.inventory.pools.keys()
    }

    pub(crate) fn has_changes(&self, pool: &PoolName) -> bool {
        let feed = self.feeds.get(pool);
        feed.is_some_and(|feed| !(feed.inventory.is_empty() && feed.jobs.is_empty()))
    }

    /// What has been committed since the pool's matcher was last told.
    pub(crate) fn take_changes(&mut self, pool: &PoolName) -> Vec<Change> {
        let feed = self.feeds.get_mut(pool).map(mem::take).unwrap_or_default();
        let jobs = feed.jobs.into_iter().map(|id| {
            let demand = self.jobs.get(&id).and_then(|entry| entry.demand_in(pool));
            demand
                .cloned()
                .map_or(Change::RemoveJob(id), Change::PutJob)
        });
        let inventory = feed.inventory.into_iter().map(Change::Inventory);
        inventory.chain(jobs).collect()
    }

    /// Makes the pool's next changes a snapshot, for a matcher that knows nothing.
    pub(crate) fn retell_everything(&mut self, pool: &PoolName) {
        let feed = self.feeds.entry(pool.clone()).or_default();
        feed.inventory = self.inventory.snapshot(pool);
        let shown = (self.jobs.iter()).filter(|(_, entry)| entry.demand_in(pool).is_some());
        feed.jobs = shown.map(|(&id, _)| id).collect();
    }

    pub(super) fn update_demands(&mut self, entry: &mut Entry, now: Time) {
        let id = entry.job.record.id;
        let standing = entry.place.and_then(|place| self.lanes.standing(place));
        let more_behind = matches!(standing, Some(Standing::Window { more_behind: true }));
        let demands = (entry.job).demands(more_behind, self.inventory.world(&self.timing, now));
        if demands == entry.demands {
            return;
        }
        for node in entry.nodes() {
            self.by_node.remove(&(node.clone(), id));
        }
        let before = mem::replace(&mut entry.demands, demands);
        self.by_node
            .extend(entry.nodes().map(|node| (node.clone(), id)));
        for (pool, _) in before.iter().chain(&entry.demands) {
            self.feeds.entry(pool.clone()).or_default().jobs.insert(id);
        }
    }

    /// Takes the proposals that still hold. The matcher is told the truth about the rest.
    pub(crate) fn accept(
        &mut self,
        pool: &PoolName,
        starts: Vec<Start>,
        waits: Vec<Wait>,
        now: Time,
    ) {
        self.settle(now);
        let world = self.inventory.world(&self.timing, now);
        let feed = self.feeds.entry(pool.clone()).or_default();
        for start in starts {
            let id = start.job;
            // The proposal was made for a spec or a node that has changed since.
            let is_stale = !feed.jobs.insert(id)
                || (start.placements.iter()).any(|at| feed.disturbed.contains(&at.node));
            let entry = self.jobs.get_mut(&id).filter(|_| !is_stale);
            if entry.is_some_and(|entry| entry.job.accept(pool, start, world)) {
                self.unsettled.insert(id);
            }
        }
        for wait in waits {
            let Some(entry) = self.jobs.get_mut(&wait.job) else {
                continue;
            };
            self.uncommitted.insert(wait.job);
            entry.job.hear(pool, wait, now);
            if let Some((place, reason)) = entry.place.zip(entry.job.news()) {
                self.unsettled.extend(self.lanes.learn(place, reason));
            }
        }
    }
}
