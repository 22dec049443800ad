//! A pod's state, as its supervisor records it.

use std::{
    cell::RefCell,
    io,
    net::IpAddr,
    path::PathBuf,
    time::{SystemTime, UNIX_EPOCH},
};

use nix::sys::signal::Signal;
use prost::Message;
use sluice_proto::internal::{
    ContainerReport, ContainerRunning, ContainerTerminated, ContainerWaiting, PodContainer,
    PodState, PodStatePhase, PodStateReason, ResolvedPod, TerminatedReason, WaitingReason,
    container_report::State,
};

use crate::{files::replace, node};

/// Begins the message of a container that a probe or a hook has had stopped.
pub(crate) const STOPPED_BECAUSE: &str = "stopped because";

/// Why a pod ends, when not simply because its containers did.
#[derive(Clone)]
pub(crate) struct Cause {
    pub(crate) reason: PodStateReason,
    pub(crate) message: String,
}

impl Cause {
    pub(crate) fn new(reason: PodStateReason, message: impl Into<String>) -> Self {
        Self {
            reason,
            message: message.into(),
        }
    }

    /// A pod that is told to stop may still succeed.
    fn is_from_outside(&self) -> bool {
        matches!(
            self.reason,
            PodStateReason::StopRequested | PodStateReason::Signalled
        )
    }
}

impl From<io::Error> for Cause {
    fn from(error: io::Error) -> Self {
        Self::new(
            PodStateReason::SupervisorFailed,
            format!("the pod's supervisor failed: {error}"),
        )
    }
}

pub(crate) struct Status {
    path: PathBuf,
    state: RefCell<PodState>,
}

impl Status {
    pub(crate) fn new(pod: &ResolvedPod, address: IpAddr, path: PathBuf) -> Self {
        let reason = match pod.init_containers.is_empty() {
            true => WaitingReason::ContainerCreating,
            false => WaitingReason::PodInitializing,
        };
        let report = |container: &PodContainer| ContainerReport {
            name: container.name.clone(),
            state: Some(waiting(reason, String::new())),
            ..Default::default()
        };
        let state = PodState {
            phase: PodStatePhase::Pending.into(),
            ip: address.to_string(),
            host: node::name(),
            started_at_millis: Some(now()),
            init_containers: pod.init_containers.iter().map(report).collect(),
            containers: pod.containers.iter().map(report).collect(),
            ..Default::default()
        };
        Self {
            path,
            state: RefCell::new(state),
        }
    }

    pub(crate) fn save(&self) -> io::Result<()> {
        replace(&self.path, &self.state.borrow().encode_to_vec())
    }

    /// A failed write stops no container: the next one carries the change too.
    pub(crate) fn update(&self, name: &str, change: impl FnOnce(&mut ContainerReport)) {
        {
            let state = &mut *self.state.borrow_mut();
            let mut reports = state
                .init_containers
                .iter_mut()
                .chain(&mut state.containers);
            if let Some(report) = reports.find(|report| report.name == name) {
                change(report);
                if !matches!(report.state, Some(State::Running(_))) {
                    let start = unready(name);
                    state
                        .warnings
                        .retain(|warning| !warning.starts_with(&start));
                }
            }
            let has_run = |report: &ContainerReport| {
                !matches!(report.state, Some(State::Waiting(_)))
                    || report.last_termination.is_some()
            };
            if state.containers.iter().all(has_run) {
                state.set_phase(PodStatePhase::Running);
            }
        }
        if let Err(error) = self.save() {
            eprintln!("the pod's state cannot be written: {error}");
        }
    }

    pub(crate) fn warn(&self, warning: String) {
        let warnings = &mut self.state.borrow_mut().warnings;
        if !warnings.contains(&warning) {
            warnings.push(warning);
        }
    }

    /// Says how a container is that runs, and why it is not ready if that is known.
    pub(crate) fn running(&self, name: &str, running: ContainerRunning, why: Option<String>) {
        let state = self.state.borrow();
        let (running, mut warnings) = (Some(State::Running(running)), state.warnings.clone());
        let start = unready(name);
        warnings.retain(|warning| !warning.starts_with(&start));
        warnings.extend(why.map(|why| start + &why));
        let mut reports = state.init_containers.iter().chain(&state.containers);
        let is_known = reports.any(|report| report.name == name && report.state == running)
            && warnings.len() == state.warnings.len()
            && warnings
                .iter()
                .all(|warning| state.warnings.contains(warning));
        drop(state);
        // A probe gives the same verdict again and again.
        if !is_known {
            self.state.borrow_mut().warnings = warnings;
            self.update(name, |report| report.state = running);
        }
    }

    /// Records the end, and returns whether the pod succeeded.
    pub(crate) fn finish(&self, pod: &ResolvedPod, cause: Option<Cause>) -> io::Result<bool> {
        let mut state = self.state.borrow_mut();
        let is_completed = |report| has_ended(report, TerminatedReason::Completed);
        let completed = !state.containers.is_empty() && state.containers.iter().all(is_completed);
        let succeeded = completed && cause.as_ref().is_none_or(Cause::is_from_outside);
        if let Some(cause) = cause.or_else(|| out_of_memory(pod, &state)) {
            state.set_reason(cause.reason);
            state.message = cause.message;
        } else if !succeeded {
            state.message = probe_failure(&state).unwrap_or_default();
        }
        state.set_phase(if succeeded {
            PodStatePhase::Succeeded
        } else {
            PodStatePhase::Failed
        });
        state.ended_at_millis = Some(now());
        drop(state);
        self.save().map(|()| succeeded)
    }
}

/// How the warning begins that a container has while it is not ready.
fn unready(name: &str) -> String {
    format!("container {name:?} is not ready: ")
}

fn has_ended(report: &ContainerReport, reason: TerminatedReason) -> bool {
    matches!(&report.state, Some(State::Terminated(end)) if end.reason() == reason)
}

/// Names the first container, other than a sidecar, that was killed for its memory.
fn out_of_memory(pod: &ResolvedPod, state: &PodState) -> Option<Cause> {
    let inits = state.init_containers.iter().zip(&pod.init_containers);
    let inits = inits.filter(|(_, spec)| !spec.sidecar);
    let mut reports = inits.map(|(report, _)| report).chain(&state.containers);
    let killed = reports.find(|report| has_ended(report, TerminatedReason::OomKilled))?;
    let message = format!("container {:?} exceeded its memory limit", killed.name);
    Some(Cause::new(PodStateReason::OutOfMemory, message))
}

/// Names the first container that failed after a probe or a hook had it stopped.
fn probe_failure(state: &PodState) -> Option<String> {
    state
        .containers
        .iter()
        .find_map(|report| match &report.state {
            Some(State::Terminated(end))
                if end.exit_code != 0 && end.message.starts_with(STOPPED_BECAUSE) =>
            {
                let (name, code) = (&report.name, end.exit_code);
                Some(format!(
                    "container {name} exited with code {code}: it was {}",
                    end.message
                ))
            }
            _ => None,
        })
}

pub(crate) fn now() -> i64 {
    let elapsed = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default();
    i64::try_from(elapsed.as_millis()).unwrap_or(i64::MAX)
}

pub(crate) fn waiting(reason: WaitingReason, message: String) -> State {
    State::Waiting(ContainerWaiting {
        reason: reason.into(),
        message,
    })
}

pub(crate) fn terminated(
    exit_code: i32,
    reason: TerminatedReason,
    started_at_millis: i64,
) -> ContainerTerminated {
    let signal = Signal::try_from(exit_code.saturating_sub(128));
    let message = match (reason, exit_code, signal) {
        (TerminatedReason::OomKilled, ..) => "killed for exceeding its memory limit".into(),
        (_, 0, _) => "finished successfully".into(),
        (_, 126, _) => "exit code 126: a command could not be executed".into(),
        (_, 127, _) => "exit code 127: a command was not found".into(),
        (_, _, Ok(signal)) => format!("exit code {exit_code}: ended by {signal}"),
        (TerminatedReason::StartError, ..) => {
            "Apptainer could not start it; its log says why".into()
        }
        _ => format!("exit code {exit_code}: the program reported an error"),
    };
    ContainerTerminated {
        exit_code,
        reason: reason.into(),
        message,
        started_at_millis,
        finished_at_millis: now(),
    }
}
