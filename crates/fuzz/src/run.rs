//! Runs the cases, and watches what each one costs.

use std::{
    env,
    fmt::Debug,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng};

use crate::mutate::Random;

const USUAL_CASES: u64 = 1000;
const MOST_BYTES: u64 = 128 << 20;
/// Long enough that only a hang reaches it, however busy the machine.
const PATIENCE: Duration = Duration::from_secs(30);
/// How many accepted cases are kept to be mutated further.
const MOST_KEPT: usize = 64;
const LONGEST_QUOTE: usize = 4000;

fn setting(name: &str, usual: u64) -> u64 {
    env::var(name).map_or(usual, |text| {
        (text.parse()).unwrap_or_else(|_| panic!("{name} must be a whole number"))
    })
}

/// Searches on a thread of its own, so that a hang can be reported with its case.
pub(crate) fn run<T: Clone + Debug + Send + 'static>(
    samples: Vec<T>,
    mutate: impl Fn(&mut Random, &T) -> T + Send + 'static,
    check: impl Fn(&T) -> bool + Send + 'static,
) {
    let latest = Arc::new(Mutex::new(None));
    let (watched, (alive, ended)) = (Arc::clone(&latest), mpsc::channel::<()>());
    let searcher = thread::spawn(move || {
        let _alive = alive;
        search(&samples, mutate, |case| {
            let begun = Some((Instant::now(), case.clone()));
            *latest.lock().unwrap_or_else(PoisonError::into_inner) = begun;
            measured(case, &check)
        });
    });
    while ended.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
        if let Some((start, case)) = &*watched.lock().unwrap_or_else(PoisonError::into_inner) {
            assert!(start.elapsed() < PATIENCE, "hung on {}", quote(case));
        }
    }
    if let Err(panic) = searcher.join() {
        resume_unwind(panic);
    }
}

fn search<T: Clone + Debug>(
    samples: &[T],
    mutate: impl Fn(&mut Random, &T) -> T,
    accepts: impl Fn(&T) -> bool,
) {
    let (cases, seed) = (setting("FUZZ_CASES", USUAL_CASES), setting("FUZZ_SEED", 0));
    let mut random = Random::seed_from_u64(seed);
    for sample in samples {
        assert!(accepts(sample), "refused the sample {}", quote(sample));
    }

    let (mut kept, mut accepted, mut slowest) = (samples.to_vec(), 0, Duration::ZERO);
    for _ in 0..cases {
        let parents = if random.random() { samples } else { &kept[..] };
        let parent = &parents[random.random_range(..parents.len())];
        let mut case = mutate(&mut random, parent);
        while random.random_ratio(1, 3) {
            case = mutate(&mut random, &case);
        }
        let start = Instant::now();
        if accepts(&case) {
            accepted += 1;
            if kept.len() >= MOST_KEPT {
                kept.swap_remove(random.random_range(..kept.len()));
            }
            kept.push(case);
        }
        slowest = slowest.max(start.elapsed());
    }
    println!("{cases} cases from seed {seed}: {accepted} accepted, the slowest in {slowest:.0?}");
}

fn measured<T: Debug>(case: &T, check: impl Fn(&T) -> bool) -> bool {
    let mut verdict = None;
    let used = allocation_counter::measure(|| {
        verdict = catch_unwind(AssertUnwindSafe(|| check(case))).ok();
    });
    match (verdict, used.bytes_max) {
        (Some(verdict), ..=MOST_BYTES) => verdict,
        (Some(_), bytes) => panic!("took {} MiB on {}", bytes >> 20, quote(case)),
        (None, _) => panic!("panicked on {}", quote(case)),
    }
}

fn quote(case: &impl Debug) -> String {
    format!("{case:?}").chars().take(LONGEST_QUOTE).collect()
}
