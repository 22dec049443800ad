//! A group's `minResources`: an amount, tied to no node, that it holds for pods yet to be made.
//!
//! Such a group queues before it has its pods. Once *admitted* it is `new` again until they exist,
//! and they are then placed like any others, in room that nobody else could take.

use std::time::Duration;

use sluice_model::{Placement, Resources, State, Time};

use super::{cause::Obstacle, record::Record};

/// How long an owner has to make a group's pods, unless the group says.
const TIMEOUT: Duration = Duration::from_mins(5);
/// Lets others in before a group whose pods never came is admitted again.
const PAUSE: Duration = Duration::from_secs(30);

impl Record {
    pub(super) fn is_admitted(&self) -> bool {
        self.status.admitted_at.is_some()
    }

    pub(super) fn seeks_admission(&self) -> bool {
        self.state().is_waiting() && !self.spec.min_resources.is_empty() && !self.is_admitted()
    }

    /// What is left of the `minResources` beside these slots.
    pub(super) fn unused_min_resources(&self, slots: &[Placement]) -> Resources {
        let mut left = self.spec.min_resources.clone();
        for role in slots.iter().filter_map(|slot| self.spec.role(slot.role)) {
            left.subtract(&role.shape.request);
        }
        left
    }

    /// When its owner's time to make its pods runs out, given when it last made one.
    pub(super) fn admission_deadline(&self, advanced_at: Option<Time>) -> Option<Time> {
        let since = (self.status.admitted_at).filter(|_| self.state() == State::New)?;
        Some(since.max(advanced_at.unwrap_or(since)) + self.spec.start_timeout.unwrap_or(TIMEOUT))
    }

    /// Gives the `minResources` back if anything but missing pods is in the way, or they have not come.
    pub(super) fn review_admission(
        &mut self,
        obstacle: Option<&Obstacle>,
        advanced_at: Option<Time>,
        now: Time,
    ) {
        let is_late = (self.admission_deadline(advanced_at)).is_some_and(|end| end <= now);
        let status = &mut self.status;
        match obstacle {
            None => {}
            Some(Obstacle::MissingPods(_)) if !is_late => {}
            Some(Obstacle::MissingPods(_)) => {
                (status.admitted_at, status.not_before) = (None, Some(now + PAUSE));
            }
            Some(_) => status.admitted_at = None,
        }
    }
}
