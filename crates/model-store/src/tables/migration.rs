//! Which jobs may move to another cluster.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use sluice_model::{ClusterName, JobId, PoolName, State, Time, WorkloadKind};
use sluice_queue::term::{Cause, Listing};

use super::{JobRow, Tables};

/// The end of a job's backoff is another cluster's chance, which begins this much earlier.
const HEAD_START: Duration = Duration::from_secs(2);

/// The pools that have said that they cannot start a job now.
pub(crate) type Passes = BTreeSet<(JobId, PoolName)>;

/// All clusters' jobs, as one cluster sees them at one moment.
pub(crate) struct Federation<'a> {
    pub(crate) tables: &'a Tables,
    pub(crate) cluster: &'a ClusterName,
    pub(crate) now: Time,
}

impl Federation<'_> {
    pub(crate) fn remote_jobs(&self, per_shelf: usize) -> BTreeMap<JobId, Listing> {
        let (mut listed, mut counts) = (BTreeMap::new(), BTreeMap::new());
        for job in self
            .tables
            .jobs
            .all()
            .filter(|it| is_waiting_and_migratable(it))
        {
            let count = counts.entry(job.shelf()).or_insert(0);
            *count += 1;
            if *count <= per_shelf && self.may_come(job) {
                let cause = job.record.status.cause;
                let listing = Listing {
                    is_stranded: matches!(cause, Some(Cause::FitsNoNode | Cause::NoMatcher))
                        || !self.has_leader(&job.cluster),
                    unheard: self.unheard(job),
                };
                listed.insert(job.record.id, listing);
            }
        }
        listed
    }

    /// A job may move only while nothing of it is on a node, and a Job only until it is first placed.
    /// Its own cluster is preferred, so that must have told it to wait, or have no leader.
    pub(crate) fn may_come(&self, job: &JobRow) -> bool {
        let status = &job.record.status;
        let is_job = job.record.key.kind == WorkloadKind::Suspendable;
        is_waiting_and_migratable(job)
            && job.cluster != *self.cluster
            && job
                .candidate_clusters()
                .is_some_and(|it| it.contains(self.cluster))
            && matches!(status.state, State::Pending | State::Dispatched)
            && status
                .not_before
                .is_none_or(|at| at < self.now + HEAD_START)
            && (status.cause.is_some() || !self.has_leader(&job.cluster))
            && job
                .assignments
                .iter()
                .all(|it| it.released_at.is_some() && !is_job)
    }

    /// The pools of clusters with a leader that have yet to say whether they can start a job.
    pub(crate) fn unheard(&self, job: &JobRow) -> Vec<PoolName> {
        let pools = self.tables.inventory.pools().iter();
        let led = pools
            .filter(|(_, cluster)| self.has_leader(cluster))
            .map(|(pool, _)| pool.clone());
        led.filter(|pool| {
            !job.record.status.pools_tried.contains(pool)
                && !self.tables.passes.contains(&(job.record.id, pool.clone()))
        })
        .collect()
    }

    fn has_leader(&self, cluster: &ClusterName) -> bool {
        self.tables.leases.has_leader(cluster, self.now)
    }
}

fn is_waiting_and_migratable(job: &JobRow) -> bool {
    let status = &job.record.status;
    job.candidate_clusters().is_some() && status.started_at.is_none() && !status.closed
}
