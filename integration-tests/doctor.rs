//! The ways in and out of an installation, and `sluice doctor`.

mod checks;
mod way_in;
mod way_out;

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use crate::harness::{Draft, Scope};

fn apply(t: &Scope, api_version: &str, kind: &str, name: &str, mut object: Value) {
    object["apiVersion"] = api_version.into();
    object["kind"] = kind.into();
    object["metadata"]["name"] = name.into();
    t.apply(&object.to_string()).ok();
}

/// One replica of a pod.
fn deployment(t: &Scope, name: &str, labels: &Value, pod: &Draft<Pod>) {
    let template = json!({"metadata": {"labels": labels}, "spec": pod.build().spec});
    let mut spec = json!({"selector": {"matchLabels": labels}, "template": template});
    spec["template"]["spec"]["restartPolicy"] = "Always".into();
    let object = json!({"metadata": {"labels": labels}, "spec": spec});
    apply(t, "apps/v1", "Deployment", name, object);
}

/// A pod that the webhook gates, since its claim is bound only once the pod has a node.
fn pod_with_claim<'a>(t: &'a Scope, name: &str, provisioner: &str) -> Draft<'a, Pod> {
    let class = json!({"provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"});
    apply(t, "storage.k8s.io/v1", "StorageClass", name, class);
    let claim = json!({"spec": {
        "storageClassName": name,
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Gi"}},
    }});
    apply(t, "v1", "PersistentVolumeClaim", name, claim);
    let volume = json!({"name": "data", "persistentVolumeClaim": {"claimName": name}});
    t.pod(name).spec(json!({"volumes": [volume]}))
}
