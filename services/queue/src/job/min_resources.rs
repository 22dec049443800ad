//! A group's `minResources`: an amount, tied to no node, that it holds for pods yet to be made.
//!
//! Such a group queues before it has its pods. Once admitted it is `new` again until they exist,
//! and they are then placed like any others, in room that nobody else could take.

use std::time::Duration;

use sluice_model::{Placement, Reason, ReasonCode, Resources, State, Time};

use super::{Job, World};

/// How long an owner has to make a group's pods, unless the group says.
const PATIENCE: Duration = Duration::from_mins(5);
/// Lets others in before a group whose pods never came is admitted again.
const PAUSE: Duration = Duration::from_secs(30);

impl Job {
    pub(super) fn is_admitted(&self) -> bool {
        self.record.status.admitted_at.is_some()
    }

    pub(super) fn seeks_admission(&self) -> bool {
        self.state().is_waiting()
            && !self.record.spec.min_resources.is_empty()
            && !self.is_admitted()
    }

    /// What is left of the `minResources` beside these slots.
    pub(super) fn unused_min_resources(&self, slots: &[Placement]) -> Resources {
        let spec = &self.record.spec;
        let mut left = spec.min_resources.clone();
        for role in slots.iter().filter_map(|slot| spec.role(slot.role)) {
            left.subtract(&role.shape.request);
        }
        left
    }

    pub(super) fn admission_deadline(&self) -> Option<Time> {
        let since = self
            .record
            .status
            .admitted_at
            .filter(|_| self.state() == State::New)?;
        Some(self.progress.since(since) + self.record.spec.start_timeout.unwrap_or(PATIENCE))
    }

    /// Gives the `minResources` back if anything but missing pods is in the way, or they have not come.
    pub(super) fn review_admission(&mut self, obstacle: Option<&Reason>, world: World) {
        let is_late = self
            .admission_deadline()
            .is_some_and(|end| end <= world.now);
        let status = &mut self.record.status;
        match obstacle.map(|reason| reason.code) {
            None => {}
            Some(ReasonCode::MembersMissing) if !is_late => {}
            Some(ReasonCode::MembersMissing) => {
                (status.admitted_at, status.not_before) = (None, Some(world.now + PAUSE));
            }
            Some(_) => status.admitted_at = None,
        }
    }
}
