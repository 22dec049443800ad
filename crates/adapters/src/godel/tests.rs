use std::time::Duration;

use serde_json::json;
use sluice_controller_core::{
    Batch,
    testing::{Cluster, Manifest, object, pod},
};
use sluice_model::{InventoryChange, ReasonCode, Report};

use crate::settings::Settings;

const LONGEST: Duration = Duration::from_hours(1);

fn reserving(name: &str) -> Manifest {
    let keys = json!({
        "godel.bytedance.com/reservation": "true",
        "godel.bytedance.com/reservation-index": "web",
        "godel.bytedance.com/reservation-ttl": "999999",
    });
    pod(name).with("/metadata/annotations", keys)
}

fn with_reserving_pod() -> Cluster {
    let settings = Settings {
        godel_longest_reservation: LONGEST,
        ..Settings::default()
    };
    let mut cluster = Cluster::with(crate::all(&settings));
    cluster.put_pod(reserving("old").on("a"));
    cluster.reports();
    cluster
}

/// For each change to an unmanaged pod, whether it puts a placeholder.
fn holds(batch: &Batch) -> Vec<bool> {
    let is_put = |it: &_| matches!(it, InventoryChange::PutUnmanagedPod(it) if it.placeholder);
    batch.inventory.iter().map(is_put).collect()
}

fn owners(reports: &[Report]) -> Vec<&str> {
    let owners = reports.iter().filter(|it| !it.spec.placeholders.is_empty());
    owners.map(|it| &*it.name).collect()
}

#[test]
fn a_placeholder_is_held_in_the_batch_that_frees_its_slot_for_one_earlier_pod() {
    let mut cluster = with_reserving_pod();
    cluster.put_pod(reserving("old").on("a").deleting());
    cluster.put_pod(reserving("first"));
    cluster.put_pod(reserving("second"));
    let batch = cluster.flush();
    assert!(holds(&batch).is_empty() && owners(&batch.reports).is_empty());

    cluster.delete_pod(reserving("old").on("a"));
    let batch = cluster.flush();
    assert_eq!(holds(&batch), [true]);
    assert_eq!(owners(&batch.reports), ["first"]);

    cluster.delete_pod(reserving("first"));
    assert_eq!(owners(&cluster.flush().reports), ["second"]);
    cluster.put_pod(reserving("second").on("a"));
    assert_eq!(holds(&cluster.flush()), [false]);
}

#[test]
fn a_placeholder_lasts_no_longer_than_the_setting_and_leaves_nothing_behind() {
    let mut cluster = with_reserving_pod();
    cluster.delete_pod(reserving("old").on("a"));
    cluster.reports();
    cluster.wait(LONGEST);
    assert_eq!(holds(&cluster.flush()), [false]);
    cluster.wait(Duration::from_secs(60));
    assert_eq!(cluster.statuses(), []);
    assert!(!cluster.adapters_state().contains("placeholder\""));
}

#[test]
fn a_pod_that_sluice_evicts_keeps_no_placeholder_whichever_is_heard_of_first() {
    let mut cluster = with_reserving_pod();
    cluster.evict("old");
    cluster.delete_pod(reserving("old").on("a"));
    assert!(holds(&cluster.flush()).is_empty());

    let mut cluster = with_reserving_pod();
    cluster.delete_pod(reserving("old").on("a"));
    cluster.evict("old");
    assert_eq!(holds(&cluster.flush()), [false]);
}

#[test]
fn a_replacement_waits_for_a_departing_pod_only_so_long() {
    let (mut cluster, patience) = (with_reserving_pod(), Duration::from_secs(120));
    let owner = json!({
        "owner": {"type": "RequestTemplate", "name": "web", "namespace": "ns"},
        "recommendedNodes": [{"node": "a", "desiredPodCount": 1}],
    });
    cluster.put(
        "Movement",
        object("m")
            .with("/spec/deletedTasks", json!([{"uid": "old"}]))
            .with("/status/owners", json!([owner])),
    );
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
