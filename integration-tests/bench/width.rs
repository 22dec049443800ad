//! How fast placements are committed on many nodes, and on few.

use std::{sync::Arc, time::Instant};

use comfy_table::{Table, presets::NOTHING};
use sluice_model::{PodShape, Resources};

use crate::{
    harness::{Launch, Stack},
    median,
    stand_in::{self, LASTING, NODE_CPUS, StandIn},
    usage,
    verdicts::{Target, Verdict},
};

const NARROW: usize = 1000;
const ROUNDS: usize = 3;
const PROCESSES: [&str; 3] = ["queue", "matcher", "postgres"];

#[derive(clap::Args)]
#[group(id = "width")]
pub(crate) struct Flags {
    /// width: how many nodes the wide cluster has
    #[arg(long, default_value_t = 30_000)]
    width_nodes: usize,
    /// width: how many pods arrive at once, in each of three rounds
    #[arg(long, default_value_t = 10_000)]
    width_pods: usize,
}

pub(crate) async fn run(flags: &Flags) -> Vec<Verdict> {
    let (pods, most) = (flags.width_pods, (NARROW * NODE_CPUS as usize - 1) / ROUNDS);
    assert!(
        flags.width_nodes >= NARROW && (1..=most).contains(&pods),
        "--width-nodes must be at least {NARROW}, and --width-pods from 1 to {most}"
    );
    println!("Width: {pods} pods arrive at once, {ROUNDS} times");
    let mut table = Table::new();
    table.load_preset(NOTHING).set_header([
        "Nodes",
        "Placements a\nsecond, median",
        "CPU ms a pod:\nqueue",
        "\nmatcher",
        "\nPostgres",
        "Queue and\nmatcher, MiB",
    ]);
    let mut rates = Vec::new();
    for nodes in [NARROW, flags.width_nodes] {
        let (rate, cpu, memory) = measure(nodes, pods).await;
        let mut row = vec![nodes.to_string(), format!("{rate:.0}")];
        row.extend(cpu.map(|it| format!("{it:.3}")));
        row.push(format!("{memory:.0}"));
        table.add_row(row);
        rates.push(rate);
    }
    println!("\n{table}\n");
    vec![Verdict {
        what: "Wide cluster: placements a second",
        ratio: rates[1] / rates[0],
        target: Target::AtLeast(0.5),
    }]
}

async fn measure(nodes: usize, pods: usize) -> (f64, [f64; 3], f64) {
    let stack = Launch::private().await.config("").start();
    let controller = StandIn::start(stack.clone(), nodes, &[]).await;
    let spec = Arc::new(stand_in::spec_of(PodShape {
        request: Resources::from_iter([("cpu", 1000), ("memory", 1 << 30), ("pods", 1)]),
        ..PodShape::default()
    }));
    let mut made = 0;
    let mut place = async |count: usize| {
        let pod = |number| stand_in::pod("bench", &format!("{LASTING}-{number}"), spec.clone());
        let pods = (made..made + count).map(pod).collect();
        made += count;
        let began = Instant::now();
        controller.create(pods);
        controller.until("placements", |it| it.placed == made).await;
        let rate = count as f64 / began.elapsed().as_secs_f64();
        controller.until("starts", |it| it.started == made).await;
        rate
    };
    // Once one is placed, the matcher has taken in all the nodes.
    place(1).await;
    let cpu = || PROCESSES.map(|name| usage::cpu(&stack, &[name]).as_secs_f64());
    let (before, mut rates) = (cpu(), Vec::new());
    for _ in 0..ROUNDS {
        rates.push(place(pods).await);
    }
    let after = cpu();
    let cpu = [0, 1, 2].map(|it| (after[it] - before[it]) * 1e3 / (ROUNDS * pods) as f64);
    let memory = usage::together_mib(&stack, &["queue", "matcher"]);
    check(&stack, nodes, made).await;
    controller.stop().await;
    (median(rates), cpu, memory)
}

async fn check(stack: &Stack, nodes: usize, pods: usize) {
    let counts = sqlx::query_as(
        "select (select count(*) from dashboard.nodes), sum(pods)::bigint, max(pods)
         from (select count(*) as pods from dashboard.assignments
               where released_at is null group by node) as loads",
    );
    let (known, assigned, most): (i64, i64, i64) =
        counts.fetch_one(&stack.database()).await.unwrap();
    assert_eq!((known, assigned), (nodes as i64, pods as i64));
    assert!(most <= NODE_CPUS as i64, "a node has {most} pods");
}
