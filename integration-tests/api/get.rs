//! `sluice get jobs`.

use std::{fs, process::Stdio};

use serde_json::Value;

use super::held;
use crate::harness::{Output, Scope, State};

fn json(t: &Scope, args: &[&str]) -> Value {
    serde_json::from_str(&t.sluice(&[args, &["-o", "json"]].concat()).ok()).unwrap()
}

#[tokio::test]
async fn jobs_are_shown_in_the_words_of_the_views() {
    let t = Scope::shared().await;
    let namespace = t.namespace.as_str();
    let node = t.node("a").create().await;
    t.job("train", 2).create().await;
    let running = t.until_state("train", State::Running).await;
    let waiting = held(&t, "later").await;

    let table = t.sluice(&["get", "jobs", "-n", namespace]).ok();
    let lines: Vec<_> = table.lines().collect();
    assert_eq!(lines.len(), 3, "{table}");
    assert_eq!(lines[1].find("running"), lines[0].find("STATE"), "{table}");
    assert_eq!(
        lines[2].find(&waiting.reason.unwrap()),
        lines[0].find("REASON"),
        "{table}"
    );
    assert!(
        t.sluice(&["get", "-n", namespace, "job", "train", "-owide"])
            .ok()
            .contains(&node)
    );

    let list = json(
        &t,
        &["get", "jobs", "-n", namespace, "--state", "running,failed"],
    );
    let [item] = list["items"].as_array().unwrap().as_slice() else {
        panic!("not one job: {list}");
    };
    assert_eq!(
        json(&t, &["get", "job", &running.id.to_string()])["name"],
        "train"
    );
    let everywhere = json(&t, &["get", "jobs", "-A"]);
    assert!(
        everywhere["items"]
            .as_array()
            .unwrap()
            .iter()
            .any(|job| job["id"] == running.id)
    );

    let row = sqlx::query_scalar("SELECT to_json(jobs)::text FROM dashboard.jobs WHERE id = $1");
    let row: String = row.bind(running.id).fetch_one(&t.database).await.unwrap();
    let time = |value: &Value| value.as_str()?.parse::<jiff::Timestamp>().ok();
    for (column, value) in serde_json::from_str::<Value>(&row)
        .unwrap()
        .as_object()
        .unwrap()
    {
        match time(value) {
            // It grows between the two readings.
            None if column == "ran" => assert!(item[column].as_str() < value.as_str()),
            Some(expected) => assert_eq!(time(&item[column]), Some(expected), "{column}"),
            None => assert_eq!(item.get(column), Some(value), "{column}"),
        }
    }
}

#[tokio::test]
async fn an_empty_namespace_is_not_an_error() {
    let t = Scope::shared().await;
    let output = t.sluice(&["get", "jobs", "-n", &t.namespace]);
    assert!(output.stderr.contains("No jobs found"), "{output:?}");
    assert_eq!(output.ok(), "");
    assert_eq!(
        json(&t, &["get", "jobs", "-n", &t.namespace]).to_string(),
        r#"{"items":[]}"#
    );
}

#[tokio::test]
async fn a_watch_prints_each_change_once() {
    let t = Scope::shared().await;
    held(&t, "first").await;
    held(&t, "still").await;
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut command = t.stack.command("sluice");
    command
        .args(["get", "jobs", "-n", &t.namespace, "-w", "--no-headers"])
        .stdout(file.reopen().unwrap());
    let _watch = tokio::process::Command::from(command)
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let rows = async |count: usize| {
        let text = fs::read_to_string(&file).unwrap();
        let row = |line: &str| {
            let cells: Vec<_> = line.split_whitespace().collect();
            format!("{} {}", cells[0], cells[3])
        };
        (text.matches('\n').count() >= count).then(|| Vec::from_iter(text.lines().map(row)))
    };
    t.eventually("the first rows", async || rows(2).await).await;
    t.delete_pod("first").await;
    t.eventually("the deletion", async || rows(3).await).await;
    held(&t, "second").await;
    let rows = t.eventually("the new job", async || rows(4).await).await;
    assert_eq!(
        rows,
        ["first new", "still new", "first cancelled", "second new"]
    );
}

#[tokio::test]
async fn a_closed_pipe_ends_it_quietly() {
    let t = Scope::shared().await;
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = t.stack.command("sluice");
    let output = Output::of(
        command
            .args(["get", "jobs", "-o", "json"])
            .stdout(Stdio::from(writer)),
    );
    assert_eq!((output.success, output.stderr.as_str()), (true, ""));
}

#[tokio::test]
async fn errors_say_what_to_do_next() {
    let t = Scope::shared().await;
    let no_authority = t.stack.dir().join("empty.crt");
    fs::write(&no_authority, "").unwrap();
    for (variable, value, advice) in [
        ("SLUICE_ADDR", "", "source D/env"),
        ("SLUICE_ADDR", "https://localhost", "must be host:port"),
        ("SLUICE_TOKEN", "stale", "Put a current one in SLUICE_TOKEN"),
        ("SLUICE_CA", no_authority.to_str().unwrap(), "SLUICE_CA"),
    ] {
        let mut command = t.stack.command("sluice");
        let error = Output::of(command.args(["get", "jobs"]).env(variable, value)).err();
        assert!(error.contains(advice), "{error}");
    }
    let error = t.sluice(&["get", "job", "absent"]).err();
    assert!(
        error.contains("\"absent\"") && error.contains("-A"),
        "{error}"
    );
    let error = t.sluice(&["get", "jobs", "--state", "done"]).err();
    assert!(error.contains("succeeded"), "{error}");
}
