//! Mutated traces, taken as far as their figures.

use sluice_scheduler::Backfill;
use sluice_simulator::{Column, Trace, TraceError, Workload, chart};

use crate::replay;

fn is_replayed(trace: Result<Trace, TraceError>) -> bool {
    let is_safe = |error: &TraceError| assert!(!error.to_string().contains(char::is_control));
    let trace = trace.inspect_err(is_safe).ok();
    let Some(Ok(workload)) = trace.map(|trace| Workload::new(trace, None, None)) else {
        return false;
    };
    let run = replay(&workload, Backfill::Easy);
    let utilization = run.summary().utilization;
    assert!((0.0..=1.000_001).contains(&utilization), "{utilization}");
    assert!(!chart("trace", &[run]).contains("NaN"));
    true
}

#[test]
fn fuzz_swf() {
    let swf = "; MaxProcs: 16\n\
               1 0 5 10.0 8 -1 -1 16 20 -1 1 1 1 -1 -1 -1 -1 -1\n\
               2 3 0 600 4 -1 -1 -1 -1 -1 1 2 1 -1 -1 -1 -1 -1\n";
    sluice_fuzz::text(&[swf], |text| {
        is_replayed(Trace::from_swf_by(text.as_bytes(), Column::User))
    });
}

#[test]
fn fuzz_sacct() {
    let samples = [
        "JobID|JobName|Submit|Start|End|Elapsed|Timelimit|AllocCPUS|State\n\
         1|a|b|2024-03-01T09:00:00|2024-03-01T09:00:00|2024-03-02T10:00:00|1-01:00:00|2-0|8|COMPLETED\n\
         2_1|c|2024-03-01T10:00:00Z|2024-03-01T10:00:00|2024-03-01T10:30:10|30:10.5|30:00|1K|TIMEOUT\n",
        "TimelimitRaw|ReqTRES|ElapsedRaw|Submit|\n2|cpu=6,mem=1G|500|1709283600|\n",
        "ncpus,submit,start,end,timelimit\n6,2024-03-01 09:00,2024-03-01 09:30,2024-03-01 09:32,\"1-0\"\n",
    ];
    sluice_fuzz::text(&samples, |text| {
        is_replayed(Trace::from_sacct(text.as_bytes()))
    });
}
