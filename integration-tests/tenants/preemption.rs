//! Who may take room from whom, and what the victim is told.

use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use serde_json::{Value, json};

use super::{
    assert_says, disruption, history, is_running, let_go, slow_to_stop, until_condition,
    until_terminating,
};
use crate::harness::{ReasonCode, Scope, State};

const CAN_BE_PREEMPTED: &str = "godel.bytedance.com/can-be-preempted";
const PROTECTION: &str = "godel.bytedance.com/protection-duration-from-preemption";

fn urgent(t: &Scope) -> Value {
    t.priority_class("urgent", 100, json!({}))
}

/// Makes a disruption budget that keeps one pod of `app`.
fn keep_one(t: &Scope, app: &str) {
    let budget = t.draft::<PodDisruptionBudget>(json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": { "name": "keep" },
        "spec": { "minAvailable": 1, "selector": { "matchLabels": { "app": app } } },
    }));
    t.apply(&budget.manifest()).ok();
}

async fn until_waiting(t: &Scope, name: &str) {
    let told = async || t.row(name).await?.reason_code;
    let code = t
        .eventually(&format!("{name} to have a reason"), told)
        .await;
    assert_ne!(code, ReasonCode::Preempting.as_str());
}

#[tokio::test]
async fn a_victim_is_told_keeps_its_retries_and_does_not_strike_back() {
    let t = Scope::shared().await;
    t.node("a").cpu("1").without_kubelet().create().await;
    let (ours, theirs) = (t.queue("a", json!({})).await, t.queue("b", json!({})).await);
    let old = t
        .job("old", 1)
        .key("queue", &theirs)
        .pod_spec(slow_to_stop());
    old.spec(json!({ "backoffLimit": 0 })).create().await;
    t.until_state("old", State::Running).await;
    let rush = t.pod("rush").key("queue", &ours).pod_spec(urgent(&t));
    rush.create().await;

    let victim = until_terminating(&t, "old-").await;
    assert_says(&disruption(&victim), "rush");
    assert_eq!(victim.metadata.deletion_grace_period_seconds, Some(300));
    t.until_reason("rush", ReasonCode::Preempting).await;
    assert_eq!(t.until_event("old", "rush").await.type_.unwrap(), "Warning");
    t.pod("bystander").key("queue", &theirs).create().await;
    until_waiting(&t, "bystander").await;
    let_go(&t, &victim).await;
    t.until_state("rush", State::Running).await;
    t.until_state("old", State::Dispatched).await;
    t.throughout(1.0, "the preemptor runs", async || {
        is_running(&t, "rush").await
    })
    .await;
    assert_says(&history(&t, "old").await, "rush");

    t.finish("rush", 0).await;
    assert_eq!(t.until_state("old", State::Running).await.attempt, 2);
    assert_eq!(
        t.jobs().get("old").await.unwrap().status.unwrap().failed,
        None
    );
}

#[tokio::test]
async fn a_protected_borrower_with_a_day_of_grace_gives_way_within_ten_minutes() {
    for is_deleted_already in [false, true] {
        let t = Scope::shared().await;
        t.node("a").cpu("1").without_kubelet().create().await;
        let guarantee = json!({ "guaranteed": { "cpu": 1 } });
        let owner = t.queue("owner", guarantee).await;
        let borrower = t.queue("borrower", json!({})).await;
        let squatter = t.pod("squatter").key("queue", &borrower);
        let squatter = squatter.pod_spec(json!({ "terminationGracePeriodSeconds": 86_400 }));
        squatter
            .annotation(CAN_BE_PREEMPTED, "false")
            .create()
            .await;
        t.until_state("squatter", State::Running).await;
        if is_deleted_already {
            t.pods()
                .delete("squatter", &Default::default())
                .await
                .unwrap();
        }

        t.pod("due").key("queue", &owner).create().await;
        let hurried = async || {
            let pod = t.pods().get("squatter").await.ok()?;
            (pod.metadata.deletion_grace_period_seconds? < 600).then_some(pod)
        };
        let victim = t.eventually("the grace period to be cut", hurried).await;
        assert!(victim.metadata.deletion_grace_period_seconds > Some(500));
        t.until_reason("due", ReasonCode::Preempting).await;
        let_go(&t, &victim).await;
        t.until_bound("due").await;
    }
}

#[tokio::test]
async fn an_owner_is_told_that_a_borrowers_budget_will_be_overridden() {
    let t = Scope::shared().await;
    t.node("a").cpu("1").create().await;
    let guarantee = json!({ "guaranteed": { "cpu": 1 } });
    let owner = t.queue("owner", guarantee).await;
    keep_one(&t, "kept");
    t.pod("budgeted").label("app", "kept").create().await;
    t.until_state("budgeted", State::Running).await;
    t.pod("due").key("queue", &owner).create().await;
    let told = async || {
        t.row("due")
            .await?
            .reason
            .filter(|it| it.contains("PodDisruptionBudget"))
    };
    assert_says(
        &t.eventually("the budget to be blamed", told).await,
        "preempted anyway at",
    );
    assert!(is_running(&t, "budgeted").await);
}

#[tokio::test]
async fn a_job_is_stopped_whole_but_a_group_loses_only_pods_above_its_minimum() {
    let t = Scope::shared().await;
    t.node("a").cpu("3").create().await;
    t.job("whole", 3).key("min-available", "1").create().await;
    t.until_pods("whole-", 3, "Running").await;
    t.pod("first").cpu("1").pod_spec(urgent(&t)).create().await;
    t.until_bound("first").await;
    assert_eq!(t.row("whole").await.unwrap().attempt, 2);
    t.delete_job("whole").await;
    t.finish("first", 0).await;

    for name in ["member-a", "member-b", "member-c"] {
        t.pod(name).group("crowd", 2).create().await;
    }
    t.until_pods("member-", 3, "Running").await;
    t.pod("second").pod_spec(urgent(&t)).create().await;
    t.until_bound("second").await;
    t.until_pods("member-", 2, "Running").await;
    assert!(is_running(&t, "crowd").await);
}

#[tokio::test]
async fn protected_work_is_spared_and_nobody_is_evicted_in_vain() {
    let t = Scope::shared().await;
    t.node("a").cpu("7").create().await;
    let safe = json!({ "metadata": { "annotations": { CAN_BE_PREEMPTED: "false" } } });
    let safe = t.priority_class("safe", 0, safe);
    keep_one(&t, "kept");
    let pods = [
        t.pod("own").annotation(CAN_BE_PREEMPTED, "false"),
        t.pod("class").pod_spec(safe.clone()),
        t.pod("young").annotation(PROTECTION, "3600"),
        t.pod("budgeted").label("app", "kept"),
        t.pod("gang-a").group("gang", 2),
        t.pod("gang-b")
            .group("gang", 2)
            .annotation(CAN_BE_PREEMPTED, "false"),
        t.pod("willing")
            .pod_spec(safe)
            .annotation(CAN_BE_PREEMPTED, "true"),
    ];
    for pod in pods {
        pod.create().await;
    }
    t.until_pods("", 7, "Running").await;

    let polite = t.priority_class("polite", 100, json!({ "preemptionPolicy": "Never" }));
    t.pod("too-large")
        .cpu("2")
        .pod_spec(urgent(&t))
        .create()
        .await;
    t.pod("polite").pod_spec(polite).create().await;
    for name in ["too-large", "polite"] {
        until_waiting(&t, name).await;
        t.until_pods("", 7, "Running").await;
        t.delete_pod(name).await;
    }
    assert!(is_running(&t, "willing").await);
    t.pod("fits").pod_spec(urgent(&t)).create().await;
    t.until_bound("fits").await;
    let victim = t.until_reason("willing", ReasonCode::Preempted).await;
    assert_eq!(victim.state, State::Failed.as_str());
}

#[tokio::test]
async fn potential_victims_narrow_the_choice_and_a_bad_value_gets_a_reason() {
    let t = Scope::shared().await;
    let victims = "godel.bytedance.com/potential-victims";
    t.node("a").cpu("2").create().await;
    for name in ["crawl", "index"] {
        let pod = t
            .pod(name)
            .label("godel.bytedance.com/application-name", name);
        pod.create().await;
        t.until_state(name, State::Running).await;
    }
    let picky = t.pod("picky").pod_spec(urgent(&t));
    picky.annotation(victims, "crawl").create().await;
    let told = t.until_reason("picky", ReasonCode::InvalidKey).await.reason;
    assert_says(&told.unwrap(), "must be a JSON list");
    let list = json!([{ "queue": "default", "application": "crawl" }]).to_string();
    t.patch_pod(
        "picky",
        json!({ "metadata": { "annotations": { victims: list } } }),
    )
    .await;
    t.until_bound("picky").await;
    t.until_reason("crawl", ReasonCode::Preempted).await;
    assert!(is_running(&t, "index").await);
}

#[tokio::test]
async fn without_a_webhook_a_job_of_ours_is_a_victim_and_another_schedulers_pod_is_not() {
    let t = Scope::unmanaged(Scope::shared().await.stack).await;
    let ours = json!({ "schedulerName": "sluice" });
    t.node("a").cpu("2").create().await;
    t.pod("foreign").create().await;
    t.until_bound("foreign").await;
    t.job("old", 1).pod_spec(ours.clone()).create().await;
    t.until_state("old", State::Running).await;
    t.pod("rush")
        .pod_spec(ours)
        .pod_spec(urgent(&t))
        .create()
        .await;
    t.until_bound("rush").await;
    assert_eq!(
        t.jobs().get("old").await.unwrap().spec.unwrap().suspend,
        Some(true)
    );
    t.until_pods("foreign", 1, "Running").await;
    t.finish("rush", 0).await;
    t.until_pods("old-", 1, "Running").await;
}

/// For a stack whose `queue.preemption_grace` is `seconds`, which is longer than the pod's own.
pub(super) async fn the_grace_period_is_overridden(t: &Scope, seconds: i64) {
    t.node("a").cpu("1").without_kubelet().create().await;
    let old = t.job("old", 1).spec(json!({ "backoffLimit": 0 }));
    old.create().await;
    t.until_state("old", State::Running).await;
    t.pod("rush").pod_spec(urgent(t)).create().await;
    let victim = until_terminating(t, "old-").await;
    assert_says(&disruption(&victim), "rush");
    until_condition(t, "old", "Suspended").await;
    let victim = until_terminating(t, "old-").await;
    assert_eq!(victim.metadata.deletion_grace_period_seconds, Some(seconds));
    let_go(t, &victim).await;
    t.until_bound("rush").await;
    t.finish("rush", 0).await;
    t.until_state("old", State::Running).await;
    assert_eq!(
        t.jobs().get("old").await.unwrap().status.unwrap().failed,
        None
    );
}
