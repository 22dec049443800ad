//! What the database knows of pools and nodes.

use std::collections::BTreeMap;

use sqlx::PgPool;

use super::{Error, Lease, batch::Batch};
use crate::cluster::{NodeNews, Survey};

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

    pub(crate) async fn put_nodes(&self, news: &NodeNews) -> Result<(), Error> {
        let outdated = news.outdated.as_ref();
        let mut commit = self.begin().await?;
        sqlx::query("delete from sluice.nodes where cluster = $1 and ($2::text[] is null or name = any($2))")
            .bind(self.cluster.as_str())
            .bind(outdated.map(|names| names.iter().map(|it| it.as_str()).collect::<Vec<_>>()))
            .execute(&mut *commit.db)
            .await?;
        Batch::new(
            news.nodes.iter(),
            "insert into sluice.nodes (name, cluster, pool, ready, cordoned, labels, allocatable, reservations)
             select name, cluster, pool, ready, cordoned, labels::jsonb, allocatable::jsonb,
                    string_to_array(reservations, ',')
             from unnest($1, $2, $3, $4, $5, $6, $7, $8)
               as new(name, cluster, pool, ready, cordoned, labels, allocatable, reservations)",
        )
        .column(|(node, _)| node.name.as_str())
        .column(|_| self.cluster.as_str())
        .column(|(node, _)| node.pool.as_str())
        .column(|(node, _)| node.ready)
        .column(|(node, _)| node.cordoned)
        .column(|(node, _)| serde_json::json!(node.labels).to_string())
        .column(|(node, _)| {
            let amounts = node.allocatable.iter().map(|(name, amount)| (name.to_string(), amount.into()));
            serde_json::Value::Object(amounts.collect()).to_string()
        })
        .column(|(_, reservations)| reservations.join(","))
        .write(&mut commit.db)
        .await?;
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
