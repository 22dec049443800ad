//! The Node and the Lease that stand for a partition.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::Node, jiff::Timestamp};
use serde_json::{Value, json};
use sluice_model::{NodeName, ResourceName, Resources};
use sluice_proto::v1::Partition;
use sluice_workloads::keys::{SLURM_POOL, SLURM_TAINT};

use super::steps::Step;
use crate::Config;

const LONGEST_LABEL: usize = 63;
const LEASE_SECONDS: u32 = 40;

pub(crate) fn name_of(pool: &str) -> NodeName {
    format!("sluice-{pool}").into()
}

pub(super) fn capacity(partition: &Partition, config: &Config) -> Resources {
    let amounts = partition.total.iter().flat_map(|total| &total.amounts);
    let mut capacity: Resources = amounts.map(|(name, n)| (name.as_str(), *n)).collect();
    capacity.set(ResourceName::PODS.into(), config.slurm_pods.get().into());
    capacity
}

fn quantities(resources: &Resources) -> BTreeMap<&str, Value> {
    let entries = resources.iter().map(|(name, amount)| {
        let unit = if name.as_str() == ResourceName::CPU {
            "m"
        } else {
            ""
        };
        (name.as_str(), format!("{amount}{unit}").into())
    });
    entries.collect()
}

fn taint() -> Value {
    json!({"key": SLURM_TAINT, "effect": "NoSchedule"})
}

/// Where the API server asks for logs.
fn endpoint(config: &Config) -> Option<(String, u16)> {
    let address = config.kubelet_address.unwrap_or(config.kubelet_listen.ip());
    let endpoint = (address.to_string(), config.kubelet_listen.port());
    config.kubelet_client_ca.as_ref().map(|_| endpoint)
}

fn status(capacity: &BTreeMap<&str, Value>, config: &Config) -> Value {
    let now = format!("{:.0}", Timestamp::now());
    let (address, port) = endpoint(config).unzip();
    json!({
        "capacity": capacity,
        "allocatable": capacity,
        "addresses": address.map(|address| [json!({"type": "InternalIP", "address": address})]),
        "daemonEndpoints": {"kubeletEndpoint": {"Port": port.unwrap_or(0)}},
        "conditions": [{
            "type": "Ready", "status": "True", "reason": "SlurmPartition",
            "message": "Sluice runs this node's pods on Slurm",
            "lastHeartbeatTime": now, "lastTransitionTime": now,
        }],
    })
}

/// The labels that give the most of each resource on one of a partition's real nodes.
const SIZE_LABELS: [(&str, &str); 3] = [
    (ResourceName::CPU, "sluice.dev/slurm-node-millicores"),
    (ResourceName::MEMORY, "sluice.dev/slurm-node-bytes"),
    ("nvidia.com/gpu", "sluice.dev/slurm-node-gpus"),
];

fn size_labels(partition: &Partition) -> BTreeMap<&'static str, String> {
    let sizes = partition.largest_node.iter().flat_map(|largest| {
        SIZE_LABELS
            .map(|(name, label)| (label, largest.amounts.get(name).unwrap_or(&0).to_string()))
    });
    sizes.collect()
}

/// Whether a pod asks for more than any one real node behind a partition's node has.
pub(crate) fn is_too_large(request: &Resources, node: &sluice_model::Node) -> bool {
    SIZE_LABELS.iter().any(|(name, label)| {
        let most = node.labels.get(*label).and_then(|it| it.parse().ok());
        most.is_some_and(|most| request.get(name) > most)
    })
}

pub(super) fn relabel(node: &Node, partition: &Partition) -> Option<Step> {
    let (seen, labels) = (sluice_workloads::node(node), size_labels(partition));
    let is_current = labels
        .iter()
        .all(|(key, value)| seen.labels.get(*key) == Some(value));
    (!is_current).then(|| Step::PatchNode(seen.name, json!({"metadata": {"labels": labels}})))
}

pub(super) fn manifest(partition: &Partition, config: &Config) -> Value {
    let name = name_of(&partition.pool);
    let mut labels = json!(size_labels(partition));
    labels[SLURM_POOL] = partition.pool.as_str().into();
    labels["kubernetes.io/os"] = "linux".into();
    if name.as_str().len() <= LONGEST_LABEL {
        labels["kubernetes.io/hostname"] = name.as_str().into();
    }
    json!({
        "metadata": {"name": name.as_str(), "labels": labels},
        "spec": {"taints": [taint()]},
        "status": status(&quantities(&capacity(partition, config)), config),
    })
}

/// The write that brings a node nearer to what it should be.
pub(super) fn mend(node: &Node, capacity: Option<Resources>, config: &Config) -> Option<Step> {
    let seen = sluice_workloads::node(node);
    let metadata = json!({"resourceVersion": node.metadata.resource_version});
    if !seen.taints.iter().any(|taint| taint.key == SLURM_TAINT) {
        let others = node.spec.iter().flat_map(|s| s.taints.iter().flatten());
        let taints: Vec<_> = others.map(|other| json!(other)).chain([taint()]).collect();
        let patch = json!({"metadata": metadata, "spec": {"taints": taints}});
        return Some(Step::PatchNode(seen.name, patch));
    }
    let told = node.status.as_ref().and_then(|status| {
        let address = status.addresses.as_ref()?.first()?.address.clone();
        let port = status
            .daemon_endpoints
            .as_ref()?
            .kubelet_endpoint
            .as_ref()?;
        Some((address, u16::try_from(port.port).ok()?))
    });
    let capacity = capacity.unwrap_or_else(|| seen.allocatable.clone());
    if seen.ready && seen.allocatable == capacity && told == endpoint(config) {
        return None;
    }
    // In a merge patch, null removes a resource that the partition no longer has.
    let mut amounts = quantities(&seen.allocatable);
    amounts
        .values_mut()
        .for_each(|amount| *amount = Value::Null);
    amounts.extend(quantities(&capacity));
    let patch = json!({"metadata": metadata, "status": status(&amounts, config)});
    Some(Step::PatchNodeStatus(seen.name.clone(), patch))
}

pub(super) fn lease(node: &Node) -> Value {
    let (name, uid) = (&node.metadata.name, &node.metadata.uid);
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid});
    json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": name, "ownerReferences": [owner]},
        "spec": {
            "holderIdentity": name,
            "leaseDurationSeconds": LEASE_SECONDS,
            "renewTime": format!("{:.6}", Timestamp::now()),
        },
    })
}
