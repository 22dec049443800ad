use std::time::Duration;

use serde_json::json;
use sluice_model::{
    Binding, Ending, InventoryChange, Lifetime, Phase, PodRef, ReasonCode, WorkloadKind,
};

use super::{blocker, counts, phases};
use crate::{
    request::Write,
    testing::{Cluster, Manifest, object, pod},
    workloads::OWNER_PATIENCE,
};

fn bind(name: &str) -> Write {
    let pod = PodRef {
        uid: name.into(),
        name: name.into(),
    };
    Write::Bind(Binding {
        pod,
        node: "n".into(),
        numa_nodes: Default::default(),
        slot: 0,
    })
}

fn member(name: &str) -> Manifest {
    pod(name).key("group", "g").key("group-size", "2")
}

#[test]
fn a_pod_costs_one_report_to_wait_and_one_to_be_bound() {
    let mut cluster = Cluster::default();
    cluster.put_pod(pod("p"));
    assert_eq!(phases(&cluster.report()), [Phase::Waiting]);
    cluster.mark_written(&bind("p"));
    assert_eq!(phases(&cluster.report()), [Phase::Bound("n".into())]);
    cluster.put_pod(pod("p").with("/metadata/annotations/note", "from before the bind"));
    cluster.put_pod(pod("p").on("n").with("/status/phase", "Running"));
    assert!(!cluster.cache.has_news(cluster.now.instant));
}

#[test]
fn other_schedulers_pods_reside_only_while_bound_and_unfinished() {
    let mut cluster = Cluster::default();
    let theirs = || pod("p").with("/spec/schedulerName", "default-scheduler");
    cluster.put_pod(theirs());
    assert!(!cluster.cache.has_news(cluster.now.instant));
    cluster.put_pod(theirs().on("n"));
    cluster.put_pod(
        pod("exempt")
            .on("n")
            .with("/metadata/namespace", "kube-system"),
    );
    let batch = cluster.flush();
    assert!(batch.reports.is_empty());
    assert!(matches!(
        batch.inventory[..],
        [
            InventoryChange::PutUnmanagedPod(_),
            InventoryChange::PutUnmanagedPod(_)
        ]
    ));
    cluster.put_pod(theirs().on("n").with("/status/phase", "Succeeded"));
    assert_eq!(
        cluster.flush().inventory,
        [InventoryChange::RemoveUnmanagedPod("p".into())]
    );
}

#[test]
fn keys_come_from_the_pod_then_its_owners_then_its_namespace() {
    let mut cluster = Cluster::default();
    cluster.put_namespace(json!({"labels": {"sluice.dev/queue": "tenant"}}));
    cluster.put_pod(
        pod("p")
            .owned_by("ReplicaSet", "set")
            .key("reservation", "false"),
    );
    cluster.put_owner(object("set").owned_by("Deployment", "web"));
    assert_eq!(cluster.reports(), []);
    cluster.put_owner(object("web").key("reservation", "true"));
    let spec = cluster.report().spec;
    assert_eq!((spec.queue.as_str(), spec.may_reserve), ("tenant", false));
    assert_eq!(spec.lifetime, Lifetime::Permanent);
    cluster.put_owner(object("web").key("queue", "web").key("duration", "60"));
    let spec = cluster.report().spec;
    assert_eq!(spec.queue.as_str(), "web");
    assert_eq!(spec.lifetime, Lifetime::Limited(Duration::from_secs(60)));
}

#[test]
fn a_made_up_owner_only_delays_its_own_pod() {
    let mut cluster = Cluster::default();
    cluster.put_owner(object("loop").owned_by("ReplicaSet", "loop"));
    cluster.put_pod(pod("orphan").owned_by("ReplicaSet", "nobody"));
    cluster.put_pod(pod("other").owned_by("ReplicaSet", "loop"));
    assert_eq!(&*cluster.report().name, "other");
    cluster.wait(OWNER_PATIENCE);
    assert_eq!(&*cluster.report().name, "orphan");
}

#[test]
fn a_pod_that_changes_workload_is_reported_in_both_at_once() {
    let mut cluster = Cluster::default();
    cluster.put_pod(pod("p"));
    cluster.report();
    cluster.put_pod(member("p"));
    let [left, joined] = cluster.flush().together.try_into().unwrap();
    assert_eq!(
        (left.ending, left.members.len()),
        (Some(Ending::Deleted), 0)
    );
    assert_eq!(
        (joined.key.kind, joined.members.len()),
        (WorkloadKind::Group, 1)
    );
}

#[test]
fn a_group_takes_the_highest_priority_and_the_longest_limit() {
    let mut cluster = Cluster::default();
    cluster.put_pod(member("a").key("duration", "60").with("/spec/priority", 7));
    cluster.put_pod(member("b").key("duration", "90"));
    cluster.put_pod(
        member("c")
            .on("n")
            .deleting()
            .with("/spec/overhead/cpu", "1"),
    );
    let report = cluster.report();
    assert_eq!(
        (&*report.name, report.spec.minimum, report.spec.priority),
        ("g", 2, 7)
    );
    assert_eq!(
        report.spec.lifetime,
        Lifetime::Limited(Duration::from_secs(90))
    );
    assert_eq!(counts(&report), [(1, 2), (2, 0)]);
}

#[test]
fn what_cannot_be_honoured_blocks_with_its_reason() {
    for (manifest, code) in [
        (
            pod("p").gated("example.com/wait"),
            ReasonCode::SchedulingGate,
        ),
        (pod("p").key("duration", "soon"), ReasonCode::InvalidKey),
        (pod("p").key("group", "sizeless"), ReasonCode::InvalidKey),
    ] {
        let mut cluster = Cluster::default();
        cluster.put_pod(manifest);
        assert_eq!(blocker(&cluster.report()), Some(code));
    }
}

#[test]
fn a_gated_latecomer_to_a_running_group_is_left_out() {
    let mut cluster = Cluster::default();
    cluster.put_pod(member("a").on("n"));
    cluster.put_pod(member("b").gated("example.com/wait"));
    let report = cluster.report();
    assert_eq!((blocker(&report), counts(&report)), (None, vec![(1, 1)]));
    cluster.put_pod(member("b"));
    assert_eq!(
        phases(&cluster.report()),
        [Phase::Bound("n".into()), Phase::Waiting]
    );
}

#[test]
fn a_pod_follows_its_claim_until_it_is_placed() {
    let mut cluster = Cluster::default();
    let volumes = json!([{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]);
    cluster.put_pod(pod("p").with("/spec/volumes", volumes));
    assert_eq!(blocker(&cluster.report()), Some(ReasonCode::ClaimNotReady));

    let put_volume = |cluster: &mut Cluster, zone: &str| {
        let labels = json!({"topology.kubernetes.io/zone": zone});
        cluster.put(
            "PersistentVolume",
            object("pv").with("/metadata/labels", labels),
        );
    };
    let marks = json!({"pv.kubernetes.io/bind-completed": "yes"});
    let claim = object("data").with("/metadata/annotations", marks);
    cluster.put(
        "PersistentVolumeClaim",
        claim.with("/spec/volumeName", "pv"),
    );
    put_volume(&mut cluster, "a");
    let waiting = cluster.report();
    assert_eq!(blocker(&waiting), None);
    assert_eq!(waiting.spec.roles[0].shape.volume_affinity.len(), 1);

    cluster.mark_written(&bind("p"));
    put_volume(&mut cluster, "b");
    assert_eq!(cluster.report().spec, waiting.spec);
}

#[test]
fn replicas_of_one_owner_share_a_service_and_a_queue_is_implied_until_named() {
    let mut cluster = Cluster::default();
    let mut spec = |manifest| {
        cluster.put_pod(manifest);
        cluster.wait(OWNER_PATIENCE);
        cluster.report().spec
    };
    let a = spec(pod("a").owned_by("ReplicaSet", "web"));
    let b = spec(
        pod("b")
            .owned_by("ReplicaSet", "web")
            .key("queue", "default"),
    );
    let daemon = spec(pod("c").owned_by("DaemonSet", "logs"));
    assert!(a.service.is_some() && a.service == b.service);
    assert!(daemon.service.is_some() && daemon.service != a.service);
    assert_eq!(daemon.lifetime, Lifetime::Permanent);
    assert_eq!(spec(pod("bare")).service, None);
    assert_eq!((a.queue_is_implied, b.queue_is_implied), (true, false));
    assert!(spec(member("m")).is_gang && !a.is_gang);
}

#[test]
fn a_bystander_is_reported_in_the_first_batch_of_anothers_flood() {
    let mut cluster = Cluster::default();
    (0..1000).for_each(|number| cluster.put_pod(pod(&number.to_string())));
    cluster.put_pod(pod("bystander").with("/metadata/namespace", "other"));
    let reports = cluster.cache.flush(cluster.now).unwrap().reports;
    assert!(reports.len() < 1000);
    assert_eq!(&*reports[1].name, "bystander");
}
