//! A job that lost slots with a node goes ahead of the waiting work of its priority.

use super::*;

impl Pool {
    fn displace(&mut self, id: i64, spec: JobSpec, held: &[&str]) {
        self.scheduler.apply(Change::PutJob(Demand {
            displaced: true,
            held: slots_on(held, &spec),
            ..self.demand(id, spec)
        }));
    }
}

#[test]
fn it_passes_older_work_of_a_queue_with_a_lower_share_but_no_higher_priority() {
    for &backfill in Backfill::ALL {
        for (rival, priority, first) in [("a", 0, 1), ("b", 0, 1), ("b", 1, 2)] {
            let mut pool = Pool::under(backfill, nodes(&["m"], 4));
            pool.scheduler.apply(usage("a", 0, 100));
            let mut waiting = of(rival, ranked(priority, open(pod(4), 1)));
            waiting.preemption.never_preempts = true;
            pool.put(2, waiting);
            pool.at(1).displace(1, of("a", open(pod(4), 1)), &["m"]);
            pool.plan();
            pool.put_node(node("n", 4, &[]));
            assert_eq!(pool.plan(), [first], "{backfill} {rival}");
        }
    }
}

#[test]
fn it_reserves_even_behind_another_reservation_so_small_pods_leave_its_room_alone() {
    let mut pool = Pool::new(nodes(&["m", "n"], 4));
    pool.run(1, ranked(1, limited(pod(4), 1, 100)));
    pool.run(2, ranked(1, limited(pod(2), 1, 200)));
    pool.run(3, ranked(1, limited(pod(4), 1, 500)));
    pool.displace(4, of("a", open(pod(4), 1)), &[]);
    assert_eq!(pool.run(5, of("b", open(pod(1), 1))), "");
    assert_eq!((pool.estimate(3), pool.estimate(4)), (Some(100), Some(200)));
    assert_eq!(pool.at(100).end(1).plan(), [3]);
    assert_eq!(pool.at(200).end(2).plan(), [4]);
}
