//! Keeping queues within their limits, and keeping quota for the jobs that wait for it.
//!
//! The first job to wait for a limit gets a quota reservation. Like a reservation of nodes, it
//! keeps smaller jobs that come later from using up what that job needs.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use sluice_model::{JobId, Time};

use super::Scheduler;
use crate::{
    backlog::{ClassId, Prospect},
    fleet::{Load, Meter},
    graph::When,
    place::{Ask, Cap, Search},
    tenants::QueueId,
};

/// How many running jobs are looked at to tell when quota comes free.
const FORESEEN: usize = 4096;

/// Whether a job borrows, its priority, and whether it is displaced. The least goes first.
pub(super) type Precedence = (bool, Reverse<i32>, Reverse<bool>);

/// Quota that is kept for one waiting job.
#[derive(Debug)]
struct QuotaReservation {
    queue: QueueId,
    /// It counts against the limits from `queue` up to this one, or else against all.
    top: Option<QueueId>,
    load: Load,
    serial: u64,
    /// A job whose limit ends by then may use the quota meanwhile.
    due: Option<Time>,
}

#[derive(Debug, Default)]
pub(super) struct QuotaReservations {
    by_job: FxHashMap<JobId, QuotaReservation>,
    by_limit: FxHashMap<QueueId, Vec<JobId>>,
    made: u64,
}

impl QuotaReservations {
    fn on(&self, limited: QueueId) -> impl Iterator<Item = (JobId, &QuotaReservation)> {
        let jobs = self.by_limit.get(&limited).into_iter().flatten();
        jobs.filter_map(|id| Some((*id, self.by_job.get(id)?)))
    }

    pub(super) fn due(&self, id: JobId) -> Option<Time> {
        self.by_job.get(&id)?.due
    }
}

/// A limit that may be in a job's way.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bound {
    pub(super) queue: QueueId,
    pub(super) meter: Meter,
    pub(super) limit: i128,
    pub(super) used: i128,
    /// How much is reserved for jobs ahead, and for one of them.
    pub(super) kept: i128,
    pub(super) kept_for: Option<JobId>,
}

impl Bound {
    fn cap(&self) -> Cap {
        Cap::new(self.meter, self.limit - self.used - self.kept)
    }
}

impl Scheduler {
    /// The lowest queue whose guarantee covers a waiting job's minimum.
    pub(super) fn guarantor(&self, id: JobId) -> Option<QueueId> {
        let ask = &self.waiting(id)?.1.ask;
        (self.tenants).guarantor(&self.fleet, ask, self.min_resources.unused(id))
    }

    pub(super) fn precedence_of(&self, id: JobId) -> Option<Precedence> {
        let (job, _) = self.waiting(id)?;
        let borrows = self.guarantor(id).is_none();
        let demand = &job.demand;
        Some((
            borrows,
            Reverse(demand.spec.priority),
            Reverse(demand.displaced),
        ))
    }

    fn order_of(&self, id: JobId) -> Option<(Precedence, u64)> {
        let serial = self
            .quota_reservations
            .by_job
            .get(&id)
            .map_or(u64::MAX, |own| own.serial);
        Some((self.precedence_of(id)?, serial))
    }

    /// The limits on a job, lowest queue first, as if nothing ran.
    fn limits(&self, ask: &Ask) -> impl Iterator<Item = Bound> {
        self.tenants.path(ask.queue).flat_map(|queue| {
            self.tenants[queue]
                .limit
                .iter()
                .map(move |(meter, limit)| Bound {
                    queue,
                    meter,
                    limit,
                    used: 0,
                    kept: 0,
                    kept_for: None,
                })
        })
    }

    /// The limits that would not let all that a job wants run until `end`.
    fn bounds(&self, id: JobId, end: Time) -> Vec<Bound> {
        let Some((job, waiting)) = self
            .waiting(id)
            .filter(|w| self.tenants[w.0.queue].is_limited)
        else {
            return Vec::new();
        };
        let (ask, order) = (&waiting.ask, self.order_of(id));
        let bounds = self.limits(ask).map(|mut bound| {
            let own =
                self.min_resources.unused_by(id, bound.meter) + self.placeholder_quota(id, &bound);
            bound.used = self.tenants[bound.queue].used().get(bound.meter) - own;
            // A preemptor's victim must not reserve the quota that it gave up.
            let quota_reservations = self.quota_reservations.on(bound.queue);
            for (owner, quota_reservation) in
                quota_reservations.filter(|_| waiting.nomination.is_none())
            {
                let amount = quota_reservation.load.get(bound.meter);
                // Between queues, shares decide among jobs that would not starve each other.
                let yields = quota_reservation.queue != ask.queue
                    && quota_reservation.top.is_some()
                    && amount <= ask.least(bound.meter.resource);
                let is_back_in_time = quota_reservation.due.is_some_and(|due| end <= due);
                let is_kept =
                    amount > 0 && !yields && !is_back_in_time && !self.gives_way(owner, job);
                if is_kept && self.order_of(owner) < order && !self.would_borrow_from(owner, id) {
                    bound.kept += amount;
                    bound.kept_for.get_or_insert(owner);
                }
            }
            // What its own `minResources` and placeholders hold is not for anybody to reserve.
            if own > 0 {
                bound.kept = bound.kept.min((bound.limit - bound.used - own).max(0));
            }
            bound
        });
        let is_tight = |b: &Bound| i128::from(b.cap().left) < ask.most(b.meter.resource);
        bounds.filter(is_tight).collect()
    }

    /// Whether the job is only within a guarantee that it shares with `owner`, which has its own.
    fn would_borrow_from(&self, id: JobId, owner: JobId) -> bool {
        let is_under = |queue, top| self.tenants.is_under(queue, top);
        (self.jobs.get(&id).zip(self.jobs.get(&owner))).is_some_and(|(job, other)| {
            job.queue != other.queue
                && (self.guarantor(owner)).is_some_and(|own| !is_under(job.queue, own))
                && (self.guarantor(id)).is_some_and(|top| is_under(other.queue, top))
        })
    }

    /// What a pod may use in exchange for a slot of its job's that is charged as `vacated`.
    pub(super) fn caps_in_exchange(&self, ask: &Ask, vacated: &Load) -> Vec<Cap> {
        let caps = self.limits(ask).map(
            |Bound {
                 queue,
                 meter,
                 limit,
                 ..
             }| {
                let kept = self
                    .quota_reservations
                    .on(queue)
                    .map(|(_, it)| it.load.get(meter));
                let left = limit - self.tenants[queue].used().get(meter) - kept.sum::<i128>();
                Cap::new(meter, left.max(0) + vacated.get(meter))
            },
        );
        caps.collect()
    }

    pub(super) fn caps(&self, id: JobId, end: Time) -> Vec<Cap> {
        self.bounds(id, end).iter().map(Bound::cap).collect()
    }

    /// A bound that would keep the job's minimum from starting even if nodes came free.
    fn culprit(&self, ask: &Ask, bounds: &[Bound], when: When) -> Option<Bound> {
        let is_short = |b: &&Bound| i128::from(b.cap().left) < ask.least(b.meter.resource);
        let is_everywhere = |bound: &&Bound| bound.meter.scope.is_none();
        if let Some(bound) = bounds.iter().filter(is_everywhere).find(is_short) {
            return Some(*bound);
        }
        if bounds
            .iter()
            .all(|bound| is_everywhere(&bound) && ask.kinds.len() == 1)
        {
            return None;
        }
        let caps: Vec<_> = bounds.iter().map(Bound::cap).collect();
        let fits = |caps| Search::new(&self.fleet, ask, when).within(caps).fits();
        if fits(&caps) || !fits(&[]) {
            return None;
        }
        let alone = caps.chunks(1).position(|cap| !fits(cap));
        bounds.get(alone.unwrap_or(0)).copied()
    }

    /// The limit that the job's minimum alone would pass.
    pub(super) fn over_limit(&self, ask: &Ask) -> Option<Bound> {
        self.limit_passed(ask, self.limits(ask))
    }

    /// Whether services, which have no end, leave too little of a limit for the job's minimum.
    pub(super) fn is_limited_for_good(&self, ask: &Ask) -> bool {
        let bounds = self.limits(ask).map(|bound| Bound {
            used: self.tenants[bound.queue].lasting().get(bound.meter),
            ..bound
        });
        self.limit_passed(ask, bounds.filter(|it| it.used > 0))
            .is_some()
    }

    fn limit_passed(&self, ask: &Ask, bounds: impl Iterator<Item = Bound>) -> Option<Bound> {
        if !self.tenants[ask.queue].is_limited {
            return None;
        }
        let is_tight = |it: &Bound| (it.limit - it.used).max(0) < ask.most(it.meter.resource);
        self.culprit(ask, &Vec::from_iter(bounds.filter(is_tight)), When::Empty)
    }

    /// The limit that keeps the job from running from now until `end`.
    pub(super) fn short_of_quota(&self, id: JobId, end: Time) -> Option<Bound> {
        let bounds = self.bounds(id, end);
        bounds.first()?;
        self.culprit(&self.waiting(id)?.1.ask, &bounds, When::Eventually)
    }

    /// Whether a job lacks the quota for a reservation. If it is the first to, it gets a quota
    /// reservation.
    pub(super) fn waits_for_quota(&mut self, id: JobId) -> bool {
        let Some(bound) = self.short_of_quota(id, Time::NEVER) else {
            return false;
        };
        self.cancel_reservation(id);
        if !self.deserves_quota_reservation(id) {
            self.drop_quota_reservation(id);
            return true;
        }
        let is_first = self.is_first_under(id, bound);
        let old = self.quota_reservations.by_job.get(&id);
        let is_marked = old.is_some_and(|old| {
            let reaches = |top| self.tenants.is_under(bound.queue, top);
            old.top.is_none_or(reaches) && old.load.get(bound.meter) > 0
        });
        if is_first
            && !is_marked
            && let Some((_, waiting)) = self.waiting(id)
        {
            let mut load = Load::default();
            for Bound { meter, .. } in self.limits(&waiting.ask) {
                if meter.scope.is_none() || meter.scope == bound.meter.scope {
                    load.raise(meter, waiting.ask.least(meter.resource) - load.get(meter));
                }
            }
            let due = self.when_free(bound, load.get(bound.meter));
            self.quota_reservation(id, Some(bound.queue), load, due);
        }
        let is_stalled =
            self.quota_reservations.by_job.contains_key(&id) && self.is_stalled_by(id, bound);
        self.set_stalled(id, is_stalled);
        true
    }

    /// Whether no job ahead waits for the same limit. A smaller one of a better-served queue does
    /// not count, or each would hand its place to the next.
    fn is_first_under(&self, id: JobId, bound: Bound) -> bool {
        let order = self.order_of(id);
        let share = |queue| {
            self.tenants.own_share(&self.fleet, queue) / f64::from(self.tenants[queue].weight)
        };
        self.waiting(id).is_some_and(|(job, waiting)| {
            let need = waiting.ask.least(bound.meter.resource);
            self.quota_reservations
                .on(bound.queue)
                .all(|(owner, other)| {
                    let is_lesser = || {
                        other.queue != job.queue
                            && other.load.get(bound.meter) < need
                            && share(job.queue) <= share(other.queue)
                    };
                    other.top.is_none()
                        || self.order_of(owner) >= order
                        || is_lesser()
                        || self.gives_way(owner, job)
                })
        })
    }

    /// A job that is growing may be waiting for its own pods to end, unless it had the quota before.
    fn deserves_quota_reservation(&mut self, id: JobId) -> bool {
        let may_wait = |job: &super::Job| {
            job.demand.spec.may_reserve && (job.running.is_none() || job.demand.displaced)
        };
        self.jobs.get(&id).is_some_and(|job| may_wait(job))
            && self.prospect(id) == Prospect::Fits
            && !self.is_shut_out(id)
    }

    /// Reserves quota for a queue's first job, if it waits for that. The walk along the line may
    /// have stopped before this queue, whose small jobs would then backfill into that quota.
    pub(super) fn reserve_quota_for_head(&mut self, queue: QueueId) {
        let mut last = None;
        while self.tenants[queue].is_limited
            && let Some(rank) = self.backlog.next_in_line(queue, last)
        {
            last = Some(rank);
            if !self.deserves_quota_reservation(rank.job) {
                self.drop_quota_reservation(rank.job);
            } else if !self.reserved.contains(&rank.job) && !self.preemptor.holds_for(rank.job) {
                self.waits_for_quota(rank.job);
                return;
            }
        }
    }

    /// When enough of the jobs under a limit are planned to have ended.
    pub(super) fn when_free(&self, bound: Bound, need: i128) -> Option<Time> {
        let mut lacking = need + bound.used - bound.limit;
        self.ends.iter().take(FORESEEN).find_map(|&(end, id)| {
            let job = self.jobs.get(&id)?;
            if self.tenants.is_under(job.queue, bound.queue) {
                let bookings = self.fleet.bookings_of(&job.running.as_ref()?.hold);
                lacking -= self.fleet.load(bookings).get(bound.meter);
            }
            (lacking <= 0).then_some(end)
        })
    }

    /// Keeps the quota that the job's reservation of nodes will need.
    pub(super) fn reserve_quota_for_nodes(&mut self, id: JobId) -> Option<()> {
        let job = (self.jobs.get(&id)).filter(|job| self.tenants[job.queue].is_limited)?;
        let bookings = self.fleet.bookings_of(job.reservation()?.hold.as_ref()?);
        self.quota_reservation(id, None, self.fleet.load(bookings), None)
    }

    fn quota_reservation(
        &mut self,
        id: JobId,
        top: Option<QueueId>,
        load: Load,
        due: Option<Time>,
    ) -> Option<()> {
        let queue = self.jobs.get(&id)?.queue;
        // The head of its class would otherwise wait for it, and it for the head.
        self.reclass(id, ClassId::Alone(id));
        self.quota_reservations.made += 1;
        let serial = (self.unlist_quota_reservation(id))
            .map_or(self.quota_reservations.made, |old| old.serial);
        for limited in self.tenants.path(queue) {
            self.quota_reservations
                .by_limit
                .entry(limited)
                .or_default()
                .push(id);
            if top == Some(limited) {
                break;
            }
        }
        let quota_reservation = QuotaReservation {
            queue,
            top,
            load,
            serial,
            due,
        };
        self.quota_reservations.by_job.insert(id, quota_reservation);
        Some(())
    }

    fn unlist_quota_reservation(&mut self, id: JobId) -> Option<QuotaReservation> {
        let quota_reservation = self.quota_reservations.by_job.remove(&id)?;
        for limited in self.tenants.path(quota_reservation.queue) {
            let jobs = self.quota_reservations.by_limit.entry(limited);
            jobs.and_modify(|jobs| jobs.retain(|&other| other != id));
        }
        Some(quota_reservation)
    }

    pub(super) fn drop_quota_reservation(&mut self, id: JobId) {
        if !self.quota_reservations.by_job.is_empty() && self.unlist_quota_reservation(id).is_some()
        {
            self.room_changed(false);
        }
    }

    pub(super) fn drop_quota_reservations(&mut self) {
        self.quota_reservations = QuotaReservations::default();
    }
}
