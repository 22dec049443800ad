//! A pool's nodes, other schedulers' pods and namespaces. The API server is their truth, so they
//! are kept only in memory, to check proposals against and to open a matcher's stream with.

use std::collections::HashMap;

use sluice_model::{InventoryChange, Labels, Namespace, NodeName, PodUid, Resident, Resources};

use crate::job::Nodes;

#[derive(Default)]
pub(super) struct Inventory {
    pub(super) nodes: Nodes,
    residents: HashMap<PodUid, Resident>,
    namespaces: HashMap<Namespace, Labels>,
}

impl Inventory {
    /// Returns the node that may now take less than it did, if there is one.
    pub(super) fn apply(&mut self, change: InventoryChange) -> Option<NodeName> {
        match change {
            InventoryChange::PutNode(node) => {
                let name = node.name.clone();
                self.nodes.insert(name.clone(), node);
                return Some(name);
            }
            InventoryChange::RemoveNode(name) => {
                self.nodes.remove(&name);
                return Some(name);
            }
            InventoryChange::PutResident(resident) => {
                let node = resident.node.clone();
                self.residents.insert(resident.uid.clone(), resident);
                return Some(node);
            }
            InventoryChange::RemoveResident(uid) => drop(self.residents.remove(&uid)),
            InventoryChange::PutNamespace(name, labels) => {
                drop(self.namespaces.insert(name, labels))
            }
            InventoryChange::RemoveNamespace(name) => drop(self.namespaces.remove(&name)),
        }
        None
    }

    /// Nodes come in name order, so that every matcher breaks ties alike.
    pub(super) fn snapshot(&self) -> impl Iterator<Item = InventoryChange> {
        let mut nodes: Vec<_> = self.nodes.values().cloned().collect();
        nodes.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let namespaces = self.namespaces.clone().into_iter();
        let residents = self.residents.values().cloned();
        (namespaces.map(|(name, labels)| InventoryChange::PutNamespace(name, labels)))
            .chain(nodes.into_iter().map(InventoryChange::PutNode))
            .chain(residents.map(InventoryChange::PutResident))
    }

    pub(super) fn largest_node(&self) -> Resources {
        let mut largest = Resources::default();
        for node in self.nodes.values() {
            largest.raise_to(&node.allocatable);
        }
        largest
    }
}
