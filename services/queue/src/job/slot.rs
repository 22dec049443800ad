//! A slot: one pod's place, which outlives the pod.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::{Attempt, NodeName, Placement, PodRef, RoleId, SlurmId, Time};

use super::Job;

/// A slot as the database holds it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub serial: u32,
    pub slot: u32,
    pub attempt: Attempt,
    pub role: RoleId,
    pub node: NodeName,
    pub numa_nodes: sluice_model::NumaSet,
    /// The latest pod to be given the slot, even if it has ended.
    pub pod: Option<PodRef>,
    pub slurm: Option<OnSlurm>,
    pub draining: bool,
    pub preempted_by: Option<Arc<str>>,
    /// The longest that its pod may take to stop, because a guarantee is being reclaimed.
    pub most_grace: Option<std::time::Duration>,
    pub assigned_at: Time,
    pub released_at: Option<Time>,
}

/// Where a slot's latest pod is in Slurm.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OnSlurm {
    pub launch: Arc<str>,
    pub id: Option<SlurmId>,
    /// Known once Slurm has started it.
    pub node: Option<NodeName>,
}

/// How far a slot's pod has come. It is read from reports, and never stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Empty,
    /// The controller has been told to bind the pod here, and may do so at any moment.
    Offered,
    Pinned,
    Bound,
    Terminating,
    Ended(Outcome),
    /// The slot is no use to its pod, or to a successor.
    Spoiled(Spoilage),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Succeeded,
    Failed,
    Deleted,
    Vanished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Spoilage {
    /// The node's kubelet refused the pod.
    Rejected,
    /// Somebody bound the pod to another node.
    BoundElsewhere,
    /// The pod asks for something other than what was planned.
    Reshaped,
}

#[derive(Debug)]
pub(crate) struct Slot {
    pub(crate) assignment: Assignment,
    pub(super) changed: bool,
    pub(super) stage: Stage,
    /// Whether the pod has an owner that may replace it.
    pub(super) owned: bool,
    /// It is empty, and other schedulers' pods need its room.
    pub(super) has_lost_its_room: bool,
    /// When whatever the slot now waits for runs out: a successor, a binding or a node's return.
    pub(super) patience: Option<Time>,
}

impl Slot {
    pub(super) fn stored(assignment: Assignment) -> Self {
        let stage = match assignment.pod {
            Some(_) => Stage::Ended(Outcome::Vanished),
            None => Stage::Empty,
        };
        Self {
            assignment,
            changed: false,
            stage,
            owned: false,
            has_lost_its_room: false,
            patience: None,
        }
    }

    pub(super) fn placement(&self) -> Placement {
        Placement {
            role: self.assignment.role,
            node: self.assignment.node.clone(),
            numa_nodes: self.assignment.numa_nodes,
        }
    }

    pub(super) fn enter(&mut self, stage: Stage) {
        if self.stage != stage {
            self.stage = stage;
            self.patience = None;
        }
    }

    /// Starts waiting if it is not already, and says whether the wait is over.
    pub(super) fn outwaited(&mut self, wait: std::time::Duration, now: Time) -> bool {
        *self.patience.get_or_insert(now + wait) <= now
    }

    pub(super) fn set_role(&mut self, role: RoleId) {
        self.changed |= self.assignment.role != role;
        self.assignment.role = role;
    }

    pub(super) fn set_draining(&mut self, draining: bool) {
        self.changed |= self.assignment.draining != draining;
        self.assignment.draining = draining;
    }

    pub(super) fn is_active(&self) -> bool {
        !self.assignment.draining
    }

    pub(super) fn is_vacant(&self) -> bool {
        matches!(self.stage, Stage::Empty | Stage::Ended(_))
    }

    /// Whether it has a pod that is on its node, or is meant to be and is not leaving.
    pub(super) fn is_filled(&self) -> bool {
        matches!(self.stage, Stage::Offered | Stage::Pinned | Stage::Bound)
    }

    /// Whether its pod is bound or pinned to its node, and has not begun to leave.
    pub(super) fn has_landed(&self) -> bool {
        matches!(self.stage, Stage::Pinned | Stage::Bound)
    }

    /// Whether its pod can no longer be sent anywhere else.
    pub(super) fn is_tied(&self) -> bool {
        matches!(
            self.stage,
            Stage::Pinned | Stage::Bound | Stage::Terminating
        )
    }

    /// Whether it is in a launch that Slurm has not started.
    pub(super) fn awaits_slurm(&self) -> bool {
        (self.assignment.slurm.as_ref()).is_some_and(|slurm| slurm.node.is_none())
    }

    /// Whether its pod is bound, and its launch is yet to be submitted.
    pub(super) fn is_ready_for_slurm(&self) -> bool {
        let is_unsubmitted = (self.assignment.slurm.as_ref()).is_some_and(|it| it.id.is_none());
        self.stage == Stage::Bound && is_unsubmitted
    }

    pub(super) fn has_started(&self) -> bool {
        !self.awaits_slurm()
            && matches!(
                self.stage,
                Stage::Bound | Stage::Ended(Outcome::Succeeded | Outcome::Failed)
            )
    }
}

impl Job {
    /// Opens a slot for each placement, under the lowest numbers that are free.
    pub(super) fn open_slots(&mut self, placements: Vec<Placement>, now: Time) -> &mut [Slot] {
        let first = self.slots.len();
        self.slots.reserve_exact(placements.len());
        let taken: FxHashSet<u32> = self.slots.iter().map(|s| s.assignment.slot).collect();
        let numbers = (0..).filter(|number| !taken.contains(number));
        for (
            Placement {
                role,
                node,
                numa_nodes,
            },
            slot,
        ) in placements.into_iter().zip(numbers)
        {
            let assignment = Assignment {
                serial: self.record.serials,
                slot,
                attempt: self.record.status.attempt,
                role,
                node,
                numa_nodes,
                pod: None,
                slurm: None,
                draining: false,
                preempted_by: None,
                most_grace: None,
                assigned_at: now,
                released_at: None,
            };
            self.record.serials += 1;
            self.slots.push(Slot {
                changed: true,
                ..Slot::stored(assignment)
            });
        }
        &mut self.slots[first..]
    }

    /// The one place where a slot is freed.
    pub(super) fn release(&mut self, now: Time, mut is_done: impl FnMut(&mut Slot) -> bool) {
        for slot in self.slots.extract_if(.., |slot| is_done(slot)) {
            if slot.is_active() && slot.stage == Stage::Ended(Outcome::Failed) {
                self.record.status.failed_pods += 1;
            }
            self.journal.released.push(Assignment {
                released_at: Some(now),
                ..slot.assignment
            });
        }
    }

    pub(super) fn count_slots(&self, counts: impl Fn(&Slot) -> bool) -> u32 {
        let count = self.slots.iter().filter(|slot| counts(slot)).count();
        u32::try_from(count).unwrap_or(u32::MAX)
    }

    pub(super) fn held_by_role(&self, counts: impl Fn(&Slot) -> bool) -> FxHashMap<RoleId, u32> {
        let mut held = FxHashMap::default();
        for slot in self.slots.iter().filter(|slot| counts(slot)) {
            *held.entry(slot.assignment.role).or_default() += 1;
        }
        held
    }

    /// For each role that wants more slots than those that count, how many more.
    pub(super) fn shortfall(&self, counts: impl Fn(&Slot) -> bool) -> Vec<(RoleId, u32)> {
        let held = self.held_by_role(|slot| slot.is_active() && counts(slot));
        let roles = self.record.spec.roles.iter();
        roles
            .map(|role| {
                let held = held.get(&role.id).copied().unwrap_or(0);
                (role.id, role.count.saturating_sub(held))
            })
            .filter(|&(_, more)| more > 0)
            .collect()
    }
}
