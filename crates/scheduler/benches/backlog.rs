//! Times a backlog of pods on a small and a large pool, and passes over a deep queue.
//!
//! Run it with `cargo bench -p sluice-scheduler`. Compare figures of one run only.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use sluice_model::{
    Attempt, Change, Demand, InventoryChange, JobId, JobSpec, LabelSelector, Lifetime, Node,
    NodeSelector, NodeSelectorTerm, PodShape, Requirement, Role, Time,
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
        id: JobId(id as i64),
        attempt: Attempt::FIRST,
        namespace: "default".into(),
        submitted_at: Time(0),
        held: Vec::new(),
        leaving: Vec::new(),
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
}
