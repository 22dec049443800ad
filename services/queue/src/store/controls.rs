//! What operators have asked of jobs, and which jobs wait for which, as leaders read them.

use std::collections::{BTreeMap, BTreeSet};

use sluice_model::{Attempt, JobId, State};
use sqlx::PgConnection;

use super::{Lease, Result, batch::batch, jobs::ids};
use crate::term::{Dependency, Overrides, Version};

/// Those not yet applied or, with `all`, those of every open job.
pub(super) async fn overrides(lease: &Lease, all: bool) -> Result<Vec<(Version, Overrides)>> {
    macro_rules! select {
        ($which:literal) => {
            sqlx::query!(
                "select job_id, version, held, overrides.priority, overrides.time_limit, requeue_attempt,
                        actor, cancelled
                 from sluice.overrides join sluice.jobs on id = job_id where cluster = $1 and " + $which,
                lease.cluster()
            )
            .map(|row| {
                let overrides = Overrides {
                    held: row.held,
                    priority: row.priority,
                    time_limit: row.time_limit.map(Into::into),
                    requeue: row.requeue_attempt.map(|it| Attempt(it.unsigned_abs())),
                    actor: row.actor,
                    cancelled: row.cancelled,
                };
                ((JobId(row.job_id), row.version), overrides)
            })
            .fetch_all(lease.unfenced())
        };
    }
    Ok(match all {
        true => select!("not closed").await?,
        false => select!("applied < version").await?,
    })
}

pub(super) async fn mark_applied(
    db: &mut PgConnection,
    cluster: &str,
    versions: &[Version],
) -> Result<()> {
    let update = batch! {
        for &(job, version) in versions;
        parameters [cluster];
        read {
            "job_id": "int8" = job,
            "version": "int8" = version,
        }
        sql {
            "update sluice.overrides set applied = new.version from " ROWS "
             where overrides.job_id = new.job_id
               and exists (select from sluice.jobs where id = new.job_id and cluster = $1)"
        }
    };
    update.write_any(db).await?;
    Ok(())
}

/// Resolves what it can of these jobs' dependencies, and returns all that are resolved.
pub(super) async fn dependencies(
    lease: &Lease,
    jobs: &BTreeSet<JobId>,
) -> Result<BTreeMap<JobId, BTreeMap<String, Dependency>>> {
    let (jobs, mut db) = (ids(jobs), lease.begin().await?);
    // A name means the newest such job that is no younger than its dependent, else the first
    // to come. A finished one may be about to be replaced by a job applied with the dependent,
    // so it is chosen only after a pause.
    let resolve = sqlx::query!(
        "update sluice.dependencies set on_job = found.id
         from sluice.jobs as dependent, sluice.dependencies as wanted, lateral (
             select id, state from sluice.jobs
             where namespace = dependent.namespace and name = wanted.name
             order by case when submitted_at <= dependent.submitted_at then -id else id end limit 1
         ) as found
         where wanted.job_id = any($1) and wanted.on_job is null and dependent.id = wanted.job_id
           and (dependencies.job_id, dependencies.name) = (wanted.job_id, wanted.name)
           and (found.state <= 'running' or wanted.created_at < now() - interval '2 s')",
        &jobs,
    );
    resolve.execute(&mut *db).await?;
    let conclude = sqlx::query!(
        "update sluice.dependencies
         set outcome = coalesce((select state from sluice.jobs where id = on_job), 'cancelled')
         where job_id = any($1) and on_job is not null and outcome is null
           and not exists (select from sluice.jobs where id = on_job and state <= 'running')",
        &jobs,
    );
    conclude.execute(&mut *db).await?;
    let resolved = sqlx::query!(
        r#"select job_id, name, on_job as "on_job!", outcome::text from sluice.dependencies
           where job_id = any($1) and on_job is not null"#,
        &jobs,
    );
    let rows = resolved.fetch_all(&mut *db).await?;
    db.commit().await?;
    let mut all = BTreeMap::<_, BTreeMap<_, _>>::new();
    for row in rows {
        let dependency = Dependency {
            on: JobId(row.on_job),
            outcome: row.outcome.as_deref().and_then(State::parse),
        };
        all.entry(JobId(row.job_id))
            .or_default()
            .insert(row.name, dependency);
    }
    Ok(all)
}
