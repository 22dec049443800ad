//! The cluster, as the changes that tell a matcher of it.

use std::collections::BTreeMap;

use sluice_model::{Change, InventoryChange, PoolName};

use super::{
    accounts::Accounts,
    feed::Unsent,
    inventory::Inventory,
    jobs::{Jobs, OpenJob},
    learning::Learning,
    remote::RemoteJobs,
};
use crate::tenants::{Specs, Tenancy};

/// What a matcher that knows `old` must hear to know `new`.
pub(super) fn tenancy_changes(old: Option<&Tenancy>, new: &Tenancy) -> Vec<Change> {
    let rooted = |tenancy: Option<&Tenancy>| -> Specs {
        (tenancy.into_iter().flat_map(|it| &it.queues))
            .filter(|(_, tenant)| tenant.reaches_the_top)
            .map(|(name, tenant)| (name.clone(), tenant.spec.clone()))
            .collect()
    };
    let (remove, put) = (InventoryChange::RemoveQueue, InventoryChange::PutQueue);
    let queues = diff(rooted(old), rooted(Some(new)), remove, put);
    let mut changes: Vec<_> = queues.into_iter().map(Change::Inventory).collect();
    let reservations = old.map(|it| it.reservations.clone()).unwrap_or_default();
    let (remove, put) = (Change::RemoveReservation, Change::PutReservation);
    changes.extend(diff(reservations, new.reservations.clone(), remove, put));
    changes
}

fn diff<K: Ord, V: PartialEq, C>(
    mut old: BTreeMap<K, V>,
    mut new: BTreeMap<K, V>,
    remove: fn(K) -> C,
    put: fn(V) -> C,
) -> Vec<C> {
    new.retain(|key, value| old.remove(key).as_ref() != Some(value));
    (old.into_keys().map(remove))
        .chain(new.into_values().map(put))
        .collect()
}

/// All that matchers are told of.
#[derive(Clone, Copy)]
pub(super) struct Snapshots<'a> {
    pub(super) inventory: &'a Inventory,
    pub(super) jobs: &'a Jobs,
    pub(super) remote_jobs: &'a RemoteJobs,
    pub(super) accounts: &'a Accounts,
    pub(super) learning: &'a Learning,
}

impl Snapshots<'_> {
    /// Reads the usage and the jobs that are named as they now stand.
    pub(super) fn spell_out(self, pool: &PoolName, unsent: Unsent) -> Vec<Change> {
        let jobs = unsent.jobs.into_iter().map(|id| {
            let demand = self.jobs.get(id).and_then(|open| open.demands.get(pool));
            (demand
                .or_else(|| self.remote_jobs.demand(id, pool))
                .cloned())
            .map_or(Change::RemoveJob(id), Change::PutJob)
        });
        let usage = (unsent.usage.iter())
            .map(|it| Change::PutUsage(self.accounts.ledger().unseen_in(pool, it)));
        (unsent.changes.into_iter())
            .chain(usage)
            .chain(jobs)
            .chain(unsent.promises)
            .collect()
    }

    /// The pool's queues, nodes, usage and this cluster's own jobs.
    fn basics(self, pool: &PoolName) -> Unsent {
        let tenancy = self.inventory.tenancy();
        let mut changes = tenancy_changes(None, tenancy);
        changes.extend((self.inventory.snapshot(pool).into_iter()).map(Change::Inventory));
        let shown = self.jobs.iter().filter(|it| it.demands.get(pool).is_some());
        Unsent {
            changes,
            usage: tenancy.queues.keys().cloned().collect(),
            jobs: shown.map(|it| it.job.record.id).collect(),
            promises: Vec::new(),
        }
    }

    /// For a matcher that knows nothing.
    pub(super) fn everything(self, pool: &PoolName) -> Unsent {
        let promise = |open: &OpenJob| {
            let status = &open.job.record.status;
            let promise =
                (status.promise.as_ref()).filter(|_| status.pool.as_ref() == Some(pool))?;
            Some((
                status.reserved_from()?,
                open.job.record.id,
                promise.nodes.clone(),
            ))
        };
        let mut all = self.basics(pool);
        let shown = all.jobs.iter().filter_map(|&id| self.jobs.get(id));
        let mut promises = Vec::from_iter(shown.filter_map(promise));
        promises.sort_unstable();
        let keep = |(start, id, nodes)| Change::KeepPromise(id, start, nodes);
        all.promises = promises.into_iter().map(keep).collect();
        all.changes.extend(self.learning.snapshot(|_| true));
        all.jobs.extend(self.remote_jobs.ids());
        all
    }

    /// For a dry run, with any further change to the pool's inventory.
    pub(super) fn for_trial(self, pool: &PoolName, more: Option<Change>) -> Vec<Change> {
        let mut all = self.basics(pool);
        all.changes.extend(more);
        self.spell_out(pool, all)
    }

    /// How much each pool's matcher has to keep in mind.
    pub(super) fn loads(self) -> BTreeMap<PoolName, u64> {
        let nodes = self.inventory.nodes().values().map(|node| &node.pool);
        let jobs = self.jobs.iter().flat_map(|open| open.demands.pools());
        let mut loads = BTreeMap::new();
        for pool in self.inventory.pools().keys().chain(nodes).chain(jobs) {
            *loads.entry(pool.clone()).or_default() += 1;
        }
        loads
    }
}
