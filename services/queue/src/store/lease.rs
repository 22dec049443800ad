//! Leadership of a pool: an expiring row, renewed only within its term.

use std::{collections::BTreeMap, time::Duration};

use sluice_model::{ClusterName, PoolName, Resources};
use sqlx::{PgConnection, PgPool};

use super::Error;

#[derive(Clone)]
pub(crate) struct Lease {
    pub(super) db: PgPool,
    pub(super) pool: PoolName,
    term: i64,
}

impl Lease {
    /// How long a silent leader keeps its pool.
    pub(crate) const LIFE: Duration = Duration::from_secs(8);

    /// A controller that reconnects has given up its old stream, so it need not wait for expiry.
    pub(crate) async fn take(
        db: PgPool,
        cluster: &ClusterName,
        pool: PoolName,
        holder: &str,
    ) -> Result<Self, Error> {
        let term = sqlx::query_scalar(
            "insert into sluice.pools as pools (name, cluster, term, holder, expires_at)
             values ($1, $2, 1, $3, now() + make_interval(secs => $4))
             on conflict (name) do update
             set term = pools.term + 1, holder = excluded.holder, expires_at = excluded.expires_at
             where pools.cluster = excluded.cluster
               and (pools.expires_at <= now() or pools.holder = excluded.holder)
             returning term",
        )
        .bind(pool.as_str())
        .bind(cluster.as_str())
        .bind(holder)
        .bind(Self::LIFE.as_secs_f64())
        .fetch_optional(&db)
        .await?;
        if let Some(term) = term {
            return Ok(Self { db, pool, term });
        }
        let owner: String = sqlx::query_scalar("select cluster from sluice.pools where name = $1")
            .bind(pool.as_str())
            .fetch_one(&db)
            .await?;
        Err(match owner == cluster.as_str() {
            true => Error::Taken,
            false => Error::OtherCluster(owner),
        })
    }

    pub(crate) async fn renew(&self) -> Result<(), Error> {
        self.expire_in(Self::LIFE).await
    }

    pub(crate) async fn release(self) -> Result<(), Error> {
        self.expire_in(Duration::ZERO).await
    }

    async fn expire_in(&self, life: Duration) -> Result<(), Error> {
        let renewed = sqlx::query(
            "update sluice.pools set expires_at = now() + make_interval(secs => $3)
             where name = $1 and term = $2",
        )
        .bind(self.pool.as_str())
        .bind(self.term)
        .bind(life.as_secs_f64())
        .execute(&self.db)
        .await?;
        (renewed.rows_affected() == 1)
            .then_some(())
            .ok_or(Error::Deposed)
    }

    /// The fence: until `transaction` ends, nobody else can begin a term.
    pub(super) async fn hold(&self, transaction: &mut PgConnection) -> Result<(), Error> {
        let held = sqlx::query("select from sluice.pools where name = $1 and term = $2 for share")
            .bind(self.pool.as_str())
            .bind(self.term)
            .fetch_optional(transaction)
            .await?;
        held.map(drop).ok_or(Error::Deposed)
    }

    pub(crate) async fn set_largest_node(&self, largest: &Resources) -> Result<(), Error> {
        let amounts = largest
            .iter()
            .map(|(name, amount)| [name.to_string(), amount.to_string()]);
        sqlx::query(
            "update sluice.pools set largest_node = jsonb_object($3)
             where name = $1 and term = $2 and largest_node <> jsonb_object($3)",
        )
        .bind(self.pool.as_str())
        .bind(self.term)
        .bind(amounts.flatten().collect::<Vec<_>>())
        .execute(&self.db)
        .await?;
        Ok(())
    }
}

/// The most of each resource on any one node of any pool.
pub(crate) async fn largest_node(db: &PgPool) -> Result<BTreeMap<String, u64>, Error> {
    let amounts: Vec<(String, String)> = sqlx::query_as(
        "select key, max(value::numeric)::text
         from sluice.pools, jsonb_each_text(largest_node) group by key",
    )
    .fetch_all(db)
    .await?;
    let amounts = amounts.into_iter();
    Ok(amounts
        .filter_map(|(name, amount)| Some((name, amount.parse().ok()?)))
        .collect())
}
