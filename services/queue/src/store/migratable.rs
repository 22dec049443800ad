//! Jobs that may migrate between clusters, which the column `roams` lists. A job is the cluster's
//! that its row names, and whoever locks that row first, to take the job or to place it, has it.

use std::collections::BTreeMap;

use sluice_model::{JobId, PoolName};
use sqlx::{PgConnection, PgPool};

use super::{Lease, Result, batch::batch, jobs::ids, load, shelves::count_off};
use crate::term::{Listing, StoredJob};

/// `sqlx::query!` of the pieces in its second brackets, among which are two expressions on `jobs`:
///
/// - `MAY_MOVE`: whether it may move to the cluster `$1`. Nothing of it may be on a node, and one that
///   can be suspended must never have been placed. Its own pool is preferred, so that must have told it
///   to wait, which gives it a `cause`, or have no leader. The end of a backoff is another cluster's
///   chance, since its own may be unable to start anything.
/// - `UNHEARD`: the pools of clusters with a leader that have yet to say whether they can start it.
macro_rules! query {
    ([$($sql:tt)*] [MAY_MOVE $($rest:tt)*] $($values:tt)*) => {
        query!([$($sql)* +
            "roams is not null and started_at is null and not closed and $1 = any(roams) and cluster <> $1
             and state in ('pending', 'dispatched') and (not_before is null or not_before < now() + interval '2 s')
             and (cause is not null
                  or not exists (select from sluice.clusters where name = cluster and expires_at > now()))
             and not exists (select from sluice.assignments
                             where job_id = jobs.id and (released_at is null or kind not in ('Pod', 'Group')))"
        ] [$($rest)*] $($values)*)
    };
    ([$($sql:tt)*] [UNHEARD $($rest:tt)*] $($values:tt)*) => {
        query!([$($sql)* +
            "array(select pools.name from sluice.pools join sluice.clusters on clusters.name = pools.cluster
                   where expires_at > now() and pools.name <> all(pools_tried)
                     and not exists (select from sluice.passes where job_id = jobs.id and passes.pool = pools.name)
                   order by pools.name)"
        ] [$($rest)*] $($values)*)
    };
    ([$($sql:tt)*] [$text:literal $($rest:tt)*] $($values:tt)*) => {
        query!([$($sql)* + $text] [$($rest)*] $($values)*)
    };
    ([$($sql:tt)*] [] $($values:tt)*) => { sqlx::query!("" $($sql)* $($values)*) };
    ([$($pieces:tt)*], $($values:tt)*) => { query!([] [$($pieces)*], $($values)*) };
}

fn pools(names: Vec<String>) -> Vec<PoolName> {
    names.into_iter().map(Into::into).collect()
}

/// The first few of each shelf of other clusters' jobs that may come here.
pub(super) async fn remote_jobs(
    lease: &Lease,
    per_shelf: usize,
) -> Result<BTreeMap<JobId, Listing>> {
    let query = query!(
        [
            r#"with recursive shelves as (
                   select min(lane) as shelf from sluice.jobs
                   where roams is not null and started_at is null and not closed
                   union all
                   select (select min(lane) from sluice.jobs
                           where roams is not null and started_at is null and not closed and lane > shelves.shelf)
                   from shelves where shelf is not null
               )
               select id as "id!", coalesce(cause in ('fits_no_node', 'no_matcher'), false) or not exists (
                          select from sluice.clusters where name = cluster and expires_at > now()
                      ) as "is_stranded!", "# UNHEARD r#" as "unheard!"
               from shelves, lateral (
                   select * from sluice.jobs
                   where lane = shelves.shelf and roams is not null and started_at is null and not closed
                   order by id limit $2) as jobs
               where "# MAY_MOVE
        ],
        lease.cluster(),
        per_shelf as i64,
    );
    let listings = query
        .fetch_all(lease.unfenced())
        .await?
        .into_iter()
        .map(|row| {
            let listing = Listing {
                is_stranded: row.is_stranded,
                unheard: pools(row.unheard),
            };
            (JobId(row.id), listing)
        });
    Ok(listings.collect())
}

pub(super) async fn read(db: &PgPool, jobs: &[JobId]) -> Result<Vec<StoredJob>> {
    if jobs.is_empty() {
        return Ok(Vec::new());
    }
    load::unplaced(&mut *db.acquire().await?, &ids(jobs)).await
}

/// Takes those of these jobs that may still come here.
pub(super) async fn adopt(lease: &Lease, jobs: &[JobId]) -> Result<Vec<StoredJob>> {
    let take = query!(
        [
            "with chosen as (
                 select id, shelved from sluice.jobs where id = any($2) and " MAY_MOVE r#" for update skip locked
             ), controls as (update sluice.overrides set applied = 0 from chosen where job_id = id)
             update sluice.jobs set cluster = $1, shelved = false from chosen where jobs.id = chosen.id
             returning jobs.id, chosen.shelved as "was_shelved!""#
        ],
        lease.cluster(),
        &ids(jobs),
    );
    let mut db = lease.begin().await?;
    let taken = take.fetch_all(&mut *db).await?;
    let all = Vec::from_iter(taken.iter().map(|it| it.id));
    let unshelved = Vec::from_iter(taken.iter().filter(|it| it.was_shelved).map(|it| it.id));
    let jobs = load::unplaced(&mut db, &all).await?;
    count_off(&mut db, &unshelved).await?;
    db.commit().await?;
    Ok(jobs)
}

/// For each of our jobs, the pools that it has yet to hear from, or nothing if another cluster has taken it.
pub(super) async fn follow(
    lease: &Lease,
    jobs: &[JobId],
) -> Result<Vec<(JobId, Option<Vec<PoolName>>)>> {
    let query = query!(
        ["select id, case when cluster = $1 then " UNHEARD " end as unheard from sluice.jobs where id = any($2)"],
        lease.cluster(),
        &ids(jobs),
    );
    let rows = query.map(|row| (JobId(row.id), row.unheard.map(pools)));
    Ok(rows.fetch_all(lease.unfenced()).await?)
}

/// Records that these pools cannot start these remote jobs now, so that their later pools may.
pub(super) async fn put_passes(db: &PgPool, passes: &[(JobId, PoolName)]) -> Result<()> {
    let insert = batch! {
        for (job, pool) in passes;
        write {
            "job_id": "int8" = *job,
            "pool": "text" = pool.as_str(),
        }
        sql {
            "insert into sluice.passes (" COLUMNS ") select " VALUES " from " ROWS "
             join sluice.jobs on id = new.job_id where not closed on conflict do nothing"
        }
    };
    insert.write_any(db).await?;
    Ok(())
}

/// Keeps other clusters from these jobs until the transaction ends, and returns those that they have taken.
pub(super) async fn lock(
    db: &mut PgConnection,
    cluster: &str,
    jobs: &[JobId],
) -> Result<Vec<JobId>> {
    let lock = sqlx::query_scalar!(
        "select id from sluice.jobs where id = any($2) and cluster = $1 order by id for update",
        cluster,
        &ids(jobs),
    );
    let ours = lock.fetch_all(db).await?;
    Ok(jobs
        .iter()
        .copied()
        .filter(|id| ours.binary_search(&id.0).is_err())
        .collect())
}
