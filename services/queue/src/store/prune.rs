//! Deletes the history of jobs that finished long ago, and whatever else has expired.

use std::{convert::Infallible, time::Duration};

use sqlx::PgPool;

use super::types::Interval;

/// How many rows of a table one transaction deletes: so few that no commit waits on it noticeably.
const BATCH: i64 = 1000;

pub(crate) async fn prune_for_ever(db: &PgPool, retention: Duration) -> Infallible {
    let period = retention.clamp(Duration::from_secs(1), Duration::from_mins(1));
    loop {
        match prune(db, retention).await {
            Ok(BATCH) => continue,
            Ok(_) => {}
            Err(error) => tracing::warn!(%error, "cannot prune finished jobs"),
        }
        tokio::time::sleep(period).await;
    }
}

/// Returns the most rows that it deleted from any one table.
async fn prune(db: &PgPool, retention: Duration) -> sqlx::Result<i64> {
    let century = Duration::from_hours(100 * 365 * 24);
    let mut db = db.begin().await?;
    // Replicas take turns, since two that counted down the same submissions could deadlock.
    let turn = sqlx::query_scalar!(
        r#"select pg_try_advisory_xact_lock(hashtext('sluice.prune')) as "is_ours!""#
    );
    if !turn.fetch_one(&mut *db).await? {
        return Ok(0);
    }
    let prune = sqlx::query!(
        r#"with jobs as (
             delete from sluice.jobs where id = any(array(
                 select id from sluice.jobs
                 where closed and finished_at < now() - $1::interval
                 order by finished_at limit $2 for update skip locked))
             returning submission
         ), submissions as (
             update sluice.submissions set jobs = submissions.jobs - pruned
             from (select submission, count(*) as pruned from jobs group by submission) as counts
             where id = submission returning id, submissions.jobs as remaining
         ), requests as (
             delete from sluice.requests where ctid = any(array(
                 select ctid from sluice.requests where at < now() - interval '24 hours' limit $2))
             returning at
         ), questions as (
             delete from sluice.questions where at < now() - interval '1 minute'
         )
         select greatest((select count(*) from jobs), (select count(*) from requests)) as "most!",
                array(select id from submissions where remaining = 0) as "spent!""#,
        Interval::from(retention.min(century)),
        BATCH,
    );
    let pruned = prune.fetch_one(&mut *db).await?;
    let forget = sqlx::query!(
        "delete from sluice.submissions where id = any($1)",
        &pruned.spent
    );
    forget.execute(&mut *db).await?;
    let forget = sqlx::query!(
        "delete from sluice.joints
         where ends_at < now() and not exists (select from sluice.jobs where joint = joints.id)",
    );
    forget.execute(&mut *db).await?;
    db.commit().await?;
    Ok(pruned.most)
}
