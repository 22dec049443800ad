use super::*;

#[test]
fn pack_fills_used_nodes_then_small_ones_and_gpu_nodes_last() {
    let gpus = with_gpus(node("gpu", 2, &[]), 8);
    let mut pool = Pool::new([gpus, node("large", 4, &[]), node("small", 2, &[])]);
    let taken: Vec<_> = (1..=7)
        .map(|id| pool.run(id, open(pod(1), 1)).to_owned())
        .collect();
    assert_eq!(
        taken,
        ["small", "small", "large", "large", "large", "large", "gpu"]
    );
}

#[test]
fn pack_keeps_a_gang_in_one_rack_when_it_can() {
    let settings = Settings {
        levels: vec!["rack".into()],
        ..Settings::default()
    };
    let mut pool = Pool::with(settings, racks(&["a1", "b1", "a2", "b2"], 1));
    assert_eq!(pool.run(1, open(pod(1), 2)), "a1 a2");
}

#[test]
fn spread_deals_pods_out_evenly() {
    let settings = Settings {
        policy: Policy::Spread,
        ..Settings::default()
    };
    let mut pool = Pool::with(settings, nodes(&["a", "b", "c"], 64));
    let taken: Vec<_> = (1..=6)
        .map(|id| pool.run(id, open(pod(1), 1)).to_owned())
        .collect();
    assert_eq!(taken, ["a", "b", "c", "a", "b", "c"]);
    assert_eq!(pool.run(7, open(pod(1), 6)), "a a b b c c");
}

#[test]
fn a_preferred_node_wins_over_a_fuller_one_and_a_soft_taint_loses() {
    let mut soft = node("soft", 4, &[]);
    let (key, value) = ("old".into(), String::new());
    soft.taints.push(Taint {
        key,
        value,
        effect: TaintEffect::PreferNoSchedule,
    });
    let mut pool = Pool::new([soft, node("a", 4, &[]), node("b", 4, &[])]);
    assert_eq!(pool.run(1, open(pod(1), 1)), "a");
    let preferred_nodes = vec![PreferredNodes {
        weight: 1,
        term: on("host", "b"),
    }];
    assert_eq!(
        pool.run(
            2,
            open(
                PodShape {
                    preferred_nodes,
                    ..pod(1)
                },
                1
            )
        ),
        "b"
    );
    assert_eq!(pool.run(3, open(pod(4), 1)), "soft");
}

#[test]
fn a_gang_starts_with_its_minimum_and_as_many_more_as_fit() {
    let mut pool = Pool::new(nodes(&["a", "b", "c"], 1));
    assert_eq!(pool.run(1, open(pod(1), 4)), "");
    assert_eq!(
        pool.run(
            2,
            JobSpec {
                minimum: 2,
                ..open(pod(1), 4)
            }
        ),
        "a b c"
    );
}

#[test]
fn unlike_roles_are_mixed_when_packing_each_would_fail() {
    let mut pool = Pool::new(nodes(&["a", "b"], 7));
    assert_eq!(pool.run(1, gang([(pod(3), 2), (pod(2), 4)])), "a a a b b b");
}

#[test]
fn hundreds_of_roles_that_differ_only_in_labels_each_get_their_slot() {
    let mut pool = Pool::new(nodes(&["a", "b", "c"], 100));
    let spec = gang((0..300).map(|n| (app(&n.to_string(), 1), 1)));
    let roles: Vec<_> = spec.roles.iter().map(|role| role.id).collect();
    pool.put(1, spec);
    let plan = pool.scheduler.plan(Time(0));
    assert_eq!(
        Vec::from_iter(plan.starts[0].placements.iter().map(|p| p.role)),
        roles
    );
}

#[test]
fn a_required_topology_takes_the_tightest_domain_and_ties_growth_to_it() {
    let mut pool = Pool::new(racks(&["a1", "a2", "a3", "b1", "b2", "c1"], 1));
    assert_eq!(pool.run(1, in_one("rack", open(pod(1), 2))), "b1 b2");
    pool.end(1)
        .grow(2, in_one("rack", open(pod(1), 1)), &["c1"]);
    pool.grow(3, in_one("rack", open(pod(1), 1)), &["b2"]);
    assert_eq!(pool.plan(), [3]);
    assert_eq!(pool.nodes(3), "b1");
}

#[test]
fn a_preferred_topology_falls_back_to_the_fewest_domains() {
    let close = |count| {
        let mut spec = open(pod(1), count);
        spec.topology.preferred = vec!["rack".into()];
        spec
    };
    let mut pool = Pool::new(racks(&["c1", "b1", "a1", "b2", "a2", "a3"], 1));
    assert_eq!(pool.run(1, close(2)), "b1 b2");
    assert_eq!(pool.end(1).run(2, close(5)), "a1 a2 a3 b1 b2");
    pool.end(2).grow(3, close(1), &["a3"]);
    pool.plan();
    assert_eq!(pool.nodes(3), "a1");
}

#[test]
fn pods_count_against_a_node_that_comes_later_or_comes_back() {
    let mut pool = Pool::new([]);
    pool.put_unmanaged_pod("r", "a", pod(1));
    pool.grow(1, open(pod(2), 0), &["a"]);
    pool.put_node(node("a", 4, &[]));
    pool.tell(InventoryChange::RemoveNode("a".into()));
    pool.plan();
    pool.put_node(node("a", 4, &[]));
    assert_eq!(
        pool.run(
            2,
            JobSpec {
                may_reserve: false,
                ..open(pod(2), 1)
            }
        ),
        ""
    );
    assert_eq!(pool.run(3, open(pod(1), 1)), "a");
}

#[test]
fn a_parked_job_starts_when_a_node_gains_its_label() {
    let mut pool = Pool::new(nodes(&["a"], 1));
    let node_affinity = vec![NodeSelector(vec![on("disk", "ssd")])];
    assert_eq!(
        pool.run(
            1,
            open(
                PodShape {
                    node_affinity,
                    ..pod(1)
                },
                1
            )
        ),
        ""
    );
    pool.put_node(node("a", 1, &[("disk", "ssd")]));
    assert_eq!(pool.plan(), [1]);
}

#[test]
fn a_pod_that_asks_for_no_cpu_fits_on_an_overbooked_node() {
    let mut pool = Pool::new(nodes(&["a"], 1));
    let request = Resources::from_iter([("cpu", u64::MAX)]);
    for uid in ["r", "s"] {
        pool.put_unmanaged_pod(
            uid,
            "a",
            PodShape {
                request: request.clone(),
                ..pod(0)
            },
        );
    }
    assert_eq!(pool.run(1, open(pod(0), 1)), "a");
    assert_eq!(pool.run(2, open(pod(1), 1)), "");
}

#[test]
fn absurd_counts_and_times_are_refused_or_bounded() {
    let mut pool = Pool::new(nodes(&["a"], 1));
    assert_eq!(pool.run(1, open(PodShape::default(), u32::MAX)), "");
    assert_eq!(pool.code(1), ReasonCode::Unsatisfiable);
    let endless = JobSpec {
        grace: Duration::MAX,
        ..limited(pod(1), 1, u64::MAX)
    };
    assert_eq!(pool.at(i64::MAX).run(2, endless.clone()), "a");
    assert_eq!(pool.at(i64::MIN).run(3, endless), "");
}

#[test]
fn a_large_pool_finds_the_one_rack_whose_room_is_not_scattered() {
    let settings = Settings {
        levels: vec!["zone".into(), "rack".into()],
        ..Settings::default()
    };
    let nodes = (0..2000).map(|n| {
        // The good rack has the most room in all, so it is looked at last. It spans two zones.
        let (rack, zone) = ((n / 4).to_string(), (n / 1202).to_string());
        let cpus = if rack == "300" { 4 } else { 3 };
        node(&n.to_string(), cpus, &[("zone", &zone), ("rack", &rack)])
    });
    let mut pool = Pool::with(settings, nodes);
    assert_eq!(
        pool.run(1, in_one("rack", open(pod(2), 6))),
        "1200 1200 1201 1201 1202 1202"
    );
    let mut close = open(pod(2), 6);
    close.topology.preferred = vec!["rack".into()];
    assert_eq!(pool.end(1).run(2, close), "1200 1200 1201 1201 1202 1202");
}

#[test]
fn best_effort_and_node_manager_capacity_are_no_devices_to_keep_free() {
    let mut shared = node("a", 4, &[]);
    for name in [
        "reclaimed-millicpu",
        "reclaimed-memory",
        "node-manager-pods",
    ] {
        shared.allocatable.set(name.into(), 1000);
    }
    let mut pool = Pool::new([shared, node("b", 4, &[])]);
    assert_eq!(pool.run(1, open(pod(1), 1)), "a");
}
