use std::time::Duration;

use serde_json::{Value, json};
use sluice_model::{Ending, ReasonCode, Time, WorkloadKind};
use sluice_workloads::pod_charge;

use super::endings::assert_forgotten;

use crate::{
    Now, Slots, Trial,
    request::CleanupTask,
    testing::{Cluster, Manifest, job, key, pod},
};

fn submitted(manifest: Manifest) -> Manifest {
    (manifest.key("ticket", "abc.1")).with("/metadata/finalizers", json!(["sluice.dev/result"]))
}

fn member(name: &str) -> Manifest {
    submitted(pod(name).key("group", "abc-1").key("group-size", "2"))
}

fn exit(name: &str, state: &str, code: i32, second: u8) -> Value {
    let at = format!("1970-01-01T00:00:{second:02}Z");
    json!([{"name": name, state: {"terminated": {"exitCode": code, "finishedAt": at}}}])
}

fn exited(manifest: Manifest, code: i32, second: u8) -> Manifest {
    let phase = if code == 0 { "Succeeded" } else { "Failed" };
    (manifest.on("n").with("/status/phase", phase)).with(
        "/status/containerStatuses",
        exit("main", "state", code, second),
    )
}

fn release(pod: &str) -> CleanupTask {
    CleanupTask::ReleasePod(pod.into())
}

/// Does every cleanup, deleting what ended by this second.
fn cleanups(cluster: &mut Cluster, second: i64) -> Vec<CleanupTask> {
    let now = Now {
        wall: Time::from_seconds(second),
        ..cluster.now
    };
    let next = || {
        let (task, _) = cluster.cache.next_cleanup(&Slots::new(1), now)?;
        cluster.cache.finish_cleanup(task.clone(), true, now);
        Some(task)
    };
    std::iter::from_fn(next).collect()
}

#[test]
fn a_jobs_marks_are_its_own_and_its_exit_code_outlasts_its_pods() {
    let trace = "00-0af7651916cd43dd8448eb211c80319c-00ad6b7169203331-01";
    let mut cluster = Cluster::default();
    let manifest = job("j", 1).with("/metadata/labels/team", "a");
    cluster.put_job(manifest.key("trace", trace));
    let attempt = |name| submitted(pod(name)).owned_by("Job", "j");
    cluster.delete_pod(exited(attempt("second"), 2, 20));
    cluster.delete_pod(exited(attempt("first"), 9, 10));
    cluster.report();
    let [report] = cluster.reconnect().try_into().unwrap();
    assert_eq!((report.members.len(), report.exit_code), (0, Some(2)));
    assert_eq!((report.attempt_token, &*report.labels["team"]), (None, "a"));
    assert_eq!(report.spec.trace.unwrap().to_string(), trace);
}

#[test]
fn only_success_before_any_deletion_is_told_as_an_exit_code() {
    for (was_first, expected) in [(true, Some(0)), (false, None)] {
        let mut cluster = Cluster::default();
        let done = || exited(submitted(pod("p")), 0, 10);
        if was_first {
            cluster.put_pod(done());
        }
        cluster.put_pod(done().with("/metadata/deletionTimestamp", "1970-01-01T00:00:09Z"));
        assert_eq!(cluster.report().exit_code, expected);
    }
}

#[test]
fn a_restarted_container_counts_but_a_sidecar_or_a_stopped_peer_does_not() {
    let mut cluster = Cluster::default();
    let sidecar = json!([{"name": "side", "restartPolicy": "Always"}]);
    cluster.put_pod(
        (member("a").on("n").with("/spec/initContainers", sidecar))
            .with(
                "/status/containerStatuses",
                exit("main", "lastState", 3, 10),
            )
            .with(
                "/status/initContainerStatuses",
                exit("side", "state", 7, 20),
            ),
    );
    cluster.put_pod(exited(member("b"), 143, 30).deleting());
    let report = cluster.report();
    assert_eq!(report.exit_code, Some(3));
    assert_eq!(&*report.attempt_token.unwrap().token, "abc");
}

#[test]
fn a_finalizer_goes_only_after_a_commit_and_until_that_works() {
    let mut cluster = Cluster::default();
    cluster.put_pod(submitted(pod("p")).on("n"));
    cluster.report();
    cluster.put_pod(exited(submitted(pod("p")), 0, 10));
    cluster.flush();
    assert_eq!(cleanups(&mut cluster, 99), []);
    cluster.reconnect();
    let (cleanup, target) = cluster
        .cache
        .next_cleanup(&Slots::new(1), cluster.now)
        .unwrap();
    assert_eq!((&cleanup, &*target.object.uid), (&release("p"), "p"));
    cluster.cache.finish_cleanup(cleanup, false, cluster.now);
    assert_eq!(cleanups(&mut cluster, 9), []);
    cluster.wait(Duration::from_secs(2));
    assert_eq!(cleanups(&mut cluster, 9), [release("p")]);
    assert_eq!(
        cleanups(&mut cluster, 10),
        [CleanupTask::DeletePod("p".into())]
    );
    cluster.delete_pod(exited(pod("p").key("ticket", "abc.1"), 0, 10));
    assert_eq!(cluster.reports(), []);
    assert_eq!(cleanups(&mut cluster, 99), []);
    assert_forgotten(&cluster);
}

#[test]
fn whatever_is_being_deleted_is_released_if_it_has_an_attempt_token() {
    let mut cluster = Cluster::default();
    let finalizers = json!(["sluice.dev/result"]);
    cluster.put_pod(
        pod("stranger")
            .with("/metadata/finalizers", finalizers)
            .deleting(),
    );
    cluster.put_pod(submitted(pod("p")).deleting());
    cluster.put_job(submitted(job("waits", 1)));
    cluster.put_job(submitted(job("j", 1)).deleting());
    let reports = cluster.reports();
    let deleted = reports
        .iter()
        .filter(|it| it.ending == Some(Ending::Deleted));
    assert_eq!(deleted.filter(|it| it.attempt_token.is_some()).count(), 2);
    assert_eq!(
        cleanups(&mut cluster, 99),
        [
            release("p"),
            CleanupTask::ReleaseJob(key(WorkloadKind::Suspendable, "j"))
        ]
    );
}

#[test]
fn a_gangs_pods_are_released_one_by_one_but_kept_until_the_last_has_ended() {
    let mut cluster = Cluster::default();
    cluster.put_pod(exited(member("a"), 0, 10));
    cluster.put_pod(member("b").on("n"));
    cluster.report();
    assert_eq!(cleanups(&mut cluster, 99), [release("a")]);
    cluster.put_pod(exited(member("b"), 0, 20));
    cluster.report();
    assert_eq!(cleanups(&mut cluster, 19), [release("b")]);
    assert_eq!(
        cleanups(&mut cluster, 20),
        ["a", "b"].map(|pod| CleanupTask::DeletePod(pod.into()))
    );
}

#[test]
fn a_trial_has_the_spec_that_its_real_pods_report_and_leaves_no_trace() {
    let role = |name: &str, role: &str| {
        let manifest = member(name).key("group-size", "3").key("duration", "5m");
        manifest.with("/metadata/labels/role", role)
    };
    let mut cluster = Cluster::default();
    let part = |manifest: Manifest, count| {
        let pod: crate::objects::LeanPod = serde_json::from_value(manifest.0).unwrap();
        let charge = pod_charge(&Default::default());
        (
            cluster
                .cache
                .digester()
                .clone()
                .pod(&pod.metadata, &pod.spec, &pod.status, false),
            charge,
            count,
        )
    };
    let trial = Trial::Pods(vec![part(role("a", "a"), 1), part(role("b", "b"), 2)]);
    assert!(cluster.cache.judge(trial.clone(), cluster.now).is_none());

    cluster.put_namespace(serde_json::json!({"labels": {"sluice.dev/queue": "physics"}}));
    cluster.put_pod_quota("3", "3");
    let verdict = cluster.cache.judge(trial.clone(), cluster.now).unwrap();
    assert_eq!(
        (verdict.spec.queue.as_str(), verdict.obstacle),
        ("physics", None)
    );
    assert_forgotten(&cluster);
    for (name, label) in [("a", "a"), ("b0", "b"), ("b1", "b")] {
        cluster.put_pod(role(name, label));
    }
    // Pods that exist have been charged already.
    let mut spec = verdict.spec;
    assert_eq!(spec.quota_charge.take().unwrap().under("pods"), 3);
    assert_eq!(*cluster.report().spec, spec);

    cluster.put_pod_quota("2", "0");
    let verdict = cluster.cache.judge(trial, cluster.now).unwrap();
    assert_eq!(verdict.obstacle.unwrap().code, ReasonCode::ResourceQuota);
}
