//! Stands in for a controller: each pod that is placed ends at once, and another takes its place.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use sluice_model::*;
use sluice_proto::internal;
use tokio::task::JoinHandle;

use super::POOLS;
use crate::{
    harness::Stack,
    stand_in::{self, Link},
};

/// Jobs in each pool at any time.
pub(super) const WAITING: u64 = 4;
pub(super) const PODS_PER_NODE: usize = 20;
/// Topology keys, and how many nodes share a value.
const LEVELS: [(&str, usize); 3] = [("zone", 250), ("rack", 25), ("host", 1)];

type Decisions = [u64; POOLS];

pub(super) struct Feed {
    decisions: Arc<Mutex<Decisions>>,
    task: JoinHandle<()>,
}

impl Feed {
    pub(super) async fn start(stack: &Stack, nodes: usize) -> Self {
        let mut cluster = Cluster {
            link: Link::usurp(stack, (0..POOLS).map(pool_name).collect()).await,
            specs: (0..POOLS).map(spec).collect(),
            waiting: HashMap::new(),
            made: 0,
        };
        let inventory = (0..POOLS).flat_map(|pool| inventory(pool, nodes));
        let inventory: Vec<_> = inventory.map(|it| (&it).into()).collect();
        let pools = (0..WAITING).flat_map(|_| 0..POOLS);
        let reports = pools.map(|pool| cluster.create(pool)).collect();
        cluster.link.send_snapshot(&inventory, reports);
        let decisions = Arc::<Mutex<_>>::default();
        let task = tokio::spawn(cluster.obey(decisions.clone()));
        Self { decisions, task }
    }

    /// How many pods each pool has been ordered to bind.
    pub(super) fn decisions(&self) -> Decisions {
        assert!(!self.task.is_finished(), "the queue ended the stream");
        *self.decisions.lock().unwrap()
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Cluster {
    link: Link,
    /// By pool.
    specs: Vec<Arc<JobSpec>>,
    waiting: HashMap<WorkloadKey, (usize, Report)>,
    made: u64,
}

impl Cluster {
    fn create(&mut self, pool: usize) -> internal::Report {
        self.made += 1;
        let (name, spec) = (format!("job-{}", self.made), self.specs[pool].clone());
        let report = stand_in::pod("bench", &name, spec);
        let sent = (&report).into();
        self.waiting.insert(report.key.clone(), (pool, report));
        sent
    }

    async fn obey(mut self, of: Arc<Mutex<Decisions>>) {
        while let Some(response) = self.link.responses.message().await.unwrap() {
            let mut reports = Vec::new();
            for order in response.orders.into_iter().filter(|it| !it.bind.is_empty()) {
                let order = Order::try_from(order).unwrap();
                if let Some((pool, mut report)) = self.waiting.remove(&order.key) {
                    of.lock().unwrap()[pool] += 1;
                    report.members[0].phase = Phase::Succeeded;
                    report.ending = Some(Ending::Succeeded);
                    reports.extend([(&report).into(), self.create(pool)]);
                }
            }
            self.link.send_reports(reports);
        }
    }
}

fn pool_name(pool: usize) -> String {
    format!("pool-{pool}")
}

fn web() -> PodShape {
    PodShape {
        request: Resources::from_iter([("cpu", 1000), ("pods", 1)]),
        labels: Labels::from_iter([("app".into(), "web".into())]),
        ..PodShape::default()
    }
}

fn spec(pool: usize) -> Arc<JobSpec> {
    let spread = |(key, _): (&str, _)| Spread {
        topology_key: key.into(),
        max_skew: 1000,
        min_domains: 1,
        selector: Some(LabelSelector(vec![Requirement::equals("app", "web")])),
        honor_node_affinity: true,
        honor_taints: false,
    };
    let shape = PodShape {
        spread: LEVELS.map(spread).into(),
        ..web()
    };
    Arc::new(JobSpec {
        pools: vec![pool_name(pool).into()],
        ..stand_in::spec_of(shape)
    })
}

fn inventory(pool: usize, nodes: usize) -> Vec<InventoryChange> {
    let (mut changes, shape) = (Vec::new(), Arc::new(web()));
    for number in 0..nodes {
        let name = format!("node-{pool}-{number}");
        let label = |(key, size): (&str, usize)| (key.into(), (number / size).to_string());
        changes.push(InventoryChange::PutNode(Arc::new(Node {
            name: name.as_str().into(),
            pool: pool_name(pool).into(),
            labels: LEVELS.map(label).into_iter().collect(),
            allocatable: Resources::from_iter([("cpu", 64_000), ("pods", 110)]),
            ready: true,
            ..Node::default()
        })));
        changes.extend((0..PODS_PER_NODE).map(|pod| {
            InventoryChange::PutUnmanagedPod(UnmanagedPod {
                queue: None,
                uid: format!("{name}-{pod}").into(),
                namespace: "bench".into(),
                node: name.as_str().into(),
                shape: shape.clone(),
                terminating: false,
                numa_nodes: NumaSet::default(),
                placeholder: false,
            })
        }));
    }
    changes
}
