//! Nodes, namespaces, quotas and storage: what workloads are placed on, and limited by.

use std::sync::Arc;

use sluice_model::{Headroom, InventoryChange, Namespace, Node, NodeName, PodUid, UnmanagedPod};
use sluice_workloads::{
    AttachLimits, DeviceClaim, DeviceSlice, Volume, VolumeClaim, VolumeClass, godel, keys,
};

use super::{Change, Index, Named, change::Table};
use crate::digest::NamespaceDigest;

impl Index {
    pub(super) fn observe_node(&mut self, change: Change<NodeName, Node>) {
        if let Some((name, _)) = change.apply(&mut self.nodes) {
            self.arrivals.suspect(name.clone());
            self.touch_node(name);
        }
    }

    pub(super) fn observe_namespace(&mut self, change: Change<Namespace, NamespaceDigest>) {
        let (name, digest) = change.outcome();
        self.follow_opt_in(&name, digest.as_ref());
        let change = match digest {
            Some(digest) => Change::Put(name, digest.labels),
            None => Change::Vanished(name),
        };
        let Some((name, states)) = change.apply(&mut self.namespaces) else {
            return;
        };
        let [before, after] = states.map(|labels| {
            let mut labels = labels.unwrap_or_default();
            [
                keys::QUEUE,
                keys::MANAGED,
                sluice_workloads::pod_group::kuscia::ROLE,
            ]
            .map(|key| labels.remove(key))
        });
        if before != after {
            let inside = self.workloads.keys().filter(|key| key.namespace == name);
            self.touch_all(inside.cloned().collect());
            self.track_pod_groups_in(&name);
        }
        if let Some(outbox) = &mut self.outbox {
            outbox.namespaces.insert(name);
        }
    }

    pub(super) fn observe_quota(&mut self, change: Change<Named, Vec<Headroom>>) {
        let ((namespace, name), headroom) = change.outcome();
        let quotas = self.quotas.entry(namespace.clone()).or_default();
        let before = quotas.set(name, headroom.clone());
        if quotas.is_empty() {
            self.quotas.remove(&namespace);
        }
        if let Some(outbox) = &mut self.outbox
            && before.unwrap_or_default() != headroom.unwrap_or_default()
        {
            outbox.quotas.insert(namespace);
        }
    }

    /// What is left under each key of each of a namespace's ResourceQuotas.
    pub(super) fn headroom(&self, namespace: &Namespace) -> impl Iterator<Item = &Headroom> {
        let quotas = self.quotas.get(namespace).into_iter();
        quotas.flat_map(|quotas| quotas.values()).flatten()
    }

    pub(super) fn observe_claim(&mut self, change: Change<Named, VolumeClaim>) {
        if let Some(((namespace, _), _)) = change.apply(&mut self.storage.claims) {
            self.touch_claimants(Some(&namespace));
        }
    }

    pub(super) fn observe_volume(&mut self, change: Change<String, Volume>) {
        if let Some((_, states)) = change.apply(&mut self.storage.volumes) {
            for volume in states.iter().flatten() {
                self.storage_needs_survey |= volume.host().is_some();
                self.touch_claimants(volume.claimed_in());
            }
        }
    }

    pub(super) fn observe_class(&mut self, change: Change<String, VolumeClass>) {
        if change.apply(&mut self.storage.classes).is_some() {
            self.touch_claimants(None);
        }
    }

    pub(super) fn observe_attach_limits(&mut self, change: Change<NodeName, AttachLimits>) {
        if let Some((node, _)) = change.apply(&mut self.storage.attach_limits) {
            self.storage_needs_survey = true;
            self.touch_node(node);
        }
    }

    pub(super) fn observe_device_claim(&mut self, change: Change<Named, DeviceClaim>) {
        if let Some(((namespace, _), _)) = change.apply(&mut self.storage.device_claims) {
            self.touch_claimants(Some(&namespace));
        }
    }

    pub(super) fn observe_device_slice(&mut self, change: Change<String, DeviceSlice>) {
        let Some((_, states)) = change.apply(&mut self.storage.slices) else {
            return;
        };
        self.storage_needs_survey = true;
        for slice in states.into_iter().flatten() {
            match slice.node {
                Some(node) => self.touch_node(node),
                None => self.touch_claimants(None),
            }
        }
    }

    pub(super) fn touch_node(&mut self, node: NodeName) {
        if let Some(outbox) = &mut self.outbox {
            outbox.nodes.insert(node);
        }
    }

    /// Those of one namespace, or of all. Each enlists again when it is next described.
    fn touch_claimants(&mut self, namespace: Option<&Namespace>) {
        let keys = match namespace {
            Some(namespace) => Vec::from_iter(self.claimants.remove(namespace).unwrap_or_default()),
            None => self.claimants.drain().flat_map(|(_, keys)| keys).collect(),
        };
        self.touch_all(keys);
    }

    pub(super) fn survey_storage(&mut self) {
        if !(std::mem::take(&mut self.storage_needs_survey) && self.storage.survey()) {
            return;
        }
        let mut affected = Vec::new();
        for (uid, pod) in &mut self.pods {
            if pod.resolved.take().is_some() {
                affected.push((uid.clone(), pod.home.clone()));
            }
        }
        for (uid, home) in affected {
            match home {
                Some(key) => self.touch(&key),
                None => self.touch_unmanaged_pod(uid),
            }
        }
        self.touch_claimants(None);
        if let Some(outbox) = &mut self.outbox {
            let managed = self.godel.managed_nodes.keys();
            (outbox.nodes).extend(self.nodes.keys().chain(managed).cloned());
        }
    }

    pub(super) fn describe_node(&self, name: NodeName) -> InventoryChange {
        let Some(mut node) = godel::machine(
            self.nodes.get(&name),
            self.godel.managed_nodes.get(&name),
            self.godel.resources.get(&name),
        ) else {
            return InventoryChange::RemoveNode(name);
        };
        if node.backend == sluice_model::Backend::Kubernetes {
            node.pool = self.pools.of_node(&node.labels).clone();
        }
        self.storage.equip(&mut node);
        InventoryChange::PutNode(Arc::new(node))
    }

    pub(super) fn describe_namespace(&self, name: Namespace) -> InventoryChange {
        match self.namespaces.get(&name) {
            Some(labels) => InventoryChange::PutNamespace(name, labels.clone()),
            None => InventoryChange::RemoveNamespace(name),
        }
    }

    pub(super) fn describe_unmanaged_pod(&mut self, uid: PodUid) -> InventoryChange {
        let unmanaged_pod = self.pods.get_mut(&uid).and_then(|pod| {
            let node = pod.resides_on()?.clone();
            pod.resolve(&self.storage);
            Some(UnmanagedPod {
                queue: None,
                uid: uid.clone(),
                namespace: pod.digest.namespace.clone(),
                node,
                shape: pod.shape().pod.clone(),
                terminating: pod.digest.deleting,
                numa_nodes: (pod.digest.godel.as_ref())
                    .map_or_else(Default::default, |it| it.numa_nodes),
                placeholder: false,
            })
        });
        let unmanaged_pod = unmanaged_pod.or_else(|| self.arrivals.hold(&uid).cloned());
        unmanaged_pod.or_else(|| self.describe_place(&uid)).map_or(
            InventoryChange::RemoveUnmanagedPod(uid),
            InventoryChange::PutUnmanagedPod,
        )
    }
}
