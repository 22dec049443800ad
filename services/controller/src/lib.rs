//! Reports a cluster to the queue and carries out its orders. It observes and obeys: the queue decides.
//!
//! Watches (`kubernetes::watch`) reduce objects to digests, which one task (`driver`) puts in the
//! `index`. What changed there goes over the `link` to the queue, whose answers become `orders`
//! and `notices`, and those become writes and events. `index`, `orders` and `notices` are pure.

mod config;
mod digest;
mod driver;
mod index;
mod kubernetes;
mod link;
mod notices;
mod orders;

use std::{sync::Arc, time::Duration};

use kube::Client;
use sluice_proto::v1::{Hello, access_server::AccessServer};
use sluice_runtime::{Context, Service};
use tokio::sync::mpsc;
use tonic::{service::Routes, transport::Channel};
use tracing::Instrument;

pub use crate::config::Config;
use crate::{
    digest::Digester,
    driver::{Driver, SIGHTINGS_AT_ONCE},
    index::Index,
    kubernetes::{access::Reviewer, watch},
};

/// How long writes in flight may go on once the controller is told to stop.
const DRAIN: Duration = Duration::from_secs(3);

/// Runs the controller until it is told to stop, or a vital task dies.
pub async fn serve(config: Config, context: Context) -> anyhow::Result<()> {
    let client = kubernetes::connect(config.kubeconfig.as_deref()).await?;
    let queue = context.dial(&config.queue, Service::Queue)?;
    let routes = Routes::new(AccessServer::new(Reviewer(client.clone())));
    let listen = config.listen;
    let server = async { Ok(context.serve(listen, routes).await?) };
    tokio::try_join!(server, control(Arc::new(config), client, queue, &context))?;
    Ok(())
}

async fn control(
    config: Arc<Config>,
    client: Client,
    queue: Channel,
    context: &Context,
) -> anyhow::Result<()> {
    let shutdown = context.shutdown();
    let devices = shutdown.run_until_cancelled(watch::serves_devices(&client));
    let Some(devices) = devices.await else {
        return Ok(());
    };
    let digester = Digester::new(config.clone());
    let (sighted, mut sightings) = mpsc::channel(SIGHTINGS_AT_ONCE);
    let (mut watches, listings) = watch::start(client.clone(), digester.clone(), devices, sighted);
    let index = Index::new(config.pool.as_str().into(), devices);
    let mut driver = Driver::new(
        client,
        digester,
        index,
        listings,
        config.concurrent_writes.get().into(),
    );
    let hello = Hello {
        cluster: config.cluster.clone(),
        pools: vec![config.pool.clone()],
        instance: format!("{:016x}", rand::random::<u64>()),
    };
    let mut link = tokio::task::JoinSet::new();
    let (told, mut news) = mpsc::unbounded_channel();
    let work = async {
        driver.load(&mut sightings).await;
        tracing::info!("listed the cluster");
        link.spawn(link::maintain(queue, hello, told).instrument(tracing::info_span!("link")));
        driver.run(&mut sightings, &mut news).await
    };
    tokio::select! {
        result = work => result?,
        ended = watches.join_next() => anyhow::bail!("a watch stopped: {ended:?}"),
        () = shutdown.cancelled() => {}
    }
    // The stream closes only afterwards, so that no successor starts beside these writes.
    tokio::time::timeout(DRAIN, driver.drain()).await.ok();
    Ok(())
}
