//! Giving, moving and taking back reservations.

use std::sync::Arc;

use sluice_model::{JobId, Time};

use super::{
    Scheduler,
    borrowing::Basis,
    job::{Drain, Job, Reservation},
};
use crate::{
    Backfill,
    backlog::{ClassId, Prospect},
    fleet::{Ending, Fleet, Hold, Owner, Pod, Spot},
    graph::{Horizon, Set, When, Window},
    place::{HoldTime, Outlook, Search, Share},
};

/// Holds `shares` for a waiting job, from `start` until it is expected to end.
pub(super) fn hold(
    fleet: &mut Fleet,
    job: &Job,
    hold_time: HoldTime,
    start: Time,
    shares: &[Share],
    is_assured: bool,
) -> Option<Hold> {
    let end = hold_time.expected_end(start);
    let pods = job.waiting.as_ref()?.ask.bookings(shares);
    Some(fleet.hold(
        Owner::Job(job.demand.id),
        Window { start, end },
        if is_assured {
            Ending::Assured
        } else {
            Ending::Known
        },
        pods,
    ))
}

impl Scheduler {
    /// Whether waiting could help the job. Parks its class if nothing could.
    pub(super) fn prospect(&mut self, id: JobId) -> Prospect {
        let Some((job, waiting)) = self.waiting(id) else {
            return Prospect::Blocked;
        };
        let class = waiting.class;
        if self.backlog.is_parked(class) {
            return Prospect::Unsatisfiable;
        }
        let is_volatile = waiting.ask.has_affinity_or_spread || job.running.is_some();
        let epoch = if is_volatile { self.room } else { self.lasting };
        if let Some((_, known)) = self
            .backlog
            .findings(class)
            .prospect
            .filter(|p| p.0 == epoch)
        {
            return known;
        }
        let kinds = self
            .jobs
            .get(&id)
            .and_then(|job| job.waiting.as_ref())
            .map(|w| &w.ask.kinds);
        for kind in kinds.into_iter().flatten() {
            self.fleet
                .graph
                .watch(&kind.pod.request, Horizon::Eventually);
            self.fleet.graph.watch(&kind.pod.request, Horizon::Empty);
        }
        let fits = |this: &Self, when| {
            let waiting = this.waiting(id);
            waiting.is_some_and(|(_, w)| Search::new(&this.fleet, &w.ask, when).fits())
        };
        let is_allowed = self
            .waiting(id)
            .is_some_and(|(_, w)| self.over_limit(&w.ask).is_none());
        let is_hopeful = is_allowed
            && !(self.waiting(id)).is_some_and(|(_, w)| self.is_limited_for_good(&w.ask));
        let prospect = if is_hopeful && self.beside_itself(id, |this| fits(this, When::Eventually))
        {
            Prospect::Fits
        } else if is_allowed && fits(self, When::Empty) {
            Prospect::Blocked
        } else {
            self.cancel_reservation(id);
            self.drop_quota_reservation(id);
            self.backlog.note(class, |found| found.prospect = None);
            self.backlog.park(class);
            return Prospect::Unsatisfiable;
        };
        (self.backlog).note(class, |found| found.prospect = Some((epoch, prospect)));
        prospect
    }

    /// Whether an operator's reservation is in the job's way, so that it gets none of its own yet.
    pub(super) fn is_shut_out(&self, id: JobId) -> bool {
        !self.fleet.node_reservations.is_empty()
            && self.waiting(id).is_some_and(|(_, waiting)| {
                self.backlog.findings(waiting.class).shut_out == Some(self.lasting)
            })
    }

    pub(super) fn note_shut_out(&mut self, id: JobId) {
        if let Some((_, waiting)) = self.waiting(id) {
            let (class, epoch) = (waiting.class, self.lasting);
            self.backlog
                .note(class, |found| found.shut_out = Some(epoch));
        }
    }

    /// Looks ahead as if the job's own slots never ended: it cannot grow into their room.
    pub(super) fn beside_itself<T>(&mut self, id: JobId, look: impl FnOnce(&Self) -> T) -> T {
        self.as_if_endless([id], look)
    }

    /// Looks ahead as if these jobs' slots never ended.
    pub(super) fn as_if_endless<T>(
        &mut self,
        ids: impl IntoIterator<Item = JobId>,
        look: impl FnOnce(&Self) -> T,
    ) -> T {
        let retime = |this: &mut Self, id: JobId, window| {
            let running = this.jobs.get_mut(&id)?.running.as_mut()?;
            let old = running.hold.window;
            this.fleet.retime(&mut running.hold, window);
            Some((id, old))
        };
        let endless = Window::until(Time::NEVER);
        let olds = Vec::from_iter(ids.into_iter().filter_map(|id| retime(self, id, endless)));
        let seen = look(self);
        for (id, old) in olds {
            retime(self, id, old);
        }
        seen
    }

    /// Reserves the earliest room, if there is any; with `only_sooner`, none later than promised.
    /// The job's own reservation must have been lifted.
    pub(super) fn reserve(&mut self, id: JobId, only_sooner: bool) -> bool {
        let Some(hold_time) = self.jobs.get(&id).map(|job| job.hold_time(self.estimate)) else {
            return false;
        };
        let found = self.beside_itself(id, |this| this.look_ahead(id, hold_time, only_sooner));
        let Some((earliest, shares)) = found else {
            return false;
        };
        let later = self.begin_borrowing(id, earliest);
        let later = later.filter(|&later| self.stands(id, later, &shares, hold_time));
        self.reserve_at(id, hold_time, later.unwrap_or(earliest), shares)
    }

    pub(super) fn reserve_at(
        &mut self,
        id: JobId,
        hold_time: HoldTime,
        start: Time,
        shares: Vec<Share>,
    ) -> bool {
        self.reclass(id, ClassId::Alone(id));
        let is_gathering = self.must_gather(id, &shares);
        let is_stalled = self.would_stall(id, hold_time, start, &shares);
        self.set_stalled(id, is_stalled);
        let basis = self.basis(id, hold_time, start, &shares);
        let is_assured = basis == Basis::Limits && self.backfill == Backfill::Learned;
        let Some(job) = self.jobs.get_mut(&id) else {
            return false;
        };
        let hold = hold(&mut self.fleet, job, hold_time, start, &shares, is_assured);
        let Some(waiting) = &mut job.waiting else {
            return false;
        };
        if (waiting.reservation.as_ref()).is_some_and(|r| (r.start, &r.shares) != (start, &shares))
        {
            self.room.advance();
        }
        let numa_nodes = (shares.iter())
            .flat_map(|share| self.fleet.numa_nodes_in(share.node, share.numa_nodes));
        let nodes = shares.iter().map(|share| share.node);
        let nodes: Set = nodes
            .chain(numa_nodes.map(|numa_node| numa_node.vertex))
            .collect();
        let (since, patience) = match waiting.drain.take() {
            Some(drain) if drain.since + drain.patience > self.now => (drain.since, drain.patience),
            Some(drain) => (self.now, drain.patience.saturating_mul(2)),
            None => (self.now, self.estimate.saturating_mul(2)),
        };
        waiting.is_gathering |= is_gathering;
        waiting.drain = Some(Drain {
            nodes,
            since,
            patience,
        });
        let old = waiting.reservation.take().filter(|old| old.start == start);
        waiting.reservation = Some(Reservation {
            start,
            shares,
            basis,
            is_assured,
            told: old.map(|old| old.told).unwrap_or_default(),
            hold,
        });
        self.backlog.set_reserved(waiting.class, true);
        self.reserved.insert(id);
        self.reserve_quota_for_nodes(id);
        true
    }

    fn look_ahead(
        &self,
        id: JobId,
        hold_time: HoldTime,
        only_sooner: bool,
    ) -> Option<(Time, Vec<Share>)> {
        let (job, waiting) = self.waiting(id)?;
        let (fleet, ask, now) = (&self.fleet, &waiting.ask, self.now);
        let drain = (waiting.drain.as_ref())
            .filter(|drain| drain.since + drain.patience > now && !fleet.uncertain.is_empty());
        let draining = drain.map(|drain| &drain.nodes);
        let caps = &self.caps(id, Time::NEVER);
        let outlook = Outlook {
            caps,
            fleet,
            ask,
            hold_time,
            draining,
        };
        let promised = job.reservation().filter(|promised| promised.start > now);
        let not_before = waiting
            .borrowing
            .as_ref()
            .and_then(|borrowing| borrowing.not_before);
        let from = not_before.unwrap_or(now);

        let no_later = promised.and_then(|promised| {
            let sooner = || outlook.earliest(now, from.min(promised.start), promised.start);
            let kept = || {
                let stands = self.stands(id, promised.start, &promised.shares, hold_time);
                stands.then(|| (promised.start, promised.shares.clone()))
            };
            // `small-first` leaves the time that early ends free up to small jobs. Guessed ends
            // are another matter: then a job must gather whatever comes free.
            if self.backfill == Backfill::SmallFirst && fleet.uncertain.is_empty() {
                kept().or_else(sooner)
            } else if promised.is_assured {
                // A promise is not given up for a guess, however early.
                let draining = Some(&Set::default());
                let surely = Outlook {
                    draining,
                    ..outlook
                };
                let surely =
                    (from < promised.start).then(|| surely.earliest(now, from, promised.start));
                surely.flatten().or_else(kept).or_else(sooner)
            } else {
                sooner().or_else(kept)
            }
        });
        if no_later.is_some() || only_sooner {
            return no_later;
        }
        outlook.earliest(now, from, Time::NEVER).or_else(|| {
            draining?;
            Outlook {
                draining: None,
                ..outlook
            }
            .earliest(now, from, Time::NEVER)
        })
    }

    pub(super) fn stands(
        &self,
        id: JobId,
        start: Time,
        shares: &[Share],
        hold_time: HoldTime,
    ) -> bool {
        let window = hold_time.window(start);
        let caps = self.caps(id, Time::NEVER);
        self.waiting(id).is_some_and(|(_, waiting)| {
            window.start < window.end
                && Search::new(&self.fleet, &waiting.ask, When::During(window))
                    .within(&caps)
                    .allows(shares)
        })
    }

    /// Takes a reservation off the timeline, and remembers it.
    pub(super) fn lift(&mut self, id: JobId) {
        let waiting = self.jobs.get_mut(&id).and_then(|job| job.waiting.as_mut());
        if let Some(hold) = waiting.and_then(|waiting| waiting.reservation.as_mut()?.hold.take()) {
            self.fleet.release(hold);
        }
    }

    /// Lifts every reservation, and says whose they are.
    pub(super) fn lift_all(&mut self) -> Vec<JobId> {
        let mut reserved: Vec<_> = self.reserved.iter().copied().collect();
        reserved.sort_unstable();
        reserved.iter().for_each(|&id| self.lift(id));
        reserved
    }

    /// Puts a lifted reservation back if it still stands, and cancels it if not.
    pub(super) fn restore(&mut self, id: JobId) -> bool {
        match self.jobs.get(&id).and_then(|job| job.reservation()) {
            None => return false,
            Some(Reservation { hold: Some(_), .. }) => return true,
            Some(_) => {}
        }
        let stands = self.still_stands(id);
        if stands {
            self.put_back(id);
        } else {
            self.cancel_reservation(id);
        }
        stands
    }

    pub(super) fn restore_all(&mut self, ids: &[JobId]) {
        for &id in ids {
            self.restore(id);
        }
    }

    /// Whether a lifted reservation could be put back as it was.
    fn still_stands(&self, id: JobId) -> bool {
        self.jobs.get(&id).is_some_and(|job| {
            job.reservation().is_some_and(|reservation| {
                let hold_time =
                    HoldTime::Until(job.hold_time(self.estimate).expected_end(reservation.start));
                self.stands(id, reservation.start, &reservation.shares, hold_time)
            })
        })
    }

    pub(super) fn put_back(&mut self, id: JobId) -> Option<()> {
        let job = self.jobs.get_mut(&id)?;
        let (hold_time, old) = (job.hold_time(self.estimate), job.reservation()?);
        let hold = hold(
            &mut self.fleet,
            job,
            hold_time,
            old.start,
            &old.shares,
            old.is_assured,
        );
        job.waiting.as_mut()?.reservation.as_mut()?.hold = hold;
        Some(())
    }

    pub(super) fn cancel_reservation(&mut self, id: JobId) {
        if !self.reserved.remove(&id) {
            return;
        }
        self.lift(id);
        if let Some(waiting) = self.jobs.get_mut(&id).and_then(|job| job.waiting.as_mut()) {
            waiting.reservation = None;
            self.backlog.set_reserved(waiting.class, false);
            if !waiting.is_gathering {
                self.drop_quota_reservation(id);
            }
        }
        self.room_changed(false);
    }

    /// Lets a job that comes back into line, as after preemption, go ahead of the younger jobs of
    /// its queue whose reservations are neither promised nor gathering room.
    pub(super) fn regain_place(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(&id) else {
            return;
        };
        let line = |job: &Job| (job.queue, job.demand.spec.priority);
        let yields = |&other: &JobId| {
            self.waiting(other).is_some_and(|(other, waiting)| {
                line(other) == line(job)
                    && other.member() > job.member()
                    && !waiting.is_gathering
                    && other
                        .reservation()
                        .is_some_and(|it| it.basis != Basis::Limits)
            })
        };
        for other in Vec::from_iter(self.reserved.iter().copied().filter(yields)) {
            self.cancel_reservation(other);
        }
    }

    /// Keeps the room of reservations that are due until the pass gives each its turn.
    pub(super) fn slide_overdue_reservations(&mut self) {
        let is_due = |id: &JobId| {
            let reservation = self.jobs.get(id).and_then(|job| job.reservation());
            reservation.is_some_and(|reservation| reservation.start <= self.now)
        };
        let due: Vec<_> = self.reserved.iter().copied().filter(is_due).collect();
        for id in due {
            self.lift(id);
            let waiting = self.jobs.get_mut(&id).and_then(|job| job.waiting.as_mut());
            if let Some(reservation) = waiting.and_then(|waiting| waiting.reservation.as_mut()) {
                reservation.start = self.now;
            }
            self.put_back(id);
            self.room_changed(false);
        }
    }

    /// Whether starting on `shares` would break the affinity or spread of a reserved job. The
    /// search has seen to resources, ports and anti-affinity.
    pub(super) fn upsets_reservation(
        &mut self,
        id: JobId,
        shares: &[Share],
        window: Window,
    ) -> bool {
        let Some((_, waiting)) = self
            .waiting(id)
            .filter(|_| self.with_affinity_or_spread > 0)
        else {
            return false;
        };
        let pods = waiting.ask.bookings(shares).collect();
        self.upsets_any_reservation(Owner::Job(id), pods, window)
    }

    pub(super) fn upsets_any_reservation(
        &mut self,
        owner: Owner,
        pods: Vec<(Arc<Pod>, Spot, u32)>,
        window: Window,
    ) -> bool {
        let is_exposed = |other: &JobId| {
            self.waiting(*other).is_some_and(|(job, waiting)| {
                let hold = job.reservation().and_then(|r| r.hold.as_ref());
                waiting.ask.has_affinity_or_spread
                    && hold.is_some_and(|hold| hold.window.overlaps(window))
            })
        };
        let exposed: Vec<_> = self.reserved.iter().copied().filter(is_exposed).collect();
        if exposed.is_empty() {
            return false;
        }
        let trial = self.fleet.hold(owner, window, Ending::Known, pods);
        let upsets = exposed.into_iter().any(|other| {
            self.lift(other);
            let stands = self.still_stands(other);
            self.put_back(other);
            !stands
        });
        self.fleet.release(trial);
        upsets
    }
}
