//! What to ask matchers in order to learn when jobs would start, with nothing changed here.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;
use sluice_model::{Change, JobId, PoolName, Reason, ReasonCode, Report, State, Time};

use super::{
    Cluster, Times,
    lanes::{Place, rank_of},
    lines::Turnover,
    tenancy::tenancy_changes,
};
use crate::job::{Expected, Job};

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
    /// Rough ones, if that is a line of like jobs.
    pub(crate) times: Option<Times>,
    pub(crate) expected: Option<Expected>,
}

impl Cluster {
    pub(crate) fn trial(&self, reports: Vec<Report>, now: Time) -> Trial {
        let world = self.inventory.world(&self.timing, now);
        let (mut snapshots, turnover) = (BTreeMap::new(), Turnover::default());
        let mut enter = |(id, report): (i64, Report)| {
            let mut job = Job::new(JobId(id), report, now);
            job.settle(world);
            let mut obstacle = match (job.state(), job.record.status.reason.clone()) {
                (State::Pending, _) => Place::of(&job)
                    .and_then(|at| self.lanes.would_wait(at))
                    .cloned()
                    .or_else(|| {
                        let pods = job.pods_to_create()?;
                        let namespace = &job.record.key.namespace;
                        let room = self.headrooms.room(namespace, pods, rank_of(&job))?;
                        (room.jobs == 0).then(|| room.shortage(pods))
                    }),
                (_, Some(reason)) if reason.code == ReasonCode::Dependency => {
                    let message = format!("it comes after {}", job.record.spec.after.join(", "));
                    Some(Reason::new(reason.code, message))
                }
                (_, reason) => reason,
            };
            let behind = Place::of(&job).filter(|_| obstacle.is_some());
            let times = behind.and_then(|at| self.times_at_end(at.lane, &turnover, now));
            let mut pools = Vec::new();
            if obstacle.is_none() {
                job.dispatch(now);
            }
            for (pool, demand) in job.candidate_demands(world) {
                if let Some(bar) =
                    (self.surpluses.get(&pool)).and_then(|it| it.pauses.obstacle(&job, &pool))
                {
                    obstacle.get_or_insert(bar);
                    continue;
                }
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
                times,
                expected: self.learning.expectation(&job, now),
            }
        };
        let entrants = (FIRST_ID..).zip(reports).map(&mut enter).collect();
        for changes in snapshots.values_mut() {
            let namespaces = changes.iter().filter_map(|change| match change {
                Change::PutJob(demand) => Some(&demand.namespace),
                _ => None,
            });
            let namespaces: FxHashSet<_> = namespaces.collect();
            let run_histories = self.learning.snapshot(|it| namespaces.contains(it));
            changes.splice(..0, run_histories);
        }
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
            .chain((self.surpluses.get(pool)).and_then(|it| it.for_trial(&self.inventory)))
            .chain(usage)
            .chain(jobs)
            .collect()
    }
}
