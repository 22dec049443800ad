//! Work outlasts a closed partition, a silent queue and the deletion of its node.

use std::fs;

use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, ResourceExt};
use serde_json::json;

use super::{NODE, Site};
use crate::harness::{ReasonCode, State, assert_says, phase_of};

const FINALIZER: &str = "sluice.dev/slurm-in-use";

pub(super) async fn run(site: &Site) {
    a_backlog_waits_while_its_partition_is_closed(site).await;
    jobs_run_on_whatever_becomes_of_their_node(site).await;
    jobs_run_on_though_kubernetes_would_collect_their_pods(site).await;
}

/// Leaves a line in `/disk/NAME` each time that it starts, and ends once `/disk/GATE` exists.
fn gated(name: &str, gate: &str) -> String {
    format!("echo up | tee -a /disk/{name}; until [ -e /disk/{gate} ]; do sleep 0.2; done")
}

async fn a_backlog_waits_while_its_partition_is_closed(site: &Site) {
    let t = &site.t;
    let set = |state: &str| {
        let state = format!("State={state}");
        site.slurm("scontrol", &["update", "PartitionName=slurm", &state])
    };
    let script = |name| gated(name, "reopened");
    site.pod("before", &script("before")).create().await;
    site.until_printed("before").await;

    set("DRAIN");
    // Sluice has yet to notice, so this one goes as far as sbatch.
    site.pod("unaware", &script("unaware")).create().await;
    let is_closed = async || {
        let node = t.nodes().get(NODE).await.unwrap();
        json!(node.spec)
            .to_string()
            .contains("sluice.dev/slurm-closed")
    };
    t.eventually("the node to be closed", is_closed).await;
    let impossible = site
        .pod("impossible", "true")
        .annotation("slurm.hpk.io/flags", "--tmp 800T");
    let said = super::refusals::submit(site, &impossible.manifest(), &["--dry-run"]).err();
    assert_says(&said, "has the disk for --tmp=800T");
    let tolerant = json!({"tolerations": [{"operator": "Exists"}]});
    let pod = site.pod("tolerant", &script("tolerant"));
    pod.pod_spec(tolerant).create().await;
    site.job("patient", 1, &script("patient")).create().await;
    t.submit(site.pod("sent", &script("sent")).manifest()).await;
    let backlog = ["tolerant", "patient", "sent"];
    for (state, word) in [
        ("DRAIN", "drained"),
        ("INACTIVE", "inactive"),
        ("DOWN", "down"),
    ] {
        set(state);
        let words = format!("partition is {word}");
        for name in backlog {
            (site.until_reason_says(name, ReasonCode::PoolClosed, &words)).await;
        }
        assert_says(&t.sluice(&["why", "sent"]).ok(), &words);
    }
    let is_shown = async || {
        t.sluice(&["get", "nodes"])
            .ok()
            .contains("SchedulingDisabled")
    };
    t.eventually("the node to be shown as closed", is_shown)
        .await;
    let either = t.job("elsewhere", 1).key("pool", "slurm,default");
    either.seconds(0.1).create().await;
    assert_eq!(
        t.until_state("elsewhere", State::Succeeded).await.pool,
        "default"
    );
    t.until_state("before", State::Running).await;

    set("UP");
    fs::write(site.disk.path().join("reopened"), "").unwrap();
    for name in backlog.into_iter().chain(["before", "unaware"]) {
        t.until_state(name, State::Succeeded).await;
        assert_eq!(site.written(name), "up\n", "{name}");
    }
}

async fn jobs_run_on_whatever_becomes_of_their_node(site: &Site) {
    let t = &site.t;
    let script = |name| gated(name, "recovered");
    site.pod("bare", &script("bare")).create().await;
    let job = site.job("retried", 1, &script("retried"));
    job.spec(json!({"backoffLimit": 3})).create().await;
    t.submit(site.pod("remade", &script("remade")).manifest())
        .await;
    t.submit(site.pod("unwanted", &script("unwanted")).manifest())
        .await;
    let kept = ["bare", "retried", "remade"];
    for name in kept.into_iter().chain(["unwanted"]) {
        t.until_state(name, State::Running).await;
        t.eventually("it to begin", async || !site.written(name).is_empty())
            .await;
    }
    let unwanted = site.until_submitted("unwanted").await;

    t.stack.freeze("queue");
    t.stack.kill("controller").await;
    a_controller_that_never_led_keeps_the_nodes(site).await;

    // With no controller, Kubernetes marks the node, and a cloud's controller then deletes it.
    t.stack.freeze("controller");
    t.set_ready(NODE, false).await;
    t.kubectl(&["delete", "node", NODE, "--wait=false"]).ok();
    // Kubernetes collects only the pods of a node that it cannot get.
    let deleted = t.nodes().get(NODE).await.unwrap();
    assert!(deleted.metadata.deletion_timestamp.is_some());
    t.kubectl(&["delete", "pod", "unwanted", "--force", "--wait=false"])
        .ok();
    t.stack.kill("controller").await;
    t.stack.thaw("queue");

    let has_stopped = async || {
        !site
            .slurm("squeue", &["-h", "-o%i"])
            .lines()
            .any(|it| it == unwanted)
    };
    t.eventually("the deleted pod's job to stop", has_stopped)
        .await;
    t.until_state("unwanted", State::Cancelled).await;
    site.pod("newcomer", "true").create().await;
    t.until_state("newcomer", State::Succeeded).await;
    assert_eq!(t.nodes().get(NODE).await.unwrap().uid(), deleted.uid());

    fs::write(site.disk.path().join("recovered"), "").unwrap();
    for name in kept {
        t.until_state(name, State::Succeeded).await;
    }
    until_replaced(site, deleted.uid()).await;
    for name in kept {
        assert_eq!(site.written(name), "up\n", "{name}");
        assert_eq!(t.sluice(&["logs", name]).ok(), "up\n", "{name}");
    }
    assert_eq!(site.written("unwanted"), "up\n");
    let is_withdrawn = async || t.nodes().get_opt("sluice-old").await.unwrap().is_none();
    t.eventually("the node of no partition to go", is_withdrawn)
        .await;
}

async fn jobs_run_on_though_kubernetes_would_collect_their_pods(site: &Site) {
    let t = &site.t;
    let script = |name| gated(name, "returned");
    site.pod("orphan", &script("orphan")).create().await;
    site.job("orphans", 1, &script("orphans")).create().await;
    let kept = ["orphan", "orphans"];
    for name in kept {
        t.until_state(name, State::Running).await;
    }

    t.stack.freeze("controller");
    t.kubectl(&["taint", "node", NODE, "example.com/leave:NoExecute"])
        .ok();
    let is_evicting = async || {
        t.kubectl(&["get", "events"])
            .ok()
            .contains("Marking for deletion")
    };
    t.eventually("Kubernetes to try an eviction", is_evicting)
        .await;
    t.patch_node(NODE, json!({"metadata": {"finalizers": null}}))
        .await;
    t.kubectl(&["delete", "node", NODE]).ok();
    // Its garbage collector comes 40 to 80 s later.
    let is_kept = async || {
        let pod = t.pods().get("orphan").await.unwrap();
        pod.metadata.deletion_timestamp.is_none() && phase_of(&pod) != "Failed"
    };
    t.throughout(5.0, "the pod is kept", is_kept).await;
    let was_refused = async || {
        let log = t.stack.log("kube-controller-manager");
        log.lines()
            .filter(|it| it.contains("gc_controller") && it.contains("sluice-slurm-pods"))
            .count()
            >= kept.len()
    };
    t.eventually("the garbage collector to be refused", was_refused)
        .await;

    t.stack.kill("controller").await;
    until_replaced(site, None).await;
    fs::write(site.disk.path().join("returned"), "").unwrap();
    for name in kept {
        t.until_state(name, State::Succeeded).await;
        assert_eq!(site.written(name), "up\n", "{name}");
        assert_eq!(t.sluice(&["logs", name]).ok(), "up\n", "{name}");
    }
}

async fn a_controller_that_never_led_keeps_the_nodes(site: &Site) {
    let t = &site.t;
    let leases = Api::<Lease>::namespaced(t.stack.client().await, "kube-node-lease");
    let beat = async || leases.get(NODE).await.unwrap().spec.unwrap().renew_time;
    let last = beat().await;
    t.set_ready(NODE, false).await;
    let is_alive = async || {
        let status = json!(t.nodes().get(NODE).await.unwrap().status);
        status["conditions"][0]["status"] == "True" && beat().await > last
    };
    t.eventually("the node to be ready, with a new heartbeat", is_alive)
        .await;

    // As version 0.1.0 made them.
    let old = json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": {"name": "sluice-old", "labels": {"sluice.dev/slurm-pool": "old"}},
        "spec": {"taints": [{"key": "sluice.dev/slurm", "effect": "NoSchedule"}]},
    });
    t.apply(&old.to_string()).ok();
    let upgraded = async || {
        let node = t.nodes().get("sluice-old").await.unwrap();
        (node.finalizers() == [FINALIZER]).then_some(node)
    };
    let old = t.eventually("the old node to be upgraded", upgraded).await;
    assert_eq!(old.labels()["kubernetes.azure.com/managed"], "false");
    assert_eq!(
        old.spec.unwrap().provider_id.unwrap(),
        "sluice://sluice-old"
    );

    let uid = t.nodes().get(NODE).await.unwrap().uid();
    t.kubectl(&["delete", "node", NODE, "--wait=false"]).ok();
    t.patch_node(NODE, json!({"metadata": {"finalizers": null}}))
        .await;
    until_replaced(site, uid).await;
}

async fn until_replaced(site: &Site, uid: Option<String>) {
    let is_replaced = async || {
        let node = site.t.nodes().get_opt(NODE).await.unwrap();
        node.is_some_and(|node| node.uid() != uid && node.finalizers() == [FINALIZER])
    };
    site.t
        .eventually("the node to be made again", is_replaced)
        .await;
}
