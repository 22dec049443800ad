//! A guarantee's owner gets its room in time, whatever the borrowers have written.

use super::{
    min_resources::with_min_resources,
    placeholder_owners::{owning, placeholder},
    preemption::{one, with},
    *,
};

const DAY: u64 = 24 * 3600;

/// Nodes of one CPU, of which the queue `owner` is guaranteed so many.
fn owed(names: &[&str], cpus: u64) -> Pool {
    let mut pool = Pool::new(nodes(names, 1));
    pool.define(queue("owner", Some(cpus), None));
    pool
}

fn owner() -> JobSpec {
    of("owner", one(0, 1))
}

fn slow(seconds: u64, spec: JobSpec) -> JobSpec {
    let grace = Duration::from_secs(seconds);
    JobSpec { grace, ..spec }
}

fn protected(spec: JobSpec) -> JobSpec {
    with(spec, |p| p.protected = true)
}

fn replica(spec: JobSpec) -> JobSpec {
    let service = Some(ServiceId(1));
    JobSpec { service, ..spec }
}

impl Pool {
    fn forbid_disrupting(&mut self, app: &str) {
        self.tell(InventoryChange::PutBudget(Budget {
            namespace: "default".into(),
            name: app.into(),
            selector: selector("app", app),
            allowed: 0,
        }));
    }

    fn keep_for(&mut self, queue: &str, uid: &str, node: &str, cpus: u64) {
        self.tell(InventoryChange::PutUnmanagedPod(UnmanagedPod {
            queue: Some(queue.into()),
            ..placeholder(uid, node, pod(cpus))
        }));
    }

    fn most_grace(&self) -> Option<u64> {
        Some(self.preemptions[0].most_grace?.as_secs())
    }

    /// Plans at the time that the last plan asked for, and says when that was.
    fn wake(&mut self) -> i64 {
        self.now = self.wake_at.unwrap();
        self.plan();
        self.now.0 / 1000
    }
}

#[test]
fn protected_borrowers_go_after_any_other() {
    let young = with(one(0, 1), |p| p.protected_for = Duration::from_secs(DAY));
    for spec in [protected(one(0, 1)), young] {
        let mut pool = owed(&["m", "n"], 2);
        pool.put_running(1, spec, &["m"], false);
        pool.put_running(2, replica(one(9, 1)), &["n"], false);
        assert_eq!(pool.evicts(3, owner()), [2]);
        assert_eq!(pool.evicts(4, owner()), [1]);
    }
}

#[test]
fn against_priority_protection_holds_in_its_own_queue_and_within_its_guarantee() {
    for (guaranteed, rival, victims) in [(None, "a", 0), (Some(1), "b", 0), (None, "b", 1)] {
        let mut pool = Pool::new(nodes(&["n"], 1));
        pool.define(queue("org", guaranteed, None));
        pool.define(queue("org/a", None, None));
        pool.define(queue("org/b", None, None));
        pool.put_running(1, of("a", protected(one(0, 1))), &["n"], false);
        assert_eq!(pool.evicts(2, of(rival, one(9, 1))).len(), victims);
    }
}

#[test]
fn budgets_hold_while_others_would_do_and_then_for_half_the_time() {
    let mut pool = owed(&["l", "m", "n"], 3);
    pool.forbid_disrupting("web");
    pool.put_running(1, slow(DAY, open(app("web", 1), 1)), &["l"], false);
    pool.put_running(2, slow(DAY, open(app("web", 1), 1)), &["m"], false);
    pool.put_running(3, protected(one(9, 1)), &["n"], false);
    assert_eq!(pool.evicts(4, owner()), [3]);
    assert_eq!(pool.end(3).plan(), [4]);

    let demands = [5, 6].map(|id| pool.at(100).demand(id, owner()));
    for seconds in [100, 250, 399] {
        for demand in &demands {
            pool.end(demand.id.0);
            pool.scheduler.apply(Change::PutJob(demand.clone()));
        }
        pool.at(seconds).plan();
        assert_eq!(pool.victims(), []);
    }
    assert!(
        pool.why(6).contains("PodDisruptionBudget"),
        "{}",
        pool.why(6)
    );
    assert_eq!([5, 6].map(|id| pool.estimate(id)), [Some(400); 2]);
    assert_eq!(pool.wake(), 400);
    assert_eq!((pool.victims().len(), pool.most_grace()), (2, Some(270)));
    assert_eq!([5, 6].map(|id| pool.estimate(id)), [Some(670); 2]);
}

#[test]
fn a_grace_period_is_cut_for_an_owner_and_not_for_priority() {
    for (spec, most, due) in [(owner(), Some(570), 570), (one(9, 1), None, DAY as i64)] {
        let mut pool = owed(&["n"], 1);
        pool.put_running(1, slow(DAY, one(0, 1)), &["n"], false);
        assert_eq!(pool.evicts(2, spec), [1]);
        assert_eq!((pool.most_grace(), pool.estimate(2)), (most, Some(due)));
    }
}

#[test]
fn a_borrower_that_is_stopping_already_is_hurried_once() {
    // The second outstays what its spec says before the owner comes.
    for (grace, seconds) in [(DAY, 0), (30, 200)] {
        let mut pool = owed(&["n"], 1);
        pool.put_running(1, slow(grace, one(0, 1)), &["n"], true);
        pool.plan();
        assert_eq!(pool.at(seconds).evicts(2, owner()), []);
        assert_eq!(pool.preemptions[0].hurried, [JobId(1)]);
        assert_eq!(pool.most_grace(), Some(570));
        assert_eq!(pool.estimate(2), Some(seconds + 570));
        pool.put_running(1, slow(grace, one(0, 1)), &["n"], true);
        pool.plan();
        assert_eq!(pool.preemptions, []);
    }
}

#[test]
fn guaranteed_work_that_stops_slowly_is_neither_hurried_nor_waited_for() {
    let mut pool = owed(&["m", "n"], 1);
    pool.define(queue("a", Some(1), None));
    pool.put_running(1, of("a", slow(DAY, one(0, 1))), &["m"], true);
    pool.put_unmanaged_pod("r", "n", pod(1));
    assert_eq!(pool.evicts(3, owner()), []);
    pool.tell(InventoryChange::RemoveUnmanagedPod("r".into()));
    pool.put_running(2, one(0, 1), &["n"], false);
    pool.plan();
    assert_eq!((pool.victims(), pool.preemptions.len()), (vec![2], 1));
    assert_eq!(pool.preemptions[0].hurried, []);
}

#[test]
fn a_minute_after_its_grace_period_a_victim_is_given_up_on() {
    for has_other in [true, false] {
        let mut pool = Pool::new(nodes(&["m", "n"], 1));
        pool.put_running(1, slow(30, one(0, 1)), &["m"], false);
        pool.put_running(2, one(if has_other { 1 } else { 9 }, 1), &["n"], false);
        assert_eq!(pool.evicts(3, one(9, 1)), [1]);
        pool.at(20)
            .put_running(1, slow(30, one(0, 1)), &["m"], true);
        pool.plan();
        assert_eq!((pool.wake(), pool.estimate(3)), (30, Some(90)));
        assert!(pool.why(3).contains("their grace period is over"));
        assert_eq!(pool.wake(), 90);
        if has_other {
            assert_eq!(pool.victims(), [2]);
            assert_eq!(pool.end(2).plan(), [3]);
        } else {
            assert_eq!(
                (pool.victims(), pool.code(3)),
                (vec![], ReasonCode::Resources)
            );
            assert!(pool.estimate(3) > Some(90));
            assert_eq!(pool.end(1).plan(), [3]);
        }
    }
}

#[test]
fn batch_work_goes_before_a_service_of_its_priority() {
    for (priority, victims) in [(5, vec![2, 3]), (4, vec![1])] {
        let mut pool = Pool::new(nodes(&["m", "n"], 2));
        pool.put_running(2, one(5, 1), &["n"], false);
        pool.put_running(3, one(5, 1), &["n"], false);
        pool.at(99)
            .put_running(1, replica(one(priority, 2)), &["m"], false);
        assert_eq!(pool.at(100).evicts(4, one(9, 2)), victims);
    }
    // Without the Job the queue is below its guarantee, and without a replica it would not be.
    let mut pool = Pool::new(nodes(&["n"], 4));
    pool.define(queue("owner", Some(1), None));
    pool.define(queue("a", Some(3), None));
    pool.put_running(1, of("a", open(pod(1), 2)), &["n", "n"], false);
    (2..=3).for_each(|id| pool.put_running(id, of("a", replica(one(0, 1))), &["n"], false));
    assert_eq!(pool.evicts(4, owner()), [1]);
}

#[test]
fn a_borrower_cannot_keep_room_by_preempting_itself() {
    let mut pool = owed(&["n"], 1);
    pool.put_running(1, slow(DAY, one(0, 1)), &["n"], false);
    assert_eq!(pool.evicts(2, one(i32::MAX, 1)), [1]);
    pool.run(3, owner());
    assert_eq!(pool.preemptions[0].hurried, [JobId(1)]);
    assert_eq!(pool.end(1).plan(), [3]);
}

#[test]
fn a_guarantee_of_one_resource_does_not_shelter_another() {
    let guarantee = |name: &str, resource: &str, amount| {
        let guaranteed = [(resource.into(), amount)].into();
        let limit = Amounts::new();
        narrowed(name, "", Quota { guaranteed, limit })
    };
    let mut pool = Pool::new([with_gpus(node("n", 1, &[]), 4)]);
    pool.define(guarantee("a", "cpu", 1000));
    pool.define(guarantee("owner", GPU, 4));
    let [borrower, owner] = ["a", "owner"].map(|queue| of(queue, open(gpu_pod(4), 1)));
    pool.run(1, borrower.clone());
    assert_eq!(pool.at(1).evicts(2, owner), [1]);
    pool.put(1, borrower);
    assert_eq!(pool.plan(), [2]);
    pool.at(2).plan();
    assert_eq!(pool.victims(), []);
}

#[test]
fn a_borrowed_min_resources_gives_up_its_room_and_its_quota() {
    for (cpus, limit) in [(2, None), (8, Some(2))] {
        let mut pool = Pool::new(nodes(&["n"], cpus));
        pool.define(queue("org", None, limit));
        pool.define(queue("org/owner", Some(1), None));
        pool.define(queue("org/a", None, None));
        pool.run(1, of("a", with_min_resources(2, gang([]))));
        assert_eq!(pool.at(1).evicts(2, owner()), [1]);
        assert_eq!(pool.run(1, of("a", with_min_resources(2, gang([])))), "");
        assert_eq!(pool.nodes(2), "n");
    }
}

#[test]
fn an_owners_min_resources_is_granted_over_borrowers_and_its_pods_reclaim_it() {
    let mut pool = owed(&["m", "n"], 2);
    pool.put_running(1, one(0, 1), &["m"], false);
    pool.put_running(2, one(1, 1), &["n"], false);
    pool.put(3, with_min_resources(2, owner()));
    assert_eq!(pool.plan(), [3]);
    pool.scheduler.apply(Change::PutJob(Demand {
        admitted: true,
        ..pool.demand(3, with_min_resources(2, owner()))
    }));
    pool.plan();
    assert_eq!(pool.victims(), [1]);
    assert_eq!(pool.end(1).plan(), [3]);
}

#[test]
fn a_siblings_quota_reservation_does_not_keep_an_owner_from_a_shared_limit() {
    let mut pool = Pool::new(nodes(&["n"], 2));
    pool.define(queue("org", None, Some(2)));
    pool.define(queue("org/owner", Some(2), None));
    pool.define(queue("org/a", None, None));
    pool.run(1, one(0, 2));
    pool.run(2, of("a", with(one(9, 2), |p| p.never_preempts = true)));
    assert_eq!(pool.at(1).evicts(3, owner()), [1]);
    assert_eq!(pool.end(1).plan(), [3]);
}

#[test]
fn borrowers_cannot_take_turns_at_being_young() {
    let settings = Settings {
        minimum_runtime: Duration::from_secs(60),
        ..Settings::default()
    };
    let mut pool = Pool::with(settings, nodes(&["n"], 1));
    pool.define(queue("owner", Some(1), None));
    pool.put_running(1, one(0, 1), &["n"], false);
    assert_eq!(pool.at(1).evicts(9, owner()), []);
    pool.at(50).end(1).put_running(2, one(0, 1), &["n"], false);
    pool.plan();
    assert_eq!(pool.victims(), [2]);
}

#[test]
fn a_placeholder_counts_against_its_queue_and_one_owner_has_that_quota() {
    for node in ["m", "gone"] {
        let mut pool = Pool::new(nodes(&["m", "n"], 8));
        pool.define(queue("a", None, Some(4)));
        pool.keep_for("a", "p", node, 4);
        assert_eq!(pool.run(1, of("a", one(0, 1))), "");
        let why = format!(
            "Quota: needs 1 cpu; queue a uses 4 of its limit of 4, of which 4 is kept on node {node} for a deleted pod's successor"
        );
        assert_eq!(pool.why(1), why);
        assert_ne!(pool.run(2, of("a", owning(&["p"], one(0, 4)))), "");
        assert_eq!(pool.run(3, of("a", owning(&["p"], one(0, 4)))), "");
        pool.tell(InventoryChange::RemoveUnmanagedPod("p".into()));
        assert_eq!(pool.end(3).plan(), [0; 0]);
        assert_eq!(pool.end(2).plan(), [1]);
    }
}

#[test]
fn an_owner_takes_just_the_borrowed_placeholders_that_it_needs() {
    let mut pool = owed(&["l", "m", "n"], 1);
    pool.define(queue("a", Some(1), None));
    pool.keep_for("a", "p", "l", 1);
    pool.keep_for("b", "q", "m", 1);
    pool.keep_for("b", "r", "n", 1);
    assert_eq!(pool.run(1, one(9, 1)), "");
    assert_eq!(pool.run(2, owner()), "n");
    assert_eq!(pool.run(3, of("b", owning(&["r"], one(0, 1)))), "");
    assert_eq!(pool.run(4, of("b", owning(&["q"], one(0, 1)))), "m");
}

#[test]
fn a_victim_cannot_leave_its_room_to_an_owner() {
    let mut pool = owed(&["n"], 1);
    pool.put_running(1, of("b", one(0, 1)), &["n"], false);
    assert_eq!(pool.evicts(2, owner()), [1]);
    pool.end(1).keep_for("b", "p", "n", 1);
    assert_eq!(pool.run(3, of("b", owning(&["p"], one(0, 1)))), "");
    pool.wake();
    assert_eq!(pool.nodes(2), "n");
}

#[test]
fn a_new_matcher_does_not_start_the_clock_again() {
    let mut pool = owed(&["n"], 1);
    pool.forbid_disrupting("web");
    pool.put_running(1, slow(DAY, open(app("web", 1), 1)), &["n"], false);
    pool.at(100).put(2, owner());
    pool.at(350).plan();
    assert_eq!((pool.victims(), pool.wake()), (vec![], 400));
    assert_eq!((pool.victims(), pool.most_grace()), (vec![1], Some(270)));

    // The victim was stopping already when this one took the pool up.
    let mut pool = owed(&["n"], 1);
    pool.put_running(1, slow(DAY, one(0, 1)), &["n"], true);
    pool.at(100).put(2, owner());
    pool.at(500).plan();
    assert_eq!(pool.most_grace(), Some(170));
}

#[test]
fn time_spent_waiting_for_its_own_guarantee_is_not_taken_from_borrowers() {
    let mut pool = owed(&["m", "n"], 1);
    pool.put_running(1, slow(DAY, one(0, 1)), &["m"], false);
    pool.put_running(2, owner(), &["n"], false);
    assert_eq!(pool.evicts(3, owner()), []);
    pool.define(queue("owner", Some(2), None));
    pool.at(5000).plan();
    assert_eq!((pool.victims(), pool.most_grace()), (vec![1], Some(570)));
}

/// A pod that keeps those of `app` in another namespace out of its zone.
fn fence(app_name: &str, from: &str, shape: PodShape) -> JobSpec {
    let mut anti_affinity = term(app_name, "zone");
    anti_affinity[0].namespaces = vec![from.into()];
    open(
        PodShape {
            anti_affinity,
            ..shape
        },
        1,
    )
}

#[test]
fn a_pod_that_fences_an_owner_off_goes_in_time_even_from_within_a_guarantee() {
    for guaranteed in [None, Some(1)] {
        for is_leaving in [false, true] {
            let mut pool = Pool::new([racks(&["a1"], 1), racks(&["a2"], 4)].concat());
            pool.define(queue("owner", Some(4), None));
            pool.define(queue("a", guaranteed, None));
            let fence = of("a", slow(DAY, fence("web", "theirs", pod(1))));
            pool.put_running(1, fence.clone(), &["a1"], is_leaving);
            pool.put_in("theirs", 2, of("owner", open(app("web", 4), 1)));
            pool.plan();
            let stopped = pool.victims().len() + pool.preemptions[0].hurried.len();
            assert_eq!((stopped, pool.most_grace()), (1, Some(570)));
            assert_eq!(pool.estimate(2), Some(570));
            pool.put(1, fence);
            assert_eq!(pool.at(1).plan(), [2]);
            assert_eq!((pool.at(2).plan(), pool.victims()), (vec![], vec![]));
        }
    }
}

#[test]
fn owners_that_fence_each_other_off_do_not_take_turns() {
    let mut pool = Pool::new(racks(&["a1", "a2"], 1));
    pool.define(queue("owner", Some(1), None));
    pool.define(queue("a", Some(1), None));
    pool.put_running(
        1,
        of("a", fence("web", "theirs", app("web", 1))),
        &["a1"],
        false,
    );
    pool.put_in(
        "theirs",
        2,
        of("owner", fence("web", "default", app("web", 1))),
    );
    assert_eq!((pool.plan(), pool.victims()), (vec![], vec![]));
}

#[test]
fn of_a_queue_that_borrows_one_pod_the_one_with_the_port_is_taken() {
    let serving = || {
        let host_ports = vec![HostPort {
            port: 80,
            protocol: Protocol::Tcp,
            address: None,
        }];
        open(
            PodShape {
                host_ports,
                ..pod(1)
            },
            1,
        )
    };
    for (guaranteed, victims) in [(2, vec![1]), (3, vec![])] {
        let mut pool = Pool::new(nodes(&["n"], 4));
        pool.define(queue("owner", Some(1), None));
        pool.define(queue("a", Some(guaranteed), None));
        pool.put_running(1, of("a", ranked(9, serving())), &["n"], false);
        (2..=3).for_each(|id| pool.put_running(id, of("a", one(0, 1)), &["n"], false));
        assert_eq!(pool.evicts(4, of("owner", serving())), victims);
    }
}
