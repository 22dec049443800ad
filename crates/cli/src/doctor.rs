//! `sluice doctor`. Checks run together, each with its own time limit, and change nothing.

mod admission;
mod certificates;
mod finding;
mod install;
mod namespaces;
mod nodes;
mod queue;
mod rights;
mod slurm;
mod versions;

use std::{
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use futures::{FutureExt, future::join_all};
use serde::Serialize;
use tokio::time::timeout;

use self::finding::{Check, Finding, Findings, Status};
use crate::{
    cluster::{Cluster, Target, explain},
    show::{Documents, Syntax, words::count},
    terminal::{Palette, printable, unless_closed},
};

const EXAMPLES: &str = "\
Examples:
  sluice doctor                              The cluster that kubectl would use
  sluice doctor --context staging -o json
  sluice doctor --kubeconfig admin.yaml --timeout 30s
  sluice doctor --slurm                      On Slurm's login node, as the bridge's user";

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    slurm: slurm::Args,
    /// How long each check may take; by default 10s, or 2m for the job of --slurm
    #[arg(long, value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// Print the findings for a program
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Syntax>,
}

#[derive(Serialize)]
struct Report {
    /// Absent with `--slurm`, or if no kubeconfig could be used.
    cluster: Option<String>,
    healthy: bool,
    findings: Vec<Finding>,
}

pub(crate) async fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let (cluster, findings) = if args.slurm.slurm {
        let patience = args.timeout.unwrap_or(slurm::PATIENCE);
        (None, slurm::examine(&args.slurm, patience).await)
    } else {
        let (cluster, limit) = (args.target.open().await, args.timeout.unwrap_or(PATIENCE));
        let (mut findings, of_queue) = tokio::join!(
            examine(&cluster, limit),
            queue::examine(cluster.as_ref().ok(), limit),
        );
        findings.extend(of_queue);
        // Last, since the checks above make the queue call its peers.
        if findings
            .iter()
            .any(|it| it.check == Check::Queue && it.status == Status::Ok)
        {
            findings.extend(versions::check(limit).await);
        }
        (cluster.ok().map(|cluster| cluster.to_string()), findings)
    };
    let report = Report {
        cluster,
        healthy: findings.iter().all(|it| it.status != Status::Failed),
        findings,
    };
    unless_closed(match args.output {
        Some(syntax) => Documents::new(syntax).write(io::stdout(), &report),
        None => (report.write(io::stdout(), Palette::stdout())).map_err(Into::into),
    })?;
    Ok(ExitCode::from(u8::from(!report.healthy)))
}

async fn examine(cluster: &anyhow::Result<Cluster>, limit: Duration) -> Vec<Finding> {
    let reached = async {
        let cluster = cluster.as_ref().map_err(|error| format!("{error:#}"))?;
        match timeout(limit, cluster.client.apiserver_version()).await {
            Ok(Ok(version)) => Ok((cluster, install::version(&version))),
            Ok(Err(error)) => Err(explain(&error)),
            Err(_) => Err(format!("no answer in {limit:?}")),
        }
    };
    let (cluster, version) = match reached.await {
        Ok(reached) => reached,
        Err(why) => {
            let fix = "Choose the cluster with --kubeconfig or --context, and see that \
                       `kubectl version` reaches it.";
            let skip = |check: Check| check.skipped("needs the API server");
            let failure = [Check::ApiServer.failed(why, fix)].into_iter();
            return failure.chain(Check::IN_CLUSTER.map(skip)).collect();
        }
    };
    let checks = [
        install::queue_crd(cluster).boxed_local(),
        install::workloads(cluster).boxed_local(),
        rights::check(cluster).boxed_local(),
        certificates::check(cluster).boxed_local(),
        admission::rules(cluster).boxed_local(),
        admission::claim(cluster).boxed_local(),
        namespaces::check(cluster).boxed_local(),
        namespaces::rivals(cluster).boxed_local(),
    ];
    let checks = Check::IN_CLUSTER.into_iter().zip(checks);
    let findings = join_all(checks.map(|(check, work)| bounded(check, limit, work))).await;
    let findings = findings.into_iter().flatten();
    [version].into_iter().chain(findings).collect()
}

/// Turns a check that could not finish into a finding.
async fn bounded(
    check: Check,
    limit: Duration,
    work: impl Future<Output = Findings>,
) -> Vec<Finding> {
    let fix = match check {
        Check::Admission => admission::REVIVE,
        _ => "See that the API server is well, or allow longer with --timeout.",
    };
    vec![match timeout(limit, work).await {
        Ok(Ok(findings)) => return findings,
        Ok(Err(kube::Error::Api(status))) if status.is_forbidden() => check.warning(
            format!("not checked: {}", status.message),
            "Run this as an administrator of the cluster.",
        ),
        Ok(Err(error)) => check.failed(explain(&error), fix),
        Err(_) => check.failed(format!("no answer in {limit:?}"), fix),
    }]
}

impl Report {
    fn write(&self, mut out: impl Write, palette: Palette) -> io::Result<()> {
        if let Some(cluster) = &self.cluster {
            writeln!(out, "Checking {}\n", printable(cluster))?;
        }
        let names = self.findings.iter().map(|it| it.check.name().len());
        let width = names.fold(14, usize::max);
        for finding in &self.findings {
            let (word, style) = finding.status.label();
            let status = palette.paint(style, &format!("{word:8}"));
            let (check, message) = (finding.check.name(), printable(&finding.message));
            writeln!(out, "{status} {check:width$} {message}")?;
            if let Some(fix) = &finding.fix {
                writeln!(out, "{:8} {:width$} Fix: {}", "", "", printable(fix))?;
            }
        }
        let tally = |status| (self.findings.iter().filter(|it| it.status == status)).count();
        writeln!(
            out,
            "\n{}, {}, {} skipped.",
            count(tally(Status::Failed), "failure"),
            count(tally(Status::Warning), "warning"),
            tally(Status::Skipped),
        )
    }
}
