//! Preemption: which waiting jobs get to try it, and in what order.
//!
//! `victims` says what a job may take, `choose` finds the cheapest set that makes room, and
//! `vacancy` keeps that room until the victims have left.

mod budgets;
mod choose;
mod vacancy;
mod victims;

use std::{cmp::Reverse, collections::BTreeSet, time::Duration};

use rustc_hash::FxHashSet;
use sluice_model::{JobId, Start, Takeover, Time};

use super::{Scheduler, quota::Precedence};
use crate::{
    Settings,
    backlog::{Epoch, Prospect, Rank},
    graph::{When, Window},
    place::Search,
};
use budgets::Budgets;
pub(super) use vacancy::Vacancy;

/// After this many failures in a pass, a class that failed within `PAUSE` is not tried again.
const EAGER_FAILURES: usize = 8;
const PAUSE: Duration = Duration::from_secs(5);
/// Each try may look at every running job, so a pass makes no more than this.
const MOST_TRIES: usize = 128;
const NEXT_PASS: Duration = Duration::from_millis(1);

#[derive(Debug, Default)]
pub(super) struct Preemptor {
    is_on: bool,
    minimum_runtime: Duration,
    pub(super) budgets: Budgets,
    /// The running jobs that are not protected for good, by priority.
    pub(super) exposed: BTreeSet<(i32, JobId)>,
    /// The running jobs with slots that are leaving.
    pub(super) leaving: BTreeSet<JobId>,
    /// The jobs that room is kept for, oldest promise first.
    vacancies: Vec<JobId>,
    /// Advances when a job that found no victims might, though no room has changed.
    pub(super) chances: Epoch,
    /// As this pass began, some queue with jobs waiting may have been below its guarantee.
    pub(super) may_be_owed: bool,
    pub(super) retry_at: Option<Time>,
    pub(super) takeovers: Vec<Takeover>,
}

impl Preemptor {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            is_on: settings.preemption,
            minimum_runtime: settings.minimum_runtime,
            ..Self::default()
        }
    }

    pub(super) fn holds_for(&self, id: JobId) -> bool {
        self.vacancies.contains(&id)
    }

    fn retry_by(&mut self, time: Time) {
        self.retry_at = Some(self.retry_at.map_or(time, |old| old.min(time)));
    }
}

/// A place in the order of tries.
type Bidder = (Precedence, u64, Rank);

/// What a sweep leaves for another pass of the same plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sequel {
    None,
    /// Somebody might preempt if more jobs start.
    AfterStarts,
    /// Room was kept for a job without any victim, so it may be free already.
    Now,
}

impl Scheduler {
    /// Lets each job that cannot start look for victims. Those in `starts` are not taken.
    pub(super) fn sweep(&mut self, starts: &[Start]) -> Sequel {
        let heads = self.possible_bidders();
        let mut sequel = match heads.is_empty() {
            true => return Sequel::None,
            false => Sequel::AfterStarts,
        };
        let is_stuck = |&rank: &Rank| !self.has_failed(rank.job) && !self.could_start(rank.job);
        let stuck = heads.into_iter().filter(is_stuck);
        let mut bidders: BTreeSet<_> = stuck.filter_map(|rank| self.bidder(rank)).collect();
        bidders.retain(|bidder| self.prospect(bidder.2.job) != Prospect::Unsatisfiable);
        if bidders.is_empty() {
            return sequel;
        }
        let spared: FxHashSet<_> = starts.iter().map(|start| start.job).collect();
        let mut gone = self.take_leaving();
        let (mut tries, mut failures) = (0, 0);
        while let Some((_, _, Rank { job: id, .. })) = bidders.pop_first() {
            let Some(class) = self.waiting(id).map(|(_, waiting)| waiting.class) else {
                continue;
            };
            let failed = self.backlog.findings(class).cannot_preempt;
            let rested = failed.map(|(.., at)| at + PAUSE);
            if let Some(rested) = rested.filter(|&at| failures >= EAGER_FAILURES && at > self.now) {
                self.preemptor.retry_by(rested);
                continue;
            }
            if tries == MOST_TRIES {
                self.preemptor.retry_by(self.now + NEXT_PASS);
                break;
            }
            tries += 1;
            self.mind_labels(id);
            if let Some(taken) = self.preempt_for(id, &spared) {
                if taken.is_empty() {
                    sequel = Sequel::Now;
                }
                gone.extend(taken);
            } else if let Some((_, waiting)) = self.waiting(id) {
                failures += 1;
                let failure = Some((self.room, self.preemptor.chances, self.now));
                (self.backlog).note(waiting.class, |found| found.cannot_preempt = failure);
            }
            let next = self
                .backlog
                .rank_of_head(class)
                .filter(|next| next.job != id);
            bidders.extend(next.and_then(|rank| self.bidder(rank)));
        }
        gone.into_iter().for_each(|taken| self.put_down(taken));
        sequel
    }

    /// The heads that outrank something that runs, or are within a guarantee.
    fn possible_bidders(&self) -> Vec<Rank> {
        let Preemptor { is_on, exposed, .. } = &self.preemptor;
        let Some(&(lowest, _)) = exposed.first().filter(|_| *is_on) else {
            return Vec::new();
        };
        if !self.preemptor.may_be_owed && self.backlog.top_priority() <= Some(lowest) {
            return Vec::new();
        }
        let mut heads = Vec::new();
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
                                && waiting.vacancy.is_none()
                                && (outranks(rank)
                                    || self.tenants.guarantor(&self.fleet, &waiting.ask).is_some())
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
        })
    }
}
