//! Keeps the bridge's calls within a site's `rl_enable`.
//!
//! A command that passes the limit is not told so. It sleeps for longer and longer, until it seems
//! that Slurm is down.

use std::time::{Duration, Instant};

/// The part of the rate that the bridge uses. Each gang's `srun` is the same user's, and calls too.
const SHARE: f64 = 0.9;

/// Slurm's token bucket for one user. No number is 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Rate {
    pub(super) bucket: u32,
    pub(super) refill: u32,
    pub(super) period_seconds: u32,
}

impl Rate {
    /// The time between calls, in the long run.
    pub(super) fn interval(self) -> Duration {
        let calls = SHARE * f64::from(self.refill.min(self.bucket));
        Duration::from_secs(self.period_seconds.into()).div_f64(calls)
    }

    /// How many calls may be made together. Slurm refills only as a period ends, so a period's
    /// worth is kept in hand.
    pub(super) fn burst(self) -> u32 {
        (self.bucket.saturating_sub(self.refill).min(self.bucket / 2)).max(1)
    }
}

#[derive(Default)]
pub(super) struct Pace {
    /// When all the calls so far will have been paid for.
    paid_at: Option<Instant>,
}

impl Pace {
    /// Books that many calls, and returns how long to wait before making them.
    pub(super) fn book(&mut self, rate: Rate, calls: u32, now: Instant) -> Duration {
        let owed = (self.paid_at).map_or(Duration::ZERO, |at| at.saturating_duration_since(now));
        let owed = owed.saturating_add(rate.interval().saturating_mul(calls));
        self.paid_at = now.checked_add(owed);
        owed.saturating_sub(rate.interval().saturating_mul(rate.burst()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_eager_caller_never_empties_slurms_bucket_and_gets_most_of_its_rate() {
        for (bucket, refill, period_seconds) in [(30, 2, 1), (50, 10, 1), (100, 60, 10)] {
            let rate = Rate {
                bucket,
                refill,
                period_seconds,
            };
            let (began, mut pace) = (Instant::now(), Pace::default());
            let (mut now, mut period, mut tokens, mut made) = (began, 0, bucket, 0);
            for calls in [1, 2, rate.burst()].into_iter().cycle().take(300) {
                now += pace.book(rate, calls, now);
                let next = (now - began).as_secs() as u32 / period_seconds;
                tokens = bucket.min(tokens + (next - period) * refill);
                tokens = tokens.checked_sub(calls).expect("Slurm would back it off");
                (period, made) = (next, made + calls);
            }
            assert!(made * 100 >= period * refill * 89, "{rate:?}");
        }
    }
}
