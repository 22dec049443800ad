//! What operators have asked of jobs, and which jobs wait for which.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use sluice_model::{Attempt, JobId, State};

use super::{
    Commit, Error, Lease,
    batch::{Batch, Statement},
};
use crate::term::{Dependency, JobWrite, Overrides, Version};

impl Lease {
    /// Those not yet applied or, at the start of a term, those of every open job.
    pub(crate) async fn overrides(&self, all: bool) -> Result<Vec<(Version, Overrides)>, Error> {
        macro_rules! select {
            ($which:literal) => {
                concat!(
                    "select job_id, version, held, overrides.priority,
                            date_part('epoch', overrides.time_limit), requeue_attempt, actor,
                            cancelled
                     from sluice.overrides join sluice.jobs on id = job_id where cluster = $1 and ",
                    $which
                )
            };
        }
        type Row = (
            i64,
            i64,
            Option<bool>,
            Option<i32>,
            Option<f64>,
            Option<i32>,
            String,
            bool,
        );
        let sql = if all {
            select!("not closed")
        } else {
            select!("applied < version")
        };
        let rows = sqlx::query_as(sql).bind(self.cluster.as_str());
        let rows: Vec<Row> = rows.fetch_all(&self.db).await?;
        let read = |(job, version, held, priority, limit, requeue, actor, cancelled): Row| {
            let overrides = Overrides {
                held,
                priority,
                time_limit: limit.and_then(|limit| Duration::try_from_secs_f64(limit).ok()),
                requeue: requeue.map(|attempt| Attempt(attempt.unsigned_abs())),
                actor,
                cancelled,
            };
            ((JobId(job), version), overrides)
        };
        Ok(rows.into_iter().map(read).collect())
    }

    /// Resolves what it can of these jobs' dependencies, and returns all that are resolved.
    pub(crate) async fn dependencies(
        &self,
        jobs: &BTreeSet<JobId>,
    ) -> Result<BTreeMap<JobId, BTreeMap<String, Dependency>>, Error> {
        let jobs: Vec<_> = jobs.iter().map(|id| id.0).collect();
        // A name means the newest such job that is no younger than its dependent, else the first
        // to come. A finished one may be about to be replaced by a job applied with the dependent,
        // so it is chosen only after a pause.
        let resolve = "update sluice.dependencies set on_job = found.id
             from sluice.jobs as dependent, sluice.dependencies as wanted, lateral (
                 select id, state from sluice.jobs
                 where namespace = dependent.namespace and name = wanted.name
                 order by case when submitted_at <= dependent.submitted_at then -id else id end limit 1
             ) as found
             where wanted.job_id = any($1) and wanted.on_job is null and dependent.id = wanted.job_id
               and (dependencies.job_id, dependencies.name) = (wanted.job_id, wanted.name)
               and (found.state <= 'running' or wanted.created_at < now() - interval '2 s')";
        let conclude = "update sluice.dependencies
             set outcome = coalesce((select state from sluice.jobs where id = on_job), 'cancelled')
             where job_id = any($1) and on_job is not null and outcome is null
               and not exists (select from sluice.jobs where id = on_job and state <= 'running')";
        let mut commit = self.begin().await?;
        for sql in [resolve, conclude] {
            sqlx::query(sql)
                .bind(&jobs)
                .execute(&mut *commit.db)
                .await?;
        }
        let rows: Vec<(i64, String, i64, Option<String>)> = sqlx::query_as(
            "select job_id, name, on_job, outcome::text from sluice.dependencies
             where job_id = any($1) and on_job is not null",
        )
        .bind(&jobs)
        .fetch_all(&mut *commit.db)
        .await?;
        commit.finish().await?;
        let mut all = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (job, name, on, outcome) in rows {
            let (on, outcome) = (JobId(on), outcome.as_deref().and_then(State::parse));
            all.entry(JobId(job))
                .or_default()
                .insert(name, Dependency { on, outcome });
        }
        Ok(all)
    }
}

/// A name that stays in a job's `after` keeps what it was resolved to.
pub(super) fn put_dependencies(jobs: &[JobWrite<'_>]) -> Statement {
    let changed = jobs.iter().filter(|job| job.after_changed);
    Batch::new(
            changed,
            "with given as (
                 select job_id, string_to_array(names, ',') as names from unnest($1, $2) as it(job_id, names)
             ), dropped as (
                 delete from sluice.dependencies using given
                 where dependencies.job_id = given.job_id and name <> all(names)
             ), added as (
                 insert into sluice.dependencies (job_id, name)
                 select job_id, unnest(names) from given on conflict do nothing
             )
             select from given",
        )
        .column(|job| job.record.id.0)
        .column(|job| job.record.spec.after.join(","))
        .statement()
}

impl Commit<'_> {
    pub(super) async fn mark_applied(&mut self, versions: &[Version]) -> Result<(), Error> {
        if !versions.is_empty() {
            let (jobs, versions): (Vec<_>, Vec<_>) =
                versions.iter().map(|it| (it.0.0, it.1)).unzip();
            sqlx::query(
                "update sluice.overrides set applied = done.version
                 from unnest($1, $2) as done(job_id, version) where overrides.job_id = done.job_id
                   and exists (select from sluice.jobs where id = done.job_id and cluster = $3)",
            )
            .bind(jobs)
            .bind(versions)
            .bind(self.lease.cluster.as_str())
            .execute(&mut *self.db)
            .await?;
        }
        Ok(())
    }
}
