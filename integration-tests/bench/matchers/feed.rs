//! Stands in for a controller: each pod that is placed ends at once, and another takes its place.

use std::{
    collections::HashMap,
    fs,
    sync::{Arc, Mutex},
};

use futures::channel::mpsc::{UnboundedSender, unbounded};
use sluice_model::*;
use sluice_proto::v1::{self, pools_client::PoolsClient};
use tokio::task::JoinHandle;
use tonic::{
    Streaming,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

use super::POOLS;
use crate::harness::Stack;

/// Jobs in each pool at any time.
pub(super) const WAITING: u64 = 4;
pub(super) const PODS_PER_NODE: usize = 20;
/// Topology keys, and how many nodes share a value.
const LEVELS: [(&str, usize); 3] = [("zone", 250), ("rack", 25), ("host", 1)];
const CHANGES_PER_MESSAGE: usize = 2000;

type Decisions = [u64; POOLS];

pub(super) struct Feed {
    decisions: Arc<Mutex<Decisions>>,
    task: JoinHandle<()>,
}

impl Feed {
    /// Waits until the real controller's lease has run out.
    pub(super) async fn start(stack: &Stack, nodes: usize) -> Self {
        let lease = stack.eventually("the cluster's lease", async || open(stack).await);
        let (requests, responses) = lease.await;
        let mut cluster = Cluster {
            requests,
            sequence: 0,
            specs: (0..POOLS).map(spec).collect(),
            waiting: HashMap::new(),
            made: 0,
        };
        let inventory: Vec<_> = (0..POOLS).flat_map(|pool| inventory(pool, nodes)).collect();
        for changes in inventory.chunks(CHANGES_PER_MESSAGE) {
            cluster.send(v1::SyncRequest {
                inventory: changes.iter().map(Into::into).collect(),
                ..Default::default()
            });
        }
        let pools = (0..WAITING).flat_map(|_| 0..POOLS);
        let reports = pools.map(|pool| cluster.create(pool)).collect();
        cluster.send(v1::SyncRequest {
            reports,
            synced: true,
            ..Default::default()
        });
        let decisions = Arc::<Mutex<_>>::default();
        let task = tokio::spawn(cluster.obey(responses, decisions.clone()));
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
    requests: UnboundedSender<v1::SyncRequest>,
    sequence: u64,
    /// By pool.
    specs: Vec<Arc<JobSpec>>,
    waiting: HashMap<WorkloadKey, (usize, Report)>,
    made: u64,
}

impl Cluster {
    fn send(&mut self, mut request: v1::SyncRequest) {
        self.sequence += 1;
        request.sequence = self.sequence;
        self.requests.unbounded_send(request).unwrap();
    }

    fn create(&mut self, pool: usize) -> v1::Report {
        self.made += 1;
        let (name, spec) = (format!("job-{}", self.made), self.specs[pool].clone());
        let member = Member {
            pod: PodRef {
                uid: name.as_str().into(),
                name: name.as_str().into(),
            },
            role: spec.roles[0].id,
            phase: Phase::Waiting,
            owned: false,
            slurm: None,
        };
        let report = Report {
            key: WorkloadKey {
                kind: WorkloadKind::Pod,
                namespace: "bench".into(),
                id: name.as_str().into(),
            },
            name: name.into(),
            created_at: Time(jiff::Timestamp::now().as_millisecond()),
            attempt: Attempt::FIRST,
            spec,
            members: vec![member],
            run: Run::Untouched,
            declared: false,
            blocker: None,
            ending: None,
            labels: Arc::default(),
            exit_code: None,
            ticket: None,
            awaits_quorum: false,
        };
        let sent = (&report).into();
        self.waiting.insert(report.key.clone(), (pool, report));
        sent
    }

    async fn obey(mut self, mut responses: Streaming<v1::SyncResponse>, of: Arc<Mutex<Decisions>>) {
        while let Some(response) = responses.message().await.unwrap() {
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
            if !reports.is_empty() {
                self.send(v1::SyncRequest {
                    reports,
                    ..Default::default()
                });
            }
        }
    }
}

async fn open(
    stack: &Stack,
) -> Option<(
    UnboundedSender<v1::SyncRequest>,
    Streaming<v1::SyncResponse>,
)> {
    let (requests, outbound) = unbounded();
    let hello = v1::Hello {
        cluster: "home".into(),
        pools: (0..POOLS).map(pool_name).collect(),
        instance: "bench".into(),
        ..Default::default()
    };
    let first = v1::SyncRequest {
        hello: Some(hello),
        ..Default::default()
    };
    requests.unbounded_send(first).unwrap();
    let responses = PoolsClient::new(dial(stack)).sync(outbound).await;
    let mut responses = responses.ok()?.into_inner();
    responses.message().await.ok()??;
    Some((requests, responses))
}

fn dial(stack: &Stack) -> Channel {
    let private = |file| fs::read(stack.dir().join("private").join(file)).unwrap();
    let identity = Identity::from_pem(private("controller.crt"), private("controller.key"));
    let ca = Certificate::from_pem(fs::read(stack.var("SLUICE_CA")).unwrap());
    let tls = ClientTlsConfig::new().ca_certificate(ca).identity(identity);
    let endpoint = Endpoint::from_shared(format!("https://{}", stack.var("SLUICE_ADDR")));
    endpoint.unwrap().tls_config(tls).unwrap().connect_lazy()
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
        roles: vec![Role {
            id: shape.role_id(),
            shape: Arc::new(shape),
            count: 1,
        }],
        ..JobSpec::default()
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
            InventoryChange::PutResident(Resident {
                uid: format!("{name}-{pod}").into(),
                namespace: "bench".into(),
                node: name.as_str().into(),
                shape: shape.clone(),
                terminating: false,
                cells: CellSet::default(),
                placeholder: false,
            })
        }));
    }
    changes
}
