//! Telling each waiting job why it waits, and those near the front until when.

mod cells;
mod phrases;
mod preempting;
mod why;
mod withheld;

use rustc_hash::FxHashMap;
use sluice_model::{JobId, Promise, Reason, Time, Wait};

use super::{Scheduler, heirs::Kept, job::Job, reserve};
use crate::{
    Backfill,
    backlog::Prospect,
    fleet::Owner,
    graph::{Filter, Horizon, When, Window},
    place::{Ask, Outlook, Search, Share},
};
use why::{Cause, Need, Why};

/// How many jobs get an estimated start, beyond any with a reservation.
const ESTIMATED: usize = 64;

impl Scheduler {
    /// The jobs whose [`Wait`] has changed since it was last told, or that were put since then.
    /// Call it after [`plan`](Self::plan), with the same time.
    pub fn explain(&mut self, now: Time) -> Vec<Wait> {
        if !std::mem::take(&mut self.needs_explaining) {
            return Vec::new();
        }
        let line: Vec<_> = self
            .backlog
            .everyone()
            .iter()
            .map(|rank| rank.job)
            .collect();
        let kept = self.kept_out(&line);
        let mut by_class = FxHashMap::default();
        let mut hopeful = Vec::new();
        let mut reasons = Vec::with_capacity(line.len());
        for &id in &line {
            self.mind_labels(id);
            let prospect = self.prospect(id);
            let Some(class) = self.waiting(id).map(|(_, waiting)| waiting.class) else {
                continue;
            };
            let (reason, is_withheld, until) = by_class
                .entry(class)
                .or_insert_with(|| {
                    match self.preempting(id).or_else(|| self.withheld(id, prospect)) {
                        Some((reason, until)) => (Some(reason), true, until),
                        None => (
                            self.reason(id, prospect, kept.get(&class), now),
                            false,
                            None,
                        ),
                    }
                })
                .clone();
            reasons.push((id, reason, until));
            if prospect == Prospect::Fits
                && !is_withheld
                && hopeful.len() < ESTIMATED + self.reserved.len()
            {
                hopeful.push(id);
            }
        }
        let estimates = self.estimates(&hopeful);
        let news = reasons.into_iter().filter_map(|(id, reason, until)| {
            let promise = self.promise(id);
            let waiting = self.jobs.get_mut(&id)?.waiting.as_mut()?;
            let promised = waiting.reservation.as_ref().map(|promised| promised.start);
            let start = promised.or(until).or_else(|| estimates.get(&id).copied());
            let wait = Wait {
                promise,
                job: id,
                reason: reason?,
                estimated_start: start,
                start_by: start,
                is_promised: false,
            };
            (waiting.told.as_ref() != Some(&wait)).then(|| waiting.told.insert(wait).clone())
        });
        let mut news: Vec<_> = news.collect();
        news.extend(self.explain_floors());
        news
    }

    /// Passes move a reservation among nodes that are as good as each other, so a job is told of
    /// new nodes only once those that it knows of would no longer do.
    fn promise(&mut self, id: JobId) -> Option<Promise> {
        let job = self.jobs.get(&id)?;
        let (term, held) = (job.term(self.estimate), job.reservation()?);
        let (start, told) = (held.start, held.told.clone());
        let mut is_current = told == held.shares;
        let is_there = |share: &Share| self.fleet.node(share.node).is_some();
        if !is_current && !told.is_empty() && told.iter().all(is_there) {
            self.lift(id);
            is_current = self.stands(id, start, &told, term);
            self.put_back(id);
        }
        let waiting = self.jobs.get_mut(&id)?.waiting.as_mut()?;
        let held = waiting.reservation.as_mut()?;
        if !is_current {
            held.told.clone_from(&held.shares);
        }
        let nodes = (held.told.iter()).filter_map(|share| self.fleet.node(share.node));
        let mut nodes: Vec<_> = nodes.map(|node| node.name.clone()).collect();
        nodes.sort_unstable();
        nodes.dedup();
        let until = Some(term.expected_end(start)).filter(|&end| end != Time::NEVER);
        (!nodes.is_empty()).then_some(Promise { nodes, until })
    }

    /// When each job would start if all had reservations, in line.
    fn estimates(&mut self, line: &[JobId]) -> FxHashMap<JobId, Time> {
        let mut estimates = FxHashMap::default();
        let mut trials = Vec::new();
        let (now, mut from) = (self.now, self.now);
        for &id in line {
            let Some(job) = self.jobs.get(&id) else {
                continue;
            };
            let (term, may_reserve) = (job.term(self.estimate), job.demand.spec.may_reserve);
            let mut start = job.reservation().map(|promised| promised.start);
            if start.is_none() {
                let found = self.beside_itself(id, |this| {
                    let (fleet, ask, draining) = (&this.fleet, &this.waiting(id)?.1.ask, None);
                    Outlook {
                        caps: &this.caps(id, Time::NEVER),
                        fleet,
                        ask,
                        term,
                        draining,
                    }
                    .earliest(now, from, Time::NEVER)
                });
                if let (Some((at, shares)), Some(job)) = (found, self.jobs.get(&id)) {
                    start = Some(at);
                    estimates.insert(id, at);
                    if may_reserve {
                        trials.extend(reserve::hold(&mut self.fleet, job, term, at, &shares));
                    }
                }
            }
            if self.backfill == Backfill::Fcfs && may_reserve {
                from = start.unwrap_or(from);
            }
        }
        trials.into_iter().for_each(|hold| self.fleet.release(hold));
        estimates
    }

    fn reason(
        &mut self,
        id: JobId,
        prospect: Prospect,
        kept: Option<&Kept>,
        now: Time,
    ) -> Option<Reason> {
        // Its own reservation is not in its way.
        self.lift(id);
        let reason = self.waiting(id).map(|(job, waiting)| {
            let why = Why {
                need: Need::new(
                    &self.fleet,
                    &waiting.ask,
                    &job.demand.spec.topology.required,
                ),
                cause: self.cause(job, &waiting.ask, prospect, kept),
                prospect,
                reserved_for: job.reservation().map(|promised| promised.start),
                is_growing: job.running.is_some(),
                now,
            };
            Reason::new(why.code(), why.to_string())
        });
        self.put_back(id);
        reason
    }

    fn cause<'a>(
        &'a self,
        job: &Job,
        ask: &'a Ask,
        prospect: Prospect,
        kept: Option<&Kept>,
    ) -> Cause<'a> {
        let fleet = &self.fleet;
        let when = match prospect {
            Prospect::Unsatisfiable => When::Empty,
            _ => When::During(Window::INSTANT),
        };
        let mut search = Search::new(fleet, ask, when);
        if search.fits() {
            return self.precedence(job, ask);
        }
        if let Some(&kept) = kept {
            return Cause::Kept(kept);
        }
        let mut by_resources = Search::without_rules(fleet, ask, when);
        match search.obstacle {
            Some(rule) if by_resources.fits() => Cause::Rule(rule, search.most().0),
            _ => Cause::shortage(fleet, ask, when, by_resources.most()),
        }
    }

    /// Why a job that has room at this instant may not take it.
    fn precedence(&self, job: &Job, ask: &Ask) -> Cause<'_> {
        let (fleet, term) = (&self.fleet, job.term(self.estimate));
        let window = Window::until(term.latest_end(self.now));
        let others = self.reserved.iter().filter(|&&id| id != job.demand.id);
        let first = others
            .filter_map(|&id| Some((self.jobs.get(&id)?.reservation()?.start, id)))
            .min();
        if self.backfill == Backfill::Fcfs {
            return Cause::Behind(first.map(|(_, owner)| owner));
        }
        if self.needs_pass && Search::new(fleet, ask, When::During(window)).fits() {
            return Cause::Behind(None);
        }
        let on_its_nodes = ask.kinds.iter().find_map(|kind| {
            let usable = Filter::of(&fleet.eligibility(&kind.ticket).nodes)
                .and(fleet.graph.with_room(&kind.pod.request, Horizon::Now))
                .and([&fleet.promised]);
            let claims = usable.into_iter().flat_map(|node| fleet.claims_on(node));
            let mut promises =
                claims.filter(|c| !c.window.has_begun() && c.window.overlaps(window));
            promises.find_map(|claim| match claim.owner {
                Owner::Job(owner) => Some((claim.window.start, owner)),
                Owner::Resident { .. } | Owner::Placeholder => None,
            })
        });
        match on_its_nodes
            .or(first)
            .filter(|&(start, _)| window.contains(start))
        {
            Some((start, owner)) => Cause::Promised { owner, start, term },
            None => Cause::Behind(None),
        }
    }
}
