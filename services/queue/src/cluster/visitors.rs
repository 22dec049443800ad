//! Other clusters' waiting jobs that could run here, and ours that they have taken.

use std::{collections::BTreeMap, mem};

use sluice_model::{Demand, JobId, PoolName, Time, Wait};

use super::{Cluster, demand_in, lanes::is_hopeless};
use crate::job::Job;

pub(super) struct Visitor {
    demands: Vec<(PoolName, Demand)>,
    /// Its own cluster has no leader or no node for it, so it is better off waiting here.
    is_stranded: bool,
}

impl Visitor {
    pub(super) fn demand_in(&self, pool: &PoolName) -> Option<&Demand> {
        demand_in(&self.demands, pool)
    }
}

impl Cluster {
    pub(crate) fn window(&self) -> usize {
        self.lanes.size()
    }

    /// Keeps the visitors that are as listed, and returns the listed jobs that it lacks.
    pub(crate) fn keep_visitors(&mut self, listed: &BTreeMap<JobId, bool>) -> Vec<JobId> {
        let has_changed = |id: &JobId, it: &mut Visitor| {
            listed.get(id) != Some(&it.is_stranded) || it.demands.is_empty()
        };
        for (id, visitor) in self.visitors.extract_if(has_changed).collect::<Vec<_>>() {
            self.retell(id, &visitor.demands);
        }
        let lacking = listed
            .keys()
            .filter(|id| !self.visitors.contains_key(id) && !self.has_job(**id));
        lacking.copied().collect()
    }

    pub(crate) fn add_visitor(&mut self, job: Job, is_stranded: bool, now: Time) {
        let (id, demands) = (
            job.record.id,
            job.into_visits(self.inventory.world(&self.timing, now)),
        );
        self.retell(id, &demands);
        self.visitors.insert(
            id,
            Visitor {
                demands,
                is_stranded,
            },
        );
    }

    fn retell(&mut self, id: JobId, demands: &[(PoolName, Demand)]) {
        for (pool, _) in demands {
            self.feeds.entry(pool.clone()).or_default().jobs.insert(id);
        }
    }

    /// Call with a matcher's word on any job: a wait, or none for a start.
    pub(super) fn consider_visitor(&mut self, id: JobId, pool: &PoolName, wait: Option<&Wait>) {
        let is_wanted = |visitor: &Visitor| {
            wait.is_none_or(|wait| visitor.is_stranded && !is_hopeless(&wait.reason))
        };
        if self.visitors.get(&id).is_some_and(is_wanted) {
            self.invitations.entry(id).or_insert_with(|| pool.clone());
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
    pub(crate) fn forget(&mut self, id: JobId) {
        let Some(entry) = self.jobs.remove(&id) else {
            return;
        };
        self.roamers.remove(&id);
        self.by_workload.remove(&entry.job.record.key);
        self.dependents.remove(&id);
        self.retell(id, &entry.demands);
        if let Some(shelf) = entry.shelf {
            self.stocks.remove(shelf, id);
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
