//! The line. Like jobs of one namespace share a lane, and only the front of each lane, its window,
//! is shown to the matcher. So the matcher's work is bounded however deep the queue is, and no kind
//! of job can hide another.
//!
//! A window narrows when its jobs could not start even if they were placed: their namespace's
//! [ResourceQuota](super::headroom) is short, or like jobs [keep failing to start](super::probation).
//! The rest are then *parked*: they hold no room, and their rows are left alone.

use std::{
    cmp::Reverse,
    collections::BTreeSet,
    hash::{DefaultHasher, Hash, Hasher},
    mem,
    time::Duration,
};

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::{Attempt, JobId, Namespace, QuotaCharge, Reason, ReasonCode, Time};

use super::{
    claims::{Claim, Claimant},
    headroom::Headrooms,
    probation::Probations,
};
use crate::job::{Job, LineId, StartOutcome, fits_no_node};

/// When a full ResourceQuota has room again, so many of the lanes that it closed open at a time,
/// oldest first. The first few usually use the room up, and the others then need not stir.
const REOPENED_AT_ONCE: usize = 16;
const REOPENING_PAUSE: Duration = Duration::from_millis(250);

/// Priority, then age.
pub(super) type Rank = (Reverse<i32>, Time, JobId);

pub(super) fn rank_of(job: &Job) -> Rank {
    let record = &job.record;
    (
        Reverse(record.spec.priority),
        record.submitted_at,
        record.id,
    )
}

/// Equal for like jobs of one namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Kind(pub i64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct LaneId {
    pub(super) kind: Kind,
    /// Jobs that have been placed before wait apart, so that those which fail to start again and
    /// again cannot keep a new one from its first try.
    is_retry: bool,
}

impl LaneId {
    pub(super) fn of(job: &Job) -> Self {
        let (record, mut hasher) = (&job.record, DefaultHasher::new());
        let makes_pods = job.pods_to_create().is_some();
        (
            &record.key.namespace,
            record.spec.scheduling_key(),
            makes_pods,
        )
            .hash(&mut hasher);
        Self {
            kind: Kind(hasher.finish().cast_signed()),
            is_retry: record.status.attempt > Attempt::FIRST,
        }
    }

    pub(super) fn line(self, priority: i32) -> LineId {
        let mut hasher = DefaultHasher::new();
        (self, priority).hash(&mut hasher);
        LineId(hasher.finish().cast_signed())
    }

    fn both(kind: Kind) -> [Self; 2] {
        [false, true].map(|is_retry| Self { kind, is_retry })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) lane: LaneId,
    rank: Rank,
}

impl Place {
    pub(super) fn of(job: &Job) -> Option<Self> {
        job.is_in_line().then(|| Self {
            lane: LaneId::of(job),
            rank: rank_of(job),
        })
    }
}

/// Whether a matcher has said that no node or quota could ever take a job.
pub(super) fn is_hopeless(reason: &Reason) -> bool {
    fits_no_node(reason) || reason.code == ReasonCode::OverLimit
}

pub(super) enum Standing<'a> {
    Window { more_behind: bool },
    Behind(&'a Reason, LineId),
}

pub(super) struct Lane {
    namespace: Namespace,
    /// What each of its jobs will count for in a ResourceQuota, if their pods are yet to be created.
    charge: Option<Box<QuotaCharge>>,
    window: BTreeSet<Rank>,
    behind: BTreeSet<Rank>,
    /// The last of the window, while any job is behind it.
    edge: Option<Rank>,
    /// Set while no node or quota could ever take this lane's jobs.
    hopeless: Option<Reason>,
    /// Why its window is narrowed.
    parked: Option<Reason>,
    gate: Gate,
    claimant: Claimant,
}

/// Whether a lane's ResourceQuota has room for even one of its jobs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Gate {
    Open,
    Closed,
    /// There is room again, but older lanes have the first chance of it until then.
    OpensAt(Time),
}

impl Lane {
    pub(super) fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    pub(super) fn parked(&self) -> Option<&Reason> {
        self.parked.as_ref()
    }

    /// Whether no node, queue or ResourceQuota could ever take its jobs.
    pub(super) fn is_hopeless(&self, headrooms: &Headrooms) -> bool {
        let is_too_large = |charge| headrooms.is_too_large(&self.namespace, charge);
        self.hopeless.is_some() || self.charge.as_deref().is_some_and(is_too_large)
    }

    fn first(&self) -> Option<Rank> {
        let firsts = self.window.first().into_iter().chain(self.behind.first());
        firsts.min().copied()
    }

    fn claim(&mut self, headrooms: &Headrooms, now: Time) -> Option<Claim> {
        let (rank, charge) = (self.first()?, self.charge.as_deref()?);
        let is_within_reach = headrooms.is_within_reach(&self.namespace, charge);
        self.claimant.review(is_within_reach, now).then(|| Claim {
            rank,
            charge: charge.clone(),
            is_promised: self.claimant.promised == Some(rank),
        })
    }

    pub(super) fn window(&self) -> impl DoubleEndedIterator<Item = JobId> + ExactSizeIterator {
        self.window.iter().map(|rank| rank.2)
    }

    /// How many jobs are behind its window.
    pub(super) fn unseen(&self) -> usize {
        self.behind.len()
    }

    /// Those jobs, in order: each priority, how many have it, and their lowest and highest ids.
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

    fn balance(&mut self, size: usize, moved: &mut Vec<JobId>) {
        while self.window.len() > size
            && let Some(last) = self.window.pop_last()
        {
            self.behind.insert(last);
            moved.push(last.2);
        }
        while let Some(&next) = self.behind.first() {
            if self.window.len() >= size {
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
        let edge = self.window.last().copied();
        let edge = edge.filter(|_| !self.behind.is_empty());
        if edge != self.edge {
            moved.extend([self.edge, edge].into_iter().flatten().map(|rank| rank.2));
            self.edge = edge;
        }
    }

    /// How many of its jobs its ResourceQuota has room for, and why, if that is fewer than `size`.
    fn allowance(&self, headrooms: &Headrooms, size: usize) -> (usize, Option<Reason>) {
        let room = (self.charge.as_deref()).and_then(|charge| {
            Some((
                headrooms.room(&self.namespace, charge, self.first()?)?,
                charge,
            ))
        });
        let Some((room, charge)) = room else {
            return (size, None);
        };
        // A count that hovers around the window's size must not rewrite every reason each time.
        let was_short = (self.parked.iter()).any(|it| it.code == ReasonCode::ResourceQuota);
        let is_short = room.jobs < size.saturating_mul(if was_short { 2 } else { 1 });
        (room.jobs.min(size), is_short.then(|| room.shortage(charge)))
    }

    fn reason<'a>(&'a self, otherwise: &'a Reason) -> &'a Reason {
        let reason = self.hopeless.as_ref().or(self.parked.as_ref());
        reason.unwrap_or(otherwise)
    }
}

pub(super) struct Lanes {
    size: usize,
    lanes: FxHashMap<LaneId, Lane>,
    /// The lanes that a ResourceQuota could narrow.
    charged: BTreeSet<(Namespace, LaneId)>,
    unbalanced: FxHashSet<LaneId>,
    /// When to balance lanes again although nothing has changed.
    timers: BTreeSet<(Time, LaneId)>,
    /// Whether a node or a queue has changed since the lanes were last balanced.
    has_new_hope: bool,
    pub(super) probations: Probations,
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
            behind: Reason::new(ReasonCode::Behind, message),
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

    /// Why a job that joined at this place would not be shown to the matcher.
    pub(super) fn would_wait(&self, place: Place) -> Option<&Reason> {
        let lane = self.lanes.get(&place.lane)?;
        let is_full = lane.window.len() >= self.size || !lane.behind.is_empty();
        let is_behind = is_full && lane.window.last().is_none_or(|last| *last < place.rank);
        is_behind.then(|| lane.reason(&self.behind))
    }

    pub(super) fn join(&mut self, place: Place, job: &Job) {
        let lane = self.lanes.entry(place.lane).or_insert_with(|| {
            let namespace = job.record.key.namespace.clone();
            let charge = job.pods_to_create().cloned().map(Box::new);
            if charge.is_some() {
                self.charged.insert((namespace.clone(), place.lane));
            }
            Lane {
                namespace,
                charge,
                window: BTreeSet::new(),
                behind: BTreeSet::new(),
                edge: None,
                hopeless: None,
                parked: None,
                gate: Gate::Open,
                claimant: Claimant::default(),
            }
        });
        lane.behind.insert(place.rank);
        self.unbalanced.insert(place.lane);
    }

    pub(super) fn leave(&mut self, place: Place) {
        if let Some(lane) = self.lanes.get_mut(&place.lane) {
            lane.window.remove(&place.rank);
            lane.behind.remove(&place.rank);
            self.unbalanced.insert(place.lane);
        }
    }

    /// Call once a job that was placed from this lane has started or gone back.
    pub(super) fn end_try(&mut self, lane: LaneId, outcome: StartOutcome, now: Time) {
        if self.probations.end(lane, outcome, self.size, now) {
            self.unbalanced.extend(LaneId::both(lane.kind));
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
        let from = (namespace.clone(), LaneId::both(Kind(i64::MIN))[0]);
        let inside = (self.charged.range(from..)).take_while(|it| it.0 == *namespace);
        inside.map(|it| it.1).collect()
    }

    /// Brings the claims up to date, and marks the lanes whose room in a ResourceQuota may have changed.
    fn review_quotas(&mut self, headrooms: &mut Headrooms, now: Time) {
        if mem::take(&mut self.has_new_hope) {
            for (id, lane) in self.lanes.iter_mut().filter(|it| it.1.hopeless.is_none()) {
                (self.unbalanced).extend(mem::take(&mut lane.claimant.is_in_vain).then_some(*id));
            }
        }
        let changed = headrooms.take_changed();
        let stirred = self.unbalanced.iter().filter_map(|id| self.lanes.get(id));
        let stirred = stirred.filter(|it| it.charge.is_some() && headrooms.bounds(&it.namespace));
        let namespaces = stirred.map(|it| &it.namespace).chain(&changed);
        for namespace in BTreeSet::from_iter(namespaces.cloned()) {
            let (inside, mut claims) = (self.charged_in(&namespace), Vec::new());
            for &id in inside.iter().filter(|_| headrooms.bounds(&namespace)) {
                // Jobs that keep failing to start would keep their claim for ever.
                let lane = self.lanes.get_mut(&id);
                if let Some(lane) = lane.filter(|_| self.probations.allowance(id, now).is_none()) {
                    claims.extend(lane.claim(headrooms, now));
                    (self.timers).extend(lane.claimant.lapses_at().map(|at| (at, id)));
                }
            }
            claims.sort_unstable_by_key(|claim| claim.rank);
            if headrooms.set_claims(&namespace, claims) || changed.binary_search(&namespace).is_ok()
            {
                self.unbalanced.extend(inside);
            }
        }
    }

    /// Refills the windows that changed, and returns the jobs whose standing may have.
    pub(super) fn balance(&mut self, headrooms: &mut Headrooms, now: Time) -> Vec<JobId> {
        while self.timers.first().is_some_and(|timer| timer.0 <= now) {
            (self.unbalanced).extend(self.timers.pop_first().map(|timer| timer.1));
        }
        self.review_quotas(headrooms, now);
        let mut unbalanced: Vec<_> = self.unbalanced.drain().collect();
        unbalanced.sort_by_cached_key(|id| self.lanes.get(id)?.behind.first().copied());
        let (mut moved, mut reopened) = (Vec::new(), FxHashMap::<Namespace, usize>::default());
        for id in unbalanced {
            let Some(lane) = self.lanes.get_mut(&id) else {
                continue;
            };
            let (mut size, mut parked) = lane.allowance(headrooms, self.size);
            let opens_at = match lane.gate {
                Gate::Open => now,
                Gate::OpensAt(at) => at,
                Gate::Closed if size == 0 => now,
                Gate::Closed => {
                    let ahead = reopened.entry(lane.namespace.clone()).or_default();
                    let turns = u32::try_from(*ahead / REOPENED_AT_ONCE).unwrap_or(u32::MAX);
                    *ahead += 1;
                    now + REOPENING_PAUSE.saturating_mul(turns)
                }
            };
            lane.gate = match size {
                0 => Gate::Closed,
                _ if opens_at <= now => Gate::Open,
                _ => {
                    self.timers.insert((opens_at, id));
                    (size, parked) = (0, lane.parked.clone());
                    Gate::OpensAt(opens_at)
                }
            };
            if let Some(probation) = self.probations.allowance(id, now) {
                self.timers.insert((probation.until, id));
                size = size.min(probation.jobs);
                parked = parked.or_else(|| Some(probation.reason.clone()));
            }
            lane.balance(size, &mut moved);
            // Only a job that the matcher sees can show that the lane is hopeless no longer.
            let was_hopeless = lane.window.is_empty() && lane.hopeless.take().is_some();
            if was_hopeless || parked != lane.parked {
                lane.parked = parked;
                moved.extend(lane.behind.iter().map(|rank| rank.2));
            }
            if lane.window.is_empty() && lane.behind.is_empty() {
                self.charged.remove(&(lane.namespace.clone(), id));
                self.lanes.remove(&id);
            }
        }
        moved
    }

    /// Shares what the matcher said of one job with those that it cannot see, if it holds for
    /// them too. Returns the jobs whose reason changes.
    pub(super) fn learn(&mut self, place: Place, reason: &Reason, is_promised: bool) -> Vec<JobId> {
        let hopeless = is_hopeless(reason).then(|| reason.clone());
        let lane = self.lanes.get_mut(&place.lane);
        let Some(lane) = lane.filter(|lane| lane.window.contains(&place.rank)) else {
            return Vec::new();
        };
        if lane.charge.is_some() && lane.first() == Some(place.rank) {
            let (claimant, promised) = (&mut lane.claimant, is_promised.then_some(place.rank));
            if (claimant.promised, claimant.is_in_vain) != (promised, hopeless.is_some()) {
                (claimant.promised, claimant.is_in_vain) = (promised, hopeless.is_some());
                self.unbalanced.insert(place.lane);
            }
        }
        // A change of figures alone is not worth rewriting a whole lane for.
        if lane.hopeless.is_some() == hopeless.is_some() {
            return Vec::new();
        }
        lane.hopeless = hopeless;
        lane.behind.iter().map(|rank| rank.2).collect()
    }

    pub(super) fn standing(&self, place: Place) -> Option<Standing<'_>> {
        let lane = self.lanes.get(&place.lane)?;
        Some(match lane.window.contains(&place.rank) {
            true => Standing::Window {
                more_behind: lane.edge == Some(place.rank),
            },
            false => Standing::Behind(lane.reason(&self.behind), place.lane.line(place.rank.0.0)),
        })
    }

    /// Why no job that joined this lane now could start, whatever room the nodes had.
    pub(super) fn obstacle(&self, place: Place) -> Option<&Reason> {
        let lane = self.lanes.get(&place.lane)?;
        lane.hopeless.as_ref().or(lane.parked.as_ref())
    }
}
