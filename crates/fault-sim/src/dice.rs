//! The only source of chance.

use std::{ops::Range, time::Duration};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::shared::Shared;

#[derive(Clone, Debug)]
pub(crate) struct Dice(Shared<Xoshiro256PlusPlus>);

impl Dice {
    pub(crate) fn new(seed: u64) -> Self {
        Self(Shared::new(Xoshiro256PlusPlus::seed_from_u64(seed)))
    }

    pub(crate) fn one_in(&self, chances: u32) -> bool {
        self.0.lock().random_ratio(1, chances)
    }

    pub(crate) fn number(&self, range: Range<u32>) -> u32 {
        self.0.lock().random_range(range)
    }

    pub(crate) fn millis(&self, range: Range<u32>) -> Duration {
        Duration::from_millis(self.number(range).into())
    }

    /// `choices` must not be empty.
    pub(crate) fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.0.lock().random_range(..choices.len())].clone()
    }
}
