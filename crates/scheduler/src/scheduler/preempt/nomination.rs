//! Nominated nodes: the room and quota that are kept for a preemptor while its victims leave.

use std::{collections::BTreeSet, ops::ControlFlow};

use rustc_hash::FxHashSet;
use sluice_model::{JobId, Preemption, Start, Time, Victim};

use super::{
    NEXT_PASS, Scheduler,
    choose::Choice,
    departures::Gone,
    victims::{Bid, Taken},
};
use crate::{
    backlog::ClassId,
    fleet::{Ending, Hold, Owner},
    graph::{Set, When, Window},
    place::{Search, Share},
    tenants::{Cut, QueueId},
};

/// Where a preemptor will start once its victims have left.
#[derive(Debug)]
pub(in crate::scheduler) struct Nomination {
    pub(in crate::scheduler) shares: Vec<Share>,
    /// When the victims should have left.
    pub(in crate::scheduler) due: Time,
    /// The queue whose guarantee the job reclaims, if it does.
    pub(super) guarantor: Option<QueueId>,
    /// Charged to the job's queue. Absent only while a job that may have its room is being tried.
    pub(in crate::scheduler) hold: Option<Hold>,
}

/// Room for a preemptor, and the victims that make it. They are left taken.
pub(super) struct Found {
    pub(super) shares: Vec<Share>,
    pub(super) taken: Vec<Taken>,
}

impl Scheduler {
    /// Finds room for a job and keeps it, and says whether that took victims. They join `gone`.
    pub(super) fn preempt_for(
        &mut self,
        id: JobId,
        spared: &FxHashSet<JobId>,
        gone: &mut Gone,
    ) -> Option<bool> {
        let (ours, mut bids) = (self.precedence_of(id), self.bids(id));
        let first = bids.first()?;
        let mut behind: Vec<_> = self.reserved.iter().copied().collect();
        behind.retain(|&other| {
            other == id
                || self.precedence_of(other) > ours
                || (self.jobs.get(&other)).is_some_and(|job| self.reclaims(first, job.queue))
        });
        behind.sort_unstable();
        behind.iter().for_each(|&other| self.lift(other));
        let outbid = self.lift_borrowed_nominations(first);
        let has_victims = bids.iter_mut().find_map(|bid| {
            let found = match bid.guarantor {
                Some(_) => self.reclaim(bid, spared, gone),
                None => self.make_room(bid, spared),
            };
            self.open_nomination(bid, found?, gone)
        });
        if gone.is_recounted {
            self.bring_back(std::mem::take(gone));
            *gone = self.take_leaving();
        }
        for other in outbid {
            if has_victims.is_none() || self.will_be_free(other) {
                self.keep_nomination(other);
            } else {
                self.drop_nomination(other);
                self.preemptor.retry_by(self.now + NEXT_PASS);
            }
        }
        if has_victims.is_some() {
            self.restore_all(&behind);
            self.room_changed(false);
        } else {
            for other in behind {
                self.put_back(other);
            }
        }
        let (class, until) = (self.waiting(id)?.1.class, bids.first()?.budgets_until);
        (self.backlog).note(class, |found| found.budgets_until = until);
        has_victims
    }

    /// Finds the cheapest victims, if any are needed, that cut least into their queues' guarantees.
    pub(super) fn make_room(&mut self, bid: &mut Bid, spared: &FxHashSet<JobId>) -> Option<Found> {
        bid.grace = Default::default();
        if let Some(shares) = self.room_for(bid) {
            let taken = Vec::new();
            return Some(Found { shares, taken });
        }
        let mut best = self.choose(bid, Cut::Borrowed, spared);
        if bid.guarantor.is_some() && best.as_ref().is_none_or(|(cost, _)| cost.is_dear()) {
            let grace = bid.grace;
            let deeper = self.choose(bid, Cut::Straddling, spared);
            match (&best, &deeper) {
                (Some(old), Some(new)) if new.0.spares_more_than(old.0) => best = deeper,
                (Some(_), _) => bid.grace = grace,
                (None, _) => best = deeper.or_else(|| self.choose(bid, Cut::Trespassing, spared)),
            }
        }
        let taken: Vec<_> = best?.1.iter().map(|piece| self.take(piece)).collect();
        let Some(shares) = self.room_for(bid) else {
            taken.into_iter().for_each(|taken| self.reprieve(taken));
            return None;
        };
        Some(Found { shares, taken })
    }

    fn choose(&mut self, bid: &mut Bid, depth: Cut, spared: &FxHashSet<JobId>) -> Option<Choice> {
        bid.depth = depth;
        let pieces = self.pieces(bid, spared);
        let most = self.preemptor.clocks.most_grace(bid, self.now);
        let jobs = pieces.iter().filter_map(|piece| self.jobs.get(&piece.job));
        let graces = jobs.map(|job| match self.reclaims(bid, job.queue) {
            true => job.demand.spec.grace.min(most),
            false => job.demand.spec.grace,
        });
        bid.grace = graces.max()?;
        self.cheapest(bid, &pieces)
    }

    fn open_nomination(&mut self, bid: &Bid, found: Found, gone: &mut Gone) -> Option<bool> {
        let (id, Found { shares, taken }) = (bid.job, found);
        let victims = self.condemn(&taken);
        let has_victims = !victims.is_empty();
        gone.freed.extend(taken);
        self.cancel_reservation(id);
        self.drop_quota_reservation(id);
        self.reclass(id, ClassId::Alone(id));
        self.jobs.get_mut(&id)?.waiting.as_mut()?.nomination = Some(Box::new(Nomination {
            shares,
            due: self.now,
            guarantor: bid.guarantor,
            hold: None,
        }));
        self.preemptor.nominations.push(id);
        self.await_departures(bid, victims, gone);
        self.keep_nomination(id);
        Some(has_victims)
    }

    /// The jobs that are leaving a lifted nomination's nodes, the domains that they bar it from, or
    /// the quota that it needs.
    fn awaited(&mut self, id: JobId, gone: &Gone) -> Option<BTreeSet<JobId>> {
        let job = self.jobs.get(&id)?;
        let nodes: Set = job.nomination()?.shares.iter().map(|it| it.node).collect();
        let limit = (self.tenants[job.queue].is_limited)
            .then(|| self.before_leaving(gone, |this| this.short_of_quota(id, Time::NEVER)))
            .flatten();
        let awaited = gone.freed.iter().filter(|taken| {
            let under_limit = limit.zip(self.jobs.get(&taken.job));
            (taken.bookings.iter())
                .any(|it| nodes.contains(it.node) || self.bars_from(it, id, &nodes))
                || under_limit.is_some_and(|(it, job)| self.tenants.is_under(job.queue, it.queue))
        });
        Some(awaited.map(|taken| taken.job).collect())
    }

    /// Proposes to stop `victims` and to hurry the borrowers that a lifted nomination waits for, and
    /// works out when it is due.
    fn await_departures(&mut self, bid: &Bid, victims: Vec<Victim>, gone: &Gone) -> Option<()> {
        let (now, mut awaited) = (self.now, self.awaited(bid.job, gone)?);
        let named = BTreeSet::from_iter(victims.iter().map(|victim| victim.job));
        let is_reclaimed = |id| {
            self.jobs
                .get(id)
                .is_some_and(|it| self.reclaims(bid, it.queue))
        };
        let mut is_capped = named.iter().any(is_reclaimed);
        let borrowers = self.leaving_borrowers(bid, gone);
        let (clocks, departures) = (&mut self.preemptor.clocks, &mut self.preemptor.departures);
        let most_grace = clocks.most_grace(bid, now);
        let mut hurried = Vec::from_iter(awaited.difference(&named).copied());
        hurried.retain(|id| borrowers.contains(id) && departures.hurry(*id, now + most_grace, now));
        is_capped |= !hurried.is_empty();
        if is_capped {
            clocks.start(bid, now);
            for &id in &named {
                departures.hurry(id, now + most_grace, now);
            }
        }
        awaited.extend(named);
        let slots = awaited.iter().flat_map(|&id| departures.of(id));
        let due = slots.map(|it| it.due()).max().unwrap_or(now);
        let job = self.jobs.get_mut(&bid.job)?;
        job.waiting.as_mut()?.nomination.as_mut()?.due = due;
        if !(victims.is_empty() && hurried.is_empty()) {
            self.preemptor.preemptions.push(Preemption {
                job: bid.job,
                attempt: job.demand.attempt,
                victims,
                most_grace: is_capped.then_some(most_grace),
                hurried,
            });
        }
        Some(())
    }

    /// Asks for a pass when a preemptor's victims fall due, and when any would count as stuck.
    pub(in crate::scheduler) fn watch_victims(&mut self) {
        let preemptor = &mut self.preemptor;
        let kept = preemptor.nominations.iter();
        let dues = kept.filter_map(|id| Some(self.jobs.get(id)?.nomination()?.due));
        let is_awaited = !preemptor.nominations.is_empty();
        let stuck = is_awaited.then(|| preemptor.departures.next_stuck(self.now));
        preemptor.review_at = dues
            .filter(|&due| due > self.now)
            .chain(stuck.flatten())
            .min();
    }

    /// Starts the preemptors whose room is free, and lets go of room that will not come free.
    pub(in crate::scheduler) fn start_nominated(
        &mut self,
        starts: &mut Vec<Start>,
    ) -> ControlFlow<()> {
        let news = std::mem::take(&mut self.preemptor.departures.news);
        if self.preemptor.nominations.is_empty() {
            return ControlFlow::Continue(());
        }
        let reserved = self.lift_all();
        let (before, mut flow) = (starts.len(), ControlFlow::Continue(()));
        for id in self.preemptor.nominations.clone() {
            self.lift_nomination(id);
            match self.try_start(id) {
                // Room that is kept is nobody else's, so the other preemptors need not wait.
                Some(start) => {
                    if self.propose(start, starts).is_break() {
                        flow = ControlFlow::Break(());
                    }
                }
                None => drop(self.keep_nomination(id)),
            }
        }
        for start in self.start_guarantee_owners() {
            if self.propose(start, starts).is_break() {
                flow = ControlFlow::Break(());
            }
        }
        let news: Set = news
            .iter()
            .filter_map(|name| self.fleet.find(name))
            .collect();
        let gone = self.take_leaving();
        for id in self.preemptor.nominations.clone() {
            self.lift_nomination(id);
            match self.review_nomination(id, &gone, &news) {
                Some(()) => drop(self.keep_nomination(id)),
                None => self.drop_nomination(id),
            }
        }
        self.bring_back(gone);
        for id in reserved {
            if starts.len() > before {
                self.restore(id);
            } else {
                self.put_back(id);
            }
        }
        flow
    }

    /// Starts owners in room that has come free where other preemptors' victims are still stopping.
    /// Those preemptors lose nothing: their room was found beside the owners'.
    fn start_guarantee_owners(&mut self) -> Vec<Start> {
        let all = self.preemptor.nominations.clone();
        let owners = all.iter().filter_map(|&id| {
            let nomination = self.jobs.get(&id)?.nomination()?;
            nomination.guarantor.map(|_| (nomination.due, id))
        });
        let owners = BTreeSet::from_iter(owners);
        if owners.is_empty() || all.len() == 1 {
            return Vec::new();
        }
        for &id in &all {
            self.lift_nomination(id);
        }
        let starts = owners.into_iter().filter_map(|(_, id)| {
            let nomination = self.jobs.get(&id)?.nomination();
            let shares = nomination.filter(|_| self.will_be_free(id))?.shares.clone();
            self.start(id, &shares, false)
        });
        let starts = starts.collect();
        for id in all {
            self.keep_nomination(id);
        }
        starts
    }

    /// Absent if a lifted nomination's room is not coming free. Pods have begun to leave `news`.
    fn review_nomination(&mut self, id: JobId, gone: &Gone, news: &Set) -> Option<()> {
        let job = self.jobs.get(&id)?;
        let nomination = job.nomination()?;
        let bid = Bid::new(job, nomination.guarantor);
        let has_news = nomination
            .shares
            .iter()
            .any(|share| news.contains(share.node));
        if !self.will_be_free(id) {
            // A victim may have left a placeholder, whose owner would borrow the room again.
            bid.guarantor?;
            let placeholders = self.lift_borrowed_placeholders(&bid);
            let is_enough = self.will_be_free(id);
            self.forfeit_unless(placeholders, |this| !is_enough || this.will_be_free(id));
            is_enough.then(|| self.preemptor.retry_by(self.now + NEXT_PASS))?;
        }
        if has_news {
            self.await_departures(&bid, Vec::new(), gone);
        }
        Some(())
    }

    fn will_be_free(&self, id: JobId) -> bool {
        self.waiting(id).is_some_and(|(job, waiting)| {
            let end = self.latest_end(job);
            let caps = self.caps(id, end);
            let search = Search::new(&self.fleet, &waiting.ask, When::During(Window::until(end)));
            (job.nomination())
                .is_some_and(|nomination| search.within(&caps).allows(&nomination.shares))
        })
    }

    fn keep_nomination(&mut self, id: JobId) -> Option<()> {
        let job = self.jobs.get_mut(&id)?;
        let (queue, hold_time) = (job.queue, job.hold_time(self.estimate));
        let waiting = job.waiting.as_mut()?;
        let nomination = waiting.nomination.as_mut()?;
        let (start, end) = (
            self.now,
            hold_time.expected_end(nomination.due.max(self.now)),
        );
        let pods = waiting.ask.bookings(&nomination.shares);
        let hold = (self.fleet).hold(Owner::Job(id), Window { start, end }, Ending::Known, pods);
        let load = self.fleet.load(self.fleet.bookings_of(&hold));
        nomination.hold = Some(hold);
        self.charge(queue, &load, 1);
        self.tenants.keep(queue, &load, 1);
        Some(())
    }

    pub(super) fn lift_nomination(&mut self, id: JobId) -> Option<()> {
        let job = self.jobs.get_mut(&id)?;
        let (queue, hold) = (
            job.queue,
            job.waiting.as_mut()?.nomination.as_mut()?.hold.take()?,
        );
        let load = self.fleet.load(self.fleet.bookings_of(&hold));
        self.charge(queue, &load, -1);
        self.tenants.keep(queue, &load, -1);
        self.fleet.release(hold);
        Some(())
    }

    pub(in crate::scheduler) fn drop_nomination(&mut self, id: JobId) {
        if !self.preemptor.holds_for(id) {
            return;
        }
        self.lift_nomination(id);
        if let Some(waiting) = self.jobs.get_mut(&id).and_then(|job| job.waiting.as_mut()) {
            waiting.nomination = None;
        }
        self.preemptor.nominations.retain(|&other| other != id);
        self.room_changed(false);
    }
}
