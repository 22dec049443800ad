use super::*;

const REPAIR_TIMEOUT: Duration = Duration::from_mins(2);

/// Two pods, of which `w-1` has gone with a drain of `n1`, and has a successor.
fn drained(kind: WorkloadKind, is_gang: bool, is_owned: bool) -> Case {
    let mut case = Case::running(kind, 2);
    case.spec().is_gang = is_gang;
    case.report
        .members
        .iter_mut()
        .for_each(|it| it.owned = is_owned);
    case.change_node("n1", |node| node.cordoned = true);
    case.delete("w-1");
    case.report.members.push(sluice_model::Member {
        owned: is_owned,
        ..member("w-2", Phase::Waiting)
    });
    case.settle();
    case
}

fn has_deadline(case: &mut Case) -> bool {
    case.with_world(|job, world| job.wake_at(world)).is_some()
}

#[test]
fn only_what_replaces_a_lost_slot_goes_ahead_of_others() {
    let mut case = drained(WorkloadKind::Suspendable, false, true);
    case.spec().roles[0].count = 4;
    case.settle();
    let asks = |case: &mut Case| {
        let demand = case.demand();
        (demand.displaced, demand.wanted[0].1)
    };
    assert_eq!(asks(&mut case), (true, 1));
    assert!(case.propose(2..3));
    assert_eq!(asks(&mut case), (false, 2));
}

#[test]
fn a_plain_parallel_job_keeps_its_running_pods() {
    let mut case = drained(WorkloadKind::Suspendable, false, true);
    assert!(!has_deadline(&mut case));
    assert_eq!(case.job.state(), State::Running);
}

#[test]
fn a_declared_gang_that_stays_broken_goes_back_whole_and_first() {
    let mut case = drained(WorkloadKind::Suspendable, true, true);
    assert_eq!(case.wait(), REPAIR_TIMEOUT);
    assert_eq!(
        case.status(),
        (State::Pending, Some(ReasonCode::BrokenGang))
    );
    let order = case.job.order(&Timing::default());
    assert_eq!(
        (order.suspension, order.evict.len()),
        (Suspension::Suspended, 0)
    );

    case.report.suspension = Suspension::Suspended;
    case.report.members.clear();
    case.catch_up();
    assert!(case.job.is_in_line());
    case.job.dispatch(case.now);
    let demand = case.demand();
    assert!(demand.displaced && demand.held.is_empty() && demand.minimum == 2);
}

#[test]
fn a_gang_that_is_made_whole_in_time_runs_on() {
    let mut case = drained(WorkloadKind::Suspendable, true, true);
    assert!(case.propose(2..3));
    case.set("w-2", on(2));
    assert!(!has_deadline(&mut case));
    assert_eq!(case.status(), (State::Running, None));
}

#[test]
fn a_broken_group_has_its_pods_deleted_only_if_their_owners_will_make_them_again() {
    assert!(!has_deadline(&mut drained(Group, true, false)));

    let mut case = drained(Group, true, true);
    assert_eq!(case.wait(), REPAIR_TIMEOUT);
    case.catch_up();
    let order = case.job.order(&Timing::default());
    assert_eq!(order.evict, [member("w-0", on(0)).pod]);
    assert_eq!(
        order.disruption.unwrap().reason.code,
        ReasonCode::BrokenGang
    );
    case.delete("w-0");
    case.set("w-3", Phase::Waiting);
    assert!(case.job.is_in_line());
}

#[test]
fn a_group_whose_pods_finish_one_by_one_is_not_broken() {
    let mut case = Case::running(Group, 2);
    case.spec().is_gang = true;
    case.report
        .members
        .iter_mut()
        .for_each(|it| it.owned = true);
    case.change_node("n1", |node| node.cordoned = true);
    case.set("w-1", Phase::Succeeded);
    assert!(!has_deadline(&mut case));
}

#[test]
fn a_retry_moves_to_another_node_if_the_matcher_finds_one_and_otherwise_stays() {
    for is_moved in [true, false] {
        let mut case = Case::running(WorkloadKind::Suspendable, 1);
        case.set("w-0", Phase::Failed);
        let retry = case.demand().retry.unwrap();
        assert_eq!(retry.movable, [], "the Job may have no retry left");
        case.set("w-1", Phase::Waiting);
        assert!(case.job.order(&Timing::default()).bind.is_empty());
        let retry = case.demand().retry.unwrap();
        assert_eq!(retry.avoid, ["n0".into()]);
        let start = Start {
            job: JobId(1),
            attempt: Attempt::FIRST,
            placements: vec![Placement {
                node: "n3".into(),
                ..retry.movable[0].clone()
            }],
            backfill: false,
            vacates: retry.movable,
        };
        let propose = |case: &mut Case| {
            case.with_world(|job, world| job.accept(&"default".into(), start.clone(), world))
        };
        if is_moved {
            assert!(propose(&mut case));
            case.settle();
        } else {
            assert_eq!(case.wait(), Duration::from_secs(2));
        }
        assert!(!propose(&mut case), "a slot with a pod in it stays");
        let bind = case.job.order(&Timing::default()).bind;
        assert_eq!(bind[0].node.as_str(), if is_moved { "n3" } else { "n0" });
        assert_eq!(
            (case.job.slots.len(), case.job.record.status.failed_pods),
            (1, 0)
        );
    }
}

#[test]
fn a_pod_that_was_taken_away_from_its_job_is_deleted_when_the_job_goes_back() {
    let mut case = Case::running(WorkloadKind::Suspendable, 2);
    case.report.members[1].owned = false;
    case.spec().hold = true;
    case.settle();
    let order = case.job.order(&Timing::default());
    assert_eq!(order.evict, [member("w-1", on(1)).pod]);
}
