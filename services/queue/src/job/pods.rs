//! Keeps slots true to their pods and their nodes.

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::{
    JobSpec, Member, NodeName, Phase, Placement, PodUid, Reason, ReasonCode, RoleId, State,
    WorkloadKind,
};

use super::{
    Job, Nodes, Slot, World,
    record::PodEnd,
    slot::{Outcome, Spoilage, Stage},
};

/// The node whose room a pod takes. A dead node will never confirm that a pod has left it.
pub(super) fn occupied_node<'a>(member: &'a Member, nodes: &Nodes) -> Option<&'a NodeName> {
    match &member.phase {
        Phase::Pinned(node) | Phase::Bound(node) => Some(node),
        Phase::Terminating(node) => nodes.get(node)?.ready.then_some(node),
        _ => None,
    }
}

/// Whether a pod has neither ended nor begun to leave.
pub(crate) fn is_live(member: &Member) -> bool {
    matches!(
        member.phase,
        Phase::Waiting | Phase::Pinned(_) | Phase::Bound(_)
    )
}

/// Whether a pod of `role` can use the room of a slot that was planned for another.
pub(super) fn will_do(spec: &JobSpec, planned: RoleId, role: RoleId) -> bool {
    let roles = || spec.role(planned).zip(spec.role(role));
    planned == role || roles().is_some_and(|(planned, it)| it.shape.fits_room_for(&planned.shape))
}

fn has_grown(spec: &JobSpec, was: RoleId, is: RoleId) -> bool {
    let roles = || spec.role(was).zip(spec.role(is));
    was != is
        && roles().is_some_and(|(was, is)| {
            let mut amounts = is.shape.request.iter();
            amounts.any(|(name, amount)| amount > was.shape.request.get(name.as_str()))
        })
}

fn stage_of(slot: &Slot, member: Option<&Member>, spec: &JobSpec) -> Stage {
    let Some(member) = member else {
        return match slot.stage {
            Stage::Ended(_) | Stage::Spoiled(_) => slot.stage,
            _ => Stage::Ended(Outcome::Deleted),
        };
    };
    let was_deleted = matches!(
        slot.stage,
        Stage::Terminating | Stage::Ended(Outcome::Deleted)
    );
    match &member.phase {
        Phase::Pinned(node) | Phase::Bound(node) | Phase::Terminating(node)
            if *node != slot.assignment.node =>
        {
            Stage::Spoiled(Spoilage::BoundElsewhere)
        }
        Phase::Waiting if !will_do(spec, slot.assignment.role, member.role) => {
            Stage::Spoiled(Spoilage::Reshaped)
        }
        Phase::Waiting => Stage::Offered,
        Phase::Pinned(_) => Stage::Pinned,
        Phase::Bound(_) => Stage::Bound,
        Phase::Terminating(_) => Stage::Terminating,
        // A kubelet gives a deleted pod a last phase, which says nothing of its work.
        Phase::Succeeded | Phase::Failed if was_deleted => Stage::Ended(Outcome::Deleted),
        Phase::Succeeded => Stage::Ended(Outcome::Succeeded),
        Phase::Failed => Stage::Ended(Outcome::Failed),
        Phase::Rejected => Stage::Spoiled(Spoilage::Rejected),
    }
}

pub(super) fn node_lost(node: &NodeName, what: impl std::fmt::Display) -> Option<Reason> {
    Some(Reason::new(
        ReasonCode::NodeLost,
        format!("node {node} {what}"),
    ))
}

/// Why a slot is of no more use. Absent while it is sound.
fn fault(slot: &mut Slot, spec: &JobSpec, world: World) -> Option<Reason> {
    let name = slot.assignment.node.clone();
    let node = world.nodes.get(&name);
    match slot.stage {
        Stage::Spoiled(Spoilage::Rejected) => node_lost(&name, "refused to run its pod"),
        Stage::Spoiled(Spoilage::BoundElsewhere) => node_lost(&name, "was not where its pod went"),
        Stage::Spoiled(Spoilage::Reshaped) => Some(Reason::new(
            ReasonCode::ShapeChanged,
            "a pod's needs changed before it was bound",
        )),
        // Kubernetes decides when an unready node's pods must go, by their tolerations.
        Stage::Bound | Stage::Terminating => {
            let what = match node {
                // Slurm runs it on whatever becomes of the virtual node, which the controller makes again.
                None if slot.stage == Stage::Bound && slot.assignment.slurm.is_some() => {
                    return None;
                }
                None => "was removed",
                Some(node) if !node.ready && slot.stage == Stage::Terminating => "is not ready",
                Some(_) => {
                    slot.patience = None;
                    return None;
                }
            };
            let gone = slot.outwaited(world.timing.lost_node_grace, world.now);
            gone.then(|| node_lost(&name, what))?
        }
        _ if !slot.is_active() => None,
        Stage::Ended(Outcome::Succeeded | Outcome::Failed) if spec.pods() == 0 => None,
        _ => {
            let Some(node) = node else {
                return node_lost(&name, "was removed");
            };
            if let Some(refusal) = node.refuses(&spec.role(slot.assignment.role)?.shape) {
                return node_lost(&name, format_args!("is now {refusal}"));
            }
            if slot.has_lost_its_room {
                return node_lost(&name, "no longer has room for its pod");
            }
            let stalled =
                slot.stage == Stage::Pinned && slot.outwaited(world.timing.pin_timeout, world.now);
            stalled.then(|| {
                let message = format!("the default scheduler did not bind a pod pinned to {name}");
                Reason::new(ReasonCode::StartTimeout, message)
            })
        }
    }
}

impl Job {
    pub(super) fn follow_pods(&mut self) {
        if self.slots.is_empty() && self.lost.is_empty() {
            return;
        }
        let members = self.seen.members.iter();
        let members: FxHashMap<&PodUid, &Member> = members.map(|m| (&m.pod.uid, m)).collect();
        let (spec, mut ends) = (&self.record.spec, Vec::new());
        for slot in &mut self.slots {
            let Some(pod) = &slot.assignment.pod else {
                continue;
            };
            let member = members.get(&pod.uid).copied();
            let (before, stage) = (slot.stage, stage_of(slot, member, spec));
            slot.enter(stage);
            let succeeded = stage == Stage::Ended(Outcome::Succeeded);
            let failed = matches!(
                stage,
                Stage::Ended(Outcome::Failed) | Stage::Spoiled(Spoilage::Rejected)
            );
            // Slurm picks the real nodes, so there is no avoiding one.
            if (succeeded || failed)
                && stage != before
                && slot.is_active()
                && slot.assignment.slurm.is_none()
            {
                let node = slot.assignment.node.clone();
                ends.push(PodEnd { node, succeeded });
            }
            if let Some(member) = member {
                slot.owned = member.owned;
                slot.follow_slurm(member);
                self.journal.has_grown |=
                    stage == Stage::Bound && has_grown(spec, slot.assignment.role, member.role);
                if slot.is_filled() || slot.is_tied() {
                    slot.set_role(member.role);
                }
            }
        }
        let is_bound = |member: &&Member| matches!(member.phase, Phase::Bound(_));
        self.lost
            .retain(|pod| members.get(&pod.uid).is_some_and(is_bound));
        self.note_pod_ends(ends);
    }

    /// Frees the slots that are of no more use, and says why the first was not.
    pub(super) fn drop_faulty_slots(&mut self, world: World) -> Option<Reason> {
        let spec = self.record.spec.clone();
        let mut first = None;
        let (mut lost, mut irreplaceable, mut displaced) = (Vec::new(), 0, 0);
        let is_job = self.kind() == WorkloadKind::Job;
        self.release(world.now, |slot| {
            let Some(reason) = fault(slot, &spec, world) else {
                return false;
            };
            if slot.is_active() {
                // A Job may want another pod after one that succeeded, but a group does not.
                let is_done = !is_job && slot.stage == Stage::Ended(Outcome::Succeeded);
                displaced += u32::from(reason.code == ReasonCode::NodeLost && !is_done);
                first.get_or_insert(reason);
            }
            match slot.stage {
                // The pod may yet be bound here, so the room is kept until it cannot be.
                Stage::Offered | Stage::Pinned => {
                    slot.set_draining(true);
                    return false;
                }
                Stage::Bound => {
                    lost.extend(slot.assignment.pod.clone());
                    irreplaceable += u32::from(slot.is_active() && !slot.owned);
                }
                _ => {}
            }
            true
        });
        self.lost.extend(lost);
        self.record.status.failed_pods += irreplaceable;
        self.record.status.displaced += displaced;
        first
    }

    /// Pods that have neither a slot nor been written off.
    pub(super) fn unslotted(&self) -> impl Iterator<Item = &Member> {
        let slotted = self.slots.iter().filter_map(|s| s.assignment.pod.as_ref());
        let known: FxHashSet<_> = slotted.chain(&self.lost).map(|pod| &pod.uid).collect();
        let members = self.seen.members.iter();
        members.filter(move |member| !known.contains(&member.pod.uid))
    }

    /// Gives a slot to each pod found on a node without one, so that it is counted there: a pod
    /// that somebody else bound, or that the database has forgotten.
    pub(super) fn adopt_strays(&mut self, world: World) {
        let (placements, strays): (Vec<_>, Vec<_>) = self
            .unslotted()
            .filter_map(|member| {
                let node = occupied_node(member, world.nodes)?.clone();
                let role = member.role;
                Some((
                    Placement {
                        numa_nodes: Default::default(),
                        role,
                        node,
                    },
                    member.clone(),
                ))
            })
            .unzip();
        if strays.is_empty() {
            return;
        }
        let stopping = self.is_stopping();
        let mut serials = Vec::new();
        for (slot, stray) in self
            .open_slots(placements, world.now)
            .iter_mut()
            .zip(strays)
        {
            slot.assignment.draining = stopping || matches!(stray.phase, Phase::Terminating(_));
            slot.assignment.pod = Some(stray.pod);
            serials.push(slot.assignment.serial);
        }
        self.launch(&serials, world);
        self.follow_pods();
        if self.record.status.pool.is_none() || self.state().is_waiting() {
            let mut nodes = self
                .slots
                .iter()
                .filter_map(|s| world.nodes.get(&s.assignment.node));
            if let Some(node) = nodes.next() {
                self.enter_pool(node.pool.clone());
            }
        }
        if self.state().is_waiting() && self.slots.iter().any(Slot::is_active) {
            self.run_as_found(world);
        }
    }

    /// Has the pods that pass the test deleted, and runs on without them. Returns whether there were any.
    pub(crate) fn expel(&mut self, test: impl Fn(&PodUid) -> bool) -> bool {
        let mut any = false;
        for slot in self.slots.iter_mut().filter(|slot| slot.is_active()) {
            if slot
                .assignment
                .pod
                .as_ref()
                .is_some_and(|pod| test(&pod.uid))
            {
                slot.set_draining(true);
                any = true;
            }
        }
        any
    }

    pub(super) fn run_as_found(&mut self, world: World) {
        let reason = Reason::new(ReasonCode::Adopted, "its pods were found already bound");
        self.step(State::Running, Some(reason), world.now);
        self.record.status.reason = None;
    }
}
