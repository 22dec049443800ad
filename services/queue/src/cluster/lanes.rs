//! Which waiting jobs the matchers see. Like jobs of one namespace share a lane, and only the front of
//! each lane, its window, is shown. So a matcher's work is bounded however deep the queue is, and no kind
//! of job can hide another.
//!
//! A window narrows when its jobs could not start even if they were placed: their namespace's
//! [ResourceQuota](super::headroom) is short, or like jobs [keep failing to start](super::probation).
//! The rest are then *parked*: they hold no room, and their rows are left alone.

use std::{collections::BTreeSet, mem, time::Duration};

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::{JobId, Measure, Namespace, Reason, ReasonCode, Time};

use super::{
    headroom::Headrooms,
    lane::{Lane, Parking},
    lane_id::{LaneId, LaneKey, Position, rank_of},
    probation::{Probation, Probations},
};
use crate::job::{Cause, Job, LineId, StartOutcome};

/// When a full ResourceQuota has room again, so many of the lanes that it closed open at a time,
/// oldest first. The first few usually use the room up, and the others then need not stir.
const REOPENED_AT_ONCE: usize = 16;
const REOPENING_PAUSE: Duration = Duration::from_millis(250);

/// What the lanes have for one job.
pub(super) struct Membership {
    position: Option<Position>,
    /// The lane that it was placed from, until it has started or gone back.
    trying: Option<LaneId>,
}

impl Membership {
    pub(super) fn position(&self) -> Option<Position> {
        self.position
    }
}

/// Whether the matcher sees a job that is in line.
pub(super) enum Visibility<'a> {
    InWindow {
        more_behind: bool,
    },
    /// It has a cause if more than its turn is in the way.
    Behind(Option<Cause>, &'a Reason, LineId),
}

pub(super) struct Lanes {
    /// Of a window that nothing narrows.
    size: usize,
    lanes: FxHashMap<LaneId, Lane>,
    /// The lanes that a ResourceQuota could narrow.
    charged: BTreeSet<(Namespace, LaneId)>,
    unbalanced: FxHashSet<LaneId>,
    /// When to balance lanes again although nothing has changed.
    timers: BTreeSet<(Time, LaneId)>,
    /// Whether a node or a queue has changed since the lanes were last balanced.
    has_new_hope: bool,
    probations: Probations,
    /// What a job is told that waits only for its turn.
    behind: Reason,
}

impl Lanes {
    pub(super) fn new(size: usize) -> Self {
        let message = format!("at least {size} jobs just like it are ahead");
        Self {
            size,
            lanes: FxHashMap::default(),
            charged: BTreeSet::new(),
            unbalanced: FxHashSet::default(),
            timers: BTreeSet::new(),
            has_new_hope: false,
            probations: Probations::default(),
            behind: Reason::new(ReasonCode::Behind, message).with(
                Measure::Ahead,
                "jobs",
                size as u64,
            ),
        }
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    pub(super) fn get(&self, id: LaneId) -> Option<&Lane> {
        self.lanes.get(&id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&LaneId, &Lane)> {
        self.lanes.iter()
    }

    pub(super) fn wake_at(&self) -> Option<Time> {
        let is_due = !self.unbalanced.is_empty();
        (is_due.then_some(Time(0))).or_else(|| self.timers.first().map(|timer| timer.0))
    }

    pub(super) fn restore_probations(&mut self, stored: Vec<(LaneKey, Probation)>) {
        self.probations.restore(stored);
    }

    pub(super) fn take_probation_changes(&mut self) -> Vec<(LaneKey, Option<Probation>)> {
        self.probations.take_changes()
    }

    /// For a job that has just come into memory. It joins its lane once it has been settled.
    pub(super) fn enrol(&mut self, job: &Job) -> Membership {
        let trying = job.is_starting().then(|| LaneId::of(job));
        trying.inspect(|&lane| self.probations.begin(lane));
        Membership {
            position: None,
            trying,
        }
    }

    /// Call when a job has been given slots.
    pub(super) fn begin_try(&mut self, job: &Job, membership: &mut Membership) {
        if let Some(position) =
            (membership.position).filter(|_| membership.trying.is_none() && job.is_starting())
        {
            membership.trying = Some(position.lane);
            self.probations.begin(position.lane);
        }
    }

    fn end_try(&mut self, lane: LaneId, outcome: StartOutcome, now: Time) {
        if self.probations.end(lane, outcome, self.size, now) {
            self.unbalanced.extend(LaneId::both(lane.key));
        }
    }

    /// Call when a job has been settled.
    pub(super) fn follow(&mut self, job: &Job, membership: &mut Membership, now: Time) {
        if let Some(lane) = membership.trying.take_if(|_| !job.is_starting()) {
            self.end_try(lane, job.start_outcome(), now);
        }
        let new = Position::of(job);
        let old = mem::replace(&mut membership.position, new);
        if old != new {
            old.inspect(|&old| self.leave(old));
            new.inspect(|&new| self.join(new, job));
        }
    }

    /// For a job that another cluster has taken.
    pub(super) fn remove(&mut self, membership: &Membership, now: Time) {
        (membership.trying).inspect(|&lane| self.end_try(lane, StartOutcome::Interrupted, now));
        membership.position.inspect(|&it| self.leave(it));
    }

    fn join(&mut self, Position { lane: id, rank }: Position, job: &Job) {
        let lane = self.lanes.entry(id).or_insert_with(|| {
            let lane = Lane::like(job);
            (self.charged).extend(lane.is_charged().then(|| (lane.namespace().clone(), id)));
            lane
        });
        lane.join(rank);
        self.unbalanced.insert(id);
    }

    fn leave(&mut self, position: Position) {
        if let Some(lane) = self.lanes.get_mut(&position.lane) {
            lane.leave(position.rank);
            self.unbalanced.insert(position.lane);
        }
    }

    /// Call when a node or a queue has changed, which may have made room for a hopeless job.
    pub(super) fn renew_hope(&mut self) {
        self.has_new_hope = true;
    }

    /// Whether its ResourceQuota has room for a waiting job. A lane's window is sized for the
    /// lane's first job, so that job's rank counts for all of them.
    pub(super) fn has_quota_for(&self, job: &Job, headrooms: &Headrooms) -> bool {
        let namespace = &job.record.key.namespace;
        let Some(charge) = job.pods_to_create().filter(|_| headrooms.bounds(namespace)) else {
            return true;
        };
        let first = self.lanes.get(&LaneId::of(job)).and_then(Lane::first);
        let room = headrooms.room(namespace, charge, first.unwrap_or(rank_of(job)));
        room.is_none_or(|room| room.jobs > 0)
    }

    fn charged_in(&self, namespace: &Namespace) -> Vec<LaneId> {
        let from = (namespace.clone(), LaneId::both(LaneKey(i64::MIN))[0]);
        let inside = (self.charged.range(from..)).take_while(|it| it.0 == *namespace);
        inside.map(|it| it.1).collect()
    }

    /// Brings the quota reservations up to date, and marks the lanes whose room in a ResourceQuota
    /// may have changed.
    fn review_quotas(&mut self, headrooms: &mut Headrooms, now: Time) {
        if mem::take(&mut self.has_new_hope) {
            for (&id, lane) in &mut self.lanes {
                self.unbalanced.extend(lane.renew_hope().then_some(id));
            }
        }
        let changed = headrooms.take_changed();
        let stirred = self.unbalanced.iter().filter_map(|id| self.lanes.get(id));
        let stirred = stirred.filter(|it| it.is_charged() && headrooms.bounds(it.namespace()));
        let namespaces = stirred.map(Lane::namespace).chain(&changed);
        for namespace in BTreeSet::from_iter(namespaces.cloned()) {
            let (inside, mut reservations) = (self.charged_in(&namespace), Vec::new());
            for &id in inside.iter().filter(|_| headrooms.bounds(&namespace)) {
                // Jobs that keep failing to start would keep their reservation for ever.
                let lane = self.lanes.get_mut(&id);
                if let Some(lane) = lane.filter(|_| self.probations.allowance(id, now).is_none()) {
                    let (reservation, lapses_at) = lane.reserve(headrooms, now);
                    reservations.extend(reservation);
                    self.timers.extend(lapses_at.map(|at| (at, id)));
                }
            }
            reservations.sort_unstable_by_key(|it| it.rank);
            if headrooms.set_reservations(&namespace, reservations)
                || changed.binary_search(&namespace).is_ok()
            {
                self.unbalanced.extend(inside);
            }
        }
    }

    /// Refills the windows that changed, and returns the jobs whose visibility may have.
    pub(super) fn balance(&mut self, headrooms: &mut Headrooms, now: Time) -> Vec<JobId> {
        while self.timers.first().is_some_and(|timer| timer.0 <= now) {
            (self.unbalanced).extend(self.timers.pop_first().map(|timer| timer.1));
        }
        self.review_quotas(headrooms, now);
        let mut unbalanced: Vec<_> = self.unbalanced.drain().collect();
        unbalanced.sort_by_cached_key(|id| self.lanes.get(id)?.unseen().next());
        let (mut moved, mut reopened) = (Vec::new(), FxHashMap::<Namespace, usize>::default());
        for id in unbalanced {
            let Some(lane) = self.lanes.get_mut(&id) else {
                continue;
            };
            let reopening = |namespace: &Namespace| {
                let ahead = reopened.entry(namespace.clone()).or_default();
                let turns = u32::try_from(*ahead / REOPENED_AT_ONCE).unwrap_or(u32::MAX);
                *ahead += 1;
                now + REOPENING_PAUSE.saturating_mul(turns)
            };
            let mut width = lane.width(headrooms, self.size, reopening, now);
            self.timers.extend(width.until.map(|at| (at, id)));
            if let Some(allowance) = self.probations.allowance(id, now) {
                self.timers.insert((allowance.until, id));
                width.jobs = width.jobs.min(allowance.jobs);
                (width.parking).get_or_insert_with(|| Parking::Probation(allowance.reason.clone()));
            }
            lane.resize(width, &mut moved);
            if lane.is_empty() {
                self.charged.remove(&(lane.namespace().clone(), id));
                self.lanes.remove(&id);
            }
        }
        moved
    }

    /// Call when a job has heard from a matcher. Shares that with the jobs that it cannot see, if it
    /// holds for them too, and returns those whose reason changes.
    pub(super) fn learn(&mut self, job: &Job, membership: &Membership) -> Vec<JobId> {
        let status = &job.record.status;
        let (Some(position), Some(cause), Some(reason)) =
            (membership.position, status.cause, &status.reason)
        else {
            return Vec::new();
        };
        let Some(lane) = (self.lanes.get_mut(&position.lane)).filter(|it| it.shows(position.rank))
        else {
            return Vec::new();
        };
        if lane.hear(position.rank, status.promise.is_some(), cause) {
            self.unbalanced.insert(position.lane);
        }
        match lane.share(cause, reason) {
            true => lane.unseen().map(|rank| rank.2).collect(),
            false => Vec::new(),
        }
    }

    /// Absent unless the job is in line.
    pub(super) fn visibility(&self, membership: &Membership) -> Option<Visibility<'_>> {
        let Position { lane: id, rank } = membership.position?;
        let lane = self.lanes.get(&id)?;
        if lane.shows(rank) {
            let more_behind = lane.is_edge(rank);
            return Some(Visibility::InWindow { more_behind });
        }
        let (cause, reason) = lane.obstacle().unzip();
        Some(Visibility::Behind(
            cause,
            reason.unwrap_or(&self.behind),
            id.line(rank.0.0),
        ))
    }

    /// Why no job that joined this lane now could start, whatever room the nodes had.
    pub(super) fn obstacle(&self, position: Position) -> Option<&Reason> {
        Some(self.lanes.get(&position.lane)?.obstacle()?.1)
    }

    /// Why a job that joined at this position would not be shown to the matcher.
    pub(super) fn would_wait(&self, position: Position) -> Option<&Reason> {
        let is_behind = self
            .lanes
            .get(&position.lane)?
            .would_hide(position.rank, self.size);
        is_behind.then(|| self.obstacle(position).unwrap_or(&self.behind))
    }
}
