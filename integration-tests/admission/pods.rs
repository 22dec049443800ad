//! Every pod is claimed, and stays so.

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::{assert_says, dry_run, get, replicated, submit};
use crate::harness::{ReasonCode, Scope, node_of};

fn scheduler_of(pod: &Pod) -> &str {
    let spec = pod.spec.as_ref().unwrap();
    spec.scheduler_name.as_deref().unwrap()
}

fn mounting(claim: &str) -> Value {
    json!({ "volumes": [{ "name": "data", "persistentVolumeClaim": { "claimName": claim } }] })
}

fn claim_spec() -> Value {
    json!({ "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": "1Gi" } } })
}

#[tokio::test]
async fn the_pods_of_every_kind_of_owner_are_queued() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    let generated = json!({ "metadata": { "name": null, "generateName": "generated-" } });
    t.pod("").with(generated).create().await;
    for kind in ["Deployment", "ReplicaSet", "StatefulSet"] {
        submit(&t, &["create"], &replicated(&t, kind)).ok();
    }
    let pods = t.until_pods("", 4, "Running").await;
    assert_eq!(
        pods.iter().map(scheduler_of).collect::<Vec<_>>(),
        ["sluice"; 4]
    );
    t.until_slots(4).await;
}

#[tokio::test]
async fn nothing_that_a_user_writes_skips_the_queue() {
    let t = Scope::shared().await;
    let node = t.node("a").cpu("8").create().await;
    let daemons = submit(&t, &["create", "-ojson"], &{
        let mut idle = replicated(&t, "DaemonSet");
        // It selects the forged pod, so as not to disown it, and wants it on no node.
        idle["spec"]["template"]["spec"]["nodeSelector"]["absent"] = json!("true");
        idle
    });
    let daemons: Value = serde_json::from_str(&daemons.ok()).unwrap();
    let owner = json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "controller": true,
        "name": "daemonset", "uid": daemons["metadata"]["uid"],
    });
    let on_node = json!({ "nodeName": node });
    let owned = t.pod("owned").pod_spec(on_node.clone());
    let owned = owned.with(json!({ "metadata": { "ownerReferences": [owner] } }));
    let owned = dry_run(&t, &owned.manifest());
    assert_eq!(owned["spec"]["schedulerName"], "sluice");
    assert_eq!(owned["spec"].get("nodeName"), None);

    let mirror = t.pod("mirror").pod_spec(on_node.clone());
    let mirror = mirror.annotation("kubernetes.io/config.mirror", "x");
    // Once claimed it has no node, which the API server demands of a mirror.
    assert_says(&t.apply(&mirror.manifest()).err(), "must set spec.nodeName");

    let tricks = [
        t.pod("scheduler")
            .pod_spec(json!({ "schedulerName": "other" })),
        t.pod("node").pod_spec(on_node),
        t.pod("label").label("sluice.dev/managed", "false"),
        t.pod("pin").key("pin", &node),
    ];
    for trick in tricks {
        let pod = trick.key("hold", "true").create().await;
        assert_eq!((scheduler_of(&pod), node_of(&pod)), ("sluice", None));
        let name = pod.metadata.name.unwrap();
        t.until_reason(&name, ReasonCode::Held).await;
    }
    let pods = t.pods_named("").await;
    assert_eq!(pods.iter().map(node_of).collect::<Vec<_>>(), [None; 4]);
}

#[tokio::test]
async fn a_pod_that_names_a_node_is_queued_for_that_node() {
    let t = Scope::shared().await;
    let nodes = [t.node("a").create().await, t.node("b").create().await];
    for node in nodes {
        t.pod(&node)
            .pod_spec(json!({ "nodeName": node }))
            .create()
            .await;
        assert_eq!(t.until_bound(&node).await, node);
    }
    t.until_slots(2).await;
}

#[tokio::test]
async fn administrators_daemon_sets_and_unmanaged_namespaces_are_left_alone() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    submit(&t, &["create"], &replicated(&t, "DaemonSet")).ok();
    let daemons = t.until_pods("daemonset-", 1, "Running").await;
    assert_eq!(scheduler_of(&daemons[0]), "default-scheduler");
    assert_eq!(t.rows().await, []);

    let other = Scope::unmanaged(t.stack.clone()).await;
    let pod = other.pod("p").key("duration", "soon").create().await;
    assert_eq!(scheduler_of(&pod), "default-scheduler");
}

#[tokio::test]
async fn a_tenants_daemon_set_is_queued_and_limited_even_if_it_names_a_node() {
    let t = Scope::shared().await;
    let node = t.node("a").create().await;
    let queue = t.queue("team", json!({ "limit": { "cpu": 1 } })).await;
    t.kubectl(&[
        "create",
        "rolebinding",
        "tenant",
        "--clusterrole=admin",
        "--user=tenant",
    ])
    .ok();
    let mut daemons = replicated(&t, "DaemonSet");
    let template = &mut daemons["spec"]["template"];
    template["metadata"]["annotations"] = json!({ "sluice.dev/queue": queue });
    template["spec"]["nodeName"] = json!(node);
    t.pod("first").key("queue", &queue).create().await;
    t.until_bound("first").await;
    let create = async || {
        submit(&t, &["create", "--as=tenant"], &daemons)
            .stderr
            .is_empty()
    };
    t.eventually("the tenant's right to apply", create).await;

    let waiting = t.until_pods("daemonset-", 1, "Pending").await.remove(0);
    assert_eq!(
        (scheduler_of(&waiting), node_of(&waiting)),
        ("sluice", None)
    );
    let name = waiting.metadata.name.unwrap();
    t.until_reason(&name, ReasonCode::Quota).await;
    t.finish("first", 0).await;
    assert_eq!(t.until_bound(&name).await, node);

    let undo = r#"{"spec": {"template": {"spec": {"schedulerName": "default-scheduler"}}}}"#;
    t.kubectl(&["patch", "--as=tenant", "daemonset/daemonset", "-p", undo])
        .ok();
    let template = &get(&t, "daemonset/daemonset")["spec"]["template"];
    assert_eq!(template["spec"]["schedulerName"], "sluice");
}

#[tokio::test]
async fn only_pods_that_need_the_default_scheduler_are_gated() {
    let t = Scope::shared().await;
    let claim = |name| {
        let metadata = json!({ "name": name });
        json!({ "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": claim_spec() })
    };
    let (mut bound, mut unbound) = (claim("bound"), claim("unbound"));
    bound["spec"]["volumeName"] = json!(t.namespace);
    bound["metadata"]["annotations"] = json!({ "pv.kubernetes.io/bind-completed": "yes" });
    unbound["spec"]["storageClassName"] = json!("absent");
    submit(&t, &["create"], &format!("{bound}{unbound}")).ok();

    let ephemeral = json!({ "volumeClaimTemplate": { "spec": claim_spec() } });
    let device = json!({ "resourceClaims": [{ "name": "gpu", "resourceClaimName": "gpu" }] });
    for (spec, is_gated) in [
        (mounting("bound"), false),
        (mounting("unbound"), true),
        (mounting("missing"), true),
        (
            json!({ "volumes": [{ "name": "data", "ephemeral": ephemeral }] }),
            true,
        ),
        (device, true),
    ] {
        let pod = dry_run(&t, &t.pod("p").pod_spec(spec.clone()).manifest());
        let seen = json!([
            pod["spec"]["schedulerName"],
            pod["spec"]["schedulingGates"],
            pod["metadata"]["annotations"]["sluice.dev/pin"],
        ]);
        let expected = match is_gated {
            true => json!(["default-scheduler", [{ "name": "sluice.dev/queue" }], ""]),
            false => json!(["sluice", null, null]),
        };
        assert_eq!(seen, expected, "{spec}");
    }
}

#[tokio::test]
async fn a_user_cannot_ungate_pin_or_regroup_a_pod() {
    let t = Scope::shared().await;
    let theirs = json!({ "schedulingGates": [{ "name": "example.com/theirs" }] });
    let pod = t.pod("p").pod_spec(mounting("missing")).pod_spec(theirs);
    pod.group("g", 2).create().await;
    let patch =
        |patch: Value| t.kubectl(&["patch", "pod/p", "--type=merge", "-p", &patch.to_string()]);
    let annotate = |change| t.kubectl(&["annotate", "--overwrite", "pod/p", change]);

    let lifted = patch(json!({ "spec": { "schedulingGates": null } }));
    assert_says(&lifted.err(), "only Sluice may lift the gate");
    assert_says(&annotate("sluice.dev/pin=a").err(), "remove sluice.dev/pin");
    assert_says(&annotate("sluice.dev/pin-").err(), "remove sluice.dev/pin");
    assert_says(
        &annotate("sluice.dev/group=h").err(),
        "group cannot be added, changed",
    );

    let ours = json!([{ "name": "sluice.dev/queue" }]);
    patch(json!({ "spec": { "schedulingGates": ours } })).ok();
    assert_eq!(get(&t, "pod/p")["spec"]["schedulingGates"], ours);
}

#[tokio::test]
async fn a_bound_pod_cannot_shed_its_charge_by_becoming_best_effort() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    t.pod("steady").create().await;
    t.until_bound("steady").await;
    let key = "godel.bytedance.com/pod-resource-type=best-effort";
    assert!(
        t.kubectl(&["annotate", "pod", "steady", key])
            .err()
            .contains("a bound pod keeps")
    );
    t.kubectl(&["annotate", "pod", "steady", "note=fine"]).ok();
}
