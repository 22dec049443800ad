//! Gödel's keys and resources, against its real CRDs.

mod capacity;
mod movements;
mod places;
mod settings;

use std::{fs, process::Command};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::harness::{Draft, Output, ReasonCode, Scope, State, node_of, shared};

const SCHEDULING: &str = "scheduling.godel.kubewharf.io";
const KATALYST: &str = "node.katalyst.kubewharf.io";

fn key(name: &str) -> String {
    format!("godel.bytedance.com/{name}")
}

fn pod<'a>(t: &'a Scope, name: &str, keys: &[(&str, &str)]) -> Draft<'a, Pod> {
    let annotate =
        |pod: Draft<'a, Pod>, (name, value): &(&str, &str)| pod.annotation(&key(name), value);
    keys.iter().fold(t.pod(name), annotate)
}

async fn annotation(t: &Scope, pod: &str, name: &str) -> Option<String> {
    let pod = t.pods().get(pod).await.unwrap();
    pod.annotations().get(&key(name)).cloned()
}

/// One of `upstream/crds`, which other tests may be installing too. Absent if those files are.
pub(crate) async fn install_crd(t: &Scope, group: &str, plural: &str) -> Option<()> {
    let path = shared(&format!("upstream/crds/{group}_{plural}.yaml"))?;
    let crd = fs::read_to_string(&path).unwrap_or_else(|_| {
        let packed = path.with_extension("yaml.gz");
        Output::of(Command::new("gzip").arg("-dc").arg(packed)).ok()
    });
    let name = format!("{plural}.{group}");
    let wait = ["wait", "--for=condition=Established", "crd", &name];
    let is_served = async || t.apply(&crd).success && t.kubectl(&wait).success;
    t.eventually(&format!("{name} to be served"), is_served)
        .await;
    Some(())
}

fn get(t: &Scope, kind: &str, name: &str) -> Option<Value> {
    serde_json::from_str(&t.kubectl(&["get", kind, name, "-o", "json"]).stdout).ok()
}

fn create(t: &Scope, group: &str, kind: &str, name: &str, mut object: Value) {
    object["apiVersion"] = format!("{group}/v1alpha1").into();
    object["kind"] = kind.into();
    object["metadata"]["name"] = name.into();
    t.apply(&object.to_string()).ok();
}

fn set_status(t: &Scope, kind: &str, name: &str, status: Value) {
    let patch = json!({"status": status}).to_string();
    let how = ["--subresource=status", "--type=merge", "-p", &patch];
    t.kubectl(&[&["patch", kind, name], &how[..]].concat()).ok();
}
