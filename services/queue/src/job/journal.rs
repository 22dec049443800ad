//! What has changed in a job since its last commit.

use sluice_model::{Attempt, NodeName, Reason, State, Time};

use super::{record::Status, runs::Stopped, slot::Assignment};
use crate::fingerprint::Fingerprint;

/// What is remembered of the status that was last committed.
#[derive(Debug)]
pub(crate) struct Stored {
    pub(crate) state: State,
    pub(crate) attempt: Attempt,
    pub(crate) reason: Option<Reason>,
    /// When it was assumed, or else started.
    pub(crate) since: Option<Time>,
    whole: Fingerprint,
}

/// One change of state.
#[derive(Clone, Debug)]
pub struct Transition {
    pub step: u32,
    pub at: Time,
    pub attempt: Attempt,
    pub from: Option<State>,
    pub to: State,
    pub reason: Option<Reason>,
}

/// A pod that has ended by itself, which says something about its node.
#[derive(Debug)]
pub(crate) struct PodEnd {
    pub(crate) node: NodeName,
    pub(crate) succeeded: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Journal {
    /// Its state and attempt guard the next write. Absent for a job not yet stored.
    pub(crate) stored: Option<Stored>,
    pub(crate) spec_changed: bool,
    pub(crate) labels_changed: bool,
    pub(crate) after_changed: bool,
    pub(crate) transitions: Vec<Transition>,
    pub(crate) released: Vec<Assignment>,
    pub(crate) pod_ends: Vec<PodEnd>,
    pub(crate) stopped: Option<Box<Stopped>>,
    /// One of its running pods has been resized to ask for more.
    pub(crate) has_grown: bool,
    /// Its last placement ended in a way that like jobs would probably meet too.
    pub(super) has_failed_to_start: bool,
}

impl Journal {
    /// An empty one, for a status that is in the database.
    pub(super) fn after(status: &Status) -> Self {
        let stored = Stored {
            state: status.state,
            attempt: status.attempt,
            reason: status.reason.clone(),
            since: status.assumed_at.or(status.started_at),
            whole: Fingerprint::of(status),
        };
        Self {
            stored: Some(stored),
            ..Self::default()
        }
    }

    pub(super) fn row_changed(&self, status: &Status) -> bool {
        self.spec_changed
            || self.labels_changed
            || (self.stored.as_ref()).is_none_or(|it| it.whole != Fingerprint::of(status))
    }
}
