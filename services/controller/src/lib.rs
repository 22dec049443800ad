//! Reports a cluster to the queue and carries out its orders. It observes and obeys: the queue decides.
//!
//! Watches (`kubernetes::watch`) reduce objects to digests, which one task (`driver`) puts in the
//! `index`. What changed there goes over the `link` to the queue, whose answers become `orders`
//! and `notices`, and those become writes and events. `index`, `orders` and `notices` are pure.
//! Every line and budget among them is `fair` to namespaces.
//! With Slurm, it is also the `kubelet` of the partitions' virtual nodes. It tries and creates
//! the objects of jobs that are `submitted` through the API, and judges the groups of `kuscia`.

mod config;
mod digest;
mod driver;
mod index;
mod kubernetes;
mod kuscia;
mod link;
mod notices;
mod orders;
mod pools;
mod submitted;
mod tables;
mod telemetry;

use std::{sync::Arc, time::Duration};

use kube::Client;
use sluice_kubelet::{Bridge, Kubelet, Logs};
use sluice_proto::internal::{
    Hello, access_server::AccessServer, manifests_server::ManifestsServer,
    pod_logs_server::PodLogsServer,
};
use sluice_runtime::{Channel, Context, MAX_MESSAGE_BYTES, Service, fair};
use tokio::sync::mpsc;
use tonic::service::Routes;
use tracing::Instrument;

pub use crate::config::Config;
use crate::{
    digest::Digester,
    driver::{Driver, SIGHTINGS_AT_ONCE},
    index::Index,
    kubernetes::{access::Reviewer, watch},
    pools::Pools,
    submitted::{Inquiry, Preparer},
};

/// How long writes in flight may go on once the controller is told to stop.
const DRAIN: Duration = Duration::from_secs(3);

/// Runs the controller until it is told to stop, or a vital task dies.
pub async fn serve(config: Config, context: Context) -> anyhow::Result<()> {
    let pools = Pools::of(&config)?;
    let (client, bare_client) = kubernetes::connect(config.kubeconfig.as_deref()).await?;
    let queue = context.dial(&config.queue, Service::Queue)?;
    let routes = Routes::new(AccessServer::new(Reviewer(client.clone())));
    let bridge = config.slurm_bridge.as_ref();
    let bridge = bridge.map(|address| context.dial(address, Service::SlurmBridge));
    let bridge = (bridge.transpose()?)
        .map(|to| Bridge::new(to).max_decoding_message_size(MAX_MESSAGE_BYTES));
    let logs = Logs {
        client: client.clone(),
        bridge: bridge.clone(),
        context: context.clone(),
    };
    let routes = routes.add_service(PodLogsServer::new(logs.clone()));
    let config = Arc::new(config);
    let (preparer, inquiries) =
        Preparer::new(config.clone(), client.clone(), bare_client, bridge.clone());
    let manifests = ManifestsServer::new(preparer).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let routes = routes.add_service(manifests);
    let endpoint = sluice_kubelet::serve_api(config.kubelet(), logs);
    let listen = config.listen;
    let server = async { Ok(context.serve(listen, routes).await?) };
    let control = control(
        config.clone(),
        pools,
        client,
        queue,
        bridge,
        inquiries,
        context.clone(),
    );
    // Beside the tasks that it talks to, a message seldom has to wake another thread.
    let mut task = tokio::task::JoinSet::new();
    task.spawn(control);
    let control = async { task.join_next().await.transpose()?.unwrap_or(Ok(())) };
    tokio::try_join!(server, endpoint, control)?;
    Ok(())
}

async fn control(
    config: Arc<Config>,
    pools: Pools,
    client: Client,
    queue: Channel,
    bridge: Option<Bridge>,
    mut inquiries: mpsc::Receiver<Inquiry>,
    context: Context,
) -> anyhow::Result<()> {
    let shutdown = context.shutdown();
    let devices = shutdown.run_until_cancelled(watch::serves_devices(&client));
    let Some(devices) = devices.await else {
        return Ok(());
    };
    let digester = Digester::new(config.clone());
    let (sighted, mut sightings) = mpsc::channel(SIGHTINGS_AT_ONCE);
    let (mut watches, listings) = watch::start(client.clone(), digester.clone(), devices, sighted);
    let mut index = Index::new(pools.clone(), devices);
    index.configure_godel(&config);
    let kubelet = bridge.map(|bridge| Kubelet::new(config.kubelet(), client.clone(), bridge));
    let (kubelet, kubelets_work) = kubelet.unzip();
    let kubelets_work = futures::future::OptionFuture::from(kubelets_work);
    let mut driver = Driver::new(client.clone(), kubelet, digester, index, listings);
    let kuscia = kuscia::run(client, driver.leadership());
    let hello = Hello {
        address: (config.address.clone()).unwrap_or_else(|| config.listen.to_string()),
        cluster: config.cluster.clone(),
        pools: pools.names().map(ToString::to_string).collect(),
        instance: format!("{:016x}", rand::random::<u64>()),
    };
    let mut link = tokio::task::JoinSet::new();
    let (told, mut news) = mpsc::unbounded_channel();
    let work = async {
        driver.load(&mut sightings).await;
        tracing::info!("listed the cluster");
        link.spawn(link::maintain(queue, hello, told).instrument(tracing::info_span!("link")));
        driver.run(&mut sightings, &mut news, &mut inquiries).await
    };
    tokio::select! {
        result = work => result?,
        never = kuscia => match never {},
        Some(result) = kubelets_work => result?,
        ended = watches.join_next() => anyhow::bail!("a watch stopped: {ended:?}"),
        () = shutdown.cancelled() => {}
    }
    // The stream closes only afterwards, so that no successor starts beside these writes.
    tokio::time::timeout(DRAIN, driver.drain()).await.ok();
    Ok(())
}
