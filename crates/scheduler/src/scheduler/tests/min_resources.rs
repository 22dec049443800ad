use super::*;

pub(super) fn with_min_resources(cpus: u64, spec: JobSpec) -> JobSpec {
    JobSpec {
        min_resources: Resources::from_iter([("cpu", cpus * 1000)]),
        ..spec
    }
}

impl Pool {
    /// Puts an admitted job that holds a one-core slot on each of `nodes`, and wants one more.
    fn admitted(&mut self, id: i64, cpus: u64, nodes: &[&str]) -> &str {
        let spec = with_min_resources(cpus, open(pod(1), 1));
        let demand = Demand {
            held: slots_on(nodes, &spec),
            admitted: true,
            ..self.demand(id, spec)
        };
        self.scheduler.apply(Change::PutJob(demand));
        self.placed.remove(&id);
        self.plan();
        self.nodes(id)
    }

    fn is_granted(&self, id: i64) -> bool {
        self.placed.contains_key(&id)
    }
}

#[test]
fn applications_that_would_deadlock_on_their_drivers_run_in_turn() {
    let mut pool = Pool::new([node("a", 2, &[])]);
    for id in [1, 2] {
        assert_eq!(pool.run(id, with_min_resources(2, open(pod(1), 1))), "");
    }
    assert!(pool.is_granted(1) && !pool.is_granted(2));
    assert_eq!(pool.admitted(1, 2, &[]), "a");
    assert_eq!(pool.run(3, open(pod(1), 1)), "");
    assert_eq!(
        pool.waits[&2].reason.message(),
        "its minResources need 2 cpu; 0 cpu is free and not promised"
    );
    assert_eq!(pool.waits[&3].reason.code, ReasonCode::Reserved);
    assert_eq!(pool.admitted(1, 2, &["a"]), "a");
    pool.end(1).plan();
    assert!(pool.is_granted(2) && !pool.is_granted(3));
}

#[test]
fn room_gathers_for_a_min_resources_and_only_short_jobs_fill_in() {
    let mut pool = Pool::new([node("a", 4, &[])]);
    pool.run(1, limited(pod(2), 1, 100));
    pool.run(2, with_min_resources(4, gang([])));
    assert_eq!(
        pool.waits[&2].estimated_start,
        Some(Time::from_seconds(100))
    );
    assert_eq!(pool.run(3, open(pod(1), 1)), "");
    assert_eq!(pool.run(4, limited(pod(1), 1, 50)), "a");
    pool.end(1).end(4).plan();
    assert!(pool.is_granted(2) && !pool.is_granted(3));
}

#[test]
fn a_min_resources_that_can_never_be_had_blocks_nobody() {
    let mut pool = Pool::new([node("a", 4, &[])]);
    pool.run(1, with_min_resources(5, gang([])));
    assert_eq!(pool.waits[&1].reason.code, ReasonCode::Unsatisfiable);
    assert_eq!(pool.run(2, with_min_resources(4, open(pod(2), 2))), "a a");
}

#[test]
fn a_job_that_waits_for_quota_cannot_keep_a_group_from_its_own_min_resources() {
    let mut pool = Pool::new([node("a", 8, &[])]);
    pool.define(queue("default", None, Some(4)));
    assert_eq!(pool.admitted(2, 2, &[]), "a");
    assert_eq!(pool.run(1, open(pod(4), 1)), "");
    assert_eq!(pool.admitted(2, 2, &["a"]), "a");
}
