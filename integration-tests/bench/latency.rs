//! How long one pod waits for its node on an idle cluster.
//!
//! Sluice and kube-scheduler share one stack and take turns. Sluice's pods go through its webhook,
//! which is on the clock.

use std::time::{Duration, Instant};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    ResourceExt,
    core::PartialObjectMeta,
    runtime::{WatchStreamExt, watcher},
};
use tokio::time::{sleep, timeout};

use crate::{
    backlog::watch_binds,
    create_nodes,
    harness::{Launch, PATIENCE, Scope},
    median,
    verdicts::{Target, Verdict},
};

const NODES: usize = 100;
/// Left out, since they open connections and prepare statements.
const WARM_UP: usize = 10;
/// Lets what follows one bind die down before the next pod.
const REST: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[group(id = "latency")]
pub(crate) struct Flags {
    /// latency: how many pods each scheduler is timed on, up to 5,000
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..=5000))]
    samples: u16,
}

pub(crate) async fn run(flags: &Flags) -> Vec<Verdict> {
    println!("Latency: one pod at a time, on {NODES} idle nodes for each scheduler");
    let stack = Launch::private().await.config("").start();
    let scopes = [
        Scope::unmanaged(stack.clone()).await,
        Scope::on(stack).await,
    ];
    let mut turns = Vec::new();
    for t in &scopes {
        let node = |n: usize| t.node(&n.to_string()).without_kubelet().cpu("64").build();
        create_nodes(t, (0..NODES).map(node)).await;
        turns.push((t, watch_binds(t).await.applied_objects(), Vec::new()));
    }
    for number in 0..WARM_UP + usize::from(flags.samples) {
        for (t, binds, times) in &mut turns {
            sleep(REST).await;
            let time = time_one(t, &format!("pod-{number}"), binds).await;
            times.extend((number >= WARM_UP).then_some(time.as_secs_f64() * 1e3));
        }
    }
    let [theirs, ours] = [0, 1].map(|turn| median(turns[turn].2.iter().copied()));
    println!(
        "\nMedian from creation to bind: kube-scheduler {theirs:.1} ms, Sluice {ours:.1} ms\n"
    );
    vec![Verdict {
        what: "One pod's wait, to kube-scheduler's",
        ratio: ours / theirs,
        target: Target::AtMost(2.0),
    }]
}

async fn time_one(
    t: &Scope,
    name: &str,
    binds: &mut (impl StreamExt<Item = watcher::Result<PartialObjectMeta<Pod>>> + Unpin),
) -> Duration {
    let began = Instant::now();
    t.pod(name).create().await;
    loop {
        let Ok(Some(event)) = timeout(PATIENCE, binds.next()).await else {
            panic!("{name} was not bound\n{}", t.stack.log_tails());
        };
        if event.is_ok_and(|pod| pod.name_any() == name) {
            return began.elapsed();
        }
    }
}
