//! Mixed work under faults that a seed chooses, judged by a checker that shares no logic with Sluice.
//!
//! `FAULT_SEEDS=1..50` or `FAULT_SEEDS=4,9` runs other seeds than the usual, and `FAULT_PROGRAM`
//! another build of `sluice`. A seed fixes the work and the faults, but not the race between them.

mod application;
mod inject;
mod leaders;
mod lost_answer;
mod neighbours;
mod plan;
mod proxy;
mod recorder;
mod replica;
mod rig;
mod trial;
mod users;

use std::{fs, io::Write, panic::AssertUnwindSafe, path::PathBuf, time::Instant};

use futures::FutureExt;
use sluice_checker::parse_seeds;

use self::{neighbours::Neighbours, plan::Plan, rig::Rig};
use crate::harness::Launch;

/// The first three have every fault between them. All but the first two have once failed.
const USUAL_SEEDS: &str = "1..3,6,12,14,15,19,25,32,34..36,48";

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn mixed_work_survives_seeded_faults() {
    let seeds = std::env::var("FAULT_SEEDS").unwrap_or_else(|_| USUAL_SEEDS.into());
    let seeds = parse_seeds(&seeds).expect("FAULT_SEEDS must be such as 1..50 or 4,9");
    let (mut sound_rig, mut failed) = (None, Vec::new());
    for (round, seed) in seeds.into_iter().enumerate() {
        let (rig, neighbours) = match sound_rig.take() {
            Some(both) => both,
            None => {
                let rig = Rig::with_slurm(launch().await).await;
                let neighbours = Neighbours::move_in(&rig).await;
                (rig, neighbours)
            }
        };
        let (plan, began) = (Plan::of(seed), Instant::now());
        let namespace = format!("r{round}-seed{seed}");
        let outcome =
            AssertUnwindSafe(trial::run(&rig, &neighbours, &namespace, &plan)).catch_unwind();
        let outcome = outcome.await;
        let (seconds, faults) = (began.elapsed().as_secs(), plan.describe_faults());
        let (violations, history) = match outcome {
            Ok(Ok(summary)) => {
                say(&format!(
                    "seed {seed} ok in {seconds} s; {summary}; {faults}"
                ));
                sound_rig = Some((rig, neighbours));
                continue;
            }
            Ok(Err((violations, history))) => (format!("{violations:#?}"), history.to_string()),
            Err(panic) => {
                let message = panic.downcast_ref::<String>().map_or("", String::as_str);
                (format!("the test panicked: {message}"), String::new())
            }
        };
        let evidence = keep_evidence(&rig, seed, &history);
        let report = format!(
            "seed {seed} FAILED in {seconds} s; {faults}\n{violations}\nsee {}",
            evidence.display()
        );
        say(&report);
        failed.push(report);
    }
    // Said again, since the end of a log may be all that is kept of it.
    assert!(failed.is_empty(), "{}", failed.join("\n"));
}

async fn launch() -> Launch {
    let launch = Launch::private().await;
    match std::env::var_os("FAULT_PROGRAM") {
        Some(program) => launch.program(program.into()),
        None => launch,
    }
}

/// Straight to the stream, since the test runner hides what passing tests print.
fn say(line: &str) {
    writeln!(std::io::stderr(), "{line}").ok();
}

fn keep_evidence(rig: &Rig, seed: u64, history: &str) -> PathBuf {
    let prefix = format!("sluice-seed{seed}-");
    let kept = tempfile::TempDir::with_prefix(prefix).unwrap().keep();
    fs::write(kept.join("history.txt"), history).unwrap();
    for log in fs::read_dir(rig.stack.dir().join("logs")).unwrap() {
        let log = log.unwrap();
        fs::copy(log.path(), kept.join(log.file_name())).unwrap();
    }
    kept
}

#[test]
fn the_usual_seeds_have_every_fault() {
    let plans = parse_seeds(USUAL_SEEDS).unwrap().into_iter().map(Plan::of);
    let dealt: Vec<_> = plans.flat_map(|plan| plan.strikes).collect();
    for fault in plan::DECK {
        assert!(dealt.iter().any(|it| it.fault == fault), "{fault:?}");
    }
}
