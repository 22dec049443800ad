//! Taking a guarantee back within `reclaim_timeout`, whatever its borrowers have written.
//!
//! Disruption budgets may use up the first half of that time, and grace periods get the rest.

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::{JobId, Time};

use super::{
    Scheduler,
    departures::{Departure, Gone},
    nomination::Found,
    victims::Bid,
};
use crate::{
    scheduler::unmanaged_pods::Lifted,
    tenants::{Cut, QueueId},
};

/// The part of the timeout that is left over for pods to be killed and the owner's to start.
const MARGIN: u32 = 20;

#[derive(Debug)]
struct Clock {
    first_tried: Time,
    /// Since when only its borrowers' budgets and grace periods have been in the way.
    delayed_since: Option<Time>,
}

/// How long each queue has waited for its guarantee. The clock is the queue's, since like jobs
/// are tried one after another, and each would otherwise wait the whole time anew.
///
/// Clocks die with their matcher. So a job that is already owed its guarantee when a matcher takes
/// the pool up counts as delayed since it was submitted, which the database remembers.
#[derive(Debug, Default)]
pub(in crate::scheduler) struct Clocks {
    timeout: Duration,
    by_guarantor: FxHashMap<QueueId, Clock>,
    /// No plan has been through all the waiting jobs yet.
    pub(in crate::scheduler) is_new: bool,
    /// The jobs that were bidding then, until each has been tried.
    pub(super) inherited: FxHashSet<JobId>,
}

impl Bid {
    /// The earliest that it may have been delayed, for all that no clock says so.
    fn owed_since(&self, now: Time) -> Time {
        match self.is_inherited {
            true => self.submitted_at.min(now),
            false => now,
        }
    }
}

impl Clocks {
    pub(super) fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            is_new: true,
            ..Self::default()
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_guarantor.is_empty()
    }

    pub(super) fn keep_only(&mut self, owed: &FxHashSet<QueueId>) {
        self.by_guarantor.retain(|queue, _| owed.contains(queue));
    }

    fn of(&mut self, bid: &Bid, now: Time) -> Option<&mut Clock> {
        let clock = self.by_guarantor.entry(bid.guarantor?).or_insert(Clock {
            first_tried: now,
            delayed_since: None,
        });
        clock.first_tried = clock.first_tried.min(bid.owed_since(now));
        Some(clock)
    }

    /// Starts the clock, unless it is running.
    pub(super) fn start(&mut self, bid: &Bid, now: Time) {
        if let Some(Clock { delayed_since, .. }) = self.of(bid, now) {
            *delayed_since = Some(delayed_since.unwrap_or(now).min(bid.owed_since(now)));
        }
    }

    pub(super) fn first_tried(&self, bid: &Bid) -> Option<Time> {
        Some(self.by_guarantor.get(&bid.guarantor?)?.first_tried)
    }

    fn delayed_since(&self, bid: &Bid, now: Time) -> Time {
        let clock = bid.guarantor.and_then(|it| self.by_guarantor.get(&it));
        let since = clock.and_then(|clock| clock.delayed_since).unwrap_or(now);
        since.max(bid.submitted_at).min(bid.owed_since(now))
    }

    /// The longest grace period that keeps the bound. However late it is, pods get the margin.
    pub(super) fn most_grace(&self, bid: &Bid, now: Time) -> Duration {
        let margin = self.timeout / MARGIN;
        let left = (self.delayed_since(bid, now) + self.timeout).since(now + margin);
        Duration::from_secs(left.max(margin).as_secs().max(1))
    }
}

impl Scheduler {
    /// As [`Self::make_room`], for a bid with a guarantor.
    pub(super) fn reclaim(
        &mut self,
        bid: &mut Bid,
        spared: &FxHashSet<JobId>,
        gone: &mut Gone,
    ) -> Option<Found> {
        let (now, clocks) = (self.now, &mut self.preemptor.clocks);
        bid.is_inherited = clocks.inherited.remove(&bid.job);
        clocks.of(bid, now)?;
        let deadline = now + clocks.most_grace(bid, now);
        let borrowers = self.leaving_borrowers(bid, gone);
        let is_timely = |id: JobId, it: &Departure| {
            !it.is_stuck(now) && (it.due() <= deadline || borrowers.contains(&id))
        };
        let needs_hurrying = |id: JobId, it: &Departure| {
            it.is_stuck(now) && !it.is_hurried() && borrowers.contains(&id)
        };
        let departures = &self.preemptor.departures;
        let is_any_slow = departures.any(|id, it| !it.is_stuck(now) && !is_timely(id, it));
        let is_any_unhurried = departures.any(needs_hurrying);
        if is_any_slow {
            self.recount(gone, is_timely);
        }
        let placeholders = self.lift_borrowed_placeholders(bid);

        let mut found = self.make_room(bid, spared);
        if found.is_none() && is_any_unhurried {
            self.recount(gone, |id, it| is_timely(id, it) || needs_hurrying(id, it));
            found = self.make_room(bid, spared);
        }
        if found.is_none() && !self.preemptor.budgets.is_empty() {
            found = self.override_budgets(bid, spared);
        }

        let is_found = found.is_some();
        let is_moved = is_found && !placeholders.is_empty();
        self.forfeit_unless(placeholders, |this| {
            !is_found || this.room_for(bid).is_some()
        });
        if let Some(found) = found.as_mut().filter(|_| is_moved)
            && let Some(shares) = self.room_for(bid)
        {
            found.shares = shares;
        }
        found
    }

    /// Takes victims that budgets forbid, or if it is too soon for that, notes until when.
    fn override_budgets(&mut self, bid: &mut Bid, spared: &FxHashSet<JobId>) -> Option<Found> {
        bid.overrides_budgets = true;
        let found = self.make_room(bid, spared);
        bid.overrides_budgets = false;
        let (found, clocks) = (found?, &mut self.preemptor.clocks);
        clocks.start(bid, self.now);
        let until = clocks.delayed_since(bid, self.now) + clocks.timeout / 2;
        if until <= self.now {
            return Some(found);
        }
        (found.taken.into_iter()).for_each(|taken| self.reprieve(taken));
        self.preemptor.retry_by(until);
        bid.budgets_until = Some(until);
        None
    }

    /// The jobs whose leaving slots the bid could have taken, had they not been leaving.
    pub(super) fn leaving_borrowers(&mut self, bid: &Bid, gone: &Gone) -> FxHashSet<JobId> {
        if bid.guarantor.is_none() {
            return FxHashSet::default();
        }
        self.before_leaving(gone, |this| {
            let fleet = &this.fleet;
            let freed = (gone.freed.iter()).map(|taken| (taken.job, taken.bookings.clone()));
            let staying = (gone.staying.iter())
                .map(|(id, hold)| (*id, fleet.bookings_of(hold).cloned().collect()));
            let borrowed = freed.chain(staying).filter(|(id, bookings)| {
                this.jobs.get(id).is_some_and(|job| {
                    this.reclaims(bid, job.queue)
                        && this.cut_of(bid, job.queue, bookings, &fleet.load(bookings))
                            < Cut::Guaranteed
                })
            });
            borrowed.map(|(id, _)| id).collect()
        })
    }

    /// Lifts the placeholders that keep room beyond their queues' guarantees.
    pub(super) fn lift_borrowed_placeholders(&mut self, bid: &Bid) -> Vec<Lifted> {
        let uids = Vec::from_iter(self.unmanaged_pods.placeholders.keys().cloned());
        let lifted = uids.into_iter().filter_map(|uid| {
            let account = &self.unmanaged_pods.placeholders.get(&uid)?.account;
            let is_borrowed = account.as_ref().is_none_or(|(queue, load)| {
                self.reclaims(bid, *queue) && self.cut(bid, *queue, load) < Cut::Guaranteed
            });
            is_borrowed.then(|| self.lift_placeholder(uid))?
        });
        lifted.collect()
    }

    /// Lets go, for now, of the room that is kept for preemptors which would borrow it.
    pub(super) fn lift_borrowed_nominations(&mut self, bid: &Bid) -> Vec<JobId> {
        let is_borrowed = |id: &JobId| {
            let job = self.jobs.get(id).filter(|it| self.reclaims(bid, it.queue));
            let kept = job.and_then(|job| Some((job.queue, job.nomination()?)));
            kept.is_some_and(|(queue, nomination)| {
                let bookings = nomination
                    .hold
                    .iter()
                    .flat_map(|it| self.fleet.bookings_of(it));
                let bookings = Vec::from_iter(bookings.cloned());
                (nomination.guarantor).is_none_or(|top| self.tenants.is_under(bid.queue, top))
                    || self.cut_of(bid, queue, &bookings, &self.fleet.load(&bookings))
                        == Cut::Trespassing
            })
        };
        let ids = Vec::from_iter(
            self.preemptor
                .nominations
                .iter()
                .copied()
                .filter(is_borrowed),
        );
        for &id in &ids {
            self.lift_nomination(id);
        }
        ids
    }
}
