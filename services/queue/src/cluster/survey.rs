//! What the database has yet to be told of a cluster's pools and nodes.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use sluice_model::{Backend, Node, NodeName, PoolName, Resources, Time};

use super::{
    health::{Health, Streak},
    inventory::Inventory,
};

/// A survey looks at every node, so there is no more than one in this time.
const PERIOD: Duration = Duration::from_secs(1);

/// What the database records of a pool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Survey {
    pub name: PoolName,
    pub backend: Backend,
    /// The most of each resource on any one node.
    pub largest_node: Resources,
}

/// What the database's copy of the nodes lacks.
pub struct NodeNews {
    /// The nodes whose rows are replaced. Absent for all.
    pub outdated: Option<BTreeSet<NodeName>>,
    /// Those of them that exist.
    pub nodes: Vec<NodeRow>,
}

pub struct NodeRow {
    pub node: Arc<Node>,
    /// The operators' reservations that cover it.
    pub reservations: Vec<String>,
    /// What other schedulers' pods request of it.
    pub unmanaged_pods: Resources,
    /// Absent unless it is avoided.
    pub streak: Option<Streak>,
}

#[derive(Default)]
pub(super) struct Surveyor {
    /// The nodes that have changed since the last survey. Absent for all of them.
    dirty: Option<BTreeSet<NodeName>>,
    surveyed_at: Time,
}

impl Surveyor {
    pub(super) fn mark_dirty(&mut self, node: &NodeName) {
        if let Some(dirty) = &mut self.dirty {
            dirty.insert(node.clone());
        }
    }

    pub(super) fn mark_all_dirty(&mut self) {
        self.dirty = None;
    }

    /// Absent unless a node has changed and a survey is due.
    pub(super) fn take(
        &mut self,
        inventory: &Inventory,
        health: &Health,
        now: Time,
    ) -> Option<(Vec<Survey>, NodeNews)> {
        if now < self.surveyed_at + PERIOD || self.dirty.as_ref().is_some_and(BTreeSet::is_empty) {
            return None;
        }
        self.surveyed_at = now;
        let describe = |node: &Arc<Node>| {
            let reservations = inventory.tenancy().reservations.values();
            let covering = reservations.filter(|it| it.nodes.matches(node));
            NodeRow {
                node: node.clone(),
                reservations: covering.map(|it| it.name.clone()).collect(),
                unmanaged_pods: inventory.requests_on(&node.name),
                streak: health.avoidance(&node.name).cloned(),
            }
        };
        let (outdated, all) = (self.dirty.replace(BTreeSet::new()), inventory.nodes());
        let nodes = match &outdated {
            Some(names) => names
                .iter()
                .filter_map(|it| all.get(it))
                .map(describe)
                .collect(),
            None => all.values().map(describe).collect(),
        };
        let survey = |(name, &backend): (&PoolName, &Backend)| {
            let mut largest_node = Resources::default();
            (inventory.nodes_of(name))
                .for_each(|node| largest_node.raise_to(&node.most_for_one_pod()));
            Survey {
                name: name.clone(),
                backend,
                largest_node,
            }
        };
        let pools = inventory.pools().iter().map(survey).collect();
        Some((pools, NodeNews { outdated, nodes }))
    }
}
