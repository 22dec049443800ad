use super::*;

#[test]
fn a_gang_is_told_its_best_rack_and_its_time() {
    let nodes = racks(&["a1", "a2", "a3", "b1"], 8).into_iter();
    let mut pool = Pool::new(nodes.map(|node| with_gpus(node, 8)));
    pool.at(13 * 3600).run(1, limited(gpu_pod(8), 1, 3900));
    pool.run(2, in_one("rack", open(gpu_pod(8), 3)));
    assert_eq!(
        pool.why(2),
        "Resources: needs 3 nodes with 1 cpu, 8 nvidia.com/gpu in one rack; rack a has 2 free; \
         reserved for 14:05 UTC"
    );
    assert_eq!(
        pool.figures(2),
        "needed nodes 3, needed cpu 1000, needed nvidia.com/gpu 8, available nodes 2"
    );
    pool.run(3, in_one("rack", open(gpu_pod(8), 2)));
    assert_eq!(
        pool.why(3),
        "Reserved: needs 2 nodes with 1 cpu, 8 nvidia.com/gpu in one rack; the room is reserved \
         for job 2 from 14:05 UTC, and only a job with a time limit may borrow it"
    );
}

#[test]
fn an_unsatisfiable_job_is_told_what_refuses_it() {
    let mut tainted = node("big", 64, &[]);
    let (key, value) = ("dedicated".into(), "x".into());
    tainted.taints.push(Taint {
        key,
        value,
        effect: TaintEffect::NoSchedule,
    });
    let mut pool = Pool::new([tainted, node("a", 4, &[])]);
    pool.run(1, open(pod(8), 1));
    assert_eq!(
        pool.why(1),
        "Unsatisfiable: needs 8 cpu; no node that accepts it has 8 cpu (the most is 4); 1 node is \
         tainted dedicated, which is not tolerated"
    );
    assert_eq!(pool.figures(1), "needed cpu 8000, limit cpu 4000");
    let node_affinity = vec![NodeSelector(vec![on("disk", "ssd")])];
    pool.run(
        2,
        open(
            PodShape {
                node_affinity,
                ..pod(1)
            },
            1,
        ),
    );
    assert_eq!(
        pool.why(2),
        "Unsatisfiable: needs 1 cpu; no node accepts it; 2 nodes are outside the node selector or \
         node affinity (disk=ssd)"
    );
}

#[test]
fn a_job_behind_permanent_pods_is_told_so() {
    let mut pool = Pool::new(nodes(&["a"], 4));
    pool.put_unmanaged_pod("r", "a", pod(1));
    pool.run(1, open(pod(2), 2));
    assert_eq!(
        pool.why(1),
        "Resources: needs room for 2 pods of 2 cpu; the pool has room for 1; nothing is reserved, \
         because the room is held by services or other schedulers' pods, which have no end"
    );
    assert_eq!(
        pool.figures(1),
        "needed pods 2, needed cpu 2000, available pods 1"
    );
}

#[test]
fn the_whole_line_has_estimates_and_only_news_is_told() {
    let mut pool = Pool::new(nodes(&["a"], 1));
    (0..100).for_each(|id| pool.put(id, limited(pod(1), 1, 10)));
    pool.plan();
    assert_eq!(pool.waits.len(), 99);
    assert_eq!(
        [1, 2, 64, 99].map(|id| pool.estimate(id)),
        [Some(10), Some(20), Some(640), Some(990)]
    );

    pool.waits.clear();
    pool.at(5).plan();
    pool.put_node(node("empty", 0, &[]));
    pool.plan();
    assert!(pool.waits.is_empty(), "{:?}", pool.waits);
    pool.at(0).put(1, limited(pod(1), 1, 10));
    pool.at(5).plan();
    assert_eq!(Vec::from_iter(pool.waits.keys()), [&1]);
}

#[test]
fn under_fcfs_no_estimate_passes_the_job_ahead() {
    let mut pool = Pool::under(Backfill::Fcfs, nodes(&["a"], 4));
    pool.run(1, limited(pod(2), 1, 100));
    pool.run(2, limited(pod(3), 1, 100));
    pool.run(3, limited(pod(1), 1, 10));
    assert_eq!(pool.why(3), "Behind: needs 1 cpu; job 2 goes first");
    assert_eq!(pool.estimate(3), Some(100));
}

#[test]
fn a_job_that_only_a_closed_partition_would_take_is_not_unsatisfiable() {
    let taints = vec![Taint {
        key: Node::CLOSED.into(),
        value: "drained".into(),
        effect: TaintEffect::NoSchedule,
    }];
    let mut pool = Pool::new([Node {
        taints,
        ..node("a", 4, &[])
    }]);
    pool.run(1, open(pod(1), 1));
    assert_eq!(pool.code(1), ReasonCode::PoolClosed);
    pool.put_node(node("a", 4, &[]));
    assert_eq!(pool.plan(), [1]);
}
