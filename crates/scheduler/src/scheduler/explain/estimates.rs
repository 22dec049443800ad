//! When each waiting job is likely to start, and by when it very probably will have.

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::{JobId, ReasonCode, Time, Wait};

use super::{
    Survey,
    calibration::{FirstTold, Method},
};
use crate::{
    Backfill,
    backlog::{ClassId, Prospect},
    place::{Outlook, Share},
    scheduler::{Scheduler, borrowing::Basis, reserve},
    tenants::QueueId,
};

/// How many jobs are fitted into a plan, beyond any with a reservation.
const PLANNED: usize = 64;
/// After those, as many again are, from the queues that have had fewer than this.
const PLANNED_EACH: usize = 4;
/// A time that is not exact is told again only if the wait has changed by one part in so many.
const TOLERANCE: u32 = 5;

#[derive(Clone, Copy, Debug)]
pub(super) struct Estimate {
    pub(super) likely: Time,
    pub(super) by: Time,
    pub(super) is_promised: bool,
    /// `likely` is just what the plan says.
    is_exact: bool,
}

impl Estimate {
    /// Each new time is a write to the database, so those that were told stay while they will do.
    pub(super) fn or_as_told(self, told: Option<&Wait>, now: Time) -> Self {
        let told = told.filter(|told| told.is_promised == self.is_promised);
        let Some((likely, by)) = told.and_then(|told| told.estimated_start.zip(told.start_by))
        else {
            return self;
        };
        let is_near = |old: Time, new: Time| {
            old > now && old.max(new).since(old.min(new)) <= new.since(now) / TOLERANCE
        };
        let stands = likely == self.likely || !self.is_exact && is_near(likely, self.likely);
        match stands && (by == self.by || !self.is_promised) {
            true => Self { likely, by, ..self },
            false => self,
        }
    }
}

/// How fast the jobs of a class get through what they wait for.
#[derive(Clone, Copy)]
struct Pace {
    /// The queue whose limit they wait for. Absent if they wait for the pool.
    limited: Option<QueueId>,
    /// When the first job that waits for it can start.
    from: Time,
    /// For how long one job would keep all of it busy.
    step: Duration,
}

impl Scheduler {
    /// The times of every job that could start by waiting, or of `only` some.
    pub(super) fn estimates(
        &mut self,
        survey: &Survey,
        only: Option<&FxHashSet<JobId>>,
    ) -> FxHashMap<JobId, Estimate> {
        let is_asked = |id: &JobId| only.is_none_or(|only| only.contains(id));
        let asked = survey.line.iter().filter(|(id, _)| is_asked(id));
        let asked: FxHashSet<_> = asked.map(|&(_, class)| class).collect();
        let (mut front, jumpers) = self.front(survey);
        let last = front.iter().rposition(|(_, class)| asked.contains(class));
        front.truncate(last.map_or(0, |last| last + 1));
        let planned = self.plan_ahead(front.iter().map(|&(id, _)| id));

        let mut estimates = FxHashMap::default();
        let mut ahead = FxHashMap::<_, Duration>::default();
        // A class's pace, and the start of its last job so far.
        let mut classes = FxHashMap::<_, (Option<Pace>, Time)>::default();
        for &(id, class) in &survey.line {
            let Some((prospect, hindrance)) = survey.classes.get(&class) else {
                continue;
            };
            let due = hindrance.as_ref().and_then(|(_, due)| *due);
            let (pace, last) = classes.entry(class).or_insert_with(|| {
                let is_hopeful = *prospect == Prospect::Fits;
                let pace = is_hopeful.then(|| self.pace(id, class, hindrance.is_some()));
                (pace.flatten(), self.now)
            });
            let rough = pace.map(|pace| {
                let work = ahead.entry(pace.limited).or_default();
                let start = (pace.from + *work).max(*last + pace.step);
                *work = work.saturating_add(pace.step);
                (Method::Rough, start)
            });
            let found = due.or_else(|| planned.get(&id).copied());
            let found = match (found, rough) {
                (Some(start), Some(rough)) if rough.1 > start && jumpers.contains(&id) => {
                    Some(rough)
                }
                _ => found.map(|start| (Method::Planned, start)).or(rough),
            };
            *last = found.map_or(*last, |(_, start)| start);
            if is_asked(&id) {
                estimates.extend(self.estimate_of(id, found).map(|it| (id, it)));
            }
        }
        estimates
    }

    /// The jobs to fit into a plan, in line. Also those of them that were taken ahead of jobs which
    /// want the same nodes, and for which the plan is therefore too hopeful.
    fn front(&self, survey: &Survey) -> (Vec<(JobId, ClassId)>, FxHashSet<JobId>) {
        let common = PLANNED + self.reserved.len();
        let most = common + self.backlog.sole_tenant().map_or(PLANNED, |_| 0);
        let (mut front, mut jumpers) = (Vec::new(), FxHashSet::default());
        let (mut counts, mut passed) = (FxHashMap::<_, usize>::default(), FxHashMap::default());
        for (id, class) in survey.plannable() {
            let count = counts
                .entry(self.jobs.get(&id).map(|job| job.queue))
                .or_default();
            if front.len() == most {
                break;
            } else if front.len() < common || *count < PLANNED_EACH {
                *count += 1;
                front.push((id, class));
                if passed.values().any(|&other| self.are_rivals(id, other)) {
                    jumpers.insert(id);
                }
            } else {
                passed.entry(class).or_insert(id);
            }
        }
        (front, jumpers)
    }

    fn pace(&self, id: JobId, class: ClassId, is_hindered: bool) -> Option<Pace> {
        let measures = self.backlog.measures(class)?;
        let next_end = self.ends.first().map_or(self.now, |&(end, _)| end);
        let bound = is_hindered.then(|| self.short_of_quota(id, Time::NEVER));
        let Some(bound) = bound.flatten() else {
            let reserved = self.reserved.iter();
            let starts = reserved.filter_map(|id| Some(self.jobs.get(id)?.reservation()?.start));
            return Some(Pace {
                limited: None,
                from: starts.min().unwrap_or(next_end),
                step: measures.pool_time(),
            });
        };
        let need = self.waiting(id)?.1.ask.least(bound.meter.resource);
        let step = measures.length.as_secs_f64() * need as f64 / bound.limit as f64;
        Some(Pace {
            limited: Some(bound.queue),
            from: self.when_free(bound, need).unwrap_or(next_end),
            step: Duration::try_from_secs_f64(step).unwrap_or_default(),
        })
    }

    /// Corrects what was `found` for a job, or its reservation, and notes what it is first told.
    fn estimate_of(&mut self, id: JobId, found: Option<(Method, Time)>) -> Option<Estimate> {
        let (job, waiting) = self.waiting(id)?;
        let (now, is_known) = (self.now, waiting.forecast.is_some());
        // An owner that waits only for a disruption budget will take its room before its
        // reservation comes.
        let reclaims_at = self
            .backlog
            .findings(waiting.class)
            .budgets_until
            .filter(|&at| at > now);
        let reservation = job
            .reservation()
            .filter(|it| reclaims_at.is_none_or(|at| it.start <= at));
        let reserved = reservation.map(|it| (it.start, it.basis));
        let not_before = waiting.borrowing.as_ref().and_then(|it| it.not_before);
        let (method, start, is_exact) = match reserved {
            Some((start, _)) if Some(start) == not_before => {
                self.lift(id);
                let earliest = self.first_room(id, now, start);
                self.put_back(id);
                (Method::Reserved, earliest.map_or(start, |it| it.0), false)
            }
            Some((_, Basis::Limits)) => (Method::Reserved, self.likely_clear(reservation?), true),
            Some((start, _)) => (Method::Reserved, start, true),
            None => found.map(|(how, start)| (how, start, how == Method::Planned && !is_known))?,
        };
        let likely = (!is_exact).then(|| self.calibration.likely(method, start, now));
        let by = self.calibration.by(method, start, now);
        let is_promised = matches!(reserved, Some((_, Basis::Limits)));
        let by = match reserved {
            Some((promise, Basis::Limits)) => promise,
            _ => by.max(likely.unwrap_or(start)),
        };
        let waiting = self.jobs.get_mut(&id)?.waiting.as_mut()?;
        let estimate = Estimate {
            likely: likely.unwrap_or(start).min(by),
            by,
            is_promised,
            is_exact,
        };
        waiting.first_told.get_or_insert(FirstTold {
            method,
            likely,
            by: (!is_promised).then_some(by),
        });
        (by != Time::NEVER).then_some(estimate)
    }

    /// When each job would start if all had reservations, in line.
    fn plan_ahead(&mut self, line: impl Iterator<Item = JobId>) -> FxHashMap<JobId, Time> {
        let (mut starts, mut trials, mut from) = (FxHashMap::default(), Vec::new(), self.now);
        for id in line {
            let Some(job) = self.jobs.get(&id) else {
                continue;
            };
            let (hold_time, may_reserve) =
                (job.hold_time(self.estimate), job.demand.spec.may_reserve);
            let mut start = job.reservation().map(|promised| promised.start);
            if start.is_none()
                && let Some((at, shares)) = self.first_room(id, from, Time::NEVER)
            {
                start = Some(at);
                if let Some(job) = self.jobs.get(&id).filter(|_| may_reserve) {
                    trials.extend(reserve::hold(
                        &mut self.fleet,
                        job,
                        hold_time,
                        at,
                        &shares,
                        false,
                    ));
                }
            }
            starts.extend(start.map(|start| (id, start)));
            if self.backfill == Backfill::Fcfs && may_reserve {
                from = start.unwrap_or(from);
            }
        }
        trials.into_iter().for_each(|hold| self.fleet.release(hold));
        starts
    }

    fn first_room(&mut self, id: JobId, from: Time, until: Time) -> Option<(Time, Vec<Share>)> {
        let hold_time = self.jobs.get(&id)?.hold_time(self.estimate);
        self.beside_itself(id, |this| {
            let outlook = Outlook {
                caps: &this.caps(id, Time::NEVER),
                fleet: &this.fleet,
                ask: &this.waiting(id)?.1.ask,
                hold_time,
                draining: None,
            };
            outlook.earliest(this.now, from, until)
        })
    }
}

impl Survey {
    /// The jobs, in line, that wait only for nodes to come free or to reopen.
    fn plannable(&self) -> impl Iterator<Item = (JobId, ClassId)> {
        let line = self.line.iter().copied();
        line.filter(|(_, class)| match self.classes.get(class) {
            Some((Prospect::Fits, None)) => true,
            Some((Prospect::Fits, Some((reason, None)))) => reason.code == ReasonCode::Reserved,
            _ => false,
        })
    }
}
