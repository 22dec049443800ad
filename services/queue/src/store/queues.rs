//! The tree of queues, pauses and node reservations.

use std::{collections::BTreeMap, sync::Arc};

use prost::Message;
use sluice_model::{
    Amounts, ClusterName, NodeReservation, NodeSelector, QueueName, QueueSpec, ResourceName, Scope,
    Time,
};
use sluice_proto::internal;
use sqlx::PgPool;

use super::{
    Error, Lease,
    batch::{Batch, write_sparing},
    decode,
};
use crate::{
    tenants::{Specs, Tenancy, Tenant},
    term::StoredTenancy,
};

/// As a JSON object, with CPU in cores.
fn in_units(tenant: &Tenant, of: fn(&sluice_model::Quota) -> &Amounts) -> String {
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
    serde_json::Value::Object(amounts.collect()).to_string()
}

impl Lease {
    /// Replaces all queues.
    pub(crate) async fn put_queues(&self, specs: Specs) -> Result<(), Error> {
        let tenancy = Tenancy::new(specs, &BTreeMap::new());
        let mut commit = self.begin().await?;
        sqlx::query("delete from sluice.queues")
            .execute(&mut *commit.db)
            .await?;
        let rows: Vec<_> = tenancy.queues.values().collect();
        let insert = |rows: &[&Tenant]| {
            let batch = Batch::new( rows.iter().copied(),
            "insert into sluice.queues
                 (name, parent, weight, paused, spec, guaranteed, quota_limit, lineage, problem)
             select name, parent, least(weight, 2147483647), paused, spec, guaranteed::jsonb,
                    quota_limit::jsonb, string_to_array(lineage, ','), problem
             from unnest($1, $2, $3, $4, $5, $6, $7, $8, $9)
               as new(name, parent, weight, paused, spec, guaranteed, quota_limit, lineage, problem)",
        )
        .column(|it| it.spec.name.as_str())
        .column(|it| it.spec.parent.as_ref().map(QueueName::as_str))
        .column(|it| i64::from(it.spec.weight))
        .column(|it| it.spec.paused)
        .column(|it| internal::QueueSpec::from(&*it.spec).encode_to_vec())
        .column(|it| in_units(it, |quota| &quota.guaranteed))
        .column(|it| in_units(it, |quota| &quota.limit))
        .column(|it| it.ancestry.join(","))
        .column(|it| it.problem.as_ref().map(ToString::to_string));
            vec![batch.statement()]
        };
        // Its jobs then wait as those of an unknown queue.
        for (tenant, error) in write_sparing(&mut commit.db, &rows, insert).await? {
            tracing::error!(queue = tenant.spec.name.as_str(), %error, "Postgres refuses a queue");
        }
        commit.finish().await
    }
}

/// Absent if `version` is still current, and otherwise brings it up to date.
pub(crate) async fn tenancy_since(
    db: &PgPool,
    cluster: &ClusterName,
    version: &mut i64,
) -> Result<Option<Tenancy>, Error> {
    let stored = stored_tenancy_since(db, cluster, *version).await?;
    Ok(stored.map(|stored| {
        *version = stored.version;
        stored.into_tenancy()
    }))
}

/// Absent if `version` is still current. A change made while it reads raises the version again.
pub(super) async fn stored_tenancy_since(
    db: &PgPool,
    cluster: &ClusterName,
    version: i64,
) -> Result<Option<StoredTenancy>, Error> {
    let current: i64 = sqlx::query_scalar("select version from sluice.tenancy")
        .fetch_one(db)
        .await?;
    if current == version {
        return Ok(None);
    }
    let rows: Vec<(String, Vec<u8>)> = sqlx::query_as("select name, spec from sluice.queues")
        .fetch_all(db)
        .await?;
    let mut specs = Specs::new();
    for (name, spec) in rows {
        let spec: QueueSpec =
            decode::<internal::QueueSpec, _>(|| format!("the queue {name}"), &spec)?;
        specs.insert(name.into(), Arc::new(spec));
    }
    let pauses: Vec<(String, String)> = sqlx::query_as("select queue, actor from sluice.pauses")
        .fetch_all(db)
        .await?;
    let pauses = pauses
        .into_iter()
        .map(|(queue, actor)| (queue.into(), actor));
    Ok(Some(StoredTenancy {
        version: current,
        queues: specs,
        pauses: pauses.collect(),
        reservations: reservations(db, cluster).await?,
    }))
}

async fn reservations(
    db: &PgPool,
    cluster: &ClusterName,
) -> Result<BTreeMap<String, NodeReservation>, Error> {
    type Row = (String, Vec<u8>, i64, i64, Option<String>);
    let rows: Vec<Row> = sqlx::query_as(
        "select name, selector, (extract(epoch from starts_at) * 1000)::bigint,
                    (extract(epoch from ends_at) * 1000)::bigint, queue
             from sluice.reservations where cluster = $1 and ends_at > now()",
    )
    .bind(cluster.as_str())
    .fetch_all(db)
    .await?;
    let read = |(name, selector, start, end, queue): Row| {
        let nodes: NodeSelector =
            decode::<internal::NodeSelector, _>(|| format!("the reservation {name}"), &selector)?;
        let reservation = NodeReservation {
            name: name.clone(),
            nodes,
            start: Time(start),
            end: Time(end),
            queue: queue.map(Into::into),
        };
        Ok((name, reservation))
    };
    rows.into_iter().map(read).collect()
}
