//! Random trees of queues, and random arrivals. The world checks limits and victims at each plan.

mod world;

use proptest::{collection::vec, option, prelude::*, sample::select};
use sluice_scheduler::Backfill;

use world::{Tenant, Tricks, Work, World};

/// Guarantees come to no more than the pool, and no limit is below the guarantees beneath it.
fn trees(has_guarantees: bool, is_narrowed: bool) -> impl Strategy<Value = Vec<Tenant>> {
    let tenant = (
        option::of(0..6_usize),
        1..5_u32,
        0..5_u32,
        option::of(1..8_u32),
        option::of(0..3_u32),
    );
    vec(tenant, 1..7).prop_map(move |drawn| {
        let parent = |at: usize| drawn[at].0.filter(|&parent| parent < at);
        let (mut tree, mut left) = (Vec::new(), if has_guarantees { 12 } else { 0 });
        for (at, &(_, weight, guaranteed, limit, fast_limit)) in drawn.iter().enumerate() {
            let is_leaf = (0..drawn.len()).all(|other| parent(other) != Some(at));
            let guaranteed = if is_leaf { guaranteed.min(left) } else { 0 };
            left -= guaranteed;
            let (parent, fast_limit) = (parent(at), fast_limit.filter(|_| is_narrowed));
            tree.push(Tenant {
                parent,
                weight,
                guaranteed,
                limit,
                fast_limit,
            });
            for above in std::iter::successors(Some(at), |&at| drawn[at].0.filter(|&p| p < at)) {
                tree[above].limit = tree[above].limit.map(|limit| limit + guaranteed);
            }
        }
        tree
    })
}

fn work() -> impl Strategy<Value = Work> {
    let extra = prop_oneof![3 => Just(0), 1 => 1..4_u32];
    (0..6_usize, 0..3, 1..6_u32, extra, 1..8_u32, any::<bool>()).prop_map(
        |(queue, priority, minimum, extra, runtime, is_limited)| Work {
            queue,
            priority,
            minimum,
            extra,
            runtime: Some(runtime),
            is_limited,
            tricks: Tricks::default(),
        },
    )
}

fn hostile_work() -> impl Strategy<Value = Work> {
    let priority = select(vec![0, 1, i32::MAX]);
    (work(), priority, any::<[bool; 4]>()).prop_map(|(work, priority, drawn)| {
        let [is_protected, is_budgeted, is_slow, never_preempts] = drawn;
        let tricks = Tricks {
            is_protected,
            is_budgeted,
            is_slow,
            never_preempts,
        };
        Work {
            priority,
            tricks,
            ..work
        }
    })
}

/// A tick passes after each batch of arrivals.
fn arrive(backfill: Backfill, tree: &[Tenant], batches: Vec<Vec<Work>>, ends: bool) -> World {
    let mut world = World::new(backfill, tree);
    for batch in batches {
        for work in batch {
            let (queue, runtime) = (work.queue % tree.len(), work.runtime.filter(|_| ends));
            world.submit(&Work {
                queue,
                runtime,
                ..work
            });
        }
        world.tick();
    }
    world
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn no_limit_is_passed_and_all_that_could_run_does(
        backfill in select(Backfill::ALL),
        tree in trees(true, true),
        batches in vec(vec(work(), 0..4), 1..10),
    ) {
        let mut world = arrive(backfill, &tree, batches, true);
        let is_done = |world: &World| {
            world.jobs.values().all(|job| job.work.minimum > world.most(job.work.queue))
        };
        let finished = (0..400).any(|_| { world.tick(); is_done(&world) });
        prop_assert!(finished);
    }

    #[test]
    fn preemption_comes_to_rest(
        backfill in select(Backfill::ALL),
        tree in trees(true, true),
        batches in vec(vec(work(), 0..4), 1..10),
    ) {
        let mut world = arrive(backfill, &tree, batches, false);
        // An estimate that is outrun may move a reservation, and let one more job in.
        let mut quiet = 0;
        let rests = (0..100).any(|_| { quiet = if world.tick() { 0 } else { quiet + 1 }; quiet == 20 });
        prop_assert!(rests);
    }

    #[test]
    fn every_guarantee_is_met_once_victims_have_left(
        backfill in select(Backfill::ALL),
        tree in trees(true, false),
        batches in vec(vec(work(), 0..4), 1..10),
    ) {
        let mut world = arrive(backfill, &tree, batches, false);
        prop_assert!((0..40).any(|_| !world.tick()));
        for job in world.jobs.values().filter(|job| job.demand.wanted[0].1 > 0) {
            let queue = job.work.queue;
            let with_it = world.used(queue, |_| true) + job.demand.minimum;
            prop_assert!(with_it > tree[queue].guaranteed, "job {} waits", job.demand.id);
        }
    }

    #[test]
    fn a_guarantee_is_reclaimed_within_ten_minutes_whatever_borrowers_write(
        backfill in select(Backfill::ALL),
        tree in trees(true, false),
        batches in vec(vec(hostile_work(), 0..4), 1..10),
        stopping in any::<u32>(),
        size in 1..5_u32,
    ) {
        let owner = (0..tree.len()).max_by_key(|&queue| tree[queue].guaranteed).unwrap();
        let others = |work: &Work| work.queue % tree.len() != owner;
        let batches = batches.into_iter().map(|it| it.into_iter().filter(others).collect());
        let mut world = arrive(backfill, &tree, batches.collect(), false);
        for id in Vec::from_iter(world.jobs.keys().copied()) {
            if stopping >> (id.0 % 32) & 1 == 1 {
                world.stop(id);
            }
        }
        let minimum = size.min(tree[owner].guaranteed).max(1);
        let tricks = Tricks::default();
        let work = Work { queue: owner, priority: 0, minimum, extra: 0, runtime: None, is_limited: false, tricks };
        let ids = Vec::from_iter((0..tree[owner].guaranteed / minimum).map(|_| world.submit(&work)));
        let is_met = (0..60).any(|_| {
            world.tick();
            ids.iter().all(|id| !world.jobs[id].demand.held.is_empty())
        });
        prop_assert!(is_met);
    }

    #[test]
    fn no_stream_of_small_jobs_starves_a_large_one(
        backfill in select(vec![Backfill::Fcfs, Backfill::Easy, Backfill::EasySjbf, Backfill::Conservative, Backfill::Learned]),
        tree in trees(false, true),
        stream in vec(work(), 1..6),
        large in work(),
    ) {
        let mut world = World::new(backfill, &tree);
        let queue = large.queue % tree.len();
        let large = Work { queue, priority: 0, minimum: world.most(queue), extra: 0, ..large };
        let mut id = None;
        let started = (0..200).any(|tick| {
            for work in &stream {
                let queue = work.queue % tree.len();
                let waits = |job: &&world::Job| job.work.queue == queue && job.demand.held.is_empty();
                while world.jobs.values().filter(waits).count() < 4 {
                    world.submit(&Work { queue, priority: 0, minimum: 1, extra: 0, ..*work });
                }
            }
            if tick == 5 {
                id = Some(world.submit(&large));
            }
            world.tick();
            id.is_some_and(|id| !world.jobs[&id].demand.held.is_empty())
        });
        prop_assert!(started);
    }
}
