//! A job between its placement and its start: whether it is getting there, and when it may try again.

use std::time::Duration;

use sluice_model::{Attempt, Measure, Reason, ReasonCode, ResourceName, Time};

use super::{
    cause::Setback,
    record::Record,
    slot::{Occupancy, Slot},
    slots::Slots,
    workload::Workload,
    world::World,
};

/// A second after the first failed try, doubling up to five minutes.
pub(super) fn backoff(failed: Attempt) -> Duration {
    Duration::from_secs(1 << failed.0.saturating_sub(1).min(16)).min(Duration::from_mins(5))
}

/// Whether all its pods are bound, and Slurm has yet to start them.
pub(super) fn is_in_slurms_queue(slots: &[Slot]) -> bool {
    slots.iter().any(Slot::awaits_slurm)
        && !slots
            .iter()
            .any(|slot| slot.occupancy == Occupancy::Offered)
}

fn timeout(record: &Record, world: World) -> Duration {
    (record.spec.start_timeout).unwrap_or(world.timing.assume_timeout)
}

/// How a placement turned out.
#[derive(Clone, Copy)]
pub(crate) enum StartOutcome<'a> {
    Started,
    /// It went back for a reason that like jobs would probably meet too.
    Failed(&'a Reason),
    /// It was preempted, held or cancelled, or lost a node, which says nothing of like jobs.
    Interrupted,
}

/// The clock of a job's start. Each change of state begins a new one.
#[derive(Debug, Default)]
pub(super) struct Startup {
    /// When its time to start began to run. Neither a hold nor a lack of leader counts against it.
    since: Option<Time>,
    /// How far it has got. This only rises, so pods that come and go cannot put off a deadline for ever.
    steps: u32,
    advanced_at: Option<Time>,
}

impl Startup {
    pub(super) fn new(assumed_at: Option<Time>) -> Self {
        Self {
            since: assumed_at,
            ..Self::default()
        }
    }

    /// Notes whether more of the pods that it needs exist, or are on their nodes, than ever before,
    /// and returns that.
    pub(super) fn advance(
        &mut self,
        record: &Record,
        slots: &Slots,
        workload: &Workload,
        now: Time,
    ) -> bool {
        let wanted = record.spec.minimum.max(slots.count(|_| true));
        let steps = [
            u32::try_from(workload.live().count())
                .unwrap_or(u32::MAX)
                .min(wanted),
            slots.count(|slot| slot.is_tied() || slot.has_started()),
            slots.count(Slot::has_started),
        ];
        let steps = steps.into_iter().fold(0, u32::saturating_add);
        let has_advanced = steps > self.steps;
        if has_advanced {
            (self.steps, self.advanced_at) = (steps, Some(now));
        }
        has_advanced
    }

    pub(super) fn advanced_at(&self) -> Option<Time> {
        self.advanced_at
    }

    /// The clock stands at zero while the job holds its nodes for a joint reservation.
    pub(super) fn run_unless(&mut self, is_holding: bool, now: Time) {
        self.since = (!is_holding).then(|| self.since.unwrap_or(now));
    }

    pub(super) fn excuse_until(&mut self, time: Time) {
        self.since = self.since.map(|since| since.max(time));
    }

    /// Pinned pods have a deadline of their own, and Slurm's queue takes as long as it takes.
    pub(super) fn deadline(&self, record: &Record, slots: &Slots, world: World) -> Option<Time> {
        let since = self.since?.max(self.advanced_at.unwrap_or_default());
        let any_pinned = slots.iter().any(|it| it.occupancy == Occupancy::Pinned);
        (!any_pinned && !is_in_slurms_queue(slots)).then(|| since + timeout(record, world))
    }

    /// Why a starting job must give up, if it must.
    pub(super) fn setback(
        &self,
        record: &Record,
        slots: &Slots,
        workload: &Workload,
        world: World,
    ) -> Option<Setback> {
        let minimum = record.spec.minimum;
        if slots.count(|it| it.is_active() && it.occupancy != Occupancy::Terminating) < minimum {
            let message = "its pods differ from those that it was placed for";
            return Some(Setback::Reshaped(Reason::new(
                ReasonCode::ShapeChanged,
                message,
            )));
        }
        self.deadline(record, slots, world)
            .filter(|&end| end <= world.now)?;
        let existing = (workload.members().iter())
            .filter(|it| !it.phase.has_ended())
            .count();
        let (bound, timeout) = (slots.count(Slot::has_started), timeout(record, world));
        let message = format!(
            "{existing} of the {minimum} pods that it needs existed, and {bound} were bound, after {}",
            humantime::format_duration(timeout),
        );
        let reason = Reason::new(ReasonCode::StartTimeout, message)
            .with(Measure::Needed, ResourceName::PODS, minimum.into())
            .with(Measure::Available, ResourceName::PODS, existing as u64)
            .with(Measure::Used, ResourceName::PODS, bound.into())
            .with(Measure::Limit, "seconds", timeout.as_secs());
        Some(Setback::Failed(reason))
    }
}
