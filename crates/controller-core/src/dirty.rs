//! How a part says what it has changed, without touching the parts that depend on it.

use std::collections::VecDeque;

use sluice_model::{Attempt, Namespace, NodeName, PodRef, PodUid, QueueName, WorkloadKey};
use sluice_workloads::ObjectKind;

use crate::{digest::OwnerId, objects::Named};

/// The marks that have yet to reach the parts that they concern, oldest first.
#[derive(Debug, Default)]
pub struct Dirty(VecDeque<Mark>);

impl Dirty {
    pub fn mark(&mut self, mark: impl Into<Mark>) {
        self.0.push_back(mark.into());
    }

    /// Its report may be out of date.
    pub fn workload(&mut self, key: &WorkloadKey) {
        self.mark(Mark::Workload(key.clone()));
    }

    pub(crate) fn pop(&mut self) -> Option<Mark> {
        self.0.pop_front()
    }
}

/// Something that may be out of date.
#[derive(Debug)]
pub enum Mark {
    /// This workload's report.
    Workload(WorkloadKey),
    /// The reports of a namespace's workloads, or of all.
    Workloads(Option<Namespace>),
    /// The reports that depend on volume or device claims, in a namespace or in all.
    Claimants(Option<Namespace>),
    /// Two reports that must travel in one message, since a pod moved from one to the other.
    Together([WorkloadKey; 2]),
    /// The attempt to echo for a workload: the effect of every bind for an earlier one is known.
    Attempt(WorkloadKey, Attempt),
    /// What the queue knows of this item.
    Inventory(InventoryItem),
    /// The room that is held on this node for other schedulers' pods.
    Arrivals(NodeName),
    /// Whether an object declares this group, and so whether it is a workload without any pod.
    Declaration(WorkloadKey),
    /// Which groups the pods under this owner are in.
    Owner(OwnerId),
    /// Whatever adapters and status writers have worked out from this.
    Update(Update),
}

/// One thing in the inventory. They sort in the order in which the queue must hear of them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum InventoryItem {
    Namespace(Namespace),
    UnmanagedPod(PodUid),
    Node(NodeName),
    Queue(QueueName),
    Budget(Named),
    /// What is left of a namespace's ResourceQuotas.
    Quotas(Namespace),
}

/// Something that has happened, which every adapter is told of.
#[derive(Debug)]
pub enum Update {
    /// A new stream to the queue has opened, and another controller may have written meanwhile.
    StreamOpened,
    /// A batch of reports is about to be made.
    Flushing,
    /// This workload is about to be described.
    Describing(WorkloadKey),
    /// It has been described.
    Described(WorkloadKey),
    /// The queue has said how far its job has got.
    Progress(WorkloadKey),
    /// The queue has said why its job waits, or why it went back.
    Reason(WorkloadKey),
    /// It is over, and has been forgotten.
    Dropped(WorkloadKey),
    /// This pod may have changed or gone.
    Pod(PodUid),
    /// Sluice itself has told this pod to stop.
    Evicted(Namespace, PodRef),
    /// One of the labels that bear on this namespace's workloads has changed.
    Namespace(Namespace),
    PriorityClasses,
    Queue(QueueName),
    /// Whether an optional kind is installed and readable.
    Served(ObjectKind, bool),
}

impl From<Update> for Mark {
    fn from(update: Update) -> Self {
        Self::Update(update)
    }
}

impl From<InventoryItem> for Mark {
    fn from(item: InventoryItem) -> Self {
        Self::Inventory(item)
    }
}
