//! `spec.suspend` and its two owners.

use serde_json::{Value, json};

use super::{assert_says, cron_job, get, submit};
use crate::harness::{ReasonCode, Scope, State};

const MARK: &str = "sluice.dev/suspension";

#[track_caller]
fn assert_switch(job: &Value, suspend: bool, mark: Option<&str>) {
    let marked = job["metadata"]["annotations"][MARK].as_str();
    assert_eq!((job["spec"]["suspend"] == true, marked), (suspend, mark));
}

#[tokio::test]
async fn applying_a_waiting_job_again_changes_nothing() {
    let t = Scope::shared().await;
    let ways = [
        ("client", &["apply"][..]),
        ("server", &["apply", "--server-side"]),
    ];
    for (name, apply) in ways {
        let manifest = t.job(name, 2).spec(json!({ "suspend": false })).manifest();
        let object = format!("job/{name}");
        submit(&t, apply, &manifest).ok();
        let place = t.until_reason(name, ReasonCode::Unsatisfiable).await;

        submit(&t, apply, &manifest).ok();
        let mut stored = get(&t, &object);
        assert_switch(&stored, true, Some("queue"));

        stored["spec"]["suspend"] = json!(false);
        stored["metadata"] = json!({ "name": name, "labels": stored["metadata"]["labels"] });
        submit(&t, &["replace"], &stored).ok();
        let stored = get(&t, &object);
        assert_switch(&stored, true, Some("queue"));
        assert_eq!(stored["metadata"]["generation"], 1);

        let row = t.row(name).await.unwrap();
        assert_eq!((row.id, row.submitted_at), (place.id, place.submitted_at));
    }
    assert_eq!(t.pods_named("").await, []);

    t.node("a").create().await;
    for (name, apply) in ways {
        t.until_state(name, State::Running).await;
        let manifest = t.job(name, 2).spec(json!({ "suspend": false })).manifest();
        submit(&t, apply, &manifest).ok();
        assert_switch(&get(&t, &format!("job/{name}")), false, Some("released"));
    }
}

#[tokio::test]
async fn a_user_cannot_release_a_job_or_move_it_into_a_group() {
    let t = Scope::shared().await;
    let forged = t.job("j", 1).annotation(MARK, "released").create().await;
    assert_switch(&json!(forged), true, Some("queue"));
    let release = json!({
        "metadata": { "annotations": { MARK: "released" } },
        "spec": { "suspend": false },
    });
    assert_switch(&json!(t.patch_job("j", release).await), true, Some("queue"));

    let grouped = t.kubectl(&[
        "label",
        "job/j",
        "sluice.dev/group=g",
        "sluice.dev/group-size=1",
    ]);
    assert_says(&grouped.err(), "sluice.dev/group cannot be added");
}

#[tokio::test]
async fn a_job_that_its_user_resumes_joins_the_queue() {
    let t = Scope::shared().await;
    let job = t
        .job("j", 1)
        .spec(json!({ "suspend": true }))
        .create()
        .await;
    assert_switch(&json!(job), true, Some("user"));
    let suspend = async |on| json!(t.patch_job("j", json!({ "spec": { "suspend": on } })).await);
    assert_switch(&suspend(false).await, true, Some("queue"));

    t.node("a").create().await;
    t.until_state("j", State::Running).await;
    assert_switch(&suspend(true).await, true, Some("user"));
}

#[tokio::test]
async fn a_cron_jobs_job_is_suspended_and_a_groups_is_not() {
    let t = Scope::shared().await;
    submit(&t, &["create"], &cron_job(&t)).ok();
    t.kubectl(&["create", "job", "tick", "--from=cronjob/cronjob"])
        .ok();
    assert_switch(&get(&t, "job/tick"), true, Some("queue"));

    let member = t.job("member", 1).group("g", 2).create().await;
    assert_switch(&json!(member), false, None);
    let pods = t.until_pods("member-", 1, "Pending").await;
    assert_eq!(json!(pods[0])["spec"]["schedulerName"], "sluice");
}
