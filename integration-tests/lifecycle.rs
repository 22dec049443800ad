//! From `kubectl` to a recorded result, for each kind of workload.

use serde_json::json;

use crate::{
    gangs::refuse_some_pods,
    harness::{ReasonCode, Scope, State, node_of, shared},
};

#[tokio::test]
async fn a_job_leaves_its_whole_history_in_the_views() {
    let t = Scope::shared().await;
    let node = t.node("a").create().await;
    let ml = t.queue("ml", json!({})).await;
    t.job("train", 2)
        .key("queue", &ml)
        .seconds(0.2)
        .create()
        .await;
    let job = t.until_state("train", State::Succeeded).await;
    assert_eq!((&*job.kind, &*job.queue, job.pods), ("Job", &*ml, 2));
    assert!(job.submitted_at <= job.started_at.unwrap() && job.started_at <= job.finished_at);

    let steps = t.transitions(&job).await;
    let path: Vec<_> = steps
        .iter()
        .map(|s| (&*s.to_state, &*s.submit_status))
        .collect();
    let later = ["pending", "dispatched", "assumed", "running", "succeeded"];
    assert_eq!(path[0], ("new", "statusNew"));
    assert_eq!(path[1..], later.map(|state| (state, "statusSubmit")));
    assert!(steps.iter().all(|step| step.reason.is_some()));
    assert!(steps.is_sorted_by(|a, b| a.at < b.at));

    t.until_slots(0).await;
    let pods = t.pods_named("train").await;
    for slot in t.assignments(&job).await {
        assert_eq!(slot.node, node);
        assert!(pods.iter().any(|pod| pod.metadata.name == slot.pod));
    }
}

#[tokio::test]
async fn failed_pods_and_jobs_are_recorded_with_a_reason() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    t.pod("pod").seconds(0.1).exit_code(3).create().await;
    let job = t.job("job", 1).spec(json!({ "backoffLimit": 0 }));
    job.seconds(0.1).exit_code(3).create().await;
    for name in ["pod", "job"] {
        let row = t.until_reason(name, ReasonCode::WorkloadFailed).await;
        assert_eq!(
            (&*row.state, &*row.submit_status),
            ("failed", "statusError")
        );
    }
    t.until_slots(0).await;
}

#[tokio::test]
async fn fluxqueues_examples_run_unchanged() {
    let Some(examples) = shared("upstream/examples") else {
        return;
    };
    let t = Scope::shared().await;
    t.node("a").create().await;
    for kind in ["pod", "job"] {
        let file = examples.join(format!("fluxqueue-{kind}.yaml"));
        t.kubectl(&["apply", "-f", file.to_str().unwrap()]).ok();
        t.until_state(kind, State::Running).await;
    }
    for pod in t.until_pods("job", 2, "Running").await {
        t.finish(pod.metadata.name.as_ref().unwrap(), 0).await;
    }
    t.until_state("job", State::Succeeded).await;
}

#[tokio::test]
async fn a_waiting_job_has_no_pods_and_an_event_that_says_why() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    t.pod("first").cpu("3").create().await;
    t.until_bound("first").await;
    t.job("second", 2).create().await;
    let row = t.until_reason("second", ReasonCode::Resources).await;
    assert_eq!(row.state, "dispatched");
    t.until_event("second", "cpu").await;
    assert!(t.pods_named("second").await.is_empty());
    t.finish("first", 0).await;
    let row = t.until_state("second", State::Running).await;
    assert_eq!((row.reason, row.estimated_start), (None, None));
}

#[tokio::test]
async fn priority_goes_first_and_then_age() {
    let t = Scope::shared().await;
    let urgent = t.priority_class("urgent", 10, json!({ "preemptionPolicy": "Never" }));
    for name in ["older", "younger"] {
        t.job(name, 1).seconds(0.1).create().await;
        t.until_reason(name, ReasonCode::Unsatisfiable).await;
    }
    t.job("urgent", 1)
        .pod_spec(urgent)
        .seconds(0.1)
        .create()
        .await;
    t.until_reason("urgent", ReasonCode::Unsatisfiable).await;
    t.node("a").cpu("1").create().await;
    let mut starts = Vec::new();
    for name in ["urgent", "older", "younger"] {
        starts.push(t.until_state(name, State::Succeeded).await.started_at);
    }
    assert!(starts.is_sorted(), "{starts:?}");
}

#[tokio::test]
async fn a_services_pods_queue_one_by_one_as_it_scales_and_rolls() {
    let t = Scope::shared().await;
    t.node("a").cpu("3").create().await;
    let pod = t
        .pod("")
        .pod_spec(json!({ "restartPolicy": "Always" }))
        .build();
    let serving = t.queue("serving", json!({})).await;
    let deployment = json!({
        "apiVersion": "apps/v1", "kind": "Deployment",
        "metadata": { "name": "web", "labels": { "sluice.dev/queue": serving } },
        "spec": {
            "replicas": 4, "selector": { "matchLabels": { "app": "web" } },
            "template": { "metadata": { "labels": { "app": "web" } }, "spec": pod.spec },
        },
    });
    t.apply(&deployment.to_string()).ok();
    t.until_pods("web", 3, "Running").await;
    let waiting = t.until_pods("web", 1, "Pending").await;
    let name = waiting[0].metadata.name.as_ref().unwrap();
    assert_eq!(
        t.until_reason(name, ReasonCode::Resources).await.queue,
        serving
    );

    t.kubectl(&["scale", "deployment/web", "--replicas=2"]).ok();
    t.until_slots(2).await;
    t.kubectl(&["rollout", "restart", "deployment/web"]).ok();
    t.kubectl(&["rollout", "status", "deployment/web", "--timeout=90s"])
        .ok();
    t.until_slots(2).await;
    assert_eq!(t.rows().await.len(), 6);
}

#[tokio::test]
async fn deleting_a_job_at_any_stage_cancels_it_and_frees_its_slots() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    let refused = refuse_some_pods(&t);
    t.job("new", 1).key("hold", "true").create().await;
    t.job("dispatched", 1).cpu("100").create().await;
    t.job("running", 2).create().await;
    t.job("assumed", 2).pod_spec(refused).create().await;
    for state in [
        State::Assumed,
        State::New,
        State::Dispatched,
        State::Running,
    ] {
        t.until_state(state.as_str(), state).await;
        t.delete_job(state.as_str()).await;
        let row = t.until_state(state.as_str(), State::Cancelled).await;
        assert_eq!(row.submit_status, "statusCancel");
    }
    t.until_slots(0).await;
    t.job("running", 4).create().await;
    t.until_state("running", State::Running).await;
    assert_eq!(t.rows().await.len(), 5, "a reused name is another job");
}

#[tokio::test]
async fn a_deleted_pod_holds_its_slot_until_it_has_stopped() {
    let t = Scope::shared().await;
    t.node("a").cpu("1").without_kubelet().create().await;
    let slow = json!({ "terminationGracePeriodSeconds": 600 });
    t.pod("leaving").pod_spec(slow).create().await;
    t.until_bound("leaving").await;
    t.delete_pod("leaving").await;
    t.until_state("leaving", State::Cancelled).await;
    t.pod("next").create().await;
    t.until_reason("next", ReasonCode::Resources).await;
    t.finish("leaving", 143).await;
    t.until_bound("next").await;
}

#[tokio::test]
async fn a_pod_that_names_sluice_is_queued_without_the_webhook() {
    let t = Scope::unmanaged(crate::harness::Stack::shared()).await;
    t.node("a").create().await;
    let ours = json!({ "schedulerName": "sluice" });
    t.job("gang", 2).pod_spec(ours.clone()).create().await;
    t.until_state("gang", State::Running).await;
    t.pod("bad")
        .pod_spec(ours)
        .key("duration", "soon")
        .create()
        .await;
    let row = t.until_reason("bad", ReasonCode::InvalidKey).await;
    assert!(row.reason.unwrap().contains("sluice.dev/duration"));
}

#[tokio::test]
async fn a_limit_without_a_request_is_booked_as_the_request() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    let range = json!({
        "apiVersion": "v1", "kind": "LimitRange", "metadata": { "name": "defaults" },
        "spec": { "limits": [{ "type": "Container", "defaultRequest": { "cpu": "1" } }] },
    });
    t.apply(&range.to_string()).ok();
    let only_a_limit = json!({ "resources": { "requests": null, "limits": { "cpu": "3" } } });
    t.job("big", 1).container(only_a_limit).create().await;
    assert_eq!(t.until_state("big", State::Running).await.attempt, 1);
    t.pod("two").cpu("2").create().await;
    t.until_reason("two", ReasonCode::Resources).await;
    t.pod("one").create().await;
    t.until_bound("one").await;
}

/// No field is newer than the client here, so this shows that none is rewritten.
#[tokio::test]
async fn releasing_a_pod_changes_nothing_but_its_node() {
    let t = Scope::shared().await;
    let unusual = json!({ "hostUsers": false, "os": { "name": "linux" } });
    let mut expected = t.pod("p").pod_spec(unusual).create().await.spec.unwrap();
    t.until_reason("p", ReasonCode::Unsatisfiable).await;
    expected.node_name = Some(t.node("a").without_kubelet().create().await);
    t.until_bound("p").await;
    let pod = t.pods().get("p").await.unwrap();
    let mut writers = pod.metadata.managed_fields.iter().flatten();
    assert!(writers.all(|writer| writer.manager.as_deref() != Some("sluice")));
    assert_eq!(pod.spec.unwrap(), expected);
}

#[tokio::test]
async fn anothers_gate_holds_no_capacity_and_is_named() {
    let t = Scope::shared().await;
    t.node("a").cpu("1").create().await;
    let gate = json!({ "schedulingGates": [{ "name": "example.com/approval" }] });
    t.pod("gated").pod_spec(gate).create().await;
    let row = t.until_reason("gated", ReasonCode::SchedulingGate).await;
    assert_eq!(row.state, "new");
    assert!(row.reason.unwrap().contains("example.com/approval"));
    t.pod("other").seconds(0.1).create().await;
    t.until_state("other", State::Succeeded).await;
    assert_eq!(node_of(&t.pods().get("gated").await.unwrap()), None);
    t.patch_pod("gated", json!({ "spec": { "schedulingGates": null } }))
        .await;
    t.until_bound("gated").await;
}

#[tokio::test]
async fn a_limit_is_enforced_on_pods_and_jobs() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    t.pod("pod").key("duration", "2").create().await;
    t.job("job", 2).key("duration", "2s").create().await;
    for name in ["pod", "job"] {
        let row = t.until_reason(name, ReasonCode::TimeLimit).await;
        assert!(row.finished_at.unwrap() - row.started_at.unwrap() > 1.99);
    }
    t.until_slots(0).await;
    t.kubectl(&["wait", "--for=condition=Failed", "job/job", "--timeout=90s"])
        .ok();
}
