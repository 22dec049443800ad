use super::*;

/// Three nodes that are busy until 100, with jobs 2 and 3 waiting for two each.
fn dealt(backfill: Backfill, start: i64, promised: &[&str]) -> Pool {
    let mut pool = Pool::under(backfill, nodes(&["a", "b", "c"], 4));
    let running = Demand {
        wanted: Vec::new(),
        ..pool.demand(1, limited(pod(4), 3, 100))
    };
    let held = slots_on(&["a", "b", "c"], &running.spec);
    (pool.scheduler).apply(Change::PutJob(Demand { held, ..running }));
    pool.put(2, limited(pod(4), 2, 10));
    pool.put(3, limited(pod(4), 2, 50));
    let nodes = promised.iter().map(|&node| node.into()).collect();
    let start = Time::from_seconds(start);
    (pool.scheduler).apply(Change::KeepPromise(JobId(3), start, nodes));
    pool.plan();
    pool
}

#[test]
fn a_promise_outlives_its_matcher_though_another_job_is_ahead() {
    for backfill in [
        Backfill::Fcfs,
        Backfill::Easy,
        Backfill::Conservative,
        Backfill::SmallFirst,
    ] {
        let mut pool = dealt(backfill, 100, &["b", "c"]);
        let promise = pool.waits[&3].promise.clone().unwrap();
        assert_eq!(promise.nodes, ["b".into(), "c".into()]);
        assert_eq!(pool.estimate(3), Some(100));
        assert_eq!(pool.at(100).end(1).plan(), [3]);
    }
}

#[test]
fn a_promise_of_a_node_that_has_gone_is_kept_on_another() {
    let mut pool = dealt(Backfill::Easy, 100, &["b", "gone"]);
    assert_eq!(pool.at(100).end(1).plan(), [3]);
}

#[test]
fn a_promise_that_cannot_be_kept_is_planned_anew() {
    let pool = dealt(Backfill::Easy, 50, &["b", "c"]);
    assert_eq!([2, 3].map(|id| pool.estimate(id)), [Some(100), Some(110)]);
}

#[test]
fn higher_priority_takes_a_kept_promise_over() {
    let mut pool = dealt(Backfill::Easy, 100, &["b", "c"]);
    let mut urgent = ranked(1, limited(pod(4), 2, 10));
    urgent.preemption.never_preempts = true;
    pool.run(4, urgent);
    assert_eq!(pool.at(100).end(1).plan(), [4]);
}
