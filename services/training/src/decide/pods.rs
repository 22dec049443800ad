//! What a pod's status means for its job.

use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodStatus};
use kube::ResourceExt;
use sluice_model::{Ending, Reason, ReasonCode};
use sluice_workloads::{pod_ending, slurm_progress};

use crate::spec::Restart;

/// From here up, an exit code means that a signal ended the process.
const SIGNALLED: i32 = 128;
/// Why a healthy container waits.
const ROUTINE_WAITS: [&str; 4] = [
    "ContainerCreating",
    "PodInitializing",
    "SlurmPending",
    "SlurmFull",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Health {
    Pending,
    Running,
    Succeeded,
    Failed,
    /// Deleted or disrupted. However it exits, that is no result of its own.
    Lost,
}

impl Health {
    pub(super) fn of(pod: &Pod) -> Self {
        let conditions = pod
            .status
            .iter()
            .flat_map(|it| it.conditions.iter().flatten());
        let mut holding = conditions.filter(|it| it.status == "True");
        let is_lost = pod.metadata.deletion_timestamp.is_some()
            || holding.any(|it| it.type_ == "DisruptionTarget")
            || failure(pod).is_some_and(|why| why.code == ReasonCode::Preempted);
        match phase(pod) {
            _ if is_lost => Self::Lost,
            "Running" => Self::Running,
            "Succeeded" => Self::Succeeded,
            "Failed" => Self::Failed,
            _ => Self::Pending,
        }
    }

    pub(super) fn is_active(self) -> bool {
        matches!(self, Self::Pending | Self::Running)
    }
}

fn phase(pod: &Pod) -> &str {
    let phase = pod.status.as_ref().and_then(|it| it.phase.as_deref());
    phase.unwrap_or("Pending")
}

pub(super) fn has_ended(pod: &Pod) -> bool {
    matches!(phase(pod), "Succeeded" | "Failed")
}

pub(super) fn is_bound(pod: &Pod) -> bool {
    pod.spec.as_ref().is_some_and(|it| it.node_name.is_some())
}

/// When its node took it on, in milliseconds. On Slurm that is not when it was bound.
pub(super) fn started_at(pod: &Pod) -> Option<i64> {
    let status = pod.status.as_ref()?;
    let awaits_slurm = slurm_progress(status).is_some_and(|it| it.node.is_none());
    let time = status.start_time.as_ref().filter(|_| !awaits_slurm)?;
    Some(time.0.as_millisecond())
}

fn failure(pod: &Pod) -> Option<Reason> {
    match pod_ending(pod.status.as_ref()?, false)? {
        Ending::Failed(reason) => Some(reason),
        _ => None,
    }
}

pub(super) fn is_out_of_time(pod: &Pod) -> bool {
    failure(pod).is_some_and(|why| why.code == ReasonCode::TimeLimit)
}

pub(super) fn obituary(pod: &Pod) -> String {
    match failure(pod) {
        Some(why) => format!("pod {} failed: {}", pod.name_any(), why.message()),
        None => format!("pod {} failed", pod.name_any()),
    }
}

/// Init containers come first.
fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    fn both(status: &PodStatus) -> [&Option<Vec<ContainerStatus>>; 2] {
        [&status.init_container_statuses, &status.container_statuses]
    }
    pod.status.iter().flat_map(both).flatten().flatten()
}

fn bad_exit(container: &ContainerStatus) -> Option<i32> {
    let ended = container.state.as_ref()?.terminated.as_ref()?;
    Some(ended.exit_code).filter(|code| *code != 0)
}

/// Whether a failed pod is to be tried again.
pub(super) fn is_retried(pod: &Pod, policy: Restart, main: &str) -> bool {
    let mains = containers(pod).filter(|container| container.name == main);
    let code = mains.chain(containers(pod)).find_map(bad_exit);
    match policy {
        _ if failure(pod).is_some_and(|why| is_hopeless(why.code)) => false,
        Restart::Always | Restart::OnFailure => true,
        Restart::ExitCode => code.is_none_or(|code| code >= SIGNALLED),
        Restart::Never | Restart::Unset => false,
    }
}

/// Slurm would say the same to a replacement.
fn is_hopeless(code: ReasonCode) -> bool {
    matches!(
        code,
        ReasonCode::SlurmRefused | ReasonCode::Unsupported | ReasonCode::Unsatisfiable
    )
}

pub(super) fn restarts(pod: &Pod) -> u32 {
    let counts = containers(pod).map(|it| it.restart_count.try_into().unwrap_or(0));
    counts.fold(0, u32::saturating_add)
}

/// An event's reason and message, if something is wrong. What containers wrote is never quoted.
pub(super) fn trouble(pod: &Pod) -> Option<(&str, String)> {
    if Health::of(pod) == Health::Failed {
        return Some(("PodFailed", obituary(pod)));
    }
    containers(pod).find_map(|container| {
        let about = format!("pod {}: container {}", pod.name_any(), container.name);
        if let Some(code) = bad_exit(container).filter(|_| Health::of(pod).is_active()) {
            return Some((
                "ContainerFailed",
                format!("{about} exited with code {code}"),
            ));
        }
        let waiting = container.state.as_ref()?.waiting.as_ref()?;
        let reason = waiting.reason.as_deref()?;
        (!ROUTINE_WAITS.contains(&reason))
            .then(|| (reason, format!("{about} is waiting: {reason}")))
    })
}
