//! `sluice get jobs`: what to fetch.

use std::io;

use anyhow::bail;
use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};
use sluice_model::State;
use sluice_proto::v1::{Job, JobState, JobView, ListJobsRequest};
use tonic::Code;

use super::{
    Format, Options,
    output::Output,
    watch::{self, Watched},
};
use crate::{
    client::Client,
    names,
    show::record::Record,
    terminal::{self, Palette, Problems},
};

#[derive(Default, clap::Args)]
pub(super) struct Args {
    /// For each, the newest job of that name in the namespace, or else that id's, or that array's
    #[arg(value_name = "NAME|ID", value_parser = names::job, conflicts_with_all = ["state", "queue", "selector"])]
    jobs: Vec<String>,
    /// Only jobs in these states, separated by commas
    #[arg(long, value_delimiter = ',', value_parser = state_parser())]
    state: Vec<State>,
    /// Only jobs of this queue
    #[arg(long)]
    queue: Option<String>,
    /// Only jobs with these labels, as kubectl takes them
    #[arg(short = 'l', long, value_parser = NonEmptyStringValueParser::new())]
    selector: Option<String>,
}

impl Args {
    pub(super) fn named(jobs: Vec<String>) -> Self {
        Self {
            jobs,
            ..Self::default()
        }
    }
}

fn state_parser() -> impl TypedValueParser<Value = State> {
    PossibleValuesParser::new(State::ALL.iter().map(|state| state.as_str()))
        .try_map(|word| State::parse(&word).ok_or("not a state"))
}

pub(super) async fn run(client: &Client, args: &Args, options: &Options) -> anyhow::Result<()> {
    let view = match options.output {
        None | Some(Format::Name) => JobView::Basic,
        Some(_) => JobView::Full,
    };
    let (mut subjects, mut problems) = (Vec::new(), Problems::default());
    if args.jobs.is_empty() {
        subjects.push(Watched::list(client, listing(args, view, options)).await?);
    }
    for job in &args.jobs {
        subjects.extend(problems.check(find(client, job, view, options).await));
    }
    if subjects.is_empty() {
        return problems.finish();
    }
    let mut output = Output::new::<Record>(options, io::stdout(), Palette::stdout());
    let jobs = subjects.iter().flat_map(Watched::jobs);
    let records = Vec::from_iter(jobs.map(Record::from));
    if options.watch || (args.jobs.len() == 1 && matches!(subjects[..], [Watched::One(_)])) {
        output.each(&records)?;
    } else if records.is_empty() && output.is_table() {
        terminal::remark(&match options.all_namespaces {
            true => "No jobs found.".into(),
            false => format!("No jobs found in the namespace {}.", options.namespace),
        });
    } else {
        output.list(&records)?;
    }
    problems.finish()?;
    if !options.watch {
        return Ok(());
    }
    let show = |jobs: &[Job]| output.each(&Vec::from_iter(jobs.iter().map(Record::from)));
    watch::follow(client, subjects, &args.state, view, show).await
}

async fn find(
    client: &Client,
    job: &str,
    view: JobView,
    options: &Options,
) -> anyhow::Result<Watched> {
    let found = match (options.all_namespaces, job.parse()) {
        (false, _) => client.find_job(&options.namespace, job, view).await,
        (true, Ok(id)) => client.job_by_id(id, view).await,
        (true, Err(_)) => {
            bail!("a name is only unique within a namespace: use -n in place of -A, or give an id")
        }
    };
    let selector = names::array_selector(job).filter(|_| !options.all_namespaces);
    match (found, selector) {
        (Err(failure), Some(label_selector)) if failure.code == Code::NotFound => {
            let request = ListJobsRequest {
                label_selector,
                ..listing(&Args::default(), view, options)
            };
            let array = Watched::list(client, request).await.ok();
            Ok(array.filter(|it| !it.jobs().is_empty()).ok_or(failure)?)
        }
        (found, _) => Ok(Watched::One(found?.into())),
    }
}

fn listing(args: &Args, view: JobView, options: &Options) -> ListJobsRequest {
    let namespace = Some(options.namespace.clone()).filter(|_| !options.all_namespaces);
    let states = args.state.iter().map(|&state| JobState::from(state).into());
    ListJobsRequest {
        namespace: namespace.unwrap_or_default(),
        states: states.collect(),
        queue: args.queue.clone().unwrap_or_default(),
        label_selector: args.selector.clone().unwrap_or_default(),
        view: view.into(),
        ..Default::default()
    }
}
