//! `sluice submit`.

use std::fs;

use serde_json::{Value, json};

use super::{Background, assert_has, command, json, repository, sluice, submission, submit};
use crate::harness::{Output, Scope, State};

async fn names(t: &Scope) -> Vec<String> {
    t.rows().await.into_iter().map(|row| row.name).collect()
}

#[tokio::test]
async fn the_examples_run_to_their_ends() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    let mut all = command(&t, "submit --wait -o json");
    let output = Output::of(all.arg("-f").arg(repository("examples")));
    assert_has(
        &output.stderr,
        &["job/train succeeded", "3 jobs: 3 succeeded"],
    );
    let list: Value = serde_json::from_str(&output.ok()).unwrap();
    let summary = |job: &Value| json!([job["name"], job["kind"], job["pods"], job["exit_code"]]);
    assert_eq!(
        Value::from_iter(list["items"].as_array().unwrap().iter().map(summary)),
        json!([
            ["train", "Group", 3, 0],
            ["render", "Job", 3, 0],
            ["hello", "Pod", 1, 0]
        ])
    );
    assert_has(
        &sluice(&t, "describe job/train").ok(),
        &[
            "train-chief-0",
            "train-worker-1",
            &t.node_name("a"),
            "History:",
        ],
    );
}

#[tokio::test]
async fn a_batch_is_all_or_none_and_a_fault_is_traced_to_its_document() {
    let t = Scope::shared().await;
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("jobs.yaml");
    let run = |image: &str| {
        let first = t.pod("first").manifest();
        let second = t
            .job("second", 1)
            .container(json!({ "image": image }))
            .manifest();
        let text = format!(
            "\u{feff}# two jobs\r\n---\r\n{first}\r\n---\r\n# nothing\r\n---\r\n{second}\r\n---\r\n"
        );
        fs::write(&file, text).unwrap();
        let flags = format!(
            "-l team=a --duration 90m --idempotency-key cli-{}",
            t.namespace
        );
        let mut command = command(&t, &format!("submit {flags}"));
        Output::of(command.arg("-f").arg(&file))
    };
    let place = "jobs.yaml:7: document 2 (Job second): spec.template.spec.containers[0].image: ";
    assert_has(&run("").err(), &[place, "nothing was submitted"]);
    assert_eq!(t.rows().await, []);

    let printed = run("busybox").ok();
    let rows = t.rows().await;
    let (first, second) = (rows[0].id, rows[1].id);
    let expected =
        format!("job/first submitted (id {first})\njob/second submitted (id {second})\n");
    assert_eq!(printed, expected);
    assert_eq!(
        run("busybox").ok(),
        expected.replace("submitted", "already submitted")
    );
    assert_has(&run("alpine").err(), &["--idempotency-key"]);
    assert_eq!(names(&t).await, ["first", "second"]);
    let job = json(&t, "get job/second");
    assert_eq!(
        (&job["labels"]["team"], &job["time_limit"]),
        (&json!("a"), &json!("01:30:00"))
    );
}

#[tokio::test]
async fn waiting_exits_with_the_jobs_code() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    let good = t.pod("good").seconds(0.1).manifest();
    let bad = t.pod("bad").seconds(0.1).exit_code(42).manifest();
    let mut both = Background::start(submission(&t, &[good, bad], "--wait"));
    assert_eq!(both.exit_code(&t).await, Some(42), "{}", both.printed());
    assert_has(
        &both.printed(),
        &["job/good succeeded", "job/bad failed", "exit code 42"],
    );

    let mut endless = Background::start(submission(&t, &[t.pod("endless").manifest()], "--wait"));
    endless.until_printed(&t, "job/endless running").await;
    assert_eq!(
        sluice(&t, "cancel job/endless").ok(),
        "job/endless cancelled\n"
    );
    assert_eq!(endless.exit_code(&t).await, Some(1));
}

#[tokio::test]
async fn more_than_a_batch_is_split_and_says_so() {
    let t = Scope::shared().await;
    let held = t.pod("many").key("hold", "true").manifest();
    let output = submit(&t, &vec![held; 1001], "-o name -l size=large");
    assert_has(&output.stderr, &["it goes in 2"]);
    assert_eq!(output.ok(), "job/many\n".repeat(1001));
    assert_eq!(
        sluice(&t, "cancel -l size=large").ok(),
        "1001 jobs cancelled\n"
    );
}

#[tokio::test]
async fn submitting_waiting_and_watching_outlast_the_queue() {
    let t = Scope::private().await;
    t.node("a").create().await;
    let mut waiting = Background::start(submission(&t, &[t.pod("early").manifest()], "--wait"));
    let watching = Background::start(command(&t, "get jobs -w"));
    waiting.until_printed(&t, "job/early running").await;
    watching.until_printed(&t, "running").await;

    // It is frozen so that the next submission is cut off in mid-call, or finds nobody there.
    t.stack.freeze("queue");
    let mut late = Background::start(submission(&t, &[t.pod("late").manifest()], ""));
    t.finish("early", 7).await;
    t.stack.kill("queue").await;

    assert_eq!(late.exit_code(&t).await, Some(0), "{}", late.printed());
    assert_eq!(
        waiting.exit_code(&t).await,
        Some(7),
        "{}",
        waiting.printed()
    );
    watching.until_printed(&t, "failed").await;
    t.until_state("late", State::Running).await;
    assert_eq!(names(&t).await, ["early", "late"]);
}
