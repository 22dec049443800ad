//! An empty slot leaves the node where its job's pod failed, if other room is free.

use super::*;

impl Pool {
    /// Puts a job whose pod has failed on the first of its nodes, and says where that slot moves.
    fn fail(&mut self, id: i64, spec: JobSpec, nodes: &[&str]) -> Option<String> {
        let held = slots_on(nodes, &spec);
        let retry = Retry {
            avoid: vec![held[0].node.clone()],
            movable: held[..1].to_vec(),
        };
        self.scheduler.apply(Change::PutJob(Demand {
            retry: Some(Box::new(retry.clone())),
            held,
            wanted: Vec::new(),
            ..self.demand(id, spec)
        }));
        self.plan();
        let start = self.starts.iter().find(|start| start.job == JobId(id))?;
        assert_eq!(
            (&start.vacates, start.placements.len()),
            (&retry.movable, 1)
        );
        Some(start.placements[0].node.to_string())
    }
}

#[test]
fn it_moves_though_its_queue_is_at_its_limit_and_frees_its_old_room() {
    let mut pool = Pool::new(nodes(&["m", "n"], 4));
    pool.define(queue("a", None, Some(4)));
    assert_eq!(pool.fail(1, of("a", open(pod(4), 1)), &["m"]).unwrap(), "n");
    assert_eq!(pool.run(2, of("a", open(pod(1), 1))), "");
    assert_eq!(pool.run(3, open(pod(4), 1)), "m");
}

#[test]
fn it_stays_in_its_domain_off_avoided_nodes_and_within_narrowed_limits() {
    let spec = || of("a", in_one("rack", open(pod(4), 1)));
    let mut pool = Pool::new(racks(&["a1", "b1"], 4));
    pool.put_node(Node {
        avoided: true,
        ..node("a2", 4, &[("rack", "a")])
    });
    pool.put_node(node("a3", 4, &[("rack", "a"), ("model", "fast")]));
    pool.define(narrowed("a", "model=fast", quota(None, Some(0))));
    assert_eq!(pool.fail(1, spec(), &["a1"]), None);
    pool.put_node(node("a4", 4, &[("rack", "a")]));
    assert_eq!(pool.plan(), [0; 0]);
    assert_eq!(pool.fail(1, spec(), &["a1"]).unwrap(), "a4");
}

#[test]
fn it_takes_no_reserved_room() {
    let mut pool = Pool::new(nodes(&["m", "n"], 4));
    pool.put(2, open(pod(4), 2));
    assert_eq!(pool.fail(1, limited(pod(4), 1, 100), &["m"]), None);
    assert_eq!(pool.estimate(2), Some(100));
}
