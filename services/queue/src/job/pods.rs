//! What a job's pods, set beside its slots, say of it.

use sluice_model::{Phase, QuotaCharge, Suspension};

use super::{
    cause::Setback,
    launches::Launches,
    record::Record,
    slot::{Defect, Occupancy, Outcome, Slot},
    slots::Slots,
    submission::Submission,
    traits::{PodMaker, Traits},
    workload::Workload,
    world::Nodes,
};

#[derive(Clone, Copy)]
pub(super) struct Pods<'a> {
    pub(super) record: &'a Record,
    pub(super) slots: &'a Slots,
    pub(super) workload: &'a Workload,
    pub(super) submission: Option<&'a Submission>,
}

impl<'a> Pods<'a> {
    pub(super) fn traits(self) -> Traits {
        Traits::new(self.record.key.kind, self.submission.is_some())
    }

    pub(super) fn launches(self) -> Launches<'a> {
        Launches {
            record: self.record,
            slots: self.slots,
            members: self.workload.members(),
        }
    }

    /// Whether they were made for an attempt that is over.
    pub(super) fn are_former(self) -> bool {
        (self.submission).is_some_and(|it| it.has_former_pods(&self.record.status))
    }

    /// Whether it is a submitted job, and all the objects of its present attempt have been seen.
    pub(super) fn are_all_created(self) -> bool {
        (self.submission).is_some_and(|it| it.has_all_objects(&self.record.status))
    }

    /// Whether it is a group whose owners would make all its pods again if they were deleted.
    pub(super) fn are_remade_by_owners(self) -> bool {
        let traits = self.traits();
        traits.is_group()
            && traits.pod_maker() == PodMaker::Others
            && self.workload.live().all(|it| it.owned)
    }

    /// Whether no bind of an earlier attempt can still land unseen.
    pub(super) fn are_up_to_date(self) -> bool {
        self.workload.attempt() >= self.record.status.attempt
    }

    /// What they will count for in a ResourceQuota, while they have yet to be created.
    pub(super) fn still_to_create(self) -> Option<&'a QuotaCharge> {
        let charge = self.record.spec.quota_charge.as_deref()?;
        let exist = match self.traits().pod_maker() {
            PodMaker::Others => true,
            PodMaker::Sluice => self.are_all_created(),
            PodMaker::Workload => {
                !self.workload.is_suspended()
                    && self.workload.live().count() >= self.record.spec.minimum as usize
            }
        };
        (!exist).then_some(charge)
    }

    /// Why a job whose pods Sluice makes must start again elsewhere, through no fault of its own.
    pub(super) fn displacement(self, nodes: &Nodes) -> Option<Setback> {
        if self.traits().pod_maker() != PodMaker::Sluice {
            return None;
        }
        let what = |slot: &Slot| match (slot.occupancy, nodes.get(&slot.assignment.node)) {
            (Occupancy::Unusable(Defect::Rejected), _) => Some("refused to run its pod"),
            // Kubernetes fails the pods of a removed node, though none of their containers has exited.
            (Occupancy::Ended(Outcome::Failed), None)
                if self.workload.exit_code().is_none() && slot.assignment.slurm.is_none() =>
            {
                Some("was removed")
            }
            (_, node) if slot.is_deleted() => match node {
                None => Some("was removed"),
                Some(node) if !node.ready => Some("is not ready"),
                Some(node) => node.cordoned.then_some("was drained"),
            },
            _ => None,
        };
        let mut slots = self.slots.iter().filter(|slot| slot.is_active());
        slots.find_map(|slot| Some(Setback::node_lost(&slot.assignment.node, what(slot)?)))
    }

    /// Whether any of this attempt's is bound, and has no slot.
    pub(super) fn any_unknown(self) -> bool {
        let mut unslotted = self.slots.unslotted(self.workload.members());
        !self.are_former() && unslotted.any(|it| matches!(it.phase, Phase::Bound(_)))
    }

    /// Whether the job is stored as waiting, though it has pods that only Sluice can have started.
    pub(super) fn were_let_run(self) -> bool {
        self.record.state().is_waiting()
            && (self.traits().pod_maker() == PodMaker::Sluice
                || self.workload.suspension() == Suspension::Resumed)
            && self.any_unknown()
    }

    /// Whether those that are on nodes are on their way out, because the job has ended or is going back.
    pub(super) fn are_stopping(self) -> bool {
        let state = self.record.state();
        let is_going_back = state.is_waiting()
            && (self.workload.is_suspended() || self.slots.iter().any(|slot| !slot.is_active()));
        is_going_back || self.are_former() || state.is_finished()
    }
}
