//! The scheduler against brute-force models that share no code with it.
//!
//! Seeds are fixed. To search further, set `PROPTEST_CASES` and `PROPTEST_RNG_SEED`.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod flux;
mod pods;
mod queues;

use proptest::test_runner::{Config, RngSeed};

fn config() -> Config {
    let config = Config::default();
    Config {
        rng_seed: match config.rng_seed {
            RngSeed::Random => RngSeed::Fixed(1),
            chosen => chosen,
        },
        failure_persistence: None,
        ..config
    }
}
