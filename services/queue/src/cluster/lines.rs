//! Rough start times for the jobs that no matcher sees: those behind a lane's window, those that
//! are parked, those that are shelved, and those that come after others.
//!
//! Only the times of a line's first and last jobs are kept. The `dashboard.jobs` view spreads the
//! others out between them, so a line can move without its jobs' rows being written.

use std::{cell::OnceCell, collections::BTreeMap, time::Duration};

use rustc_hash::FxHashMap;
use sluice_model::{JobId, Namespace, Time};

use super::{
    headroom::Headrooms,
    jobs::Jobs,
    lane::{Lane, Parking},
    lane_id::LaneId,
    lanes::Lanes,
    prefetch::Prefetch,
};
use crate::job::{Job, LineId, Shelf};

/// How much longer a job is taken to run if it has neither a limit nor a history.
const UNKNOWN_TIME_LEFT: Duration = Duration::from_hours(1);
/// The longest pause of a lane whose jobs keep failing to start.
const RETRY_PAUSE: Duration = Duration::from_secs(15);

/// A likely start, and a time to start by.
pub type Times = (Time, Time);

/// Like jobs of one priority that wait unseen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Line {
    pub members: Members,
    pub first: Times,
    pub last: Times,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Members {
    /// The lowest id and the highest.
    InMemory(JobId, JobId),
    /// So many, behind the job that last left their shelf.
    Shelved { jobs: usize, front: JobId },
}

impl Line {
    /// Whether it is worth writing in place of `old`.
    pub(crate) fn differs_notably(&self, old: &Self, now: Time) -> bool {
        self.members != old.members
            || have_moved(self.first, old.first, now)
            || have_moved(self.last, old.last, now)
    }

    /// As the view works them out.
    fn times_of(&self, job: JobId) -> Times {
        let Members::InMemory(first, last) = self.members else {
            return self.last;
        };
        let part = (job.0 - first.0) as f64 / (last.0 - first.0).max(1) as f64;
        let between = |from: Time, to: Time| from + to.since(from).mul_f64(part.clamp(0.0, 1.0));
        (
            between(self.first.0, self.last.0),
            between(self.first.1, self.last.1),
        )
    }
}

/// Whether either time has moved by more than a tenth of the wait.
pub(super) fn have_moved(new: Times, old: Times, now: Time) -> bool {
    let has_moved = |new: Time, old: Time| {
        let slack = (new.since(now) / 10).max(Duration::from_secs(5));
        new.max(old).since(new.min(old)) > slack
    };
    has_moved(new.0, old.0) || has_moved(new.1, old.1)
}

/// When a job should start, or go on running, and for how long.
#[derive(Clone, Copy)]
pub struct Prospect {
    pub start: Times,
    pub time_left: Option<Duration>,
}

impl Prospect {
    pub(super) fn of(job: &Job, lines: &BTreeMap<LineId, Line>, now: Time) -> Option<Self> {
        let status = &job.record.status;
        let start = match status.line {
            _ if !status.state.is_waiting() => (now, now),
            Some(line) => lines.get(&line)?.times_of(job.record.id),
            None => status.times()?,
        };
        let time_left = job.record.time_left(now);
        Some(Self { start, time_left })
    }

    /// When it is likely to end, and a time that it should end by.
    pub(super) fn end(self, now: Time) -> Times {
        let left = self.time_left.unwrap_or(UNKNOWN_TIME_LEFT);
        (
            self.start.0.max(now) + left,
            self.start.1.max(now) + left + left,
        )
    }
}

/// How fast a lane moves: when the first of its unseen jobs starts, and the gap between each two.
#[derive(Clone, Copy)]
struct Pace {
    first: Times,
    gap: Duration,
}

impl Pace {
    /// For the job that has so many others between it and the window.
    fn times(self, ahead: usize) -> Times {
        let wait = (self.gap).saturating_mul(u32::try_from(ahead).unwrap_or(u32::MAX));
        (self.first.0 + wait, self.first.1 + wait + wait)
    }
}

/// Works out the times of lines, as they are at one moment.
pub(super) struct Lines<'a> {
    jobs: &'a Jobs,
    lanes: &'a Lanes,
    prefetch: &'a Prefetch,
    headrooms: &'a Headrooms,
    now: Time,
    /// For each namespace, how many jobs hold room and their time left in all. Made when first needed.
    turnover: OnceCell<FxHashMap<Namespace, (u32, Duration)>>,
}

impl<'a> Lines<'a> {
    pub(super) fn new(
        jobs: &'a Jobs,
        lanes: &'a Lanes,
        prefetch: &'a Prefetch,
        headrooms: &'a Headrooms,
        now: Time,
    ) -> Self {
        Self {
            jobs,
            lanes,
            prefetch,
            headrooms,
            now,
            turnover: OnceCell::new(),
        }
    }

    /// Every line whose jobs can start by waiting.
    pub(super) fn all(&self) -> BTreeMap<LineId, Line> {
        let mut lines = BTreeMap::new();
        let line = |members, pace: Pace, ahead: usize, jobs: usize| Line {
            members,
            first: pace.times(ahead),
            last: pace.times(ahead + jobs.saturating_sub(1)),
        };
        for (id, lane) in self
            .lanes
            .iter()
            .filter(|(_, lane)| lane.unseen().len() > 0)
        {
            let Some(pace) = self.pace(lane) else {
                continue;
            };
            let mut ahead = 0;
            for (priority, jobs, lowest, highest) in lane.unseen_by_priority() {
                let members = Members::InMemory(lowest, highest);
                lines.insert(id.line(priority), line(members, pace, ahead, jobs));
                ahead += jobs;
            }
        }
        for (shelf, jobs) in self.prefetch.shelved() {
            lines.extend(self.front_of(shelf).and_then(|(front, lane)| {
                let (lane, members) = (self.lanes.get(lane)?, Members::Shelved { jobs, front });
                Some((
                    LineId(shelf.0),
                    line(members, self.pace(lane)?, lane.unseen().len(), jobs),
                ))
            }));
        }
        lines
    }

    /// The last job in memory of a shelf, and its lane, which the rest will join.
    fn front_of(&self, shelf: Shelf) -> Option<(JobId, LaneId)> {
        let front = self.prefetch.last_of(shelf)?;
        Some((front, self.jobs.get(front)?.membership.position()?.lane))
    }

    /// For a job that would join the end of a lane.
    pub(super) fn times_at_end(&self, id: LaneId) -> Option<Times> {
        let lane = self.lanes.get(id)?;
        let shelved = (self.prefetch.shelved())
            .filter(|&(shelf, _)| self.front_of(shelf).is_some_and(|it| it.1 == id));
        let ahead = lane.unseen().len() + shelved.map(|(_, jobs)| jobs).sum::<usize>();
        Some(self.pace(lane)?.times(ahead))
    }

    /// Absent if its jobs could never start, or no matcher has said when any of them will.
    fn pace(&self, lane: &Lane) -> Option<Pace> {
        if lane.is_hopeless(self.headrooms) {
            return None;
        }
        self.pace_of_window(lane)
            .or_else(|| self.pace_while_parked(lane))
    }

    fn pace_of_window(&self, lane: &Lane) -> Option<Pace> {
        let (record, now) = (|id| self.jobs.job(id).map(|job| &job.record), self.now);
        lane.window().enumerate().rev().find_map(|(ahead, id)| {
            let (likely, by) = record(id)?.status.times()?;
            let (likely, by, ahead) = (likely.max(now), by.max(now), u32::try_from(ahead).ok()?);
            // The wait for the window's first job comes only once, so it is no part of the pace.
            let first = (lane.window()).find_map(|id| record(id)?.status.estimated_start)?;
            let gap = match likely.since(first.max(now)) {
                // They all start together, so the next ones start when these end.
                Duration::ZERO => {
                    record(id)?.time_left(now).unwrap_or(likely.since(now)) / (ahead + 1)
                }
                spread => spread / ahead.max(1),
            };
            Some(Pace {
                first: (likely + gap, by + gap + gap),
                gap,
            })
        })
    }

    fn pace_while_parked(&self, lane: &Lane) -> Option<Pace> {
        let (jobs, wait) = match lane.parking()? {
            // A ResourceQuota has room again as its namespace's jobs end.
            Parking::Quota(_) => {
                let found = self
                    .turnover
                    .get_or_init(|| self.turnover())
                    .get(lane.namespace());
                found.map_or((1, UNKNOWN_TIME_LEFT), |&(jobs, left)| (jobs, left / jobs))
            }
            Parking::Probation(_) => (1, RETRY_PAUSE),
        };
        Some(Pace {
            first: (self.now + wait, self.now + wait + wait),
            gap: wait / jobs,
        })
    }

    fn turnover(&self) -> FxHashMap<Namespace, (u32, Duration)> {
        let mut all = FxHashMap::<_, (u32, Duration)>::default();
        for record in self.jobs.iter().map(|open| &open.job.record) {
            if record.is_placed() && record.spec.service.is_none() {
                let (jobs, left) = all.entry(record.key.namespace.clone()).or_default();
                *jobs += 1;
                *left =
                    left.saturating_add(record.time_left(self.now).unwrap_or(UNKNOWN_TIME_LEFT));
            }
        }
        all
    }
}
