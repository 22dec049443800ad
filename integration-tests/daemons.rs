//! Room for the pods that kube-scheduler places.

use serde_json::{Value, json};

use crate::harness::{ReasonCode, Scope, node_of};

/// One CPU on each of this test's nodes. An administrator makes it, so it is kube-scheduler's.
fn add_daemon_set(t: &Scope, spec: Value) {
    let pod = t.pod("").pod_spec(json!({ "restartPolicy": "Always" }));
    let labels = json!({ "app": "daemon" });
    let template =
        json!({ "metadata": { "labels": labels }, "spec": pod.pod_spec(spec).build().spec });
    let set = json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": { "name": "daemon" },
        "spec": { "selector": { "matchLabels": labels }, "template": template },
    });
    t.apply(&set.to_string()).ok();
}

async fn add_backlog(t: &Scope, pods: usize) {
    for number in 0..pods {
        t.pod(&format!("work-{number}")).create().await;
    }
}

/// How many of the backlog's pods exist, and how many of those are bound.
async fn backlog(t: &Scope) -> (usize, usize) {
    let pods = t.pods_named("work-").await;
    (pods.len(), pods.iter().filter_map(node_of).count())
}

async fn until_running(t: &Scope, daemons: usize, work: usize) {
    t.until_pods("daemon-", daemons, "Running").await;
    let has_started = async || backlog(t).await.1 == work;
    t.eventually("the backlog to fill the rest", has_started)
        .await;
}

#[tokio::test]
async fn new_nodes_keep_room_for_their_daemons_and_so_does_a_rolling_update() {
    let t = Scope::shared().await;
    add_daemon_set(&t, json!({}));
    add_backlog(&t, 10).await;
    t.until_reason("work-9", ReasonCode::Unsatisfiable).await;
    for name in ["a", "b"] {
        t.node(name).create().await;
    }
    until_running(&t, 2, 6).await;

    t.kubectl(&["rollout", "restart", "daemonset/daemon"]).ok();
    t.kubectl(&["rollout", "status", "daemonset/daemon", "--timeout=90s"])
        .ok();
    until_running(&t, 2, 6).await;
    assert_eq!(backlog(&t).await, (10, 6));
}

#[tokio::test]
async fn the_room_that_kube_scheduler_frees_for_a_critical_daemon_goes_to_it() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    add_backlog(&t, 8).await;
    let is_full = async || backlog(&t).await == (8, 4);
    t.eventually("the node to fill", is_full).await;
    add_daemon_set(&t, t.priority_class("critical", 1_000_000, json!({})));
    until_running(&t, 1, 3).await;
    let is_settled = async || backlog(&t).await == (7, 3);
    t.throughout(1.0, "only one pod to make way", is_settled)
        .await;
}
