//! A job as a victim.

use std::{sync::Arc, time::Duration};

use sluice_model::{
    Attempt, Disruption, Ending, Member, Phase, Reason, ReasonCode, State, Time, Victim,
};

use super::{
    Job, Slot, Timing,
    slot::{Outcome, Stage},
};

fn preempted(by: &str) -> Reason {
    Reason::new(ReasonCode::Preempted, format!("by {by}"))
}

impl Job {
    /// How its victims' histories name it, if this attempt still wants room.
    pub(crate) fn as_preemptor(&self, attempt: Attempt) -> Option<Arc<str>> {
        let record = &self.record;
        let (namespace, name, id) = (&record.key.namespace, &record.name, record.id);
        (self.wanted().is_some() && record.status.attempt == attempt)
            .then(|| format!("{namespace}/{name} (job {id}, queue {})", record.spec.queue).into())
    }

    pub(crate) fn can_yield(&self, victim: &Victim) -> bool {
        let terms = &self.record.spec.preemption;
        let is_cut_allowed = terms.divisible && self.state() == State::Running;
        (self.has_place() || self.is_admitted())
            && self.record.status.attempt == victim.attempt
            && self.yielding().is_none()
            && (victim.slots.is_empty() || is_cut_allowed)
    }

    pub(crate) fn yield_to(&mut self, preemptor: &Arc<str>, victim: &Victim, now: Time) {
        let mut named = victim.slots.clone();
        // The last slots go first, as a gang's first pods often lead it.
        for slot in self.slots.iter_mut().rev().filter(|slot| slot.is_active()) {
            let at = named.iter().position(|named| *named == slot.placement());
            if at.map(|at| named.swap_remove(at)).is_some() || victim.slots.is_empty() {
                slot.assignment.preempted_by = Some(preemptor.clone());
                slot.set_draining(true);
            }
        }
        if !victim.slots.is_empty() {
            return;
        }
        if self.state().is_waiting() {
            // All that it has is its `minResources`, which it must now queue for again.
            self.record.status.admitted_at = None;
        } else if self.can_restart() || self.state() == State::Assumed {
            self.go_back(State::Pending, preempted(preemptor), now);
        } else {
            let status = &mut self.record.status;
            status.set_reason(Some(preempted(preemptor)));
            status.admitted_at = None;
        }
    }

    /// Gives those of its pods that are on their way out no more than this long to stop.
    pub(crate) fn hurry(&mut self, preemptor: &Arc<str>, most_grace: Duration) {
        let is_leaving = |slot: &&mut Slot| {
            slot.stage == Stage::Terminating || (!slot.is_active() && !slot.is_vacant())
        };
        for slot in self.slots.iter_mut().filter(is_leaving) {
            let assignment = &mut slot.assignment;
            if assignment.most_grace.is_none_or(|old| most_grace < old) {
                assignment.most_grace = Some(most_grace);
                assignment
                    .preempted_by
                    .get_or_insert_with(|| preemptor.clone());
                slot.changed = true;
            }
        }
    }

    /// Why it must stop, if it cannot restart and has been preempted whole. It is running until a
    /// pod is seen to stop, since they may all succeed before the controller reaches them.
    pub(super) fn yielding(&self) -> Option<&Reason> {
        let reason = self.record.status.reason.as_ref();
        reason.filter(|it| self.state() == State::Running && it.code == ReasonCode::Preempted)
    }

    pub(super) fn victim_ending(&self, reason: &Reason) -> Option<Ending> {
        let slot_is_spared =
            |slot: &Slot| matches!(slot.stage, Stage::Bound | Stage::Ended(Outcome::Succeeded));
        let pod_is_spared = |pod: &Member| matches!(pod.phase, Phase::Bound(_) | Phase::Succeeded);
        let is_spared = self.lost.is_empty()
            && self.slots.iter().all(slot_is_spared)
            && self.seen.members.iter().all(pod_is_spared);
        match is_spared {
            true => (self.slots.iter().all(Slot::is_vacant)).then_some(Ending::Succeeded),
            false => Some(Ending::Failed(reason.clone())),
        }
    }

    /// The pods to be told that Sluice is stopping them, which spares their owners' retries.
    pub(super) fn disruption(&self, timing: &Timing) -> Option<Disruption> {
        let is_going_back = self.is_deleting_its_pods();
        let is_disrupted = |slot: &&Slot| match slot.stage {
            Stage::Bound => is_going_back || slot.assignment.preempted_by.is_some(),
            Stage::Terminating => slot.assignment.most_grace.is_some(),
            _ => false,
        };
        let disrupted = || {
            self.slots
                .iter()
                .filter(is_disrupted)
                .map(|slot| &slot.assignment)
        };
        let pods: Vec<_> = disrupted().filter_map(|it| it.pod.clone()).collect();
        let preemptor = disrupted().find_map(|it| it.preempted_by.as_deref());
        (!pods.is_empty()).then(|| Disruption {
            reason: preemptor.map_or_else(
                || {
                    Reason::new(
                        ReasonCode::BrokenGang,
                        "its gang is not whole, so all of it queues again",
                    )
                },
                preempted,
            ),
            pods,
            grace: timing.preemption_grace.filter(|_| preemptor.is_some()),
            most_grace: disrupted().filter_map(|it| it.most_grace).min(),
        })
    }
}
