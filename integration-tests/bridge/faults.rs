//! Cases that kill or freeze something, and so run one at a time.

use std::fs;

use nix::sys::signal::Signal;
use sluice_proto::internal::{LaunchEnding, LaunchState, PodStatePhase};

use super::{OBEDIENT, phases, rig::Rig};
use crate::harness::{descendants, is_alive};

pub(super) async fn run(rig: &Rig) {
    killed_between_sbatch_and_recording_the_id(rig).await;
    a_job_made_after_sbatch_failed_is_cancelled(rig).await;
    a_silent_slurm_ends_nothing(rig).await;
    a_lost_job_whose_id_is_reused_is_submitted_again(rig).await;
    a_failed_node_fails_its_pod(rig).await;
    stopping_the_stack_cancels_jobs_and_it_resumes(rig).await;
}

async fn runs_once(rig: &Rig, name: &str) {
    rig.release(name).await;
    rig.until_ended(name, LaunchEnding::Finished).await;
    assert_eq!(rig.log(&format!("{name}-0")).await, "ran\n");
}

async fn killed_between_sbatch_and_recording_the_id(rig: &Rig) {
    let request = rig.request("orphan", &[1], "echo ran");
    let before = rig.seen(|seen| seen.launches.clone());
    rig.intercept_sbatch(r#"sbatch "$@" >id && mv id made; exec sleep 5"#);
    let (mut client, made) = (rig.client(), rig.path("made"));
    tokio::select! {
        answer = client.submit(request.clone()) => panic!("it answered: {answer:?}"),
        () = rig.until_file(&made) => rig.restart().await,
    }
    let id = rig.submit(&request).await.slurm_id().to_string();
    assert_eq!(id, fs::read_to_string(made).unwrap().trim());
    runs_once(rig, "orphan").await;
    assert_eq!(rig.jobs_named("orphan"), ["COMPLETED"]);

    let mut after = rig.seen(|seen| seen.launches.clone());
    after.remove("orphan");
    assert_eq!(before, after, "a restart changed launches that had ended");
}

/// The first sbatch times out, and its job appears only after the second's.
async fn a_job_made_after_sbatch_failed_is_cancelled(rig: &Rig) {
    rig.intercept_sbatch(
        r#"(timeout 90 sh -c 'until [ -e go ]; do sleep 0.1; done' && sbatch "$@") >/dev/null 2>&1 &
        echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1"#,
    );
    rig.submit(&rig.request("twin", &[1], "echo ran")).await;
    fs::write(rig.path("go"), "").unwrap();
    let is_cancelled = async || rig.jobs_named("twin") == ["CANCELLED", "PENDING"];
    rig.stack.eventually("the duplicate", is_cancelled).await;
    runs_once(rig, "twin").await;
}

async fn a_silent_slurm_ends_nothing(rig: &Rig) {
    rig.run(&rig.request("patient", &[1], OBEDIENT)).await;
    rig.until_running("patient").await;
    rig.stack.freeze("slurmctld");
    let request = rig.request("frozen", &[1], "echo ran");
    let status = rig.client().submit(request.clone()).await.unwrap_err();
    assert_eq!(status.code(), tonic::Code::Unavailable);
    rig.until("silence", |seen| !seen.cluster.answering).await;
    rig.stack.thaw("slurmctld");

    rig.submit(&request).await;
    runs_once(rig, "frozen").await;
    let patient = rig.seen(|seen| seen.launches["patient"].clone());
    assert_eq!(patient.state(), LaunchState::Running);
    rig.stop("patient-0").await;
    rig.until_ended("patient", LaunchEnding::Stopped).await;
}

/// slurmctld comes back with its jobs as they were before the submission. Another launch's job,
/// which ran while the bridge was down, is gone too, as if it had been purged.
async fn a_lost_job_whose_id_is_reused_is_submitted_again(rig: &Rig) {
    let saved = rig.stack.dir().join("slurm/state/job_state");
    rig.stack.kill("slurmctld").await;
    rig.submit(&rig.request("barrier", &[1], "true")).await;
    let read = async || fs::read(&saved).ok();
    let earlier = rig.stack.eventually("Slurm's state", read).await;
    let purged = rig.submit(&rig.request("purged", &[1], "echo ran")).await;
    let lost = rig.submit(&rig.request("lost", &[1], "echo ran")).await;
    rig.kill();
    rig.slurm("scontrol", &["release", &purged.slurm_id().to_string()]);
    let has_run = async || rig.jobs_named("purged") == ["COMPLETED"];
    rig.stack.eventually("the job to end", has_run).await;

    rig.stack.freeze("slurmctld");
    fs::write(&saved, earlier).unwrap();
    rig.stack.kill("slurmctld").await;
    let stranger = ["--parsable", "--hold", "-Jstranger", "--wrap=true"];
    let next_id = || {
        rig.slurm("sbatch", &stranger)
            .trim()
            .parse::<u32>()
            .unwrap()
    };
    let reused = std::iter::repeat_with(next_id).find(|&id| id >= lost.slurm_id());
    assert_eq!(reused, lost.slurm_id);

    rig.restart().await;
    runs_once(rig, "lost").await;
    runs_once(rig, "purged").await;
    assert!(rig.jobs_named("purged").is_empty());
    assert!(rig.jobs_named("stranger").iter().all(|s| s == "PENDING"));
}

async fn a_failed_node_fails_its_pod(rig: &Rig) {
    rig.run(&rig.request("doomed", &[1], OBEDIENT)).await;
    let node = format!("node={}", rig.until_running("doomed").await.pods[0].node);
    rig.slurm("scontrol", &["update", &node, "state=down", "reason=test"]);
    let ended = rig.until_ended("doomed", LaunchEnding::NodeFailure).await;
    assert_eq!(phases(&ended), [PodStatePhase::Failed]);
    // A node that is merely down comes back as soon as it answers.
    rig.slurm("scontrol", &["update", &node, "state=drain", "reason=test"]);
    rig.until("less capacity", |seen| {
        seen.cluster.partitions[0].nodes == 3
    })
    .await;
    rig.slurm("scontrol", &["update", &node, "state=resume"]);
}

async fn stopping_the_stack_cancels_jobs_and_it_resumes(rig: &Rig) {
    rig.run(&rig.request("last", &[1], OBEDIENT)).await;
    rig.until_running("last").await;
    let shared = rig.path("shared/launches").display().to_string();
    let is_task = |pid: &u32| {
        let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        line.contains("run-pod") && line.contains(&shared)
    };
    let tasks: Vec<_> = descendants(1).into_iter().filter(is_task).collect();
    assert!(!tasks.is_empty());
    let roots = tasks.into_iter().chain([rig.stack.own_pid()]);
    let processes: Vec<_> = roots.flat_map(descendants).collect();

    assert!(rig.stack.stop(Signal::SIGTERM).success());
    let are_gone = async || !processes.iter().copied().any(is_alive);
    rig.stack.eventually("every process to end", are_gone).await;
    rig.stack.resume();
    rig.until_ended("last", LaunchEnding::Cancelled).await;
    rig.submit(&rig.request("resumed", &[1], "echo ran")).await;
    runs_once(rig, "resumed").await;
}
