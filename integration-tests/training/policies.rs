//! Restart policies, run policies, and what happens when Sluice stops a gang.

use super::*;
use crate::harness::ReasonCode;

#[tokio::test]
async fn always_and_on_failure_replace_a_failed_pod_in_its_slot() {
    let t = with_room("4").await;
    for (name, policy) in [("a", "Always"), ("b", "OnFailure")] {
        start(&t, name, policy, json!({})).await;
        let pod = format!("{name}-worker-0");
        until_replaced(&t, &pod, t.finish(&pod, 1)).await;
        let spec = t.pods().get(&pod).await.unwrap().spec.unwrap();
        assert_eq!(spec.restart_policy.unwrap(), policy);
        until(&t, name, "Running").await;
        t.until_event(name, "exited with code 1").await;
    }
    assert_eq!(t.rows().await.len(), 2);
}

#[tokio::test]
async fn exit_code_retries_signals_up_to_the_limit_and_nothing_else() {
    let t = with_room("4").await;
    let mut job = pytorch("killed", 0, "ExitCode", json!({"backoffLimit": 2}));
    job["metadata"]["annotations"] =
        json!({"sluice.dev/simulate-seconds": "0.5", "sluice.dev/simulate-exit-code": "137"});
    submit(&t, job).await;
    start(&t, "broken", "ExitCode", json!({"backoffLimit": 2})).await;
    t.finish("broken-worker-0", 1).await;
    assert!(
        until(&t, "broken", "Failed")
            .await
            .starts_with("pod broken-worker-0 failed")
    );

    assert!(
        until(&t, "killed", "Failed")
            .await
            .contains("backoffLimit of 2")
    );
    let rows = t.rows().await;
    assert_eq!(rows.iter().filter(|row| row.name == "killed").count(), 3);
}

#[tokio::test]
async fn restarts_in_place_count_towards_the_backoff_limit() {
    let t = with_room("4").await;
    start(&t, "j", "OnFailure", json!({"backoffLimit": 2})).await;
    let patch =
        r#"[{"op": "replace", "path": "/status/containerStatuses/0/restartCount", "value": 2}]"#;
    t.kubectl(&[
        "patch",
        "pod/j-worker-0",
        "--subresource=status",
        "--type=json",
        "-p",
        patch,
    ])
    .ok();
    assert!(until(&t, "j", "Failed").await.contains("restarted 2 times"));
    until_left(&t, "j", &[]).await;
}

#[tokio::test]
async fn a_master_that_outlives_its_failed_job_stays_charged_and_limited() {
    let t = with_room("4").await;
    let mut job = pytorch("j", 1, "Never", json!({}));
    job["metadata"]["annotations"] = json!({"sluice.dev/duration": "1h"});
    submit(&t, job).await;
    t.until_pods("j", 2, "Running").await;
    t.finish("j-worker-0", 1).await;
    assert!(
        until(&t, "j", "Failed")
            .await
            .starts_with("pod j-worker-0 failed")
    );
    t.until_slots(1).await;
    t.until_pods("j", 1, "Running").await;
    t.use_up_time_limit("j").await;
    t.until_reason("j", ReasonCode::TimeLimit).await;
    t.until_pods("j", 0, "Running").await;
    t.until_slots(0).await;
}

#[tokio::test]
async fn finished_jobs_are_cleaned_as_they_ask() {
    let t = with_room("8").await;
    for (name, policy, left) in [
        ("none", json!({}), &["master-0", "worker-0"][..]),
        (
            "running",
            json!({"cleanPodPolicy": "Running"}),
            &["master-0"],
        ),
        ("all", json!({"cleanPodPolicy": "All"}), &[]),
    ] {
        start(&t, name, "Never", policy).await;
        t.finish(&format!("{name}-master-0"), 0).await;
        until(&t, name, "Succeeded").await;
        until_left(&t, name, left).await;
    }
    start(&t, "ttl", "Never", json!({"ttlSecondsAfterFinished": 2})).await;
    t.finish("ttl-master-0", 0).await;
    let is_gone = async || jobs(&t, PYTORCH).get_opt("ttl").await.unwrap().is_none();
    t.eventually("the job to be deleted", is_gone).await;
}

#[tokio::test]
async fn suspension_frees_the_room_and_a_deadline_ends_the_job() {
    let t = with_room("4").await;
    let set = async |policy| amend(&t, "j", json!({"spec": {"runPolicy": policy}})).await;
    start(&t, "j", "Never", json!({"backoffLimit": 0})).await;
    set(json!({"suspend": true})).await;
    let (_, status) = until_kind(&t, PYTORCH, "j", "Suspended").await;
    assert!(status["startTime"].is_null());
    until_left(&t, "j", &[]).await;
    t.until_slots(0).await;
    set(json!({"suspend": false})).await;
    until(&t, "j", "Running").await;
    set(json!({"activeDeadlineSeconds": 3})).await;
    assert!(
        until(&t, "j", "Failed")
            .await
            .contains("activeDeadlineSeconds")
    );
    until_left(&t, "j", &[]).await;
}

#[tokio::test]
async fn a_gang_that_is_out_of_time_is_not_recreated() {
    let t = with_room("4").await;
    let queue = t.queue("brief", json!({"defaultDuration": "8s"})).await;
    let policy = json!({"schedulingPolicy": {"queue": queue}});
    submit(&t, pytorch("queues", 1, "OnFailure", policy)).await;
    let mut own = pytorch("own", 1, "OnFailure", json!({}));
    own["metadata"]["labels"] = json!({"sluice.dev/duration": "8s"});
    submit(&t, own).await;
    for name in ["own", "queues"] {
        assert!(until(&t, name, "Failed").await.contains("time limit"));
        until_left(&t, name, &[]).await;
        t.until_reason(name, ReasonCode::TimeLimit).await;
    }
    assert_eq!(t.rows().await.len(), 2);
}

#[tokio::test]
async fn a_preempted_gang_runs_again_without_spending_retries() {
    let t = with_room("2").await;
    let class = t.priority_class("high", 1000, json!({}))["priorityClassName"].take();
    start(&t, "low", "Never", json!({"backoffLimit": 0})).await;
    let policy = json!({"cleanPodPolicy": "All", "schedulingPolicy": {"priorityClass": class}});
    start(&t, "high", "Never", policy).await;
    until(&t, "low", "Restarting").await;
    t.finish("high-master-0", 0).await;
    t.until_pods("low", 2, "Running").await;
    until(&t, "low", "Running").await;
}

#[tokio::test]
async fn a_success_is_recorded_though_its_workers_are_cleaned_away() {
    let t = with_room("4").await;
    start(&t, "done", "Never", json!({ "cleanPodPolicy": "Running" })).await;
    t.finish("done-master-0", 0).await;
    t.until_state("done", State::Succeeded).await;
}

#[tokio::test]
async fn a_failed_dependency_fails_the_job() {
    let t = with_room("4").await;
    t.pod("prepare").seconds(0.1).exit_code(1).create().await;
    t.until_state("prepare", State::Failed).await;
    let mut job = pytorch("late", 1, "Never", json!({}));
    job["metadata"]["annotations"] = json!({ "sluice.dev/after": "prepare" });
    submit(&t, job).await;
    assert!(until(&t, "late", "Failed").await.contains("prepare"));
}
