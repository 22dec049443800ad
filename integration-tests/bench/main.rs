//! Benchmarks of the whole stack: `cargo bench --bench stack [-- NAME...]`.

#![allow(clippy::unwrap_used, reason = "a panic is how a check fails")]

mod backlog;
mod churn;
mod depth;
#[path = "../harness/mod.rs"]
mod harness;
mod latency;
mod ledger;
mod matchers;
mod mix;
mod openb;
mod replay;
mod slurm;
mod stand_in;
mod submit;
mod usage;
mod verdicts;
mod width;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, PostParams};

use crate::harness::Scope;

/// Requests in flight while a benchmark creates or binds things.
const CONCURRENCY: usize = 32;

#[derive(Parser)]
struct Flags {
    /// Run only these
    only: Vec<Benchmark>,
    /// Plot the ratios that have targets, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    replay: replay::Flags,
    #[command(flatten)]
    backlog: backlog::Flags,
    #[command(flatten)]
    latency: latency::Flags,
    #[command(flatten)]
    depth: depth::Flags,
    #[command(flatten)]
    width: width::Flags,
    #[command(flatten)]
    churn: churn::Flags,
    #[command(flatten)]
    slurm: slurm::Flags,
    #[command(flatten)]
    submit: submit::Flags,
    #[command(flatten)]
    matchers: matchers::Flags,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Benchmark {
    /// Alibaba's openb trace, checked for overbooking and for true reasons
    Replay,
    /// Binding a standing backlog, beside kube-scheduler
    Backlog,
    /// One pod on an idle cluster, beside kube-scheduler
    Latency,
    /// A million waiting jobs, beside a thousand
    Depth,
    /// 30,000 nodes, beside 1,000
    Width,
    /// A million jobs submitted, run and pruned
    Churn,
    /// Trivial pods on Slurm, beside plain sbatch
    Slurm,
    /// Durable submission by gRPC, beside pgbench
    Submit,
    /// Costly decisions with one matcher, and with two
    Matchers,
}

#[tokio::main]
async fn main() {
    let flags = Flags::parse();
    if cfg!(debug_assertions) {
        println!("This is a debug build, so its figures say little.\n");
    }
    let is_wanted = |benchmark| flags.only.is_empty() || flags.only.contains(&benchmark);
    let mut verdicts = Vec::new();
    if is_wanted(Benchmark::Replay) {
        replay::run(&flags.replay).await;
    }
    if is_wanted(Benchmark::Backlog) {
        verdicts.extend(backlog::run(&flags.backlog).await);
    }
    if is_wanted(Benchmark::Latency) {
        verdicts.extend(latency::run(&flags.latency).await);
    }
    if is_wanted(Benchmark::Depth) {
        verdicts.extend(depth::run(&flags.depth).await);
    }
    if is_wanted(Benchmark::Width) {
        verdicts.extend(width::run(&flags.width).await);
    }
    if is_wanted(Benchmark::Churn) {
        verdicts.extend(churn::run(&flags.churn).await);
    }
    if is_wanted(Benchmark::Slurm) {
        slurm::run(&flags.slurm).await;
    }
    if is_wanted(Benchmark::Submit) {
        submit::run(&flags.submit).await;
    }
    if is_wanted(Benchmark::Matchers) {
        matchers::run(&flags.matchers).await;
    }
    if !verdicts.is_empty() {
        println!("{}", verdicts::table(&verdicts));
    }
    if let Some(file) = &flags.plot {
        std::fs::write(file, verdicts::plot(&verdicts)).unwrap();
    }
}

fn median(figures: impl IntoIterator<Item = f64>) -> f64 {
    let mut figures = Vec::from_iter(figures);
    figures.sort_by(f64::total_cmp);
    figures[(figures.len() - 1) / 2].midpoint(figures[figures.len() / 2])
}

/// Returns once none has the taint that every new node gets.
async fn create_nodes(t: &Scope, nodes: impl Iterator<Item = Node>) {
    let api = t.nodes();
    let create = async |node| drop(api.create(&PostParams::default(), &node).await.unwrap());
    stream::iter(nodes)
        .for_each_concurrent(CONCURRENCY, create)
        .await;
    t.eventually("the nodes to be usable", async || {
        let nodes = api.list(&ListParams::default()).await.unwrap();
        nodes
            .into_iter()
            .all(|node| node.spec.and_then(|spec| spec.taints).is_none())
    })
    .await;
}
