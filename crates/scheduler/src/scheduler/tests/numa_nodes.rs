use super::*;

impl Pool {
    /// Submits a job, plans, and says which NUMA nodes each pod got.
    fn bind(&mut self, id: i64, spec: JobSpec) -> Vec<Vec<u8>> {
        self.run(id, spec);
        self.numa_nodes(id)
    }

    fn numa_nodes(&self, id: i64) -> Vec<Vec<u8>> {
        let slots = self.slots.get(&id).into_iter().flatten();
        slots.map(|slot| slot.numa_nodes.iter().collect()).collect()
    }
}

#[test]
fn exclusive_pods_take_whole_numa_nodes_and_others_share_the_rest() {
    let mut pool = Pool::new([divided("a", 4)]);
    assert_eq!(pool.bind(1, open(bound(5, true), 1)), [[0, 1]]);
    assert_eq!(pool.bind(2, open(bound(1, false), 2)), [[2], [2]]);
    assert_eq!(pool.run(3, open(pod(3), 1)), "a");
    assert_eq!(pool.run(4, open(bound(1, true), 1)), "");
    let why = pool.end(4).why(4);
    assert!(
        why.contains("has 1 free, but too little would be left"),
        "{why}"
    );
    assert_eq!(pool.bind(5, open(bound(3, false), 1)), [[3]]);
    assert_eq!(pool.run(6, open(pod(1), 1)), "");
}

#[test]
fn aligned_resources_decide_how_many_numa_nodes_and_which() {
    let mut node = with_gpus(divided("a", 4), 4);
    for (_, numa_node) in node.numa_nodes.range_mut(2..) {
        numa_node.set(GPU.into(), 2);
    }
    let mut shape = bound(1, true);
    shape.request.set(GPU.into(), 3);
    assert_eq!(Pool::new([node]).bind(1, open(shape, 1)), [[2, 3]]);
}

#[test]
fn all_numa_nodes_can_be_taken_though_the_node_keeps_some_cpu_back() {
    let mut node = divided("a", 2);
    node.allocatable.set("cpu".into(), 7500);
    assert_eq!(
        Pool::new([node]).bind(1, open(bound(3, true), 2)),
        [[0], [1]]
    );
}

#[test]
fn unlike_roles_get_numa_nodes_of_their_own() {
    let mut pool = Pool::new([divided("a", 2)]);
    let mut numa_nodes = pool.bind(1, gang([(bound(2, true), 1), (bound(2, false), 2)]));
    numa_nodes.sort();
    assert_eq!(numa_nodes, [[0], [1], [1]]);
}

#[test]
fn reasons_give_figures() {
    let mut pool = Pool::new(nodes(&["a", "b"], 16));
    pool.run(1, open(bound(9, true), 1));
    assert_eq!(
        pool.why(1),
        "Unsatisfiable: needs 9 cpu; it must be bound to NUMA nodes, and there are 0 on the 2 \
         nodes that would take it"
    );
    pool.put_node(divided("a", 2));
    pool.run(2, open(bound(5, false), 1));
    assert_eq!(
        [pool.why(1), pool.why(2)],
        [
            "Unsatisfiable: needs 9 cpu; it takes 3 whole NUMA nodes, and node a has 2",
            "Unsatisfiable: needs 5 cpu; it must fit in one NUMA node, and the roomiest has 4 cpu"
        ]
    );
}

#[test]
fn unmanaged_pods_bring_their_numa_nodes_back_before_or_after_their_node() {
    let mut pool = Pool::new([]);
    pool.tell(InventoryChange::PutUnmanagedPod(UnmanagedPod {
        numa_nodes: NumaSet(0b1),
        ..unmanaged_pod("r", "a", bound(1, true))
    }));
    pool.put_node(divided("a", 2));
    pool.tell(InventoryChange::RemoveNode("a".into()));
    pool.put_node(divided("a", 3));
    pool.put_unmanaged_pod("without NUMA nodes", "a", bound(1, true));
    assert_eq!(pool.bind(1, open(bound(4, true), 1)), [[1]]);
    assert_eq!(pool.run(2, open(pod(4), 1)), "");
    assert_eq!(pool.run(3, open(pod(3), 1)), "a");
}

#[test]
fn only_work_that_ends_in_time_borrows_a_reserved_numa_node() {
    let mut pool = Pool::new([divided("a", 2)]);
    pool.run(1, limited(bound(1, true), 1, 100));
    pool.run(2, limited(bound(5, true), 1, 100));
    assert_eq!(pool.run(3, limited(bound(1, false), 1, 200)), "");
    assert_eq!(pool.run(4, limited(pod(1), 1, 200)), "");
    assert_eq!(pool.bind(5, limited(bound(1, false), 1, 50)), [[1]]);
    assert_eq!(pool.at(100).end(1).end(5).plan(), [2]);
}

#[test]
fn a_preemptor_stops_only_the_pods_in_one_numa_node() {
    let mut pool = Pool::new([divided("a", 2)]);
    let mut spec = open(bound(3, false), 2);
    (spec.minimum, spec.preemption.divisible) = (1, true);
    pool.run(1, spec);
    pool.run(2, ranked(1, open(bound(1, true), 1)));
    let lost = &pool.preemptions[0].victims[0].slots;
    assert_eq!(lost.len(), 1);
    assert!(pool.slots[&1].contains(&lost[0]));
}

#[test]
fn a_plain_preemptor_counts_on_all_of_a_victims_numa_node() {
    let mut pool = Pool::new([divided("a", 1)]);
    pool.run(1, open(bound(1, true), 1));
    pool.run(2, ranked(1, open(pod(4), 1)));
    assert_eq!(pool.preemptions.len(), 1);
    assert_eq!(pool.end(1).plan(), [2]);
}
