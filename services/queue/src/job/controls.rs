//! What operators have asked of a job, such as by `sluice hold` or `sluice cancel`.

use std::time::Duration;

use sluice_model::{Attempt, JobSpec, Reason, ReasonCode};

use super::cause::{End, Obstacle, Setback};

/// A job's row of `sluice.overrides`.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// Absent to leave that to `sluice.dev/hold`.
    pub held: Option<bool>,
    pub priority: Option<i32>,
    pub time_limit: Option<Duration>,
    /// The attempt that is to go back.
    pub requeue: Option<Attempt>,
    pub cancelled: bool,
    /// Who asked last.
    pub actor: String,
}

/// Boxed, since few jobs have any.
#[derive(Debug, Default)]
pub(super) struct Controls(Option<Box<Overrides>>);

impl Controls {
    pub(super) fn set(&mut self, overrides: Overrides) {
        self.0 = Some(Box::new(overrides));
    }

    pub(super) fn priority(&self) -> Option<i32> {
        self.0.as_ref()?.priority
    }

    pub(super) fn time_limit(&self) -> Option<Duration> {
        self.0.as_ref()?.time_limit
    }

    /// Whether the job no longer starts in turn with those that were submitted like it.
    pub(super) fn change_its_turn(&self) -> bool {
        (self.0.as_ref()).is_some_and(|it| it.held == Some(true) || it.priority.is_some())
    }

    pub(super) fn hold(&self, spec: &JobSpec) -> Option<Obstacle> {
        let message = match self.0.as_ref().and_then(|it| it.held) {
            Some(true) => "it is held: `sluice release` lets it go",
            None if spec.hold => "sluice.dev/hold is true",
            _ => return None,
        };
        Some(Obstacle::Hold(Reason::new(ReasonCode::Held, message)))
    }

    pub(super) fn requeue(&self, attempt: Attempt) -> Option<Setback> {
        let overrides = self.0.as_ref().filter(|it| it.requeue == Some(attempt))?;
        let reason = Reason::new(ReasonCode::Requeued, format!("by {}", overrides.actor));
        Some(Setback::Interrupted(reason))
    }

    pub(super) fn cancellation(&self) -> Option<End> {
        let by = self.0.as_ref().filter(|it| it.cancelled)?.actor.clone();
        Some(End::Cancelled { by })
    }
}
