//! How much one pod may ask Sluice to match and to store.
//!
//! Kubernetes bounds only an object's size, and a pod with thousands of rules would slow every pass
//! for every tenant. What Kubernetes and Sluice add to a pod is not counted, so a template that is
//! within the limits makes pods that are too.

use std::{collections::BTreeSet, fmt};

use k8s_openapi::{
    api::core::v1::{NodeSelectorTerm, PodAffinityTerm, PodSpec, Toleration},
    apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement, ObjectMeta},
};
use sluice_model::Role;

use crate::{COMPLETION_INDEX, keys};

#[derive(Debug, PartialEq, Eq)]
struct Limit {
    field: &'static str,
    counted: &'static str,
    most: usize,
    fix: &'static str,
}

const LABELS: Limit = Limit {
    field: "metadata.labels",
    counted: "labels",
    most: 256,
    fix: "make annotations of those that nothing selects on",
};
const POD_TERMS: Limit = Limit {
    field: "spec.affinity",
    counted: "terms of pod affinity and anti-affinity",
    most: 64,
    fix: "give the pods a label in common, and select that in one term",
};
const SPREADS: Limit = Limit {
    field: "spec.topologySpreadConstraints",
    counted: "constraints",
    most: 32,
    fix: "keep one for each level of the topology",
};
const POD_TESTS: Limit = Limit {
    field: "spec",
    counted: "expressions in its pod affinity, anti-affinity and topologySpreadConstraints",
    most: 512,
    fix: "give the pods a label in common, and select that",
};
const POD_VALUES: Limit = Limit {
    field: "spec",
    counted: "values and namespaces in its pod affinity, anti-affinity and topologySpreadConstraints",
    most: 2048,
    fix: "give the pods or namespaces a label in common, and select that",
};
const NODE_TERMS: Limit = Limit {
    field: "spec.affinity.nodeAffinity",
    counted: "terms",
    most: 256,
    fix: "list the alternatives as the values of one expression",
};
const NODE_TESTS: Limit = Limit {
    field: "spec",
    counted: "expressions in its nodeSelector and nodeAffinity",
    most: 1024,
    fix: "give the nodes a label in common, and select that",
};
const NODE_VALUES: Limit = Limit {
    field: "spec",
    counted: "values in its nodeSelector and nodeAffinity",
    most: 5000,
    fix: "give the nodes a label in common, and select that",
};
const TOLERATIONS: Limit = Limit {
    field: "spec.tolerations",
    counted: "tolerations",
    most: 128,
    fix: "one with `operator: Exists` covers every value of its key",
};
const HOST_PORTS: Limit = Limit {
    field: "spec.containers",
    counted: "host ports",
    most: 256,
    fix: "use hostNetwork, and list only the ports that other pods may want",
};
const RESOURCES: Limit = Limit {
    field: "spec.containers",
    counted: "different resources",
    most: 64,
    fix: "request only those that it uses",
};
const CLAIMS: Limit = Limit {
    field: "spec",
    counted: "claims in its volumes and resourceClaims",
    most: 256,
    fix: "mount parts of one volume with subPath",
};
const TEXT: Limit = Limit {
    field: "spec",
    counted: "bytes of keys and values in its selectors, topology keys, tolerations and host ports",
    most: 256 << 10,
    fix: "select on a few short labels",
};

/// Those that Kubernetes' controllers and Sluice put on the pods that they make.
const ADDED_LABELS: [&str; 13] = [
    COMPLETION_INDEX,
    "batch.kubernetes.io/controller-uid",
    "batch.kubernetes.io/job-name",
    "controller-uid",
    "job-name",
    "apps.kubernetes.io/pod-index",
    "statefulset.kubernetes.io/pod-name",
    "controller-revision-hash",
    "pod-template-generation",
    "pod-template-hash",
    keys::JOB_ID,
    keys::ARRAY,
    keys::ROLE,
];
/// Under `node.kubernetes.io/`: those that Kubernetes tolerates for a pod or a daemon.
const ADDED_TOLERATIONS: [&str; 7] = [
    "not-ready",
    "unreachable",
    "disk-pressure",
    "memory-pressure",
    "pid-pressure",
    "unschedulable",
    "network-unavailable",
];
/// A term may test the node's name once in place of `nodeName`, and once for a pin.
const ADDED_NAME_TESTS: usize = 2;

/// A gang's pods are matched together, so the limit on each is not enough. Each kind of pod in it
/// may have a few terms and spread constraints, and all kinds together this many more.
const FREE_TERMS_FOR_EACH_ROLE: usize = 4;
const MOST_FURTHER_TERMS: usize = 256;

/// One limit that a pod passes. It is shown without its field.
#[derive(Debug)]
pub struct Excess {
    limit: &'static Limit,
    count: usize,
}

impl Excess {
    /// The path from the pod.
    pub fn field(&self) -> &'static str {
        self.limit.field
    }

    /// Whether `earlier` passed the same limit, by at least as much.
    pub fn is_no_worse_than(&self, earlier: &Self) -> bool {
        self.limit == earlier.limit && self.count <= earlier.count
    }
}

impl fmt::Display for Excess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Limit {
            counted, most, fix, ..
        } = self.limit;
        let count = self.count;
        write!(f, "has {count} {counted}, but the limit is {most}; {fix}")
    }
}

/// The first limit that a pod passes, as a sentence that begins with its field.
pub fn excess(meta: &ObjectMeta, spec: &PodSpec) -> Option<String> {
    let first = excesses(meta, spec).next()?;
    Some(format!("{}: {first}", first.field()))
}

/// Says so if a job's pods, though each is within the limits, have too many rules between them.
pub fn gang_excess(roles: &[Role]) -> Option<String> {
    let terms = roles.iter().map(|Role { shape, .. }| {
        let required = shape.affinity.len() + shape.anti_affinity.len() + shape.spread.len();
        required + shape.preferred_pods.len() + shape.preferred_spread.len()
    });
    let further = terms
        .clone()
        .map(|it| it.saturating_sub(FREE_TERMS_FOR_EACH_ROLE));
    (further.sum::<usize>() > MOST_FURTHER_TERMS).then(|| {
        format!(
            "its {} kinds of pod have {} terms of pod affinity, anti-affinity and topology spread, \
             but the limit is {FREE_TERMS_FOR_EACH_ROLE} for each kind and {MOST_FURTHER_TERMS} \
             more; {}",
            roles.len(),
            terms.sum::<usize>(),
            POD_TERMS.fix
        )
    })
}

/// Every limit that a pod passes.
pub fn excesses(meta: &ObjectMeta, spec: &PodSpec) -> impl Iterator<Item = Excess> + use<> {
    let labels = meta.labels.iter().flat_map(|labels| labels.keys());
    let labels = labels.filter(|key| !ADDED_LABELS.contains(&key.as_str()));
    let (pods, nodes) = (pod_rules(spec), node_rules(spec));
    let spreads = spec.topology_spread_constraints.iter().flatten();
    let tolerations = || spec.tolerations.iter().flatten().filter(|it| !is_added(it));
    let containers = || (spec.containers.iter()).chain(spec.init_containers.iter().flatten());
    let host_ports = || {
        let ports = containers().flat_map(|container| container.ports.iter().flatten());
        ports.filter(|port| port.host_port > Some(0) || spec.host_network == Some(true))
    };
    let resources: BTreeSet<_> = (containers().flat_map(|container| &container.resources))
        .chain(&spec.resources)
        .flat_map(|it| it.requests.iter().chain(&it.limits))
        .chain(&spec.overhead)
        .flat_map(|amounts| amounts.keys())
        .collect();
    let volumes = spec.volumes.iter().flatten();
    let claims =
        volumes.filter(|it| it.persistent_volume_claim.is_some() || it.ephemeral.is_some());
    let devices = spec.resource_claims.iter().flatten();
    let words = tolerations().flat_map(|it| it.key.iter().chain(&it.value));
    let words = words.chain(host_ports().flat_map(|port| &port.host_ip));
    let bytes = pods.bytes + nodes.bytes + words.map(String::len).sum::<usize>();
    let counts = [
        (&LABELS, labels.count()),
        (&POD_TERMS, pods.terms),
        (&SPREADS, spreads.count()),
        (&POD_TESTS, pods.tests),
        (&POD_VALUES, pods.values),
        (&NODE_TERMS, nodes.terms),
        (&NODE_TESTS, nodes.tests),
        (&NODE_VALUES, nodes.values),
        (&TOLERATIONS, tolerations().count()),
        (&HOST_PORTS, host_ports().count()),
        (&RESOURCES, resources.len()),
        (&CLAIMS, claims.count() + devices.count()),
        (&TEXT, bytes),
    ];
    let passed = counts.into_iter().filter(|(limit, n)| *n > limit.most);
    passed.map(|(limit, count)| Excess { limit, count })
}

fn is_added(toleration: &Toleration) -> bool {
    let key = toleration.key.as_deref().unwrap_or_default();
    let name = key.strip_prefix("node.kubernetes.io/");
    toleration.operator.as_deref() == Some("Exists")
        && name.is_some_and(|name| ADDED_TOLERATIONS.contains(&name))
}

/// The size of a pod's rules about other pods, or about nodes.
#[derive(Default)]
struct Rules {
    terms: usize,
    tests: usize,
    values: usize,
    bytes: usize,
}

impl Rules {
    fn list<'a>(&mut self, values: impl IntoIterator<Item = &'a String>) {
        for value in values {
            self.values += 1;
            self.bytes += value.len();
        }
    }

    fn test<'a>(&mut self, key: &str, values: impl IntoIterator<Item = &'a String>) {
        self.tests += 1;
        self.bytes += key.len();
        self.list(values);
    }

    /// Returns the keys that its expressions test.
    fn selector<'a>(&mut self, selector: Option<&'a LabelSelector>) -> BTreeSet<&'a String> {
        for (key, value) in selector.iter().flat_map(|it| &it.match_labels).flatten() {
            self.test(key, [value]);
        }
        let expressions = selector.into_iter().flat_map(|it| &it.match_expressions);
        let count = |test: &'a LabelSelectorRequirement| {
            self.test(&test.key, test.values.iter().flatten());
            &test.key
        };
        expressions.flatten().map(count).collect()
    }

    /// The API server makes an expression of each of `label_keys`, which then counts only once.
    fn pods<'a>(
        &mut self,
        topology_key: &str,
        selector: Option<&LabelSelector>,
        label_keys: impl Iterator<Item = &'a String>,
    ) {
        self.bytes += topology_key.len();
        let tested = self.selector(selector);
        for key in label_keys.filter(|key| !tested.contains(key)) {
            self.test(key, [key]);
        }
    }

    fn pod_term(&mut self, term: &PodAffinityTerm) {
        self.terms += 1;
        let keys = (term.match_label_keys.iter()).chain(&term.mismatch_label_keys);
        let selector = term.label_selector.as_ref();
        self.pods(&term.topology_key, selector, keys.flatten());
        self.selector(term.namespace_selector.as_ref());
        self.list(term.namespaces.iter().flatten());
    }

    fn node_term(&mut self, term: &NodeSelectorTerm) {
        self.terms += 1;
        let names = term.match_fields.iter().flatten().rev();
        let labels = term.match_expressions.iter().flatten();
        for test in labels.chain(names.skip(ADDED_NAME_TESTS)) {
            self.test(&test.key, test.values.iter().flatten());
        }
    }
}

fn pod_rules(spec: &PodSpec) -> Rules {
    let affinity = spec.affinity.as_ref();
    let near = affinity.and_then(|it| it.pod_affinity.as_ref()).map(|it| {
        (
            &it.required_during_scheduling_ignored_during_execution,
            &it.preferred_during_scheduling_ignored_during_execution,
        )
    });
    let away = (affinity.and_then(|it| it.pod_anti_affinity.as_ref())).map(|it| {
        (
            &it.required_during_scheduling_ignored_during_execution,
            &it.preferred_during_scheduling_ignored_during_execution,
        )
    });
    let mut rules = Rules::default();
    for (required, preferred) in near.into_iter().chain(away) {
        let preferred = preferred.iter().flatten().map(|it| &it.pod_affinity_term);
        for term in required.iter().flatten().chain(preferred) {
            rules.pod_term(term);
        }
    }
    for spread in spec.topology_spread_constraints.iter().flatten() {
        let keys = spread.match_label_keys.iter().flatten();
        rules.pods(&spread.topology_key, spread.label_selector.as_ref(), keys);
    }
    rules
}

fn node_rules(spec: &PodSpec) -> Rules {
    let mut rules = Rules::default();
    for (key, value) in spec.node_selector.iter().flatten() {
        rules.test(key, [value]);
    }
    if let Some(nodes) = spec
        .affinity
        .iter()
        .find_map(|it| it.node_affinity.as_ref())
    {
        let required = (nodes.required_during_scheduling_ignored_during_execution).iter();
        let preferred = (nodes.preferred_during_scheduling_ignored_during_execution).iter();
        let required = required.flat_map(|it| &it.node_selector_terms);
        for term in required.chain(preferred.flatten().map(|it| &it.preference)) {
            rules.node_term(term);
        }
    }
    rules
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, Value, from_value, json};

    use super::*;

    const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
    const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

    fn list(count: usize, item: impl Fn(String) -> Value) -> Value {
        (0..count).map(|n| item(format!("k{n}"))).collect()
    }

    fn map(count: usize) -> Map<String, Value> {
        (0..count).map(|n| (format!("k{n}"), json!("1"))).collect()
    }

    fn told(labels: Map<String, Value>, spec: Value) -> Option<String> {
        let meta = from_value(json!({"labels": labels})).unwrap();
        excess(&meta, &from_value(spec).unwrap())
    }

    fn away(term: Value) -> Value {
        json!({"affinity": {"podAntiAffinity": {REQUIRED: [term]}}})
    }

    fn on(terms: Value) -> Value {
        json!({"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}})
    }

    #[test]
    fn each_limit_takes_its_most_and_refuses_one_more() {
        type Make = fn(usize) -> Value;
        let cases: [(&Limit, Make); 12] = [
            (&POD_TERMS, |n| {
                let liked = json!([{"weight": 1, "podAffinityTerm": {}}]);
                json!({"affinity": {
                    "podAffinity": {PREFERRED: liked},
                    "podAntiAffinity": {REQUIRED: list(n - 1, |_| json!({}))},
                }})
            }),
            (
                &SPREADS,
                |n| json!({"topologySpreadConstraints": list(n, |_| json!({}))}),
            ),
            (&POD_TESTS, |n| {
                let selector = json!({"matchLabels": map(n - 1)});
                away(json!({"labelSelector": selector, "matchLabelKeys": ["run"]}))
            }),
            (&POD_VALUES, |n| {
                away(json!({"namespaces": list(n, Value::from)}))
            }),
            (&NODE_TERMS, |n| on(list(n, |_| json!({})))),
            (&NODE_TESTS, |n| json!({"nodeSelector": map(n)})),
            (&NODE_VALUES, |n| {
                on(json!([{"matchExpressions": [{"values": list(n, Value::from)}]}]))
            }),
            (
                &TOLERATIONS,
                |n| json!({"tolerations": list(n, |key| json!({"key": key}))}),
            ),
            (&HOST_PORTS, |n| {
                let ports = list(n, |_| json!({"containerPort": 1}));
                json!({"hostNetwork": true, "containers": [{"ports": ports}]})
            }),
            (&RESOURCES, |n| {
                let resources = json!({"requests": map(n), "limits": map(n)});
                json!({"initContainers": [{"resources": resources}]})
            }),
            (
                &CLAIMS,
                |n| json!({"volumes": list(n, |_| json!({"persistentVolumeClaim": {}}))}),
            ),
            (&TEXT, |n| away(json!({"topologyKey": "k".repeat(n)}))),
        ];
        for (limit, make) in cases {
            assert_eq!(told(map(0), make(limit.most)), None);
            let refusal = told(map(0), make(limit.most + 1)).unwrap();
            let (field, count) = (limit.field, limit.most + 1);
            let expected = format!("{field}: has {count} {}, but", limit.counted);
            assert!(refusal.starts_with(&expected), "{refusal}");
        }
        assert_eq!(
            told(map(1000), json!({})).unwrap(),
            "metadata.labels: has 1000 labels, but the limit is 256; \
             make annotations of those that nothing selects on"
        );
    }

    #[test]
    fn a_gang_cannot_spread_thousands_of_terms_over_its_roles() {
        let gang = |roles, terms| {
            let terms = list(terms, |key| json!({"topologyKey": key}));
            let spec = json!({"affinity": {"podAntiAffinity": {REQUIRED: terms}}});
            let shape = crate::pod_shape(&ObjectMeta::default(), &from_value(spec).unwrap(), None);
            let role = Role {
                id: shape.role_id(),
                count: 1,
                shape: shape.into(),
            };
            gang_excess(&vec![role; roles])
        };
        assert_eq!(
            [gang(1000, 4), gang(64, 8), gang(4, 64)],
            [None, None, None]
        );
        let told = gang(64, 64).unwrap();
        assert!(told.starts_with("its 64 kinds of pod have 4096 terms"));
    }

    #[test]
    fn what_kubernetes_and_sluice_add_to_a_pod_is_not_counted() {
        let mut labels = map(LABELS.most);
        labels.extend(ADDED_LABELS.map(|key| (key.into(), json!("1"))));
        let name = json!({"key": "metadata.name", "operator": "In", "values": ["n1"]});
        let tests = list(NODE_TESTS.most, |key| json!({"key": key}));
        let mut spec = on(json!([{"matchExpressions": tests, "matchFields": [name, name]}]));
        spec["tolerations"] = list(TOLERATIONS.most, |key| json!({"key": key}));
        let default = json!({"key": "node.kubernetes.io/not-ready", "operator": "Exists"});
        spec["tolerations"].as_array_mut().unwrap().push(default);
        let merged = list(POD_TESTS.most, |key| json!({"key": key}));
        spec["topologySpreadConstraints"] =
            json!([{"labelSelector": {"matchExpressions": merged}, "matchLabelKeys": ["k0"]}]);
        assert_eq!(told(labels, spec), None);
    }
}
