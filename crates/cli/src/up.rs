//! `sluice up`, and the hidden command through which it starts its children.

use std::ffi::OsString;

use anyhow::Result;
pub(crate) use sluice_local::Options as Args;

pub(crate) fn run(args: Args) -> Result<()> {
    if let Some(file) = &args.config {
        crate::serve::validate(file)?;
    }
    sluice_local::up(args)
}

/// Runs a program that gets a signal when its parent dies.
#[derive(clap::Args)]
pub(crate) struct TetherArgs {
    #[arg(long)]
    parent: u32,
    #[arg(long)]
    signal: String,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub(crate) fn tether(args: TetherArgs) -> Result<()> {
    sluice_local::tether(args.parent, &args.signal, &args.command)
}
