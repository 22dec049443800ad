//! JobSets, whose Jobs are made here as their controller would, and other controllers that manage `suspend`.

use super::*;

const API_VERSION: &str = "jobset.x-k8s.io/v1alpha2";
const CRD: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: jobsets.jobset.x-k8s.io}
spec:
  group: jobset.x-k8s.io
  names: {kind: JobSet, plural: jobsets}
  scope: Namespaced
  versions:
    - name: v1alpha2
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
";

fn part(t: &Scope, name: &str, replicas: u32, pods: u32, needs: Value) -> Value {
    let template = json!({"spec": t.job(name, pods).build().spec});
    json!({"name": name, "replicas": replicas, "template": template, "dependsOn": needs})
}

async fn declare(t: &Scope, name: &str, parts: &[Value]) -> Value {
    install(t, CRD, "jobsets.jobset.x-k8s.io").await;
    let set = json!({
        "apiVersion": API_VERSION, "kind": "JobSet", "metadata": {"name": name},
        "spec": {"replicatedJobs": parts},
    });
    t.apply(&set.to_string()).ok();
    get(t, API_VERSION, "jobsets", name).await.unwrap()
}

async fn make_job(t: &Scope, set: &Value, part: usize, index: u32, restarts: &str) {
    let (meta, part) = (&set["metadata"], &set["spec"]["replicatedJobs"][part]);
    let names = [meta, part].map(|it| it["name"].as_str().unwrap());
    let owner = json!({
        "apiVersion": API_VERSION, "kind": "JobSet", "name": names[0], "uid": meta["uid"],
        "controller": true,
    });
    let job = t.job(&format!("{}-{}-{index}", names[0], names[1]), 1);
    let job = (job.with(part["template"].clone()))
        .with(json!({"metadata": {"ownerReferences": [owner]}}))
        .label("jobset.sigs.k8s.io/replicatedjob-name", names[1])
        .label("jobset.sigs.k8s.io/restart-attempt", restarts);
    assert_eq!(job.create().await.spec.unwrap().suspend, Some(false));
}

#[tokio::test]
async fn a_job_sets_jobs_start_together_and_again_after_a_restart() {
    let t = with_room("4").await;
    let set = declare(&t, "set", &[part(&t, "w", 2, 2, json!([]))]).await;
    for restarts in ["0", "1"] {
        make_job(&t, &set, 0, 0, restarts).await;
        t.until_pods("set-", 2, "Pending").await;
        t.until_reason("set", ReasonCode::MembersMissing).await;
        assert!(is_unbound(&t, "set-").await);
        make_job(&t, &set, 0, 1, restarts).await;
        t.until_pods("set-", 4, "Running").await;
        assert_eq!(t.until_state("set", State::Running).await.pods, 4);
        t.kubectl(&["delete", "jobs", "--all"]).ok();
        let are_gone = async || t.pods_named("set-").await.is_empty();
        t.eventually("its pods to go", are_gone).await;
    }
    assert_eq!(t.rows().await.len(), 2);
}

#[tokio::test]
async fn job_sets_whose_workers_follow_their_leaders_run_in_turn() {
    let t = alone_with_room("3").await;
    let needs = json!([{"name": "leader", "status": "Ready"}]);
    let parts = [
        part(&t, "leader", 1, 1, json!([])),
        part(&t, "w", 1, 2, needs),
    ];
    let sets = [
        declare(&t, "a", &parts).await,
        declare(&t, "b", &parts).await,
    ];
    make_job(&t, &sets[0], 0, 0, "0").await;
    t.until_state("a", State::Running).await;
    make_job(&t, &sets[1], 0, 0, "0").await;
    t.until_reason("b", ReasonCode::Resources).await;
    for (set, prefix) in sets.iter().zip(["a-", "b-"]) {
        t.until_pods(prefix, 1, "Running").await;
        make_job(&t, set, 1, 0, "0").await;
        finish_all(&t, prefix, 3).await;
    }
    t.until_state("b", State::Succeeded).await;
}

#[tokio::test]
async fn kueues_job_is_resumed_only_by_kueue_and_its_pods_still_queue() {
    let t = with_room("1").await;
    let job = t.job("j", 2).label("kueue.x-k8s.io/queue-name", "theirs");
    job.spec(json!({"suspend": true})).create().await;
    let resumed = t.patch_job("j", json!({"spec": {"suspend": false}})).await;
    assert_eq!(resumed.spec.unwrap().suspend, Some(false));
    t.until_reason("j", ReasonCode::Unsatisfiable).await;
    assert!(is_unbound(&t, "j-").await);
    t.node("b").create().await;
    finish_all(&t, "j-", 2).await;
    t.until_state("j", State::Succeeded).await;
    let job = t.jobs().get("j").await.unwrap();
    assert_eq!(job.metadata.generation, resumed.metadata.generation);
}
