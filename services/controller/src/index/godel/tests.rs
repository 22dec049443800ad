use std::time::Duration;

use serde_json::json;
use sluice_model::{InventoryChange, PodRef, ReasonCode, Report};
use sluice_workloads::godel::Movement;

use super::{MovementDigest, Observation};
use crate::{
    Config,
    index::{
        self, Batch, Change, Eviction,
        testing::{Cluster, Manifest, pod},
    },
};

fn keeper(name: &str) -> Manifest {
    let keys = json!({
        "godel.bytedance.com/reservation": "true",
        "godel.bytedance.com/reservation-index": "web",
        "godel.bytedance.com/reservation-ttl": "999999",
    });
    pod(name).with("/metadata/annotations", keys)
}

fn with_keeper() -> Cluster {
    let mut cluster = Cluster::new();
    cluster.index.configure_godel(&Config::default());
    cluster.put_pod(keeper("old").on("a"));
    cluster.reports();
    cluster
}

/// For each change to an unmanaged pod, whether it puts a placeholder.
fn holds(batch: &Batch) -> Vec<bool> {
    let is_put = |it: &_| matches!(it, InventoryChange::PutUnmanagedPod(it) if it.placeholder);
    batch.inventory.iter().map(is_put).collect()
}

fn heirs(reports: &[Report]) -> Vec<&str> {
    let heirs = reports.iter().filter(|it| !it.spec.placeholders.is_empty());
    heirs.map(|it| &*it.name).collect()
}

#[test]
fn a_place_is_held_in_the_batch_that_frees_its_slot_for_one_earlier_heir() {
    let mut cluster = with_keeper();
    cluster.put_pod(keeper("old").on("a").deleting());
    cluster.put_pod(keeper("first"));
    cluster.put_pod(keeper("second"));
    let batch = cluster.flush();
    assert!(holds(&batch).is_empty() && heirs(&batch.reports).is_empty());

    cluster.delete_pod(keeper("old").on("a"));
    let batch = cluster.flush();
    assert_eq!(holds(&batch), [true]);
    assert_eq!(heirs(&batch.reports), ["first"]);

    cluster.delete_pod(keeper("first"));
    assert_eq!(heirs(&cluster.flush().reports), ["second"]);
    cluster.put_pod(keeper("second").on("a"));
    assert_eq!(holds(&cluster.flush()), [false]);
}

#[test]
fn a_place_lasts_no_longer_than_the_setting_and_leaves_nothing_behind() {
    let mut cluster = with_keeper();
    cluster.delete_pod(keeper("old").on("a"));
    cluster.reports();
    cluster.wait(Config::default().godel_longest_reservation);
    assert_eq!(holds(&cluster.flush()), [false]);
    cluster.wait(Duration::from_secs(60));
    assert!(cluster.index.godel.places.all.is_empty());
}

#[test]
fn a_pod_that_sluice_evicts_keeps_no_place_whichever_is_heard_of_first() {
    let mut cluster = with_keeper();
    (cluster.index).mark_evicted(&"old".into(), Eviction::Graceful);
    cluster.delete_pod(keeper("old").on("a"));
    assert!(holds(&cluster.flush()).is_empty());

    let mut cluster = with_keeper();
    cluster.delete_pod(keeper("old").on("a"));
    let old = PodRef {
        uid: "old".into(),
        name: "old".into(),
    };
    (cluster.index).forfeit_place(&"ns".into(), &old, cluster.now);
    assert_eq!(holds(&cluster.flush()), [false]);
}

#[test]
fn a_replacement_waits_for_a_departing_pod_only_so_long() {
    let (mut cluster, patience) = (with_keeper(), Duration::from_secs(120));
    let owner = json!({
        "owner": {"type": "RequestTemplate", "name": "web", "namespace": "ns"},
        "recommendedNodes": [{"node": "a", "desiredPodCount": 1}],
    });
    let object = json!({"spec": {"deletedTasks": [{"uid": "old"}]}, "status": {"owners": [owner]}});
    let digest = MovementDigest {
        movement: Movement::read(&object),
        version: "1".into(),
        patient_until: cluster.now + patience,
    };
    let seen = Observation::Movement(Change::Put("m".into(), digest));
    cluster.see(index::Observation::Godel(seen));
    let keys = json!({"godel.bytedance.com/request-template": "web"});
    let replacement = |name| pod(name).with("/metadata/annotations", keys.clone());
    cluster.put_pod(replacement("first"));
    let blocker = cluster.report().blocker;
    assert_eq!(blocker.unwrap().code, ReasonCode::Dependency);
    cluster.put_pod(replacement("second"));
    assert!(cluster.report().spec.suggested_nodes.is_empty());

    cluster.wait(patience);
    let report = cluster.report();
    assert_eq!(report.blocker, None);
    assert_eq!(report.spec.suggested_nodes, ["a".into()]);
}
