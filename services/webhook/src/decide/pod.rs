//! Claiming pods, and keeping them claimed.

use kube::{ResourceExt, core::DynamicObject};
use serde_json::json;
use sluice_workloads::{
    godel::Qos,
    keys::{GATE, PIN, SCHEDULER_NAME},
};

use super::{
    Edits, Facts, Request,
    kind::{field, items, owner},
};
use crate::Config;

const DAEMON_SET_CONTROLLER: &str = "system:serviceaccount:kube-system:daemon-set-controller";
/// Acts for all its controllers unless it runs with `--use-service-account-credentials`.
pub(super) const CONTROLLER_MANAGER: &str = "system:kube-controller-manager";
const KUBELETS: &str = "system:nodes";
const MIRROR: &str = "kubernetes.io/config.mirror";

const TERMS: [&str; 5] = [
    "spec",
    "affinity",
    "nodeAffinity",
    "requiredDuringSchedulingIgnoredDuringExecution",
    "nodeSelectorTerms",
];

/// What the pod says counts only when its creator can be believed.
pub(super) fn is_exempt(request: &Request, config: &Config) -> bool {
    let pod = request.object;
    let is_daemon = owner(pod).is_some_and(|owner| owner.kind == "DaemonSet");
    let is_daemon = request.is_from(DAEMON_SET_CONTROLLER)
        || (request.is_from(CONTROLLER_MANAGER) && is_daemon);
    // A tenant's DaemonSet names Sluice.
    (is_daemon && *field(pod, "spec.schedulerName") != SCHEDULER_NAME)
        || (request.is_in(KUBELETS) && pod.annotations().contains_key(MIRROR))
        || request.is_from_the_exempt(config)
}

pub(super) fn volume_claims(pod: &DynamicObject) -> Vec<&str> {
    let volumes = items(field(pod, "spec.volumes")).iter();
    let names = volumes.filter_map(|volume| volume["persistentVolumeClaim"]["claimName"].as_str());
    names.collect()
}

pub(super) fn claim(pod: &DynamicObject, facts: &Facts, edits: &mut Edits) {
    // Only the default scheduler provisions volumes and allocates devices.
    let mut volumes = items(field(pod, "spec.volumes")).iter();
    let is_gated = !facts.claims_are_bound
        || volumes.any(|volume| !volume["ephemeral"].is_null())
        || !items(field(pod, "spec.resourceClaims")).is_empty();
    let scheduler = if is_gated {
        "default-scheduler"
    } else {
        SCHEDULER_NAME
    };
    edits.set(pod, &["spec", "schedulerName"], json!(scheduler));
    edits.annotate(pod, PIN, is_gated.then_some(""));
    match (is_gated, gate_index(pod)) {
        (true, None) => edits.push(pod, &["spec", "schedulingGates"], json!({"name": GATE})),
        (false, Some(index)) => edits.remove(&["spec", "schedulingGates", &index.to_string()]),
        _ => {}
    }
    if let Some(node) = field(pod, "spec.nodeName")
        .as_str()
        .filter(|n| !n.is_empty())
    {
        edits.remove(&["spec", "nodeName"]);
        confine(pod, node, edits);
    }
}

/// Terms are alternatives, so the node is required in each.
fn confine(pod: &DynamicObject, node: &str, edits: &mut Edits) {
    let only = json!({"key": "metadata.name", "operator": "In", "values": [node]});
    let terms = items(field(pod, &TERMS.join(".")));
    if terms.is_empty() {
        return edits.push(pod, &TERMS, json!({"matchFields": [only]}));
    }
    for (index, term) in terms.iter().enumerate() {
        // An empty term matches no node, and must stay so.
        if items(&term["matchFields"]).len() + items(&term["matchExpressions"]).len() > 0 {
            let index = index.to_string();
            let path = [&TERMS[..], &[&index, "matchFields"]].concat();
            edits.push(pod, &path, only.clone());
        }
    }
}

fn gate_index(pod: &DynamicObject) -> Option<usize> {
    let mut gates = items(field(pod, "spec.schedulingGates")).iter();
    gates.position(|gate| gate["name"] == GATE)
}

/// The changes that only the controller may make.
pub(super) fn tampering(pod: &DynamicObject, old: &DynamicObject) -> Vec<String> {
    let mut problems = Vec::new();
    if gate_index(old).is_some() && gate_index(pod).is_none() {
        problems.push(format!(
            "spec.schedulingGates: only Sluice may lift the gate {GATE}; \
             it does so when the pod's turn comes"
        ));
    }
    if pod.annotations().get(PIN) != old.annotations().get(PIN) {
        problems.push(format!(
            "metadata.annotations: only Sluice may add, change or remove {PIN}; leave it as it is"
        ));
    }
    let is_bound = field(old, "spec.nodeName").is_string();
    // These decide what it is charged. Unless a bad value keeps it waiting, it may have its node
    // already, and be about to be bound.
    let (was, faults) = Qos::read(&old.metadata);
    if (is_bound || faults.is_empty()) && Qos::read(&pod.metadata).0 != was {
        let state = if is_bound { "bound" } else { "queued" };
        problems.push(format!(
            "metadata: a {state} pod keeps its QoS level, resource type, launcher and NUMA \
             binding; make a new pod to change them"
        ));
    }
    problems
}
