//! Trivial pods through the whole path, beside the same containers by plain `sbatch`.
//!
//! Both run on one Slurm, one after the other. Each is timed from its first submission until its
//! last result is known: in Postgres for Sluice, and in `squeue` for `sbatch`.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use serde_json::json;
use tokio::{
    process::Command,
    time::{sleep, timeout},
};

use crate::{
    CONCURRENCY,
    harness::{Launch, Output, Scope, images},
};

const TARGET: f64 = 0.9;
/// As many as the bridge runs at once.
const SBATCHES: usize = 4;
const PAUSE: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_hours(1);

#[derive(clap::Args)]
#[group(id = "slurm")]
pub(crate) struct Flags {
    /// slurm: how many pods, and how many plain jobs
    #[arg(long, default_value_t = 300)]
    slurm_pods: usize,
    /// slurm: each pod's request. Slurm rounds it up, so less than 1 lets pods wait in its queue
    #[arg(long, default_value = "1")]
    slurm_cpu: String,
}

pub(crate) async fn run(flags: &Flags) {
    let (count, home) = (flags.slurm_pods, tempfile::tempdir().unwrap());
    let image = images::busybox_sif(home.path());
    let stack = Launch::private().await.config("").arg("--slurm").start();
    let t = Scope::named(stack, "default").await;
    let plain = timeout(PATIENCE, by_sbatch(&t, &image, count))
        .await
        .unwrap();
    let ours = timeout(PATIENCE, by_sluice(&t, &image, count, &flags.slurm_cpu))
        .await
        .unwrap();
    println!("{count} trivial containers on Slurm");
    for (name, took) in [("sbatch", plain), ("Sluice", ours)] {
        let seconds = took.as_secs_f64();
        println!(
            "  {name}  {seconds:7.1} s  {:6.2} a second",
            count as f64 / seconds
        );
    }
    let ratio = plain.div_duration_f64(ours);
    let verdict = if ratio >= TARGET { "met" } else { "MISSED" };
    println!(
        "Sluice has {:.0}% of sbatch's throughput: the target of {:.0}% is {verdict}\n",
        ratio * 100.0,
        TARGET * 100.0
    );
}

async fn by_sbatch(t: &Scope, image: &Path, count: usize) -> Duration {
    let apptainer = images::apptainer();
    let path = format!(
        "{}:{}",
        apptainer.parent().unwrap().display(),
        t.stack.var("PATH")
    );
    let script = format!(
        "apptainer exec --userns --containall '{}' true",
        image.display()
    );
    let submit = async |_| {
        let mut sbatch = Command::from(t.stack.command("sbatch"));
        sbatch
            .env("PATH", &path)
            .current_dir(image.parent().unwrap());
        let output = sbatch
            .args(["--cpus-per-task=1", "--wrap", &script])
            .output()
            .await;
        assert!(output.as_ref().unwrap().status.success(), "{output:?}");
    };
    let began = Instant::now();
    stream::iter(0..count)
        .for_each_concurrent(SBATCHES, submit)
        .await;
    let squeue = |states| Output::of(t.stack.command("squeue").args(["-h", "-t", states])).ok();
    while !squeue("PD,R,CG,CF").is_empty() {
        sleep(PAUSE).await;
    }
    let took = began.elapsed();
    assert_eq!(squeue("F,CA,NF,TO,OOM"), "", "plain jobs failed");
    took
}

async fn by_sluice(t: &Scope, image: &Path, count: usize, cpu: &str) -> Duration {
    let create = async |number| {
        let pod = t.pod(&format!("p{number}")).key("pool", "slurm").cpu(cpu);
        pod.container(json!({"image": image, "command": ["true"]}))
            .create()
            .await;
    };
    let began = Instant::now();
    stream::iter(0..count)
        .for_each_concurrent(CONCURRENCY, create)
        .await;
    let finished = async || {
        let query = sqlx::query_scalar("SELECT count(finished_at) FROM dashboard.jobs");
        usize::try_from(query.fetch_one(&t.database).await.unwrap_or(0i64)).unwrap()
    };
    while finished().await < count {
        sleep(PAUSE).await;
    }
    let took = began.elapsed();
    for job in t.rows().await {
        assert_eq!(job.state, "succeeded", "{job:?}");
    }
    took
}
