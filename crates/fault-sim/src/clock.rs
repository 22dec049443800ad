//! Virtual time. Tokio's clock is paused, and leaps to the next timer whenever every task waits.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;
use sluice_model::Time;
use tokio::time::Instant;

/// What wall clocks show as each simulation begins: 2030-01-01.
const BEGINNING: Time = Time(1_893_456_000_000);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock(Instant);

impl Clock {
    pub(crate) fn start() -> Self {
        Self(Instant::now())
    }

    pub(crate) fn elapsed(self) -> Duration {
        self.0.elapsed()
    }

    pub(crate) fn at(self, elapsed: Duration) -> Instant {
        self.0 + elapsed
    }

    pub(crate) fn wall(self) -> Time {
        BEGINNING + self.elapsed()
    }

    pub(crate) fn timestamp(self) -> Timestamp {
        Timestamp::from_millisecond(self.wall().0).unwrap_or_default()
    }

    /// Kubernetes keeps whole seconds only.
    pub(crate) fn stamp(self) -> meta::Time {
        meta::Time(Timestamp::from_second(self.wall().0 / 1000).unwrap_or_default())
    }
}
