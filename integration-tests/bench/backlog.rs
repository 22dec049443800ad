//! How fast a standing backlog is bound.
//!
//! Each binder gets a new stack. Sluice's controller and kube-scheduler are both frozen while the
//! nodes and pods are made, so neither sees any. The one under test is then replaced by a new
//! process, which starts the clock; the other stays frozen. Sluice's pods pass its webhook, whose
//! time is counted, and the ceiling binds the same pods.

use std::{
    collections::{HashMap, HashSet},
    num::NonZero,
    time::{Duration, Instant},
};

use comfy_table::{Table, presets::NOTHING};
use futures::{StreamExt, stream, stream::BoxStream};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    ResourceExt,
    api::{ListParams, PostParams},
    core::PartialObjectMeta,
    runtime::{WatchStreamExt, watcher},
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{
    CONCURRENCY, create_nodes,
    harness::{Launch, PATIENCE, Scope, node_of, signal},
    median, usage,
    verdicts::{Target, Verdict},
};

/// Each pod asks for one.
const NODE_CPUS: usize = 8;
const GANG: usize = 8;
const CORE: [&str; 4] = ["controller", "queue", "matcher", "webhook"];
const OPTIONAL: [&str; 2] = ["training", "dashboard"];
const API: [&str; 2] = ["kube-apiserver", "etcd"];

#[derive(clap::Args)]
#[group(id = "backlog")]
pub(crate) struct Flags {
    /// backlog: how many pods wait
    #[arg(long, default_value_t = 5000)]
    pods: usize,
    /// backlog: how many nodes take them
    #[arg(long, default_value_t = 1000)]
    nodes: usize,
    /// backlog: how many turns each binder gets; its figures are their medians
    #[arg(long, default_value = "3")]
    rounds: NonZero<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Binder {
    /// Posts bindings that are worked out already.
    Ceiling,
    KubeScheduler,
    Sluice,
    SluiceGangs,
}

impl Binder {
    const ALL: [Self; 4] = [
        Self::KubeScheduler,
        Self::Ceiling,
        Self::Sluice,
        Self::SluiceGangs,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Ceiling => "API server's ceiling",
            Self::KubeScheduler => "kube-scheduler",
            Self::Sluice => "Sluice",
            Self::SluiceGangs => "Sluice, gangs of 8",
        }
    }

    fn is_sluice(self) -> bool {
        matches!(self, Self::Sluice | Self::SluiceGangs)
    }

    /// The first is the one that is frozen.
    fn processes(self) -> &'static [&'static str] {
        match self {
            Self::Ceiling => &[],
            Self::KubeScheduler => &["kube-scheduler"],
            Self::Sluice | Self::SluiceGangs => &CORE,
        }
    }
}

#[derive(Clone, Copy)]
struct Figures {
    /// Pods a second, from the first bind to the last.
    rate: f64,
    rate_from_start: f64,
    /// Milliseconds a pod, as are the next two.
    own_cpu: f64,
    postgres_cpu: f64,
    api_cpu: f64,
    together_mib: f64,
    rss_mib: f64,
    postgres_mib: f64,
}

impl Figures {
    fn median_of(rounds: &[Self]) -> Self {
        let of = |figure: fn(&Self) -> f64| median(rounds.iter().map(figure));
        Self {
            rate: of(|it| it.rate),
            rate_from_start: of(|it| it.rate_from_start),
            own_cpu: of(|it| it.own_cpu),
            postgres_cpu: of(|it| it.postgres_cpu),
            api_cpu: of(|it| it.api_cpu),
            together_mib: of(|it| it.together_mib),
            rss_mib: of(|it| it.rss_mib),
            postgres_mib: of(|it| it.postgres_mib),
        }
    }

    fn row(&self, binder: Binder) -> [String; 9] {
        let numa_node = |applies: bool, figure: f64, places: usize| match applies {
            true => format!("{figure:.places$}"),
            false => String::new(),
        };
        let (decides, is_sluice) = (binder != Binder::Ceiling, binder.is_sluice());
        [
            binder.name().into(),
            numa_node(true, self.rate, 0),
            numa_node(true, self.rate_from_start, 0),
            numa_node(decides, self.own_cpu, 2),
            numa_node(is_sluice, self.postgres_cpu, 2),
            numa_node(true, self.api_cpu, 2),
            numa_node(decides, self.together_mib, 0),
            numa_node(decides, self.rss_mib, 0),
            numa_node(is_sluice, self.postgres_mib, 0),
        ]
    }
}

pub(crate) async fn run(flags: &Flags) -> Vec<Verdict> {
    let Flags { pods, nodes, .. } = *flags;
    assert!(
        (GANG..=nodes * NODE_CPUS).contains(&pods) && pods.is_multiple_of(GANG),
        "--pods must be a multiple of {GANG}, up to {NODE_CPUS} times --nodes"
    );
    println!("Backlog: {pods} pods on {nodes} nodes");
    let mut rounds = Binder::ALL.map(|_| Vec::new());
    for _ in 0..flags.rounds.get() {
        for (binder, rounds) in Binder::ALL.into_iter().zip(&mut rounds) {
            let figures = measure(binder, flags).await;
            println!("  {}: {:.0} pods/s", binder.name(), figures.rate);
            rounds.push(figures);
        }
    }
    let medians = rounds.map(|rounds| Figures::median_of(&rounds));
    let mut table = Table::new();
    table.load_preset(NOTHING).set_header([
        "",
        "pods/s,\nfirst bind to last",
        "pods/s,\nstart to last",
        "CPU ms a pod:\nown",
        "\nPostgres",
        "\nAPI server, etcd",
        "MiB:\nown, together",
        "\nown, sum of RSS",
        "\nPostgres PSS",
    ]);
    for (binder, figures) in Binder::ALL.into_iter().zip(&medians) {
        table.add_row(figures.row(binder));
    }
    println!("\n{table}\n");
    verdicts(medians)
}

fn verdicts([theirs, ceiling, ours, gangs]: [Figures; 4]) -> Vec<Verdict> {
    use Target::{AtLeast, AtMost};
    let verdict = |what, ratio, target| Verdict {
        what,
        ratio,
        target,
    };
    vec![
        verdict(
            "Backlog rate, to kube-scheduler's",
            ours.rate / theirs.rate,
            AtLeast(2.0),
        ),
        verdict(
            "Backlog rate, to the bind ceiling",
            ours.rate / ceiling.rate,
            AtLeast(0.7),
        ),
        verdict(
            "Rate as gangs of 8, to single pods'",
            gangs.rate / ours.rate,
            AtLeast(0.8),
        ),
        verdict(
            "CPU a pod, to kube-scheduler's",
            (ours.own_cpu + ours.postgres_cpu) / theirs.own_cpu,
            AtMost(0.5),
        ),
        verdict(
            "Memory, to kube-scheduler's",
            ours.together_mib / theirs.together_mib,
            AtMost(0.5),
        ),
    ]
}

/// The changes to a namespace's bound pods, from now on.
pub(crate) async fn watch_binds(
    t: &Scope,
) -> BoxStream<'static, watcher::Result<watcher::Event<PartialObjectMeta<Pod>>>> {
    let bound = watcher::Config::default().fields("spec.nodeName!=");
    let mut events = watcher(t.api(), bound).default_backoff().boxed();
    while !matches!(events.next().await, Some(Ok(watcher::Event::InitDone))) {}
    events
}

async fn measure(binder: Binder, flags: &Flags) -> Figures {
    let stack = Launch::private().await.config("").start();
    let t = match binder {
        Binder::KubeScheduler => Scope::unmanaged(stack).await,
        _ => Scope::on(stack).await,
    };
    t.stack.freeze("controller");
    t.stack.freeze("kube-scheduler");
    let admitting = || usage::cpu(&t.stack, &["webhook"]);
    let unadmitted = admitting();
    build_backlog(&t, binder, flags).await;
    let admission = admitting() - unadmitted;
    assert!(t.rows().await.is_empty(), "Sluice saw the backlog early");

    let cpu = || {
        [binder.processes(), &OPTIONAL, &["postgres"], &API]
            .map(|names| usage::cpu(&t.stack, names))
    };
    let mut binds = watch_binds(&t).await.applied_objects();
    let watch = async {
        let (mut seen, mut first) = (HashSet::new(), None);
        while seen.len() < flags.pods {
            let Ok(Some(event)) = timeout(PATIENCE, binds.next()).await else {
                panic!(
                    "binding stalled after {} pods\n{}",
                    seen.len(),
                    t.stack.log_tails()
                );
            };
            if let Ok(pod) = event {
                first.get_or_insert_with(Instant::now);
                seen.insert(pod.name_any());
            }
        }
        (first.unwrap(), Instant::now())
    };
    let drive = async {
        restart(&t, binder).await;
        let begun = (Instant::now(), cpu());
        if binder == Binder::Ceiling {
            post_bindings(&t, flags).await;
        }
        begun
    };
    let ((first, last), (start, before)) = tokio::join!(watch, drive);

    if binder.is_sluice() {
        let size = if binder == Binder::Sluice { 1 } else { GANG };
        until_recorded(&t, flags.pods / size).await;
    }
    let after = cpu();
    let [mut own, optional, postgres, api] =
        [0, 1, 2, 3].map(|i| after[i].saturating_sub(before[i]));
    if binder.is_sluice() {
        own += optional + admission;
    }
    let pods = flags.pods as f64;
    let each = |cpu: Duration| cpu.as_secs_f64() * 1e3 / pods;
    let figures = Figures {
        rate: pods / (last - first).as_secs_f64(),
        rate_from_start: pods / (last - start).as_secs_f64(),
        own_cpu: each(own),
        postgres_cpu: each(postgres),
        api_cpu: each(api),
        together_mib: usage::together_mib(&t.stack, binder.processes()),
        rss_mib: usage::rss_mib(&t.stack, binder.processes()) as f64,
        postgres_mib: usage::pss_mib(&t.stack, &["postgres"]) as f64,
    };
    check_not_overbooked(&t).await;
    figures
}

async fn build_backlog(t: &Scope, binder: Binder, flags: &Flags) {
    let node = |number: usize| {
        t.node(&number.to_string())
            .without_kubelet()
            .cpu(&NODE_CPUS.to_string())
            .build()
    };
    create_nodes(t, (0..flags.nodes).map(node)).await;
    let create = async |number| {
        let mut pod = t.pod(&format!("pod-{number}")).resource("memory", "1Gi");
        if binder == Binder::SluiceGangs {
            pod = pod.group(&format!("gang-{}", number / GANG), GANG as u32);
        }
        pod.create().await;
    };
    stream::iter(0..flags.pods)
        .for_each_concurrent(CONCURRENCY, create)
        .await;
}

/// Returns within a millisecond or so of the new process's start.
async fn restart(t: &Scope, binder: Binder) {
    if let Some(name) = binder.processes().first() {
        let old = t.stack.pid(name);
        signal(old, Signal::SIGKILL);
        while t.stack.pid(name) == old {
            sleep(Duration::from_millis(1)).await;
        }
    }
}

async fn post_bindings(t: &Scope, flags: &Flags) {
    let (pods, params) = (t.pods(), PostParams::default());
    let bind = async |number: usize| {
        let (pod, node) = (
            format!("pod-{number}"),
            t.node_name(&(number % flags.nodes).to_string()),
        );
        let binding = json!({
            "apiVersion": "v1", "kind": "Binding",
            "metadata": { "name": pod }, "target": { "kind": "Node", "name": node },
        });
        let _: Value = pods
            .create_subresource("binding", &pod, &params, &binding)
            .await
            .unwrap();
    };
    stream::iter(0..flags.pods)
        .for_each_concurrent(CONCURRENCY, bind)
        .await;
}

/// The bookkeeping that follows the binds is part of their cost.
async fn until_recorded(t: &Scope, jobs: usize) {
    t.eventually("every job to be running", async || {
        let query =
            sqlx::query_scalar("SELECT count(*) FROM dashboard.jobs WHERE state = 'running'");
        query.fetch_one(&t.database).await.ok() == Some(jobs as i64)
    })
    .await;
}

async fn check_not_overbooked(t: &Scope) {
    let mut load = HashMap::<String, usize>::new();
    for pod in t.pods().list(&ListParams::default()).await.unwrap() {
        *load.entry(node_of(&pod).unwrap().to_owned()).or_default() += 1;
    }
    load.retain(|_, pods| *pods > NODE_CPUS);
    assert!(load.is_empty(), "overbooked: {load:?}");
}
