//! Which nodes a job gets.

use std::collections::BTreeSet;

use super::*;

const RACK: &str = "example.com/rack";

/// Racks of two, three and two nodes, with one CPU each.
fn add_racks(sim: &Simulation) {
    for (rack, size) in [("r0", 2), ("r1", 3), ("r2", 2)] {
        (0..size).for_each(|it| sim.create(&node(&format!("{rack}-{it}"), 1).label(RACK, rack)));
    }
}

async fn nodes_of(sim: &Simulation, prefix: &str, pods: usize) -> BTreeSet<String> {
    let pods = until_running(sim, prefix, pods).await;
    pods.iter()
        .filter_map(|it| node_of(it))
        .map(String::from)
        .collect()
}

async fn racks_of(sim: &Simulation, job: &str) -> BTreeSet<String> {
    let nodes = nodes_of(sim, job, 3).await;
    nodes.iter().map(|it| it[..2].to_owned()).collect()
}

#[test]
fn a_required_topology_keeps_a_gang_in_one_rack_or_waiting() {
    tell(async |sim| {
        add_racks(sim);
        let gang = |name| job(&pod(name, 1, None), 3).key("topology-required", RACK);
        sim.create(&gang("first"));
        assert_eq!(racks_of(sim, "first").await, BTreeSet::from(["r1".into()]));
        sim.create(&gang("second"));
        let row = until_reason(sim, "second", ReasonCode::Resources).await;
        assert!(reason(&row).contains("rack"), "{row:?}");
    });
}

#[test]
fn a_preferred_topology_is_tight_when_it_can_be_and_wide_when_it_must() {
    tell(async |sim| {
        add_racks(sim);
        for (name, racks) in [("tight", 1), ("wide", 2)] {
            sim.create(&job(&pod(name, 1, None), 3).key("topology-preferred", RACK));
            assert_eq!(racks_of(sim, name).await.len(), racks);
        }
    });
}

#[test]
fn plain_pods_are_packed_and_kept_off_gpu_nodes() {
    tell(async |sim| {
        let gpus = json!({"status": {"allocatable": {"nvidia.com/gpu": "2"}}});
        sim.create(&node("a", 4).with(&gpus));
        sim.create(&node("b", 4));
        sim.create(&node("c", 4));
        for name in ["p0", "p1", "p2"] {
            sim.create(&pod(name, 1, None));
            until_state(sim, name, State::Running).await;
        }
        let used = nodes_of(sim, "p", 3).await;
        assert!(used.len() == 1 && !used.contains("a"), "{used:?}");
    });
}

#[test]
fn a_waiting_job_follows_each_change_of_a_node() {
    tell(async |sim| {
        let ready =
            |status| json!({"status": {"conditions": [{"type": "Ready", "status": status}]}});
        let taints = json!([{"key": "example.com/repair", "effect": "NoSchedule"}]);
        let closed = json!({"spec": {"unschedulable": true, "taints": taints}});
        let node = node("a", 4).with(&closed).with(&ready("False"));
        sim.create(&node);
        sim.create(&pod("p", 1, None).with(&json!({"spec": {"nodeSelector": {"disk": "ssd"}}})));
        for (obstacle, remedy) in [
            ("selector", json!({"metadata": {"labels": {"disk": "ssd"}}})),
            ("not ready", ready("True")),
            ("cordoned", json!({"spec": {"unschedulable": false}})),
            ("example.com/repair", json!({"spec": {"taints": null}})),
        ] {
            until_told(sim, "p", obstacle).await;
            sim.patch(&node, &remedy);
        }
        until_state(sim, "p", State::Running).await;
    });
}
