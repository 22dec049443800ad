//! Runs the cases, and watches what each one costs.

use std::{
    env,
    fmt::Debug,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::mpsc,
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

pub(crate) fn run<T: Clone + Debug + Send + 'static>(
    samples: Vec<T>,
    mutate: impl Fn(&mut Random, &T) -> T,
    check: impl Fn(&T) -> bool + Send + 'static,
) {
    let (cases, seed) = (setting("FUZZ_CASES", USUAL_CASES), setting("FUZZ_SEED", 0));
    let mut random = Random::seed_from_u64(seed);
    let accepts = watched(check);
    for sample in &samples {
        assert!(accepts(sample), "refused the sample {}", quote(sample));
    }

    let (mut kept, mut accepted, mut slowest) = (samples.clone(), 0, Duration::ZERO);
    for _ in 0..cases {
        let parents = if random.random() { &samples } else { &kept };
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

/// `check`, on a thread of its own so that a hang can be reported with its case.
fn watched<T: Clone + Debug + Send + 'static>(
    check: impl Fn(&T) -> bool + Send + 'static,
) -> impl Fn(&T) -> bool {
    let (ask, asked) = mpsc::channel::<T>();
    let (answer, answers) = mpsc::channel();
    thread::spawn(move || {
        for case in asked {
            let mut verdict = None;
            let used = allocation_counter::measure(|| {
                verdict = catch_unwind(AssertUnwindSafe(|| check(&case))).ok();
            });
            // Fails only once the test has.
            let _ = answer.send((verdict, used.bytes_max));
        }
    });
    move |case| {
        let _ = ask.send(case.clone());
        match answers.recv_timeout(PATIENCE) {
            Ok((Some(verdict), ..=MOST_BYTES)) => verdict,
            Ok((Some(_), bytes)) => panic!("took {} MiB on {}", bytes >> 20, quote(case)),
            Ok((None, _)) => panic!("panicked on {}", quote(case)),
            Err(_) => panic!("hung on {}", quote(case)),
        }
    }
}

fn quote(case: &impl Debug) -> String {
    format!("{case:?}").chars().take(LONGEST_QUOTE).collect()
}
