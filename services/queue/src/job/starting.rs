//! A job between its placement and its start: whether it is getting there, and how that ended.

use sluice_model::{QuotaCharge, Reason, ReasonCode, State, Suspension, Time, WorkloadKind};

use super::{Job, Slot, World, is_live, slot::Stage};

/// How far a start has got. It only rises, so pods that come and go cannot put off a deadline for ever.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Progress {
    steps: u32,
    at: Option<Time>,
}

impl Progress {
    /// From when a deadline runs that would otherwise run from `start`.
    pub(super) fn since(self, start: Time) -> Time {
        self.at.map_or(start, |at| at.max(start))
    }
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

impl Job {
    /// What its pods will count for in a ResourceQuota, while they have yet to be created.
    pub(crate) fn pods_to_create(&self) -> Option<&QuotaCharge> {
        let charge = self.record.spec.quota_charge.as_deref()?;
        let live = self.seen.members.iter().filter(|it| is_live(it)).count();
        let exist = match self.is_remade() {
            true => self.has_all_objects(),
            false => {
                self.kind() != WorkloadKind::Job
                    || (self.seen.suspension != Suspension::Suspended
                        && live >= self.record.spec.minimum as usize)
            }
        };
        (!exist).then_some(charge)
    }

    /// Whether it is placed, and it is not yet known that its pods can start. A wait in Slurm's
    /// queue, or for a quorum, comes after that is known.
    pub(crate) fn is_starting(&self) -> bool {
        self.state() == State::Assumed && !self.is_holding() && !self.is_in_slurms_queue()
    }

    /// Call once it is no longer starting.
    pub(crate) fn start_outcome(&self) -> StartOutcome<'_> {
        use ReasonCode::{NodeLost, Quorum, ShapeChanged};
        let status = &self.record.status;
        let mut steps = self.journal.transitions.iter().rev();
        let last = steps.find(|step| step.from == Some(State::Assumed));
        match last.and_then(|step| step.reason.as_ref()) {
            _ if self.has_place() || status.started_at.is_some() => StartOutcome::Started,
            Some(reason)
                if status.not_before.is_some()
                    && !matches!(reason.code, NodeLost | Quorum | ShapeChanged) =>
            {
                StartOutcome::Failed(reason)
            }
            _ => StartOutcome::Interrupted,
        }
    }

    fn is_in_slurms_queue(&self) -> bool {
        self.slots.iter().any(Slot::awaits_slurm)
            && !self.slots.iter().any(|slot| slot.stage == Stage::Offered)
    }

    /// Notes whether more of the pods that it needs exist, or are on their nodes, than ever before.
    pub(super) fn note_progress(&mut self, now: Time) {
        let live = self.seen.members.iter().filter(|it| is_live(it)).count();
        let wanted = self.record.spec.minimum.max(self.count_slots(|_| true));
        let steps = [
            u32::try_from(live).unwrap_or(u32::MAX).min(wanted),
            self.count_slots(|slot| slot.is_tied() || slot.has_started()),
            self.count_slots(Slot::has_started),
        ];
        let steps = steps.into_iter().fold(0, u32::saturating_add);
        if steps > self.progress.steps {
            self.progress = Progress {
                steps,
                at: Some(now),
            };
            let pinned = self.slots.iter_mut().filter(|it| it.stage == Stage::Pinned);
            pinned.for_each(|slot| slot.patience = None);
        }
    }

    /// Whether it started at this moment, or came closer to it.
    pub(crate) fn has_made_progress_at(&self, now: Time) -> bool {
        self.progress.at == Some(now) || self.record.status.started_at == Some(now)
    }

    /// Jobs ahead of it were still making progress then, so its time to start runs from there.
    pub(crate) fn excuse_delay_until(&mut self, time: Time) {
        self.starting_since = self.starting_since.map(|since| since.max(time));
    }

    pub(super) fn start_timeout(&self, world: World) -> std::time::Duration {
        (self.record.spec.start_timeout).unwrap_or(world.timing.assume_timeout)
    }

    /// Pinned pods have a deadline of their own, and Slurm's queue takes as long as it takes.
    pub(super) fn start_deadline(&self, world: World) -> Option<Time> {
        let deadline = self.progress.since(self.starting_since?) + self.start_timeout(world);
        let any_pinned = self.slots.iter().any(|slot| slot.stage == Stage::Pinned);
        (!any_pinned && !self.is_in_slurms_queue()).then_some(deadline)
    }
}
