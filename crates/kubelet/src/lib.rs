//! The kubelet of Slurm's virtual nodes.
//!
//! Each term of leadership starts from nothing: `feeds` list the virtual nodes, their pods and the
//! bridge's launches afresh. The `ledger` says which of the `steps` is due, and never does I/O.
//! What Slurm does is written into each pod's `status`, and reaches the queue from there, like
//! anything else that the controller observes. Standbys work too: `upkeep` keeps the nodes
//! alive, `logs` and `endpoint` serve output, and a `rehearsal` tries a job that is being submitted.

mod endpoint;
mod feeds;
mod ledger;
mod logs;
mod nodes;
mod ordered;
mod rehearsal;
mod resolve;
mod settings;
mod status;
mod steps;
mod upkeep;

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use kube::Client;
use sluice_proto::internal::slurm_bridge_client::SlurmBridgeClient;
use sluice_runtime::Channel;
use sluice_workloads::slurm::SlurmOrder;
use tokio::{sync::mpsc, task::JoinSet};

pub use self::{
    endpoint::serve_api,
    logs::Logs,
    rehearsal::Rehearsals,
    settings::{ApiSettings, Settings},
};
use self::{feeds::Feed, ledger::Ledger, steps::Executor};

const FEEDS_AT_ONCE: usize = 1024;
const IDLE_TICK: Duration = Duration::from_secs(1);

pub type Bridge = SlurmBridgeClient<Channel>;

/// One term of leadership, which ends when this is dropped.
pub struct Term(mpsc::UnboundedSender<SlurmOrder>);

impl Term {
    pub fn send(&self, order: SlurmOrder) {
        // It fails only while the controller is stopping.
        self.0.send(order).ok();
    }
}

/// Begins terms.
pub struct Kubelet(mpsc::UnboundedSender<mpsc::UnboundedReceiver<SlurmOrder>>);

impl Kubelet {
    /// The future does the work. It returns only if a task has died.
    pub fn new(
        settings: Arc<Settings>,
        client: Client,
        bridge: Bridge,
    ) -> (Self, impl Future<Output = anyhow::Result<()>>) {
        let (begun, mut terms) = mpsc::unbounded_channel();
        let executor = Arc::new(Executor::new(settings, client.clone(), bridge));
        let work = async move {
            let serve_terms = async {
                while let Some(orders) = terms.recv().await {
                    serve_term(&executor, orders).await?;
                }
                anyhow::Ok(())
            };
            // On a task of its own, so that a busy driver cannot delay a heartbeat.
            let mut upkeep = JoinSet::new();
            upkeep.spawn(upkeep::run(client));
            tokio::select! {
                served = serve_terms => served,
                ended = upkeep.join_next() => anyhow::bail!("the nodes' upkeep stopped: {ended:?}"),
            }
        };
        (Self(begun), work)
    }

    pub fn begin_term(&self) -> Term {
        let (term, orders) = mpsc::unbounded_channel();
        // It fails only while the controller is stopping.
        self.0.send(orders).ok();
        Term(term)
    }
}

async fn serve_term(
    executor: &Arc<Executor>,
    mut orders: mpsc::UnboundedReceiver<SlurmOrder>,
) -> anyhow::Result<()> {
    let mut ledger = Ledger::new(executor.settings.clone());
    let (fed, mut feed) = mpsc::channel(FEEDS_AT_ONCE);
    let (mut feeds, mut steps) = (JoinSet::new(), JoinSet::new());
    feeds.spawn(feeds::nodes(executor.client.clone(), fed.clone()));
    feeds.spawn(feeds::bridge(executor.bridge.clone(), fed.clone()));
    let (mut watched, mut news) = (HashSet::new(), Vec::<Feed>::new());
    while !orders.is_closed() {
        let now = Instant::now();
        while let Some((target, step)) = ledger.start_next(now) {
            let executor = executor.clone();
            steps.spawn(async move { (target, executor.take(step).await) });
        }
        let wake = ledger.next_timer().unwrap_or(now + IDLE_TICK);
        tokio::select! {
            order = orders.recv() => order.into_iter().for_each(|order| ledger.receive(order)),
            _ = feed.recv_many(&mut news, FEEDS_AT_ONCE) => {
                news.drain(..).for_each(|item| ledger.take_in(item));
                for node in ledger.node_names().filter(|&node| watched.insert(node.clone())) {
                    feeds.spawn(feeds::pods(executor.client.clone(), node.clone(), fed.clone()));
                }
            }
            Some(ended) = steps.join_next() => {
                let (target, outcome) = ended.context("a step of the kubelet died")?;
                ledger.finish(target, outcome, Instant::now());
            }
            ended = feeds.join_next() => anyhow::bail!("a watch of the kubelet stopped: {ended:?}"),
            () = tokio::time::sleep_until(wake.into()) => {}
        }
        while let Ok(order) = orders.try_recv() {
            ledger.receive(order);
        }
    }
    Ok(())
}
