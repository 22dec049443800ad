//! `sluice disengage`.

use std::{fs, process::Command};

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{apply, deployment, pod_with_claim};
use crate::{
    cli::assert_has,
    harness::{Output, Scope, State},
};

const SERVICES: [&str; 5] = ["webhook", "controller", "queue", "matcher", "training"];

fn disengage(t: &Scope, args: &[&str]) -> Command {
    let mut command = t.stack.command("sluice");
    command.arg("disengage").args(args).arg("--save-dir");
    command.arg(t.stack.dir().join("saved"));
    command
}

/// Does not wait for a queue that is down.
fn without_queue(t: &Scope, args: &[&str]) -> Output {
    Output::of(disengage(t, args).env_remove("SLUICE_ADDR"))
}

fn uids(pods: &[Pod]) -> Vec<Option<String>> {
    pods.iter().map(ResourceExt::uid).collect()
}

async fn until_run_by_kubernetes(t: &Scope, prefix: &str, count: usize) {
    for pod in t.until_pods(prefix, count, "Running").await {
        let scheduler = pod.spec.unwrap().scheduler_name;
        assert_eq!(scheduler.as_deref(), Some("default-scheduler"), "{prefix}");
    }
}

async fn is_suspended(t: &Scope, job: &str) -> bool {
    t.jobs().get(job).await.unwrap().spec.unwrap().suspend == Some(true)
}

fn owned_by(kind: &str, owner: &impl ResourceExt) -> Value {
    let (name, uid) = (owner.name_any(), owner.uid());
    let owner =
        json!({"apiVersion": "v1", "kind": kind, "name": name, "uid": uid, "controller": true});
    json!({"metadata": {"ownerReferences": [owner]}})
}

/// One of everything that Sluice can hold. Nothing places it while the controller is frozen.
async fn create_waiting_work(t: &Scope) {
    let ours = json!({"schedulerName": "sluice"});
    t.job("waiting", 2).create().await;
    t.job("naming", 1).pod_spec(ours.clone()).create().await;
    t.job("held", 1).key("hold", "true").create().await;
    let paused = t.job("paused", 1).spec(json!({"suspend": true}));
    paused.create().await;
    let grouped = t.job("grouped", 2).group("gang", 2);
    grouped.spec(json!({"backoffLimit": 0})).create().await;
    deployment(t, "web", &json!({"app": "web"}), &t.pod("web"));
    deployment(
        t,
        "fixed",
        &json!({"app": "fixed"}),
        &t.pod("fixed").spec(ours),
    );

    let bare = t.pod("bare").label("team", "vision").create().await;
    apply(t, "v1", "ConfigMap", "of-bare", owned_by("Pod", &bare));
    let driver = t.pods().get("run-pod").await.unwrap();
    t.pod("executor")
        .with(owned_by("Pod", &driver))
        .create()
        .await;

    let volume = json!({"spec": {
        "storageClassName": "gated",
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "csi": {"driver": "example.com", "volumeHandle": "gated"},
    }});
    apply(t, "v1", "PersistentVolume", "gated", volume);
    let gated = pod_with_claim(t, "gated", "kubernetes.io/no-provisioner");
    let gates = gated.create().await.spec.unwrap().scheduling_gates;
    assert_eq!(gates.unwrap()[0].name, "sluice.dev/queue");
    for (prefix, count) in [("grouped", 2), ("web", 1), ("fixed", 1)] {
        t.until_pods(prefix, count, "Pending").await;
    }
}

#[tokio::test]
async fn with_sluice_down_all_that_it_held_is_run_by_kubernetes() {
    let t = Scope::private().await;
    t.node("a").cpu("32").create().await;
    t.pod("run-pod").create().await;
    t.job("run-job", 2).create().await;
    t.submit(t.pod("run-submitted").manifest()).await;
    let running = t.until_pods("run-", 4, "Running").await;

    t.stack.freeze("controller");
    create_waiting_work(&t).await;
    let full = Scope::on(t.stack.clone()).await;
    full.node("a").create().await;
    apply(
        &full,
        "v1",
        "ResourceQuota",
        "one",
        json!({"spec": {"hard": {"pods": 1}}}),
    );
    let admitted = async || full.pod("only").try_create().await.is_ok();
    full.eventually("the quota to admit a pod", admitted).await;
    let slurm = Scope::unmanaged(t.stack.clone()).await;
    let held = || json!({"metadata": {"finalizers": ["sluice.dev/slurm-in-use"]}});
    let partition = |name| {
        slurm
            .node(name)
            .label("sluice.dev/slurm-pool", name)
            .with(held())
    };
    let idle = partition("idle").create().await;
    let busy = partition("busy").create().await;
    let on_slurm = slurm.pod("on-slurm").spec(json!({"nodeName": busy}));
    on_slurm.create().await;
    let gated = uids(&t.pods_named("gated").await);
    SERVICES.iter().for_each(|name| t.stack.freeze(name));

    let everything = || {
        let kinds = "pods,jobs,namespaces,nodes,clusterrolebindings,mutatingwebhookconfigurations";
        let marks = "jsonpath={.items[*]['metadata.uid','metadata.labels','spec']}";
        t.kubectl(&["get", "-A", kinds, "-o", marks]).ok()
    };
    let before = everything();
    let plan = without_queue(&t, &["--dry-run"]).ok();
    let resumed = format!("job {}/waiting resumed (dry run)", t.namespace);
    assert_has(&plan, &[&resumed, "unless you add --keep-held"]);
    assert_has(&without_queue(&t, &[]).err(), &["nothing was changed"]);
    let unchosen = Output::of(disengage(&t, &["--yes"]).env_remove("KUBECONFIG"));
    assert_has(&unchosen.err(), &["choose the cluster"]);
    assert_eq!(everything(), before);

    let told = without_queue(&t, &["--yes", "--keep-held"]).ok();
    println!("{told}");
    let fixed = format!("deployment {}/fixed", t.namespace);
    let delete_busy = format!("kubectl delete node {busy}");
    assert_has(
        &told,
        &[&fixed, &delete_busy, "only in Postgres", "helm uninstall"],
    );
    for (prefix, count) in [("waiting", 2), ("grouped", 2)] {
        until_run_by_kubernetes(&t, prefix, count).await;
    }
    for prefix in ["naming", "web", "bare", "executor", "gated"] {
        until_run_by_kubernetes(&t, prefix, 1).await;
    }
    until_run_by_kubernetes(&full, "only", 1).await;
    let grouped = t.jobs().get("grouped").await.unwrap();
    assert_eq!(grouped.status.unwrap().failed, None);
    assert_eq!(
        t.pods().get("bare").await.unwrap().labels()["team"],
        "vision"
    );
    t.api::<ConfigMap>().get("of-bare").await.unwrap();
    assert_eq!(uids(&t.pods_named("gated").await), gated);
    assert!(is_suspended(&t, "paused").await && is_suspended(&t, "held").await);
    let still_running = t.until_pods("run-", 4, "Running").await;
    assert_eq!(uids(&still_running), uids(&running));
    let submitted = t.pods().get("run-submitted").await.unwrap();
    assert!(submitted.finalizers().is_empty());
    assert!(t.nodes().get_opt(&idle).await.unwrap().is_none());
    assert!(t.nodes().get(&busy).await.unwrap().finalizers().is_empty());
    slurm.until_pods("on-slurm", 1, "Running").await;
    assert_eq!(
        fs::read_dir(t.stack.dir().join("saved")).unwrap().count(),
        0
    );

    t.pod("later").create().await;
    until_run_by_kubernetes(&t, "later", 1).await;
    let again = without_queue(&t, &["--yes"]).ok();
    assert_has(&again, &["There is nothing to release."]);
    SERVICES.iter().for_each(|name| t.stack.thaw(name));
}

#[tokio::test]
async fn a_running_sluice_undoes_nothing_and_keeps_submitted_jobs_for_its_return() {
    let t = Scope::private().await;
    t.node("a").create().await;
    t.job("large", 1).cpu("8").create().await;
    t.pod("bare").cpu("8").create().await;
    t.submit(t.pod("submitted").cpu("8").manifest()).await;
    t.job("limited", 1).key("duration", "1h").create().await;
    let limited = t.until_pods("limited", 1, "Running").await;

    // A pod is not deleted unless its copy is safe.
    let saved = t.stack.dir().join("saved");
    fs::write(&saved, "a file, not a directory").unwrap();
    let bare = uids(&t.pods_named("bare").await);
    let output = Output::of(&mut disengage(&t, &["--yes"]));
    assert_has(
        &output.stdout,
        &["only in Postgres: 1 job.", "large resumed"],
    );
    assert_has(&output.err(), &["bare: left as it is", "run this again"]);
    assert_eq!(uids(&t.pods_named("bare").await), bare);
    fs::remove_file(&saved).unwrap();
    assert_has(&without_queue(&t, &["--yes"]).ok(), &["bare replaced"]);

    // The queue now finds room for the submitted job, and the controller tries to create it.
    t.node("b").cpu("32").create().await;
    for prefix in ["large", "bare"] {
        until_run_by_kubernetes(&t, prefix, 1).await;
    }
    let is_sent_back = async || t.row("submitted").await.unwrap().attempt > 1;
    t.eventually("its start to fail", is_sent_back).await;
    assert!(t.pods_named("submitted").await.is_empty());

    t.stack.stop(nix::sys::signal::Signal::SIGTERM);
    t.stack.resume();
    let t = Scope::named(t.stack.clone(), &t.namespace).await;
    t.until_state("submitted", State::Running).await;
    let still_running = t.until_pods("limited", 1, "Running").await;
    assert_eq!(uids(&still_running), uids(&limited));
    until_run_by_kubernetes(&t, "large", 1).await;
}
