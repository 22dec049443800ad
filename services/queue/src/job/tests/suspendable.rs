//! An object that can be suspended, but is no Job: a RayJob with a head and two workers.

use sluice_model::{Measure, Member, Role};

use super::*;

fn roles() -> [Role; 2] {
    [role(500, 1), role(1000, 2)]
}

/// It is placed with its head on `n0`, and its workers on `n1` and `n2`.
fn placed() -> Case {
    let mut case = Case::waiting(WorkloadKind::Suspendable, 3);
    case.report.object_kind = "RayJob".into();
    case.spec().roles = roles().into();
    case.job = Job::new(JobId(1), case.report.clone(), case.now);
    case.settle();
    place(&mut case);
    case
}

fn place(case: &mut Case) {
    case.job.dispatch(case.now);
    let [head, worker] = roles().map(|role| role.id);
    assert_eq!(case.demand().wanted, [(head, 1), (worker, 2)]);
    let placements = [(head, "n0"), (worker, "n1"), (worker, "n2")].map(|(role, node)| Placement {
        role,
        node: node.into(),
        numa_nodes: Default::default(),
    });
    let start = Start {
        job: JobId(1),
        attempt: case.job.record.status.attempt,
        placements: placements.into(),
        backfill: false,
        vacates: Vec::new(),
    };
    assert!(case.with_world(|job, world| job.accept(&"default".into(), start, world)));
    case.settle();
}

fn make_pod(case: &mut Case, name: &str) {
    case.report.members.push(Member {
        role: roles()[usize::from(name != "head")].id,
        owned: true,
        ..member(name, Phase::Waiting)
    });
    case.settle();
}

fn running() -> Case {
    let mut case = placed();
    case.report.suspension = Suspension::Resumed;
    let pods = ["head", "worker-0", "worker-1"];
    pods.iter().for_each(|name| make_pod(&mut case, name));
    (0..).zip(pods).for_each(|(i, name)| case.set(name, on(i)));
    assert_eq!(case.job.state(), State::Running);
    case
}

#[test]
fn it_is_resumed_once_placed_and_bound_once_every_role_has_its_pods() {
    let mut case = placed();
    assert_eq!(case.job.record.kind.as_str(), "RayJob");
    assert_eq!(
        case.job.order(&Timing::default()).suspension,
        Suspension::Resumed
    );
    case.report.suspension = Suspension::Resumed;
    make_pod(&mut case, "worker-0");
    make_pod(&mut case, "worker-1");
    assert!(case.binds().is_empty());
    make_pod(&mut case, "head");
    assert_eq!(case.binds(), ["head n0", "worker-0 n1", "worker-1 n2"]);
}

#[test]
fn it_goes_back_by_suspension_and_keeps_its_place() {
    let mut case = running();
    let victim = sluice_model::Victim {
        job: JobId(1),
        attempt: Attempt::FIRST,
        slots: Vec::new(),
    };
    case.job.yield_to(&"team/urgent".into(), &victim, case.now);
    case.settle();
    let order = case.job.order(&Timing::default());
    assert_eq!(
        (order.suspension, order.evict.len()),
        (Suspension::Suspended, 0)
    );
    (case.report.suspension, case.report.members) = (Suspension::Suspended, Vec::new());
    case.catch_up();
    assert!(case.job.is_in_line());
    place(&mut case);
    assert_eq!(case.job.state(), State::Assumed);
}

#[test]
fn at_its_time_limit_it_is_failed_as_a_whole() {
    let mut case = running();
    case.job.set_overrides(Overrides {
        time_limit: Some(Duration::from_secs(90)),
        ..Overrides::default()
    });
    case.settle();
    case.wait();
    let order = case.job.order(&Timing::default());
    assert_eq!(
        (case.job.state(), order.expire, order.evict.len()),
        (State::Failed, true, 0)
    );
    assert_eq!(case.figures(), [(Measure::Limit, "seconds", 90)]);
}

#[test]
fn a_start_that_times_out_gives_its_numbers_as_figures() {
    let mut case = placed();
    case.report.suspension = Suspension::Resumed;
    make_pod(&mut case, "head");
    case.wait();
    let expected = [
        (Measure::Needed, "pods", 3),
        (Measure::Available, "pods", 1),
        (Measure::Used, "pods", 0),
        (Measure::Limit, "seconds", 60),
    ];
    assert_eq!(case.figures(), expected);
}

#[test]
fn its_kind_outlasts_a_term_and_is_named_to_its_user() {
    let mut case = running();
    let mut record = case.job.record.clone();
    record.kind = crate::job::ObjectKind::named(record.kind.as_str());
    assert_eq!(record.kind.workload_kind(), record.key.kind);
    let slots = case.job.slots.iter().map(|it| it.assignment.clone());
    case.job = Job::unreported(record, slots.collect());
    (case.report.suspension, case.report.members) = (Suspension::Suspended, Vec::new());
    case.job.observe(case.report.clone());
    case.job.catch_up(case.now);
    assert_eq!(
        case.job.news().unwrap().message(),
        "its RayJob was found suspended"
    );
    assert_eq!(&*case.job.into_report().object_kind, "RayJob");
}

impl Case {
    fn figures(&self) -> Vec<(Measure, &str, u64)> {
        let figures = self.job.news().unwrap().figures().iter();
        figures
            .map(|it| (it.measure, it.resource.as_str(), it.amount))
            .collect()
    }
}
