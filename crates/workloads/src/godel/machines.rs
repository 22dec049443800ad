//! What CustomNodeResources and NMNodes add to a Node, or offer without one.

use k8s_openapi::{
    api::core::v1 as core,
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::ObjectMeta},
};
use serde::Deserialize;
use serde_json::Value;
use sluice_model::{Node, NumaNodes, ResourceName, Resources};

use super::qos::{RECLAIMED, reclaim};
use crate::{
    json::{as_text, items},
    quantity::{round_down, thousandths},
};

pub(super) const NODE_MANAGER: &str = "node-manager";
/// What such a pod requests in place of one of `pods`.
pub(super) const MANAGED_PODS: &str = "node-manager-pods";
/// A label that only the matcher sees, on nodes that have a node manager.
pub(super) const LAUNCHERS: &str = "sluice.dev/launchers";
const NO_PODS_LIMIT: u64 = 1_000_000;
const MOST_NUMA_NODES: u8 = 64;

fn supply(list: &Value) -> Resources {
    let read = |(name, value): (&String, &Value)| {
        let amount = round_down(name, thousandths(&Quantity(as_text(value)))?);
        Some((ResourceName::from(name.as_str()), amount))
    };
    let entries = list.as_object().into_iter().flatten();
    entries.filter_map(read).collect()
}

/// A CustomNodeResource.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeResources {
    reclaimed: Resources,
    numa_nodes: NumaNodes,
}

impl NodeResources {
    pub fn read(status: &Value) -> Self {
        let mut offered = supply(&status["resources"]["allocatable"]);
        reclaim(&mut offered);
        let reclaimed = RECLAIMED.map(|(name, _)| (name, offered.get(name)));
        let tops = items(&status["topologyZone"]).iter();
        let zones = tops.flat_map(|top| [top].into_iter().chain(items(&top["children"])));
        let numa_node = |zone: &Value| {
            let number = zone["name"].as_str()?.parse().ok()?;
            (zone["type"] == "Numa" && number < MOST_NUMA_NODES)
                .then(|| (number, supply(&zone["resources"]["allocatable"])))
        };
        Self {
            reclaimed: reclaimed.into_iter().collect(),
            numa_nodes: zones.filter_map(numa_node).collect(),
        }
    }

    pub fn numa_nodes(&self) -> &NumaNodes {
        &self.numa_nodes
    }
}

/// An NMNode, which takes no kubelet's pods.
pub fn managed_node(meta: &ObjectMeta, object: &Value) -> Node {
    let mut node = crate::node(&core::Node {
        metadata: meta.clone(),
        spec: core::NodeSpec::deserialize(&object["spec"]).ok(),
        status: None,
    });
    let status = &object["status"];
    let lists = [&status["resourceAllocatable"], &status["resourceCapacity"]];
    let offered = lists.into_iter().find(|list| !list.is_null());
    let offered = offered.unwrap_or(&Value::Null);
    node.allocatable = supply(offered);
    let pods = match offered[ResourceName::PODS].is_null() {
        true => NO_PODS_LIMIT,
        false => node.allocatable.get(ResourceName::PODS),
    };
    node.allocatable.set(ResourceName::PODS.into(), 0);
    node.allocatable.set(MANAGED_PODS.into(), pods);
    let mut conditions = items(&status["nodeCondition"]).iter();
    node.ready = !conditions.any(|it| it["type"] == "Ready" && it["status"] != "True");
    node.labels.insert(LAUNCHERS.into(), NODE_MANAGER.into());
    node
}

/// One machine, from the objects that share its name.
pub fn machine(
    node: Option<&Node>,
    managed: Option<&Node>,
    resources: Option<&NodeResources>,
) -> Option<Node> {
    let mut machine = node.or(managed)?.clone();
    if let Some(managed) = managed.filter(|managed| managed.ready && node.is_some()) {
        // Both launchers' pods use the same processors, so nothing is added up.
        for (name, amount) in managed.allocatable.iter() {
            if machine.allocatable.get(name.as_str()) == 0 {
                machine.allocatable.set(name.clone(), amount);
            }
        }
        for (key, value) in &managed.labels {
            (machine.labels.entry(key.clone())).or_insert_with(|| value.clone());
        }
        machine.labels.insert(LAUNCHERS.into(), "both".into());
        machine.taints.extend(managed.taints.iter().cloned());
        machine.taints.sort();
        machine.taints.dedup();
    }
    if let Some(resources) = resources {
        machine.allocatable.add(&resources.reclaimed);
        machine.numa_nodes = resources.numa_nodes.clone();
    }
    Some(machine)
}
