//! Seeded streams of jobs on nodes with NUMA nodes, through changes of matcher.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::*;

const NODES: [(&str, u8); 3] = [("a", 2), ("b", 4), ("c", 3)];
const JOBS: i64 = 40;

struct Churn {
    pool: Pool,
    backfill: Backfill,
    jobs: BTreeMap<i64, Demand>,
    /// The earliest start that each job has been promised.
    promised: BTreeMap<i64, Time>,
}

fn empty(backfill: Backfill) -> Pool {
    Pool::under(
        backfill,
        NODES.map(|(name, numa_nodes)| divided(name, numa_nodes)),
    )
}

fn random_job(seed: u64, id: i64, priorities: u64) -> JobSpec {
    let below = |salt: u8, end: u64| xxh3_64_with_seed(&[salt, id as u8], seed) % end;
    let shape = |salt| match below(salt, 3) {
        0 => bound(1 + below(salt + 1, 8), true),
        1 => bound(1 + below(salt + 1, 4), false),
        _ => pod(1 + below(salt + 1, 5)),
    };
    let mut roles = vec![(shape(0), 1 + below(2, 2) as u32)];
    roles.extend(Some((shape(3), 1)).filter(|role| below(5, 4) == 0 && role.0 != shape(0)));
    JobSpec {
        lifetime: Lifetime::Limited(Duration::from_secs(1 + below(6, 20))),
        priority: below(7, priorities) as i32,
        ..gang(roles)
    }
}

impl Churn {
    fn change_matcher(&mut self) {
        let old = std::mem::replace(&mut self.pool, empty(self.backfill));
        for (id, demand) in &self.jobs {
            self.pool.scheduler.apply(Change::PutJob(demand.clone()));
            if let Some(wait) = old.waits.get(id).filter(|_| demand.held.is_empty())
                && let Some((start, promise)) = wait.estimated_start.zip(wait.promise.clone())
            {
                (self.pool.scheduler).apply(Change::KeepPromise(demand.id, start, promise.nodes));
            }
        }
    }

    fn end_due_jobs(&mut self) {
        self.jobs.retain(|&id, job| {
            let Lifetime::Limited(limit) = job.spec.lifetime else {
                unreachable!()
            };
            let is_due = job.started_at.is_some_and(|at| at + limit <= self.pool.now);
            let goes = is_due || !job.leaving.is_empty();
            if goes {
                self.pool.end(id);
            }
            !goes
        });
    }

    fn plan(&mut self, keeps_promises: bool) {
        for id in self.pool.plan() {
            let (job, now) = (self.jobs.get_mut(&id).unwrap(), self.pool.now);
            (job.held, job.started_at) = (self.pool.slots[&id].clone(), Some(now));
            job.wanted.clear();
            let promised = self.promised.get(&id).filter(|_| keeps_promises);
            assert!(promised.is_none_or(|&by| now <= by), "job {id} is late");
        }
        for victim in self.pool.preemptions.iter().flat_map(|it| &it.victims) {
            let job = self.jobs.get_mut(&victim.job.0).unwrap();
            job.leaving = job.held.clone();
        }
        for (&id, wait) in &self.pool.waits {
            if let Some(start) = wait.estimated_start.filter(|_| wait.promise.is_some()) {
                let by = self.promised.entry(id).or_insert(start);
                *by = start.min(*by);
            }
        }
    }

    fn check(&self, node: &str, numa_nodes: u8) {
        let (mut whole, mut shared, mut used) = (0, BTreeMap::<u8, u64>::new(), 0);
        for job in self.jobs.values() {
            for slot in job.held.iter().filter(|slot| slot.node.as_str() == node) {
                let shape = &job.spec.role(slot.role).unwrap().shape;
                let cpus = shape.request.get("cpu") / 1000;
                let count = u64::from(slot.numa_nodes.0.count_ones());
                assert_eq!(slot.numa_nodes.0 >> numa_nodes, 0);
                match shape.numa.as_ref().map(|ask| ask.exclusive) {
                    Some(true) => {
                        assert_eq!((count, whole & slot.numa_nodes.0), (cpus.div_ceil(4), 0));
                        whole |= slot.numa_nodes.0;
                        used += 4 * count;
                    }
                    is_bound => {
                        assert_eq!(count, u64::from(is_bound.is_some()));
                        (slot.numa_nodes.iter())
                            .for_each(|at| *shared.entry(at).or_default() += cpus);
                        used += cpus;
                    }
                }
            }
        }
        assert!(used <= 4 * u64::from(numa_nodes));
        assert!((shared.iter()).all(|(numa_node, &cpus)| cpus <= 4 && whole >> numa_node & 1 == 0));
    }
}

fn churn(seed: u64, backfill: Backfill, priorities: u64) {
    println!("seed {seed} under {backfill:?}");
    let mut churn = Churn {
        pool: empty(backfill),
        backfill,
        jobs: BTreeMap::new(),
        promised: BTreeMap::new(),
    };
    for second in 0..JOBS * 21 {
        if second % 7 == 6 {
            churn.change_matcher();
        }
        churn.pool.at(second);
        churn.end_due_jobs();
        if second < JOBS {
            let demand = (churn.pool).demand(second, random_job(seed, second, priorities));
            churn.pool.scheduler.apply(Change::PutJob(demand.clone()));
            churn.jobs.insert(second, demand);
        }
        churn.plan(priorities == 1);
        NODES
            .iter()
            .for_each(|&(node, numa_nodes)| churn.check(node, numa_nodes));
        if churn.jobs.is_empty() {
            return;
        }
    }
    panic!("jobs {:?} never ran", churn.jobs.keys());
}

#[test]
fn no_numa_node_is_given_twice_and_no_promise_is_broken() {
    for seed in 0..12 {
        for backfill in [Backfill::Fcfs, Backfill::EasySjbf, Backfill::SmallFirst] {
            churn(seed, backfill, 1);
        }
    }
}

#[test]
fn no_numa_node_is_given_twice_under_preemption() {
    for seed in 0..12 {
        for backfill in [Backfill::EasySjbf, Backfill::Conservative] {
            churn(seed, backfill, 3);
        }
    }
}
