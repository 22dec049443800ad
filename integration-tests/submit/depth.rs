//! Deep backlogs, limits and crashes, in a stack whose window is small.

use kube::ResourceExt;
use serde_json::json;
use sluice_proto::v1;
use tonic::Code;
use tonic_types::StatusExt;

use super::until_no_pods;
use crate::harness::{Launch, ReasonCode, Scope, State};

const CONFIG: &str = "[queue]\nwindow = 2\nmax_backlog = 3000\ncalls_per_second = 50\n\
                      max_active_backlog = 40\n\
                      [controller]\nkeep_finished = \"20s\"\n";

async fn count(t: &Scope, sql: &'static str) -> i64 {
    sqlx::query_scalar(sql)
        .fetch_one(&t.database)
        .await
        .unwrap_or(-1)
}

async fn running(t: &Scope, job: &str) -> String {
    t.until_pods(job, 1, "Running").await[0].name_any()
}

fn array(t: &Scope, name: &str, array_size: i32, manifest: String) -> v1::Submission {
    v1::Submission {
        name: name.into(),
        array_size,
        ..t.submission(manifest)
    }
}

#[tokio::test]
async fn a_deep_backlog_stays_in_the_database_and_no_crash_loses_or_repeats_a_job() {
    let t = Scope::on(Launch::private().await.config(CONFIG).start()).await;
    only_the_front_is_in_memory(&t).await;
    crashes(&t).await;
    a_result_outlives_its_deleted_pod(&t).await;
    // `keep_finished` deletes them.
    until_no_pods(&t, "").await;
    unlike_jobs_are_limited(&t).await;

    let api = t.queue_api();
    let list = async || {
        api.clone()
            .list_jobs(v1::ListJobsRequest {
                page_size: 1,
                ..Default::default()
            })
            .await
    };
    let flood = async || {
        futures::future::join_all((0..150).map(|_| list()))
            .await
            .into_iter()
            .find_map(Result::err)
    };
    let refusal = t.eventually("the rate to be limited", flood).await;
    assert!(
        refusal.code() == Code::ResourceExhausted && refusal.get_details_retry_info().is_some(),
        "{refusal:?}"
    );
}

async fn only_the_front_is_in_memory(t: &Scope) {
    t.node("a").create().await;
    let deep = || array(t, "deep", 2500, t.pod("any").cpu("4").manifest());
    t.try_submit(deep()).await.unwrap();
    t.until_state("deep-0", State::Running).await;
    assert!(count(t, "select count(*) from sluice.jobs where not shelved").await <= 7);
    let waiting = "select waiting from dashboard.queues where name = 'default'";
    t.eventually("the backlog to be counted", async || {
        count(t, waiting).await == 2499
    })
    .await;
    let full = t.try_submit(deep()).await.unwrap_err();
    assert!(
        full.code() == Code::ResourceExhausted && full.message().contains("3000"),
        "{full:?}"
    );

    // A control reaches a job wherever it is in the line, and like jobs keep their order.
    t.sluice(&["prioritize", "-n", &t.namespace, "deep-2000", "--to", "5"])
        .ok();
    assert_eq!(
        t.cancel("deep-1500").await.unwrap().state(),
        v1::JobState::Cancelled
    );
    for (ending, next) in [("deep-2000", "deep-0"), ("deep-0", "deep-1")] {
        t.finish(&running(t, ending).await, 0).await;
        running(t, next).await;
    }
    t.until_state("deep-0", State::Succeeded).await;

    let cancel = async |validate_only| {
        let label_selector = "sluice.dev/array=deep".into();
        let request = v1::CancelJobsRequest {
            namespace: t.namespace.clone(),
            label_selector,
            validate_only,
        };
        t.queue_api()
            .cancel_jobs(request)
            .await
            .unwrap()
            .into_inner()
            .cancelled_count
    };
    let unfinished = count(
        t,
        "select count(*) from dashboard.jobs where finished_at is null",
    )
    .await;
    assert_eq!(unfinished, 2497);
    assert_eq!(
        [cancel(true).await, cancel(false).await, cancel(false).await],
        [unfinished, unfinished, 0]
    );
    t.until_all_closed().await;
    t.eventually("the backlog to be empty", async || {
        count(t, waiting).await == 0
    })
    .await;
    assert_eq!(count(t, "select count(*) from sluice.shelves").await, 0);
}

async fn unlike_jobs_are_limited(t: &Scope) {
    let queue = t.queue("unlike", json!({})).await;
    let huge = |cpus: u32| {
        let pod = t.pod("unlike").cpu(&cpus.to_string()).key("queue", &queue);
        t.submission(pod.label("unlike", "yes").manifest())
    };
    let request = v1::BatchSubmitJobsRequest {
        submissions: (100..140).map(huge).collect(),
        ..Default::default()
    };
    t.queue_api().batch_submit_jobs(request).await.unwrap();
    let refusal = t.eventually("a refusal", async || t.try_submit(huge(300)).await.err());
    let refusal = refusal.await;
    assert!(
        refusal.code() == Code::ResourceExhausted
            && refusal.message().contains("max_active_backlog"),
        "{refusal:?}"
    );
    let request = v1::CancelJobsRequest {
        namespace: t.namespace.clone(),
        label_selector: "unlike=yes".into(),
        validate_only: false,
    };
    t.queue_api().cancel_jobs(request).await.unwrap();
    t.until_all_closed().await;
}

async fn crashes(t: &Scope) {
    let pod = || t.pod("any").seconds(0.3).manifest();
    for victim in ["queue", "controller", "postgres"] {
        let request = v1::BatchSubmitJobsRequest {
            joint: None,
            submissions: vec![
                array(t, &format!("{victim}-pod"), 8, pod()),
                array(
                    t,
                    &format!("{victim}-job"),
                    2,
                    t.job("any", 2).seconds(0.3).manifest(),
                ),
                v1::Submission {
                    array_size: 2,
                    ..t.gang(&format!("{victim}-gang"), &[("w", 2, pod())])
                },
            ],
            idempotency_key: victim.into(),
            validate_only: false,
        };
        t.eventually("the API", async || {
            t.queue_api()
                .batch_submit_jobs(request.clone())
                .await
                .is_ok()
        })
        .await;
        t.until_in_flight(victim, 12).await;
        t.stack.kill(victim).await;
    }
    let succeeded =
        "select count(*) from dashboard.jobs where state = 'succeeded' and name not like 'deep%'";
    t.eventually("every job to succeed", async || {
        count(t, succeeded).await == 36
    })
    .await;
    t.until_all_closed().await;
    assert_eq!(count(t, "select count(*) from dashboard.jobs").await, 2536);
    let ran = "select count(distinct pod_uid) from sluice.assignments join sluice.jobs on id = job_id where name not like 'deep%'";
    assert_eq!(count(t, ran).await, 48);
}

async fn a_result_outlives_its_deleted_pod(t: &Scope) {
    t.submit(t.pod("fleeting").manifest()).await;
    t.submit(
        t.job("brief", 1)
            .spec(json!({"ttlSecondsAfterFinished": 0}))
            .manifest(),
    )
    .await;
    let pod = t.until_pods("brief", 1, "Running").await.remove(0);
    t.until_pods("fleeting", 1, "Running").await;
    t.stack.freeze("controller");
    t.finish("fleeting", 0).await;
    t.delete_pod("fleeting").await;
    t.finish(&pod.name_any(), 0).await;
    t.eventually("the Job to be deleted", async || {
        t.jobs()
            .get("brief")
            .await
            .unwrap()
            .metadata
            .deletion_timestamp
            .is_some()
    })
    .await;
    t.stack.kill("controller").await;
    t.until_reason("fleeting", ReasonCode::Completed).await;
    t.until_reason("brief", ReasonCode::Completed).await;
}
