//! A pod's request and constraints.

use k8s_openapi::{
    api::core::v1::{self as core, PodSpec, PodStatus},
    apimachinery::pkg::apis::meta::v1::{self as meta, ObjectMeta},
};
use sluice_model::{
    HostPort, LabelSelector, Labels, NodeSelector, Operator, PodAffinityTerm, PodShape,
    PreferredNodes, PreferredPods, Protocol, Requirement, Spread, Toleration,
};

use crate::{
    godel::Qos,
    pin,
    request::{is_sidecar, resized_request},
    selectors::{all_of, equalities, label_selector, node_selector, node_term, taint_effect},
};

/// It makes each pod of an indexed Job a role of its own, so it is kept only if their rules test it.
pub const COMPLETION_INDEX: &str = "batch.kubernetes.io/job-completion-index";

/// Everything in a pod itself that bears on where it can run; its claims add to that.
/// Pinning a pod does not change its shape.
pub fn pod_shape(meta: &ObjectMeta, spec: &PodSpec, status: Option<&PodStatus>) -> PodShape {
    let labels = meta.labels.clone().unwrap_or_default();
    let namespace = meta.namespace.as_deref().unwrap_or_default();
    let affinity = spec.affinity.as_ref();
    let nodes = affinity.and_then(|a| a.node_affinity.as_ref());
    let near = affinity.and_then(|a| a.pod_affinity.as_ref());
    let near = near.and_then(|a| {
        a.required_during_scheduling_ignored_during_execution
            .as_ref()
    });
    let away = affinity.and_then(|a| a.pod_anti_affinity.as_ref());
    let away = away.and_then(|a| {
        a.required_during_scheduling_ignored_during_execution
            .as_ref()
    });
    let terms = |terms: Option<&Vec<core::PodAffinityTerm>>| {
        let terms = terms.into_iter().flatten();
        terms.map(|t| pod_term(t, namespace, &labels)).collect()
    };
    let preferred_pods = preferred_pods(affinity, namespace, &labels);
    let (affinity, anti_affinity) = (terms(near), terms(away));
    let (spread, preferred_spread) = spread(spec, &labels);
    let mut shape = PodShape {
        request: resized_request(spec, status),
        labels,
        node_affinity: node_affinity(meta, spec, nodes),
        volume_affinity: Vec::new(),
        preferred_nodes: preferred_nodes(nodes),
        tolerations: tolerations(spec),
        host_ports: host_ports(spec),
        affinity,
        anti_affinity,
        spread,
        preferred_pods,
        preferred_spread,
        numa: None,
    };
    Qos::read(meta).0.apply(&mut shape);
    if !shape.selects_on(COMPLETION_INDEX) {
        shape.labels.remove(COMPLETION_INDEX);
    }
    shape
}

fn node_affinity(
    meta: &ObjectMeta,
    spec: &PodSpec,
    nodes: Option<&core::NodeAffinity>,
) -> Vec<NodeSelector> {
    let selector = spec.node_selector.as_ref().filter(|s| !s.is_empty());
    let selector = selector.map(|labels| NodeSelector(vec![all_of(equalities(Some(labels)))]));
    let required = nodes
        .and_then(|n| {
            n.required_during_scheduling_ignored_during_execution
                .as_ref()
        })
        .and_then(|required| pin::without_pin(node_selector(required), meta));
    selector.into_iter().chain(required).collect()
}

fn preferred_nodes(nodes: Option<&core::NodeAffinity>) -> Vec<PreferredNodes> {
    let terms = nodes.and_then(|n| {
        n.preferred_during_scheduling_ignored_during_execution
            .as_ref()
    });
    let read = |term: &core::PreferredSchedulingTerm| PreferredNodes {
        weight: u32::try_from(term.weight).unwrap_or(0),
        term: node_term(&term.preference),
    };
    terms.into_iter().flatten().map(read).collect()
}

/// In a fixed order, since admission plugins append theirs in an order of their own.
fn tolerations(spec: &PodSpec) -> Vec<Toleration> {
    let read = |toleration: &core::Toleration| {
        let value = match toleration.operator.as_deref().unwrap_or_default() {
            "Exists" => None,
            "" | "Equal" => Some(toleration.value.clone().unwrap_or_default()),
            _ => return None,
        };
        let effect = match toleration.effect.as_deref().unwrap_or_default() {
            "" => None,
            effect => Some(taint_effect(effect)?),
        };
        let key = toleration.key.clone().filter(|key| !key.is_empty());
        Some(Toleration { key, value, effect })
    };
    let mut all: Vec<_> = spec.tolerations.iter().flatten().filter_map(read).collect();
    all.sort_by(|a, b| (&a.key, &a.value, a.effect).cmp(&(&b.key, &b.value, b.effect)));
    all.dedup();
    all
}

fn host_ports(spec: &PodSpec) -> Vec<HostPort> {
    let read = |port: &core::ContainerPort| {
        let implied = (spec.host_network == Some(true)).then_some(port.container_port);
        let number = port.host_port.filter(|&n| n > 0).or(implied)?;
        let address = port.host_ip.clone();
        Some(HostPort {
            port: u16::try_from(number).ok()?,
            protocol: match port.protocol.as_deref() {
                Some("UDP") => Protocol::Udp,
                Some("SCTP") => Protocol::Sctp,
                _ => Protocol::Tcp,
            },
            address: address.filter(|ip| !ip.is_empty() && ip != "0.0.0.0"),
        })
    };
    let sidecars = spec.init_containers.iter().flatten();
    let lasting = sidecars.filter(|c| is_sidecar(c)).chain(&spec.containers);
    let ports = lasting.flat_map(|container| container.ports.iter().flatten());
    ports.filter_map(read).collect()
}

/// Adds a test for each of the keys that the pod has, unless the API server already did.
fn merge_keys(
    selector: &mut LabelSelector,
    keys: Option<&Vec<String>>,
    operator: Operator,
    labels: &Labels,
) {
    for key in keys.into_iter().flatten() {
        let merged = |test: &Requirement| test.key == *key && test.operator == operator;
        if let Some(value) = labels.get(key)
            && !selector.0.iter().any(merged)
        {
            selector.0.push(Requirement {
                operator,
                ..Requirement::equals(key, value)
            });
        }
    }
}

fn pod_selector(
    selector: Option<&meta::LabelSelector>,
    same: Option<&Vec<String>>,
    different: Option<&Vec<String>>,
    labels: &Labels,
) -> Option<LabelSelector> {
    let mut selector = label_selector(selector?);
    merge_keys(&mut selector, same, Operator::In, labels);
    merge_keys(&mut selector, different, Operator::NotIn, labels);
    Some(selector)
}

fn pod_term(term: &core::PodAffinityTerm, namespace: &str, labels: &Labels) -> PodAffinityTerm {
    let listed = term.namespaces.iter().flatten();
    let mut namespaces: Vec<_> = listed.map(|name| name.as_str().into()).collect();
    if namespaces.is_empty() && term.namespace_selector.is_none() {
        namespaces.push(namespace.into());
    }
    PodAffinityTerm {
        selector: pod_selector(
            term.label_selector.as_ref(),
            term.match_label_keys.as_ref(),
            term.mismatch_label_keys.as_ref(),
            labels,
        ),
        namespaces,
        namespace_selector: term.namespace_selector.as_ref().map(label_selector),
        topology_key: term.topology_key.clone(),
    }
}

fn preferred_pods(
    affinity: Option<&core::Affinity>,
    namespace: &str,
    labels: &Labels,
) -> Vec<PreferredPods> {
    let near = affinity.and_then(|a| a.pod_affinity.as_ref());
    let near = near.map(|a| (1, &a.preferred_during_scheduling_ignored_during_execution));
    let away = affinity.and_then(|a| a.pod_anti_affinity.as_ref());
    let away = away.map(|a| (-1, &a.preferred_during_scheduling_ignored_during_execution));
    let signed = near.into_iter().chain(away).flat_map(|(sign, terms)| {
        terms.iter().flatten().map(move |term| PreferredPods {
            weight: sign * term.weight.clamp(0, 100),
            term: pod_term(&term.pod_affinity_term, namespace, labels),
        })
    });
    signed.collect()
}

/// The `DoNotSchedule` constraints, and the `ScheduleAnyway` ones.
fn spread(spec: &PodSpec, labels: &Labels) -> (Vec<Spread>, Vec<Spread>) {
    let positive = |number: i32| number.max(1).unsigned_abs();
    let read = |rule: &core::TopologySpreadConstraint| Spread {
        topology_key: rule.topology_key.clone(),
        max_skew: positive(rule.max_skew),
        min_domains: positive(rule.min_domains.unwrap_or(1)),
        selector: pod_selector(
            rule.label_selector.as_ref(),
            rule.match_label_keys.as_ref(),
            None,
            labels,
        ),
        honor_node_affinity: rule.node_affinity_policy.as_deref() != Some("Ignore"),
        honor_taints: rule.node_taints_policy.as_deref() == Some("Honor"),
    };
    let those = |are_soft: bool| {
        let rules = spec.topology_spread_constraints.iter().flatten();
        let those = rules.filter(|rule| (rule.when_unsatisfiable == "ScheduleAnyway") == are_soft);
        those.map(read).collect()
    };
    (those(false), those(true))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn shape(spec: Value) -> PodShape {
        let meta = json!({"namespace": "ns", "labels": {"run": "7", COMPLETION_INDEX: "3"}});
        pod_shape(&from_value(meta).unwrap(), &from_value(spec).unwrap(), None)
    }

    #[test]
    fn host_ports_are_those_of_containers_that_keep_running() {
        let serving = |port| json!([{"containerPort": port}]);
        let ports = |host_network| {
            let shape = shape(json!({
                "hostNetwork": host_network,
                "initContainers": [
                    {"name": "init", "ports": serving(1)},
                    {"name": "sidecar", "restartPolicy": "Always", "ports": serving(2)},
                ],
                "containers": [{"name": "main", "ports": serving(3)}],
            }));
            shape.host_ports.iter().map(|p| p.port).collect::<Vec<_>>()
        };
        assert_eq!(ports(true), [2, 3]);
        assert!(ports(false).is_empty());
    }

    #[test]
    fn match_label_keys_are_merged_once() {
        let with = |selector| {
            let term = json!({
                "topologyKey": "zone", "labelSelector": selector, "matchLabelKeys": ["run", "absent"],
            });
            let rules = json!({"requiredDuringSchedulingIgnoredDuringExecution": [term]});
            shape(json!({"containers": [], "affinity": {"podAntiAffinity": rules}}))
        };
        let merged =
            json!({"matchExpressions": [{"key": "run", "operator": "In", "values": ["7"]}]});
        assert_eq!(with(json!({})), with(merged));
        let term = &with(json!({})).anti_affinity[0];
        assert_eq!(
            term.selector.as_ref().unwrap().0,
            [Requirement::equals("run", "7")]
        );
        assert_eq!(term.namespaces, ["ns".into()]);
        assert_eq!(with(Value::Null).anti_affinity[0].selector, None);
    }

    #[test]
    fn preferred_terms_are_signed_and_keep_the_labels_that_they_test() {
        let prefer = |weight, key| {
            let term = json!({"topologyKey": "zone", "labelSelector": {}, "matchLabelKeys": [key]});
            let terms = json!([{"weight": weight, "podAffinityTerm": term}]);
            json!({"preferredDuringSchedulingIgnoredDuringExecution": terms})
        };
        let affinity = json!({"podAffinity": prefer(7, "run"), "podAntiAffinity": prefer(9, COMPLETION_INDEX)});
        let shape = shape(json!({"containers": [], "affinity": affinity}));
        let [near, away] = &shape.preferred_pods[..] else {
            panic!("{shape:?}");
        };
        assert_eq!((near.weight, away.weight), (7, -9));
        assert_eq!(near.term.namespaces, ["ns".into()]);
        let tests = &near.term.selector.as_ref().unwrap().0;
        assert_eq!(*tests, [Requirement::equals("run", "7")]);
        assert!(shape.labels.contains_key(COMPLETION_INDEX));
    }

    #[test]
    fn soft_spread_is_kept_apart_and_the_completion_index_is_left_out() {
        let rule = |when| json!({"topologyKey": "zone", "maxSkew": 2, "whenUnsatisfiable": when});
        let rules = json!([rule("ScheduleAnyway"), rule("DoNotSchedule")]);
        let shape = shape(json!({"containers": [], "topologySpreadConstraints": rules}));
        assert_eq!((shape.spread.len(), shape.preferred_spread.len()), (1, 1));
        assert_eq!(shape.labels.keys().collect::<Vec<_>>(), ["run"]);
    }
}
