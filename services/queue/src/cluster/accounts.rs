//! What this cluster's jobs and placeholders are charged to their queues.

use std::{collections::BTreeMap, mem, sync::Arc};

use sluice_model::{
    Interner, NodeName, PodUid, PoolName, QueueName, Reason, Resources, Start, State, Time,
    UnmanagedPod,
};

use super::{feed::Feeds, inventory::Inventory, placeholders::Placeholders};
use crate::{
    job::{Job, World},
    tenants::{Charge, Holdings, Ledger, Remote, Tenancy},
};

/// What the ledger has for one job.
pub(super) struct Charged {
    charges: Arc<Vec<Charge>>,
    /// The queue whose backlog counts it, and whether as running.
    tally: Option<(QueueName, bool)>,
}

/// Each change is passed on to the feeds of the pools that cannot see it for themselves.
#[derive(Default)]
pub(super) struct Accounts {
    ledger: Ledger,
    placeholders: Placeholders,
    /// Like jobs are charged alike.
    shared: Interner<Vec<Charge>>,
}

impl Accounts {
    pub(super) fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// For a job that has just come into memory.
    pub(super) fn open(&mut self) -> Charged {
        Charged {
            charges: self.shared.share(&Vec::new()),
            tally: None,
        }
    }

    /// For a job that another cluster has taken.
    pub(super) fn close(&mut self, charged: &Charged, tenancy: &Tenancy, feeds: &mut Feeds) {
        self.replace(&charged.charges, &[], tenancy, feeds);
        self.ledger.recount(charged.tally.as_ref(), None);
    }

    /// Brings the ledger in line with a job's slots and state.
    pub(super) fn follow(
        &mut self,
        job: &Job,
        charged: &mut Charged,
        inventory: &Inventory,
        feeds: &mut Feeds,
        now: Time,
    ) {
        let (spec, state) = (&job.record.spec, job.state());
        let tally = (!state.is_finished()).then(|| (spec.queue.clone(), state >= State::Assumed));
        if tally != charged.tally {
            self.ledger.recount(charged.tally.as_ref(), tally.as_ref());
            charged.tally = tally;
        }
        let charges = job.charges(None, inventory.world(now));
        if charges != *charged.charges {
            let old = mem::replace(&mut charged.charges, self.shared.share(&charges));
            self.replace(&old, &charges, inventory.tenancy(), feeds);
        }
        let taken = spec.placeholders.iter().take(job.slots.len()).cloned();
        self.placeholders
            .give(job.record.id, taken.collect(), inventory);
        self.charge_placeholders(inventory.tenancy(), feeds);
    }

    fn replace(&mut self, old: &[Charge], new: &[Charge], tenancy: &Tenancy, feeds: &mut Feeds) {
        self.ledger.replace(old, new, tenancy);
        for charge in old.iter().chain(new) {
            feeds.retell_usage(&charge.account.queue, Some(&charge.pool));
        }
    }

    /// Whether a job may take a proposal with every queue within its limits.
    pub(super) fn allow(
        &self,
        job: &Job,
        charged: &Charged,
        pool: &PoolName,
        start: &Start,
        world: World,
    ) -> bool {
        let limited = || world.tenancy.limited(&job.record.spec.queue);
        if limited().next().is_none() {
            return true;
        }
        // Only the matcher knows which placeholders a job takes or overrides, so it counts those.
        let shares_a_limit = |charge: &&Charge| {
            (world.tenancy.limited(&charge.account.queue))
                .any(|above| limited().any(|it| it.name == above.name))
        };
        let placeholders = self.placeholders.charges_in(pool).filter(shares_a_limit);
        let old = Vec::from_iter(charged.charges.iter().chain(placeholders).cloned());
        (self.ledger).allows(&old, &job.charges(Some(start), world), world.tenancy)
    }

    /// Why a job must stop, if its running pods have grown past a limit. The webhook refuses such a
    /// resize, so this catches two that raced, and those in namespaces that no webhook sees.
    pub(super) fn outgrowth(&self, job: &Job, charged: &Charged, world: World) -> Option<Reason> {
        let charges = job.journal.has_grown.then(|| job.charges(None, world))?;
        let limit = (self.ledger).passed_limit(&charged.charges, &charges, world.tenancy)?;
        Some(limit.reason("one of its pods was resized past"))
    }

    /// Fills in the placeholder's queue, and charges it.
    pub(super) fn put_placeholder(
        &mut self,
        pod: &mut UnmanagedPod,
        inventory: &Inventory,
        feeds: &mut Feeds,
    ) {
        self.placeholders.put(pod, inventory);
        self.charge_placeholders(inventory.tenancy(), feeds);
    }

    pub(super) fn remove_placeholder(
        &mut self,
        uid: &PodUid,
        tenancy: &Tenancy,
        feeds: &mut Feeds,
    ) {
        self.placeholders.remove(uid);
        self.charge_placeholders(tenancy, feeds);
    }

    /// Call when a node has changed, since its pool and labels say what its placeholders count under.
    pub(super) fn recharge_node(
        &mut self,
        node: &NodeName,
        inventory: &Inventory,
        feeds: &mut Feeds,
    ) {
        self.placeholders.recharge_on(node, inventory);
        self.charge_placeholders(inventory.tenancy(), feeds);
    }

    fn charge_placeholders(&mut self, tenancy: &Tenancy, feeds: &mut Feeds) {
        for (old, new) in self.placeholders.take_moves() {
            self.replace(&old, &new, tenancy, feeds);
        }
    }

    /// Call when the queues have changed. Returns the placeholders as they were reported, which must
    /// be put again, since each may now belong to another queue.
    pub(super) fn regroup(&mut self, tenancy: &Tenancy) -> Vec<UnmanagedPod> {
        self.ledger.regroup(tenancy);
        self.placeholders.reported()
    }

    pub(super) fn set_remote(&mut self, remote: Remote, tenancy: &Tenancy, feeds: &mut Feeds) {
        for queue in self.ledger.set_remote(remote, tenancy) {
            feeds.retell_usage(&queue, None);
        }
    }

    pub(super) fn set_past(&mut self, past: BTreeMap<QueueName, Resources>, feeds: &mut Feeds) {
        for queue in self.ledger.set_past(past) {
            feeds.retell_usage(&queue, None);
        }
    }

    pub(super) fn take_holdings(&mut self) -> Holdings {
        self.ledger.take_holdings()
    }
}
