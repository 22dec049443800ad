//! `sluice get`.

mod jobs;
mod output;
mod record;
mod table;
mod tenants;

use std::io;

use clap::{Subcommand, ValueEnum};

use crate::client::Client;

const EXAMPLES: &str = "\
Examples:
  sluice get jobs                             The jobs of the namespace default
  sluice get jobs -A --state pending,running  Some of every namespace's
  sluice get job train -n research -o yaml    One job, with its assignments
  sluice get jobs -w                          Then each change, until interrupted
  sluice get queues                           Each queue's quota, usage and backlog
  sluice get reservations                     The nodes that are reserved, and when

Environment:
  SLUICE_ADDR   The queue's host:port
  SLUICE_TOKEN  A Kubernetes token
  SLUICE_CA     The PEM file of the authority that signed the queue's certificate";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(subcommand)]
    resource: Resource,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Resource {
    /// List jobs, or show one
    #[command(visible_alias = "job", after_help = EXAMPLES)]
    Jobs(jobs::Args),
    /// List queues, or show one
    #[command(visible_alias = "queue", after_help = EXAMPLES)]
    Queues(tenants::Args),
    /// List reservations of nodes, or show one
    #[command(visible_alias = "reservation", after_help = EXAMPLES)]
    Reservations(tenants::Args),
}

/// As with kubectl, these may come before or after the resource.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
struct Options {
    /// The namespace to look in
    #[arg(short, long, global = true, default_value = "default", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    namespace: String,
    /// Look in all namespaces
    #[arg(short = 'A', long, global = true)]
    all_namespaces: bool,
    /// Print this instead of the usual table
    #[arg(short, long, global = true, value_name = "FORMAT")]
    output: Option<Format>,
    /// Keep running, and print what changes
    #[arg(short, long, global = true)]
    watch: bool,
    /// Leave out a table's first line
    #[arg(long, global = true)]
    no_headers: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Json,
    Yaml,
    Wide,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(async {
        match args.resource {
            Resource::Jobs(jobs) => jobs::run(&Client::from_env()?, &jobs, &args.options).await,
            Resource::Queues(one) => tenants::run::<tenants::Queue>(&one, &args.options).await,
            Resource::Reservations(one) => {
                tenants::run::<tenants::Reservation>(&one, &args.options).await
            }
        }
    });
    // A reader such as `head` has had all that it wants.
    let closed = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match outcome {
        Err(error) if error.downcast_ref().is_some_and(closed) => Ok(()),
        outcome => outcome,
    }
}
