//! Whether a job has ended, and how.

use sluice_model::{Ending, Phase, Reason, ReasonCode, State, Time, WorkloadKind};

use super::{
    Job, Slot,
    slot::{Outcome, Stage},
};
use crate::joint;

impl Job {
    /// How the job ends, if it does now.
    pub(super) fn result(&self, fault: Option<&Reason>, now: Time) -> Option<(State, Reason)> {
        if self.state().is_finished() {
            return None;
        }
        let ending = match self.kind() {
            _ if self.has_succeeded_before() => Some(Ending::Succeeded),
            _ if let Some(reason) = self.yielding() => self.victim_ending(reason),
            WorkloadKind::Group if self.is_submitted() => self.gang_ending(fault),
            WorkloadKind::Group => self.group_ending(fault),
            WorkloadKind::Pod if self.state() == State::Running => {
                let lost = fault.filter(|_| !self.lost.is_empty());
                (self.seen.ending.clone()).or_else(|| lost.cloned().map(Ending::Failed))
            }
            _ => self.seen.ending.clone(),
        };
        if self.overrides().cancelled
            && !matches!(ending, Some(Ending::Succeeded | Ending::Failed(_)))
        {
            let message = format!("by {}", self.overrides().actor);
            return Some((
                State::Cancelled,
                Reason::new(ReasonCode::Cancelled, message),
            ));
        }
        let (state, code, message) = match ending.or_else(|| {
            self.failed_dependency()
                .or_else(|| self.joint_says(joint::Phase::Failed))
                .map(Ending::Failed)
        }) {
            Some(Ending::Failed(reason)) => return Some((State::Failed, reason)),
            Some(Ending::Succeeded) => (State::Succeeded, ReasonCode::Completed, "it succeeded"),
            // What never left the queue has no outcome that could have been missed.
            Some(Ending::Vanished) if !self.state().is_waiting() => (
                State::Failed,
                ReasonCode::OutcomeUnknown,
                "it was removed before its result was seen",
            ),
            Some(_) => (State::Cancelled, ReasonCode::Deleted, "it was deleted"),
            None => {
                let end = self.limit_end().filter(|&end| end <= now)?;
                let limit = humantime::format_duration(end.since(self.record.status.started_at?));
                let message = format!("it reached its limit of {limit}");
                return Some((State::Failed, Reason::new(ReasonCode::TimeLimit, message)));
            }
        };
        Some((state, Reason::new(code, message)))
    }

    /// A group has no object to say how it ended, so its last pods decide.
    fn group_ending(&self, fault: Option<&Reason>) -> Option<Ending> {
        let any_to_come = self.unslotted().any(|m| m.phase == Phase::Waiting);
        let is_expected =
            self.seen.declared && self.seen.ending.is_none() && self.state() != State::Running;
        if any_to_come || is_expected || self.slots.iter().any(|slot| !slot.is_vacant()) {
            return None;
        }
        let ended = |outcome| self.count_slots(|slot| slot.stage == Stage::Ended(outcome));
        let failed = self.record.status.failed_pods + ended(Outcome::Failed);
        let fault = fault.or_else(|| self.slurm_failure().filter(|_| failed > 0));
        Some(if self.seen.ending == Some(Ending::Succeeded) {
            Ending::Succeeded
        } else if let Some(fault) = fault {
            Ending::Failed(fault.clone())
        } else if failed > 0 {
            let message = format!("{failed} of its pods failed");
            Ending::Failed(Reason::new(ReasonCode::WorkloadFailed, message))
        } else if ended(Outcome::Vanished) > 0 {
            Ending::Vanished
        } else if ended(Outcome::Deleted) > 0 || ended(Outcome::Succeeded) == 0 {
            Ending::Deleted
        } else {
            Ending::Succeeded
        })
    }

    /// Nobody would replace a submitted gang's pod, and the rest cannot be expected to finish without it.
    fn gang_ending(&self, fault: Option<&Reason>) -> Option<Ending> {
        if !self.has_all_objects() {
            return self.seen.ending.clone();
        }
        if let Some(member) = self
            .seen
            .members
            .iter()
            .find(|it| it.phase == Phase::Failed)
        {
            let code = self
                .seen
                .exit_code
                .map(|code| format!(" with exit code {code}"));
            let message = format!("pod {} failed{}", member.pod.name, code.unwrap_or_default());
            let reason = self.slurm_failure().cloned();
            let reason = reason.unwrap_or_else(|| Reason::new(ReasonCode::WorkloadFailed, message));
            return Some(Ending::Failed(reason));
        }
        let is_deleted = |slot: &Slot| {
            slot.is_active()
                && matches!(
                    slot.stage,
                    Stage::Terminating | Stage::Ended(Outcome::Deleted)
                )
        };
        if self.state() == State::Running && self.slots.iter().any(is_deleted) {
            return Some(Ending::Deleted);
        }
        self.group_ending(fault)
    }
}
