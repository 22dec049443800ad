//! A job whose record is older than its workload, as after a restore from a backup.

use sluice_model::{Attempt, Phase, State};

use super::{
    pods::Pods,
    slot::{Occupancy, Outcome, Slot},
};

/// What has happened to a job that its record does not know of.
pub(super) enum Missed {
    /// It is stored as running, and has gone back since.
    Suspension,
    /// It is stored as running, and runs in a later attempt.
    Restart,
    /// It is stored as waiting, and has started.
    Start,
    /// It is a group whose pods have all run and ended, so many of them by failing.
    Run { failed: u32 },
}

impl Missed {
    /// `stored` is the attempt that the database has.
    pub(super) fn find(pods: Pods, stored: Attempt) -> Option<Self> {
        // The only sign of a later attempt, once the controller has restarted too.
        let has_only_new_pods = || {
            let has_vanished = |slot: &Slot| slot.occupancy == Occupancy::Ended(Outcome::Vanished);
            pods.slots.iter().all(has_vanished) && pods.any_unknown()
        };
        match pods.record.state() {
            State::Running
                if pods.workload.is_suspended() && pods.slots.iter().all(Slot::is_vacant) =>
            {
                Some(Self::Suspension)
            }
            State::Running => (pods.record.status.attempt > stored || has_only_new_pods())
                .then_some(Self::Restart),
            state if state.is_waiting() && pods.any_unknown() => Some(Self::Start),
            _ => Self::whole_run(pods),
        }
    }

    /// A group's slots tell how it ended, and one that ran unseen has none that do.
    fn whole_run(pods: Pods) -> Option<Self> {
        let (record, members, traits) = (pods.record, pods.workload.members(), pods.traits());
        // A group's name is reused, so older pods may be an earlier job's.
        let are_its_own =
            traits.is_submitted() || pods.workload.created_at() >= record.submitted_at;
        let count = |phase: Phase| members.iter().filter(|it| it.phase == phase).count();
        let (succeeded, failed) = (count(Phase::Succeeded), count(Phase::Failed));
        let has_run = traits.is_group()
            && are_its_own
            && !pods.are_former()
            && pods.slots.iter().all(|slot| slot.assignment.pod.is_none())
            && (1..=members.len()).contains(&(record.status.pods as usize))
            && succeeded + failed == members.len();
        let failed = u32::try_from(failed).unwrap_or(u32::MAX);
        has_run.then_some(Self::Run { failed })
    }
}
