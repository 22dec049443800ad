//! What a placed pod is charged, and to which queues.

use std::collections::HashMap;

use sluice_model::{JobSpec, Labels, QueueSpec, Resources, RoleId, Usage};
use sluice_proto::internal;
use sqlx::{PgConnection, PgPool, types::Json};

use super::{Result, decode};

pub(crate) struct PodCharge {
    /// What its slot is charged now.
    pub(crate) held: Resources,
    /// What its job is charged for pods that are yet to be made, and may use first.
    pub(crate) unused_min_resources: Resources,
    /// Absent for a node that has only just joined.
    pub(crate) node_labels: Option<Labels>,
    /// Its queue and those above it, nearest first. Each that has a limit comes with what it and
    /// its descendants hold, in all clusters.
    pub(crate) queues: Vec<(QueueSpec, Usage)>,
}

pub(super) async fn pod_charge(db: &PgPool, pod_uid: &str) -> Result<Option<PodCharge>> {
    // One snapshot, so that the slot and the totals agree.
    let mut db = db
        .begin_with("begin isolation level repeatable read read only")
        .await?;
    let query = sqlx::query!(
        r#"select job.queue as "queue!", job.spec as "spec!", slot.role as "role!",
                  node.labels as "labels?: Json<Labels>",
                  case when job.admitted_at is not null then
                      array(select role from sluice.assignments where job_id = job.id and released_at is null)
                  end as roles_under_min_resources
           from sluice.assignments as slot
           join sluice.jobs as job on job.id = slot.job_id
           left join sluice.nodes as node on node.name = slot.node and node.cluster = job.cluster
           where slot.pod_uid = $1 and slot.released_at is null"#,
        pod_uid,
    );
    let Some(slot) = query.fetch_optional(&mut *db).await? else {
        return Ok(None);
    };
    let spec: JobSpec = decode::<internal::JobSpec, _>(|| "its job".into(), &slot.spec)?;
    let requests: HashMap<_, _> = (spec.roles.iter())
        .map(|role| (role.id, &role.shape.request))
        .collect();
    let request = |role: i64| requests.get(&RoleId(role.cast_unsigned())).copied();
    let unused_min_resources = slot.roles_under_min_resources.map(|roles| {
        let mut left = spec.min_resources.clone();
        (roles.into_iter().filter_map(request)).for_each(|it| left.subtract(it));
        left
    });
    Ok(Some(PodCharge {
        held: request(slot.role).cloned().unwrap_or_default(),
        unused_min_resources: unused_min_resources.unwrap_or_default(),
        node_labels: slot.labels.map(|labels| labels.0),
        queues: ancestry(&mut db, &slot.queue).await?,
    }))
}

async fn ancestry(db: &mut PgConnection, queue: &str) -> Result<Vec<(QueueSpec, Usage)>> {
    let query = sqlx::query_scalar!(
        "select above.spec from sluice.queues as own
         join sluice.queues as above on above.name = any(own.lineage)
         where own.name = $1 order by array_position(own.lineage, above.name)",
        queue,
    );
    let mut queues = Vec::new();
    for spec in query.fetch_all(&mut *db).await? {
        let queue: QueueSpec = decode::<internal::QueueSpec, _>(|| "its queue".into(), &spec)?;
        let usage = match queue.quotas.values().any(|it| !it.limit.is_empty()) {
            true => usage(db, queue.name.as_str()).await?,
            false => Usage::new(),
        };
        queues.push((queue, usage));
    }
    Ok(queues)
}

async fn usage(db: &mut PgConnection, queue: &str) -> Result<Usage> {
    let query = sqlx::query!(
        r#"select scope, resource, sum(amount) as "amount!" from sluice.holdings
           where amount > 0 and queue in (select name from sluice.queues where $1 = any(lineage))
           group by scope, resource"#,
        queue,
    );
    let mut usage = Usage::new();
    for row in query.fetch_all(db).await? {
        let held = usage.entry(row.scope.as_str().into()).or_default();
        held.set(row.resource.into(), row.amount as u64);
    }
    Ok(usage)
}
