//! What becomes of a slot with no pod in it: it is filled, kept for a successor, or freed.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use sluice_model::{Phase, PodRef, Role, RoleId, State, Suspension, WorkloadKind};

use super::{
    Job, Slot, World,
    pods::will_do,
    slot::{Outcome, Stage},
};

/// Uses up one of a role's count, if any is left.
pub(super) fn take(counts: &mut FxHashMap<RoleId, u32>, role: RoleId) -> bool {
    let left = counts.get_mut(&role).filter(|left| **left > 0);
    left.map(|left| *left -= 1).is_some()
}

impl Job {
    /// While a gang is starting, a pod that has already ended still counts towards its minimum.
    pub(super) fn is_reusable(state: State, slot: &Slot) -> bool {
        slot.is_active() && slot.is_vacant() && (state == State::Running || !slot.has_started())
    }

    /// Keeps the vacant slots that the workload can use, and frees the rest.
    pub(super) fn trim_vacancies(&mut self, world: World) {
        let state = self.state();
        if !self.slots.iter().any(|slot| Self::is_reusable(state, slot)) {
            return;
        }
        let spec = self.record.spec.clone();
        let mut unmet: FxHashMap<_, _> = self.shortfall(Slot::is_filled).into_iter().collect();

        // A successor should take the place of a pod that failed, not of one that is done.
        let slots = self.slots.iter_mut();
        let mut vacant: Vec<_> = slots.filter(|s| Self::is_reusable(state, s)).collect();
        vacant.sort_by_key(|slot| slot.stage == Stage::Ended(Outcome::Succeeded));
        vacant.retain_mut(|slot| {
            let kept = take(&mut unmet, slot.assignment.role);
            slot.patience = slot.patience.filter(|_| !kept);
            !kept
        });
        // A role may differ a little from what was planned, as pods do from their template. Equals
        // are paired first, or a small pod could take the room of a large one.
        for is_for_equals in [true, false] {
            vacant.retain_mut(|slot| {
                let node = world.nodes.get(&slot.assignment.node);
                let is_accepted =
                    |role: &Role| node.is_some_and(|node| node.refuses(&role.shape).is_none());
                let ours = slot.assignment.role;
                let is_equal = |role: &Role| {
                    (spec.role(ours)).is_some_and(|it| it.shape.request == role.shape.request)
                };
                let heir = spec.roles.iter().find(|role| {
                    unmet.get(&role.id).is_some_and(|&left| left > 0)
                        && (!is_for_equals || is_equal(role))
                        && will_do(&spec, ours, role.id)
                        && is_accepted(role)
                });
                let heir = heir.map(|role| role.id);
                if let Some(role) = heir {
                    take(&mut unmet, role);
                    slot.set_role(role);
                    slot.patience = None;
                }
                heir.is_none()
            });
        }
        // A Job says how many pods it wants. A group's owner does not, so it is given a while.
        let is_running_group =
            self.record.key.kind == WorkloadKind::Group && state == State::Running;
        vacant.retain_mut(|slot| {
            let may_be_replaced = slot.owned
                && matches!(slot.stage, Stage::Ended(Outcome::Failed | Outcome::Deleted));
            !(is_running_group && may_be_replaced)
                || slot.outwaited(world.timing.replacement_wait, world.now)
        });

        let mut surplus: Vec<u32> = vacant.iter().map(|s| s.assignment.serial).collect();
        surplus.sort_unstable();
        self.release(world.now, |slot| {
            surplus.binary_search(&slot.assignment.serial).is_ok()
        });
    }

    /// Gives waiting pods the vacant slots of their roles. So that no gang is left part-started,
    /// one that is starting gets no offer until its whole minimum can have one. Returns whether it made any.
    pub(super) fn offer_vacancies(&mut self, world: World) -> bool {
        let state = self.state();
        let vacant = self.count_slots(|slot| Self::is_reusable(state, slot));
        if vacant == 0 || self.seen.suspension == Suspension::Suspended {
            return false;
        }
        let mut pods: Vec<_> = self.unslotted().collect();
        pods.retain(|member| member.phase == Phase::Waiting);
        // Indexed pods then take slots in index order, which keeps neighbours close.
        pods.sort_by_key(|member| (member.pod.name.len(), member.pod.name.clone()));
        let mut waiting: FxHashMap<RoleId, VecDeque<PodRef>> = FxHashMap::default();
        for member in pods {
            let line = waiting.entry(member.role).or_default();
            line.push_back(member.pod.clone());
        }

        let ready = self.count_slots(|s| s.is_active() && (s.is_filled() || s.has_started()));
        let missing = if self.is_on_slurm(world) && self.record.key.kind == WorkloadKind::Job {
            // A Slurm job cannot grow, so each wave of pods waits for its last.
            vacant
        } else if state == State::Assumed {
            self.record.spec.minimum.saturating_sub(ready)
        } else {
            0
        };
        let offers: Vec<_> = (self.slots.iter_mut())
            .filter(|slot| Self::is_reusable(state, slot))
            .filter_map(|slot| Some((waiting.get_mut(&slot.assignment.role)?.pop_front()?, slot)))
            .collect();
        if offers.len() < missing as usize {
            return false;
        }
        let mut serials = Vec::new();
        for (pod, slot) in offers {
            slot.assignment.pod = Some(pod);
            slot.changed = true;
            slot.enter(Stage::Offered);
            serials.push(slot.assignment.serial);
        }
        self.launch(&serials, world);
        !serials.is_empty()
    }

    /// Frees draining slots whose pods are gone, or can no longer be bound to them.
    pub(super) fn release_drained(&mut self, world: World) {
        let offers_withdrawn = self.controller_has_caught_up() && !self.state().is_finished();
        self.release(world.now, |slot| {
            !slot.is_active()
                && (slot.is_vacant() || (slot.stage == Stage::Offered && offers_withdrawn))
        });
    }

    /// Whether every bind of an earlier attempt has either been reported or been abandoned.
    pub(super) fn controller_has_caught_up(&self) -> bool {
        self.seen.attempt >= self.record.status.attempt
    }
}
