//! Why things happen to a job, as the queue acts on it.
//!
//! A job's `Reason` is only what its user is told, and nothing is decided by reading it back. So each
//! type here pairs a reason with what it means. A reason that a controller or a matcher sends is
//! given its meaning once, as it arrives, by a function called `reported`.

use sluice_model::{NodeName, Reason, ReasonCode, State};

/// Why a job is in its state, in the few cases where that changes what the queue does next. It is
/// stored in the column `cause`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    /// It is new, and lacks only its pods, so its owner may make them.
    AwaitsPods,
    /// It is new, and waits only for the jobs that it comes after.
    AwaitsDependency,
    /// It is queued, and cannot start yet where it waits. Its other pools may start it.
    MustWait,
    /// It is queued, and its pool could not take it however many other jobs ended.
    FitsNoNode,
    /// It is queued, and asks for more than its queue ever allows.
    OverLimit,
    /// It is queued, and no matcher is planning its pool.
    NoMatcher,
    /// It runs, cannot restart, and has been preempted whole. It is running until a pod is seen to
    /// stop, since they may all succeed before the controller reaches them.
    Preempted,
    /// It failed by outrunning its limit, so its workload is failed too.
    TimeLimit,
    /// It failed because a job that it comes after did, so its pods will never run.
    DependencyFailed,
    /// It was cancelled through the API, so its pods are stopped. A deletion may mean to leave them.
    Cancelled,
}

impl Cause {
    const ALL: [Self; 10] = [
        Self::AwaitsPods,
        Self::AwaitsDependency,
        Self::MustWait,
        Self::FitsNoNode,
        Self::OverLimit,
        Self::NoMatcher,
        Self::Preempted,
        Self::TimeLimit,
        Self::DependencyFailed,
        Self::Cancelled,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::AwaitsPods => "awaits_pods",
            Self::AwaitsDependency => "awaits_dependency",
            Self::MustWait => "must_wait",
            Self::FitsNoNode => "fits_no_node",
            Self::OverLimit => "over_limit",
            Self::NoMatcher => "no_matcher",
            Self::Preempted => "preempted",
            Self::TimeLimit => "time_limit",
            Self::DependencyFailed => "dependency_failed",
            Self::Cancelled => "cancelled",
        }
    }

    pub fn parse(word: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|cause| cause.as_str() == word)
    }

    /// For a matcher's answer that a job must wait.
    pub(crate) fn reported(wait: &Reason) -> Self {
        match wait.code {
            ReasonCode::Unsatisfiable | ReasonCode::PoolClosed => Self::FitsNoNode,
            ReasonCode::OverLimit => Self::OverLimit,
            _ => Self::MustWait,
        }
    }

    /// Whether no amount of waiting would let the job start where it is.
    pub(crate) fn is_hopeless(self) -> bool {
        matches!(self, Self::FitsNoNode | Self::OverLimit)
    }

    /// Whether a job in this state can have it.
    pub(super) fn fits(self, state: State) -> bool {
        match self {
            Self::AwaitsPods | Self::AwaitsDependency => state == State::New,
            Self::MustWait | Self::FitsNoNode | Self::OverLimit | Self::NoMatcher => {
                matches!(state, State::Pending | State::Dispatched)
            }
            Self::Preempted => state == State::Running,
            Self::TimeLimit | Self::DependencyFailed => state == State::Failed,
            Self::Cancelled => state == State::Cancelled,
        }
    }
}

/// A new reason whose sentence quotes another's, and so states its figures too.
pub(crate) fn quoting(quoted: &Reason, code: ReasonCode, preface: &str) -> Reason {
    let reason = Reason::new(code, format!("{preface}: {}", quoted.message()));
    (quoted.figures().iter()).fold(reason, |reason, figure| {
        reason.with(figure.measure, figure.resource.clone(), figure.amount)
    })
}

/// What keeps a job out of the queue, and so `new`.
#[derive(Clone, Debug)]
pub(super) enum Obstacle {
    /// Too few of its pods exist.
    MissingPods(Reason),
    /// A job that it comes after has not finished.
    Dependency(Reason),
    /// An operator, a key or its joint reservation holds it back.
    Hold(Reason),
    /// Its own user has suspended it.
    Suspended(Reason),
    Other(Reason),
}

impl Obstacle {
    /// For a report's `blocker`.
    pub(super) fn reported(reason: Reason) -> Self {
        match reason.code {
            ReasonCode::MembersMissing => Self::MissingPods(reason),
            ReasonCode::Dependency => Self::Dependency(reason),
            ReasonCode::Held | ReasonCode::Quorum => Self::Hold(reason),
            ReasonCode::Suspended => Self::Suspended(reason),
            _ => Self::Other(reason),
        }
    }

    pub(super) fn cause(&self) -> Option<Cause> {
        match self {
            Self::MissingPods(_) => Some(Cause::AwaitsPods),
            Self::Dependency(_) => Some(Cause::AwaitsDependency),
            Self::Hold(_) | Self::Suspended(_) | Self::Other(_) => None,
        }
    }

    pub(super) fn into_reason(self) -> Reason {
        let (Self::MissingPods(reason)
        | Self::Dependency(reason)
        | Self::Hold(reason)
        | Self::Suspended(reason)
        | Self::Other(reason)) = self;
        reason
    }
}

/// Why a job that was placed goes back.
#[derive(Clone, Debug)]
pub(super) enum Setback {
    /// It is no longer eligible, so it is `new` until that changes.
    Blocked(Obstacle),
    /// It was preempted or requeued, through no fault of its own.
    Interrupted(Reason),
    /// It stayed below its minimum for too long.
    BrokenGang(Reason),
    /// It lost a slot with its node, so it goes ahead of waiting work of its priority.
    NodeLost(Reason),
    /// Its pods are not those that it was placed for.
    Reshaped(Reason),
    /// It could not start or stay within its limits, and like jobs probably cannot either.
    Failed(Reason),
}

impl Setback {
    /// For the reason why a job's objects could not be created, or Slurm did not start it.
    pub(super) fn reported(reason: Reason) -> Self {
        match reason.code {
            ReasonCode::NodeLost => Self::NodeLost(reason),
            _ => Self::Failed(reason),
        }
    }

    pub(super) fn node_lost(node: &NodeName, what: impl std::fmt::Display) -> Self {
        Self::NodeLost(Reason::new(
            ReasonCode::NodeLost,
            format!("node {node} {what}"),
        ))
    }

    /// Whether it must wait a while before its next try, which could otherwise end the same way at once.
    pub(super) fn needs_backoff(&self) -> bool {
        matches!(
            self,
            Self::NodeLost(_) | Self::Reshaped(_) | Self::Failed(_)
        )
    }

    pub(super) fn into_reason(self) -> Reason {
        match self {
            Self::Blocked(obstacle) => obstacle.into_reason(),
            Self::Interrupted(reason)
            | Self::BrokenGang(reason)
            | Self::NodeLost(reason)
            | Self::Reshaped(reason)
            | Self::Failed(reason) => reason,
        }
    }
}

/// How a job ends.
#[derive(Clone, Debug)]
pub(super) enum End {
    Succeeded,
    /// Its own work failed.
    Failed(Reason),
    TimeLimit(Reason),
    DependencyFailed(Reason),
    /// Something other than its own work failed it, such as a preemption or the loss of a node.
    Stopped(Reason),
    /// Its workload was removed while nobody was watching.
    Vanished,
    Deleted,
    Cancelled {
        by: String,
    },
}

impl End {
    /// For the reason why a workload, or its Slurm job, failed.
    pub(super) fn reported(reason: Reason) -> Self {
        match reason.code {
            ReasonCode::WorkloadFailed | ReasonCode::OutOfMemory => Self::Failed(reason),
            ReasonCode::TimeLimit => Self::TimeLimit(reason),
            _ => Self::Stopped(reason),
        }
    }

    pub(super) fn state(&self) -> State {
        match self {
            Self::Succeeded => State::Succeeded,
            Self::Deleted | Self::Cancelled { .. } => State::Cancelled,
            _ => State::Failed,
        }
    }

    pub(super) fn cause(&self) -> Option<Cause> {
        match self {
            Self::TimeLimit(_) => Some(Cause::TimeLimit),
            Self::DependencyFailed(_) => Some(Cause::DependencyFailed),
            Self::Cancelled { .. } => Some(Cause::Cancelled),
            _ => None,
        }
    }

    /// Whether the run lasted as long as the job's work does.
    pub(super) fn came_by_itself(&self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed(_) | Self::TimeLimit(_))
    }

    pub(super) fn into_reason(self) -> Reason {
        match self {
            Self::Succeeded => Reason::new(ReasonCode::Completed, "it succeeded"),
            Self::Vanished => Reason::new(
                ReasonCode::OutcomeUnknown,
                "it was removed before its result was seen",
            ),
            Self::Deleted => Reason::new(ReasonCode::Deleted, "it was deleted"),
            Self::Cancelled { by } => Reason::new(ReasonCode::Cancelled, format!("by {by}")),
            Self::Failed(reason)
            | Self::TimeLimit(reason)
            | Self::DependencyFailed(reason)
            | Self::Stopped(reason) => reason,
        }
    }
}
