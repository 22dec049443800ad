//! A running job that has lost pods: where their successors go, and when a gang gives up on them.

use std::time::Duration;

use rustc_hash::FxHashMap;
use sluice_model::{
    NodeName, Phase, Placement, Reason, ReasonCode, Resources, Retry, Start, State, Time,
    WorkloadKind,
};

use super::{
    Job, Slot, World, is_live,
    record::PodEnd,
    slot::{Outcome, Stage},
};

/// How many of the nodes where its pods have failed a job remembers.
const MOST_AVOIDED: usize = 8;
/// How long a successor waits for the matcher to find it a node other than the one where it failed.
const MOVE_WAIT: Duration = Duration::from_secs(2);

/// Kept in memory only. A new leader learns the failures again from the pods that still exist, and
/// gives a broken gang its time afresh.
#[derive(Debug, Default)]
pub(super) struct Repair {
    /// Oldest first.
    failed_on: Vec<NodeName>,
    /// Until then, no successor is offered a slot that could be moved.
    move_until: Option<Time>,
    below_minimum_since: Option<Time>,
}

impl Job {
    /// Call with the pods that have just ended, in slots that were not being given up.
    pub(super) fn note_pod_ends(&mut self, ends: Vec<PodEnd>) {
        for end in ends.iter().filter(|end| !end.succeeded) {
            let nodes = &mut self.repair.get_or_insert_default().failed_on;
            nodes.retain(|node| *node != end.node);
            nodes.push(end.node.clone());
            nodes.drain(..nodes.len().saturating_sub(MOST_AVOIDED));
        }
        self.journal.pod_ends.extend(ends);
    }

    /// The slots that are kept for the successors of pods that failed in them, once a successor exists.
    /// One that only waits to see whether a successor comes has `patience`.
    fn movable(&self) -> impl Iterator<Item = &Slot> {
        let has_successor = |_: &&Repair| {
            self.state() == State::Running && self.unslotted().any(|it| it.phase == Phase::Waiting)
        };
        let repair = self.repair.as_deref().filter(has_successor);
        repair.into_iter().flat_map(|repair| {
            self.slots.iter().filter(|slot| {
                slot.is_active()
                    && slot.stage == Stage::Ended(Outcome::Failed)
                    && slot.patience.is_none()
                    && repair.failed_on.contains(&slot.assignment.node)
            })
        })
    }

    pub(super) fn retry(&self) -> Option<Box<Retry>> {
        let repair = self.repair.as_ref().filter(|it| !it.failed_on.is_empty())?;

        Some(Box::new(Retry {
            avoid: repair.failed_on.clone(),
            movable: self.movable().map(Slot::placement).collect(),
        }))
    }

    /// Whether successors must wait a moment, for slots on other nodes.
    pub(super) fn awaits_move(&mut self, world: World) -> bool {
        let any_movable = world.nodes.len() > 1 && self.movable().next().is_some();
        self.repair.as_mut().is_some_and(|repair| {
            repair.move_until =
                any_movable.then(|| repair.move_until.unwrap_or(world.now + MOVE_WAIT));
            repair.move_until.is_some_and(|until| world.now < until)
        })
    }

    /// Exchanges movable slots for others, if all of them are still movable.
    pub(super) fn accept_move(&mut self, start: Start, now: Time) -> bool {
        let mut movable: Vec<_> = self.movable().collect();
        let mut take = |(from, to): (&Placement, &Placement)| {
            let at = movable.iter().position(|it| it.placement() == *from);
            let slot = movable.swap_remove(at.filter(|_| from.role == to.role)?);
            Some(slot.assignment.serial)
        };
        let moves = start.vacates.iter().zip(&start.placements);
        let serials: Option<Vec<_>> = moves.map(&mut take).collect();
        let Some(serials) = serials.filter(|_| start.vacates.len() == start.placements.len())
        else {
            return false;
        };
        self.release(now, |slot| {
            let is_moved = serials.contains(&slot.assignment.serial);
            // Its pod is being replaced, so it does not count as one that failed for good.
            slot.assignment.draining |= is_moved;
            is_moved
        });
        self.open_slots(start.placements, now);
        true
    }

    /// What each slot takes of its node.
    pub(crate) fn requests(&self) -> impl Iterator<Item = (&NodeName, &Resources)> {
        let assignments = self.slots.iter().map(|slot| &slot.assignment);
        assignments
            .filter_map(|at| Some((&at.node, &self.record.spec.role(at.role)?.shape.request)))
    }

    /// Gives up the empty slots whose room is no longer there, and counts each off its node's excess.
    pub(crate) fn give_way(&mut self, overfull: &mut FxHashMap<NodeName, Resources>) {
        let (state, spec) = (self.state(), &self.record.spec);
        if overfull.is_empty() || spec.pods() == 0 {
            return;
        }
        for slot in (self.slots.iter_mut()).filter(|slot| Self::is_reusable(state, slot)) {
            let (node, role) = (&slot.assignment.node, slot.assignment.role);
            if let Some((excess, role)) = overfull.get_mut(node).zip(spec.role(role))
                && (excess.iter()).any(|(name, _)| role.shape.request.get(name.as_str()) > 0)
            {
                excess.subtract(&role.shape.request);
                slot.has_lost_its_room = true;
            }
        }
    }

    /// Whether it is a group whose owners would make all its pods again if they were deleted.
    pub(super) fn is_remade_by_owners(&self) -> bool {
        let mut live = self.seen.members.iter().filter(|it| is_live(it));
        self.kind() == WorkloadKind::Group && !self.is_submitted() && live.all(|it| it.owned)
    }

    /// Call for a running job, with whether a successor has just been offered a slot. Returns why
    /// it must go back whole, once it is a gang that has been below its minimum for too long.
    pub(super) fn review_wholeness(&mut self, has_offered: bool, world: World) -> Option<Reason> {
        let (spec, displaced) = (&self.record.spec, self.record.status.displaced);
        let minimum = spec.minimum;
        let filled = self.count_slots(|slot| slot.is_active() && slot.is_filled());
        // A gang that is short only of pods that have finished their work is not broken.
        let to_come = spec.pods().saturating_sub(filled).max(displaced);
        let is_broken = spec.is_gang
            && filled < minimum
            && filled.saturating_add(to_come) >= minimum
            && (self.can_restart() || self.is_remade_by_owners());
        // Nor is one that has all its room, and whose pods simply follow one another quickly.
        let is_turning_over = has_offered && self.count_slots(Slot::is_active) >= minimum;
        if let Some(repair) = self
            .repair
            .as_mut()
            .filter(|_| !is_broken || is_turning_over)
        {
            repair.below_minimum_since = None;
        }
        if !is_broken {
            return None;
        }
        let repair = self.repair.get_or_insert_default();
        let since = *repair.below_minimum_since.get_or_insert(world.now);
        let timeout = world.timing.repair_timeout;
        (since + timeout <= world.now).then(|| {
            repair.below_minimum_since = None;
            let timeout = humantime::format_duration(timeout);
            let message =
                format!("it had only {filled} of the {minimum} pods that it needs for {timeout}");
            Reason::new(ReasonCode::BrokenGang, message)
        })
    }

    pub(super) fn repair_deadlines(&self, world: World) -> [Option<Time>; 2] {
        let repair = self.repair.as_deref();
        let repair = repair.filter(|_| self.state() == State::Running);
        let since = repair.and_then(|it| it.below_minimum_since);
        [
            repair.and_then(|it| it.move_until),
            since.map(|since| since + world.timing.repair_timeout),
        ]
    }

    /// Call on going back. Only where its pods have failed still matters.
    pub(super) fn forget_repairs(&mut self) {
        if let Some(repair) = &mut self.repair {
            (repair.move_until, repair.below_minimum_since) = (None, None);
        }
    }
}
