//! What an operator can do, through the CLI and so through the API.

use serde_json::{Value, json};

use super::{assert_says, control, history, is_running, recorded};
use crate::harness::{ReasonCode, Scope, State};

async fn actions(t: &Scope, target: &str) -> Vec<String> {
    let recorded = recorded(t, target).await.into_iter();
    recorded.map(|(_, action, _)| action).collect()
}

/// Waits until the leader has every earlier control, reservation and change to a Queue. It reads
/// them all together, and a new Queue, unlike a changed one, has no status until it has.
async fn until_heard(t: &Scope, unused_name: &str) {
    t.queue(unused_name, json!({})).await;
}

#[tokio::test]
async fn a_held_job_frees_its_room_and_is_queued_again_when_released() {
    let t = Scope::shared().await;
    t.node("a").cpu("2").create().await;
    t.job("work", 2)
        .spec(json!({ "backoffLimit": 0 }))
        .create()
        .await;
    let id = t.until_state("work", State::Running).await.id;
    t.pod("next").create().await;
    for _ in 0..2 {
        assert_eq!(control(&t, &["hold", "work"]).ok(), "job/work held\n");
    }
    t.until_bound("next").await;
    t.until_reason("work", ReasonCode::Held).await;
    assert_eq!(
        t.jobs().get("work").await.unwrap().spec.unwrap().suspend,
        Some(true)
    );

    t.sluice(&["release", &id.to_string()]).ok();
    t.until_state("work", State::Dispatched).await;
    t.finish("next", 0).await;
    let attempt = t.until_state("work", State::Running).await.attempt;
    control(&t, &["requeue", "work"]).ok();
    t.eventually("it to run again", async || {
        t.row("work").await.unwrap().attempt > attempt && is_running(&t, "work").await
    })
    .await;
    assert_says(&history(&t, "work").await, "Requeued: by ");
    assert_eq!(actions(&t, "work").await, ["hold", "release", "requeue"]);
}

#[tokio::test]
async fn a_new_priority_reorders_the_queue_and_an_extension_moves_the_limit() {
    let t = Scope::shared().await;
    let polite = t.priority_class("polite", 0, json!({ "preemptionPolicy": "Never" }));
    for name in ["early", "late"] {
        let pod = t.pod(name).key("duration", "1s").pod_spec(polite.clone());
        pod.create().await;
        t.until_state(name, State::Dispatched).await;
    }
    control(&t, &["prioritize", "early", "--to", "-5"]).ok();
    control(&t, &["extend", "late", "--by", "1h"]).ok();
    until_heard(&t, "extended").await;
    t.node("a").cpu("1").create().await;
    t.until_state("late", State::Running).await;
    control(&t, &["extend", "late", "--to", "2h"]).ok();
    t.throughout(2.0, "it outlives its own limit", async || {
        is_running(&t, "late").await
    })
    .await;
    assert_eq!(t.row("early").await.unwrap().priority, -5);
    let shown = control(&t, &["get", "job", "late", "-o", "json"]).ok();
    assert_eq!(
        serde_json::from_str::<Value>(&shown).unwrap()["time_limit"],
        "02:00:00"
    );
    assert_eq!(recorded(&t, "late").await[1].2, "from 1h 1s to 2h");
    assert_says(
        &control(&t, &["extend", "late", "--to", "1h"]).err(),
        "give a longer one",
    );
}

#[tokio::test]
async fn an_impossible_control_is_refused_with_the_fix() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    t.pod("bare").create().await;
    t.pod("done").seconds(0.1).create().await;
    t.job("waits", 1).key("hold", "true").create().await;
    t.until_state("bare", State::Running).await;
    t.until_state("done", State::Succeeded).await;
    t.until_reason("waits", ReasonCode::Held).await;
    for (args, told) in [
        (&["hold", "bare"][..], "cancel it instead"),
        (&["requeue", "bare"], "cancel it instead"),
        (&["requeue", "waits"], "in the queue already"),
        (&["hold", "done"], "submit it again"),
        (&["extend", "bare", "--by", "1h"], "has no time limit"),
        (&["extend", "bare", "--by", "1:30"], "must be a duration"),
        (
            &["release", "nobody", "waits"],
            "no job is named \"nobody\"",
        ),
    ] {
        assert_says(&control(&t, args).err(), told);
    }
    t.until_state("waits", State::Running).await;
    assert!(recorded(&t, "bare").await.is_empty());
}

#[tokio::test]
async fn a_pause_covers_the_queues_below_and_outlasts_an_apply() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    let top = t.queue("top", json!({})).await;
    let team = t.queue("team", json!({ "parent": top })).await;
    t.pod("before").key("queue", &team).create().await;
    t.until_state("before", State::Running).await;
    t.sluice(&["pause", &top]).ok();
    t.queue("top", json!({ "weight": 2 })).await;
    until_heard(&t, "weighted").await;
    t.pod("after").key("queue", &team).create().await;
    t.until_reason("after", ReasonCode::QueuePaused).await;
    assert!(is_running(&t, "before").await);
    t.sluice(&["resume", &top]).ok();
    t.until_bound("after").await;
    assert_eq!(actions(&t, &top).await, ["pause", "resume"]);

    t.queue("top", json!({ "paused": true })).await;
    until_heard(&t, "paused").await;
    assert_says(&t.sluice(&["resume", &top]).err(), "spec.paused");
    assert_says(&t.sluice(&["pause", "nonesuch"]).err(), "no queue is named");
}

#[tokio::test]
async fn backfill_drains_towards_maintenance() {
    let t = Scope::shared().await;
    let (node, name) = (t.node("a").create().await, &t.namespace);
    let reserve = [
        "reserve",
        name,
        "--nodes",
        &node,
        "--start",
        "+1h",
        "--duration",
        "2h",
    ];
    t.sluice(&reserve).ok();
    assert_says(&t.sluice(&reserve).err(), "choose another name");
    assert_says(&t.sluice(&["get", "reservations"]).ok(), &node);
    t.pod("long").key("duration", "2h").create().await;
    t.pod("endless").create().await;
    t.pod("short").key("duration", "10m").create().await;
    t.until_bound("short").await;
    for name in ["long", "endless"] {
        t.until_reason(name, ReasonCode::Reserved).await;
    }
    t.sluice(&["unreserve", name]).ok();
    t.until_pods("", 3, "Running").await;
    assert_eq!(actions(&t, name).await, ["reserve", "unreserve"]);
    assert_says(
        &t.sluice(&["get", "reservation", name]).err(),
        "no reservation",
    );
}

#[tokio::test]
async fn nodes_that_are_reserved_for_a_queue_take_only_its_jobs() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    let (name, selector) = (&t.namespace, format!("test in ({}),!spare", t.namespace));
    let team = t.queue("team", json!({})).await;
    let reserve = |more: &[&str]| t.sluice(&[&["reserve", name], more].concat());
    for (args, told) in [
        (
            &["-l", "a b", "--end", "+1h"][..],
            "must be a label selector",
        ),
        (
            &["-l", &selector, "--end", "2020-01-01T00:00:00Z"],
            "must be in the future",
        ),
        (
            &["-l", &selector, "--start", "+2h", "--end", "+1h"],
            "after start_time",
        ),
        (
            &["-l", &selector, "--end", "+1h", "--queue", "nonesuch"],
            "no queue is named",
        ),
    ] {
        assert_says(&reserve(args).err(), told);
    }
    reserve(&["-l", &selector, "--end", "+1h", "--queue", &team]).ok();
    until_heard(&t, "reserved").await;
    t.pod("outsider").create().await;
    t.until_reason("outsider", ReasonCode::Reserved).await;
    t.pod("insider").key("queue", &team).create().await;
    t.until_bound("insider").await;
    assert!(!is_running(&t, "outsider").await);
}
