//! Benchmarks of the whole stack: `cargo bench --bench stack [-- replay|backlog]`.

#![allow(clippy::unwrap_used, reason = "a panic is how a check fails")]

mod backlog;
#[path = "../harness/mod.rs"]
mod harness;
mod ledger;
mod openb;
mod replay;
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
}

#[tokio::main]
async fn main() {
    let flags = Flags::parse();
    if cfg!(debug_assertions) {
        println!("This is a debug build, so its figures say little.\n");
    }
    if flags.only != Some(Benchmark::Backlog) {
        replay::run(&flags.replay).await;
    }
    if flags.only != Some(Benchmark::Replay) {
        backlog::run(&flags.backlog).await;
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
