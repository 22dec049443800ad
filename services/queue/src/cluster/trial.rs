//! What to ask matchers in order to learn when jobs would start, with nothing changed here.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;
use sluice_model::{Change, JobId, PoolName, Reason, ReasonCode, Report, State, Time};

use super::{
    headroom::Headrooms,
    lane_id::{Position, rank_of},
    lanes::Lanes,
    lines::{Lines, Times},
    slurm_pools::SlurmPools,
    snapshot::Snapshots,
};
use crate::job::{Cause, Expected, Job};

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

/// All that a dry run reads.
pub(super) struct Trials<'a> {
    pub(super) snapshots: Snapshots<'a>,
    pub(super) lines: Lines<'a>,
    pub(super) lanes: &'a Lanes,
    pub(super) headrooms: &'a Headrooms,
    pub(super) slurm_pools: &'a SlurmPools,
}

impl Trials<'_> {
    pub(super) fn prepare(&self, reports: Vec<Report>, now: Time) -> Trial {
        let Snapshots {
            inventory,
            learning,
            ..
        } = self.snapshots;
        let (world, mut snapshots) = (inventory.world(now), BTreeMap::new());
        let mut enter = |(id, report): (i64, Report)| {
            let mut job = Job::new(JobId(id), report, now);
            job.settle(world);
            let mut obstacle = self.obstacle(&job);
            let behind = Position::of(&job).filter(|_| obstacle.is_some());
            if obstacle.is_none() {
                job.dispatch(now);
            }
            let mut pools = Vec::new();
            for (pool, demand) in job.candidate_demands(true, world) {
                if let Some(bar) = self.slurm_pools.obstacle(&pool, &job) {
                    obstacle.get_or_insert(bar);
                    continue;
                }
                let snapshot = || {
                    (self.snapshots).for_trial(&pool, self.slurm_pools.for_trial(&pool, inventory))
                };
                let changes = snapshots.entry(pool.clone()).or_insert_with(snapshot);
                changes.push(Change::PutJob(demand));
                pools.push(pool);
            }
            Entrant {
                id: JobId(id),
                pools,
                obstacle,
                times: behind.and_then(|at| self.lines.times_at_end(at.lane)),
                expected: learning.expectation(&job, now),
            }
        };
        let entrants = (FIRST_ID..).zip(reports).map(&mut enter).collect();
        for changes in snapshots.values_mut() {
            let namespaces = changes.iter().filter_map(|change| match change {
                Change::PutJob(demand) => Some(&demand.namespace),
                _ => None,
            });
            let namespaces: FxHashSet<_> = namespaces.collect();
            let run_histories = learning.snapshot(|it| namespaces.contains(it));
            changes.splice(..0, run_histories);
        }
        Trial {
            now,
            entrants,
            snapshots,
        }
    }

    /// What would keep a job that has been settled from the matcher.
    fn obstacle(&self, job: &Job) -> Option<Reason> {
        let record = &job.record;
        if record.has_cause(Cause::AwaitsDependency) {
            let message = format!("it comes after {}", record.spec.after.join(", "));
            return Some(Reason::new(ReasonCode::Dependency, message));
        }
        if job.state() != State::Pending {
            return record.status.reason.clone();
        }
        let behind = Position::of(job).and_then(|at| self.lanes.would_wait(at));
        behind.cloned().or_else(|| {
            let pods = job.pods_to_create()?;
            let room = self
                .headrooms
                .room(&record.key.namespace, pods, rank_of(job))?;
            (room.jobs == 0).then(|| room.shortage(pods))
        })
    }
}
