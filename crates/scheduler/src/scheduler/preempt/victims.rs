//! What a job may take from others, and taking it off the fleet to see what would fit.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use rustc_hash::FxHashSet;
use sluice_model::{JobId, JobSpec, Placement, Time, Victim, VictimFilter};

use super::{NEXT_PASS, Scheduler};
use crate::{
    fleet::{Booking, Load, Pod, Spot},
    graph::Set,
    place::Cap,
    scheduler::job::Job,
    tenants::{Cut, QueueId},
};

/// A waiting job's right to preempt: by its priority, or by its queue's guarantee.
pub(super) struct Bid {
    pub(super) job: JobId,
    pub(super) queue: QueueId,
    pub(super) priority: i32,
    pub(super) submitted_at: Time,
    /// The queue whose guarantee it reclaims, if it does.
    pub(super) guarantor: Option<QueueId>,
    /// An earlier matcher may have been reclaiming that for it.
    pub(super) is_inherited: bool,
    /// What keeps it inside that guarantee.
    pub(super) caps: Vec<Cap>,
    pub(super) nodes: Option<Set>,
    /// The deepest cut that it may make in reclaiming.
    pub(super) depth: Cut,
    /// The longest that a victim may take to stop.
    pub(super) grace: Duration,
    /// Disruption budgets do not bind what it reclaims.
    pub(super) overrides_budgets: bool,
    /// It failed only for them, and may override them then.
    pub(super) budgets_until: Option<Time>,
}

impl Bid {
    pub(super) fn new(job: &Job, guarantor: Option<QueueId>) -> Self {
        Self {
            job: job.demand.id,
            queue: job.queue,
            priority: job.demand.spec.priority,
            submitted_at: job.demand.submitted_at,
            guarantor,
            is_inherited: false,
            caps: Vec::new(),
            nodes: None,
            depth: Cut::Borrowed,
            grace: Duration::ZERO,
            overrides_budgets: false,
            budgets_until: None,
        }
    }
}

/// A running job, or one pod of a divisible one.
#[derive(Clone)]
pub(super) struct Piece {
    pub(super) job: JobId,
    pub(super) pod: Option<(Spot, Arc<Pod>)>,
    pub(super) priority: i32,
    pub(super) is_service: bool,
    /// Its protection does not hold against this bid, but other work goes first.
    pub(super) is_protected: bool,
    /// A disruption budget forbids taking it.
    pub(super) is_budgeted: bool,
    /// The bidder could not share a node with it, by a host port or by anti-affinity.
    pub(super) obstructs: bool,
    /// What is unused of the job's `minResources` goes with it.
    has_min_resources: bool,
    pub(super) pods: u32,
    /// Its dominant share of the pool, and that times how long it has run.
    pub(super) size: f64,
    pub(super) work: f64,
}

impl Piece {
    /// The least is taken first.
    pub(super) fn rank(&self) -> (bool, bool, i32, bool) {
        (
            self.is_budgeted,
            self.is_protected,
            self.priority,
            self.is_service,
        )
    }
}

/// Pods that are off the fleet and off their queue's account, until they are put down again.
pub(super) struct Taken {
    pub(super) job: JobId,
    pub(super) is_whole: bool,
    pub(super) has_min_resources: bool,
    pub(super) bookings: Vec<Booking>,
}

fn is_named(filter: &VictimFilter, spec: &JobSpec) -> bool {
    (filter.queue.as_ref()).is_none_or(|queue| *queue == spec.queue)
        && (filter.application.is_none() || filter.application == spec.preemption.application)
}

impl Scheduler {
    /// The case to make first, and then one on priority alone if that could do better.
    pub(super) fn bids(&self, id: JobId) -> Vec<Bid> {
        let Some((job, waiting)) = self.waiting(id) else {
            return Vec::new();
        };
        let plain = || Bid::new(job, None);
        let Some(guarantor) = self.guarantor(id) else {
            return vec![plain()];
        };
        let headroom = || self.tenants[guarantor].headroom(&waiting.ask);
        let scopes: Option<Vec<_>> = headroom().map(|(meter, ..)| meter.scope).collect();
        let nodes = |scope| self.fleet.scopes.nodes(scope).iter();
        let reclaim = Bid {
            guarantor: Some(guarantor),
            caps: headroom()
                .map(|(of, left, _)| Cap::new(of, left + self.min_resources.unused_by(id, of)))
                .collect(),
            nodes: scopes.map(|scopes| scopes.into_iter().flat_map(nodes).collect()),
            ..plain()
        };
        let is_narrowed = reclaim.caps.iter().any(|cap| cap.meter.scope.is_some());
        (std::iter::once(reclaim).chain(is_narrowed.then(plain))).collect()
    }

    /// Whether the bid's right to the queue's room would be its guarantee, and not its priority.
    pub(super) fn reclaims(&self, bid: &Bid, from: QueueId) -> bool {
        (bid.guarantor).is_some_and(|top| !self.tenants.is_under(from, top))
    }

    pub(super) fn cut(&self, bid: &Bid, from: QueueId, load: &Load) -> Cut {
        self.waiting(bid.job)
            .map_or(Cut::Guaranteed, |(_, waiting)| {
                (self.tenants).cut(&self.fleet, (from, load), (&waiting.ask, bid.guarantor))
            })
    }

    /// As [`Self::cut`], for pods. No guarantee shelters those that fence an owner off.
    pub(super) fn cut_of(
        &self,
        bid: &Bid,
        from: QueueId,
        bookings: &[Booking],
        load: &Load,
    ) -> Cut {
        match self.cut(bid, from, load) {
            Cut::Guaranteed if self.reclaims(bid, from) && self.fences_off(bid, bookings) => {
                Cut::Trespassing
            }
            cut => cut,
        }
    }

    /// The deepest cut that the bid may make for `victim`'s room, if it has any right to it.
    fn right(&self, bid: &Bid, victim: &Job) -> Option<Cut> {
        match self.reclaims(bid, victim.queue) {
            true => Some(bid.depth),
            false => (victim.demand.spec.priority < bid.priority).then_some(Cut::Borrowed),
        }
    }

    fn load_of(&self, victim: &Job, bookings: &[Booking], has_min_resources: bool) -> Load {
        let mut load = self.fleet.load(bookings);
        if let Some(min_resources) = self
            .min_resources
            .unused(victim.demand.id)
            .filter(|_| has_min_resources)
        {
            load.add(min_resources, 1);
        }
        load
    }

    fn may_take(&self, bid: &Bid, victim: &Job, bookings: &[Booking], load: &Load) -> bool {
        Some(self.cut_of(bid, victim.queue, bookings, load)) <= self.right(bid, victim)
            && (self.preemptor.budgets.allow(bookings)
                || (bid.overrides_budgets && self.reclaims(bid, victim.queue)))
    }

    /// Until when the job asks not to be preempted.
    fn protected_until(&self, job: &Job) -> Option<Time> {
        let policy = &job.demand.spec.preemption;
        let lapse = || Some(job.running.as_ref()?.since + policy.protected_for);
        match policy.protected {
            true => Some(Time::NEVER),
            false => lapse().filter(|&at| at > self.now && !policy.protected_for.is_zero()),
        }
    }

    /// Until when the bid may not have the job, if it may not now.
    fn safe_until(&self, bid: &Bid, job: &Job) -> Option<Time> {
        let (running, reclaims) = (job.running.as_ref()?, self.reclaims(bid, job.queue));
        // Protection holds against the job's own queue, and within its guarantee.
        let protected = self.protected_until(job).filter(|_| {
            let load = || self.fleet.load(self.fleet.bookings_of(&running.hold));
            !reclaims && (job.queue == bid.queue || self.tenants.is_guaranteed(job.queue, &load()))
        });
        // Borrowers that came after their owner could otherwise take turns at being young.
        let first_tried = self.preemptor.clocks.first_tried(bid);
        let came_later = reclaims && first_tried.is_some_and(|at| at < running.since);
        let least = self.preemptor.minimum_runtime;
        let young = Some(running.since + least)
            .filter(|&until| until > self.now && !least.is_zero() && !came_later);
        protected.max(young)
    }

    /// All that the bid could take, if it took nothing else.
    pub(super) fn pieces(&mut self, bid: &Bid, spared: &FxHashSet<JobId>) -> Vec<Piece> {
        let filters =
            (self.jobs.get(&bid.job)).and_then(|j| j.demand.spec.preemption.victims.as_ref());
        let exposed = self.preemptor.exposed.iter();
        let running = exposed.take_while(|job| bid.guarantor.is_some() || job.0 < bid.priority);
        let has_no_slot = |id: &JobId| self.jobs.get(id).is_some_and(|job| job.running.is_none());
        let min_resources = self
            .min_resources
            .holders()
            .take_while(|_| bid.guarantor.is_some());
        let min_resources = BTreeSet::from_iter(min_resources.filter(has_no_slot));
        let (mut pieces, mut lapse) = (Vec::new(), Time::NEVER);
        for id in running.map(|&(_, id)| id).chain(min_resources) {
            let Some(job) = self.jobs.get(&id) else {
                continue;
            };
            let spec = &job.demand.spec;
            if id == bid.job
                || self.right(bid, job).is_none()
                || filters.is_some_and(|all| !all.iter().any(|one| is_named(one, spec)))
            {
                continue;
            }
            match self
                .safe_until(bid, job)
                .or(spared.contains(&id).then_some(self.now))
            {
                Some(until) => lapse = lapse.min(until.max(self.now + NEXT_PASS)),
                None => self.add_pieces(bid, job, &mut pieces),
            }
        }
        if lapse != Time::NEVER {
            self.preemptor.retry_by(lapse);
        }
        pieces
    }

    fn held_by<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a Booking> {
        (job.running.iter()).flat_map(|running| self.fleet.bookings_of(&running.hold))
    }

    fn add_pieces(&self, bid: &Bid, job: &Job, pieces: &mut Vec<Piece>) {
        let (id, spec) = (job.demand.id, &job.demand.spec);
        let bookings: Vec<_> = self.held_by(job).cloned().collect();
        let age = (job.running.as_ref()).map_or(Duration::ZERO, |it| self.now.since(it.since));
        let yields_min_resources =
            self.reclaims(bid, job.queue) && self.min_resources.unused(id).is_some();
        if bookings.is_empty() && !(yields_min_resources && job.running.is_none()) {
            return;
        }
        let mut offer = |bookings: &[Booking], pod: Option<(Spot, Arc<Pod>)>, times| {
            let has_min_resources = yields_min_resources && pod.is_none();
            let load = self.load_of(job, bookings, has_min_resources);
            if self.may_take(bid, job, bookings, &load) {
                let size = self.fleet.dominant_share(&[&load]);
                let piece = Piece {
                    job: id,
                    pod,
                    priority: spec.priority,
                    is_service: spec.service.is_some(),
                    is_protected: self.protected_until(job).is_some(),
                    is_budgeted: bid.overrides_budgets && !self.preemptor.budgets.allow(bookings),
                    obstructs: self.obstructs(bid, bookings),
                    has_min_resources,
                    pods: pods(bookings),
                    size,
                    work: size * age.as_secs_f64(),
                };
                pieces.extend(std::iter::repeat_n(piece, times as usize));
            }
        };
        let spare = self.spare_pods(job);
        for booking in bookings.iter().rev().filter(|_| spare > 0) {
            let one = Booking {
                count: 1,
                ..booking.clone()
            };
            let pod = ((booking.node, booking.numa_nodes), booking.pod.clone());
            offer(&[one], Some(pod), booking.count.min(spare));
        }
        offer(&bookings, None, 1u32);
    }

    /// How many pods the job could lose and run on.
    fn spare_pods(&self, job: &Job) -> u32 {
        let spec = &job.demand.spec;
        let running = job.running.iter().filter(|_| spec.preemption.divisible);
        let bookings = running.flat_map(|running| self.fleet.bookings_of(&running.hold));
        pods(bookings).saturating_sub(spec.minimum.max(1))
    }

    /// Takes a piece, unless that and what is taken already would break a rule.
    pub(super) fn take_if_allowed(&mut self, bid: &Bid, piece: &Piece) -> Option<Taken> {
        let job = self.jobs.get(&piece.job)?;
        let mut held = self.held_by(job).cloned();
        let bookings: Vec<_> = match &piece.pod {
            None => held.by_ref().collect(),
            Some(_) if self.spare_pods(job) == 0 => return None,
            Some((spot, pod)) => {
                let booking = held.find(|booking| booking.is_of(*spot, &pod.shape))?;
                vec![Booking {
                    count: 1,
                    ..booking
                }]
            }
        };
        drop(held);
        let load = self.load_of(job, &bookings, piece.has_min_resources);
        let is_allowed = self.may_take(bid, job, &bookings, &load);
        (is_allowed && (piece.has_min_resources || !bookings.is_empty())).then(|| self.take(piece))
    }

    pub(super) fn take(&mut self, piece: &Piece) -> Taken {
        let running = (self.jobs.get_mut(&piece.job)).and_then(|job| job.running.as_mut());
        let bookings = running.map(|running| match &piece.pod {
            Some((spot, pod)) => {
                Vec::from_iter(self.fleet.lift_pod(&mut running.hold, *spot, &pod.shape))
            }
            None => self.fleet.lift_all(&mut running.hold),
        });
        let taken = Taken {
            job: piece.job,
            is_whole: piece.pod.is_none(),
            has_min_resources: piece.has_min_resources && self.uncharge_min_resources(piece.job),
            bookings: bookings.unwrap_or_default(),
        };
        self.preemptor.budgets.spend(&taken.bookings, 1);
        self.account_for(&taken, -1);
        taken
    }

    /// Undoes [`Self::take`].
    pub(super) fn reprieve(&mut self, taken: Taken) {
        self.preemptor.budgets.spend(&taken.bookings, -1);
        self.put_down(taken);
    }

    pub(super) fn put_down(&mut self, taken: Taken) {
        self.account_for(&taken, 1);
        if taken.has_min_resources {
            self.keep_min_resources(taken.job);
        }
        if let Some(running) = (self.jobs.get_mut(&taken.job)).and_then(|job| job.running.as_mut())
        {
            self.fleet.put_back(&mut running.hold, taken.bookings);
        }
    }

    pub(super) fn account_for(&mut self, taken: &Taken, sign: i128) {
        if let Some(job) = self.jobs.get(&taken.job) {
            self.charge(job.queue, &self.fleet.load(&taken.bookings), sign);
        }
    }

    /// Counts what was taken as leaving, and names it.
    pub(super) fn condemn(&mut self, taken: &[Taken]) -> Vec<Victim> {
        let ids: BTreeSet<_> = taken.iter().map(|taken| taken.job).collect();
        let victims = ids.into_iter().filter_map(|id| {
            let parts = || taken.iter().filter(|taken| taken.job == id);
            let loses_min_resources = parts().any(|taken| taken.has_min_resources);
            if loses_min_resources {
                self.stop_waiting(id);
            }
            let job = self.jobs.get_mut(&id)?;
            let demand = &mut job.demand;
            demand.admitted &= !loses_min_resources;
            let mut slots = Vec::new();
            if parts().any(|taken| taken.is_whole) {
                demand.leaving.clone_from(&demand.held);
            } else {
                slots.extend(
                    parts()
                        .flat_map(|taken| &taken.bookings)
                        .filter_map(|booking| {
                            let role = (demand.spec.roles.iter())
                                .find(|r| r.shape == booking.pod.shape)?;
                            let (role, node) = (role.id, self.fleet.name(booking.node)?.clone());
                            Some(Placement {
                                numa_nodes: booking.numa_nodes,
                                role,
                                node,
                            })
                        }),
                );
                demand.leaving.extend_from_slice(&slots);
            }
            self.preemptor.departures.follow(job, self.now);
            let (job, attempt) = (id, job.demand.attempt);
            Some(Victim {
                job,
                attempt,
                slots,
            })
        });
        victims.collect()
    }
}

pub(super) fn pods<'a>(bookings: impl IntoIterator<Item = &'a Booking>) -> u32 {
    (bookings.into_iter().map(|booking| booking.count)).fold(0, u32::saturating_add)
}
