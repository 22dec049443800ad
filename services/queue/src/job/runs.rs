//! What a job's attempts teach about runtimes.

use std::{sync::Arc, time::Duration};

use sluice_model::{Attempt, JobSpec, State, Time};

use super::{cause::End, record::Record};

/// An attempt that has stopped.
#[derive(Debug)]
pub(crate) struct Stopped {
    /// As it was placed. A spec's counts fall as its pods finish.
    pub(crate) spec: Arc<JobSpec>,
    pub(crate) ran: Duration,
    /// If not, the job needed longer than `ran`.
    pub(crate) is_complete: bool,
}

#[derive(Debug)]
pub(super) struct Runs {
    /// Its spec when its present attempt was placed. Work that was found running has none, since
    /// its start is unknown.
    placed_as: Option<Arc<JobSpec>>,
    /// Since when it has not been running, unless that was before this term.
    waiting_since: Option<Time>,
}

impl Runs {
    pub(super) fn new(record: &Record) -> Self {
        Self {
            placed_as: None,
            waiting_since: Some(record.submitted_at),
        }
    }

    pub(super) fn stored(record: &Record) -> Self {
        let is_first = record.status.attempt == Attempt::FIRST;
        Self {
            placed_as: record.is_placed().then(|| record.spec.clone()),
            waiting_since: is_first.then_some(record.submitted_at),
        }
    }

    pub(super) fn placed_as(&self) -> Option<&Arc<JobSpec>> {
        self.placed_as.as_ref()
    }

    pub(super) fn waiting_since(&self) -> Option<Time> {
        self.waiting_since
    }

    pub(super) fn begin(&mut self, spec: Arc<JobSpec>) {
        self.placed_as = Some(spec);
    }

    /// Call just before the job ends, or with no `end` just before it goes back.
    pub(super) fn stop(
        &mut self,
        record: &Record,
        end: Option<&End>,
        now: Time,
    ) -> Option<Stopped> {
        // A later run may have had only the rest of the work to do.
        let is_first_run = self.waiting_since == Some(record.submitted_at);
        if end.is_none() && record.state() == State::Running {
            self.waiting_since = Some(now);
        }
        // A very short pod may have succeeded before it is seen to run.
        let assumed_at = (record.status.assumed_at).filter(|_| matches!(end, Some(End::Succeeded)));
        let (spec, began) = (self.placed_as.take()).zip(record.status.started_at.or(assumed_at))?;
        Some(Stopped {
            spec,
            ran: now.since(began),
            is_complete: is_first_run && end.is_some_and(End::came_by_itself),
        })
    }
}
