//! One pass over the queues: start the jobs whose room is being kept for them, start or reserve in
//! line, preempt, then backfill around the reservations.

use std::ops::ControlFlow;

use sluice_model::{JobId, Lifetime, NumaSet, Placement, Start, Time};

use super::{
    Scheduler, job::Running, learning::EndBasis, placeholder_owners::Opening, preempt::NextPass,
    reach::Beyond,
};
use crate::{
    Backfill,
    backlog::{ClassId, Prospect},
    fleet::{Ending, Owner},
    graph::{When, Window},
    place::{Cap, First, Search, Share},
    tenants::QueueId,
};

enum Turn {
    Started(Start),
    Reserved,
    Passed,
}

impl Scheduler {
    /// Breaks if it started a job that has like jobs waiting unseen behind it.
    pub(super) fn pass(&mut self, starts: &mut Vec<Start>) -> ControlFlow<(), NextPass> {
        self.start_nominated(starts)?;
        self.start_in_placeholders(starts)?;
        self.grant_min_resources(starts);
        self.walk_line(starts)?;
        self.offer_placeholder_owners(starts)?;
        let next_pass = self.sweep(starts);
        match self.backlog.sole_tenant() {
            _ if self.backfill == Backfill::Fcfs => {}
            Some(queue) => self.fill_in(queue, starts)?,
            None => self.fill_in_by_share(starts)?,
        }
        ControlFlow::Continue(next_pass)
    }

    fn walk_line(&mut self, starts: &mut Vec<Start>) -> ControlFlow<()> {
        let mut behind: Vec<_> = self.reserved.iter().copied().collect();
        behind.sort_by_cached_key(|&id| self.backlog.rank_of_head(self.waiting(id)?.1.class));
        let (mut walk, mut reserved) = (self.begin_walk(), 0);
        let (mut beyond, mut displaced) = (Beyond::default(), self.displaced_to_serve());
        let mut is_in_line = true;
        loop {
            let is_beyond = reserved >= self.depth;
            is_in_line = is_in_line && (!is_beyond || self.looks_beyond(&mut beyond, &walk));
            let next = is_in_line.then(|| self.next_in_line(&mut walk)).flatten();
            is_in_line = next.is_some();
            let Some(rank) = next.or_else(|| displaced.first().copied()) else {
                break;
            };
            if is_in_line && is_beyond && beyond.is_last_look(rank.queue) {
                walk.retire(rank.queue);
            }
            let at = displaced.iter().position(|it| it.job == rank.job);
            let is_displaced = at.map(|at| displaced.remove(at)).is_some();
            if is_beyond && !is_displaced && !self.reaches_beyond(rank, &beyond, &walk) {
                continue;
            }
            behind.retain(|&id| id != rank.job);
            let is_extra = self.is_extra(rank.job, is_beyond);
            match self.take_turn(rank.job, &behind) {
                Turn::Reserved => {
                    reserved += usize::from(!is_displaced && !is_extra);
                    beyond.served.push(rank.job);
                    self.count_reservation(&mut walk, rank);
                }
                Turn::Passed => {}
                Turn::Started(start) => {
                    let backfill = reserved > 0;
                    if self.propose(Start { backfill, ..start }, starts).is_break() {
                        self.restore_all(&behind);
                        self.end_walk(walk);
                        return ControlFlow::Break(());
                    }
                }
            }
        }
        behind
            .into_iter()
            .for_each(|id| self.cancel_reservation(id));
        self.end_walk(walk);
        ControlFlow::Continue(())
    }

    fn fill_in(&mut self, queue: QueueId, starts: &mut Vec<Start>) -> ControlFlow<()> {
        let (epoch, mut last) = (self.room, None);
        let only_fresh = self.offered == Some(epoch);
        while let Some(rank) = self.backlog.next_to_fill_in(queue, last, only_fresh) {
            last = Some(rank);
            self.offer(rank.job, starts)?;
        }
        self.offered = Some(epoch);
        ControlFlow::Continue(())
    }

    pub(super) fn offer(&mut self, id: JobId, starts: &mut Vec<Start>) -> ControlFlow<()> {
        let sits_out = || {
            let job = self.jobs.get(&id);
            job.is_some_and(|job| job.nomination().is_some() || self.breaks.is_done(job.queue))
        };
        if self.reserved.contains(&id) || self.is_known_not_to_start(id) || sits_out() {
            return ControlFlow::Continue(());
        }
        self.mind_labels(id);
        if !self.is_known_not_to_start(id) {
            match self.try_start(id) {
                Some(start) => {
                    // The walk along the line reserved for these before it came to this job.
                    let backfill = !self.reserved.is_empty();
                    self.propose(Start { backfill, ..start }, starts)?;
                }
                None => self.park_if_unsatisfiable(id),
            }
        }
        ControlFlow::Continue(())
    }

    fn park_if_unsatisfiable(&mut self, id: JobId) {
        let findings = self
            .waiting(id)
            .map(|(_, waiting)| self.backlog.findings(waiting.class));
        if findings.is_some_and(|found| found.prospect.is_none()) {
            self.prospect(id);
        }
    }

    pub(super) fn propose(&mut self, start: Start, starts: &mut Vec<Start>) -> ControlFlow<()> {
        let job = (self.jobs.get(&start.job)).filter(|job| job.demand.more_behind);
        starts.push(start);
        if job.is_some_and(|job| self.breaks.ends_pass(job.queue, self.now)) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }

    /// `behind` are the reserved jobs that this one outranks, in line.
    fn take_turn(&mut self, id: JobId, behind: &[JobId]) -> Turn {
        let Some((job, waiting)) = self.waiting(id).filter(|w| w.1.nomination.is_none()) else {
            return Turn::Passed;
        };
        let spec = &job.demand.spec;
        let (rank_by, may_reserve) = ((spec.priority, job.demand.displaced), spec.may_reserve);
        let is_open = spec.lifetime == Lifetime::Open;
        let end = self.latest_end(job);
        let promised = job.reservation().map(|reservation| reservation.start);
        if self.breaks.is_done(job.queue) {
            return match self.restore(id) {
                true => Turn::Reserved,
                false => Turn::Passed,
            };
        }
        if self.backlog.findings(waiting.class).examined == Some(self.room) {
            match promised {
                None => return Turn::Passed,
                Some(_) if self.restore(id) => return Turn::Reserved,
                Some(_) => {}
            }
        }
        self.mind_labels(id);
        if self.waits_for_quota(id) {
            return self.examined(id, Turn::Passed);
        }
        if self.kept_from(id, end).is_some() {
            self.cancel_reservation(id);
            return self.examined(id, Turn::Passed);
        }
        self.lift(id);

        // Moving up must cost nobody their reservation. But those that count on this job's
        // guessed end would keep it from starting at all.
        if promised.is_some() && !is_open && !behind.is_empty() {
            self.restore_all(behind);
            if let Some(start) = self.try_start(id) {
                return Turn::Started(start);
            }
            if self.reserve(id, true) {
                return self.examined(id, Turn::Reserved);
            }
        }

        let is_hopeful = |this: &mut Self| {
            may_reserve && this.prospect(id) == Prospect::Fits && !this.is_shut_out(id)
        };
        let displaces = behind.is_empty() || is_hopeful(self);
        for &other in behind {
            let outranks = (self.jobs.get(&other))
                .is_some_and(|j| (j.demand.spec.priority, j.demand.displaced) < rank_by);
            if displaces || outranks {
                self.lift(other);
            } else {
                self.restore(other);
            }
        }
        if let Some(start) = self.try_start(id) {
            return Turn::Started(start);
        }
        if is_hopeful(self) {
            if self.reserve(id, false) {
                return self.examined(id, Turn::Reserved);
            }
            self.note_shut_out(id);
        }
        self.cancel_reservation(id);
        self.drop_quota_reservation(id);
        self.examined(id, Turn::Passed)
    }

    fn examined(&mut self, id: JobId, turn: Turn) -> Turn {
        if let Some((_, waiting)) = self.waiting(id) {
            let (class, epoch) = (waiting.class, self.room);
            self.backlog
                .note(class, |found| found.examined = Some(epoch));
        }
        turn
    }

    pub(super) fn is_known_not_to_start(&self, id: JobId) -> bool {
        self.waiting(id).is_none_or(|(_, waiting)| {
            self.backlog.findings(waiting.class).cannot_start == Some(self.room)
        })
    }

    /// The job's own reservation must have been lifted.
    pub(super) fn try_start(&mut self, id: JobId) -> Option<Start> {
        let (job, _) = self.waiting(id)?;
        let window = Window::until(self.latest_end(job));
        let openings = self.open_placeholders(id, false);
        let mut caps = self.caps(id, window.end);
        caps.extend(self.min_resources_caps(id, window.end));
        let (lenders, mut shares, mut borrows) = (self.lenders(id, true), None, false);
        let is_open = self.jobs.get(&id)?.demand.spec.lifetime == Lifetime::Open;
        // The nodes that it prefers may upset a reservation where others would not.
        for has_preferences in [true, false] {
            let room =
                |lenders| self.room_now(id, window, &caps, &openings, has_preferences, lenders);
            let is_lent = |shares: &[Share]| {
                shares
                    .iter()
                    .any(|it| self.fleet.is_lent(it.node, &lenders))
            };
            shares = room(&lenders);
            borrows = shares.as_deref().is_some_and(is_lent);
            // A forecast may be wrong, so room that needs none is better.
            if borrows && let Some(own) = room(&[]) {
                borrows = is_open && is_lent(&own);
                shares = Some(own);
            }
            if (shares.take_if(|shares| self.upsets_reservation(id, shares, window))).is_none() {
                break;
            }
            self.reclass(id, ClassId::Alone(id));
        }
        self.close_placeholders(id, openings, shares.as_deref().unwrap_or_default());
        if let Some(shares) = shares {
            return self.start(id, &shares, borrows);
        }
        let (class, epoch) = (self.waiting(id)?.1.class, self.room);
        (self.backlog).note(class, |found| found.cannot_start = Some(epoch));
        None
    }

    /// Room for the job now: in its placeholders, then on its suggested nodes, then anywhere.
    fn room_now(
        &self,
        id: JobId,
        window: Window,
        caps: &[Cap],
        openings: &[Opening],
        has_preferences: bool,
        lenders: &[JobId],
    ) -> Option<Vec<Share>> {
        let (job, waiting) = self.waiting(id)?;
        let search = || {
            Search::new(&self.fleet, &waiting.ask, When::During(window))
                .within(caps)
                .heeding(has_preferences)
                .borrowing_from(lenders)
        };
        let suggested_nodes = job.demand.spec.suggested_nodes.iter().filter_map(|name| {
            Some(First {
                node: self.fleet.find(name)?,
                numa_nodes: NumaSet::default(),
                kind: None,
            })
        });
        let firsts: Vec<_> = openings
            .iter()
            .map(Opening::first)
            .chain(suggested_nodes)
            .collect();
        // One pod on a suggested node may take the only place of another.
        let suggesting = (!firsts.is_empty()).then(|| search().first_trying(&firsts).start());
        (suggesting.flatten().or_else(|| search().start())).or_else(|| {
            let kept = job.nomination().map(|nomination| &nomination.shares);
            let promised = kept.or_else(|| Some(&job.reservation()?.shares))?;
            search().allows(promised).then(|| promised.clone())
        })
    }

    /// How far the end of a job that starts on `shares` can be trusted, and when it is.
    fn ending(
        &self,
        id: JobId,
        shares: &[Share],
        borrows: bool,
    ) -> Option<(Ending, Time, EndBasis)> {
        let job = self.jobs.get(&id)?;
        let has_borrowed = (job.running.as_ref()).is_some_and(|it| it.ending == Ending::Borrowed);
        let is_beside = (shares.iter()).any(|share| self.fleet.promised.contains(share.node));
        let ending = match job.demand.spec.lifetime {
            Lifetime::Permanent => Ending::Known,
            _ if borrows => Ending::Borrowed,
            Lifetime::Open if is_beside => Ending::GuessedBesideReservation,
            Lifetime::Open => Ending::Guessed,
            _ if has_borrowed => Ending::Borrowed,
            _ => Ending::Known,
        };
        let (end, end_basis) = match &job.running {
            Some(running) => (running.hold.window.end, running.end_basis),
            None => self.planned_end(&job.demand, ending, self.now, self.now),
        };
        Some((ending, end, end_basis))
    }

    /// A job `borrows` if it takes reserved room that it is not sure to give back in time.
    pub(super) fn start(&mut self, id: JobId, shares: &[Share], borrows: bool) -> Option<Start> {
        let (ending, end, end_basis) = self.ending(id, shares, borrows)?;
        self.join_waves(id, shares);
        if let Some(told) = self.waiting(id)?.1.first_told {
            self.calibration.learn(told, self.now);
        }
        let (fleet, now) = (&mut self.fleet, self.now);
        let job = self.jobs.get_mut(&id)?;
        let ask = &job.waiting.as_ref()?.ask;
        let mut placements = Vec::new();
        for share in shares {
            let (role, node) = (
                ask.parts[share.part].role,
                fleet.node(share.node)?.name.clone(),
            );
            placements.extend(std::iter::repeat_n(
                Placement {
                    numa_nodes: share.numa_nodes,
                    role,
                    node,
                },
                share.count as usize,
            ));
        }
        let hold = fleet.hold(
            Owner::Job(id),
            Window::until(end),
            ending,
            ask.bookings(shares),
        );
        let load = fleet.load(fleet.bookings_of(&hold));
        match &mut job.running {
            Some(running) => running.hold.absorb(hold),
            None => {
                self.learning.count_runner(&job.demand, end_basis, 1);
                job.running = Some(Running {
                    hold,
                    since: now,
                    ending,
                    end_basis,
                })
            }
        }
        fleet.turn = shares.last().map_or(0, |share| share.node + 1);
        job.demand.held.extend_from_slice(&placements);
        job.demand.wanted.clear();
        job.demand.admitted |= !job.demand.spec.min_resources.is_empty();
        let attempt = job.demand.attempt;

        self.track_end(id, end);
        self.enrol(id, &load);
        self.use_placeholder_quota(id, placements.len());
        self.keep_min_resources(id);
        self.stop_waiting(id);
        if end == Time::NEVER {
            self.lasting.advance();
        }
        // A stalled job's reservation may have to move behind this one.
        if self.with_affinity_or_spread > 0 || (borrows && !self.stalls.stalled.is_empty()) {
            self.room.advance();
        }
        Some(Start {
            vacates: Vec::new(),
            backfill: false,
            job: id,
            attempt,
            placements,
        })
    }
}
