//! The `training` service: one reconciler for jobs that are a few roles of numbered replicas.
//!
//! A [`kinds::Kind`] says what is special about a PyTorchJob or a TFJob. [`observe`] reads a job and
//! what it owns into a snapshot, [`decide`] maps that to a plan with no I/O and no clock, and
//! [`execute`] carries the plan out. All that must outlive a process is in the job's own object.

mod config;
#[cfg(test)]
mod crds;
mod decide;
mod execute;
mod gang;
mod job;
mod kinds;
mod lanes;
mod lease;
mod ledger;
mod observe;
mod reconcile;
mod render;
mod spec;
mod status;
mod telemetry;

use std::sync::Arc;

use anyhow::Context as _;
use kube::Client;
use sluice_runtime::Context;
use tonic::service::Routes;

pub use config::Config;
use lease::Candidate;

/// Runs until shutdown.
pub async fn serve(config: Config, context: Context) -> anyhow::Result<()> {
    let client = connect(&config).await?;
    let config = Arc::new(config);
    let mut candidate = Candidate::new(client.clone(), &config.namespace);
    let work = async {
        loop {
            telemetry::leading(false);
            candidate.until_elected().await;
            telemetry::leading(true);
            tracing::info!("leading");
            tokio::select! {
                biased;
                () = candidate.until_deposed() => tracing::warn!("lost the lease"),
                () = kinds::reconcile_all(&client, &config) => {}
            }
        }
    };
    let served = tokio::select! {
        served = context.serve(config.listen, Routes::default()) => served,
        never = work => never,
    };
    candidate.resign().await;
    Ok(served?)
}

async fn connect(config: &Config) -> anyhow::Result<Client> {
    let path = config.kubeconfig.as_deref();
    let mut settings = sluice_runtime::kubeconfig("training.kubeconfig", path).await?;
    // A retry starts from a new snapshot.
    settings.default_retry = false;
    Client::try_from(settings).context("cannot make a Kubernetes client")
}
