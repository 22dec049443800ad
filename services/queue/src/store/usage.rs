//! Quota and accounting: what is held now, and what has been.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use sluice_model::{ClusterName, QueueName, ResourceName, Resources};
use sqlx::PgExecutor;

use super::{
    Commit, Error, Lease,
    batch::{Batch, Statement, write_sparing},
};
use crate::tenants::{Account, Backlog, Holdings, Remote};

async fn held_beyond(cluster: &ClusterName, db: impl PgExecutor<'_>) -> Result<Remote, Error> {
    let rows: Vec<(String, String, String, f64)> = sqlx::query_as(
        "select queue, scope, resource, sum(amount) from sluice.holdings
         where cluster <> $1 and amount > 0 group by queue, scope, resource",
    )
    .bind(cluster.as_str())
    .fetch_all(db)
    .await?;
    let mut remote = Remote::new();
    for (queue, scope, resource, amount) in rows {
        let usage = remote.entry(queue.into()).or_default();
        let held = usage.entry(scope.as_str().into()).or_default();
        held.set(resource.into(), amount as u64);
    }
    Ok(remote)
}

impl Commit<'_> {
    /// Until this commit ends, no other cluster can charge these queues. Returns what others hold.
    pub(crate) async fn lock_quotas(
        &mut self,
        queues: &BTreeSet<QueueName>,
    ) -> Result<Remote, Error> {
        self.has_locks = true;
        sqlx::query(
            "select pg_advisory_xact_lock(hashtextextended('sluice.quota ' || name, 0))
             from unnest($1) as name",
        )
        .bind(queues.iter().map(QueueName::as_str).collect::<Vec<_>>())
        .execute(&mut *self.db)
        .await?;
        held_beyond(&self.lease.cluster, &mut *self.db).await
    }

    /// A term's first holdings replace all that earlier terms wrote.
    pub(super) async fn clear_old_holdings(&mut self, holdings: &Holdings) -> Result<(), Error> {
        let cluster = self.lease.cluster.as_str();
        if holdings.complete {
            sqlx::query(
                "update sluice.holdings
                 set accrued = accrued + amount * greatest(date_part('epoch', now() - since), 0),
                     amount = 0, since = now()
                 where cluster = $1",
            )
            .bind(cluster)
            .execute(&mut *self.db)
            .await?;
        }
        Ok(())
    }
}

/// Each row first accrues the time for which it held its old amount.
pub(super) fn put_holdings(cluster: &str, rows: &[(Account, ResourceName, u64)]) -> Vec<Statement> {
    let batch = Batch::new( rows.iter(),
            "insert into sluice.holdings as old
                 (cluster, queue, namespace, submitter, scope, resource, amount)
             select * from unnest($1, $2, $3, $4, $5, $6, $7)
             on conflict (cluster, queue, namespace, submitter, scope, resource) do update
             set accrued = old.accrued + old.amount * greatest(date_part('epoch', now() - old.since), 0),
                 amount = excluded.amount, since = now()",
        )
        .column(|_| cluster)
        .column(|(account, ..)| account.queue.as_str())
        .column(|(account, ..)| account.namespace.as_str())
        .column(|(account, ..)| account.submitter.as_str())
        .column(|(account, ..)| account.scope.to_string())
        .column(|(_, resource, _)| resource.as_str())
        .column(|&(.., amount)| amount as f64);
    vec![batch.statement()]
}

impl Lease {
    pub(crate) async fn held_elsewhere(&self) -> Result<Remote, Error> {
        held_beyond(&self.cluster, &self.db).await
    }

    /// Moves what has accrued to the day's usage and to each queue's decaying mean, and returns
    /// the means.
    pub(crate) async fn close_books(
        &self,
        half_life: Duration,
    ) -> Result<BTreeMap<QueueName, Resources>, Error> {
        let half_life = half_life.as_secs_f64().max(1.0);
        let mut commit = self.begin().await?;
        sqlx::query(include_str!("close_books.sql"))
            .bind(self.cluster.as_str())
            .bind(half_life)
            .execute(&mut *commit.db)
            .await?;
        commit.finish().await?;
        let rows: Vec<(String, String, f64)> = sqlx::query_as(
            "select queue, resource, sluice.decayed(level, at, $1) from sluice.history",
        )
        .bind(half_life)
        .fetch_all(&self.db)
        .await?;
        let mut past = BTreeMap::<QueueName, Resources>::new();
        for (queue, resource, level) in rows {
            past.entry(queue.into())
                .or_default()
                .set(resource.into(), level.round() as u64);
        }
        Ok(past)
    }

    pub(crate) async fn put_backlog(
        &self,
        backlog: &BTreeMap<QueueName, Backlog>,
    ) -> Result<(), Error> {
        let mut commit = self.begin().await?;
        sqlx::query("delete from sluice.backlog where cluster = $1")
            .bind(self.cluster.as_str())
            .execute(&mut *commit.db)
            .await?;
        let rows: Vec<_> = backlog.iter().collect();
        let insert = |rows: &[(&QueueName, &Backlog)]| {
            let batch = Batch::new(
                rows.iter(),
                "insert into sluice.backlog (cluster, queue, waiting, running)
             select * from unnest($1, $2, $3, $4)",
            )
            .column(|_| self.cluster.as_str())
            .column(|(queue, _)| queue.as_str())
            .column(|(_, counts)| counts.waiting.cast_signed())
            .column(|(_, counts)| counts.running.cast_signed());
            vec![batch.statement()]
        };
        for ((queue, _), error) in write_sparing(&mut commit.db, &rows, insert).await? {
            tracing::error!(queue = queue.as_str(), %error, "Postgres refuses a queue's backlog");
        }
        commit.finish().await
    }

    /// That of every cluster.
    pub(crate) async fn backlog(&self) -> Result<Vec<(QueueName, Backlog)>, Error> {
        let rows = sqlx::query_as("select queue, waiting, running from sluice.all_backlog");
        let rows: Vec<(String, i64, i64)> = rows.fetch_all(&self.db).await?;
        let rows = rows.into_iter().map(|(queue, waiting, running)| {
            let (waiting, running) = (waiting.unsigned_abs(), running.unsigned_abs());
            (queue.into(), Backlog { waiting, running })
        });
        Ok(rows.collect())
    }
}
