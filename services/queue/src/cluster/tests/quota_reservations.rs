//! Under a ResourceQuota, small jobs do not starve a large one, and wait for it only if that helps.

use sluice_model::{Headroom, Promise, QuotaCharge, Resources};

use super::*;

impl Rig {
    fn submit_charged(&mut self, name: &str, pods: u32) {
        let mut report = report(WorkloadKind::Suspendable, name, pods);
        Arc::make_mut(&mut report.spec).quota_charge = Some(Box::new(QuotaCharge {
            requests: Resources::from_iter([("pods", u64::from(pods))]),
            ..QuotaCharge::default()
        }));
        self.put(report);
        self.turn();
    }

    /// Of a quota of 3 pods.
    fn leave(&mut self, left: u64) {
        let headroom = Headroom {
            quota: "few".into(),
            key: "pods".into(),
            hard: 3,
            left,
        };
        let change = InventoryChange::PutHeadroom("team".into(), vec![headroom]);
        self.cluster.change_inventory(change);
        self.turn();
    }

    /// A one-pod Job runs, a gang of 3 waits for its pod, and another one-pod Job comes.
    fn behind_a_gang() -> Self {
        let mut rig = Self::new();
        rig.submit_charged("running", 1);
        rig.plan();
        rig.start("running");
        rig.leave(2);
        rig.submit_charged("gang", 3);
        rig.submit_charged("small", 1);
        rig
    }

    fn tell(&mut self, name: &str, code: ReasonCode, promise: Option<Promise>) {
        let wait = Wait {
            job: self.job(name).record.id,
            reason: Reason::new(code, "figures"),
            estimated_start: None,
            start_by: None,
            is_promised: false,
            promise,
        };
        let proposals = Proposals {
            waits: vec![wait],
            ..Proposals::default()
        };
        self.cluster.accept(&pool(), proposals, self.now);
        self.turn();
    }

    fn is_kept_back(&self, name: &str) -> bool {
        let job = self.job(name);
        let says_so = |reason: &Reason| reason.message().contains("kept for a job");
        job.state() == State::Pending && job.news().is_some_and(says_so)
    }
}

#[test]
fn quota_that_comes_free_is_kept_for_the_gang_that_is_ahead() {
    let mut rig = Rig::behind_a_gang();
    assert!(rig.is_kept_back("small"));
    // The quota counts the pod for a while after its job has gone.
    rig.delete(rig.workload("running"));
    rig.pass(30);
    assert!(rig.is_kept_back("small"));
    rig.leave(3);
    rig.plan();
    assert_eq!(rig.job("gang").state(), State::Assumed);
    assert_eq!(rig.job("small").state(), State::Pending);
}

#[test]
fn a_gang_keeps_no_quota_that_other_pods_will_never_leave_it() {
    let mut rig = Rig::new();
    rig.leave(2);
    rig.submit_charged("gang", 3);
    rig.submit_charged("small", 1);
    assert_eq!(rig.job("small").state(), State::Dispatched);

    let mut rig = Rig::behind_a_gang();
    rig.leave(1);
    rig.pass(2 * 60);
    assert_eq!(rig.job("small").state(), State::Dispatched);
}

#[test]
fn a_gang_that_fits_no_node_keeps_no_quota_until_the_nodes_change() {
    let mut rig = Rig::behind_a_gang();
    rig.leave(3);
    rig.tell("gang", ReasonCode::Unsatisfiable, None);
    rig.leave(2);
    assert_eq!(rig.job("small").state(), State::Dispatched);
    rig.put_node("another", false);
    rig.turn();
    assert!(rig.is_kept_back("small"));
}

#[test]
fn a_job_that_is_promised_nodes_keeps_its_quota_from_jobs_of_any_size() {
    let mut rig = Rig::new();
    rig.leave(3);
    rig.submit_charged("promised", 1);
    rig.submit_charged("larger", 3);
    assert_eq!(rig.job("larger").state(), State::Dispatched);
    let (nodes, until) = (vec!["n0".into()], None);
    rig.tell(
        "promised",
        ReasonCode::Resources,
        Some(Promise { nodes, until }),
    );
    assert!(rig.is_kept_back("larger"));
}
