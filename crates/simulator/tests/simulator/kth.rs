//! The KTH-SP2 log, by Lars Malinowsky, from Dror Feitelson's Parallel Workloads Archive.

use std::{fs::File, io::Write, num::NonZeroU32, path::Path};

use sluice_scheduler::{Backfill, Settings};
use sluice_simulator::{Dropped, Summary, Trace, Workload};

use crate::replay;

fn trace() -> Option<Trace> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/traces/kth-sp2.swf.gz");
    let Ok(file) = File::open(path) else {
        let in_ci = std::env::var("CI").is_ok_and(|value| value == "true");
        assert!(!in_ci, "CI needs ../shared beside the checkout");
        // Straight to the stream, since the test runner hides what passing tests print.
        std::io::stderr()
            .write_all(b"skipped: this needs ../shared/traces\n")
            .unwrap();
        return None;
    };
    Some(Trace::from_swf(file).unwrap())
}

fn kth(processors: Option<u32>) -> Option<Workload> {
    Some(Workload::new(trace()?, processors.and_then(NonZeroU32::new), None).unwrap())
}

#[test]
fn the_classic_policies_give_the_reference_figures() {
    let Some(workload) = kth(None) else { return };
    let census = workload.census();
    assert_eq!((census.jobs, census.processors), (28_481, 100));
    assert_eq!(census.dropped, [(Dropped::NoRuntime, 8)].into());

    let within = |ours: f64, reference: f64, share| (ours / reference - 1.0).abs() <= share;
    for (policy, minutes, slowdown) in [
        (Backfill::Fcfs, 5896.0, 6815.0),
        (Backfill::Easy, 113.9, 92.7),
        (Backfill::EasySjbf, 98.4, 69.4),
    ] {
        let ours = replay(&workload, policy).summary();
        assert!(
            within(ours.mean_wait_seconds / 60.0, minutes, 0.03),
            "{ours:?}"
        );
        assert!(
            within(ours.mean_bounded_slowdown, slowdown, 0.05),
            "{ours:?}"
        );
    }
}

/// That is EASY++, in Tsafrir, Etsion and Feitelson's study of runtime predictions.
#[test]
fn small_first_beats_the_best_published_policy_and_starves_nobody() {
    let Some(workload) = kth(None) else { return };
    let easy = replay(&workload, Backfill::Easy).summary();
    let ours = replay(&workload, Backfill::SmallFirst).summary();
    assert!(ours.mean_wait_seconds < 94.0 * 60.0, "{ours:?}");
    assert!(ours.mean_bounded_slowdown < 57.0, "{ours:?}");
    assert!(
        ours.max_wait_seconds <= 1.5 * easy.max_wait_seconds,
        "{ours:?} {easy:?}"
    );
}

#[test]
fn small_first_keeps_its_lead_on_larger_machines() {
    for processors in [110, 120, 128] {
        let Some(workload) = kth(Some(processors)) else {
            return;
        };
        let easy = replay(&workload, Backfill::Easy).summary();
        let ours = replay(&workload, Backfill::SmallFirst).summary();
        let both = format!("on {processors}: {ours:?} {easy:?}");
        assert!(
            ours.mean_wait_seconds <= 0.9 * easy.mean_wait_seconds,
            "{both}"
        );
        assert!(
            ours.mean_bounded_slowdown <= 0.75 * easy.mean_bounded_slowdown,
            "{both}"
        );
    }
}

/// Its start-by times must hold for about nine jobs in ten.
fn learned(trace: Trace) -> Summary {
    let workload = Workload::new(trace, None, None).unwrap();
    let settings = Settings {
        backfill: Backfill::Learned,
        ..Settings::default()
    };
    let run = workload.replay_with_estimates(settings, || {});
    let ours = run.unwrap().summary();
    let coverage = ours.start_by_coverage.unwrap();
    assert!((0.85..=0.95).contains(&coverage), "{ours:?}");
    ours
}

/// That is Gaussier, Glesser, Reis and Trystram's. The longest wait is within 1.5 times EASY's.
#[test]
fn learned_matches_the_published_learned_policy_and_starves_nobody() {
    let Some(trace) = trace() else { return };
    let ours = learned(trace);
    assert!(ours.mean_bounded_slowdown <= 51.4, "{ours:?}");
    assert!(ours.max_wait_seconds <= 109.0 * 3600.0, "{ours:?}");
}

#[test]
fn learned_needs_no_limits_to_keep_waits_near_those_of_easy_with_them() {
    let Some(mut trace) = trace() else { return };
    trace.ignore_limits();
    let ours = learned(trace);
    assert!(ours.mean_wait_seconds <= 115.0 * 60.0, "{ours:?}");
    assert!(ours.max_wait_seconds <= 200.0 * 3600.0, "{ours:?}");
}
