//! What a site's administrators do: close partitions, filter submissions, and set limits.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
};

use futures::future::join_all;
use nix::unistd::User;
use sluice_proto::internal::{self, LaunchEnding, LaunchState};

use super::rig::Rig;
use crate::harness::{Launch, Output};

pub(super) async fn run(rig: &Rig) {
    a_closed_partition_makes_launches_wait(rig).await;
    an_unknown_refusal_fails_one_launch_and_pauses_one_namespace(rig).await;
    a_job_that_a_filter_renames_and_moves_runs_once(rig).await;
    unlike_pods_on_a_node_get_gpus_of_their_own(rig).await;
}

async fn all_run_once(rig: &Rig, names: &[&str]) {
    let runs_once = async |name: &&str| {
        rig.until_launch(name, |l| l.slurm_id.is_some()).await;
        rig.release(name).await;
        rig.until_ended(name, LaunchEnding::Finished).await;
        assert_eq!(rig.log(&format!("{name}-0")).await, "ran\n");
    };
    join_all(names.iter().map(runs_once)).await;
}

/// Submits it once, and returns it when it has ended or says why it waits.
async fn offer(rig: &Rig, name: &str) -> internal::Launch {
    let request = rig.request(name, &[1], "echo ran");
    let _ = rig.client().submit(request).await;
    rig.until_launch(name, |l| !l.message.is_empty()).await
}

async fn a_closed_partition_makes_launches_wait(rig: &Rig) {
    let set = |state: &str| {
        let state = format!("state={state}");
        rig.slurm("scontrol", &["update", "partition=slurm", &state]);
    };
    rig.submit(&rig.request("early", &[1], "echo ran")).await;
    // The first usually reaches sbatch before the bridge has heard of the drain.
    for (state, word) in [
        ("drain", "drained"),
        ("inactive", "inactive"),
        ("down", "down"),
    ] {
        set(state);
        offer(rig, state).await;
        let told = format!("partition slurm, which is {word}");
        rig.until_launch(state, |l| l.message.contains(&told)).await;
    }
    rig.release("early").await;
    rig.until_launch("early", |l| l.pending_reason == "PartitionDown")
        .await;
    set("up");
    all_run_once(rig, &["early", "drain", "inactive", "down"]).await;
    assert_eq!(rig.jobs_named("drain"), ["COMPLETED"]);
}

/// The wrapper prints what a job_submit plugin's refusal looks like.
async fn an_unknown_refusal_fails_one_launch_and_pauses_one_namespace(rig: &Rig) {
    rig.wrap_sbatch(
        r#"case "$*" in *--account=physics*)
            echo 'sbatch: error: No interconnect, try again on Monday' >&2
            echo 'sbatch: error: Batch job submission failed: Unspecified error' >&2; exit 1
        esac; exec sbatch "$@""#,
    );
    let names = ["filtered0", "filtered1", "filtered2", "filtered3"];
    let mut spared = join_all(names.map(|name| offer(rig, name))).await;
    assert!(
        spared.iter().all(|l| l.message.contains("on Monday")),
        "{spared:?}"
    );
    spared.retain(|launch| launch.state() == LaunchState::Submitting);
    assert_eq!(spared.len(), 3);
    assert!(spared.iter().all(|launch| launch.paused), "{spared:?}");

    rig.restart().await;
    assert!(rig.seen(|seen| spared.iter().all(|it| seen.launches[&it.name].paused)));
    spared.push(offer(rig, "filtered4").await);
    assert!(spared[3].paused, "{spared:?}");

    let mut neighbour = rig.request("neighbour", &[1], "echo ran");
    neighbour.namespace = "annex".into();
    rig.submit(&neighbour).await;
    fs::remove_file(rig.path("sbatch")).unwrap();
    let spared = spared.iter().map(|launch| launch.name.as_str());
    all_run_once(rig, &Vec::from_iter(spared.chain(["neighbour"]))).await;
}

async fn a_job_that_a_filter_renames_and_moves_runs_once(rig: &Rig) {
    rig.wrap_sbatch(
        r#"for word do
            shift
            case $word in --job-name=*) word=--job-name=site;; --chdir=*) word=--chdir=/;; esac
            set -- "$@" "$word"
        done; exec sbatch "$@""#,
    );
    rig.submit(&rig.request("disguised", &[1], "echo ran"))
        .await;
    all_run_once(rig, &["disguised"]).await;
    assert_eq!(rig.jobs_named("site"), ["COMPLETED"]);
    fs::remove_file(rig.path("sbatch")).unwrap();
}

async fn unlike_pods_on_a_node_get_gpus_of_their_own(rig: &Rig) {
    let mut request = rig.request("gpus", &[2, 1, 1, 1, 1], "echo $CUDA_VISIBLE_DEVICES");
    for pod in &mut request.pods {
        (pod.request.as_mut().unwrap().gpus, pod.containers[0].gpus) = (1, 1);
    }
    rig.run(&request).await;
    let ended = rig.until_ended("gpus", LaunchEnding::Finished).await;
    let mut used = BTreeSet::new();
    for pod in &ended.pods {
        used.insert((&pod.node, rig.log(&pod.uid).await));
    }
    assert_eq!(used.len(), 5, "{used:?}");
    assert!(
        used.iter()
            .all(|(_, gpu)| ["0\n", "1\n"].contains(&gpu.as_str())),
        "{used:?}"
    );
}

/// Slurm exempts its own user and root, so the bridge runs as `nobody`, and its jobs never start.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root and Slurm 23.02 or later: run .ci/test-new-slurm"]
async fn the_bridge_stays_within_slurms_default_rate_limit() {
    let stack = Launch::private().await.arg("--slurm").start();
    let conf = stack.var("SLURM_CONF");
    let text = fs::read_to_string(&conf).unwrap() + "SlurmctldParameters=rl_enable\n";
    fs::write(&conf, text).unwrap();
    for (path, mode) in [(stack.dir().join("slurm"), 0o711), (conf.into(), 0o644)] {
        fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    }
    stack.kill("slurmctld").await;
    let nobody = User::from_name("nobody").unwrap().unwrap();
    let rig = &Rig::start_as(stack, Some(nobody.clone())).await;

    let submit_and_cancel = async |number| {
        let name = format!("paced{number}");
        let mut request = rig.request(&name, &[1], "true");
        request.flags = "--begin now+1hour".into();
        rig.run(&request).await;
        rig.until_launch(&name, |l| l.pending_reason == "BeginTime")
            .await;
        rig.stop(&format!("{name}-0")).await;
        rig.until_ended(&name, LaunchEnding::Stopped).await;
    };
    join_all((0..20).map(submit_and_cancel)).await;
    let was_limited = || rig.stack.log("slurmctld").contains("rate limit exceeded");
    assert!(!was_limited());

    // The limit was real.
    let is_limited = async || {
        let mut sinfo = rig.stack.command("sinfo");
        sinfo.uid(nobody.uid.as_raw()).gid(nobody.gid.as_raw());
        Output::of(&mut sinfo).ok();
        was_limited()
    };
    rig.stack
        .eventually("Slurm to back off an eager caller", is_limited)
        .await;
}
