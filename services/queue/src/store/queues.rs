//! The tree of queues, pauses and node reservations, as leaders write and read them.

use std::{collections::BTreeMap, sync::Arc};

use prost::Message;
use sluice_model::{Amounts, NodeReservation, QueueName, ResourceName, Scope};
use sluice_proto::internal;
use sqlx::{
    PgPool,
    types::{Json, JsonValue},
};

use super::{
    Lease, Result,
    batch::{Statement, batch, write_sparing},
    decode,
};
use crate::{
    tenants::{Specs, Tenancy, Tenant},
    term::StoredTenancy,
};

/// Replaces all queues.
pub(super) async fn put(lease: &Lease, specs: &Specs) -> Result<()> {
    let tenancy = Tenancy::new(specs.clone(), &BTreeMap::new());
    let mut db = lease.begin().await?;
    sqlx::query!("delete from sluice.queues")
        .execute(&mut *db)
        .await?;
    let rows: Vec<_> = tenancy.queues.values().collect();
    // The jobs of a queue that is refused wait as those of an unknown queue.
    for (tenant, error) in write_sparing(&mut db, &rows, insert).await? {
        tracing::error!(queue = tenant.spec.name.as_str(), %error, "Postgres refuses a queue");
    }
    Ok(db.commit().await?)
}

fn insert(tenants: &[&Tenant]) -> Vec<Statement> {
    vec![batch! {
        for it in tenants;
        write {
            "name": "text" = it.spec.name.as_str(),
            "parent": "text" = it.spec.parent.as_ref().map(QueueName::as_str),
            "weight": "int4" = it.spec.weight,
            "paused": "bool" = it.spec.paused,
            "spec": "bytea" = internal::QueueSpec::from(&*it.spec).encode_to_vec(),
            "guaranteed": "jsonb" = in_units(it, |quota| &quota.guaranteed),
            "quota_limit": "jsonb" = in_units(it, |quota| &quota.limit),
            "lineage": "text[]" = Vec::from_iter(it.ancestry.iter().map(QueueName::as_str)),
            "problem": "text" = it.problem.as_ref().map(ToString::to_string),
        }
        sql { "insert into sluice.queues (" COLUMNS ") select " VALUES " from " ROWS }
    }]
}

/// As a JSON object, with CPU in cores.
fn in_units(tenant: &Tenant, of: fn(&sluice_model::Quota) -> &Amounts) -> Json<JsonValue> {
    let amounts = tenant
        .spec
        .quotas
        .get(&Scope::Everywhere)
        .into_iter()
        .flat_map(of);
    let amounts = amounts.map(|(name, &amount)| match name.as_str() {
        ResourceName::CPU => (name.to_string(), serde_json::json!(amount as f64 / 1000.0)),
        _ => (name.to_string(), amount.into()),
    });
    Json(JsonValue::Object(amounts.collect()))
}

/// Absent if `known` is still the version. A change made while it reads raises the version again.
pub(super) async fn tenancy_since(
    db: &PgPool,
    cluster: &str,
    known: i64,
) -> Result<Option<StoredTenancy>> {
    let version = sqlx::query_scalar!("select version from sluice.tenancy")
        .fetch_one(db)
        .await?;
    if version == known {
        return Ok(None);
    }
    let mut queues = Specs::new();
    for row in sqlx::query!("select name, spec from sluice.queues")
        .fetch_all(db)
        .await?
    {
        let spec =
            decode::<internal::QueueSpec, _>(|| format!("the queue {}", row.name), &row.spec)?;
        queues.insert(row.name.into(), Arc::new(spec));
    }
    let pauses = sqlx::query!("select queue, actor from sluice.pauses")
        .fetch_all(db)
        .await?;
    Ok(Some(StoredTenancy {
        version,
        queues,
        pauses: pauses
            .into_iter()
            .map(|row| (row.queue.into(), row.actor))
            .collect(),
        reservations: reservations(db, cluster).await?,
    }))
}

async fn reservations(db: &PgPool, cluster: &str) -> Result<BTreeMap<String, NodeReservation>> {
    let query = sqlx::query!(
        "select name, selector, starts_at, ends_at, queue from sluice.reservations
         where cluster = $1 and ends_at > now()",
        cluster,
    );
    let mut all = BTreeMap::new();
    for row in query.fetch_all(db).await? {
        let what = || format!("the reservation {}", row.name);
        let reservation = NodeReservation {
            name: row.name.clone(),
            nodes: decode::<internal::NodeSelector, _>(what, &row.selector)?,
            start: row.starts_at.into(),
            end: row.ends_at.into(),
            queue: row.queue.map(Into::into),
        };
        all.insert(row.name, reservation);
    }
    Ok(all)
}
