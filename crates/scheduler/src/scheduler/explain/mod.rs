//! Telling each waiting job why it waits, and until when.

mod calibration;
mod estimates;
mod numa_nodes;
mod phrases;
mod preempting;
mod why;
mod withheld;

use rustc_hash::FxHashMap;
use sluice_model::{JobId, Promise, Reason, Time, Wait};

use super::{Scheduler, borrowing::Basis, job::Job, placeholder_owners::Kept};
use crate::{
    Backfill,
    backlog::{ClassId, Prospect},
    fleet::Owner,
    graph::{Filter, Horizon, When, Window},
    place::{Ask, HoldTime, Search, Share},
};
pub(super) use calibration::{Calibration, FirstTold};
use why::{Cause, Need, Refusal, Why};

/// What keeps a job waiting other than a lack of room, and when it should pass.
type Hindrance = (Reason, Option<Time>);

/// Where the waiting jobs stand.
#[derive(Default)]
struct Survey {
    line: Vec<(JobId, ClassId)>,
    classes: FxHashMap<ClassId, (Prospect, Option<Hindrance>)>,
}

impl Scheduler {
    /// The jobs whose [`Wait`] has changed since it was last told, or that were put since then.
    /// Call it after [`plan`](Self::plan), with the same time.
    pub fn explain(&mut self, now: Time) -> Vec<Wait> {
        let is_outdated = self.estimates_lapse_at().is_some_and(|at| at <= now);
        if !std::mem::take(&mut self.needs_explaining) && !is_outdated {
            return Vec::new();
        }
        let survey = self.survey();
        let kept = self.kept_out(&Vec::from_iter(survey.line.iter().map(|&(id, _)| id)));
        let estimates = self.estimates(&survey, None);
        let mut reasons = FxHashMap::default();
        let news = survey.line.iter().filter_map(|&(id, class)| {
            let reason =
                reasons
                    .entry(class)
                    .or_insert_with(|| match survey.classes.get(&class)? {
                        (_, Some((reason, _))) => Some(reason.clone()),
                        (prospect, None) => self.reason(id, *prospect, kept.get(&class), now),
                    });
            let promise = self.promise(id);
            let waiting = self.jobs.get_mut(&id)?.waiting.as_mut()?;
            let estimate = (estimates.get(&id)).map(|it| it.or_as_told(waiting.told.as_ref(), now));
            let wait = Wait {
                promise,
                job: id,
                reason: reason.clone()?,
                estimated_start: estimate.map(|it| it.likely),
                start_by: estimate.map(|it| it.by),
                is_promised: estimate.is_some_and(|it| it.is_promised),
            };
            (waiting.told.as_ref() != Some(&wait)).then(|| waiting.told.insert(wait).clone())
        });
        let mut news: Vec<_> = news.collect();
        news.extend(self.explain_min_resources());
        news
    }

    /// When a job that was told that it would probably start before its promise must be told
    /// something new, even if no plan is due by then.
    pub fn estimates_lapse_at(&self) -> Option<Time> {
        let told = (self.reserved.iter()).filter_map(|&id| self.waiting(id)?.1.told.as_ref());
        let early = told.filter(|wait| wait.is_promised && wait.estimated_start < wait.start_by);
        early.filter_map(|wait| wait.estimated_start).min()
    }

    /// The [`Wait::start_by`] that [`explain`](Self::explain) would first give each of these
    /// waiting jobs, without the cost of telling the others anything.
    pub fn start_by(&mut self, jobs: &[JobId]) -> Vec<Option<Time>> {
        let survey = self.survey();
        let estimates = self.estimates(&survey, Some(&jobs.iter().copied().collect()));
        (jobs.iter().map(|id| Some(estimates.get(id)?.by))).collect()
    }

    fn survey(&mut self) -> Survey {
        let mut survey = Survey::default();
        for id in self.backlog.everyone().into_iter().map(|rank| rank.job) {
            self.mind_labels(id);
            let Some(class) = self.waiting(id).map(|(_, waiting)| waiting.class) else {
                continue;
            };
            survey.line.push((id, class));
            survey.classes.entry(class).or_insert_with(|| {
                let prospect = self.prospect(id);
                let hindrance = self.preempting(id).or_else(|| self.withheld(id, prospect));
                (prospect, hindrance)
            });
        }
        survey
    }

    /// Passes move a reservation among nodes that are as good as each other, so a job is told of
    /// new nodes only once those that it knows of would no longer do.
    fn promise(&mut self, id: JobId) -> Option<Promise> {
        let job = self.jobs.get(&id)?;
        let (hold_time, held) = (job.hold_time(self.estimate), job.reservation()?);
        let (start, told) = (held.start, held.told.clone());
        let mut is_current = told == held.shares;
        let is_there = |share: &Share| self.fleet.node(share.node).is_some();
        if !is_current && !told.is_empty() && told.iter().all(is_there) {
            self.lift(id);
            is_current = self.stands(id, start, &told, hold_time);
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
        let until = Some(hold_time.expected_end(start)).filter(|&end| end != Time::NEVER);
        (!nodes.is_empty()).then_some(Promise { nodes, until })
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
            why.reason()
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
        let (fleet, hold_time) = (&self.fleet, job.hold_time(self.estimate));
        let window = Window::until(hold_time.latest_end(self.now));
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
            let usable = Filter::of(&fleet.eligibility(&kind.eligibility_id).nodes)
                .and(fleet.graph.with_room(&kind.pod.request, Horizon::Now))
                .and([&fleet.promised]);
            let bookings = usable.into_iter().flat_map(|node| fleet.bookings_on(node));
            let mut promises =
                bookings.filter(|c| !c.window.has_begun() && c.window.overlaps(window));
            promises.find_map(|booking| match booking.owner {
                Owner::Job(owner) => Some((booking.window.start, owner)),
                Owner::UnmanagedPod { .. } | Owner::Placeholder => None,
            })
        });
        match on_its_nodes
            .or(first)
            .filter(|&(start, _)| window.contains(start))
        {
            Some((start, owner)) => Cause::Promised {
                owner,
                start,
                refusal: self.refusal(job, owner),
            },
            None => Cause::Behind(None),
        }
    }

    /// Why the job may not borrow the room that is reserved for `owner`.
    fn refusal(&self, job: &Job, owner: JobId) -> Option<Refusal> {
        let reservation = self.jobs.get(&owner).and_then(|owner| owner.reservation());
        let guessed = reservation.filter(|it| it.basis != Basis::Limits);
        let guessed = guessed.filter(|_| self.backfill == Backfill::Learned);
        let forecast = job.waiting.as_ref()?.forecast;
        Some(match (job.hold_time(self.estimate), guessed, forecast) {
            (HoldTime::Forever, ..) => return None,
            (_, Some(it), Some(forecast)) if self.now + forecast.length > it.start => {
                Refusal::Forecast
            }
            (_, Some(_), Some(forecast)) if self.learning.doubts(forecast) => Refusal::Doubted,
            (_, Some(_), Some(_)) if !self.lenders(job.demand.id, true).contains(&owner) => {
                Refusal::Overruns
            }
            (HoldTime::Guessed(_), Some(_), None) => Refusal::Unknown,
            (HoldTime::Guessed(_), ..) => Refusal::NoLimit,
            (HoldTime::For(_) | HoldTime::Until(_), ..) => Refusal::Limit,
        })
    }
}
