//! The kubelet's watches: of virtual nodes, of the pods on each, and of the bridge.

use std::{fmt::Debug, time::Duration};

use backon::BackoffBuilder;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, Client, Resource,
    runtime::watcher::{self, Event, watcher},
};
use serde::de::DeserializeOwned;
use sluice_model::NodeName;
use sluice_proto::internal::{WatchRequest, WatchResponse};
use sluice_runtime::reconnect_backoff;
use sluice_workloads::keys::SLURM_POOL;
use tokio::{sync::mpsc::Sender, time::timeout};
use tonic::Status;

use super::Bridge;

/// The bridge sends something every second.
const LONGEST_SILENCE: Duration = Duration::from_secs(20);

pub(super) enum Feed {
    Node(Seen<Node>),
    Pod(NodeName, Seen<Pod>),
    /// All that the bridge has, which replaces what was known.
    Snapshot(Vec<WatchResponse>),
    Change(WatchResponse),
    /// With the cause.
    BridgeLost(String),
}

pub(super) enum Seen<K> {
    All(Vec<K>),
    Put(Box<K>),
    Deleted(Box<K>),
}

pub(super) async fn nodes(client: Client, to: Sender<Feed>) {
    let config = watcher::Config::default().labels(SLURM_POOL);
    follow(Api::all(client), config, Feed::Node, to).await;
}

pub(super) async fn pods(client: Client, node: NodeName, to: Sender<Feed>) {
    let config = watcher::Config::default().fields(&format!("spec.nodeName={node}"));
    let wrap = |seen| Feed::Pod(node.clone(), seen);
    follow(Api::all(client), config, wrap, to).await;
}

async fn follow<K: Resource + Clone + DeserializeOwned + Debug + Send + 'static>(
    api: Api<K>,
    config: watcher::Config,
    wrap: impl Fn(Seen<K>) -> Feed,
    to: Sender<Feed>,
) {
    let lean = |mut object: K| {
        object.meta_mut().managed_fields = None;
        object
    };
    let mut events = watcher(api, config).boxed();
    let (mut listing, mut pauses) = (Vec::new(), reconnect_backoff().build());
    while let Some(event) = events.next().await {
        let seen = match event {
            Ok(Event::Init) => {
                listing.clear();
                continue;
            }
            Ok(Event::InitApply(object)) => {
                listing.push(lean(object));
                continue;
            }
            Ok(Event::InitDone) => Seen::All(std::mem::take(&mut listing)),
            Ok(Event::Apply(object)) => Seen::Put(lean(object).into()),
            Ok(Event::Delete(object)) => Seen::Deleted(object.into()),
            Err(error) => {
                tracing::warn!(%error, "cannot watch; trying again");
                tokio::time::sleep(pauses.next().unwrap_or_default()).await;
                continue;
            }
        };
        pauses = reconnect_backoff().build();
        if to.send(wrap(seen)).await.is_err() {
            return;
        }
    }
}

pub(super) async fn bridge(mut bridge: Bridge, to: Sender<Feed>) {
    let mut pauses = reconnect_backoff().build();
    let mut has_complained = false;
    loop {
        let mut synced = false;
        let Err(status) = converse(&mut bridge, &to, &mut synced).await else {
            return;
        };
        if synced {
            pauses = reconnect_backoff().build();
        }
        if synced || !has_complained {
            tracing::warn!(problem = status.message(), "cannot reach the Slurm bridge");
            has_complained = true;
            to.send(Feed::BridgeLost(status.message().into()))
                .await
                .ok();
        }
        tokio::time::sleep(pauses.next().unwrap_or_default()).await;
    }
}

/// Succeeds only once nobody is listening.
async fn converse(bridge: &mut Bridge, to: &Sender<Feed>, synced: &mut bool) -> Result<(), Status> {
    let silent = |_| Status::deadline_exceeded("it has fallen silent");
    let opened = timeout(LONGEST_SILENCE, bridge.watch(WatchRequest {})).await;
    let mut stream = opened.map_err(silent)??.into_inner();
    let mut snapshot = Vec::new();
    loop {
        let message = timeout(LONGEST_SILENCE, stream.message()).await;
        let message = message.map_err(silent)??;
        let message = message.ok_or_else(|| Status::unavailable("it ended the watch"))?;
        let item = if *synced {
            Feed::Change(message)
        } else {
            *synced = message.synced;
            snapshot.push(message);
            if !*synced {
                continue;
            }
            Feed::Snapshot(std::mem::take(&mut snapshot))
        };
        if to.send(item).await.is_err() {
            return Ok(());
        }
    }
}
