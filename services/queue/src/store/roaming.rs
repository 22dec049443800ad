//! Jobs that pass between clusters. A job is the cluster's that its row names, and whoever locks
//! that row first, to take the job or to place it, has it.

use std::collections::BTreeMap;

use sluice_model::{JobId, PoolName};

use super::{Commit, Error, Lease, batch::Batch, load, shelves::count_off};
use crate::{cluster::Listing, term::StoredJob};

/// A job may move only while nothing of it is on a node, and a Job only until it is first placed.
/// Its own pool must have told it to wait, or have no leader, since that pool is preferred.
/// The end of a backoff is another cluster's chance, since its own may be unable to start anything.
macro_rules! may_move {
    () => {
        "roams is not null and started_at is null and not closed and $1 = any(roams) and cluster <> $1
         and state in ('pending', 'dispatched') and (not_before is null or not_before < now() + interval '2 s')
         and (reason_code <> 'Moved' and (state = 'dispatched' or reason_code <> 'Behind')
            or not exists (select from sluice.clusters where name = cluster and expires_at > now()))
        and not exists (select from sluice.assignments
                         where job_id = jobs.id and (released_at is null or kind = 'Job'))"
    };
}

/// The pools of clusters with a leader that have yet to say whether they can start a job.
macro_rules! unheard {
    () => {
        "array(select pools.name from sluice.pools join sluice.clusters on clusters.name = pools.cluster
            where expires_at > now() and pools.name <> all(pools_tried)
                and not exists (select from sluice.passes where job_id = jobs.id and passes.pool = pools.name)
            order by pools.name)"
    };
}

fn pools(names: Vec<String>) -> Vec<PoolName> {
    names.into_iter().map(Into::into).collect()
}

fn numbers(jobs: &[JobId]) -> Vec<i64> {
    jobs.iter().map(|id| id.0).collect()
}

impl Lease {
    /// The first few of each lane of other clusters' jobs that may come here.
    pub(crate) async fn visitors(
        &self,
        per_lane: usize,
    ) -> Result<BTreeMap<JobId, Listing>, Error> {
        let rows: Vec<(i64, bool, Vec<String>)> = sqlx::query_as(concat!(
            "with recursive lanes as (
                 select min(lane) as lane from sluice.jobs
                 where roams is not null and started_at is null and not closed
                 union all
                 select (select min(lane) from sluice.jobs
                         where roams is not null and started_at is null and not closed and lane > lanes.lane)
                 from lanes where lane is not null
             )
             select id, coalesce(reason_code in ('Unsatisfiable', 'PoolClosed', 'NoMatcher'), false) or not exists (
                        select from sluice.clusters where name = cluster and expires_at > now()), ",
unheard!(),
" from lanes, lateral (
                 select * from sluice.jobs
                 where lane = lanes.lane and roams is not null and started_at is null and not closed
                 order by id limit $2) as jobs
             where ",
            may_move!()
        ))
        .bind(self.cluster.as_str())
        .bind(per_lane as i64)
        .fetch_all(&self.db)
        .await?;
        Ok(rows
            .into_iter()
            .map(|(id, is_stranded, unheard)| {
                (
                    JobId(id),
                    Listing {
                        is_stranded,
                        unheard: pools(unheard),
                    },
                )
            })
            .collect())
    }

    pub(crate) async fn look_at(&self, jobs: &[JobId]) -> Result<Vec<StoredJob>, Error> {
        if jobs.is_empty() {
            return Ok(Vec::new());
        }
        load::unplaced(&mut *self.db.acquire().await?, &numbers(jobs)).await
    }

    /// Takes those of these jobs that may still come here.
    pub(crate) async fn adopt(&self, jobs: &[JobId]) -> Result<Vec<StoredJob>, Error> {
        let mut commit = self.begin().await?;
        let taken: Vec<(i64, bool)> = sqlx::query_as(concat!(
            "with chosen as (select id, shelved from sluice.jobs where id = any($2) and ",
            may_move!(),
            " for update skip locked),
             controls as (update sluice.overrides set applied = 0 from chosen where job_id = id)
             update sluice.jobs set cluster = $1, shelved = false from chosen where jobs.id = chosen.id
             returning jobs.id, chosen.shelved"
        ))
        .bind(self.cluster.as_str())
        .bind(numbers(jobs))
        .fetch_all(&mut *commit.db)
        .await?;
        let ids = |only_shelved: bool| -> Vec<_> {
            taken
                .iter()
                .filter(|it| it.1 || !only_shelved)
                .map(|it| it.0)
                .collect()
        };
        let jobs = load::unplaced(&mut commit.db, &ids(false)).await?;
        count_off(&mut commit.db, &ids(true)).await?;
        commit.finish().await?;
        Ok(jobs)
    }

    /// For each of our jobs, the pools that it has yet to hear from, or nothing if another cluster has taken it.
    pub(crate) async fn follow_roamers(
        &self,
        jobs: &[JobId],
    ) -> Result<Vec<(JobId, Option<Vec<PoolName>>)>, Error> {
        let rows = sqlx::query_as(concat!(
            "select id, case when cluster = $1 then ",
            unheard!(),
            " end from sluice.jobs where id = any($2)"
        ));
        let rows = rows.bind(self.cluster.as_str()).bind(numbers(jobs));
        let rows: Vec<(i64, Option<Vec<String>>)> = rows.fetch_all(&self.db).await?;
        let read = |(id, unheard): (i64, Option<_>)| (JobId(id), unheard.map(pools));
        Ok(rows.into_iter().map(read).collect())
    }

    /// Records that these pools cannot start these visitors now, so that their later pools may.
    pub(crate) async fn put_passes(&self, passes: &[(JobId, PoolName)]) -> Result<(), Error> {
        if !passes.is_empty() {
            Batch::new(
                passes.iter(),
                "insert into sluice.passes (job_id, pool)
                select id, new.pool from unnest($1, $2) as new(id, pool) join sluice.jobs using (id)
                where not closed on conflict do nothing",
            )
            .column(|(job, _)| job.0)
            .column(|(_, pool)| pool.as_str())
            .into_query()
            .execute(&self.db)
            .await?;
        }
        Ok(())
    }
}

impl Commit<'_> {
    /// Keeps other clusters from these jobs until the commit ends, and returns those that it is too late for.
    pub(crate) async fn lock_roamers(&mut self, jobs: &[JobId]) -> Result<Vec<JobId>, Error> {
        self.has_locks = true;
        let ours: Vec<i64> = sqlx::query_scalar(
            "select id from sluice.jobs where id = any($2) and cluster = $1 order by id for update",
        )
        .bind(self.lease.cluster.as_str())
        .bind(numbers(jobs))
        .fetch_all(&mut *self.db)
        .await?;
        Ok(jobs
            .iter()
            .copied()
            .filter(|id| ours.binary_search(&id.0).is_err())
            .collect())
    }
}
