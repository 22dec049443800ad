//! The Slurm bridge, called directly, on a real Slurm with real Apptainer.
//!
//! The cases share one Slurm, so they are one test: first those that can run side by side, then
//! the faults one at a time.

mod faults;
mod rig;
mod site;

use std::collections::BTreeSet;

use sluice_proto::internal::{self, LaunchEnding, LaunchState, PodStatePhase};
use sluice_runtime::Service;
use tonic::Code;

use self::rig::Rig;
use crate::harness::Launch;

/// Runs until TERM, and then succeeds.
const OBEDIENT: &str =
    "trap 'echo term; exit 0' TERM; echo up; while true; do sleep 1 & wait; done";

// Starting the stack blocks, and the watch must go on answering pings meanwhile.
#[tokio::test(flavor = "multi_thread")]
async fn the_bridge_runs_pods_on_slurm_and_survives_faults() {
    let rig = &Rig::start(Launch::private().await.arg("--slurm").start()).await;
    the_partition_has_sinfos_capacity(rig);
    only_a_controller_may_call(rig).await;
    tokio::join!(
        slurm_receives_the_pods_options(rig),
        a_pod_runs_once_and_its_logs_outlive_its_launch(rig),
        a_refusal_ends_the_launch_with_its_reason(rig),
        a_job_that_can_never_run_is_cancelled(rig),
        cancelling_from_outside_fails_a_pod_whether_or_not_it_started(rig),
        stopping_one_member_leaves_the_other_running(rig),
        a_supervisor_that_cannot_start_is_a_launch_failure(rig),
    );
    // Alone, since its container must start within the limit.
    a_short_limit_is_kept_and_recorded_once(rig).await;
    gangs_span_nodes_and_are_packed_when_they_must_be(rig).await;
    site::run(rig).await;
    faults::run(rig).await;
}

fn phases(launch: &internal::Launch) -> Vec<PodStatePhase> {
    let states = launch.pods.iter().map(|pod| pod.state.clone());
    states.map(|s| s.unwrap_or_default().phase()).collect()
}

fn the_partition_has_sinfos_capacity(rig: &Rig) {
    let partition = rig.seen(|seen| seen.cluster.partitions[0].clone());
    assert_eq!((partition.pool.as_str(), partition.nodes), ("slurm", 4));
    let amounts = |resources: Option<internal::Resources>| {
        let amounts = resources.unwrap().amounts;
        ["cpu", "memory", "nvidia.com/gpu"].map(|name| amounts[name])
    };
    assert_eq!(amounts(partition.total), [16_000, 16 << 30, 8]);
    assert_eq!(amounts(partition.largest_node), [4000, 4 << 30, 2]);
}

async fn only_a_controller_may_call(rig: &Rig) {
    let mut queue = rig.client_as(Service::Queue);
    let refusal = queue.watch(internal::WatchRequest {}).await.unwrap_err();
    assert_eq!(refusal.code(), Code::PermissionDenied);
}

async fn slurm_receives_the_pods_options(rig: &Rig) {
    let mut request = rig.request("options", &[2], "true");
    request.pods[0].request.as_mut().unwrap().gpus = 1;
    request.time_limit_seconds = Some(5400);
    request.flags = "--comment 'two $(words)' -x n4 --begin now+1hour".into();
    let id = rig.run(&request).await;
    let shown = rig.slurm("scontrol", &["show", "job", &id]);
    for expected in [
        "JobName=options",
        "Account=physics",
        "Requeue=0",
        "TimeLimit=01:30:00",
        "CPUs/Task=2",
        "MinMemoryNode=100M",
        "gpu:1",
        "ExcNodeList=n4",
        "Comment=two $(words)",
    ] {
        assert!(shown.contains(expected), "no {expected} in {shown}");
    }
    let waiting = rig.until_launch("options", |l| l.pending_reason == "BeginTime");
    assert!(waiting.await.message.contains("for its start time"));
    rig.stop("options-0").await;
    rig.until_ended("options", LaunchEnding::Stopped).await;
    assert_eq!(rig.jobs_named("options"), ["CANCELLED"]);
}

async fn a_pod_runs_once_and_its_logs_outlive_its_launch(rig: &Rig) {
    let mut request = rig.request("once", &[1], "echo one; sleep 1; echo two; exit 3");
    let id = rig.run(&request).await;
    request.name = "renamed".into();
    let again = rig.submit(&request).await;
    assert_eq!(again.slurm_id().to_string(), id);
    let follow = internal::LogsRequest {
        follow: true,
        ..Default::default()
    };
    assert_eq!(rig.read_log("once-0", follow).await, "one\ntwo\n");
    let ended = rig.until_ended("once", LaunchEnding::Finished).await;
    assert_eq!(phases(&ended), [PodStatePhase::Failed]);
    assert_eq!(ended.pods[0].ending(), LaunchEnding::Unspecified);

    let namesake = internal::SubmitRequest {
        name: "once".into(),
        ..rig.request("namesake", &[1], "true")
    };
    assert_eq!(rig.submit(&namesake).await.name, "once-r2");
    for _ in 0..2 {
        let name = "once".into();
        let mut client = rig.client();
        client
            .acknowledge(internal::AcknowledgeRequest { name })
            .await
            .unwrap();
    }
    let tail = internal::LogsRequest {
        tail_lines: Some(1),
        limit_bytes: Some(2),
        ..Default::default()
    };
    assert_eq!(rig.read_log("once-0", tail).await, "tw");
    assert!(!rig.path("shared/pods/once-0/private").exists());
    assert!(rig.seen(|seen| seen.kept.contains("once-0")));

    for uid in ["once-0", "once-0", "namesake-0"].map(String::from) {
        rig.client()
            .remove(internal::RemoveRequest { uid })
            .await
            .unwrap();
    }
    rig.until("both to be gone", |seen| {
        let mut names = seen.launches.keys().chain(&seen.kept);
        !names.any(|name| name.starts_with("once") || name.starts_with("namesake"))
    })
    .await;
    for gone in ["pods/once-0", "pods/namesake-0", "launches/once-r2"] {
        assert!(!rig.path("shared").join(gone).exists(), "{gone}");
    }
    assert_eq!(rig.jobs_named("once-r2"), ["CANCELLED"]);
}

async fn a_refusal_ends_the_launch_with_its_reason(rig: &Rig) {
    type Spoil = fn(&mut internal::SubmitRequest);
    let cases: [(Spoil, &str); 5] = [
        (|r| r.namespace = "other".into(), "has no Slurm account"),
        (|r| r.flags = "-o elsewhere".into(), "--output is decided"),
        (|r| r.flags = "-C absent".into(), "Invalid feature"),
        (|r| r.partition = "absent".into(), "Invalid partition"),
        (|r| r.pods[0].containers[0].image = "/x.sif".into(), "image"),
    ];
    for (index, (spoil, told)) in cases.into_iter().enumerate() {
        let mut request = rig.request(&format!("refused{index}"), &[1], "true");
        spoil(&mut request);
        let launch = rig.submit(&request).await;
        assert_eq!(launch.pods[0].ending(), LaunchEnding::Refused);
        assert!(launch.message.contains(told), "{launch:?}");
    }
    let misnamed = rig.request("a/b", &[1], "true");
    let status = rig.client().submit(misnamed).await.unwrap_err();
    assert_eq!(status.code(), Code::InvalidArgument);
}

async fn a_job_that_can_never_run_is_cancelled(rig: &Rig) {
    rig.run(&rig.request("huge", &[20], "true")).await;
    let ended = rig.until_ended("huge", LaunchEnding::Unsatisfiable).await;
    assert!(ended.message.contains("PartitionConfig"), "{ended:?}");
    assert_eq!(rig.jobs_named("huge"), ["CANCELLED"]);
}

async fn cancelling_from_outside_fails_a_pod_whether_or_not_it_started(rig: &Rig) {
    let held = rig.submit(&rig.request("unstarted", &[1], "true")).await;
    let running = rig.run(&rig.request("started", &[1], OBEDIENT)).await;
    rig.until_running("started").await;
    rig.slurm("scancel", &[&held.slurm_id().to_string(), &running]);
    for name in ["unstarted", "started"] {
        let ended = rig.until_ended(name, LaunchEnding::Cancelled).await;
        assert_eq!(phases(&ended), [PodStatePhase::Failed]);
        assert_eq!(ended.started_at_millis.is_some(), name == "started");
    }
}

async fn a_short_limit_is_kept_and_recorded_once(rig: &Rig) {
    let mut request = rig.request("late", &[1], OBEDIENT);
    request.time_limit_seconds = Some(10);
    rig.run(&request).await;
    let ended = rig.until_ended("late", LaunchEnding::TimeLimit).await;
    let state = ended.pods[0].state.as_ref().unwrap();
    assert!(state.ended_at_millis() - ended.started_at_millis() >= 10_000);
    assert_eq!(rig.log("late-0").await, "up\nterm\n");
    assert_eq!(rig.jobs_named("late"), ["COMPLETED"]);
    let mut history = rig.seen(|seen| seen.history.clone());
    history.retain(|launch| launch.name == "late");
    assert!(
        history
            .iter()
            .all(|l| phases(l) != [PodStatePhase::Succeeded])
    );
    history.retain(|launch| launch.state() == LaunchState::Ended);
    assert_eq!(history, [ended]);
}

async fn stopping_one_member_leaves_the_other_running(rig: &Rig) {
    rig.run(&rig.request("pair", &[1, 1], OBEDIENT)).await;
    rig.until_running("pair").await;
    rig.stop("pair-0").await;
    let one_left = [PodStatePhase::Succeeded, PodStatePhase::Running];
    rig.until_launch("pair", |l| phases(l) == one_left).await;
    assert_eq!(rig.jobs_named("pair"), ["RUNNING"]);
    rig.stop("pair-1").await;
    rig.until_ended("pair", LaunchEnding::Stopped).await;
}

async fn a_supervisor_that_cannot_start_is_a_launch_failure(rig: &Rig) {
    rig.submit(&rig.request("broken", &[1], "true")).await;
    std::fs::remove_file(rig.path("shared/launches/broken/launch.json")).unwrap();
    rig.release("broken").await;
    let ended = rig.until_ended("broken", LaunchEnding::LaunchFailure).await;
    assert!(ended.message.contains("exited with 1"), "{ended:?}");
}

async fn gangs_span_nodes_and_are_packed_when_they_must_be(rig: &Rig) {
    for (name, cpus, nodes, components) in [
        ("like", &[1, 1][..], 2..=2, 1),
        ("unlike", &[1, 2, 1], 3..=3, 2),
        ("packed", &[2; 5], 3..=4, 1),
        ("mixed", &[3, 1, 3, 1, 2], 3..=3, 2),
    ] {
        rig.run(&rig.request(name, cpus, "hostname")).await;
        let ended = rig.until_ended(name, LaunchEnding::Finished).await;
        assert_eq!(phases(&ended), vec![PodStatePhase::Succeeded; cpus.len()]);
        let used: BTreeSet<_> = ended.pods.iter().map(|pod| &pod.node).collect();
        assert!(nodes.contains(&used.len()), "{name} ran on {used:?}");
        assert_eq!(rig.jobs_named(name).len(), components, "{name}");
        for pod in &ended.pods {
            assert_eq!(rig.log(&pod.uid).await.trim(), pod.name);
        }
    }
}
