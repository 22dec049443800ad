//! What the database knows of pools and nodes.

use std::collections::BTreeMap;

use sluice_model::{JobId, NodeName, Resources};
use sqlx::{PgPool, Row};

use super::{
    Error, Lease,
    batch::{Batch, Statement, write_sparing},
    commit::seconds,
    load::time,
};
use crate::cluster::{NodeNews, NodeRow, Streak, Survey};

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
        let insert = |rows| insert_nodes(self.cluster.as_str(), rows);
        for (row, error) in write_sparing(&mut commit.db, &news.nodes, insert).await? {
            tracing::error!(node = row.node.name.as_str(), %error, "Postgres refuses a node");
        }
        commit.finish().await
    }

    pub(crate) async fn avoided_nodes(&self) -> Result<Vec<(NodeName, Streak)>, Error> {
        let rows = sqlx::query(
            "select name, failed_jobs, date_part('epoch', avoided_until) as avoided_until
            from sluice.nodes where cluster = $1 and avoided_until > now()",
        );
        let mut nodes = Vec::new();
        for row in rows.bind(self.cluster.as_str()).fetch_all(&self.db).await? {
            let jobs: Vec<i64> = row.try_get("failed_jobs")?;
            let streak = Streak {
                jobs: jobs.into_iter().map(JobId).collect(),
                avoided_until: time(&row, "avoided_until")?,
            };
            nodes.push((row.try_get::<&str, _>("name")?.into(), streak));
        }
        Ok(nodes)
    }
}

fn as_json(amounts: &Resources) -> String {
    let amounts = amounts
        .iter()
        .map(|(name, amount)| (name.to_string(), amount.into()));
    serde_json::Value::Object(amounts.collect()).to_string()
}

fn insert_nodes(cluster: &str, rows: &[NodeRow]) -> Vec<Statement> {
    let batch = Batch::new(
        rows.iter(),
        "insert into sluice.nodes (name, cluster, pool, ready, cordoned, labels, allocatable,
            reservations, residents, avoided_until, failed_jobs)
        select name, cluster, pool, ready, cordoned, labels::jsonb, allocatable::jsonb,
            string_to_array(reservations, ','), residents::jsonb, to_timestamp(avoided_until),
            string_to_array(failed_jobs, ',')::bigint[]
        from unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)
            as new(name, cluster, pool, ready, cordoned, labels, allocatable, reservations,
                residents, avoided_until, failed_jobs)",
    )
    .column(|row| row.node.name.as_str())
    .column(|_| cluster)
    .column(|row| row.node.pool.as_str())
    .column(|row| row.node.ready)
    .column(|row| row.node.cordoned || row.node.closure().is_some())
    .column(|row| serde_json::json!(row.node.labels).to_string())
    .column(|row| as_json(&row.node.allocatable))
    .column(|row| row.reservations.join(","))
    .column(|row| as_json(&row.unmanaged_pods))
    .column(|row| seconds(row.streak.as_ref()?.avoided_until))
    .column(|row| {
        let jobs = row.streak.iter().flat_map(|it| &it.jobs);
        jobs.map(ToString::to_string).collect::<Vec<_>>().join(",")
    });
    vec![batch.statement()]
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
