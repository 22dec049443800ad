//! Times the matcher on the workloads of `fluxion/workload.py`, against Fluxion's recorded figures.
//!
//! `cargo bench -p sluice-flux -- [FOLDER]`, where FOLDER holds `workload.py` and its README, and is
//! `../shared/fluxion` by default. It fails if a target is missed.

use std::{
    env, fs,
    fs::File,
    path::{Path, PathBuf},
    process::Command,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sluice_flux::{GraphLimits, Matcher};

/// As in the baseline, each step counts its fastest run.
const RUNS: usize = 5;
const SMALL: u32 = 1_000;
const LARGE: u32 = 30_000;
/// Each policy, with how many times faster than Fluxion it must be.
const TARGETS: [(&str, f64); 2] = [("first", 20.0), ("lonode", 300.0)];

/// One run, in a process of its own so that its peak memory is its own.
#[derive(Serialize, Deserialize)]
struct Run {
    load_seconds: f64,
    /// Absent where there is no `/proc`.
    peak_mib: Option<f64>,
    allocate_micros: Vec<f64>,
    reserve_micros: Vec<f64>,
}

struct Baseline {
    mean_allocate_micros: f64,
    mean_reserve_micros: f64,
    peak_mib: f64,
}

fn main() -> Result<()> {
    let args: Vec<_> = env::args().skip(1).filter(|arg| arg != "--bench").collect();
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    match args.as_slice() {
        [flag, workload, policy] if flag == "--once" => {
            println!(
                "{}",
                serde_json::to_string(&run_once(Path::new(workload), policy)?)?
            );
            Ok(())
        }
        [folder] => compare(&checkout.join(folder)),
        _ => compare(&checkout.join("../shared/fluxion")),
    }
}

fn compare(folder: &Path) -> Result<()> {
    let readme = fs::read_to_string(folder.join("README.md"));
    let readme = readme.with_context(|| format!("cannot read the baseline in {folder:?}"))?;
    let (small, large) = (generate(folder, SMALL)?, generate(folder, LARGE)?);
    let mut missed = 0;
    for (policy, speedup) in TARGETS {
        let fluxion = baseline(&readme, policy).context("the baseline has no row for a policy")?;
        let (small, large) = (fastest(&small, policy)?, fastest(&large, policy)?);
        println!("{policy}");
        describe(SMALL, &small);
        describe(LARGE, &large);
        let theirs = fluxion.mean_allocate_micros * small.allocate_micros.len() as f64
            + fluxion.mean_reserve_micros * small.reserve_micros.len() as f64;
        let faster = theirs / total(&small);
        let growth = median(&large.allocate_micros) / median(&small.allocate_micros);
        let mut judge = |met: bool, claim: String| {
            println!("  {} {claim}", if met { "met:   " } else { "MISSED:" });
            missed += u32::from(!met);
        };
        judge(
            faster >= speedup,
            format!("{faster:.0} times Fluxion's speed (at least {speedup})"),
        );
        judge(
            growth <= 2.0,
            format!("the median allocation grows {growth:.2} times (at most 2)"),
        );
        if let Some(share) = small.peak_mib.map(|peak| peak / fluxion.peak_mib) {
            judge(
                share <= 0.1,
                format!("{share:.3} of Fluxion's memory (at most 0.1)"),
            );
        }
    }
    ensure!(missed == 0, "{missed} targets were missed");
    Ok(())
}

/// Workloads depend only on their size, and a large one is slow to make, so they are kept.
fn generate(folder: &Path, nodes: u32) -> Result<PathBuf> {
    let workload = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("workload-{nodes}"));
    if !workload.is_dir() {
        eprintln!("making a workload of {nodes} nodes");
        let partial = workload.with_extension("partial");
        let mut python = Command::new("python3");
        python
            .arg(folder.join("workload.py"))
            .arg(nodes.to_string())
            .arg(&partial);
        ensure!(
            python.status().context("cannot run python3")?.success(),
            "workload.py failed"
        );
        fs::rename(partial, &workload)?;
    }
    Ok(workload)
}

/// From a row such as `| 1,000 | first | 536/956 | 963/3,218 | 1.02 | 271 |`, which has median/mean.
fn baseline(readme: &str, policy: &str) -> Option<Baseline> {
    let readme = readme.replace([',', ' '], "");
    let start = format!("|{SMALL}|{policy}|");
    let row = readme.lines().find_map(|line| line.strip_prefix(&start))?;
    let figures: Vec<f64> = row
        .split(['|', '/'])
        .filter_map(|cell| cell.parse().ok())
        .collect();
    let [_, mean_allocate_micros, _, mean_reserve_micros, _, peak_mib] = figures.try_into().ok()?;
    Some(Baseline {
        mean_allocate_micros,
        mean_reserve_micros,
        peak_mib,
    })
}

fn fastest(workload: &Path, policy: &str) -> Result<Run> {
    let run = || -> Result<Run> {
        let mut child = Command::new(env::current_exe()?);
        let output = child.arg("--once").arg(workload).arg(policy).output()?;
        ensure!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(serde_json::from_slice(&output.stdout)?)
    };
    let mut best = run()?;
    for _ in 1..RUNS {
        let next = run()?;
        best.load_seconds = best.load_seconds.min(next.load_seconds);
        let bests = best
            .allocate_micros
            .iter_mut()
            .chain(&mut best.reserve_micros);
        for (best, next) in bests.zip(next.allocate_micros.iter().chain(&next.reserve_micros)) {
            *best = best.min(*next);
        }
    }
    Ok(best)
}

fn run_once(workload: &Path, policy: &str) -> Result<Run> {
    let started = Instant::now();
    let graph = File::open(workload.join("graph.json"))?;
    let mut matcher = Matcher::load(graph, policy.parse()?, GraphLimits::default())?;
    let load_seconds = started.elapsed().as_secs_f64();
    let (mut allocate_micros, mut reserve_micros) = (Vec::new(), Vec::new());
    for step in fs::read_to_string(workload.join("steps.jsonl"))?.lines() {
        let micros = matcher.step(step)?.micros;
        match step.contains(r#""op":"reserve""#) {
            true => reserve_micros.push(micros),
            false => allocate_micros.push(micros),
        }
    }
    Ok(Run {
        load_seconds,
        peak_mib: peak_mib(),
        allocate_micros,
        reserve_micros,
    })
}

fn peak_mib() -> Option<f64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
}

fn describe(nodes: u32, run: &Run) {
    let figures = |micros: &[f64]| {
        let mean = micros.iter().sum::<f64>() / micros.len() as f64;
        format!("{:.1}/{mean:.1}", median(micros))
    };
    println!(
        "  {nodes} nodes: allocate {} µs and reserve {} µs (median/mean), {:.1} ms in all; \
         load {:.2} s, peak RSS {}",
        figures(&run.allocate_micros),
        figures(&run.reserve_micros),
        total(run) / 1000.0,
        run.load_seconds,
        run.peak_mib
            .map_or("unknown".into(), |peak| format!("{peak:.1} MiB")),
    );
}

fn total(run: &Run) -> f64 {
    run.allocate_micros.iter().chain(&run.reserve_micros).sum()
}

fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_unstable_by(f64::total_cmp);
    sorted.get(sorted.len() / 2).copied().unwrap_or(f64::NAN)
}
