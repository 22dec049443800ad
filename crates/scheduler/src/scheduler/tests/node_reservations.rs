//! Operators' reservations of nodes.

use super::{preferences::replica, *};

fn close(pool: &mut Pool, (start, end): (i64, i64), queue: Option<&str>) {
    pool.scheduler
        .apply(Change::PutReservation(NodeReservation {
            name: "works".into(),
            nodes: NodeSelector(vec![on("rack", "a")]),
            start: Time::from_seconds(start),
            end: Time::from_seconds(end),
            queue: queue.map(Into::into),
        }));
}

#[test]
fn only_work_that_ends_in_time_starts_before_the_window() {
    let mut pool = Pool::new(racks(&["a1"], 8));
    pool.run(1, open(pod(1), 1));
    close(&mut pool, (600, 1200), None);
    assert_eq!(pool.run(2, open(pod(1), 1)), "");
    assert_eq!(pool.run(3, limited(pod(1), 1, 601)), "");
    assert_eq!(pool.run(4, limited(pod(1), 1, 600)), "a1");
    let why = "Reserved: reservation works keeps the nodes that it needs for maintenance from \
               00:10 UTC until 00:20 UTC";
    assert!(pool.why(2).starts_with(why), "{}", pool.why(2));
    assert_eq!(pool.estimate(3), Some(1200));
    assert_eq!(pool.at(600).end(4).plan(), []);
    assert_eq!(
        (pool.wake_at, pool.preemptions.len()),
        (Some(Time::from_seconds(1200)), 0)
    );
    assert_eq!(pool.at(1200).plan(), [2, 3]);
}

#[test]
fn open_ended_work_ignores_a_window_more_than_a_day_off() {
    let mut pool = Pool::new(racks(&["a1"], 8));
    close(&mut pool, (90_000, 91_000), None);
    assert_eq!(pool.run(1, open(pod(1), 1)), "a1");
    assert_eq!(pool.run(2, limited(pod(1), 1, 95_000)), "");
    assert_eq!(pool.at(4000).run(3, open(pod(1), 1)), "");
}

#[test]
fn its_queue_and_those_beneath_use_it_while_others_wait() {
    let mut pool = Pool::new(racks(&["a1"], 4));
    close(&mut pool, (0, 1000), Some("org"));
    pool.define(queue("org", None, None));
    pool.define(queue("org/a", None, None));
    assert_eq!(pool.run(1, of("b", open(pod(4), 1))), "");
    assert_eq!(pool.run(2, of("a", open(pod(4), 1))), "a1");
    assert_eq!(pool.code(1), ReasonCode::Reserved);
}

#[test]
fn it_follows_nodes_as_they_come_and_change_and_can_be_withdrawn() {
    let mut pool = Pool::new([]);
    close(&mut pool, (0, 1000), None);
    pool.put_node(node("n", 1, &[("rack", "a")]));
    pool.put_node(node("m", 1, &[("rack", "a")]));
    assert_eq!(pool.run(1, open(pod(1), 1)), "");
    assert_eq!(pool.run(2, open(pod(1), 1)), "");
    pool.put_node(node("n", 1, &[("rack", "b")]));
    assert_eq!(pool.plan(), [1]);
    pool.scheduler
        .apply(Change::RemoveReservation("works".into()));
    assert_eq!(pool.plan(), [2]);
}

#[test]
fn a_promise_outlasts_maintenance_before_it_and_moves_past_maintenance_across_it() {
    let mut pool = Pool::new(racks(&["a1", "b1"], 8));
    pool.run(1, limited(pod(6), 1, 7200));
    pool.run(2, limited(pod(7), 2, 900));
    assert_eq!(pool.run(3, limited(pod(4), 1, 36_000)), "");
    for (window, start) in [((2400, 3600), 7200), ((7000, 9000), 9000)] {
        close(&mut pool, window, None);
        assert_eq!((pool.plan(), pool.estimate(2)), (vec![], Some(start)));
    }
}

#[test]
fn a_replica_starts_before_the_window_on_other_nodes_if_it_can() {
    let day = Lifetime::Limited(Duration::from_secs(86_400));
    for (queue, lifetime) in [(None, Lifetime::Permanent), (Some("org"), day)] {
        let mut pool = Pool::new([node("a1", 8, &[("rack", "a")]), node("b1", 2, &[])]);
        close(&mut pool, (72_000, 80_000), queue);
        let spec = JobSpec {
            lifetime,
            ..replica(pod(1))
        };
        let taken = [1, 2, 3].map(|id| pool.run(id, spec.clone()).to_owned());
        assert_eq!(taken, ["b1", "b1", "a1"]);
        assert_eq!(pool.at(72_000).run(4, spec), "");
        assert_eq!(pool.code(4), ReasonCode::Reserved);
        assert_eq!(pool.at(80_000).plan(), [4]);
    }
}

#[test]
fn a_replica_does_not_wait_behind_work_that_waits_for_maintenance() {
    let mut pool = Pool::new(racks(&["a1"], 2));
    close(&mut pool, (72_000, 80_000), None);
    assert_eq!(pool.run(1, open(pod(2), 1)), "");
    assert_eq!(pool.run(2, of("other", open(pod(1), 1))), "");
    assert_eq!(pool.estimate(1), Some(80_000));
    assert_eq!(pool.run(3, replica(pod(1))), "a1");
    assert_eq!(pool.at(80_000).plan(), [2]);
}
