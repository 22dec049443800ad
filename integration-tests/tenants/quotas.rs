//! The Queue resource, and what it allows.

use serde_json::{Value, json};

use super::{
    assert_says, control, is_running, let_go, slow_to_stop, until_idle, until_terminating,
};
use crate::harness::{ReasonCode, Scope, State};

#[tokio::test]
async fn a_bad_queue_is_refused_with_the_field_and_the_fix() {
    let t = Scope::shared().await;
    let narrow =
        json!({ "label": "gpu", "value": "a", "guaranteed": { "cpu": 2 }, "limit": { "cpu": 1 } });
    for (spec, told) in [
        (json!({ "weight": 0 }), "spec.weight"),
        (json!({ "parent": t.queue_name("bad") }), "its own parent"),
        (json!({ "limit": { "cpu": "lots" } }), "must be a quantity"),
        (json!({ "maxDuration": "1:30" }), "must be a duration"),
        (
            json!({ "guaranteed": { "cpu": 3 }, "limit": { "cpu": "2500m" } }),
            "more than its limit",
        ),
        (json!({ "nodeQuotas": [narrow] }), "more than its limit"),
    ] {
        assert_says(&t.apply_queue("bad", &spec).err(), told);
    }
    for form in [
        "5400",
        "90m",
        "1h30m",
        "1h 30m",
        "1.5h",
        "01:30:00",
        "2-00:00:00",
    ] {
        t.apply_queue("good", &json!({ "maxDuration": form })).ok();
    }
}

#[tokio::test]
async fn a_queue_that_cannot_be_read_says_so_and_stalls_no_other() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    let bad = t.queue("bad", json!({ "maxDuration": "4000d" })).await;
    let good = t.queue("good", json!({})).await;
    let shown = t.kubectl(&["get", "queue", &bad]).ok();
    assert_says(&shown, "spec.maxDuration: must be a duration");
    t.pod("stuck").key("queue", &bad).create().await;
    t.pod("free").key("queue", &good).create().await;
    t.until_reason("stuck", ReasonCode::QueueInvalid).await;
    t.until_bound("free").await;
}

#[tokio::test]
async fn a_parents_limit_binds_its_children_and_shows_in_every_listing() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    let top = t.queue("top", json!({ "limit": { "cpu": 2 } })).await;
    let spec = json!({ "parent": top, "weight": 3, "guaranteed": { "cpu": "1" } });
    let team = t.queue("team", spec).await;
    for name in ["a", "b"] {
        t.pod(name).key("queue", &team).create().await;
        t.until_bound(name).await;
    }
    t.pod("c").key("queue", &team).create().await;
    let reason = t.until_reason("c", ReasonCode::Quota).await.reason;
    assert_says(&reason.unwrap(), &top);
    t.pod("huge").cpu("3").key("queue", &team).create().await;
    t.until_reason("huge", ReasonCode::OverLimit).await;

    let busy = |it: &Value| it["status"]["waiting"] == 2 && it["status"]["running"] == 2;
    let status = &t.until_queue(&top, "to count its child's", busy).await["status"];
    assert_eq!(status["usage"]["cpu"], "2");
    t.until_queue(&team, "to count its own", busy).await;
    for table in [
        t.kubectl(&["get", "queue", &team]),
        t.sluice(&["get", "queue", &team]),
    ] {
        let table = table.ok();
        let cells = table.split_whitespace().filter(|cell| *cell != "-");
        let expected = format!(
            "NAME PARENT WEIGHT GUARANTEED LIMIT USAGE WAITING RUNNING PROBLEM \
             {team} {top} 3 cpu=1 cpu=2,pods=2 2 2"
        );
        assert_eq!(cells.collect::<Vec<_>>().join(" "), expected);
    }
    let all: Value =
        serde_json::from_str(&t.sluice(&["get", "queues", "-o", "json"]).ok()).unwrap();
    assert_eq!(all["items"][0]["name"], "default");
    t.finish("a", 0).await;
    t.until_bound("c").await;
}

#[tokio::test]
async fn a_quota_can_be_narrowed_to_nodes_with_a_label() {
    let t = Scope::shared().await;
    let fast = t.node("fast").label("model", "fast").create().await;
    let narrow = json!({ "label": "model", "value": "fast", "limit": { "cpu": 1 } });
    let team = t.queue("team", json!({ "nodeQuotas": [narrow] })).await;
    t.pod("first").key("queue", &team).create().await;
    assert_eq!(t.until_bound("first").await, fast);
    t.pod("second").key("queue", &team).create().await;
    t.until_reason("second", ReasonCode::Quota).await;
    let slow = t.node("slow").create().await;
    assert_eq!(t.until_bound("second").await, slow);
    let counted = |it: &Value| {
        let mut entries = it["status"]["nodeUsage"].as_array().into_iter().flatten();
        entries.any(|it| it["value"] == "fast" && it["usage"]["cpu"] == "1")
    };
    t.until_queue(&team, "to show that usage", counted).await;
}

#[tokio::test]
async fn an_unknown_forbidden_or_circular_queue_is_named_and_can_be_mended() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    let closed = t.queue("closed", json!({ "namespaces": ["other"] })).await;
    let yin = t
        .queue("yin", json!({ "parent": t.queue_name("yang") }))
        .await;
    t.queue("yang", json!({ "parent": yin })).await;
    let cases = [
        ("missing", t.queue_name("missing"), ReasonCode::UnknownQueue),
        ("closed", closed, ReasonCode::QueueForbidden),
        ("yin", yin.clone(), ReasonCode::UnknownQueue),
    ];
    for (name, queue, code) in &cases {
        t.pod(name).key("queue", queue).create().await;
        t.until_reason(name, *code).await;
        t.until_event(name, queue).await;
    }
    let circular = |it: &Value| it["status"]["problem"].to_string().contains("cycle");
    t.until_queue(&yin, "to report the cycle", circular).await;
    for (name, ..) in cases {
        t.queue(name, json!({ "namespaces": [t.namespace] })).await;
        t.until_bound(name).await;
    }
}

#[tokio::test]
async fn shrinking_or_deleting_a_queue_loses_no_job() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    let team = t.queue("team", json!({ "limit": { "cpu": 2 } })).await;
    t.pod("runs").cpu("2").key("queue", &team).create().await;
    t.until_state("runs", State::Running).await;
    t.pod("waits").key("queue", &team).create().await;
    let id = t.until_reason("waits", ReasonCode::Quota).await.id;
    t.queue("team", json!({ "limit": { "cpu": 1 } })).await;
    t.kubectl(&["delete", "queue", &team]).ok();
    t.until_reason("waits", ReasonCode::UnknownQueue).await;
    assert!(is_running(&t, "runs").await);
    t.queue("team", json!({})).await;
    assert_eq!(t.until_state("waits", State::Running).await.id, id);
}

#[tokio::test]
async fn a_queues_durations_limit_its_jobs() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    let spec = json!({ "defaultDuration": 1, "maxDuration": "1h" });
    let team = t.queue("team", spec).await;
    t.pod("silent").key("queue", &team).create().await;
    let long = t.pod("long").key("queue", &team).key("duration", "2h");
    long.create().await;
    t.until_reason("silent", ReasonCode::TimeLimit).await;
    t.until_reason("long", ReasonCode::OverLimit).await;
}

#[tokio::test]
async fn a_job_that_went_back_is_charged_only_until_its_last_pod_goes() {
    let t = Scope::shared().await;
    let node = t.node("a").without_kubelet().create().await;
    let team = t.queue("team", json!({ "limit": { "cpu": 1 } })).await;
    let job = t.job("work", 1).key("queue", &team);
    job.pod_spec(slow_to_stop()).create().await;
    t.until_state("work", State::Running).await;
    t.kubectl(&["cordon", &node]).ok();
    control(&t, &["requeue", "work"]).ok();
    let pod = until_terminating(&t, "work-").await;
    let charged = |it: &Value| it["status"]["usage"]["cpu"] == "1" && it["status"]["waiting"] == 1;
    t.until_queue(&team, "to be charged still", charged).await;
    let_go(&t, &pod).await;
    until_idle(&t, &team).await;
    assert_eq!(t.until_state("work", State::Dispatched).await.attempt, 2);
}

#[tokio::test]
async fn a_dead_kubelet_gives_its_quota_back() {
    let t = Scope::shared().await;
    let dead = t.node("a").without_kubelet().create().await;
    let team = t.queue("team", json!({ "limit": { "cpu": 1 } })).await;
    let job = t.job("work", 1).key("queue", &team);
    job.pod_spec(slow_to_stop()).create().await;
    t.until_state("work", State::Running).await;
    t.node("b").create().await;
    t.set_ready(&dead, false).await;
    t.kubectl(&["delete", "pods", "--all", "--wait=false"]).ok();
    let stuck = until_terminating(&t, "work-").await;
    t.until_pods("work-", 1, "Running").await;
    assert_eq!(
        until_terminating(&t, "work-").await.metadata.uid,
        stuck.metadata.uid
    );
    let once = |it: &Value| it["status"]["usage"]["cpu"] == "1";
    t.until_queue(&team, "to be charged once", once).await;
}

#[tokio::test]
async fn a_namespace_that_a_queue_lists_cannot_go_round_its_limit() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    let top = t.queue("top", json!({})).await;
    let spec = json!({ "parent": top, "namespaces": [t.namespace], "limit": { "cpu": 1 } });
    let speech = t.queue("speech", spec).await;
    for (name, queue) in [("parent", top.as_str()), ("undeclared", "default")] {
        let pod = || t.pod(name).key("queue", queue);
        let refusal = t.try_submit(t.submission(pod().manifest())).await;
        assert_eq!(refusal.unwrap_err().code(), tonic::Code::FailedPrecondition);
        pod().create().await;
        t.until_reason(name, ReasonCode::QueueForbidden).await;
    }

    t.pod("applied").create().await;
    t.until_bound("applied").await;
    assert_eq!(t.row("applied").await.unwrap().queue, speech);
    let answer = t.try_submit(t.submission(t.pod("sent").manifest())).await;
    assert_eq!(answer.unwrap().job.unwrap().queue, speech);
    assert_eq!(
        t.until_reason("sent", ReasonCode::Quota).await.queue,
        speech
    );
    t.finish("applied", 0).await;
    t.until_bound("sent").await;
}
