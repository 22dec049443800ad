//! Pods that kube-scheduler has yet to bind, but whose nodes are known already.

use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{PodSpec, PodStatus},
};
use sluice_model::{Node, NodeName, PodShape, Taint, TaintEffect, Toleration};

use crate::{node::OUTAGES, pod_shape};

/// The `NoSchedule` taints that the DaemonSet controller has every daemon tolerate.
const BORNE_BY_DAEMONS: [&str; 4] = [
    "node.kubernetes.io/disk-pressure",
    "node.kubernetes.io/memory-pressure",
    "node.kubernetes.io/pid-pressure",
    "node.kubernetes.io/unschedulable",
];
pub(crate) const NO_NETWORK: &str = "node.kubernetes.io/network-unavailable";
const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
/// What kube-scheduler says of a pod that will fit once other pods have left.
const SHORTAGES: [&str; 3] = ["Insufficient ", "Too many pods", "didn't have free ports"];

/// How sure it is that a pod will come, surest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Prospect {
    /// kube-scheduler has preempted for it there.
    Nominated,
    /// kube-scheduler has tried it, and found too little room.
    LacksRoom,
    /// It has not been tried yet, or something other than room is in its way.
    Unsure,
    Gated,
}

/// Where an unbound pod is going.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Arrival {
    pub node: NodeName,
    pub prospect: Prospect,
}

impl Arrival {
    /// Absent unless it is nominated to a node, or is a daemon that is tied to one.
    pub fn of(spec: &PodSpec, status: &PodStatus, is_daemon: bool) -> Option<Self> {
        let nominated = status.nominated_node_name.as_deref();
        let nominated = nominated.filter(|node| !node.is_empty());
        let node = nominated.or_else(|| only_node(spec).filter(|_| is_daemon))?;
        let conditions = status.conditions.iter().flatten();
        let mut verdicts = (conditions.filter(|it| it.type_ == "PodScheduled"))
            .filter_map(|it| it.message.as_deref());
        let lacks_room = verdicts.any(|text| SHORTAGES.iter().any(|it| text.contains(it)));
        let prospect = match nominated {
            _ if is_gated(spec) => Prospect::Gated,
            Some(_) => Prospect::Nominated,
            None if lacks_room => Prospect::LacksRoom,
            None => Prospect::Unsure,
        };
        let node = node.into();
        Some(Self { node, prospect })
    }
}

fn is_gated(spec: &PodSpec) -> bool {
    spec.scheduling_gates.iter().any(|gates| !gates.is_empty())
}

/// The DaemonSet controller replaces a pod's required node affinity by one test of the node's name.
fn only_node(spec: &PodSpec) -> Option<&str> {
    let affinity = spec.affinity.as_ref()?.node_affinity.as_ref()?;
    let required = &affinity.required_during_scheduling_ignored_during_execution;
    let [term] = &required.as_ref()?.node_selector_terms[..] else {
        return None;
    };
    let mut tests = term.match_fields.iter().flatten();
    let test = tests.find(|it| it.key == "metadata.name" && it.operator == "In")?;
    match test.values.as_deref()? {
        [node] => Some(node),
        _ => None,
    }
}

/// The shape of a DaemonSet's pods, with the tolerations that its controller adds. Absent if it
/// makes no more pods, or none that a scheduler would bind at once.
pub fn daemon_shape(set: &DaemonSet) -> Option<PodShape> {
    let template = &set.spec.as_ref()?.template;
    let spec = template.spec.as_ref()?;
    let is_bound = spec.node_name.iter().any(|node| !node.is_empty());
    if set.metadata.deletion_timestamp.is_some() || is_gated(spec) || is_bound {
        return None;
    }
    let mut shape = pod_shape(&template.metadata.clone().unwrap_or_default(), spec, None);
    let network = (spec.host_network == Some(true)).then_some(NO_NETWORK);
    let borne = BORNE_BY_DAEMONS.into_iter().chain(network);
    let added = (borne.map(|key| (key, TaintEffect::NoSchedule)))
        .chain(OUTAGES.map(|key| (key, TaintEffect::NoExecute)));
    shape
        .tolerations
        .extend(added.map(|(key, effect)| Toleration {
            key: Some(key.into()),
            value: None,
            effect: Some(effect),
        }));
    Some(shape)
}

/// When a node's labels and taints let a pod in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Welcome {
    Now,
    /// Once it has lost the taints that nodes have while they start.
    OnceReady,
}

impl Welcome {
    /// Absent if they do not.
    pub fn of(node: &Node, shape: &PodShape) -> Option<Self> {
        if !shape.node_affinity.iter().all(|rule| rule.matches(node)) {
            return None;
        }
        let bars = |it: &&Taint| it.effect != TaintEffect::PreferNoSchedule && !shape.tolerates(it);
        let passes =
            |key: &str| OUTAGES.contains(&key) || [NO_NETWORK, UNINITIALIZED].contains(&key);
        let mut barring = node.taints.iter().filter(bars);
        barring.try_fold(Self::Now, |_, it| {
            passes(&it.key).then_some(Self::OnceReady)
        })
    }
}
