//! Mends a database that is behind its cluster.

use sluice_model::{AttemptToken, JobId};
use sqlx::PgExecutor;

use super::{Lease, Result, batch::batch, migratable, shelves};
use crate::term::{StoredJob, job_of};

/// How far an attempt token may move the ids on. Outside managed namespaces, anybody can write one.
const MOST_IDS_SKIPPED: i64 = 100_000_000;

/// Takes the jobs that these tokens show to have started here, but which are stored as shelved, or
/// as waiting in another cluster.
pub(super) async fn take_started(lease: &Lease, tokens: &[AttemptToken]) -> Result<Vec<StoredJob>> {
    let select = batch! {
        for (job, token) in tokens.iter().filter_map(|it| Some((job_of(it)?, it)));
        parameters [lease.cluster()];
        read {
            "id": "int8" = job,
            "workload": "text" = &*token.token,
            "made_for": "int8" = i64::from(token.attempt.0),
        }
        sql {
            r#"select distinct id as "id!", cluster = $1 as "is_here!"
               from "# ROWS " join sluice.jobs using (id, workload)
               where not closed and attempt <= made_for and (shelved or cluster <> $1)"
        }
    };
    let found = select.query.fetch_all(lease.unfenced()).await?;
    let those = |are_here: bool| {
        let chosen = found.iter().filter(|it| it.is_here == are_here);
        Vec::from_iter(chosen.map(|it| JobId(it.id)))
    };
    let (mut jobs, elsewhere) = (
        shelves::take_these(lease, &those(true)).await?,
        those(false),
    );
    if !elsewhere.is_empty() {
        jobs.extend(migratable::adopt(lease, &elsewhere).await?);
    }
    Ok(jobs)
}

/// Returns the ids in these tokens that no job has, and sees that no new job is given one.
pub(super) async fn reclaim_ids(lease: &Lease, tokens: &[AttemptToken]) -> Result<Vec<JobId>> {
    let ids: Vec<_> = tokens.iter().filter_map(job_of).map(|id| id.0).collect();
    if unused(lease.unfenced(), &ids).await?.is_empty() {
        return Ok(Vec::new());
    }
    let mut db = lease.begin().await?;
    // Changes nothing, but waits for submissions that have taken ids, and holds back others.
    let lock = sqlx::query!("alter sequence sluice.jobs_id_seq increment by 1");
    lock.execute(&mut *db).await?;
    let unused = unused(&mut *db, &ids).await?;
    let skip = sqlx::query!(
        "select setval('sluice.jobs_id_seq', greatest(last_value, $1)) from sluice.jobs_id_seq",
        unused.iter().copied().max(),
    );
    skip.fetch_one(&mut *db).await?;
    db.commit().await?;
    Ok(unused.into_iter().map(JobId).collect())
}

async fn unused(db: impl PgExecutor<'_>, ids: &[i64]) -> sqlx::Result<Vec<i64>> {
    let query = sqlx::query_scalar!(
        r#"select it.id as "id!" from unnest($1::int8[]) as it(id), sluice.jobs_id_seq
           where it.id between 1 and last_value + $2
             and not exists (select from sluice.jobs where id = it.id)"#,
        ids,
        MOST_IDS_SKIPPED,
    );
    query.fetch_all(db).await
}

/// Records the releases that these jobs must have had, if they were held: by a control, or, where
/// the flag says so, by their own keys.
pub(super) async fn lift_holds(lease: &Lease, jobs: &[(JobId, bool)]) -> Result<()> {
    if jobs.is_empty() {
        return Ok(());
    }
    let release = batch! {
        for &(job, by_key) in jobs;
        read {
            "id": "int8" = job,
            "by_key": "bool" = by_key,
        }
        sql {
            "insert into sluice.overrides (job_id, actor, held) select id, '', false from " ROWS "
             where by_key or exists (select from sluice.overrides where job_id = id and held)
             on conflict (job_id) do update set held = false, version = overrides.version + 1"
        }
    };
    let mut db = lease.begin().await?;
    release.write_any(&mut *db).await?;
    Ok(db.commit().await?)
}
