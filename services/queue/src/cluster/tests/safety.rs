//! What one job, or one other scheduler's pod, must not be able to do to the rest.

use std::time::Duration;

use sluice_model::{
    Lifetime, Preemption, QueueSpec, Quota, Resources, Scope, UnmanagedPod, Victim,
};

use super::*;
use crate::{job::Dependency, tenants::Tenancy};

fn unmanaged_pod(uid: &str, node: &str) -> UnmanagedPod {
    UnmanagedPod {
        uid: uid.into(),
        namespace: "team".into(),
        node: node.into(),
        shape: role(1000, 1).shape,
        terminating: false,
        numa_nodes: Default::default(),
        placeholder: false,
        queue: None,
    }
}

impl Rig {
    fn run(&mut self, kind: WorkloadKind, name: &str, pods: u32) {
        self.put(report(kind, name, pods));
        self.turn();
        self.plan();
        self.start(name);
    }

    fn end_pod(&mut self, name: &str, phase: Phase) {
        let mut report = self.workload(name);
        report.members[0].phase = phase;
        self.put(report);
        self.turn();
    }

    fn limit_default_queue(&mut self, millicores: u64) {
        let quota = Quota {
            limit: [("cpu".into(), millicores)].into(),
            ..Quota::default()
        };
        let spec = QueueSpec {
            quotas: [(Scope::Everywhere, quota)].into(),
            ..QueueSpec::named("default".into())
        };
        let specs = [(spec.name.clone(), Arc::new(spec))].into();
        self.cluster
            .set_tenancy(Tenancy::new(specs, &BTreeMap::new()));
    }

    fn used_millicores(&self) -> u64 {
        let statuses = self.cluster.statuses(&[]);
        let usage = statuses["default"].usage.get(&Scope::Everywhere);
        usage.map_or(0, |it| it.get("cpu"))
    }
}

#[test]
fn a_successor_takes_its_slot_only_if_the_room_is_still_there() {
    let mut rig = Rig::new();
    rig.run(WorkloadKind::Suspendable, "work", 1);
    let daemon = InventoryChange::PutUnmanagedPod(unmanaged_pod("daemon", "n3"));
    rig.cluster.change_inventory(daemon);
    rig.turn();
    assert_eq!(rig.job("work").slots.len(), 1, "nothing is evicted");
    rig.end_pod("work", Phase::Succeeded);
    let demand = &rig.demands[&JobId(1)];
    assert!(demand.held.is_empty() && demand.displaced && demand.wanted.len() == 1);
}

#[test]
fn a_node_is_avoided_after_three_different_jobs_fail_there_in_a_row() {
    let mut rig = Rig::new();
    let end = |rig: &mut Rig, name: &str, phase| {
        rig.run(WorkloadKind::Pod, name, 1);
        rig.end_pod(name, phase);
        rig.delete(rig.workload(name));
        rig.turn();
        rig.cluster.inventory.nodes()["n3"].avoided
    };
    let (failed, succeeded) = (Phase::Failed, Phase::Succeeded);
    let phases = [&failed, &failed, &succeeded, &failed, &failed, &failed];
    let ends = phases.into_iter().enumerate();
    let avoided = ends.map(|(i, phase)| end(&mut rig, &format!("p{i}"), phase.clone()));
    assert_eq!(
        Vec::from_iter(avoided),
        [false, false, false, false, false, true]
    );
    rig.put_node("n3", false);
    assert!(rig.cluster.inventory.nodes()["n3"].avoided);
    rig.pass(30 * 60);
    assert!(!rig.cluster.inventory.nodes()["n3"].avoided);
    assert!(end(&mut rig, "again", failed));
    assert!(!end(&mut rig, "mended", succeeded));
}

#[test]
fn one_job_that_fails_again_and_again_does_not_have_its_node_avoided() {
    let mut rig = Rig::new();
    rig.run(WorkloadKind::Suspendable, "crashing", 1);
    for _ in 0..5 {
        rig.end_pod("crashing", Phase::Failed);
        rig.pass(10);
        rig.start("crashing");
    }
    assert_eq!(rig.cluster.avoided_nodes(), 0);
}

#[test]
fn a_whole_chain_of_dependents_fails_in_one_turn() {
    const LINKS: i64 = 2000;
    let mut rig = Rig::new();
    // In reverse, so that no order of ids does the work.
    for link in (0..=LINKS).rev() {
        let mut report = report(WorkloadKind::Suspendable, &format!("link{link}"), 1);
        let before = (link > 0).then(|| format!("link{}", link - 1));
        Arc::make_mut(&mut report.spec).after.extend(before);
        rig.put(report);
    }
    rig.turn();
    let answer = |link: i64| {
        let on = JobId(LINKS + 2 - link);
        let resolved = [(
            format!("link{}", link - 1),
            Dependency { on, outcome: None },
        )];
        (JobId(LINKS + 1 - link), resolved.into())
    };
    let asked = rig.cluster.dependents.take_to_ask_about();
    let answers: BTreeMap<_, _> = (1..=LINKS).map(answer).collect();
    rig.cluster
        .set_dependencies(&asked, answers, &BTreeMap::new());
    rig.turn();
    assert!(!rig.cluster.dependents.has_any_to_ask_about());

    let mut head = rig.workload("link0");
    head.ending = Some(Ending::Failed(Reason::new(ReasonCode::WorkloadFailed, "")));
    rig.put(head);
    rig.turn();
    assert_eq!(rig.count(State::Failed), LINKS as usize);
    assert_eq!(rig.code("link2000"), Some(ReasonCode::DependencyFailed));
}

#[test]
fn a_job_that_postgres_refuses_gets_no_room_and_no_order_until_it_is_stored() {
    let mut rig = Rig::new();
    rig.submit_pod("refused", |_| {});
    rig.submit_pod("other", |_| {});
    rig.undergo(Event::Plan);
    rig.cluster.settle(rig.now);
    rig.cluster.set_aside(JobId(1), &"no", rig.now);
    rig.turn();
    assert_eq!(Vec::from_iter(rig.demands.keys()), [&JobId(2)]);
    assert_eq!(
        Vec::from_iter(rig.orders.keys().map(|it| &*it.id)),
        ["other"]
    );
    assert_eq!(rig.pass(1), 0);

    assert!(rig.pass(10) > 0, "it is tried again");
    rig.turn();
    rig.plan();
    rig.start("refused");
    assert_eq!(rig.cluster.jobs_set_aside(), 0);
}

#[test]
fn a_placeholder_counts_against_its_queue_until_its_owner_does() {
    let mut rig = Rig::new();
    rig.limit_default_queue(1000);
    rig.cluster
        .change_inventory(InventoryChange::PutUnmanagedPod(UnmanagedPod {
            placeholder: true,
            queue: Some("no-such-queue".into()),
            ..unmanaged_pod("place", "n0")
        }));
    assert_eq!(rig.used_millicores(), 1000);
    rig.submit_pod("owner", |spec| spec.placeholders = vec!["place".into()]);
    rig.plan();
    rig.start("owner");
    assert_eq!(rig.used_millicores(), 1000);
    rig.cluster
        .change_inventory(InventoryChange::RemoveUnmanagedPod("place".into()));
    rig.delete(rig.workload("owner"));
    rig.turn();
    assert_eq!(rig.used_millicores(), 0);
}

#[test]
fn a_pod_that_is_resized_past_a_limit_is_stopped() {
    let mut rig = Rig::new();
    rig.limit_default_queue(4000);
    rig.run(WorkloadKind::Pod, "growing", 1);
    let resize = |rig: &mut Rig, millicores| {
        let (mut report, role) = (rig.workload("growing"), role(millicores, 1));
        report.members[0].role = role.id;
        Arc::make_mut(&mut report.spec).roles = vec![role];
        rig.put(report);
        rig.turn();
        rig.job("growing").state()
    };
    assert_eq!(resize(&mut rig, 4000), State::Running);
    assert_eq!(resize(&mut rig, 12_000), State::Failed);
    let reason = rig.job("growing").news().unwrap();
    assert!(
        reason
            .message()
            .ends_with("the limit of 4 cpu of the queue default")
    );
    assert_eq!(rig.orders[&rig.workload("growing").key].evict.len(), 1);
}

#[test]
fn pods_that_ask_not_to_be_counted_do_not_pass_a_limit_on_pods() {
    let mut rig = Rig::new();
    let quota = Quota {
        limit: [("pods".into(), 1)].into(),
        ..Quota::default()
    };
    let spec = QueueSpec {
        quotas: [(Scope::Everywhere, quota)].into(),
        ..QueueSpec::named("default".into())
    };
    let specs = [(spec.name.clone(), Arc::new(spec))].into();
    rig.cluster
        .set_tenancy(Tenancy::new(specs, &BTreeMap::new()));
    rig.submit_pod("uncounted", |_| {});
    rig.submit_pod("counted", |spec| {
        Arc::make_mut(&mut spec.roles[0].shape).request = Resources::from_iter([("pods", 1)]);
    });
    assert_eq!(rig.code("uncounted"), Some(ReasonCode::OverLimit));
    assert_eq!(rig.job("counted").state(), State::Dispatched);
}

impl Rig {
    /// Runs a pod with a limit of 10 minutes for 4 of them, and takes it out of its workload.
    fn take_out_a_running_pod(&mut self) -> Report {
        let ten_minutes = Lifetime::Limited(Duration::from_mins(10));
        self.submit_pod("mover", |spec| spec.lifetime = ten_minutes);
        self.plan();
        self.start("mover");
        self.pass(4 * 60);
        self.workloads.remove(&self.workload("mover").key).unwrap()
    }
}

#[test]
fn a_running_pod_that_turns_up_in_a_new_workload_keeps_its_queue_and_its_time_limit() {
    let mut rig = Rig::new();
    let mut moved = rig.take_out_a_running_pod();
    (moved.key.kind, moved.name) = (WorkloadKind::Group, "moved".into());
    let spec = Arc::make_mut(&mut moved.spec);
    (spec.queue, spec.lifetime) = ("unlimited".into(), Lifetime::Open);
    rig.workloads.insert(moved.key.clone(), moved);
    rig.restart();
    rig.turn();
    let job = rig.job("moved");
    assert_eq!(job.record.spec.queue.as_str(), "default");
    assert_eq!(job.record.limit_end(), Some(Time::from_seconds(10 * 60)));
    assert!(!job.slots[0].assignment.draining);
}

#[test]
fn a_running_pod_that_joins_a_job_with_more_time_is_stopped() {
    let mut rig = Rig::new();
    rig.run(WorkloadKind::Group, "host", 1);
    let mover = rig.take_out_a_running_pod().members.remove(0);
    let mut host = rig.workload("host");
    host.members.push(mover.clone());
    Arc::make_mut(&mut host.spec).roles[0].count = 2;
    rig.workloads.insert(host.key.clone(), host.clone());
    rig.restart();
    rig.turn();
    assert_eq!(rig.orders[&host.key].evict, [mover.pod]);
    assert_eq!(rig.job("host").state(), State::Running);
}

#[test]
fn a_reclaim_caps_the_grace_of_its_victims_and_of_pods_that_are_stopping_already() {
    let mut rig = Rig::new();
    let mut protected = report(WorkloadKind::Pod, "victim", 1);
    Arc::make_mut(&mut protected.spec).preemption.protected = true;
    rig.put(protected);
    rig.run(WorkloadKind::Pod, "stopping", 1);
    rig.start("victim");
    let node = rig.job("stopping").slots[0].assignment.node.clone();
    rig.end_pod("stopping", Phase::Terminating(node));
    rig.submit_pod("owner", |_| {});
    let id = |name| rig.job(name).record.id;
    let (attempt, most_grace) = (sluice_model::Attempt::FIRST, Some(Duration::from_mins(9)));
    let preemption = Preemption {
        job: id("owner"),
        attempt,
        victims: vec![Victim {
            job: id("victim"),
            attempt,
            slots: Vec::new(),
        }],
        most_grace,
        hurried: vec![id("stopping")],
    };
    let proposals = Proposals {
        preemptions: vec![preemption],
        ..Proposals::default()
    };
    rig.cluster.accept(&pool(), proposals, rig.now);
    rig.turn();
    rig.restart();
    rig.turn();
    for name in ["victim", "stopping"] {
        let order = &rig.orders[&rig.workload(name).key];
        let disruption = order.disruption.as_ref().unwrap();
        assert_eq!(
            (disruption.pods.len(), disruption.most_grace),
            (1, most_grace)
        );
    }
}

#[test]
fn pools_are_asked_in_the_order_in_which_a_job_lists_them() {
    let mut rig = Rig::new();
    let pools = ["default", "second", "third"].map(sluice_model::PoolName::from);
    pools.iter().for_each(|it| rig.cluster.add_pool(it.clone()));
    rig.submit_pod("a", |spec| spec.pools = pools.to_vec());
    for (told, pool) in pools.iter().enumerate() {
        let asked = rig.cluster.jobs.get(JobId(1)).unwrap().demands.pools();
        assert_eq!(Vec::from_iter(asked.cloned()), pools[..=told]);
        let wait = Wait {
            job: JobId(1),
            reason: Reason::new(ReasonCode::Resources, "full"),
            estimated_start: None,
            start_by: None,
            is_promised: false,
            promise: None,
        };
        let proposals = Proposals {
            waits: vec![wait],
            ..Proposals::default()
        };
        rig.cluster.accept(pool, proposals, rig.now);
        rig.turn();
    }
}

#[test]
fn a_remote_job_is_shown_to_a_pool_only_when_its_better_pools_have_passed() {
    let mut rig = Rig::new();
    let mut report = report(WorkloadKind::Pod, "remote", 1);
    Arc::make_mut(&mut report.spec).pools = vec!["home".into(), "better".into(), pool()];
    for (unheard, is_shown) in [(vec!["better".into(), pool()], false), (vec![pool()], true)] {
        let listing = crate::cluster::Listing {
            is_stranded: false,
            unheard,
        };
        let job = Job::new(JobId(9), report.clone(), rig.now);
        rig.cluster.add_remote_job(job, listing, rig.now);
        rig.turn();
        assert_eq!(rig.demands.contains_key(&JobId(9)), is_shown);
    }
    rig.cluster.explain_silence(&pool());
    assert_eq!(rig.cluster.take_passes(), [(JobId(9), pool())]);
}
