//! The cluster's history of runs, and what each job is expected to take because of it.

use std::{mem, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;
use sluice_learner::History;
use sluice_model::{Change, Interner, Namespace, RunHistory, State, Time};

use super::jobs::Jobs;
use crate::job::{Expected, Job};

/// The most rows that one review rewrites. The rest wait for the next.
pub(super) const MOST_REVISED: usize = 256;
/// A waiting job's row is rewritten only if its expected runtime has changed by this factor.
const NOTABLE_CHANGE: f64 = 1.5;
/// A running job's is once it has outrun it by this much.
const NOTABLE_OVERRUN: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Learning {
    history: History,
    shared: Interner<Expected>,
    /// False until the term's first commit, whose jobs ended at some unknown time before it.
    is_watching: bool,
    /// Whether runs have been recorded since the changes were taken, and since the last review.
    is_unsaved: bool,
    is_unreviewed: bool,
}

impl Learning {
    fn expect(&mut self, job: &Job, now: Time) -> Option<Arc<Expected>> {
        let expectation = self.expectation(job, now)?;
        Some(self.shared.share(&expectation))
    }

    pub(super) fn expectation(&self, job: &Job, now: Time) -> Option<Expected> {
        let namespace = &job.record.key.namespace;
        let found = (self.history).expect(namespace, job.whole_spec(), job.record.ran(now));
        found.map(Expected::from)
    }

    /// Whether nine in ten runs of like jobs that have lasted as long as this one end within `length`.
    pub(super) fn ends_within(&self, job: &Job, length: Duration, now: Time) -> bool {
        let namespace = &job.record.key.namespace;
        let runtimes = (self.history).runtimes(namespace, job.whole_spec(), job.record.ran(now));
        runtimes.is_some_and(|it| it.quantile(0.9) <= length)
    }

    /// Call for a job that has been settled. Only one whose row is to be written anyway is revised.
    pub(super) fn revise(&mut self, job: &mut Job, now: Time) {
        if !job.journal.transitions.is_empty() && !job.state().is_finished() {
            job.record.status.expected = self.expect(job, now);
        }
    }

    /// Call for a job that has been committed.
    pub(super) fn record(&mut self, job: &Job, now: Time) {
        if let Some(run) = job.journal.stopped.as_ref().filter(|_| self.is_watching) {
            let namespace = &job.record.key.namespace;
            (self.history).record(namespace, &run.spec, run.ran, run.is_complete, now);
            (self.is_unsaved, self.is_unreviewed) = (true, true);
        }
    }

    pub(super) fn begin_watching(&mut self) {
        self.is_watching = true;
    }

    /// For the start of a term.
    pub(super) fn restore(&mut self, stored: Vec<RunHistory>) {
        (stored.into_iter()).for_each(|it| self.history.put(Arc::new(it)));
        self.is_unreviewed = true;
    }

    /// The run histories that have changed since the last call.
    pub(super) fn take_changes(&mut self) -> Vec<Change> {
        match mem::take(&mut self.is_unsaved) {
            true => self.history.take_changes(),
            false => Vec::new(),
        }
    }

    /// Revises the expected runtimes that later runs, or a job's own progress, have outdated.
    pub(super) fn review(&mut self, jobs: &mut Jobs, now: Time) {
        let has_learned = mem::take(&mut self.is_unreviewed);
        let mut of_like_jobs = FxHashMap::default();
        let revised = jobs.revise_all(MOST_REVISED, |open| {
            let (job, old) = (&open.job, open.job.record.status.expected.as_deref());
            let has_outrun =
                |old: &Expected| job.record.ran(now).saturating_sub(old.runtime) > NOTABLE_OVERRUN;
            let new = match (job.state(), old) {
                (State::Running, Some(old)) if has_outrun(old) => self.expect(job, now),
                (State::Running, None) if has_learned => match self.expect(job, now) {
                    None => return false,
                    new => new,
                },
                (state, _) if has_learned && state.is_waiting() => {
                    // Like jobs share one copy of their spec.
                    let alike = (
                        job.record.key.namespace.clone(),
                        Arc::as_ptr(job.whole_spec()),
                    );
                    let new = of_like_jobs
                        .entry(alike)
                        .or_insert_with(|| self.expect(job, now));
                    if !differs_notably(old, new.as_deref()) {
                        return false;
                    }
                    new.clone()
                }
                _ => return false,
            };
            open.job.record.status.expected = new;
            true
        });
        self.is_unreviewed = has_learned && revised == MOST_REVISED;
    }

    /// For a matcher that knows nothing.
    pub(super) fn snapshot(&self, is_wanted: impl Fn(&Namespace) -> bool) -> Vec<Change> {
        let wanted = self
            .history
            .run_histories()
            .filter(|it| is_wanted(&it.namespace));
        wanted.cloned().map(Change::PutRunHistory).collect()
    }
}

fn differs_notably(old: Option<&Expected>, new: Option<&Expected>) -> bool {
    let (Some(old), Some(new)) = (old, new) else {
        return old.is_some() != new.is_some();
    };
    let (less, more) = (old.runtime.min(new.runtime), old.runtime.max(new.runtime));
    more.as_secs_f64() > NOTABLE_CHANGE * less.as_secs_f64() + 1.0
}
