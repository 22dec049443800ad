//! Causing one fault, and healing it.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use k8s_openapi::api::{core::v1::Namespace, rbac::v1::ClusterRoleBinding};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams},
};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{
    plan::{DAEMON_CPUS, Fault, Link, NODE_CPUS, Process, Strike},
    rig::Rig,
};
use crate::harness::Scope;

/// Longer than a controller pauses before it resumes a watch.
const RESUME_PATIENCE: Duration = Duration::from_secs(5);

/// Refuses the controller's writes in a namespace for as long as that has one of two labels.
pub(super) const POLICY: &str = r#"
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: refuse}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: ["", batch]
        apiVersions: [v1]
        operations: [CREATE, UPDATE, DELETE]
        resources: [pods, pods/binding, pods/status, pods/eviction, jobs]
  matchConditions:
    - name: by-the-controller
      expression: request.userInfo.username.endsWith(':sluice-controller')
  validations:
    - reason: Forbidden
      message: refused by the fault test
      expression: >-
        !('refuse-all' in namespaceObject.metadata.labels ||
          'refuse-some' in namespaceObject.metadata.labels && request.name.matches('[13579a-m]$'))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: refuse}
spec:
  policyName: refuse
  validationActions: [Deny]
"#;

/// Returns once it is healed. Each strike of a plan has its own `number`.
pub(super) async fn strike(rig: &Rig, t: &Scope, strike: &Strike, number: usize) {
    let lasting = || sleep(strike.lasts);
    let victim = async |process| {
        let index = rig.leader(process).await ^ usize::from(strike.on_standby);
        &rig.replicas(process)[index]
    };
    // Another fault may have ended it just now.
    let signal_child = |name, signal| {
        let _ = kill(Pid::from_raw(rig.stack.pid(name).cast_signed()), signal);
    };
    match strike.fault {
        Fault::Kill(Process::Bridge) => signal_child("slurm-bridge", Signal::SIGKILL),
        Fault::Freeze(Process::Bridge) => {
            signal_child("slurm-bridge", Signal::SIGSTOP);
            lasting().await;
            signal_child("slurm-bridge", Signal::SIGCONT);
        }
        Fault::CrashPostgres => signal_child("postgres", Signal::SIGKILL),
        Fault::RestartPostgres => signal_child("postgres", Signal::SIGINT),
        Fault::Kill(process) | Fault::Terminate(process) => {
            let victim = victim(process).await;
            victim.signal(match strike.fault {
                Fault::Kill(_) => Signal::SIGKILL,
                _ => Signal::SIGTERM,
            });
            lasting().await;
            victim.restart();
        }
        Fault::Freeze(process) => {
            let victim = victim(process).await;
            victim.signal(Signal::SIGSTOP);
            lasting().await;
            victim.signal(Signal::SIGCONT);
        }
        Fault::Cut(link) => {
            rig.trouble(link, |it| it.cuts += 1);
            lasting().await;
            rig.trouble(link, |it| it.cuts -= 1);
        }
        Fault::Stall(link) => {
            rig.trouble(link, |it| it.stalls += 1);
            lasting().await;
            rig.trouble(link, |it| it.stalls -= 1);
        }
        Fault::ExpireWatches => expire_watches(rig, t, strike.lasts).await,
        Fault::RemoveNode => {
            remove_a_node(t, number).await;
            lasting().await;
            let node = t.node(&format!("new{number}"));
            node.cpu(&(NODE_CPUS + DAEMON_CPUS).to_string())
                .create()
                .await;
        }
        Fault::RevokeRights => revoke_rights(t, lasting()).await,
        Fault::RefuseSome => label_namespace(t, "refuse-some", lasting()).await,
        Fault::RefuseAll => label_namespace(t, "refuse-all", lasting()).await,
    }
}

async fn expire_watches(rig: &Rig, t: &Scope, lasts: Duration) {
    let before = rig.tap.expiries.load(Relaxed);
    let has_expired = async || rig.tap.expiries.load(Relaxed) > before;
    // A controller that is starting, or listing anyway, has no watch to expire yet.
    t.eventually("a watch to expire", async || {
        outdate_watches(rig, t, lasts).await;
        let answer = t.eventually("the API server to answer 410", &has_expired);
        timeout(RESUME_PATIENCE, answer).await.is_ok()
    })
    .await;
}

/// The controllers miss what happens while it `lasts`, and can learn of it only by listing again.
async fn outdate_watches(rig: &Rig, t: &Scope, lasts: Duration) {
    rig.trouble(Link::ApiServer, |it| it.cuts += 1);
    sleep(lasts).await;
    let now = t.nodes().list_metadata(&ListParams::default()).await;
    let now = now.unwrap().metadata.resource_version.unwrap();
    rig.tap.oldest_version.store(now.parse().unwrap(), Relaxed);
    rig.trouble(Link::ApiServer, |it| it.cuts -= 1);
}

async fn remove_a_node(t: &Scope, number: usize) {
    let ours = ListParams::default().labels(&format!("test={}", t.namespace));
    let nodes = t.nodes().list_metadata(&ours).await.unwrap().items;
    let name = nodes[number % nodes.len()].name_any();
    let removed = t.nodes().delete_opt(&name, &DeleteParams::default()).await;
    removed.unwrap();
}

async fn revoke_rights(t: &Scope, meanwhile: impl Future<Output = ()>) {
    let api = Api::<ClusterRoleBinding>::all(t.client.clone());
    let mut bindings = api.list(&ListParams::default()).await.unwrap().items;
    bindings.retain(|it| (it.subjects.iter().flatten()).any(|it| it.name == "sluice-controller"));
    assert!(!bindings.is_empty(), "the controller has no rights to lose");
    let grant = async |is_granted: bool| {
        for binding in &bindings {
            let subjects = binding.subjects.as_ref().filter(|_| is_granted);
            let patch = Patch::Merge(json!({ "subjects": subjects }));
            let (name, params) = (binding.name_any(), PatchParams::default());
            api.patch(&name, &params, &patch).await.unwrap();
        }
    };
    grant(false).await;
    meanwhile.await;
    grant(true).await;
}

async fn label_namespace(t: &Scope, key: &str, meanwhile: impl Future<Output = ()>) {
    let api = Api::<Namespace>::all(t.client.clone());
    let label = async |value: Option<&str>| {
        let patch = Patch::Merge(json!({ "metadata": { "labels": { key: value } } }));
        let params = PatchParams::default();
        api.patch(&t.namespace, &params, &patch).await.unwrap();
    };
    label(Some("true")).await;
    meanwhile.await;
    label(None).await;
}
