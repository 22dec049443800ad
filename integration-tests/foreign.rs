//! Other projects' resources, against their real CRDs.

mod autoscalers;
mod flux_jobs;
mod job_sets;
mod leader_worker_sets;
mod pod_groups;

use std::fs;

use k8s_openapi::api::core::v1::Pod;
use kube::core::Request;
use serde_json::{Value, json};

use crate::harness::{Draft, Launch, ReasonCode, Scope, Stack, State, node_of, shared};

fn upstream(path: &str) -> Option<String> {
    Some(fs::read_to_string(shared(&format!("upstream/{path}"))?).unwrap())
}

/// Other tests may be installing the same.
async fn install(t: &Scope, crd: &str, name: &str) {
    let wait = ["wait", "--for=condition=Established", "crd", name];
    let is_served = async || t.apply(crd).success && t.kubectl(&wait).success;
    t.eventually(&format!("{name} to be served"), is_served)
        .await;
}

async fn get(t: &Scope, api_version: &str, plural: &str, name: &str) -> Option<Value> {
    let path = format!("/apis/{api_version}/namespaces/{}/{plural}", t.namespace);
    let request = Request::new(path).get(name, &Default::default()).ok()?;
    t.client.request(request).await.ok()
}

async fn with_room(cpus: &str) -> Scope {
    let t = Scope::shared().await;
    t.node("a").cpu(cpus).create().await;
    t
}

/// For a floor, which is counted against every node of the pool.
async fn alone_with_room(cpus: &str) -> Scope {
    let t = Scope::private().await;
    t.node("a").cpu(cpus).create().await;
    t
}

async fn is_unbound(t: &Scope, prefix: &str) -> bool {
    let pods = t.pods_named(prefix).await;
    pods.iter().all(|pod| node_of(pod).is_none())
}

async fn finish_all(t: &Scope, prefix: &str, count: usize) {
    for pod in t.until_pods(prefix, count, "Running").await {
        t.finish(&pod.metadata.name.unwrap(), 0).await;
    }
}
