//! `Scheduler` breaks no rule, wastes no idle cluster and keeps its promises.
//!
//! In every test, `World` checks each plan and that each waiting job has a reason.

mod accumulation;
mod random;
mod rules;
mod world;

use std::{collections::BTreeMap, time::Duration};

use proptest::{collection::vec, option, prelude::*, sample::select};
use sluice_model::{JobId, Lifetime, ReasonCode, Time, Wait};
use sluice_scheduler::{Backfill, Settings};

use self::{
    random::{
        Machine, Request, Rule, Template, any_rule, machine, node_name, repelling_rule, request,
        settings, template,
    },
    world::{Event, World, deadline},
};

const BACKFILLING: &[Backfill] = &[
    Backfill::Easy,
    Backfill::EasySjbf,
    Backfill::Conservative,
    Backfill::SmallFirst,
    Backfill::Learned,
];
const IN_ORDER: &[Backfill] = &[
    Backfill::Fcfs,
    Backfill::Easy,
    Backfill::EasySjbf,
    Backfill::Conservative,
    Backfill::Learned,
];

fn machines() -> impl Strategy<Value = Vec<Machine>> {
    vec(machine(), 1..=5)
}

/// Jobs come and go on a cluster that stays as it is.
fn calm_event(requests: impl Strategy<Value = Request>) -> impl Strategy<Value = Event> {
    prop_oneof![
        8 => requests.prop_map(Event::Submit),
        2 => (0..8_usize).prop_map(Event::End),
        3 => select(vec![1, 7, 10, 45]).prop_map(|seconds| Event::Pass { seconds }),
    ]
}

fn inventory_event(rule: BoxedStrategy<Rule>) -> impl Strategy<Value = Event> {
    let unmanaged_pod = (
        0..3_u8,
        0..6_usize,
        template(rule),
        proptest::bool::weighted(0.2),
    );
    prop_oneof![
        3 => (0..6_usize, machine()).prop_map(|(number, machine)| Event::PutNode(number, machine)),
        1 => (0..6_usize).prop_map(Event::RemoveNode),
        3 => unmanaged_pod.prop_map(|(uid, node, pod, terminating)| Event::PutUnmanagedPod { uid, node, pod, terminating }),
        1 => (0..3_u8).prop_map(Event::RemoveUnmanagedPod),
    ]
}

fn events(
    rule: BoxedStrategy<Rule>,
    requests: impl Strategy<Value = Request>,
) -> impl Strategy<Value = Vec<Event>> {
    let event = prop_oneof![
        12 => calm_event(requests),
        5 => inventory_event(rule),
        1 => (0..8_usize).prop_map(Event::Displace),
    ];
    vec(event, 1..40)
}

/// All or nothing, of one priority, with a limit, and allowed to reserve.
fn punctual(rule: BoxedStrategy<Rule>, most_roles: usize) -> impl Strategy<Value = Request> {
    request(rule, most_roles).prop_map(|request| Request {
        optional: 0,
        priority: 0,
        may_reserve: true,
        lifetime: match request.lifetime {
            limited @ Lifetime::Limited(_) => limited,
            _ => Lifetime::Limited(Duration::from_secs(45)),
        },
        ..request
    })
}

fn run(
    settings: Settings,
    machines: &[Machine],
    events: &[Event],
    mut check: impl FnMut(&World),
) -> World {
    let mut world = World::new(settings, machines);
    for event in events {
        world.step(event, &mut check);
    }
    world.step(&Event::Pass { seconds: 200 }, &mut check);
    world.drain(&mut check);
    world
}

/// The soonest start that each reserved job has been told of.
#[derive(Default)]
struct Promises(BTreeMap<JobId, Time>);

impl Promises {
    /// The job is still waiting, so its time must be yet to come.
    fn check(&mut self, wait: &Wait, now: Time) {
        let promise = promise(wait);
        let promised = self.0.insert(wait.job, promise).unwrap_or(promise);
        assert!(
            now < promise && promise <= promised,
            "at {now:?}, {wait:?} was promised {promised:?}"
        );
    }
}

/// Nothing is learned here, so nothing makes an earlier start likely.
fn promise(wait: &Wait) -> Time {
    assert!(wait.is_promised, "{wait:?}");
    assert_eq!(wait.estimated_start, wait.start_by, "{wait:?}");
    wait.start_by.expect("a promise has a time")
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn no_plan_breaks_a_rule(
        settings in settings(Backfill::ALL),
        reservation_depth in option::of(0..4_u32),
        machines in machines(),
        events in events(any_rule(), request(any_rule(), 3)),
    ) {
        run(Settings { reservation_depth, ..settings }, &machines, &events, |_| {});
    }

    #[test]
    fn nothing_that_fits_waits_on_an_idle_cluster(
        settings in settings(Backfill::ALL),
        machines in machines(),
        events in events(any_rule(), request(any_rule(), 2)),
    ) {
        let world = run(settings, &machines, &events, |_| {});
        for job in world.waiting() {
            prop_assert!(!world.has_room(job, |_| true), "{:?}", world.waits[&job.id]);
        }
    }

    #[test]
    fn without_reservations_whatever_fits_starts(
        settings in settings(BACKFILLING),
        machines in machines(),
        events in events(any_rule(), request(any_rule(), 2).prop_map(|r| Request { may_reserve: false, ..r })),
    ) {
        run(settings, &machines, &events, |world| {
            for job in world.waiting().into_iter().filter(|job| job.held.is_empty()) {
                assert!(!world.has_room(job, |_| true), "{:?}", world.waits[&job.id]);
            }
        });
    }

    #[test]
    fn replicas_stay_even_over_nodes_with_room(
        settings in settings(Backfill::ALL),
        racks in vec(option::of(0..3_u8), 1..=5),
        replicas in 1..=12_usize,
    ) {
        let roomy = |rack| Machine { cpus: 16, gpus: 0, rack, quirk: None };
        let machines = Vec::from_iter(racks.into_iter().map(roomy));
        let replica = Event::Submit(Request {
            namespace: "a",
            roles: vec![(Template { cpus: 1, gpus: 0, app: "x", rules: Vec::new() }, 1)],
            optional: 0,
            priority: 0,
            lifetime: Lifetime::Permanent,
            grace_seconds: 0,
            may_reserve: true,
            required: None,
            prefers_closeness: false,
        });
        let mut world = World::new(settings, &machines);
        (0..replicas).for_each(|_| world.step(&replica, &mut |_| {}));
        for node in (0..machines.len()).map(node_name) {
            let slots = world.jobs.values().flat_map(|job| &job.held);
            let here = slots.filter(|slot| slot.node == node).count();
            let even = replicas / machines.len()..=replicas.div_ceil(machines.len());
            prop_assert!(even.contains(&here), "{here} on {node}");
        }
    }

    #[test]
    fn only_what_cannot_fit_is_called_unsatisfiable(
        settings in settings(Backfill::ALL),
        machines in machines(),
        events in events(repelling_rule(), request(repelling_rule(), 2)),
    ) {
        run(settings, &machines, &events, |world| {
            for job in world.waiting().into_iter().filter(|job| job.held.is_empty()) {
                let wait = &world.waits[&job.id];
                let is_called_so = wait.reason.code == ReasonCode::Unsatisfiable;
                assert!(!(is_called_so && world.has_room(job, |_| false)), "{wait:?}");
            }
        });
    }

    #[test]
    fn a_lone_reservation_is_for_the_earliest_time_that_its_job_fits(
        settings in settings(&[Backfill::Fcfs, Backfill::Easy, Backfill::EasySjbf, Backfill::Learned]),
        machines in machines(),
        events in vec(calm_event(punctual(repelling_rule(), 1)), 1..40),
    ) {
        run(settings, &machines, &events, |world| {
            let mut waiting = world.waiting().into_iter();
            let Some(first) = waiting.find(|job| world.has_room(job, |_| false)) else { return };
            let times = world.jobs.values().filter_map(deadline).chain([world.now]);
            let fits = |&at: &Time| world.has_room(first, |other| deadline(other) > Some(at));
            let wait = &world.waits[&first.id];
            let (promise, earliest) = (Some(promise(wait)), times.filter(fits).min());
            // A gang that can use other nodes reserves too, and then this one must leave it its room.
            match world.waits.values().any(|it| it.job != first.id && it.promise.is_some()) {
                true => assert!(promise >= earliest, "{wait:?}"),
                false => assert_eq!(promise, earliest, "{wait:?}"),
            }
        });
    }

    /// Which job is reserved depends on sizes and on who came back, so this goes by what each is
    /// told.
    #[test]
    fn a_reservation_once_given_is_kept(
        settings in settings(Backfill::ALL),
        reservation_depth in option::of(1..4_u32),
        machines in machines(),
        events in vec(prop_oneof![
            5 => calm_event(punctual(repelling_rule(), 2)),
            1 => (0..8_usize).prop_map(Event::Requeue),
        ], 1..40),
    ) {
        let mut promises = Promises::default();
        run(Settings { reservation_depth, ..settings }, &machines, &events, |world| {
            promises.0.retain(|id, _| world.waits.contains_key(id));
            for wait in world.waits.values() {
                let is_reserved = wait.reason.message().contains("; reserved for");
                if is_reserved || promises.0.contains_key(&wait.job) {
                    promises.check(wait, world.now);
                }
            }
        });
    }

    #[test]
    fn a_reserved_job_starts_no_later_than_promised(
        settings in settings(IN_ORDER),
        depth in 1..4_u32,
        machines in machines(),
        events in vec(calm_event(punctual(repelling_rule(), 2)), 1..40),
    ) {
        let mut promises = Promises::default();
        let reserved = if settings.backfill == Backfill::Fcfs { 1 } else { depth as usize };
        run(Settings { reservation_depth: Some(depth), ..settings }, &machines, &events, |world| {
            let waiting = world.waiting().into_iter();
            for job in waiting.filter(|job| world.has_room(job, |_| false)).take(reserved) {
                promises.check(&world.waits[&job.id], world.now);
            }
        });
    }
}
