//! `sluice submit`.

mod batches;
mod files;
mod gangs;
mod plan;
mod progress;
mod receipt;
mod wait;

use std::{path::PathBuf, process::ExitCode};

use clap::{ValueEnum, builder::NonEmptyStringValueParser};
use sluice_workloads::keys;

use crate::{client::Client, names, terminal::unless_closed};

const EXAMPLES: &str = "\
Examples:
  sluice submit -f train.yaml                      One Pod or Job, or several
  sluice submit -f jobs/ -n research               Every manifest in a directory, all or none
  sluice submit -f train.yaml --dry-run            When and where would it start?
  sluice submit -f train.yaml --wait               Exit with the job's own exit code
  sluice submit -f trial.yaml --array 100          trial-0 to trial-99, told SLUICE_ARRAY_INDEX
  sluice submit -f train.yaml --queue gpu --duration 90m --label team=vision
  kubectl create job hello --image busybox --dry-run=client -o yaml | sluice submit -f -

Pods that share the key sluice.dev/group are submitted as one gang.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// Pod and Job manifests: a YAML or JSON file, a directory of them, or - for standard input
    #[arg(short, long = "filename", value_name = "FILE", required = true, num_args = 1..)]
    files: Vec<PathBuf>,
    /// Also read the directories within a directory
    #[arg(short = 'R', long)]
    recursive: bool,
    /// The namespace of manifests that name none [default: default]
    #[arg(short, long, value_parser = NonEmptyStringValueParser::new())]
    namespace: Option<String>,
    /// The job's name, in place of its manifest's
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// Make N jobs of each, named NAME-0 and up
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..=i64::from(batches::MOST_JOBS)))]
    array: Option<i32>,
    /// The queue, in place of sluice.dev/queue
    #[arg(long, value_parser = names::queue)]
    queue: Option<String>,
    /// The pools that it may run in, separated by commas, in place of sluice.dev/pool
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pool: Option<String>,
    /// Its time limit, such as 90m or 2-00:00:00, in place of sluice.dev/duration
    #[arg(long, value_parser = duration)]
    duration: Option<String>,
    /// Labels to add; repeat it, or separate them with commas
    #[arg(short, long = "label", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label)]
    labels: Vec<(String, String)>,
    /// Makes the command safe to repeat: for a day, the same key submits nothing new
    #[arg(long, value_name = "KEY", value_parser = batches::key)]
    idempotency_key: Option<String>,
    /// Check the manifests and say when each would start, but submit nothing
    #[arg(long, conflicts_with = "wait")]
    dry_run: bool,
    /// Wait until the jobs have ended, and exit with the code of the first to fail
    #[arg(long)]
    wait: bool,
    /// Print this instead of a line for each job
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Json,
    Yaml,
    Name,
}

fn duration(text: &str) -> Result<String, String> {
    keys::duration(text).map(|_| text.trim().into())
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    let (key, value) = pair.ok_or("expected KEY=VALUE, such as team=vision")?;
    Ok((key.trim().into(), value.trim().into()))
}

pub(crate) async fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let client = &Client::from_env()?;
    let planned = plan::plan(files::read(&args.files, args.recursive)?, args)?;
    let (results, outcome) = batches::send(client, &planned, args).await;
    if args.dry_run {
        outcome?;
        unless_closed(receipt::forecasts(&results, args))?;
        return Ok(ExitCode::SUCCESS);
    }
    let will_wait = args.wait && outcome.is_ok();
    // A document is printed once, and a job's end is of more use than its beginning.
    let prints_later = will_wait && matches!(args.output, Some(Format::Json | Format::Yaml));
    if !results.is_empty() && !prints_later {
        unless_closed(receipt::submitted(&results, args))?;
    }
    outcome?;
    if !will_wait {
        return Ok(ExitCode::SUCCESS);
    }
    let jobs = results.iter().flat_map(receipt::jobs).collect();
    let Some(ended) = wait::until_ended(client, jobs).await? else {
        return Ok(ExitCode::from(wait::INTERRUPTED));
    };
    if prints_later {
        unless_closed(receipt::records(&ended, args))?;
    }
    Ok(ExitCode::from(wait::exit_code(&ended)))
}
