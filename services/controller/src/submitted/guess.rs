//! What admission would make of an object that only a full quota keeps from a dry run.

use k8s_openapi::api::core::v1::{
    NodeSelectorRequirement, NodeSelectorTerm, Pod, PodSchedulingGate, PodSpec,
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use sluice_workloads::{Defaults, keys};

/// Absent if it has no such form, though the API server has found it valid.
pub(super) fn typed<K: DeserializeOwned>(mut object: Value) -> Option<K> {
    quote_quantities(&mut object, false);
    serde_json::from_value(object).ok()
}

/// The API server takes `cpu: 0.5`, but the types here take only strings.
fn quote_quantities(value: &mut Value, is_quantity: bool) {
    const HOLDERS: [&str; 5] = ["requests", "limits", "overhead", "sizeLimit", "divisor"];
    match value {
        Value::Number(number) if is_quantity => *value = number.to_string().into(),
        Value::Array(items) => (items.iter_mut()).for_each(|item| quote_quantities(item, false)),
        Value::Object(fields) => {
            for (name, field) in fields {
                quote_quantities(field, is_quantity || HOLDERS.contains(&name.as_str()));
            }
        }
        _ => {}
    }
}

/// As the built-in defaults and Sluice's webhook would leave it.
pub(super) fn admit(pod: &mut Pod, defaults: &Defaults) {
    let spec = pod.spec.get_or_insert_default();
    defaults.apply(spec);
    // Only a gated pod's unbound claims are resolved, and the gate changes nothing else in a shape.
    spec.scheduler_name = None;
    spec.scheduling_gates = Some(vec![PodSchedulingGate {
        name: keys::GATE.into(),
    }]);
    if let Some(node) = spec.node_name.take().filter(|node| !node.is_empty()) {
        confine(spec, node);
    }
}

fn confine(spec: &mut PodSpec, node: String) {
    let only = NodeSelectorRequirement {
        key: "metadata.name".into(),
        operator: "In".into(),
        values: Some(vec![node]),
    };
    let affinity = spec.affinity.get_or_insert_default();
    let nodes = affinity.node_affinity.get_or_insert_default();
    let required = &mut nodes.required_during_scheduling_ignored_during_execution;
    let terms = &mut required.get_or_insert_default().node_selector_terms;
    if terms.is_empty() {
        terms.push(NodeSelectorTerm::default());
    }
    for term in terms {
        term.match_fields.get_or_insert_default().push(only.clone());
    }
}
