//! Jobs that wait for work which seems never to end, and so keep no other tenant waiting.
//!
//! One endless pod and one wide gang would otherwise empty a pool for good. A job that is
//! **stalled** keeps its place, but other tenants may use the nodes and the quota that are kept for
//! it. They may run long too, so work that starts after a stall must run twice as long to cause the
//! next. If all work ends, the job therefore starts.

use std::{collections::BTreeSet, time::Duration};

use rustc_hash::FxHashSet;
use sluice_model::{JobId, Lifetime, Namespace, Time};

use super::{Scheduler, job::Job, learning::EndBasis, quota::Bound};
use crate::{
    fleet::Owner,
    place::{HoldTime, Share},
    tenants::QueueId,
};

/// How long another tenant's work must have run to stall a job. Its own need only be overdue.
const LONG_RUN: Duration = Duration::from_secs(24 * 3600);

/// Whose jobs the pool has had.
#[derive(Debug, Default)]
enum Users {
    #[default]
    Nobody,
    One(QueueId, Namespace),
    Several,
}

#[derive(Debug, Default)]
pub(super) struct Stalls {
    users: Users,
    /// Running jobs with no limit that have outrun `default_estimate`, and all like jobs.
    pub(super) overdue: BTreeSet<(QueueId, JobId)>,
    pub(super) stalled: FxHashSet<JobId>,
}

impl Stalls {
    fn may_arise(&self) -> bool {
        matches!(self.users, Users::Several) && !self.overdue.is_empty()
    }
}

fn is_same_tenant(one: &Job, other: &Job) -> bool {
    (one.queue, &one.demand.namespace) == (other.queue, &other.demand.namespace)
}

fn jobs_of<T: Copy>(key: T) -> std::ops::RangeInclusive<(T, JobId)> {
    (key, JobId(i64::MIN))..=(key, JobId(i64::MAX))
}

impl Scheduler {
    /// A pool with one tenant has nobody to give way to, and is spared the looking.
    pub(super) fn note_user(&mut self, queue: QueueId, namespace: &Namespace) {
        match &self.stalls.users {
            Users::Nobody => self.stalls.users = Users::One(queue, namespace.clone()),
            Users::One(first, its) if (*first, its) != (queue, namespace) => {
                self.stalls.users = Users::Several;
                if self.stalls.may_arise() {
                    self.room_changed(false);
                }
            }
            Users::One(..) | Users::Several => {}
        }
    }

    /// Call it when a running job's end has been planned anew.
    pub(super) fn note_overdue(&mut self, id: JobId) -> Option<()> {
        let job = self.jobs.get(&id)?;
        let running = job.running.as_ref()?;
        let is_overdue = job.demand.spec.lifetime == Lifetime::Open
            && running.end_basis == EndBasis::Lacking
            && running.since + self.estimate <= self.now;
        match is_overdue {
            true => self.stalls.overdue.insert((job.queue, id)),
            false => self.stalls.overdue.remove(&(job.queue, id)),
        };
        Some(())
    }

    pub(super) fn set_stalled(&mut self, id: JobId, is_stalled: bool) {
        if !is_stalled {
            self.stalls.stalled.remove(&id);
        } else if self.stalls.stalled.insert(id) {
            self.room.advance();
        }
    }

    /// Whether `job` may use what is kept for `owner`, because that is stalled.
    pub(super) fn gives_way(&self, owner: JobId, job: &Job) -> bool {
        self.stalls.stalled.contains(&owner)
            && (self.jobs.get(&owner)).is_some_and(|owner| !is_same_tenant(owner, job))
    }

    /// Whether a stalled job keeps this one waiting, though it would give way to a like job.
    pub(super) fn shares_a_stall(&self, job: &Job) -> bool {
        (self.stalls.stalled.iter()).any(|&owner| !self.gives_way(owner, job))
    }

    /// Whether a reservation would count on the end of work that seems to have none. The job's own
    /// must be lifted.
    pub(super) fn would_stall(
        &mut self,
        id: JobId,
        hold_time: HoldTime,
        start: Time,
        shares: &[Share],
    ) -> bool {
        if !self.stalls.may_arise() {
            return false;
        }
        let bookings = shares.iter().flat_map(|it| self.fleet.bookings_on(it.node));
        let beside = bookings.filter_map(|booking| match booking.owner {
            Owner::Job(other) => Some(other),
            Owner::UnmanagedPod { .. } | Owner::Placeholder => None,
        });
        // The last that it waits for may repel it from another node.
        let last = self.ends.range(jobs_of(start)).map(|&(_, other)| other);
        let seems_endless = |&other: &JobId| self.seems_endless(other, id) == Some(true);
        let endless = BTreeSet::from_iter(beside.chain(last).filter(seems_endless));
        let stands = |this: &Self| this.stands(id, start, shares, hold_time);
        let is_stalled = !endless.is_empty() && !self.as_if_endless(endless.clone(), stands);
        if is_stalled {
            self.count_stall(id, endless);
        }
        is_stalled
    }

    /// A stall is a new one if some of the work that causes it started since the last.
    fn count_stall(&mut self, id: JobId, causes: impl IntoIterator<Item = JobId>) -> Option<()> {
        let since = |other| Some(self.jobs.get(&other)?.running.as_ref()?.since);
        let latest = causes.into_iter().filter_map(since).max();
        let stalled_at = &mut self.jobs.get_mut(&id)?.waiting.as_mut()?.stalled_at;
        if stalled_at.last().copied() <= latest {
            stalled_at.push(self.now);
        }
        Some(())
    }

    fn seems_endless(&self, id: JobId, to: JobId) -> Option<bool> {
        let (job, (owner, waiting)) = (self.jobs.get(&id)?, self.waiting(to)?);
        if id == to || !self.stalls.overdue.contains(&(job.queue, id)) {
            return Some(false);
        }
        let since = job.running.as_ref()?.since;
        let least = match is_same_tenant(job, owner) {
            true => self.estimate,
            false => self.estimate.max(LONG_RUN),
        };
        let earlier = waiting.stalled_at.iter().filter(|&&at| at <= since);
        Some(since + earlier.fold(least, |least, _| least.saturating_mul(2)) <= self.now)
    }

    /// Whether the job can have its quota only if its own tenant's overdue work ends.
    pub(super) fn is_stalled_by(&mut self, id: JobId, bound: Bound) -> bool {
        let Some((job, waiting)) = self.waiting(id).filter(|_| self.stalls.may_arise()) else {
            return false;
        };
        let overdue = self.stalls.overdue.range(jobs_of(job.queue));
        let own = Vec::from_iter(overdue.map(|&(_, other)| other).filter(|other| {
            self.jobs
                .get(other)
                .is_some_and(|it| is_same_tenant(it, job))
                && self.seems_endless(*other, id) == Some(true)
        }));
        let running = own
            .iter()
            .filter_map(|other| self.jobs.get(other)?.running.as_ref());
        let bookings = running.flat_map(|it| self.fleet.bookings_of(&it.hold));
        let held = self.fleet.load(bookings).get(bound.meter);
        let lasting = self.tenants[bound.queue].lasting().get(bound.meter);
        let is_stalled =
            held > 0 && held + lasting + waiting.ask.least(bound.meter.resource) > bound.limit;
        if is_stalled {
            self.count_stall(id, own);
        }
        is_stalled
    }
}
