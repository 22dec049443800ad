//! `sluice get jobs`: what to fetch, and when.

use std::{
    collections::HashMap,
    io::{self, Write},
    time::{Duration, Instant},
};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use sluice_model::State;
use sluice_proto::v1::{Job, JobState, JobView, ListJobsRequest};

use super::{Options, output::Output};
use crate::client::{Client, Failure};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// A watch rests this many times as long as its last poll took, so a deep queue is polled less often.
const REST_RATIO: u32 = 5;
/// A finish may be committed some time after its timestamp, or be timed by another clock.
const LOOK_BACK_SECONDS: i64 = 60;

#[derive(clap::Args)]
pub(super) struct Args {
    /// One job: the newest with this name in the namespace, or else the one with this id
    #[arg(value_name = "NAME|ID", conflicts_with_all = ["state", "queue"])]
    job: Option<String>,
    /// Only jobs in these states, separated by commas
    #[arg(long, value_delimiter = ',', value_parser = state_parser())]
    state: Vec<State>,
    /// Only jobs of this queue
    #[arg(long)]
    queue: Option<String>,
}

fn state_parser() -> impl TypedValueParser<Value = State> {
    PossibleValuesParser::new(State::ALL.iter().map(|state| state.as_str()))
        .try_map(|word| State::parse(&word).ok_or("not a state"))
}

/// What is being shown, and how far a watch of it has got.
enum Subject {
    One(i64, JobView),
    Many(ListJobsRequest),
}

pub(super) async fn run(client: &Client, args: &Args, options: &Options) -> anyhow::Result<()> {
    let view = match options.output {
        None => JobView::Basic,
        Some(_) => JobView::Full,
    };
    let (jobs, subject) = match &args.job {
        Some(job) => {
            let job = find(client, job, view, options).await?;
            let subject = Subject::One(job.id, view);
            (vec![job], subject)
        }
        None => {
            let mut subject = Subject::Many(listing(args, view, options));
            (subject.poll(client).await?, subject)
        }
    };
    let mut output = Output::new(options, io::stdout());
    if options.watch {
        return watch(client, subject, jobs, output).await;
    }
    if jobs.is_empty() && output.is_table() {
        match options.all_namespaces {
            true => remark("No jobs found."),
            false => remark(&format!(
                "No jobs found in the namespace {}.",
                options.namespace
            )),
        }
    }
    match subject {
        Subject::One(..) => output.each(&jobs),
        Subject::Many(_) => output.list(&jobs),
    }
}

async fn find(client: &Client, job: &str, view: JobView, options: &Options) -> anyhow::Result<Job> {
    match (options.all_namespaces, job.parse()) {
        (false, _) => Ok(client.find_job(&options.namespace, job, view).await?),
        (true, Ok(id)) => Ok(client.job_by_id(id, view).await?),
        (true, Err(_)) => anyhow::bail!(
            "a name is only unique within a namespace: use -n in place of -A, or give an id"
        ),
    }
}

fn listing(args: &Args, view: JobView, options: &Options) -> ListJobsRequest {
    let namespace = Some(options.namespace.clone()).filter(|_| !options.all_namespaces);
    let states = args.state.iter().map(|&state| JobState::from(state).into());
    ListJobsRequest {
        namespace: namespace.unwrap_or_default(),
        states: states.collect(),
        queue: args.queue.clone().unwrap_or_default(),
        view: view.into(),
        ..Default::default()
    }
}

impl Subject {
    /// Later polls leave out jobs that had long finished, since those cannot change.
    async fn poll(&mut self, client: &Client) -> Result<Vec<Job>, Failure> {
        match self {
            Self::One(id, view) => Ok(vec![client.job_by_id(*id, *view).await?]),
            Self::Many(request) => {
                let listed = client.list_jobs(request.clone()).await?;
                request.min_finish_time = listed.read_time.map(|mut time| {
                    time.seconds = time.seconds.saturating_sub(LOOK_BACK_SECONDS);
                    time
                });
                Ok(listed.jobs)
            }
        }
    }
}

/// Prints `jobs`, then each job that differs from the poll before. It outlasts a restart of the queue.
async fn watch(
    client: &Client,
    mut subject: Subject,
    mut jobs: Vec<Job>,
    mut output: Output<impl Write>,
) -> anyhow::Result<()> {
    let mut shown = HashMap::new();
    let mut pause = SHORTEST_PAUSE;
    loop {
        output.each(jobs.iter().filter(|&job| shown.get(&job.id) != Some(job)))?;
        shown = jobs.into_iter().map(|job| (job.id, job)).collect();
        let mut warned = false;
        jobs = loop {
            tokio::time::sleep(pause).await;
            let began = Instant::now();
            match subject.poll(client).await {
                Ok(jobs) => {
                    pause = SHORTEST_PAUSE.max(began.elapsed() * REST_RATIO);
                    break jobs;
                }
                Err(failure) if !failure.is_worth_retrying() => return Err(failure.into()),
                Err(failure) if !warned => remark(&format!("warning: {failure}. Still watching.")),
                Err(_) => {}
            }
            warned = true;
        };
    }
}

/// Nothing depends on a remark being read, so a closed stderr is no failure.
pub(super) fn remark(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}
