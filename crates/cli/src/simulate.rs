//! `sluice simulate`.

mod queues;
mod report;

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    num::NonZeroU32,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, anyhow};
use clap::{
    ValueEnum,
    builder::{PossibleValuesParser, TypedValueParser},
};
use indicatif::{ProgressBar, ProgressStyle};
use sluice_scheduler::{Backfill, Settings};
use sluice_simulator::{Column, Run, Sharing, Trace, Workload, chart};

use crate::terminal::unless_closed;

const EXAMPLES: &str = "\
Examples:
  sluice simulate --swf log.swf.gz --svg policies.svg
  sluice simulate --swf log.swf --processors 128 --policy easy -o json
  sluice simulate --swf log.swf --queues queues.yaml --queue-by user
  sacct -a -X -P -S now-30days -o JobID,Submit,Start,End,Elapsed,Timelimit,AllocCPUS,User,JobName |
    sluice simulate --sacct - --policy easy,learned";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    source: Source,
    /// The machine's size [default: the trace's MaxProcs, or else its peak use]
    #[arg(long, value_name = "N")]
    processors: Option<NonZeroU32>,
    /// The policies to compare, separated by commas [default: all]
    #[arg(long, value_delimiter = ',', value_parser = policies())]
    policy: Vec<Backfill>,
    /// How many waiting jobs may hold a reservation [default: the policy's own]
    #[arg(long, value_name = "N")]
    reservation_depth: Option<u32>,
    /// The time limit of jobs that have none in the trace, such as 24h
    #[arg(long, value_name = "DURATION", value_parser = limit)]
    default_duration: Option<Duration>,
    /// Replay the trace as if no job had stated a time limit, as on Kubernetes
    #[arg(long)]
    ignore_limits: bool,
    #[command(flatten)]
    queues: queues::Args,
    /// Print this instead of the usual table
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    /// Also draw utilization and waits in this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Source {
    /// A trace in the Standard Workload Format, plain or gzipped; - for standard input
    #[arg(long, value_name = "FILE")]
    swf: Option<PathBuf>,
    /// The output of Slurm's `sacct -P`, plain or gzipped; - for standard input
    #[arg(long, value_name = "FILE")]
    sacct: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Json,
}

fn policies() -> impl TypedValueParser<Value = Backfill> {
    let words = Backfill::ALL.iter().map(|policy| policy.as_str());
    PossibleValuesParser::new(words).try_map(|word| word.parse::<Backfill>())
}

fn limit(text: &str) -> Result<Duration, &'static str> {
    let limit = humantime::parse_duration(text).ok();
    let limit = limit.filter(|limit| limit.as_secs() > 0);
    limit.ok_or("expected 1s or more, with a unit, as in 90m or 24h")
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let path = args.source.swf.as_ref().or(args.source.sacct.as_ref());
    let path = path.context("give a trace with --swf or --sacct")?;
    let sharing = args.queues.load()?;
    let workload =
        load(path, &args, sharing).with_context(|| format!("cannot use the trace {path:?}"))?;
    report::note_adjustments(workload.census());
    let runs = replay(&workload, &args)?;

    let summaries: Vec<_> = runs.iter().map(Run::summary).collect();
    let text = match args.output {
        None => report::table(workload.census(), &summaries),
        Some(Format::Json) => report::json(workload.census(), &summaries)?,
    };
    unless_closed(writeln!(io::stdout(), "{text}").map_err(Into::into))?;
    if let Some(svg) = &args.svg {
        let name = path.file_name().filter(|name| *name != "-");
        let name = name.map_or("standard input".into(), |name| name.to_string_lossy());
        fs::write(svg, chart(&name, &runs)).with_context(|| format!("cannot write {svg:?}"))?;
    }
    Ok(())
}

fn load(path: &Path, args: &Args, sharing: Option<Sharing>) -> anyhow::Result<Workload> {
    let source: Box<dyn Read> = match path.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => Box::new(File::open(path)?),
    };
    let column = args.queues.queue_by;
    let mut trace = match (&args.source.swf, &sharing) {
        (Some(_), Some(_)) => Trace::from_swf_by(source, column.unwrap_or(Column::Group))?,
        (None, Some(_)) => Trace::from_sacct_by(source, column.unwrap_or(Column::Account))?,
        (Some(_), None) => Trace::from_swf(source)?,
        (None, None) => Trace::from_sacct(source)?,
    };
    if args.ignore_limits {
        trace.ignore_limits();
    }
    let (processors, limit) = (args.processors, args.default_duration);
    Ok(match sharing {
        Some(sharing) => Workload::shared(trace, processors, limit, sharing)?,
        None => Workload::new(trace, processors, limit)?,
    })
}

/// Each policy gets a thread. The bar shows only on a terminal.
fn replay<'a>(workload: &'a Workload, args: &Args) -> anyhow::Result<Vec<Run<'a>>> {
    let asked = match args.policy.as_slice() {
        [] => Backfill::ALL,
        some => some,
    };
    let mut policies = Vec::new();
    for policy in asked {
        if !policies.contains(policy) {
            policies.push(*policy);
        }
    }
    let style = ProgressStyle::with_template("replaying {wide_bar} {percent}% {elapsed}")?;
    let bar = ProgressBar::new((workload.census().jobs * policies.len()) as u64).with_style(style);
    let replay = |backfill| {
        let settings = Settings {
            backfill,
            reservation_depth: args.reservation_depth,
            ..Settings::default()
        };
        let run = match args.output {
            Some(Format::Json) => workload.replay_with_estimates(settings, || bar.inc(1)),
            None => workload.replay(settings, || bar.inc(1)),
        };
        run.with_context(|| format!("cannot replay under {backfill}"))
    };
    let runs = thread::scope(|scope| {
        let spawn = |policy| scope.spawn(move || replay(policy));
        let threads: Vec<_> = policies.into_iter().map(spawn).collect();
        let joined = threads.into_iter().map(|thread| thread.join());
        joined
            .map(|run| run.map_err(|_| anyhow!("the scheduler failed"))?)
            .collect()
    });
    bar.finish_and_clear();
    runs
}
