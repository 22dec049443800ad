//! Traces shared between queues.

use std::{fmt::Write, time::Duration};

use sluice_model::{QueueSpec, Quota, Scope};
use sluice_scheduler::Backfill;
use sluice_simulator::{Column, Dropped, Sharing, Trace, Workload};

use crate::replay;

const HOUR: Duration = Duration::from_secs(3600);

fn queue(name: &str, weight: u32) -> QueueSpec {
    QueueSpec {
        weight,
        ..QueueSpec::named(name.into())
    }
}

fn with_cpus(name: &str, guaranteed: u64, limit: u64) -> QueueSpec {
    let cpus = |cpus: u64| [("cpu".into(), cpus * 1000)].into();
    let quota = Quota {
        guaranteed: cpus(guaranteed),
        limit: cpus(limit),
    };
    QueueSpec {
        quotas: [(Scope::Everywhere, quota)].into(),
        ..queue(name, 1)
    }
}

/// Each job is a submit time, a runtime, a size and a group.
fn workload(processors: u32, jobs: &[(u32, u32, u32, usize)], sharing: Sharing) -> Workload {
    let mut swf = format!("; MaxProcs: {processors}\n");
    for (at, run, size, group) in jobs {
        writeln!(
            swf,
            "1 {at} 0 {run} {size} -1 -1 {size} {run} -1 1 7 {group} -1 1 1 -1 -1"
        )
        .unwrap();
    }
    let trace = Trace::from_swf_by(swf.as_bytes(), Column::Group).unwrap();
    Workload::shared(trace, None, None, sharing).unwrap()
}

#[test]
fn saturated_queues_get_shares_within_a_twentieth_of_their_weights() {
    let weights = [1, 2, 4];
    let mut misses = Vec::new();
    for sizes in [[1, 1, 1], [8, 2, 1], [1, 3, 8], [4, 8, 2]] {
        // A short memory forgets the gaps that small jobs filled, so it is held to a tenth.
        for (half_life, scale, tolerance) in [(24 * HOUR, 6, 0.05), (HOUR, 1, 0.1)] {
            let mut jobs = Vec::new();
            for (group, (size, weight)) in sizes.into_iter().zip(weights).enumerate() {
                let runs = (0..640 * weight / size).map(|n| scale * (300 + n * 7919 % 600));
                jobs.extend(runs.map(|run| (0, run, size, group)));
            }
            let queues = (0..)
                .zip(weights)
                .map(|(n, w)| queue(&format!("group-{n}"), w));
            let workload = workload(
                64,
                &jobs,
                Sharing::new(queues.collect(), half_life).unwrap(),
            );
            let summary = replay(&workload, Backfill::EasySjbf).summary();
            assert_eq!(summary.queues.len(), 3);
            for (queue, weight) in summary.queues.iter().zip(weights) {
                let ratio = queue.saturated_share.unwrap() * 7.0 / f64::from(weight);
                misses.extend(
                    ((ratio - 1.0).abs() > tolerance).then_some((sizes, half_life, weight, ratio)),
                );
            }
        }
    }
    assert_eq!(misses, []);
}

#[test]
fn a_borrower_is_preempted_and_runs_again_from_the_start() {
    let queues = vec![with_cpus("1", 4, 4), queue("2", 1)];
    let jobs = [
        (0, 100, 4, 2),
        (10, 20, 4, 1),
        (10, 20, 5, 1),
        (500, 10, 1, 9),
    ];
    let workload = workload(5, &jobs, Sharing::new(queues, HOUR).unwrap());
    assert_eq!(workload.census().dropped, [(Dropped::OverLimit, 1)].into());
    assert_eq!(workload.census().without_queue, Some(1));
    let queues = replay(&workload, Backfill::Easy).summary().queues;
    let figures = queues
        .iter()
        .map(|q| (q.queue.as_str(), q.max_wait_seconds, q.preemptions));
    assert_eq!(
        Vec::from_iter(figures),
        [("1", 0.0, 0), ("2", 30.0, 1), ("default", 0.0, 0)]
    );
    assert_eq!(queues[1].share, 400.0 / 490.0);
}

#[test]
fn accounts_name_queues_whatever_their_case() {
    let sacct = "Submit|Elapsed|AllocCPUS|Account\n2024-03-01T09:30:00|10:00|1|High_Energy\n";
    let trace = Trace::from_sacct_by(sacct.as_bytes(), Column::Account).unwrap();
    let sharing = Sharing::new(vec![queue("high-energy", 1)], HOUR).unwrap();
    let workload = Workload::shared(trace, None, None, sharing).unwrap();
    assert_eq!(
        replay(&workload, Backfill::Easy).summary().queues[0].queue,
        "high-energy"
    );
    let error = Trace::from_sacct_by(sacct.as_bytes(), Column::User).unwrap_err();
    assert!(error.to_string().contains("no User column"), "{error}");
}

#[test]
fn a_broken_tree_is_refused() {
    let under = |name, parent: &str| QueueSpec {
        parent: Some(parent.into()),
        ..queue(name, 1)
    };
    for (queues, problem) in [
        (vec![queue("a", 1), queue("a", 2)], "a is defined twice"),
        (vec![under("a", "b")], "parent b, which is not defined"),
        (vec![under("a", "b"), under("b", "a")], "cycle"),
    ] {
        let error = Sharing::new(queues, HOUR).unwrap_err().to_string();
        assert!(error.contains(problem), "{error}");
    }
}
