//! What Slurm has done with a pod, as a pod's status.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::{
    api::core::v1::{
        Container, ContainerState, ContainerStateRunning, ContainerStateTerminated,
        ContainerStateWaiting, ContainerStatus, HostIP, Pod, PodCondition, PodIP, PodStatus,
    },
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use sluice_model::{Reason, ReasonCode, SlurmId, SlurmProgress};
use sluice_proto::internal::{
    ContainerReport, ContainerTerminated, Launch, LaunchEnding, LaunchPod, LaunchState, PodState,
    PodStatePhase, PodStateReason, TerminatedReason, WaitingReason, container_report::State,
};
use sluice_workloads::{
    final_phase,
    keys::{SLURM_JOB_ID, SLURM_NODE},
    slurm_conditions, slurm_progress,
};

/// HPK's annotation, which its users' tools read.
const HPK_ID: &str = "pod.hpk/id";
/// The same as the bridge's first words after the release, which so cost no write.
const SUBMITTED: &str = "Waiting for Slurm to schedule it";

/// The least time between two writes of a pod's status, unless something waits for the second.
const QUIET: Duration = Duration::from_millis(500);
/// The same for news that a pod is still on its way to running, which a brief one soon outdates.
const QUIET_WHILE_PENDING: Duration = Duration::from_secs(3);

/// What there is to say of a pod. Whatever is absent stays as it was last told.
#[derive(Debug, Default)]
pub(super) struct Observation {
    progress: SlurmProgress,
    state: Option<PodState>,
    /// Whatever its containers returned.
    has_failed: bool,
}

impl Observation {
    pub(super) fn waiting(reason: Reason) -> Self {
        let mut observation = Self::default();
        observation.progress.reason = Some(reason);
        observation
    }

    pub(super) fn failed(reason: Reason) -> Self {
        Self {
            has_failed: true,
            ..Self::waiting(reason)
        }
    }

    pub(super) fn of(launch: &Launch, pod: &LaunchPod, deleting: bool, expired: bool) -> Self {
        let mut observation = match (failure(pod, deleting, expired), launch.state()) {
            (Some(reason), _) => Self::failed(reason),
            (None, LaunchState::Running | LaunchState::Ended) => Self::default(),
            (None, _) if launch.full => {
                Self::waiting(Reason::new(ReasonCode::SlurmFull, &launch.message))
            }
            (None, _) if launch.paused => {
                Self::waiting(Reason::new(ReasonCode::SlurmPaused, &launch.message))
            }
            (None, _) if launch.message.is_empty() => {
                Self::waiting(Reason::new(ReasonCode::SlurmPending, SUBMITTED))
            }
            (None, _) => Self::waiting(Reason::new(ReasonCode::SlurmPending, &launch.message)),
        };
        observation.progress.id = launch.slurm_id.map(SlurmId);
        observation.progress.node = (!pod.node.is_empty()).then(|| pod.node.as_str().into());
        observation.state.clone_from(&pod.state);
        observation
    }
}

/// Absent until the pod has ended.
pub(super) fn last_state(pod: &LaunchPod) -> Option<&PodState> {
    let has_ended =
        |s: &&PodState| matches!(s.phase(), PodStatePhase::Succeeded | PodStatePhase::Failed);
    pod.state.as_ref().filter(has_ended)
}

/// Why a pod has failed, unless that is simply its containers' doing.
fn failure(pod: &LaunchPod, deleting: bool, expired: bool) -> Option<Reason> {
    use {LaunchEnding as E, PodStateReason as R, ReasonCode as C};
    let state = last_state(pod)?;
    let out_of_time = || Some(Reason::new(C::TimeLimit, "it reached its time limit"));
    let code = match (pod.ending(), state.reason()) {
        (E::Stopped, _) | (_, R::StopRequested) if deleting => {
            return (state.phase() == PodStatePhase::Failed)
                .then(|| Reason::new(C::Deleted, "it was deleted"));
        }
        (E::Stopped, _) if expired => return out_of_time(),
        (E::TimeLimit, _) => C::TimeLimit,
        (E::NodeFailure, _) => C::NodeLost,
        (E::Refused | E::Unsatisfiable, _) => C::SlurmRefused,
        (E::Lost, _) => C::OutcomeUnknown,
        (E::OutOfMemory, _) | (_, R::OutOfMemory) => C::OutOfMemory,
        (E::Stopped | E::Cancelled | E::Preempted | E::LaunchFailure, _) => C::SlurmEnded,
        // Nothing else stops a pod, and the order to do so may be from an earlier term.
        (_, R::StopRequested) => return out_of_time(),
        (_, R::Signalled | R::SupervisorFailed) => C::SlurmEnded,
        (_, R::ImagePullFailed) => C::ImagePullFailed,
        (_, R::VolumeFailed | R::ContainerConfigInvalid) => C::WorkloadFailed,
        // A probe or a hook had a container stopped, which its exit code does not say.
        (_, R::Unspecified) if !state.message.is_empty() => C::WorkloadFailed,
        (_, R::Unspecified) => return None,
    };
    Some(Reason::new(code, &state.message))
}

/// A pod's next status, and its annotations to match.
#[derive(Debug)]
pub(super) struct Update {
    pub(super) status: PodStatus,
    pub(super) annotations: BTreeMap<String, String>,
    /// How long after the last write this one is due. A release waits for the id, and a slot for the end.
    pub(super) delay: Duration,
}

impl Update {
    /// Absent if the pod says all this already.
    pub(super) fn of(pod: &Pod, observation: &Observation) -> Option<Self> {
        let old = pod.status.clone().unwrap_or_default();
        let told = slurm_progress(&old).unwrap_or_default();
        let progress = SlurmProgress {
            id: observation.progress.id.or(told.id),
            node: observation.progress.node.clone().or(told.node),
            reason: observation.progress.reason.clone(),
        };
        let status = status(pod, &old, observation, &progress);
        let before = pod.metadata.annotations.clone().unwrap_or_default();
        let mut annotations = before.clone();
        for (key, value) in [
            (SLURM_JOB_ID, progress.id.map(|id| id.0.to_string())),
            (HPK_ID, progress.id.map(|id| format!("slurm://{}", id.0))),
            (SLURM_NODE, progress.node.map(|node| node.to_string())),
        ] {
            annotations.remove(key);
            annotations.extend(value.map(|value| (key.to_owned(), value)));
        }
        let is_routine =
            |reason: &Option<Reason>| reason.iter().all(|it| it.code == ReasonCode::SlurmPending);
        let is_pending = status.phase.as_deref() == Some("Pending");
        let delay = if progress.id != told.id || final_phase(&status).is_some() {
            Duration::ZERO
        } else if is_pending && is_routine(&told.reason) && is_routine(&progress.reason) {
            QUIET_WHILE_PENDING
        } else {
            QUIET
        };
        (status != old || annotations != before).then_some(Self {
            status,
            annotations,
            delay,
        })
    }
}

fn status(
    pod: &Pod,
    old: &PodStatus,
    observation: &Observation,
    progress: &SlurmProgress,
) -> PodStatus {
    let mut status = old.clone();
    let state = observation.state.as_ref();
    let phase = match state.map(PodState::phase) {
        _ if observation.has_failed => "Failed",
        Some(PodStatePhase::Failed) => "Failed",
        Some(PodStatePhase::Succeeded) => "Succeeded",
        Some(PodStatePhase::Running) => "Running",
        _ => old.phase.as_deref().unwrap_or("Pending"),
    };
    status.phase = Some(phase.into());
    let reason = progress.reason.as_ref();
    status.reason = reason.map(|reason| word(reason).into());
    let warnings = || filled(&state?.warnings.join("; "));
    status.message = reason.and_then(|r| filled(r.message())).or_else(warnings);
    if let Some(state) = state {
        status.start_time = (status.start_time).or(state.started_at_millis.and_then(time));
    }
    if let Some(ip) = state.and_then(|state| filled(&state.ip)) {
        (status.pod_ip, status.host_ip) = (Some(ip.clone()), Some(ip.clone()));
        status.pod_ips = Some(vec![PodIP { ip: ip.clone() }]);
        status.host_ips = Some(vec![HostIP { ip }]);
    }

    let spec = pod.spec.as_ref();
    let init = spec.and_then(|spec| spec.init_containers.as_deref());
    let (init, main) = (
        init.unwrap_or_default(),
        spec.map_or(&[][..], |s| &s.containers),
    );
    let all =
        |specs: &[Container], old: &Option<Vec<_>>, reports: Option<&Vec<ContainerReport>>| {
            let one = |spec: &Container| {
                let old = old
                    .iter()
                    .flatten()
                    .find(|c: &&ContainerStatus| c.name == spec.name);
                let report = reports.into_iter().flatten().find(|c| c.name == spec.name);
                container(spec, old, report, observation)
            };
            specs.iter().map(one).collect::<Vec<_>>()
        };
    let reports = state.map(|state| &state.init_containers);
    let mut inits = all(init, &old.init_container_statuses, reports);
    let mains = all(main, &old.container_statuses, state.map(|s| &s.containers));
    for (spec, status) in init.iter().zip(&mut inits) {
        if spec.restart_policy.is_none() {
            let ended = status.state.as_ref().and_then(|s| s.terminated.as_ref());
            status.ready = ended.is_some_and(|ended| ended.exit_code == 0);
        }
    }
    let inits_are_ready = inits.iter().all(|container| container.ready);
    let has_begun = |c: &ContainerStatus| c.state.iter().any(|s| s.waiting.is_none());
    let initialized = inits_are_ready || phase == "Running" || mains.iter().any(has_begun);
    let ready = phase == "Running" && inits_are_ready && mains.iter().all(|c| c.ready);
    status.init_container_statuses = (!inits.is_empty()).then_some(inits);
    status.container_statuses = Some(mains);

    let mut ours = slurm_conditions(progress);
    for (kind, holds) in [
        ("Initialized", initialized),
        ("ContainersReady", ready),
        ("Ready", ready),
    ] {
        ours.push(PodCondition {
            type_: kind.into(),
            status: if holds { "True" } else { "False" }.into(),
            ..PodCondition::default()
        });
    }
    set_conditions(status.conditions.get_or_insert_default(), ours);
    status
}

/// Others' conditions are kept, and so is the time of any that has not changed.
fn set_conditions(conditions: &mut Vec<PodCondition>, ours: Vec<PodCondition>) {
    for mut new in ours {
        new.last_transition_time = time(sluice_runtime::now().0);
        match conditions.iter_mut().find(|old| old.type_ == new.type_) {
            Some(old) => {
                if old.status == new.status {
                    new.last_transition_time = old.last_transition_time.take();
                }
                *old = new;
            }
            None => conditions.push(new),
        }
    }
}

fn container(
    spec: &Container,
    old: Option<&ContainerStatus>,
    report: Option<&ContainerReport>,
    observation: &Observation,
) -> ContainerStatus {
    let mut status = old.cloned().unwrap_or_default();
    status.name.clone_from(&spec.name);
    status.image = spec.image.clone().unwrap_or_default();
    let mut state = status.state.take().unwrap_or_default();
    let waiting = |reason: &str, message: &str| ContainerState {
        waiting: Some(ContainerStateWaiting {
            reason: Some(reason.into()),
            message: filled(message),
        }),
        ..ContainerState::default()
    };
    let reason = observation.progress.reason.as_ref();
    state = match (report.and_then(|report| report.state.as_ref()), reason) {
        (Some(State::Terminated(end)), _) => terminated(end),
        (Some(State::Running(running)), _) => ContainerState {
            running: Some(ContainerStateRunning {
                started_at: time(running.started_at_millis),
            }),
            ..ContainerState::default()
        },
        (None, _) if state.running.is_some() && observation.has_failed => unknown_end(state),
        (None, _) if state.running.is_some() || state.terminated.is_some() => state,
        (Some(State::Waiting(why)), _) if reason.is_none() || is_own_fault(why.reason()) => {
            waiting(waiting_word(why.reason()), &why.message)
        }
        (_, Some(reason)) => waiting(word(reason), reason.message()),
        (_, None) => waiting("ContainerCreating", ""),
    };
    if let Some(report) = report {
        status.restart_count = report.restart_count.try_into().unwrap_or(i32::MAX);
        status.last_state = report.last_termination.as_ref().map(terminated);
    }
    status.last_state.get_or_insert_default();
    match report.and_then(|report| report.state.as_ref()) {
        Some(State::Running(running)) => {
            (status.started, status.ready) = (Some(!running.starting), !running.unready)
        }
        // It stays as it was last told.
        None if state.running.is_some() => {}
        _ => (status.started, status.ready) = (Some(false), false),
    }
    status.state = Some(state);
    status
}

fn is_own_fault(reason: WaitingReason) -> bool {
    matches!(
        reason,
        WaitingReason::ErrImagePull | WaitingReason::CreateContainerConfigError
    )
}

fn waiting_word(reason: WaitingReason) -> &'static str {
    match reason {
        WaitingReason::Unspecified | WaitingReason::ContainerCreating => "ContainerCreating",
        WaitingReason::PodInitializing => "PodInitializing",
        WaitingReason::CrashLoopBackOff => "CrashLoopBackOff",
        WaitingReason::ErrImagePull => "ErrImagePull",
        WaitingReason::CreateContainerConfigError => "CreateContainerConfigError",
    }
}

fn terminated(end: &ContainerTerminated) -> ContainerState {
    let reason = match end.reason() {
        TerminatedReason::Completed => "Completed",
        TerminatedReason::Unspecified | TerminatedReason::Error => "Error",
        TerminatedReason::OomKilled => "OOMKilled",
        TerminatedReason::StartError => "StartError",
    };
    ContainerState {
        terminated: Some(ContainerStateTerminated {
            exit_code: end.exit_code,
            reason: Some(reason.into()),
            message: filled(&end.message),
            started_at: time(end.started_at_millis),
            finished_at: time(end.finished_at_millis),
            ..ContainerStateTerminated::default()
        }),
        ..ContainerState::default()
    }
}

/// As a kubelet reports a container that it has lost.
fn unknown_end(state: ContainerState) -> ContainerState {
    ContainerState {
        terminated: Some(ContainerStateTerminated {
            exit_code: 137,
            reason: Some("ContainerStatusUnknown".into()),
            message: Some("Its end was not seen".into()),
            started_at: state.running.and_then(|running| running.started_at),
            ..ContainerStateTerminated::default()
        }),
        ..ContainerState::default()
    }
}

/// Kubernetes' own word, where it has one.
fn word(reason: &Reason) -> &'static str {
    match reason.code {
        ReasonCode::TimeLimit => "DeadlineExceeded",
        code => code.as_str(),
    }
}

fn filled(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.to_owned())
}

/// The API server keeps whole seconds.
fn time(millis: i64) -> Option<Time> {
    let stamp = Timestamp::from_second(millis / 1000).ok();
    stamp.filter(|_| millis > 0).map(Time)
}
