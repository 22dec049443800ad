//! Random graphs and jobspecs.

use std::fmt;

use proptest::{collection::vec, option, prelude::*, sample::select};
use sluice_scheduler::flux::{Constraint, Count, CountStep, Jobspec, Resource, Vertex};

/// Racks of nodes.
#[derive(Clone, Debug)]
pub(super) struct Graph {
    racks: Vec<Vec<Node>>,
    /// For each node. With none, its parts hang from the node itself.
    sockets: usize,
    backwards: bool,
}

#[derive(Clone, Debug)]
struct Node {
    /// Cores, GPUs and pools of memory.
    parts: [usize; 3],
    pool_size: u64,
    properties: Vec<&'static str>,
}

pub(super) fn graph(sockets: usize) -> impl Strategy<Value = Graph> {
    let properties = proptest::sample::subsequence(vec!["ssd", "ib"], 0..=2);
    let node = (
        1..=5_usize,
        0..=2_usize,
        0..=3_usize,
        select(vec![2, 8]),
        properties,
    );
    let node = node.prop_map(|(cores, gpus, pools, pool_size, properties)| Node {
        parts: [cores, gpus, pools],
        pool_size,
        properties,
    });
    (vec(vec(node, 1..=4), 1..=3), any::<bool>()).prop_map(move |(racks, backwards)| Graph {
        racks,
        sockets,
        backwards,
    })
}

pub(super) fn node_name(number: usize) -> String {
    format!("n{number}")
}

impl Graph {
    pub(super) fn vertices(&self) -> Vec<Vertex> {
        let mut all: Vec<Vertex> = Vec::new();
        let mut add = |parent, kind: &str, size, properties: &[&str]| {
            let id = all.iter().filter(|vertex| vertex.kind == kind).count();
            all.push(Vertex {
                parent,
                kind: kind.into(),
                name: node_name(id),
                id: id as i64,
                size,
                properties: properties.iter().map(|&name| name.into()).collect(),
                down: false,
            });
            Some(all.len() - 1)
        };
        let cluster = add(None, "cluster", 1, &[]);
        for nodes in &self.racks {
            let rack = add(cluster, "rack", 1, &[]);
            for node in nodes {
                let host = add(rack, "node", 1, &node.properties);
                for _ in 0..self.sockets.max(1) {
                    let parent = if self.sockets > 0 {
                        add(host, "socket", 1, &[])
                    } else {
                        host
                    };
                    let kinds = [("core", 1), ("gpu", 1), ("memory", node.pool_size)];
                    for ((kind, size), count) in kinds.into_iter().zip(node.parts) {
                        (0..count).for_each(|_| _ = add(parent, kind, size, &[]));
                    }
                }
            }
        }
        if self.backwards {
            let last = all.len() - 1;
            all.reverse();
            all.iter_mut()
                .for_each(|vertex| vertex.parent = vertex.parent.map(|at| last - at));
        }
        all
    }
}

/// Prints in a line, as `node×2![slot×1[core×4]] for 30`, so that a failure can be read.
#[derive(Clone)]
pub(super) struct Job(pub(super) Jobspec);

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn show(resources: &[Resource]) -> String {
            let one = |Resource {
                           kind,
                           count,
                           exclusive,
                           with,
                       }: &Resource| {
                let count = if count.min == count.max {
                    count.min.to_string()
                } else {
                    format!("{count:?}")
                };
                let mark = if *exclusive { "!" } else { "" };
                format!("{kind}×{count}{mark}[{}]", show(with)).replace("[]", "")
            };
            Vec::from_iter(resources.iter().map(one)).join(" ")
        }
        let Jobspec {
            resources,
            duration,
            constraint,
        } = &self.0;
        write!(f, "{} for {duration} on {constraint:?}", show(resources))
    }
}

/// The levels that a jobspec names above its cores, GPUs and memory. Those in capitals end it.
pub(super) const NAMING_NODES: &[&str] = &["node slot", "slot node", "slot NODE"];
pub(super) const FLAT: &[&str] = &[
    "slot",
    "node slot",
    "node slot",
    "slot node",
    "slot NODE",
    "rack node slot",
    "rack slot node",
    "rack slot NODE",
    "slot rack node",
    "slot RACK",
    "cluster rack node slot",
];
pub(super) const WITH_SOCKETS: &[&str] = &[
    "slot",
    "socket slot",
    "slot socket",
    "node socket slot",
    "node slot socket",
    "node slot SOCKET",
    "slot node socket",
    "slot NODE",
    "rack node socket slot",
];

pub(super) fn job(forms: &'static [&'static str]) -> impl Strategy<Value = Job> {
    let level = (
        select(vec![1, 1, 1, 2, 2, 3]),
        proptest::bool::weighted(0.12),
    );
    let parts = (
        1..=3_u64,
        option::weighted(0.25, 1..=2_u64),
        option::weighted(0.3, 1..=10_u64),
    );
    let range = option::weighted(0.3, (0..4_usize, range()));
    let terms = (
        select(vec![10, 20, 30, 70]),
        option::weighted(0.25, constraint()),
    );
    (select(forms), vec(level, 4), parts, range, terms).prop_map(
        |(form, levels, (cores, gpus, memory), range, (duration, constraint))| {
            let parts = [("core", Some(cores)), ("gpu", gpus), ("memory", memory)].into_iter();
            let parts =
                parts.filter_map(|(kind, count)| Some(resource(kind, count?, false, vec![])));
            let mut resources: Vec<_> = parts.filter(|_| form == form.to_lowercase()).collect();
            for (kind, (count, exclusive)) in form.to_lowercase().rsplit(' ').zip(levels) {
                let count = if kind == "cluster" { 1 } else { count };
                resources = vec![resource(kind, count, exclusive, resources)];
            }
            if let Some((depth, range)) = range {
                set_range(&mut resources[0], depth, range);
            }
            Job(Jobspec {
                resources,
                duration,
                constraint,
            })
        },
    )
}

fn resource(kind: &str, count: u64, exclusive: bool, with: Vec<Resource>) -> Resource {
    Resource {
        kind: kind.into(),
        count: Count::exactly(count),
        exclusive,
        with,
    }
}

/// The rules do not say how slots share out a range, so a slot above one is made single.
fn set_range(resource: &mut Resource, depth: usize, range: Count) {
    match resource.with.last_mut() {
        Some(inner) if depth > 0 => {
            set_range(inner, depth - 1, range);
            if resource.kind == "slot" {
                resource.count = Count::exactly(1);
            }
        }
        _ => resource.count = range,
    }
}

fn range() -> impl Strategy<Value = Count> {
    use CountStep::{Add, Multiply, Power};
    let steps = select(vec![
        (1, Add(1)),
        (2, Add(2)),
        (1, Multiply(2)),
        (2, Power(2)),
    ]);
    let stepped = (steps, select(vec![2, 3, 5, u64::MAX]));
    let listed = vec(
        (1..=7_u64, 0..=1_u64).prop_map(|(first, more)| first..=first + more),
        1..=3,
    );
    prop_oneof![
        3 => stepped.prop_map(|((min, step), max)| Count { min, max, step }),
        1 => listed.prop_map(|ranges| Count::among(ranges).unwrap()),
    ]
}

fn constraint() -> impl Strategy<Value = Constraint> {
    let property = select(vec!["ssd", "ib", "^ssd", "^ib"]).prop_map(String::from);
    let simple = prop_oneof![
        vec(property, 1..=2).prop_map(Constraint::Properties),
        vec((0..8_usize).prop_map(node_name), 1..=5).prop_map(Constraint::Hostlist),
    ];
    simple.prop_recursive(2, 4, 2, |inner| {
        prop_oneof![
            vec(inner.clone(), 1..=2).prop_map(Constraint::And),
            vec(inner.clone(), 1..=2).prop_map(Constraint::Or),
            vec(inner, 1).prop_map(Constraint::Not),
        ]
    })
}
