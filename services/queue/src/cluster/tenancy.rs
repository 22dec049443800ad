//! What the database says of queues, usage and controls, taken into the working copy.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use rustc_hash::FxHashSet;
use sluice_model::{
    Change, InventoryChange, JobId, QueueName, QueueStatus, Resources, Start, State, Time,
};

use super::{Cluster, headroom::Use};
use crate::{
    job::Overrides,
    tenants::{Backlog, Charge, Holdings, Remote, Specs, Tenancy},
};

/// What a matcher that knows `old` must hear to know `new`.
pub(super) fn tenancy_changes(old: Option<&Tenancy>, new: &Tenancy) -> Vec<Change> {
    let rooted = |tenancy: Option<&Tenancy>| -> Specs {
        let queues = tenancy.into_iter().flat_map(|it| &it.queues);
        let queues = queues.filter(|(_, tenant)| tenant.reaches_the_top());
        queues
            .map(|(name, tenant)| (name.clone(), tenant.spec.clone()))
            .collect()
    };
    let reservations = old.map(|it| it.reservations.clone()).unwrap_or_default();
    let queues = diff(
        rooted(old),
        rooted(Some(new)),
        InventoryChange::RemoveQueue,
        InventoryChange::PutQueue,
    );
    let mut changes: Vec<_> = queues.into_iter().map(Change::Inventory).collect();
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
    old.into_keys()
        .map(remove)
        .chain(new.into_values().map(put))
        .collect()
}

impl Cluster {
    pub(crate) fn set_tenancy(&mut self, tenancy: Tenancy) {
        let old = mem::replace(&mut self.inventory.tenancy, tenancy);
        let new = &self.inventory.tenancy;
        for change in tenancy_changes(Some(&old), new) {
            self.feeds
                .values_mut()
                .for_each(|feed| feed.push(change.clone()));
        }
        if old.reservations != new.reservations {
            self.changed_nodes = None;
        }
        self.ledger.regroup(new);
        let terms = |it: &Tenancy, queue| {
            (
                it.ancestry(queue).cloned().collect::<Vec<_>>(),
                it.queues.get(queue).cloned(),
            )
        };
        let names = old.queues.keys().chain(new.queues.keys());
        let changed: FxHashSet<_> = names
            .filter(|&name| terms(&old, name) != terms(new, name))
            .collect();
        if !changed.is_empty() {
            self.lanes.renew_hope();
        }
        let affected = self.jobs.iter().filter(|(_, entry)| {
            let (record, namespace) = (&entry.job.record, &entry.job.record.key.namespace);
            changed.contains(&record.spec.queue)
                || old.scopes != new.scopes
                || old.queues_listing(namespace) != new.queues_listing(namespace)
        });
        self.unsettled.extend(affected.map(|(id, _)| id));
        for place in self.places.reported() {
            self.change_inventory(InventoryChange::PutUnmanagedPod(place));
        }
    }

    pub(crate) fn set_remote(&mut self, remote: Remote) {
        let changed = self.ledger.set_remote(remote, &self.inventory.tenancy);
        self.tell_usage(&changed);
    }

    pub(crate) fn set_past(&mut self, past: BTreeMap<QueueName, Resources>) {
        let changed = self.ledger.set_past(past);
        self.tell_usage(&changed);
    }

    fn tell_usage(&mut self, queues: &BTreeSet<QueueName>) {
        for feed in self.feeds.values_mut() {
            feed.usage.extend(queues.iter().cloned());
        }
    }

    /// Replaces what something is charged, and tells the matchers of the pools that cannot see it.
    fn move_charges(&mut self, old: &[Charge], new: &[Charge]) {
        self.ledger.replace(old, new, &self.inventory.tenancy);
        for charge in old.iter().chain(new) {
            let others = self.feeds.iter_mut().filter(|it| *it.0 != charge.pool);
            for (_, feed) in others {
                feed.usage.insert(charge.account.queue.clone());
            }
        }
    }

    /// Call after any change to the kept places.
    pub(super) fn charge_places(&mut self) {
        for (old, new) in self.places.take_moves() {
            self.move_charges(&old, &new);
        }
    }

    /// Stops a job whose running pods have grown past a limit. The webhook refuses such a resize, so
    /// this catches two that raced, and those in namespaces that no webhook sees.
    pub(super) fn enforce_limits(&mut self, id: JobId, now: Time) {
        let entry = self.jobs.get_mut(&id);
        let Some(entry) = entry.filter(|it| it.job.journal.has_grown) else {
            return;
        };
        let world = self.inventory.world(&self.timing, now);
        let charges = entry.job.charges(None, world);
        if let Some(limit) = self
            .ledger
            .passed_limit(&entry.charges, &charges, world.tenancy)
        {
            entry.job.stop_for_outgrowing(&limit, now);
        }
    }

    /// Brings the ledger and the ResourceQuotas' room in line with a job's slots and state.
    pub(super) fn recharge(&mut self, id: JobId, now: Time) {
        let Some(entry) = self.jobs.get_mut(&id) else {
            return;
        };
        let (record, state) = (&entry.job.record, entry.job.state());
        let tally = (record.spec.queue.clone(), state >= State::Assumed);
        let tally = (!state.is_finished()).then_some(tally);
        if tally != entry.tally {
            self.ledger.recount(entry.tally.as_ref(), tally.as_ref());
            entry.tally = tally;
        }
        let quota_use = match state {
            State::Assumed => entry.job.pods_to_create().map(|pods| (Use::Coming, pods)),
            State::Running => {
                (record.spec.quota_charge.as_deref()).map(|pods| (Use::Passing, pods))
            }
            _ => None,
        };
        self.headrooms.set_use(id, &record.key.namespace, quota_use);
        let places = record.spec.placeholders.iter().take(entry.job.slots.len());
        let places = places.cloned().collect();
        let charges = entry
            .job
            .charges(None, self.inventory.world(&self.timing, now));
        if charges != *entry.charges {
            let old = mem::replace(&mut entry.charges, self.charges.share(&charges));
            self.move_charges(&old, &charges);
        }
        self.places.give(id, places, &self.inventory);
        self.charge_places();
    }

    /// The queues whose limits these proposals would be charged against.
    pub(crate) fn limits_on<'a>(
        &self,
        starts: impl Iterator<Item = &'a Start>,
    ) -> BTreeSet<QueueName> {
        let jobs = starts.filter_map(|start| self.jobs.get(&start.job));
        let queues = jobs.flat_map(|it| self.inventory.tenancy.limited(&it.job.record.spec.queue));
        queues.map(|queue| queue.name.clone()).collect()
    }

    pub(crate) fn take_holdings(&mut self) -> Holdings {
        self.ledger.take_holdings()
    }

    pub(crate) fn backlog(&self) -> &BTreeMap<QueueName, Backlog> {
        self.ledger.backlog()
    }

    pub(crate) fn statuses(
        &self,
        backlog: &[(QueueName, Backlog)],
    ) -> BTreeMap<QueueName, QueueStatus> {
        self.ledger.statuses(backlog, &self.inventory.tenancy)
    }

    pub(crate) fn has_job(&self, id: JobId) -> bool {
        self.jobs.contains_key(&id)
    }

    pub(crate) fn set_overrides(&mut self, id: JobId, overrides: Overrides) {
        if let Some(entry) = self.jobs.get_mut(&id) {
            entry.job.overrides = Some(Box::new(overrides));
            self.unsettled.insert(id);
        }
    }
}
