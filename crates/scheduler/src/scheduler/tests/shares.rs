//! The order between queues.

use super::*;

fn backlog(pool: &mut Pool, queue: &str, ids: std::ops::Range<i64>) {
    ids.for_each(|id| pool.put(id, of(queue, open(pod(1), 1))));
}

/// How many of the jobs that start have ids in each hundred.
fn hundreds<const N: usize>(pool: &mut Pool) -> [usize; N] {
    let started = pool.plan();
    std::array::from_fn(|n| started.iter().filter(|&id| id / 100 == n as i64).count())
}

#[test]
fn one_pass_deals_the_pool_out_by_weight_at_each_level() {
    let mut pool = Pool::new(nodes(&["n"], 24));
    for (path, weight) in [("org", 2), ("org/a", 1), ("org/b", 3), ("c", 1)] {
        pool.define(QueueSpec {
            weight,
            ..queue(path, None, None)
        });
    }
    for (name, first) in [("a", 0), ("b", 100), ("c", 200)] {
        backlog(&mut pool, name, first..first + 50);
    }
    assert_eq!(hundreds(&mut pool), [4, 12, 8]);
}

#[test]
fn shares_are_of_each_queues_dominant_resource() {
    let mut pool = Pool::new([with_gpus(node("n", 12, &[]), 4)]);
    backlog(&mut pool, "cpu", 0..20);
    (100..110).for_each(|id| pool.put(id, of("gpu", open(gpu_pod(1), 1))));
    assert_eq!(hundreds(&mut pool), [9, 3]);
}

#[test]
fn past_usage_and_usage_elsewhere_count() {
    let mut pool = Pool::new(nodes(&["n"], 40));
    pool.scheduler.apply(usage("a", 2, 1));
    backlog(&mut pool, "a", 0..20);
    backlog(&mut pool, "b", 100..150);
    assert_eq!(hundreds(&mut pool), [3, 37]);
}

#[test]
fn a_guarantee_goes_before_priority_and_priority_before_shares() {
    let mut pool = Pool::new(nodes(&["n"], 4));
    pool.define(queue("a", Some(2), None));
    pool.scheduler.apply(usage("a", 0, 100));
    pool.scheduler.apply(usage("b", 0, 50));
    backlog(&mut pool, "a", 0..9);
    (100..109).for_each(|id| pool.put(id, ranked(5, of("b", open(pod(1), 1)))));
    backlog(&mut pool, "c", 200..209);
    assert_eq!(hundreds(&mut pool), [2, 2, 0]);
}

#[test]
fn a_backlog_does_not_delay_a_queue_with_one_job() {
    for &backfill in Backfill::ALL {
        let mut pool = Pool::under(backfill, nodes(&["n"], 4));
        pool.scheduler.apply(usage("b", 0, 2));
        backlog(&mut pool, "a", 0..90);
        pool.plan();
        pool.at(1).run(100, of("b", open(pod(1), 1)));
        assert_eq!(pool.at(2).end(0).plan(), [100], "{backfill}");
    }
}

#[test]
fn a_gang_starts_when_promised_though_shares_have_moved() {
    let mut pool = Pool::new(nodes(&["m", "n"], 2));
    pool.run(1, of("a", limited(pod(2), 1, 100)));
    pool.run(2, of("a", limited(pod(2), 2, 100)));
    assert_eq!(pool.at(1).run(3, of("b", limited(pod(1), 1, 500))), "");
    assert_ne!(pool.run(4, of("b", limited(pod(1), 1, 50))), "");
    assert_eq!(pool.estimate(2), Some(100));
    assert_eq!(pool.at(100).end(1).end(4).plan(), [2]);
}

#[test]
fn queues_share_the_room_beside_a_reservation() {
    let mut pool = Pool::new(nodes(&["n"], 8));
    pool.run(900, of("c", limited(pod(2), 1, 100)));
    pool.run(901, of("c", limited(pod(8), 1, 100)));
    for (name, first) in [("a", 0), ("b", 100)] {
        (first..first + 9).for_each(|id| pool.put(id, of(name, limited(pod(1), 1, 50))));
    }
    assert_eq!(hundreds(&mut pool), [3, 3]);
}
