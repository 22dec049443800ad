//! Whether a job has ended, and how.

use sluice_model::{Ending, Measure, Phase, Reason, ReasonCode, State, Time};

use super::{
    after::After,
    cause::{Cause, End, Setback},
    controls::Controls,
    party::Party,
    pods::Pods,
    preemption::Preemptee,
    slot::{Occupancy, Outcome},
    submission::Submission,
};

/// All that can end a job that has not ended yet.
pub(super) struct Endings<'a> {
    pub(super) pods: Pods<'a>,
    /// What was wrong with a slot that it has just lost.
    pub(super) fault: Option<&'a Setback>,
    pub(super) controls: &'a Controls,
    pub(super) after: &'a After,
    pub(super) party: &'a Party,
}

impl Endings<'_> {
    /// How it ends, if it does now. A result that its pods have reached stands, even if it has been
    /// cancelled or has run out of time since.
    pub(super) fn find(&self, now: Time) -> Option<End> {
        let record = self.pods.record;
        match self.by_its_workload() {
            // What never left the queue has no outcome that could have been missed.
            Some(End::Vanished) if record.state().is_waiting() => {
                self.controls.cancellation().or(Some(End::Deleted))
            }
            Some(removal @ (End::Vanished | End::Deleted)) => {
                self.controls.cancellation().or(Some(removal))
            }
            Some(result) => Some(result),
            None => (self.controls.cancellation())
                .or_else(|| self.after.failure(record))
                .or_else(|| self.party.failure(record.state()))
                .or_else(|| self.by_its_limit(now)),
        }
    }

    fn by_its_limit(&self, now: Time) -> Option<End> {
        let end = self.pods.record.limit_end().filter(|&end| end <= now)?;
        let limit = end.since(self.pods.record.status.started_at?);
        let message = format!(
            "it reached its limit of {}",
            humantime::format_duration(limit)
        );
        let reason = Reason::new(ReasonCode::TimeLimit, message);
        Some(End::TimeLimit(reason.with(
            Measure::Limit,
            "seconds",
            limit.as_secs(),
        )))
    }

    fn by_its_workload(&self) -> Option<End> {
        let Pods {
            record,
            slots,
            workload,
            submission,
        } = self.pods;
        let traits = self.pods.traits();
        if submission.is_some_and(Submission::has_succeeded_before) {
            Some(End::Succeeded)
        } else if record.has_cause(Cause::Preempted) {
            Preemptee { record, slots }.end(workload.members())
        } else if traits.is_group() && traits.is_submitted() {
            self.of_submitted_gang()
        } else if traits.is_group() {
            self.of_group()
        } else {
            // Nobody will report the end of a pod that was written off with its node.
            let is_lost = traits.is_lone_pod()
                && record.state() == State::Running
                && !slots.written_off().is_empty();
            self.reported()
                .or_else(|| self.by_fault().filter(|_| is_lost))
        }
    }

    fn reported(&self) -> Option<End> {
        Some(match self.pods.workload.ending()? {
            Ending::Succeeded => End::Succeeded,
            Ending::Failed(reason) => End::reported(reason.clone()),
            Ending::Deleted => End::Deleted,
            Ending::Vanished => End::Vanished,
        })
    }

    fn by_fault(&self) -> Option<End> {
        self.fault.map(|it| End::Stopped(it.clone().into_reason()))
    }

    fn by_slurm(&self) -> Option<End> {
        self.pods.launches().failure().cloned().map(End::reported)
    }

    /// A group has no object to say how it ended, so its last pods decide.
    fn of_group(&self) -> Option<End> {
        let Pods {
            record,
            slots,
            workload,
            ..
        } = self.pods;
        let any_to_come =
            (slots.unslotted(workload.members())).any(|it| it.phase == Phase::Waiting);
        let is_expected = workload.is_declared()
            && workload.ending().is_none()
            && record.state() != State::Running;
        if any_to_come || is_expected || slots.iter().any(|slot| !slot.is_vacant()) {
            return None;
        }
        let ended = |outcome| slots.count(|slot| slot.occupancy == Occupancy::Ended(outcome));
        let failed = record.status.failed_pods + ended(Outcome::Failed);
        Some(if workload.ending() == Some(&Ending::Succeeded) {
            End::Succeeded
        } else if let Some(end) = self.by_fault() {
            end
        } else if failed > 0 {
            self.by_slurm().unwrap_or_else(|| {
                let message = format!("{failed} of its pods failed");
                End::Failed(Reason::new(ReasonCode::WorkloadFailed, message))
            })
        } else if ended(Outcome::Vanished) > 0 {
            End::Vanished
        } else if ended(Outcome::Deleted) > 0 || ended(Outcome::Succeeded) == 0 {
            End::Deleted
        } else {
            End::Succeeded
        })
    }

    /// Nobody would replace a submitted gang's pod, and the rest cannot be expected to finish without it.
    fn of_submitted_gang(&self) -> Option<End> {
        let Pods {
            record,
            slots,
            workload,
            ..
        } = self.pods;
        if !self.pods.are_all_created() {
            return self.reported();
        }
        if let Some(member) = workload
            .members()
            .iter()
            .find(|it| it.phase == Phase::Failed)
        {
            return self.by_slurm().or_else(|| {
                let code = workload
                    .exit_code()
                    .map(|code| format!(" with exit code {code}"));
                let message = format!("pod {} failed{}", member.pod.name, code.unwrap_or_default());
                Some(End::Failed(Reason::new(
                    ReasonCode::WorkloadFailed,
                    message,
                )))
            });
        }
        if record.state() == State::Running
            && slots.iter().any(|it| it.is_active() && it.is_deleted())
        {
            return Some(End::Deleted);
        }
        self.of_group()
    }
}
