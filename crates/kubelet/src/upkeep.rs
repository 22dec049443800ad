//! Keeps the virtual nodes ready, and in existence while they have pods.
//!
//! Kubernetes fails the pods of a node that has gone, and clouds delete nodes that are not ready.
//! So every replica does this, leading or not, and needs nothing for it but the API server.
//! While none runs, the chart's admission policy keeps Kubernetes off the pods.

use std::{collections::HashMap, time::Duration};

use futures::future::join_all;
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Node, Pod},
};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, Patch, PatchParams, PostParams},
};
use serde_json::{Value, json};
use sluice_runtime::explain;
use sluice_workloads::keys::SLURM_IN_USE;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

use super::{
    FEEDS_AT_ONCE,
    feeds::{self, Feed, Seen},
    nodes,
};

const HEARTBEAT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
/// Bounds the writes if something else keeps undoing them.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LEASES: &str = "kube-node-lease";
const UNFINISHED: &str = ",status.phase!=Succeeded,status.phase!=Failed";

struct Upkeep {
    client: Client,
    present: HashMap<String, Node>,
    /// Each as it was last seen, until it has been replaced or needs no successor.
    gone: HashMap<String, Node>,
}

/// Returns only if its watch stops.
pub(super) async fn run(client: Client) {
    let (fed, mut feed) = mpsc::channel(FEEDS_AT_ONCE);
    let mut upkeep = Upkeep {
        client: client.clone(),
        present: HashMap::new(),
        gone: HashMap::new(),
    };
    let work = async {
        let mut news = Vec::new();
        loop {
            let pause = upkeep.tend_all().await;
            sleep(SHORTEST_PAUSE).await;
            timeout(pause, feed.recv_many(&mut news, FEEDS_AT_ONCE))
                .await
                .ok();
            for item in news.drain(..) {
                if let Feed::Node(seen) = item {
                    upkeep.see(seen);
                }
            }
        }
    };
    tokio::select! {
        () = feeds::nodes(client, fed) => {}
        () = work => {}
    }
}

/// Whether the work is done.
async fn attempt(work: impl Future<Output = anyhow::Result<()>>) -> bool {
    let outcome = timeout(HEARTBEAT, work).await;
    let Err(error) = outcome.unwrap_or_else(|late| Err(late.into())) else {
        return true;
    };
    match error.downcast_ref() {
        // The watch will show what has changed.
        Some(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found() => {}
        Some(error) => tracing::warn!(problem = explain(error), "cannot tend a virtual node"),
        None => tracing::warn!(%error, "cannot tend a virtual node"),
    }
    false
}

impl Upkeep {
    fn see(&mut self, seen: Seen<Node>) {
        let named = |node: Node| (node.name_any(), node);
        match seen {
            Seen::All(all) => {
                self.gone.extend(self.present.drain());
                self.present.extend(all.into_iter().map(named));
            }
            Seen::Put(node) => self.present.extend([named(*node)]),
            Seen::Deleted(node) => self
                .gone
                .extend(self.present.remove_entry(&node.name_any())),
        }
        self.gone.retain(|name, _| !self.present.contains_key(name));
    }

    /// Returns how long it may rest.
    async fn tend_all(&mut self) -> Duration {
        let this = &*self;
        let replace = |(name, node): (&String, _)| {
            let (name, work) = (name.clone(), attempt(this.replace(node)));
            async move { work.await.then_some(name) }
        };
        let (beats, mends, replaced) = tokio::join!(
            join_all(this.present.values().map(|node| attempt(this.beat(node)))),
            join_all(this.present.values().map(|node| attempt(this.mend(node)))),
            join_all(this.gone.iter().map(replace)),
        );
        for name in replaced.into_iter().flatten() {
            self.gone.remove(&name);
        }
        match beats.contains(&false) || mends.contains(&false) || !self.gone.is_empty() {
            true => RETRY,
            false => HEARTBEAT,
        }
    }

    fn nodes(&self) -> Api<Node> {
        Api::all(self.client.clone())
    }

    async fn beat(&self, node: &Node) -> anyhow::Result<()> {
        let (name, lease) = (node.name_any(), Patch::Apply(nodes::lease(node)));
        let leases = Api::<Lease>::namespaced(self.client.clone(), LEASES);
        let params = PatchParams::apply("sluice-controller").force();
        leases.patch(&name, &params, &lease).await?;
        if let Some(patch) = nodes::revival(node) {
            let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
            self.nodes().patch_status(&name, &params, &patch).await?;
        }
        Ok(())
    }

    async fn mend(&self, node: &Node) -> anyhow::Result<()> {
        if let Some(patch) = nodes::protection(node) {
            self.patch(node, patch).await?;
        }
        let is_leaving = node.metadata.deletion_timestamp.is_some() && nodes::is_held(node);
        if is_leaving && !self.has_pods(node, UNFINISHED).await? {
            let metadata = json!({"$deleteFromPrimitiveList/finalizers": [SLURM_IN_USE]});
            self.patch(node, json!({"metadata": metadata})).await?;
        }
        Ok(())
    }

    async fn patch(&self, node: &Node, mut patch: Value) -> kube::Result<Node> {
        patch["metadata"]["uid"] = json!(node.metadata.uid);
        let (params, patch) = (PatchParams::default(), Patch::Strategic(patch));
        self.nodes().patch(&node.name_any(), &params, &patch).await
    }

    /// Finished pods count too, since their logs go when they do.
    async fn replace(&self, node: &Node) -> anyhow::Result<()> {
        if !self.has_pods(node, "").await? {
            return Ok(());
        }
        let successor = serde_json::from_value(nodes::successor(node))?;
        match self
            .nodes()
            .create(&PostParams::default(), &successor)
            .await
        {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
            created => Ok(created.map(drop)?),
        }
    }

    async fn has_pods(&self, node: &Node, filter: &str) -> kube::Result<bool> {
        let fields = format!("spec.nodeName={}{filter}", node.name_any());
        let params = ListParams::default().fields(&fields).limit(1);
        let pods = Api::<Pod>::all(self.client.clone());
        let page = pods.list_metadata(&params).await?;
        // A page may be empty and yet not be the last.
        Ok(!page.items.is_empty() || page.metadata.continue_.is_some_and(|it| !it.is_empty()))
    }
}
