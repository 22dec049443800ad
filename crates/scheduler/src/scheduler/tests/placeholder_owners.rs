use super::*;

pub(super) fn placeholder(uid: &str, node: &str, shape: PodShape) -> UnmanagedPod {
    UnmanagedPod {
        placeholder: true,
        ..unmanaged_pod(uid, node, shape)
    }
}

pub(super) fn owning(uids: &[&str], spec: JobSpec) -> JobSpec {
    let placeholders = uids.iter().map(|&uid| uid.into()).collect();
    JobSpec {
        placeholders,
        ..spec
    }
}

fn suggesting(nodes: &[&str], spec: JobSpec) -> JobSpec {
    let suggested_nodes = nodes.iter().map(|&node| node.into()).collect();
    JobSpec {
        suggested_nodes,
        ..spec
    }
}

impl Pool {
    fn keep(&mut self, uid: &str, node: &str, shape: PodShape) {
        self.tell(InventoryChange::PutUnmanagedPod(placeholder(
            uid, node, shape,
        )));
    }
}

#[test]
fn only_the_owner_gets_the_room_and_no_line_holds_it_up() {
    for backfill in [
        Backfill::Fcfs,
        Backfill::Easy,
        Backfill::Conservative,
        Backfill::SmallFirst,
    ] {
        let mut pool = Pool::under(backfill, nodes(&["a"], 4));
        pool.run(1, limited(pod(2), 1, 100));
        pool.keep("p", "a", pod(2));
        assert_eq!(pool.run(2, open(pod(2), 1)), "");
        assert_eq!(
            pool.why(2),
            "Reserved: needs 2 cpu; the room on node a is kept for a deleted pod's successor; \
             reserved for 00:01 UTC"
        );
        assert_eq!(pool.run(3, owning(&["p"], open(pod(2), 1))), "a");
        assert_eq!(pool.estimate(2), Some(100));
    }
}

#[test]
fn an_owner_passes_a_reservation_that_counted_on_its_predecessors_end() {
    let mut pool = Pool::new(nodes(&["a", "b"], 4));
    pool.run(1, limited(pod(4), 1, 100));
    pool.run(2, limited(pod(2), 1, 100));
    pool.run(3, limited(pod(4), 2, 100));
    pool.end(1).keep("p", "a", pod(4));
    assert_eq!(pool.run(4, owning(&["p"], open(pod(4), 1))), "a");
}

#[test]
fn an_owner_prefers_that_node_and_goes_elsewhere_if_it_does_not_fit() {
    let mut pool = Pool::new([node("a", 8, &[]), node("b", 4, &[]), node("c", 4, &[])]);
    pool.run(1, suggesting(&["a"], open(pod(1), 1)));
    pool.keep("p", "b", pod(1));
    pool.keep("q", "c", pod(1));
    assert_eq!(pool.run(2, owning(&["q"], open(pod(2), 1))), "c");
    assert_eq!(pool.run(3, owning(&["p"], open(pod(5), 1))), "a");
    assert_eq!(pool.run(4, open(pod(4), 1)), "");
}

#[test]
fn the_room_is_offered_once_and_is_kept_if_the_proposal_is_refused() {
    let mut pool = Pool::new(nodes(&["a"], 4));
    pool.keep("p", "a", pod(4));
    pool.put(1, open(pod(1), 1));
    pool.put(2, owning(&["p"], open(pod(2), 1)));
    pool.put(3, owning(&["p"], open(pod(2), 1)));
    assert_eq!(pool.plan(), [2]);
    pool.put(2, owning(&["p"], open(pod(2), 1)));
    assert_eq!(pool.plan(), [2]);
    assert_eq!(pool.end(2).plan(), [3]);
    pool.tell(InventoryChange::RemoveUnmanagedPod("p".into()));
    assert_eq!(pool.plan(), [1]);
}

#[test]
fn a_placeholders_room_is_not_counted_twice() {
    let mut pool = Pool::new(nodes(&["a"], 6));
    pool.keep("p", "a", pod(2));
    pool.keep("q", "a", pod(2));
    assert_eq!(pool.run(1, owning(&["p"], open(pod(2), 1))), "a");
    assert_eq!(pool.run(2, open(pod(2), 1)), "a");
    assert_eq!(pool.run(3, owning(&["q"], open(pod(2), 1))), "a");
    assert_eq!(pool.run(4, open(pod(1), 1)), "");
}

#[test]
fn each_placeholder_is_for_one_pod_of_a_gang() {
    let mut pool = Pool::new(nodes(&["a", "b"], 4));
    pool.keep("p", "a", pod(4));
    pool.keep("q", "b", pod(4));
    assert_eq!(pool.run(1, owning(&["p", "p", "q"], open(pod(2), 3))), "");
    pool.put_node(node("c", 4, &[]));
    pool.plan();
    assert_eq!(pool.nodes(1), "a b c");
}

#[test]
fn an_owner_may_come_first_and_waits_for_its_predecessor_to_go() {
    let mut pool = Pool::new(nodes(&["a"], 4));
    pool.run(1, open(pod(4), 1));
    pool.run(2, open(pod(4), 1));
    pool.run(3, owning(&["p"], open(pod(4), 1)));
    pool.keep("p", "a", pod(4));
    assert_eq!(pool.plan(), [0; 0]);
    assert!(pool.why(3).contains("room is kept for it on node a"));
    assert_eq!(pool.end(1).plan(), [3]);
}

#[test]
fn a_placeholder_is_no_pod_to_affinity() {
    let shy = || PodShape {
        anti_affinity: term("web", "host"),
        ..app("web", 1)
    };
    let mut pool = Pool::new(nodes(&["a"], 4));
    pool.keep("p", "a", shy());
    let clingy = PodShape {
        affinity: term("web", "host"),
        ..pod(1)
    };
    assert_eq!(pool.run(1, open(clingy, 1)), "");
    assert_eq!(pool.run(2, open(shy(), 1)), "a");
}

#[test]
fn an_owner_gets_its_predecessors_numa_nodes() {
    let mut pool = Pool::new([divided("a", 3)]);
    pool.tell(InventoryChange::PutUnmanagedPod(UnmanagedPod {
        numa_nodes: NumaSet(0b100),
        ..placeholder("p", "a", bound(3, true))
    }));
    pool.run(1, owning(&["p"], open(bound(3, true), 1)));
    assert_eq!(pool.slots[&1][0].numa_nodes, NumaSet(0b100));
    assert_eq!(pool.run(2, open(bound(8, true), 1)), "a");
}

#[test]
fn suggested_nodes_take_one_pod_each_under_any_policy() {
    for policy in [Policy::Pack, Policy::Spread, Policy::First, Policy::High] {
        let settings = Settings {
            policy,
            ..Settings::default()
        };
        let mut pool = Pool::with(settings, nodes(&["a", "b", "c", "d"], 4));
        let spec = suggesting(&["gone", "c", "b", "c"], open(pod(1), 3));
        assert_eq!(pool.run(1, spec), "b c c");
    }
}

#[test]
fn a_suggested_node_breaks_no_constraint_and_no_reservation() {
    let mut pool = Pool::new(racks(&["a1", "a2", "b1", "b2", "c1"], 4));
    let gang = in_one("rack", limited(pod(3), 2, 100));
    assert_eq!(pool.run(1, suggesting(&["c1", "b2"], gang)), "b1 b2");
    pool.run(2, limited(pod(4), 5, 100));
    assert_eq!(pool.run(3, suggesting(&["b1"], open(pod(1), 1))), "");
    assert_eq!(
        pool.run(4, suggesting(&["c1"], limited(pod(1), 1, 50))),
        "c1"
    );
}
