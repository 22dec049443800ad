//! `get`, `why`, `describe` and `cancel`, and a dry run's forecast.

use serde_json::json;

use super::{assert_has, command, json, sluice, submit};
use crate::harness::{Output, ReasonCode, Scope, State};

/// Whether a command succeeds and prints all of `parts`, however its columns are padded.
fn says(t: &Scope, line: &str, parts: &[&str]) -> bool {
    let output = sluice(t, line);
    println!("{output:?}");
    let words = Vec::from_iter(output.stdout.split_whitespace()).join(" ");
    output.success && parts.iter().all(|part| words.contains(part))
}

#[tokio::test]
async fn a_wait_is_forecast_and_explained() {
    let t = Scope::shared().await;
    let node = t.node("a").create().await;
    let queue = t.queue("lab", json!({ "limit": { "cpu": "20" } })).await;
    let pod = |name, cpu| [t.pod(name).cpu(cpu).manifest()];
    let flags = format!("--duration 1h --queue {queue}");
    let trial = |cpu| submit(&t, &pod("trial", cpu), &format!("{flags} --dry-run")).ok();

    submit(&t, &pod("hog", "3"), &flags).ok();
    let hog = t.until_state("hog", State::Running).await;
    assert_has(&trial("1"), &["job/trial would start now on ", &node]);
    assert_has(&trial("2"), &["job/trial would start in ", "Resources: "]);
    assert_has(&trial("9"), &["no estimate", "Unsatisfiable: "]);
    assert_eq!(t.row("trial").await, None);

    submit(&t, &pod("next", "2"), &flags).ok();
    let next = t.until_reason("next", ReasonCode::Resources).await;
    // The blocker and part of the reason come with a reservation, which other tests' jobs may delay.
    let blocker = format!("job/hog (id {}, running)", hog.id);
    t.eventually("the wait to be explained", async || {
        let reason = t.until_reason("next", ReasonCode::Resources).await.reason;
        let parts = [
            &reason.unwrap(),
            &blocker,
            "starts in ",
            "1 pod with cpu=2",
            "1 of 1",
            "Next:",
        ];
        says(&t, "why next", &parts)
    })
    .await;
    t.eventually("the same as JSON", async || {
        let why = json(&t, &format!("why {}", next.id));
        why["place_in_line"] == 1 && why["blockers"][0]["id"] == hog.id
    })
    .await;
    assert_has(&sluice(&t, "logs next").err(), &["sluice why"]);

    // Nodes and backlogs are written once a second, and not with the jobs' own rows.
    for (line, parts) in [
        (format!("get node {node}"), &[" Ready default 1 3/4 "][..]),
        ("get pools".into(), &["default ", " kubernetes Connected "]),
        (
            format!("describe queue {queue}"),
            &["Waiting: 1 job", "cpu 3 - 20"],
        ),
    ] {
        let what = format!("`sluice {line}` to say {parts:?}");
        t.eventually(&what, async || says(&t, &line, parts)).await;
    }
    assert_has(&sluice(&t, "get node absent").err(), &["sluice get nodes"]);
}

#[tokio::test]
async fn jobs_are_chosen_by_name_id_array_or_label() {
    let t = Scope::shared().await;
    let held = |name| t.pod(name).key("hold", "true").manifest();
    let printed = submit(&t, &[held("x")], "--name sweep --array 3 -o name").ok();
    assert_eq!(printed, "job/sweep-0\njob/sweep-1\njob/sweep-2\n");
    submit(&t, &[held("a"), held("b"), held("c")], "--label team=red").ok();
    let id = t.row("b").await.unwrap().id;
    let names = |line: &str| sluice(&t, &format!("{line} -o name")).ok();
    assert_eq!(names("get jobs sweep"), printed);
    assert_eq!(names(&format!("get jobs job/c {id}")), "job/c\njob/b\n");
    assert_eq!(names("get jobs -l team=red"), "job/a\njob/b\njob/c\n");
    assert_has(&sluice(&t, "why sweep").err(), &["is an array", "sweep-0"]);
    assert_has(&sluice(&t, "why a").ok(), &["Held: ", "sluice release"]);

    // An ended job of the array's name must not stand in for it.
    submit(&t, &[held("sweep")], "").ok();
    assert_eq!(sluice(&t, "cancel sweep").ok(), "job/sweep cancelled\n");
    t.until_state("sweep", State::Cancelled).await;
    let rehearsal = sluice(&t, "cancel a sweep --dry-run").ok();
    assert_eq!(rehearsal.matches(" cancelled (dry run)\n").count(), 4);
    assert_eq!(names("get jobs --state cancelled"), "job/sweep\n");

    let output = sluice(&t, &format!("cancel absent {id} sweep"));
    assert_eq!(
        output.stdout,
        "job/b cancelled\njob/sweep cancelled (3 jobs of the array)\n"
    );
    assert_has(&output.err(), &["\"absent\""]);
    assert_eq!(sluice(&t, "cancel -l team=red").ok(), "2 jobs cancelled\n");
    t.eventually("all to be cancelled", async || {
        names("get jobs --state cancelled").lines().count() == 7
    })
    .await;
}

#[tokio::test]
async fn only_a_terminal_gets_colour_and_a_closed_pipe_is_quiet() {
    let t = Scope::shared().await;
    submit(&t, &[t.pod("a").key("hold", "true").manifest()], "").ok();
    let on_terminal = |no_color: &str| {
        let mut script = t.stack.command("script");
        let line = format!("sluice get jobs -n {}", t.namespace);
        script.args(["--quiet", "--return", "--command", &line, "/dev/null"]);
        Output::of(script.env("TERM", "xterm").env("NO_COLOR", no_color)).ok()
    };
    assert_has(&on_terminal(""), &["\u{1b}[33mnew"]);
    for plain in [on_terminal("1"), sluice(&t, "get jobs").ok()] {
        assert!(
            plain.contains(" new ") && !plain.contains('\u{1b}'),
            "{plain:?}"
        );
    }
    for line in ["why a", "describe a", "get nodes -o json", "cancel a"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = Output::of(command(&t, line).stdout(writer));
        assert_eq!(
            (output.success, output.stderr.as_str()),
            (true, ""),
            "{line}"
        );
    }
}
