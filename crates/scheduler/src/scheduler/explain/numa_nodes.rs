//! Saying why no node has the NUMA nodes for a pod.

use std::fmt::{self, Write};

use sluice_model::{Figures, Measure, NodeName, Resources};

use super::phrases::Counted;
use crate::{
    fleet::{Fleet, NumaNode, aligned},
    graph::{Filter, When},
    place::{Ask, Kind, Search},
};

/// The resource of a figure that counts whole NUMA nodes.
const NUMA_NODES: &str = "numa-nodes";

pub(super) enum NumaShortage {
    /// So many nodes accept the pod, and none has NUMA nodes.
    NoNumaNodes(usize),
    /// No NUMA node has any of this.
    NotOffered(String),
    /// What the NUMA node that comes nearest has, of what the pod needs.
    NoneLargeEnough { most: Resources, is_idle: bool },
    /// Of the node that comes nearest.
    TooFew {
        node: NodeName,
        needed: usize,
        free: usize,
        is_idle: bool,
    },
}

impl NumaShortage {
    /// Absent unless it is NUMA nodes that keep a pod of `kind` off every node.
    pub(super) fn of(fleet: &Fleet, ask: &Ask, kind: &Kind, when: When) -> Option<Self> {
        let (shape, need) = (&kind.pod.shape, kind.pod.numa.as_ref()?);
        let accepting = &fleet.eligibility(&kind.eligibility_id).nodes;
        let nodes = Vec::from_iter(Filter::of(accepting).and([&fleet.divided]));
        if nodes.is_empty() {
            return Some(Self::NoNumaNodes(accepting.len()));
        }
        if Search::without_rules(fleet, ask, when).has_room_for(kind) {
            return None;
        }
        let names = aligned(&shape.request, shape.numa.as_ref()?).map(|(name, _)| name);
        let needs: Vec<_> = names.zip(need.amounts.iter().copied()).collect();
        let has = |numa_node: &NumaNode, of, when| fleet.graph.free(numa_node.vertex, of, when);
        let numa_nodes = || nodes.iter().flat_map(|&node| fleet.numa_nodes(node));
        let is_offered = |of| numa_nodes().any(|numa_node| has(numa_node, of, When::Empty) > 0);
        if let Some((name, _)) = needs.iter().find(|(_, (of, _))| !is_offered(*of)) {
            return Some(Self::NotOffered(name.to_string()));
        }
        let (&(seat, seats), is_idle) = (need.booking.first()?, when == When::Empty);
        let is_open = |numa_node: &&NumaNode| has(numa_node, seat, when) >= seats;
        if !need.is_exclusive {
            let nearness = |numa_node: &&NumaNode| {
                let part =
                    |&(of, all)| (u128::from(has(numa_node, of, when)) << 32) / u128::from(all);
                need.amounts.iter().map(part).min()
            };
            let nearest = numa_nodes().filter(is_open).max_by_key(nearness);
            let free = |of| nearest.map_or(0, |numa_node| has(numa_node, of, when));
            let is_short = nearest.is_none() || needs.iter().any(|&(_, (of, all))| free(of) < all);
            let most = needs
                .iter()
                .map(|&(name, (of, _))| (name.clone(), free(of)));
            let most = most.collect();
            return is_short.then_some(Self::NoneLargeEnough { most, is_idle });
        }
        let counts = nodes.iter().filter_map(|&node| {
            let numa_nodes = fleet.numa_nodes(node);
            let needed = need.amounts.iter().try_fold(1, |needed, &(of, amount)| {
                let each = numa_nodes
                    .iter()
                    .map(|numa_node| has(numa_node, of, When::Empty))
                    .max();
                Some(amount.div_ceil(each.filter(|&each| each > 0)?).max(needed))
            });
            let needed = usize::try_from(needed?).ok()?;
            Some((node, needed, numa_nodes.iter().filter(is_open).count()))
        });
        let (node, needed, free) = counts.min_by_key(|&(_, all, free)| all.saturating_sub(free))?;
        Some(Self::TooFew {
            node: fleet.name(node)?.clone(),
            needed,
            free,
            is_idle,
        })
    }

    pub(super) fn write(&self, f: &mut String, figures: &mut Figures) -> fmt::Result {
        let measure = |is_idle: bool| {
            if is_idle {
                Measure::Limit
            } else {
                Measure::Available
            }
        };
        let state = |is_idle: bool| if is_idle { "" } else { " free" };
        match self {
            Self::NoNumaNodes(nodes) => {
                let nodes = Counted(*nodes, "node");
                write!(
                    f,
                    "it must be bound to NUMA nodes, and there are 0 on the {nodes} that would take it"
                )
            }
            Self::NotOffered(name) => {
                write!(
                    f,
                    "its {name} must come from its NUMA nodes, and none has any"
                )
            }
            Self::NoneLargeEnough { most, .. } if most.is_empty() => {
                f.write_str("it must fit in one NUMA node, and all are taken")
            }
            Self::NoneLargeEnough { most, is_idle } => {
                let (most, state) = (figures.state_all(measure(*is_idle), most), state(*is_idle));
                write!(
                    f,
                    "it must fit in one NUMA node, and the roomiest has {most}{state}"
                )
            }
            Self::TooFew {
                node,
                needed,
                free,
                is_idle,
            } => {
                let needed = figures
                    .state(Measure::Needed, NUMA_NODES, *needed as u64)
                    .amount;
                let free = figures
                    .state(measure(*is_idle), NUMA_NODES, *free as u64)
                    .amount;
                let (numa_nodes, state) =
                    (Counted(needed as usize, "whole NUMA node"), state(*is_idle));
                write!(
                    f,
                    "it takes {numa_nodes}, and node {node} has {free}{state}"
                )?;
                f.write_str(match (free >= needed, is_idle) {
                    (false, _) => "",
                    (true, false) => ", but too little would be left for its other pods",
                    (true, true) => ", but too little else",
                })
            }
        }
    }
}
