//! What a job's attempts teach about runtimes, and what is expected of its own.

use std::{sync::Arc, time::Duration};

use sluice_learner::Expectation;
use sluice_model::{JobSpec, Lifetime, Reason, ReasonCode, State, Time};

use super::Job;

/// An attempt that has stopped.
#[derive(Debug)]
pub(crate) struct Stopped {
    /// As it was placed. A spec's counts fall as its pods finish.
    pub(crate) spec: Arc<JobSpec>,
    pub(crate) ran: Duration,
    /// If not, the job needed longer than `ran`.
    pub(crate) is_complete: bool,
}

/// How long a job is likely to run.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Expected {
    pub runtime: Duration,
    /// As in "like 14 earlier runs of nightly-etl, 38 to 52 min".
    pub basis: String,
}

impl From<Expectation> for Expected {
    fn from(expectation: Expectation) -> Self {
        Self {
            runtime: expectation.likely,
            basis: expectation.to_string().replace(char::is_control, " "),
        }
    }
}

impl Job {
    /// Call before each step. Work that was found running has no `placed_as`, since its start is unknown.
    pub(super) fn note_run(&mut self, to: State, reason: Option<&Reason>, now: Time) {
        if matches!(to, State::Assumed | State::Running) {
            return;
        }
        let status = &self.record.status;
        // A very short pod may have succeeded before it is seen to run.
        let began = (status.started_at).or(status.assumed_at.filter(|_| to == State::Succeeded));
        let Some((spec, began)) = self.placed_as.take().zip(began) else {
            return;
        };
        let ended_by_itself = reason.is_some_and(|it| {
            use ReasonCode::{Completed, OutOfMemory, TimeLimit, WorkloadFailed};
            matches!(
                it.code,
                Completed | OutOfMemory | TimeLimit | WorkloadFailed
            )
        });
        // A later run may have had only the rest of the work to do.
        let is_first_run = self.waiting_since == Some(self.record.submitted_at);
        self.journal.stopped = Some(Box::new(Stopped {
            spec,
            ran: now.since(began),
            is_complete: to.is_finished() && ended_by_itself && is_first_run,
        }));
    }

    /// Whether all that keeps it out of line is the jobs that it comes after.
    pub(crate) fn waits_for_dependencies(&self) -> bool {
        let reason = self.record.status.reason.as_ref();
        self.state() == State::New && reason.is_some_and(|it| it.code == ReasonCode::Dependency)
    }

    /// The spec to compare with those of earlier runs.
    pub(crate) fn whole_spec(&self) -> &Arc<JobSpec> {
        self.placed_as.as_ref().unwrap_or(&self.record.spec)
    }

    /// How long its present attempt has run.
    pub(crate) fn ran(&self, now: Time) -> Duration {
        (self.record.status.started_at).map_or(Duration::ZERO, |start| now.since(start))
    }

    /// How much longer it should run, by its similarity keys or else by its limit.
    pub(crate) fn time_left(&self, now: Time) -> Option<Duration> {
        let length = match (&self.record.status.expected, self.record.spec.lifetime) {
            (Some(expected), _) => expected.runtime,
            (None, Lifetime::Limited(limit)) => limit,
            (None, _) => return None,
        };
        Some(length.saturating_sub(self.ran(now)))
    }
}
