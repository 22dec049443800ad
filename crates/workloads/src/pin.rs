//! Tying a gated pod to one node, for the default scheduler to bind it there.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};
use sluice_model::{NodeName, NodeSelector, NodeSelectorTerm, Requirement};

use crate::keys::{GATE, PIN};

const NAME_FIELD: &str = "metadata.name";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

/// The node that a pod was pinned to.
pub fn pinned_to(meta: &ObjectMeta) -> Option<&str> {
    let node = meta.annotations.as_ref()?.get(PIN)?;
    (!node.is_empty()).then_some(node)
}

/// A merge patch that pins this very version of `pod` and lifts Sluice's gate, unless that is gone.
/// It works on the pod's JSON so that fields unknown to this build survive in the lists it replaces.
pub fn pin_patch(pod: &Value, node: &NodeName) -> Option<Value> {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let mut gates = list(&pod["spec"]["schedulingGates"]);
    gates.remove(gates.iter().position(|gate| gate["name"] == GATE)?);

    let pin = json!({"key": NAME_FIELD, "operator": "In", "values": [node.as_str()]});
    let mut terms = list(&pod["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]);
    for term in &mut terms {
        let mut fields = list(&term["matchFields"]);
        // An empty term matches no node, and must stay so.
        let empty = fields.is_empty() && list(&term["matchExpressions"]).is_empty();
        if let Some(term) = term.as_object_mut().filter(|_| !empty) {
            fields.push(pin.clone());
            term.insert("matchFields".into(), fields.into());
        }
    }
    if terms.is_empty() {
        terms.push(json!({"matchFields": [pin]}));
    }
    Some(json!({
        "metadata": {
            "uid": pod["metadata"]["uid"],
            "resourceVersion": pod["metadata"]["resourceVersion"],
            "annotations": {PIN: node.as_str()},
        },
        "spec": {
            "schedulingGates": gates,
            "affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}},
        },
    }))
}

/// The required node affinity that a pod had before [`pin_patch`].
pub(crate) fn without_pin(mut required: NodeSelector, meta: &ObjectMeta) -> Option<NodeSelector> {
    let Some(node) = pinned_to(meta) else {
        return Some(required);
    };
    let pin = Requirement::equals(NAME_FIELD, node);
    for term in &mut required.0 {
        term.name.pop_if(|last| *last == pin);
    }
    (required.0 != [NodeSelectorTerm::default()]).then_some(required)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;

    use super::*;

    fn gated(terms: Option<Value>) -> Value {
        let required = terms.map(|terms| json!({"nodeSelectorTerms": terms}));
        json!({
            "metadata": {"uid": "u", "resourceVersion": "9", "annotations": {PIN: ""}},
            "spec": {
                "containers": [],
                "schedulingGates": [{"name": GATE}, {"name": "theirs", "novel": 1}],
                "affinity": {"nodeAffinity": {REQUIRED: required}},
            },
        })
    }

    fn either_term() -> Value {
        json!([
            {"matchExpressions": [{"key": "a", "operator": "Exists"}], "novel": 2},
            {"matchFields": [{"key": NAME_FIELD, "operator": "In", "values": ["n1"]}]},
            {},
        ])
    }

    #[test]
    fn a_pin_narrows_every_term_and_keeps_what_it_does_not_know() {
        let patch = pin_patch(&gated(Some(either_term())), &"n1".into()).unwrap();
        let spec = &patch["spec"];
        assert_eq!(
            spec["schedulingGates"],
            json!([{"name": "theirs", "novel": 1}])
        );
        let terms = &spec["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"];
        assert_eq!(terms[0]["novel"], 2);
        assert_eq!(terms[0]["matchFields"][0]["values"], json!(["n1"]));
        assert_eq!(terms[1]["matchFields"].as_array().unwrap().len(), 2);
        assert_eq!(terms[2], json!({}));
        assert_eq!(patch["metadata"]["resourceVersion"], "9");
        assert_eq!(pin_patch(&patch, &"n1".into()), None);
    }

    #[test]
    fn a_pin_leaves_the_shape_as_it_was() {
        let shape = |pod: Value| {
            let pod: Pod = serde_json::from_value(pod).unwrap();
            crate::pod_shape(&pod.metadata, &pod.spec.unwrap(), None)
        };
        for before in [gated(None), gated(Some(either_term()))] {
            let after = pin_patch(&before, &"n1".into()).unwrap();
            assert_eq!(shape(after), shape(before));
        }
    }
}
