//! How pods and Jobs end. Messages that a container wrote are never read: they may hold secrets.

use k8s_openapi::api::{batch::v1::JobStatus, core::v1::PodStatus};
use sluice_model::{Ending, Phase, Reason, ReasonCode};

/// The reasons for which a kubelet refuses to admit a pod, besides `OutOf` a resource.
const REJECTIONS: [&str; 14] = [
    "AppArmor",
    "InvalidNodeInfo",
    "NodeAffinity",
    "NodeName",
    "NodePorts",
    "NodeShutdown",
    "PodLevelResourcesNotSupported",
    "PodOSNotSupported",
    "PodOSSelectorNodeLabelDoesNotMatch",
    "SMTAlignmentError",
    "SysctlForbidden",
    "TaintToleration",
    "TopologyAffinityError",
    "UnexpectedAdmissionError",
];

fn failed(code: ReasonCode, message: impl AsRef<str>) -> Ending {
    Ending::Failed(Reason::new(code, message))
}

/// The last phase of a pod that has finished.
pub fn final_phase(status: &PodStatus) -> Option<Phase> {
    let reason = status.reason.as_deref().unwrap_or_default();
    let message = status.message.as_deref().unwrap_or_default();
    // A kubelet says `OutOfmemory`. With a capital, it is a pod that Slurm killed.
    let rejected = (reason.starts_with("OutOf") && reason != ReasonCode::OutOfMemory.as_str())
        || REJECTIONS.contains(&reason)
        || message.starts_with("Pod was rejected");
    match status.phase.as_deref()? {
        "Succeeded" => Some(Phase::Succeeded),
        "Failed" if rejected => Some(Phase::Rejected),
        "Failed" => Some(Phase::Failed),
        _ => None,
    }
}

/// The result of a pod that has finished, or that is `deleted` or being deleted.
pub fn pod_ending(status: &PodStatus, deleted: bool) -> Option<Ending> {
    let disruption = || {
        let mut conditions = status.conditions.iter().flatten();
        let found = conditions.find(|c| c.type_ == "DisruptionTarget" && c.status == "True")?;
        let reason = found.reason.as_deref().unwrap_or("no reason given");
        let message = format!("the pod was disrupted: {reason}");
        Some(failed(ReasonCode::WorkloadFailed, message))
    };
    match final_phase(status) {
        Some(Phase::Succeeded) => Some(Ending::Succeeded),
        Some(Phase::Rejected) => {
            let reason = status.reason.as_deref().unwrap_or("no reason given");
            let message = format!("the node's kubelet rejected the pod: {reason}");
            Some(failed(ReasonCode::NodeLost, message))
        }
        Some(_) => disruption().or_else(|| Some(pod_failure(status))),
        None if deleted => disruption().or(Some(Ending::Deleted)),
        None => None,
    }
}

fn pod_failure(status: &PodStatus) -> Ending {
    match crate::slurm_progress(status).and_then(|progress| progress.reason) {
        Some(reason) if reason.code == ReasonCode::Deleted => return Ending::Deleted,
        Some(reason) => return Ending::Failed(reason),
        None => {}
    }
    let containers = status.init_container_statuses.iter().flatten();
    let mut containers = (status.container_statuses.iter().flatten()).chain(containers);
    let exit = containers.find_map(|container| {
        let ended = container.state.as_ref()?.terminated.as_ref()?;
        let why = ended.reason.as_ref().filter(|reason| *reason != "Error");
        let why = why.map(|why| format!(" ({why})")).unwrap_or_default();
        let (name, code) = (&container.name, ended.exit_code);
        (code != 0).then(|| format!("container {name} exited with code {code}{why}"))
    });
    let message = match (status.reason.as_deref(), exit) {
        (Some("DeadlineExceeded"), _) => {
            return failed(
                ReasonCode::TimeLimit,
                "the pod outran activeDeadlineSeconds",
            );
        }
        (Some(reason), _) => format!("the pod failed: {reason}"),
        (None, Some(exit)) => exit,
        (None, None) => "the pod failed".into(),
    };
    failed(ReasonCode::WorkloadFailed, message)
}

/// A Job's result, as soon as its controller has decided it.
pub fn job_ending(status: &JobStatus) -> Option<Ending> {
    let holds = |types: [&str; 2]| {
        let mut conditions = status.conditions.iter().flatten();
        conditions.find(|c| c.status == "True" && types.contains(&c.type_.as_str()))
    };
    let Some(failure) = holds(["Failed", "FailureTarget"]) else {
        return holds(["Complete", "SuccessCriteriaMet"]).map(|_| Ending::Succeeded);
    };
    Some(match failure.reason.as_deref() {
        Some("DeadlineExceeded") => failed(ReasonCode::TimeLimit, "the Job outran its time limit"),
        Some(reason) => failed(
            ReasonCode::WorkloadFailed,
            format!("the Job failed: {reason}"),
        ),
        None => failed(ReasonCode::WorkloadFailed, "the Job failed"),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn told(ending: Option<Ending>) -> String {
        match ending {
            Some(Ending::Failed(reason)) => reason.to_string(),
            other => format!("{other:?}"),
        }
    }

    fn pod(status: Value, deleted: bool) -> String {
        told(pod_ending(&from_value(status).unwrap(), deleted))
    }

    #[test]
    fn a_failure_gives_the_exit_code_but_not_the_termination_message() {
        let ended = json!({"exitCode": 137, "reason": "OOMKilled", "message": "hunter2"});
        let containers = json!([{"name": "main", "state": {"terminated": ended}}]);
        assert_eq!(
            pod(
                json!({"phase": "Failed", "containerStatuses": containers}),
                false
            ),
            "WorkloadFailed: container main exited with code 137 (OOMKilled)"
        );
    }

    #[test]
    fn a_disruption_counts_only_once_the_pod_goes() {
        let target = json!({"type": "DisruptionTarget", "status": "True", "reason": "Drained"});
        let status = json!({"phase": "Running", "conditions": [target]});
        assert_eq!(pod(status.clone(), false), "None");
        assert_eq!(
            pod(status, true),
            "WorkloadFailed: the pod was disrupted: Drained"
        );
        assert_eq!(pod(json!({"phase": "Running"}), true), "Some(Deleted)");
        assert_eq!(pod(json!({"phase": "Succeeded"}), true), "Some(Succeeded)");
    }

    #[test]
    fn a_kubelets_rejection_is_a_lost_node() {
        let status = json!({"phase": "Failed", "reason": "OutOfcpu"});
        assert!(pod(status, false).starts_with("NodeLost"));
    }

    #[test]
    fn a_job_ends_with_its_interim_condition() {
        let job = |kind, status, reason| {
            let conditions = json!([{"type": kind, "status": status, "reason": reason}]);
            told(job_ending(
                &from_value(json!({"conditions": conditions})).unwrap(),
            ))
        };
        assert_eq!(job("SuccessCriteriaMet", "True", ""), "Some(Succeeded)");
        assert_eq!(job("Failed", "False", ""), "None");
        assert!(job("FailureTarget", "True", "DeadlineExceeded").starts_with("TimeLimit"));
    }

    #[test]
    fn only_a_kubelets_out_of_memory_is_a_rejection() {
        let phase = |reason: &str| {
            final_phase(&PodStatus {
                phase: Some("Failed".into()),
                reason: Some(reason.into()),
                ..PodStatus::default()
            })
        };
        assert_eq!(phase("OutOfmemory"), Some(Phase::Rejected));
        assert_eq!(phase("OutOfMemory"), Some(Phase::Failed));
    }
}
