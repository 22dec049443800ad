//! Turning planned starts into times that can be trusted, by how past ones turned out.
//!
//! A plan knows nothing of work that ends early or late, or of jobs that are yet to come. So a
//! planned wait is multiplied by a factor, which rises a little each time a job starts later than it
//! was first told, and falls each time one does not. The steps are in such a ratio that the factor
//! settles where the wanted part of jobs are in time, on any workload.

use std::time::Duration;

use sluice_model::Time;

/// How far one job moves the logarithm of a factor, at most.
const STEP: f64 = 0.03;
/// No run of luck takes a factor, or its inverse, beyond this.
const GREATEST_FACTOR: f64 = 256.0;

/// How a start was worked out. Each way errs in its own manner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// The job has a reservation.
    Reserved,
    /// It was fitted in, as if it and all ahead of it had reservations.
    Planned,
    /// The work ahead of it was added up.
    Rough,
}

/// The first times that a job was told.
#[derive(Clone, Copy, Debug)]
pub(in crate::scheduler) struct FirstTold {
    pub(super) method: Method,
    /// Each is absent if no factor went into it.
    pub(super) likely: Option<Time>,
    pub(super) by: Option<Time>,
}

#[derive(Clone, Copy, Debug)]
struct Factor {
    value: f64,
    /// The part of jobs that should be in time.
    aim: f64,
}

impl Factor {
    fn apply(self, start: Time, now: Time) -> Time {
        let wait = start.since(now).as_secs_f64() * self.value;
        now + Duration::try_from_secs_f64(wait.max(1.0)).unwrap_or(Duration::MAX)
    }

    fn learn(&mut self, told: Option<Time>, started: Time) {
        if let Some(told) = told {
            let error = self.aim - f64::from(u8::from(started <= told));
            let value = self.value * (STEP * error).exp();
            self.value = value.clamp(GREATEST_FACTOR.recip(), GREATEST_FACTOR);
        }
    }
}

/// By [`Method`].
#[derive(Debug)]
pub(in crate::scheduler) struct Calibration {
    likely: [Factor; 3],
    by: [Factor; 3],
}

impl Default for Calibration {
    fn default() -> Self {
        let factor = |value, aim| Factor { value, aim };
        Self {
            likely: [factor(1.0, 0.5); 3],
            by: [factor(2.0, 0.9); 3],
        }
    }
}

impl Calibration {
    /// The time that half of jobs meet.
    pub(super) fn likely(&self, method: Method, start: Time, now: Time) -> Time {
        self.likely[method as usize].apply(start, now)
    }

    /// The time that nine jobs in ten meet.
    pub(super) fn by(&self, method: Method, start: Time, now: Time) -> Time {
        self.by[method as usize].apply(start, now)
    }

    pub(in crate::scheduler) fn learn(&mut self, told: FirstTold, started: Time) {
        let at = told.method as usize;
        self.likely[at].learn(told.likely, started);
        self.by[at].learn(told.by, started);
        // `by` is never told as earlier than `likely`, so below that its factor would have no effect.
        self.by[at].value = self.by[at].value.max(self.likely[at].value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_quiet_spell_start_by_is_still_no_earlier_than_the_likely_time() {
        let mut calibration = Calibration::default();
        let (method, [now, start]) = (Method::Rough, [0, 100].map(Time::from_seconds));
        // Every job misses its likely time, and meets the later one.
        let told = FirstTold {
            method,
            likely: Some(now),
            by: Some(start),
        };
        (0..100).for_each(|_| calibration.learn(told, start));
        assert!(calibration.likely(method, start, now) > start);
        assert!(calibration.by(method, start, now) >= calibration.likely(method, start, now));
    }
}
