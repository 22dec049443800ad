//! Reduces Kubernetes' objects to what the checker reads of them.

use k8s_openapi::api::{batch::v1::Job, core::v1 as core};

use crate::{
    WORK_LABEL,
    history::{self, Object, Phase},
};

impl Object {
    /// Absent for a pod that is no part of the trial's work.
    pub fn pod(pod: &core::Pod) -> Option<Self> {
        let conditions = pod.status.iter().flat_map(|it| &it.conditions).flatten();
        let mut disruptions = conditions.filter(|it| it.type_ == "DisruptionTarget");
        Some(Self::Pod(history::Pod {
            name: pod.metadata.name.clone()?,
            uid: pod.metadata.uid.clone()?,
            work: pod.metadata.labels.as_ref()?.get(WORK_LABEL)?.clone(),
            attempt_token: pod
                .metadata
                .annotations
                .iter()
                .find_map(|it| it.get("sluice.dev/ticket"))
                .cloned(),
            node: pod.spec.as_ref()?.node_name.clone(),
            phase: match pod.status.as_ref().and_then(|it| it.phase.as_deref()) {
                Some("Running") => Phase::Running,
                Some("Succeeded") => Phase::Succeeded,
                Some("Failed") => Phase::Failed,
                _ => Phase::Pending,
            },
            is_deleting: pod.metadata.deletion_timestamp.is_some(),
            is_preempted: disruptions
                .any(|it| it.reason.as_deref() == Some("PreemptionByScheduler")),
            finalizers: pod.metadata.finalizers.clone().unwrap_or_default(),
        }))
    }

    /// Absent for a Job that is no part of the trial's work.
    pub fn job(job: &Job) -> Option<Self> {
        let mut conditions = job.status.iter().flat_map(|it| &it.conditions).flatten();
        Some(Self::Job(history::Job {
            uid: job.metadata.uid.clone()?,
            work: job.metadata.labels.as_ref()?.get(WORK_LABEL)?.clone(),
            is_suspended: job.spec.as_ref().and_then(|it| it.suspend) == Some(true),
            is_complete: conditions.any(|it| it.type_ == "Complete" && it.status == "True"),
            finalizers: job.metadata.finalizers.clone().unwrap_or_default(),
        }))
    }

    /// Absent unless it has a whole number of CPUs.
    pub fn node(node: &core::Node) -> Option<Self> {
        let allocatable = node.status.as_ref().and_then(|it| it.allocatable.as_ref());
        Some(Self::Node {
            name: node.metadata.name.clone()?,
            cpus: allocatable?.get("cpu")?.0.parse().ok()?,
        })
    }
}
