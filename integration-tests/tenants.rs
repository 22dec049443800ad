//! Sharing a cluster: queues, preemption, dependencies, controls and accounting.

mod accounting;
mod controls;
mod dependencies;
mod preemption;
mod quotas;
mod rights;

use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::DeleteParams};
use serde_json::{Value, json};

use crate::harness::{Output, Scope, State, assert_says};

/// The CLI, in the test's namespace.
fn control(t: &Scope, args: &[&str]) -> Output {
    t.sluice(&[args, &["-n", &t.namespace]].concat())
}

/// The token of a new ServiceAccount that may do these things to the pods of this namespace.
fn account(t: &Scope, name: &str, verbs: &str) -> String {
    let account = format!("--serviceaccount={}:{name}", t.namespace);
    t.kubectl(&["create", "serviceaccount", name]).ok();
    t.kubectl(&["create", "role", name, "--verb", verbs, "--resource=pods"])
        .ok();
    t.kubectl(&["create", "rolebinding", name, "--role", name, &account])
        .ok();
    t.kubectl(&["create", "token", name]).ok().trim().to_owned()
}

/// The actor, action and detail of each control of this target, in order.
async fn recorded(t: &Scope, target: &str) -> Vec<(String, String, String)> {
    let query = sqlx::query_as(
        "SELECT actor, action, detail FROM dashboard.controls
         WHERE target = $1 AND coalesce(namespace, $2) = $2 ORDER BY at",
    );
    let query = query.bind(target).bind(&t.namespace);
    query.fetch_all(&t.database).await.unwrap()
}

async fn history(t: &Scope, name: &str) -> String {
    let steps = t.transitions(&t.row(name).await.unwrap()).await;
    let reasons: Vec<_> = steps.into_iter().filter_map(|step| step.reason).collect();
    reasons.join("\n")
}

async fn is_running(t: &Scope, name: &str) -> bool {
    let row = t.row(name).await;
    row.is_some_and(|row| row.state == State::Running.as_str())
}

/// Waits until Kubernetes gives a Job this condition.
async fn until_condition(t: &Scope, job: &str, kind: &str) {
    t.eventually(&format!("the Job {job} to be {kind}"), async || {
        let conditions = t.jobs().get(job).await.ok()?.status?.conditions?;
        conditions
            .into_iter()
            .find(|it| it.type_ == kind && it.status == "True")
    })
    .await;
}

async fn until_idle(t: &Scope, queue: &str) {
    let idle = |queue: &Value| queue["status"]["usage"] == json!({});
    t.until_queue(queue, "to use nothing", idle).await;
}

/// A pod's spec that keeps it Terminating, on a node with no kubelet, until [`let_go`].
fn slow_to_stop() -> Value {
    json!({ "terminationGracePeriodSeconds": 300 })
}

async fn until_terminating(t: &Scope, prefix: &str) -> Pod {
    t.eventually("a pod to be terminating", async || {
        let mut pods = t.pods_named(prefix).await.into_iter();
        pods.find(|pod| pod.metadata.deletion_grace_period_seconds > Some(0))
    })
    .await
}

async fn let_go(t: &Scope, pod: &Pod) {
    let now = DeleteParams::default().grace_period(0);
    t.pods().delete(&pod.name_any(), &now).await.unwrap();
}

/// The message of its `DisruptionTarget` condition.
fn disruption(pod: &Pod) -> String {
    let conditions = pod
        .status
        .iter()
        .flat_map(|it| it.conditions.iter().flatten());
    let mut found = conditions.filter(|it| it.type_ == "DisruptionTarget" && it.status == "True");
    let condition = found.next().expect("a DisruptionTarget condition");
    condition.message.clone().unwrap()
}
