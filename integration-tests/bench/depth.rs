//! What a deep backlog costs a job that fits, the services' memory, and failover.
//!
//! Every GPU is taken, and the backlog waits for them. The jobs that are timed need only CPU.

use std::time::{Duration, Instant};

use comfy_table::{Table, presets::NOTHING};
use futures::{StreamExt, stream};
use nix::sys::signal::Signal;
use serde_json::json;
use sluice_proto::v1;
use tokio::time::sleep;

use crate::{
    harness::{Api, Launch, PATIENCE, signal},
    median,
    mix::{JOBS_PER_CALL, Mix, QUEUES},
    stand_in::{GPU, LASTING, NODE_GPUS, RETRY, StandIn},
    usage,
    verdicts::{Target, Verdict},
};

const SHALLOW: usize = 1000;
const NODES: usize = 100;
const CLIENTS: usize = 2;
/// `sluice up` is slow to restart a process that lived for less than five seconds.
const ROUND: Duration = Duration::from_millis(5200);
const PAUSE: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[group(id = "depth")]
pub(crate) struct Flags {
    /// depth: how many jobs wait in the deep backlog
    #[arg(long, default_value_t = 1_000_000)]
    depth_jobs: usize,
    /// depth: how many shapes each namespace, queue and priority has
    #[arg(long, default_value_t = 4)]
    depth_shapes: usize,
    /// depth: how often the queue is killed at each depth
    #[arg(long, default_value_t = 5)]
    depth_failovers: usize,
}

struct Bench {
    mix: Mix,
    controller: StandIn,
    api: Api,
    calls: usize,
    waiting: usize,
    probes: usize,
}

pub(crate) async fn run(flags: &Flags) -> Vec<Verdict> {
    assert!(
        flags.depth_jobs > SHALLOW && flags.depth_shapes > 0 && flags.depth_failovers > 0,
        "--depth-jobs must be over {SHALLOW}, and --depth-shapes and --depth-failovers over 0"
    );
    let mut bench = Bench::start(flags).await;
    println!(
        "Depth: jobs of {} kinds wait for {NODES} full nodes",
        bench.mix.kinds()
    );
    let mut table = Table::new();
    table.load_preset(NOTHING).set_header([
        "Waiting",
        "Of them\nin memory",
        "Submitted\na second",
        "Submission to\nstart, ms",
        "Queue and\nmatcher, MiB",
        "Failover,\nms",
    ]);
    let mut results = Vec::new();
    for waiting in [SHALLOW, flags.depth_jobs] {
        let rate = bench.fill(waiting).await;
        let figures = bench.measure(flags.depth_failovers).await;
        let in_memory = bench.check().await;
        let counts = [waiting, in_memory, rate as usize].map(|it| it.to_string());
        table.add_row(
            counts
                .into_iter()
                .chain(figures.map(|it| format!("{it:.1}"))),
        );
        results.push(figures);
    }
    bench.controller.stop().await;
    println!("\n{table}\n");
    let names = [
        "Deep backlog: time for a job that fits to start",
        "Deep backlog: memory",
        "Deep backlog: time to fail over",
    ];
    let verdict = |(column, what): (usize, _)| Verdict {
        what,
        ratio: results[1][column] / results[0][column],
        target: Target::AtMost(2.0),
    };
    names.into_iter().enumerate().map(verdict).collect()
}

impl Bench {
    async fn start(flags: &Flags) -> Self {
        let stack = Launch::private().await.config("").start();
        let controller = StandIn::start(stack.clone(), NODES, &QUEUES).await;
        let mix = Mix::new(stack, flags.depth_shapes, Some(GPU)).await;
        let class = mix.t.priority_class("top", 1000, json!({}));
        let pod = (mix.t.pod(LASTING).pod_spec(class)).resource(GPU, &NODE_GPUS.to_string());
        let fillers = v1::Submission {
            array_size: NODES as i32,
            ..mix.t.submission(pod.manifest())
        };
        mix.submit_first(fillers).await;
        (controller.until("the nodes to fill", |it| it.started == NODES)).await;
        Self {
            api: mix.t.queue_api(),
            mix,
            controller,
            calls: 0,
            waiting: 0,
            probes: 0,
        }
    }

    /// Returns the jobs submitted a second.
    async fn fill(&mut self, waiting: usize) -> f64 {
        let (more, began) = (waiting - self.waiting, Instant::now());
        let calls = (more.div_ceil(JOBS_PER_CALL)).max(self.mix.kinds().min(more));
        let submit = async |call: usize| {
            let jobs = more / calls + usize::from(call < more % calls);
            let request = self.mix.call(self.calls + call, jobs);
            self.api.clone().batch_submit_jobs(request).await.unwrap();
        };
        stream::iter(0..calls)
            .for_each_concurrent(CLIENTS, submit)
            .await;
        (self.calls, self.waiting) = (self.calls + calls, waiting);
        more as f64 / began.elapsed().as_secs_f64()
    }

    /// The median start in milliseconds, the most memory in MiB, and the median failover.
    async fn measure(&mut self, rounds: usize) -> [f64; 3] {
        let (mut starts, mut memory, mut failovers) = (Vec::new(), 0f64, Vec::new());
        for _ in 0..rounds {
            let began = Instant::now();
            while began.elapsed() < ROUND {
                starts.push(self.probe().await);
                sleep(PAUSE).await;
            }
            let stack = &self.mix.t.stack;
            memory = memory.max(usage::together_mib(stack, &["queue", "matcher"]));
            signal(stack.pid("queue"), Signal::SIGKILL);
            failovers.push(self.probe().await);
        }
        [median(starts), memory, median(failovers)]
    }

    /// Milliseconds from the first try to submit a job until it is running. It then finishes.
    async fn probe(&mut self) -> f64 {
        self.probes += 1;
        let (t, probes) = (&self.mix.t, self.probes);
        let name = format!("probe-{probes}");
        let request = v1::SubmitJobRequest {
            submission: Some(t.submission(t.pod(&name).manifest())),
            idempotency_key: name,
            validate_only: false,
        };
        let began = Instant::now();
        while let Err(status) = self.api.submit_job(request.clone()).await {
            assert!(began.elapsed() < PATIENCE, "cannot submit: {status}");
            sleep(RETRY).await;
        }
        (self
            .controller
            .until("a start", |it| it.started == NODES + probes))
        .await;
        let took = began.elapsed();
        (self.controller.until("an end", |it| it.succeeded == probes)).await;
        took.as_secs_f64() * 1e3
    }

    /// Returns how many of the waiting jobs the leader has in memory.
    async fn check(&self) -> usize {
        let expected = [
            (
                "select count(*) from sluice.jobs where state in ('pending', 'dispatched')",
                self.waiting,
            ),
            (
                "select count(*) from dashboard.active_jobs where state = 'running'",
                NODES,
            ),
            (
                "select count(*) from sluice.jobs where closed and state = 'succeeded'",
                self.probes,
            ),
        ];
        for (sql, count) in expected {
            assert_eq!(self.mix.count(sql).await, count, "{sql}");
        }
        self.mix
            .count("select count(*) from dashboard.active_jobs")
            .await
            - NODES
    }
}
