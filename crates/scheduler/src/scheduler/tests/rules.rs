use super::*;

fn spread(app_name: &str, min_domains: u32) -> PodShape {
    let spread = vec![Spread {
        topology_key: "zone".into(),
        max_skew: 1,
        min_domains,
        selector: Some(selector("app", app_name)),
        honor_node_affinity: true,
        honor_taints: false,
    }];
    PodShape {
        spread,
        ..app(app_name, 1)
    }
}

#[test]
fn a_host_port_is_used_once_a_node_within_a_gang_too() {
    let host_ports = vec![HostPort {
        port: 80,
        protocol: Protocol::Tcp,
        address: None,
    }];
    let web = PodShape {
        host_ports,
        ..pod(1)
    };
    let mut pool = Pool::new(nodes(&["a", "b", "c"], 8));
    pool.put_unmanaged_pod("r", "a", web.clone());
    assert_eq!(pool.run(1, open(web.clone(), 2)), "b c");
    assert_eq!(pool.run(2, open(web, 1)), "");
    assert!(
        pool.why(2).contains("host port 80/TCP rules out"),
        "{}",
        pool.why(2)
    );
}

#[test]
fn a_repelled_job_does_not_speak_for_like_jobs_with_other_labels() {
    let mut pool = Pool::new(nodes(&["a"], 8));
    pool.put_unmanaged_pod(
        "r",
        "a",
        PodShape {
            anti_affinity: term("web", "host"),
            ..pod(1)
        },
    );
    pool.put(1, open(app("web", 1), 1));
    pool.put(2, open(app("db", 1), 1));
    assert_eq!(pool.plan(), [2]);
    assert_eq!(
        pool.why(1),
        "PodConstraints: needs 1 cpu; another pod's anti-affinity to app=web by host rules out \
         the nodes with room"
    );
}

#[test]
fn a_namespace_selector_follows_the_namespace_labels() {
    let mut anti_affinity = term("web", "host");
    anti_affinity[0].namespaces.clear();
    anti_affinity[0].namespace_selector = Some(selector("team", "x"));
    let mut pool = Pool::new(nodes(&["a"], 8));
    pool.put_unmanaged_pod("r", "a", app("web", 1));
    pool.tell(InventoryChange::PutNamespace(
        "default".into(),
        labels(&[("team", "x")]),
    ));
    assert_eq!(
        pool.run(
            1,
            open(
                PodShape {
                    anti_affinity,
                    ..pod(1)
                },
                1
            )
        ),
        ""
    );
    pool.tell(InventoryChange::PutNamespace(
        "default".into(),
        Labels::new(),
    ));
    assert_eq!(pool.plan(), [1]);
}

#[test]
fn a_gang_with_affinity_to_itself_finds_a_domain_that_holds_it() {
    let mut pool = Pool::new(racks(&["a1", "b1", "b2"], 1));
    let shape = PodShape {
        affinity: term("mpi", "zone"),
        ..app("mpi", 1)
    };
    assert_eq!(pool.run(1, open(shape, 2)), "b1 b2");
}

#[test]
fn a_pod_starts_in_the_pass_that_starts_its_companion() {
    let mut pool = Pool::new(nodes(&["a", "b"], 8));
    assert_eq!(
        pool.run(
            1,
            open(
                PodShape {
                    affinity: term("db", "host"),
                    ..pod(1)
                },
                1
            )
        ),
        ""
    );
    assert_eq!(pool.code(1), ReasonCode::PodConstraints);
    pool.put(2, open(app("db", 1), 1));
    assert_eq!(pool.plan(), [2, 1]);
}

#[test]
fn all_affinity_terms_must_select_the_same_pod() {
    let mut pool = Pool::new(nodes(&["a"], 8));
    pool.put_unmanaged_pod("r", "a", app("db", 1));
    pool.put_unmanaged_pod("s", "a", app("web", 1));
    let affinity = [term("db", "host"), term("web", "host")].concat();
    assert_eq!(pool.run(1, open(PodShape { affinity, ..pod(1) }, 1)), "");
}

#[test]
fn spread_counts_the_gang_and_unmanaged_pods_but_not_terminating_ones() {
    let mut pool = Pool::new(racks(&["a1", "b1"], 8));
    for uid in ["r", "s"] {
        pool.put_unmanaged_pod(uid, "a1", app("web", 1));
        let leaving = unmanaged_pod(&uid.repeat(2), "b1", app("web", 1));
        pool.tell(InventoryChange::PutUnmanagedPod(UnmanagedPod {
            terminating: true,
            ..leaving
        }));
    }
    assert_eq!(pool.run(1, open(spread("web", 1), 4)), "a1 b1 b1 b1");
}

#[test]
fn too_few_domains_count_as_an_empty_one() {
    let mut pool = Pool::new(racks(&["a1", "b1"], 8));
    assert_eq!(
        pool.run(
            1,
            JobSpec {
                minimum: 1,
                ..open(spread("web", 3), 4)
            }
        ),
        "a1 b1"
    );
}

#[test]
fn backfill_may_not_repel_a_reserved_job_unless_it_ends_in_time() {
    let mut pool = Pool::new(nodes(&["a"], 8));
    pool.run(1, limited(pod(6), 1, 100));
    pool.run(2, limited(app("big", 4), 1, 100));
    let hostile = || PodShape {
        anti_affinity: term("big", "host"),
        ..pod(1)
    };
    assert_eq!(pool.run(3, limited(hostile(), 1, 101)), "");
    assert_eq!(pool.code(3), ReasonCode::Reserved);
    assert_eq!(pool.run(4, limited(hostile(), 1, 100)), "a");
}

#[test]
fn backfill_may_not_skew_a_reserved_job() {
    let mut pool = Pool::new([
        node("a1", 8, &[("zone", "a")]),
        node("b1", 0, &[("zone", "b")]),
    ]);
    pool.run(1, limited(pod(6), 1, 100));
    let request = pod(4).request;
    pool.run(
        2,
        limited(
            PodShape {
                request,
                ..spread("web", 1)
            },
            1,
            100,
        ),
    );
    assert_eq!(pool.run(3, limited(app("web", 1), 1, 500)), "");
    assert_eq!(pool.run(4, limited(app("db", 1), 1, 500)), "a1");
    assert_eq!(pool.at(100).end(1).plan()[0], 2);
}

#[test]
fn a_reservation_is_for_the_first_end_that_lifts_a_rule_however_many_come_before() {
    let mut pool = Pool::new(racks(&["a1", "a2"], 100));
    for id in 1..=100 {
        let name = if id == 61 { "db" } else { "web" };
        pool.put(id, limited(app(name, 1), 1, 10 * id as u64));
    }
    let shy = PodShape {
        anti_affinity: term("db", "zone"),
        ..pod(1)
    };
    pool.run(101, limited(shy, 1, 10));
    assert_eq!(pool.estimate(101), Some(610));
}

/// Terms that no index can narrow, of which only the last selects `app`.
fn thousands_of_terms(app: &str) -> Vec<PodAffinityTerm> {
    let idle = (0..4000).map(|n| PodAffinityTerm {
        selector: Some(LabelSelector(vec![Requirement {
            key: format!("key{n}"),
            operator: Operator::Exists,
            values: Vec::new(),
        }])),
        namespaces: Vec::new(),
        namespace_selector: Some(LabelSelector::default()),
        topology_key: "host".into(),
    });
    idle.chain(term(app, "host")).collect()
}

#[test]
fn every_one_of_thousands_of_terms_holds() {
    let roomy = |mut node: Node| {
        node.allocatable.set("pods".into(), 1000);
        node
    };
    let mut pool = Pool::new(nodes(&["a", "b", "c"], 1000).into_iter().map(roomy));
    let wary = |name| PodShape {
        anti_affinity: thousands_of_terms(name),
        ..app("wary", 1)
    };
    pool.put_unmanaged_pod("r", "a", wary("web"));
    pool.put(1, open(wary("wary"), 3));
    for id in 2..1000 {
        pool.put(id, open(app(["web", "db"][id as usize % 2], 1), 1));
    }
    assert_eq!(pool.plan().len(), 998);
    assert!((2..1000).step_by(2).all(|id| pool.nodes(id) != "a"));
    let why = pool.why(1);
    assert!(why.contains("app=wary by host leaves room for 2"), "{why}");
    let mut marked = pod(1);
    marked.labels.insert("key3999".into(), String::new());
    assert_eq!(pool.run(1000, open(marked, 1000)).matches('a').count(), 0);
    assert!(!pool.nodes(1000).is_empty());
}
