use super::*;

/// Job 1 has three of four CPUs on both nodes until 100, and job 2 waits for them all.
fn blocked(backfill: Backfill, second: JobSpec) -> Pool {
    let mut pool = Pool::under(backfill, nodes(&["b", "a"], 4));
    pool.run(1, limited(pod(3), 2, 100));
    pool.run(2, second);
    pool
}

fn promise(nodes: &[&str], until: Option<i64>) -> Option<Promise> {
    Some(Promise {
        nodes: nodes.iter().map(|&node| node.into()).collect(),
        until: until.map(Time::from_seconds),
    })
}

/// The jobs that start, and whether each is backfill.
fn starts(pool: &mut Pool) -> Vec<(i64, bool)> {
    let starts = pool.scheduler.plan(pool.now).starts.into_iter();
    starts.map(|start| (start.job.0, start.backfill)).collect()
}

#[test]
fn a_reservation_is_told_with_each_node_once_and_an_estimate_is_no_promise() {
    let mut pool = blocked(Backfill::Easy, limited(pod(2), 4, 50));
    pool.run(3, limited(pod(4), 2, 50));
    assert_eq!(pool.waits[&2].promise, promise(&["a", "b"], Some(150)));
    assert_eq!(pool.estimate(3), Some(150));
    assert_eq!(pool.waits[&3].promise, None);
}

#[test]
fn a_promise_to_a_service_has_no_end() {
    let service = JobSpec {
        lifetime: Lifetime::Permanent,
        ..open(pod(4), 2)
    };
    let pool = blocked(Backfill::Easy, service);
    assert_eq!(pool.waits[&2].promise, promise(&["a", "b"], None));
}

#[test]
fn a_promise_that_is_lost_is_withdrawn() {
    let mut pool = blocked(Backfill::Easy, limited(pod(4), 2, 50));
    let urgent = JobSpec {
        priority: 1,
        preemption: PreemptionPolicy {
            never_preempts: true,
            ..PreemptionPolicy::default()
        },
        ..limited(pod(4), 2, 20)
    };
    pool.run(3, urgent);
    assert_eq!(pool.waits[&3].promise, promise(&["a", "b"], Some(120)));
    assert_eq!(pool.waits[&2].promise, None);
}

#[test]
fn a_promise_stays_put_while_other_jobs_come_and_go() {
    for &backfill in Backfill::ALL {
        // Either node would do.
        let mut pool = blocked(backfill, limited(pod(4), 1, 50));
        assert!(pool.waits.remove(&2).unwrap().promise.is_some());
        for id in 3..20 {
            pool.at(id).run(id, limited(pod(1), 1, 5));
            if id > 3 {
                pool.end(id - 1).plan();
            }
            assert_eq!(pool.waits.get(&2), None, "{backfill}");
        }
    }
}

#[test]
fn a_promise_moves_when_its_node_will_no_longer_do() {
    let mut pool = blocked(Backfill::Easy, limited(pod(4), 1, 50));
    let first = pool.waits[&2].promise.clone().unwrap().nodes;
    let other = if first[0].as_str() == "a" { "b" } else { "a" };
    pool.put_unmanaged_pod("daemon", first[0].as_str(), pod(1));
    pool.plan();
    assert_eq!(pool.waits[&2].promise, promise(&[other], Some(150)));
}

#[test]
fn only_a_job_that_passes_a_reservation_is_backfill() {
    for backfill in [Backfill::Easy, Backfill::Conservative] {
        let mut pool = blocked(backfill, limited(pod(4), 2, 50));
        let urgent = JobSpec {
            priority: 1,
            ..limited(pod(1), 1, 10)
        };
        pool.put(3, limited(pod(1), 1, 10));
        pool.put(4, urgent);
        assert_eq!(starts(&mut pool), [(4, false), (3, true)], "{backfill}");
        pool.at(100).end(1).end(3).end(4);
        assert_eq!(starts(&mut pool), [(2, false)], "{backfill}");
    }
}

#[test]
fn an_older_job_that_comes_back_into_line_takes_no_reservation_over() {
    for &backfill in Backfill::ALL {
        for spec in [limited(pod(4), 1, 100), open(pod(4), 1)] {
            let mut pool = Pool::under(backfill, nodes(&["a", "b"], 4));
            let oldest = pool.demand(1, spec.clone());
            pool.run(1, spec);
            pool.run(2, limited(pod(4), 1, 100));
            pool.at(1).run(3, limited(pod(4), 2, 50));
            let told = pool.waits[&3].start_by.unwrap();
            pool.scheduler.apply(Change::PutJob(Demand {
                attempt: oldest.attempt.next(),
                ..oldest
            }));
            assert_eq!(pool.at(50).plan(), [], "{backfill}");
            assert!(pool.waits[&3].start_by.unwrap() <= told, "{backfill}");
            assert_eq!(pool.at(100).end(2).plan(), [3], "{backfill}");
            assert_eq!(pool.at(150).end(3).plan(), [1], "{backfill}");
        }
    }
}

#[test]
fn a_queue_with_a_long_line_leaves_another_its_planned_estimates() {
    let pinned = |node: &str, seconds| {
        let node_affinity = vec![NodeSelector(vec![on("host", node)])];
        let mut spec = limited(
            PodShape {
                node_affinity,
                ..pod(1)
            },
            1,
            seconds,
        );
        spec.preemption.never_preempts = true;
        spec
    };
    let mut pool = Pool::new(nodes(&["m", "n"], 1));
    (100..300).for_each(|id| pool.put(id, of("a", ranked(1, pinned("m", 10)))));
    (1..=3).for_each(|id| pool.put(id, of("b", pinned("n", 5000))));
    pool.put(4, of("c", pinned("m", 10)));
    assert_eq!(pool.plan(), [100, 1]);
    assert_eq!(
        [2, 3].map(|id| pool.estimate(id)),
        [Some(5000), Some(10_000)]
    );
    // It waits for the whole line, and not only for the part that was planned.
    assert!(pool.estimate(4) > pool.estimate(200));
}

#[test]
fn a_job_that_comes_back_passes_one_pod_whose_start_was_only_expected() {
    for (blocker, first) in [(open(pod(1), 1), 2), (limited(pod(1), 1, 100), 3)] {
        let mut pool = Pool::new(nodes(&["a"], 1));
        let victim = pool.demand(2, open(pod(1), 1));
        pool.run(1, blocker);
        pool.at(1).run(3, open(pod(1), 1));
        pool.scheduler.apply(Change::PutJob(Demand {
            attempt: victim.attempt.next(),
            ..victim
        }));
        pool.plan();
        assert_eq!(pool.at(100).end(1).plan(), [first]);
    }
}
