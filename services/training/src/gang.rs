//! How a job's pods are tied into one gang.

use std::{cmp::Reverse, collections::BTreeMap};

use kube::{api::ApiResource, core::GroupVersionKind};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sluice_model::{ResourceName, Resources};
use sluice_workloads::{keys, pod_group::Dialect, pod_request};

use crate::{job::Job, kinds::Kind, ledger::RUN, render::Run};

const VOLCANO_LINK: &str = "scheduling.k8s.io/group-name";
const PLUGINS_LINK: &str = "scheduling.x-k8s.io/pod-group";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Gang {
    /// No PodGroup: Sluice's own keys.
    #[default]
    None,
    Volcano,
    SchedulerPlugins,
}

impl Gang {
    pub(crate) fn resource(self) -> Option<ApiResource> {
        let (group, version) = match self {
            Self::None => return None,
            Self::Volcano => ("scheduling.volcano.sh", "v1beta1"),
            Self::SchedulerPlugins => ("scheduling.x-k8s.io", "v1alpha1"),
        };
        let kind = GroupVersionKind::gvk(group, version, "PodGroup");
        Some(ApiResource::from_gvk(&kind))
    }
}

impl<K: Kind> Run<'_, K> {
    pub(crate) fn join_gang(&self, pod: &mut Value) {
        let meta = &mut pod["metadata"];
        let has =
            |key: &&str| meta["labels"][key].is_string() || meta["annotations"][key].is_string();
        // A template with any of these has chosen its gang for itself.
        let mut links = Dialect::ALL.into_iter().flat_map(Dialect::links);
        if has(&keys::GROUP) || links.any(has) {
            return;
        }
        let (place, link, dialect) = match self.gang {
            Gang::Volcano => ("annotations", VOLCANO_LINK, Dialect::Volcano),
            Gang::SchedulerPlugins => ("labels", PLUGINS_LINK, Dialect::Plugins),
            Gang::None => {
                let uid = self.job.meta.uid.as_deref().unwrap_or_default();
                let group = keys::owned_group(self.job.name, uid, self.number);
                meta["annotations"][keys::GROUP] = group.into();
                meta["annotations"][keys::GROUP_SIZE] = self.minimum.to_string().into();
                return;
            }
        };
        meta[place][link] = self.job.name.into();
        let own = &mut pod["spec"]["schedulerName"];
        if own.as_str().is_none_or(str::is_empty) {
            *own = dialect.scheduler().into();
        }
    }

    /// Takes the value of each PriorityClass.
    pub(crate) fn pod_group(&self, priorities: &BTreeMap<String, i32>) -> Option<Value> {
        let resource = self.gang.resource()?;
        let policy = &self.job.spec.run_policy().scheduling_policy;
        let mut spec = json!({"minMember": self.minimum});
        spec["minResources"] = match &policy.min_resources {
            Some(given) => json!(given),
            None => least_resources(self.job, self.minimum, priorities),
        };
        if self.gang == Gang::Volcano {
            let queue = self.job.keys.queue.as_ref();
            let queue = queue.map_or(&*policy.queue, |queue| queue.as_str());
            let names = [
                ("queue", queue),
                ("priorityClassName", &policy.priority_class),
            ];
            for (field, name) in names.into_iter().filter(|(_, name)| !name.is_empty()) {
                spec[field] = name.into();
            }
        } else if let Some(seconds) = policy.schedule_timeout_seconds {
            spec["scheduleTimeoutSeconds"] = seconds.into();
        }
        let mut metadata = self.metadata(self.job.name);
        metadata["annotations"] = json!({RUN: self.number.to_string()});
        Some(json!({
            "apiVersion": resource.api_version, "kind": resource.kind,
            "metadata": metadata, "spec": spec,
        }))
    }
}

/// The requests of the first `pods` pods, taking the roles of highest priority first.
fn least_resources<K: Kind>(
    job: &Job<K>,
    mut pods: u32,
    priorities: &BTreeMap<String, i32>,
) -> Value {
    let fallback = &job.spec.run_policy().scheduling_policy.priority_class;
    let mut roles: Vec<_> = job.roles.iter().collect();
    roles.sort_by_key(|role| {
        let class = role.pod.priority_class_name.as_ref().unwrap_or(fallback);
        Reverse(priorities.get(class).copied().unwrap_or(0))
    });
    let mut total = Resources::default();
    for role in roles {
        let (request, count) = (pod_request(&role.pod), role.replicas.min(pods));
        (0..count).for_each(|_| total.add(&request));
        pods -= count;
    }
    total.set(ResourceName::PODS.into(), 0);
    let amounts = total.iter();
    let amounts = amounts.map(|(name, amount)| (name.to_string(), name.show(amount)));
    amounts.collect()
}
