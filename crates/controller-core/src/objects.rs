//! The forms in which watched objects are decoded.
//!
//! Those defined here leave out `managedFields`, which is most of a pod and costs the most to decode.

use std::fmt::Debug;

use k8s_openapi::{
    api::{
        apps::v1::DaemonSet,
        core::v1 as core,
        policy::v1::PodDisruptionBudget,
        resource::v1::{ResourceClaim, ResourceSlice},
        scheduling::v1::PriorityClass,
        storage::v1::{CSINode, StorageClass},
    },
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time},
};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::Value;
use sluice_model::{Labels, Namespace};

/// An object's namespace, which is empty if its kind has none, and its name.
pub type Named = (Namespace, String);

/// A type that a watch decodes objects into.
pub trait Watched: Clone + Debug + DeserializeOwned + Send + Sync + 'static {
    /// Whether to ask the API server for `metadata` alone.
    const IS_METADATA_ONLY: bool = false;

    fn meta(&self) -> &ObjectMeta;
    fn meta_mut(&mut self) -> &mut ObjectMeta;
}

macro_rules! watched {
    ($is_metadata_only:literal: $($kind:ty),+) => {$(
        impl Watched for $kind {
            const IS_METADATA_ONLY: bool = $is_metadata_only;

            fn meta(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn meta_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    )+};
}

watched!(true: Metadata);
watched!(false: Object, LeanPod, DaemonSet, PodDisruptionBudget, PriorityClass);
watched!(false: core::Node, core::Namespace, core::ResourceQuota);
watched!(false: core::PersistentVolume, core::PersistentVolumeClaim, StorageClass, CSINode);
watched!(false: ResourceClaim, ResourceSlice);

/// An object of any kind. No `spec` or `status` can make it fail to decode.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Parts")]
pub struct Object {
    pub metadata: ObjectMeta,
    /// Has its `spec` and its `status`.
    pub data: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Parts {
    #[serde(deserialize_with = "lean_metadata")]
    metadata: ObjectMeta,
    spec: Value,
    status: Value,
}

impl From<Parts> for Object {
    fn from(
        Parts {
            metadata,
            spec,
            status,
        }: Parts,
    ) -> Self {
        let data = Value::from_iter([("spec", spec), ("status", status)]);
        Self { metadata, data }
    }
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Metadata {
    #[serde(deserialize_with = "lean_metadata")]
    pub(crate) metadata: ObjectMeta,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct LeanPod {
    #[serde(deserialize_with = "lean_metadata")]
    pub(crate) metadata: ObjectMeta,
    pub(crate) spec: Box<core::PodSpec>,
    pub(crate) status: Box<core::PodStatus>,
}

fn lean_metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Lean {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        generation: Option<i64>,
        creation_timestamp: Option<Time>,
        deletion_timestamp: Option<Time>,
        deletion_grace_period_seconds: Option<i64>,
        labels: Option<Labels>,
        annotations: Option<Labels>,
        finalizers: Option<Vec<String>>,
        owner_references: Option<Vec<OwnerReference>>,
    }
    let lean = Lean::deserialize(deserializer)?;
    Ok(ObjectMeta {
        name: lean.name,
        namespace: lean.namespace,
        uid: lean.uid,
        resource_version: lean.resource_version,
        creation_timestamp: lean.creation_timestamp,
        deletion_timestamp: lean.deletion_timestamp,
        deletion_grace_period_seconds: lean.deletion_grace_period_seconds,
        generation: lean.generation,
        labels: lean.labels,
        annotations: lean.annotations,
        finalizers: lean.finalizers,
        owner_references: lean.owner_references,
        ..ObjectMeta::default()
    })
}
