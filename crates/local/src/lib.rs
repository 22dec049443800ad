//! The whole suite on one machine, behind `sluice up` and the integration tests.
//!
//! `up` finds the `tools`, fills a `directory` with keys and settings, and hands each process
//! (`postgres`, the `control_plane`, `slurm`, the `services`) to a `supervisor`. `cluster` installs
//! Sluice into Kubernetes, and `simulated` stands in for kubelets.

mod cluster;
mod control_plane;
mod demo;
mod directory;
mod home;
mod pki;
mod ports;
mod postgres;
mod readiness;
mod services;
mod simulated;
mod slurm;
mod supervisor;
mod tether;
mod tools;
mod up;
mod wait;

pub use tether::tether;
pub use up::{Options, up};

/// The `apptainer` that `sluice up --slurm` uses, which is installed if it is missing.
pub async fn apptainer() -> anyhow::Result<std::path::PathBuf> {
    let programs = tools::provide_one(tools::Kit::Apptainer, tools::Caller::Other).await?;
    programs.path("apptainer")
}

/// Prints a line of progress. A reader that has gone away must not stop the stack.
macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write as _;
        let _ = writeln!(std::io::stdout(), $($text)*);
    }};
}
pub(crate) use say;
