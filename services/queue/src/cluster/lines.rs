//! Rough start times for the jobs that no matcher sees: those behind a lane's window, those that
//! are parked, those that are shelved, and those that come after others.
//!
//! Only the times of a line's first and last jobs are kept. The `dashboard.jobs` view spreads the
//! others out between them, so a line can move without its jobs' rows being written.

use std::{cell::OnceCell, collections::BTreeMap, time::Duration};

use rustc_hash::FxHashMap;
use sluice_model::{JobId, Namespace, ReasonCode, State, Time};

use super::{
    Cluster,
    lanes::{Lane, LaneId},
    learning::MOST_REVISED,
};
use crate::job::{Job, LineId};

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

/// By more than a tenth of the wait.
fn have_moved(new: Times, old: Times, now: Time) -> bool {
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
    fn of(job: &Job, lines: &BTreeMap<LineId, Line>, now: Time) -> Option<Self> {
        let status = &job.record.status;
        let start = match status.line {
            _ if !status.state.is_waiting() => (now, now),
            Some(line) => lines.get(&line)?.times_of(job.record.id),
            None => status.times()?,
        };
        let time_left = job.time_left(now);
        Some(Self { start, time_left })
    }

    /// When it is likely to end, and a time that it should end by.
    fn end(self, now: Time) -> Times {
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

/// For each namespace, how many jobs hold room and their time left in all. Made when first needed.
#[derive(Default)]
pub(super) struct Turnover(OnceCell<FxHashMap<Namespace, (u32, Duration)>>);

impl Cluster {
    /// Every line whose jobs can start by waiting. It may look at every job.
    pub(crate) fn lines(&self, now: Time) -> BTreeMap<LineId, Line> {
        let (mut lines, turnover) = (BTreeMap::new(), Turnover::default());
        let line = |members, pace: Pace, ahead: usize, jobs: usize| Line {
            members,
            first: pace.times(ahead),
            last: pace.times(ahead + jobs.saturating_sub(1)),
        };
        for (id, lane) in self.lanes.iter().filter(|(_, lane)| lane.unseen() > 0) {
            let Some(pace) = self.pace(lane, &turnover, now) else {
                continue;
            };
            let mut ahead = 0;
            for (priority, jobs, lowest, highest) in lane.unseen_by_priority() {
                let members = Members::InMemory(lowest, highest);
                lines.insert(id.line(priority), line(members, pace, ahead, jobs));
                ahead += jobs;
            }
        }
        for (shelf, jobs) in self.stocks.shelved() {
            let figure = self.stocks.last_of(shelf).and_then(|front| {
                let lane = self.lanes.get(self.jobs.get(&front)?.place?.lane)?;
                let (members, pace) = (
                    Members::Shelved { jobs, front },
                    self.pace(lane, &turnover, now)?,
                );
                Some((LineId(shelf.0), line(members, pace, lane.unseen(), jobs)))
            });
            lines.extend(figure);
        }
        lines
    }

    /// Expects each job that comes after others to start when the last of them ends.
    pub(crate) fn review_dependents(&mut self, lines: &BTreeMap<LineId, Line>, now: Time) {
        let mut revised = 0;
        for id in self.dependents.ids() {
            let job = self.jobs.get(&id).map(|entry| &entry.job);
            let Some(job) = job.filter(|job| job.waits_for_dependencies()) else {
                continue;
            };
            let new = job
                .open_dependencies()
                .try_fold((now, now), |latest, (_, it)| {
                    let end = match self.jobs.get(&it?.on) {
                        Some(entry) => Prospect::of(&entry.job, lines, now)?,
                        None => self.dependents.prospect(id, it?.on)?,
                    }
                    .end(now);
                    Some((latest.0.max(end.0), latest.1.max(end.1)))
                });
            let is_news = match (new, job.record.status.times()) {
                (Some(new), Some(old)) => have_moved(new, old, now),
                (new, old) => new != old,
            };
            if is_news && let Some(entry) = self.jobs.get_mut(&id) {
                let status = &mut entry.job.record.status;
                (status.estimated_start, status.start_by) = new.unzip();
                self.uncommitted.insert(id);
                revised += 1;
            }
            if revised == MOST_REVISED {
                break;
            }
        }
    }

    /// For a job that would join the end of a lane.
    pub(super) fn times_at_end(&self, id: LaneId, turnover: &Turnover, now: Time) -> Option<Times> {
        let lane = self.lanes.get(id)?;
        let is_in_lane = |shelf| {
            let front = self.jobs.get(&self.stocks.last_of(shelf)?)?;
            Some(front.place?.lane == id)
        };
        let shelved = (self.stocks.shelved()).filter(|&(shelf, _)| is_in_lane(shelf) == Some(true));
        let ahead = lane.unseen() + shelved.map(|(_, jobs)| jobs).sum::<usize>();
        Some(self.pace(lane, turnover, now)?.times(ahead))
    }

    /// Absent if its jobs could never start, or no matcher has said when any of them will.
    fn pace(&self, lane: &Lane, turnover: &Turnover, now: Time) -> Option<Pace> {
        if lane.is_hopeless(&self.headrooms) {
            return None;
        }
        let job = |id| self.jobs.get(&id).map(|entry| &entry.job);
        let told = lane.window().enumerate().rev().find_map(|(ahead, id)| {
            let (likely, by) = job(id)?.record.status.times()?;
            let (likely, by, ahead) = (likely.max(now), by.max(now), u32::try_from(ahead).ok()?);
            // The wait for the window's first job comes only once, so it is no part of the pace.
            let first = (lane.window()).find_map(|id| job(id)?.record.status.estimated_start)?;
            let gap = match likely.since(first.max(now)) {
                // They all start together, so the next ones start when these end.
                Duration::ZERO => {
                    job(id)?.time_left(now).unwrap_or(likely.since(now)) / (ahead + 1)
                }
                spread => spread / ahead.max(1),
            };
            Some(Pace {
                first: (likely + gap, by + gap + gap),
                gap,
            })
        });
        told.or_else(|| {
            // A ResourceQuota has room again as its namespace's jobs end.
            let (jobs, wait) = match lane.parked()?.code {
                ReasonCode::ResourceQuota => {
                    let all = turnover.0.get_or_init(|| self.turnover(now));
                    let found = all.get(lane.namespace());
                    found.map_or((1, UNKNOWN_TIME_LEFT), |&(jobs, left)| (jobs, left / jobs))
                }
                _ => (1, RETRY_PAUSE),
            };
            Some(Pace {
                first: (now + wait, now + wait + wait),
                gap: wait / jobs,
            })
        })
    }

    fn turnover(&self, now: Time) -> FxHashMap<Namespace, (u32, Duration)> {
        let mut all = FxHashMap::<_, (u32, Duration)>::default();
        for job in self.jobs.values().map(|entry| &entry.job) {
            let holds_room = matches!(job.state(), State::Assumed | State::Running);
            if holds_room && job.record.spec.service.is_none() {
                let (jobs, left) = all.entry(job.record.key.namespace.clone()).or_default();
                *jobs += 1;
                *left = left.saturating_add(job.time_left(now).unwrap_or(UNKNOWN_TIME_LEFT));
            }
        }
        all
    }
}
