//! Whether a placed pod may grow, judged from the database so that any replica can say.

use std::sync::{Arc, LazyLock};

use sluice_model::{QueueSpec, Resources, Scope, Usage};
use sluice_proto::internal;
use tonic::Status;

use crate::{
    fair_semaphore::FairSemaphore,
    store::{PodCharge, Postgres},
};

/// Any tenant can ask, and the connections are the leaders', so checks use one at a time.
static PERMITS: LazyLock<Arc<FairSemaphore>> = LazyLock::new(|| FairSemaphore::new(1, 1));

/// The limit that the resize would pass, in words. A pod that has no slot is charged nothing yet.
pub(crate) async fn refusal(
    store: &Postgres,
    asked: internal::CheckResizeRequest,
) -> Result<Option<String>, Status> {
    let _permit = PERMITS.take(&asked.namespace).await;
    let Some(charge) = store.pod_charge(&asked.pod_uid).await? else {
        return Ok(None);
    };
    let request = Resources::from_iter(asked.request);
    Ok(charge
        .queues
        .iter()
        .find_map(|(queue, usage)| match &queue.fault {
            Some(fault) => Some(format!(
                "the limits of the queue {} cannot be read: {fault}",
                queue.name
            )),
            None => passed_limit(&charge, &request, queue, usage),
        }))
}

/// `usage` is that of `queue` with its descendants.
fn passed_limit(
    charge: &PodCharge,
    request: &Resources,
    queue: &QueueSpec,
    usage: &Usage,
) -> Option<String> {
    queue.quotas.iter().find_map(|(scope, quota)| {
        let mut more = request.clone();
        more.subtract(&charge.held);
        let place = match scope {
            Scope::Everywhere => {
                more.subtract(&charge.unused_min_resources);
                String::new()
            }
            Scope::Labelled { key, value } => {
                // A queue that holds nothing on such nodes has no pod on one.
                let covers = (charge.node_labels.as_ref())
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
        let charge = PodCharge {
            queues: Vec::new(),
            held: cpus(1),
            unused_min_resources: cpus(unused_min_resources),
            node_labels: gpu.map(|model| [("gpu".into(), model.into())].into()),
        };
        let usage = [(scope.into(), cpus(2))].into();
        (1..9).find(|size| passed_limit(&charge, &cpus(size + 1), &queue, &usage).is_some())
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
