//! Opting in a namespace that has work already.

use kube::{ResourceExt, api::ListParams};
use serde_json::{Value, json};

use super::deployment;
use crate::harness::{JobRow, ReasonCode, Scope, Stack, State, node_of};

/// All that Sluice could change, of every pod and Job.
async fn everything(t: &Scope) -> Vec<Value> {
    let all = ListParams::default();
    let pods = t.pods().list(&all).await.unwrap().into_iter();
    let jobs = t.jobs().list(&all).await.unwrap().into_iter();
    let pods = pods.map(|it| json!([it.uid(), it.annotations(), it.finalizers(), it.spec]));
    let jobs = jobs.map(|it| json!([it.uid(), it.annotations(), it.finalizers(), it.spec]));
    pods.chain(jobs).collect()
}

#[tokio::test]
async fn a_namespace_is_untouched_until_it_opts_in_and_its_pods_run_on_after() {
    let t = Scope::unmanaged(Stack::shared()).await;
    t.node("a").create().await;
    t.pod("bare").create().await;
    let in_turns = t.job("batch", 1).spec(json!({"completions": 2}));
    in_turns.create().await;
    deployment(&t, "web", &json!({"app": "web"}), &t.pod("web"));
    let running = t.until_pods("", 3, "Running").await;
    t.job("large", 1).cpu("8").create().await;
    t.until_pods("large", 1, "Pending").await;
    let paused = t.job("paused", 1).spec(json!({"suspend": true}));
    paused.create().await;
    let before = everything(&t).await;
    assert!(!json!(before).to_string().contains("sluice"), "{before:#?}");
    assert_eq!(t.rows().await, []);

    t.opt_in();
    t.eventually("new pods to be claimed", async || {
        let trial = [
            "run",
            "trial",
            "--image=busybox",
            "--dry-run=server",
            "-o=json",
        ];
        t.kubectl(&trial)
            .ok()
            .contains(r#""schedulerName": "sluice""#)
    })
    .await;
    // Three of the node's four CPUs are taken by pods that Sluice did not place.
    t.pod("two").cpu("2").create().await;
    t.until_reason("two", ReasonCode::Resources).await;
    t.pod("one").create().await;
    t.until_state("one", State::Running).await;
    assert_eq!(node_of(&t.pods().get("two").await.unwrap()), None);
    let after = everything(&t).await;
    assert!(before.iter().all(|it| after.contains(it)), "{after:#?}");
    t.delete_pod("two").await;

    // An old Job's next pod queues, and the Job finishes.
    let first = running.iter().find(|it| it.name_any().starts_with("batch"));
    t.finish(&first.unwrap().name_any(), 0).await;
    let second = t.until_pods("batch", 1, "Running").await.remove(0);
    t.finish(&second.name_any(), 0).await;
    let is_done = |row: &JobRow| row.kind == "Job" && row.state == State::Succeeded.as_str();
    let done = async || t.rows().await.into_iter().find(is_done);
    let batch = t.eventually("the old Job to succeed", done).await;
    assert_eq!(batch.name, "batch", "it is listed under its own name");
    // Kubernetes says that a Job has met its criteria before it counts the last pod.
    let counted = async || {
        let status = t.jobs().get("batch").await.unwrap().status;
        status.filter(|it| it.succeeded == Some(2))
    };
    let status = t.eventually("both pods to be counted", counted).await;
    assert_eq!(status.failed, None);

    // The pod that was pending is still kube-scheduler's, and the paused Job its user's.
    let roomy = t.node("b").cpu("9").create().await;
    let large = t.until_pods("large", 1, "Running").await.remove(0);
    assert_eq!(node_of(&large), Some(&*roomy));
    assert!(t.row("large").await.is_none());
    assert!(t.pods_named("paused").await.is_empty());
    t.patch_job("paused", json!({"spec": {"suspend": false}}))
        .await;
    t.until_state("paused", State::Running).await;
}
