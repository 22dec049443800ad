//! Why a job is in its state, in the few cases where that changes what the queue does.

use sluice_model::{ReasonCode, State};

/// What the queue acts on. A job's `Reason` is only what its user is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    /// It is new, and lacks only its pods, so its owner may make them.
    AwaitsPods,
    /// It is new, and waits only for the jobs that it comes after.
    AwaitsDependency,
    /// It is in the queue, and cannot start yet where it waits. Its other pools may start it.
    MustWait,
    /// It is in the queue, and its pool could not take it however many other jobs ended.
    FitsNoNode,
    /// It is in the queue, and asks for more than that ever allows.
    OverLimit,
    /// It is in the queue, and no matcher is planning its pool.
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
    /// For a job that enters a state with this code.
    pub(crate) fn of(state: State, code: ReasonCode) -> Option<Self> {
        let cause = match code {
            ReasonCode::Moved => return None,
            ReasonCode::Behind if state == State::Pending => return None,
            ReasonCode::Unsatisfiable | ReasonCode::PoolClosed => Self::FitsNoNode,
            ReasonCode::OverLimit => Self::OverLimit,
            ReasonCode::NoMatcher => Self::NoMatcher,
            _ if Self::MustWait.fits(state) => Self::MustWait,
            ReasonCode::MembersMissing => Self::AwaitsPods,
            ReasonCode::Dependency => Self::AwaitsDependency,
            ReasonCode::Preempted => Self::Preempted,
            ReasonCode::TimeLimit => Self::TimeLimit,
            ReasonCode::DependencyFailed => Self::DependencyFailed,
            ReasonCode::Cancelled => Self::Cancelled,
            _ => return None,
        };
        cause.fits(state).then_some(cause)
    }

    /// Whether a job in this state can have it.
    pub(crate) fn fits(self, state: State) -> bool {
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

/// The words of the `cause` column.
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
}
