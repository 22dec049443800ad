//! The kinds of object that are reviewed, and where each keeps its keys.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::core::DynamicObject;
use serde::Deserialize;
use serde_json::Value;
use sluice_workloads::keys::{GROUP, Keys};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Pod,
    Job,
    CronJob,
    /// A Deployment, ReplicaSet, StatefulSet or ReplicationController.
    Replicated,
    DaemonSet,
}

impl Kind {
    pub(crate) fn named(group: &str, kind: &str) -> Option<Self> {
        match (group, kind) {
            ("", "Pod") => Some(Self::Pod),
            ("batch", "Job") => Some(Self::Job),
            ("batch", "CronJob") => Some(Self::CronJob),
            ("apps", "Deployment" | "ReplicaSet" | "StatefulSet") => Some(Self::Replicated),
            ("", "ReplicationController") => Some(Self::Replicated),
            ("apps", "DaemonSet") => Some(Self::DaemonSet),
            _ => None,
        }
    }

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Pod => "Pod",
            Self::Job => "Job",
            Self::CronJob => "CronJob",
            Self::Replicated => "Replicated",
            Self::DaemonSet => "DaemonSet",
        }
    }

    /// Each `metadata` of the object with its path, outermost first.
    pub(super) fn metadata(self, object: &DynamicObject) -> Vec<(&'static str, ObjectMeta)> {
        let templates: &[&str] = match self {
            Self::Pod => &[],
            Self::Job | Self::Replicated | Self::DaemonSet => &["spec.template.metadata"],
            Self::CronJob => &[
                "spec.jobTemplate.metadata",
                "spec.jobTemplate.spec.template.metadata",
            ],
        };
        let read = |path| ObjectMeta::deserialize(field(object, path)).unwrap_or_default();
        let own = ObjectMeta {
            labels: object.metadata.labels.clone(),
            annotations: object.metadata.annotations.clone(),
            ..ObjectMeta::default()
        };
        let templates = templates.iter().map(|&path| (path, read(path)));
        [("metadata", own)].into_iter().chain(templates).collect()
    }

    /// What its pods ask for, unless some key is bad.
    pub(super) fn keys(self, object: &DynamicObject) -> Option<Keys> {
        let inner_wins = |outer, (_, meta)| Some(Keys::read(&meta).ok()?.or(&outer));
        let mut levels = self.metadata(object).into_iter();
        levels.try_fold(Keys::default(), inner_wins)
    }

    /// Its group, even if other keys are bad.
    pub(super) fn group(self, object: &DynamicObject) -> Option<String> {
        let levels = self.metadata(object);
        let written = levels.iter().flat_map(|(_, meta)| Keys::written(meta));
        let (_, _, group) = written.filter(|&(_, key, _)| key == GROUP).last()?;
        Some(group.trim().to_owned())
    }

    pub(super) fn parallelism_path(self) -> Option<&'static str> {
        match self {
            Self::Job => Some("spec.parallelism"),
            Self::CronJob => Some("spec.jobTemplate.spec.parallelism"),
            Self::Pod | Self::Replicated | Self::DaemonSet => None,
        }
    }

    pub(super) fn pod_spec_path(self) -> &'static str {
        match self {
            Self::Pod => "spec",
            Self::Job | Self::Replicated | Self::DaemonSet => "spec.template.spec",
            Self::CronJob => "spec.jobTemplate.spec.template.spec",
        }
    }
}

/// The value at a dotted path outside `metadata`, or null.
pub(super) fn field<'a>(object: &'a DynamicObject, path: &str) -> &'a Value {
    let names = path.split('.');
    names.fold(&object.data, |value, name| &value[name])
}

/// The items of a list, or none if it is absent.
pub(super) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The controller that the object says it has. Anybody can write that.
pub(super) fn owner(object: &DynamicObject) -> Option<&OwnerReference> {
    let mut owners = object.metadata.owner_references.iter().flatten();
    owners.find(|owner| owner.controller == Some(true))
}
