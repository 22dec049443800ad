//! Deletes the history of jobs that finished long ago.

use std::{convert::Infallible, time::Duration};

use sqlx::PgPool;

/// Small enough that no commit waits on it noticeably.
const BATCH: i64 = 1000;

/// Every replica may run this at once, since each skips the rows that another has locked.
pub(crate) async fn prune_for_ever(db: &PgPool, retention: Duration) -> Infallible {
    let period = retention.clamp(Duration::from_secs(1), Duration::from_mins(1));
    loop {
        match prune(db, retention).await {
            Ok(pruned) if pruned == BATCH.unsigned_abs() => continue,
            Ok(_) => {}
            Err(error) => tracing::warn!(%error, "cannot prune finished jobs"),
        }
        tokio::time::sleep(period).await;
    }
}

async fn prune(db: &PgPool, retention: Duration) -> sqlx::Result<u64> {
    let century = Duration::from_hours(100 * 365 * 24);
    let pruned = sqlx::query(
        "delete from sluice.jobs where id = any(array(
             select id from sluice.jobs
             where closed and finished_at < now() - make_interval(secs => $1)
             order by finished_at limit $2 for update skip locked))",
    )
    .bind(retention.min(century).as_secs_f64())
    .bind(BATCH)
    .execute(db)
    .await?;
    Ok(pruned.rows_affected())
}
