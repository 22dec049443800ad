//! The order of a pass when several queues have work waiting. With one, it is that queue's own.

use std::{collections::BTreeSet, ops::ControlFlow};

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::{JobId, Start};

use super::Scheduler;
use crate::{
    backlog::Rank,
    fleet::{Access, Owner},
    graph::{When, Window},
    place::{Search, Share},
    tenants::{Head, QueueId, Turns},
};

/// How far a pass has come along the line.
pub(super) struct Walk {
    sole: Option<QueueId>,
    last: Option<Rank>,
    lasts: FxHashMap<QueueId, Rank>,
    /// The queues that have had a reservation in this pass.
    served: FxHashSet<QueueId>,
    /// The queues that get no more turns in it.
    retired: FxHashSet<QueueId>,
}

impl Walk {
    pub(super) fn is_shared(&self) -> bool {
        self.sole.is_none()
    }

    pub(super) fn has_served(&self, queue: QueueId) -> bool {
        self.served.contains(&queue)
    }

    /// `queue` must be the one that had the last turn.
    pub(super) fn retire(&mut self, queue: QueueId) {
        self.retired.insert(queue);
    }
}

impl Scheduler {
    pub(super) fn begin_walk(&mut self) -> Walk {
        self.preemptor.may_be_owed = self.tenants.has_guarantees;
        Walk {
            sole: self.backlog.sole_tenant(),
            last: None,
            lasts: FxHashMap::default(),
            served: FxHashSet::default(),
            retired: FxHashSet::default(),
        }
    }

    pub(super) fn next_in_line(&mut self, walk: &mut Walk) -> Option<Rank> {
        if let Some(queue) = walk.sole {
            let next = self.backlog.next_in_line(queue, walk.last);
            walk.last = Some(next.filter(|_| walk.retired.is_empty())?);
            return walk.last;
        }
        if self.backlog.is_idle() {
            return None;
        }
        let mut turns = std::mem::take(&mut self.turns);
        while let Some(queue) = self.backlog.pop_touched() {
            let mut reserved = self.reserved.iter().filter_map(|&id| self.waiting(id));
            let is_promised = !walk.served.contains(&queue)
                && reserved.any(|(job, waiting)| job.queue == queue && waiting.is_gathering);
            let next = (self.backlog).next_in_line(queue, walk.lasts.get(&queue).copied());
            let next = next.filter(|_| !walk.retired.contains(&queue));
            let head = next.map(|rank| Head { rank, is_promised });
            self.update_turn(&mut turns, queue, head);
        }
        if walk.lasts.is_empty() {
            self.preemptor.may_be_owed = turns.is_any_owed();
        }
        self.turns = turns;
        let rank = self.turns.first()?;
        walk.lasts.insert(rank.queue, rank);
        self.backlog.touch(rank.queue);
        Some(rank)
    }

    pub(super) fn count_reservation(&mut self, walk: &mut Walk, rank: Rank) {
        if walk.sole.is_none() {
            let reservation = self.jobs.get(&rank.job).and_then(|job| job.reservation());
            let hold = reservation.and_then(|reservation| reservation.hold.as_ref());
            let load = (self.fleet).load(hold.iter().flat_map(|hold| self.fleet.bookings_of(hold)));
            let share = self.fleet.dominant_share(&[&load]);
            self.turns.promise(&self.tenants, rank.queue, Some(share));
            walk.served.insert(rank.queue);
        }
    }

    pub(super) fn end_walk(&mut self, walk: Walk) {
        for queue in walk.served {
            self.turns.promise(&self.tenants, queue, None);
            self.backlog.touch(queue);
        }
        (walk.lasts.into_keys()).for_each(|queue| self.backlog.touch(queue));
    }

    fn update_turn(&self, turns: &mut Turns, queue: QueueId, head: Option<Head>) {
        let is_modest = head.is_some_and(|Head { rank, .. }| {
            self.tenants.is_resting(queue)
                && self
                    .waiting(rank.job)
                    .is_some_and(|(_, waiting)| self.backlog.is_only_job(waiting.class))
        });
        turns.update_turn(
            (&self.tenants, &self.fleet),
            queue,
            head,
            is_modest,
            |queue, id| {
                let waiting = self.waiting(id);
                waiting.is_some_and(|(_, waiting)| {
                    self.tenants[queue].covers(
                        &self.fleet,
                        &waiting.ask,
                        self.min_resources.unused(id),
                    )
                })
            },
        );
    }

    /// Whether a job reserved on `shares` needs the room of several others. Such a job would
    /// starve if each queue whose share dipped could take what it had gathered.
    pub(super) fn must_gather(&self, id: JobId, shares: &[Share]) -> bool {
        let ([share], Some((_, waiting))) = (shares, self.waiting(id)) else {
            return true;
        };
        let pod = &waiting.ask.parts[share.part].pod;
        let request = self.fleet.charge(pod, share.node, share.numa_nodes);
        let mut running = (self.fleet.bookings_on(share.node))
            .filter(|booking| booking.window.has_begun() && matches!(booking.owner, Owner::Job(_)));
        share.count > 1
            || running
                .any(|booking| (request.iter()).any(|&(of, need)| booking.pod.wants(of) < need))
    }

    /// Tries each shape of job once, and then gives turns only to queues with a shape that fits.
    pub(super) fn fill_in_by_share(&mut self, starts: &mut Vec<Start>) -> ControlFlow<()> {
        let epoch = self.room;
        let samples = self.backlog.samples(self.offered.take() == Some(epoch));
        let mut live = FxHashSet::default();
        let mut seen = FxHashSet::default();
        for id in samples {
            live.extend(
                self.shape(id)
                    .filter(|&shape| seen.insert(shape) && self.may_fit(id)),
            );
        }
        let queues: BTreeSet<_> = (live.iter().flat_map(|&s| self.backlog.tenants_of(s))).collect();
        let mut turns = Turns::default();
        for queue in queues {
            self.reserve_quota_for_head(queue);
            self.update_filler(&mut turns, queue, None, &live);
        }
        let mut confirmed = live.clone();
        while let Some(rank) = turns.first().filter(|_| !live.is_empty()) {
            if let Some(shape) = self.shape(rank.job).filter(|shape| live.contains(shape)) {
                let before = starts.len();
                self.offer(rank.job, starts)?;
                if starts.len() > before {
                    confirmed.clear();
                } else if confirmed.insert(shape) && !self.may_fit(rank.job) {
                    live.remove(&shape);
                }
            }
            self.update_filler(&mut turns, rank.queue, Some(rank), &live);
        }
        self.offered = Some(epoch);
        ControlFlow::Continue(())
    }

    fn update_filler(
        &mut self,
        turns: &mut Turns,
        queue: QueueId,
        mut last: Option<Rank>,
        live: &FxHashSet<u64>,
    ) {
        let next = loop {
            last = self.backlog.next_to_fill_in(queue, last, false);
            if last.is_none_or(|rank| self.shape(rank.job).is_some_and(|s| live.contains(&s))) {
                break last;
            }
        };
        let is_promised = false;
        self.update_turn(turns, queue, next.map(|rank| Head { rank, is_promised }));
    }

    fn shape(&self, id: JobId) -> Option<u64> {
        self.backlog.shape(self.waiting(id)?.1.class)
    }

    /// False only if no job of this one's shape could start now, whatever its queue and labels.
    fn may_fit(&self, id: JobId) -> bool {
        self.waiting(id).is_some_and(|(job, waiting)| {
            let when = When::During(Window::until(self.latest_end(job)));
            let search = Search::without_rules(&self.fleet, &waiting.ask, when);
            let lenders = self.lenders(id, false);
            let mut search = search
                .with_access(Access::AsAnyQueue)
                .borrowing_from(&lenders);
            // Unlike roles may fit in one order and not in another.
            match waiting.ask.kinds.len() {
                1 => search.fits(),
                _ => search.could_fit(),
            }
        })
    }
}
