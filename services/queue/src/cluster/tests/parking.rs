//! Work that cannot proceed holds nothing and writes nothing, and a slow start is not a failed one.

use sluice_model::{Headroom, QuotaCharge, Resources};

use super::*;

impl Rig {
    /// One-pod Jobs called `j0`, `j1` and so on.
    pub(super) fn submit_jobs(&mut self, count: u64, edit: impl Fn(u64, &mut JobSpec)) {
        for index in 0..count {
            let mut report = report(WorkloadKind::Suspendable, &format!("j{index}"), 1);
            let spec = Arc::make_mut(&mut report.spec);
            spec.quota_charge = Some(Box::new(QuotaCharge {
                requests: Resources::from_iter([("pods", 1)]),
                ..QuotaCharge::default()
            }));
            edit(index, spec);
            self.put(report);
        }
        self.turn();
    }

    pub(super) fn leave_pods(&mut self, left: u64) {
        let headroom = Headroom {
            quota: "small".into(),
            key: "pods".into(),
            hard: 1,
            left,
        };
        let change = InventoryChange::PutHeadroom("team".into(), vec![headroom]);
        self.cluster.change_inventory(change);
    }
}

#[test]
fn only_as_many_jobs_are_placed_as_their_resource_quota_has_room_for() {
    let mut rig = Rig::new();
    rig.leave_pods(1);
    rig.submit_jobs(50, |_, _| {});
    rig.plan();
    assert_eq!(rig.count(State::Assumed), 1);
    assert_eq!(rig.plan(), 0, "its pod counts before it exists");
    rig.leave_pods(0);
    rig.start("j0");
    assert_eq!(rig.code("j49"), Some(ReasonCode::ResourceQuota));
    assert_eq!((rig.demands.len(), rig.pass(600), rig.plan()), (1, 0, 0));

    let mut bystander = report(WorkloadKind::Pod, "bystander", 1);
    bystander.key.namespace = "other".into();
    rig.put(bystander);
    rig.turn();
    rig.plan();
    rig.start("bystander");

    rig.leave_pods(1);
    assert_eq!(rig.turn(), 1, "only the head stirs");
    rig.plan();
    rig.start("j1");
}

#[test]
fn unlike_jobs_under_a_full_quota_do_not_all_stir_when_one_pod_ends() {
    let mut rig = Rig::new();
    rig.leave_pods(0);
    rig.submit_jobs(200, |index, spec| {
        spec.grace = std::time::Duration::from_secs(index);
    });
    rig.leave_pods(1);
    assert_eq!(rig.turn(), 16);
    rig.plan();
    assert_eq!(rig.job("j0").state(), State::Assumed);
    assert_eq!((rig.count(State::Assumed), rig.pass(10)), (1, 0));

    // If the first few cannot use the room, the others get their chance.
    rig.leave_pods(2);
    rig.turn();
    rig.pass(10);
    assert_eq!(rig.count(State::Dispatched), 199);
}

#[test]
fn like_jobs_that_keep_failing_to_start_are_tried_one_at_a_time_until_they_start() {
    let mut rig = Rig::new();
    rig.submit_jobs(50, |_, _| {});
    rig.plan();
    rig.plan();
    assert_eq!(rig.count(State::Assumed), NODES.len());
    rig.pass(60);
    assert_eq!(rig.code("j49"), Some(ReasonCode::StartTimeout));
    rig.undergo(Event::Restart);
    for _ in 0..20 {
        rig.pass(30);
        rig.plan();
        rig.plan();
        // A first try and a retry.
        assert!(rig.count(State::Assumed) <= 2);
    }
    assert_eq!(rig.job("j49").record.status.attempt.0, 1);

    let mut most_at_once = 0;
    while !rig.workloads.is_empty() {
        rig.pass(15);
        rig.plan();
        rig.plan();
        most_at_once = most_at_once.max(rig.count(State::Assumed));
        for report in rig.workloads.clone().into_values() {
            if rig.job(&report.name).state() == State::Assumed {
                rig.start(&report.name);
                rig.delete(rig.workload(&report.name));
            }
        }
    }
    assert_eq!(most_at_once, NODES.len());
}

#[test]
fn a_start_deadline_runs_only_while_neither_the_job_nor_one_ahead_of_it_makes_progress() {
    let mut rig = Rig::new();
    rig.put(report(WorkloadKind::Group, "slow", 3));
    rig.turn();
    rig.plan();
    rig.pass(1);
    rig.submit_pod("behind", |_| {});
    rig.plan();
    for bound in 1..=3 {
        rig.pass(50);
        assert_eq!(rig.count(State::Assumed), 2, "before bind {bound}");
        rig.obey(rig.workload("slow"), 1);
        rig.turn();
    }
    assert_eq!(rig.job("slow").state(), State::Running);
    rig.pass(59);
    assert_eq!(rig.job("behind").state(), State::Assumed);
    rig.pass(1);
    assert_eq!(rig.code("behind"), Some(ReasonCode::StartTimeout));
}

#[test]
fn later_jobs_that_start_do_not_excuse_one_that_is_stuck() {
    let mut rig = Rig::new();
    rig.submit_pod("stuck", |_| {});
    rig.plan();
    rig.pass(50);
    rig.submit_pod("later", |_| {});
    rig.plan();
    rig.start("later");
    rig.pass(10);
    assert_eq!(rig.code("stuck"), Some(ReasonCode::StartTimeout));
}
