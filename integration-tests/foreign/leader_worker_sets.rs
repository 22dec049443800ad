//! LeaderWorkerSets, whose StatefulSets are made here as their controller would.

use super::*;

const API_VERSION: &str = "leaderworkerset.x-k8s.io/v1";
const CRD: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: leaderworkersets.leaderworkerset.x-k8s.io}
spec:
  group: leaderworkerset.x-k8s.io
  names: {kind: LeaderWorkerSet, plural: leaderworkersets}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
";

fn pod_spec(t: &Scope) -> Value {
    let mut spec = json!(t.pod("any").build().spec);
    spec["restartPolicy"] = "Always".into();
    spec
}

/// A set whose replicas have three pods each.
fn declare(t: &Scope, startup_policy: &str) {
    let template = json!({"size": 3, "workerTemplate": {"spec": pod_spec(t)}});
    let set = json!({
        "apiVersion": API_VERSION, "kind": "LeaderWorkerSet", "metadata": {"name": "llm"},
        "spec": {"startupPolicy": startup_policy, "leaderWorkerTemplate": template},
    });
    t.apply(&set.to_string()).ok();
}

/// Makes a replica's `leader` or its `workers`, with the labels that the set's webhook would add.
fn make(t: &Scope, replica: u32, revision: &str, role: &str) {
    let name = format!("{revision}-{replica}-{role}");
    let (pods, worker_index) = if role == "leader" { (1, "0") } else { (2, "1") };
    let labels = json!({
        "of": name,
        "leaderworkerset.sigs.k8s.io/name": "llm",
        "leaderworkerset.sigs.k8s.io/group-index": replica.to_string(),
        "leaderworkerset.sigs.k8s.io/worker-index": worker_index,
        "leaderworkerset.sigs.k8s.io/template-revision-hash": revision,
    });
    let metadata =
        json!({"labels": labels, "annotations": {"leaderworkerset.sigs.k8s.io/size": "3"}});
    let set = json!({
        "apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": name},
        "spec": {
            "replicas": pods, "podManagementPolicy": "Parallel", "selector": {"matchLabels": {"of": name}},
            "template": {"metadata": metadata, "spec": pod_spec(t)},
        },
    });
    t.apply(&set.to_string()).ok();
}

fn remove(t: &Scope, replica: &str) {
    let names = ["leader", "workers"].map(|role| format!("{replica}-{role}"));
    t.kubectl(&["delete", "statefulsets", &names[0], &names[1]])
        .ok();
}

#[tokio::test]
async fn replicas_start_whole_and_in_turn_through_a_restart_and_an_update() {
    let t = alone_with_room("5").await;
    install(&t, CRD, "leaderworkersets.leaderworkerset.x-k8s.io").await;
    declare(&t, "LeaderCreated");
    make(&t, 0, "old", "leader");
    t.until_reason("llm-0", ReasonCode::MembersMissing).await;
    assert!(is_unbound(&t, "old-0").await);
    make(&t, 0, "old", "workers");
    t.until_pods("old-0", 3, "Running").await;

    // Scaled up, with room for only two more pods.
    make(&t, 1, "old", "leader");
    make(&t, 1, "old", "workers");
    t.until_reason("llm-1", ReasonCode::Resources).await;
    assert!(is_unbound(&t, "old-1").await);
    remove(&t, "old-1");

    t.kubectl(&[
        "delete",
        "pods",
        "-l",
        "leaderworkerset.sigs.k8s.io/group-index=0",
    ])
    .ok();
    t.until_pods("old-0", 3, "Running").await;

    // Updated, so that workers follow their leaders. No leader may take room that workers need.
    declare(&t, "LeaderReady");
    remove(&t, "old-0");
    make(&t, 0, "new", "leader");
    t.until_pods("new-0", 1, "Running").await;
    make(&t, 2, "new", "leader");
    t.until_reason("llm-2", ReasonCode::Resources).await;
    make(&t, 0, "new", "workers");
    t.until_pods("new-0", 3, "Running").await;
    assert!(is_unbound(&t, "new-2").await);
    remove(&t, "new-0");
    t.until_pods("new-2", 1, "Running").await;
}
