//! What a pool is made of.

use std::sync::Arc;

use sluice_model as model;

use super::{messages, optional, read, repeated, required};
use crate::{Invalid, internal};

enumeration!(model::Backend, internal::Backend, [Kubernetes, Slurm]);

impl From<&model::Node> for internal::Node {
    fn from(node: &model::Node) -> Self {
        Self {
            name: node.name.as_str().to_owned(),
            pool: node.pool.to_string(),
            backend: internal::Backend::from(node.backend).into(),
            labels: node.labels.clone(),
            allocatable: Some((&node.allocatable).into()),
            taints: messages(&node.taints),
            cordoned: node.cordoned,
            ready: node.ready,
            avoided: node.avoided,
            numa_nodes: node
                .numa_nodes
                .iter()
                .map(|(&numa_node, it)| (numa_node.into(), it.into()))
                .collect(),
        }
    }
}

impl TryFrom<internal::Node> for model::Node {
    type Error = Invalid;

    fn try_from(node: internal::Node) -> Result<Self, Invalid> {
        Ok(Self {
            name: node.name.into(),
            pool: node.pool.into(),
            backend: internal::Backend::read("backend", node.backend)?,
            labels: node.labels,
            allocatable: optional("allocatable", node.allocatable)?.unwrap_or_default(),
            taints: repeated("taints", node.taints)?,
            numa_nodes: (node.numa_nodes.into_iter())
                .filter_map(|(numa_node, it)| Some((u8::try_from(numa_node).ok()?, it)))
                .map(|(numa_node, it)| Ok((numa_node, read("numa_nodes", it)?)))
                .collect::<Result<_, Invalid>>()?,
            cordoned: node.cordoned,
            ready: node.ready,
            avoided: node.avoided,
        })
    }
}

impl From<&model::UnmanagedPod> for internal::UnmanagedPod {
    fn from(unmanaged_pod: &model::UnmanagedPod) -> Self {
        Self {
            uid: unmanaged_pod.uid.as_str().to_owned(),
            namespace: unmanaged_pod.namespace.as_str().to_owned(),
            node: unmanaged_pod.node.as_str().to_owned(),
            shape: Some(unmanaged_pod.shape.as_ref().into()),
            numa_nodes: unmanaged_pod.numa_nodes.0,
            queue: unmanaged_pod.queue.as_ref().map(ToString::to_string),
            placeholder: unmanaged_pod.placeholder,
            terminating: unmanaged_pod.terminating,
        }
    }
}

impl TryFrom<internal::UnmanagedPod> for model::UnmanagedPod {
    type Error = Invalid;

    fn try_from(unmanaged_pod: internal::UnmanagedPod) -> Result<Self, Invalid> {
        Ok(Self {
            uid: unmanaged_pod.uid.into(),
            namespace: unmanaged_pod.namespace.into(),
            node: unmanaged_pod.node.into(),
            shape: Arc::new(required("shape", unmanaged_pod.shape)?),
            numa_nodes: model::NumaSet(unmanaged_pod.numa_nodes),
            queue: unmanaged_pod.queue.map(Into::into),
            placeholder: unmanaged_pod.placeholder,
            terminating: unmanaged_pod.terminating,
        })
    }
}

impl From<&model::Headroom> for internal::Headroom {
    fn from(headroom: &model::Headroom) -> Self {
        Self {
            quota: headroom.quota.clone(),
            key: headroom.key.clone(),
            hard: headroom.hard,
            left: headroom.left,
        }
    }
}

impl From<internal::Headroom> for model::Headroom {
    fn from(headroom: internal::Headroom) -> Self {
        Self {
            quota: headroom.quota,
            key: headroom.key,
            hard: headroom.hard,
            left: headroom.left,
        }
    }
}

impl From<&model::InventoryChange> for internal::InventoryChange {
    fn from(change: &model::InventoryChange) -> Self {
        use internal::inventory_change::Kind;
        use model::InventoryChange as Change;
        let kind = match change {
            Change::PutNode(node) => Kind::PutNode(node.as_ref().into()),
            Change::RemoveNode(name) => Kind::RemoveNode(name.to_string()),
            Change::PutUnmanagedPod(unmanaged_pod) => Kind::PutUnmanagedPod(unmanaged_pod.into()),
            Change::RemoveUnmanagedPod(uid) => Kind::RemoveUnmanagedPod(uid.to_string()),
            Change::PutNamespace(name, labels) => Kind::PutNamespace(internal::NamespaceLabels {
                namespace: name.to_string(),
                labels: labels.clone(),
            }),
            Change::RemoveNamespace(name) => Kind::RemoveNamespace(name.to_string()),
            Change::PutBudget(budget) => Kind::PutBudget(budget.into()),
            Change::RemoveBudget(namespace, name) => Kind::RemoveBudget(internal::Budget {
                namespace: namespace.to_string(),
                name: name.clone(),
                ..Default::default()
            }),
            Change::PutQueue(queue) => Kind::PutQueue(queue.as_ref().into()),
            Change::RemoveQueue(name) => Kind::RemoveQueue(name.to_string()),
            Change::PutHeadroom(namespace, headroom) => {
                Kind::PutHeadroom(internal::NamespaceHeadroom {
                    namespace: namespace.to_string(),
                    headroom: messages(headroom),
                })
            }
        };
        Self { kind: Some(kind) }
    }
}

impl TryFrom<internal::InventoryChange> for model::InventoryChange {
    type Error = Invalid;

    fn try_from(change: internal::InventoryChange) -> Result<Self, Invalid> {
        use internal::inventory_change::Kind;
        Ok(match change.kind.ok_or_else(|| Invalid::missing("kind"))? {
            Kind::PutNode(node) => Self::PutNode(Arc::new(read("put_node", node)?)),
            Kind::RemoveNode(name) => Self::RemoveNode(name.into()),
            Kind::PutUnmanagedPod(unmanaged_pod) => {
                Self::PutUnmanagedPod(read("put_unmanaged_pod", unmanaged_pod)?)
            }
            Kind::RemoveUnmanagedPod(uid) => Self::RemoveUnmanagedPod(uid.into()),
            Kind::PutNamespace(put) => Self::PutNamespace(put.namespace.into(), put.labels),
            Kind::RemoveNamespace(name) => Self::RemoveNamespace(name.into()),
            Kind::PutBudget(budget) => Self::PutBudget(read("put_budget", budget)?),
            Kind::RemoveBudget(gone) => Self::RemoveBudget(gone.namespace.into(), gone.name),
            Kind::PutQueue(queue) => Self::PutQueue(Arc::new(read("put_queue", queue)?)),
            Kind::RemoveQueue(name) => Self::RemoveQueue(name.into()),
            Kind::PutHeadroom(put) => {
                let headroom = put.headroom.into_iter().map(Into::into);
                Self::PutHeadroom(put.namespace.into(), headroom.collect())
            }
        })
    }
}
