//! Manifests for a story to begin from. Change them as any JSON.

use serde_json::{Value, json};
use sluice_model::WorkloadKind;
use sluice_proto::internal::{self, Manifest, ManifestPart};

use crate::SECONDS;

/// The namespace of every draft. Sluice manages it.
pub const NAMESPACE: &str = "team";

pub(crate) fn namespace() -> Value {
    let metadata = json!({"name": NAMESPACE, "labels": {"sluice.dev/managed": "true"}});
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
}

pub fn node(name: &str, cpus: u32) -> Value {
    let resources = json!({"cpu": cpus.to_string(), "memory": "16Gi", "pods": "110"});
    json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
        "status": {"allocatable": resources, "conditions": [{"type": "Ready", "status": "True"}]},
    })
}

pub fn queue(name: &str, spec: &Value) -> Value {
    json!({"apiVersion": "sluice.dev/v1alpha1", "kind": "Queue", "metadata": {"name": name}, "spec": spec})
}

/// A pod that succeeds after `seconds`, or with none runs until it is stopped.
pub fn pod(name: &str, cpus: u32, seconds: Option<f64>) -> Value {
    let resources = json!({"requests": {"cpu": cpus.to_string()}});
    let mut pod = json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": name, "namespace": NAMESPACE, "labels": {}, "annotations": {}},
        "spec": {"restartPolicy": "Never", "containers": [{"name": "main", "image": "busybox", "resources": resources}]},
    });
    if let Some(seconds) = seconds {
        pod["metadata"]["annotations"][SECONDS] = seconds.to_string().into();
    }
    pod
}

/// A Job of `pods` such pods at once, with that pod's name, labels and annotations.
pub fn job(pod: &Value, pods: u32) -> Value {
    let meta = &pod["metadata"];
    let template = json!({"metadata": {"labels": meta["labels"], "annotations": meta["annotations"]}, "spec": pod["spec"]});
    json!({
        "apiVersion": "batch/v1", "kind": "Job", "metadata": meta,
        "spec": {"parallelism": pods, "completions": pods, "template": template},
    })
}

/// What a caller of the gRPC API submits. It takes its name from its manifest.
pub enum Submission {
    /// A Pod or a Job.
    One(Value),
    /// This many of one pod, which start together.
    Gang(Value, u32),
}

impl Submission {
    pub(crate) fn object(&self) -> &Value {
        let (Self::One(object) | Self::Gang(object, _)) = self;
        object
    }

    pub(crate) fn kind(&self) -> WorkloadKind {
        match self {
            Self::One(object) if object["kind"] == "Job" => WorkloadKind::Suspendable,
            Self::One(_) => WorkloadKind::Pod,
            Self::Gang(..) => WorkloadKind::Group,
        }
    }

    pub(crate) fn manifest(&self) -> Manifest {
        let (role, count) = match self {
            Self::One(_) => ("", 1),
            Self::Gang(_, count) => ("crew", *count),
        };
        Manifest {
            kind: internal::WorkloadKind::from(self.kind()).into(),
            parts: vec![ManifestPart {
                role: role.into(),
                count,
                json: self.object().to_string(),
            }],
        }
    }
}
