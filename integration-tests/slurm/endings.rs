//! How pods on Slurm end, and what their jobs then say.

use serde_json::json;

use super::{OBEDIENT, Site};
use crate::harness::{JobRow, ReasonCode, State, assert_says};

const FLAGS: &str = "slurm.hpk.io/flags";

pub(super) async fn run(site: &Site) {
    tokio::join!(
        each_container_has_its_own_exit_code(site),
        a_job_cancelled_before_it_starts_fails_and_frees_its_slot(site),
        a_time_limit_is_recorded_once_and_keeps_the_logs(site),
        deletion_gives_the_grace_period_and_is_completed(site),
        a_refused_job_fails_with_slurms_reason(site),
        a_failed_probe_is_the_jobs_reason(site),
        a_jobs_pod_is_held_to_its_own_deadline(site),
        a_job_that_slurm_would_refuse_goes_to_its_other_pool(site),
    );
}

async fn until_failed(site: &Site, job: &str, code: ReasonCode) -> JobRow {
    let row = site.t.until_state(job, State::Failed).await;
    assert_eq!(row.reason_code.as_deref(), Some(code.as_str()), "{row:?}");
    row
}

async fn each_container_has_its_own_exit_code(site: &Site) {
    let containers = [
        site.container("good", "true"),
        site.container("bad", "exit 3"),
    ];
    let pod = site
        .pod("halves", "")
        .pod_spec(json!({"containers": containers}));
    pod.create().await;
    let status = json!(site.until_phase("halves", "Failed").await.status);
    let end = |index: usize| &status["containerStatuses"][index]["state"]["terminated"];
    assert_eq!([&end(0)["exitCode"], &end(1)["exitCode"]], [0, 3]);
    assert!(end(1)["message"].is_string());
    let job = until_failed(site, "halves", ReasonCode::WorkloadFailed).await;
    assert!(
        job.reason
            .unwrap()
            .contains("container bad exited with code 3")
    );
}

async fn a_job_cancelled_before_it_starts_fails_and_frees_its_slot(site: &Site) {
    let t = &site.t;
    site.pod("later", "true")
        .annotation(FLAGS, "--begin now+1hour")
        .create()
        .await;
    site.until_reason_says("later", ReasonCode::SlurmPending, "BeginTime")
        .await;
    site.slurm("scancel", &[&site.until_submitted("later").await]);
    let job = until_failed(site, "later", ReasonCode::SlurmEnded).await;
    assert!(
        job.reason
            .as_ref()
            .unwrap()
            .to_lowercase()
            .contains("cancel"),
        "{job:?}"
    );
    let is_freed = async || t.assignments(&job).await[0].released_at.is_some();
    t.eventually("its slot to be freed", is_freed).await;
}

async fn a_time_limit_is_recorded_once_and_keeps_the_logs(site: &Site) {
    let t = &site.t;
    site.pod("slow", OBEDIENT)
        .key("duration", "1h")
        .create()
        .await;
    site.until_printed("slow").await;
    t.until_state("slow", State::Running).await;
    t.use_up_time_limit("slow").await;
    let job = until_failed(site, "slow", ReasonCode::TimeLimit).await;
    let pod = site.until_phase("slow", "Failed").await;
    assert_eq!(pod.status.unwrap().reason.unwrap(), "DeadlineExceeded");
    assert_eq!(t.kubectl(&["logs", "slow"]).ok(), "up\nterm\n");
    let steps = t.transitions(&job).await;
    assert_eq!(
        steps
            .iter()
            .filter(|step| step.to_state == "failed")
            .count(),
        1
    );
    let version = pod.metadata.resource_version;
    let is_left_alone = async || {
        t.pods()
            .get("slow")
            .await
            .unwrap()
            .metadata
            .resource_version
            == version
    };
    t.throughout(1.5, "the pod is left alone", is_left_alone)
        .await;
}

async fn deletion_gives_the_grace_period_and_is_completed(site: &Site) {
    let t = &site.t;
    let script = OBEDIENT.replace("echo term", "sleep 1; echo term > /disk/farewell");
    site.pod("leaver", &script).create().await;
    site.until_printed("leaver").await;
    t.until_state("leaver", State::Running).await;
    t.delete_pod("leaver").await;
    let is_gone = async || t.pods().get_opt("leaver").await.unwrap().is_none();
    t.eventually("the pod to go", is_gone).await;
    assert_eq!(site.written("farewell"), "term\n");
    t.until_state("leaver", State::Cancelled).await;
}

async fn a_failed_probe_is_the_jobs_reason(site: &Site) {
    let probe =
        json!({"exec": {"command": ["false"]}, "failureThreshold": 1, "timeoutSeconds": 30});
    let pod = site
        .pod("stillborn", "sleep 1000")
        .container(json!({"startupProbe": probe}));
    pod.create().await;
    until_failed(site, "stillborn", ReasonCode::WorkloadFailed).await;
    assert_says(&site.t.sluice(&["why", "stillborn"]).ok(), "startup probe");
}

async fn a_refused_job_fails_with_slurms_reason(site: &Site) {
    let flags = json!({"metadata": {"annotations": {FLAGS: "--account other"}}});
    site.job("greedy", 1, "true").template(flags).create().await;
    let job = until_failed(site, "greedy", ReasonCode::SlurmRefused).await;
    assert!(job.reason.unwrap().contains("account"));
}

async fn a_jobs_pod_is_held_to_its_own_deadline(site: &Site) {
    let job = site.job("brief", 1, OBEDIENT);
    job.pod_spec(json!({"activeDeadlineSeconds": 3}))
        .create()
        .await;
    until_failed(site, "brief", ReasonCode::TimeLimit).await;
}

async fn a_job_that_slurm_would_refuse_goes_to_its_other_pool(site: &Site) {
    let jobs = [
        site.t.job("wide", 1).cpu("6"),
        site.t.job("typed-at", 1).container(json!({"stdin": true})),
    ];
    for job in jobs {
        let job = job.key("pool", "slurm,default").seconds(0.1).create().await;
        let row = site
            .t
            .until_state(&job.metadata.name.unwrap(), State::Succeeded)
            .await;
        assert_eq!((&*row.pool, row.attempt), ("default", 1));
    }
}
