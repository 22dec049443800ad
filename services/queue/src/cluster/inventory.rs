//! A cluster's nodes, other schedulers' pods and namespaces. The API server is their truth, so they
//! are kept in memory, to check proposals against and to open a matcher's stream with.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use sluice_model::{
    Backend, Budget, InventoryChange, Labels, Namespace, Node, NodeName, PodUid, PoolName,
    Resident, Resources, Time,
};

use super::health::{Health, Streak};
use crate::{
    job::{Nodes, Pools, Timing, World},
    tenants::Tenancy,
};

/// What the database records of a pool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Survey {
    pub(crate) name: PoolName,
    pub(crate) backend: Backend,
    pub(crate) largest_node: Resources,
}

/// What the database's copy of the nodes lacks.
pub(crate) struct NodeNews {
    /// The nodes whose rows are replaced. Absent for all.
    pub(crate) outdated: Option<BTreeSet<NodeName>>,
    /// Those of them that exist.
    pub(crate) nodes: Vec<NodeRow>,
}

pub(crate) struct NodeRow {
    pub(crate) node: Arc<Node>,
    /// The operators' reservations that cover it.
    pub(crate) reservations: Vec<String>,
    /// What other schedulers' pods request of it.
    pub(crate) residents: Resources,
    /// Absent unless it is avoided.
    pub(crate) streak: Option<Streak>,
}

/// Changes, each for the pool whose matcher must hear of it.
type Routed = Vec<(PoolName, InventoryChange)>;

#[derive(Default)]
pub(super) struct Inventory {
    pub(super) nodes: Nodes,
    /// A pool stays for the rest of the term, even with no nodes.
    pub(super) pools: Pools,
    pub(super) tenancy: Tenancy,
    budgets: HashMap<(Namespace, String), Budget>,
    residents: HashMap<PodUid, Resident>,
    residents_by_node: BTreeSet<(NodeName, PodUid)>,
    namespaces: HashMap<Namespace, Labels>,
}

impl Inventory {
    pub(super) fn world<'a>(&'a self, timing: &'a Timing, now: Time) -> World<'a> {
        World {
            now,
            nodes: &self.nodes,
            pools: &self.pools,
            tenancy: &self.tenancy,
            timing,
        }
    }

    pub(super) fn apply(&mut self, change: InventoryChange) -> Routed {
        match &change {
            InventoryChange::PutNode(node) => return self.set_node(&node.name, Some(node)),
            InventoryChange::RemoveNode(name) => return self.set_node(name, None),
            InventoryChange::PutResident(it) => return self.set_resident(&it.uid, Some(it)),
            InventoryChange::RemoveResident(uid) => return self.set_resident(uid, None),
            InventoryChange::PutNamespace(name, labels) => {
                self.namespaces.insert(name.clone(), labels.clone());
            }
            InventoryChange::RemoveNamespace(name) => drop(self.namespaces.remove(name)),
            InventoryChange::PutBudget(it) => {
                self.budgets
                    .insert((it.namespace.clone(), it.name.clone()), it.clone());
            }
            InventoryChange::RemoveBudget(namespace, name) => {
                self.budgets.remove(&(namespace.clone(), name.clone()));
            }
            // Queues come by way of the database, which all clusters share. No matcher needs headroom.
            InventoryChange::PutQueue(_)
            | InventoryChange::RemoveQueue(_)
            | InventoryChange::PutHeadroom(..) => return Vec::new(),
        }
        let pools = self.pools.keys();
        pools.map(|pool| (pool.clone(), change.clone())).collect()
    }

    fn residents_on<'a>(&'a self, node: &'a NodeName) -> impl Iterator<Item = &'a Resident> {
        let from = self
            .residents_by_node
            .range((node.clone(), PodUid::default())..);
        let on_it = from.take_while(move |(on, _)| on == node);
        on_it.filter_map(|(_, uid)| self.residents.get(uid))
    }

    pub(super) fn node_of(&self, resident: &PodUid) -> Option<&NodeName> {
        self.residents.get(resident).map(|it| &it.node)
    }

    /// What other schedulers' pods request of a node. A kept place is no pod, and is left out.
    pub(super) fn requests_on(&self, node: &NodeName) -> Resources {
        let mut total = Resources::default();
        for resident in self.residents_on(node).filter(|it| !it.placeholder) {
            total.add(&resident.shape.request);
        }
        total
    }

    /// A node takes its residents with it, into a pool and out of it.
    fn set_node(&mut self, name: &NodeName, node: Option<&Arc<Node>>) -> Routed {
        let before = self.nodes.remove(name).map(|node| node.pool.clone());
        let moved = before.as_ref() != node.map(|node| &node.pool);
        let mut routed = Vec::new();
        if let Some(pool) = before.filter(|_| moved) {
            let residents = self.residents_on(name);
            let leaving = residents.map(|it| InventoryChange::RemoveResident(it.uid.clone()));
            let changes = leaving.chain([InventoryChange::RemoveNode(name.clone())]);
            routed.extend(changes.map(|change| (pool.clone(), change)));
        }
        if let Some(node) = node {
            self.nodes.insert(name.clone(), node.clone());
            self.pools.insert(node.pool.clone(), node.backend);
            let arriving = self.residents_on(name).filter(|_| moved).cloned();
            let arriving = arriving.map(InventoryChange::PutResident);
            let changes = arriving.chain([InventoryChange::PutNode(node.clone())]);
            routed.extend(changes.map(|change| (node.pool.clone(), change)));
        }
        routed
    }

    fn set_resident(&mut self, uid: &PodUid, resident: Option<&Resident>) -> Routed {
        let mut routed = Vec::new();
        let mut tell = |node: &NodeName, change| {
            routed.extend(self.nodes.get(node).map(|node| (node.pool.clone(), change)));
        };
        if let Some(old) = self.residents.remove(uid) {
            if resident.is_none_or(|new| new.node != old.node) {
                tell(&old.node, InventoryChange::RemoveResident(uid.clone()));
            }
            self.residents_by_node.remove(&(old.node, old.uid));
        }
        if let Some(new) = resident {
            tell(&new.node, InventoryChange::PutResident(new.clone()));
            self.residents_by_node
                .insert((new.node.clone(), uid.clone()));
            self.residents.insert(uid.clone(), new.clone());
        }
        routed
    }

    fn nodes_of<'a>(&'a self, pool: &'a PoolName) -> impl Iterator<Item = &'a Arc<Node>> {
        self.nodes.values().filter(move |node| node.pool == *pool)
    }

    /// Nodes come in name order, so that every matcher breaks ties alike.
    pub(super) fn snapshot(&self, pool: &PoolName) -> Vec<InventoryChange> {
        let mut nodes: Vec<_> = self.nodes_of(pool).collect();
        nodes.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let namespaces = self.namespaces.clone().into_iter();
        let residents = nodes.iter().flat_map(|node| self.residents_on(&node.name));
        (namespaces.map(|(name, labels)| InventoryChange::PutNamespace(name, labels)))
            .chain(
                nodes
                    .iter()
                    .map(|&node| InventoryChange::PutNode(node.clone())),
            )
            .chain(residents.cloned().map(InventoryChange::PutResident))
            .chain(
                self.budgets
                    .values()
                    .cloned()
                    .map(InventoryChange::PutBudget),
            )
            .collect()
    }

    pub(super) fn node_news(
        &self,
        outdated: Option<BTreeSet<NodeName>>,
        health: &Health,
    ) -> NodeNews {
        let describe = |node: &Arc<Node>| {
            let covering = self
                .tenancy
                .reservations
                .values()
                .filter(|it| it.nodes.matches(node));
            NodeRow {
                node: node.clone(),
                reservations: covering.map(|it| it.name.clone()).collect(),
                residents: self.requests_on(&node.name),
                streak: health.avoidance(&node.name).cloned(),
            }
        };
        let nodes = match &outdated {
            Some(names) => names
                .iter()
                .filter_map(|name| self.nodes.get(name))
                .map(describe)
                .collect(),
            None => self.nodes.values().map(describe).collect(),
        };
        NodeNews { outdated, nodes }
    }

    pub(super) fn survey(&self) -> Vec<Survey> {
        let survey = |(name, &backend): (&PoolName, &Backend)| {
            let mut largest_node = Resources::default();
            for node in self.nodes_of(name) {
                largest_node.raise_to(&node.allocatable);
            }
            Survey {
                name: name.clone(),
                backend,
                largest_node,
            }
        };
        self.pools.iter().map(survey).collect()
    }
}
