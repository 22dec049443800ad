//! Parties, groups and TaskResources, as a user makes and reads them.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::core::Request;
use serde_json::{Value, json};

use super::{API_VERSION, LINK};
use crate::{
    godel::install_crd,
    harness::{Draft, Scope, Stack, node_of},
};

/// Two parties, each with a node of so many CPUs. The CRDs come after the controller has started.
pub(super) async fn parties(stack: Arc<Stack>, cpus: [&str; 2]) -> Option<[Scope; 2]> {
    let both = [Scope::on(stack.clone()).await, Scope::on(stack).await];
    for plural in ["taskresourcegroups", "taskresources"] {
        install_crd(&both[0], "kuscia.secretflow", plural).await?;
    }
    for (party, cpus) in both.iter().zip(cpus) {
        party.node("n").cpu(cpus).create().await;
    }
    Some(both)
}

/// As Kuscia makes them: with a link that is yet to be filled in.
pub(super) fn pod<'a>(t: &'a Scope, name: &str) -> Draft<'a, Pod> {
    let pod = t.pod(name).annotation(LINK, "");
    pod.pod_spec(json!({"schedulerName": "kuscia-scheduler"}))
}

pub(super) fn party(t: &Scope, pods: &[&str]) -> Value {
    let pods: Vec<_> = pods.iter().map(|name| json!({"name": name})).collect();
    json!({"domainID": t.namespace, "pods": pods})
}

async fn get(t: &Scope, path: &str, name: &str) -> Option<Value> {
    let request = Request::new(format!("/apis/{API_VERSION}/{path}"));
    let request = request.get(name, &Default::default()).ok()?;
    t.client.request(request).await.ok()
}

pub(super) async fn task(t: &Scope, name: &str) -> Option<Value> {
    get(
        t,
        &format!("namespaces/{}/taskresources", t.namespace),
        name,
    )
    .await
}

pub(super) async fn until_task(t: &Scope, name: &str, phase: &str) -> Value {
    let probe = async || {
        task(t, name)
            .await
            .filter(|it| it["status"]["phase"] == phase)
    };
    t.eventually(&format!("the TaskResource {name} to be {phase}"), probe)
        .await
}

pub(super) fn set_phase(t: &Scope, name: &str, phase: &str) {
    let patch = json!({"status": {"phase": phase}}).to_string();
    t.kubectl(&["patch", "taskresource", name, "--type=merge", "-p", &patch])
        .ok();
}

pub(super) async fn none_is_bound(parties: &[&Scope]) -> bool {
    let mut pods = Vec::new();
    for party in parties {
        pods.extend(party.pods_named("").await);
    }
    pods.iter().all(|pod| node_of(pod).is_none())
}

pub(super) async fn stay_unbound(parties: &[&Scope]) {
    let waits = async || none_is_bound(parties).await;
    parties[0].throughout(1.0, "nobody is bound", waits).await;
}

/// The reason of a condition that has this status.
#[track_caller]
pub(super) fn condition<'a>(object: &'a Value, kind: &str, status: &str) -> &'a str {
    let mut all = object["status"]["conditions"].as_array().unwrap().iter();
    let found = all.find(|it| it["type"] == kind && it["status"] == status);
    let found = found.unwrap_or_else(|| panic!("no {kind}={status} in {object}"));
    found["reason"].as_str().unwrap()
}

pub(super) struct Group<'a> {
    t: &'a Scope,
    pub(super) name: String,
}

impl<'a> Group<'a> {
    /// Unless `spec` says otherwise, `t` initiates it and it needs two parties.
    pub(super) fn create(t: &'a Scope, name: &str, spec: Value) -> Self {
        let name = format!("{}-{name}", t.namespace);
        let mut group = json!({
            "apiVersion": API_VERSION, "kind": "TaskResourceGroup", "metadata": {"name": name},
            "spec": {"initiator": t.namespace, "minReservedMembers": 2},
        });
        json_patch::merge(&mut group["spec"], &spec);
        t.apply(&group.to_string()).ok();
        Self { t, name }
    }

    /// Creates Alice's pod `a`, Bob's pod `b`, and a group of them that Alice initiates.
    pub(super) async fn of_two_pods(alice: &'a Scope, bob: &Scope, mut spec: Value) -> Self {
        pod(alice, "a").create().await;
        pod(bob, "b").create().await;
        spec["parties"] = json!([party(alice, &["a"]), party(bob, &["b"])]);
        Self::create(alice, "g", spec)
    }

    pub(super) fn change(&self, spec: Value) {
        let patch = json!({"spec": spec}).to_string();
        let args = [
            "patch",
            "taskresourcegroup",
            &self.name,
            "--type=merge",
            "-p",
            &patch,
        ];
        self.t.kubectl(&args).ok();
    }

    pub(super) async fn until(&self, what: &str, test: impl Fn(&Value) -> bool) -> Value {
        let probe = async || {
            get(self.t, "taskresourcegroups", &self.name)
                .await
                .filter(&test)
        };
        self.t
            .eventually(&format!("the group {} to be {what}", self.name), probe)
            .await
    }

    pub(super) async fn until_phase(&self, phase: &str) -> Value {
        self.until(phase, |it| it["status"]["phase"] == phase).await
    }

    pub(super) async fn until_complete(&self, phase: &str) -> Value {
        let group = self
            .until("complete", |it| it["status"]["completionTime"].is_string())
            .await;
        assert_eq!(group["status"]["phase"], phase, "{group}");
        group
    }

    /// The names of its two TaskResources, the local ones first.
    pub(super) async fn tasks(&self) -> [String; 2] {
        let is_named = |it: &Value| it["spec"]["parties"][0]["taskResourceName"].is_string();
        let group = self.until("named", is_named).await;
        let lists = ["parties", "outOfControlledParties"].map(|it| group["spec"][it].as_array());
        let parties = lists.into_iter().flatten().flatten();
        let names = parties.map(|it| it["taskResourceName"].as_str().unwrap().to_owned());
        names.collect::<Vec<_>>().try_into().unwrap()
    }
}
