//! Random nodes, pods and jobs, described briefly so that a failure can be read.

use std::{sync::Arc, time::Duration};

use proptest::{bool::weighted, collection::vec, option, prelude::*, sample::select};
use sluice_model::{
    HostPort, JobSpec, LabelSelector, Labels, Lifetime, Node, NodeName, NodeSelector,
    NodeSelectorTerm, PodAffinityTerm, PodShape, PreferredNodes, PreferredPods, Protocol,
    Requirement, Resources, Role, ServiceId, Spread, Taint, TaintEffect, Toleration, Topology,
};
use sluice_scheduler::{Backfill, Policy, Settings};

const GPU: &str = "example.com/gpu";
const KEYS: [&str; 3] = ["host", "rack", "zone"];
const APPS: [&str; 2] = ["x", "y"];
pub(super) const NAMESPACES: [&str; 2] = ["a", "b"];

pub(super) fn settings(backfills: &[Backfill]) -> impl Strategy<Value = Settings> + use<> {
    let levels = select(vec![vec![], vec!["rack"], vec!["zone", "rack"]]);
    (select(backfills.to_vec()), select(Policy::ALL), levels).prop_map(
        |(backfill, policy, levels)| Settings {
            backfill,
            policy,
            levels: levels.into_iter().map(String::from).collect(),
            default_estimate: Duration::from_secs(40),
            preemption: false,
            ..Settings::default()
        },
    )
}

#[derive(Clone, Debug)]
pub(super) struct Machine {
    pub(super) cpus: u64,
    pub(super) gpus: u64,
    /// Racks 0 and 1 are in zone 0.
    pub(super) rack: Option<u8>,
    pub(super) quirk: Option<Quirk>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Quirk {
    Tainted(TaintEffect),
    Cordoned,
    NotReady,
    OnePod,
    Avoided,
}

pub(super) fn machine() -> impl Strategy<Value = Machine> {
    let quirks = vec![
        Quirk::Tainted(TaintEffect::NoSchedule),
        Quirk::Tainted(TaintEffect::PreferNoSchedule),
        Quirk::Cordoned,
        Quirk::NotReady,
        Quirk::OnePod,
        Quirk::Avoided,
    ];
    let (rack, quirk) = (
        option::weighted(0.9, 0..3_u8),
        option::weighted(0.25, select(quirks)),
    );
    (2..=6_u64, select(vec![0, 0, 2]), rack, quirk).prop_map(|(cpus, gpus, rack, quirk)| Machine {
        cpus,
        gpus,
        rack,
        quirk,
    })
}

pub(super) fn node_name(number: usize) -> NodeName {
    format!("n{number}").into()
}

impl Machine {
    pub(super) fn node(&self, number: usize) -> Node {
        let mut node = Node {
            name: node_name(number),
            labels: Labels::from([("host".into(), number.to_string())]),
            allocatable: Resources::from_iter([
                ("cpu", self.cpus * 1000),
                (GPU, self.gpus),
                ("pods", 110),
            ]),
            ready: true,
            ..Node::default()
        };
        if let Some(rack) = self.rack {
            node.labels.insert("rack".into(), rack.to_string());
            node.labels.insert("zone".into(), (rack / 2).to_string());
        }
        match self.quirk {
            Some(Quirk::Tainted(effect)) => node.taints.push(Taint {
                key: "special".into(),
                value: String::new(),
                effect,
            }),
            Some(Quirk::Cordoned) => node.cordoned = true,
            Some(Quirk::NotReady) => node.ready = false,
            Some(Quirk::OnePod) => node.allocatable.set("pods".into(), 1),
            Some(Quirk::Avoided) => node.avoided = true,
            None => {}
        }
        node
    }
}

#[derive(Clone, Debug)]
pub(super) struct Template {
    pub(super) cpus: u64,
    pub(super) gpus: u64,
    pub(super) app: &'static str,
    pub(super) rules: Vec<Rule>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Rule {
    InZone(u8),
    VolumeInZone(u8),
    PrefersRack(u8),
    Weighs {
        app: &'static str,
        key: &'static str,
        weight: i32,
    },
    PrefersSpread {
        app: &'static str,
        key: &'static str,
    },
    Tolerant,
    Port,
    Near {
        app: &'static str,
        key: &'static str,
    },
    Away {
        app: &'static str,
        key: &'static str,
        all_namespaces: bool,
    },
    Spread {
        app: &'static str,
        key: &'static str,
        min_domains: u32,
        honors: bool,
    },
}

/// Rules that depend on the node alone, and preferences.
fn node_rule() -> BoxedStrategy<Rule> {
    let pods = || (select(&APPS), select(&KEYS));
    prop_oneof![
        (pods(), -2..=2).prop_map(|((app, key), weight)| Rule::Weighs { app, key, weight }),
        pods().prop_map(|(app, key)| Rule::PrefersSpread { app, key }),
        (0..2_u8).prop_map(Rule::InZone),
        (0..2_u8).prop_map(Rule::VolumeInZone),
        (0..3_u8).prop_map(Rule::PrefersRack),
        Just(Rule::Tolerant),
    ]
    .boxed()
}

/// Those, and rules that only more pods can break.
pub(super) fn repelling_rule() -> BoxedStrategy<Rule> {
    let away = (select(&APPS), select(&KEYS), any::<bool>());
    let away = away.prop_map(|(app, key, all_namespaces)| Rule::Away {
        app,
        key,
        all_namespaces,
    });
    prop_oneof![2 => node_rule(), 1 => Just(Rule::Port), 2 => away].boxed()
}

pub(super) fn any_rule() -> BoxedStrategy<Rule> {
    let near = (select(&APPS), select(&KEYS)).prop_map(|(app, key)| Rule::Near { app, key });
    let spread = (select(&APPS), select(&KEYS), 1..=3_u32, any::<bool>());
    let spread = spread.prop_map(|(app, key, min_domains, honors)| Rule::Spread {
        app,
        key,
        min_domains,
        honors,
    });
    prop_oneof![3 => repelling_rule(), 1 => near, 1 => spread].boxed()
}

pub(super) fn template(rule: BoxedStrategy<Rule>) -> impl Strategy<Value = Template> {
    let sizes = (
        select(vec![1, 1, 2, 2, 3, 4]),
        select(vec![0, 0, 0, 0, 0, 1]),
    );
    (sizes, select(&APPS), vec(rule, 0..=2)).prop_map(|((cpus, gpus), app, rules)| Template {
        cpus,
        gpus,
        app,
        rules,
    })
}

impl Template {
    pub(super) fn shape(&self, namespace: &str) -> Arc<PodShape> {
        let mut shape = PodShape {
            request: Resources::from_iter([
                ("cpu", self.cpus * 1000),
                (GPU, self.gpus),
                ("pods", 1),
            ]),
            labels: Labels::from([("app".into(), self.app.into())]),
            ..PodShape::default()
        };
        for rule in &self.rules {
            rule.add_to(&mut shape, namespace);
        }
        Arc::new(shape)
    }
}

impl Rule {
    fn add_to(self, shape: &mut PodShape, namespace: &str) {
        let equals = |key, value: &str| LabelSelector(vec![Requirement::equals(key, value)]);
        let nodes = |key, value: u8| NodeSelectorTerm {
            labels: equals(key, &value.to_string()),
            name: vec![],
        };
        let pods = |app, key: &str, all_namespaces: bool| PodAffinityTerm {
            selector: Some(equals("app", app)),
            namespaces: vec![namespace.into()],
            namespace_selector: all_namespaces.then(LabelSelector::default),
            topology_key: key.into(),
        };
        let spread = |app, key: &str, min_domains, honors| Spread {
            topology_key: key.into(),
            max_skew: 1,
            min_domains,
            selector: Some(equals("app", app)),
            honor_node_affinity: honors,
            honor_taints: honors,
        };
        match self {
            Self::InZone(zone) => shape
                .node_affinity
                .push(NodeSelector(vec![nodes("zone", zone)])),
            Self::VolumeInZone(zone) => shape
                .volume_affinity
                .push(NodeSelector(vec![nodes("zone", zone)])),
            Self::PrefersRack(rack) => shape.preferred_nodes.push(PreferredNodes {
                weight: 1,
                term: nodes("rack", rack),
            }),
            Self::Weighs { app, key, weight } => {
                let term = pods(app, key, false);
                shape.preferred_pods.push(PreferredPods { weight, term });
            }
            Self::PrefersSpread { app, key } => {
                shape.preferred_spread.push(spread(app, key, 1, true))
            }
            Self::Tolerant => shape.tolerations.push(Toleration::default()),
            Self::Port => {
                shape.host_ports = vec![HostPort {
                    port: 80,
                    protocol: Protocol::Tcp,
                    address: None,
                }]
            }
            Self::Near { app, key } => shape.affinity.push(pods(app, key, false)),
            Self::Away {
                app,
                key,
                all_namespaces,
            } => shape.anti_affinity.push(pods(app, key, all_namespaces)),
            Self::Spread {
                app,
                key,
                min_domains,
                honors,
            } => shape.spread.push(spread(app, key, min_domains, honors)),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub(super) namespace: &'static str,
    pub(super) roles: Vec<(Template, u32)>,
    /// How many of its pods it can start without.
    pub(super) optional: u32,
    pub(super) priority: i32,
    pub(super) lifetime: Lifetime,
    pub(super) grace_seconds: u64,
    pub(super) may_reserve: bool,
    pub(super) required: Option<&'static str>,
    pub(super) prefers_closeness: bool,
}

pub(super) fn request(
    rule: BoxedStrategy<Rule>,
    most_roles: usize,
) -> impl Strategy<Value = Request> {
    let limited =
        select(vec![10, 20, 30, 70]).prop_map(|s| Lifetime::Limited(Duration::from_secs(s)));
    let lifetime =
        prop_oneof![6 => limited, 2 => Just(Lifetime::Open), 1 => Just(Lifetime::Permanent)];
    let roles = vec((template(rule), 1..=3_u32), 1..=most_roles);
    let terms = (
        select(vec![0, 0, 0, 1]),
        select(vec![0, 0, 0, 1]),
        select(vec![0, 0, 5]),
        weighted(0.85),
    );
    let topology = (option::weighted(0.25, select(&KEYS)), weighted(0.2));
    (
        select(vec!["a", "a", "b"]),
        roles,
        lifetime,
        terms,
        topology,
    )
        .prop_map(
            |(
                namespace,
                roles,
                lifetime,
                (optional, priority, grace_seconds, may_reserve),
                (required, prefers_closeness),
            )| Request {
                namespace,
                roles,
                optional,
                priority,
                lifetime,
                grace_seconds,
                may_reserve,
                required,
                prefers_closeness,
            },
        )
}

impl Request {
    pub(super) fn spec(&self) -> JobSpec {
        let mut roles: Vec<Role> = Vec::new();
        for (template, count) in &self.roles {
            let shape = template.shape(self.namespace);
            if roles.iter().all(|role| role.shape != shape) {
                roles.push(Role {
                    id: shape.role_id(),
                    shape,
                    count: *count,
                });
            }
        }
        let pods: u32 = roles.iter().map(|role| role.count).sum();
        let preferred = ["zone", "rack"]
            .into_iter()
            .filter(|_| self.prefers_closeness);
        JobSpec {
            roles,
            minimum: pods.saturating_sub(self.optional).max(1),
            priority: self.priority,
            lifetime: self.lifetime,
            service: (self.lifetime == Lifetime::Permanent).then_some(ServiceId(1)),
            grace: Duration::from_secs(self.grace_seconds),
            may_reserve: self.may_reserve,
            topology: Topology {
                required: self.required.into_iter().map(String::from).collect(),
                preferred: preferred.map(String::from).collect(),
            },
            ..JobSpec::default()
        }
    }
}
