use super::*;
use crate::joint::{self, Verdict};

/// Begins a term with the record as it is, and the report as the test has changed it.
fn restore(case: &mut Case) {
    let slots = case.job.slots.iter().map(|it| it.assignment.clone());
    case.job = Job::unreported(case.job.record.clone(), slots.collect());
    case.job.observe(case.report.clone());
    case.job.catch_up(case.now);
    case.with_world(Job::settle);
}

#[test]
fn a_job_that_was_going_back_in_the_backup_keeps_its_newer_pods() {
    let mut case = Case::running(WorkloadKind::Suspendable, 2);
    case.job.set_overrides(Overrides {
        requeue: Some(Attempt::FIRST),
        ..Overrides::default()
    });
    case.settle();
    assert_eq!(
        (case.job.state(), case.job.slots.len()),
        (State::Pending, 2)
    );
    case.report.members = vec![member("x-0", on(2)), member("x-1", on(3))];
    restore(&mut case);
    let order = case.job.order(&Timing::default());
    assert_eq!(
        (case.job.state(), order.suspension),
        (State::Running, Suspension::Untouched)
    );
    assert_eq!(case.job.slots.len(), 2);
}

#[test]
fn a_group_that_ran_unseen_ends_as_its_own_pods_did() {
    for (last, created_at, state) in [
        (Phase::Succeeded, Time(0), State::Succeeded),
        (Phase::Failed, Time(0), State::Failed),
        (Phase::Succeeded, Time(-1000), State::Cancelled),
    ] {
        let mut case = Case::waiting(Group, 2);
        case.report.members = vec![member("w-0", Phase::Succeeded), member("w-1", last)];
        case.report.created_at = created_at;
        case.spec().roles.clear();
        restore(&mut case);
        assert_eq!(case.job.state(), state);
    }
}

#[test]
fn a_party_that_runs_outlasts_a_joint_that_the_backup_had_not_agreed() {
    let mut case = Case::running(Pod, 1);
    case.job.set_verdict(Verdict {
        phase: joint::Phase::Failed,
        round: 1,
        message: "its lifetime is over".into(),
    });
    case.settle();
    assert_eq!(case.job.state(), State::Running);
}
