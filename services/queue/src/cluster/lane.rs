//! One lane: like jobs of one namespace, of which a matcher sees only the first few, its *window*.

use std::{cmp::Reverse, collections::BTreeSet, mem};

use sluice_model::{JobId, Namespace, QuotaCharge, Reason, Time};

use super::{
    headroom::Headrooms,
    lane_id::Rank,
    quota_reservations::{QuotaReservation, Reserver},
};
use crate::job::{Cause, Job};

/// Why a lane's window is narrowed.
#[derive(Clone, PartialEq)]
pub(super) enum Parking {
    /// Its namespace's ResourceQuota is short.
    Quota(Reason),
    /// Its jobs keep failing to start.
    Probation(Reason),
}

/// Whether a lane's ResourceQuota has room for even one of its jobs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Gate {
    Open,
    Closed,
    /// There is room again, but older lanes have the first chance of it until then.
    OpensAt(Time),
}

/// How many jobs a lane's window may have.
pub(super) struct Width {
    pub(super) jobs: usize,
    pub(super) parking: Option<Parking>,
    /// When it will be wider, even if nothing changes.
    pub(super) until: Option<Time>,
}

pub(super) struct Lane {
    namespace: Namespace,
    /// What each of its jobs will count for in a ResourceQuota, if their pods are yet to be created.
    charge: Option<Box<QuotaCharge>>,
    window: BTreeSet<Rank>,
    behind: BTreeSet<Rank>,
    /// The last of the window, while any job is behind it.
    edge: Option<Rank>,
    /// What a matcher said, while no node or queue could ever take this lane's jobs.
    hopeless: Option<(Cause, Reason)>,
    parking: Option<Parking>,
    gate: Gate,
    reserver: Reserver,
}

impl Lane {
    /// An empty one, for jobs like this.
    pub(super) fn like(job: &Job) -> Self {
        Self {
            namespace: job.record.key.namespace.clone(),
            charge: job.pods_to_create().cloned().map(Box::new),
            window: BTreeSet::new(),
            behind: BTreeSet::new(),
            edge: None,
            hopeless: None,
            parking: None,
            gate: Gate::Open,
            reserver: Reserver::default(),
        }
    }

    pub(super) fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// Whether a ResourceQuota could narrow it.
    pub(super) fn is_charged(&self) -> bool {
        self.charge.is_some()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.window.is_empty() && self.behind.is_empty()
    }

    pub(super) fn parking(&self) -> Option<&Parking> {
        self.parking.as_ref()
    }

    /// Why its jobs could not start, whatever room the nodes had.
    pub(super) fn obstacle(&self) -> Option<(Cause, &Reason)> {
        match (&self.hopeless, &self.parking) {
            (Some((cause, reason)), _) => Some((*cause, reason)),
            (_, Some(Parking::Quota(reason) | Parking::Probation(reason))) => {
                Some((Cause::MustWait, reason))
            }
            (None, None) => None,
        }
    }

    /// Whether no node, queue or ResourceQuota could ever take its jobs.
    pub(super) fn is_hopeless(&self, headrooms: &Headrooms) -> bool {
        let is_too_large = |charge| headrooms.is_too_large(&self.namespace, charge);
        self.hopeless.is_some() || self.charge.as_deref().is_some_and(is_too_large)
    }

    pub(super) fn first(&self) -> Option<Rank> {
        let firsts = self.window.first().into_iter().chain(self.behind.first());
        firsts.min().copied()
    }

    pub(super) fn window(&self) -> impl DoubleEndedIterator<Item = JobId> + ExactSizeIterator {
        self.window.iter().map(|rank| rank.2)
    }

    pub(super) fn shows(&self, rank: Rank) -> bool {
        self.window.contains(&rank)
    }

    pub(super) fn is_edge(&self, rank: Rank) -> bool {
        self.edge == Some(rank)
    }

    /// Whether a job that joined with this rank would be behind a window of this size.
    pub(super) fn would_hide(&self, rank: Rank, size: usize) -> bool {
        let is_full = self.window.len() >= size || !self.behind.is_empty();
        is_full && self.window.last().is_none_or(|last| *last < rank)
    }

    /// The jobs behind its window, in order.
    pub(super) fn unseen(&self) -> impl ExactSizeIterator<Item = Rank> {
        self.behind.iter().copied()
    }

    /// Each priority among those jobs, how many have it, and their lowest and highest ids.
    pub(super) fn unseen_by_priority(&self) -> Vec<(i32, usize, JobId, JobId)> {
        let mut all: Vec<(i32, usize, JobId, JobId)> = Vec::new();
        for &(Reverse(priority), _, id) in &self.behind {
            match all.last_mut().filter(|last| last.0 == priority) {
                Some(last) => *last = (priority, last.1 + 1, last.2.min(id), last.3.max(id)),
                None => all.push((priority, 1, id, id)),
            }
        }
        all
    }

    pub(super) fn join(&mut self, rank: Rank) {
        self.behind.insert(rank);
    }

    pub(super) fn leave(&mut self, rank: Rank) {
        self.window.remove(&rank);
        self.behind.remove(&rank);
    }

    /// What its first job reserves of its ResourceQuota, and when that must be reviewed.
    pub(super) fn reserve(
        &mut self,
        headrooms: &Headrooms,
        now: Time,
    ) -> (Option<QuotaReservation>, Option<Time>) {
        let reservation = self
            .first()
            .zip(self.charge.as_deref())
            .and_then(|(rank, charge)| {
                let is_within_reach = headrooms.is_within_reach(&self.namespace, charge);
                self.reserver.review(rank, charge, is_within_reach, now)
            });
        (reservation, self.reserver.lapses_at())
    }

    /// Call when a node or a queue has changed. Returns whether it may reserve again.
    pub(super) fn renew_hope(&mut self) -> bool {
        self.hopeless.is_none() && self.reserver.renew_hope()
    }

    /// Takes what a matcher said of a job in the window. Returns whether that changes what it reserves.
    pub(super) fn hear(&mut self, rank: Rank, is_promised: bool, cause: Cause) -> bool {
        self.is_charged()
            && self.first() == Some(rank)
            && (self.reserver).hear(is_promised.then_some(rank), cause.is_hopeless())
    }

    /// Shares that with the jobs behind, if it holds for them too. Returns whether their reason
    /// changes: a change of figures alone is not worth rewriting a whole lane for.
    pub(super) fn share(&mut self, cause: Cause, reason: &Reason) -> bool {
        let is_news = self.hopeless.is_some() != cause.is_hopeless();
        if is_news {
            self.hopeless = cause.is_hopeless().then(|| (cause, reason.clone()));
        }
        is_news
    }

    /// How many of its jobs its ResourceQuota has room for, and why, if that is fewer than `size`.
    fn room(&self, headrooms: &Headrooms, size: usize) -> Option<(usize, Option<Parking>)> {
        let charge = self.charge.as_deref()?;
        let room = headrooms.room(&self.namespace, charge, self.first()?)?;
        // A count that hovers around the window's size must not rewrite every reason each time.
        let was_short = matches!(self.parking, Some(Parking::Quota(_)));
        let is_short = room.jobs < size.saturating_mul(if was_short { 2 } else { 1 });
        Some((
            room.jobs.min(size),
            is_short.then(|| Parking::Quota(room.shortage(charge))),
        ))
    }

    /// How wide its ResourceQuota lets it be, up to `size`. If that was full and has room again,
    /// `reopening` says when it is this lane's turn.
    pub(super) fn width(
        &mut self,
        headrooms: &Headrooms,
        size: usize,
        reopening: impl FnOnce(&Namespace) -> Time,
        now: Time,
    ) -> Width {
        let (jobs, parking) = self.room(headrooms, size).unwrap_or((size, None));
        let opens_at = match self.gate {
            Gate::OpensAt(at) => at,
            Gate::Closed if jobs > 0 => reopening(&self.namespace),
            Gate::Open | Gate::Closed => now,
        };
        self.gate = match jobs {
            0 => Gate::Closed,
            _ if opens_at <= now => Gate::Open,
            _ => Gate::OpensAt(opens_at),
        };
        match self.gate {
            Gate::OpensAt(at) => Width {
                jobs: 0,
                parking: self.parking.clone(),
                until: Some(at),
            },
            Gate::Open | Gate::Closed => Width {
                jobs,
                parking,
                until: None,
            },
        }
    }

    /// Makes the window its best jobs, and adds to `moved` those for which anything has changed.
    pub(super) fn resize(&mut self, width: Width, moved: &mut Vec<JobId>) {
        while self.window.len() > width.jobs
            && let Some(last) = self.window.pop_last()
        {
            self.behind.insert(last);
            moved.push(last.2);
        }
        while let Some(&next) = self.behind.first() {
            if self.window.len() >= width.jobs {
                let Some(last) = self.window.last().copied().filter(|&last| next < last) else {
                    break;
                };
                self.window.remove(&last);
                self.behind.insert(last);
                moved.push(last.2);
            }
            self.behind.remove(&next);
            self.window.insert(next);
            moved.push(next.2);
        }
        let edge = (self.window.last().copied()).filter(|_| !self.behind.is_empty());
        let old = mem::replace(&mut self.edge, edge);
        if edge != old {
            moved.extend([old, edge].into_iter().flatten().map(|rank| rank.2));
        }
        // Only a job that the matcher sees can show that the lane is hopeless no longer.
        let was_hopeless = self.window.is_empty() && self.hopeless.take().is_some();
        if was_hopeless || width.parking != self.parking {
            self.parking = width.parking;
            moved.extend(self.behind.iter().map(|rank| rank.2));
        }
    }
}
