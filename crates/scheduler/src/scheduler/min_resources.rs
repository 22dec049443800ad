//! A group's `minResources`: room that is kept for the pods that it has yet to make.
//!
//! That room is on no particular node, so it is kept out of the pool's total: no start may leave
//! less free than all admitted groups still need. Room is kept in the same way for the first group
//! that waits to be admitted.

use std::{cmp::Reverse, collections::BTreeMap};

use rustc_hash::FxHashMap;
use sluice_model::{Figures, JobId, Measure, Reason, ReasonCode, Scope, Start, Time, Wait};

use super::{Scheduler, job::Job};
use crate::{
    fleet::{Load, Meter},
    graph::Horizon,
    place::{Ask, Cap},
    tenants::QueueId,
};

/// How many running jobs are looked at to tell when room comes free.
const FORESEEN: usize = 4096;

type Seniority = (Reverse<i32>, Time, JobId);

fn seniority(job: &Job) -> Seniority {
    let demand = &job.demand;
    (
        Reverse(demand.spec.priority),
        demand.submitted_at,
        demand.id,
    )
}

/// A job that waits to be granted its `minResources`.
#[derive(Debug)]
struct Unadmitted {
    min_resources: Load,
    told: Option<Wait>,
}

/// The first such job. Room is kept for it as it comes free.
#[derive(Debug, PartialEq)]
struct Gathering {
    by: Seniority,
    min_resources: Load,
    /// A job whose limit ends by then may use the room meanwhile.
    due: Option<Time>,
}

/// The `minResources` that have been granted in a pool, and those that are waited for.
#[derive(Debug, Default)]
pub(super) struct MinResources {
    /// What each admitted job's slots leave of its `minResources`.
    unused: FxHashMap<JobId, (QueueId, Load)>,
    total: Load,
    unadmitted: BTreeMap<Seniority, Unadmitted>,
    gathering: Option<Gathering>,
}

impl MinResources {
    pub(super) fn charges(&self) -> impl Iterator<Item = &(QueueId, Load)> {
        self.unused.values()
    }

    /// The jobs that have `minResources`, in no order.
    pub(super) fn holders(&self) -> impl Iterator<Item = JobId> {
        self.unused.keys().copied()
    }

    pub(super) fn unused(&self, id: JobId) -> Option<&Load> {
        let load = self.unused.get(&id).map(|(_, load)| load);
        load.filter(|load| load.iter().any(|(_, amount)| amount > 0))
    }

    pub(super) fn unused_by(&self, id: JobId, meter: Meter) -> i128 {
        self.unused.get(&id).map_or(0, |(_, load)| load.get(meter))
    }
}

/// What keeps a job from its `minResources`.
enum Lack {
    Quota {
        queue: QueueId,
        used: i128,
        limit: i128,
    },
    Room {
        spare: i128,
    },
}

impl Scheduler {
    /// Call before the job is replaced or removed.
    pub(super) fn drop_min_resources(&mut self, id: JobId) {
        let sought = (self.jobs.get(&id))
            .and_then(|job| self.min_resources.unadmitted.remove(&seniority(job)));
        self.needs_pass |= sought.is_some();
        if self.uncharge_min_resources(id) {
            self.room_changed(false);
        }
    }

    pub(super) fn uncharge_min_resources(&mut self, id: JobId) -> bool {
        let Some((queue, load)) = self.min_resources.unused.remove(&id) else {
            return false;
        };
        self.min_resources.total.add(&load, -1);
        self.charge(queue, &load, -1);
        true
    }

    /// Keeps what an admitted job's slots do not use of its `minResources`.
    pub(super) fn keep_min_resources(&mut self, id: JobId) {
        let has_min_resources =
            |job: &&Job| job.demand.admitted && !job.demand.spec.min_resources.is_empty();
        let Some(job) = self
            .jobs
            .get(&id)
            .map(Box::as_ref)
            .filter(has_min_resources)
        else {
            return;
        };
        let (queue, spec) = (job.queue, &job.demand.spec);
        let mut left = spec.min_resources.clone();
        for role in job
            .demand
            .held
            .iter()
            .filter_map(|slot| spec.role(slot.role))
        {
            left.subtract(&role.shape.request);
        }
        let load = self.fleet.measure([(&Scope::Everywhere, &left)]);
        self.uncharge_min_resources(id);
        self.min_resources.total.add(&load, 1);
        self.charge(queue, &load, 1);
        self.min_resources.unused.insert(id, (queue, load));
    }

    /// Lists the job as waiting for its `minResources`, and says whether it must. It need not if
    /// its minimum of pods asks for as much.
    pub(super) fn seek_min_resources(&mut self, id: JobId, ask: Option<&Ask>) -> bool {
        let seeks = |job: &&Job| !job.demand.admitted && !job.demand.spec.min_resources.is_empty();
        let Some(job) = self.jobs.get(&id).map(Box::as_ref).filter(seeks) else {
            return false;
        };
        let min_resources = self
            .fleet
            .measure([(&Scope::Everywhere, &job.demand.spec.min_resources)]);
        if ask.is_some_and(|ask| {
            min_resources
                .iter()
                .all(|(of, amount)| amount <= ask.least(of.resource))
        }) {
            return false;
        }
        (self.min_resources.unadmitted).insert(
            seniority(job),
            Unadmitted {
                min_resources,
                told: None,
            },
        );
        self.needs_pass = true;
        true
    }

    fn pool_room(&self, meter: Meter, horizon: Horizon) -> i128 {
        let room = self
            .fleet
            .graph
            .room(self.fleet.root, meter.resource, horizon);
        i128::try_from(room).unwrap_or(i128::MAX)
    }

    fn lack(&self, rank: Seniority, min_resources: &Load) -> Option<(Meter, Lack)> {
        let path = || {
            self.jobs
                .get(&rank.2)
                .into_iter()
                .flat_map(|job| self.tenants.path(job.queue))
        };
        let over_quota = path().find_map(|queue| {
            self.tenants[queue].limit.iter().find_map(|(meter, limit)| {
                let (used, need) = (
                    self.tenants[queue].used().get(meter),
                    min_resources.get(meter),
                );
                (need > 0 && used + need > limit)
                    .then_some((meter, Lack::Quota { queue, used, limit }))
            })
        });
        over_quota.or_else(|| {
            if self.can_reclaim_min_resources(rank.2, min_resources) {
                return None;
            }
            let reserved = self.reserved.iter().filter_map(|id| self.jobs.get(id));
            let ahead = reserved.filter(|job| seniority(job) < rank);
            let holds = ahead.filter_map(|job| job.reservation()?.hold.as_ref());
            let mut kept = self
                .fleet
                .load(holds.flat_map(|hold| self.fleet.bookings_of(hold)));
            kept.add(&self.min_resources.total, 1);
            if let Some(first) = self
                .min_resources
                .gathering
                .as_ref()
                .filter(|it| it.by < rank)
            {
                kept.add(&first.min_resources, 1);
            }
            min_resources.iter().find_map(|(meter, need)| {
                let spare = (self.pool_room(meter, Horizon::Now) - kept.get(meter)).max(0);
                (spare < need).then_some((meter, Lack::Room { spare }))
            })
        })
    }

    /// Whether the `minResources` is within a guarantee, and its pods could take their room from
    /// borrowers.
    fn can_reclaim_min_resources(&self, id: JobId, min_resources: &Load) -> bool {
        let may_preempt = self.preemptor.is_on && self.tenants.has_guarantees;
        let job = self.jobs.get(&id);
        let job = job.filter(|job| may_preempt && !job.demand.spec.preemption.never_preempts);
        let owner = job.and_then(|job| {
            self.tenants
                .min_resources_guarantor(job.queue, min_resources)
        });
        owner.is_some_and(|owner| {
            min_resources.iter().all(|(meter, need)| {
                let spare =
                    self.pool_room(meter, Horizon::Now) - self.min_resources.total.get(meter);
                need <= spare || need <= spare + self.tenants.borrowed_outside(owner, meter)
            })
        })
    }

    /// Admits, in order, the jobs whose `minResources` fit.
    pub(super) fn grant_min_resources(&mut self, starts: &mut Vec<Start>) {
        let before = self.min_resources.gathering.take();
        for (rank, waiter) in std::mem::take(&mut self.min_resources.unadmitted) {
            let (id, lack) = (rank.2, self.lack(rank, &waiter.min_resources));
            let Some(demand) = self.jobs.get_mut(&id).map(|job| &mut job.demand) else {
                continue;
            };
            let Some((meter, lack)) = lack else {
                demand.admitted = true;
                let (attempt, placements) = (demand.attempt, Vec::new());
                starts.push(Start {
                    vacates: Vec::new(),
                    backfill: false,
                    job: id,
                    attempt,
                    placements,
                });
                self.keep_min_resources(id);
                continue;
            };
            if let Lack::Room { spare } = lack
                && demand.spec.may_reserve
                && self.min_resources.gathering.is_none()
                && (waiter.min_resources.iter())
                    .all(|(of, need)| need <= self.pool_room(of, Horizon::Eventually))
            {
                self.min_resources.gathering = Some(Gathering {
                    by: rank,
                    min_resources: waiter.min_resources.clone(),
                    due: self.when_freed(meter, waiter.min_resources.get(meter) - spare),
                });
            }
            self.min_resources.unadmitted.insert(rank, waiter);
        }
        if before != self.min_resources.gathering {
            self.room.advance();
        }
    }

    /// When running jobs that hold so much are planned to have ended, with their `minResources`.
    fn when_freed(&self, meter: Meter, mut lacking: i128) -> Option<Time> {
        self.ends.iter().take(FORESEEN).find_map(|&(end, id)| {
            let bookings = self
                .fleet
                .bookings_of(&self.jobs.get(&id)?.running.as_ref()?.hold);
            lacking -=
                self.fleet.load(bookings).get(meter) + self.min_resources.unused_by(id, meter);
            (lacking <= 0).then_some(end)
        })
    }

    /// What others' `minResources` leave for a job that would run until `end`. A preemptor has made
    /// its own room.
    pub(super) fn min_resources_caps(&self, id: JobId, end: Time) -> Vec<Cap> {
        let any = !self.min_resources.unused.is_empty() || self.min_resources.gathering.is_some();
        let Some(job) = self
            .jobs
            .get(&id)
            .filter(|job| any && job.nomination().is_none())
        else {
            return Vec::new();
        };
        // A job that holds something may need more before it can give anything back.
        let gathering = self.min_resources.gathering.as_ref().filter(|first| {
            first.by < seniority(job)
                && !(job.demand.admitted || job.demand.displaced || job.running.is_some())
                && first.due.is_none_or(|due| end > due)
        });
        self.beside_min_resources(id, gathering.map(|first| &first.min_resources))
    }

    /// What is left for a job beside the `minResources` that others have been granted, and `more`.
    pub(super) fn beside_min_resources(&self, id: JobId, more: Option<&Load>) -> Vec<Cap> {
        let mut kept = self.min_resources.total.clone();
        if let Some((_, own)) = self.min_resources.unused.get(&id) {
            kept.add(own, -1);
        }
        if let Some(more) = more {
            kept.add(more, 1);
        }
        let kept = kept.iter().filter(|&(_, amount)| amount > 0);
        kept.map(|(meter, amount)| Cap::new(meter, self.pool_room(meter, Horizon::Now) - amount))
            .collect()
    }

    /// Why a job may not have room that is free, if `minResources` are why.
    pub(super) fn kept_from(&self, id: JobId, end: Time) -> Option<Reason> {
        let ask = &self.waiting(id)?.1.ask;
        self.min_resources_caps(id, end)
            .into_iter()
            .find_map(|cap| {
                let need = ask.least(cap.meter.resource);
                let (free, left) = (
                    self.pool_room(cap.meter, Horizon::Now),
                    i128::from(cap.left),
                );
                (left < need && need <= free).then(|| {
                    let mut figures = Figures::default();
                    let resource = self.fleet.graph.name(cap.meter.resource);
                    let mut stated =
                        |measure, amount: i128| figures.state(measure, resource, amount).named();
                    let need = stated(Measure::Needed, need);
                    let (free, kept) = (
                        stated(Measure::Available, free),
                        stated(Measure::Ahead, free - left),
                    );
                    let message = format!(
                        "needs {need}; {free} is free, but {kept} is kept for the minResources of \
                     other groups"
                    );
                    figures.into_reason(ReasonCode::Reserved, message)
                })
            })
    }

    /// The news for jobs that wait for their `minResources`.
    pub(super) fn explain_min_resources(&mut self) -> Vec<Wait> {
        let mut unadmitted = std::mem::take(&mut self.min_resources.unadmitted);
        let news = unadmitted.iter_mut().filter_map(|(&rank, waiter)| {
            let (meter, lack) = self.lack(rank, &waiter.min_resources)?;
            let (need, all) = (
                waiter.min_resources.get(meter),
                self.pool_room(meter, Horizon::Empty),
            );
            let mut figures = Figures::default();
            let resource = self.fleet.graph.name(meter.resource);
            let mut stated =
                |measure, amount: i128| figures.state(measure, resource, amount).named();
            let needed = stated(Measure::Needed, need);
            let (code, because) = match lack {
                Lack::Quota { queue, used, limit } => {
                    let code = if need > limit {
                        ReasonCode::OverLimit
                    } else {
                        ReasonCode::Quota
                    };
                    let queue = &self.tenants[queue].name;
                    (
                        code,
                        format!(
                            "queue {queue} uses {} of its limit of {}",
                            stated(Measure::Used, used),
                            stated(Measure::Limit, limit)
                        ),
                    )
                }
                Lack::Room { .. } if need > all => (
                    ReasonCode::Unsatisfiable,
                    format!("the pool has {} in all", stated(Measure::Limit, all)),
                ),
                Lack::Room { spare } => (
                    ReasonCode::Resources,
                    format!(
                        "{} is free and not promised",
                        stated(Measure::Available, spare)
                    ),
                ),
            };
            let gathering = self
                .min_resources
                .gathering
                .as_ref()
                .filter(|it| it.by == rank);
            // Where no time is due, all that runs now is planned to have ended by the last end.
            let told = waiter.told.as_ref().and_then(|told| told.estimated_start);
            let rough = (told.filter(|&told| told > self.now))
                .or_else(|| Some(self.ends.last()?.0))
                .filter(|_| matches!(code, ReasonCode::Quota | ReasonCode::Resources));
            let due = gathering.and_then(|it| it.due);
            let start = due.or(rough);
            let told = waiter
                .told
                .as_ref()
                .filter(|told| told.estimated_start == start);
            let start_by = (told.and_then(|told| told.start_by))
                .or_else(|| start.map(|start| start + start.since(self.now)));
            let wait = Wait {
                promise: None,
                job: rank.2,
                reason: figures
                    .into_reason(code, format!("its minResources need {needed}; {because}")),
                estimated_start: start,
                start_by,
                is_promised: false,
            };
            (waiter.told.as_ref() != Some(&wait)).then(|| waiter.told.insert(wait).clone())
        });
        let news = news.collect();
        self.min_resources.unadmitted = unadmitted;
        news
    }
}
