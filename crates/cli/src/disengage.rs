//! `sluice disengage`. It needs only the API server, and keeps no state: each pass looks afresh.

mod copy;
mod remainder;
mod step;
mod survey;

use std::{
    collections::{BTreeMap, HashSet},
    io::{self, BufRead, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
use backon::{ConstantBuilder, Retryable};
use futures::{StreamExt, stream};
use k8s_openapi::api::authorization::v1::ResourceAttributes;

use self::{
    remainder::Backlog,
    step::{Action, Step},
    survey::{Choices, Survey},
};
use crate::{
    cluster::{CONTROLLER, Cluster, Target, explain},
    show::words::count,
    terminal::{self, Problems, confirm},
};

const EXAMPLES: &str = "\
Examples:
  sluice disengage --dry-run                 What would it do?
  sluice disengage                           Asks first
  sluice disengage --context staging --yes";

/// Objects change under a pass, and the API server takes a moment to forget the webhook.
const MOST_PASSES: usize = 5;
const BETWEEN_PASSES: Duration = Duration::from_secs(1);
const WRITES_AT_ONCE: usize = 16;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    choices: Choices,
    /// List each change, but make none
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first. Needs --kubeconfig, --context or KUBECONFIG
    #[arg(short, long)]
    yes: bool,
    /// Where each pod or Job that is replaced is saved, until its copy exists
    #[arg(long, value_name = "DIR", default_value = "sluice-disengage")]
    save_dir: PathBuf,
}

pub(crate) async fn run(args: &Args) -> anyhow::Result<()> {
    ensure!(
        !args.yes || args.dry_run || args.target.is_explicit(),
        "with --yes, choose the cluster by --kubeconfig, --context or KUBECONFIG"
    );
    let cluster = args.target.open().await?;
    confirm(&format!("Disengaging from {cluster}"));
    let look = async || {
        let survey = Survey::of(&cluster, &args.choices).await;
        survey.map_err(|error| anyhow!("cannot survey the cluster: {}", explain(&error)))
    };
    // The queue cannot be asked once the controller has lost its rights.
    let (survey, backlog) = tokio::join!(look(), Backlog::count());
    let mut survey = survey?;
    let mut problems = Problems::default();
    if survey.steps.is_empty() {
        confirm("There is nothing to release.");
    } else if args.dry_run {
        for step in &survey.steps {
            confirm(&format!("{step} (dry run)"));
        }
        section("Before you do it:", survey.remainder.cautions());
    } else {
        announce(&survey);
        if !args.yes {
            section(
                "Then this is left for you:",
                survey.remainder.manual_steps(&backlog),
            );
            ask()?;
        }
        confirm("");
        let mut warned = HashSet::new();
        for _ in 0..MOST_PASSES {
            for failure in carry_out(&cluster, &survey.steps, &args.save_dir).await? {
                if warned.insert(failure.clone()) {
                    terminal::warn(&failure);
                }
            }
            tokio::time::sleep(BETWEEN_PASSES).await;
            survey = look().await?;
            if survey.steps.is_empty() {
                break;
            }
        }
        if let Some(step) = survey.steps.first() {
            let (left, first) = (count(survey.steps.len(), "change"), step.subject());
            problems.add(format!(
                "{left} still to make, first to {first}; run this again"
            ));
        }
    }
    problems.check(copy::none_is_left(&args.save_dir));
    section("Left for you:", survey.remainder.manual_steps(&backlog));
    problems.finish()
}

fn section(title: &str, lines: Vec<String>) {
    if !lines.is_empty() {
        confirm("");
        confirm(title);
        lines.iter().for_each(|line| confirm(&format!("- {line}")));
    }
}

fn announce(survey: &Survey) {
    let mut tally = BTreeMap::<_, usize>::new();
    for step in &survey.steps {
        *tally.entry(step.action).or_default() += 1;
    }
    let lines = (tally.iter()).map(|(action, number)| format!("{}: {number}", action.plan()));
    section("Running pods are left running. This will:", lines.collect());
    section("Note:", survey.remainder.cautions());
}

fn ask() -> anyhow::Result<()> {
    terminal::remark("");
    terminal::remark("Type yes to go on:");
    let mut answer = String::new();
    let read = io::stdin().lock().take(100).read_line(&mut answer);
    match read.context("cannot read the answer")? {
        0 => bail!("no answer, so nothing was changed; --yes goes on without one"),
        _ if answer.trim().eq_ignore_ascii_case("yes") => Ok(()),
        _ => bail!("nothing was changed"),
    }
}

/// Returns the writes that failed. Nothing is released unless Sluice can first be shut out.
async fn carry_out(
    cluster: &Cluster,
    steps: &[Step],
    save_dir: &Path,
) -> anyhow::Result<Vec<String>> {
    let mut failures = Vec::new();
    for alike in steps.chunk_by(|a, b| a.action == b.action) {
        let take = async |step: &Step| {
            let outcome = step.take(cluster, save_dir).await;
            if outcome.with_context(|| step.subject())? {
                confirm(&step.to_string());
            }
            anyhow::Ok(())
        };
        let mut writes = stream::iter(alike)
            .map(take)
            .buffer_unordered(WRITES_AT_ONCE);
        while let Some(outcome) = writes.next().await {
            failures.extend(outcome.err().map(|error| format!("{error:#}")));
        }
        let is = |action| alike.first().is_some_and(|step| step.action == action);
        if is(Action::Revoke) || is(Action::DeleteRules) {
            ensure!(failures.is_empty(), "{}", failures.join("\n"));
        }
        if is(Action::Revoke) {
            until_powerless(cluster).await?;
        }
    }
    Ok(failures)
}

async fn until_powerless(cluster: &Cluster) -> anyhow::Result<()> {
    let Some(home) = cluster.home().await? else {
        return Ok(());
    };
    let is_powerless = async || {
        let right = ResourceAttributes {
            verb: Some("delete".into()),
            resource: Some("pods".into()),
            ..ResourceAttributes::default()
        };
        ensure!(
            !cluster.allows(&home, CONTROLLER, right).await?,
            "{home}/{CONTROLLER} has rights from some other binding, and could undo the release; \
             stop the controller, and run this again"
        );
        Ok(())
    };
    let patience = ConstantBuilder::new().with_max_times(10);
    is_powerless.retry(patience).await
}
