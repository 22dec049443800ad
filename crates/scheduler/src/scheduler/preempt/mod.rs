//! Preemption: which waiting jobs get to try it, and in what order.
//!
//! `victims` says what a job may take, `choose` finds the cheapest set that makes room, and
//! `nomination` keeps that room until the victims have left. `departures` knows when they should
//! have, and `reclaim` bounds how long borrowers can keep a guarantee's owner waiting.

mod budgets;
mod choose;
mod departures;
mod nomination;
mod obstacles;
mod reclaim;
mod victims;

use std::{cmp::Reverse, collections::BTreeSet, time::Duration};

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::{JobId, Preemption, Start, Time};

use super::{Scheduler, quota::Precedence};
use crate::{
    Settings,
    backlog::{Epoch, Prospect, Rank},
    graph::{When, Window},
    place::Search,
    tenants::QueueId,
};
use budgets::Budgets;
use departures::Departures;
pub(super) use departures::PATIENCE;
pub(super) use nomination::Nomination;
use reclaim::Clocks;

/// After this many failures in a pass, a class that failed within `PAUSE` is not tried again.
const EAGER_FAILURES: usize = 8;
const PAUSE: Duration = Duration::from_secs(5);
/// Each try may look at every running job, so a pass makes no more than this.
const MOST_TRIES: usize = 128;
const NEXT_PASS: Duration = Duration::from_millis(1);

/// A pass's searches for victims, shared between the queues that bid in it.
#[derive(Default)]
struct Tries {
    made: usize,
    failed: usize,
    /// How many each has made, and whether one of them failed.
    by_queue: FxHashMap<QueueId, (usize, bool)>,
}

impl Tries {
    fn of(&self, queue: QueueId) -> (usize, bool) {
        self.by_queue.get(&queue).copied().unwrap_or_default()
    }

    fn are_spent(&self, queue: QueueId) -> bool {
        self.made == MOST_TRIES || self.of(queue).0 * self.by_queue.len() >= MOST_TRIES
    }

    /// Whether a class that has just failed may try again. Other queues' failures count against
    /// it only once half of the tries are gone.
    fn are_eager(&self, queue: QueueId) -> bool {
        self.failed < EAGER_FAILURES || (!self.of(queue).1 && self.made < MOST_TRIES / 2)
    }

    fn count(&mut self, queue: QueueId, has_failed: bool) {
        let own = self.by_queue.entry(queue).or_default();
        *own = (own.0 + 1, own.1 || has_failed);
        self.made += 1;
        self.failed += usize::from(has_failed);
    }
}

/// All that preemption remembers from one pass to the next.
#[derive(Debug, Default)]
pub(super) struct Preemptor {
    pub(super) is_on: bool,
    minimum_runtime: Duration,
    pub(super) budgets: Budgets,
    /// The running jobs, by priority.
    pub(super) exposed: BTreeSet<(i32, JobId)>,
    pub(super) departures: Departures,
    pub(super) clocks: Clocks,
    /// The jobs that room is kept for, oldest promise first.
    nominations: Vec<JobId>,
    /// Advances when a job that found no victims might, though no room has changed.
    pub(super) chances: Epoch,
    /// As this pass began, some queue with jobs waiting may have been below its guarantee.
    pub(super) may_be_owed: bool,
    retry_at: Option<Time>,
    /// When a victim next falls due, or comes to count as stuck.
    review_at: Option<Time>,
    pub(super) preemptions: Vec<Preemption>,
}

impl Preemptor {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            is_on: settings.preemption,
            minimum_runtime: settings.minimum_runtime,
            clocks: Clocks::new(settings.reclaim_timeout),
            ..Self::default()
        }
    }

    pub(super) fn holds_for(&self, id: JobId) -> bool {
        self.nominations.contains(&id)
    }

    pub(super) fn wake_at(&self) -> Option<Time> {
        self.retry_at.into_iter().chain(self.review_at).min()
    }

    /// Whether the time has come for another look, which is then not asked for again.
    pub(super) fn wakes(&mut self, now: Time) -> bool {
        let mut is_due = false;
        for time in [&mut self.retry_at, &mut self.review_at] {
            is_due |= time.take_if(|at| *at <= now).is_some();
        }
        is_due
    }

    fn retry_by(&mut self, time: Time) {
        self.retry_at = Some(self.retry_at.map_or(time, |old| old.min(time)));
    }
}

/// A job that may try to preempt, as its place in the order of those tries.
type Bidder = (Precedence, u64, Rank);

/// Whether a round of preemption calls for another pass in the same plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NextPass {
    None,
    /// Somebody might preempt if more jobs start.
    AfterStarts,
    /// Room was kept for a job without any victim, so it may be free already.
    Now,
}

impl Scheduler {
    /// Lets each job that cannot start look for victims. Those in `starts` are not taken.
    pub(super) fn sweep(&mut self, starts: &[Start]) -> NextPass {
        let mut heads = self.possible_bidders();
        self.stop_idle_clocks(&heads);
        if self.preemptor.clocks.is_new {
            let owners = heads.iter().map(|rank| rank.job);
            let owners = owners.filter(|&id| self.guarantor(id).is_some()).collect();
            self.preemptor.clocks.inherited = owners;
        }
        heads.retain(|rank| !self.breaks.is_done(rank.queue));
        let mut next_pass = match heads.is_empty() {
            true => return NextPass::None,
            false => NextPass::AfterStarts,
        };
        let is_stuck = |&rank: &Rank| !self.has_failed(rank.job) && !self.could_start(rank.job);
        let stuck = heads.into_iter().filter(is_stuck);
        let mut bidders: BTreeSet<_> = stuck.filter_map(|rank| self.bidder(rank)).collect();
        bidders.retain(|bidder| self.prospect(bidder.2.job) != Prospect::Unsatisfiable);
        if bidders.is_empty() {
            return next_pass;
        }
        let spared: FxHashSet<_> = starts.iter().map(|start| start.job).collect();
        let mut gone = self.take_leaving();
        let mut tries = Tries {
            by_queue: (bidders.iter().map(|bidder| (bidder.2.queue, (0, false)))).collect(),
            ..Tries::default()
        };
        while let Some((_, _, Rank { job: id, queue, .. })) = bidders.pop_first() {
            let Some(class) = self.waiting(id).map(|(_, waiting)| waiting.class) else {
                continue;
            };
            let failed = self.backlog.findings(class).cannot_preempt;
            let rested = failed.map(|(.., at)| at + PAUSE);
            if let Some(rested) = rested.filter(|&at| !tries.are_eager(queue) && at > self.now) {
                self.preemptor.retry_by(rested);
                continue;
            }
            if tries.are_spent(queue) {
                self.preemptor.retry_by(self.now + NEXT_PASS);
                continue;
            }
            self.mind_labels(id);
            let has_victims = self.preempt_for(id, &spared, &mut gone);
            tries.count(queue, has_victims.is_none());
            if has_victims == Some(false) {
                next_pass = NextPass::Now;
            } else if let Some((_, waiting)) = self.waiting(id).filter(|_| has_victims.is_none()) {
                let failure = Some((self.room, self.preemptor.chances, self.now));
                (self.backlog).note(waiting.class, |found| found.cannot_preempt = failure);
            }
            let next = self
                .backlog
                .rank_of_head(class)
                .filter(|next| next.job != id);
            bidders.extend(next.and_then(|rank| self.bidder(rank)));
        }
        self.bring_back(gone);
        next_pass
    }

    /// A queue's clock runs only while a job waits within its guarantee.
    fn stop_idle_clocks(&mut self, heads: &[Rank]) {
        if self.preemptor.clocks.is_empty() {
            return;
        }
        let bidding = heads.iter().filter_map(|rank| self.guarantor(rank.job));
        let nominations = self.preemptor.nominations.iter();
        let kept = nominations.filter_map(|id| self.jobs.get(id)?.nomination()?.guarantor);
        let owed = bidding.chain(kept).collect();
        self.preemptor.clocks.keep_only(&owed);
    }

    /// The heads that outrank something that runs, or are within a guarantee.
    fn possible_bidders(&self) -> Vec<Rank> {
        let Preemptor { is_on, exposed, .. } = &self.preemptor;
        let is_any_kept = !self.unmanaged_pods.placeholders.is_empty()
            || self.min_resources.holders().next().is_some();
        let lowest = exposed.first().map(|&(priority, _)| priority);
        let Some(lowest) = lowest
            .or(is_any_kept.then_some(i32::MAX))
            .filter(|_| *is_on)
        else {
            return Vec::new();
        };
        // A `minResources` may be all that is left of its queue's guarantee.
        let owed_min_resources = self.min_resources.holders().filter_map(|id| {
            let (job, waiting) = self.waiting(id)?;
            let may_bid =
                !job.demand.spec.preemption.never_preempts && waiting.nomination.is_none();
            self.guarantor(id).filter(|_| may_bid)?;
            self.backlog.rank_of_head(waiting.class)
        });
        let mut heads = Vec::from_iter(owed_min_resources);
        if !self.preemptor.may_be_owed && self.backlog.top_priority() <= Some(lowest) {
            return heads;
        }
        for queue in self.backlog.tenants() {
            let is_owed = self.tenants.has_headroom(queue);
            let next = |last: &Rank| self.backlog.next_in_line(queue, Some(*last));
            let line = std::iter::successors(self.backlog.next_in_line(queue, None), next);
            let outranks = |rank: &Rank| rank.priority < Reverse(lowest);
            heads.extend(
                line.take_while(|rank| is_owed || outranks(rank))
                    .filter(|rank| {
                        self.waiting(rank.job).is_some_and(|(job, waiting)| {
                            !job.demand.spec.preemption.never_preempts
                                && waiting.nomination.is_none()
                                && (outranks(rank) || self.guarantor(rank.job).is_some())
                        })
                    }),
            );
        }
        heads
    }

    fn bidder(&self, rank: Rank) -> Option<Bidder> {
        let share = self.tenants.share(&self.fleet, rank.queue, 0.0);
        Some((self.precedence_of(rank.job)?, share.to_bits(), rank))
    }

    fn has_failed(&self, id: JobId) -> bool {
        let failure =
            (self.waiting(id)).and_then(|w| self.backlog.findings(w.1.class).cannot_preempt);
        failure.is_some_and(|(room, chances, _)| {
            (room, chances) == (self.room, self.preemptor.chances)
        })
    }

    fn could_start(&self, id: JobId) -> bool {
        self.waiting(id).is_some_and(|(job, waiting)| {
            let end = self.latest_end(job);
            let search = Search::new(&self.fleet, &waiting.ask, When::During(Window::until(end)));
            self.backfill != crate::Backfill::Fcfs
                && job.reservation().is_none()
                && !self.is_known_not_to_start(id)
                && search.within(&self.caps(id, end)).fits()
                && (self.kept_from(id, end).is_none() || self.guarantor(id).is_none())
        })
    }
}
