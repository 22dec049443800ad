//! Traces small enough to work out by hand.

use std::{num::NonZeroU32, time::Duration};

use sluice_scheduler::Backfill;
use sluice_simulator::{Trace, Workload, chart};

use crate::replay;

/// Each job is its submit time, runtime, processors and limit. The machine has 4 processors.
fn workload(jobs: &[[i64; 4]], default_limit: Option<Duration>) -> Workload {
    let line = |[submit, run, size, limit]: &[i64; 4]| {
        format!("1 {submit} -1 {run} {size} -1 -1 {size} {limit}\n")
    };
    let swf: String = jobs.iter().map(line).collect();
    let trace = Trace::from_swf(swf.as_bytes()).unwrap();
    Workload::new(trace, NonZeroU32::new(4), default_limit).unwrap()
}

#[test]
fn a_short_job_passes_a_blocked_one_only_with_backfill() {
    let workload = workload(
        &[[1020, 5, 1, 50], [1000, 100, 3, 100], [1010, 300, 4, 100]],
        None,
    );
    let fcfs = replay(&workload, Backfill::Fcfs).summary();
    assert_eq!(
        (fcfs.mean_wait_seconds, fcfs.max_wait_seconds),
        (90.0, 180.0)
    );
    assert_eq!(fcfs.mean_bounded_slowdown, (1.0 + 1.9 + 18.5) / 3.0);
    assert_eq!(fcfs.utilization, 705.0 / (4.0 * 205.0));
    let easy = replay(&workload, Backfill::Easy).summary();
    assert_eq!(
        (easy.mean_wait_seconds, easy.makespan_seconds),
        (30.0, 200.0)
    );
}

#[test]
fn a_job_needs_a_limit_to_borrow_reserved_processors() {
    let jobs = [[0, 100, 3, 100], [10, 100, 4, 100], [20, 5, 1, -1]];
    let longest_wait = |limit| {
        replay(&workload(&jobs, limit), Backfill::Easy)
            .summary()
            .max_wait_seconds
    };
    assert_eq!(longest_wait(None), 180.0);
    assert_eq!(longest_wait(Some(Duration::from_secs(60))), 90.0);
}

#[test]
fn a_chart_has_every_policy_and_keeps_a_name_as_text() {
    let workload = workload(&[[0, 1, 1, 1]], None);
    let runs = Vec::from_iter(
        Backfill::ALL
            .iter()
            .map(|&policy| replay(&workload, policy)),
    );
    let svg = chart("<script>&\u{1b}", &runs);
    assert!(svg.contains("&lt;script&gt;&amp; <") && !svg.contains("<script"));
    assert!(!svg.contains("NaN") && !svg.contains("inf"));
    for policy in Backfill::ALL {
        assert!(svg.contains(&format!(">{policy}<")));
    }
}

/// Two runs of `etl` come first. Then a job waits for the whole machine, and a last job comes.
fn mean_wait_after_two_runs(second_run: u32, last: &str) -> f64 {
    let sacct = format!(
        "Submit|ElapsedRaw|AllocCPUS|User|JobName
         1700000001|10|1|ann|etl-1
         1700000001|{second_run}|1|ann|etl-2
         1700000100|1000|2|bob|long
         1700000110|10|4|cat|wide
         1700000120|10|1|{last}"
    );
    let trace = Trace::from_sacct(sacct.as_bytes()).unwrap();
    let workload = Workload::new(trace, NonZeroU32::new(4), None).unwrap();
    replay(&workload, Backfill::Learned)
        .summary()
        .mean_wait_seconds
}

#[test]
fn a_job_is_known_by_its_users_runs_and_only_by_those_that_have_ended() {
    let (at_once, after_the_wide_job) = (990.0 / 5.0, (990.0 + 990.0) / 5.0);
    assert_eq!(mean_wait_after_two_runs(10, "ann|etl-3"), at_once);
    assert_eq!(mean_wait_after_two_runs(10, "ann|other"), at_once);
    assert_eq!(
        mean_wait_after_two_runs(10, "dan|etl-3"),
        after_the_wide_job
    );
    // The second run ends 51 s after the last job has come.
    assert_eq!(
        mean_wait_after_two_runs(170, "ann|etl-3"),
        (990.0 + 51.0) / 5.0
    );
}
