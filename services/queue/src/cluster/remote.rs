//! Remote jobs: other clusters' waiting jobs that could run here.
//!
//! Each is shown to this cluster's matchers. If one can start it, the job is *invited*, and the leader
//! tries to take it. If not, the pool *passes*, which lets the next pool in the job's list try.

use std::{collections::BTreeMap, mem};

use sluice_model::{Demand, JobId, PoolName, Wait};

use super::{demands::Demands, feed::Feeds};
use crate::job::{Cause, Job, World};

/// What the database says of a job that waits in another cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    /// Its own cluster has no leader or no node for it, so it is better off waiting here.
    pub is_stranded: bool,
    /// The pools, in any cluster that has a leader, that have yet to say whether they can start it.
    pub unheard: Vec<PoolName>,
}

struct RemoteJob {
    demands: Demands,
    listing: Listing,
}

impl RemoteJob {
    /// Whether this pool is being asked, and later ones in its list wait for the answer.
    fn awaits(&self, pool: &PoolName) -> bool {
        self.listing.unheard.contains(pool) && self.demands.get(pool).is_some()
    }
}

#[derive(Default)]
pub(super) struct RemoteJobs {
    all: BTreeMap<JobId, RemoteJob>,
    /// Those to take, each with its pool here.
    invitations: BTreeMap<JobId, PoolName>,
    /// Those that the database has yet to be told of.
    passes: Vec<(JobId, PoolName)>,
}

impl RemoteJobs {
    pub(super) fn ids(&self) -> impl Iterator<Item = JobId> {
        self.all.keys().copied()
    }

    pub(super) fn demand(&self, id: JobId, pool: &PoolName) -> Option<&Demand> {
        self.all.get(&id)?.demands.get(pool)
    }

    /// Keeps those that are as listed, and returns the listed jobs that it then lacks.
    pub(super) fn keep(
        &mut self,
        listed: &BTreeMap<JobId, Listing>,
        feeds: &mut Feeds,
    ) -> Vec<JobId> {
        self.all.retain(|id, job| {
            let is_kept = listed.get(id) == Some(&job.listing) && !job.demands.is_empty();
            if !is_kept {
                feeds.retell(*id, &job.demands);
            }
            is_kept
        });
        (listed.keys().copied())
            .filter(|id| !self.all.contains_key(id))
            .collect()
    }

    pub(super) fn add(&mut self, mut job: Job, listing: Listing, world: World, feeds: &mut Feeds) {
        job.set_unheard(listing.unheard.clone());
        let (id, demands) = (job.record.id, job.into_remote_demands(world).into());
        feeds.retell(id, &demands);
        self.all.insert(id, RemoteJob { demands, listing });
    }

    /// Call with a matcher's word on any job: a wait, or none for a start.
    pub(super) fn hear(&mut self, id: JobId, pool: &PoolName, wait: Option<&Wait>) {
        let Some(job) = self.all.get(&id) else {
            return;
        };
        if wait
            .is_none_or(|it| job.listing.is_stranded && !Cause::reported(&it.reason).is_hopeless())
        {
            self.invitations.entry(id).or_insert_with(|| pool.clone());
        } else if job.awaits(pool) {
            self.passes.push((id, pool.clone()));
        }
    }

    /// A pool that no matcher is planning passes on them all.
    pub(super) fn hear_silence(&mut self, pool: &PoolName) {
        let awaiting = self.all.iter().filter(|(_, job)| job.awaits(pool));
        self.passes
            .extend(awaiting.map(|(&id, _)| (id, pool.clone())));
    }

    pub(super) fn take_passes(&mut self) -> Vec<(JobId, PoolName)> {
        mem::take(&mut self.passes)
    }

    pub(super) fn any_invited(&self) -> bool {
        !self.invitations.is_empty()
    }

    /// Those that are returned are no longer shown to any matcher.
    pub(super) fn take_invitations(&mut self, feeds: &mut Feeds) -> BTreeMap<JobId, PoolName> {
        for id in self.invitations.keys() {
            if let Some(job) = self.all.remove(id) {
                feeds.retell(*id, &job.demands);
            }
        }
        mem::take(&mut self.invitations)
    }
}
