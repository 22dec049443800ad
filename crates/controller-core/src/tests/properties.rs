//! Whatever happens in whatever order, the queue ends up knowing the truth and nothing is leaked.

use std::{collections::BTreeMap, time::Duration};

use proptest::{prelude::*, test_runner::RngSeed};
use sluice_model::{Phase, Report, WorkloadKey};

use super::endings::assert_forgotten;
use crate::{
    reporter::BatchNumber,
    testing::{Cluster, Manifest, job, pod},
};

#[derive(Clone, Debug)]
enum Step {
    Create { slot: u8, job: Option<u8> },
    Group(u8),
    Bind(u8),
    Finish(u8),
    Terminate(u8),
    Delete(u8),
    PutJob { slot: u8, pods: u32, released: bool },
    DeleteJob(u8),
    Wait,
    Flush,
    Commit,
    Reconnect,
}

fn step() -> impl Strategy<Value = Step> {
    let (pods, jobs) = (|| 0..4u8, || 0..2u8);
    prop_oneof![
        3 => (pods(), prop::option::of(jobs())).prop_map(|(slot, job)| Step::Create { slot, job }),
        1 => pods().prop_map(Step::Group),
        2 => pods().prop_map(Step::Bind),
        1 => pods().prop_map(Step::Finish),
        1 => pods().prop_map(Step::Terminate),
        2 => pods().prop_map(Step::Delete),
        2 => (jobs(), 0..3u32, any::<bool>())
            .prop_map(|(slot, pods, released)| Step::PutJob { slot, pods, released }),
        1 => jobs().prop_map(Step::DeleteJob),
        1 => Just(Step::Wait),
        3 => Just(Step::Flush),
        2 => Just(Step::Commit),
        1 => Just(Step::Reconnect),
    ]
}

struct World {
    cluster: Cluster,
    pods: BTreeMap<u8, Manifest>,
    jobs: BTreeMap<u8, Manifest>,
    /// Makes UIDs, which are never reused.
    pods_made: u32,
    jobs_deleted: [u32; 2],
    in_transit: Vec<Report>,
    last_batch: Option<BatchNumber>,
    /// The queue's durable knowledge.
    committed: BTreeMap<WorkloadKey, Report>,
}

impl World {
    fn job_name(&self, slot: u8) -> String {
        format!("job-{slot}-{}", self.jobs_deleted[usize::from(slot)])
    }

    fn edit(&mut self, slot: u8, change: impl FnOnce(Manifest) -> Manifest) {
        if let Some(manifest) = self.pods.remove(&slot).map(change) {
            self.cluster.put_pod(manifest.clone());
            self.pods.insert(slot, manifest);
        }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Create { slot, job } => {
                self.take(Step::Delete(slot));
                self.pods_made += 1;
                let owner = job.map(|slot| self.job_name(slot));
                self.pods
                    .insert(slot, pod(&format!("pod-{}", self.pods_made)));
                self.edit(slot, |pod| {
                    owner.iter().fold(pod, |p, job| p.owned_by("Job", job))
                });
            }
            Step::Group(slot) => self.edit(slot, |p| p.key("group", "g").key("group-size", "2")),
            Step::Bind(slot) => self.edit(slot, |pod| pod.on("n")),
            Step::Finish(slot) => self.edit(slot, |pod| pod.with("/status/phase", "Succeeded")),
            Step::Terminate(slot) => self.edit(slot, Manifest::deleting),
            Step::Delete(slot) => {
                let pod = self.pods.remove(&slot);
                pod.into_iter().for_each(|pod| self.cluster.delete_pod(pod));
            }
            Step::PutJob {
                slot,
                pods,
                released,
            } => {
                let known = self.jobs.remove(&slot);
                let job = (known.unwrap_or_else(|| job(&self.job_name(slot), 2)))
                    .with("/spec/parallelism", pods)
                    .marked(if released { "released" } else { "queue" });
                self.cluster.put_job(job.clone());
                self.jobs.insert(slot, job);
            }
            Step::DeleteJob(slot) => {
                let job = self.jobs.remove(&slot);
                job.into_iter().for_each(|job| self.cluster.delete_job(job));
                self.jobs_deleted[usize::from(slot)] += 1;
            }
            Step::Wait => self.cluster.wait(Duration::from_secs(5)),
            Step::Flush => {
                let batch = self.cluster.flush();
                self.in_transit
                    .extend([batch.together, batch.reports].concat());
                self.last_batch = self.last_batch.max(Some(batch.number));
            }
            Step::Commit => {
                let reports = self.in_transit.drain(..);
                self.committed
                    .extend(reports.map(|report| (report.key.clone(), report)));
                self.cluster
                    .cache
                    .commit(self.last_batch.unwrap_or_default(), self.cluster.now);
            }
            Step::Reconnect => {
                (self.in_transit, self.last_batch) = (Vec::new(), None);
                self.cluster.cache.close_stream();
                self.cluster.cache.open_stream(self.cluster.now);
            }
        }
    }

    /// Each open workload's slots and live pods, once all has been said.
    fn known(&mut self) -> Vec<(WorkloadKey, u32, Vec<String>)> {
        for step in [Step::Wait, Step::Flush, Step::Commit] {
            self.take(step);
        }
        let outline = |report: &Report| {
            let live = report
                .members
                .iter()
                .filter(|m| m.phase != Phase::Succeeded);
            let live: Vec<_> = live
                .map(|m| format!("{} {:?}", m.pod.name, m.phase))
                .collect();
            let open = report.ending.is_none() || !live.is_empty();
            open.then(|| (report.key.clone(), report.spec.pods(), live))
        };
        self.committed.values().filter_map(outline).collect()
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn changes_add_up_to_a_snapshot_and_leave_nothing_behind(
        steps in prop::collection::vec(step(), 0..50),
    ) {
        let mut world = World {
            cluster: Cluster::default(),
            pods: BTreeMap::new(),
            jobs: BTreeMap::new(),
            pods_made: 0,
            jobs_deleted: [0; 2],
            in_transit: Vec::new(),
            last_batch: None,
            committed: BTreeMap::new(),
        };
        steps.into_iter().for_each(|step| world.take(step));
        let from_changes = world.known();
        world.committed.clear();
        world.take(Step::Reconnect);
        prop_assert_eq!(from_changes, world.known());

        for step in (0..2).map(Step::DeleteJob).chain((0..4).map(Step::Delete)) {
            world.take(step);
        }
        prop_assert_eq!(world.known(), []);
        assert_forgotten(&world.cluster);
    }
}
