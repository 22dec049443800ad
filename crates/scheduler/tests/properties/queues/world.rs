//! A pool of one-CPU slots that obeys every plan, and checks it against the queues' terms.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use sluice_model::*;
use sluice_scheduler::{Backfill, Scheduler, Settings};

const NODES: [&str; 3] = ["fast", "m", "n"];
const CPUS: u32 = 4;
const TICK: u32 = 10;
const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug)]
pub(super) struct Tenant {
    /// An earlier position.
    pub(super) parent: Option<usize>,
    pub(super) weight: u32,
    /// Only leaves state one.
    pub(super) guaranteed: u32,
    pub(super) limit: Option<u32>,
    /// On the node `fast`.
    pub(super) fast_limit: Option<u32>,
}

#[derive(Clone, Debug)]
pub(super) struct Work {
    pub(super) queue: usize,
    pub(super) priority: i32,
    pub(super) minimum: u32,
    pub(super) extra: u32,
    /// In ticks. Absent for work that never ends.
    pub(super) runtime: Option<u32>,
    pub(super) is_limited: bool,
    pub(super) tricks: Tricks,
}

/// What a tenant can write to keep its room.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tricks {
    pub(super) is_protected: bool,
    /// A disruption budget lets none of its pods go.
    pub(super) is_budgeted: bool,
    /// Its pods take the whole of a grace period of a day.
    pub(super) is_slow: bool,
    pub(super) never_preempts: bool,
}

pub(super) struct Job {
    pub(super) work: Work,
    pub(super) demand: Demand,
    /// When its leaving pods will be killed, if that is sooner than in a day.
    killed_at: Option<Time>,
}

pub(super) struct World {
    scheduler: Scheduler,
    tree: Vec<Tenant>,
    pub(super) jobs: BTreeMap<JobId, Job>,
    submitted: i64,
    now: Time,
}

fn name(queue: usize) -> QueueName {
    format!("q{queue}").into()
}

fn cpus(cpus: Option<u32>) -> Amounts {
    cpus.map(|n| ("cpu".into(), u64::from(n) * 1000))
        .into_iter()
        .collect()
}

fn seconds(ticks: u32) -> Duration {
    Duration::from_secs((ticks * TICK).into())
}

impl World {
    pub(super) fn new(backfill: Backfill, tree: &[Tenant]) -> Self {
        let mut scheduler = Scheduler::new(Settings {
            backfill,
            default_estimate: seconds(2),
            ..Settings::default()
        });
        for (at, tenant) in tree.iter().enumerate().rev() {
            let guaranteed = cpus(Some(tenant.guaranteed).filter(|&n| n > 0));
            let quotas = [
                (
                    Scope::Everywhere,
                    Quota {
                        guaranteed,
                        limit: cpus(tenant.limit),
                    },
                ),
                (
                    "name=fast".into(),
                    Quota {
                        guaranteed: cpus(None),
                        limit: cpus(tenant.fast_limit),
                    },
                ),
            ];
            scheduler.apply(Change::Inventory(InventoryChange::PutQueue(Arc::new(
                QueueSpec {
                    parent: tenant.parent.map(name),
                    weight: tenant.weight,
                    quotas: quotas.into(),
                    ..QueueSpec::named(name(at))
                },
            ))));
        }
        for node in NODES {
            scheduler.apply(Change::Inventory(InventoryChange::PutNode(Arc::new(
                Node {
                    name: node.into(),
                    labels: [("name".into(), node.into())].into(),
                    allocatable: cpus(Some(CPUS)).into_iter().collect(),
                    ready: true,
                    ..Node::default()
                },
            ))));
        }
        scheduler.apply(Change::Inventory(InventoryChange::PutBudget(Budget {
            namespace: "budgeted".into(),
            name: "all".into(),
            selector: LabelSelector(Vec::new()),
            allowed: 0,
        })));
        Self {
            scheduler,
            tree: tree.to_vec(),
            jobs: BTreeMap::new(),
            submitted: 0,
            now: Time(0),
        }
    }

    pub(super) fn submit(&mut self, work: &Work) -> JobId {
        self.submitted += 1;
        let id = JobId(self.submitted);
        let shape = Arc::new(PodShape {
            request: cpus(Some(1)).into_iter().collect(),
            ..PodShape::default()
        });
        let limit = work.runtime.filter(|_| work.is_limited).map(seconds);
        let spec = JobSpec {
            queue: name(work.queue),
            priority: work.priority,
            roles: vec![Role {
                id: RoleId(0),
                shape,
                count: work.minimum + work.extra,
            }],
            minimum: work.minimum,
            lifetime: limit.map_or(Lifetime::Open, Lifetime::Limited),
            grace: DAY * u32::from(work.tricks.is_slow),
            preemption: PreemptionPolicy {
                divisible: true,
                protected: work.tricks.is_protected,
                never_preempts: work.tricks.never_preempts,
                ..PreemptionPolicy::default()
            },
            ..JobSpec::default()
        };
        let demand = Demand {
            displaced: false,
            retry: None,
            id,
            attempt: Attempt::FIRST,
            namespace: if work.tricks.is_budgeted {
                "budgeted"
            } else {
                "default"
            }
            .into(),
            submitted_at: self.now,
            spec: Arc::new(spec),
            held: Vec::new(),
            leaving: Vec::new(),
            started_at: None,
            wanted: Vec::new(),
            minimum: 0,
            more_behind: false,
            admitted: false,
        };
        self.jobs.insert(
            id,
            Job {
                work: work.clone(),
                killed_at: None,
                demand,
            },
        );
        self.put(id);
        id
    }

    fn put(&mut self, id: JobId) {
        let Job { work, demand, .. } = self.jobs.get_mut(&id).unwrap();
        let more = work.minimum + work.extra - demand.held.len() as u32;
        demand.wanted = Vec::from_iter(demand.leaving.is_empty().then_some((RoleId(0), more)));
        demand.minimum = if demand.held.is_empty() {
            work.minimum
        } else {
            1
        };
        demand.started_at = demand.started_at.filter(|_| !demand.held.is_empty());
        self.scheduler.apply(Change::PutJob(demand.clone()));
    }

    /// The job's own user deletes its pods.
    pub(super) fn stop(&mut self, id: JobId) {
        let demand = &mut self.jobs.get_mut(&id).unwrap().demand;
        demand.leaving.clone_from(&demand.held);
        self.put(id);
    }

    /// Victims leave, work ends, and a plan is obeyed. Says whether anything was proposed.
    pub(super) fn tick(&mut self) -> bool {
        self.now = self.now + seconds(1);
        for id in Vec::from_iter(self.jobs.keys().copied()) {
            let Job {
                work,
                demand,
                killed_at,
            } = self.jobs.get_mut(&id).unwrap();
            let end = demand
                .started_at
                .zip(work.runtime)
                .map(|(at, run)| at + seconds(run));
            if end.is_some_and(|end| end <= self.now) {
                self.jobs.remove(&id);
                self.scheduler.apply(Change::RemoveJob(id));
            } else if !demand.leaving.is_empty()
                && (killed_at.take_if(|at| *at <= self.now).is_some() || !work.tricks.is_slow)
            {
                for slot in std::mem::take(&mut demand.leaving) {
                    let at = demand.held.iter().position(|held| *held == slot).unwrap();
                    demand.held.remove(at);
                }
                self.put(id);
            }
        }
        // The second plan sees victims that have yet to leave.
        self.plan() | self.plan()
    }

    fn plan(&mut self) -> bool {
        let plan = self.scheduler.plan(self.now);
        self.scheduler.explain(self.now);
        for start in &plan.starts {
            let demand = &mut self.jobs.get_mut(&start.job).unwrap().demand;
            assert!(start.placements.len() >= demand.minimum as usize);
            demand.held.extend_from_slice(&start.placements);
            demand.started_at.get_or_insert(self.now);
            self.put(start.job);
        }
        self.check_limits();
        for preemption in &plan.preemptions {
            preemption
                .victims
                .iter()
                .for_each(|victim| self.evict(victim, preemption.job));
            let victims = preemption.victims.iter().map(|victim| &victim.job);
            for id in victims.chain(&preemption.hurried) {
                let killed_at = &mut self.jobs.get_mut(id).unwrap().killed_at;
                let cut = preemption.most_grace.map(|grace| self.now + grace);
                *killed_at = cut.into_iter().chain(*killed_at).min();
            }
        }
        !(plan.starts.is_empty() && plan.preemptions.is_empty())
    }

    fn evict(&mut self, victim: &Victim, preemptor: JobId) {
        let (ours, theirs) = (&self.jobs[&preemptor].work, &self.jobs[&victim.job].work);
        let losers = self
            .path(theirs.queue)
            .filter(|&q| self.path(ours.queue).all(|o| o != q));
        for queue in losers {
            assert!(
                self.used(queue, |_| true) > self.guarantee(queue),
                "q{queue} was not borrowing"
            );
        }
        let mut gainers = self
            .path(ours.queue)
            .filter(|&q| self.path(theirs.queue).all(|o| o != q));
        assert!(ours.priority > theirs.priority || gainers.any(|q| self.guarantee(q) > 0));
        drop(gainers);
        let Job { work, demand, .. } = self.jobs.get_mut(&victim.job).unwrap();
        assert!(demand.leaving.len() < demand.held.len(), "evicted twice");
        if victim.slots.is_empty() {
            demand.leaving.clone_from(&demand.held);
        } else {
            demand.leaving.extend_from_slice(&victim.slots);
            assert!(demand.held.len() - demand.leaving.len() >= work.minimum as usize);
        }
        self.put(victim.job);
    }

    fn check_limits(&self) {
        for (queue, tenant) in self.tree.iter().enumerate() {
            assert!(
                self.used(queue, |_| true) <= tenant.limit.unwrap_or(u32::MAX),
                "q{queue}"
            );
            let fast = self.used(queue, |slot| slot.node.as_str() == "fast");
            assert!(fast <= tenant.fast_limit.unwrap_or(u32::MAX), "q{queue}");
        }
        for node in NODES {
            let slots = self.jobs.values().flat_map(|job| &job.demand.held);
            assert!(slots.filter(|slot| slot.node.as_str() == node).count() <= CPUS as usize);
        }
    }

    fn path(&self, queue: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(queue), |&queue| self.tree[queue].parent)
    }

    pub(super) fn used(&self, queue: usize, counts: impl Fn(&&Placement) -> bool) -> u32 {
        let jobs = self
            .jobs
            .values()
            .filter(|job| self.path(job.work.queue).any(|q| q == queue));
        jobs.flat_map(|job| &job.demand.held).filter(counts).count() as u32
    }

    pub(super) fn guarantee(&self, queue: usize) -> u32 {
        let beneath = (0..self.tree.len()).filter(|&leaf| self.path(leaf).any(|q| q == queue));
        beneath.map(|leaf| self.tree[leaf].guaranteed).sum()
    }

    /// The largest gang that the queue could ever start.
    pub(super) fn most(&self, queue: usize) -> u32 {
        let limits = self.path(queue).flat_map(|queue| {
            let tenant = &self.tree[queue];
            [tenant.limit, tenant.fast_limit.map(|fast| fast + 2 * CPUS)]
        });
        limits.flatten().fold(3 * CPUS, u32::min)
    }
}
