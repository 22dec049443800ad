//! `sluice run-pod`: what a Slurm task runs.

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
