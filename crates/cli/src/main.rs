//! The `sluice` binary: one module for each command.

mod client;
mod get;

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
    /// Show jobs, and why they wait
    Get(get::Args),
    /// Print the version
    Version,
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Get(args) => get::run(args),
        Command::Version => version(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn version() -> anyhow::Result<()> {
    use std::io::Write;
    Ok(writeln!(std::io::stdout(), "sluice {}", env!("CARGO_PKG_VERSION"))?)
}
