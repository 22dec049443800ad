//! Reports a cluster to the queue and carries out its orders. It observes and obeys: the queue decides.
//!
//! This crate is the shell, which does the I/O and reads the clocks. All that the controller decides
//! is in `sluice-controller-core`, and all that it knows of other projects in `sluice-adapters`.
//! The `driver` feeds that state machine from the watches (`kubernetes::watch`) and the `link` to the
//! queue, and has the [`ApiServer`] carry out its requests.
//!
//! The same process tries the manifests of jobs that are `submitted` through the API, and runs the
//! kubelet of Slurm's nodes (`sluice-kubelet`) and the judge of Kuscia's groups (`sluice-kuscia`).

mod api_server;
mod config;
mod driver;
mod kubernetes;
mod link;
mod pools;
mod submitted;
mod telemetry;

use std::time::Duration;

use kube::Client;
pub use sluice_controller_core::{
    Controller, Effect, Input, Instant, LinkEvent, Now, Observation, RequestId, Round, Trial,
    Verdict, Watch, WatchEvent,
    request::{self, Outcome, Request},
};
use sluice_kubelet::{Bridge, Kubelet, Logs, Rehearsals};
use sluice_proto::internal::{
    Hello, access_server::AccessServer, manifests_server::ManifestsServer,
    pod_logs_server::PodLogsServer,
};
use sluice_runtime::{Channel, Context, MAX_MESSAGE_BYTES, Service};
pub use sluice_workloads::{ObjectKind, slurm::SlurmOrder};
use tokio::sync::mpsc;
use tonic::service::Routes;

pub use crate::{
    api_server::ApiServer,
    config::Config,
    submitted::{Inquiry, Preparer},
};
use crate::{
    driver::{Driver, EVENTS_AT_ONCE},
    kubernetes::{access::Reviewer, watch},
    link::Link,
};

/// The state machine, with every adapter. `serves_devices` says whether the API server has dynamic resource allocation.
pub fn controller(config: &Config, serves_devices: bool) -> anyhow::Result<Controller> {
    let adapters = sluice_adapters::all(&sluice_adapters::Settings {
        managed: config.managed_pods(),
        flux_jobs: config.flux_jobs,
        godel_mirror: config.godel_mirror,
        godel_longest_reservation: config.godel_longest_reservation,
    });
    let settings = sluice_controller_core::Settings {
        pools: config.checked_pools()?,
        managed: config.managed_pods(),
        has_slurm: config.slurm_bridge.is_some(),
        serves_devices,
        concurrent_writes: config.concurrent_writes.get().into(),
        keep_finished: config.keep_finished,
        largest_message: MAX_MESSAGE_BYTES,
    };
    Ok(Controller::new(settings, adapters))
}

/// The first message of each stream to the queue. `instance` tells this process from others.
pub fn hello(config: &Config, instance: String) -> anyhow::Result<Hello> {
    Ok(Hello {
        address: (config.address.clone()).unwrap_or_else(|| config.listen.to_string()),
        cluster: config.cluster.clone(),
        pools: config
            .checked_pools()?
            .names()
            .map(ToString::to_string)
            .collect(),
        instance,
    })
}

/// How long writes in flight may go on once the controller is told to stop.
const DRAIN: Duration = Duration::from_secs(3);

/// Runs the controller until it is told to stop, or a vital task dies.
pub async fn serve(config: Config, context: Context) -> anyhow::Result<()> {
    // Whether devices are served is not known yet, and does not bear on the trial of a submission.
    let for_trials = controller(&config, false)?;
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
    let (preparer, inquiries) = Preparer::new(&config, client.clone(), &for_trials);
    let rehearsals =
        (bridge.clone()).map(|it| Rehearsals::new(config.kubelet(), client.clone(), it));
    let preparer = preparer.with(bare_client, rehearsals);
    let manifests = ManifestsServer::new(preparer).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let routes = routes.add_service(manifests);
    let endpoint = sluice_kubelet::serve_api(config.kubelet(), logs);
    let listen = config.listen;
    let server = async { Ok(context.serve(listen, routes).await?) };
    let control = control(config, client, queue, bridge, inquiries, context.clone());
    // Beside the tasks that it talks to, a message seldom has to wake another thread.
    let mut task = tokio::task::JoinSet::new();
    task.spawn(control);
    let control = async { task.join_next().await.transpose()?.unwrap_or(Ok(())) };
    tokio::try_join!(server, endpoint, control)?;
    Ok(())
}

async fn control(
    config: Config,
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
    let controller = controller(&config, devices)?;
    let (watched, mut events) = mpsc::channel(EVENTS_AT_ONCE);
    let (mut watches, rounds) = watch::start(client.clone(), &controller, watched);
    let kubelet = bridge.map(|bridge| Kubelet::new(config.kubelet(), client.clone(), bridge));
    let (kubelet, kubelets_work) = kubelet.unzip();
    let kubelets_work = futures::future::OptionFuture::from(kubelets_work);
    let hello = hello(&config, format!("{:016x}", rand::random::<u64>()))?;
    let api = ApiServer::new(client.clone(), &config);
    let mut driver = Driver::new(controller, api, Link::new(queue, hello), rounds, kubelet);
    let kuscia = sluice_kuscia::run(client, driver.leadership());
    tokio::select! {
        result = driver.run(&mut events, &mut inquiries) => result?,
        never = kuscia => match never {},
        Some(result) = kubelets_work => result?,
        ended = watches.join_next() => anyhow::bail!("a watch stopped: {ended:?}"),
        () = shutdown.cancelled() => {}
    }
    // The stream closes only afterwards, so that no successor starts beside these writes.
    tokio::time::timeout(DRAIN, driver.drain()).await.ok();
    Ok(())
}
