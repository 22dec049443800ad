//! A job that waits for work which never ends keeps no other tenant waiting.

use super::*;

const HOUR: i64 = 3600;

fn small() -> JobSpec {
    open(pod(1), 1)
}

/// Job 1, of `namespace`, runs on one of two nodes, and job 2 waits for both.
fn behind(backfill: Backfill, namespace: &str, blocker: JobSpec) -> Pool {
    let mut pool = Pool::under(backfill, nodes(&["a", "b"], 4));
    pool.put_in(namespace, 1, blocker);
    pool.plan();
    pool.run(2, open(pod(4), 2));
    pool
}

#[test]
fn a_service_is_not_waited_for_even_if_it_has_a_time_limit() {
    let service = Some(ServiceId(1));
    let replica = JobSpec {
        service,
        ..limited(pod(1), 1, 86_400)
    };
    let mut pool = behind(Backfill::Learned, "default", replica);
    assert_eq!((pool.estimate(2), &pool.waits[&2].promise), (None, &None));
    assert_ne!(pool.run(3, of("other", small())), "");
}

#[test]
fn a_gang_that_waits_for_its_own_overdue_work_gives_way_to_other_tenants_only() {
    for &backfill in Backfill::ALL.iter().filter(|&&it| it != Backfill::Fcfs) {
        for (namespace, queue) in [("default", "other"), ("other", "default")] {
            let mut pool = behind(backfill, "default", small());
            pool.put(3, small());
            pool.put_in(namespace, 4, of(queue, small()));
            assert_eq!(pool.at(HOUR - 1).plan(), [], "{backfill}");
            assert_eq!(pool.at(HOUR).plan(), [4], "{backfill}");
            pool.at(2 * HOUR)
                .end(1)
                .put_in(namespace, 5, of(queue, small()));
            assert_eq!(pool.plan(), [], "{backfill}");
            assert_eq!(pool.end(4).plan(), [2], "{backfill}");
        }
    }
}

#[test]
fn another_tenants_work_stalls_a_gang_after_a_day_and_each_wave_after_twice_as_long() {
    let mut pool = behind(Backfill::Learned, "other", small());
    let mut now = 0;
    for (id, days) in [(3, 1), (4, 2), (5, 4)] {
        pool.put_in("other", id, small());
        assert_eq!(pool.at(now + days * 24 * HOUR - 1).plan(), []);
        now += days * 32 * HOUR;
        assert_eq!(pool.at(now).plan(), [id]);
        pool.end(if id == 3 { 1 } else { id - 1 }).plan();
    }
}

#[test]
fn overdue_work_that_is_not_in_the_way_stalls_nobody() {
    let mut pool = Pool::new(nodes(&["a"], 8));
    pool.run(1, small());
    pool.at(HOUR).run(2, limited(pod(4), 1, 9000));
    pool.run(3, open(pod(7), 1));
    assert_eq!(pool.run(4, of("other", open(pod(2), 1))), "");
}

#[test]
fn quota_is_not_kept_for_a_job_whose_own_endless_work_has_it() {
    let service = JobSpec {
        lifetime: Lifetime::Permanent,
        ..small()
    };
    for (blocker, now) in [(service, 1), (small(), HOUR)] {
        let mut pool = Pool::new(nodes(&["n"], 16));
        pool.define(queue("org", None, Some(4)));
        pool.define(queue("org/a", None, None));
        pool.define(queue("org/b", None, None));
        pool.run(1, of("a", blocker));
        pool.run(2, of("a", open(pod(1), 4)));
        assert_eq!(pool.code(2), ReasonCode::Quota);
        assert_eq!(pool.at(now).run(3, of("b", small())), "n");
        pool.end(1).plan();
        assert_eq!(pool.run(4, of("b", small())), "");
        assert_eq!(pool.end(3).plan(), [2]);
    }
}
