//! The order in which each queue's waiting jobs are tried.
//!
//! Like jobs form a class, and a pass sees only the head of each, so that a thousand jobs that
//! fail for one reason cost one try.

mod across;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    time::Duration,
};

use rustc_hash::FxHashMap;
use sluice_model::{JobId, Time};

use crate::{Backfill, graph::Set, tenants::QueueId};

/// The age at which a job goes ahead of smaller ones: under `small-first`, and at most under
/// `learned`.
const SENIORITY: Duration = Duration::from_secs(24 * 3600);
/// Under `learned`, that age is `PATIENCE` times as much as a job's typical length exceeds `BRIEF`.
const PATIENCE: u32 = 100;
const BRIEF: Duration = Duration::from_secs(64);
/// An area is in milliseconds of the whole pool, shifted left by this.
pub(crate) const AREA_BITS: u32 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum ClassId {
    Like(u64),
    /// A job that must be tried on its own account.
    Alone(JobId),
}

/// Goes up whenever what is remembered under it may have become untrue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Epoch(u64);

impl Epoch {
    pub(crate) fn advance(&mut self) {
        self.0 += 1;
    }
}

/// Whether waiting could ever help a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Prospect {
    Fits,
    /// Not while the pods that never end are there.
    Blocked,
    Unsatisfiable,
}

/// What has been found out about a class, and as of when.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Findings {
    pub(crate) cannot_start: Option<Epoch>,
    /// Its turn for a reservation came, whether or not it got one.
    pub(crate) examined: Option<Epoch>,
    pub(crate) prospect: Option<(Epoch, Prospect)>,
    /// When an operator's reservation of nodes last kept it from getting one.
    pub(crate) shut_out: Option<Epoch>,
    /// As of which room, which chances and what time it found no victims.
    pub(crate) cannot_preempt: Option<(Epoch, Epoch, Time)>,
    /// Only disruption budgets kept it from its guarantee, and they may until then.
    pub(crate) budgets_until: Option<Time>,
}

/// What the policies order by. It is the same for all jobs of a class.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Measures {
    pub(crate) queue: QueueId,
    /// Equal for classes, of any queue, that need the same of nodes for as long.
    pub(crate) shape: u64,
    pub(crate) priority: i32,
    /// It wants slots in place of those that it lost with a node.
    pub(crate) is_displaced: bool,
    pub(crate) length: Duration,
    pub(crate) area: u128,
    /// How long like jobs have run, if that has been learned.
    pub(crate) typical: Option<Duration>,
}

impl Measures {
    /// For how long one of the jobs would keep the whole pool busy.
    pub(crate) fn pool_time(&self) -> Duration {
        Duration::from_millis(u64::try_from(self.area >> AREA_BITS).unwrap_or(u64::MAX))
    }

    /// What `learned` ranks by. Short jobs suffer most from a wait, and narrow ones delay others
    /// least, so it is the typical length times the square root of the share of the pool.
    fn size(&self) -> u128 {
        let length = self.length.as_millis();
        self.typical.map_or(length, |typical| {
            let share = (self.area / length.max(1)).min(1 << AREA_BITS);
            (typical.as_millis() * (share << AREA_BITS).isqrt()) >> AREA_BITS
        })
    }
}

/// What orders a job among those of its priority. Each variant goes before the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum RankBy {
    Displaced,
    /// The reservation's serial number. It keeps its job ahead of any that comes back into line, or
    /// that moves up with age.
    Reserved(u64),
    ByAge,
    BySize(u128),
}

/// A place in a queue's line. The least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub(crate) queue: QueueId,
    pub(crate) priority: Reverse<i32>,
    rank_by: RankBy,
    pub(crate) submitted_at: Time,
    pub(crate) job: JobId,
}

impl Rank {
    pub(crate) fn is_displaced(&self) -> bool {
        self.rank_by == RankBy::Displaced
    }

    /// Ahead of every job of the queue.
    fn front(queue: QueueId) -> Self {
        Self {
            queue,
            priority: Reverse(i32::MAX),
            rank_by: RankBy::Displaced,
            submitted_at: Time(i64::MIN),
            job: JobId(i64::MIN),
        }
    }
}

/// Waiting jobs that are alike. Only the first, its head, is tried.
#[derive(Debug)]
struct Class {
    measures: Measures,
    members: BTreeSet<(Time, JobId)>,
    findings: Findings,
    reservation: Option<u64>,
    /// Its reservation was promised by an earlier matcher.
    is_honoured: bool,
    /// The head's places in `line` and `backfill`. Absent while the class is parked.
    listed: Option<(Rank, Rank)>,
}

#[derive(Debug, Default)]
pub(crate) struct Backlog {
    policy: Backfill,
    now: Time,
    classes: FxHashMap<ClassId, Class>,
    /// The heads, in the order in which they start or reserve.
    line: BTreeSet<Rank>,
    /// The heads, in the order in which they fill in.
    backfill: BTreeSet<Rank>,
    /// The part of `backfill` that has not been offered since it got there.
    fresh: BTreeSet<Rank>,
    /// The part of `line` that is displaced.
    displaced: BTreeSet<Rank>,
    /// The heads that will move up with age, by when.
    juniors: BTreeMap<(Time, JobId), ClassId>,
    parked: rustc_hash::FxHashSet<ClassId>,
    reservations_given: u64,
    /// The classes in line, by shape, and how many there are of each priority.
    shapes: BTreeSet<(u64, ClassId)>,
    priorities: BTreeMap<i32, usize>,
    /// The queues whose turn may have moved, as a set and as a list.
    touched: (Set, Vec<QueueId>),
}

fn after(set: &BTreeSet<Rank>, queue: QueueId, last: Option<Rank>) -> Option<Rank> {
    let from = Bound::Excluded(last.unwrap_or(Rank::front(queue)));
    let next = set.range((from, Bound::Unbounded)).next();
    next.copied().filter(|rank| rank.queue == queue)
}

impl Backlog {
    pub(crate) fn new(policy: Backfill) -> Self {
        Self {
            policy,
            ..Self::default()
        }
    }

    /// Whether no job waits, apart from those that are parked.
    pub(crate) fn is_idle(&self) -> bool {
        self.line.is_empty()
    }

    pub(crate) fn insert(
        &mut self,
        id: ClassId,
        member: (Time, JobId),
        measures: impl FnOnce() -> Measures,
    ) {
        let class = self.classes.entry(id).or_insert_with(|| Class {
            measures: measures(),
            members: BTreeSet::new(),
            findings: Findings::default(),
            reservation: None,
            is_honoured: false,
            listed: None,
        });
        class.members.insert(member);
        let (measures, is_head) = (class.measures, class.members.first() == Some(&member));

        if is_head {
            self.relist(id);
        }
        self.touch(measures.queue);
    }

    /// For how long a job lets smaller ones go first.
    fn patience(&self, measures: &Measures) -> Duration {
        match (self.policy, measures.typical) {
            (Backfill::SmallFirst, _) => SENIORITY,
            (_, Some(typical)) => {
                (typical.saturating_sub(BRIEF).saturating_mul(PATIENCE)).min(SENIORITY)
            }
            (_, None) => Duration::ZERO,
        }
    }

    pub(crate) fn measures(&self, id: ClassId) -> Option<Measures> {
        Some(self.classes.get(&id)?.measures)
    }

    pub(crate) fn remove(&mut self, id: ClassId, member: (Time, JobId)) -> Option<Measures> {
        let class = self.classes.get_mut(&id)?;
        let (was_head, measures) = (class.members.first() == Some(&member), class.measures);
        class.members.remove(&member);
        if was_head {
            self.relist(id);
        }
        self.touch(measures.queue);
        Some(measures)
    }

    pub(crate) fn findings(&self, id: ClassId) -> Findings {
        let class = self.classes.get(&id);
        class.map(|class| class.findings).unwrap_or_default()
    }

    pub(crate) fn note(&mut self, id: ClassId, change: impl FnOnce(&mut Findings)) {
        if let Some(class) = self.classes.get_mut(&id) {
            change(&mut class.findings);
        }
    }

    pub(crate) fn set_reserved(&mut self, id: ClassId, is_reserved: bool) {
        if let Some(class) = self.classes.get_mut(&id)
            && class.reservation.is_some() != is_reserved
        {
            self.reservations_given += 1;
            class.reservation = is_reserved.then_some(self.reservations_given);
            class.is_honoured = false;
            self.relist(id);
        }
    }

    /// Notes that the class's reservation was promised by an earlier matcher.
    pub(crate) fn honour(&mut self, id: ClassId) {
        if let Some(class) = self.classes.get_mut(&id) {
            class.is_honoured = true;
            let queue = class.measures.queue;
            self.touch(queue);
        }
    }

    pub(crate) fn is_honoured(&self, id: ClassId) -> bool {
        self.classes.get(&id).is_some_and(|class| class.is_honoured)
    }

    /// Takes a class out of every pass until [`Self::unpark`].
    pub(crate) fn park(&mut self, id: ClassId) {
        self.parked.insert(id);
        self.relist(id);
    }

    pub(crate) fn is_parked(&self, id: ClassId) -> bool {
        self.parked.contains(&id)
    }

    pub(crate) fn unpark(&mut self) {
        for id in std::mem::take(&mut self.parked) {
            self.relist(id);
        }
    }

    pub(crate) fn set_time(&mut self, now: Time) {
        self.now = now;
        while let Some((&(senior_at, _), &id)) = self.juniors.first_key_value()
            && senior_at <= now
        {
            self.relist(id);
        }
    }

    pub(crate) fn next_in_line(&self, queue: QueueId, last: Option<Rank>) -> Option<Rank> {
        after(&self.line, queue, last)
    }

    pub(crate) fn next_to_fill_in(
        &mut self,
        queue: QueueId,
        last: Option<Rank>,
        only_fresh: bool,
    ) -> Option<Rank> {
        let next = after(
            if only_fresh {
                &self.fresh
            } else {
                &self.backfill
            },
            queue,
            last,
        )?;
        self.fresh.remove(&next);
        Some(next)
    }

    pub(crate) fn rank_of_head(&self, id: ClassId) -> Option<Rank> {
        Some(self.classes.get(&id)?.listed?.0)
    }

    /// Every waiting job, in line, with the queues taking turns.
    pub(crate) fn everyone(&self) -> Vec<Rank> {
        let classes = self.classes.values();
        let mut ranks: Vec<_> = classes
            .flat_map(|class| {
                class
                    .members
                    .iter()
                    .map(|&member| self.ranks(class, member).0)
            })
            .collect();
        ranks.sort_unstable();
        if ranks.first().map(|rank| rank.queue) != ranks.last().map(|rank| rank.queue) {
            let lines = ranks.chunk_by(|a, b| a.queue == b.queue);
            let mut dealt: Vec<_> = lines
                .flat_map(|line| line.iter().copied().enumerate())
                .collect();
            dealt.sort_unstable_by_key(|&(at, rank)| {
                (
                    rank.priority,
                    !rank.is_displaced(),
                    at,
                    rank.submitted_at,
                    rank.job,
                )
            });
            return dealt.into_iter().map(|(_, rank)| rank).collect();
        }
        ranks
    }

    fn ranks(&self, class: &Class, (submitted_at, job): (Time, JobId)) -> (Rank, Rank) {
        let patience = self.patience(&class.measures);
        let size = match self.policy {
            Backfill::EasySjbf => Some(class.measures.length.as_millis()),
            Backfill::SmallFirst => Some(class.measures.area),
            Backfill::Learned => Some(class.measures.size()),
            Backfill::Fcfs | Backfill::Easy | Backfill::Conservative => None,
        };
        let rank_by = match (class.reservation, size) {
            _ if class.measures.is_displaced => RankBy::Displaced,
            (Some(serial), _) => RankBy::Reserved(serial),
            (None, Some(size)) if !patience.is_zero() && submitted_at + patience > self.now => {
                RankBy::BySize(size)
            }
            _ => RankBy::ByAge,
        };
        let rank = Rank {
            queue: class.measures.queue,
            priority: Reverse(class.measures.priority),
            rank_by,
            submitted_at,
            job,
        };
        let size = size.filter(|_| !class.measures.is_displaced);
        let rank_by = size.map_or(rank_by, RankBy::BySize);
        (rank, Rank { rank_by, ..rank })
    }

    /// Brings a class's places up to date, and drops it if it is empty.
    fn relist(&mut self, id: ClassId) {
        let Some(class) = self.classes.get(&id) else {
            return;
        };
        let (old, head) = (class.listed, class.members.first().copied());
        let new = (head.filter(|_| !self.is_parked(id))).map(|head| self.ranks(class, head));
        if old != new {
            let patience = self.patience(&class.measures);
            self.index(id, class.measures, (old.is_some(), new.is_some()));
            if let Some((rank, filling)) = old {
                self.line.remove(&rank);
                self.displaced.remove(&rank);
                self.backfill.remove(&filling);
                self.fresh.remove(&filling);
                self.juniors
                    .remove(&(rank.submitted_at + patience, rank.job));
            }
            if let Some((rank, filling)) = new {
                self.line.insert(rank);
                if rank.is_displaced() {
                    self.displaced.insert(rank);
                }
                self.backfill.insert(filling);
                self.fresh.insert(filling);
                if matches!(rank.rank_by, RankBy::BySize(_)) {
                    self.juniors
                        .insert((rank.submitted_at + patience, rank.job), id);
                }
            }
        }
        if head.is_none() {
            self.classes.remove(&id);
            self.parked.remove(&id);
        } else if let Some(class) = self.classes.get_mut(&id) {
            class.listed = new;
        }
    }
}
