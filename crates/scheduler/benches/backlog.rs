//! Times a backlog of pods on a small and a large pool, passes over a deep queue, many queues,
//! and pods with preferences or thousands of terms.
//!
//! Run it with `cargo bench -p sluice-scheduler`. Compare figures of one run only.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use sluice_model::{
    Attempt, Change, Demand, InventoryChange, JobId, JobSpec, LabelSelector, Lifetime, Node,
    NodeSelector, NodeSelectorTerm, Operator, PodAffinityTerm, PodShape, PreferredPods, QueueSpec,
    Quota, Requirement, Role, Scope, ServiceId, Time,
};
use sluice_scheduler::{Policy, Scheduler, Settings};

const RUNS: usize = 7;

fn pool(nodes: usize, policy: Policy) -> Scheduler {
    let settings = Settings {
        policy,
        ..Settings::default()
    };
    let levels = settings.levels.clone();
    let mut scheduler = Scheduler::new(settings);
    for n in 0..nodes {
        let keys = levels.iter().cloned().chain(["model".into()]);
        let values = [n * 3 / nodes, n / 20, n % 10].map(|value| value.to_string());
        let allocatable = [("cpu", 32_000), ("memory", 128 << 30), ("pods", 110)];
        scheduler.apply(Change::Inventory(InventoryChange::PutNode(Arc::new(
            Node {
                name: format!("node{n:05}").into(),
                labels: keys.zip(values).collect(),
                allocatable: allocatable.into_iter().collect(),
                ready: true,
                ..Node::default()
            },
        ))));
    }
    scheduler
}

/// Jobs come in five sizes and a hundred lengths.
fn job(id: usize, pods: u32, has_selector: bool) -> Change {
    let size = 1 + id as u64 % 5;
    let model = NodeSelector(vec![NodeSelectorTerm {
        labels: LabelSelector(vec![Requirement::equals("model", (id % 7).to_string())]),
        name: Vec::new(),
    }]);
    let shape = PodShape {
        request: [("cpu", 1000 * size), ("memory", size << 30), ("pods", 1)]
            .into_iter()
            .collect(),
        labels: [("job".into(), id.to_string())].into(),
        node_affinity: has_selector.then_some(model).into_iter().collect(),
        ..PodShape::default()
    };
    let role = Role {
        id: shape.role_id(),
        shape: Arc::new(shape),
        count: pods,
    };
    Change::PutJob(Demand {
        displaced: false,
        retry: None,
        id: JobId(id as i64),
        attempt: Attempt::FIRST,
        namespace: "default".into(),
        submitted_at: Time(0),
        held: Vec::new(),
        leaving: Vec::new(),
        admitted: false,
        started_at: None,
        wanted: vec![(role.id, pods)],
        minimum: pods,
        more_behind: false,
        spec: Arc::new(JobSpec {
            roles: vec![role],
            minimum: pods,
            lifetime: Lifetime::Limited(Duration::from_secs(600 + 60 * (id as u64 % 100))),
            ..JobSpec::default()
        }),
    })
}

fn timed<T>(work: impl FnOnce() -> T) -> (Duration, T) {
    let start = Instant::now();
    let result = work();
    (start.elapsed(), result)
}

fn backlog(nodes: usize, pods: usize, policy: Policy, has_selector: bool) {
    let runs = (0..RUNS).map(|_| {
        let mut scheduler = pool(nodes, policy);
        let jobs: Vec<_> = (0..pods).map(|id| job(id, 1, has_selector)).collect();
        let (time, plan) = timed(|| {
            jobs.into_iter().for_each(|job| scheduler.apply(job));
            scheduler.plan(Time(0))
        });
        assert_eq!(plan.starts.len(), pods);
        time
    });
    let time = runs.min().unwrap_or_default();
    let selector = if has_selector {
        ", with node selectors"
    } else {
        ""
    };
    let each = time / pods as u32;
    println!("{pods} pods on {nodes} nodes, {policy}{selector}: {time:.1?}, {each:.1?} a pod");
}

/// The same job, with a change to its spec and to its one shape.
fn altered(mut change: Change, alter: impl Fn(&mut JobSpec, &mut PodShape)) -> Change {
    if let Change::PutJob(demand) = &mut change {
        let spec = Arc::make_mut(&mut demand.spec);
        let mut shape = (*spec.roles[0].shape).clone();
        alter(spec, &mut shape);
        spec.roles[0].shape = Arc::new(shape);
    }
    change
}

/// It selects every pod with this label, in a way that no index can narrow.
fn term(key: String, topology_key: &str) -> PodAffinityTerm {
    let (operator, values) = (Operator::Exists, Vec::new());
    PodAffinityTerm {
        selector: Some(LabelSelector(vec![Requirement {
            key,
            operator,
            values,
        }])),
        namespaces: Vec::new(),
        namespace_selector: Some(LabelSelector::default()),
        topology_key: topology_key.into(),
    }
}

fn choosy(nodes: usize) {
    let place = |what: &str, jobs: Vec<Change>| {
        let mut scheduler = pool(nodes, Policy::Pack);
        let (time, plan) = timed(|| {
            jobs.into_iter().for_each(|job| scheduler.apply(job));
            scheduler.plan(Time(0))
        });
        let (explaining, _) = timed(|| scheduler.explain(Time(0)));
        let pods: usize = plan.starts.iter().map(|it| it.placements.len()).sum();
        println!("{what} on {nodes} nodes: {pods} pods in {time:.1?}, {explaining:.1?} to explain");
    };
    for size in [5, 5000] {
        let service = |id| Some(ServiceId((id / size) as u64));
        let replica = |id| altered(job(id, 1, false), |spec, _| spec.service = service(id));
        place(
            &format!("services of {size}"),
            (0..5000).map(replica).collect(),
        );
    }
    let apart = altered(job(0, 10_000, false), |_, shape| {
        let (weight, term) = (-1, term("job".into(), "topology.kubernetes.io/rack"));
        shape.preferred_pods.push(PreferredPods { weight, term });
    });
    place("a gang that would rather be apart", vec![apart]);
    for (what, pods) in [("a running pod", 1), ("a waiting gang", 11)] {
        let wary = altered(job(0, pods, false), |_, shape| {
            shape.labels.insert("key0".into(), String::new());
            let terms = (0..4000).map(|n| term(format!("key{n}"), "model"));
            shape.anti_affinity.extend(terms);
        });
        let jobs = [wary]
            .into_iter()
            .chain((1..5000).map(|id| job(id, 1, false)));
        place(&format!("beside {what} with 4000 terms"), jobs.collect());
    }
}

/// A full pool, where one gang after another ends.
fn deep_queue(nodes: usize, waiting: usize) {
    let mut scheduler = pool(nodes, Policy::Pack);
    let jobs = nodes * 32 / 3 / 16 + waiting;
    (0..jobs).for_each(|id| scheduler.apply(job(id, 16, false)));
    let starts = scheduler.plan(Time(0)).starts;
    let mut passes: Vec<_> = (starts.iter().zip(1..=301))
        .map(|(start, millis)| {
            scheduler.apply(Change::RemoveJob(start.job));
            timed(|| scheduler.plan(Time(millis))).0
        })
        .collect();
    passes.sort_unstable();
    let (explaining, waits) = timed(|| scheduler.explain(Time(301)));
    let (pass, waiting) = (passes[passes.len() / 2], waits.len());
    println!(
        "{waiting} gangs wait on {nodes} nodes: {pass:.1?} a pass, {explaining:.1?} to explain"
    );
}

/// The least time to fill a pool from a backlog, and the median pass as one job after another ends.
fn shared(queues: usize, has_quotas: bool) -> [Duration; 2] {
    let runs = (0..RUNS).map(|_| {
        let mut scheduler = pool(1000, Policy::Pack);
        let name = |n: usize| format!("q{}", n % queues).into();
        for n in 0..queues {
            let cpu = |cpus: u64| [("cpu".into(), cpus * 1000 / queues as u64)].into();
            let quota = Quota {
                guaranteed: cpu(16_000),
                limit: cpu(96_000),
            };
            let spec = QueueSpec {
                weight: 1 + n as u32 % 3,
                quotas: has_quotas
                    .then_some((Scope::Everywhere, quota))
                    .into_iter()
                    .collect(),
                ..QueueSpec::named(name(n))
            };
            scheduler.apply(Change::Inventory(InventoryChange::PutQueue(spec.into())));
        }
        // Every job is of four CPUs, so that both trees place as many.
        for n in 0..20_000 {
            let mut change = job(5 * n + 3, 1, false);
            if let Change::PutJob(demand) = &mut change {
                Arc::make_mut(&mut demand.spec).queue = name(n / 20);
            }
            scheduler.apply(change);
        }
        let (filling, plan) = timed(|| scheduler.plan(Time(0)));
        assert_eq!(plan.starts.len(), 8000);
        let ended = plan.starts.iter().rev().zip(1..=301);
        let mut passes = Vec::from_iter(ended.map(|(start, millis)| {
            scheduler.apply(Change::RemoveJob(start.job));
            let (time, plan) = timed(|| scheduler.plan(Time(millis)));
            assert_eq!(plan.starts.len(), 1);
            time
        }));
        passes.sort_unstable();
        [filling, passes[passes.len() / 2]]
    });
    runs.fold([Duration::MAX; 2], |a, b| [a[0].min(b[0]), a[1].min(b[1])])
}

fn many_queues(has_quotas: bool) {
    let (few, many) = (shared(10, has_quotas), shared(1000, has_quotas));
    let quotas = if has_quotas { ", with quotas" } else { "" };
    for ((placed, few), many) in [8000, 1].into_iter().zip(few).zip(many) {
        let ratio = many.as_secs_f64() / few.as_secs_f64();
        println!(
            "a pass that places {placed}{quotas}: {few:.1?} with 10 queues, {many:.1?} with 1000, {ratio:.1} times"
        );
        assert!(ratio <= 3.0, "the most is 3 times");
    }
}

fn main() {
    for policy in [Policy::Pack, Policy::Spread] {
        for has_selector in [false, true] {
            backlog(1000, 5000, policy, has_selector);
            backlog(30_000, 10_000, policy, has_selector);
        }
    }
    for (nodes, waiting) in [(1000, 1000), (1000, 20_000), (30_000, 1000)] {
        deep_queue(nodes, waiting);
    }
    choosy(5000);
    many_queues(false);
    many_queues(true);
}
