//! Simulated nodes, and keeping nodes usable without heartbeats.

use std::sync::Arc;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{Node, NodeCondition, Taint};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams, PostParams},
    runtime::{Controller, controller::Action},
};
use serde_json::{Value, json};

use super::{CONCURRENCY, retry};

pub(crate) const LABEL: &str = "sluice.dev/simulated";
pub(crate) const CPUS: u32 = 8;

/// Makes those of `sim-1` to `sim-COUNT` that are missing, and waits until they take pods.
pub(crate) async fn create(client: &Client, count: u32) -> Result<()> {
    let api = &Api::<Node>::all(client.clone());
    let create = async |number| {
        let node = serde_json::from_value(manifest(number, count))?;
        match api.create(&PostParams::default(), &node).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => {}
            created => drop(created.context("cannot create a simulated node")?),
        }
        crate::wait::until("a simulated node", async || {
            Ok(mend(api, &api.get(&node.name_any()).await?).await?)
        })
        .await
    };
    let numbers = stream::iter(1..=count).map(Ok);
    numbers
        .try_for_each_concurrent(usize::from(CONCURRENCY), create)
        .await
}

/// The first half are in one zone and rack, the rest in another. Every second node has GPUs.
fn manifest(number: u32, count: u32) -> Value {
    let name = format!("sim-{number}");
    let half = if number <= count.div_ceil(2) {
        "a"
    } else {
        "b"
    };
    let mut resources = json!({
        "cpu": CPUS.to_string(),
        "memory": "32Gi",
        "ephemeral-storage": "100Gi",
        "pods": "110",
    });
    if number.is_multiple_of(2) {
        resources["nvidia.com/gpu"] = "4".into();
    }
    json!({
        "metadata": {
            "name": name,
            "labels": {
                LABEL: "true",
                "kubernetes.io/hostname": name,
                "kubernetes.io/os": "linux",
                "topology.kubernetes.io/zone": format!("zone-{half}"),
                "topology.kubernetes.io/rack": format!("rack-{half}"),
            },
        },
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": [ready_condition()],
        },
    })
}

fn ready_condition() -> Value {
    json!({ "type": "Ready", "status": "True", "reason": "NoKubelet" })
}

fn conditions(node: &Node) -> &[NodeCondition] {
    let status = node.status.as_ref();
    status.and_then(|s| s.conditions.as_deref()).unwrap_or(&[])
}

pub(super) fn is_ready(node: &Node) -> bool {
    let ready = |c: &NodeCondition| c.type_ == "Ready" && c.status == "True";
    conditions(node).iter().any(ready)
}

pub(super) fn is_simulated(node: &Node) -> bool {
    node.labels()
        .get(LABEL)
        .is_some_and(|value| value == "true")
}

pub(super) async fn keep_usable(controller: Controller<Node>, client: Client) {
    let reconcile = |node: Arc<Node>, api: Arc<Api<Node>>| async move {
        mend(&api, &node).await.map(|()| Action::await_change())
    };
    let outcomes = controller.run(reconcile, retry, Arc::new(Api::all(client)));
    outcomes.for_each(async |_| ()).await;
}

/// Each write names the version that it was decided on, so it cannot undo somebody's NotReady.
async fn mend(api: &Api<Node>, node: &Node) -> kube::Result<()> {
    let (name, params) = (node.name_any(), PatchParams::default());
    let metadata = json!({ "resourceVersion": node.resource_version() });
    if conditions(node).is_empty() {
        let patch =
            json!({ "metadata": metadata, "status": { "conditions": [ready_condition()] } });
        api.patch_status(&name, &params, &Patch::Merge(patch))
            .await?;
        return Ok(());
    }
    let taints = node
        .spec
        .iter()
        .flat_map(|spec| spec.taints.iter().flatten());
    let (stale, kept): (Vec<&Taint>, Vec<&Taint>) = taints.partition(|taint| {
        taint.key == "node.kubernetes.io/not-ready" && taint.effect == "NoSchedule"
    });
    if is_ready(node) && !stale.is_empty() {
        let patch = json!({ "metadata": metadata, "spec": { "taints": kept } });
        api.patch(&name, &params, &Patch::Merge(patch)).await?;
    }
    Ok(())
}
