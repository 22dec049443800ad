//! What the database knows of pools.

use std::collections::BTreeMap;

use sqlx::PgPool;

use super::{Error, Lease};
use crate::cluster::Survey;

impl Lease {
    /// Replaces this cluster's pools. A pool's name belongs to the first cluster that has it.
    pub(crate) async fn put_pools(&self, pools: &[Survey]) -> Result<(), Error> {
        let mut commit = self.begin().await?;
        sqlx::query("delete from sluice.pools where cluster = $1")
            .bind(self.cluster.as_str())
            .execute(&mut *commit.db)
            .await?;
        for pool in pools {
            let amounts = pool.largest_node.iter();
            let amounts = amounts.flat_map(|(name, amount)| [name.to_string(), amount.to_string()]);
            let put = sqlx::query(
                "insert into sluice.pools (name, cluster, backend, largest_node)
                 values ($1, $2, $3, jsonb_object($4)) on conflict do nothing",
            )
            .bind(pool.name.as_str())
            .bind(self.cluster.as_str())
            .bind(pool.backend.as_str())
            .bind(amounts.collect::<Vec<_>>())
            .execute(&mut *commit.db)
            .await?;
            if put.rows_affected() == 0 {
                return Err(Error::PoolTaken(pool.name.clone()));
            }
        }
        commit.finish().await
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
