//! Extra reservations, beyond `reservation_depth`, for jobs that can use nodes which no reserved
//! job could.
//!
//! Otherwise one job that waits for a GPU would leave every gang on the other nodes unprotected.

use rustc_hash::FxHashMap;
use sluice_model::JobId;

use super::{CONSERVATIVE_DEPTH, Scheduler, order::Walk};
use crate::{
    Backfill,
    backlog::Rank,
    graph::{Filter, Horizon, Set, VertexId},
    place::Kind,
    tenants::QueueId,
};

/// How many jobs past the depth a pass looks at, whatever their queues.
const COMMON_LOOKS: usize = 32;
/// After those, it goes on with the queues that have had fewer than this, up to a total.
const LOOKS_EACH: usize = 4;
const MOST_LOOKS: usize = 128;
/// How many displaced jobs get a reservation that does not count towards the depth.
const MOST_DISPLACED: usize = 32;

#[derive(Default)]
pub(super) struct Beyond {
    /// Jobs that have reserved in this pass, and are not yet counted in `reached`.
    pub(super) served: Vec<JobId>,
    reached: Set,
    looks: usize,
    by_queue: FxHashMap<QueueId, usize>,
}

impl Beyond {
    /// Counts a look at one of the queue's jobs, and says whether it was the last that it gets.
    pub(super) fn is_last_look(&mut self, queue: QueueId) -> bool {
        let own = self.by_queue.entry(queue).or_default();
        *own += 1;
        self.looks >= COMMON_LOOKS && *own >= LOOKS_EACH
    }
}

impl Scheduler {
    fn kinds(&self, id: JobId) -> impl Iterator<Item = &Kind> {
        (self.waiting(id).into_iter()).flat_map(|(_, waiting)| &waiting.ask.kinds)
    }

    /// The nodes that could take a pod of `kind` if they were empty.
    fn hosts_of(&self, kind: &Kind) -> Filter<'_> {
        let roomy = (self.fleet.graph).with_room(&kind.pod.request, Horizon::Empty);
        Filter::of(&self.fleet.eligibility(&kind.eligibility_id).nodes).and(roomy)
    }

    /// The nodes that could take one of the job's pods if they were empty.
    fn reach(&self, id: JobId) -> impl Iterator<Item = VertexId> {
        self.kinds(id).flat_map(|kind| self.hosts_of(kind))
    }

    /// Whether some node could take a pod of either job.
    pub(super) fn are_rivals(&self, one: JobId, other: JobId) -> bool {
        let share_a_node = |ours: &Kind, theirs: &Kind| {
            let roomy = (self.fleet.graph).with_room(&theirs.pod.request, Horizon::Empty);
            let eligible = &self.fleet.eligibility(&theirs.eligibility_id).nodes;
            !self.hosts_of(ours).and([eligible]).and(roomy).is_empty()
        };
        (self.kinds(one)).any(|ours| self.kinds(other).any(|theirs| share_a_node(ours, theirs)))
    }

    /// Whether the job's reservation was given beyond the depth, or would be if it got one now.
    pub(super) fn is_extra(&mut self, id: JobId, is_beyond: bool) -> bool {
        let waiting = self.jobs.get_mut(&id).and_then(|job| job.waiting.as_mut());
        waiting.is_some_and(|waiting| {
            if waiting.reservation.is_none() {
                waiting.is_extra = is_beyond;
            }
            waiting.is_extra
        })
    }

    /// The displaced jobs that get a turn, however far down the line they are.
    pub(super) fn displaced_to_serve(&self) -> Vec<Rank> {
        match self.depth == 0 || self.backfill == Backfill::Fcfs {
            true => Vec::new(),
            false => self.backlog.displaced(MOST_DISPLACED),
        }
    }

    /// Where all jobs are meant to reserve, one queue's must not leave another with nothing.
    fn serves_every_queue(&self, walk: &Walk) -> bool {
        self.depth >= CONSERVATIVE_DEPTH as usize && walk.is_shared()
    }

    pub(super) fn looks_beyond(&self, beyond: &mut Beyond, walk: &Walk) -> bool {
        if self.depth == 0 || matches!(self.backfill, Backfill::Fcfs | Backfill::SmallFirst) {
            return false;
        }
        for id in beyond.served.drain(..) {
            self.reach(id).for_each(|node| {
                beyond.reached.set(node, true);
            });
        }
        beyond.looks += 1;
        beyond.looks <= MOST_LOOKS
            && (beyond.reached.len() < self.fleet.node_count() || self.serves_every_queue(walk))
    }

    /// Whether the job is barred from every node that a reserved job could use, or is a gang that
    /// could use others too. A single pod that may go anywhere needs no protecting. A job that has
    /// been given a reservation so keeps it.
    pub(super) fn reaches_beyond(&self, rank: Rank, beyond: &Beyond, walk: &Walk) -> bool {
        if self.serves_every_queue(walk) && !walk.has_served(rank.queue) {
            return true;
        }
        let id = rank.job;
        if (self.waiting(id)).is_some_and(|(_, it)| it.is_extra && it.reservation.is_some()) {
            return true;
        }
        let is_new = |node| !beyond.reached.contains(node);
        match self.waiting(id).map(|(_, waiting)| waiting.ask.minimum) {
            Some(1) => self.reach(id).next().is_some() && self.reach(id).all(is_new),
            _ => self.reach(id).any(is_new),
        }
    }
}
