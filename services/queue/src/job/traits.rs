//! What a job's kind and origin mean for the queue. Nothing else in `job` asks which kind it is.

use sluice_model::WorkloadKind;

/// Who makes a job's pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PodMaker {
    /// The workload's own controller, once it is resumed, as for a Job. The workload says how many
    /// pods it wants, and its controller deletes them without spending a retry.
    Workload,
    /// Users or other controllers, before the job is placed. Only a pod with an owner may be replaced.
    Others,
    /// Sluice, afresh for each attempt, as for a submitted pod or gang.
    Sluice,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Traits {
    kind: WorkloadKind,
    is_submitted: bool,
}

impl Traits {
    pub(super) fn new(kind: WorkloadKind, is_submitted: bool) -> Self {
        Self { kind, is_submitted }
    }

    /// Whether it is one object that can be suspended, resumed, and failed as a whole.
    pub(super) fn can_suspend(self) -> bool {
        self.kind == WorkloadKind::Suspendable
    }

    pub(super) fn pod_maker(self) -> PodMaker {
        match (self.can_suspend(), self.is_submitted) {
            (true, _) => PodMaker::Workload,
            (false, true) => PodMaker::Sluice,
            (false, false) => PodMaker::Others,
        }
    }

    /// Whether it keeps its place when it is stopped, and so can be started again.
    pub(super) fn can_restart(self) -> bool {
        self.can_suspend() || self.pod_maker() == PodMaker::Sluice
    }

    /// Whether it is only a set of pods, with no object to say how many are to come or how it ended.
    pub(super) fn is_group(self) -> bool {
        self.kind == WorkloadKind::Group
    }

    /// Whether it is one pod, whose successor would be another job.
    pub(super) fn is_lone_pod(self) -> bool {
        self.kind == WorkloadKind::Pod
    }

    /// Whether it came by gRPC, so that its objects are Sluice's to create and to stop.
    pub(super) fn is_submitted(self) -> bool {
        self.is_submitted
    }
}
