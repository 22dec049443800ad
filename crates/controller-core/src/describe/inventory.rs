//! Describing one item of the inventory.

use std::sync::Arc;

use sluice_model::{Backend, InventoryChange, Node, NodeName, PodUid, UnmanagedPod};

use crate::{adapters::Adapters, arrivals::Arrivals, dirty::InventoryItem, view::View};

/// What puts the item as it now is, or removes it.
pub(crate) fn item(
    item: InventoryItem,
    view: View,
    arrivals: &Arrivals,
    adapters: &Adapters,
) -> InventoryChange {
    use InventoryChange as Change;
    let inventory = view.inventory;
    match item {
        InventoryItem::Namespace(name) => match inventory.namespace(&name) {
            Some(labels) => Change::PutNamespace(name, labels.clone()),
            None => Change::RemoveNamespace(name),
        },
        InventoryItem::UnmanagedPod(uid) => unmanaged_pod(&uid, view, adapters)
            .or_else(|| arrivals.hold(&uid).cloned())
            .or_else(|| adapters.hooks().find_map(|it| it.placeholder(&uid, view)))
            .map_or(Change::RemoveUnmanagedPod(uid), Change::PutUnmanagedPod),
        InventoryItem::Node(name) => match node(&name, view, adapters) {
            Some(node) => Change::PutNode(Arc::new(node)),
            None => Change::RemoveNode(name),
        },
        InventoryItem::Queue(name) => match inventory.queue(&name) {
            Some(queue) => Change::PutQueue(queue.spec.clone().into()),
            None => Change::RemoveQueue(name),
        },
        InventoryItem::Budget(id) => match inventory.budget(&id) {
            Some(budget) => Change::PutBudget(budget.clone()),
            None => Change::RemoveBudget(id.0, id.1),
        },
        InventoryItem::Quotas(namespace) => {
            let headroom = inventory.headroom(&namespace).cloned().collect();
            Change::PutHeadroom(namespace, headroom)
        }
    }
}

fn node(name: &NodeName, view: View, adapters: &Adapters) -> Option<Node> {
    let node = view.inventory.node(name).cloned();
    let mut node = adapters
        .hooks()
        .fold(node, |node, it| it.machine(name, node.as_ref()))?;
    if node.backend == Backend::Kubernetes {
        node.pool = view.inventory.pool_of(&node).clone();
    }
    view.inventory.storage().equip(&mut node);
    Some(node)
}

fn unmanaged_pod(uid: &PodUid, view: View, adapters: &Adapters) -> Option<UnmanagedPod> {
    let pod = view.workloads.kept_pod(uid)?;
    Some(UnmanagedPod {
        node: pod.unmanaged_on()?.clone(),
        queue: None,
        uid: uid.clone(),
        namespace: pod.digest.namespace.clone(),
        shape: pod.shape().pod.clone(),
        terminating: pod.digest.deleting,
        numa_nodes: adapters
            .hooks()
            .find_map(|it| it.numa_nodes(pod))
            .unwrap_or_default(),
        placeholder: false,
    })
}
