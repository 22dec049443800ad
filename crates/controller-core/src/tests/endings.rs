use std::time::Duration;

use serde_json::json;
use sluice_model::{Ending, Phase};

use super::{counts, phases};
use crate::testing::{Cluster, Manifest, job, pod};

fn ended(manifest: Manifest, phase: &str) -> Manifest {
    manifest.on("n").with("/status/phase", phase)
}

pub(super) fn assert_forgotten(cluster: &Cluster) {
    assert!(cluster.cache.view().workloads.is_empty());
}

#[test]
fn a_deleted_pods_result_is_repeated_until_it_is_committed() {
    let mut cluster = Cluster::default();
    cluster.delete_pod(ended(pod("p"), "Succeeded"));
    let lost = cluster.flush().reports;
    assert_eq!(lost[0].ending, Some(Ending::Succeeded));
    assert_eq!(cluster.reconnect(), lost);
    assert_eq!(cluster.reconnect(), []);
    assert_forgotten(&cluster);
}

#[test]
fn a_committed_ending_is_told_again_only_to_a_new_stream() {
    let mut cluster = Cluster::default();
    cluster.put_pod(ended(pod("p"), "Succeeded"));
    let report = cluster.report();
    assert_eq!(cluster.reconnect(), [report]);
    cluster.delete_pod(ended(pod("p"), "Succeeded"));
    assert_eq!(cluster.reports(), []);
    assert_forgotten(&cluster);
}

#[test]
fn a_deleted_pod_holds_its_node_until_it_stops_and_does_not_then_fail() {
    let mut cluster = Cluster::default();
    cluster.put_pod(pod("p").on("n").deleting());
    let report = cluster.report();
    assert_eq!(phases(&report), [Phase::Terminating("n".into())]);
    assert_eq!(counts(&report), [(1, 0)]);
    assert_eq!(cluster.reconnect(), [report]);
    cluster.put_pod(ended(pod("p").deleting(), "Failed"));
    let report = cluster.report();
    assert_eq!(
        (report.members.len(), report.ending),
        (0, Some(Ending::Deleted))
    );
}

#[test]
fn what_a_relist_lacks_has_vanished() {
    let mut cluster = Cluster::default();
    cluster.put_job(job("j", 1));
    cluster.put_pod(pod("p").on("n"));
    cluster.reports();
    cluster.lose_all("Job");
    cluster.lose_all("Pod");
    let endings: Vec<_> = cluster.reports().into_iter().map(|r| r.ending).collect();
    assert_eq!(endings, [Some(Ending::Vanished), Some(Ending::Vanished)]);
    assert_forgotten(&cluster);
}

#[test]
fn a_deleted_job_keeps_its_result_until_its_pods_are_gone() {
    let mut cluster = Cluster::default();
    let complete = json!([{"type": "SuccessCriteriaMet", "status": "True"}]);
    let worker = || pod("a").owned_by("Job", "j").on("n");
    cluster.put_job(job("j", 1).marked("released"));
    cluster.put_pod(worker());
    cluster.delete_job(
        job("j", 1)
            .marked("released")
            .with("/status/conditions", complete),
    );
    let report = cluster.report();
    assert_eq!(
        (counts(&report), report.ending),
        (vec![(1, 0)], Some(Ending::Succeeded))
    );
    cluster.delete_pod(worker());
    let report = cluster.report();
    assert_eq!(
        (report.members.len(), report.ending),
        (0, Some(Ending::Succeeded))
    );
    assert_forgotten(&cluster);
}

#[test]
fn a_group_ends_with_its_last_pod() {
    let mut cluster = Cluster::default();
    let member = |name| pod(name).key("group", "g").key("group-size", "2");
    cluster.put_pod(member("b").on("n"));
    cluster.delete_pod(ended(member("a"), "Failed"));
    let report = cluster.report();
    assert_eq!(phases(&report), [Phase::Failed, Phase::Bound("n".into())]);
    assert_eq!(report.ending, None);
    cluster.delete_pod(ended(member("b"), "Succeeded"));
    let report = cluster.report();
    assert_eq!(
        (phases(&report), report.ending),
        (vec![Phase::Succeeded], Some(Ending::Deleted))
    );
    assert_forgotten(&cluster);
}

#[test]
fn a_standby_remembers_only_recent_deletions() {
    let mut cluster = Cluster::default();
    cluster.cache.close_stream();
    cluster.delete_pod(pod("old"));
    cluster.delete_job(job("older", 1));
    cluster.wait(Duration::from_secs(1));
    cluster.delete_pod(pod("new"));
    cluster.cache.forget_deletions(Duration::ZERO, cluster.now);
    let [only] = cluster.reconnect().try_into().unwrap();
    assert_eq!(&*only.name, "new");
    assert_forgotten(&cluster);
}
