//! A queue with thousands of jobs does not use up what a pass can do for another.

use super::{preemption::one, *};

/// Puts many jobs of the queue `hog`, of which no two are alike.
fn flood(pool: &mut Pool, count: i64, spec: &JobSpec) {
    for id in 1000..1000 + count {
        let mut spec = of("hog", spec.clone());
        spec.preemption.application = Some(id.to_string());
        pool.put(id, spec);
    }
}

#[test]
fn hopeless_preemptors_leave_tries_for_others() {
    let mut pool = Pool::new(nodes(&["n"], 2));
    pool.put_unmanaged_pod("r", "n", pod(1));
    pool.run(1, one(0, 1));
    flood(&mut pool, 2000, &one(99, 2));
    assert_eq!(pool.at(1).evicts(2, of("b", one(1, 1))), [1]);
    assert_eq!(pool.code(2), ReasonCode::Preempting);
}

#[test]
fn a_long_line_for_some_nodes_leaves_a_reservation_for_a_gang_on_others() {
    for backfill in [Backfill::EasySjbf, Backfill::Conservative] {
        let mut pool = Pool::under(backfill, nodes(&["m", "n"], 4));
        pool.put_node(with_gpus(node("g", 1, &[]), 1));
        pool.run(1, ranked(9, limited(gpu_pod(1), 1, 100)));
        pool.run(2, ranked(9, limited(pod(4), 1, 100)));
        flood(&mut pool, 400, &ranked(9, limited(gpu_pod(1), 1, 100)));
        pool.run(3, of("b", open(pod(4), 2)));
        assert!(pool.waits[&3].promise.is_some(), "{backfill}");
    }
}

#[test]
fn a_stream_of_starts_that_each_end_a_pass_lets_others_start_within_a_second() {
    let mut pool = Pool::new(nodes(&["n"], 4));
    pool.put(1, of("b", one(0, 1)));
    for (seconds, started) in [(0, vec![10]), (1, vec![11, 1])] {
        let demand = pool.at(seconds).demand(10 + seconds, of("hog", one(9, 1)));
        pool.scheduler.apply(Change::PutJob(Demand {
            more_behind: true,
            ..demand
        }));
        assert_eq!(pool.plan(), started);
    }
}
