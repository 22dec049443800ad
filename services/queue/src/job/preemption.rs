//! A job as a victim.
//!
//! Who preempts a pod is kept in its slot's assignment. A job that can restart goes back at once.
//! Any other runs on with [`Cause::Preempted`] until a pod is seen to stop.

use sluice_model::{Disruption, Member, Phase, Reason, ReasonCode, State, Victim};

use super::{
    cause::{Cause, End},
    record::Record,
    slot::{Occupancy, Outcome, Slot},
    slots::Slots,
    world::Timing,
};

pub(super) fn preempted(by: &str) -> Reason {
    Reason::new(ReasonCode::Preempted, format!("by {by}"))
}

#[derive(Clone, Copy)]
pub(super) struct Preemptee<'a> {
    pub(super) record: &'a Record,
    pub(super) slots: &'a Slots,
}

impl Preemptee<'_> {
    /// Whether a matcher's choice of this job still holds.
    pub(super) fn can_yield(self, victim: &Victim) -> bool {
        let record = self.record;
        let is_cut_allowed = record.spec.preemption.divisible && record.state() == State::Running;
        (record.is_placed() || record.is_admitted())
            && record.status.attempt == victim.attempt
            && !record.has_cause(Cause::Preempted)
            && (victim.slots.is_empty() || is_cut_allowed)
    }

    /// For a job that has been preempted whole and cannot restart. It succeeds if all its pods do
    /// before any is stopped.
    pub(super) fn end(self, members: &[Member]) -> Option<End> {
        let slot_is_spared = |slot: &Slot| {
            matches!(
                slot.occupancy,
                Occupancy::Bound | Occupancy::Ended(Outcome::Succeeded)
            )
        };
        let pod_is_spared = |pod: &Member| matches!(pod.phase, Phase::Bound(_) | Phase::Succeeded);
        let is_spared = self.slots.written_off().is_empty()
            && self.slots.iter().all(slot_is_spared)
            && members.iter().all(pod_is_spared);
        if is_spared {
            return (self.slots.iter().all(Slot::is_vacant)).then_some(End::Succeeded);
        }
        let told = self.record.status.reason.clone();
        Some(End::Stopped(
            told.unwrap_or_else(|| preempted("another job")),
        ))
    }

    /// The pods to be told that Sluice is stopping them, which spares their owners' retries. Those
    /// are its preempted pods, or all if it `is_deleting_its_pods` in order to queue again.
    pub(super) fn disruption(
        self,
        is_deleting_its_pods: bool,
        timing: &Timing,
    ) -> Option<Disruption> {
        let is_disrupted = |slot: &&Slot| match slot.occupancy {
            Occupancy::Bound => is_deleting_its_pods || slot.is_preempted(),
            Occupancy::Terminating => slot.assignment.most_grace.is_some(),
            _ => false,
        };
        let disrupted = || (self.slots.iter().filter(is_disrupted)).map(|slot| &slot.assignment);
        let pods: Vec<_> = disrupted().filter_map(|it| it.pod.clone()).collect();
        let preemptor = disrupted().find_map(|it| it.preempted_by.as_deref());
        let broken = || {
            let message = "its gang is not whole, so all of it queues again";
            Reason::new(ReasonCode::BrokenGang, message)
        };
        (!pods.is_empty()).then(|| Disruption {
            reason: preemptor.map_or_else(broken, preempted),
            pods,
            grace: timing.preemption_grace.filter(|_| preemptor.is_some()),
            most_grace: disrupted().filter_map(|it| it.most_grace).min(),
        })
    }
}
