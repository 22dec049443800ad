use sluice_model::{PodRef, Reason, WorkloadKind};

use super::*;
use crate::testing::{Cluster, Manifest, job, key, object, order, pod};

struct Rig {
    cluster: Cluster,
    orders: Orders,
    slots: Slots,
}

fn named(name: &str) -> PodRef {
    PodRef {
        uid: name.into(),
        name: name.into(),
    }
}

fn bind(pods: &[&str]) -> Order {
    let binding = |pod: &&str| Binding {
        numa_nodes: Default::default(),
        slot: Default::default(),
        pod: named(pod),
        node: "n".into(),
    };
    Order {
        bind: pods.iter().map(binding).collect(),
        ..order(WorkloadKind::Group, "g")
    }
}

fn resume(id: &str) -> Order {
    Order {
        suspension: Suspension::Resumed,
        ..order(WorkloadKind::Suspendable, id)
    }
}

fn member(name: &str) -> Manifest {
    pod(name).key("group", "g").key("group-size", "2")
}

impl Rig {
    fn with(pods: impl IntoIterator<Item = Manifest>) -> Self {
        let mut cluster = Cluster::default();
        pods.into_iter().for_each(|pod| cluster.put_pod(pod));
        cluster.reports();
        let orders = Orders::default();
        let slots = Slots::new(32);
        Self {
            cluster,
            orders,
            slots,
        }
    }

    fn receive(&mut self, order: Order) {
        self.orders.receive(order, self.cluster.cache.lend().2);
    }

    fn next(&mut self) -> Option<Task> {
        let now = self.cluster.now.instant;
        self.orders.tick(now);
        let (view, adapters, dirty) = self.cluster.cache.lend();
        self.orders
            .start_next(&self.slots, view, adapters, dirty, now)
    }

    fn finish(&mut self, task: Task, succeeded: bool) {
        if succeeded {
            self.cluster.mark_written(&task.write);
        }
        let now = self.cluster.now.instant;
        self.orders
            .finish(task, succeeded, self.cluster.cache.lend().2, now);
    }
}

#[test]
fn a_repeated_order_repeats_no_write_that_is_in_flight_or_done() {
    let mut rig = Rig::with([member("a"), member("b")]);
    rig.receive(bind(&["a", "b"]));
    let (a, b) = (rig.next().unwrap(), rig.next().unwrap());
    rig.finish(a, true);
    rig.orders.withdraw_all();
    rig.receive(bind(&["a", "b"]));
    assert!(rig.next().is_none());
    rig.finish(b, true);
    assert!(rig.next().is_none());
    assert!(rig.orders.open.is_empty());
}

#[test]
fn a_failure_is_retried_ever_later_and_holds_nobody_up() {
    let mut rig = Rig::with([member("a"), member("b")]);
    rig.receive(bind(&["a", "b"]));
    let a = rig.next().unwrap();
    rig.finish(a, false);
    assert_eq!(rig.next().unwrap().step, Step::Bind("b".into()));
    for pause in [FIRST_RETRY, FIRST_RETRY * 2] {
        rig.cluster.wait(pause - Duration::from_millis(1));
        assert!(rig.next().is_none());
        rig.cluster.wait(Duration::from_millis(1));
        let again = rig.next().unwrap();
        rig.finish(again, false);
    }
}

#[test]
fn a_rollback_drops_unstarted_binds_and_is_echoed_once_the_rest_settle() {
    let mut rig = Rig::with([member("a"), member("b")]);
    rig.receive(bind(&["a", "b"]));
    let a = rig.next().unwrap();
    rig.receive(Order {
        attempt: Attempt(2),
        ..bind(&[])
    });
    assert!(rig.next().is_none());
    assert_eq!(rig.cluster.reports(), []);
    rig.finish(a, true);
    assert_eq!(rig.cluster.report().attempt, Attempt(2));
}

#[test]
fn a_rollback_is_not_echoed_while_a_failed_bind_may_have_landed() {
    for (has_landed, loses_stream) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut rig = Rig::with([member("a"), member("b")]);
        rig.receive(bind(&["a"]));
        let a = rig.next().unwrap();
        rig.finish(a, false);
        if loses_stream {
            rig.orders.withdraw_all();
        }
        rig.receive(Order {
            attempt: Attempt(2),
            ..bind(&[])
        });
        let read = rig.next().unwrap();
        assert!(matches!(&read.write, Write::Confirm { pod, .. } if *pod == named("a")));
        rig.finish(read, false);
        assert_eq!(rig.cluster.reports(), []);

        rig.cluster.wait(SLOWEST_RETRY);
        if has_landed {
            rig.cluster.put_pod(member("a").with("/spec/nodeName", "n"));
        } else {
            let read = rig.next().unwrap();
            rig.finish(read, true);
        }
        assert!(rig.next().is_none());
        assert_eq!(rig.cluster.report().attempt, Attempt(2));
        assert!(rig.orders.open.is_empty());
    }
}

#[test]
fn a_failed_bind_is_tried_again_only_while_it_is_ordered_and_known_not_to_have_landed() {
    for is_ordered in [true, false] {
        let mut rig = Rig::with([member("a"), member("b")]);
        rig.receive(bind(&["a"]));
        let a = rig.next().unwrap();
        if !is_ordered {
            rig.orders.withdraw_all();
        }
        rig.finish(a, false);
        rig.cluster.wait(FIRST_RETRY);
        let read = rig.next().unwrap();
        assert!(matches!(read.write, Write::Confirm { .. }));
        rig.finish(read, true);
        let again = rig.next().map(|task| matches!(task.write, Write::Bind(_)));
        assert_eq!(again, is_ordered.then_some(true));
    }
}

#[test]
fn a_gated_pod_is_pinned_and_bound_too_only_if_nobody_else_would() {
    let gated = |name| member(name).gated("sluice.dev/queue");
    let theirs = gated("a").with("/spec/schedulerName", "default-scheduler");
    let mut rig = Rig::with([theirs, gated("b")]);
    rig.receive(bind(&["a", "b"]));
    let mut writes = Vec::new();
    while let Some(task) = rig.next() {
        writes.push(task.write.clone());
        rig.finish(task, true);
    }
    let [a, b] = bind(&["a", "b"]).bind.try_into().unwrap();
    assert_eq!(
        writes,
        [Write::Pin(a), Write::Pin(b.clone()), Write::Bind(b)]
    );
}

#[test]
fn an_eviction_is_forced_only_where_the_node_is_gone_and_no_success_can_be_missed() {
    let mut rig = Rig::with([
        member("a").on("n"),
        member("b").on("lost").deleting(),
        member("c").on("lost"),
    ]);
    rig.cluster.put("Node", object("n"));
    rig.receive(Order {
        evict: vec![named("a"), named("b"), named("c")],
        ..bind(&[])
    });
    for (pod, how) in [
        ("a", Eviction::UnlessSucceeded),
        ("b", Eviction::Forced),
        ("c", Eviction::UnlessSucceeded),
        ("c", Eviction::Forced),
    ] {
        let task = rig.next().unwrap();
        assert_eq!(task.write, Write::Evict(named(pod), how));
        rig.finish(task, true);
    }
    assert!(rig.next().is_none());
}

#[test]
fn a_submitted_pod_is_deleted_after_its_success_only_once_that_has_been_seen() {
    let submitted = || {
        let marked = member("a").key("ticket", "abc.1");
        marked.with(
            "/metadata/finalizers",
            serde_json::json!(["sluice.dev/result"]),
        )
    };
    let mut rig = Rig::with([submitted()]);
    rig.receive(Order {
        evict: vec![named("a")],
        ..bind(&[])
    });
    let wary = Write::Evict(named("a"), Eviction::UnlessSucceeded);
    let task = rig.next().unwrap();
    assert_eq!(task.write, wary);
    rig.finish(task, false);
    rig.cluster
        .put_pod(submitted().with("/status/phase", "Succeeded"));
    rig.cluster.now += FIRST_RETRY;
    let plain = Write::Evict(named("a"), Eviction::Graceful);
    assert_eq!(rig.next().unwrap().write, plain);
}

#[test]
fn a_submitted_gangs_succeeded_pod_is_deleted_only_after_the_rest() {
    let submitted = |name| member(name).key("ticket", "abc.1");
    let mut rig = Rig::with([
        submitted("a").with("/status/phase", "Succeeded"),
        submitted("b"),
    ]);
    rig.receive(Order {
        evict: vec![named("a"), named("b")],
        ..bind(&[])
    });
    let task = rig.next().unwrap();
    assert_eq!(task.step, Step::Evict("b".into()));
    assert!(rig.next().is_none());
    rig.finish(task, true);
    rig.cluster.put_pod(submitted("b").deleting());
    rig.cluster.wait(SLOWEST_RETRY);
    assert_eq!(rig.next().unwrap().step, Step::Evict("a".into()));
}

#[test]
fn a_users_suspension_is_never_lifted() {
    let mut rig = Rig::with([]);
    rig.cluster.put_job(job("j", 1).marked("user"));
    rig.receive(resume("j"));
    assert!(rig.next().is_none());
    rig.cluster
        .put_job(job("j", 1).marked("user").marked("queue"));
    rig.orders.revisit(&key(WorkloadKind::Suspendable, "j"));
    assert_eq!(
        rig.next().unwrap().write,
        Write::Job(
            JobRef {
                kind: &sluice_workloads::BatchJob,
                name: "j".into()
            },
            JobWrite::Resume(None)
        )
    );
}

#[test]
fn jobs_under_a_quota_create_their_pods_in_turn() {
    let mut rig = Rig::with([]);
    rig.cluster.put_pod_quota("6", "0");
    for name in ["first", "second"] {
        rig.cluster.put_job(job(name, 2));
        rig.cluster.reports();
        rig.receive(resume(name));
    }
    let first = rig.next().unwrap();
    assert!(matches!(
        &first.write,
        Write::Job(_, JobWrite::Resume(Some(charge))) if charge.under("pods") == 2
    ));
    assert!(rig.next().is_none());
    rig.cluster.put_job(job("first", 2).marked("released"));
    rig.finish(first, true);
    for name in ["a", "b"] {
        rig.cluster.wait(FIRST_RETRY);
        assert!(rig.next().is_none());
        rig.cluster.put_pod(pod(name).owned_by("Job", "first"));
    }
    rig.cluster.wait(FIRST_RETRY);
    assert_eq!(&*rig.next().unwrap().key.id, "second");
}

fn preempt(pod: &str) -> Order {
    let disruption = sluice_model::Disruption {
        most_grace: None,
        pods: vec![named(pod)],
        reason: Reason::new(sluice_model::ReasonCode::Preempted, "by another"),
        grace: None,
    };
    Order {
        evict: vec![named(pod)],
        disruption: Some(disruption),
        ..order(WorkloadKind::Group, "g")
    }
}

#[test]
fn a_victim_is_marked_before_it_is_evicted() {
    let mut rig = Rig::with([member("a").owned_by("Job", "j").on("n")]);
    rig.receive(preempt("a"));
    let mark = rig.next().unwrap();
    assert!(matches!(&mark.write, Write::Disrupt(it) if it.spare_retries));
    assert!(rig.next().is_none());

    rig.finish(mark, true);
    rig.cluster.wait(FIRST_RETRY);
    assert_eq!(rig.next().unwrap().step, Step::Evict("a".into()));
}

#[test]
fn a_grace_period_deletes_a_victim_only_if_it_has_not_succeeded() {
    let submitted = member("a").key("ticket", "abc.1");
    for victim in [submitted, member("a")] {
        let (mut rig, mut order) = (Rig::with([victim.on("n")]), preempt("a"));
        order.disruption.as_mut().unwrap().grace = Some(Duration::from_secs(77));
        rig.receive(order);
        let write = rig.next().unwrap().write;
        assert!(matches!(write, Write::Disrupt(it) if it.eviction == Eviction::UnlessSucceeded));
    }
}

#[test]
fn a_victim_that_cannot_be_marked_is_evicted_in_the_end() {
    let mut rig = Rig::with([member("a").on("n")]);
    rig.receive(preempt("a"));
    for _ in 0..MOST_DISRUPTION_FAILURES {
        let mark = rig.next().unwrap();
        assert_eq!(mark.step, Step::Disrupt("a".into()));
        rig.finish(mark, false);
        rig.cluster.wait(SLOWEST_RETRY);
    }
    let mut started = std::iter::from_fn(|| rig.next());
    assert!(started.any(|task| task.step == Step::Evict("a".into())));
}

fn preempt_within(pod: &str, seconds: u64) -> Order {
    let mut order = preempt(pod);
    order.disruption.as_mut().unwrap().most_grace = Some(Duration::from_secs(seconds));
    order
}

#[test]
fn only_a_grace_period_that_is_longer_than_the_cap_is_cut() {
    for (own, cut) in [(86_400, Some(Duration::from_secs(600))), (600, None)] {
        let victim = member("a").owned_by("Job", "j").on("n");
        let mut rig = Rig::with([victim.with("/spec/terminationGracePeriodSeconds", own)]);
        rig.receive(preempt_within("a", 600));
        let write = rig.next().unwrap().write;
        assert!(matches!(write, Write::Disrupt(it) if it.grace == cut && it.spare_retries));
    }
}

#[test]
fn a_victim_whose_user_deletes_it_with_a_longer_grace_period_is_deleted_again() {
    for (given, is_hurried) in [(86_400, true), (600, false)] {
        let mut rig = Rig::with([member("a").on("n")]);
        rig.receive(preempt_within("a", 600));
        let mark = rig.next().unwrap();
        assert!(rig.next().is_none());
        let stopping = member("a").on("n").deleting();
        (rig.cluster).put_pod(stopping.with("/metadata/deletionGracePeriodSeconds", given));
        rig.cluster.put("Node", object("n"));
        rig.finish(mark, true);
        rig.cluster.wait(SLOWEST_RETRY);
        let write = rig.next().map(|task| task.write);
        assert_eq!(write, is_hurried.then(|| Write::Hurry(named("a"), 600)));
    }
}

#[test]
fn a_bystander_is_bound_next_although_a_large_gangs_binds_hang() {
    let names: Vec<_> = (0..2000).map(|number| number.to_string()).collect();
    let bystander = member("bystander").with("/metadata/namespace", "other");
    let mut rig = Rig::with(names.iter().map(|name| member(name)).chain([bystander]));
    rig.receive(bind(&Vec::from_iter(names.iter().map(String::as_str))));
    while let Some(task) = rig.next() {
        rig.slots.take(&task.key.namespace);
    }
    assert_eq!(rig.orders.backlog(), 2000 - 29);
    let mut order = bind(&["bystander"]);
    order.key.namespace = "other".into();
    rig.receive(order);
    assert_eq!(rig.next().unwrap().step, Step::Bind("bystander".into()));
}

#[test]
fn of_the_jobs_that_await_their_turn_under_a_quota_only_the_first_is_tried() {
    let mut rig = Rig::with([]);
    rig.cluster.put_pod_quota("1000", "0");
    let names: Vec<_> = (0..50).map(|number| number.to_string()).collect();
    for name in &names {
        rig.cluster.put_job(job(name, 1));
        rig.receive(resume(name));
    }
    for name in &names {
        rig.cluster.wait(FIRST_RETRY);
        let task = rig.next().unwrap();
        assert_eq!(*task.key.id, **name);
        assert!(rig.next().is_none());
        rig.cluster.wait(FIRST_RETRY);
        rig.orders.tick(rig.cluster.now.instant);
        assert!(rig.orders.backlog() <= 1);
        rig.cluster.put_job(job(name, 1).marked("released"));
        rig.cluster.put_pod(pod(name).owned_by("Job", name));
        rig.finish(task, true);
    }
}
