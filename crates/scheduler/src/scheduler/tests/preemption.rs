//! Who is preempted, for whom, and what becomes of the room.

use super::*;

pub(super) fn one(priority: i32, cpus: u64) -> JobSpec {
    ranked(priority, open(pod(cpus), 1))
}

pub(super) fn with(mut spec: JobSpec, change: impl FnOnce(&mut PreemptionPolicy)) -> JobSpec {
    change(&mut spec.preemption);
    spec
}

impl Pool {
    /// Puts a job that runs on `nodes` and wants no more.
    pub(super) fn put_running(&mut self, id: i64, spec: JobSpec, nodes: &[&str], is_leaving: bool) {
        let held = slots_on(nodes, &spec);
        self.scheduler.apply(Change::PutJob(Demand {
            leaving: if is_leaving { held.clone() } else { Vec::new() },
            held,
            started_at: Some(self.now),
            wanted: Vec::new(),
            ..self.demand(id, spec)
        }));
    }

    pub(super) fn victims(&self) -> Vec<i64> {
        let victims = self
            .preemptions
            .iter()
            .flat_map(|preemption| &preemption.victims);
        victims.map(|victim| victim.job.0).collect()
    }

    pub(super) fn evicts(&mut self, id: i64, spec: JobSpec) -> Vec<i64> {
        self.run(id, spec);
        self.victims()
    }
}

#[test]
fn an_urgent_job_evicts_one_of_another_queue_which_does_not_take_the_room_back() {
    let mut pool = Pool::new(nodes(&["n"], 4));
    let victim = JobSpec {
        grace: Duration::from_secs(30),
        ..of("a", one(0, 3))
    };
    pool.run(1, victim.clone());
    pool.scheduler.apply(usage("b", 0, 100));
    assert_eq!(pool.at(10).evicts(2, of("b", one(9, 4))), [1]);
    assert_eq!(
        (pool.code(2), pool.estimate(2)),
        (ReasonCode::Preempting, Some(40))
    );
    assert_eq!(pool.run(3, limited(pod(1), 1, 5)), "");
    assert_eq!(pool.victims(), []);
    pool.at(0).put(1, victim);
    assert_eq!(pool.at(20).plan(), [2]);
    assert_eq!((pool.at(21).plan(), pool.victims()), (vec![], vec![]));
}

#[test]
fn nobody_is_evicted_by_an_equal_or_in_vain() {
    let mut pool = Pool::new(nodes(&["n"], 4));
    pool.put_unmanaged_pod("r", "n", pod(1));
    pool.run(1, one(0, 3));
    assert_eq!(pool.at(1).evicts(2, one(0, 1)), []);
    assert_eq!(pool.evicts(3, one(9, 4)), []);
    assert_eq!(
        pool.evicts(4, with(one(9, 1), |p| p.never_preempts = true)),
        []
    );
    pool.define(queue("a", None, Some(2)));
    pool.scheduler.apply(usage("a", 2, 0));
    assert_eq!(pool.evicts(5, of("a", one(9, 1))), []);
}

#[test]
fn it_can_be_turned_off() {
    let settings = Settings {
        preemption: false,
        ..Settings::default()
    };
    let mut pool = Pool::with(settings, nodes(&["n"], 1));
    pool.run(1, one(0, 1));
    assert_eq!(pool.at(1).evicts(2, one(9, 1)), []);
}

#[test]
fn victims_rank_by_top_priority_then_sum_then_number_then_work_lost() {
    type Side<'a> = &'a [(i32, u64, i64)];
    let cases: [(Side, Side); 4] = [
        (&[(3, 4, 0)], &[(2, 2, 0), (2, 2, 0)]),
        (&[(2, 2, 0), (2, 2, 0)], &[(2, 2, 0), (0, 1, 0), (1, 1, 0)]),
        (&[(0, 2, 9), (0, 2, 9)], &[(0, 4, 0)]),
        (&[(0, 4, 0)], &[(0, 4, 9)]),
    ];
    for (dear, cheap) in cases {
        let mut pool = Pool::new(nodes(&["m", "n"], 4));
        for (first, node, jobs) in [(0, "m", dear), (10, "n", cheap)] {
            for (id, &(priority, cpus, since)) in (first..).zip(jobs) {
                pool.at(since)
                    .put_running(id, one(priority, cpus), &[node], false);
            }
        }
        let expected: Vec<_> = (10..).take(cheap.len()).collect();
        assert_eq!(pool.at(10).evicts(99, one(9, 4)), expected, "{cheap:?}");
    }
}

#[test]
fn no_victim_is_needless() {
    let mut pool = Pool::new(nodes(&["n"], 4));
    pool.run(1, one(0, 1));
    pool.run(2, one(1, 3));
    assert_eq!(pool.at(1).evicts(3, one(9, 3)), [2]);
}

#[test]
fn a_gang_goes_whole_and_a_group_loses_only_pods_above_its_minimum() {
    for (divisible, cpus, slots) in [(false, 1, 0), (true, 2, 2), (true, 3, 0)] {
        let mut pool = Pool::new(nodes(&["n"], 4));
        let spec = JobSpec {
            minimum: 2,
            ..open(pod(1), 4)
        };
        pool.run(1, with(spec, |p| p.divisible = divisible));
        assert_eq!(pool.at(1).evicts(2, one(9, cpus)), [1]);
        assert_eq!(pool.preemptions[0].victims[0].slots.len(), slots);
    }
}

#[test]
fn victims_suit_the_preemptors_topology_and_anti_affinity() {
    let mut pool = Pool::new(racks(&["a1", "a2", "b1", "b2"], 1));
    for (id, priority, node) in [(1, 0, "a1"), (2, 5, "a2"), (3, 1, "b1"), (4, 1, "b2")] {
        pool.put_running(id, one(priority, 1), &[node], false);
    }
    assert_eq!(
        pool.evicts(9, ranked(9, in_one("rack", open(pod(1), 2)))),
        [3, 4]
    );

    let mut pool = Pool::new(nodes(&["n"], 8));
    pool.run(1, one(0, 1));
    pool.run(2, ranked(1, open(app("noisy", 1), 1)));
    let shy = PodShape {
        anti_affinity: term("noisy", "host"),
        ..pod(1)
    };
    assert_eq!(pool.at(1).evicts(3, ranked(9, open(shy, 1))), [2]);
}

#[test]
fn room_that_is_being_vacated_counts_first_and_once() {
    let mut pool = Pool::new(nodes(&["m", "n"], 1));
    pool.put_running(1, one(0, 1), &["m"], false);
    pool.put_running(2, one(1, 1), &["n"], true);
    assert_eq!(pool.evicts(3, one(9, 1)), []);
    assert_eq!(pool.code(3), ReasonCode::Preempting);
    assert_eq!(pool.evicts(4, one(9, 1)), [1]);
    assert_eq!(pool.evicts(5, one(9, 1)), []);
    assert_eq!(pool.end(1).end(2).plan(), [3, 4]);
}

#[test]
fn room_is_not_kept_once_its_victim_turns_out_to_stay() {
    let mut pool = Pool::new(nodes(&["n"], 2));
    pool.run(1, one(0, 1));
    assert_eq!(pool.at(1).evicts(2, one(9, 2)), [1]);
    pool.put_running(1, with(one(0, 1), |p| p.protected = true), &["n"], false);
    assert_eq!((pool.plan(), pool.victims()), (vec![], vec![]));
    assert_eq!(pool.code(2), ReasonCode::Resources);
}

#[test]
fn protection_lapses_with_a_wake_up() {
    for (own, everyones) in [(60, 20), (20, 60)] {
        let minimum_runtime = Duration::from_secs(everyones);
        let mut pool = Pool::with(
            Settings {
                minimum_runtime,
                ..Settings::default()
            },
            nodes(&["n"], 1),
        );
        pool.run(
            1,
            with(one(0, 1), |p| p.protected_for = Duration::from_secs(own)),
        );
        assert_eq!(pool.at(30).evicts(2, one(9, 1)), []);
        assert_eq!(pool.wake_at, Some(Time::from_seconds(60)));
        pool.at(60).plan();
        assert_eq!(pool.victims(), [1]);
    }
}

#[test]
fn a_filter_narrows_the_victims() {
    let mut pool = Pool::new(nodes(&["n"], 3));
    for (id, queue, name) in [(1, "a", "x"), (2, "b", "y"), (3, "b", "x")] {
        pool.run(
            id,
            of(
                queue,
                with(one(id as i32, 1), |p| p.application = Some(name.into())),
            ),
        );
    }
    let filter = VictimFilter {
        queue: Some("b".into()),
        application: Some("x".into()),
    };
    assert_eq!(
        pool.at(1)
            .evicts(4, with(one(9, 1), |p| p.victims = Some(vec![filter]))),
        [3]
    );
}

#[test]
fn a_budget_counts_what_was_proposed_until_it_is_put_again() {
    let mut pool = Pool::new(nodes(&["n"], 2));
    let budget = InventoryChange::PutBudget(Budget {
        namespace: "default".into(),
        name: "web".into(),
        selector: selector("app", "web"),
        allowed: 1,
    });
    pool.tell(budget.clone());
    pool.run(1, open(app("web", 1), 1));
    pool.at(1).run(2, open(app("web", 1), 1));
    assert_eq!(pool.at(2).evicts(3, one(9, 2)), []);
    assert_eq!(pool.end(3).evicts(4, one(9, 1)), [2]);
    assert_eq!(pool.evicts(5, one(9, 1)), []);
    pool.tell(budget);
    pool.plan();
    assert_eq!(pool.victims(), [1]);
}

#[test]
fn a_guarantee_is_reclaimed_from_any_priority_and_no_further() {
    let mut pool = Pool::new(nodes(&["n"], 4));
    pool.define(queue("a", Some(2), None));
    (1..=4).for_each(|id| pool.put(id, of("b", one(9, 1))));
    pool.plan();
    (5..=8).for_each(|id| pool.put(id, of("a", one(0, 1))));
    pool.at(1).plan();
    assert_eq!(pool.victims(), [4, 3]);
    (3..=4).for_each(|id| pool.put(id, of("b", one(9, 1))));
    assert_eq!(pool.plan(), [5, 6]);
    assert_eq!(
        (pool.at(2).evicts(9, of("b", one(99, 3))), pool.code(9)),
        (vec![], ReasonCode::Resources)
    );
}

#[test]
fn a_gang_that_reaches_past_its_guarantee_yields_only_to_another_guarantee() {
    let mut pool = Pool::new(nodes(&["n"], 4));
    pool.define(queue("a", Some(2), None));
    pool.define(queue("b", Some(2), None));
    pool.run(1, of("a", open(pod(1), 4)));
    assert_eq!(pool.at(1).evicts(2, of("c", one(9, 1))), []);
    assert_eq!(pool.evicts(3, of("b", one(0, 2))), [1]);
}

#[test]
fn a_narrowed_guarantee_is_reclaimed_on_its_own_nodes() {
    let mut pool = Pool::new([node("f", 1, &[("model", "fast")]), node("s", 1, &[])]);
    pool.define(narrowed("a", "model=fast", quota(Some(1), None)));
    pool.put_running(1, one(5, 1), &["f"], false);
    pool.put_running(2, one(0, 1), &["s"], false);
    assert_eq!(pool.evicts(3, of("a", one(0, 1))), [1]);
}

#[test]
fn quota_is_freed_within_a_queue_or_from_a_sibling_and_then_kept() {
    for (victim, priority) in [("a", 9), ("b", 0)] {
        let mut pool = Pool::new(nodes(&["n"], 16));
        pool.define(queue("org", None, Some(2)));
        pool.define(queue("org/a", Some(2), None));
        pool.define(queue("org/b", None, None));
        pool.run(1, of(victim, one(0, 2)));
        pool.run(2, one(-1, 2));
        assert_eq!(pool.at(1).evicts(3, of("a", one(priority, 2))), [1]);
        assert_eq!(pool.plan(), []);
        pool.at(0).put(1, of(victim, one(0, 2)));
        assert_eq!(pool.at(2).plan(), [3]);
    }
}
