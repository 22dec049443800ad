//! Why a job waits, went back or ended.

use std::{fmt, sync::Arc};

use crate::{ResourceName, Resources};

crate::state::words! {
    ReasonCode {
        /// Its group has fewer pods than its size, or its Job wants none.
        MembersMissing,
        /// Another controller's scheduling gate is on one of its pods.
        SchedulingGate,
        /// `sluice.dev/hold` is set, or an operator holds it.
        Held,
        /// Its user suspended it.
        Suspended,
        /// A `sluice.dev/` key has a bad value.
        InvalidKey,
        /// It asks for something that Sluice cannot honour.
        Unsupported,
        /// It names no pool that its cluster has.
        UnknownPool,
        /// Its namespace's ResourceQuota has no room for its pods.
        ResourceQuota,
        /// The API server would refuse its pods.
        PodsRefused,
        /// A volume or device claim is missing or not ready.
        ClaimNotReady,
        /// Its queue does not exist, or does not reach the top of the tree.
        UnknownQueue,
        /// Its namespace may not use its queue.
        QueueForbidden,
        QueuePaused,
        /// The resource of its queue, or of one above it, cannot be read.
        QueueInvalid,
        /// It asks for more than its queue ever allows: resources, or time.
        OverLimit,
        /// A job that it comes after has not succeeded yet.
        Dependency,
        DependencyCycle,
        DependencyFailed,
        /// Its queue, or one above it, is using its limit.
        Quota,
        /// It starts when the jobs that it preempts have stopped.
        Preempting,
        Preempted,
        /// An operator sent it back to the queue.
        Requeued,
        /// Jobs ahead of it go first.
        Behind,
        /// The nodes that could take it are in use.
        Resources,
        /// There is room now, but it is promised to a job ahead, or reserved by an operator.
        Reserved,
        /// Affinity, anti-affinity, topology spread or a host port rules out the nodes with room.
        PodConstraints,
        /// It would not fit even if every node were empty.
        Unsatisfiable,
        /// Its Slurm partition is drained, inactive or down, has no usable node, or keeps refusing its namespace.
        PoolClosed,
        /// Its PodGroup or JobSet does not exist yet, or on Slurm a ConfigMap, Secret or claim.
        ObjectMissing,
        /// It is in Slurm's own queue, or Slurm cannot be reached.
        SlurmPending,
        /// Slurm keeps refusing it, for a cause that may pass or may not be its own, so it is tried again.
        SlurmPaused,
        /// Its account has as many jobs in Slurm as it may, so it waits for one of them to end.
        SlurmFull,
        /// The bridge or Slurm refused it, or could never run it.
        SlurmRefused,
        /// Slurm ended it: cancelled from outside, preempted, or not launched.
        SlurmEnded,
        OutOfMemory,
        ImagePullFailed,
        /// Another of its pools can take it, and this one cannot.
        Moved,
        /// Its minimum was not bound in time.
        StartTimeout,
        /// Its real pods differ from what was planned for.
        ShapeChanged,
        /// A node went away, or stopped accepting its pods.
        NodeLost,
        /// It stayed below its minimum for too long, so it went back whole.
        BrokenGang,
        /// Its pods were found already bound.
        Adopted,
        Completed,
        WorkloadFailed,
        /// It outran its limit.
        TimeLimit,
        /// Its workload vanished while nobody was watching.
        OutcomeUnknown,
        Deleted,
        /// Somebody cancelled it through the API.
        Cancelled,
        /// Its submitter may no longer create pods in its namespace.
        Unauthorized,
        /// It is a party to a joint reservation, too few of whose parties hold their room.
        Quorum,
        /// No matcher is planning its pool.
        NoMatcher,
    }
}

crate::state::words! {
    /// What a figure says of its resource.
    Measure {
        /// How much the job asks for.
        Needed = "needed",
        /// How much there is for it now.
        Available = "available",
        /// The most that there could be, or that is allowed.
        Limit = "limit",
        /// How much counts against that limit now.
        Used = "used",
        /// How much goes before the job.
        Ahead = "ahead",
    }
}

/// A number that a reason's sentence states, such as "needs 8 GPUs".
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Figure {
    pub measure: Measure,
    /// One of Kubernetes' resources, or `nodes`, `numa-nodes`, `jobs` or `seconds`.
    pub resource: ResourceName,
    /// In the units of [`crate::Resources`]: thousandths for CPU, and otherwise whole ones.
    pub amount: u64,
}

impl Figure {
    /// The amount with its resource, as in `500m cpu` or `1 pod`.
    pub fn named(&self) -> String {
        match (self.resource.as_str(), self.amount) {
            (ResourceName::PODS, 1) => "1 pod".into(),
            (resource, _) => format!("{self} {resource}"),
        }
    }
}

/// The amount alone, as `kubectl` would show it: `500m`.
impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.resource.show(self.amount))
    }
}

/// The numbers of a sentence that is being written. The sentence prints what [`Self::state`]
/// returns, so its words and its figures cannot differ.
#[derive(Debug, Default)]
pub struct Figures(Vec<Figure>);

impl Figures {
    /// Records a number, and returns it to be printed. One that is out of range is clamped.
    pub fn state(
        &mut self,
        measure: Measure,
        resource: impl Into<ResourceName>,
        amount: impl Into<i128>,
    ) -> Figure {
        let figure = Figure {
            measure,
            resource: resource.into(),
            amount: u64::try_from(amount.into().max(0)).unwrap_or(u64::MAX),
        };
        self.0.push(figure.clone());
        figure
    }

    /// Records what one pod asks for or could have, and returns it to be printed. Like the printed
    /// form, this leaves out the pod itself.
    pub fn state_all<'a>(&mut self, measure: Measure, amounts: &'a Resources) -> &'a Resources {
        for (resource, amount) in amounts.iter() {
            if resource.as_str() != ResourceName::PODS {
                self.state(measure, resource.clone(), amount);
            }
        }
        amounts
    }

    pub fn into_reason(self, code: ReasonCode, message: impl AsRef<str>) -> Reason {
        Reason {
            figures: (!self.0.is_empty()).then(|| Arc::new(self.0)),
            ..Reason::new(code, message)
        }
    }
}

/// A code and figures for programs, and a sentence for people.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reason {
    pub code: ReasonCode,
    message: Arc<str>,
    figures: Option<Arc<Vec<Figure>>>,
}

impl Reason {
    /// An event's note may hold 1,024 bytes.
    const LONGEST: usize = 1000;

    /// Messages quote users' text, so control characters are replaced and the length is bounded.
    pub fn new(code: ReasonCode, message: impl AsRef<str>) -> Self {
        let message = message.as_ref();
        let kept = &message[..message.floor_char_boundary(Self::LONGEST)];
        let message = kept.replace(char::is_control, " ").into();
        Self {
            code,
            message,
            figures: None,
        }
    }

    /// Adds one of the numbers that the message states.
    pub fn with(
        mut self,
        measure: Measure,
        resource: impl Into<ResourceName>,
        amount: u64,
    ) -> Self {
        let resource = resource.into();
        Arc::make_mut(self.figures.get_or_insert_default()).push(Figure {
            measure,
            resource,
            amount,
        });
        self
    }

    pub fn figures(&self) -> &[Figure] {
        self.figures.as_deref().map_or(&[], Vec::as_slice)
    }

    pub fn message(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.code, self.message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_cannot_drive_a_terminal_or_break_a_text_column() {
        let reason = Reason::new(ReasonCode::InvalidKey, "a\u{1b}[2J\0b");
        assert_eq!(reason.message(), "a [2J b");
        let long = Reason::new(ReasonCode::InvalidKey, "€".repeat(5000));
        assert_eq!(long.message().len(), 999);
    }
}
