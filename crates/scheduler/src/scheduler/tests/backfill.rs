use super::*;

/// Job 1 has three of four CPUs until 100, and job 2 waits for them all.
fn blocked(backfill: Backfill) -> Pool {
    let mut pool = Pool::under(backfill, nodes(&["a"], 4));
    pool.run(1, limited(pod(3), 1, 100));
    pool.run(2, limited(pod(4), 1, 100));
    pool
}

#[test]
fn only_a_limit_and_grace_that_end_in_time_may_borrow() {
    let mut pool = blocked(Backfill::Easy);
    pool.put(3, open(pod(1), 1));
    pool.put(
        4,
        JobSpec {
            grace: Duration::from_secs(30),
            ..limited(pod(1), 1, 71)
        },
    );
    pool.put(
        5,
        JobSpec {
            grace: Duration::from_secs(30),
            ..limited(pod(1), 1, 70)
        },
    );
    assert_eq!(pool.plan(), [5]);
    assert_eq!(pool.at(100).end(1).end(5).plan(), [2]);
}

#[test]
fn each_policy_fills_in_in_its_own_order() {
    for (backfill, starts) in [
        (Backfill::Fcfs, vec![]),
        (Backfill::Easy, vec![3]),
        (Backfill::EasySjbf, vec![4]),
        (Backfill::Conservative, vec![3]),
        (Backfill::SmallFirst, vec![4]),
    ] {
        let mut pool = blocked(backfill);
        pool.put(3, limited(pod(1), 1, 90));
        pool.put(4, limited(pod(1), 1, 10));
        assert_eq!(pool.plan(), starts, "{backfill}");
    }
}

#[test]
fn a_deeper_reservation_protects_the_second_job_too() {
    for (reservation_depth, node) in [(1, "a"), (2, "")] {
        let settings = Settings {
            reservation_depth: Some(reservation_depth),
            ..Settings::default()
        };
        let mut pool = Pool::with(settings, nodes(&["a"], 4));
        pool.run(1, limited(pod(3), 1, 100));
        pool.run(2, limited(pod(2), 1, 100));
        pool.run(3, limited(pod(4), 1, 100));
        assert_eq!(pool.run(4, limited(pod(1), 1, 500)), node);
    }
}

#[test]
fn priority_takes_a_reservation_under_every_policy() {
    for &backfill in Backfill::ALL {
        let mut pool = blocked(backfill);
        pool.run(
            3,
            JobSpec {
                priority: 1,
                preemption: PreemptionPolicy {
                    never_preempts: true,
                    ..PreemptionPolicy::default()
                },
                ..limited(pod(4), 1, 500)
            },
        );
        assert_eq!(
            (pool.estimate(3), pool.estimate(2)),
            (Some(100), Some(600)),
            "{backfill}"
        );
        assert_eq!(pool.at(100).end(1).plan(), [3]);
    }
}

#[test]
fn small_first_keeps_a_reservation_and_puts_day_old_jobs_first() {
    let mut pool = blocked(Backfill::SmallFirst);
    pool.put(3, limited(pod(4), 1, 9000));
    pool.put(4, limited(pod(4), 1, 10));
    assert_eq!(pool.at(100).end(1).plan(), [2]);
    pool.at(86_400).put(5, limited(pod(4), 1, 10));
    assert_eq!(pool.end(2).plan(), [4]);
    assert_eq!(pool.end(4).plan(), [3]);
}

#[test]
fn jobs_that_cannot_or_may_not_reserve_block_nobody() {
    for &backfill in Backfill::ALL {
        let mut pool = Pool::under(backfill, nodes(&["a"], 8));
        pool.put_unmanaged_pod("r", "a", pod(2));
        pool.run(
            1,
            JobSpec {
                lifetime: Lifetime::Permanent,
                ..open(pod(2), 1)
            },
        );
        pool.run(2, limited(pod(2), 1, 100));
        pool.put(3, open(pod(9), 1));
        pool.put(4, open(pod(5), 1));
        pool.put(
            5,
            JobSpec {
                may_reserve: false,
                ..open(pod(4), 1)
            },
        );
        assert_eq!(pool.at(1).run(6, open(pod(2), 1)), "a", "{backfill}");
        assert_eq!(
            (pool.code(3), pool.code(4)),
            (ReasonCode::Unsatisfiable, ReasonCode::Resources)
        );
        assert_eq!(pool.estimate(4), None);
    }
}

#[test]
fn a_job_past_its_limit_keeps_its_room_until_it_is_removed() {
    let mut pool = blocked(Backfill::Easy);
    assert_eq!(pool.wake_at, Some(Time::from_seconds(100)));
    assert_eq!(pool.at(100).plan(), []);
    assert_eq!(
        (pool.estimate(2), pool.wake_at),
        (Some(101), Some(Time::from_seconds(101)))
    );
    assert_eq!(pool.end(1).plan(), [2]);
}

#[test]
fn a_reservation_leaves_idle_nodes_to_others_when_every_end_is_known() {
    let mut pool = Pool::new(nodes(&["a", "b", "c", "d"], 1));
    pool.run(1, limited(pod(1), 2, 100));
    pool.run(2, limited(pod(1), 3, 100));
    assert_eq!(pool.run(3, limited(pod(1), 1, 50)), "c");
    assert_eq!(pool.run(4, open(pod(1), 1)), "d");
}

#[test]
fn a_pass_ends_at_a_job_with_more_behind_it() {
    let mut pool = Pool::new(nodes(&["a"], 8));
    let first = Demand {
        more_behind: true,
        ..pool.demand(1, open(pod(1), 1))
    };
    pool.scheduler.apply(Change::PutJob(first));
    pool.put(3, open(pod(2), 1));
    assert_eq!(pool.plan(), [1]);
    assert_eq!(pool.code(3), ReasonCode::Behind);
    pool.put(2, open(pod(1), 1));
    assert_eq!(pool.plan(), [2, 3]);
}

#[test]
fn a_job_does_not_reserve_the_room_of_its_own_pods() {
    let mut pool = Pool::under(Backfill::Fcfs, [node("a", 4, &[]), node("b", 1, &[])]);
    pool.grow(1, open(pod(2), 1), &["a", "a"]);
    assert_eq!(pool.run(2, open(pod(1), 1)), "b");
    assert_eq!(pool.estimate(1), None);
}

/// When a wide job starts, while small ones keep every free CPU busy for `length` seconds each.
fn wide_start(wide: JobSpec, length: i64, first_never_ends: bool) -> Option<i64> {
    let mut pool = Pool::new(nodes(&["a", "b", "c", "d", "e", "f"], 4));
    let mut ends = BTreeMap::new();
    for tick in 0..2000 {
        let now = tick * length / 24;
        pool.at(now).put(tick + 1, open(pod(1), 1));
        if tick == 24 {
            pool.put(0, wide.clone());
        }
        for (id, _) in ends.extract_if(.., |_, end| *end <= now) {
            pool.end(id);
        }
        for id in pool.plan() {
            match id {
                0 => return Some(now),
                1 if first_never_ends => {}
                _ => drop(ends.insert(id, now + length)),
            }
        }
    }
    None
}

#[test]
fn nodes_accumulate_for_a_wide_job_however_wrong_the_estimates_are() {
    for length in [240, 3600, 36_000] {
        for wide in [open(pod(4), 3), open(pod(3), 3), open(pod(1), 20)] {
            let start = wide_start(wide, length, false);
            assert!(
                start.is_some_and(|start| start <= 4 * length),
                "{start:?} with {length}"
            );
        }
    }
}

#[test]
fn work_that_never_ends_does_not_trap_a_reservation() {
    assert!(wide_start(open(pod(4), 5), 2400, true).is_some());
}

#[test]
fn a_job_waiting_for_other_nodes_does_not_use_up_a_gangs_reservation() {
    let mut pool = Pool::new([node("big", 8, &[]), node("a", 2, &[]), node("b", 2, &[])]);
    assert_eq!(pool.run(1, limited(pod(8), 1, 9000)), "big");
    pool.run(2, limited(pod(8), 1, 9000));
    pool.run(3, limited(pod(2), 1, 100));
    pool.run(4, limited(pod(2), 2, 100));
    assert_eq!(pool.run(5, limited(pod(1), 1, 500)), "");
    assert_eq!(
        pool.waits[&4].estimated_start,
        Some(Time::from_seconds(100))
    );
}

#[test]
fn a_reservation_beyond_the_depth_is_kept_and_takes_no_older_jobs_turn() {
    let mut pool = Pool::new([node("big", 8, &[]), node("small", 2, &[])]);
    (1..=3).for_each(|id| pool.put(id, limited(pod(8), 1, 100)));
    pool.put(4, limited(pod(2), 5, 50));
    pool.plan();
    let promised = |pool: &Pool, id| pool.waits[&id].is_promised.then(|| pool.estimate(id))?;
    assert_eq!(
        [2, 3, 4].map(|id| promised(&pool, id)),
        [Some(100), None, Some(200)]
    );
    assert_eq!(pool.at(100).end(1).plan(), [2]);
    assert_eq!([3, 4].map(|id| promised(&pool, id)), [Some(250), Some(200)]);
}
