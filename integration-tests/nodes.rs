//! The graph follows the cluster, and work survives the loss of a node.

use kube::{ResourceExt, api::DeleteParams};
use serde_json::json;

use crate::harness::{ReasonCode, Scope, State, node_of};

/// Waits until the job's reason contains `text`.
pub(crate) async fn until_told(t: &Scope, job: &str, text: &str) {
    t.eventually(&format!("{job}'s reason to say {text:?}"), async || {
        let reason = t.row(job).await.and_then(|row| row.reason);
        reason.is_some_and(|reason| reason.contains(text))
    })
    .await;
}

#[tokio::test]
async fn other_schedulers_pods_count_until_they_end() {
    let t = Scope::shared().await;
    let node = t.node("a").create().await;
    let other = Scope::unmanaged(t.stack.clone()).await;
    let unfenced = "scheduler.alpha.kubernetes.io/node-selector-";
    other
        .kubectl(&["annotate", "namespace", &other.namespace, unfenced])
        .ok();
    let here = json!({ "nodeName": node, "nodeSelector": null });
    other.pod("foreign").cpu("3").pod_spec(here).create().await;
    t.pod("ours").cpu("2").create().await;
    t.until_reason("ours", ReasonCode::Resources).await;
    other.finish("foreign", 0).await;
    t.until_bound("ours").await;
    assert!(other.rows().await.is_empty());
}

#[tokio::test]
async fn a_removed_nodes_slot_is_placed_again_while_its_job_runs_on() {
    let t = Scope::shared().await;
    let doomed = t.node("a").cpu("2").create().await;
    t.node("b").cpu("1").create().await;
    let here = json!({ "nodeSelector": { "kubernetes.io/hostname": doomed } });
    t.pod("bare").pod_spec(here).create().await;
    t.until_bound("bare").await;
    t.job("train", 2).create().await;
    t.until_pods("train", 2, "Running").await;

    t.nodes()
        .delete(&doomed, &DeleteParams::default())
        .await
        .unwrap();
    assert_eq!(
        t.until_reason("bare", ReasonCode::NodeLost).await.state,
        "failed"
    );
    t.until_slots(1).await;
    let spare = t.node("c").create().await;
    t.eventually("a replacement on the new node", async || {
        let pods = t.pods_named("train").await;
        pods.iter().any(|pod| node_of(pod) == Some(&spare))
    })
    .await;
    let job = t.until_state("train", State::Running).await;
    assert_eq!((job.attempt, t.assignments(&job).await.len()), (1, 3));
}

#[tokio::test]
async fn a_dead_kubelets_slot_is_freed_though_its_pod_stays_terminating() {
    let t = Scope::shared().await;
    let dead = t.node("a").without_kubelet().create().await;
    let slow = json!({ "terminationGracePeriodSeconds": 600 });
    t.job("train", 1).pod_spec(slow).create().await;
    t.until_state("train", State::Running).await;
    let stuck = t.pods_named("train").await[0].name_any();
    let spare = t.node("b").create().await;
    t.set_ready(&dead, false).await;
    t.delete_pod(&stuck).await;

    let replacement = t.until_pods("train", 1, "Running").await;
    assert_eq!(node_of(&replacement[0]), Some(&*spare));
    t.until_slots(1).await;
    assert!(t.pods().get(&stuck).await.is_ok());
}
