//! The controls: commands that act on jobs, queues and reservations.

use std::time::Duration;

use clap::{ArgGroup, Subcommand};
use jiff::Timestamp;
use sluice_proto::v1::{self, extend_job_request::Extension, node_reservation::Expiration};
use sluice_workloads::keys::duration;

use crate::{
    client::{Client, Failure},
    names::{self, Kind, Namespace},
    terminal::{self, Problems},
};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Keep jobs out of the queue, stopping a running Job or submitted job
    #[command(after_help = "\
Examples:
  sluice hold train -n research  The newest job of that name
  sluice hold 41 42              By id")]
    Hold(Jobs),
    /// Let held jobs join the queue again
    #[command(after_help = "\
Examples:
  sluice release train -n research")]
    Release(Jobs),
    /// Stop running Jobs or submitted jobs, and put them back in the queue
    #[command(after_help = "\
Examples:
  sluice requeue train -n research")]
    Requeue(Jobs),
    /// Change jobs' priority
    #[command(after_help = "\
Examples:
  sluice prioritize train --to 1000  Raising it takes an operator's right
  sluice prioritize sweep --to -10")]
    Prioritize {
        #[command(flatten)]
        jobs: Jobs,
        /// The new priority; higher goes first
        #[arg(long, value_name = "PRIORITY", allow_negative_numbers = true)]
        to: i32,
    },
    /// Give jobs more time
    #[command(group = ArgGroup::new("time").required(true), after_help = "\
Examples:
  sluice extend train --by 90m
  sluice extend train --to 2-00:00:00")]
    Extend {
        #[command(flatten)]
        jobs: Jobs,
        /// How much to add to the limit
        #[arg(long, group = "time", value_name = "DURATION", value_parser = duration)]
        by: Option<Duration>,
        /// The whole new limit
        #[arg(long, group = "time", value_name = "DURATION", value_parser = duration)]
        to: Option<Duration>,
    },
    /// Stop a queue, and those below it, from starting jobs
    #[command(after_help = "\
Examples:
  sluice pause research  Its running jobs go on")]
    Pause {
        /// The queue's name
        #[arg(value_parser = names::queue)]
        queue: String,
    },
    /// Let a paused queue start jobs again
    #[command(after_help = "\
Examples:
  sluice resume research")]
    Resume {
        /// The queue's name
        #[arg(value_parser = names::queue)]
        queue: String,
    },
    /// Reserve nodes for a time, for maintenance or for one queue
    #[command(after_help = "\
Examples:
  sluice reserve firmware --nodes n1,n2 --start 2030-01-05T08:00:00Z --duration 4h
  sluice reserve deadline -l gpu=h100 --start +30m --end +2d --queue research
  sluice get reservations")]
    Reserve(Reserve),
    /// Delete a reservation of nodes
    #[command(after_help = "\
Examples:
  sluice unreserve firmware")]
    Unreserve {
        /// The reservation's name
        #[arg(value_parser = |text: &str| Kind::Reservation.name(text))]
        name: String,
    },
}

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub(crate) struct Jobs {
    /// For each, the newest job with this name in the namespace, or else the one with this id
    #[arg(value_name = "NAME|ID", required = true, value_parser = names::job)]
    jobs: Vec<String>,
    #[command(flatten)]
    namespace: Namespace,
}

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
#[command(group = ArgGroup::new("where").required(true), group = ArgGroup::new("until").required(true))]
pub(crate) struct Reserve {
    /// What to call it
    name: String,
    /// The nodes' names, separated by commas
    #[arg(long, group = "where", value_delimiter = ',')]
    nodes: Vec<String>,
    /// The nodes' labels, as kubectl takes them
    #[arg(short = 'l', long, group = "where")]
    selector: Option<String>,
    /// When it begins: RFC 3339, or from now as in +2h [default: now]
    #[arg(long, value_name = "TIME", value_parser = time)]
    start: Option<prost_types::Timestamp>,
    /// When it ends
    #[arg(long, group = "until", value_name = "TIME", value_parser = time)]
    end: Option<prost_types::Timestamp>,
    /// How long it lasts
    #[arg(long, group = "until", value_parser = duration)]
    duration: Option<Duration>,
    /// The queue that may use the nodes [default: none, for maintenance]
    #[arg(long)]
    queue: Option<String>,
    /// The cluster that has the nodes [default: the home cluster]
    #[arg(long)]
    cluster: Option<String>,
}

fn time(text: &str) -> Result<prost_types::Timestamp, String> {
    let time = match text.strip_prefix('+') {
        Some(span) => Timestamp::now().checked_add(duration(span)?),
        None if text == "now" => Ok(Timestamp::now()),
        None => text.parse(),
    };
    let time = time.map_err(|_| {
        "must be a time with its zone, such as 2030-01-05T08:00:00Z, or a time from now, such as +2h"
    })?;
    Ok(std::time::SystemTime::from(time).into())
}

/// Every duration that the parser lets through fits.
fn encoded(span: Duration) -> prost_types::Duration {
    span.try_into().unwrap_or_default()
}

pub(crate) async fn run(command: &Command) -> anyhow::Result<()> {
    let client = &Client::from_env()?;
    match *command {
        Command::Hold(ref jobs) => {
            let hold = async |job: v1::Job| {
                let request = v1::HoldJobRequest {
                    namespace: job.namespace,
                    job: Some(v1::hold_job_request::Job::Id(job.id)),
                };
                (client.call(request, async |mut to, it| to.hold_job(it).await)).await
            };
            jobs.each(client, "held", hold).await?;
        }
        Command::Release(ref jobs) => {
            let release = async |job: v1::Job| {
                let request = v1::ReleaseJobRequest {
                    namespace: job.namespace,
                    job: Some(v1::release_job_request::Job::Id(job.id)),
                };
                (client.call(request, async |mut to, it| to.release_job(it).await)).await
            };
            jobs.each(client, "released", release).await?;
        }
        Command::Requeue(ref jobs) => {
            let requeue = async |job: v1::Job| {
                let request = v1::RequeueJobRequest {
                    namespace: job.namespace,
                    job: Some(v1::requeue_job_request::Job::Id(job.id)),
                    attempt: job.attempt,
                };
                (client.call(request, async |mut to, it| to.requeue_job(it).await)).await
            };
            jobs.each(client, "requeued", requeue).await?;
        }
        Command::Prioritize { ref jobs, to } => {
            let set = async |job: v1::Job| {
                let request = v1::SetJobPriorityRequest {
                    namespace: job.namespace,
                    job: Some(v1::set_job_priority_request::Job::Id(job.id)),
                    priority: Some(to),
                };
                (client.call(request, async |mut to, it| to.set_job_priority(it).await)).await
            };
            jobs.each(client, "prioritized", set).await?;
        }
        Command::Extend { ref jobs, by, to } => {
            let by = by.map(encoded).map(Extension::ExtraTime);
            let extension = by.or(to.map(encoded).map(Extension::TimeLimit));
            let extend = async |job: v1::Job| {
                let request = v1::ExtendJobRequest {
                    namespace: job.namespace,
                    job: Some(v1::extend_job_request::Job::Id(job.id)),
                    extension,
                };
                (client.call(request, async |mut to, it| to.extend_job(it).await)).await
            };
            jobs.each(client, "extended", extend).await?;
        }
        Command::Pause { ref queue } => {
            let request = v1::PauseQueueRequest { name: queue.into() };
            (client.call(request, async |mut to, it| to.pause_queue(it).await)).await?;
            confirm("queue", queue, "paused");
        }
        Command::Resume { ref queue } => {
            let request = v1::ResumeQueueRequest { name: queue.into() };
            (client.call(request, async |mut to, it| to.resume_queue(it).await)).await?;
            confirm("queue", queue, "resumed");
        }
        Command::Reserve(ref asked) => asked.create(client).await?,
        Command::Unreserve { ref name } => {
            let request = v1::DeleteNodeReservationRequest { name: name.into() };
            let call = client.call(request, async |mut to, it| {
                to.delete_node_reservation(it).await
            });
            call.await?;
            confirm("reservation", name, "deleted");
        }
    }
    Ok(())
}

fn confirm(kind: &str, name: &str, deed: &str) {
    terminal::confirm(&format!("{kind}/{name} {deed}"));
}

impl Jobs {
    /// As kubectl does, goes on after a job is refused.
    async fn each(
        &self,
        client: &Client,
        deed: &str,
        act: impl AsyncFn(v1::Job) -> Result<v1::Job, Failure>,
    ) -> anyhow::Result<()> {
        let mut problems = Problems::default();
        for name in &self.jobs {
            let found = client.find_job(&self.namespace.name, name, v1::JobView::Basic);
            match async { act(found.await?).await }.await {
                Ok(job) => confirm("job", &job.name, deed),
                Err(failure) => problems.add(failure),
            }
        }
        problems.finish()
    }
}

impl Reserve {
    async fn create(&self, client: &Client) -> Result<(), Failure> {
        let duration = self.duration.map(encoded).map(Expiration::Duration);
        let request = v1::CreateNodeReservationRequest {
            node_reservation: Some(v1::NodeReservation {
                name: self.name.clone(),
                cluster: self.cluster.clone().unwrap_or_default(),
                nodes: self.nodes.iter().map(|node| node.trim().into()).collect(),
                node_selector: self.selector.clone().unwrap_or_default(),
                start_time: self.start,
                expiration: duration.or(self.end.map(Expiration::EndTime)),
                queue: self.queue.clone().unwrap_or_default(),
                creator: String::new(),
            }),
        };
        let call = client.call(request, async |mut to, it| {
            to.create_node_reservation(it).await
        });
        confirm("reservation", &call.await?.name, "created");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fraction_of_a_second_before_1970_counts_forwards() {
        let time = time("1969-12-31T23:59:59.5Z").unwrap();
        assert_eq!((time.seconds, time.nanos), (-1, 500_000_000));
    }

    #[test]
    fn fuzz_times() {
        let samples = ["+2h", "2030-01-05T08:00:00Z", "1969-12-31T23:59:59.5+01:00"];
        sluice_fuzz::text(&samples, |text| {
            // Protobuf's timestamps count their nanoseconds forwards.
            time(text).inspect(|time| assert!(time.nanos >= 0)).is_ok()
        });
    }
}
