//! A job as a victim.

use std::sync::Arc;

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
        matches!(self.state(), State::Assumed | State::Running)
            && self.record.status.attempt == victim.attempt
            && !terms.protected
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
        if self.can_restart() || self.state() == State::Assumed {
            self.go_back(State::Pending, preempted(preemptor), now);
        } else {
            let status = &mut self.record.status;
            (status.reason, status.admitted_at) = (Some(preempted(preemptor)), None);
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

    pub(super) fn disruption(&self, timing: &Timing) -> Option<Disruption> {
        let bound = self.slots.iter().filter(|slot| slot.stage == Stage::Bound);
        let (pods, preemptors): (Vec<_>, Vec<_>) = bound
            .filter_map(|slot| {
                let by = slot.assignment.preempted_by.as_ref()?;
                Some((slot.assignment.pod.clone()?, by))
            })
            .unzip();
        Some(Disruption {
            most_grace: None,
            reason: preempted(preemptors.first()?),
            pods,
            grace: timing.preemption_grace,
        })
    }
}
