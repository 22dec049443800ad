//! A slot: one pod's place, which outlives the pod.

use std::{sync::Arc, time::Duration};

use sluice_model::{
    Attempt, JobSpec, Member, NodeName, NumaSet, Phase, Placement, PodRef, Reason, ReasonCode,
    RoleId, SlurmId, State, Time,
};

use super::{cause::Setback, world::World};

/// A slot as the database holds it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    /// Unique among all the assignments that its job has ever had.
    pub serial: u32,
    /// Unique among those that its job has now.
    pub slot: u32,
    pub attempt: Attempt,
    pub role: RoleId,
    pub node: NodeName,
    pub numa_nodes: NumaSet,
    /// The latest pod to be given the slot, even if it has ended.
    pub pod: Option<PodRef>,
    pub slurm: Option<OnSlurm>,
    /// It takes no further pod, and is freed once this one has gone.
    pub draining: bool,
    pub preempted_by: Option<Arc<str>>,
    /// The longest that its pod may take to stop, because a guarantee is being reclaimed.
    pub most_grace: Option<Duration>,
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
pub(super) enum Occupancy {
    Empty,
    /// The controller has been told to bind the pod here, and may do so at any moment.
    Offered,
    Pinned,
    Bound,
    Terminating,
    Ended(Outcome),
    /// The slot is no use to its pod, or to a successor.
    Unusable(Defect),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Succeeded,
    Failed,
    Deleted,
    Vanished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Defect {
    /// The node's kubelet refused the pod.
    Rejected,
    /// Somebody bound the pod to another node.
    BoundElsewhere,
    /// The pod asks for something other than what was planned.
    Reshaped,
}

/// Whether a pod of `role` can use the room of a slot that was planned for another.
pub(super) fn will_do(spec: &JobSpec, planned: RoleId, role: RoleId) -> bool {
    let roles = || spec.role(planned).zip(spec.role(role));
    planned == role || roles().is_some_and(|(planned, it)| it.shape.fits_room_for(&planned.shape))
}

/// Only its job's `Slots` can change one.
#[derive(Debug)]
pub(crate) struct Slot {
    pub(crate) assignment: Assignment,
    /// Whether the assignment has changed since the last commit.
    pub(super) changed: bool,
    pub(super) occupancy: Occupancy,
    /// Whether the pod has an owner that may replace it.
    pub(super) owned: bool,
    /// It is empty, and other schedulers' pods need its room.
    pub(super) has_lost_its_room: bool,
    /// When whatever the slot now waits for runs out: a successor, a binding or a node's return.
    pub(super) deadline: Option<Time>,
}

impl Slot {
    pub(super) fn stored(assignment: Assignment) -> Self {
        let occupancy = match assignment.pod {
            Some(_) => Occupancy::Ended(Outcome::Vanished),
            None => Occupancy::Empty,
        };
        Self {
            assignment,
            changed: false,
            occupancy,
            owned: false,
            has_lost_its_room: false,
            deadline: None,
        }
    }

    pub(super) fn placement(&self) -> Placement {
        Placement {
            role: self.assignment.role,
            node: self.assignment.node.clone(),
            numa_nodes: self.assignment.numa_nodes,
        }
    }

    pub(super) fn enter(&mut self, occupancy: Occupancy) {
        if self.occupancy != occupancy {
            self.occupancy = occupancy;
            self.deadline = None;
        }
    }

    /// Starts waiting if it is not already, and says whether the wait is over.
    pub(super) fn has_waited(&mut self, wait: Duration, now: Time) -> bool {
        *self.deadline.get_or_insert(now + wait) <= now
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

    pub(super) fn is_preempted(&self) -> bool {
        self.assignment.preempted_by.is_some()
    }

    pub(super) fn is_vacant(&self) -> bool {
        matches!(self.occupancy, Occupancy::Empty | Occupancy::Ended(_))
    }

    /// Whether another pod may be given it. While a gang is starting, a pod that has already ended
    /// still counts towards its minimum, and so keeps its slot.
    pub(super) fn is_reusable(&self, state: State) -> bool {
        self.is_active() && self.is_vacant() && (state == State::Running || !self.has_started())
    }

    /// Whether it has a pod that is on its node, or is meant to be and is not leaving.
    pub(super) fn is_filled(&self) -> bool {
        self.occupancy == Occupancy::Offered || self.has_landed()
    }

    /// Whether its pod is bound or pinned to its node, and has not begun to leave.
    pub(super) fn has_landed(&self) -> bool {
        matches!(self.occupancy, Occupancy::Pinned | Occupancy::Bound)
    }

    /// Whether its pod can no longer be sent anywhere else.
    pub(super) fn is_tied(&self) -> bool {
        self.occupancy == Occupancy::Terminating || self.has_landed()
    }

    /// Whether its pod is being deleted, or has been.
    pub(super) fn is_deleted(&self) -> bool {
        matches!(
            self.occupancy,
            Occupancy::Terminating | Occupancy::Ended(Outcome::Deleted)
        )
    }

    /// Whether it is in a launch that Slurm has not started.
    pub(super) fn awaits_slurm(&self) -> bool {
        (self.assignment.slurm.as_ref()).is_some_and(|slurm| slurm.node.is_none())
    }

    /// Whether its pod is bound, and its launch is yet to be submitted.
    pub(super) fn is_ready_for_slurm(&self) -> bool {
        let is_unsubmitted = (self.assignment.slurm.as_ref()).is_some_and(|it| it.id.is_none());
        self.occupancy == Occupancy::Bound && is_unsubmitted
    }

    pub(super) fn has_started(&self) -> bool {
        !self.awaits_slurm()
            && matches!(
                self.occupancy,
                Occupancy::Bound | Occupancy::Ended(Outcome::Succeeded | Outcome::Failed)
            )
    }

    /// What its occupancy becomes, given what is reported of its pod.
    pub(super) fn occupancy_by(&self, member: Option<&Member>, spec: &JobSpec) -> Occupancy {
        let Some(member) = member else {
            return match self.occupancy {
                Occupancy::Ended(_) | Occupancy::Unusable(_) => self.occupancy,
                _ => Occupancy::Ended(Outcome::Deleted),
            };
        };
        match &member.phase {
            Phase::Pinned(node) | Phase::Bound(node) | Phase::Terminating(node)
                if *node != self.assignment.node =>
            {
                Occupancy::Unusable(Defect::BoundElsewhere)
            }
            Phase::Waiting if !will_do(spec, self.assignment.role, member.role) => {
                Occupancy::Unusable(Defect::Reshaped)
            }
            Phase::Waiting => Occupancy::Offered,
            Phase::Pinned(_) => Occupancy::Pinned,
            Phase::Bound(_) => Occupancy::Bound,
            Phase::Terminating(_) => Occupancy::Terminating,
            // A kubelet gives a deleted pod a last phase, which says nothing of its work.
            Phase::Succeeded | Phase::Failed if self.is_deleted() => {
                Occupancy::Ended(Outcome::Deleted)
            }
            Phase::Succeeded => Occupancy::Ended(Outcome::Succeeded),
            Phase::Failed => Occupancy::Ended(Outcome::Failed),
            Phase::Rejected => Occupancy::Unusable(Defect::Rejected),
        }
    }

    /// Why it is of no more use. Absent while it is sound.
    pub(super) fn fault(&mut self, spec: &JobSpec, world: World) -> Option<Setback> {
        let name = self.assignment.node.clone();
        let node = world.nodes.get(&name);
        let lost = |what: &str| Some(Setback::node_lost(&name, what));
        match self.occupancy {
            Occupancy::Unusable(Defect::Rejected) => lost("refused to run its pod"),
            Occupancy::Unusable(Defect::BoundElsewhere) => lost("was not where its pod went"),
            Occupancy::Unusable(Defect::Reshaped) => Some(Setback::Reshaped(Reason::new(
                ReasonCode::ShapeChanged,
                "a pod's needs changed before it was bound",
            ))),
            // Kubernetes decides when an unready node's pods must go, by their tolerations.
            Occupancy::Bound | Occupancy::Terminating => {
                let what = match node {
                    // Slurm runs it on whatever becomes of the virtual node, which the controller makes again.
                    None if self.occupancy == Occupancy::Bound
                        && self.assignment.slurm.is_some() =>
                    {
                        return None;
                    }
                    None => "was removed",
                    Some(node) if !node.ready && self.is_deleted() => "is not ready",
                    Some(_) => {
                        self.deadline = None;
                        return None;
                    }
                };
                let is_gone = self.has_waited(world.timing.lost_node_grace, world.now);
                is_gone.then(|| lost(what))?
            }
            _ if !self.is_active() => None,
            Occupancy::Ended(Outcome::Succeeded | Outcome::Failed) if spec.pods() == 0 => None,
            _ => {
                let Some(node) = node else {
                    return lost("was removed");
                };
                if let Some(refusal) = node.refuses(&spec.role(self.assignment.role)?.shape) {
                    return lost(&format!("is now {refusal}"));
                }
                if self.has_lost_its_room {
                    return lost("no longer has room for its pod");
                }
                let is_stalled = self.occupancy == Occupancy::Pinned
                    && self.has_waited(world.timing.pin_timeout, world.now);
                is_stalled.then(|| {
                    let message =
                        format!("the default scheduler did not bind a pod pinned to {name}");
                    Setback::Failed(Reason::new(ReasonCode::StartTimeout, message))
                })
            }
        }
    }
}
