use super::*;
use crate::job::{CreationFailure, Shelf, cause::Setback};

/// A gang of two that has been placed on `n0` and `n1`, and has no pods yet.
fn placed() -> Case {
    let mut case = Case::waiting(Group, 2);
    let record = case.job.record.clone();
    let spec = record.spec.clone();
    case.job = Job::unreported(record, Vec::new()).into_submitted(Shelf(1), spec);
    place(&mut case);
    case
}

fn place(case: &mut Case) {
    case.with_world(Job::settle);
    case.job.dispatch(case.now);
    let placements = ["n0", "n1"].map(|node| Placement {
        numa_nodes: Default::default(),
        role: role(1000, 0).id,
        node: node.into(),
    });
    let start = Start {
        vacates: Vec::new(),
        job: JobId(1),
        attempt: case.job.record.status.attempt,
        placements: placements.into(),
        backfill: false,
    };
    assert!(case.with_world(|job, world| job.accept(&"default".into(), start, world)));
    case.with_world(Job::settle);
}

/// Reports the pods of an attempt, and says whether the job took them as its own.
fn see(case: &mut Case, attempt: u32, phases: &[Phase]) -> bool {
    let mut report = report(Group, &format!("t-{attempt}"), 2);
    report.members.truncate(phases.len());
    report
        .members
        .iter_mut()
        .zip(phases)
        .for_each(|(member, phase)| member.phase = phase.clone());
    report.attempt = case.job.record.status.attempt;
    report.ending = phases.is_empty().then_some(Ending::Deleted);
    Arc::make_mut(&mut report.spec).roles[0].count = phases.len() as u32;
    let spare = case.job.observe_objects(report, Attempt(attempt));
    case.with_world(Job::settle);
    spare.is_none()
}

fn evictions(case: &Case) -> usize {
    case.job.order(&Timing::default()).evict.len()
}

#[test]
fn a_gang_is_bound_only_once_all_its_pods_exist() {
    let mut case = placed();
    assert!(case.job.creation().is_some() && case.job.workload_key().is_none());
    see(&mut case, 1, &[Phase::Waiting]);
    assert_eq!((case.job.state(), case.binds().len()), (State::Assumed, 0));
    see(&mut case, 1, &[Phase::Waiting, Phase::Waiting]);
    assert_eq!((case.job.creation(), case.binds().len()), (None, 2));
}

#[test]
fn the_pods_of_a_former_attempt_are_deleted_and_never_bound() {
    let mut case = placed();
    see(&mut case, 1, &[Phase::Waiting]);
    let (attempt_token, _) = case.job.creation().unwrap();
    let reason = Reason::new(ReasonCode::ResourceQuota, "full");
    case.job.hear_failure(CreationFailure {
        attempt_token,
        reason,
        lasting: false,
    });
    case.with_world(Job::settle);
    assert_eq!(
        (case.status(), evictions(&case)),
        ((State::Pending, Some(ReasonCode::ResourceQuota)), 1)
    );
    see(&mut case, 1, &[]);
    assert_eq!(case.job.state(), State::Pending);

    case.now = case.now + Duration::from_secs(1);
    place(&mut case);
    assert!(!see(&mut case, 1, &[Phase::Waiting, Phase::Waiting]));
    assert!(case.binds().is_empty());
    assert!(see(&mut case, 2, &[on(0), on(1)]));
    assert!(!see(&mut case, 1, &[]));
    assert_eq!(case.job.state(), State::Running);
}

#[test]
fn former_pods_are_deleted_even_if_they_are_superseded_before_any_order_goes_out() {
    for is_placed_again in [false, true] {
        let mut case = placed();
        let reason = Reason::new(ReasonCode::Preempted, "by another");
        case.job
            .go_back(Setback::Interrupted(reason.clone()), case.now);
        place(&mut case);
        case.job.go_back(Setback::Interrupted(reason), case.now);
        assert!(see(&mut case, 1, &[Phase::Waiting, Phase::Waiting]));
        assert_eq!(case.job.take_abandoned(), []);
        match is_placed_again {
            true => place(&mut case),
            false => assert!(see(&mut case, 2, &[Phase::Waiting])),
        }
        let [order] = case.job.take_abandoned().try_into().unwrap();
        assert_eq!((&*order.key.id, order.evict.len()), ("t-1", 2));
    }
}

#[test]
fn a_lost_node_sends_the_whole_gang_back() {
    let mut case = placed();
    see(&mut case, 1, &[Phase::Waiting, Phase::Waiting]);
    see(&mut case, 1, &[on(0), on(1)]);
    case.nodes.remove("n1");
    case.with_world(Job::settle);
    case.now = case.now + Timing::default().lost_node_grace;
    case.with_world(Job::settle);
    assert_eq!(case.status(), (State::Pending, Some(ReasonCode::NodeLost)));
    assert!(evictions(&case) >= 2 && !case.job.is_in_line());
    see(&mut case, 1, &[]);
    assert_eq!(
        (
            case.job.state(),
            case.job.slots.len(),
            case.job.record.spec.pods()
        ),
        (State::Pending, 0, 2)
    );
}

#[test]
fn a_pod_that_kubernetes_failed_for_its_lost_node_sends_the_gang_back_too() {
    let mut case = placed();
    see(&mut case, 1, &[Phase::Waiting, Phase::Waiting]);
    see(&mut case, 1, &[on(0), on(1)]);
    case.nodes.remove("n1");
    see(&mut case, 1, &[on(0), Phase::Failed]);
    assert_eq!(case.status(), (State::Pending, Some(ReasonCode::NodeLost)));
}

#[test]
fn a_gang_that_succeeds_unasked_while_going_back_is_not_run_again() {
    for (exit_code, state) in [(Some(0), State::Succeeded), (None, State::Pending)] {
        let mut case = placed();
        see(&mut case, 1, &[Phase::Waiting, Phase::Waiting]);
        see(&mut case, 1, &[on(0), on(1)]);
        let reason = Reason::new(ReasonCode::Preempted, "by another");
        case.job.go_back(Setback::Interrupted(reason), case.now);
        let mut report = report(Group, "t-1", 2);
        (report.members.iter_mut()).for_each(|member| member.phase = Phase::Succeeded);
        report.exit_code = exit_code;
        assert!(case.job.observe_objects(report, Attempt(1)).is_none());
        case.with_world(Job::settle);
        assert_eq!((case.job.state(), case.job.slots.len()), (state, 0));
    }
}

#[test]
fn a_victims_succeeded_pods_are_kept_while_the_others_may_succeed_too() {
    let mut case = placed();
    see(&mut case, 1, &[Phase::Waiting, Phase::Waiting]);
    see(&mut case, 1, &[on(0), on(1)]);
    let reason = Reason::new(ReasonCode::Preempted, "by another");
    case.job.go_back(Setback::Interrupted(reason), case.now);
    see(&mut case, 1, &[Phase::Succeeded, on(1)]);
    let is_evicted = |case: &Case, member: usize| {
        let order = case.job.order(&Timing::default());
        order
            .evict
            .contains(&case.job.workload.members()[member].pod)
    };
    assert_eq!([0, 1].map(|it| is_evicted(&case, it)), [false, true]);
    see(
        &mut case,
        1,
        &[Phase::Succeeded, Phase::Terminating("n1".into())],
    );
    assert!(is_evicted(&case, 0));
}

#[test]
fn a_success_that_is_heard_of_only_when_the_gang_is_placed_again_ends_it() {
    for next_pods in [0, 2] {
        let mut case = placed();
        see(&mut case, 1, &[Phase::Waiting, Phase::Waiting]);
        let reason = Reason::new(ReasonCode::Preempted, "by another");
        case.job.go_back(Setback::Interrupted(reason), case.now);
        see(&mut case, 1, &[Phase::Waiting, Phase::Waiting]);
        place(&mut case);
        if next_pods > 0 {
            see(&mut case, 2, &[Phase::Waiting, Phase::Waiting]);
        }
        assert_eq!(case.binds().len(), next_pods);

        let mut report = report(Group, "t-1", 2);
        (report.members.iter_mut()).for_each(|member| member.phase = Phase::Succeeded);
        report.exit_code = Some(0);
        case.job.observe_objects(report, Attempt(1));
        case.with_world(Job::settle);
        assert_eq!(case.job.state(), State::Succeeded);
        assert_eq!((case.binds().len(), evictions(&case)), (0, next_pods));
    }
}

#[test]
fn pods_that_a_restored_database_has_forgotten_are_adopted() {
    let mut case = Case::waiting(Group, 2);
    let spec = case.job.record.spec.clone();
    case.job = Job::unreported(case.job.record.clone(), Vec::new()).into_submitted(Shelf(1), spec);
    assert!(see(&mut case, 3, &[on(0), on(1)]));
    assert_eq!((case.job.state(), evictions(&case)), (State::Running, 0));
}
