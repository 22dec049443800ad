//! The `sluice` binary: one module for each command.

mod client;
mod controls;
mod get;
mod logs;
mod matching;
mod run_pod;
mod serve;
mod simulate;
mod up;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Batch scheduling for Kubernetes, queued in Postgres.
#[derive(Parser)]
#[command(name = "sluice", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// Each command starts its own async runtime, if it needs one.
#[derive(Subcommand)]
enum Command {
    /// Run the whole suite on this machine, with a private Postgres and Kubernetes control plane
    Up(up::Args),
    /// Show jobs and why they wait, queues and reservations
    Get(get::Args),
    #[command(flatten)]
    Control(controls::Command),
    /// Print the output of a job's pods
    Logs(logs::Args),
    /// Compare backfill policies on a trace of jobs
    Simulate(simulate::Args),
    /// Match Flux jobspecs against a graph of resources
    Match(matching::Args),
    /// Run one service
    Serve(serve::Args),
    #[command(hide = true)]
    Tether(up::TetherArgs),
    #[command(hide = true)]
    RunPod(run_pod::Args),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Get(args) => get::run(args),
        Command::Logs(args) => logs::run(&args),
        Command::Control(command) => controls::run(&command),
        Command::Match(args) => matching::run(args),
        Command::Simulate(args) => simulate::run(args),
        Command::RunPod(args) => run_pod::run(&args),
        Command::Serve(args) => serve::run(&args),
        Command::Up(args) => up::run(args),
        Command::Tether(args) => up::tether(args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
