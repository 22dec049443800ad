//! How fast a standing backlog is bound.
//!
//! Each binder gets a new stack. Sluice's controller and kube-scheduler are both frozen while the
//! nodes and pods are made, so neither sees any. The one under test is then replaced by a new
//! process, which starts the clock; the other stays frozen.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use comfy_table::{Table, presets::NOTHING};
use futures::{StreamExt, stream};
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
    usage,
};

/// Each pod asks for one.
const NODE_CPUS: usize = 8;
const SLUICE: [&str; 3] = ["controller", "queue", "matcher"];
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
}

#[derive(Clone, Copy, PartialEq)]
enum Binder {
    /// Posts bindings that are worked out already.
    Ceiling,
    KubeScheduler,
    Sluice,
}

impl Binder {
    fn name(self) -> &'static str {
        match self {
            Self::Ceiling => "API server's ceiling",
            Self::KubeScheduler => "kube-scheduler",
            Self::Sluice => "Sluice",
        }
    }

    /// The first is the one that is frozen.
    fn processes(self) -> &'static [&'static str] {
        match self {
            Self::Ceiling => &[],
            Self::KubeScheduler => &["kube-scheduler"],
            Self::Sluice => &SLUICE,
        }
    }
}

struct Figures {
    first_to_last: Duration,
    start_to_last: Duration,
    /// Of the binder, of Postgres, and of the API server with etcd.
    cpu: [Duration; 3],
    rss_mib: u64,
    postgres_mib: u64,
}

pub(crate) async fn run(flags: &Flags) {
    let Flags { pods, nodes } = *flags;
    assert!(
        (2..=nodes * NODE_CPUS).contains(&pods),
        "--pods must be from 2 to {NODE_CPUS} times --nodes"
    );
    println!("Backlog: {pods} pods on {nodes} nodes");
    let mut table = Table::new();
    table.load_preset(NOTHING).set_header([
        "",
        "pods/s,\nfirst bind to last",
        "pods/s,\nstart to last",
        "CPU ms a pod:\nown",
        "\nPostgres",
        "\nAPI server, etcd",
        "MiB:\nown RSS",
        "\nPostgres PSS",
    ]);
    let mut results = Vec::new();
    for binder in [Binder::Ceiling, Binder::KubeScheduler, Binder::Sluice] {
        println!("  measuring {}", binder.name());
        let figures = measure(binder, flags).await;
        let rate = |time: Duration| format!("{:.0}", pods as f64 / time.as_secs_f64());
        let [own, postgres, api] = figures
            .cpu
            .map(|cpu| format!("{:.2}", cpu.as_secs_f64() * 1e3 / pods as f64));
        let only = |applies: bool, cell: String| if applies { cell } else { String::new() };
        table.add_row([
            binder.name().into(),
            rate(figures.first_to_last),
            rate(figures.start_to_last),
            only(binder != Binder::Ceiling, own),
            only(binder == Binder::Sluice, postgres),
            api,
            only(binder != Binder::Ceiling, figures.rss_mib.to_string()),
            only(binder == Binder::Sluice, figures.postgres_mib.to_string()),
        ]);
        results.push(figures);
    }
    let (theirs, ours) = (&results[1], &results[2]);
    println!(
        "\n{table}\n\nSluice is {:.2} times as fast as kube-scheduler from first bind to last, and {:.2} times from start to last.\n",
        theirs.first_to_last.div_duration_f64(ours.first_to_last),
        theirs.start_to_last.div_duration_f64(ours.start_to_last),
    );
}

async fn measure(binder: Binder, flags: &Flags) -> Figures {
    let t = Scope::unmanaged(Launch::private().await.config("").start()).await;
    t.stack.freeze("controller");
    t.stack.freeze("kube-scheduler");
    build_backlog(&t, binder, flags).await;
    assert!(t.rows().await.is_empty(), "Sluice saw the backlog early");

    let cpu = || [binder.processes(), &["postgres"], &API].map(|names| usage::cpu(&t.stack, names));
    let bound = watcher::Config::default().fields("spec.nodeName!=");
    let mut events = watcher(t.api::<PartialObjectMeta<Pod>>(), bound)
        .default_backoff()
        .boxed();
    while !matches!(events.next().await, Some(Ok(watcher::Event::InitDone))) {}
    let mut binds = events.applied_objects();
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

    if binder == Binder::Sluice {
        until_recorded(&t, flags.pods).await;
    }
    let after = cpu();
    let figures = Figures {
        first_to_last: last - first,
        start_to_last: last - start,
        cpu: [0, 1, 2].map(|i| after[i].saturating_sub(before[i])),
        rss_mib: usage::rss_mib(&t.stack, binder.processes()),
        postgres_mib: usage::pss_mib(&t.stack, &["postgres"]),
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
    let scheduler = if binder == Binder::Sluice {
        "sluice"
    } else {
        "default-scheduler"
    };
    let create = async |number| {
        let pod = t.pod(&format!("pod-{number}")).resource("memory", "1Gi");
        pod.spec(json!({ "schedulerName": scheduler }))
            .create()
            .await;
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
async fn until_recorded(t: &Scope, pods: usize) {
    t.eventually("every job to be running", async || {
        let query =
            sqlx::query_scalar("SELECT count(*) FROM dashboard.jobs WHERE state = 'running'");
        query.fetch_one(&t.database).await.ok() == Some(pods as i64)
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
