//! `sluice cancel`.

use clap::{ArgGroup, builder::NonEmptyStringValueParser};
use sluice_model::State;
use sluice_proto::v1::{self, Job, JobState, JobView, cancel_job_request};
use tonic::Code;

use crate::{
    client::{Client, Failure},
    names::{self, Namespace},
    show::{
        record::{is_finished, state_word},
        words::count,
    },
    terminal::{self, Problems, confirm},
};

const EXAMPLES: &str = "\
Examples:
  sluice cancel train -n research          The newest unfinished job of that name
  sluice cancel 41 42                      By id
  sluice cancel sweep                      Every job of an array
  sluice cancel -l team=vision --dry-run   Which jobs would go?";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group = ArgGroup::new("which").required(true))]
pub(crate) struct Args {
    /// For each, the job of that name in the namespace, or else that id's, or that array's jobs
    #[arg(value_name = "NAME|ID", group = "which", value_parser = names::job)]
    jobs: Vec<String>,
    /// Every unfinished job of the namespace with these labels, as kubectl takes them
    #[arg(short = 'l', long, group = "which", value_parser = NonEmptyStringValueParser::new())]
    selector: Option<String>,
    #[command(flatten)]
    namespace: Namespace,
    /// Name the jobs, but cancel nothing
    #[arg(long)]
    dry_run: bool,
}

pub(crate) async fn run(args: &Args) -> anyhow::Result<()> {
    let canceller = Canceller {
        client: Client::from_env()?,
        namespace: &args.namespace.name,
        dry_run: args.dry_run,
    };
    if let Some(selector) = &args.selector {
        match canceller.matching(selector).await? {
            0 => terminal::remark(&format!(
                "No unfinished jobs match in the namespace {}.",
                canceller.namespace
            )),
            _ if args.dry_run => {}
            number => confirm(&format!("{} cancelled", count(number, "job"))),
        }
    }
    // As kubectl does, it goes on after a job is refused.
    let mut problems = Problems::default();
    for name in &args.jobs {
        problems.check(canceller.named(name).await);
    }
    problems.finish()
}

struct Canceller<'a> {
    client: Client,
    namespace: &'a str,
    dry_run: bool,
}

impl Canceller<'_> {
    async fn named(&self, name: &str) -> Result<(), Failure> {
        let newest = (self.client.find_job(self.namespace, name, JobView::Basic)).await;
        // A job that has ended does not hide an array of the same name.
        let may_be_array = match &newest {
            Ok(job) => job.name == name && is_finished(job),
            Err(failure) => failure.code == Code::NotFound,
        };
        if let Some(selector) = names::array_selector(name).filter(|_| may_be_array)
            && (self.client.first_job(self.namespace, &selector).await).is_some()
        {
            match self.matching(&selector).await? {
                0 if newest.is_ok() => {}
                0 => {
                    terminal::remark(&format!("The array {name} has no job left to cancel."));
                    return Ok(());
                }
                _ if self.dry_run => return Ok(()),
                number => {
                    let jobs = count(number, "job");
                    confirm(&format!("job/{name} cancelled ({jobs} of the array)"));
                    return Ok(());
                }
            }
        }
        let job = match self.dry_run {
            true => self.rehearse(name, newest?).await?,
            false => self.cancel(name).await?,
        };
        self.confirm(&job);
        Ok(())
    }

    fn confirm(&self, job: &Job) {
        let remark = match job.finish_time {
            _ if self.dry_run => " (dry run)",
            None => " (it will stop once its cluster's controller is reached)",
            Some(_) => "",
        };
        confirm(&format!("job/{} cancelled{remark}", job.name));
    }

    async fn cancel(&self, name: &str) -> Result<Job, Failure> {
        let cancel = async |namespace: &str, job| {
            let request = v1::CancelJobRequest {
                namespace: namespace.into(),
                job: Some(job),
            };
            (self
                .client
                .call(request, async |mut to, it| to.cancel_job(it).await))
            .await
        };
        let by_name = cancel(self.namespace, cancel_job_request::Job::Name(name.into()));
        let by_id = async |id| cancel("", cancel_job_request::Job::Id(id)).await;
        Client::by_name_or_id(name, by_name, by_id).await
    }

    /// Finds the job that `cancel` would, or fails as that would.
    async fn rehearse(&self, name: &str, newest: Job) -> Result<Job, Failure> {
        if !is_finished(&newest) {
            return Ok(newest);
        }
        if newest.name == name {
            let older = self.unfinished("").await?.into_iter();
            if let Some(job) = older.rev().find(|job| job.name == name) {
                return Ok(job);
            }
        }
        if newest.state() == JobState::Cancelled {
            return Ok(newest);
        }
        let message = format!(
            "the job {} has {} already",
            newest.name,
            state_word(newest.state)
        );
        Err(Failure::plain(Code::FailedPrecondition, message))
    }

    /// How many were cancelled. A dry run names them.
    async fn matching(&self, selector: &str) -> Result<u64, Failure> {
        let request = v1::CancelJobsRequest {
            namespace: self.namespace.into(),
            label_selector: selector.into(),
            validate_only: self.dry_run,
        };
        let call = (self.client).call(request, async |mut to, it| to.cancel_jobs(it).await);
        let number = call.await?.cancelled_count.unsigned_abs();
        if self.dry_run && number > 0 {
            for job in self.unfinished(selector).await? {
                self.confirm(&job);
            }
        }
        Ok(number)
    }

    async fn unfinished(&self, selector: &str) -> Result<Vec<Job>, Failure> {
        let states = State::ALL.iter().filter(|state| !state.is_finished());
        let request = v1::ListJobsRequest {
            namespace: self.namespace.into(),
            label_selector: selector.into(),
            states: states.map(|&state| JobState::from(state).into()).collect(),
            ..Default::default()
        };
        Ok(self.client.list_jobs(request).await?.jobs)
    }
}
