//! Scenarios, told through the public calls. Times are seconds, and CPUs are whole.

mod backfill;
mod churn;
mod displaced;
mod handover;
mod learning;
mod min_resources;
mod moves;
mod neighbours;
mod node_reservations;
mod numa_nodes;
mod placeholder_owners;
mod placement;
mod preemption;
mod preferences;
mod promises;
mod quotas;
mod reasons;
mod reclaiming;
mod rules;
mod shares;
mod stalls;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use sluice_model::*;

use crate::{Backfill, Policy, Scheduler, Settings};

const GPU: &str = "nvidia.com/gpu";

fn labels(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|&(k, v)| (k.into(), v.into())).collect()
}

fn selector(key: &str, value: &str) -> LabelSelector {
    LabelSelector(vec![Requirement::equals(key, value)])
}

fn on(key: &str, value: &str) -> NodeSelectorTerm {
    NodeSelectorTerm {
        labels: selector(key, value),
        name: Vec::new(),
    }
}

fn node(name: &str, cpus: u64, more: &[(&str, &str)]) -> Node {
    Node {
        name: name.into(),
        labels: labels(&[&[("host", name)], more].concat()),
        allocatable: Resources::from_iter([("cpu", cpus * 1000), ("pods", 110)]),
        ready: true,
        ..Node::default()
    }
}

fn pod(cpus: u64) -> PodShape {
    PodShape {
        request: Resources::from_iter([("cpu", cpus * 1000), ("pods", 1)]),
        ..PodShape::default()
    }
}

fn app(name: &str, cpus: u64) -> PodShape {
    PodShape {
        labels: labels(&[("app", name)]),
        ..pod(cpus)
    }
}

fn gang(roles: impl IntoIterator<Item = (PodShape, u32)>) -> JobSpec {
    let roles = roles.into_iter().map(|(shape, count)| Role {
        id: shape.role_id(),
        shape: Arc::new(shape),
        count,
    });
    let spec = JobSpec {
        roles: roles.collect(),
        ..JobSpec::default()
    };
    JobSpec {
        minimum: spec.pods(),
        ..spec
    }
}

fn open(shape: PodShape, count: u32) -> JobSpec {
    gang([(shape, count)])
}

fn limited(shape: PodShape, count: u32, seconds: u64) -> JobSpec {
    JobSpec {
        lifetime: Lifetime::Limited(Duration::from_secs(seconds)),
        ..open(shape, count)
    }
}

struct Pool {
    scheduler: Scheduler,
    now: Time,
    wake_at: Option<Time>,
    waits: BTreeMap<i64, Wait>,
    /// The nodes that each job was last given, sorted and joined by spaces.
    placed: BTreeMap<i64, String>,
    slots: BTreeMap<i64, Vec<Placement>>,
    /// Of the last plan.
    preemptions: Vec<Preemption>,
    starts: Vec<Start>,
}

impl Pool {
    fn new(nodes: impl IntoIterator<Item = Node>) -> Self {
        Self::with(Settings::default(), nodes)
    }

    fn under(backfill: Backfill, nodes: impl IntoIterator<Item = Node>) -> Self {
        Self::with(
            Settings {
                backfill,
                ..Settings::default()
            },
            nodes,
        )
    }

    fn with(settings: Settings, nodes: impl IntoIterator<Item = Node>) -> Self {
        let mut pool = Self {
            scheduler: Scheduler::new(settings),
            now: Time(0),
            wake_at: None,
            waits: BTreeMap::new(),
            placed: BTreeMap::new(),
            slots: BTreeMap::new(),
            preemptions: Vec::new(),
            starts: Vec::new(),
        };
        nodes.into_iter().for_each(|node| pool.put_node(node));
        pool
    }

    fn tell(&mut self, change: InventoryChange) {
        self.scheduler.apply(Change::Inventory(change));
    }

    fn put_node(&mut self, node: Node) {
        self.tell(InventoryChange::PutNode(Arc::new(node)));
    }

    fn define(&mut self, queue: QueueSpec) {
        self.tell(InventoryChange::PutQueue(Arc::new(queue)));
    }

    fn put_unmanaged_pod(&mut self, uid: &str, node: &str, shape: PodShape) {
        self.tell(InventoryChange::PutUnmanagedPod(unmanaged_pod(
            uid, node, shape,
        )));
    }

    fn demand(&self, id: i64, spec: JobSpec) -> Demand {
        Demand {
            displaced: false,
            retry: None,
            id: JobId(id),
            attempt: Attempt::FIRST,
            namespace: "default".into(),
            submitted_at: self.now,
            held: Vec::new(),
            leaving: Vec::new(),
            admitted: false,
            started_at: None,
            wanted: spec
                .roles
                .iter()
                .map(|role| (role.id, role.count))
                .collect(),
            minimum: spec.minimum,
            more_behind: false,
            spec: Arc::new(spec),
        }
    }

    fn put(&mut self, id: i64, spec: JobSpec) {
        self.scheduler.apply(Change::PutJob(self.demand(id, spec)));
    }

    fn put_in(&mut self, namespace: &str, id: i64, spec: JobSpec) {
        let namespace = namespace.into();
        self.scheduler.apply(Change::PutJob(Demand {
            namespace,
            ..self.demand(id, spec)
        }));
    }

    /// Puts a job that holds a slot on each of `nodes`, and wants its role's count more.
    fn grow(&mut self, id: i64, spec: JobSpec, nodes: &[&str]) {
        self.scheduler.apply(Change::PutJob(Demand {
            held: slots_on(nodes, &spec),
            started_at: Some(self.now),
            ..self.demand(id, spec)
        }));
    }

    /// Submits a job, plans, and says where it went.
    fn run(&mut self, id: i64, spec: JobSpec) -> &str {
        self.put(id, spec);
        self.plan();
        self.nodes(id)
    }

    fn nodes(&self, id: i64) -> &str {
        self.placed.get(&id).map_or("", String::as_str)
    }

    fn end(&mut self, id: i64) -> &mut Self {
        self.scheduler.apply(Change::RemoveJob(JobId(id)));
        self
    }

    fn at(&mut self, seconds: i64) -> &mut Self {
        self.now = Time::from_seconds(seconds);
        self
    }

    /// The jobs that start, in order.
    fn plan(&mut self) -> Vec<i64> {
        let plan = self.scheduler.plan(self.now);
        self.wake_at = plan.wake_at;
        self.preemptions = plan.preemptions;
        self.starts.clone_from(&plan.starts);
        let waits = self.scheduler.explain(self.now).into_iter();
        self.waits.extend(waits.map(|wait| (wait.job.0, wait)));
        for start in &plan.starts {
            let mut nodes: Vec<_> = start.placements.iter().map(|p| p.node.as_str()).collect();
            nodes.sort_unstable();
            self.placed.insert(start.job.0, nodes.join(" "));
            self.slots.insert(start.job.0, start.placements.clone());
        }
        plan.starts.iter().map(|start| start.job.0).collect()
    }

    fn why(&self, id: i64) -> String {
        self.waits[&id].reason.to_string()
    }

    /// As in `needed cpu 4000, limit cpu 2000`.
    fn figures(&self, id: i64) -> String {
        let figures = self.waits[&id].reason.figures().iter();
        let figures = figures.map(|it| format!("{} {} {}", it.measure, it.resource, it.amount));
        Vec::from_iter(figures).join(", ")
    }

    fn code(&self, id: i64) -> ReasonCode {
        self.waits[&id].reason.code
    }

    fn estimate(&self, id: i64) -> Option<i64> {
        Some(self.waits[&id].estimated_start?.0 / 1000)
    }
}

/// A slot of the job's first role on each of `nodes`.
fn slots_on(nodes: &[&str], spec: &JobSpec) -> Vec<Placement> {
    let slot = |&node: &&str| Placement {
        role: spec.roles[0].id,
        node: node.into(),
        numa_nodes: NumaSet::default(),
    };
    nodes.iter().map(slot).collect()
}

fn unmanaged_pod(uid: &str, node: &str, shape: PodShape) -> UnmanagedPod {
    UnmanagedPod {
        queue: None,
        numa_nodes: Default::default(),
        placeholder: false,
        uid: uid.into(),
        namespace: "default".into(),
        node: node.into(),
        shape: Arc::new(shape),
        terminating: false,
    }
}

fn nodes(names: &[&str], cpus: u64) -> Vec<Node> {
    names.iter().map(|name| node(name, cpus, &[])).collect()
}

/// Nodes named like `a1`, whose `zone` and `rack` are both their first letter.
fn racks(names: &[&str], cpus: u64) -> Vec<Node> {
    let racked = |name: &&str| node(name, cpus, &[("zone", &name[..1]), ("rack", &name[..1])]);
    names.iter().map(racked).collect()
}

fn with_gpus(mut node: Node, gpus: u64) -> Node {
    node.allocatable.set(GPU.into(), gpus);
    node
}

fn gpu_pod(gpus: u64) -> PodShape {
    let mut shape = pod(1);
    shape.request.set(GPU.into(), gpus);
    shape
}

fn in_one(key: &str, mut spec: JobSpec) -> JobSpec {
    spec.topology.required = vec![key.into()];
    spec
}

fn term(app: &str, key: &str) -> Vec<PodAffinityTerm> {
    vec![PodAffinityTerm {
        selector: Some(selector("app", app)),
        namespaces: vec!["default".into()],
        namespace_selector: None,
        topology_key: key.into(),
    }]
}

fn of(queue: &str, spec: JobSpec) -> JobSpec {
    let queue = queue.into();
    JobSpec { queue, ..spec }
}

fn ranked(priority: i32, spec: JobSpec) -> JobSpec {
    JobSpec { priority, ..spec }
}

fn quota(guaranteed: Option<u64>, limit: Option<u64>) -> Quota {
    let cpus = |cpus: Option<u64>| cpus.map(|n| ("cpu".into(), n * 1000)).into_iter().collect();
    Quota {
        guaranteed: cpus(guaranteed),
        limit: cpus(limit),
    }
}

/// `path` is a name, or `parent/name`.
fn queue(path: &str, guaranteed: Option<u64>, limit: Option<u64>) -> QueueSpec {
    let (parent, name) = path
        .split_once('/')
        .map_or((None, path), |(a, b)| (Some(a), b));
    QueueSpec {
        parent: parent.map(Into::into),
        quotas: [(Scope::Everywhere, quota(guaranteed, limit))].into(),
        ..QueueSpec::named(name.into())
    }
}

fn narrowed(name: &str, scope: &str, quota: Quota) -> QueueSpec {
    QueueSpec {
        quotas: [(scope.into(), quota)].into(),
        ..QueueSpec::named(name.into())
    }
}

fn usage(queue: &str, elsewhere: u64, past: u64) -> Change {
    let cpus = |cpus: u64| Resources::from_iter([("cpu", cpus * 1000)]);
    Change::PutUsage(QueueUsage {
        queue: queue.into(),
        elsewhere: [(Scope::Everywhere, cpus(elsewhere))].into(),
        past: cpus(past),
    })
}

/// A node of so many NUMA nodes, with four CPUs in each.
fn divided(name: &str, numa_nodes: u8) -> Node {
    let numa_node = |number| (number, Resources::from_iter([("cpu", 4000)]));
    Node {
        numa_nodes: (0..numa_nodes).map(numa_node).collect(),
        ..node(name, 4 * u64::from(numa_nodes), &[])
    }
}

fn bound(cpus: u64, exclusive: bool) -> PodShape {
    let aligned = vec![GPU.into()];
    PodShape {
        numa: Some(NumaAsk { exclusive, aligned }),
        ..pod(cpus)
    }
}
