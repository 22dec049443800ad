//! What a pool is made of.

use std::sync::Arc;

use sluice_model as model;

use super::{messages, optional, read, repeated, required};
use crate::{Invalid, v1};

enumeration!(model::Backend, v1::Backend, [Kubernetes, Slurm]);

impl From<&model::Node> for v1::Node {
    fn from(node: &model::Node) -> Self {
        Self {
            name: node.name.as_str().to_owned(),
            pool: node.pool.to_string(),
            backend: v1::Backend::from(node.backend).into(),
            labels: node.labels.clone(),
            allocatable: Some((&node.allocatable).into()),
            taints: messages(&node.taints),
            cordoned: node.cordoned,
            ready: node.ready,
            avoided: node.avoided,
            cells: node
                .cells
                .iter()
                .map(|(&cell, it)| (cell.into(), it.into()))
                .collect(),
        }
    }
}

impl TryFrom<v1::Node> for model::Node {
    type Error = Invalid;

    fn try_from(node: v1::Node) -> Result<Self, Invalid> {
        Ok(Self {
            name: node.name.into(),
            pool: node.pool.into(),
            backend: v1::Backend::read("backend", node.backend)?,
            labels: node.labels,
            allocatable: optional("allocatable", node.allocatable)?.unwrap_or_default(),
            taints: repeated("taints", node.taints)?,
            cells: (node.cells.into_iter())
                .filter_map(|(cell, it)| Some((u8::try_from(cell).ok()?, it)))
                .map(|(cell, it)| Ok((cell, read("cells", it)?)))
                .collect::<Result<_, Invalid>>()?,
            cordoned: node.cordoned,
            ready: node.ready,
            avoided: node.avoided,
        })
    }
}

impl From<&model::Resident> for v1::Resident {
    fn from(resident: &model::Resident) -> Self {
        Self {
            uid: resident.uid.as_str().to_owned(),
            namespace: resident.namespace.as_str().to_owned(),
            node: resident.node.as_str().to_owned(),
            shape: Some(resident.shape.as_ref().into()),
            cells: resident.cells.0,
            queue: resident.queue.as_ref().map(ToString::to_string),
            placeholder: resident.placeholder,
            terminating: resident.terminating,
        }
    }
}

impl TryFrom<v1::Resident> for model::Resident {
    type Error = Invalid;

    fn try_from(resident: v1::Resident) -> Result<Self, Invalid> {
        Ok(Self {
            uid: resident.uid.into(),
            namespace: resident.namespace.into(),
            node: resident.node.into(),
            shape: Arc::new(required("shape", resident.shape)?),
            cells: model::CellSet(resident.cells),
            queue: resident.queue.map(Into::into),
            placeholder: resident.placeholder,
            terminating: resident.terminating,
        })
    }
}

impl From<&model::Headroom> for v1::Headroom {
    fn from(headroom: &model::Headroom) -> Self {
        Self {
            quota: headroom.quota.clone(),
            key: headroom.key.clone(),
            hard: headroom.hard,
            left: headroom.left,
        }
    }
}

impl From<v1::Headroom> for model::Headroom {
    fn from(headroom: v1::Headroom) -> Self {
        Self {
            quota: headroom.quota,
            key: headroom.key,
            hard: headroom.hard,
            left: headroom.left,
        }
    }
}

impl From<&model::InventoryChange> for v1::InventoryChange {
    fn from(change: &model::InventoryChange) -> Self {
        use model::InventoryChange as Change;
        use v1::inventory_change::Kind;
        let kind = match change {
            Change::PutNode(node) => Kind::PutNode(node.as_ref().into()),
            Change::RemoveNode(name) => Kind::RemoveNode(name.to_string()),
            Change::PutResident(resident) => Kind::PutResident(resident.into()),
            Change::RemoveResident(uid) => Kind::RemoveResident(uid.to_string()),
            Change::PutNamespace(name, labels) => Kind::PutNamespace(v1::NamespaceLabels {
                namespace: name.to_string(),
                labels: labels.clone(),
            }),
            Change::RemoveNamespace(name) => Kind::RemoveNamespace(name.to_string()),
            Change::PutBudget(budget) => Kind::PutBudget(budget.into()),
            Change::RemoveBudget(namespace, name) => Kind::RemoveBudget(v1::Budget {
                namespace: namespace.to_string(),
                name: name.clone(),
                ..Default::default()
            }),
            Change::PutQueue(queue) => Kind::PutQueue(queue.as_ref().into()),
            Change::RemoveQueue(name) => Kind::RemoveQueue(name.to_string()),
            Change::PutHeadroom(namespace, headroom) => Kind::PutHeadroom(v1::NamespaceHeadroom {
                namespace: namespace.to_string(),
                headroom: messages(headroom),
            }),
        };
        Self { kind: Some(kind) }
    }
}

impl TryFrom<v1::InventoryChange> for model::InventoryChange {
    type Error = Invalid;

    fn try_from(change: v1::InventoryChange) -> Result<Self, Invalid> {
        use v1::inventory_change::Kind;
        Ok(match change.kind.ok_or_else(|| Invalid::missing("kind"))? {
            Kind::PutNode(node) => Self::PutNode(Arc::new(read("put_node", node)?)),
            Kind::RemoveNode(name) => Self::RemoveNode(name.into()),
            Kind::PutResident(resident) => Self::PutResident(read("put_resident", resident)?),
            Kind::RemoveResident(uid) => Self::RemoveResident(uid.into()),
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
