//! Stands in for a controller, at a pace that no API server could keep. A pod is bound as soon as it
//! is ordered, and ends as soon as its job is running, unless its name begins with [`LASTING`].
//!
//! The real controller stays on as a standby, to check callers and try their manifests.

mod link;

use std::{collections::HashMap, sync::Arc, time::Duration};

use prost::Message;
use sluice_model::*;
use sluice_proto::internal;
use sqlx::PgPool;
use tokio::{
    sync::{mpsc, watch},
    task::JoinHandle,
    time::timeout,
};

use crate::harness::{PATIENCE, Stack};
pub(crate) use link::Link;

pub(crate) const LASTING: &str = "lasting";
pub(crate) const GPU: &str = "nvidia.com/gpu";
pub(crate) const NODE_CPUS: u64 = 64;
pub(crate) const NODE_GPUS: u64 = 8;
/// Between tries to reach a queue.
pub(crate) const RETRY: Duration = Duration::from_millis(5);
const POOL: &str = "default";

/// Counts of what the queue has committed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub(crate) placed: usize,
    pub(crate) started: usize,
    pub(crate) succeeded: usize,
}

pub(crate) struct StandIn {
    stack: Arc<Stack>,
    pods: mpsc::UnboundedSender<Vec<Report>>,
    tally: watch::Receiver<Tally>,
    task: JoinHandle<()>,
}

impl StandIn {
    pub(crate) async fn start(stack: Arc<Stack>, nodes: usize, queues: &[&str]) -> Self {
        let queue =
            |name: &&str| InventoryChange::PutQueue(QueueSpec::named((*name).into()).into());
        let inventory = (0..nodes).map(node).chain(queues.iter().map(queue));
        let link = Link::usurp(&stack, vec![POOL.into()]).await;
        let ((pods, new_pods), (counts, tally)) =
            (mpsc::unbounded_channel(), watch::channel(Tally::default()));
        let cluster = Cluster {
            link,
            database: stack.database(),
            inventory: inventory.map(|it| (&it).into()).collect(),
            workloads: HashMap::new(),
            specs: HashMap::new(),
            tally: counts,
        };
        let task = tokio::spawn(cluster.run(stack.clone(), new_pods));
        Self {
            stack,
            pods,
            tally,
            task,
        }
    }

    /// As `kubectl create` would.
    pub(crate) fn create(&self, pods: Vec<Report>) {
        self.pods.send(pods).unwrap();
    }

    pub(crate) fn tally(&self) -> Tally {
        *self.tally.borrow()
    }

    /// Fails only if nothing at all happens for a long time.
    pub(crate) async fn until(&self, what: &str, test: impl Fn(Tally) -> bool) {
        let mut tally = self.tally.clone();
        while !test(*tally.borrow_and_update()) {
            if !matches!(timeout(PATIENCE, tally.changed()).await, Ok(Ok(()))) {
                panic!("stalled waiting for {what}\n{}", self.stack.log_tails());
            }
        }
    }

    /// Lets go of the stack, so that it can stop.
    pub(crate) async fn stop(self) {
        self.task.abort();
        assert!(self.task.await.is_err_and(|error| error.is_cancelled()));
    }
}

struct Cluster {
    link: Link,
    database: PgPool,
    inventory: Vec<internal::InventoryChange>,
    /// Each with the last state that was heard of it.
    workloads: HashMap<WorkloadKey, (Report, State)>,
    /// By namespace and manifest.
    specs: HashMap<(String, String), Arc<JobSpec>>,
    tally: watch::Sender<Tally>,
}

impl Cluster {
    async fn run(mut self, stack: Arc<Stack>, mut pods: mpsc::UnboundedReceiver<Vec<Report>>) {
        loop {
            let reports = self.workloads.values().map(|(report, _)| report.into());
            self.link.send_snapshot(&self.inventory, reports.collect());
            loop {
                let reports = tokio::select! {
                    Some(pods) = pods.recv() => pods.into_iter().map(|pod| self.add(pod)).collect(),
                    response = self.link.responses.message() => match response {
                        Ok(Some(response)) => self.obey(response).await,
                        _ => break,
                    },
                };
                self.link.send_reports(reports);
            }
            self.link = Link::open(&stack, &[POOL.into()]).await;
        }
    }

    fn add(&mut self, pod: Report) -> internal::Report {
        let known = self.workloads.entry(pod.key.clone());
        (&known.or_insert((pod, State::New)).0).into()
    }

    async fn obey(&mut self, response: internal::SyncResponse) -> Vec<internal::Report> {
        let (mut reports, mut tally) = (Vec::new(), *self.tally.borrow());
        let is_news = !(response.orders.is_empty() && response.progress.is_empty());
        for creation in response.creations {
            let pod = self.pod_of(creation).await;
            reports.push(self.add(pod));
        }
        for order in response.orders {
            let mut order = Order::try_from(order).unwrap();
            let is_smooth = order.evict.is_empty() && order.attempt == Attempt::FIRST;
            assert!(is_smooth, "a job was stopped or sent back: {order:?}");
            if let Some(bind) = order.bind.pop()
                && let Some((report, _)) = self.workloads.get_mut(&order.key)
                && report.members[0].phase == Phase::Waiting
            {
                tally.placed += 1;
                report.members[0].phase = Phase::Bound(bind.node);
                reports.push((&*report).into());
            }
        }
        for progress in response.progress {
            let Progress { key, state, .. } = progress.try_into().unwrap();
            let Some((report, known)) = self.workloads.get_mut(&key) else {
                continue;
            };
            if state.is_finished() {
                assert_eq!(state, State::Succeeded, "{}", report.name);
                tally.succeeded += 1;
                self.workloads.remove(&key);
            } else if std::mem::replace(known, state) != state && state == State::Running {
                tally.started += 1;
                if !report.name.starts_with(LASTING) {
                    report.members[0].phase = Phase::Succeeded;
                    report.ending = Some(Ending::Succeeded);
                    reports.push((&*report).into());
                }
            }
        }
        if is_news {
            self.tally.send_replace(tally);
        }
        reports
    }

    /// The pod is just what the real controller's dry run said that it would be.
    async fn pod_of(&mut self, creation: internal::Creation) -> Report {
        let manifest = creation.manifest.unwrap().parts.remove(0).json;
        let key = (creation.namespace.clone(), manifest);
        if !self.specs.contains_key(&key) {
            let stored = sqlx::query_scalar("select spec from sluice.jobs where id = $1");
            let stored = stored.bind(creation.job_id).fetch_one(&self.database);
            let stored: Vec<u8> = stored.await.unwrap();
            let spec = JobSpec::try_from(internal::JobSpec::decode(&*stored).unwrap());
            self.specs.insert(key.clone(), spec.unwrap().into());
        }
        Report {
            attempt_token: creation.attempt_token.map(Into::into),
            ..pod(
                &creation.namespace,
                &creation.name,
                self.specs[&key].clone(),
            )
        }
    }
}

/// A new bare pod. No two may have one name.
pub(crate) fn pod(namespace: &str, name: &str, spec: Arc<JobSpec>) -> Report {
    let uid = format!("{name:0>36}");
    let member = Member {
        pod: PodRef {
            uid: uid.as_str().into(),
            name: name.into(),
        },
        role: spec.roles[0].id,
        phase: Phase::Waiting,
        owned: false,
        slurm: None,
    };
    Report {
        key: WorkloadKey {
            kind: WorkloadKind::Pod,
            namespace: namespace.into(),
            id: uid.into(),
        },
        name: name.into(),
        created_at: Time(jiff::Timestamp::now().as_millisecond()),
        attempt: Attempt::FIRST,
        spec,
        members: vec![member],
        suspension: Suspension::Untouched,
        declared: false,
        blocker: None,
        ending: None,
        labels: Arc::default(),
        exit_code: None,
        attempt_token: None,
        awaits_quorum: false,
        object_kind: "Pod".into(),
    }
}

pub(crate) fn spec_of(shape: PodShape) -> JobSpec {
    JobSpec {
        roles: vec![Role {
            id: shape.role_id(),
            shape: Arc::new(shape),
            count: 1,
        }],
        ..JobSpec::default()
    }
}

fn node(number: usize) -> InventoryChange {
    let name = format!("node-{number}");
    let labels = [
        ("kubernetes.io/hostname", name.clone()),
        ("topology.kubernetes.io/rack", (number / 40).to_string()),
        (
            "topology.kubernetes.io/zone",
            (number / 400 % 3).to_string(),
        ),
    ];
    InventoryChange::PutNode(Arc::new(Node {
        name: name.into(),
        pool: POOL.into(),
        labels: Labels::from_iter(labels.map(|(key, value)| (key.into(), value))),
        allocatable: Resources::from_iter([
            ("cpu", NODE_CPUS * 1000),
            ("memory", 512 << 30),
            (GPU, NODE_GPUS),
            ("pods", 110),
        ]),
        ready: true,
        ..Node::default()
    }))
}
