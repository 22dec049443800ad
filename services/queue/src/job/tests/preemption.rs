use super::*;

impl Case {
    fn preempt(&mut self, nodes: &[u32]) {
        let slots = nodes.iter().map(|i| Placement {
            numa_nodes: Default::default(),
            role: role(1000, 0).id,
            node: format!("n{i}").into(),
        });
        let victim = sluice_model::Victim {
            job: JobId(1),
            attempt: Attempt::FIRST,
            slots: slots.collect(),
        };
        assert!(self.job.can_yield(&victim));
        self.job.yield_to(&"team/urgent".into(), &victim, self.now);
        self.settle();
    }

    fn disrupted(&self) -> usize {
        let disruption = self.job.order(&Timing::default()).disruption;
        disruption.map_or(0, |it| it.pods.len())
    }
}

#[test]
fn a_preempted_job_is_suspended_and_is_back_in_line_when_its_pods_have_gone() {
    let mut case = Case::running(WorkloadKind::Suspendable, 2);
    case.preempt(&[]);
    assert_eq!(case.status(), (State::Pending, Some(ReasonCode::Preempted)));
    assert_eq!((case.disrupted(), case.evictions().len()), (2, 0));
    assert_eq!(
        case.job.order(&Timing::default()).suspension,
        Suspension::Suspended
    );
    (0..2).for_each(|i| case.delete(&format!("w-{i}")));
    assert!(
        case.job.is_in_line()
            && case
                .with_world(|job, world| job.charges(None, world))
                .is_empty()
    );
}

#[test]
fn a_group_may_lose_some_pods_and_run_on_or_all_and_fail() {
    let mut case = Case::running(Group, 3);
    case.spec().preemption.divisible = true;
    case.settle();
    case.preempt(&[1]);
    assert_eq!(
        (case.job.state(), case.evictions()),
        (State::Running, vec!["w-1".into()])
    );
    case.preempt(&[]);
    assert_eq!(case.status(), (State::Running, Some(ReasonCode::Preempted)));
    assert_eq!((case.disrupted(), case.evictions().len()), (3, 3));
    assert_eq!(case.job.needs().wanted(), None);
    case.set("w-0", Phase::Succeeded);
    case.set("w-1", Phase::Terminating("n1".into()));
    assert_eq!(case.status(), (State::Failed, Some(ReasonCode::Preempted)));
    assert_eq!(case.evictions(), ["w-2"]);
}

#[test]
fn a_victim_succeeds_if_all_its_pods_do_before_they_are_stopped() {
    for (kind, pods) in [(Pod, 1), (Group, 3)] {
        let mut case = Case::running(kind, pods);
        case.preempt(&[]);
        (0..pods).for_each(|i| case.set(&format!("w-{i}"), Phase::Succeeded));
        assert_eq!(case.job.state(), State::Succeeded);
        assert!(case.job.record.status.closed);

        let mut case = Case::running(kind, pods);
        case.preempt(&[]);
        (1..pods).for_each(|i| case.set(&format!("w-{i}"), Phase::Succeeded));
        case.delete("w-0");
        assert_eq!(case.status(), (State::Failed, Some(ReasonCode::Preempted)));
    }
}

#[test]
fn a_victim_whose_binds_were_in_flight_may_succeed_too() {
    for (kind, pods) in [(Pod, 1), (Group, 3)] {
        for is_stopped in [false, true] {
            let mut case = Case::assumed(kind, pods);
            case.preempt(&[]);
            (0..pods).for_each(|i| case.set(&format!("w-{i}"), on(i)));
            case.catch_up();
            assert_eq!(case.status(), (State::Running, Some(ReasonCode::Preempted)));
            assert_eq!(case.evictions().len(), pods as usize);
            (1..pods).for_each(|i| case.set(&format!("w-{i}"), Phase::Succeeded));
            if is_stopped {
                case.delete("w-0");
                assert_eq!(case.status(), (State::Failed, Some(ReasonCode::Preempted)));
            } else {
                case.set("w-0", Phase::Succeeded);
                assert_eq!(case.job.state(), State::Succeeded);
            }
        }
    }
}

#[test]
fn editing_a_running_workload_changes_neither_its_queue_nor_its_limit() {
    let mut case = Case::running(Pod, 1);
    case.spec().queue = "other".into();
    case.spec().lifetime = Lifetime::Permanent;
    case.settle();
    let spec = &case.job.record.spec;
    assert_eq!(
        (spec.queue.as_str(), spec.lifetime),
        ("default", Lifetime::Open)
    );
}
