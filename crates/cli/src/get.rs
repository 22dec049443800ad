//! `sluice get`.

mod fleet;
mod items;
mod job_table;
mod jobs;
mod output;
mod tenants;
mod watch;

use anyhow::{Context, ensure};
use clap::{Subcommand, ValueEnum, builder::NonEmptyStringValueParser};

use crate::{
    client::Client,
    names::{DEFAULT_NAMESPACE, Kind},
    show::Syntax,
};

const EXAMPLES: &str = "\
Examples:
  sluice get jobs                The jobs of the namespace default
  sluice get job/train -o yaml   One job, with its assignments
  sluice get queues              Each queue's quota, usage and backlog
  sluice get pools               Where jobs can run
  sluice get nodes               What is in use on each node
  sluice get reservations        The nodes that are reserved, and when";

const JOB_EXAMPLES: &str = "\
Examples:
  sluice get jobs                             The jobs of the namespace default
  sluice get jobs -A --state pending,running  Some of every namespace's
  sluice get job train -n research -o yaml    One job, with its assignments
  sluice get jobs sweep 42                    An array's jobs, and one by id
  sluice get jobs -l team=vision -o name      By label, as other commands take them
  sluice get jobs -w                          Then each change, until interrupted";

#[derive(clap::Args)]
#[command(
    after_help = EXAMPLES,
    arg_required_else_help = true,
    subcommand_value_name = "TYPE",
    subcommand_help_heading = "Types",
    disable_help_subcommand = true,
    override_usage = "sluice get TYPE [NAME]... [OPTIONS]\n       sluice get TYPE/NAME... [OPTIONS]"
)]
pub(crate) struct Args {
    #[command(subcommand)]
    resource: Option<Resource>,
    /// Some of one type, as `-o name` prints them
    #[arg(value_name = "TYPE/NAME", value_parser = qualified)]
    qualified: Vec<(Kind, String)>,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Resource {
    /// List jobs, and why they wait
    #[command(visible_alias = "job", after_help = JOB_EXAMPLES)]
    Jobs(jobs::Args),
    /// List queues, with their quota, usage and backlog
    #[command(
        visible_alias = "queue",
        after_help = "\
Examples:
  sluice get queues
  sluice get queue research -o yaml"
    )]
    Queues(items::Args),
    /// List pools, with what is taken of what they offer
    #[command(
        visible_alias = "pool",
        after_help = "\
Examples:
  sluice get pools
  sluice get pool slurm -o json"
    )]
    Pools(items::Args),
    /// List nodes, with what is taken of what they offer
    #[command(
        visible_alias = "node",
        after_help = "\
Examples:
  sluice get nodes
  sluice get nodes --pool default -o wide  With their labels"
    )]
    Nodes {
        #[command(flatten)]
        names: items::Args,
        /// Only the nodes of this pool
        #[arg(long)]
        pool: Option<String>,
    },
    /// List reservations of nodes
    #[command(
        visible_alias = "reservation",
        after_help = "\
Examples:
  sluice get reservations
  sluice get reservation firmware -o yaml"
    )]
    Reservations(items::Args),
}

/// As with kubectl, these may come before or after the resource.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
struct Options {
    /// The namespace to look in
    #[arg(short, long, global = true, default_value = DEFAULT_NAMESPACE, value_parser = NonEmptyStringValueParser::new())]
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
    Name,
}

impl Options {
    fn syntax(&self) -> Option<Syntax> {
        match self.output? {
            Format::Json => Some(Syntax::Json),
            Format::Yaml => Some(Syntax::Yaml),
            Format::Wide | Format::Name => None,
        }
    }

    fn is_wide(&self) -> bool {
        self.output == Some(Format::Wide)
    }
}

const TYPES: &str = "expected jobs, queues, pools, nodes, reservations, or a form such as job/NAME";

fn qualified(text: &str) -> Result<(Kind, String), &'static str> {
    let (kind, name) = Kind::split(text).ok_or(TYPES)?;
    Ok((kind, name.into()))
}

fn resource(qualified: Vec<(Kind, String)>) -> anyhow::Result<Resource> {
    let kind = qualified.first().context(TYPES)?.0;
    ensure!(
        qualified.iter().all(|(other, _)| *other == kind),
        "ask for one type at a time"
    );
    let names = qualified.into_iter().map(|(_, name)| name).collect();
    Ok(match kind {
        Kind::Job => Resource::Jobs(jobs::Args::named(names)),
        Kind::Queue => Resource::Queues(items::Args { names }),
        Kind::Pool => Resource::Pools(items::Args { names }),
        Kind::Reservation => Resource::Reservations(items::Args { names }),
        Kind::Node => Resource::Nodes {
            names: items::Args { names },
            pool: None,
        },
    })
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let resource = match args.resource {
        Some(resource) if args.qualified.is_empty() => resource,
        Some(_) => anyhow::bail!("give either TYPE and names, or TYPE/NAME, but not both"),
        None => resource(args.qualified)?,
    };
    let (client, options) = (&Client::from_env()?, &args.options);
    match resource {
        Resource::Jobs(jobs) => jobs::run(client, &jobs, options).await,
        Resource::Queues(names) => {
            if options.syntax().is_none() && names.names.is_empty() {
                tenants::remark_on_missing_queues(client).await?;
            }
            items::run(client, &tenants::Queues, &names, options).await
        }
        Resource::Pools(names) => items::run(client, &fleet::Pools, &names, options).await,
        Resource::Nodes { names, pool } => {
            items::run(client, &fleet::Nodes { pool }, &names, options).await
        }
        Resource::Reservations(names) => {
            items::run(client, &tenants::Reservations, &names, options).await
        }
    }
}
