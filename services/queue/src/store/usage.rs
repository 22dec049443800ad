//! Quota and accounting: what is held now, and what has been.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use sluice_model::{QueueName, ResourceName, Resources};
use sqlx::{PgConnection, PgExecutor, PgPool};

use super::{
    Lease, Result,
    batch::{Statement, batch, write_sparing},
};
use crate::term::{Account, Backlog, Holdings, Remote};

/// What all other clusters hold.
pub(super) async fn held_elsewhere(db: impl PgExecutor<'_>, cluster: &str) -> Result<Remote> {
    let query = sqlx::query!(
        r#"select queue, scope, resource, sum(amount) as "amount!" from sluice.holdings
           where cluster <> $1 and amount > 0 group by queue, scope, resource"#,
        cluster,
    );
    let mut remote = Remote::new();
    for row in query.fetch_all(db).await? {
        let usage = remote.entry(row.queue.into()).or_default();
        let held = usage.entry(row.scope.as_str().into()).or_default();
        held.set(row.resource.into(), row.amount as u64);
    }
    Ok(remote)
}

/// Until the transaction ends, no other cluster can charge these queues.
pub(super) async fn lock_quotas(db: &mut PgConnection, queues: &BTreeSet<QueueName>) -> Result<()> {
    let lock = sqlx::query!(
        "select pg_advisory_xact_lock(hashtextextended('sluice.quota ' || name, 0))
         from unnest($1::text[]) as name",
        &Vec::from_iter(queues.iter().map(ToString::to_string)),
    );
    lock.execute(db).await?;
    Ok(())
}

/// A term's first holdings replace all that earlier terms wrote.
pub(super) async fn clear_old_holdings(
    db: &mut PgConnection,
    cluster: &str,
    holdings: &Holdings,
) -> Result<()> {
    if holdings.complete {
        let clear = sqlx::query!(
            "update sluice.holdings
             set accrued = accrued + amount * greatest(date_part('epoch', now() - since), 0),
                 amount = 0, since = now()
             where cluster = $1",
            cluster,
        );
        clear.execute(db).await?;
    }
    Ok(())
}

/// Each row first accrues the time for which it held its old amount.
pub(super) fn put_holdings(cluster: &str, rows: &[(Account, ResourceName, u64)]) -> Vec<Statement> {
    vec![batch! {
        for (account, resource, amount) in rows;
        write {
            "cluster": "text" = cluster,
            "queue": "text" = account.queue.as_str(),
            "namespace": "text" = account.namespace.as_str(),
            "submitter": "text" = account.submitter.as_str(),
            "scope": "text" = account.scope.to_string(),
            "resource": "text" = resource.as_str(),
            "amount": "float8" = *amount as f64,
        }
        sql {
            "insert into sluice.holdings as old (" COLUMNS ") select " VALUES " from " ROWS "
             on conflict (cluster, queue, namespace, submitter, scope, resource) do update
             set accrued = old.accrued + old.amount * greatest(date_part('epoch', now() - old.since), 0),
                 amount = excluded.amount, since = now()"
        }
    }]
}

/// Moves what has accrued to the day's usage and to each queue's decaying mean, and returns the means.
pub(super) async fn record(
    lease: &Lease,
    half_life: Duration,
) -> Result<BTreeMap<QueueName, Resources>> {
    let half_life = half_life.as_secs_f64().max(1.0);
    let mut db = lease.begin().await?;
    let record = sqlx::query_file!("src/store/record_usage.sql", lease.cluster(), half_life);
    record.execute(&mut *db).await?;
    db.commit().await?;
    let means = sqlx::query!(
        r#"select queue, resource, sluice.decayed(level, at, $1) as "level!" from sluice.history"#,
        half_life,
    );
    let mut past = BTreeMap::<QueueName, Resources>::new();
    for row in means.fetch_all(lease.unfenced()).await? {
        let mean = past.entry(row.queue.into()).or_default();
        mean.set(row.resource.into(), row.level.round() as u64);
    }
    Ok(past)
}

pub(super) async fn put_backlog(
    lease: &Lease,
    backlog: &BTreeMap<QueueName, Backlog>,
) -> Result<()> {
    let mut db = lease.begin().await?;
    let clear = sqlx::query!(
        "delete from sluice.backlog where cluster = $1",
        lease.cluster()
    );
    clear.execute(&mut *db).await?;
    let rows: Vec<_> = backlog.iter().collect();
    let insert = |rows| insert_backlog(lease.cluster(), rows);
    for ((queue, _), error) in write_sparing(&mut db, &rows, insert).await? {
        tracing::error!(queue = queue.as_str(), %error, "Postgres refuses a queue's backlog");
    }
    Ok(db.commit().await?)
}

fn insert_backlog(cluster: &str, rows: &[(&QueueName, &Backlog)]) -> Vec<Statement> {
    vec![batch! {
        for (queue, counts) in rows;
        write {
            "cluster": "text" = cluster,
            "queue": "text" = queue.as_str(),
            "waiting": "int8" = counts.waiting.cast_signed(),
            "running": "int8" = counts.running.cast_signed(),
        }
        sql { "insert into sluice.backlog (" COLUMNS ") select " VALUES " from " ROWS }
    }]
}

/// The counts of every cluster and every shelf.
pub(super) async fn backlog(db: &PgPool) -> Result<Vec<(QueueName, Backlog)>> {
    let query = sqlx::query!(
        r#"select queue as "queue!", waiting as "waiting!", running as "running!" from sluice.all_backlog"#,
    );
    let rows = query.map(|row| {
        let (waiting, running) = (row.waiting.unsigned_abs(), row.running.unsigned_abs());
        (row.queue.into(), Backlog { waiting, running })
    });
    Ok(rows.fetch_all(db).await?)
}
