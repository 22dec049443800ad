//! PyTorchJobs and TFJobs, from `kubectl apply` to their conditions.

mod policies;
mod slurm;
mod upstream;

use std::fs;

use k8s_openapi::api::core::v1::{Pod, Service};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams, Patch, PatchParams, PostParams},
    core::GroupVersionKind,
};
use serde_json::{Value, json};

use crate::harness::{Scope, Stack, State, node_of, shared};

const PYTORCH: &str = "PyTorchJob";

fn api(t: &Scope, group: &str, version: &str, kind: &str) -> Api<DynamicObject> {
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
    Api::namespaced_with(t.client.clone(), &t.namespace, &resource)
}

fn jobs(t: &Scope, kind: &str) -> Api<DynamicObject> {
    api(t, "kubeflow.org", "v1", kind)
}

/// A master and `workers` workers of one CPU each, which run until they are finished.
fn pytorch(name: &str, workers: i64, restart: &str, policy: Value) -> Value {
    let resources = json!({"requests": {"cpu": "1"}});
    let spec =
        json!({"containers": [{"name": "pytorch", "image": "none", "resources": resources}]});
    let role = |replicas| json!({"replicas": replicas, "restartPolicy": restart, "template": {"spec": spec}});
    json!({
        "apiVersion": "kubeflow.org/v1", "kind": PYTORCH, "metadata": {"name": name},
        "spec": {"runPolicy": policy, "pytorchReplicaSpecs": {"Master": role(1), "Worker": role(workers)}},
    })
}

async fn submit(t: &Scope, job: Value) {
    let (job, params) = (serde_json::from_value(job).unwrap(), PostParams::default());
    jobs(t, PYTORCH).create(&params, &job).await.unwrap();
}

async fn amend(t: &Scope, name: &str, patch: Value) {
    let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
    jobs(t, PYTORCH).patch(name, &params, &patch).await.unwrap();
}

/// Waits for the last condition to be `stage`, and returns its message and the whole status.
async fn until_kind(t: &Scope, kind: &str, name: &str, stage: &str) -> (String, Value) {
    t.eventually(&format!("the {kind} {name} to be {stage}"), async || {
        let status = jobs(t, kind).get(name).await.ok()?.data["status"].take();
        let last = status["conditions"].as_array()?.last()?;
        let message = last["message"].as_str()?.to_owned();
        (last["type"] == stage && last["status"] == "True").then(|| (message, status.clone()))
    })
    .await
}

async fn until(t: &Scope, name: &str, stage: &str) -> String {
    until_kind(t, PYTORCH, name, stage).await.0
}

/// Waits until exactly these pods of the job exist, each with a Service.
async fn until_left(t: &Scope, job: &str, expected: &[&str]) {
    let owned = ListParams::default().labels(&format!("training.kubeflow.org/job-name={job}"));
    let expected: Vec<_> = expected.iter().map(|it| format!("{job}-{it}")).collect();
    t.eventually(&format!("only {expected:?} to be left"), async || {
        let pods = t.pods().list(&owned).await.unwrap();
        let services = t.api::<Service>().list(&owned).await.unwrap();
        pods.iter().map(ResourceExt::name_any).eq(expected.clone())
            && services
                .iter()
                .map(ResourceExt::name_any)
                .eq(expected.clone())
    })
    .await;
}

/// Does something to a pod, and waits for its successor to run.
async fn until_replaced(t: &Scope, pod: &str, harm: impl Future<Output = ()>) {
    let old = t.pods().get(pod).await.unwrap().uid();
    harm.await;
    t.eventually(&format!("{pod} to be replaced"), async || {
        t.pods().get(pod).await.is_ok_and(|new| new.uid() != old)
    })
    .await;
    t.until_pods(pod, 1, "Running").await;
}

async fn with_room(cpus: &str) -> Scope {
    let t = Scope::shared().await;
    t.node("a").cpu(cpus).create().await;
    t
}

async fn start(t: &Scope, name: &str, restart: &str, policy: Value) {
    submit(t, pytorch(name, 1, restart, policy)).await;
    t.until_pods(name, 2, "Running").await;
    until(t, name, "Running").await;
}

fn env(pod: &Pod, name: &str) -> String {
    let env = pod.spec.as_ref().unwrap().containers[0]
        .env
        .iter()
        .flatten();
    let mut values = env.filter(|it| it.name == name).map(|it| it.value.clone());
    values.next().flatten().unwrap()
}

fn example(name: &str) -> Option<String> {
    Some(fs::read_to_string(shared(&format!("upstream/examples/{name}"))?).unwrap())
}

#[tokio::test]
async fn kubeflows_pytorch_example_runs_unchanged() {
    let Some(manifest) = example("kubeflow-pytorch.yaml") else {
        return;
    };
    let t = Scope::named(Stack::shared(), "kubeflow").await;
    let fence = "scheduler.alpha.kubernetes.io/node-selector=test=kubeflow";
    t.kubectl(&["annotate", "namespace", "kubeflow", fence])
        .ok();
    t.node("a").create().await;
    t.apply(&manifest).ok();
    let pods = t.until_pods("pytorch-simple", 2, "Running").await;
    assert_eq!(env(&pods[1], "MASTER_ADDR"), pods[0].name_any());
    assert_eq!(
        [env(&pods[1], "RANK"), env(&pods[1], "WORLD_SIZE")],
        ["1", "2"]
    );
    assert_eq!(pods[0].labels()["training.kubeflow.org/job-role"], "master");
    let service = t.api::<Service>().get(&pods[0].name_any()).await.unwrap();
    let service = service.spec.unwrap();
    assert_eq!(service.cluster_ip.unwrap(), "None");
    assert_eq!(service.ports.unwrap()[0].port, 23456);
    assert_eq!(
        t.until_state("pytorch-simple", State::Running).await.pods,
        2
    );

    t.finish("pytorch-simple-master-0", 0).await;
    let (_, status) = until_kind(&t, PYTORCH, "pytorch-simple", "Succeeded").await;
    assert_eq!(status["replicaStatuses"]["Worker"]["succeeded"], 1);
    t.finish("pytorch-simple-worker-0", 0).await;
    t.until_state("pytorch-simple", State::Succeeded).await;
}

async fn run_the_tensorflow_example(t: &Scope) {
    let Some(manifest) = example("kubeflow-tensorflow.yaml") else {
        return;
    };
    let name = "dist-mnist-for-e2e-test";
    t.apply(&manifest).ok();
    let pods = t.until_pods(name, 4, "Running").await;
    let config: Value = env(&pods[3], "TF_CONFIG").parse().unwrap();
    assert_eq!(config["task"], json!({"type": "worker", "index": 1}));
    let ps = format!("{name}-ps-0.{}.svc:2222", t.namespace);
    assert_eq!(config["cluster"]["ps"], json!([ps]));
    t.finish(&format!("{name}-chief-0"), 0).await;
    until_kind(t, "TFJob", name, "Succeeded").await;
}

#[tokio::test]
async fn kubeflows_tensorflow_example_runs_unchanged() {
    run_the_tensorflow_example(&with_room("4").await).await;
}

/// Needs room for four pods.
async fn take_turns(t: &Scope) {
    for name in ["one", "two"] {
        let policy = json!({"cleanPodPolicy": "Running"});
        submit(t, pytorch(name, 2, "Never", policy)).await;
    }
    let bound = async |name| {
        let pods = t.pods_named(name).await;
        pods.iter().filter_map(node_of).count()
    };
    let leader = async || match (bound("one").await, bound("two").await) {
        (3, _) => Some(("one", "two")),
        (_, 3) => Some(("two", "one")),
        _ => None,
    };
    let (first, second) = t.eventually("one gang to be bound", leader).await;
    t.until_state(second, State::Dispatched).await;
    t.throughout(1.0, "the other waits whole", async || {
        bound(second).await == 0
    })
    .await;
    for name in [first, second] {
        t.until_pods(name, 3, "Running").await;
        t.finish(&format!("{name}-master-0"), 0).await;
        until(t, name, "Succeeded").await;
    }
}

#[tokio::test]
async fn two_gangs_of_three_take_turns_in_room_for_four() {
    take_turns(&with_room("4").await).await;
}

#[tokio::test]
async fn workers_are_scaled_while_waiting_and_while_running() {
    let t = with_room("4").await;
    submit(&t, pytorch("j", 5, "Never", json!({}))).await;
    t.until_pods("j", 6, "Pending").await;
    for (workers, pods) in [("2", 3), ("3", 4), ("1", 2)] {
        t.kubectl(&["scale", "pytorchjob/j", "--replicas", workers])
            .ok();
        t.until_pods("j", pods, "Running").await;
    }
    until_left(&t, "j", &["master-0", "worker-0"]).await;
    t.until_slots(2).await;
}

#[tokio::test]
async fn an_invalid_job_fails_by_name_and_stalls_no_other() {
    let t = with_room("4").await;
    submit(&t, pytorch("huge", 2_000_000_000, "Never", json!({}))).await;
    let mut blank = pytorch("blank", 1, "Never", json!({}));
    let template = &mut blank["spec"]["pytorchReplicaSpecs"]["Worker"]["template"];
    template["spec"]["containers"][0]["image"] = "".into();
    submit(&t, blank).await;
    start(&t, "good", "Never", json!({})).await;
    for (name, field) in [
        ("huge", "Worker.replicas"),
        ("blank", "containers[0].image"),
    ] {
        assert!(until(&t, name, "Failed").await.contains(field));
        t.until_event(name, field).await;
    }
    t.until_pods("blank", 0, "Pending").await;
}
