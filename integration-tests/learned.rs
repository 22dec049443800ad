//! Runtimes that are learned, and the start times that rest on them.

use k8s_openapi::api::batch::v1::CronJob;
use serde_json::{Value, json};

use crate::harness::{Launch, ReasonCode, Scope, State, assert_says};

fn why(t: &Scope, job: &str) -> String {
    t.sluice(&["why", job, "-n", &t.namespace]).ok()
}

#[tokio::test]
async fn a_short_cron_job_with_no_duration_backfills_even_after_a_restart() {
    let t = Scope::private().await;
    t.node("a").create().await;
    t.node("b").create().await;
    t.pod("holder").cpu("4").create().await;
    t.until_state("holder", State::Running).await;
    let cron_job = t.draft::<CronJob>(json!({
        "apiVersion": "batch/v1", "kind": "CronJob",
        "metadata": { "name": "nightly-etl" },
        "spec": {
            "schedule": "@yearly", "suspend": true,
            "jobTemplate": { "spec": t.job("any", 1).seconds(0.5).build().spec },
        },
    }));
    t.apply(&cron_job.manifest()).ok();
    let run = async |name: &str| {
        t.kubectl(&["create", "job", name, "--from=cronjob/nightly-etl"])
            .ok();
        t.until_state(name, State::Succeeded).await
    };
    for name in ["monday", "tuesday", "wednesday"] {
        run(name).await;
    }
    t.eventually("the runs to be stored", async || {
        let stored = sqlx::query_scalar("select runs from sluice.run_histories");
        let stored: Vec<Vec<u8>> = stored.fetch_all(&t.database).await.unwrap();
        let read = |it: &Vec<u8>| prost::Message::decode(&**it).unwrap();
        (stored.iter().map(read)).any(|it: sluice_proto::internal::RunHistory| it.runs.len() == 3)
    })
    .await;
    t.stack.kill("queue").await;
    t.stack.kill("matcher").await;

    t.job("gang", 2).cpu("4").seconds(0.1).create().await;
    t.until_reason("gang", ReasonCode::Resources).await;
    assert_says(&why(&t, "gang"), "expected nine times in ten");
    run("thursday").await;
    let job = t.sluice(&["get", "job", "thursday", "-n", &t.namespace, "-o", "json"]);
    let job: Value = serde_json::from_str(&job.ok()).unwrap();
    assert_eq!(job["backfilled"], true);
    assert!(job["time_limit"].is_null() && job["expected_runtime"].is_string());
    let basis = job["runtime_basis"].as_str().unwrap();
    assert_says(basis, "like 3 earlier runs of nightly-etl");

    t.finish("holder", 0).await;
    t.until_state("gang", State::Succeeded).await;
}

#[tokio::test]
async fn jobs_that_no_matcher_sees_have_estimates_too() {
    let stack = Launch::private().await.config("[queue]\nwindow = 2\n");
    let t = Scope::on(stack.start()).await;
    t.node("a").create().await;
    let hour = |name| t.pod(name).cpu("4").key("duration", "1h");
    hour("holder").create().await;
    t.until_state("holder", State::Running).await;
    let array = sluice_proto::v1::Submission {
        array_size: 40,
        ..t.submission(hour("sweep").manifest())
    };
    t.try_submit(array).await.unwrap();

    let starts = t
        .eventually("each job to start an hour after the last", async || {
            let rows = t.rows().await.into_iter().skip(1);
            let starts: Option<Vec<_>> = rows.map(|row| row.estimated_start).collect();
            let is_spaced = |pair: &[f64]| (pair[1] - pair[0] - 3600.0).abs() < 600.0;
            starts.filter(|starts| starts.windows(2).all(is_spaced))
        })
        .await;
    assert_eq!(starts.len(), 40);
    let unseen = sqlx::query_as(
        "select count(*) filter (where shelved), count(line), count(estimated_start) from sluice.jobs",
    );
    let unseen: (i64, i64, i64) = unseen.fetch_one(&t.database).await.unwrap();
    assert_eq!(
        unseen,
        (34, 4, 2),
        "shelved, behind, and with their own times"
    );
    assert_says(&why(&t, "sweep-0"), "promised");
    assert_says(&why(&t, "sweep-39"), "expected, roughly");

    hour("report").key("after", "holder").create().await;
    let estimate = async || t.row("report").await?.estimated_start;
    let start = t.eventually("a dependent's estimate", estimate).await;
    assert!((start - starts[0]).abs() < 60.0, "{start} {starts:?}");

    hour("summary").key("after", "sweep-39").create().await;
    let estimate = async || t.row("summary").await?.estimated_start;
    let start = t
        .eventually("an estimate after a shelved job", estimate)
        .await;
    assert!(
        (start - starts[39] - 3600.0).abs() < 600.0,
        "{start} {starts:?}"
    );
}
