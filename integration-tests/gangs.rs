//! Gangs start whole, and their slots outlive their pods.

use kube::ResourceExt;
use serde_json::json;

use crate::{
    harness::{ReasonCode, Scope, State, node_of},
    nodes::until_told,
};

async fn bound(t: &Scope, prefix: &str) -> usize {
    let pods = t.pods_named(prefix).await;
    pods.iter().filter_map(node_of).count()
}

/// Returns the part of a pod's spec that a new quota refuses. Sluice cannot foresee one with a scope.
pub(crate) fn refuse_some_pods(t: &Scope) -> serde_json::Value {
    t.kubectl(&[
        "create",
        "quota",
        "none",
        "--hard=pods=0",
        "--scopes=Terminating",
    ])
    .ok();
    t.kubectl(&["wait", "quota/none", "--for=jsonpath={.status.hard.pods}=0"])
        .ok();
    json!({ "activeDeadlineSeconds": 600 })
}

#[tokio::test]
async fn a_group_waits_for_all_its_members_and_for_room_for_all() {
    let t = Scope::shared().await;
    t.node("a").cpu("2").create().await;
    for name in ["m0", "m1"] {
        t.pod(name).group("team", 3).create().await;
    }
    t.until_event("m0", "2 of its 3 pods").await;
    assert_eq!(t.row("team").await.unwrap().state, "new");
    t.pod("m2").group("team", 3).create().await;
    t.until_reason("team", ReasonCode::Unsatisfiable).await;
    assert_eq!(bound(&t, "m").await, 0);
    t.node("b").cpu("1").create().await;
    t.until_pods("m", 3, "Running").await;
    for name in ["m0", "m1", "m2"] {
        t.finish(name, 0).await;
    }
    t.until_state("team", State::Succeeded).await;

    t.pod("again").group("team", 3).create().await;
    t.until_reason("team", ReasonCode::MembersMissing).await;
    assert_eq!(t.rows().await.len(), 2);
}

#[tokio::test]
async fn two_jobs_in_one_group_start_together() {
    let t = Scope::shared().await;
    t.node("small").cpu("1").create().await;
    t.node("large").create().await;
    t.job("launcher", 1).group("mpi", 3).create().await;
    t.until_reason("mpi", ReasonCode::MembersMissing).await;
    t.job("workers", 2).cpu("2").group("mpi", 3).create().await;
    t.until_state("mpi", State::Running).await;
    let launcher = t.until_pods("launcher", 1, "Running").await;
    assert_eq!(node_of(&launcher[0]), Some(&*t.node_name("small")));
}

#[tokio::test]
async fn a_replacement_takes_its_predecessors_slot_ahead_of_the_queue() {
    let t = Scope::shared().await;
    t.node("a").cpu("2").create().await;
    let indexed = json!({ "completionMode": "Indexed" });
    t.job("train", 2).spec(indexed).create().await;
    let first = t.until_pods("train", 2, "Running").await;
    t.pod("rival").create().await;
    t.until_reason("rival", ReasonCode::Resources).await;
    t.finish(&first[0].name_any(), 1).await;
    t.until_pods("train", 1, "Failed").await;
    let second = t.until_pods("train", 2, "Running").await;

    let slots = t.assignments(&t.row("train").await.unwrap()).await;
    let mut occupants: Vec<_> = slots.into_iter().filter_map(|slot| slot.pod).collect();
    occupants.sort();
    assert_eq!(
        occupants,
        second.iter().map(|pod| pod.name_any()).collect::<Vec<_>>()
    );
    assert_eq!(bound(&t, "rival").await, 0);
}

#[tokio::test]
async fn later_waves_reuse_slots_and_the_last_frees_those_it_does_not_need() {
    let t = Scope::shared().await;
    t.node("a").cpu("2").create().await;
    t.job("waves", 2)
        .spec(json!({ "completions": 3 }))
        .create()
        .await;
    for pod in t.until_pods("waves", 2, "Running").await {
        t.finish(&pod.name_any(), 0).await;
    }
    let last = t.until_pods("waves", 1, "Running").await;
    t.until_slots(1).await;
    t.finish(&last[0].name_any(), 0).await;
    let job = t.until_state("waves", State::Succeeded).await;
    assert_eq!(t.assignments(&job).await.len(), 2);
}

#[tokio::test]
async fn min_available_starts_a_job_whose_other_pods_then_queue() {
    let t = Scope::shared().await;
    t.node("a").cpu("3").create().await;
    t.job("elastic", 5).key("min-available", "2").create().await;
    t.until_pods("elastic", 3, "Running").await;
    let row = t.eventually("a reason for the rest", async || {
        t.row("elastic").await.filter(|row| row.reason.is_some())
    });
    assert_eq!(row.await.state, "running");
    t.node("b").create().await;
    t.until_pods("elastic", 5, "Running").await;
}

#[tokio::test]
async fn parallelism_may_change_while_a_job_waits_or_runs() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    t.job("sweep", 8).create().await;
    t.until_reason("sweep", ReasonCode::Unsatisfiable).await;
    for parallelism in [2, 4, 1] {
        t.patch_job("sweep", json!({ "spec": { "parallelism": parallelism } }))
            .await;
        t.until_pods("sweep", parallelism, "Running").await;
        t.until_slots(parallelism as i64).await;
    }
    let row = t.row("sweep").await.unwrap();
    assert_eq!((&*row.state, row.attempt), ("running", 1));
}

#[tokio::test]
async fn a_users_own_suspension_is_respected_before_and_after_the_start() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    let suspend = |suspend: bool| json!({ "spec": { "suspend": suspend } });
    t.job("mine", 2).with(suspend(true)).create().await;
    for _ in 0..2 {
        assert_eq!(
            t.until_reason("mine", ReasonCode::Suspended).await.state,
            "new"
        );
        t.until_slots(0).await;
        t.until_pods("mine", 0, "Running").await;
        t.patch_job("mine", suspend(false)).await;
        t.until_state("mine", State::Running).await;
        t.patch_job("mine", suspend(true)).await;
    }
    assert_eq!(t.rows().await.len(), 1);
}

#[tokio::test]
async fn a_gang_that_cannot_finish_starting_is_rolled_back_and_blocks_nobody() {
    let t = Scope::shared().await;
    t.node("a").cpu("2").create().await;
    t.job("stuck", 2)
        .pod_spec(refuse_some_pods(&t))
        .create()
        .await;
    t.until_state("stuck", State::Assumed).await;
    t.pod("behind").create().await;
    t.until_bound("behind").await;
    let steps = t.transitions(&t.row("stuck").await.unwrap()).await;
    let back = steps
        .into_iter()
        .find(|step| step.from_state.as_deref() == Some("assumed"))
        .unwrap();
    assert_eq!(back.to_state, "pending");
    assert!(back.reason.unwrap().starts_with("StartTimeout"));

    t.kubectl(&[
        "wait",
        "--for=condition=Suspended",
        "job/stuck",
        "--timeout=90s",
    ])
    .ok();
    t.kubectl(&["delete", "quota", "none"]).ok();
    t.finish("behind", 0).await;
    t.until_state("stuck", State::Running).await;
}

#[tokio::test]
async fn pods_that_turn_out_larger_than_planned_are_requeued_as_they_are() {
    let t = Scope::shared().await;
    let unsized_pods = json!({ "resources": null });
    t.job("grows", 2).container(unsized_pods).create().await;
    t.until_reason("grows", ReasonCode::Unsatisfiable).await;
    let range = json!({
        "apiVersion": "v1", "kind": "LimitRange", "metadata": { "name": "defaults" },
        "spec": { "limits": [{ "type": "Container", "defaultRequest": { "cpu": "3" } }] },
    });
    t.apply(&range.to_string()).ok();
    t.node("a").create().await;
    until_told(&t, "grows", "3 cpu").await;
    assert_eq!(bound(&t, "grows").await, 0);
    t.node("b").create().await;
    let pods = t.until_pods("grows", 2, "Running").await;
    assert_ne!(node_of(&pods[0]), node_of(&pods[1]));
}

#[tokio::test]
async fn a_late_member_of_a_started_group_needs_no_quorum() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    for name in ["m0", "m1", "m2"] {
        t.pod(name).group("team", 3).create().await;
    }
    t.until_pods("m", 3, "Running").await;
    for name in ["m0", "m1"] {
        t.finish(name, 0).await;
        t.delete_pod(name).await;
    }
    t.until_slots(1).await;
    t.pod("late").group("team", 3).create().await;
    t.until_bound("late").await;
    assert_eq!(t.rows().await.len(), 1);
}

#[tokio::test]
async fn jobs_that_share_a_resource_quota_run_in_turn() {
    let t = Scope::shared().await;
    t.kubectl(&["create", "quota", "six", "--hard=pods=6"]).ok();
    t.kubectl(&["wait", "quota/six", "--for=jsonpath={.status.hard.pods}=6"])
        .ok();
    for name in ["left", "right"] {
        t.job(name, 4).create().await;
        t.until_reason(name, ReasonCode::Unsatisfiable).await;
    }
    t.node("a").cpu("8").create().await;
    let running = t.until_pods("", 4, "Running").await;
    let second = match running[0].name_any().starts_with("left") {
        true => "right",
        false => "left",
    };
    t.until_reason(second, ReasonCode::ResourceQuota).await;
    assert!(t.pods_named(second).await.is_empty());
    t.until_slots(4).await;
    for pod in running {
        t.finish(&pod.name_any(), 0).await;
    }
    t.until_pods(second, 4, "Running").await;
}

#[tokio::test]
async fn recreated_members_are_charged_again() {
    let t = Scope::shared().await;
    t.node("a").cpu("3").create().await;
    let names = ["m0", "m1", "m2"];
    for name in names {
        t.pod(name).group("team", 3).create().await;
    }
    t.until_pods("m", 3, "Running").await;
    t.finish("m0", 0).await;
    t.finish("m1", 0).await;
    t.pod("rival").cpu("2").create().await;
    t.until_bound("rival").await;
    for name in names {
        t.delete_pod(name).await;
        t.pod(name).group("team", 3).create().await;
    }
    t.until_reason("team", ReasonCode::Resources).await;
    assert!(bound(&t, "m").await <= 1);
    t.finish("rival", 0).await;
    t.until_pods("m", 3, "Running").await;
    t.until_slots(3).await;
}

#[tokio::test]
async fn a_job_whose_pods_would_be_refused_holds_nothing_and_says_why() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    t.job("early", 2)
        .pod_spec(json!({ "serviceAccountName": "trainer" }))
        .create()
        .await;
    let row = t.until_reason("early", ReasonCode::PodsRefused).await;
    assert!(
        row.reason.as_ref().unwrap().contains("trainer") && t.assignments(&row).await.is_empty()
    );
    t.kubectl(&["create", "serviceaccount", "trainer"]).ok();
    t.until_state("early", State::Running).await;
}

#[tokio::test]
async fn a_job_whose_namespace_opts_out_is_resumed_once_and_let_go() {
    let t = Scope::shared().await;
    t.job("leaver", 1).create().await;
    t.until_reason("leaver", ReasonCode::Unsatisfiable).await;
    t.kubectl(&["label", "namespace", &t.namespace, "sluice.dev/managed-"])
        .ok();
    t.node("a").create().await;
    t.until_pods("leaver", 1, "Running").await;
    assert_eq!(t.until_state("leaver", State::Cancelled).await.attempt, 1);
}
