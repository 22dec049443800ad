//! Whether throughput holds, and tables and memory level off, as jobs are submitted, run and pruned.

use std::time::{Duration, Instant};

use comfy_table::{Table, presets::NOTHING};
use tokio::time::timeout;

use crate::{
    harness::Launch,
    mix::{JOBS_PER_CALL, Mix, QUEUES},
    stand_in::StandIn,
    usage,
    verdicts::{Target, Verdict},
};

const CONFIG: &str = "[queue]\nretention = \"5s\"\n";
const NODES: usize = 1000;
const SHAPES: usize = 4;
/// Submission pauses at this many, so that it lasts the whole run.
const MOST_UNFINISHED: usize = 10_000;
const PARTS: usize = 10;
const SAMPLE_PERIOD: Duration = Duration::from_secs(2);
const PROCESSES: [&str; 3] = ["queue", "matcher", "postgres"];
const TABLE_BYTES: &str = "select sum(pg_total_relation_size(oid))::bigint from pg_class
                           where relnamespace = 'sluice'::regnamespace and relkind = 'r'";
const ROWS: &str = "select (select count(*) from sluice.jobs) + (select count(*) from sluice.transitions)
                    + (select count(*) from sluice.assignments) + (select count(*) from sluice.submissions)";

#[derive(clap::Args)]
#[group(id = "churn")]
pub(crate) struct Flags {
    /// churn: how many jobs are submitted, run and pruned
    #[arg(long, default_value_t = 1_000_000)]
    churn_jobs: usize,
}

/// A tenth of the jobs.
#[derive(Default)]
struct Part {
    seconds: f64,
    cpu: [f64; 3],
    /// The most that was seen.
    tables_mib: f64,
    memory_mib: f64,
}

pub(crate) async fn run(flags: &Flags) -> Vec<Verdict> {
    let (jobs, step) = (flags.churn_jobs, PARTS * JOBS_PER_CALL);
    assert!(
        jobs > 0 && jobs.is_multiple_of(step),
        "--churn-jobs must be a multiple of {step}"
    );
    println!("Churn: {jobs} jobs on {NODES} nodes");
    let stack = Launch::private().await.config(CONFIG).start();
    let controller = StandIn::start(stack.clone(), NODES, &QUEUES).await;
    let mix = Mix::new(stack, SHAPES, None).await;
    mix.submit_first(mix.t.submission(mix.t.pod("first").manifest()))
        .await;
    controller
        .until("the first job", |it| it.succeeded == 1)
        .await;

    let submit = async {
        let mut api = mix.t.queue_api();
        for call in 0..jobs / JOBS_PER_CALL {
            let due = ((call + 1) * JOBS_PER_CALL).saturating_sub(MOST_UNFINISHED);
            controller
                .until("jobs to end", |it| it.succeeded >= due)
                .await;
            api.batch_submit_jobs(mix.call(call, JOBS_PER_CALL))
                .await
                .unwrap();
        }
    };
    let watch = async {
        let mut parts = Vec::new();
        for part in 1..=PARTS {
            parts.push(measure(&mix, &controller, 1 + part * jobs / PARTS).await);
        }
        parts
    };
    let ((), parts) = tokio::join!(submit, watch);
    let tally = controller.tally();
    assert_eq!(
        [tally.placed, tally.started, tally.succeeded],
        [1 + jobs; 3]
    );
    let is_pruned = async || mix.count(ROWS).await == 0;
    mix.t.eventually("every job to be pruned", is_pruned).await;
    controller.stop().await;
    print(&parts, jobs / PARTS);
    judge(&parts)
}

async fn measure(mix: &Mix, controller: &StandIn, until: usize) -> Part {
    let stack = &mix.t.stack;
    let cpu = || PROCESSES.map(|name| usage::cpu(stack, &[name]).as_secs_f64());
    let (began, before, mut part) = (Instant::now(), cpu(), Part::default());
    let mut end = std::pin::pin!(controller.until("jobs to end", |it| it.succeeded >= until));
    loop {
        let is_over = timeout(SAMPLE_PERIOD, &mut end).await.is_ok();
        let tables = mix.count(TABLE_BYTES).await as f64 / f64::from(1 << 20);
        let memory = usage::together_mib(stack, &["queue", "matcher"]);
        part.tables_mib = part.tables_mib.max(tables);
        part.memory_mib = part.memory_mib.max(memory);
        if is_over {
            let after = cpu();
            part.cpu = [0, 1, 2].map(|it| after[it] - before[it]);
            part.seconds = began.elapsed().as_secs_f64();
            return part;
        }
    }
}

fn print(parts: &[Part], jobs: usize) {
    let mut table = Table::new();
    table.load_preset(NOTHING).set_header([
        "Jobs",
        "A second",
        "Tables and\nindexes, MiB",
        "Queue and\nmatcher, MiB",
        "CPU ms a job:\nqueue",
        "\nmatcher",
        "\nPostgres",
    ]);
    for (number, part) in (1..).zip(parts) {
        let (done, rate) = ((number * jobs) as f64, jobs as f64 / part.seconds);
        let figures = [done, rate, part.tables_mib, part.memory_mib].map(|it| format!("{it:.0}"));
        let cpu = part.cpu.map(|it| format!("{:.3}", it * 1e3 / jobs as f64));
        table.add_row(figures.into_iter().chain(cpu));
    }
    println!("\n{table}\n");
}

/// What grew without end would be twice as large in the second half as in the first.
fn judge(parts: &[Part]) -> Vec<Verdict> {
    let seconds = |parts: &[Part]| parts.iter().map(|it| it.seconds).sum::<f64>();
    let growth = |what, of: fn(&Part) -> f64| {
        let peak = |parts: &[Part]| parts.iter().map(of).fold(0.0, f64::max);
        Verdict {
            what,
            ratio: peak(&parts[PARTS / 2..]) / peak(&parts[..PARTS / 2]),
            target: Target::AtMost(1.2),
        }
    };
    vec![
        Verdict {
            what: "Churn: throughput, last fifth to first",
            ratio: seconds(&parts[..PARTS / 5]) / seconds(&parts[PARTS - PARTS / 5..]),
            target: Target::AtLeast(0.8),
        },
        growth("Churn: tables, second half to first", |it| it.tables_mib),
        growth("Churn: memory, second half to first", |it| it.memory_mib),
    ]
}
