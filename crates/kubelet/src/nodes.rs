//! The Node and the Lease that stand for a partition.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{Node, Taint},
    jiff::Timestamp,
};
use kube::ResourceExt;
use serde_json::{Value, json};
use sluice_model::{ResourceName, Resources};
use sluice_proto::internal::{Partition, PartitionState};
use sluice_workloads::{
    keys::{SLURM_IN_USE, SLURM_POOL, SLURM_TAINT},
    slurm::node_of_pool,
};

use super::steps::Step;
use crate::Settings;

const LONGEST_LABEL: usize = 63;
const LEASE_SECONDS: u32 = 40;
const CLOSED: &str = sluice_model::Node::CLOSED;

/// Each tells others that no machine of theirs is behind the node.
const LABELS: [(&str, &str); 3] = [
    // Azure's cloud controller takes such a node to exist, and makes no route to it.
    ("kubernetes.azure.com/managed", "false"),
    (
        "node.kubernetes.io/exclude-from-external-load-balancers",
        "true",
    ),
    // Cluster Autoscaler leaves its capacity out of the cluster's limits.
    ("type", "virtual-kubelet"),
];
const ANNOTATIONS: [(&str, &str); 2] = [
    (
        "cluster-autoscaler.kubernetes.io/scale-down-disabled",
        "true",
    ),
    // On AWS, Cluster Autoscaler would otherwise look for its instance, and warn at every pass.
    ("k8s.io/cluster-autoscaler-enabled", "false"),
];

pub(super) fn capacity(partition: &Partition, settings: &Settings) -> Resources {
    let amounts = partition.total.iter().flat_map(|total| &total.amounts);
    let mut capacity: Resources = amounts.map(|(name, n)| (name.as_str(), *n)).collect();
    capacity.set(
        ResourceName::PODS.into(),
        settings.pods_per_partition.into(),
    );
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

/// No cloud's controller can read it, so none concludes that the node's machine has gone. GCE's
/// autoscaler must be able to, or it stops: it drops six bytes, and wants two slashes in the rest.
fn provider_id(name: &str) -> String {
    format!("sluice://{name}")
}

/// Why a partition starts no jobs, as the value of a taint.
fn closed_state(partition: &Partition) -> Option<&'static str> {
    (!partition.available).then_some(match partition.state() {
        PartitionState::Up => "without-usable-nodes",
        PartitionState::Drained => "drained",
        PartitionState::Inactive => "inactive",
        PartitionState::Down => "down",
        PartitionState::Unspecified => "unavailable",
    })
}

fn own_taints(closed_state: Option<&str>) -> Vec<Taint> {
    let taint = |key: &str, value: Option<&str>| Taint {
        key: key.into(),
        value: value.map(Into::into),
        effect: "NoSchedule".into(),
        ..Taint::default()
    };
    let closed = closed_state.map(|how| taint(CLOSED, Some(how)));
    [taint(SLURM_TAINT, None)]
        .into_iter()
        .chain(closed)
        .collect()
}

fn taints(node: &Node) -> impl Iterator<Item = &Taint> {
    node.spec.iter().flat_map(|it| it.taints.iter().flatten())
}

fn closed_state_shown(node: &Node) -> Option<&str> {
    taints(node).find(|it| it.key == CLOSED)?.value.as_deref()
}

fn ready() -> Value {
    let now = format!("{:.0}", Timestamp::now());
    json!([{
        "type": "Ready", "status": "True", "reason": "SlurmPartition",
        "message": "Sluice runs this node's pods on Slurm",
        "lastHeartbeatTime": now, "lastTransitionTime": now,
    }])
}

/// Where the API server asks for logs.
fn endpoint(settings: &Settings) -> Option<(String, u16)> {
    let api = settings.api.as_ref()?;
    let address = api.address.unwrap_or(api.listen.ip());
    Some((address.to_string(), api.listen.port()))
}

fn status(capacity: &BTreeMap<&str, Value>, settings: &Settings) -> Value {
    let (address, port) = endpoint(settings).unzip();
    json!({
            "capacity": capacity,
            "allocatable": capacity,
            "addresses": address.map(|address| [json!({"type": "InternalIP", "address": address})]),
            "daemonEndpoints": {"kubeletEndpoint": {"Port": port.unwrap_or(0)}},
            "conditions": ready(),
    })
}

fn size_labels(partition: &Partition) -> BTreeMap<&'static str, String> {
    let sizes = partition.largest_node.iter().flat_map(|largest| {
        sluice_model::Node::SIZE_LABELS
            .map(|(name, label)| (label, largest.amounts.get(name).unwrap_or(&0).to_string()))
    });
    sizes.collect()
}

pub(super) fn relabel(node: &Node, partition: &Partition) -> Option<Step> {
    let (seen, labels) = (sluice_workloads::node(node), size_labels(partition));
    let is_current = labels
        .iter()
        .all(|(key, value)| seen.labels.get(*key) == Some(value));
    (!is_current).then(|| Step::PatchNode(seen.name, json!({"metadata": {"labels": labels}})))
}

pub(super) fn manifest(partition: &Partition, settings: &Settings) -> Value {
    let name = node_of_pool(&partition.pool);
    let mut labels = json!(size_labels(partition));
    labels[SLURM_POOL] = partition.pool.as_str().into();
    labels["kubernetes.io/os"] = "linux".into();
    if name.as_str().len() <= LONGEST_LABEL {
        labels["kubernetes.io/hostname"] = name.as_str().into();
    }
    let status = status(&quantities(&capacity(partition, settings)), settings);
    whole(name.as_str(), labels, closed_state(partition), &status)
}

/// A node to replace one that has gone.
pub(super) fn successor(node: &Node) -> Value {
    let mut status = json!(node.status);
    status["conditions"] = ready();
    whole(
        &node.name_any(),
        json!(node.labels()),
        closed_state_shown(node),
        &status,
    )
}

fn whole(name: &str, mut labels: Value, closed_state: Option<&str>, status: &Value) -> Value {
    for (key, value) in LABELS {
        labels[key] = value.into();
    }
    json!({
        "metadata": {
            "name": name,
            "labels": labels,
            "annotations": BTreeMap::from(ANNOTATIONS),
            "finalizers": [SLURM_IN_USE],
        },
        "spec": {"providerID": provider_id(name), "taints": own_taints(closed_state)},
        "status": status,
    })
}

pub(super) fn is_held(node: &Node) -> bool {
    node.finalizers().iter().any(|it| it == SLURM_IN_USE)
}

/// The patch that gives a node what it lacks of all that keeps clouds and autoscalers off it.
pub(super) fn protection(node: &Node) -> Option<Value> {
    let lacking = |wanted: &[(&'static str, &'static str)], has: &BTreeMap<String, String>| {
        let lacking = wanted.iter().filter(|(key, _)| !has.contains_key(*key));
        lacking.copied().collect::<BTreeMap<_, _>>()
    };
    let labels = lacking(&LABELS, node.labels());
    let annotations = lacking(&ANNOTATIONS, node.annotations());
    // Kubernetes lets nobody change an id, or add a finalizer to what is being deleted.
    let id = node.spec.as_ref().and_then(|it| it.provider_id.as_deref());
    let lacks_id = id.is_none_or(str::is_empty);
    let lacks_finalizer = !is_held(node) && node.metadata.deletion_timestamp.is_none();
    if labels.is_empty() && annotations.is_empty() && !lacks_id && !lacks_finalizer {
        return None;
    }
    let mut patch = json!({"metadata": {"labels": labels, "annotations": annotations}});
    if lacks_id {
        patch["spec"] = json!({"providerID": provider_id(&node.name_any())});
    }
    if lacks_finalizer {
        patch["metadata"]["finalizers"] = json!([SLURM_IN_USE]);
    }
    Some(patch)
}

/// The patch of the status of a node that has been marked as not ready.
pub(super) fn revival(node: &Node) -> Option<Value> {
    (!sluice_workloads::node(node).ready).then(|| json!({"status": {"conditions": ready()}}))
}

/// While nothing is heard of its partition, a node stays as open or closed as it is.
pub(super) fn retaint(node: &Node, partition: Option<&Partition>) -> Option<Step> {
    let shown = closed_state_shown(node);
    let closed_state = match partition {
        Some(partition) => closed_state(partition),
        None => shown,
    };
    if closed_state == shown && taints(node).any(|it| it.key == SLURM_TAINT) {
        return None;
    }
    let others = taints(node).filter(|it| ![SLURM_TAINT, CLOSED].contains(&it.key.as_str()));
    let taints: Vec<_> = others.cloned().chain(own_taints(closed_state)).collect();
    let metadata = json!({"resourceVersion": node.metadata.resource_version});
    let patch = json!({"metadata": metadata, "spec": {"taints": taints}});
    Some(Step::PatchNode(node.name_any().into(), patch))
}

/// The write that gives a node its capacity, and this controller's address.
pub(super) fn mend(node: &Node, capacity: Option<Resources>, settings: &Settings) -> Option<Step> {
    let seen = sluice_workloads::node(node);
    let metadata = json!({"resourceVersion": node.metadata.resource_version});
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
    if seen.allocatable == capacity && told == endpoint(settings) {
        return None;
    }
    // In a merge patch, null removes a resource that the partition no longer has.
    let mut amounts = quantities(&seen.allocatable);
    amounts
        .values_mut()
        .for_each(|amount| *amount = Value::Null);
    amounts.extend(quantities(&capacity));
    let patch = json!({"metadata": metadata, "status": status(&amounts, settings)});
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

#[cfg(test)]
mod tests {
    use super::*;

    fn node(partition: &Partition) -> Node {
        serde_json::from_value(manifest(partition, &Settings::default())).unwrap()
    }

    fn partition(state: PartitionState, available: bool) -> Partition {
        Partition {
            pool: "i-gpu".into(),
            state: state.into(),
            available,
            ..Partition::default()
        }
    }

    #[test]
    fn the_provider_id_is_no_clouds_but_has_the_form_that_gces_autoscaler_wants() {
        let node = node(&partition(PartitionState::Up, true));
        let id = node.spec.unwrap().provider_id.unwrap();
        assert_eq!(id[6..].split('/').count(), 3);
        assert!(
            !["gce:", "azure:", "aws:"]
                .iter()
                .any(|it| id.starts_with(it))
        );
        // AWS takes the last part for an instance's id if it can, whatever the scheme.
        assert!(!id.rsplit('/').next().unwrap().starts_with("i-"));
    }

    #[test]
    fn a_node_is_given_only_the_protection_that_kubernetes_would_accept() {
        let mut node = node(&partition(PartitionState::Up, true));
        assert_eq!(protection(&node), None);
        node.metadata.finalizers = None;
        node.spec.as_mut().unwrap().provider_id = Some("theirs".into());
        let patch = protection(&node).unwrap();
        assert_eq!(patch["metadata"]["finalizers"], json!([SLURM_IN_USE]));
        assert_eq!(patch["spec"], Value::Null);
        node.metadata.deletion_timestamp =
            serde_json::from_value(json!("2026-01-01T00:00:00Z")).unwrap();
        assert_eq!(protection(&node), None);
    }

    #[test]
    fn a_closed_partition_refuses_even_a_pod_that_tolerates_everything() {
        let spec = json!({"containers": [], "tolerations": [{"operator": "Exists"}]});
        let spec = serde_json::from_value(spec).unwrap();
        let shape = sluice_workloads::pod_shape(&Default::default(), &spec, None);
        for (state, words) in [
            (PartitionState::Drained, "drained"),
            (PartitionState::Inactive, "inactive"),
            (PartitionState::Down, "down"),
            (PartitionState::Up, "without usable nodes"),
        ] {
            let closed = node(&partition(state, false));
            let refusal = sluice_workloads::node(&closed)
                .refuses(&shape)
                .unwrap()
                .to_string();
            assert!(
                refusal.ends_with(&format!("partition is {words}")),
                "{refusal}"
            );
            assert!(retaint(&closed, None).is_none());
            assert!(retaint(&closed, Some(&partition(PartitionState::Up, true))).is_some());
        }
    }
}
