//! What is read from each format, and how the rest is refused.

use std::num::NonZeroU32;

use sluice_scheduler::Backfill;
use sluice_simulator::{Dropped, Trace, TraceError, Workload};

use crate::replay;

const SACCT: &str = "\
JobID|JobName|Submit|Start|End|Elapsed|Timelimit|AllocCPUS|State
1|a|b|2024-03-01T09:00:00|2024-03-01T09:00:00|2024-03-02T10:00:00|1-01:00:00|2-00:00:00|8|COMPLETED
1.batch|batch|2024-03-01T09:00:00|2024-03-01T09:00:00|2024-03-02T10:00:00|1-01:00:00||8|COMPLETED
2_1|\"submit|2024-03-01T10:00:00|2024-03-01T10:00:00|2024-03-01T10:30:10|00:30:10|30:00|4|TIMEOUT
3|c|2024-03-01T11:00:00|2024-03-01T11:00:00|2024-03-01T11:10:00|10:00|Partition_Limit|2|FAILED
4|d|2024-03-01T12:00:00|2024-03-01T12:00:00|2024-03-01T12:10:00|10:00|UNLIMITED|2|CANCELLED by 7
5|e|2024-03-01T12:00:00|None|2024-03-01T12:05:00|00:00:00|10:00|0|CANCELLED by 7
6_[1-9]|f|2024-03-01T12:00:00|Unknown|Unknown|00:00:00|10:00|1|PENDING
7|g|2024-03-01T12:00:00|2024-03-01T12:00:00|Unknown|00:09:00|10:00|1|RUNNING
8|h|2024-03-01T12:00:00|2024-03-01T12:00:00|2024-03-01T12:00:00|00:00:00|10:00|1|FAILED
";

fn sacct(text: &str) -> Workload {
    Workload::new(Trace::from_sacct(text.as_bytes()).unwrap(), None, None).unwrap()
}

#[track_caller]
fn assert_refused(outcome: Result<Trace, TraceError>, start: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.starts_with(start), "{message}");
}

#[test]
fn sacct_jobs_are_kept_or_counted_and_steps_are_neither() {
    let workload = sacct(SACCT);
    let census = workload.census();
    assert_eq!((census.jobs, census.processors), (4, 12));
    assert_eq!((census.cut_at_limit, census.without_limit), (1, 2));
    let why = "2 that never started, 1 that had not finished, 1 without a positive runtime";
    assert_eq!(census.why_dropped().unwrap(), why);
    let summary = replay(&workload, Backfill::Easy).summary();
    let work = 8.0 * 90_000.0 + 4.0 * 1800.0 + 2.0 * 2.0 * 600.0;
    assert_eq!(summary.utilization, work / (12.0 * 90_000.0));
}

#[test]
fn sacct_reports_may_be_joined() {
    let workload = sacct(&format!(
        "$ sacct -P\nsacct: warning: slow\n{SACCT}\n{SACCT}"
    ));
    assert_eq!(workload.census().jobs, 4);
    assert_eq!(workload.census().dropped[&Dropped::Repeated], 5);
}

#[test]
fn sacct_columns_are_found_by_name() {
    for text in [
        "TimelimitRaw|ReqTRES|ElapsedRaw|Submit|\n2|cpu=6,mem=1G|500|1709283600|\n",
        "ncpus,submit,start,end,timelimit\n6,2024-03-01 09:00,2024-03-01 09:30,2024-03-01 09:32,\"1-0\"\n",
    ] {
        let workload = sacct(text);
        assert_eq!(workload.census().processors, 6);
        assert_eq!(
            replay(&workload, Backfill::Fcfs).summary().makespan_seconds,
            120.0
        );
    }
}

#[test]
fn bad_sacct_output_is_refused_with_its_line() {
    let edited = |from, to| Trace::from_sacct(SACCT.replace(from, to).as_bytes());
    assert_refused(
        edited("|Submit", "|Eligible"),
        "line 1: the header has no Submit column; use sacct",
    );
    assert_refused(edited("|", "  "), "line 1: found no header");
    let only_steps = "JobID|Submit|Elapsed|AllocCPUS\n101.0|2024-03-01T10:00:00|01:00|4";
    assert_refused(
        Trace::from_sacct(only_steps.as_bytes()),
        r#"line 1: every JobID has a point, as in "101.0""#,
    );
    assert_refused(
        edited("30:00|4", "soon|4"),
        r#"line 4: Timelimit is "soon", not a duration"#,
    );
    assert_refused(
        edited("c|2024-03-01T", "c|03/01/2024 "),
        r#"line 5: Submit is "03/01/2024 11:00:00""#,
    );
    assert_refused(
        edited("|2|FAILED", ""),
        "line 5: 7 fields, but the header has 9",
    );
}

#[test]
fn swf_prefers_requested_processors_and_says_what_it_drops() {
    let swf = "; MaxProcs: 16 (4 nodes)\n\
        1 0 0 10.0 32 -1 -1 16 20 -1 1 1 1 -1 -1 -1 -1 -1\n\
        2 0 0 10 17 -1 -1 -1 20 -1 1 1 1 -1 -1 -1 -1 -1\n\
        3 0 0 -1 1 -1 -1 1 20 -1 1 1 1 -1 -1 -1 -1 -1\n\
        4 0 0 10 -1 -1 -1 0 20 -1 1 1 1 -1 -1 -1 -1 -1\n\
        5 -1 0 10 1 -1 -1 1 20 -1 1 1 1 -1 -1 -1 -1 -1\n";
    let fit = |size| {
        Workload::new(
            Trace::from_swf(swf.as_bytes()).unwrap(),
            NonZeroU32::new(size),
            None,
        )
    };
    let workload = fit(0).unwrap();
    assert_eq!(
        (workload.census().jobs, workload.census().processors),
        (1, 16)
    );
    assert_eq!(
        fit(8).unwrap_err().to_string(),
        "no job to replay; dropped 1 without a positive runtime, 1 without a processor count, \
         1 without a submit time, 2 larger than the machine"
    );
}

#[test]
fn bad_swf_is_refused_with_its_line() {
    let second = |line| Trace::from_swf(format!("; Version: 2\n{line}\n").as_bytes());
    assert_refused(second("1 0 0 10"), "line 2: only 4 fields");
    assert_refused(
        second("1 0 0 NaN 1 -1 -1 1 20"),
        r#"line 2: field 4 (run time) is "NaN""#,
    );
    assert_refused(
        second("1 0 0 1e30 1 -1 -1 1 20"),
        "line 2: the runtime in seconds is",
    );
    assert_refused(
        second("1 1e19 1e19 1 1 -1 -1 1 20"),
        "line 2: the submit time is",
    );
    assert_refused(
        second("1 0 0 1 1 -1 -1 9999999999 20"),
        "line 2: the processor count is",
    );
    assert_refused(Trace::from_swf(SACCT.as_bytes()), "line 1: this is not SWF");
}
