//! A launch as controllers see it.

use sluice_proto::internal::{
    ContainerTerminated, Launch, LaunchEnding, LaunchPod, LaunchState, PodState, PodStatePhase,
    PodStateReason, TerminatedReason, container_report::State,
};

use crate::{
    judge::{SIGKILL_EXIT, is_cut_short, is_final, was_killed},
    record::{Cause, Ending, Member, Record, tidy},
};

/// How long a pod's end is kept back for Slurm to explain it.
const EXPLANATION_MILLIS: i64 = 300_000;

/// `waiting` is Slurm's pending reason, or why the submission has not got through.
pub(crate) fn view(
    record: &Record,
    states: &[Option<PodState>],
    waiting: &str,
    previous: &Launch,
    now: i64,
) -> Launch {
    let cause = record.cause.as_ref().filter(|_| record.has_ended());
    let (state, message) = match (cause, record.job) {
        (Some(cause), _) => (LaunchState::Ended, cause.message.clone()),
        _ if record.started_at.is_some() => (LaunchState::Running, String::new()),
        (_, None) => (LaunchState::Submitting, tidy(waiting)),
        _ if !record.released => (LaunchState::Held, String::new()),
        _ => (LaunchState::Pending, tidy(&in_words(waiting))),
    };
    let ending = cause.map_or(LaunchEnding::Unspecified, |cause| cause.ending.into());
    let all_final = states.iter().all(|state| is_final(state.as_ref()));
    let pod = |(index, (member, state)): (usize, (&Member, &Option<PodState>))| {
        let mut pod = LaunchPod {
            uid: member.uid.clone(),
            name: member.name.clone(),
            node: state.as_ref().map(|s| s.host.clone()).unwrap_or_default(),
            state: state.clone(),
            ..LaunchPod::default()
        };
        match (cause, state) {
            (Some(cause), _) if member.cut_short => {
                pod.state = Some(fail(state.clone(), cause, record.ended_at));
                pod.set_ending(ending);
            }
            (None, Some(state)) if awaits_explanation(member, state, all_final, now) => {
                pod.state = previous.pods.get(index).and_then(|pod| pod.state.clone());
            }
            _ => {}
        }
        pod
    };
    let pods = record.members.iter().zip(states).enumerate();
    let word = first_word(waiting);
    let is_told = state == LaunchState::Pending && !["None", "JobHeldUser"].contains(&word);
    Launch {
        name: record.name.clone(),
        partition: record.partition.clone(),
        namespace: record.namespace.clone(),
        slurm_id: record.job.map(|id| id.0),
        state: state.into(),
        pending_reason: if is_told { tidy(word) } else { String::new() },
        message,
        ending: ending.into(),
        started_at_millis: record.started_at,
        pods: pods.map(pod).collect(),
        paused: false,
        full: false,
    }
}

/// A pod's final phase is written once, so it must not be told before the reason is known.
fn awaits_explanation(member: &Member, state: &PodState, all_final: bool, now: i64) -> bool {
    let waited = now.saturating_sub(state.ended_at_millis.unwrap_or(now));
    is_final(Some(state))
        && waited < EXPLANATION_MILLIS
        && (is_cut_short(member, Some(state), None) || (all_final && was_killed(state)))
}

fn fail(state: Option<PodState>, cause: &Cause, at: Option<i64>) -> PodState {
    let mut state = state.unwrap_or_default();
    let out_of_memory = cause.ending == Ending::OutOfMemory;
    state.set_phase(PodStatePhase::Failed);
    state.message.clone_from(&cause.message);
    state.ended_at_millis = state.ended_at_millis.or(at);
    if out_of_memory {
        state.set_reason(PodStateReason::OutOfMemory);
    }
    for container in state
        .init_containers
        .iter_mut()
        .chain(&mut state.containers)
    {
        if let Some(State::Running(running)) = &container.state {
            container.state = Some(State::Terminated(ContainerTerminated {
                exit_code: SIGKILL_EXIT,
                reason: TerminatedReason::Error.into(),
                message: "It was still running when its Slurm job ended".into(),
                started_at_millis: running.started_at_millis,
                finished_at_millis: at.unwrap_or_default(),
            }));
        }
        if let Some(State::Terminated(end)) = &mut container.state
            && out_of_memory
            && end.exit_code == SIGKILL_EXIT
        {
            end.set_reason(TerminatedReason::OomKilled);
        }
    }
    state
}

/// Slurm may follow a reason with details, as in `ReqNodeNotAvail, UnavailableNodes:n1`.
fn first_word(reason: &str) -> &str {
    reason.split([',', ' ']).next().unwrap_or_default()
}

fn in_words(reason: &str) -> String {
    let words = match first_word(reason) {
        "" | "None" | "JobHeldUser" => return "Waiting for Slurm to schedule it".into(),
        "Resources" => "for nodes to become free",
        "Priority" => "behind jobs of higher priority",
        "Dependency" => "for another job",
        "BeginTime" => "for its start time",
        "Licenses" => "for a licence",
        "Reservation" => "for its reservation",
        "JobHeldAdmin" => "for an administrator to release it",
        "PartitionDown" | "PartitionInactive" => "for its partition to open",
        "ReqNodeNotAvail" | "NodeDown" | "Nodes" => "for nodes that are down or reserved",
        word if word.starts_with("QOS") || word.starts_with("Assoc") => "at an account's limit",
        _ => return format!("Waiting in Slurm ({reason})"),
    };
    format!("Waiting in Slurm {words} ({reason})")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_that_obeyed_a_signal_is_never_shown_as_succeeded() {
        let mut record = Record {
            members: vec![Member::default()],
            started_at: Some(0),
            ..Record::default()
        };
        let states = [Some(PodState {
            phase: PodStatePhase::Succeeded.into(),
            reason: PodStateReason::Signalled.into(),
            ..PodState::default()
        })];
        let before = view(&record, &states, "", &Launch::default(), 0);
        assert_eq!(before.pods[0].state, None);

        record.cause = Some(Cause::new(Ending::TimeLimit, "Too late"));
        (record.ended_at, record.members[0].cut_short) = (Some(1), true);
        let pod = view(&record, &states, "", &before, 1).pods.remove(0);
        assert_eq!(pod.ending(), LaunchEnding::TimeLimit);
        assert_eq!(pod.state.unwrap().phase(), PodStatePhase::Failed);
    }
}
