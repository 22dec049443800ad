//! Serves the scheduler over gRPC.
//!
//! A matcher keeps nothing of a pool. The queue opens one stream for each pool, and that stream's
//! [`Planner`], with all that it has proposed, lives exactly as long as the stream does.
//! Apart from pools, `graphs` serves Fluxion's operations on graphs that callers load.

mod config;
mod enlist;
mod graphs;
mod plan;
mod planner;
mod telemetry;

pub use config::Config;
pub use planner::Planner;
use sluice_proto::{internal::matcher_server::MatcherServer, v1::graphs_server::GraphsServer};
use sluice_runtime::{Context, MAX_MESSAGE_BYTES};
use tonic::{Status, service::Routes};

/// Runs until shutdown.
pub async fn serve(config: Config, context: Context) -> anyhow::Result<()> {
    telemetry::start();
    let matcher = plan::Matcher {
        config: config.clone(),
        shutdown: context.shutdown().clone(),
    };
    let service = MatcherServer::new(matcher).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let graphs = GraphsServer::new(graphs::Graphs::default());
    let graphs = graphs.max_decoding_message_size(MAX_MESSAGE_BYTES);
    let routes = Routes::new(service).add_service(graphs);
    tokio::try_join!(
        async { Ok(context.serve(config.listen, routes).await?) },
        enlist::if_configured(&config, &context)
    )?;
    Ok(())
}

/// Long work must not hold up keepalives, health checks or pools.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Status> + Send + 'static,
) -> Result<T, Status> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|error| Status::internal(format!("the scheduler failed: {error}")))?
}
