//! Benchmarks of the whole stack: `cargo bench --bench stack [-- replay|backlog|slurm|submit|matchers]`.

#![allow(clippy::unwrap_used, reason = "a panic is how a check fails")]

mod backlog;
#[path = "../harness/mod.rs"]
mod harness;
mod ledger;
mod matchers;
mod openb;
mod replay;
mod slurm;
mod submit;
mod usage;

use clap::{Parser, ValueEnum};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, PostParams};

use crate::harness::Scope;

/// Requests in flight while a benchmark creates or binds things.
const CONCURRENCY: usize = 32;

#[derive(Parser)]
struct Flags {
    /// Run only this one
    only: Option<Benchmark>,
    #[command(flatten)]
    replay: replay::Flags,
    #[command(flatten)]
    backlog: backlog::Flags,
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
    let is_wanted = |benchmark| flags.only.is_none_or(|only| only == benchmark);
    if is_wanted(Benchmark::Replay) {
        replay::run(&flags.replay).await;
    }
    if is_wanted(Benchmark::Backlog) {
        backlog::run(&flags.backlog).await;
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
