//! Prints what was submitted, or when it would start.

use std::io::{self, BufWriter, IsTerminal, Write};

use jiff::Timestamp;
use serde::Serialize;
use sluice_proto::v1::{Forecast, Job, SubmitJobResponse};
use sluice_workloads::keys;

use super::{Args, Format};
use crate::{
    show::{
        Documents, Syntax,
        record::{Figure, Interval, Moment, Record, figures, moment, present},
        words,
    },
    terminal::printable,
};

/// On a terminal, a longer array gets one line.
const LONGEST_LISTED_ARRAY: usize = 10;
const MOST_NODES: usize = 5;

/// Every job that a submission made. The server sends only an array's first, which the rest are like.
pub(super) fn jobs(result: &SubmitJobResponse) -> Vec<Job> {
    let Some(first) = &result.job else {
        return Vec::new();
    };
    let (Some(array), Some(_)) = (first.labels.get(keys::ARRAY), first.array_index) else {
        return vec![first.clone()];
    };
    let member = |(&id, index)| Job {
        id,
        name: format!("{array}-{index}"),
        array_index: Some(index),
        ..first.clone()
    };
    result.job_ids.iter().zip(0..).map(member).collect()
}

pub(super) fn submitted(results: &[SubmitJobResponse], args: &Args) -> anyhow::Result<()> {
    if args.output.is_some() {
        return records(&Vec::from_iter(results.iter().flat_map(jobs)), args);
    }
    let is_terminal = io::stdout().is_terminal();
    print_lines(results.iter().flat_map(|result| {
        // A retry of our own is replayed too, but that is no news to the user.
        let deed = match result.replayed && args.idempotency_key.is_some() {
            true => "already submitted",
            false => "submitted",
        };
        let line = |job: &Job| format!("job/{} {deed} (id {})", job.name, job.id);
        match &jobs(result)[..] {
            all @ [first, .., last] if is_terminal && all.len() > LONGEST_LISTED_ARRAY => {
                let (names, ids) = ((&first.name, &last.name), (first.id, last.id));
                vec![format!(
                    "job/{} to job/{} {deed} (ids {} to {})",
                    names.0, names.1, ids.0, ids.1
                )]
            }
            all => all.iter().map(line).collect(),
        }
    }))
}

/// In the format that `-o` asks for.
pub(super) fn records(jobs: &[Job], args: &Args) -> anyhow::Result<()> {
    match syntax(args) {
        Some(syntax) => print_documents(syntax, &Vec::from_iter(jobs.iter().map(Record::from))),
        None => print_lines(jobs.iter().map(|job| format!("job/{}", job.name))),
    }
}

#[derive(Serialize)]
struct Trial<'a> {
    #[serde(flatten)]
    job: Record<'a>,
    forecast: Outlook<'a>,
}

#[derive(Serialize)]
struct Outlook<'a> {
    start: Option<Moment>,
    start_by: Option<Moment>,
    start_promised: bool,
    expected_runtime: Option<Interval>,
    runtime_basis: Option<&'a str>,
    reason_code: Option<&'a str>,
    reason_message: Option<&'a str>,
    reason_figures: Vec<Figure<'a>>,
    pool: Option<&'a str>,
    nodes: &'a [String],
}

pub(super) fn forecasts(results: &[SubmitJobResponse], args: &Args) -> anyhow::Result<()> {
    let unknown = Forecast::default();
    let trials = (results.iter())
        .filter_map(|it| Some((it.job.as_ref()?, it.forecast.as_ref().unwrap_or(&unknown))));
    if let Some(syntax) = syntax(args) {
        let trials = trials.map(|(job, forecast)| Trial {
            job: job.into(),
            forecast: Outlook {
                start: forecast.start_time.and_then(moment),
                start_by: forecast.start_by_time.and_then(moment),
                start_promised: forecast.start_promised,
                expected_runtime: forecast.expected_runtime.map(Interval),
                runtime_basis: present(&forecast.runtime_basis),
                reason_code: forecast.reason.as_ref().map(|it| it.code.as_str()),
                reason_message: forecast.reason.as_ref().map(|it| it.message.as_str()),
                reason_figures: figures(forecast.reason.as_ref()),
                pool: present(&forecast.pool),
                nodes: &forecast.nodes,
            },
        });
        return print_documents(syntax, &Vec::from_iter(trials));
    }
    print_lines(trials.map(|(job, forecast)| {
        let outlook = outlook(forecast, Timestamp::now());
        match (args.output, args.array) {
            (Some(_), _) => format!("job/{}", job.name),
            (None, None | Some(1)) => format!("job/{} {outlook} (dry run)", job.name),
            (None, Some(size)) => format!("job/{} {outlook} (dry run; first of {size})", job.name),
        }
    }))
}

fn outlook(forecast: &Forecast, now: Timestamp) -> String {
    let mut text = match (forecast.start_time.and_then(moment), &forecast.reason) {
        (Some(_), None) => "would start now".into(),
        (Some(start), Some(_)) => format!("would start {}", words::due(start, now)),
        (None, _) => "would wait, with no estimate".into(),
    };
    if !forecast.nodes.is_empty() {
        text += &format!(" on {}", words::few(&forecast.nodes, MOST_NODES));
    }
    if !forecast.pool.is_empty() && forecast.start_time.is_some() {
        text += &format!(" in the pool {}", forecast.pool);
    }
    if let Some(reason) = &forecast.reason {
        if let Some(time) = forecast.start_by_time.and_then(moment) {
            let kind = if forecast.start_promised {
                "promised"
            } else {
                "expected"
            };
            text += &format!(", {kind} by {time}");
        }
        text += &format!(": {}", words::reason(reason));
    }
    text
}

fn syntax(args: &Args) -> Option<Syntax> {
    match args.output? {
        Format::Json => Some(Syntax::Json),
        Format::Yaml => Some(Syntax::Yaml),
        Format::Name => None,
    }
}

/// As kubectl does: one object for one, and a list for several.
fn print_documents(syntax: Syntax, items: &[impl Serialize]) -> anyhow::Result<()> {
    match items {
        [one] => Documents::new(syntax).write(io::stdout(), one),
        _ => Documents::new(syntax).write_list(io::stdout(), items),
    }
}

fn print_lines(lines: impl Iterator<Item = String>) -> anyhow::Result<()> {
    let mut out = BufWriter::new(io::stdout());
    for line in lines {
        writeln!(out, "{}", printable(&line))?;
    }
    Ok(out.flush()?)
}
