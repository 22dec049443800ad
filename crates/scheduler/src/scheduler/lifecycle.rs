//! Following the jobs that are put and removed: which hold slots, until when, and which wait.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use sluice_model::{Attempt, Demand, JobId, Lifetime, NodeName, Placement, Time};

use super::{
    Scheduler,
    job::{self, Job, Running, Waiting},
    plannable,
};
use crate::{
    backlog::ClassId,
    fleet::{Ending, Owner},
    graph::Window,
    place::Ask,
};

impl Scheduler {
    /// Keeps whatever the new demand leaves true, above all its reservation.
    pub(super) fn put_job(&mut self, mut demand: Demand) {
        demand.held.shrink_to_fit();
        // A replica that reaches a time limit is replaced, so its room never comes free.
        if demand.spec.service.is_some() && demand.spec.lifetime != Lifetime::Permanent {
            Arc::make_mut(&mut demand.spec).lifetime = Lifetime::Permanent;
        }
        let id = demand.id;
        self.drop_min_resources(id);
        let mut since = demand.started_at;
        let mut ending = None;
        if let Some(job) = self.jobs.get(&id) {
            let old = &job.demand;
            if let Some(running) = job
                .running
                .as_ref()
                .filter(|_| old.attempt == demand.attempt)
            {
                since = since.or(Some(running.since));
                ending = Some(running.ending);
            }
            let is_same_job = (&old.namespace, &old.spec) == (&demand.namespace, &demand.spec);
            let holds_the_same = is_same_job && is_permutation(&old.held, &demand.held);
            let wants_the_same = holds_the_same
                && (old.submitted_at, old.minimum) == (demand.submitted_at, demand.minimum)
                && (&old.wanted, old.admitted) == (&demand.wanted, demand.admitted)
                && (old.displaced, avoided(old)) == (demand.displaced, avoided(&demand));
            let has_same_start = job.running.as_ref().map(|running| running.since) == since;
            if !(holds_the_same && has_same_start && is_permutation(&old.leaving, &demand.leaving))
            {
                self.stop_running(id);
            }
            if !wants_the_same {
                self.stop_waiting(id);
            }
        }
        let (running, mut waiting) = match self.jobs.remove(&id) {
            Some(job) => (job.running, job.waiting),
            None => (None, None),
        };
        if let Some(waiting) = &mut waiting {
            waiting.told = None;
            self.needs_explaining = true;
        }
        let queue = self.tenants.id(&demand.spec.queue);
        self.note_user(queue, &demand.namespace);
        self.jobs.insert(
            id,
            Box::new(Job {
                queue,
                demand,
                running,
                waiting,
            }),
        );
        if let Some(since) = since {
            self.start_running(id, since, ending);
        }
        self.check_taken_placeholders(id);
        self.arrivals.push(id);
    }

    pub(super) fn remove_job(&mut self, id: JobId) {
        self.drop_min_resources(id);
        self.stop_waiting(id);
        self.stop_running(id);
        self.jobs.remove(&id);
        self.preemptor.departures.forget(id);
        self.check_taken_placeholders(id);
    }

    /// Finishes putting a job, now that the time is known.
    pub(super) fn finish_arrival(&mut self, id: JobId) {
        // A snapshot may tell of a running job before it tells of the job's similarity keys.
        if self
            .jobs
            .get(&id)
            .is_some_and(|job| self.learning.has_news_of(&job.demand))
        {
            self.replan_end(id);
        }
        self.start_running(id, self.now, None);
        self.keep_min_resources(id);
        if let Some(job) = self.jobs.get(&id) {
            self.preemptor.departures.follow(job, self.now);
        }
        let Some(job) = self.jobs.get(&id).filter(|job| job.waiting.is_none()) else {
            return;
        };
        let ask = Ask::new(&job.demand, job.queue, &mut self.fleet);
        if self.seek_min_resources(id, ask.as_ref()) {
            return;
        }
        let Some((job, ask)) = self.jobs.get_mut(&id).zip(ask) else {
            return;
        };
        let forecast = self.learning.enrol(&job.demand);
        let scheduling_key = job::scheduling_key(&job.demand, &ask, forecast);
        let class = if job.running.is_some() || job.demand.admitted || job.demand.displaced {
            ClassId::Alone(id)
        } else {
            ClassId::Like(scheduling_key)
        };
        let measures = || job::measures(&job.demand, &ask, forecast, &self.fleet, self.estimate);
        self.backlog.insert(class, job.member(), measures);
        if !job.demand.spec.placeholders.is_empty() {
            self.placeholder_owners.insert(job.member());
        }
        self.with_affinity_or_spread += usize::from(ask.has_affinity_or_spread);
        self.needs_pass = true;
        job.waiting = Some(Box::new(Waiting {
            ask,
            scheduling_key,
            class,
            reservation: None,
            is_gathering: false,
            is_extra: false,
            stalled_at: Vec::new(),
            nomination: None,
            drain: None,
            forecast,
            borrowing: None,
            first_told: None,
            told: None,
        }));
        if job.demand.attempt != Attempt::FIRST {
            self.regain_place(id);
        }
    }

    /// Puts a hold on the job's held slots, unless they have one.
    fn start_running(&mut self, id: JobId, since: Time, ending: Option<Ending>) {
        let Some(job) = self.jobs.get(&id) else {
            return;
        };
        let demand = &job.demand;
        if job.running.is_some() || demand.held.is_empty() {
            return;
        }
        let roles: FxHashMap<_, _> = (demand.spec.roles.iter())
            .map(|role| (role.id, self.fleet.held_pod(&role.shape, demand)))
            .collect();
        let pods: Vec<_> = (demand.held.chunk_by(|a, b| a == b))
            .filter_map(|like| {
                let count = u32::try_from(like.len()).unwrap_or(u32::MAX);
                let pod = roles.get(&like[0].role)?.clone();
                Some((
                    pod,
                    (self.fleet.vertex(&like[0].node), like[0].numa_nodes),
                    count,
                ))
            })
            .collect();
        let ending = match (demand.spec.lifetime, ending) {
            (Lifetime::Open, Some(Ending::GuessedBesideReservation)) => {
                Ending::GuessedBesideReservation
            }
            (Lifetime::Open | Lifetime::Limited(_), Some(Ending::Borrowed)) => Ending::Borrowed,
            (Lifetime::Open, _) => Ending::Guessed,
            _ => Ending::Known,
        };
        let since = plannable(since);
        let (end, end_basis) = self.planned_end(demand, ending, since, since);
        self.learning.count_runner(demand, end_basis, 1);
        let hold = (self.fleet).hold(Owner::Job(id), Window::until(end), ending, pods);
        let load = self.fleet.load(self.fleet.bookings_of(&hold));
        if let Some(job) = self.jobs.get_mut(&id) {
            job.running = Some(Running {
                hold,
                since,
                ending,
                end_basis,
            });
        }
        self.enrol(id, &load);
        self.track_end(id, end);
        self.room_changed(end == Time::NEVER);
    }

    pub(super) fn track_end(&mut self, id: JobId, end: Time) {
        if end != Time::NEVER {
            self.ends.insert((end, id));
        }
    }

    pub(super) fn replan_end(&mut self, id: JobId) -> Option<()> {
        let job = self.jobs.get(&id)?;
        let running = job.running.as_ref()?;
        let (end, end_basis) =
            self.planned_end(&job.demand, running.ending, running.since, self.now);
        self.learning
            .count_runner(&job.demand, running.end_basis, -1);
        self.learning.count_runner(&job.demand, end_basis, 1);
        let running = self.jobs.get_mut(&id)?.running.as_mut()?;
        running.end_basis = end_basis;
        let hold = &mut running.hold;
        self.ends.remove(&(hold.window.end, id));
        self.fleet.retime(hold, Window::until(end));
        self.track_end(id, end);
        self.note_overdue(id);
        self.room_changed(end == Time::NEVER);
        Some(())
    }

    fn stop_running(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get_mut(&id)
            && let Some(running) = job.running.take()
        {
            let queue = job.queue;
            self.preemptor
                .exposed
                .remove(&(job.demand.spec.priority, id));
            self.learning
                .count_runner(&job.demand, running.end_basis, -1);
            self.stalls.overdue.remove(&(queue, id));
            let load = self.fleet.load(self.fleet.bookings_of(&running.hold));
            if job.demand.spec.lifetime == Lifetime::Permanent {
                self.tenants.hold_for_good(queue, &load, -1);
            }
            self.charge(queue, &load, -1);
            let end = running.hold.window.end;
            self.ends.remove(&(end, id));
            self.fleet.release(running.hold);
            self.room_changed(end == Time::NEVER);
        }
    }

    pub(super) fn stop_waiting(&mut self, id: JobId) {
        self.cancel_reservation(id);
        self.drop_quota_reservation(id);
        self.drop_nomination(id);
        self.set_stalled(id, false);
        if let Some(job) = self.jobs.get_mut(&id)
            && let Some(waiting) = job.waiting.take()
        {
            self.backlog.remove(waiting.class, job.member());
            self.learning.dismiss(&job.demand);
            self.placeholder_owners.remove(&job.member());
            self.with_affinity_or_spread -= usize::from(waiting.ask.has_affinity_or_spread);
            self.needs_pass = true;
        }
    }
}

fn avoided(demand: &Demand) -> &[NodeName] {
    demand.retry.as_ref().map_or(&[], |retry| &retry.avoid)
}

fn is_permutation(ours: &[Placement], theirs: &[Placement]) -> bool {
    fn sorted(slots: &[Placement]) -> Vec<impl Ord> {
        let mut slots: Vec<_> = slots
            .iter()
            .map(|slot| (slot.role, &slot.node, slot.numa_nodes))
            .collect();
        slots.sort_unstable();
        slots
    }
    ours == theirs || ours.len() == theirs.len() && sorted(ours) == sorted(theirs)
}
