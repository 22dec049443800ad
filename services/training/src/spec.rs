//! The parts of a spec that every kind shares.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::schema::{described, schemas};

pub(crate) type ReplicaSpecs = BTreeMap<String, ReplicaSpec>;

described! {
    struct ReplicaSpec {
        /// How many pods. Defaults to 1.
        replicas: Option<u32>,
        /// Always, OnFailure, Never or ExitCode. It overrides the template's.
        restart_policy: Restart,
        /// A pod template.
        template: Value,
    }
}

described! {
    struct RunPolicy {
        /// Which pods to delete when the job ends: None (the default), Running or All.
        clean_pod_policy: Clean,
        /// Deletes the job this long after it ends.
        ttl_seconds_after_finished: Option<u32>,
        /// Fails the job this long after its startTime, time in the queue included.
        active_deadline_seconds: Option<u64>,
        /// How often failed pods are tried again. Unlimited by default.
        backoff_limit: Option<u32>,
        scheduling_policy: SchedulingPolicy,
        /// Removes the job's pods for as long as it is true.
        suspend: bool,
        /// A job that names any controller but kubeflow.org/training-operator is left alone.
        managed_by: Option<String>,
    }
}

described! {
    struct SchedulingPolicy {
        /// How many pods must start together. Defaults to all.
        min_available: Option<u32>,
        /// The queue, unless sluice.dev/queue names one.
        queue: String,
        /// For the PodGroup. Defaults to the requests of minAvailable pods.
        min_resources: Option<BTreeMap<String, Quantity>>,
        /// For pods whose template names no PriorityClass.
        priority_class: String,
        /// For a scheduler-plugins PodGroup.
        schedule_timeout_seconds: Option<u32>,
    }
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

schemas! {
    Restart => {"type": "string"},
    Clean => {"type": "string"},
}
