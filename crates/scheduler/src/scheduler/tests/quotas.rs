//! Limits.

use super::*;

fn one(queue: &str, cpus: u64) -> JobSpec {
    of(queue, open(pod(cpus), 1))
}

#[test]
fn a_limit_stops_its_own_queue_and_no_other() {
    let mut pool = Pool::new(nodes(&["n"], 8));
    pool.define(queue("a", None, Some(4)));
    pool.run(1, one("a", 3));
    assert_eq!(pool.run(2, one("a", 4)), "");
    assert_eq!(
        pool.why(2),
        "Quota: needs 4 cpu; queue a uses 3 of its limit of 4"
    );
    assert_eq!(
        pool.figures(2),
        "needed cpu 4000, limit cpu 4000, used cpu 3000"
    );
    assert_eq!(pool.run(3, one("b", 5)), "n");
    assert_eq!(pool.end(1).end(3).plan(), [2]);
}

#[test]
fn a_parents_limit_counts_its_children_and_other_pools() {
    let mut pool = Pool::new(nodes(&["n"], 16));
    pool.define(queue("org/a", None, None));
    pool.define(queue("org/b", None, Some(9)));
    pool.define(queue("org", None, Some(6)));
    pool.scheduler.apply(usage("a", 2, 0));
    pool.run(1, one("a", 2));
    pool.run(2, one("b", 3));
    assert_eq!(
        pool.why(2),
        "Quota: needs 3 cpu; queue org uses 4 of its limit of 6"
    );
    pool.scheduler.apply(usage("a", 0, 0));
    assert_eq!(pool.plan(), [2]);
}

#[test]
fn a_job_above_the_limit_blocks_nobody_and_starts_if_it_is_raised() {
    let mut pool = Pool::new(nodes(&["n"], 8));
    pool.define(queue("a", None, Some(4)));
    pool.run(1, of("a", open(pod(1), 5)));
    assert_eq!(
        pool.why(1),
        "OverLimit: needs 5 cpu; queue a has a limit of 4"
    );
    assert_eq!(pool.figures(1), "needed cpu 5000, limit cpu 4000");
    assert_eq!(pool.run(2, one("a", 1)), "n");
    pool.tell(InventoryChange::RemoveQueue("a".into()));
    assert_eq!(pool.plan(), [1]);
}

#[test]
fn queues_in_a_cycle_or_without_their_parent_have_no_quota() {
    let mut pool = Pool::new(nodes(&["n"], 8));
    for path in ["a/b", "b/a", "gone/c"] {
        pool.define(queue(path, None, Some(1)));
    }
    assert_eq!(pool.run(1, one("a", 2)), "n");
    assert_eq!(pool.run(2, one("c", 2)), "n");
}

#[test]
fn an_elastic_job_gets_what_its_quota_allows() {
    let mut pool = Pool::new(nodes(&["n"], 8));
    pool.define(queue("a", None, Some(3)));
    let spec = JobSpec {
        minimum: 2,
        ..open(pod(1), 6)
    };
    assert_eq!(pool.run(1, of("a", spec)), "n n n");
}

#[test]
fn a_narrowed_limit_steers_work_to_other_nodes_and_follows_labels() {
    let fast = |name| node(name, 4, &[("model", "fast")]);
    let mut pool = Pool::new([fast("f"), node("s", 2, &[])]);
    pool.define(narrowed("a", "model=fast", quota(None, Some(1))));
    assert_eq!(pool.run(1, of("a", open(pod(1), 3))), "f s s");
    let mut pinned = pod(1);
    pinned.node_affinity = vec![NodeSelector(vec![on("host", "f")])];
    pool.run(2, of("a", open(pinned, 1)));
    let why = "Quota: needs 1 cpu; queue a uses 1 of its limit of 1 on nodes with model=fast";
    assert_eq!(pool.why(2), why);
    pool.put_node(fast("s"));
    pool.plan();
    assert!(pool.why(2).contains("uses 3 of"), "{}", pool.why(2));
    pool.put_node(node("f", 4, &[]));
    assert_eq!(pool.plan(), [2]);
}

#[test]
fn small_jobs_take_a_large_ones_quota_only_if_they_give_it_back_in_time() {
    let mut pool = Pool::new(nodes(&["n"], 16));
    pool.define(queue("a", None, Some(4)));
    pool.run(1, of("a", limited(pod(2), 1, 100)));
    pool.run(2, one("a", 4));
    assert_eq!(pool.estimate(2), Some(100));
    assert_eq!(pool.run(3, one("a", 1)), "");
    assert!(pool.why(3).ends_with("4 is kept for job 2, which is ahead"));
    assert_eq!(pool.run(4, of("a", limited(pod(1), 1, 101))), "");
    assert_eq!(pool.run(5, of("a", limited(pod(1), 1, 100))), "n");
    assert_eq!(pool.at(100).end(1).end(5).plan(), [2]);
}

#[test]
fn a_gang_with_a_reservation_keeps_its_quota_too() {
    let mut pool = Pool::new([node("big", 8, &[]), node("small", 2, &[])]);
    pool.define(queue("a", None, Some(8)));
    pool.run(1, of("b", limited(pod(8), 1, 100)));
    pool.run(2, one("a", 8));
    assert_eq!(pool.run(3, one("a", 1)), "");
    assert_eq!(pool.at(100).end(1).plan(), [2]);
}

#[test]
fn one_pod_is_not_called_pods() {
    let mut pool = Pool::new(nodes(&["n"], 8));
    let limit = [("pods".into(), 1)].into();
    pool.define(narrowed(
        "a",
        "",
        Quota {
            limit,
            ..quota(None, None)
        },
    ));
    pool.run(1, one("a", 1));
    pool.run(2, one("a", 1));
    assert_eq!(
        pool.why(2),
        "Quota: needs 1 pod; queue a uses 1 of its limit of 1"
    );
}
