//! What becomes of a slot with no pod in it: it is filled, kept for a successor, or freed.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use sluice_model::{Member, NodeName, Phase, PodRef, Resources, Role, RoleId, State};

use super::{RoleCounts, Slots, Spent};
use crate::job::{
    launches,
    record::Record,
    slot::{Occupancy, Outcome, Slot, will_do},
    traits::{PodMaker, Traits},
    world::World,
};

impl Slots {
    /// Keeps the vacant slots that the workload can use, and returns the rest.
    pub(in crate::job) fn trim(&mut self, record: &Record, traits: Traits, world: World) -> Spent {
        let (state, spec) = (record.state(), &record.spec);
        if !self.iter().any(|slot| slot.is_reusable(state)) {
            return Spent::default();
        }
        let mut unmet = RoleCounts::from_iter(self.shortfall(spec, Slot::is_filled));

        // A successor should take the place of a pod that failed, not of one that is done.
        let mut vacant = Vec::from_iter(self.held.iter_mut().filter(|it| it.is_reusable(state)));
        vacant.sort_by_key(|slot| slot.occupancy == Occupancy::Ended(Outcome::Succeeded));
        vacant.retain_mut(|slot| {
            let kept = unmet.take(slot.assignment.role);
            slot.deadline = slot.deadline.filter(|_| !kept);
            !kept
        });
        // A role may differ a little from what was planned, as pods do from their template. Equals
        // are paired first, or a small pod could take the room of a large one.
        for is_for_equals in [true, false] {
            vacant.retain_mut(|slot| {
                let node = world.nodes.get(&slot.assignment.node);
                let is_accepted =
                    |role: &Role| node.is_some_and(|node| node.refuses(&role.shape).is_none());
                let planned = slot.assignment.role;
                let is_equal = |role: &Role| {
                    (spec.role(planned)).is_some_and(|it| it.shape.request == role.shape.request)
                };
                let taker = spec.roles.iter().find(|role| {
                    unmet.get(role.id) > 0
                        && (!is_for_equals || is_equal(role))
                        && will_do(spec, planned, role.id)
                        && is_accepted(role)
                });
                if let Some(role) = taker {
                    unmet.take(role.id);
                    slot.set_role(role.id);
                    slot.deadline = None;
                }
                taker.is_none()
            });
        }
        // A Job says how many pods it wants. A group's owner does not, so it is given a while.
        let is_running_group = traits.is_group() && state == State::Running;
        vacant.retain_mut(|slot| {
            let may_be_replaced = slot.owned
                && matches!(
                    slot.occupancy,
                    Occupancy::Ended(Outcome::Failed | Outcome::Deleted)
                );
            !(is_running_group && may_be_replaced)
                || slot.has_waited(world.timing.replacement_wait, world.now)
        });
        vacant.iter().map(|slot| &**slot).collect()
    }

    /// Gives waiting pods the vacant slots of their roles. So that no gang is left part-started,
    /// one that is starting gets no offer until its whole minimum can have one. Returns whether it made any.
    pub(in crate::job) fn offer(
        &mut self,
        record: &Record,
        members: &[Member],
        traits: Traits,
        world: World,
    ) -> bool {
        let state = record.state();
        let vacant = self.count(|slot| slot.is_reusable(state));
        if vacant == 0 {
            return false;
        }
        let mut pods: Vec<_> = self.unslotted(members).collect();
        pods.retain(|member| member.phase == Phase::Waiting);
        // Indexed pods then take slots in index order, which keeps neighbours close.
        pods.sort_by_key(|member| (member.pod.name.len(), &member.pod.name));
        let mut waiting: FxHashMap<RoleId, VecDeque<PodRef>> = FxHashMap::default();
        for member in pods {
            let of_role = waiting.entry(member.role).or_default();
            of_role.push_back(member.pod.clone());
        }

        let ready = self.count(|it| it.is_active() && (it.is_filled() || it.has_started()));
        let missing =
            if launches::is_on_slurm(record, world) && traits.pod_maker() == PodMaker::Workload {
                // A Slurm job cannot grow, so each wave of pods waits for its last.
                vacant
            } else if state == State::Assumed {
                record.spec.minimum.saturating_sub(ready)
            } else {
                0
            };
        let offers: Vec<_> = (self.held.iter_mut())
            .filter(|slot| slot.is_reusable(state))
            .filter_map(|slot| Some((waiting.get_mut(&slot.assignment.role)?.pop_front()?, slot)))
            .collect();
        if offers.len() < missing as usize {
            return false;
        }
        let mut serials = Vec::new();
        for (pod, slot) in offers {
            slot.assignment.pod = Some(pod);
            slot.changed = true;
            slot.enter(Occupancy::Offered);
            serials.push(slot.assignment.serial);
        }
        launches::launch(record, &mut self.held, &serials, world);
        !serials.is_empty()
    }

    /// Gives up the vacant slots whose room is no longer there, and counts each off its node's excess.
    pub(in crate::job) fn give_way(
        &mut self,
        record: &Record,
        excesses: &mut FxHashMap<NodeName, Resources>,
    ) {
        if excesses.is_empty() || record.spec.pods() == 0 {
            return;
        }
        for slot in (self.held.iter_mut()).filter(|slot| slot.is_reusable(record.state())) {
            let (node, role) = (&slot.assignment.node, slot.assignment.role);
            if let Some((excess, role)) = excesses.get_mut(node).zip(record.spec.role(role))
                && (excess.iter()).any(|(name, _)| role.shape.request.get(name.as_str()) > 0)
            {
                excess.subtract(&role.shape.request);
                slot.has_lost_its_room = true;
            }
        }
    }
}
