//! Nodes, without what changes at every heartbeat.

use k8s_openapi::api::core::v1 as core;
use sluice_model::{Node, Taint, TaintEffect};

use crate::{
    quantity::{Amounts, round_down},
    selectors::taint_effect,
};

/// What a node is tainted with while its heartbeats are missing.
pub(crate) const OUTAGES: [&str; 2] = [
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/unreachable",
];

/// What a node offers, and to which pods. Its pool is the caller's to choose.
pub fn node(node: &core::Node) -> Node {
    let (spec, status) = (node.spec.as_ref(), node.status.as_ref());
    let allocatable = status.and_then(|s| s.allocatable.as_ref().or(s.capacity.as_ref()));
    let mut conditions = status.iter().flat_map(|s| s.conditions.iter().flatten());
    let taints = spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    let mut taints: Vec<_> = taints.map(taint).collect();
    taints.sort();
    Node {
        name: node.metadata.name.as_deref().unwrap_or_default().into(),
        labels: node.metadata.labels.clone().unwrap_or_default(),
        allocatable: Amounts::of(allocatable).rounded(round_down),
        taints,
        cordoned: spec.is_some_and(|spec| spec.unschedulable == Some(true)),
        // As for kube-scheduler, a node that has never stated its readiness is judged by its taints.
        ready: !conditions.any(|c| c.type_ == "Ready" && c.status != "True"),
        ..Node::default()
    }
}

fn taint(taint: &core::Taint) -> Taint {
    Taint {
        key: taint.key.clone(),
        value: taint.value.clone().unwrap_or_default(),
        effect: taint_effect(&taint.effect).unwrap_or(TaintEffect::NoSchedule),
    }
}
