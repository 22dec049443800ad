//! `sluice simulate`.

use std::{fs, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Output, SLUICE};

/// The third job can pass the second, and the fourth never ran.
const SWF: &str = "; MaxProcs: 4
1  0 0 100 3 -1 -1 3 100 -1 1 1 1 -1 -1 -1 -1 -1
2 10 0 100 4 -1 -1 4 100 -1 1 1 1 -1 -1 -1 -1 -1
3 20 0  20 1 -1 -1 1  50 -1 1 1 1 -1 -1 -1 -1 -1
4 30 0   0 1 -1 -1 1  50 -1 5 1 1 -1 -1 -1 -1 -1
";

fn simulate(trace: &str, args: &str) -> (Output, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("trace"), trace).unwrap();
    let mut command = Command::new(SLUICE);
    command
        .current_dir(&folder)
        .arg("simulate")
        .args(args.split(' '));
    (Output::of(&mut command), folder)
}

fn report(trace: &str, args: &str) -> Value {
    serde_json::from_str(&simulate(trace, args).0.ok()).unwrap()
}

#[test]
fn one_policy_prints_one_object_and_several_a_list() {
    let easy = report(SWF, "--swf trace --policy easy -o json");
    for (field, expected) in [
        ("jobs", json!(3)),
        ("mean_wait_seconds", json!(30.0)),
        ("max_wait_seconds", json!(90.0)),
        ("mean_bounded_slowdown", json!(1.3)),
        ("utilization", json!(0.9)),
        ("dropped", json!({"no_runtime": 1})),
    ] {
        assert_eq!(easy[field], expected, "{field}");
    }
    let both = report(SWF, "--swf trace --policy fcfs,easy -o json");
    assert_eq!(
        (&both[0]["max_wait_seconds"], &both[1]),
        (&json!(180.0), &easy)
    );
    let roomy = report(SWF, "--swf trace --policy fcfs --processors 8 -o json");
    assert_eq!(roomy["max_wait_seconds"], 0.0);
}

#[test]
fn with_no_reservations_a_long_job_may_pass_a_blocked_one() {
    let trace = SWF.replace(" 50 ", " 500 ");
    let longest_wait = |depth| {
        let args = format!("--swf trace --policy easy --reservation-depth {depth} -o json");
        report(&trace, &args)["max_wait_seconds"].clone()
    };
    assert_eq!([0, 1].map(longest_wait), [90.0, 180.0]);
}

#[test]
fn with_limits_ignored_a_job_of_which_nothing_is_known_cannot_pass() {
    let learned = report(SWF, "--swf trace --policy learned --ignore-limits -o json");
    for (field, expected) in [
        ("without_limit", json!(3)),
        ("max_wait_seconds", json!(180.0)),
        ("start_by_coverage", json!(1.0)),
    ] {
        assert_eq!(learned[field], expected, "{field}");
    }
}

#[test]
fn by_default_every_policy_is_compared_with_no_progress_bar_in_a_pipe() {
    let (output, folder) = simulate(SWF, "--swf trace --svg chart.svg");
    assert_eq!(
        output.stderr,
        "note: jobs dropped: 1 without a positive runtime\n"
    );
    let (table, chart) = (
        output.ok(),
        fs::read_to_string(folder.path().join("chart.svg")).unwrap(),
    );
    for policy in [
        "fcfs",
        "easy",
        "easy-sjbf",
        "conservative",
        "small-first",
        "learned",
    ] {
        assert!(table.contains(&format!("\n{policy} ")), "{table}");
        assert!(chart.contains(&format!(">{policy}<")));
    }
}

#[test]
fn sacct_output_is_replayed_or_refused_with_its_line() {
    let sacct = "Submit|Elapsed|Timelimit|AllocCPUS\n2024-03-01T09:00:00|10:00|UNLIMITED|8\n";
    let cut = report(
        sacct,
        "--sacct trace --policy easy --default-duration 5m -o json",
    );
    assert_eq!(
        (&cut["processors"], &cut["makespan_seconds"]),
        (&json!(8), &json!(300.0))
    );
    let error = simulate(&sacct.replace("10:00", "ten"), "--sacct trace")
        .0
        .err();
    assert!(
        error.contains(r#""trace": line 2: Elapsed is "ten""#),
        "{error}"
    );
}
