//! Keeps a pod that is resized in place within its queue's limits.

use std::time::Duration;

use k8s_openapi::api::core::v1::{PodSpec, PodStatus};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams},
    core::GroupVersionKind,
};
use serde::Deserialize;
use sluice_model::{Namespace, QueueSpec, ResourceName, Resources};
use sluice_proto::internal::{CheckResizeRequest, pools_client::PoolsClient};
use sluice_runtime::Channel;
use sluice_workloads::{
    keys::{PIN, SCHEDULER_NAME},
    pod_shape, queue,
};
use tokio::time::timeout;

/// For the queue, and then for the API server. Together they are within a review's deadline.
const TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Resizes {
    pub(crate) queue: Channel,
    pub(crate) client: Client,
}

impl Resizes {
    /// Why `old` may not be given the resources of `new`.
    pub(crate) async fn refusal(&self, new: &DynamicObject, old: &DynamicObject) -> Option<String> {
        let growth = Growth::of(new, old)?;
        if !is_queued(old) {
            return Some(format!(
                "spec.containers: this pod did not go through Sluice, so no queue counts it, and it may not grow round {}; \
     to give it more, make it again at the new size",
                self.limit_on(&growth).await?
            ));
        }
        let amounts = growth.request.iter();
        let request = CheckResizeRequest {
            pod_uid: old.metadata.uid.clone().unwrap_or_default(),
            namespace: growth.namespace.to_string(),
            request: amounts.map(|(name, n)| (name.to_string(), n)).collect(),
        };
        let mut pools = PoolsClient::new(self.queue.clone());
        let refusal = match timeout(TIMEOUT, pools.check_resize(request)).await {
            Ok(Ok(answer)) => answer.into_inner().refusal,
            error => {
                tracing::warn!(?error, "cannot ask the queue about a resize");
                format!(
                    "Sluice's queue service does not answer, so growth cannot be checked against {}; \
                     the pod runs on at its present size, so try again later",
                    self.limit_on(&growth).await?
                )
            }
        };
        (!refusal.is_empty()).then(|| format!("spec.containers: {refusal}"))
    }

    /// A limit that could bear on the growth, in words, for when usage cannot be checked against it.
    async fn limit_on(&self, growth: &Growth) -> Option<String> {
        let (group, version) = queue::API_VERSION.split_once('/')?;
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, queue::KIND));
        let api = Api::<DynamicObject>::all_with(self.client.clone(), &resource);
        match timeout(TIMEOUT, api.list(&ListParams::default().match_any())).await {
            Ok(Ok(queues)) => queues.iter().find_map(|it| {
                let spec = queue::read_spec(it.metadata.name.as_ref()?, &it.data["spec"]).ok()?;
                let resource = growth.limited_by(&spec)?;
                Some(format!("the queue {}'s limit on {resource}", spec.name))
            }),
            Ok(Err(kube::Error::Api(status))) if status.is_not_found() => None,
            _ => Some("its queue's limits".into()),
        }
    }
}

/// False for a pod from before its namespace opted in, or for an administrator's daemon.
fn is_queued(pod: &DynamicObject) -> bool {
    pod.data["spec"]["schedulerName"] == SCHEDULER_NAME || pod.annotations().contains_key(PIN)
}

struct Growth {
    namespace: Namespace,
    /// All that the pod would request.
    request: Resources,
    /// The part of that which is new.
    more: Resources,
}

impl Growth {
    /// Absent unless some request rises. Only resources are taken from `new`, since the API server
    /// discards its other changes after admission, and they could hide the growth.
    fn of(new: &DynamicObject, old: &DynamicObject) -> Option<Self> {
        let asked = PodSpec::deserialize(&new.data["spec"]).ok()?;
        let mut spec = PodSpec::deserialize(&old.data["spec"]).ok()?;
        let status = PodStatus::deserialize(&old.data["status"]).ok();
        let held = pod_shape(&old.metadata, &spec, status.as_ref()).request;
        let own = spec.containers.iter_mut().zip(asked.containers);
        let init = spec.init_containers.iter_mut().flatten();
        for (container, asked) in own.chain(init.zip(asked.init_containers.unwrap_or_default())) {
            container.resources = asked.resources;
        }
        // Whether pod-level resources may be resized depends on Kubernetes' version.
        let mut request = pod_shape(&old.metadata, &spec, None).request;
        spec.resources = asked.resources;
        request.raise_to(&pod_shape(&old.metadata, &spec, None).request);
        let mut more = request.clone();
        more.subtract(&held);
        (!more.is_empty()).then(|| Self {
            namespace: old.metadata.namespace.as_deref().unwrap_or_default().into(),
            request,
            more,
        })
    }

    /// A growing resource that this queue limits, if the pod could be in it or below it.
    fn limited_by(&self, queue: &QueueSpec) -> Option<&ResourceName> {
        let is_open = (queue.namespaces.iter()).all(|listed| listed.contains(&self.namespace));
        let mut names = self.more.iter().map(|(name, _)| name);
        names.find(|&name| is_open && queue.quotas.values().any(|it| it.limit.contains_key(name)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn cpu(amount: &str) -> Value {
        json!({"requests": {"cpu": amount}})
    }

    /// Of a 2-CPU pod, to this much, in a request that also has this merge patch.
    fn growth(amount: &str, patch: &Value) -> Option<Growth> {
        let pod = |amount| {
            let spec = json!({"containers": [{"name": "main", "resources": cpu(amount)}]});
            json!({"metadata": {"namespace": "lab"}, "spec": spec})
        };
        let mut new = pod(amount);
        json_patch::merge(&mut new, patch);
        Growth::of(&from_value(new).unwrap(), &from_value(pod("2")).unwrap())
    }

    #[test]
    fn growth_counts_whatever_else_the_request_says() {
        let more = |amount, patch| growth(amount, &patch).map(|it| it.more.get("cpu"));
        assert_eq!(more("1", json!({})), None);
        assert_eq!(more("12", json!({})), Some(10_000));
        let whole = |amount| json!({"spec": {"resources": cpu(amount)}});
        assert_eq!(more("2", whole("12")), Some(10_000));
        assert_eq!(more("12", whole("1")), Some(10_000));
        let renamed = json!({"godel.bytedance.com/pod-resource-type": "best-effort"});
        let renamed = json!({"metadata": {"annotations": renamed}});
        assert_eq!(more("12", renamed), Some(10_000));
    }

    #[test]
    fn only_a_limit_on_what_grows_in_a_queue_that_is_open_to_the_pod_can_bear_on_it() {
        let growth = growth("3", &json!({})).unwrap();
        let narrow = json!({"label": "gpu", "value": "a", "limit": {"cpu": 4}});
        for (spec, bears) in [
            (json!({"guaranteed": {"cpu": 4}}), false),
            (json!({"limit": {"memory": "1Gi"}}), false),
            (json!({"limit": {"cpu": 4}, "namespaces": ["other"]}), false),
            (json!({"limit": {"cpu": 4}, "namespaces": ["lab"]}), true),
            (json!({"nodeQuotas": [narrow]}), true),
        ] {
            let queue = queue::read_spec("team", &spec).unwrap();
            assert_eq!(growth.limited_by(&queue).is_some(), bears, "{spec}");
        }
    }
}
