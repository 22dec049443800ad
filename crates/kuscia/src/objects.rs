//! What is kept of a group's TaskResources and pods.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::{api::core::v1 as core, jiff::Timestamp};
use kube::{ResourceExt, api::DynamicObject};
use serde_json::Value;
use sluice_model::{Resources, Time};
use sluice_workloads::{
    pod_group::kuscia::{self, TASK_RESOURCE, TASK_RESOURCE_UID, TaskPhase},
    pod_request,
};

pub(super) const GROUP: &str = "kuscia.secretflow/task-resource-group";
pub(super) const GROUP_UID: &str = "kuscia.secretflow/task-resource-group-uid";
pub(super) const DEFAULT_WAIT: Duration = Duration::from_secs(30);

/// A namespace and a name.
pub(super) type Id = (String, String);
pub(super) type Tasks = BTreeMap<Id, Arc<Task>>;
pub(super) type Pods = BTreeMap<Id, Pod>;
/// The namespaces that stand for other clusters' parties.
pub(super) type Partners = BTreeMap<String, ()>;

pub(super) fn stamp(time: Time) -> String {
    let time = Timestamp::from_millisecond(time.0).unwrap_or_default();
    time.strftime("%FT%TZ").to_string()
}

/// The latest time that a stamp may stand for, since it is rounded down to the second.
pub(super) fn unstamp(stamp: Option<&str>) -> Option<Time> {
    let time: Timestamp = stamp?.parse().ok()?;
    Some(Time::from_seconds(time.as_second() + 1))
}

/// Kuscia takes zero to mean unset.
pub(super) fn seconds(count: Option<i64>) -> Option<Duration> {
    let count = u64::try_from(count?).ok().filter(|count| *count > 0);
    count.map(Duration::from_secs)
}

/// A TaskResource. Whoever may write in its namespace can make it say anything.
#[derive(Clone, Debug)]
pub(super) struct Task {
    pub(super) id: Id,
    pub(super) uid: String,
    pub(super) version: String,
    pub(super) group: Option<String>,
    pub(super) group_uid: Option<String>,
    pub(super) is_remote: bool,
    pub(super) wait: Duration,
    pub(super) status: Value,
}

impl Task {
    pub(super) fn of(task: &DynamicObject) -> Self {
        let wait = task.data["spec"]["resourceReservedSeconds"].as_i64();
        Self {
            id: (task.namespace().unwrap_or_default(), task.name_any()),
            uid: task.uid().unwrap_or_default(),
            version: task.resource_version().unwrap_or_default(),
            group: task.annotations().get(GROUP).cloned(),
            group_uid: task.labels().get(GROUP_UID).cloned(),
            is_remote: kuscia::is_partner(task.labels()),
            wait: seconds(wait).unwrap_or(DEFAULT_WAIT),
            status: task.data["status"].clone(),
        }
    }

    pub(super) fn phase(&self) -> TaskPhase {
        TaskPhase::of(&self.status)
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Pod {
    pub(super) version: String,
    pub(super) task: Option<String>,
    pub(super) task_uid: Option<String>,
    pub(super) is_bound: bool,
    pub(super) request: Resources,
}

impl Pod {
    pub(super) fn of(pod: &core::Pod) -> Self {
        let task = pod.annotations().get(TASK_RESOURCE);
        Self {
            version: pod.resource_version().unwrap_or_default(),
            task: task.filter(|name| !name.is_empty()).cloned(),
            task_uid: pod.labels().get(TASK_RESOURCE_UID).cloned(),
            is_bound: pod.spec.iter().any(|spec| spec.node_name.is_some()),
            request: pod.spec.as_ref().map(pod_request).unwrap_or_default(),
        }
    }
}
