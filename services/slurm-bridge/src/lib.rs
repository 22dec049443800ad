//! Runs resolved pods as Slurm jobs.
//!
//! A *launch* is the pods that start together, as one Slurm job. The `service` admits it to the
//! `ledger`, which keeps a `record` of it on shared storage; `options`, `flags` and `layout` say
//! what to ask `slurm` for. The `driver` polls Slurm for all launches at once, and the `judge`
//! compares each record with its job and its pods' files to choose the next step.
//!
//! Every step is recorded before it is taken and is safe to repeat. Jobs are submitted held, and
//! only the one whose id is recorded is released, so a duplicate never starts.

mod check;
mod config;
pub mod doctor;
mod driver;
mod flags;
mod images;
mod judge;
mod layout;
mod ledger;
mod logs;
mod options;
mod record;
mod service;
mod slurm;
mod telemetry;
mod view;

use std::sync::Arc;

use anyhow::Context as _;
use sluice_proto::internal::slurm_bridge_server::SlurmBridgeServer;
use sluice_runtime::{Context, MAX_MESSAGE_BYTES};
use tonic::service::Routes;

pub use crate::config::Config;
use crate::{
    check::Checker, driver::Driver, ledger::Ledger, options::Site, service::Bridge, slurm::Slurm,
};

/// Serves `sluice.internal.SlurmBridge` until shutdown. Slurm's jobs run on without it.
pub async fn serve(config: Config, context: Context) -> anyhow::Result<()> {
    let directory = config.directory.as_deref().context(
        "slurm_bridge.directory is not set: give it a path that every compute node shares",
    )?;
    let slurm = Slurm::new(&config)?;
    let site = Site::new(&config)?;
    let ledger = Ledger::open(directory, site, config.concurrent_submissions.get().into())
        .with_context(|| format!("cannot use slurm_bridge.directory {directory:?}"))?;
    images::keep_pruned(ledger.store.clone(), &config)?;
    let driver = Arc::new(Driver::new(&config, slurm, ledger));
    let bridge = Bridge {
        cluster: config.cluster.as_str().into(),
        driver: Arc::clone(&driver),
        checker: Checker::new(Site::new(&config)?),
        shutdown: context.shutdown().clone(),
    };
    let server = SlurmBridgeServer::new(bridge).max_decoding_message_size(MAX_MESSAGE_BYTES);
    tokio::select! {
        served = context.serve(config.listen, Routes::new(server)) => Ok(served?),
        never = driver.follow_jobs() => match never {},
        never = driver.follow_partitions() => match never {},
    }
}
