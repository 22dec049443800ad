//! The parts of a spec that every kind shares. The comments on fields are the CRDs' descriptions.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sluice_workloads::crd::{AnyObject, IntOrString};

pub(crate) type ReplicaSpecs = BTreeMap<String, ReplicaSpec>;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ReplicaSpec {
    /// How many pods. Defaults to 1.
    pub(crate) replicas: Option<u32>,
    /// Always, OnFailure, Never or ExitCode. It overrides the template's.
    #[schemars(with = "String")]
    pub(crate) restart_policy: Restart,
    /// A pod template.
    #[schemars(with = "AnyObject")]
    pub(crate) template: Value,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct RunPolicy {
    /// Which pods to delete when the job ends: None (the default), Running or All.
    #[schemars(with = "String")]
    pub(crate) clean_pod_policy: Clean,
    /// Deletes the job this long after it ends.
    pub(crate) ttl_seconds_after_finished: Option<u32>,
    /// Fails the job this long after its startTime, time in the queue included.
    pub(crate) active_deadline_seconds: Option<u64>,
    /// How often failed pods are tried again. Unlimited by default.
    pub(crate) backoff_limit: Option<u32>,
    pub(crate) scheduling_policy: SchedulingPolicy,
    /// Removes the job's pods for as long as it is true.
    pub(crate) suspend: bool,
    /// A job that names any controller but kubeflow.org/training-operator is left alone.
    pub(crate) managed_by: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct SchedulingPolicy {
    /// How many pods must start together. Defaults to all.
    pub(crate) min_available: Option<u32>,
    /// The queue, unless sluice.dev/queue names one.
    pub(crate) queue: String,
    /// For the PodGroup. Defaults to the requests of minAvailable pods.
    #[schemars(with = "Option<BTreeMap<String, IntOrString>>")]
    pub(crate) min_resources: Option<BTreeMap<String, Quantity>>,
    /// For pods whose template names no PriorityClass.
    pub(crate) priority_class: String,
    /// For a scheduler-plugins PodGroup.
    pub(crate) schedule_timeout_seconds: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum Restart {
    /// The kind's default.
    #[default]
    #[serde(rename = "")]
    Unset,
    Always,
    OnFailure,
    Never,
    /// A pod that a signal ended is tried again, and any other failure is final.
    ExitCode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum Clean {
    #[default]
    #[serde(alias = "")]
    None,
    Running,
    All,
}
