//! The kinds of object that are reviewed, and where each keeps its keys.

use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::core::DynamicObject;
use serde::Deserialize;
use serde_json::Value;
use sluice_workloads::{
    Suspendable,
    keys::{GROUP, Keys},
};

use crate::config::Config;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Pod,
    /// A Job, or another kind that waits suspended.
    Suspendable(&'static dyn Suspendable),
    CronJob,
    /// A Deployment, ReplicaSet, StatefulSet or ReplicationController.
    Replicated,
    DaemonSet,
}

impl Kind {
    pub(crate) fn of(api_version: &str, kind: &str, config: &Config) -> Option<Self> {
        Self::named(
            api_version.split_once('/').unwrap_or_default().0,
            kind,
            config,
        )
    }

    pub(crate) fn named(group: &str, kind: &str, config: &Config) -> Option<Self> {
        match (group, kind) {
            ("", "Pod") => Some(Self::Pod),

            ("batch", "CronJob") => Some(Self::CronJob),
            ("apps", "Deployment" | "ReplicaSet" | "StatefulSet") => Some(Self::Replicated),
            ("", "ReplicationController") => Some(Self::Replicated),
            ("apps", "DaemonSet") => Some(Self::DaemonSet),
            _ => {
                let mut kinds = config.suspendable.iter().copied();
                kinds
                    .find(|it| (it.kind().group_and_version().0, it.kind().kind) == (group, kind))
                    .map(Self::Suspendable)
            }
        }
    }

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Pod => "Pod",
            Self::Suspendable(it) => it.kind().kind,
            Self::CronJob => "CronJob",
            Self::Replicated => "Replicated",
            Self::DaemonSet => "DaemonSet",
        }
    }

    /// Whether its objects are jobs themselves, and not only the owners of some.
    pub(super) fn is_queued(self) -> bool {
        matches!(self, Self::Pod | Self::Suspendable(_))
    }

    /// What comes before `metadata` and `spec` in the paths of each of its pods or pod templates.
    fn pod_prefixes(self, object: &DynamicObject) -> Vec<String> {
        match self {
            Self::Pod => vec![String::new()],
            Self::Suspendable(kind) => kind
                .pod_sets(&object.data)
                .iter()
                .map(|set| format!("{}.", set.template))
                .collect(),
            Self::Replicated | Self::DaemonSet => vec!["spec.template.".into()],
            Self::CronJob => vec!["spec.jobTemplate.spec.template.".into()],
        }
    }

    /// Each `metadata` of the object, outermost first.
    pub(super) fn levels(self, object: &DynamicObject) -> Vec<Level> {
        let owners: &[&str] = match self {
            Self::Pod => &[],
            Self::CronJob => &["", "spec.jobTemplate."],
            _ => &[""],
        };
        let owners = owners.iter().map(|&prefix| (prefix.to_owned(), false));
        let pods = self
            .pod_prefixes(object)
            .into_iter()
            .map(|prefix| (prefix, true));
        let level = |(prefix, is_pod): (String, bool)| {
            let meta = match prefix.as_str() {
                "" => ObjectMeta {
                    labels: object.metadata.labels.clone(),
                    annotations: object.metadata.annotations.clone(),
                    ..ObjectMeta::default()
                },
                _ => ObjectMeta::deserialize(field(object, &format!("{prefix}metadata")))
                    .unwrap_or_default(),
            };
            Level {
                prefix,
                meta,
                is_pod,
            }
        };
        owners.chain(pods).map(level).collect()
    }

    /// What its pods ask for, unless some key is bad.
    pub(super) fn keys(self, object: &DynamicObject) -> Option<Keys> {
        let inner_wins = |outer, level: Level| Some(Keys::read(&level.meta).ok()?.or(&outer));
        let mut levels = self.levels(object).into_iter();
        levels.try_fold(Keys::default(), inner_wins)
    }

    /// Its group, even if other keys are bad.
    pub(super) fn group(self, object: &DynamicObject) -> Option<String> {
        let levels = self.levels(object);
        let written = levels.iter().flat_map(|level| Keys::written(&level.meta));
        let (_, _, group) = written.filter(|&(_, key, _)| key == GROUP).last()?;
        Some(group.trim().to_owned())
    }

    /// The paths of the counts that add up to the most pods that it runs at once, if it has such.
    pub(super) fn count_fields(self, object: &DynamicObject) -> Option<Vec<String>> {
        match self {
            Self::Suspendable(kind) => kind
                .pod_sets(&object.data)
                .into_iter()
                .map(|set| set.count_field.map(Into::into))
                .collect(),
            Self::CronJob => Some(vec!["spec.jobTemplate.spec.parallelism".into()]),
            Self::Pod | Self::Replicated | Self::DaemonSet => None,
        }
    }
}

/// An object's own `metadata`, or that of a template in it.
pub(super) struct Level {
    /// What comes before `metadata` in its path, such as `spec.template.`.
    pub(super) prefix: String,
    pub(super) meta: ObjectMeta,
    /// Whether it is that of a pod or a pod template.
    pub(super) is_pod: bool,
}

impl Level {
    /// Absent unless it is a pod's, and can be read.
    pub(super) fn pod_spec(&self, object: &DynamicObject) -> Option<PodSpec> {
        let spec = self
            .is_pod
            .then(|| field(object, &format!("{}spec", self.prefix)))?;
        PodSpec::deserialize(spec).ok()
    }
}

/// The value at a dotted path outside `metadata`, or null.
pub(super) fn field<'a>(object: &'a DynamicObject, path: &str) -> &'a Value {
    sluice_workloads::field(&object.data, path)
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
