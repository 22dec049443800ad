//! What workloads are placed on and limited by: nodes, namespaces, quotas, storage and Queues.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde_json::Value;
use sluice_model::{
    Backend, Budget, Headroom, Labels, Namespace, Node, NodeName, PoolName, QueueName, QueueSpec,
    Time,
};
use sluice_workloads::{
    Asks, AttachLimits, DeviceClaim, DeviceSlice, Storage, Volume, VolumeClaim, VolumeClass, keys,
};

use crate::{
    digest::NamespaceDigest,
    dirty::{Dirty, InventoryItem, Mark, Update},
    objects::Named,
    settings::{Pools, Settings},
    tables::{Change, Map, Table},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct QueueDigest {
    pub(crate) spec: QueueSpec,
    pub(crate) generation: i64,
    pub(crate) status: Value,
}

/// A change to one of the objects that the inventory keeps. Namespaces have a method of their own.
#[derive(Debug)]
pub(crate) enum InventoryEvent {
    Node(Change<NodeName, Node>),
    Quota(Change<Named, Vec<Headroom>>),
    Claim(Change<Named, VolumeClaim>),
    Volume(Change<String, Volume>),
    Class(Change<String, VolumeClass>),
    AttachLimits(Change<NodeName, AttachLimits>),
    DeviceClaim(Change<Named, DeviceClaim>),
    DeviceSlice(Change<String, DeviceSlice>),
    Queue(Change<QueueName, Box<QueueDigest>>),
    Budget(Change<Named, Option<Budget>>),
    PriorityClass(Change<String, Arc<Asks>>),
}

#[derive(Debug, Default)]
pub struct Inventory {
    pools: Pools,
    nodes: Map<NodeName, Node>,
    namespaces: Map<Namespace, Labels>,
    /// The labels of a namespace that bear on its workloads' reports.
    namespace_keys: Vec<&'static str>,
    /// For each managed namespace, from when the webhook has seen every object that was created.
    stamped_since: Map<Namespace, Time>,
    quotas: Map<Namespace, BTreeMap<String, Vec<Headroom>>>,
    storage: Storage,
    storage_needs_survey: bool,
    queues: Map<QueueName, Box<QueueDigest>>,
    budgets: Map<Named, Budget>,
    priority_classes: Map<String, Arc<Asks>>,
}

fn has_opted_in(labels: &Labels) -> bool {
    labels.get(keys::MANAGED).is_some_and(|it| it == "true")
}

impl Inventory {
    /// `namespace_keys` are the labels of a namespace that adapters read.
    pub(crate) fn new(settings: &Settings, mut namespace_keys: Vec<&'static str>) -> Self {
        namespace_keys.extend([keys::QUEUE, keys::MANAGED]);
        let mut inventory = Self {
            pools: settings.pools.clone(),
            namespace_keys,
            ..Self::default()
        };
        inventory.storage.serves_devices = settings.serves_devices;
        inventory
    }

    pub(crate) fn observe(&mut self, event: InventoryEvent, dirty: &mut Dirty) {
        let storage = &mut self.storage;
        match event {
            InventoryEvent::Node(change) => {
                if let Some((name, _)) = change.apply(&mut self.nodes) {
                    dirty.mark(Mark::Arrivals(name.clone()));
                    dirty.mark(InventoryItem::Node(name));
                }
            }
            InventoryEvent::Quota(change) => self.observe_quota(change, dirty),
            InventoryEvent::Claim(change) => {
                if let Some(((namespace, _), _)) = change.apply(&mut storage.claims) {
                    dirty.mark(Mark::Claimants(Some(namespace)));
                }
            }
            InventoryEvent::DeviceClaim(change) => {
                if let Some(((namespace, _), _)) = change.apply(&mut storage.device_claims) {
                    dirty.mark(Mark::Claimants(Some(namespace)));
                }
            }
            InventoryEvent::Volume(change) => {
                for volume in states(change.apply(&mut storage.volumes)) {
                    self.storage_needs_survey |= volume.host().is_some();
                    dirty.mark(Mark::Claimants(volume.claimed_in().cloned()));
                }
            }
            InventoryEvent::Class(change) => {
                if change.apply(&mut storage.classes).is_some() {
                    dirty.mark(Mark::Claimants(None));
                }
            }
            InventoryEvent::AttachLimits(change) => {
                if let Some((node, _)) = change.apply(&mut storage.attach_limits) {
                    self.storage_needs_survey = true;
                    dirty.mark(InventoryItem::Node(node));
                }
            }
            InventoryEvent::DeviceSlice(change) => {
                for slice in states(change.apply(&mut storage.slices)) {
                    self.storage_needs_survey = true;
                    match slice.node {
                        Some(node) => dirty.mark(InventoryItem::Node(node)),
                        None => dirty.mark(Mark::Claimants(None)),
                    }
                }
            }
            InventoryEvent::Queue(change) => {
                if let Some((name, states)) = change.apply(&mut self.queues) {
                    let [before, after] = states.map(|queue| queue.map(|it| it.spec));
                    if before != after {
                        dirty.mark(InventoryItem::Queue(name.clone()));
                    }
                    dirty.mark(Update::Queue(name));
                }
            }
            InventoryEvent::Budget(change) => {
                if let Some((id, _)) = change.read(|id| id, |it| it).apply(&mut self.budgets) {
                    dirty.mark(InventoryItem::Budget(id));
                }
            }
            InventoryEvent::PriorityClass(change) => {
                let mut states = states(change.apply(&mut self.priority_classes));
                dirty.mark(Update::PriorityClasses);
                if states.any(|it| it.bad.is_some() || it.preemption != Default::default()) {
                    dirty.mark(Mark::Workloads(None));
                }
            }
        }
    }

    fn observe_quota(&mut self, change: Change<Named, Vec<Headroom>>, dirty: &mut Dirty) {
        let ((namespace, name), headroom) = change.outcome();
        let quotas = self.quotas.entry(namespace.clone()).or_default();
        let before = quotas.set(name, headroom.clone());
        if quotas.is_empty() {
            self.quotas.remove(&namespace);
        }

        if before.unwrap_or_default() != headroom.unwrap_or_default() {
            dirty.mark(InventoryItem::Quotas(namespace));
        }
    }

    /// `last_signed` says when the newest object that names a submitter was created there.
    pub(crate) fn observe_namespace(
        &mut self,
        change: Change<Namespace, NamespaceDigest>,
        last_signed: impl FnOnce(&Namespace) -> Option<Time>,
        dirty: &mut Dirty,
    ) {
        let (name, digest) = change.outcome();
        match digest.as_ref().filter(|it| has_opted_in(&it.labels)) {
            None => drop(self.stamped_since.remove(&name)),
            Some(_) if self.is_managed(&name) => {}
            Some(digest) => {
                // Times are in whole seconds, but all that was seen while it was not managed came before.
                let seen = self.namespaces.get(&name).and_then(|_| last_signed(&name));
                let since = digest
                    .opted_in
                    .max(seen.map(|at| at + Duration::from_millis(1)));
                self.stamped_since
                    .insert(name.clone(), since.unwrap_or_default());
            }
        }
        let after = digest.map(|it| it.labels);
        let before = self.namespaces.set(name.clone(), after.clone());
        if before == after {
            return;
        }
        let differs = |key: &&str| {
            before.as_ref().and_then(|it| it.get(*key))
                != after.as_ref().and_then(|it| it.get(*key))
        };
        if self.namespace_keys.iter().any(differs) {
            dirty.mark(Mark::Workloads(Some(name.clone())));
            dirty.mark(Update::Namespace(name.clone()));
        }
        dirty.mark(InventoryItem::Namespace(name));
    }

    /// Brings the storage's totals up to date, and returns whether that may affect any node or pod.
    pub(crate) fn survey_storage(&mut self) -> bool {
        std::mem::take(&mut self.storage_needs_survey) && self.storage.survey()
    }

    /// Everything that a snapshot must tell of.
    pub(crate) fn items(&self) -> impl Iterator<Item = InventoryItem> {
        (self.nodes.keys().cloned().map(InventoryItem::Node))
            .chain(
                self.namespaces
                    .keys()
                    .cloned()
                    .map(InventoryItem::Namespace),
            )
            .chain(self.quotas.keys().cloned().map(InventoryItem::Quotas))
            .chain(self.queues.keys().cloned().map(InventoryItem::Queue))
            .chain(self.budgets.keys().cloned().map(InventoryItem::Budget))
    }

    pub fn node(&self, name: &NodeName) -> Option<&Node> {
        self.nodes.get(name)
    }

    pub(crate) fn node_names(&self) -> impl Iterator<Item = &NodeName> {
        self.nodes.keys()
    }

    pub(crate) fn is_slurm_node(&self, name: &NodeName) -> bool {
        self.node(name)
            .is_some_and(|node| node.backend == Backend::Slurm)
    }

    /// The pool of a Kubernetes node.
    pub fn pool_of(&self, node: &Node) -> &PoolName {
        self.pools.of_node(&node.labels)
    }

    /// A namespace's labels.
    pub fn namespace(&self, name: &Namespace) -> Option<&Labels> {
        self.namespaces.get(name)
    }

    /// Whether a namespace has opted in, so that the webhook sees it.
    pub fn is_managed(&self, namespace: &Namespace) -> bool {
        self.namespace(namespace).is_some_and(has_opted_in)
    }

    /// The queue that a namespace's label names, for its work that names none.
    pub fn namespace_queue(&self, namespace: &Namespace) -> Option<QueueName> {
        let label = self.namespaces.get(namespace)?.get(keys::QUEUE)?;
        (!label.is_empty()).then(|| label.as_str().into())
    }

    /// Who submitted a workload, or nothing if that cannot be believed.
    /// Where no webhook runs, or before one did, anybody could have written the mark.
    pub(crate) fn submitter(&self, namespace: &Namespace, asks: &Asks) -> String {
        match (&asks.submitter, self.stamped_since.get(namespace)) {
            // Only the objects of a trial have no creation time.
            (Some((name, at)), Some(since)) if at >= since || *at == Time::default() => {
                name.clone()
            }
            _ => String::new(),
        }
    }

    /// What is left under each key of each of a namespace's ResourceQuotas.
    pub(crate) fn headroom(&self, namespace: &Namespace) -> impl Iterator<Item = &Headroom> {
        let quotas = self.quotas.get(namespace).into_iter();
        quotas.flat_map(|quotas| quotas.values()).flatten()
    }

    pub(crate) fn has_quota(&self, namespace: &Namespace) -> bool {
        self.quotas.contains_key(namespace)
    }

    pub(crate) fn storage(&self) -> &Storage {
        &self.storage
    }

    pub(crate) fn queue(&self, name: &QueueName) -> Option<&QueueDigest> {
        self.queues.get(name).map(Box::as_ref)
    }

    pub(crate) fn budget(&self, id: &Named) -> Option<&Budget> {
        self.budgets.get(id)
    }

    pub fn priority_class(&self, name: &str) -> Option<&Arc<Asks>> {
        self.priority_classes.get(name)
    }
}

/// The states of an object before and after a change, as far as it existed.
fn states<I, T>(changed: Option<(I, [Option<T>; 2])>) -> impl Iterator<Item = T> {
    changed.into_iter().flat_map(|(_, states)| states).flatten()
}
