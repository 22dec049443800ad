//! Other clusters' waiting jobs that could run here, and ours that they have taken.

use std::{collections::BTreeMap, mem};

use sluice_model::{Demand, JobId, PoolName, Time, Wait};

use super::{Cluster, demand_in, lanes::is_hopeless};
use crate::job::{Job, StartOutcome};

/// What the database says of a job that waits in another cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    /// Its own cluster has no leader or no node for it, so it is better off waiting here.
    pub is_stranded: bool,
    /// The pools, in any cluster that has a leader, that have yet to say whether they can start it.
    pub unheard: Vec<PoolName>,
}

pub(super) struct Visitor {
    demands: Vec<(PoolName, Demand)>,
    listing: Listing,
}

impl Visitor {
    /// Whether this pool is being asked, and later ones in its list wait for the answer.
    pub(super) fn awaits(&self, pool: &PoolName) -> bool {
        self.listing.unheard.contains(pool) && self.demand_in(pool).is_some()
    }

    pub(super) fn demand_in(&self, pool: &PoolName) -> Option<&Demand> {
        demand_in(&self.demands, pool)
    }
}

impl Cluster {
    pub(crate) fn window(&self) -> usize {
        self.lanes.size()
    }

    /// Keeps the visitors that are as listed, and returns the listed jobs that it lacks.
    pub(crate) fn keep_visitors(&mut self, listed: &BTreeMap<JobId, Listing>) -> Vec<JobId> {
        let has_changed = |id: &JobId, it: &mut Visitor| {
            listed.get(id) != Some(&it.listing) || it.demands.is_empty()
        };
        for (id, visitor) in self.visitors.extract_if(has_changed).collect::<Vec<_>>() {
            self.retell(id, &visitor.demands);
        }
        let lacking = listed
            .keys()
            .filter(|id| !self.visitors.contains_key(id) && !self.has_job(**id));
        lacking.copied().collect()
    }

    pub(crate) fn add_visitor(&mut self, mut job: Job, listing: Listing, now: Time) {
        job.set_unheard(listing.unheard.clone());
        let (id, demands) = (
            job.record.id,
            job.into_visits(self.inventory.world(&self.timing, now)),
        );
        self.retell(id, &demands);
        self.visitors.insert(id, Visitor { demands, listing });
    }

    fn retell(&mut self, id: JobId, demands: &[(PoolName, Demand)]) {
        for (pool, _) in demands {
            self.feeds.entry(pool.clone()).or_default().jobs.insert(id);
        }
    }

    /// Call with a matcher's word on any job: a wait, or none for a start.
    pub(super) fn consider_visitor(&mut self, id: JobId, pool: &PoolName, wait: Option<&Wait>) {
        let is_wanted = |visitor: &Visitor| {
            wait.is_none_or(|wait| visitor.listing.is_stranded && !is_hopeless(&wait.reason))
        };
        if self.visitors.get(&id).is_some_and(is_wanted) {
            self.invitations.entry(id).or_insert_with(|| pool.clone());
        } else if self.visitors.get(&id).is_some_and(|it| it.awaits(pool)) {
            self.passes.push((id, pool.clone()));
        }
    }

    pub(crate) fn take_passes(&mut self) -> Vec<(JobId, PoolName)> {
        mem::take(&mut self.passes)
    }

    /// Tells one of our jobs which other clusters' pools have yet to say whether they can start it.
    pub(crate) fn set_unheard(&mut self, id: JobId, unheard: Vec<PoolName>) {
        if self
            .jobs
            .get_mut(&id)
            .is_some_and(|it| it.job.set_unheard(unheard))
        {
            self.unsettled.insert(id);
        }
    }

    /// The visitors to take if they are still there, each with its pool here. They are visitors no more.
    pub(crate) fn take_invitations(&mut self) -> BTreeMap<JobId, PoolName> {
        let invitations = mem::take(&mut self.invitations);
        for id in invitations.keys() {
            if let Some(visitor) = self.visitors.remove(id) {
                self.retell(*id, &visitor.demands);
            }
        }
        invitations
    }

    /// Those of our jobs that another cluster could have taken.
    pub(crate) fn roamers(&self) -> Vec<JobId> {
        self.roamers.iter().copied().collect()
    }

    /// Those of them that are about to be written.
    pub(crate) fn uncommitted_roamers(&self) -> Vec<JobId> {
        let roamers = self.roamers.iter().copied();
        roamers.filter(|id| self.uncommitted.contains(id)).collect()
    }

    /// Drops a job that another cluster has taken, with whatever had been decided for it here.
    pub(crate) fn forget(&mut self, id: JobId, now: Time) {
        let Some(entry) = self.jobs.remove(&id) else {
            return;
        };
        self.roamers.remove(&id);
        self.by_workload.remove(&entry.job.record.key);
        self.dependents.remove(id);
        self.unsettled.extend(self.dependents.release(id));
        self.refusals.remove(id);
        self.headrooms
            .set_use(id, &entry.job.record.key.namespace, None);
        if let Some(lane) = entry.trying {
            self.lanes.end_try(lane, StartOutcome::Interrupted, now);
        }
        self.retell(id, &entry.demands);
        if let Some(shelf) = entry.shelf {
            self.stocks.remove(shelf, id, false);
        }
        if let Some(place) = entry.place {
            self.lanes.leave(place);
        }
        if let Some(at) = entry.wake_at {
            self.timers.remove(&(at, id));
        }
        self.ledger
            .replace(&entry.charges, &[], &self.inventory.tenancy);
        self.ledger.recount(entry.tally.as_ref(), None);
    }
}
