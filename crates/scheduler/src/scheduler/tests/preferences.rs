//! Replicas, preferences for and against other pods, and nodes that are used last.

use super::*;

const ZONE: &str = "topology.kubernetes.io/zone";

/// Nodes named like `a1`, whose zone is their first letter.
fn zoned(names: &[&str]) -> Vec<Node> {
    let zoned = |name: &&str| node(name, 16, &[(ZONE, &name[..1])]);
    names.iter().map(zoned).collect()
}

fn under(policy: Policy, nodes: Vec<Node>) -> Pool {
    let settings = Settings {
        policy,
        ..Settings::default()
    };
    Pool::with(settings, nodes)
}

pub(super) fn replica(shape: PodShape) -> JobSpec {
    JobSpec {
        service: Some(ServiceId(1)),
        lifetime: Lifetime::Permanent,
        ..open(shape, 1)
    }
}

fn weighing(mut shape: PodShape, weight: i32, app: &str, key: &str) -> PodShape {
    let term = term(app, key).remove(0);
    shape.preferred_pods.push(PreferredPods { weight, term });
    shape
}

fn evenly(name: &str, key: &str) -> PodShape {
    let preferred_spread = vec![Spread {
        topology_key: key.into(),
        max_skew: 1,
        min_domains: 1,
        selector: Some(selector("app", name)),
        honor_node_affinity: true,
        honor_taints: false,
    }];
    PodShape {
        preferred_spread,
        ..app(name, 1)
    }
}

fn avoided(node: Node) -> Node {
    let avoided = true;
    Node { avoided, ..node }
}

fn retry<'a>(pool: &'a mut Pool, id: i64, spec: JobSpec, avoid: &[&str]) -> &'a str {
    let retry = Retry {
        avoid: avoid.iter().map(|&name| name.into()).collect(),
        movable: Vec::new(),
    };
    pool.scheduler.apply(Change::PutJob(Demand {
        retry: Some(Box::new(retry)),
        ..pool.demand(id, spec)
    }));
    pool.plan();
    pool.nodes(id)
}

/// Starts so many such jobs in one pass, and says where each went.
fn together(pool: &mut Pool, count: i64, spec: &JobSpec) -> String {
    (1..=count).for_each(|id| pool.put(id, spec.clone()));
    pool.plan();
    Vec::from_iter((1..=count).map(|id| pool.nodes(id))).join(" ")
}

#[test]
fn replicas_take_different_nodes_and_zones_and_then_stay_even() {
    let names = ["a1", "a2", "a3", "b1"];
    let mut pool = Pool::new(zoned(&names));
    let expected = "a1 b1 a2 a3 b1 a1 a2 a3";
    assert_eq!(together(&mut pool, 8, &replica(pod(1))), expected);
    let mut pool = Pool::new(zoned(&names));
    let singly = (1..=8).map(|id| pool.run(id, replica(pod(1))).to_owned());
    assert_eq!(Vec::from_iter(singly).join(" "), expected);
}

#[test]
fn the_policy_chooses_among_nodes_without_a_replica() {
    let mut pool = Pool::new(nodes(&["a", "b", "c", "d"], 8));
    pool.put_unmanaged_pod("r", "c", pod(4));
    assert_eq!(together(&mut pool, 2, &replica(pod(1))), "c a");
    let other = JobSpec {
        service: Some(ServiceId(2)),
        ..replica(pod(1))
    };
    assert_eq!(pool.run(3, other), "c");
}

#[test]
fn a_replacement_does_not_count_the_replica_that_is_leaving() {
    let mut pool = Pool::new(nodes(&["a", "b", "c"], 64));
    let spec = replica(weighing(app("web", 1), -100, "web", "host"));
    assert_eq!(together(&mut pool, 3, &spec), "a b c");
    pool.scheduler.apply(Change::PutJob(Demand {
        held: slots_on(&["b"], &spec),
        leaving: slots_on(&["b"], &spec),
        wanted: Vec::new(),
        ..pool.demand(2, spec.clone())
    }));
    assert_eq!(pool.run(4, spec), "b");
}

#[test]
fn replicas_that_another_scheduler_placed_count() {
    let mut pool = Pool::new(nodes(&["a", "b"], 8));
    let shape = PodShape {
        labels: labels(&[("pod-template-hash", "7d9")]),
        ..pod(1)
    };
    pool.put_unmanaged_pod("r", "a", shape.clone());
    assert_eq!(pool.run(1, replica(shape)), "b");
}

#[test]
fn replicas_spread_to_a_gpu_node_but_not_to_a_softly_tainted_one() {
    let mut soft = node("soft", 8, &[]);
    soft.taints.push(Taint {
        key: "old".into(),
        value: String::new(),
        effect: TaintEffect::PreferNoSchedule,
    });
    let mut pool = Pool::new([soft, with_gpus(node("gpu", 8, &[]), 1), node("a", 8, &[])]);
    assert_eq!(together(&mut pool, 3, &replica(pod(1))), "a gpu a");
}

#[test]
fn weights_add_up_over_terms_and_pods_of_the_right_namespace() {
    let mut pool = Pool::new(nodes(&["a", "b", "c"], 8));
    pool.put_unmanaged_pod("db", "b", app("db", 1));
    pool.put_unmanaged_pod("cache1", "c", app("cache", 1));
    pool.put_unmanaged_pod("cache2", "c", app("cache", 1));
    pool.tell(InventoryChange::PutUnmanagedPod(UnmanagedPod {
        namespace: "other".into(),
        ..unmanaged_pod("foreign", "a", app("db", 4))
    }));
    let torn = |db| weighing(weighing(pod(1), db, "db", "host"), 10, "cache", "host");
    pool.put(1, open(torn(21), 1));
    pool.put(2, open(torn(19), 1));
    pool.put(3, open(pod(1), 1));
    pool.plan();
    assert_eq!([1, 2, 3].map(|id| pool.nodes(id)), ["b", "c", "a"]);
}

#[test]
fn a_running_pods_terms_count_towards_a_plain_pod() {
    let mut pool = Pool::new(nodes(&["a", "b", "c"], 8));
    pool.put_unmanaged_pod("shy", "a", weighing(pod(4), -1, "noisy", "host"));
    pool.put_unmanaged_pod("keen", "c", weighing(pod(1), 1, "cache", "host"));
    assert_eq!(pool.run(1, open(app("cache", 1), 1)), "c");
    assert_eq!(pool.run(2, open(app("noisy", 1), 1)), "c");
    assert_eq!(pool.run(3, open(app("other", 1), 1)), "a");
}

#[test]
fn preferences_hold_within_a_gang_under_every_policy() {
    for &policy in Policy::ALL {
        let mut pool = under(policy, zoned(&["a1", "a2", "b1"]));
        let apart = weighing(app("x", 1), -1, "x", "host");
        assert_eq!(pool.run(1, open(apart, 6)), "a1 a1 a2 a2 b1 b1");
        assert!(pool.run(2, open(evenly("y", ZONE), 4)).ends_with("b1 b1"));
        assert_eq!(pool.nodes(2).matches('a').count(), 2);
        let follower = weighing(app("worker", 1), 1, "leader", "host");
        pool.run(3, gang([(follower, 2), (app("leader", 1), 1)]));
        let slots = &pool.slots[&3];
        assert!(slots.iter().all(|it| it.node == slots[0].node), "{policy}");
    }
}

#[test]
fn soft_spread_leaves_unlabelled_nodes_until_last_and_never_waits() {
    let (a, b) = (node("a", 3, &[(ZONE, "a")]), node("b", 1, &[(ZONE, "b")]));
    let mut pool = Pool::new([node("bare", 1, &[]), a, b]);
    let spec = open(evenly("x", ZONE), 1);
    assert_eq!(together(&mut pool, 5, &spec), "b a a a bare");
}

#[test]
fn a_preference_gives_way_if_the_gang_would_not_fit() {
    let mut pool = Pool::new([node("a", 4, &[]), node("b", 3, &[])]);
    pool.put_unmanaged_pod("r", "a", app("db", 0));
    let drawn = weighing(pod(3), 100, "db", "host");
    assert_eq!(pool.run(1, gang([(drawn, 1), (pod(2), 2)])), "a a b");
}

#[test]
fn a_preference_gives_way_to_a_reserved_jobs_spread() {
    let mut pool = Pool::new(racks(&["a1", "b1"], 4));
    assert_eq!(pool.run(9, open(pod(3), 1)), "a1");
    assert_eq!(pool.run(1, limited(app("db", 2), 1, 100)), "b1");
    let strict = PodShape {
        spread: evenly("x", "zone").preferred_spread,
        ..app("x", 3)
    };
    assert_eq!(pool.run(2, limited(strict, 1, 100)), "");
    let drawn = weighing(app("x", 1), 100, "db", "host");
    assert_eq!(pool.run(3, limited(drawn, 1, 1000)), "a1");
    assert_eq!(pool.at(100).end(1).plan(), [2]);
}

#[test]
fn a_gang_in_one_rack_takes_the_rack_that_it_likes() {
    let mut pool = Pool::new(racks(&["a1", "a2", "b1", "b2"], 1));
    pool.put_unmanaged_pod("r", "b2", app("db", 0));
    let spec = in_one("rack", open(weighing(pod(1), 1, "db", "zone"), 2));
    assert_eq!(pool.run(1, spec), "b1 b2");
}

#[test]
fn avoided_nodes_come_last_under_every_policy_and_preference() {
    for &policy in Policy::ALL {
        let bad = |name| avoided(node(name, 4, &[]));
        let mut pool = under(policy, vec![bad("a"), node("b", 2, &[]), bad("c")]);
        pool.put_unmanaged_pod("r", "a", app("db", 1));
        let mut keen = open(weighing(pod(1), 100, "db", "host"), 1);
        keen.suggested_nodes = vec!["a".into()];
        assert_eq!(pool.run(1, keen.clone()), "b");
        assert_eq!(pool.run(2, open(pod(1), 2)).matches('b').count(), 1);
        assert_eq!(pool.run(3, keen), "a");
    }
}

#[test]
fn a_retry_leaves_its_node_for_last_and_a_like_job_does_not() {
    let mut pool = Pool::new([
        node("a", 4, &[]),
        avoided(node("b", 1, &[])),
        node("c", 1, &[]),
    ]);
    pool.put_unmanaged_pod("r", "a", pod(2));
    assert_eq!(retry(&mut pool, 1, open(pod(1), 1), &["a"]), "c");
    assert_eq!(pool.run(2, open(pod(1), 1)), "a");
    assert_eq!(retry(&mut pool, 3, open(pod(1), 1), &["a"]), "b");
    assert_eq!(retry(&mut pool, 4, open(pod(1), 1), &["a"]), "a");
}

#[test]
fn a_gang_takes_the_domain_with_the_fewest_nodes_to_avoid() {
    let pool = || Pool::new(racks(&["a1", "a2", "b1", "b2"], 1));
    let required = in_one("rack", open(pod(1), 2));
    assert_eq!(retry(&mut pool(), 1, required.clone(), &["a2"]), "b1 b2");
    assert_eq!(
        retry(&mut pool(), 1, required, &["a1", "a2", "b1"]),
        "b1 b2"
    );
    let mut preferred = open(pod(1), 2);
    preferred.topology.preferred = vec!["rack".into()];
    assert_eq!(retry(&mut pool(), 1, preferred.clone(), &["a2"]), "b1 b2");
    assert_eq!(retry(&mut pool(), 1, preferred, &["a2", "b2"]), "a1 b1");
}

#[test]
fn avoiding_a_node_disturbs_no_reservation() {
    let mut pool = Pool::new(nodes(&["a", "b"], 1));
    pool.run(1, limited(pod(1), 2, 100));
    pool.run(2, limited(pod(1), 1, 100));
    let promised = pool.waits[&2].clone();
    assert_eq!(promised.promise.as_ref().unwrap().nodes, ["a".into()]);
    pool.put_node(avoided(node("a", 1, &[])));
    assert_eq!((pool.plan(), &pool.waits[&2]), (vec![], &promised));
    pool.at(100).end(1).plan();
    assert_eq!(pool.nodes(2), "b");
}

#[test]
fn thousands_of_pods_stay_even_over_thousands_of_nodes() {
    let names = Vec::from_iter((0..3000).map(|n| format!("{}{n}", ["a", "b", "c"][n / 1000])));
    let mut pool = Pool::new(zoned(&Vec::from_iter(names.iter().map(String::as_str))));
    let apart = weighing(evenly("x", ZONE), -1, "x", "host");
    let replicas = together(&mut pool, 600, &replica(pod(1)));
    let gang = pool.run(601, open(apart, 7500));
    for (taken, in_zone, most_on_node) in [(&*replicas, 200, 1), (gang, 2500, 3)] {
        let in_zones = ['a', 'b', 'c'].map(|zone| taken.matches(zone).count());
        assert_eq!(in_zones, [in_zone; 3]);
        let mut on_node = BTreeMap::<_, u32>::new();
        (taken.split(' ')).for_each(|node| *on_node.entry(node).or_default() += 1);
        assert_eq!(on_node.into_values().max(), Some(most_on_node));
    }
}
