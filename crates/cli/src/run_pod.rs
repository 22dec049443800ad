//! `sluice run-pod` and `sluice check-node`: what runs on Slurm's compute nodes.

use std::path::PathBuf;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The launch's directory, as the bridge wrote it
    directory: PathBuf,
    /// Become the container that a supervisor has planned in the directory
    #[arg(long)]
    container: bool,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    if args.container {
        match sluice_runner::enter_container(&args.directory)? {}
    }
    sluice_runner::run_pod(&args.directory)
}

#[derive(clap::Args)]
pub(crate) struct CheckArgs {
    /// The bridge's directory
    directory: PathBuf,
    /// Apptainer's path, or its name on PATH
    #[arg(long, default_value = "apptainer")]
    apptainer: PathBuf,
}

/// Prints the findings as JSON, and succeeds whatever they are.
pub(crate) fn check(args: &CheckArgs) -> anyhow::Result<()> {
    let findings = sluice_runner::check_node(&args.directory, &args.apptainer);
    Ok(serde_json::to_writer(std::io::stdout(), &findings)?)
}
