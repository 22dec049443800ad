//! What a reservation's time rests on, and so who may borrow its room until then.
//!
//! A borrower that outruns its forecast is never stopped. It delays the reserved job, and that
//! delay is room for more borrowers. So those who start on a reservation's nodes are counted in
//! waves: the first while it waits for the work that was there before, the second while it waits
//! for the first, and so on up to a last.

use std::time::Duration;

use rustc_hash::FxHashMap;
use sluice_model::{JobId, Lifetime, Time};
use smallvec::SmallVec;

use super::{Scheduler, job::Job, learning::Family};
use crate::{
    Backfill,
    fleet::Owner,
    graph::When,
    place::{HoldTime, Search, Share},
};

const MOST_WAVES: u8 = 6;

/// A job with a forecast whose earliest start is further off than `NEAR` gets slack: `SLACK` times
/// the excess, and `MOST_SLACK` at most. None takes its wait past `LONGEST_SLACK_WAIT`.
const NEAR: Duration = Duration::from_secs(3600);
const SLACK: u32 = 2;
const MOST_SLACK: Duration = Duration::from_secs(24 * 3600);
const LONGEST_SLACK_WAIT: Duration = Duration::from_secs(84 * 3600);

/// What a reservation's time rests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Basis {
    /// Everything in its way has a limit.
    Limits,
    /// It counts on work that may run for longer than planned.
    Guesses {
        /// The wave of the job that it waits for last: 0 if that was there before it.
        wave: u8,
        /// Whose that job is, if it came later.
        late: Option<Family>,
    },
}

/// What a job keeps from its first reservation on, however often that moves.
#[derive(Debug)]
pub(super) struct Borrowing {
    /// With slack, its reservation is for no earlier. It still starts as soon as it fits.
    pub(super) not_before: Option<Time>,
    /// The wave of each job that has started on its nodes since.
    waves: FxHashMap<JobId, u8>,
}

pub(super) type Lenders = SmallVec<[JobId; 2]>;

impl Scheduler {
    /// Gives a job that could first start at `earliest` its [`Borrowing`], and returns any slack
    /// time.
    ///
    /// Draining nodes for the very first moment idles them for hours. With slack, far more work
    /// can use them meanwhile, and most of it ends well before it has to.
    pub(super) fn begin_borrowing(&mut self, id: JobId, earliest: Time) -> Option<Time> {
        let Job {
            demand, waiting, ..
        } = &mut **self.jobs.get_mut(&id)?;
        let waiting = waiting.as_mut()?;
        if self.backfill != Backfill::Learned || waiting.borrowing.is_some() {
            return None;
        }
        let excess = earliest.since(self.now + NEAR);
        let latest = earliest + excess.saturating_mul(SLACK).min(MOST_SLACK);
        let is_ordinary = demand.spec.priority <= 0 && !demand.displaced;
        let not_before = Some(latest.min(demand.submitted_at + LONGEST_SLACK_WAIT))
            .filter(|_| is_ordinary && waiting.forecast.is_some() && !excess.is_zero());
        waiting.borrowing = Some(Box::new(Borrowing {
            not_before,
            waves: FxHashMap::default(),
        }));
        not_before.filter(|&time| time > earliest)
    }

    /// What a reservation of `shares` from `start` would rest on. The job's own must be lifted.
    pub(super) fn basis(
        &mut self,
        id: JobId,
        hold_time: HoldTime,
        start: Time,
        shares: &[Share],
    ) -> Basis {
        if !self.stalls.stalled.contains(&id) && self.rests_on_limits(id, hold_time, start, shares)
        {
            return Basis::Limits;
        }
        let waiting = self.jobs.get_mut(&id).and_then(|job| job.waiting.as_mut());
        let mut borrowing = waiting.and_then(|waiting| waiting.borrowing.take());
        let last = borrowing.as_mut().and_then(|borrowing| {
            borrowing
                .waves
                .retain(|other, _| self.jobs.contains_key(other));
            let bookings = (shares.iter()).flat_map(|share| self.fleet.bookings_on(share.node));
            let last = bookings.filter(|booking| booking.window.end == start);
            let waves = last.filter_map(|booking| match booking.owner {
                Owner::Job(other) => Some((*borrowing.waves.get(&other)?, other)),
                Owner::UnmanagedPod { .. } | Owner::Placeholder => None,
            });
            waves.max()
        });
        if let Some(waiting) = self.jobs.get_mut(&id).and_then(|job| job.waiting.as_mut()) {
            waiting.borrowing = borrowing;
        }
        Basis::Guesses {
            wave: last.map_or(0, |(wave, _)| wave),
            late: last.and_then(|(_, late)| Some(Family::of(&self.jobs.get(&late)?.demand))),
        }
    }

    fn rests_on_limits(
        &self,
        id: JobId,
        hold_time: HoldTime,
        start: Time,
        shares: &[Share],
    ) -> bool {
        let Some((_, waiting)) = self.waiting(id) else {
            return false;
        };
        let (fleet, nodes) = (&self.fleet, shares.iter().map(|share| share.node));
        let is_open = |other| {
            (self.jobs.get(&other)).is_some_and(|job| job.demand.spec.lifetime == Lifetime::Open)
        };
        let shared = nodes.clone().filter(|&node| fleet.promised.contains(node));
        let follows_open_job = shared
            .flat_map(|node| fleet.bookings_on(node))
            .any(|booking| {
                let is_earlier = !booking.window.has_begun() && booking.window.end <= start;
                is_earlier && matches!(booking.owner, Owner::Job(other) if is_open(other))
            });
        // Only `learned` goes on keeping room for guessed work that is not in the way.
        let fits_beside_guesses = || {
            let when = When::During(hold_time.window(start));
            self.backfill == Backfill::Learned
                && !waiting.ask.has_rules
                && (Search::without_rules(fleet, &waiting.ask, when).doubting()).allows(shares)
        };
        let is_certain = nodes.clone().all(|node| !fleet.uncertain.contains(node));
        !follows_open_job && (is_certain || fits_beside_guesses())
    }

    /// The jobs whose reserved room this one may use: on the strength of its forecast, or because
    /// they are stalled. Unless it `minds_whose` the job is, they are those that any job of its
    /// shape might borrow from.
    pub(super) fn lenders(&self, id: JobId, minds_whose: bool) -> Lenders {
        let Some((job, waiting)) = self.waiting(id) else {
            return Lenders::new();
        };
        let forecast = (waiting.forecast).filter(|&it| !(minds_whose && self.learning.doubts(it)));
        if forecast.is_none() && self.stalls.stalled.is_empty() {
            return Lenders::new();
        }
        let lends = |other: &JobId| {
            let reservation = self.jobs.get(other).and_then(|job| job.reservation());
            let is_in_time =
                reservation
                    .zip(forecast)
                    .is_some_and(|(it, forecast)| match it.basis {
                        Basis::Limits => false,
                        Basis::Guesses { wave, late } => {
                            let is_barred = minds_whose && late == Some(forecast.family);
                            wave < MOST_WAVES
                                && !is_barred
                                && self.now + forecast.length <= it.start
                        }
                    });
            is_in_time
                || match minds_whose {
                    true => self.gives_way(*other, job),
                    false => self.stalls.stalled.contains(other),
                }
        };
        self.reserved.iter().copied().filter(lends).collect()
    }

    /// Counts a job that is starting on `shares` in a wave of each reservation there.
    pub(super) fn join_waves(&mut self, id: JobId, shares: &[Share]) {
        let nodes = shares.iter().map(|share| share.node);
        let reserved = nodes.filter(|&node| self.fleet.promised.contains(node));
        for booking in reserved.flat_map(|node| self.fleet.bookings_on(node)) {
            if !booking.window.has_begun()
                && let Owner::Job(other) = booking.owner
                && let Some(waiting) =
                    (self.jobs.get_mut(&other)).and_then(|it| it.waiting.as_mut())
                && let (Some(reservation), Some(borrowing)) =
                    (&waiting.reservation, &mut waiting.borrowing)
                && let Basis::Guesses { wave, .. } = reservation.basis
            {
                borrowing.waves.insert(id, wave.saturating_add(1));
            }
        }
    }
}
