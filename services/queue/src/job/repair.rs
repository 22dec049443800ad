//! A running job that has lost pods: where their successors go, and when a gang gives up on them.

use std::time::Duration;

use sluice_model::{
    Measure, Member, NodeName, Phase, Reason, ReasonCode, ResourceName, Retry, Start, State, Time,
};

use super::{
    cause::Setback,
    journal::PodEnd,
    record::Record,
    slot::{Occupancy, Outcome, Slot},
    slots::{Slots, Spent},
    world::World,
};

/// How many of the nodes where its pods have failed a job remembers.
const MOST_AVOIDED: usize = 8;
/// How long a successor waits for the matcher to find it a node other than the one where it failed.
const MOVE_WAIT: Duration = Duration::from_secs(2);

/// Kept in memory only. A new leader learns the failures again from the pods that still exist, and
/// gives a broken gang its time afresh. Boxed, since few jobs lose a pod.
#[derive(Debug, Default)]
pub(super) struct Repair(Option<Box<Damage>>);

#[derive(Debug, Default)]
struct Damage {
    /// The nodes where its pods have failed, oldest first.
    failed_on: Vec<NodeName>,
    /// Until then, no successor is offered a slot that could be moved.
    move_until: Option<Time>,
    below_minimum_since: Option<Time>,
}

/// The slots that a proposal exchanges for others, if they are all movable.
pub(super) fn vacated_by(start: &Start, mut movable: Vec<&Slot>) -> Option<Spent> {
    if start.vacates.len() != start.placements.len() {
        return None;
    }
    let moves = start.vacates.iter().zip(&start.placements);
    let slots = moves.map(|(from, to)| {
        let at = movable.iter().position(|it| it.placement() == *from);
        Some(movable.swap_remove(at.filter(|_| from.role == to.role)?))
    });
    slots.collect()
}

impl Repair {
    pub(super) fn note(&mut self, ends: &[PodEnd]) {
        for end in ends.iter().filter(|end| !end.succeeded) {
            let nodes = &mut self.0.get_or_insert_default().failed_on;
            nodes.retain(|node| *node != end.node);
            nodes.push(end.node.clone());
            nodes.drain(..nodes.len().saturating_sub(MOST_AVOIDED));
        }
    }

    /// The slots that are kept for the successors of pods that failed in them, once a successor exists.
    /// One that only waits to see whether a successor comes has a deadline, and is left out.
    pub(super) fn movable<'a>(
        &self,
        state: State,
        slots: &'a Slots,
        members: &[Member],
    ) -> Vec<&'a Slot> {
        let has_successor = || {
            slots
                .unslotted(members)
                .any(|it| it.phase == Phase::Waiting)
        };
        let Some(damage) = (self.0.as_ref()).filter(|_| state == State::Running && has_successor())
        else {
            return Vec::new();
        };
        let is_movable = |slot: &&Slot| {
            slot.is_active()
                && slot.occupancy == Occupancy::Ended(Outcome::Failed)
                && slot.deadline.is_none()
                && damage.failed_on.contains(&slot.assignment.node)
        };
        slots.iter().filter(is_movable).collect()
    }

    /// What the matcher is to know of its failures.
    pub(super) fn retry(&self, movable: &[&Slot]) -> Option<Box<Retry>> {
        let damage = self.0.as_ref().filter(|it| !it.failed_on.is_empty())?;
        Some(Box::new(Retry {
            avoid: damage.failed_on.clone(),
            movable: movable.iter().map(|slot| slot.placement()).collect(),
        }))
    }

    /// Whether successors must wait a moment, for slots on other nodes.
    pub(super) fn awaits_move(&mut self, any_can_move: bool, now: Time) -> bool {
        self.0.as_mut().is_some_and(|damage| {
            damage.move_until = any_can_move.then(|| damage.move_until.unwrap_or(now + MOVE_WAIT));
            damage.move_until.is_some_and(|until| now < until)
        })
    }

    /// For a running job that could be started again, with whether a successor has just been offered a
    /// slot. Returns why it must go back whole, once it is a gang that has been below its minimum for too long.
    pub(super) fn review_gang(
        &mut self,
        record: &Record,
        slots: &Slots,
        has_offered: bool,
        world: World,
    ) -> Option<Setback> {
        let (spec, minimum) = (&record.spec, record.spec.minimum);
        let filled = slots.count(|slot| slot.is_active() && slot.is_filled());
        // A gang that is short only of pods that have finished their work is not broken.
        let to_come = spec
            .pods()
            .saturating_sub(filled)
            .max(record.status.displaced);
        let is_broken =
            spec.is_gang && filled < minimum && filled.saturating_add(to_come) >= minimum;
        // Nor is one that has all its room, and whose pods simply follow one another quickly.
        let is_turning_over = has_offered && slots.count(Slot::is_active) >= minimum;
        if !is_broken || is_turning_over {
            self.count_as_whole();
        }
        if !is_broken {
            return None;
        }
        let damage = self.0.get_or_insert_default();
        let since = *damage.below_minimum_since.get_or_insert(world.now);
        let timeout = world.timing.repair_timeout;
        (since + timeout <= world.now).then(|| {
            let message = format!(
                "it had only {filled} of the {minimum} pods that it needs for {}",
                humantime::format_duration(timeout)
            );
            let reason = Reason::new(ReasonCode::BrokenGang, message)
                .with(Measure::Needed, ResourceName::PODS, minimum.into())
                .with(Measure::Available, ResourceName::PODS, filled.into())
                .with(Measure::Limit, "seconds", timeout.as_secs());
            Setback::BrokenGang(reason)
        })
    }

    pub(super) fn count_as_whole(&mut self) {
        if let Some(damage) = &mut self.0 {
            damage.below_minimum_since = None;
        }
    }

    /// The end of a successor's wait for another node, and of a broken gang's time.
    pub(super) fn deadlines(&self, state: State, world: World) -> [Option<Time>; 2] {
        let damage = self.0.as_deref().filter(|_| state == State::Running);
        let since = damage.and_then(|it| it.below_minimum_since);
        [
            damage.and_then(|it| it.move_until),
            since.map(|since| since + world.timing.repair_timeout),
        ]
    }

    /// Call on going back. Only where its pods have failed still matters.
    pub(super) fn stop_waiting(&mut self) {
        if let Some(damage) = &mut self.0 {
            (damage.move_until, damage.below_minimum_since) = (None, None);
        }
    }
}
