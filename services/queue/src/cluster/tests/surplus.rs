//! How large a matcher is told that a Slurm partition is.

use sluice_model::{Backend, Node, Resources, SlurmId, SlurmProgress};

use super::*;

const PARTITION: &str = "n0";

impl Rig {
    /// A partition of two CPUs, on which pods of the family `quick` have taken a second.
    fn on_slurm() -> Self {
        let mut rig = Self::new();
        rig.resize(2);
        for name in ["quick-1", "quick-2"] {
            rig.place_on_slurm(name);
            rig.run_on_slurm(name);
            rig.pass(1);
            rig.succeed_on_slurm(name);
        }
        rig
    }

    fn resize(&mut self, cpus: u64) {
        let node = Node {
            backend: Backend::Slurm,
            allocatable: Resources::from_iter([("cpu", cpus * 1000)]),
            ..node(PARTITION)
        };
        (self.cluster).change_inventory(InventoryChange::PutNode(Arc::new(node)));
        self.turn();
    }

    fn submit_to_slurm(&mut self, name: &str) {
        self.submit_pod(name, |spec| {
            spec.pools = vec![pool()];
            spec.similarity_keys =
                sluice_learner::similarity_keys(&sluice_learner::stem(name), None, "");
        });
    }

    fn place_on_slurm(&mut self, name: &str) {
        self.submit_to_slurm(name);
        self.start_on_slurm(name);
    }

    /// Places a job, which Slurm then does not take.
    fn pause_on_slurm(&mut self, name: &str, code: ReasonCode) {
        self.start_on_slurm(name);
        self.obey(self.workload(name), 1);
        let mut report = self.workload(name);
        report.members[0].slurm = Some(Box::new(SlurmProgress {
            reason: Some(Reason::new(code, "so Slurm says")),
            ..SlurmProgress::default()
        }));
        self.put(report);
        self.turn();
    }

    fn is_shown(&self, name: &str) -> bool {
        self.demands.contains_key(&self.job(name).record.id)
    }

    fn start_on_slurm(&mut self, name: &str) {
        let record = &self.job(name).record;
        let start = Start {
            vacates: Vec::new(),
            backfill: false,
            job: record.id,
            attempt: record.status.attempt,
            placements: vec![Placement {
                numa_nodes: Default::default(),
                role: role(1000, 1).id,
                node: PARTITION.into(),
            }],
        };
        let proposals = Proposals {
            starts: vec![start],
            ..Proposals::default()
        };
        self.cluster.accept(&pool(), proposals, self.now);
        self.turn();
        assert_eq!(self.job(name).state(), State::Assumed);
    }

    fn run_on_slurm(&mut self, name: &str) {
        self.obey(self.workload(name), 1);
        let mut report = self.workload(name);
        report.members[0].slurm = Some(Box::new(SlurmProgress {
            id: Some(SlurmId(7)),
            node: Some("real".into()),
            reason: None,
        }));
        self.put(report);
        self.turn();
        assert_eq!(self.job(name).state(), State::Running);
    }

    fn succeed_on_slurm(&mut self, name: &str) {
        let mut report = self.workload(name);
        (report.ending, report.members) = (Some(Ending::Succeeded), Vec::new());
        self.put(report);
        self.turn();
    }

    fn cpus_shown(&self) -> u64 {
        self.node.as_ref().unwrap().allocatable.get("cpu") / 1000
    }
}

#[test]
fn a_partition_grows_by_what_brief_jobs_hold_up_to_twice_its_size_or_by_32() {
    let mut rig = Rig::on_slurm();
    rig.place_on_slurm("unknown");
    assert_eq!(rig.cpus_shown(), 2);
    let shown = [3, 4, 5].map(|number| {
        rig.place_on_slurm(&format!("quick-{number}"));
        rig.cpus_shown()
    });
    assert_eq!(shown, [3, 4, 4]);
    rig.resize(0);
    assert_eq!(rig.cpus_shown(), 0);
    rig.resize(100);
    assert_eq!(rig.cpus_shown(), 103);
    (6..60).for_each(|number| rig.place_on_slurm(&format!("quick-{number}")));
    assert_eq!(rig.cpus_shown(), 132);
}

#[test]
fn any_other_job_that_waits_is_planned_on_the_true_size() {
    let mut rig = Rig::on_slurm();
    rig.place_on_slurm("quick-3");
    rig.submit_to_slurm("quick-4");
    assert_eq!(rig.cpus_shown(), 3);
    rig.submit_to_slurm("urgent");
    assert_eq!(rig.cpus_shown(), 2);
}

#[test]
fn a_job_that_outruns_its_similarity_keys_makes_no_room_any_more() {
    let mut rig = Rig::on_slurm();
    rig.place_on_slurm("quick-3");
    rig.run_on_slurm("quick-3");
    assert_eq!(rig.cpus_shown(), 3);
    rig.pass(10);
    rig.cluster.review_runtimes(rig.now);
    rig.turn();
    assert_eq!(rig.cpus_shown(), 2);
}

#[test]
fn jobs_that_slurm_keeps_refusing_keep_no_room_from_other_tenants() {
    let mut rig = Rig::on_slurm();
    rig.submit_to_slurm("next");
    for number in 0..8 {
        assert_eq!(rig.cpus_shown(), 2 + number);
        assert_eq!(rig.code("next"), None);
        let name = format!("refused-{number}");
        rig.submit_to_slurm(&name);
        rig.pause_on_slurm(&name, ReasonCode::SlurmPaused);
    }
    rig.turn();
    let next = rig.job("next").record.id;
    assert_eq!(rig.code("next"), Some(ReasonCode::PoolClosed));
    assert!(!rig.demands.contains_key(&next));

    let mut bystander = report(WorkloadKind::Pod, "bystander", 1);
    bystander.key.namespace = "other".into();
    Arc::make_mut(&mut bystander.spec).pools = vec![pool()];
    rig.put(bystander);
    rig.turn();
    assert!(rig.demands.contains_key(&rig.job("bystander").record.id));
    assert_eq!(rig.cpus_shown(), 10);

    let trial = rig.cluster.trial(vec![rig.workload("bystander")], rig.now);
    let sizes = trial.snapshots[&pool()]
        .iter()
        .filter_map(|change| match change {
            Change::Inventory(InventoryChange::PutNode(it)) if it.name.as_str() == PARTITION => {
                Some(it.allocatable.get("cpu"))
            }
            _ => None,
        });
    assert_eq!(sizes.collect::<Vec<_>>().last(), Some(&10_000));

    let barred = rig
        .cluster
        .trial(vec![rig.workload("next")], rig.now)
        .entrants
        .remove(0);
    assert!(barred.pools.is_empty());
    assert_eq!(barred.obstacle.unwrap().code, ReasonCode::PoolClosed);

    // The refusal may be of those eight alone, so the newest job is tried, and the next if Slurm takes it.
    rig.submit_to_slurm("newest");
    let newest = rig.job("newest").record.id;
    rig.pass(15);
    assert!(rig.demands.contains_key(&newest) && !rig.demands.contains_key(&next));
    rig.place_on_slurm("newest");
    rig.run_on_slurm("newest");
    rig.turn();
    assert!(rig.demands.contains_key(&next));

    rig.submit_to_slurm("last");
    for number in 0..4 {
        assert!(!rig.is_shown("last"));
        rig.run_on_slurm(&format!("refused-{number}"));
        rig.turn();
    }
    assert!(rig.is_shown("last"));
    assert_eq!(rig.cpus_shown(), 6);
}

#[test]
fn at_a_limit_on_submissions_only_a_job_of_higher_priority_passes_those_that_wait() {
    let mut rig = Rig::on_slurm();
    for name in (0..8).map(|number| format!("over-{number}")) {
        rig.submit_to_slurm(&name);
        rig.pause_on_slurm(&name, ReasonCode::SlurmFull);
    }
    assert_eq!(rig.cpus_shown(), 10);
    rig.submit_to_slurm("newest");
    rig.submit_pod("urgent", |spec| {
        (spec.pools, spec.priority) = (vec![pool()], 1)
    });
    rig.pass(60);
    assert_eq!(rig.code("newest"), Some(ReasonCode::PoolClosed));
    assert!(rig.is_shown("urgent") && !rig.is_shown("newest"));
}

#[test]
fn a_job_with_a_short_time_limit_is_brief_before_any_like_it_has_run() {
    let mut rig = Rig::on_slurm();
    rig.submit_pod("limited", |spec| {
        spec.pools = vec![pool()];
        spec.lifetime = sluice_model::Lifetime::Limited(std::time::Duration::from_secs(10));
    });
    rig.start_on_slurm("limited");
    assert_eq!(rig.cpus_shown(), 3);
}
