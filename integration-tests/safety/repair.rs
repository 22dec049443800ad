//! What becomes of work that loses a node, and of a node on which work fails.

use kube::ResourceExt;
use serde_json::json;

use crate::harness::{Launch, ReasonCode, Scope, State, assert_says, node_of};

async fn cordon(t: &Scope, node: &str, is_cordoned: bool) {
    let patch = json!({ "spec": { "unschedulable": is_cordoned } });
    t.patch_node(node, patch).await;
    let sql = "select cordoned from dashboard.nodes where name = $1";
    let is_seen = async || {
        let query = sqlx::query_scalar(sql).bind(node);
        query.fetch_optional(&t.database).await.unwrap() == Some(is_cordoned)
    };
    t.eventually("the queue to see the cordon", is_seen).await;
}

/// Drains the node of a Job's first pod, and returns that node.
async fn drain_one(t: &Scope, job: &str) -> String {
    let pod = t.until_pods(job, 2, "Running").await.remove(0);
    let node = node_of(&pod).unwrap().to_owned();
    cordon(t, &node, true).await;
    t.delete_pod(&pod.name_any()).await;
    node
}

#[tokio::test]
async fn a_displaced_pod_goes_ahead_of_another_queues_work() {
    let t = Scope::shared().await;
    let (ours, theirs) = (
        t.queue("ours", json!({})).await,
        t.queue("theirs", json!({})).await,
    );
    for node in ["a", "b"] {
        t.node(node).create().await;
    }
    t.job("pair", 2).cpu("4").key("queue", &ours).create().await;
    t.until_state("pair", State::Running).await;
    t.pod("other").cpu("4").key("queue", &theirs).create().await;
    t.until_reason("other", ReasonCode::Resources).await;
    let node = drain_one(&t, "pair").await;
    t.until_slots(1).await;
    cordon(&t, &node, false).await;
    t.until_pods("pair", 2, "Running").await;
    assert_eq!(t.row("other").await.unwrap().state, "dispatched");
}

#[tokio::test]
async fn a_broken_gang_goes_back_whole_and_starts_in_another_rack() {
    let launch = Launch::private().await;
    let t = Scope::on(launch.config("[queue]\nrepair_timeout = \"2s\"\n").start()).await;
    for (node, rack) in [("a1", "a"), ("a2", "a"), ("b1", "b"), ("b2", "b")] {
        t.node(node).label("rack", rack).create().await;
    }
    let gang = t.job("pair", 2).cpu("4").key("topology-required", "rack");
    // The drain costs one retry, and the move must cost none.
    gang.spec(json!({ "backoffLimit": 1 })).create().await;
    let drained = drain_one(&t, "pair").await;
    let rack = |node: &str| node[..node.len() - 1].to_owned();
    let has_moved = async || {
        let pods = t.pods_named("pair").await;
        let nodes = pods.iter().filter_map(node_of);
        nodes.filter(|node| rack(node) != rack(&drained)).count() == 2
    };
    t.eventually("both pods to be in the other rack", has_moved)
        .await;
    let row = t.until_state("pair", State::Running).await;
    let steps = t.transitions(&row).await;
    let reasons: Vec<_> = steps.into_iter().filter_map(|it| it.reason).collect();
    assert_says(
        &reasons.join("\n"),
        "BrokenGang: it had only 1 of the 2 pods",
    );
    let status = t.jobs().get("pair").await.unwrap().status.unwrap();
    assert!(status.failed <= Some(1), "{status:?}");
}

#[tokio::test]
async fn a_retry_avoids_its_node_and_a_node_where_three_jobs_fail_is_used_last() {
    let t = Scope::shared().await;
    // `pack` prefers the smaller node.
    let bad = t.node("bad").cpu("2").create().await;
    let good = t.node("good").cpu("3").create().await;
    let sql = "select count(*) from sluice.nodes where name in ($1, $2) and (avoided_until is null or name = $2)";
    let in_favour = async || {
        let query = sqlx::query_scalar::<_, i64>(sql).bind(&bad).bind(&good);
        query.fetch_one(&t.database).await.unwrap()
    };
    t.eventually("both nodes", async || in_favour().await == 2)
        .await;

    t.job("retried", 1).create().await;
    let first = t.until_pods("retried", 1, "Running").await.remove(0);
    assert_eq!(node_of(&first), Some(&*bad));
    t.finish(&first.name_any(), 1).await;
    let second = t.until_pods("retried", 1, "Running").await.remove(0);
    assert_eq!(node_of(&second), Some(&*good));
    t.finish(&second.name_any(), 0).await;
    t.until_slots(0).await;

    for name in ["second", "third"] {
        t.pod(name).create().await;
        assert_eq!(t.until_bound(name).await, bad);
        t.finish(name, 1).await;
        t.until_state(name, State::Failed).await;
    }
    t.eventually("the node to be avoided", async || in_favour().await == 1)
        .await;
    for (name, node) in [("p0", &good), ("p1", &good), ("p2", &good), ("p3", &bad)] {
        t.pod(name).create().await;
        assert_eq!(t.until_bound(name).await, *node);
    }
}
