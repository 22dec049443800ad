//! A cluster's nodes, other schedulers' pods and namespaces. The API server is their truth, so they
//! are kept in memory, to check proposals against and to open a matcher's stream with.

use std::{collections::BTreeSet, mem, sync::Arc};

use rustc_hash::FxHashMap;
use sluice_model::{
    Backend, Budget, InventoryChange, Labels, Namespace, Node, NodeName, PodUid, PoolName,
    Resources, Time, UnmanagedPod,
};

use crate::{
    job::{Nodes, Pools, Timing, World},
    tenants::Tenancy,
};

/// Changes, each for the pool whose matcher must hear of it.
type Routed = Vec<(PoolName, InventoryChange)>;

#[derive(Default)]
pub(super) struct Inventory {
    nodes: Nodes,
    /// A pool stays for the rest of the term, even with no nodes.
    pools: Pools,
    tenancy: Tenancy,
    timing: Timing,
    budgets: FxHashMap<(Namespace, String), Budget>,
    unmanaged_pods: FxHashMap<PodUid, UnmanagedPod>,
    unmanaged_pods_by_node: BTreeSet<(NodeName, PodUid)>,
    namespaces: FxHashMap<Namespace, Labels>,
}

impl Inventory {
    pub(super) fn new(timing: Timing) -> Self {
        Self {
            timing,
            ..Self::default()
        }
    }

    pub(super) fn nodes(&self) -> &Nodes {
        &self.nodes
    }

    pub(super) fn pools(&self) -> &Pools {
        &self.pools
    }

    pub(super) fn tenancy(&self) -> &Tenancy {
        &self.tenancy
    }

    pub(super) fn timing(&self) -> &Timing {
        &self.timing
    }

    pub(super) fn world(&self, now: Time) -> World<'_> {
        World {
            now,
            nodes: &self.nodes,
            pools: &self.pools,
            tenancy: &self.tenancy,
            timing: &self.timing,
        }
    }

    pub(super) fn add_pool(&mut self, pool: PoolName) {
        self.pools.insert(pool, Backend::Kubernetes);
    }

    /// Returns the old one.
    pub(super) fn replace_tenancy(&mut self, tenancy: Tenancy) -> Tenancy {
        mem::replace(&mut self.tenancy, tenancy)
    }

    pub(super) fn apply(&mut self, change: InventoryChange) -> Routed {
        match &change {
            InventoryChange::PutNode(node) => return self.set_node(&node.name, Some(node)),
            InventoryChange::RemoveNode(name) => return self.set_node(name, None),
            InventoryChange::PutUnmanagedPod(it) => {
                return self.set_unmanaged_pod(&it.uid, Some(it));
            }
            InventoryChange::RemoveUnmanagedPod(uid) => return self.set_unmanaged_pod(uid, None),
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

    fn unmanaged_pods_on<'a>(
        &'a self,
        node: &'a NodeName,
    ) -> impl Iterator<Item = &'a UnmanagedPod> {
        let from = self
            .unmanaged_pods_by_node
            .range((node.clone(), PodUid::default())..);
        let on_it = from.take_while(move |(on, _)| on == node);
        on_it.filter_map(|(_, uid)| self.unmanaged_pods.get(uid))
    }

    pub(super) fn node_of(&self, unmanaged_pod: &PodUid) -> Option<&NodeName> {
        self.unmanaged_pods.get(unmanaged_pod).map(|it| &it.node)
    }

    /// What other schedulers' pods request of a node. A placeholder is no pod, and is left out.
    pub(super) fn requests_on(&self, node: &NodeName) -> Resources {
        let mut total = Resources::default();
        for unmanaged_pod in self.unmanaged_pods_on(node).filter(|it| !it.placeholder) {
            total.add(&unmanaged_pod.shape.request);
        }
        total
    }

    /// A node takes its unmanaged pods with it, into a pool and out of it.
    fn set_node(&mut self, name: &NodeName, node: Option<&Arc<Node>>) -> Routed {
        let before = self.nodes.remove(name).map(|node| node.pool.clone());
        let moved = before.as_ref() != node.map(|node| &node.pool);
        let mut routed = Vec::new();
        if let Some(pool) = before.filter(|_| moved) {
            let unmanaged_pods = self.unmanaged_pods_on(name);
            let leaving =
                unmanaged_pods.map(|it| InventoryChange::RemoveUnmanagedPod(it.uid.clone()));
            let changes = leaving.chain([InventoryChange::RemoveNode(name.clone())]);
            routed.extend(changes.map(|change| (pool.clone(), change)));
        }
        if let Some(node) = node {
            self.nodes.insert(name.clone(), node.clone());
            self.pools.insert(node.pool.clone(), node.backend);
            let arriving = self.unmanaged_pods_on(name).filter(|_| moved).cloned();
            let arriving = arriving.map(InventoryChange::PutUnmanagedPod);
            let changes = arriving.chain([InventoryChange::PutNode(node.clone())]);
            routed.extend(changes.map(|change| (node.pool.clone(), change)));
        }
        routed
    }

    fn set_unmanaged_pod(&mut self, uid: &PodUid, unmanaged_pod: Option<&UnmanagedPod>) -> Routed {
        let mut routed = Vec::new();
        let mut tell = |node: &NodeName, change| {
            routed.extend(self.nodes.get(node).map(|node| (node.pool.clone(), change)));
        };
        if let Some(old) = self.unmanaged_pods.remove(uid) {
            if unmanaged_pod.is_none_or(|new| new.node != old.node) {
                tell(&old.node, InventoryChange::RemoveUnmanagedPod(uid.clone()));
            }
            self.unmanaged_pods_by_node.remove(&(old.node, old.uid));
        }
        if let Some(new) = unmanaged_pod {
            tell(&new.node, InventoryChange::PutUnmanagedPod(new.clone()));
            self.unmanaged_pods_by_node
                .insert((new.node.clone(), uid.clone()));
            self.unmanaged_pods.insert(uid.clone(), new.clone());
        }
        routed
    }

    pub(super) fn nodes_of<'a>(
        &'a self,
        pool: &'a PoolName,
    ) -> impl Iterator<Item = &'a Arc<Node>> {
        self.nodes.values().filter(move |node| node.pool == *pool)
    }

    /// Nodes come in name order, so that every matcher breaks ties alike.
    pub(super) fn snapshot(&self, pool: &PoolName) -> Vec<InventoryChange> {
        let mut nodes: Vec<_> = self.nodes_of(pool).collect();
        nodes.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let namespaces = self.namespaces.clone().into_iter();
        let unmanaged_pods = nodes
            .iter()
            .flat_map(|node| self.unmanaged_pods_on(&node.name));
        (namespaces.map(|(name, labels)| InventoryChange::PutNamespace(name, labels)))
            .chain(
                nodes
                    .iter()
                    .map(|&node| InventoryChange::PutNode(node.clone())),
            )
            .chain(
                unmanaged_pods
                    .cloned()
                    .map(InventoryChange::PutUnmanagedPod),
            )
            .chain(
                self.budgets
                    .values()
                    .cloned()
                    .map(InventoryChange::PutBudget),
            )
            .collect()
    }
}
