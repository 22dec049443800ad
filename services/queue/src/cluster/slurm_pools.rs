//! What is special about Slurm pools: each one's [surplus](super::surplus) and [pauses](super::pauses).

use std::collections::BTreeMap;

use sluice_model::{Backend, Change, JobId, Namespace, PoolName, Reason, State, Time, Wait};

use super::{
    demands::Demands,
    inventory::Inventory,
    jobs::{Jobs, OpenJob},
    learning::Learning,
    surplus::{BRIEF, Surplus, is_brief},
};
use crate::job::{Job, Pools};

/// A job reaches a Slurm pool only by naming it.
fn asks_of(job: &Job, pool: &PoolName) -> bool {
    job.state() == State::Dispatched && job.record.spec.pools.contains(pool)
}

#[derive(Default)]
pub(super) struct SlurmPools(BTreeMap<PoolName, Surplus>);

impl SlurmPools {
    /// Call with a job's new demands, before they replace its old ones. Returns its namespace if a
    /// pool's bar on that has changed.
    pub(super) fn follow(
        &mut self,
        open: &OpenJob,
        demands: &Demands,
        pools: &Pools,
        learning: &Learning,
        now: Time,
    ) -> Option<Namespace> {
        let (job, namespace) = (&open.job, &open.job.record.key.namespace);
        let mut has_changed = false;
        for pool in open.demands.pools().chain(demands.pools()) {
            if pools.get(pool) == Some(&Backend::Slurm) {
                let is_brief = is_brief(job, || learning.ends_within(job, BRIEF, now));
                let surplus = self.0.entry(pool.clone()).or_default();
                let bar = surplus.pauses.bar(namespace);
                surplus.follow(job, demands.get(pool), is_brief, now);
                has_changed |= surplus.pauses.bar(namespace) != bar;
            }
        }
        has_changed.then(|| namespace.clone())
    }

    /// Whether a job's wish for slots is kept from this pool's matcher.
    pub(super) fn bars(&self, pool: &PoolName, job: &Job) -> bool {
        (self.0.get(pool)).is_some_and(|it| it.pauses.bars(job))
    }

    /// Why it is, if it is.
    pub(super) fn obstacle(&self, pool: &PoolName, job: &Job) -> Option<Reason> {
        self.0.get(pool)?.pauses.obstacle(job, pool)
    }

    /// Unsettles the newest job of each barred namespace that needs a probe, which then becomes it.
    pub(super) fn stir_probes(&mut self, jobs: &mut Jobs, now: Time) {
        for (pool, surplus) in &mut self.0 {
            for namespace in surplus.pauses.take_due(now) {
                let asking = (jobs.iter().map(|open| &open.job))
                    .filter(|it| it.record.key.namespace == namespace && asks_of(it, pool));
                let newest = asking.map(|job| job.record.id).max();
                jobs.unsettle(newest);
            }
        }
    }

    /// Answers for the matchers that are not shown a job, because their pools bar it.
    pub(super) fn refusals(
        &mut self,
        id: JobId,
        jobs: &mut Jobs,
        now: Time,
    ) -> Vec<(PoolName, Wait)> {
        let (mut waits, mut former_probes) = (Vec::new(), Vec::new());
        for (pool, surplus) in &mut self.0 {
            let Some(job) = jobs.job(id).filter(|job| asks_of(job, pool)) else {
                continue;
            };
            let namespace = &job.record.key.namespace;
            former_probes.extend(surplus.pauses.offer(namespace, id, now));
            if let Some(reason) = surplus.pauses.obstacle(job, pool) {
                let wait = Wait {
                    job: id,
                    reason,
                    estimated_start: None,
                    start_by: None,
                    is_promised: false,
                    promise: None,
                };
                waits.push((pool.clone(), wait));
            }
        }
        jobs.unsettle(former_probes);
        waits
    }

    /// The size to show of the pool's partition after these changes, if that is news.
    pub(super) fn news(
        &mut self,
        pool: &PoolName,
        changes: &[Change],
        inventory: &Inventory,
    ) -> Option<Change> {
        self.0.get_mut(pool)?.news(changes, inventory)
    }

    /// The size to show of it in a dry run.
    pub(super) fn for_trial(&self, pool: &PoolName, inventory: &Inventory) -> Option<Change> {
        self.0.get(pool)?.for_trial(inventory)
    }

    pub(super) fn wake_at(&self) -> Option<Time> {
        self.0.values().filter_map(|it| it.pauses.wake_at()).min()
    }
}
