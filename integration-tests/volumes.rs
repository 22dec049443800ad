//! Volume and device claims: pods that Sluice binds, and pods that it pins for kube-scheduler to bind.

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::harness::{ReasonCode, Scope, State, node_of};

const ONE_NODE: &str = "ReadWriteOnce";
const ONE_POD: &str = "ReadWriteOncePod";
const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";
/// Nothing provisions for it, so a pod pinned for one of its volumes is never bound.
const ABSENT_PROVISIONER: &str = "absent.example.com";

fn create(t: &Scope, api_version: &str, kind: &str, name: &str, mut object: Value) {
    object["apiVersion"] = api_version.into();
    object["kind"] = kind.into();
    object["metadata"]["name"] = name.into();
    t.apply(&object.to_string()).ok();
}

/// Makes the class of this test's claims wait for their pods. Without it they bind at once.
fn class(t: &Scope, provisioner: &str) {
    let class = json!({"provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"});
    create(t, "storage.k8s.io/v1", "StorageClass", &t.namespace, class);
}

/// On one node, or on any.
fn volume(t: &Scope, name: &str, mode: &str, node: Option<&str>) {
    let affinity = node.map(|node| {
        let test = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node]});
        json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [test]}]}})
    });
    let name = format!("{}-{name}", t.namespace);
    let spec = json!({
        "storageClassName": t.namespace,
        "capacity": {"storage": "1Gi"},
        "accessModes": [mode],
        "csi": {"driver": driver(t), "volumeHandle": name},
        "nodeAffinity": affinity,
    });
    create(t, "v1", "PersistentVolume", &name, json!({"spec": spec}));
}

fn driver(t: &Scope) -> String {
    format!("{}.example.com", t.namespace)
}

fn claim_spec(t: &Scope, mode: &str) -> Value {
    let size = json!({"requests": {"storage": "1Gi"}});
    json!({"storageClassName": t.namespace, "accessModes": [mode], "resources": size})
}

fn claim(t: &Scope, name: &str, mode: &str) {
    let claim = json!({"spec": claim_spec(t, mode)});
    create(t, "v1", "PersistentVolumeClaim", name, claim);
}

async fn bound_claim(t: &Scope, name: &str, mode: &str) {
    claim(t, name, mode);
    let claims = t.api::<PersistentVolumeClaim>();
    t.eventually("the claim to be bound", async || {
        let claim = claims.get(name).await.unwrap();
        (claim.annotations()).contains_key("pv.kubernetes.io/bind-completed")
    })
    .await;
}

fn mounting(claim: &str) -> Value {
    json!({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": claim}}]})
}

fn ephemeral(t: &Scope) -> Value {
    let template = json!({"volumeClaimTemplate": {"spec": claim_spec(t, ONE_NODE)}});
    json!({"volumes": [{"name": "v", "ephemeral": template}]})
}

fn scheduler_of(pod: &Pod) -> &str {
    pod.spec
        .as_ref()
        .unwrap()
        .scheduler_name
        .as_deref()
        .unwrap()
}

fn pin_of(pod: &Pod) -> Option<&str> {
    let pin = pod.annotations().get("sluice.dev/pin")?;
    (!pin.is_empty()).then_some(pin)
}

/// The node that a pod with this prefix is pinned to, other than `except`.
async fn until_pinned(t: &Scope, prefix: &str, except: &str) -> String {
    t.eventually(&format!("a pod {prefix}* to be pinned"), async || {
        let pods = t.pods_named(prefix).await;
        let pin = pods.iter().filter_map(pin_of).find(|pin| *pin != except);
        pin.map(str::to_owned)
    })
    .await
}

async fn taint(t: &Scope, node: &str) {
    let taints = json!([{"key": "example.com/broken", "effect": "NoSchedule"}]);
    t.patch_node(node, json!({"spec": {"taints": taints}}))
        .await;
}

#[tokio::test]
async fn a_pod_waits_for_the_node_of_its_bound_volume() {
    let t = Scope::shared().await;
    t.node("free").create().await;
    let home = t.node("home").create().await;
    volume(&t, "disk", ONE_NODE, Some(&home));
    bound_claim(&t, "data", ONE_NODE).await;
    let first = t.pod("first").cpu("4").pod_spec(mounting("data"));
    assert_eq!(scheduler_of(&first.create().await), "sluice");
    assert_eq!(t.until_bound("first").await, home);

    t.pod("second").pod_spec(mounting("data")).create().await;
    t.until_reason("second", ReasonCode::Resources).await;
    t.finish("first", 0).await;
    assert_eq!(t.until_bound("second").await, home);
}

#[tokio::test]
async fn a_job_names_its_missing_claim_and_starts_once_that_is_bound() {
    let t = Scope::shared().await;
    t.node("other").create().await;
    let home = t.node("home").create().await;
    t.job("train", 2).pod_spec(mounting("data")).create().await;
    let told = t.until_event("train", "PersistentVolumeClaim data does not exist");
    assert_eq!(told.await.reason.as_deref(), Some("ClaimNotReady"));
    assert_eq!(t.row("train").await.unwrap().state, "new");
    assert_eq!(t.pods_named("train").await, []);

    volume(&t, "disk", ONE_NODE, Some(&home));
    claim(&t, "data", ONE_NODE);
    for pod in t.until_pods("train", 2, "Running").await {
        assert_eq!(node_of(&pod), Some(&*home));
    }
}

#[tokio::test]
async fn a_single_pod_claim_is_used_by_one_pod_at_a_time() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    t.node("b").create().await;
    volume(&t, "disk", ONE_POD, None);
    bound_claim(&t, "data", ONE_POD).await;
    t.pod("first").pod_spec(mounting("data")).create().await;
    t.until_bound("first").await;
    t.pod("second").pod_spec(mounting("data")).create().await;
    t.until_reason("second", ReasonCode::PodConstraints).await;
    t.finish("first", 0).await;
    t.until_bound("second").await;
}

#[tokio::test]
async fn a_node_attaches_no_more_volumes_than_its_driver_allows() {
    let t = Scope::shared().await;
    let node = t.node("a").create().await;
    let limit = json!({"name": driver(&t), "nodeID": node, "allocatable": {"count": 1}});
    let limits = json!({"spec": {"drivers": [limit]}});
    create(&t, "storage.k8s.io/v1", "CSINode", &node, limits);
    for name in ["first", "second"] {
        volume(&t, name, ONE_NODE, None);
        bound_claim(&t, name, ONE_NODE).await;
    }
    t.pod("first").pod_spec(mounting("first")).create().await;
    t.until_bound("first").await;
    t.pod("second").pod_spec(mounting("second")).create().await;
    t.until_reason("second", ReasonCode::Resources).await;
    t.finish("first", 0).await;
    t.until_bound("second").await;
}

#[tokio::test]
async fn a_pod_with_an_unbound_claim_waits_gated_and_is_then_bound_by_kube_scheduler() {
    let t = Scope::shared().await;
    let home = t.node("home").create().await;
    t.pod("hog").cpu("4").create().await;
    t.until_bound("hog").await;
    t.node("diskless").create().await;
    class(&t, NO_PROVISIONER);
    volume(&t, "disk", ONE_NODE, Some(&home));
    claim(&t, "data", ONE_NODE);
    t.pod("user").pod_spec(mounting("data")).create().await;
    t.until_reason("user", ReasonCode::Resources).await;
    let waiting = t.pods().get("user").await.unwrap();
    assert_eq!(waiting.spec.unwrap().scheduling_gates.unwrap().len(), 1);

    t.finish("hog", 0).await;
    let job = t.until_state("user", State::Running).await;
    let pod = t.pods().get("user").await.unwrap();
    assert_eq!(scheduler_of(&pod), "default-scheduler");
    assert_eq!((pin_of(&pod), node_of(&pod)), (Some(&*home), Some(&*home)));
    assert_eq!((job.attempt, t.assignments(&job).await.len()), (1, 1));
    t.finish("user", 0).await;
    t.until_slots(0).await;
}

#[tokio::test]
async fn a_gang_with_ephemeral_volumes_goes_where_the_disks_are() {
    let t = Scope::shared().await;
    class(&t, NO_PROVISIONER);
    t.node("a").create().await;
    let mut homes = Vec::new();
    for name in ["b", "c"] {
        let node = t.node(name).create().await;
        volume(&t, name, ONE_NODE, Some(&node));
        homes.push(node);
    }
    t.job("train", 2)
        .cpu("3")
        .pod_spec(ephemeral(&t))
        .create()
        .await;
    let pods = t.until_pods("train", 2, "Running").await;
    let mut nodes: Vec<_> = pods.iter().filter_map(node_of).collect();
    nodes.sort_unstable();
    assert_eq!(nodes, homes);
    t.until_state("train", State::Running).await;
    t.until_slots(2).await;
}

#[tokio::test]
async fn a_pod_with_a_device_claim_is_pinned_to_the_node_with_the_device() {
    const API: &str = "resource.k8s.io/v1";
    let t = Scope::shared().await;
    t.node("a").create().await;
    let equipped = t.node("b").create().await;
    t.node("c").create().await;
    let ours = json!({"cel": {"expression": format!("device.driver == '{}'", driver(&t))}});
    let class = json!({"spec": {"selectors": [ours]}});
    create(&t, API, "DeviceClass", &t.namespace, class);
    let slice = json!({"spec": {
        "driver": driver(&t),
        "nodeName": equipped,
        "pool": {"name": equipped, "generation": 1, "resourceSliceCount": 1},
        "devices": [{"name": "gpu-0"}],
    }});
    create(&t, API, "ResourceSlice", &equipped, slice);
    let request = json!({"name": "gpu", "exactly": {"deviceClassName": t.namespace}});
    let template = json!({"spec": {"spec": {"devices": {"requests": [request]}}}});
    create(&t, API, "ResourceClaimTemplate", "gpu", template);

    let claims = json!({"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "gpu"}]});
    t.pod("user").pod_spec(claims).create().await;
    let job = t.until_state("user", State::Running).await;
    let pod = t.pods().get("user").await.unwrap();
    assert_eq!(scheduler_of(&pod), "default-scheduler");
    assert_eq!(
        (pin_of(&pod), node_of(&pod)),
        (Some(&*equipped), Some(&*equipped))
    );
    assert_eq!(job.attempt, 1);
    let allocated = "jsonpath={.items[*].status.allocation.devices.results[*].device}";
    assert_eq!(
        t.kubectl(&["get", "resourceclaims", "-o", allocated]).ok(),
        "gpu-0"
    );
}

#[tokio::test]
async fn a_pod_pinned_to_a_node_that_is_then_tainted_fails_with_the_reason() {
    let t = Scope::shared().await;
    let node = t.node("a").create().await;
    class(&t, ABSENT_PROVISIONER);
    t.pod("stuck").pod_spec(ephemeral(&t)).create().await;
    assert_eq!(until_pinned(&t, "stuck", "").await, node);
    taint(&t, &node).await;
    let job = t.until_state("stuck", State::Failed).await;
    assert_eq!(job.reason_code.as_deref(), Some("NodeLost"));
    assert!(job.reason.unwrap().contains("example.com/broken"));
    t.until_slots(0).await;
    assert_eq!(t.pods_named("stuck").await, []);
}

#[tokio::test]
async fn a_job_pinned_to_a_node_that_is_then_tainted_is_placed_again() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    t.node("b").create().await;
    class(&t, ABSENT_PROVISIONER);
    t.job("train", 1).pod_spec(ephemeral(&t)).create().await;
    let first = until_pinned(&t, "train", "").await;
    taint(&t, &first).await;
    let second = until_pinned(&t, "train", &first).await;
    let job = t.row("train").await.unwrap();
    assert_eq!((job.state.as_str(), job.attempt), ("assumed", 2));
    let held = t.assignments(&job).await.into_iter();
    let held: Vec<_> = held
        .map(|slot| (slot.node, slot.released_at.is_none()))
        .collect();
    assert_eq!(held, [(first, false), (second, true)]);
    t.until_event("train", "example.com/broken").await;
    t.delete_job("train").await;
    t.until_slots(0).await;
}
