//! Kuscia's joint reservations, against its real CRDs. Each party is a namespace with its own node.

mod rig;

use serde_json::{Value, json};

use self::rig::{
    Group, condition, none_is_bound, parties, party, pod, set_phase, stay_unbound, task, until_task,
};
use crate::{
    harness::{Launch, ReasonCode, Scope, Stack},
    nodes::until_told,
};

const API_VERSION: &str = "kuscia.secretflow/v1alpha1";
const LINK: &str = "kuscia.secretflow/task-resource";
/// Seconds that no test outlasts. A test shortens a wait once it has seen what comes before.
const LONG: u32 = 3600;

#[tokio::test]
async fn no_party_binds_until_all_hold_through_a_lost_node_and_a_killed_controller() {
    let Some([alice, bob]) = parties(Launch::private().await.start(), ["2", "500m"]).await else {
        return;
    };
    pod(&alice, "a-0").create().await;
    pod(&alice, "a-1").create().await;
    let both = [party(&alice, &["a-0", "a-1"]), party(&bob, &["b"])];
    let group = Group::create(
        &alice,
        "g",
        json!({"parties": both, "resourceReservedSeconds": LONG}),
    );
    let lacks_a_pod = |it: &Value| it["status"].to_string().contains("/b does not exist");
    assert_eq!(
        group.until("short of a pod", lacks_a_pod).await["status"]["phase"],
        "Creating"
    );
    pod(&bob, "b").create().await;

    let [ours, theirs] = group.tasks().await;
    let held = until_task(&alice, &ours, "Reserved").await;
    let uid = group.until_phase("Reserving").await["metadata"]["uid"].take();
    assert_eq!(held["spec"]["minReservedPods"], 2);
    assert_eq!(
        held["spec"]["pods"][1]["resources"]["requests"],
        json!({"cpu": "1"})
    );
    assert_eq!(
        held["metadata"]["annotations"]["kuscia.secretflow/task-resource-group"],
        group.name
    );
    let linked = json!(alice.pods().get("a-0").await.unwrap().metadata);
    assert_eq!(linked["annotations"][LINK], ours);
    assert_eq!(
        linked["labels"]["kuscia.secretflow/task-resource-uid"],
        held["metadata"]["uid"]
    );
    assert_eq!(
        linked["labels"]["kuscia.secretflow/task-resource-group-uid"],
        uid
    );
    alice.until_slots(2).await;

    alice.stack.kill("controller").await;
    alice
        .kubectl(&["delete", "node", &alice.node_name("n")])
        .ok();
    until_task(&alice, &ours, "Reserving").await;
    bob.node("big").create().await;
    until_task(&bob, &theirs, "Reserved").await;
    stay_unbound(&[&alice, &bob]).await;

    alice.node("new").create().await;
    alice.until_pods("a-", 2, "Running").await;
    bob.until_bound("b").await;
    let done = group.until_complete("Reserved").await;
    for kind in [
        "TaskResourceGroupValidated",
        "TaskResourcesCreated",
        "TaskResourcesReserved",
        "TaskResourcesScheduled",
    ] {
        condition(&done, kind, "True");
    }
    until_task(&bob, &theirs, "Schedulable").await;
}

#[tokio::test]
async fn a_timeout_frees_the_room_and_names_the_laggard_and_a_retry_succeeds() {
    let Some([alice, bob]) = parties(Stack::shared(), ["1", "500m"]).await else {
        return;
    };
    let spec = json!({"resourceReservedSeconds": LONG, "retryIntervalSeconds": LONG});
    let group = Group::of_two_pods(&alice, &bob, spec).await;
    let [ours, _] = group.tasks().await;
    until_task(&alice, &ours, "Reserved").await;
    alice.pod("other").create().await;
    stay_unbound(&[&alice, &bob]).await;

    group.change(json!({"resourceReservedSeconds": 3}));
    let why = format!(
        "domain [{}] can not reserve resources for pods",
        bob.namespace
    );
    let failed = group.until_phase("ReserveFailed").await;
    assert_eq!(condition(&failed, "TaskResourcesReserved", "False"), why);
    alice.until_bound("other").await;
    assert_eq!(
        condition(&until_task(&alice, &ours, "Failed").await, "Failed", "True"),
        why
    );
    let row = alice.until_reason(&ours, ReasonCode::Quorum).await;
    assert!(row.reason.unwrap().contains(&why));

    alice.delete_pod("other").await;
    bob.node("big").create().await;
    group.change(json!({"resourceReservedSeconds": LONG, "retryIntervalSeconds": 1}));
    alice.until_bound("a").await;
    bob.until_bound("b").await;
    assert_eq!(
        group.until_complete("Reserved").await["status"]["retryCount"],
        1
    );
}

#[tokio::test]
async fn the_end_of_a_lifetime_fails_every_party_and_frees_its_room() {
    let Some([alice, bob]) = parties(Stack::shared(), ["1", "500m"]).await else {
        return;
    };
    let group = Group::of_two_pods(&alice, &bob, json!({"resourceReservedSeconds": LONG})).await;
    let [ours, theirs] = group.tasks().await;
    until_task(&alice, &ours, "Reserved").await;
    // A party may hold room while its group is still Creating, which names no laggard.
    group.until_phase("Reserving").await;
    group.change(json!({"lifecycleSeconds": 1}));
    let failed = group.until_complete("Failed").await;
    let why = condition(&failed, "TaskResourceGroupExpired", "True");
    assert!(why.contains(&format!("[{}]", bob.namespace)), "{why}");
    until_task(&alice, &ours, "Failed").await;
    until_task(&bob, &theirs, "Failed").await;
    alice.until_slots(0).await;
    assert!(none_is_bound(&[&alice, &bob]).await);
}

#[tokio::test]
async fn a_quorum_below_all_starts_at_once_and_the_rest_when_they_fit() {
    let Some([alice, bob]) = parties(Stack::shared(), ["1", "500m"]).await else {
        return;
    };
    let group = Group::of_two_pods(&alice, &bob, json!({"minReservedMembers": 1})).await;
    alice.until_bound("a").await;
    until_task(&bob, &group.tasks().await[1], "Schedulable").await;
    bob.node("big").create().await;
    bob.until_bound("b").await;
}

#[tokio::test]
async fn a_remote_party_is_reserved_by_another_and_a_remote_initiator_judges_its_own_group() {
    let Some([alice, bob]) = parties(Stack::shared(), ["2", "2"]).await else {
        return;
    };
    let spec = |pod, initiator: &Scope| {
        json!({
            "parties": [party(&alice, &[pod])], "outOfControlledParties": [party(&bob, &["far"])],
            "initiator": initiator.namespace, "resourceReservedSeconds": LONG,
        })
    };
    pod(&alice, "led").create().await;
    pod(&alice, "follows").create().await;
    let led = Group::create(&alice, "led", spec("led", &alice));
    let mut judged_there = spec("follows", &bob);
    judged_there["minReservedMembers"] = 1.into();
    let follows = Group::create(&alice, "follows", judged_there);
    let ([ours, theirs], [follower, unmade]) = (led.tasks().await, follows.tasks().await);
    until_task(&alice, &ours, "Reserved").await;
    until_task(&alice, &follower, "Reserved").await;
    stay_unbound(&[&alice]).await;
    assert_eq!(task(&bob, &unmade).await, None);

    set_phase(&bob, &theirs, "Reserved");
    alice.until_bound("led").await;
    until_task(&bob, &theirs, "Schedulable").await;
    set_phase(&alice, &follower, "Schedulable");
    alice.until_bound("follows").await;
    follows.until_complete("Reserved").await;

    bob.kubectl(&[
        "label",
        "namespace",
        &bob.namespace,
        "kuscia.secretflow/role=partner",
    ])
    .ok();
    // Too large to be bound before the label is seen.
    bob.pod("plain").cpu("3").create().await;
    let row = bob.until_reason("plain", ReasonCode::Unsupported).await;
    assert!(row.reason.unwrap().contains("role=partner"));
}

#[tokio::test]
async fn two_groups_that_each_hold_what_the_other_needs_both_run() {
    let Some([alice, bob]) = parties(Stack::shared(), ["1", "1"]).await else {
        return;
    };
    let mut groups = Vec::new();
    for (name, early, late) in [("x", &alice, &bob), ("y", &bob, &alice)] {
        pod(early, name).seconds(0.2).create().await;
        pod(late, name)
            .seconds(0.2)
            .key("hold", "true")
            .create()
            .await;
        let spec = json!({
            "parties": [party(early, &[name]), party(late, &[name])],
            "resourceReservedSeconds": LONG, "retryIntervalSeconds": 1,
        });
        let group = Group::create(early, name, spec);
        until_task(early, &group.tasks().await[0], "Reserved").await;
        groups.push(group);
    }
    let release = json!({"metadata": {"annotations": {"sluice.dev/hold": null}}});
    bob.patch_pod("x", release.clone()).await;
    alice.patch_pod("y", release).await;
    stay_unbound(&[&alice, &bob]).await;

    for group in &groups {
        group.change(json!({"resourceReservedSeconds": 4}));
    }
    let mut retries = 0;
    for group in &groups {
        let done = group.until_complete("Reserved").await;
        retries += done["status"]["retryCount"].as_u64().unwrap();
    }
    assert!(retries > 0);
    alice.until_pods("", 2, "Succeeded").await;
    bob.until_pods("", 2, "Succeeded").await;
}

#[tokio::test]
async fn a_task_resource_with_no_group_says_what_it_lacks_and_holds_only_for_its_wait() {
    let Some([t, _]) = parties(Stack::shared(), ["1", "1"]).await else {
        return;
    };
    t.pod("p").annotation(LINK, "solo").create().await;
    t.until_reason("solo", ReasonCode::ObjectMissing).await;
    let solo = json!({
        "apiVersion": API_VERSION, "kind": "TaskResource", "metadata": {"name": "solo"},
        "spec": {"minReservedPods": 1, "resourceReservedSeconds": 1},
    });
    t.apply(&solo.to_string()).ok();
    until_told(&t, "solo", "not yet Reserving").await;
    set_phase(&t, "solo", "Reserving");
    until_told(&t, "solo", "lacks the label").await;
    let uid = task(&t, "solo").await.unwrap()["metadata"]["uid"].take();
    let labels = json!({"kuscia.secretflow/task-resource-uid": uid});
    t.patch_pod("p", json!({"metadata": {"labels": labels}}))
        .await;
    until_told(&t, "solo", "nobody made it Schedulable within 1s").await;
    t.until_slots(0).await;
    assert!(none_is_bound(&[&t]).await);
}
