//! Naming Kubernetes objects and their kinds, and reading any object's fields.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::Value;
use sluice_model::{PodRef, Time};

/// A kind of object, at the version that Sluice reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ObjectKind {
    pub api_version: &'static str,
    pub kind: &'static str,
    /// Its name in URLs and in RBAC rules.
    pub plural: &'static str,
}

impl ObjectKind {
    pub const POD: Self = Self::new("v1", "Pod", "pods");
    pub const QUEUE: Self = Self::new(crate::queue::API_VERSION, crate::queue::KIND, "queues");

    pub const fn new(api_version: &'static str, kind: &'static str, plural: &'static str) -> Self {
        Self {
            api_version,
            kind,
            plural,
        }
    }

    pub const fn of<K: k8s_openapi::Resource>() -> Self {
        Self::new(K::API_VERSION, K::KIND, K::URL_PATH_SEGMENT)
    }

    /// Its API group, which is empty for the core kinds, and its version.
    pub fn group_and_version(self) -> (&'static str, &'static str) {
        self.api_version
            .split_once('/')
            .unwrap_or(("", self.api_version))
    }
}

/// One object, in a namespace that its user knows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ObjectRef {
    pub kind: ObjectKind,
    pub name: Arc<str>,
    pub uid: Arc<str>,
}

impl ObjectRef {
    pub fn pod(pod: &PodRef) -> Self {
        Self {
            kind: ObjectKind::POD,
            name: pod.name.clone(),
            uid: pod.uid.clone().into(),
        }
    }
}

/// The value at a dotted path such as `spec.groups.0.template`, or null.
pub fn field<'a>(object: &'a Value, path: &str) -> &'a Value {
    path.split('.')
        .fold(object, |parent, name| match name.parse::<usize>() {
            Ok(index) => &parent[index],
            Err(_) => &parent[name],
        })
}

pub fn created_at(meta: &ObjectMeta) -> Time {
    let stamp = meta.creation_timestamp.as_ref();
    Time(stamp.map_or(0, |stamp| stamp.0.as_millisecond()))
}
