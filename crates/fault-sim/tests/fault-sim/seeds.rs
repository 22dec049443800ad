//! Mixed work under faults that a seed chooses.
//!
//! `SIM_SEEDS=1..10000` or `SIM_SEEDS=4,9` runs other seeds than the usual. When one seed runs alone,
//! its whole history is printed.

use std::{
    collections::BTreeMap,
    num::NonZeroUsize,
    panic::catch_unwind,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
};

use sluice_checker::parse_seeds;
use sluice_fault_sim::trial;

const USUAL_SEEDS: &str = "1..300";

/// Runs them on all cores, and returns the results by seed.
fn for_each<T: Send>(seeds: &[u64], run: impl Fn(u64) -> T + Sync) -> BTreeMap<u64, T> {
    let taken = AtomicUsize::new(0);
    let work = || {
        let seeds = std::iter::from_fn(|| seeds.get(taken.fetch_add(1, Relaxed)));
        Vec::from_iter(seeds.map(|&seed| (seed, run(seed))))
    };
    let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..cores).map(|_| scope.spawn(work)));
        let results = threads
            .into_iter()
            .map(|it| it.join().expect("the seeds ran"));
        results.flatten().collect()
    })
}

#[test]
fn mixed_work_survives_seeded_faults() {
    let seeds = std::env::var("SIM_SEEDS").unwrap_or_else(|_| USUAL_SEEDS.into());
    let seeds = parse_seeds(&seeds).expect("SIM_SEEDS must be such as 1..50 or 4,9");
    let outcomes = for_each(&seeds, |seed| {
        let verdict = catch_unwind(|| trial(seed)).map_err(|_| "it panicked".to_owned())?;
        if seeds.len() == 1 {
            println!("{}{:#?}", verdict.history, verdict.violations);
        }
        let first = verdict.violations.first();
        first.map_or(Ok(verdict.took), |it| Err(format!("{it:?}")))
    });
    let took: std::time::Duration = outcomes.values().flatten().sum();
    println!(
        "{} seeds took {} s of virtual time",
        seeds.len(),
        took.as_secs()
    );
    let failures = outcomes
        .iter()
        .filter_map(|(seed, it)| Some(format!("seed {seed}: {}", it.as_ref().err()?)));
    let failures = Vec::from_iter(failures);
    assert!(
        failures.is_empty(),
        "{} seeds failed\n{}",
        failures.len(),
        failures.join("\n")
    );
}

#[test]
fn one_seed_gives_one_history() {
    let seeds = Vec::from_iter(1..=20);
    let histories = || for_each(&seeds, |seed| trial(seed).history.to_string());
    let (first, second) = (histories(), histories());
    for seed in &seeds {
        assert!(
            first[seed] == second[seed],
            "seed {seed} gave two histories"
        );
    }
    assert_ne!(first[&1], first[&2]);
}
