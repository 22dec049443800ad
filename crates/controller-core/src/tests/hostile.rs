//! What a tenant can write where no webhook checks it.

use serde_json::{Value, json};
use sluice_model::{Ending, Lifetime, ReasonCode, WorkloadKind};

use super::blocker;
use crate::{
    testing::{Cluster, Manifest, job, key, object, pod},
    workloads::OWNER_PATIENCE,
};

fn at(second: u32) -> String {
    format!("2026-01-01T00:00:{second:02}Z")
}

fn signed(manifest: Manifest, submitter: &str, second: u32) -> Manifest {
    (manifest.key("submitter", submitter)).with("/metadata/creationTimestamp", at(second))
}

fn opted_in(second: u32) -> Value {
    let fields = json!({"f:metadata": {"f:labels": {"f:sluice.dev/managed": {}}}});
    let writer = json!({"time": at(second), "fieldsV1": fields});
    json!({"labels": {"sluice.dev/managed": "true"}, "managedFields": [writer]})
}

#[test]
fn a_submitter_is_believed_only_if_the_webhook_could_have_written_it() {
    let long = "f".repeat(513);
    for (written, second, believed) in [
        ("ada", 5, "ada"),
        ("ada", 4, ""),
        ("a\0", 5, ""),
        (&long, 5, ""),
    ] {
        let mut cluster = Cluster::default();
        cluster.put_namespace(opted_in(5));
        cluster.put_pod(signed(pod("p"), written, second));
        assert_eq!(cluster.report().spec.submitter, believed);
        cluster.put_owner(signed(object("set"), written, second));
        let replica = pod("replica").owned_by("ReplicaSet", "set");
        cluster.put_pod(replica.with("/metadata/creationTimestamp", at(9)));
        assert_eq!(cluster.report().spec.submitter, believed);
    }
}

#[test]
fn a_submitter_that_was_seen_before_the_opt_in_is_not_believed_even_in_the_same_second() {
    let mut cluster = Cluster::default();
    cluster.put_namespace(json!({}));
    cluster.put_pod(signed(pod("forged"), "ada", 5));
    cluster.put_namespace(opted_in(5));
    assert_eq!(cluster.report().spec.submitter, "");
    cluster.put_pod(signed(pod("stamped"), "ada", 6));
    assert_eq!(cluster.report().spec.submitter, "ada");
}

#[test]
fn a_made_up_owner_cannot_put_any_text_in_a_key() {
    let mut cluster = Cluster::default();
    cluster.put_pod(pod("p").owned_by("Job", &"\0".repeat(4000)));
    cluster.wait(OWNER_PATIENCE);
    let id = cluster.report().key.id;
    assert!(id.len() < 512 && !id.contains('\0'));
}

#[test]
fn a_placed_pod_keeps_its_workload_whatever_is_edited() {
    let grouped = |it: Manifest, name| it.key("group", name).key("group-size", "1");
    let timed = || grouped(pod("p").on("n"), "g").key("duration", "60");
    for edited in [grouped(timed(), "other"), pod("p").on("n")] {
        let mut cluster = Cluster::default();
        cluster.put_pod(timed());
        let before = cluster.report();
        assert!(matches!(before.spec.lifetime, Lifetime::Limited(_)));
        cluster.put_pod(edited);
        assert_eq!(cluster.reconnect(), [before]);
    }

    let running = || job("j", 1).marked("released");
    let mut cluster = Cluster::default();
    cluster.put_job(running());
    cluster.put_pod(pod("p").on("n").owned_by("Job", "j"));
    cluster.reports();
    cluster.put_job(grouped(running(), "g").key("suspension", ""));
    cluster.put_pod(pod("p").on("n"));
    let [report] = cluster.reconnect().try_into().unwrap();
    assert_eq!(report.key, key(WorkloadKind::Suspendable, "j"));
    assert_eq!((report.members.len(), report.ending), (1, None::<Ending>));
}

#[test]
fn a_pod_or_template_over_the_limits_waits_and_its_rules_are_not_sent() {
    let term = |number: u32| json!({"topologyKey": format!("key-{number}"), "labelSelector": {}});
    let terms: Value = (0..4000).map(term).collect();
    let path = "/spec/affinity/podAntiAffinity/requiredDuringSchedulingIgnoredDuringExecution";
    let mut cluster = Cluster::default();
    cluster.put_pod(pod("p").with(path, terms.clone()));
    cluster.put_job(job("j", 2).with(&format!("/spec/template{path}"), terms));
    let reports: [_; 2] = cluster.reports().try_into().unwrap();
    for report in reports {
        assert_eq!(blocker(&report), Some(ReasonCode::Unsupported));
        assert!(report.blocker.unwrap().message().contains("spec.affinity"));
        let shape = &report.spec.roles[0].shape;
        assert_eq!(
            (shape.anti_affinity.len(), shape.request.get("cpu")),
            (0, 1000)
        );
    }
}

#[test]
fn a_group_whose_unlike_pods_have_too_many_rules_between_them_waits() {
    let path = "/spec/affinity/podAntiAffinity/requiredDuringSchedulingIgnoredDuringExecution";
    let mut cluster = Cluster::default();
    for member in 0..64 {
        let term =
            |it: u32| json!({"topologyKey": format!("key-{member}-{it}"), "labelSelector": {}});
        let pod = pod(&format!("p{member}")).with(path, Value::from_iter((0..64).map(term)));
        cluster.put_pod(pod.key("group", "g").key("group-size", "64"));
    }
    let reason = cluster.report().blocker.unwrap();
    assert_eq!(reason.code, ReasonCode::Unsupported);
    assert!(reason.message().contains("64 kinds of pod have 4096 terms"));
}
