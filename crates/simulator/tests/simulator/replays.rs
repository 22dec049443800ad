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
