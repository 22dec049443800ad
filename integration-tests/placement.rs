//! Hard constraints and preferences, through the running stack.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use crate::harness::{Launch, Scope, State, node_of, shared};

/// The namespace opts in only after its `present` pods exist, as they must stay where they are.
async fn try_case(t: &Scope, case: &Value) {
    let list = |key: &str| case[key].as_array().unwrap().iter();
    t.kubectl(&["label", "namespace", &t.namespace, "sluice.dev/managed-"])
        .ok();
    for node in list("nodes") {
        t.draft::<Node>(node.clone()).create().await;
    }
    for object in list("objects") {
        t.apply(&object.to_string()).ok();
    }
    for pod in list("present") {
        let name = t
            .draft::<Pod>(pod.clone())
            .create()
            .await
            .metadata
            .name
            .unwrap();
        let status = Patch::Merge(json!({ "status": pod["status"] }));
        t.pods()
            .patch_status(&name, &PatchParams::default(), &status)
            .await
            .unwrap();
    }
    t.opt_in();

    let name = t
        .draft::<Pod>(case["pod"].clone())
        .create()
        .await
        .metadata
        .name
        .unwrap();
    if let Some(node) = case["lands_on"].as_str() {
        assert_eq!(t.until_bound(&name).await, node);
        t.until_state(&name, State::Running).await;
    } else {
        let has_reason = async || t.row(&name).await.is_some_and(|row| row.reason.is_some());
        t.eventually(&format!("a reason in {}", t.namespace), has_reason)
            .await;
        assert_eq!(node_of(&t.pods().get(&name).await.unwrap()), None);
    }
}

#[tokio::test]
async fn every_recorded_case_agrees_with_kube_scheduler() {
    let Some(file) = shared("cases/placement.jsonl") else {
        return;
    };
    let stack = Launch::private().await.start();
    let cases = std::fs::read_to_string(file).unwrap();
    assert!(cases.lines().count() > 0);
    for line in cases.lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let t = Scope::named(stack.clone(), case["name"].as_str().unwrap()).await;
        try_case(&t, &case).await;
    }
}

#[tokio::test]
async fn anti_affinity_holds_within_a_gang() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    let term = json!({
        "labelSelector": { "matchLabels": { "job-name": "apart" } },
        "topologyKey": "kubernetes.io/hostname",
    });
    let rule = json!({ "requiredDuringSchedulingIgnoredDuringExecution": [term] });
    let apart = json!({ "affinity": { "podAntiAffinity": rule } });
    t.job("apart", 2).pod_spec(apart).create().await;
    t.eventually("a reason", async || t.row("apart").await?.reason)
        .await;
    assert!(t.pods_named("apart").await.is_empty());
    t.node("b").create().await;
    let pods = t.until_pods("apart", 2, "Running").await;
    assert_ne!(node_of(&pods[0]), node_of(&pods[1]));
}

#[tokio::test]
async fn rules_may_test_a_pods_completion_index() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    t.node("b").create().await;
    let term = json!({
        "labelSelector": { "matchLabels": { "batch.kubernetes.io/job-completion-index": "0" } },
        "topologyKey": "kubernetes.io/hostname",
    });
    let rule = json!({ "requiredDuringSchedulingIgnoredDuringExecution": [term] });
    let job = t
        .job("ranks", 3)
        .spec(json!({ "completionMode": "Indexed" }));
    job.pod_spec(json!({ "affinity": { "podAntiAffinity": rule } }))
        .create()
        .await;
    let pods = t.until_pods("ranks", 3, "Running").await;
    assert!(
        pods[1..]
            .iter()
            .all(|pod| node_of(pod) != node_of(&pods[0]))
    );
}

#[tokio::test]
async fn a_gang_is_spread_over_the_local_volumes_that_it_needs() {
    let t = Scope::shared().await;
    let class = &t.namespace;
    let object = |kind: &str, name: &str, spec| {
        json!({ "apiVersion": "v1", "kind": kind, "metadata": { "name": name }, "spec": spec })
            .to_string()
    };
    let storage = json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": { "name": class },
        "provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer",
    });
    t.apply(&storage.to_string()).ok();
    for name in ["m0", "m1"] {
        let (node, size) = (t.node(name).create().await, json!({ "storage": "1Gi" }));
        let host = json!({ "key": "kubernetes.io/hostname", "operator": "In", "values": [node] });
        let volume = json!({
            "storageClassName": class, "accessModes": ["ReadWriteOnce"], "capacity": size, "local": { "path": "/disk" },
            "nodeAffinity": { "required": { "nodeSelectorTerms": [{ "matchExpressions": [host] }] } },
        });
        t.apply(&object("PersistentVolume", &node, volume)).ok();
        let claim = json!({ "storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": { "requests": size } });
        t.apply(&object("PersistentVolumeClaim", name, claim)).ok();
        let volumes = json!([{ "name": "data", "persistentVolumeClaim": { "claimName": name } }]);
        t.pod(name)
            .group("disks", 2)
            .pod_spec(json!({ "volumes": volumes }))
            .create()
            .await;
    }
    assert_ne!(t.until_bound("m0").await, t.until_bound("m1").await);
}

/// Makes three replicas of a pod with more in its spec, on three empty nodes. The nodes have no
/// kubelet, so a pod with a grace period stays once it is deleted.
async fn deploy(t: &Scope, more: Value) {
    for name in ["a", "b", "c"] {
        t.node(name).without_kubelet().create().await;
    }
    let pod = t.pod("").cpu("100m").pod_spec(more);
    let pod = pod.pod_spec(json!({ "restartPolicy": "Always" })).build();
    let deployment = json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": { "name": "web" },
        "spec": {
            "replicas": 3, "selector": { "matchLabels": { "app": "web" } },
            "template": { "metadata": { "labels": { "app": "web" } }, "spec": pod.spec },
        },
    });
    t.apply(&deployment.to_string()).ok();
}

async fn three_bound(t: &Scope) -> Vec<Pod> {
    t.eventually("three replicas to be bound", async || {
        let mut pods = t.pods_named("web").await;
        pods.retain(|pod| node_of(pod).is_some() && pod.metadata.deletion_timestamp.is_none());
        (pods.len() == 3).then_some(pods)
    })
    .await
}

fn nodes_used(pods: &[Pod]) -> usize {
    pods.iter().map(node_of).collect::<BTreeSet<_>>().len()
}

fn rather_apart(label: &str, value: &str) -> Value {
    let term = json!({
        "labelSelector": { "matchLabels": { label: value } },
        "topologyKey": "kubernetes.io/hostname",
    });
    let terms = json!([{ "weight": 100, "podAffinityTerm": term }]);
    let rule = json!({ "preferredDuringSchedulingIgnoredDuringExecution": terms });
    json!({ "affinity": { "podAntiAffinity": rule } })
}

#[tokio::test]
async fn replicas_get_a_node_each_with_or_without_preferred_anti_affinity() {
    for more in [json!({}), rather_apart("app", "web")] {
        let t = Scope::shared().await;
        deploy(&t, more).await;
        assert_eq!(nodes_used(&three_bound(&t).await), 3);
    }
}

#[tokio::test]
async fn replicas_stay_apart_when_one_is_replaced() {
    for grace in [0, 600] {
        let t = Scope::shared().await;
        deploy(&t, json!({ "terminationGracePeriodSeconds": grace })).await;
        let pods = three_bound(&t).await;
        // Not the first node, which `pack` would choose anyway.
        let last = pods.iter().max_by_key(|pod| node_of(pod)).unwrap();
        t.delete_pod(last.metadata.name.as_ref().unwrap()).await;
        assert_eq!(nodes_used(&three_bound(&t).await), 3, "grace {grace}");
    }
}

#[tokio::test]
async fn preferred_anti_affinity_spreads_a_job_and_keeps_no_pod_waiting() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    t.node("b").create().await;
    let apart = rather_apart("job-name", "apart");
    t.job("apart", 3).pod_spec(apart).create().await;
    assert_eq!(nodes_used(&t.until_pods("apart", 3, "Running").await), 2);
}
