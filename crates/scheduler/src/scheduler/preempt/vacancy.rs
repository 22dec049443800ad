//! Room and quota that are kept for a preemptor while its victims leave.

use std::{ops::ControlFlow, time::Duration};

use rustc_hash::FxHashSet;
use sluice_model::{JobId, Start, Takeover, Time};

use super::{
    Scheduler,
    victims::{Bid, Taken},
};
use crate::{
    backlog::ClassId,
    fleet::{Ending, Hold, Owner},
    graph::{When, Window},
    place::{Search, Share},
    tenants::Cut,
};

#[derive(Debug)]
pub(in crate::scheduler) struct Vacancy {
    pub(in crate::scheduler) shares: Vec<Share>,
    /// When the victims should have left.
    pub(in crate::scheduler) due: Time,
    /// Charged to the job's queue. Absent only while the job itself is being tried.
    pub(in crate::scheduler) hold: Option<Hold>,
}

impl Scheduler {
    /// Finds room for a job and keeps it. What is leaving must have been taken; the new victims
    /// are left taken too.
    pub(super) fn preempt_for(
        &mut self,
        id: JobId,
        spared: &FxHashSet<JobId>,
    ) -> Option<Vec<Taken>> {
        let ours = self.precedence_of(id);
        let mut behind: Vec<_> = self.reserved.iter().copied().collect();
        behind.retain(|&other| other == id || self.precedence_of(other) > ours);
        behind.sort_unstable();
        behind.iter().for_each(|&other| self.lift(other));
        let found = (self.bids(id).into_iter()).find_map(|bid| self.make_room(bid, spared));
        let Some((shares, taken)) = found else {
            for other in behind {
                self.put_back(other);
            }
            return None;
        };
        let victims = self.condemn(&taken);
        let due = self.now + self.longest_grace(&shares, &victims);
        self.cancel_reservation(id);
        self.drop_earmark(id);
        self.reclass(id, ClassId::Alone(id));
        let job = self.jobs.get_mut(&id)?;
        if !victims.is_empty() {
            let (job, attempt) = (id, job.demand.attempt);
            self.preemptor.takeovers.push(Takeover {
                hurried: Vec::new(),
                most_grace: None,
                job,
                attempt,
                victims,
            });
        }
        job.waiting.as_mut()?.vacancy = Some(Box::new(Vacancy {
            shares,
            due,
            hold: None,
        }));
        self.preemptor.vacancies.push(id);
        self.keep_vacancy(id);
        self.restore_all(&behind);
        self.room_changed(false);
        Some(taken)
    }

    fn make_room(
        &mut self,
        mut bid: Bid,
        spared: &FxHashSet<JobId>,
    ) -> Option<(Vec<Share>, Vec<Taken>)> {
        if let Some(shares) = self.room_for(&bid) {
            return Some((shares, Vec::new()));
        }
        // A gang that reaches past its queue's guarantee goes only if nothing else will do.
        let depths = [Some(Cut::Borrowed), bid.guarantor.map(|_| Cut::Straddling)];
        depths.into_iter().flatten().find_map(|depth| {
            bid.depth = depth;
            let pieces = self.pieces(&bid, spared);
            let jobs = pieces.iter().filter_map(|piece| self.jobs.get(&piece.job));
            bid.grace = jobs.map(|job| job.demand.spec.grace).max()?;
            let chosen = self.cheapest(&bid, &pieces)?;
            let taken: Vec<_> = chosen.into_iter().map(|piece| self.take(piece)).collect();
            let Some(shares) = self.room_for(&bid) else {
                taken.into_iter().for_each(|taken| self.reprieve(taken));
                return None;
            };
            Some((shares, taken))
        })
    }

    /// Of the job's victims, or if it has none, of whoever is leaving its nodes.
    fn longest_grace(&self, shares: &[Share], victims: &[sluice_model::Victim]) -> Duration {
        let nodes: FxHashSet<_> = (shares.iter().filter_map(|s| self.fleet.name(s.node))).collect();
        let leaving = self.preemptor.leaving.iter();
        let awaited = leaving
            .filter_map(|id| self.jobs.get(id))
            .filter(|job| match victims {
                [] => (job.demand.leaving.iter()).any(|slot| nodes.contains(&slot.node)),
                _ => victims.iter().any(|victim| victim.job == job.demand.id),
            });
        let graces = awaited.map(|job| job.demand.spec.grace);
        graces.max().unwrap_or_default()
    }

    /// Starts the preemptors whose room is free, and lets go of room that will not come free.
    pub(in crate::scheduler) fn fill_vacancies(
        &mut self,
        starts: &mut Vec<Start>,
    ) -> ControlFlow<()> {
        if self.preemptor.vacancies.is_empty() {
            return ControlFlow::Continue(());
        }
        let reserved = self.lift_all();
        let (before, mut flow) = (starts.len(), ControlFlow::Continue(()));
        for id in self.preemptor.vacancies.clone() {
            self.lift_vacancy(id);
            match self.try_start(id) {
                // Room that is kept is nobody else's, so the other preemptors need not wait.
                Some(start) => {
                    if self.propose(start, starts).is_break() {
                        flow = ControlFlow::Break(());
                    }
                }
                None => drop(self.keep_vacancy(id)),
            }
        }
        let gone = self.take_leaving();
        for id in self.preemptor.vacancies.clone() {
            self.lift_vacancy(id);
            if self.will_be_free(id) {
                self.keep_vacancy(id);
            } else {
                self.drop_vacancy(id);
            }
        }
        gone.into_iter().for_each(|taken| self.put_down(taken));
        for id in reserved {
            if starts.len() > before {
                self.restore(id);
            } else {
                self.put_back(id);
            }
        }
        flow
    }

    fn will_be_free(&self, id: JobId) -> bool {
        self.waiting(id).is_some_and(|(job, waiting)| {
            let end = self.latest_end(job);
            let caps = self.caps(id, end);
            let search = Search::new(&self.fleet, &waiting.ask, When::During(Window::until(end)));
            (job.vacancy()).is_some_and(|vacancy| search.within(&caps).allows(&vacancy.shares))
        })
    }

    fn keep_vacancy(&mut self, id: JobId) -> Option<()> {
        let job = self.jobs.get_mut(&id)?;
        let (queue, term) = (job.queue, job.term(self.estimate));
        let waiting = job.waiting.as_mut()?;
        let vacancy = waiting.vacancy.as_mut()?;
        let (start, end) = (self.now, term.expected_end(vacancy.due.max(self.now)));
        let pods = waiting.ask.claims(&vacancy.shares);
        let hold = (self.fleet).hold(Owner::Job(id), Window { start, end }, Ending::Known, pods);
        let load = self.fleet.load(self.fleet.claims_of(&hold));
        vacancy.hold = Some(hold);
        self.charge(queue, &load, 1);
        self.tenants.keep(queue, &load, 1);
        Some(())
    }

    fn lift_vacancy(&mut self, id: JobId) -> Option<()> {
        let job = self.jobs.get_mut(&id)?;
        let (queue, hold) = (
            job.queue,
            job.waiting.as_mut()?.vacancy.as_mut()?.hold.take()?,
        );
        let load = self.fleet.load(self.fleet.claims_of(&hold));
        self.charge(queue, &load, -1);
        self.tenants.keep(queue, &load, -1);
        self.fleet.release(hold);
        Some(())
    }

    pub(in crate::scheduler) fn drop_vacancy(&mut self, id: JobId) {
        if !self.preemptor.holds_for(id) {
            return;
        }
        self.lift_vacancy(id);
        if let Some(waiting) = self.jobs.get_mut(&id).and_then(|job| job.waiting.as_mut()) {
            waiting.vacancy = None;
        }
        self.preemptor.vacancies.retain(|&other| other != id);
        self.room_changed(false);
    }
}
