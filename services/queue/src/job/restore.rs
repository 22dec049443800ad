//! A job whose record is older than its workload, as after a restore from a backup.

use sluice_model::{Ending, Phase, Reason, ReasonCode, State, Suspension, Time, WorkloadKind};

use super::{
    Job, Slot,
    slot::{Outcome, Stage},
};

impl Job {
    /// Call with a term's first report. Drops whatever in the record would stop the pods that run
    /// now, or place others on room that it has lost.
    pub(crate) fn catch_up(&mut self, now: Time) {
        let Some(stored) = self.journal.stored.as_ref().map(|it| it.attempt) else {
            return;
        };
        // Remade pods have given their attempt already, by their attempt token.
        if !self.is_remade() {
            let status = &mut self.record.status;
            status.attempt = status.attempt.max(self.seen.attempt);
        }
        let has_no_pods = self.slots.iter().all(Slot::is_vacant);
        match self.state() {
            State::Running if self.seen.suspension == Suspension::Suspended && has_no_pods => {
                let reason = Reason::new(ReasonCode::Requeued, "its Job was found suspended");
                self.go_back(State::Pending, reason, now);
            }
            // Its time limit must not count from an earlier attempt's start.
            State::Running if self.record.status.attempt > stored || self.has_only_new_pods() => {
                self.record.status.started_at = Some(now);
            }
            state if state.is_waiting() && self.has_unknown_pods() => {
                self.release(now, |slot| slot.is_vacant());
            }
            State::Running => {}
            _ => self.note_unseen_run(),
        }
    }

    fn has_unknown_pods(&self) -> bool {
        !self.has_former_pods() && (self.unslotted()).any(|it| matches!(it.phase, Phase::Bound(_)))
    }

    /// The only sign of a later attempt, once the controller has restarted too.
    fn has_only_new_pods(&self) -> bool {
        let has_vanished = |slot: &Slot| slot.stage == Stage::Ended(Outcome::Vanished);
        self.slots.iter().all(has_vanished) && self.has_unknown_pods()
    }

    /// Whether it is stored as waiting, though it has pods that only Sluice can have started.
    pub(crate) fn was_let_run(&self) -> bool {
        self.state().is_waiting()
            && (self.is_remade() || self.seen.suspension == Suspension::Resumed)
            && self.has_unknown_pods()
    }

    /// A group's slots tell how it ended, and one that ran unseen has none that do.
    fn note_unseen_run(&mut self) {
        let (members, status) = (&self.seen.members, &self.record.status);
        // A group's name is reused, so older pods may be an earlier job's.
        let are_its_own =
            self.submitted.is_some() || self.seen.created_at >= self.record.submitted_at;
        let count = |phase: Phase| members.iter().filter(|it| it.phase == phase).count();
        let (succeeded, failed) = (count(Phase::Succeeded), count(Phase::Failed));
        let has_run = self.record.key.kind == WorkloadKind::Group
            && are_its_own
            && self.slots.iter().all(|slot| slot.assignment.pod.is_none())
            && (1..=members.len()).contains(&(status.pods as usize))
            && succeeded + failed == members.len();
        match failed {
            _ if !has_run || self.has_former_pods() => {}
            0 => self.seen.ending = Some(Ending::Succeeded),
            _ => self.record.status.failed_pods = u32::try_from(failed).unwrap_or(u32::MAX),
        }
    }
}
