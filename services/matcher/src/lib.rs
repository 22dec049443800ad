//! Serves the scheduler over gRPC.
//!
//! A matcher keeps nothing of a pool. The queue opens one stream for each pool, and that stream's
//! `Scheduler`, with all that it has proposed, lives exactly as long as the stream does.
//! Apart from pools, `graphs` serves Fluxion's operations on graphs that callers load.

mod config;
mod enlist;
mod graphs;
mod plan;
mod telemetry;

pub use config::Config;
use sluice_proto::v1::{graphs_server::GraphsServer, matcher_server::MatcherServer};
use sluice_runtime::{Context, MAX_MESSAGE_BYTES, Service};
use tonic::service::Routes;

/// Runs until shutdown.
pub async fn serve(config: Config, context: Context) -> anyhow::Result<()> {
    telemetry::start();
    let matcher = plan::Matcher {
        settings: config.settings(),
        shutdown: context.shutdown().clone(),
    };
    let service = MatcherServer::new(matcher).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let graphs = GraphsServer::new(graphs::Graphs::default());
    let graphs = graphs.max_decoding_message_size(MAX_MESSAGE_BYTES);
    let routes = Routes::new(service).add_service(graphs);
    let enlisting = async {
        if let Some(queue) = &config.queue {
            anyhow::ensure!(
                config.address.is_some() || !config.listen.ip().is_unspecified(),
                "set matcher.address to the host:port at which queues reach this process"
            );
            let address = (config.address.clone()).unwrap_or_else(|| config.listen.to_string());
            // Only to check the address, since a channel connects when it is first used.
            context.dial(&address, Service::Matcher)?;
            enlist::until_shutdown(
                context.dial(queue, Service::Queue)?,
                address,
                context.shutdown(),
            )
            .await;
        }
        Ok(())
    };
    tokio::try_join!(
        async { Ok(context.serve(config.listen, routes).await?) },
        enlisting
    )?;
    Ok(())
}
