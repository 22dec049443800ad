use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, json};
use sluice_model::{InventoryChange, Resources, Taint, TaintEffect};

use super::*;
use crate::{
    Change,
    inventory::InventoryEvent,
    io::Seen,
    testing::{Cluster, Manifest, object, pod},
};

/// A cluster, and the unmanaged pods that the queue has been told of.
struct Rig(Cluster, BTreeMap<PodUid, UnmanagedPod>);

fn asking(cpus: &str) -> Value {
    json!([{"name": "main", "resources": {"requests": {"cpu": cpus}}}])
}

fn set(name: &str) -> Manifest {
    object(name).with("/spec/template/spec/containers", asking("1"))
}

fn theirs(name: &str) -> Manifest {
    pod(name).with("/spec/schedulerName", "default-scheduler")
}

fn daemon(name: &str) -> Manifest {
    let test = json!({"key": "metadata.name", "operator": "In", "values": ["n"]});
    let path = "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution";
    let terms = json!({"nodeSelectorTerms": [{"matchFields": [test]}]});
    theirs(name).owned_by("DaemonSet", "d").with(path, terms)
}

fn node(taint: Option<&str>) -> Node {
    let taint = taint.map(|key| Taint {
        key: key.into(),
        value: String::new(),
        effect: TaintEffect::NoSchedule,
    });
    Node {
        name: "n".into(),
        allocatable: Resources::from_iter([("cpu", 4000), ("pods", 110)]),
        taints: taint.into_iter().collect(),
        ready: true,
        ..Node::default()
    }
}

impl Rig {
    fn with(node: Node) -> Self {
        let mut rig = Self(Cluster::default(), BTreeMap::new());
        rig.put_node(node);
        rig
    }

    fn put_node(&mut self, node: Node) {
        self.0.cache.observe(
            Seen::Inventory(InventoryEvent::Node(Change::Put("n".into(), node))),
            self.0.now,
        );
    }

    /// The CPUs that unmanaged pods have, after one more batch.
    fn cpus(&mut self) -> u64 {
        for change in self.0.flush().inventory {
            match change {
                InventoryChange::PutUnmanagedPod(it) => drop(self.1.insert(it.uid.clone(), it)),
                InventoryChange::RemoveUnmanagedPod(uid) => drop(self.1.remove(&uid)),
                _ => {}
            }
        }
        let each = self.1.values().map(|it| it.shape.request.get("cpu"));
        each.sum::<u64>() / 1000
    }

    fn cpus_after(&mut self, span: Duration) -> u64 {
        self.0.wait(span);
        self.cpus()
    }
}

#[test]
fn a_new_nodes_daemons_are_told_before_it_and_also_in_a_snapshot() {
    let mut rig = Rig::with(node(Some("node.kubernetes.io/not-ready")));
    rig.0.put("DaemonSet", set("d"));
    for _ in 0..2 {
        assert!(matches!(
            rig.0.flush().inventory[..],
            [
                InventoryChange::PutUnmanagedPod(_),
                InventoryChange::PutNode(_)
            ]
        ));
        rig.0.wait(PATIENCE * 10);
        rig.0.cache.open_stream(rig.0.now);
    }
}

#[test]
fn a_daemon_counts_once_from_before_it_exists_and_through_a_rolling_update() {
    let mut rig = Rig::with(node(None));
    rig.0.put("DaemonSet", set("d"));
    assert_eq!(rig.cpus(), 1);
    for name in ["old", "new"] {
        for pod in [
            daemon(name),
            daemon(name).on("n"),
            daemon(name).on("n").deleting(),
        ] {
            rig.0.put_pod(pod);
            assert_eq!(rig.cpus(), 1);
            assert!(rig.1.contains_key(name));
        }
        rig.0.delete_pod(daemon(name).on("n"));
        assert_eq!(rig.cpus(), 1);
    }
    rig.0.delete("DaemonSet", set("d"));
    assert_eq!(rig.cpus(), 0);
    assert!(rig.0.cache.arrivals().sites.is_empty());
}

#[test]
fn a_daemon_is_expected_at_the_size_that_admission_gave_the_last() {
    let mut rig = Rig::with(node(None));
    rig.0.put("DaemonSet", set("d"));
    let enlarged = || daemon("p").on("n").with("/spec/overhead/cpu", "1");
    rig.0.put_pod(enlarged());
    assert_eq!(rig.cpus(), 2);
    rig.0.delete_pod(enlarged());
    assert_eq!(rig.cpus(), 2);
}

#[test]
fn no_daemon_is_expected_where_none_would_be_bound() {
    let with =
        |path: &str, value: Value| set("d").with(&format!("/spec/template/spec{path}"), value);
    let partition = Node {
        backend: Backend::Slurm,
        ..node(None)
    };
    for (node, set, cpus) in [
        (node(Some("node.kubernetes.io/unschedulable")), set("d"), 1),
        (
            node(Some("gpu")),
            with("/tolerations", json!([{"operator": "Exists"}])),
            1,
        ),
        (node(Some("gpu")), set("d"), 0),
        (partition, set("d"), 0),
        (node(None), with("/nodeSelector/disk", json!("ssd")), 0),
        (node(None), with("/containers", asking("5")), 0),
        (
            node(None),
            with("/schedulingGates", json!([{"name": "g"}])),
            0,
        ),
        (node(None), with("/schedulerName", json!("sluice")), 0),
        (node(None), set("d").deleting(), 0),
    ] {
        let mut rig = Rig::with(node);
        rig.0.put("DaemonSet", set);
        assert_eq!(rig.cpus(), cpus);
    }
}

#[test]
fn a_daemon_set_whose_pods_never_come_is_given_up_on_however_often_it_is_made_again() {
    let mut rig = Rig::with(node(None));
    rig.0.put("DaemonSet", set("d"));
    assert_eq!((rig.cpus(), rig.cpus_after(PATIENCE)), (1, 0));
    rig.0.put("DaemonSet", set("another"));
    assert_eq!(rig.cpus(), 0);

    let mut rig = Rig::with(node(None));
    let held = ["a", "b", "c", "d"].map(|name| {
        rig.0.put("DaemonSet", set(name));
        let held = rig.cpus();
        rig.0.wait(PATIENCE / 3);
        rig.0.delete("DaemonSet", set(name));
        held
    });
    assert_eq!(held, [1, 1, 1, 0]);
    rig.0
        .put("DaemonSet", set("e").with("/metadata/namespace", "other"));
    assert_eq!(rig.cpus(), 1);
}

#[test]
fn a_pending_daemon_keeps_its_room_only_while_room_is_what_it_lacks() {
    let told = |message: &str| {
        let condition = json!({"type": "PodScheduled", "status": "False", "message": message});
        daemon("p").with("/status/conditions", json!([condition]))
    };
    for (pod, cpus) in [
        (told("0/1 nodes are available: 1 Insufficient cpu."), (1, 1)),
        (told("persistentvolumeclaim not found"), (1, 0)),
        (daemon("p"), (1, 0)),
        (daemon("p").gated("example.com/wait"), (0, 0)),
        (daemon("p").owned_by("ReplicaSet", "r"), (0, 0)),
    ] {
        let mut rig = Rig::with(node(None));
        rig.0.put_pod(pod);
        assert_eq!((rig.cpus(), rig.cpus_after(PATIENCE)), cpus);
    }
}

#[test]
fn a_nominated_pod_holds_room_if_it_fits_beside_the_unmanaged_pods_that_stay() {
    let mut rig = Rig::with(node(None));
    let large = || {
        theirs("large")
            .on("n")
            .with("/spec/containers", asking("4"))
    };
    rig.0.put_pod(large());
    rig.0
        .put_pod(theirs("p").with("/status/nominatedNodeName", "n"));
    assert_eq!(rig.cpus(), 4);
    rig.0.put_pod(large().deleting());
    assert_eq!(rig.cpus(), 5);
    rig.0.delete_pod(large());
    assert_eq!(rig.cpus_after(PATIENCE * 10), 1);
    rig.0.put_pod(theirs("p"));
    assert_eq!(rig.cpus(), 0);
}
