//! Any process may be killed at any instant.

use std::collections::HashMap;

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use serde_json::json;

use crate::harness::{ReasonCode, Scope, State, node_of, phase_of};

const NODES: [&str; 2] = ["a", "b"];
const PODS_PER_NODE: usize = 4;
const GANG: u32 = 3;
/// One is a group of pods, and the others are Jobs.
const GANGS_PER_ROUND: usize = 4;

/// Follows the API server's own history, and panics if a node is ever overbooked.
async fn audit(pods: kube::Api<Pod>) {
    let mut live = HashMap::new();
    let events = watcher(pods, watcher::Config::default()).default_backoff();
    let mut events = events.touched_objects().boxed();
    while let Some(pod) = events.try_next().await.unwrap() {
        let is_live = matches!(phase_of(&pod), "Pending" | "Running");
        match node_of(&pod).filter(|_| is_live) {
            Some(node) => live.insert(pod.uid(), node.to_owned()),
            None => live.remove(&pod.uid()),
        };
        let neighbours = live.values().filter(|&node| Some(&**node) == node_of(&pod));
        assert!(neighbours.count() <= PODS_PER_NODE, "overbooked: {live:?}");
    }
}

/// Admission fails closed, so submissions are repeated while the webhook is away.
async fn submit_gangs(t: &Scope, round: &str) {
    for i in 1..GANGS_PER_ROUND {
        let name = format!("{round}-job{i}");
        let job = async || t.job(&name, GANG).seconds(0.5).try_create().await.is_ok();
        t.eventually("admission", job).await;
    }
    for i in 0..GANG {
        let (name, group) = (format!("{round}-group-{i}"), format!("{round}-group"));
        let pod = async || {
            t.pod(&name)
                .group(&group, GANG)
                .seconds(0.5)
                .try_create()
                .await
                .is_ok()
        };
        t.eventually("admission", pod).await;
    }
}

#[tokio::test]
async fn killing_each_process_under_load_loses_nothing_and_leaks_nothing() {
    let t = Scope::private().await;
    for node in NODES {
        t.node(node).create().await;
    }
    let auditor = tokio::spawn(audit(t.pods()));
    let victims = ["queue", "controller", "matcher", "webhook", "postgres"];
    for victim in victims {
        submit_gangs(&t, victim).await;
        t.until_in_flight(victim, GANGS_PER_ROUND).await;
        t.stack.kill(victim).await;
    }

    let gangs = victims.len() * GANGS_PER_ROUND;
    t.until_pods("", gangs * GANG as usize, "Succeeded").await;
    t.until_slots(0).await;
    let all_done = async || t.rows().await.iter().all(|row| row.state == "succeeded");
    t.eventually("every job to succeed", all_done).await;
    let (rows, pods) = (t.rows().await, t.pods_named("").await);
    assert_eq!((rows.len(), pods.len()), (gangs, gangs * GANG as usize));
    let mut slots = Vec::new();
    for row in &rows {
        let steps = t.transitions(row).await;
        assert!(steps.is_sorted_by(|a, b| b.from_state.as_ref() == Some(&a.to_state)));
        assert_eq!(
            steps
                .iter()
                .filter(|step| step.to_state == "running")
                .count(),
            1
        );
        slots.extend(t.assignments(row).await);
    }
    for pod in &pods {
        let own = slots.iter().filter(|slot| slot.pod == pod.metadata.name);
        let nodes: Vec<_> = own.map(|slot| &*slot.node).collect();
        assert_eq!(nodes, [node_of(pod).unwrap()], "{}", pod.name_any());
    }
    assert!(!auditor.is_finished(), "{:?}", auditor.await);

    // A slot leaked in the matcher's memory would show in no table.
    t.job("whole-cluster", (NODES.len() * PODS_PER_NODE) as u32)
        .create()
        .await;
    t.until_state("whole-cluster", State::Running).await;
}

#[tokio::test]
async fn restarts_write_nothing_and_invent_nothing() {
    let t = Scope::private().await;
    t.node("a").cpu("3").create().await;
    let fleeting = json!({ "ttlSecondsAfterFinished": 0 });
    t.job("fleeting", 1).spec(fleeting).create().await;
    t.pod("steady").cpu("2").create().await;
    let pod = t.until_pods("fleeting", 1, "Running").await.remove(0);
    let steady = t.until_state("steady", State::Running).await;
    t.job("waiting", 2).create().await;
    let waiting = t.until_reason("waiting", ReasonCode::Resources).await;
    let history = async || (t.transitions(&steady).await, t.transitions(&waiting).await);
    let before = history().await;

    t.stack.freeze("controller");
    t.finish(&pod.name_any(), 0).await;
    let is_gone = async || t.jobs().get_opt("fleeting").await.unwrap().is_none();
    t.eventually("the Job to be removed", is_gone).await;
    t.stack.kill("controller").await;
    let row = t.until_reason("fleeting", ReasonCode::OutcomeUnknown).await;
    assert_eq!(row.state, "failed");
    t.until_slots(1).await;

    for victim in ["queue", "matcher", "postgres"] {
        t.stack.kill(victim).await;
        let probe = t.pod(victim).container(json!({ "resources": null }));
        probe.key("duration", "5m").seconds(0.1).create().await;
        t.until_state(victim, State::Succeeded).await;
    }
    assert_eq!(history().await, before);
}
