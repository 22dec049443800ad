//! Whether a placed pod may grow, judged from the database so that any replica can say.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use prost::Message;
use sluice_model::{JobSpec, Labels, QueueSpec, Resources, RoleId, Scope, Usage};
use sluice_proto::internal;
use sqlx::{PgConnection, PgPool};
use tonic::Status;

use crate::{store::Error, turns::Turns};

/// Any tenant can ask, and the connections are the leaders', so checks use one at a time.
static TURNS: LazyLock<Arc<Turns>> = LazyLock::new(|| Turns::new(1, 1));

/// The slot of the pod that is to grow.
struct Slot {
    queue: String,
    /// What the slot is charged now.
    held: Resources,
    /// What its job is charged for pods that are yet to be made, and may use first.
    unused_min_resources: Resources,
    /// Absent for a node that has only just joined.
    node_labels: Option<Labels>,
}

/// The limit that the resize would pass, in words. A pod that has no slot is charged nothing yet.
pub(crate) async fn refusal(
    db: &PgPool,
    asked: internal::CheckResizeRequest,
) -> Result<Option<String>, Status> {
    let _turn = TURNS.take(&asked.namespace).await;
    let check = async {
        // One snapshot, so that the slot and the totals agree.
        let begin = "begin isolation level repeatable read read only";
        let mut db = db.begin_with(begin).await?;
        let Some(slot) = slot(&mut db, &asked.pod_uid).await? else {
            return Ok(None);
        };
        let request = Resources::from_iter(asked.request);
        for queue in ancestry(&mut db, &slot.queue).await? {
            if let Some(fault) = &queue.fault {
                let name = &queue.name;
                return Ok(Some(format!(
                    "the limits of the queue {name} cannot be read: {fault}"
                )));
            }
            if queue.quotas.values().any(|it| !it.limit.is_empty())
                && let Some(passed) = slot.passes(&request, &queue, &usage(&mut db, &queue).await?)
            {
                return Ok(Some(passed));
            }
        }
        Ok::<_, Error>(None)
    };
    Ok(check.await?)
}

impl Slot {
    /// `usage` is that of `queue` with its descendants.
    fn passes(&self, request: &Resources, queue: &QueueSpec, usage: &Usage) -> Option<String> {
        queue.quotas.iter().find_map(|(scope, quota)| {
            let mut more = request.clone();
            more.subtract(&self.held);
            let place = match scope {
                Scope::Everywhere => {
                    more.subtract(&self.unused_min_resources);
                    String::new()
                }
                Scope::Labelled { key, value } => {
                    // A queue that holds nothing on such nodes has no pod on one.
                    let covers = (self.node_labels.as_ref())
                        .map_or(usage.contains_key(scope), |it| it.get(key) == Some(value));
                    covers.then(|| format!(" on nodes with {scope}"))?
                }
            };
            more.iter().find_map(|(name, more)| {
                let limit = *quota.limit.get(name)?;
                let used = usage.get(scope).map_or(0, |it| it.get(name.as_str()));
                (used.saturating_add(more) > limit).then(|| {
                    let [more, limit, used] = [more, limit, used].map(|it| name.show(it));
                    format!(
                        "the resize needs {more} more {name}, but the queue {} has a limit of \
                         {limit} {name}{place}, and uses {used}; ask for less, wait for other work \
                         to end, or have the limit raised",
                        queue.name
                    )
                })
            })
        })
    }
}

fn unreadable(what: &str, problem: impl ToString) -> Error {
    Error::Corrupt {
        what: what.into(),
        problem: problem.to_string(),
    }
}

async fn slot(db: &mut PgConnection, pod_uid: &str) -> Result<Option<Slot>, Error> {
    type Row = (String, Vec<u8>, i64, Option<String>, Option<Vec<i64>>);
    let row: Option<Row> = sqlx::query_as(
        "select job.queue, job.spec, slot.role, node.labels::text,
                case when job.admitted_at is not null then
                    array(select role from sluice.assignments where job_id = job.id and released_at is null)
                end
         from sluice.assignments as slot
         join sluice.jobs as job on job.id = slot.job_id
         left join sluice.nodes as node on node.name = slot.node and node.cluster = job.cluster
         where slot.pod_uid = $1 and slot.released_at is null",
    )
    .bind(pod_uid)
    .fetch_optional(db)
    .await?;
    let Some((queue, spec, role, labels, roles_under_min_resources)) = row else {
        return Ok(None);
    };
    let spec = internal::JobSpec::decode(&*spec).map_err(|error| unreadable("its job", error))?;
    let spec = JobSpec::try_from(spec).map_err(|error| unreadable("its job", error))?;
    let requests: HashMap<_, _> = (spec.roles.iter())
        .map(|role| (role.id, &role.shape.request))
        .collect();
    let request = |role: i64| requests.get(&RoleId(role.cast_unsigned())).copied();
    let unused_min_resources = roles_under_min_resources.map(|roles| {
        let mut left = spec.min_resources.clone();
        (roles.into_iter().filter_map(request)).for_each(|it| left.subtract(it));
        left
    });
    Ok(Some(Slot {
        queue,
        held: request(role).cloned().unwrap_or_default(),
        unused_min_resources: unused_min_resources.unwrap_or_default(),
        node_labels: labels.and_then(|text| serde_json::from_str(&text).ok()),
    }))
}

/// A queue and those above it, nearest first.
async fn ancestry(db: &mut PgConnection, queue: &str) -> Result<Vec<QueueSpec>, Error> {
    let specs: Vec<Vec<u8>> = sqlx::query_scalar(
        "select above.spec from sluice.queues as own
         join sluice.queues as above on above.name = any(own.lineage)
         where own.name = $1 order by array_position(own.lineage, above.name)",
    )
    .bind(queue)
    .fetch_all(db)
    .await?;
    let read = |spec: Vec<u8>| {
        let spec =
            internal::QueueSpec::decode(&*spec).map_err(|error| unreadable("its queue", error))?;
        QueueSpec::try_from(spec).map_err(|error| unreadable("its queue", error))
    };
    specs.into_iter().map(read).collect()
}

/// What a queue and its descendants hold, in all clusters.
async fn usage(db: &mut PgConnection, queue: &QueueSpec) -> Result<Usage, Error> {
    let rows: Vec<(String, String, f64)> = sqlx::query_as(
        "select scope, resource, sum(amount) from sluice.holdings
         where amount > 0 and queue in (select name from sluice.queues where $1 = any(lineage))
         group by scope, resource",
    )
    .bind(queue.name.as_str())
    .fetch_all(db)
    .await?;
    let mut usage = Usage::new();
    for (scope, resource, amount) in rows {
        let held = usage.entry(scope.as_str().into()).or_default();
        held.set(resource.into(), amount as u64);
    }
    Ok(usage)
}

#[cfg(test)]
mod tests {
    use sluice_model::Quota;

    use super::*;

    fn cpus(count: u64) -> Resources {
        Resources::from_iter([("cpu", count * 1000)])
    }

    /// The most that a 1-CPU pod may grow to, in a queue that uses 2 of a limit of 4 in `scope`.
    fn most(scope: &str, unused_min_resources: u64, gpu: Option<&str>) -> Option<u64> {
        let quota = Quota {
            limit: [("cpu".into(), 4000)].into(),
            ..Quota::default()
        };
        let queue = QueueSpec {
            quotas: [(scope.into(), quota)].into(),
            ..QueueSpec::named("team".into())
        };
        let slot = Slot {
            queue: "team".into(),
            held: cpus(1),
            unused_min_resources: cpus(unused_min_resources),
            node_labels: gpu.map(|model| [("gpu".into(), model.into())].into()),
        };
        let usage = [(scope.into(), cpus(2))].into();
        (1..9).find(|size| slot.passes(&cpus(size + 1), &queue, &usage).is_some())
    }

    #[test]
    fn a_pod_may_grow_into_its_min_resources_and_then_up_to_each_limit_that_covers_its_node() {
        assert_eq!(most("", 0, Some("a")), Some(3));
        assert_eq!(most("", 1, Some("a")), Some(4));
        assert_eq!(most("gpu=a", 1, Some("a")), Some(3));
        assert_eq!(most("gpu=a", 0, Some("b")), None);
        assert_eq!(most("gpu=a", 0, None), Some(3));
    }
}
