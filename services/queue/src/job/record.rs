//! What the database holds of a job, and what it has yet to be told.

use std::sync::Arc;

use sluice_model::{
    Attempt, JobId, JobSpec, Labels, NodeName, PoolName, Promise, Reason, State, Time, WorkloadKey,
};

use super::{Assignment, Cause, Expected, ObjectKind, Stopped};
use crate::fingerprint::Fingerprint;

/// Shared by like jobs of one priority that wait where no matcher sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LineId(pub i64);

/// The columns of a job's row that change as it moves.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Status {
    pub state: State,
    pub attempt: Attempt,
    /// Where it runs, or waits with the right to a reservation.
    pub pool: Option<PoolName>,
    pub pools_tried: Vec<PoolName>,
    /// What its user is told.
    pub reason: Option<Reason>,
    pub cause: Option<Cause>,
    pub estimated_start: Option<Time>,
    pub start_by: Option<Time>,
    /// Whether `start_by` is a promise.
    pub is_promised: bool,
    pub promise: Option<Promise>,
    /// Present while its times are those of a line, and not its own.
    pub line: Option<LineId>,
    pub expected: Option<Arc<Expected>>,
    pub backfilled: bool,
    pub exit_code: Option<i32>,
    pub held_round: Option<i32>,
    /// The gang's size. Unlike the spec's count, it does not fall as pods finish.
    pub pods: u32,
    pub not_before: Option<Time>,
    pub admitted_at: Option<Time>,
    pub assumed_at: Option<Time>,
    pub started_at: Option<Time>,
    pub finished_at: Option<Time>,
    pub failed_pods: u32,
    /// How many slots it has lost with their nodes, and not yet had replaced.
    pub displaced: u32,
    pub closed: bool,
}

impl Status {
    pub(super) fn set_reason(&mut self, reason: Option<Reason>) {
        self.cause = reason
            .as_ref()
            .and_then(|it| Cause::of(self.state, it.code));
        self.reason = reason;
    }
    pub(super) fn forget_estimate(&mut self) {
        (self.estimated_start, self.start_by, self.is_promised) = (None, None, false);
        (self.promise, self.line) = (None, None);
    }

    /// Its likely start, and the time to start by.
    pub(crate) fn times(&self) -> Option<(Time, Time)> {
        self.estimated_start.zip(self.start_by)
    }

    /// When its reservation begins, if it has one.
    pub(crate) fn reserved_from(&self) -> Option<Time> {
        (self.start_by.filter(|_| self.is_promised)).or(self.estimated_start)
    }
}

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

impl Stored {
    pub(super) fn of(status: &Status) -> Self {
        Self {
            state: status.state,
            attempt: status.attempt,
            reason: status.reason.clone(),
            since: status.assumed_at.or(status.started_at),
            whole: Fingerprint::of(status),
        }
    }

    pub(super) fn is(&self, status: &Status) -> bool {
        self.whole == Fingerprint::of(status)
    }
}

/// A job as the database holds it.
#[derive(Clone, Debug)]
pub struct Record {
    pub id: JobId,
    /// For a submitted job, its `id` is the token of its attempt tokens.
    pub key: WorkloadKey,
    pub kind: ObjectKind,
    pub labels: Arc<Labels>,
    pub name: Arc<str>,
    pub submitted_at: Time,
    pub spec: Arc<JobSpec>,
    pub status: Status,
    /// How many transitions and assignments it has ever had, which numbers the next of each.
    pub steps: u32,
    pub serials: u32,
}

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

/// What has changed since the last commit.
#[derive(Debug, Default)]
pub(crate) struct Journal {
    /// It guards the next write. Absent for a job not yet stored.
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
}
