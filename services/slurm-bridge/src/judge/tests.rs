use sluice_proto::internal::{ContainerReport, ContainerTerminated};

use super::*;
use crate::{record::Limits, slurm::JobId};

/// A released launch of one pod, limited to an hour.
fn record() -> Record {
    Record {
        members: vec![Member::default()],
        job: Some(JobId(1)),
        released: true,
        limits: Limits {
            seconds: Some(3600),
            warning: Some(30),
        },
        ..Record::default()
    }
}

fn job(phase: Phase, seconds_used: u64) -> Job {
    Job {
        phase,
        seconds_used,
        limit_seconds: Some(3600),
        ..Job::default()
    }
}

fn over(outcome: Outcome, seconds_used: u64) -> Job {
    Job {
        outcome: Some(outcome),
        ..job(Phase::Over, seconds_used)
    }
}

fn running() -> Option<PodState> {
    Some(PodState {
        phase: PodStatePhase::Running.into(),
        ..PodState::default()
    })
}

fn exited(exit_code: i32, reason: PodStateReason) -> Option<PodState> {
    let phase = match exit_code {
        0 => PodStatePhase::Succeeded,
        _ => PodStatePhase::Failed,
    };
    Some(PodState {
        phase: phase.into(),
        reason: reason.into(),
        containers: vec![ContainerReport {
            state: Some(State::Terminated(ContainerTerminated {
                exit_code,
                ..ContainerTerminated::default()
            })),
            ..ContainerReport::default()
        }],
        ..PodState::default()
    })
}

fn judge(record: &Record, job: Option<Job>, state: Option<PodState>) -> (Step, Delay) {
    let case = Case {
        record,
        job: job.as_ref(),
        states: &[state],
        now: 100_000,
        is_closed: false,
    };
    case.judge()
}

fn ending(record: &Record, job: Option<Job>, state: Option<PodState>) -> Ending {
    match judge(record, job, state).0 {
        Step::End(cause) => cause.ending,
        other => panic!("it did not end: {other:?}"),
    }
}

#[test]
fn slurms_outcome_ends_unfinished_pods_but_not_finished_ones() {
    for (outcome, expected) in [
        (Outcome::Timeout, Ending::TimeLimit),
        (Outcome::Cancelled, Ending::Cancelled),
        (Outcome::NodeFailure, Ending::NodeFailure),
        (Outcome::OutOfMemory, Ending::OutOfMemory),
        (Outcome::Preempted, Ending::Preempted),
        (Outcome::Exited, Ending::LaunchFailure),
    ] {
        let ending = |state| ending(&record(), Some(over(outcome, 5)), state);
        assert_eq!((ending(None), ending(running())), (expected, expected));
        let finished = exited(3, PodStateReason::Unspecified);
        assert_eq!(ending(finished), Ending::Finished);
    }
}

#[test]
fn a_container_killed_in_a_job_that_ran_out_of_memory_is_blamed_on_that() {
    let killed = exited(137, PodStateReason::Unspecified);
    let ending = |outcome| ending(&record(), Some(over(outcome, 5)), killed.clone());
    assert_eq!(ending(Outcome::OutOfMemory), Ending::OutOfMemory);
    assert_eq!(ending(Outcome::Exited), Ending::Finished);
}

#[test]
fn obeying_the_early_term_is_a_timeout_even_after_the_job_is_purged() {
    let obeyed = exited(0, PodStateReason::Signalled);
    let after = |seconds| {
        let job = Some(over(Outcome::Exited, seconds));
        let purged = obeyed.clone().map(|state| PodState {
            started_at_millis: Some(0),
            ended_at_millis: Some(seconds as i64 * 1000),
            ..state
        });
        let listed = ending(&record(), job, obeyed.clone());
        [listed, ending(&record(), None, purged)]
    };
    assert_eq!(after(3511), [Ending::TimeLimit; 2]);
    assert_eq!(after(100), [Ending::Cancelled; 2]);
}

#[test]
fn a_limit_is_enforced_to_the_second_and_only_once() {
    let mut record = record();
    record.limits.seconds = Some(5);
    let step = |record: &Record, used| judge(record, Some(job(Phase::Running, used)), running()).0;
    assert_eq!(step(&record, 5), Step::Wait);
    let Step::Expire(cause) = step(&record, 6) else {
        panic!("it did not expire");
    };
    record.cause = Some(cause);
    assert_eq!(step(&record, 7), Step::Wait);
    let stopped = exited(0, PodStateReason::StopRequested);
    let ended = ending(&record, Some(over(Outcome::Exited, 8)), stopped);
    assert_eq!(ended, Ending::TimeLimit);
}

#[test]
fn a_missing_job_is_submitted_again_only_if_it_cannot_have_run() {
    assert_eq!(judge(&record(), None, None).0, Step::Submit);
    assert_eq!(ending(&record(), None, running()), Ending::Lost);
    assert_eq!(judge(&record(), None, running()).1, Delay::Storage);
    let finished = exited(0, PodStateReason::Unspecified);
    assert_eq!(ending(&record(), None, finished), Ending::Finished);
    let (mut saved_by_slurm, mut unlucky) = (record(), record());
    (saved_by_slurm.saved_by_slurm, unlucky.losses) = (true, MOST_LOSSES);
    assert_eq!(ending(&saved_by_slurm, None, None), Ending::Lost);
    assert_eq!(ending(&unlucky, None, None), Ending::Lost);
    unlucky.released = false;
    assert_eq!(ending(&unlucky, None, None), Ending::Lost);
}

#[test]
fn no_job_is_hopeless_while_its_partition_is_closed() {
    let job = Job {
        reason: "PartitionConfig".into(),
        ..job(Phase::Pending, 0)
    };
    let step = |is_closed| {
        let case = Case {
            record: &record(),
            job: Some(&job),
            states: &[None],
            now: 0,
            is_closed,
        };
        case.judge().0
    };
    assert_eq!(step(true), Step::Wait);
    assert!(matches!(step(false), Step::Cancel(Some(_))));
}

#[test]
fn a_held_job_is_released_only_when_the_controller_has_said_so() {
    let mut held = job(Phase::Pending, 0);
    held.held = true;
    let mut record = record();
    assert_eq!(judge(&record, Some(held.clone()), None).0, Step::Release);
    record.released = false;
    assert_eq!(judge(&record, Some(held), None).0, Step::Wait);
}

#[test]
fn a_stop_cancels_a_pending_job_at_once_and_a_running_one_when_overdue() {
    let cancels = |phase, stop_by, state| {
        let mut record = record();
        record.members[0].stop_by = Some(stop_by);
        let (step, _) = judge(&record, Some(job(phase, 0)), state);
        matches!(step, Step::Cancel(Some(cause)) if cause.ending == Ending::Stopped)
    };
    assert!(cancels(Phase::Pending, 130_000, None));
    assert!(!cancels(Phase::Running, 99_000, running()));
    assert!(cancels(Phase::Running, 80_000, running()));
}

#[test]
fn a_job_that_its_node_refused_for_a_reused_id_is_submitted_again_but_no_other_cancelled_one() {
    let cancelled = |has_nodes| {
        Some(Job {
            has_nodes,
            ..over(Outcome::Cancelled, 0)
        })
    };
    let doubted = Record {
        doubtful_id: true,
        ..record()
    };
    let again = judge(&doubted, cancelled(true), None);
    assert_eq!(again, (Step::Submit, Delay::Storage));

    let (mut unlucky, mut withdrawn) = (doubted.clone(), doubted.clone());
    (unlucky.losses, withdrawn.members[0].stop_by) = (MOST_LOSSES, Some(0));
    for (record, has_nodes, state) in [
        (&record(), true, None),
        (&doubted, false, None),
        (&doubted, true, running()),
        (&unlucky, true, None),
        (&withdrawn, true, None),
    ] {
        let ending = ending(record, cancelled(has_nodes), state);
        assert_eq!(ending, Ending::Cancelled);
    }
}
