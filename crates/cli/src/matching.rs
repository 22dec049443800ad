//! `sluice match`.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::Serialize;
use sluice_flux::{GraphLimits, Jobspec, Matcher};
use sluice_input::{LineError, Lines};
use sluice_scheduler::Policy;

const EXAMPLES: &str = r#"Steps, one a line on standard input:
  {"op":"allocate","id":1,"jobspec":{...}}  Book it at time 0, if it fits then
  {"op":"reserve","id":2,"jobspec":{...}}   Book it at the earliest time that it fits
  {"op":"satisfiable","jobspec":{...}}      Would it fit with every node idle and up?
  {"op":"cancel","id":1}
  {"op":"down","node":"node03"}             Likewise "up"

Examples:
  sluice match --graph cluster.json --jobspec job.yaml
  sluice match --graph cluster.json.gz --policy lonode < steps.jsonl"#;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The cluster, in the JSON Graph Format, plain or gzipped
    #[arg(long, value_name = "FILE")]
    graph: PathBuf,
    /// Which of the places that fit is taken
    #[arg(long, default_value = "first", value_parser = policies())]
    policy: Policy,
    /// Instead of reading steps, reserve each jobspec in these YAML or JSON files in turn
    #[arg(long, value_name = "FILE", num_args = 1..)]
    jobspec: Vec<PathBuf>,
}

fn policies() -> impl TypedValueParser<Value = Policy> {
    let policies = [
        Policy::First,
        Policy::LoNode,
        Policy::HiNode,
        Policy::Low,
        Policy::High,
    ];
    PossibleValuesParser::new(policies.map(Policy::as_str)).try_map(|word| word.parse::<Policy>())
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let graph = &args.graph;
    let matcher = load(graph, args.policy);
    let mut matcher = matcher.with_context(|| format!("cannot use the graph {graph:?}"))?;
    match args.jobspec.as_slice() {
        [] => run_steps(&mut matcher),
        paths => reserve_files(&mut matcher, paths),
    }
}

fn load(path: &Path, policy: Policy) -> anyhow::Result<Matcher> {
    Ok(Matcher::load(
        File::open(path)?,
        policy,
        GraphLimits::default(),
    )?)
}

/// The result of a step that was refused.
#[derive(Serialize)]
#[serde(tag = "status", rename = "error")]
struct Refusal {
    line: u64,
    error: String,
}

fn run_steps(matcher: &mut Matcher) -> anyhow::Result<()> {
    let mut lines = Lines::new(io::stdin()).context("cannot read the steps")?;
    let (mut refused, mut first) = (0_u64, None);
    loop {
        let answer = match lines.advance() {
            Ok(false) => break,
            Ok(true) => matcher
                .step(&lines.line())
                .map_err(|error| error.to_string()),
            Err(error @ LineError::TooLong) => Err(error.to_string()),
            Err(error) => bail!("cannot read line {} of the steps: {error}", lines.number()),
        };
        match answer {
            Ok(answer) => print(&answer)?,
            Err(error) => {
                let line = lines.number();
                let refusal = Refusal { line, error };
                print(&refusal)?;
                refused += 1;
                first.get_or_insert(refusal);
            }
        }
    }
    match (first, refused) {
        (None, _) => Ok(()),
        (Some(Refusal { line, error }), 1) => bail!("line {line}: {error}"),
        (Some(Refusal { line, error }), _) => {
            bail!("{refused} steps were refused, the first on line {line}: {error}")
        }
    }
}

fn reserve_files(matcher: &mut Matcher, paths: &[PathBuf]) -> anyhow::Result<()> {
    let mut id = 0;
    for path in paths {
        let context = || format!("cannot use the jobspec {path:?}");
        for jobspec in read_jobspecs(path).with_context(context)? {
            id += 1;
            print(&matcher.reserve_step(id, jobspec).with_context(context)?)?;
        }
    }
    Ok(())
}

fn read_jobspecs(path: &Path) -> anyhow::Result<Vec<Jobspec>> {
    let mut bytes = Vec::new();
    let text = sluice_input::decode(File::open(path)?)?;
    text.take(Jobspec::MAX_BYTES as u64 + 1)
        .read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    Jobspec::parse_all(&text).map_err(|error| crate::documents::diagnosed(error, &text))
}

/// Flushes, so that another program can wait for each result before it writes the next step.
fn print(result: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(result)?;
    line.push(b'\n');
    let mut stdout = io::stdout().lock();
    stdout.write_all(&line)?;
    stdout.flush()
}
