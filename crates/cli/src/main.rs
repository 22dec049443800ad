//! The `sluice` binary: one module for each command, and those that they share.

mod cancel;
mod client;
mod cluster;
mod completions;
mod controls;
mod describe;
mod disengage;
mod doctor;
mod documents;
mod get;
mod logs;
mod matching;
mod names;
mod renew;
mod run_pod;
mod serve;
mod show;
mod simulate;
mod submit;
mod terminal;
mod up;
mod why;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::terminal::unless_closed;

/// glibc's allocator took a fifth of the services' CPU.
// The fuzz tests bring their own, which counts.
#[cfg(not(test))]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const OVERVIEW: &str = "\
Examples:
  sluice up --dir /tmp/sluice     Start everything; elsewhere, `source /tmp/sluice/env`
  sluice submit -f train.yaml     Queue a Pod or Job
  sluice get jobs -w              Watch it
  sluice why train                See what it waits for

Environment:
  SLUICE_ADDR   The queue's host:port
  SLUICE_TOKEN  A Kubernetes token
  SLUICE_CA     The PEM file of the authority that signed the queue's certificate
  NO_COLOR      Set it to turn colour off";

/// Batch scheduling for Kubernetes, queued in Postgres.
#[derive(Parser)]
#[command(name = "sluice", version, after_help = OVERVIEW)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the whole suite on this machine, with a private Postgres and Kubernetes control plane
    #[command(after_help = "\
Examples:
  sluice up --dir /tmp/sluice --nodes 8  Then, in another shell, `source /tmp/sluice/env`
  sluice up --demo                       With work to look at")]
    Up(up::Args),
    /// Queue Pods and Jobs from their manifests
    Submit(submit::Args),
    /// List jobs, queues, pools, nodes or reservations
    Get(get::Args),
    /// Show all that is known of a job or a queue
    Describe(describe::Args),
    /// Say what a job waits for, when it should start, and what you can do
    Why(why::Args),
    /// Print the output of a job's pods
    Logs(logs::Args),
    /// End jobs, and stop their pods
    Cancel(cancel::Args),
    #[command(flatten)]
    Control(controls::Command),
    /// Compare backfill policies on a trace of jobs
    Simulate(simulate::Args),
    /// Match Flux jobspecs against a graph of resources
    Match(matching::Args),
    /// Run one service
    #[command(after_help = "\
Examples:
  sluice serve queue --config /etc/sluice/config.toml
  sluice serve matcher --config /etc/sluice/config.toml --set log.level=debug")]
    Serve(serve::Args),
    /// Check an installation, and name the fix for each fault
    Doctor(doctor::Args),
    /// Let go of all that Sluice holds in a cluster, before uninstalling it
    Disengage(disengage::Args),
    /// Reissue the services' certificates before they expire
    Renew(renew::Args),
    /// Print the script that completes commands and flags in a shell
    Completions(completions::Args),
    #[command(hide = true)]
    Tether(up::TetherArgs),
    #[command(hide = true)]
    RunPod(run_pod::Args),
    #[command(hide = true)]
    JoinContainer,
    #[command(hide = true)]
    CheckNode(run_pod::CheckArgs),
}

fn main() -> ExitCode {
    match run(Cli::parse().command) {
        Ok(code) => code,
        Err(error) => {
            terminal::report(&error);
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    let outcome = match command {
        Command::Submit(args) => return block_on(submit::run(&args)),
        Command::Doctor(args) => return block_on(doctor::run(&args)),
        Command::Disengage(args) => block_on(disengage::run(&args)),
        Command::Renew(args) => block_on(renew::run(&args)),
        Command::Get(args) => unless_closed(block_on(get::run(args))),
        Command::Describe(args) => unless_closed(block_on(describe::run(&args))),
        Command::Why(args) => unless_closed(block_on(why::run(&args))),
        Command::Logs(args) => unless_closed(block_on(logs::run(&args))),
        Command::Cancel(args) => block_on(cancel::run(&args)),
        Command::Control(command) => block_on(controls::run(&command)),
        Command::Match(args) => unless_closed(matching::run(args)),
        Command::Simulate(args) => simulate::run(args),
        Command::Completions(args) => unless_closed(completions::run(&args, Cli::command())),
        Command::RunPod(args) => run_pod::run(&args),
        Command::JoinContainer => return sluice_runner::join_container(),
        Command::CheckNode(args) => run_pod::check(&args),
        Command::Serve(args) => serve::run(&args),
        Command::Up(args) => up::run(args),
        Command::Tether(args) => up::tether(args),
    };
    outcome.map(|()| ExitCode::SUCCESS)
}

fn block_on<T>(command: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build()?.block_on(command)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn visible(command: &clap::Command) -> Vec<&clap::Command> {
        let below = command.get_subcommands().filter(|it| !it.is_hide_set());
        below.flat_map(visible).chain([command]).collect()
    }

    #[test]
    fn every_command_has_examples_and_they_parse() {
        let cli = Cli::command();
        cli.clone().debug_assert();
        for command in visible(&cli) {
            let help = command.get_after_help().map(ToString::to_string);
            let help = help.unwrap_or_default();
            assert!(help.contains("Examples:"), "{command} has none");
            let examples = help.lines().filter_map(|line| {
                let example = line.trim().split("  ").next()?;
                let plain = example.split(['<', '>', '|', '&']).next()?;
                plain.starts_with("sluice ").then_some(plain)
            });
            for example in examples {
                let parsed = Cli::try_parse_from(example.split_whitespace());
                assert!(parsed.is_ok(), "{example}: {:?}", parsed.err());
            }
        }
    }
}
