//! Lanes whose jobs are placed and then fail to start, as when a policy refuses their pods.
//!
//! Placing thousands of such jobs again and again would hold room that others could use. So after a
//! few failures in a row the lane is on *probation*: one job is tried at a time, with a pause after
//! each failure. Each start doubles how many may be tried at once, until the lane is back to normal.

use std::{collections::BTreeSet, mem, time::Duration};

use rustc_hash::FxHashMap;
use sluice_model::{Reason, Time};

use super::lane_id::{LaneId, LaneKey};
use crate::job::{StartOutcome, quoting};

const FAILURES_IN_A_ROW: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// How long a lane may stay parked after its trouble has passed.
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// Failures older than this say nothing about the next job. It outlasts a job's longest backoff.
const MEMORY: Duration = Duration::from_mins(10);

#[derive(Clone, Debug)]
pub struct Probation {
    /// How many of a lane's jobs may be starting at once.
    pub at_once: usize,
    /// The pause after the next failure.
    pub pause: Duration,
    pub paused_until: Time,
    pub last_failed_at: Time,
    /// What the parked jobs are told.
    pub reason: Reason,
}

/// What a lane on probation may do now.
pub(super) struct Allowance<'a> {
    pub(super) jobs: usize,
    /// When that changes, even if no job starts or fails.
    pub(super) until: Time,
    pub(super) reason: &'a Reason,
}

/// Kept by kind of job, since a lane of first tries and its lane of retries have the same trouble.
#[derive(Default)]
pub(super) struct Probations {
    /// How many of each lane's jobs are starting.
    starting: FxHashMap<LaneId, usize>,
    /// For the kinds that are not on probation, their failures in a row and when the last was.
    failures: FxHashMap<LaneKey, (u32, Time)>,
    all: FxHashMap<LaneKey, Probation>,
    unwritten: BTreeSet<LaneKey>,
    swept_at: Time,
}

impl Probations {
    /// For the start of a term.
    pub(super) fn restore(&mut self, stored: Vec<(LaneKey, Probation)>) {
        self.all.extend(stored);
    }

    /// What has changed since the last call, for the database.
    pub(super) fn take_changes(&mut self) -> Vec<(LaneKey, Option<Probation>)> {
        let keys = mem::take(&mut self.unwritten).into_iter();
        keys.map(|it| (it, self.all.get(&it).cloned())).collect()
    }

    pub(super) fn begin(&mut self, lane: LaneId) {
        *self.starting.entry(lane).or_default() += 1;
    }

    /// A probation ends once it would allow `window` jobs at once. Returns whether the allowance of
    /// this kind of job may have changed.
    pub(super) fn end(
        &mut self,
        lane: LaneId,
        outcome: StartOutcome,
        window: usize,
        now: Time,
    ) -> bool {
        match self.starting.get_mut(&lane) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.starting.remove(&lane)),
        }
        self.forget_old_failures(now);
        let was_on = self.all.contains_key(&lane.key);
        match outcome {
            StartOutcome::Started => self.succeed(lane.key, window),
            StartOutcome::Failed(reason) => self.fail(lane.key, reason, now),
            StartOutcome::Interrupted => {}
        }
        let has_changed = was_on || self.all.contains_key(&lane.key);
        self.unwritten.extend(has_changed.then_some(lane.key));
        has_changed
    }

    fn forget_old_failures(&mut self, now: Time) {
        if self.swept_at + MEMORY <= now {
            self.swept_at = now;
            self.failures.retain(|_, (_, last)| now < *last + MEMORY);
            let old = self
                .all
                .extract_if(|_, it| it.last_failed_at + MEMORY <= now);
            self.unwritten.extend(old.map(|(key, _)| key));
        }
    }

    fn succeed(&mut self, key: LaneKey, window: usize) {
        self.failures.remove(&key);
        match self.all.get_mut(&key) {
            Some(probation) if probation.at_once < window => {
                probation.at_once = probation.at_once.saturating_mul(2);
                (probation.pause, probation.paused_until) = (FIRST_PAUSE, Time(0));
            }
            _ => drop(self.all.remove(&key)),
        }
    }

    fn fail(&mut self, key: LaneKey, reason: &Reason, now: Time) {
        if !self.all.contains_key(&key) {
            let in_a_row = self.failures.remove(&key).map_or(0, |it| it.0) + 1;
            if in_a_row < FAILURES_IN_A_ROW {
                self.failures.insert(key, (in_a_row, now));
                return;
            }
        }
        let preface = "jobs just like it keep failing to start, so few are tried at a time";
        let told = || quoting(reason, reason.code, preface);
        let probation = self.all.entry(key).or_insert_with(|| Probation {
            at_once: 1,
            pause: FIRST_PAUSE,
            paused_until: now,
            last_failed_at: now,
            reason: told(),
        });
        probation.last_failed_at = now;
        // Messages differ from job to job, and a new one would rewrite every parked job's row.
        if probation.reason.code != reason.code {
            probation.reason = told();
        }
        // Jobs that were placed together fail together, which counts as one try.
        if probation.paused_until <= now {
            (probation.at_once, probation.paused_until) = (1, now + probation.pause);
            probation.pause = probation.pause.saturating_mul(2).min(LONGEST_PAUSE);
        }
    }

    /// Absent unless the lane is on probation.
    pub(super) fn allowance(&self, lane: LaneId, now: Time) -> Option<Allowance<'_>> {
        let probation = self.all.get(&lane.key)?;
        let ends_at = Some(probation.last_failed_at + MEMORY).filter(|&end| now < end)?;
        let starting = self.starting.get(&lane).copied().unwrap_or(0);
        let (jobs, until) = match now < probation.paused_until {
            true => (0, probation.paused_until),
            false => (probation.at_once.saturating_sub(starting), ends_at),
        };
        let reason = &probation.reason;
        Some(Allowance {
            jobs,
            until,
            reason,
        })
    }
}
