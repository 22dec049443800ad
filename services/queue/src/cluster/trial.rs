//! What to ask matchers in order to learn when jobs would start, with nothing changed here.

use std::collections::BTreeMap;

use sluice_model::{Change, JobId, PoolName, Reason, ReasonCode, Report, State, Time};

use super::{Cluster, lanes::Place, tenancy::tenancy_changes};
use crate::job::Job;

/// Above any real id, so that the jobs on trial come last among their equals.
const FIRST_ID: i64 = 1 << 62;

pub(crate) struct Trial {
    pub(crate) now: Time,
    pub(crate) entrants: Vec<Entrant>,
    /// For each pool that any of them could go to, a snapshot that has them too.
    pub(crate) snapshots: BTreeMap<PoolName, Vec<Change>>,
}

pub(crate) struct Entrant {
    pub(crate) id: JobId,
    /// First choice first.
    pub(crate) pools: Vec<PoolName>,
    /// What keeps it from the matcher.
    pub(crate) obstacle: Option<Reason>,
}

impl Cluster {
    pub(crate) fn trial(&self, reports: Vec<Report>, now: Time) -> Trial {
        let world = self.inventory.world(&self.timing, now);
        let mut snapshots = BTreeMap::new();
        let mut enter = |(id, report): (i64, Report)| {
            let mut job = Job::new(JobId(id), report, now);
            job.settle(world);
            let obstacle = match (job.state(), job.record.status.reason.clone()) {
                (State::Pending, _) => Place::of(&job)
                    .and_then(|at| self.lanes.would_wait(at))
                    .cloned()
                    .or_else(|| {
                        let pods = job.pods_to_create()?;
                        let (count, headroom) =
                            self.headrooms.tightest(&job.record.key.namespace, pods)?;
                        (count == 0).then(|| headroom.shortage(pods))
                    }),
                (_, Some(reason)) if reason.code == ReasonCode::Dependency => {
                    let message = format!("it comes after {}", job.record.spec.after.join(", "));
                    Some(Reason::new(reason.code, message))
                }
                (_, reason) => reason,
            };
            let mut pools = Vec::new();
            if obstacle.is_none() {
                job.dispatch(now);
            }
            for (pool, demand) in job.candidate_demands(world) {
                let changes = snapshots
                    .entry(pool.clone())
                    .or_insert_with(|| self.snapshot(&pool));
                changes.push(Change::PutJob(demand));
                pools.push(pool);
            }
            Entrant {
                id: JobId(id),
                pools,
                obstacle,
            }
        };
        let entrants = (FIRST_ID..).zip(reports).map(&mut enter).collect();
        Trial {
            now,
            entrants,
            snapshots,
        }
    }

    fn snapshot(&self, pool: &PoolName) -> Vec<Change> {
        let tenancy = &self.inventory.tenancy;
        let inventory = self
            .inventory
            .snapshot(pool)
            .into_iter()
            .map(Change::Inventory);
        let usage = tenancy
            .queues
            .keys()
            .map(|queue| Change::PutUsage(self.ledger.unseen_in(pool, queue)));
        let mut jobs: Vec<_> = self
            .jobs
            .values()
            .filter_map(|it| it.demand_in(pool))
            .collect();
        jobs.sort_unstable_by_key(|demand| demand.id);
        let jobs = jobs.into_iter().cloned().map(Change::PutJob);
        (tenancy_changes(None, tenancy).into_iter())
            .chain(inventory)
            .chain(usage)
            .chain(jobs)
            .collect()
    }
}
