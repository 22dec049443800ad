//! Checks requests and node rules against where kube-scheduler put the pods of recorded cases.

use std::path::Path;

use k8s_openapi::api::core::v1::{Node, Pod};
use serde::de::DeserializeOwned;
use serde_json::Value;
use sluice_model::PodShape;
use sluice_workloads::{Defaults, final_phase, node, pod_shape};

fn of_kind<T: DeserializeOwned>(objects: &Value, kind: &str) -> Vec<T> {
    let objects = objects.as_array().into_iter().flatten();
    let objects = objects.filter(|object| object["kind"] == kind);
    objects
        .map(|object| T::deserialize(object).expect("a valid object"))
        .collect()
}

fn shape(pod: &Pod, defaults: &Defaults) -> PodShape {
    let mut spec = pod.spec.clone().unwrap_or_default();
    defaults.apply(&mut spec);
    pod_shape(&pod.metadata, &spec, None)
}

/// The nodes that take the case's pod, or nothing if that depends on more than room and node rules.
fn feasible(case: &Value) -> Option<Vec<String>> {
    let defaults = Defaults {
        limit_ranges: of_kind(&case["objects"], "LimitRange"),
        runtime_classes: of_kind(&case["objects"], "RuntimeClass"),
        priority_classes: Vec::new(),
    };
    let text = format!("{}{}", case["pod"], case["present"]);
    let others = [
        "podA",
        "topologySpread",
        "hostPort",
        "schedulingGates",
        "claimName",
    ];
    if others.iter().any(|field| text.contains(field)) {
        return None;
    }
    let subject = serde_json::from_value(case["pod"].clone()).expect("a valid pod");
    let subject = shape(&subject, &defaults);
    let mut present: Vec<Pod> = of_kind(&case["present"], "Pod");
    present.retain(|pod| pod.status.as_ref().and_then(final_phase).is_none());
    let takes = |node: &sluice_model::Node| {
        let mut used = subject.request.clone();
        for pod in &present {
            if pod.spec.as_ref().and_then(|s| s.node_name.as_deref()) == Some(node.name.as_str()) {
                used.add(&shape(pod, &defaults).request);
            }
        }
        let fits = |(name, amount): (&sluice_model::ResourceName, u64)| {
            amount <= node.allocatable.get(name.as_str())
        };
        node.refuses(&subject).is_none() && used.iter().all(fits)
    };
    let nodes: Vec<Node> = of_kind(&case["nodes"], "Node");
    let nodes = nodes.iter().map(node).filter(takes);
    Some(nodes.map(|node| node.name.to_string()).collect())
}

#[test]
fn only_the_node_that_kube_scheduler_chose_takes_the_pod() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let Ok(cases) = std::fs::read_to_string(root.join("../../../shared/cases/placement.jsonl"))
    else {
        assert_ne!(
            std::env::var("CI").as_deref(),
            Ok("true"),
            "../shared is missing"
        );
        return eprintln!("skipped: ../shared is missing");
    };
    let mut checked = 0;
    for line in cases.lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        if let Some(nodes) = feasible(&case) {
            let expected = Vec::from_iter(case["lands_on"].as_str());
            assert_eq!(nodes, expected, "{}", case["name"]);
            checked += 1;
        }
    }
    assert!(checked >= 24, "only {checked} cases were checked");
}
