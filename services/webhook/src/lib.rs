//! Claims pods and suspends Jobs at admission.
//!
//! `server` takes an AdmissionReview, gathers the facts that it needs from `claims` and
//! `largest_node`, and hands both to `decide`, which is pure. Nothing here writes anywhere, and
//! only a `resize` waits for the queue. The chart's `webhook-rules.yaml` says which requests
//! arrive at all.

mod claims;
mod config;
mod decide;
mod largest_node;
mod resize;
mod server;
mod telemetry;

use anyhow::Context as _;
use sluice_runtime::{Context, Service};
use tonic::service::Routes;

pub use crate::config::Config;
use crate::{claims::Claims, resize::Resizes, server::Admission};

/// Answers the API server until shutdown.
pub async fn serve(config: Config, context: Context) -> anyhow::Result<()> {
    telemetry::start();
    let queue = context.dial(&config.queue, Service::Queue);
    let queue = queue.context("webhook.queue")?;
    let (largest_node, refreshing) = largest_node::follow(queue.clone());
    let claims = Claims::connect(config.kubeconfig.as_deref()).await?;
    let client = claims.0.clone();
    let (listen, admission_listen) = (config.listen, config.admission_listen);
    let router = server::router(Admission {
        claims,
        resizes: Resizes { queue, client },
        largest_node,
        config,
    });
    // In this order, health is served only once admission is.
    let serving = async {
        tokio::try_join!(
            biased;
            context.serve_https(admission_listen, router),
            context.serve(listen, Routes::default()),
        )
    };
    tokio::select! {
        result = serving => result?,
        never = refreshing => match never {},
    };
    Ok(())
}
