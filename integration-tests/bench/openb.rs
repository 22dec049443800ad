//! The nodes and pods of Alibaba's openb trace (`cluster-trace-gpu-v2023`).

use std::path::Path;

use k8s_openapi::api::core::v1::{Node, Pod};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::json;

use crate::harness::Scope;

const GPU: &str = "nvidia.com/gpu";
const MODEL: &str = "alibabacloud.com/gpu-card-model";
const PODS_A_NODE: i64 = 110;

/// Thousandths of a CPU, MiB, GPUs and pods.
pub(crate) type Amounts = [i64; 4];

#[derive(Deserialize)]
pub(crate) struct Machine {
    #[serde(rename = "sn")]
    pub(crate) name: String,
    cpu_milli: i64,
    memory_mib: i64,
    gpu: i64,
    model: String,
}

#[derive(Deserialize)]
pub(crate) struct Task {
    pub(crate) name: String,
    cpu_milli: i64,
    memory_mib: i64,
    /// A share of one GPU counts as a whole one here.
    num_gpu: i64,
    gpu_spec: String,
    pub(crate) creation_time: u64,
    deletion_time: u64,
    scheduled_time: Option<u64>,
}

/// One row in every `every`.
pub(crate) fn read<T: DeserializeOwned>(path: &Path, every: usize) -> Vec<T> {
    let rows = csv::Reader::from_path(path).unwrap().into_deserialize();
    rows.step_by(every).map(Result::unwrap).collect()
}

impl Machine {
    pub(crate) fn capacity(&self) -> Amounts {
        [self.cpu_milli, self.memory_mib, self.gpu, PODS_A_NODE]
    }

    pub(crate) fn node(&self, t: &Scope) -> Node {
        (t.node(&self.name))
            .cpu(&format!("{}m", self.cpu_milli))
            .resource("memory", &format!("{}Mi", self.memory_mib))
            .resource(GPU, &self.gpu.to_string())
            .resource("pods", &PODS_A_NODE.to_string())
            .label(MODEL, &self.model)
            .build()
    }
}

impl Task {
    pub(crate) fn request(&self) -> Amounts {
        [self.cpu_milli, self.memory_mib, self.num_gpu, 1]
    }

    pub(crate) fn length(&self) -> u64 {
        self.deletion_time
            .saturating_sub(self.scheduled_time.unwrap_or(self.creation_time))
    }

    /// Whether it may go on a machine that has this much free.
    pub(crate) fn fits(&self, machine: &Machine, free: Amounts) -> bool {
        self.request()
            .iter()
            .zip(free)
            .all(|(wanted, free)| *wanted <= free)
            && (self.gpu_spec.is_empty() || self.gpu_spec.split('|').any(|m| m == machine.model))
    }

    pub(crate) fn pod(&self, t: &Scope, seconds: f64) -> Pod {
        let mut pod = (t.pod(&self.name).seconds(seconds))
            .cpu(&format!("{}m", self.cpu_milli))
            .resource("memory", &format!("{}Mi", self.memory_mib));
        if self.num_gpu > 0 {
            pod = pod.resource(GPU, &self.num_gpu.to_string());
        }
        if !self.gpu_spec.is_empty() {
            let models: Vec<_> = self.gpu_spec.split('|').collect();
            let term = json!({ "matchExpressions": [{ "key": MODEL, "operator": "In", "values": models }] });
            pod = pod.spec(json!({ "affinity": { "nodeAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": [term] },
            } } }));
        }
        pod.build()
    }
}
