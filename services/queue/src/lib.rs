//! The queue: keeps jobs in Postgres, and commits what matchers propose for them.
//!
//! A controller attaches through `pools`, which makes this replica its cluster's `leader` for a [`term`].
//! The leader keeps a working copy of the `cluster`, in which each `job` follows its workload's reports
//! and the matchers' proposals, within what its queue in `tenants` allows. Every change goes through the
//! `store` before the controller hears of it.
//!
//! Any replica can serve the public `api`. It leaves submitted jobs and controls in the database, where
//! the leader finds them.

mod api;
mod cluster;
mod config;
mod dial;
mod fair_semaphore;
mod fingerprint;
mod forecast;
mod job;
mod joint;
mod leader;
mod pools;
mod resize;
mod store;
mod telemetry;
mod tenants;
pub mod term;

use std::sync::Arc;

use anyhow::Context as _;
use sluice_proto::internal::pools_server::PoolsServer;
use sluice_runtime::{Context, MAX_MESSAGE_BYTES, Service};
use tokio_util::task::TaskTracker;
use tonic::service::Routes;

pub use api::testing;
pub use config::Config;

pub async fn serve(config: Config, context: Context) -> anyhow::Result<()> {
    let matcher = context.dial(&config.matcher, Service::Matcher)?;
    let controller = context.dial(&config.controller, Service::Controller)?;
    let url = config.database_url.as_deref().context(
        "queue.database_url is not set: give it a URL such as postgres://user:password@host/sluice",
    )?;
    let opening = store::open(url);
    let Some(options) = context.shutdown().run_until_cancelled(opening).await else {
        return Ok(());
    };
    let options = options?;
    // No caller can take a leader's connections.
    let db = store::pool(
        options.clone(),
        config.database_connections,
        store::Users::Leaders,
    );
    let api_db = store::pool(options, config.api_connections, store::Users::Callers);

    let config = Arc::new(config);
    let terms = TaskTracker::new();
    let (notify, wakes) = tokio::sync::watch::channel(term::Wakes::default());
    let replica = term::Replica {
        config: config.clone(),
        store: Arc::new(store::Postgres(db.clone())),
        clock: Arc::new(sluice_runtime::now),
        matchers: Arc::new(dial::GrpcMatchers::new(context.clone(), matcher)),
        wakes,
    };
    let pools = PoolsServer::new(pools::Pools {
        replica,
        store: store::Postgres(db.clone()),
        context: context.clone(),
        terms: terms.clone(),
    });
    let routes = Routes::new(pools.max_decoding_message_size(MAX_MESSAGE_BYTES));
    let routes = api::add_routes(
        routes,
        store::Callers::new(api_db),
        controller,
        &config,
        &context,
    )?;
    tokio::select! {
        served = context.serve(config.listen, routes) => served?,
        never = store::listen_for_ever(&db, notify) => match never {},
        never = store::arbitrate_for_ever(&db) => match never {},
        never = store::prune_for_ever(&db, config.retention) => match never {},
        never = store::keep_up_for_ever(&db) => match never {},
    }
    terms.close();
    terms.wait().await;
    Ok(())
}
