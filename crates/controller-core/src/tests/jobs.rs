use std::time::Duration;

use sluice_model::{Ending, InventoryChange, ReasonCode, Suspension, WorkloadKind};

use super::{blocker, counts};
use crate::{
    Batch, Slots,
    request::{JobRef, JobWrite, Write},
    testing::{Cluster, Manifest, job, key, pod},
    workloads::OWNER_PATIENCE,
};

fn worker(name: &str) -> Manifest {
    pod(name).owned_by("Job", "j")
}

#[test]
fn real_pods_fill_the_templates_role_without_changing_the_spec() {
    let mut cluster = Cluster::default();
    let gang = job("j", 3).key("min-available", "2");
    cluster.put_job(gang.clone());
    let parked = cluster.report();
    assert_eq!(
        (parked.suspension, parked.spec.minimum),
        (Suspension::Suspended, 2)
    );
    assert_eq!(counts(&parked), [(1, 3)]);
    cluster.put_job(gang.marked("released"));
    let index = serde_json::json!({"batch.kubernetes.io/job-completion-index": "0"});
    cluster.put_pod(worker("a").with("/metadata/labels", index));
    let released = cluster.report();
    assert_eq!(
        (released.suspension, released.spec),
        (Suspension::Resumed, parked.spec)
    );
}

#[test]
fn pods_unlike_the_template_are_left_standing_and_set_the_shape() {
    let mut cluster = Cluster::default();
    cluster.put_job(job("j", 3).marked("released"));
    cluster.report();
    let large = || worker("a").with("/spec/overhead/cpu", "1");
    cluster.put_pod(large());
    let report = cluster.report();
    assert_eq!(
        (report.suspension, counts(&report)),
        (Suspension::Untouched, vec![(2, 3)])
    );
    cluster.put_pod(large().on("n"));
    assert_eq!(cluster.report().suspension, Suspension::Resumed);
    cluster.delete_pod(large().on("n"));
    assert_eq!(counts(&cluster.report()), [(2, 3)]);
    cluster.put_job(
        job("j", 3)
            .marked("queue")
            .with("/spec/template/spec/overhead/cpu", "4"),
    );
    assert_eq!(counts(&cluster.report()), [(5, 3)]);
}

#[test]
fn gated_pods_are_left_standing_for_the_gate_to_be_lifted() {
    let mut cluster = Cluster::default();
    cluster.put_job(job("j", 1).marked("released"));
    cluster.put_pod(worker("a").gated("example.com/wait"));
    let report = cluster.reports().pop().unwrap();
    assert_eq!(
        (report.suspension, blocker(&report)),
        (Suspension::Untouched, Some(ReasonCode::SchedulingGate))
    );
}

#[test]
fn counts_add_up_to_the_slots_wanted() {
    let mut cluster = Cluster::default();
    let running = job("j", 4).marked("released");
    cluster.put_job(running.clone());
    cluster.put_pod(
        worker("theirs")
            .on("n")
            .with("/spec/schedulerName", "default-scheduler"),
    );
    for name in ["a", "b", "c"] {
        cluster.put_pod(worker(name).on("n"));
    }
    assert_eq!(counts(&cluster.report()), [(1, 3)]);
    cluster.put_job(running.with("/spec/parallelism", 2));
    let report = cluster.report();
    assert_eq!((counts(&report), report.spec.minimum), (vec![(1, 1)], 1));
    assert_eq!(report.members.len(), 3);
}

#[test]
fn a_job_is_blocked_by_its_user_or_by_wanting_nothing() {
    let mut cluster = Cluster::default();
    cluster.put_job(job("j", 1).marked("user"));
    let report = cluster.report();
    assert_eq!(
        (report.suspension, blocker(&report)),
        (Suspension::Untouched, Some(ReasonCode::Suspended))
    );
    cluster.put_job(job("idle", 1).with("/spec/parallelism", 0));
    assert_eq!(blocker(&cluster.report()), Some(ReasonCode::MembersMissing));
}

#[test]
fn a_change_of_quota_is_told_once_and_repeats_no_report() {
    let mut cluster = Cluster::default();
    cluster.put_job(job("j", 4).key("min-available", "3"));
    let charge = cluster.report().spec.quota_charge.clone().unwrap();
    assert_eq!((charge.under("pods"), charge.under("cpu")), (3, 3000));
    let left = |batch: Batch| match (&batch.inventory[..], batch.reports.len()) {
        ([InventoryChange::PutHeadroom(_, headroom)], _) => (headroom[0].left, batch.reports.len()),
        other => panic!("{other:?}"),
    };
    cluster.put_pod_quota("6", "4");
    assert_eq!(left(cluster.flush()), (2, 0));
    cluster.put_pod_quota("6", "4");
    assert!(!cluster.cache.has_news(cluster.now.instant));
    cluster.cache.open_stream(cluster.now);
    assert_eq!(left(cluster.flush()), (2, 1));
}

#[test]
fn a_job_is_a_gang_only_if_its_user_says_so() {
    let plain = || job("j", 2);
    for (manifest, is_gang) in [
        (plain(), false),
        (plain().key("min-available", "2"), true),
        (plain().key("topology-required", "rack"), true),
    ] {
        let mut cluster = Cluster::default();
        cluster.put_job(manifest.clone());
        assert_eq!(cluster.report().spec.is_gang, is_gang);

        let mut cluster = Cluster::default();
        let kept = manifest.marked("released").key("suspension", "");
        cluster.put_job(kept.with("/spec/managedBy", "example.com/other"));
        cluster.put_pod(worker("a"));
        let report = cluster.report();
        assert_eq!(report.key.kind, WorkloadKind::Group);
        assert_eq!(report.spec.is_gang, is_gang);
    }
}

#[test]
fn a_job_with_a_group_queues_only_through_its_pods() {
    let mut cluster = Cluster::default();
    let grouped = job("j", 2).marked("released").key("suspension", "");
    cluster.put_job(grouped.key("group", "g").key("group-size", "2"));
    cluster.put_pod(worker("a"));
    assert_eq!(cluster.report().key, key(WorkloadKind::Group, "g"));
}

#[test]
fn pods_of_an_unknown_job_have_vanished_until_it_appears() {
    let mut cluster = Cluster::default();
    cluster.put_pod(worker("a"));
    cluster.wait(OWNER_PATIENCE);
    let report = cluster.report();
    assert_eq!(
        (counts(&report), report.ending),
        (vec![(1, 0)], Some(Ending::Vanished))
    );
    cluster.put_job(job("j", 1).marked("released"));
    let report = cluster.report();
    assert_eq!((counts(&report), report.ending), (vec![(1, 1)], None));
}

#[test]
fn a_snapshot_waits_for_sizes_but_not_for_ever() {
    let mut cluster = Cluster::default();
    cluster.put_job(job("a", 1));
    cluster.put_job(job("b", 2));
    cluster.cache.open_stream(cluster.now);
    assert!(cluster.cache.flush(cluster.now).is_none());
    assert_eq!(
        std::iter::from_fn(|| cluster.cache.next_to_size(&Slots::new(1))).count(),
        1
    );
    assert!(!cluster.cache.has_news(cluster.now.instant));
    cluster.wait(Duration::from_secs(10));
    let batch = cluster.cache.flush(cluster.now).unwrap();
    assert_eq!((batch.synced, batch.reports.len()), (true, 2));
}

#[test]
fn an_event_from_before_our_patch_does_not_undo_it() {
    let mut cluster = Cluster::default();
    cluster.put_job(job("j", 1));
    let patched = serde_json::from_value(job("j", 1).marked("released").0).unwrap();
    let write = Write::Job(
        JobRef {
            kind: &sluice_workloads::BatchJob,
            name: "j".into(),
        },
        JobWrite::Resume(None),
    );
    cluster.cache.mark_written(
        &key(WorkloadKind::Suspendable, "j"),
        &write,
        Some(&patched),
        cluster.now,
    );
    cluster.put_job(job("j", 1));
    assert_eq!(cluster.report().suspension, Suspension::Resumed);
}
