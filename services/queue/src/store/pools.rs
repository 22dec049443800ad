//! What the database knows of pools and nodes.

use std::collections::BTreeMap;

use sluice_model::{JobId, NodeName, Resources};
use sqlx::{PgPool, types::Json};

use super::{
    Error, Lease, Result,
    batch::{Statement, batch, write_sparing},
    jobs::ids,
};
use crate::term::{NodeNews, NodeRow, Streak, Survey};

/// Replaces this cluster's pools. A pool's name belongs to the first cluster that has it.
pub(super) async fn put(lease: &Lease, pools: &[Survey]) -> Result<()> {
    let mut db = lease.begin().await?;
    let clear = sqlx::query!(
        "delete from sluice.pools where cluster = $1",
        lease.cluster()
    );
    clear.execute(&mut *db).await?;
    for pool in pools {
        let insert = sqlx::query!(
            "insert into sluice.pools (name, cluster, backend, largest_node)
             values ($1, $2, $3, $4) on conflict do nothing",
            pool.name.as_str(),
            lease.cluster(),
            pool.backend.as_str(),
            serde_json::json!(by_name(&pool.largest_node)),
        );
        if insert.execute(&mut *db).await?.rows_affected() == 0 {
            return Err(Error::PoolTaken(pool.name.clone()));
        }
    }
    Ok(db.commit().await?)
}

pub(super) async fn put_nodes(lease: &Lease, news: &NodeNews) -> Result<()> {
    let outdated =
        (news.outdated.as_ref()).map(|names| Vec::from_iter(names.iter().map(ToString::to_string)));
    let mut db = lease.begin().await?;
    let delete = sqlx::query!(
        "delete from sluice.nodes where cluster = $1 and ($2::text[] is null or name = any($2))",
        lease.cluster(),
        outdated.as_deref(),
    );
    delete.execute(&mut *db).await?;
    let insert = |rows| insert_nodes(lease.cluster(), rows);
    for (row, error) in write_sparing(&mut db, &news.nodes, insert).await? {
        tracing::error!(node = row.node.name.as_str(), %error, "Postgres refuses a node");
    }
    Ok(db.commit().await?)
}

fn insert_nodes(cluster: &str, rows: &[NodeRow]) -> Vec<Statement> {
    vec![batch! {
        for row in rows;
        write {
            "name": "text" = row.node.name.as_str(),
            "cluster": "text" = cluster,
            "pool": "text" = row.node.pool.as_str(),
            "ready": "bool" = row.node.ready,
            "cordoned": "bool" = row.node.cordoned || row.node.closed_state().is_some(),
            "labels": "jsonb" = Json(&row.node.labels),
            "allocatable": "jsonb" = Json(by_name(&row.node.allocatable)),
            "unmanaged_requests": "jsonb" = Json(by_name(&row.unmanaged_pods)),
            "reservations": "text[]" = Vec::from_iter(row.reservations.iter().map(String::as_str)),
            "avoided_until": "timestamptz" = row.streak.as_ref()?.avoided_until,
            "failed_jobs": "int8[]" = ids(row.streak.iter().flat_map(|it| &it.jobs)),
        }
        sql { "insert into sluice.nodes (" COLUMNS ") select " VALUES " from " ROWS }
    }]
}

fn by_name(amounts: &Resources) -> BTreeMap<&str, u64> {
    amounts
        .iter()
        .map(|(name, amount)| (name.as_str(), amount))
        .collect()
}

pub(super) async fn avoided_nodes(lease: &Lease) -> Result<Vec<(NodeName, Streak)>> {
    let query = sqlx::query!(
        "select name, failed_jobs, avoided_until from sluice.nodes where cluster = $1 and avoided_until > now()",
        lease.cluster(),
    );
    let nodes = query.map(|row| {
        let streak = Streak {
            jobs: row.failed_jobs.into_iter().map(JobId).collect(),
            avoided_until: row.avoided_until.map(Into::into),
        };
        (row.name.into(), streak)
    });
    Ok(nodes.fetch_all(lease.unfenced()).await?)
}

/// The most of each resource on any one node of any pool.
pub(super) async fn largest_node(db: &PgPool) -> Result<BTreeMap<String, u64>> {
    let query = sqlx::query!(
        r#"select key as "resource!", max(value::numeric)::text as "amount!"
           from sluice.pools, jsonb_each_text(largest_node) group by key"#,
    );
    let rows = query.fetch_all(db).await?.into_iter();
    Ok(rows
        .filter_map(|row| Some((row.resource, row.amount.parse().ok()?)))
        .collect())
}
