//! What volume and device claims add to a pod's shape, in terms that the matcher already knows.
//!
//! The labels made up here have two slashes, so that no real object can carry them.

mod objects;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use objects::Source;
pub use objects::{
    AttachLimits, ClaimRef, DeviceClaim, DeviceSlice, Volume, VolumeClaim, VolumeClass,
};
use sluice_model::{
    LabelSelector, Namespace, Node, NodeName, NodeSelector, NodeSelectorTerm, PodAffinityTerm,
    PodShape, Reason, ReasonCode, Requirement, ResourceName, Resources,
};

use crate::selectors::all_of;

/// On every node, so that anti-affinity over it spans the cluster.
const ANY_NODE: &str = "sluice.dev/node/any";
const HAS_DEVICES: &str = "sluice.dev/node/devices";
const USES_CLAIM: &str = "sluice.dev/claim/";
/// What a node offers of a driver that limits only other nodes.
const UNLIMITED: u64 = 1 << 20;

/// A cluster's claims, and all that they may resolve to. Call [`Storage::survey`] after changing
/// `attach_limits`, `slices` or a local volume.
#[derive(Debug, Default)]
pub struct Storage {
    pub claims: HashMap<(Namespace, String), VolumeClaim>,
    pub volumes: BTreeMap<String, Volume>,
    pub classes: BTreeMap<String, VolumeClass>,
    pub attach_limits: HashMap<NodeName, AttachLimits>,
    /// Whether the API server has the two kinds below.
    pub serves_devices: bool,
    pub device_claims: HashMap<(Namespace, String), DeviceClaim>,
    pub slices: HashMap<String, DeviceSlice>,
    limited_drivers: BTreeSet<String>,
    /// How many local volumes are free, by host and class.
    local_volumes: BTreeMap<String, Resources>,
    device_nodes: HashSet<NodeName>,
    networked_devices: bool,
}

/// A pod whose claims are being resolved.
struct Claimant<'a> {
    namespace: &'a Namespace,
    /// Whether the default scheduler binds it, and so can bind its claims.
    gated: bool,
    shape: &'a mut PodShape,
}

/// Completes "claim X …".
type Problem = &'static str;

const NEEDS_GATE: Problem = "must be bound by the default scheduler; \
    create the pod in a namespace labelled sluice.dev/managed=true, where Sluice arranges that";

fn attachments(driver: &str) -> ResourceName {
    format!("attachable-volumes-csi-{driver}").into()
}

fn one_local_volume(class: &str) -> Resources {
    Resources::from_iter([(format!("local-volumes-{class}"), 1)])
}

impl Storage {
    /// Returns whether something changed that may affect any node or pod.
    pub fn survey(&mut self) -> bool {
        let nodes = self.slices.values().map(|slice| &slice.node);
        self.networked_devices = nodes.clone().any(Option::is_none);
        self.device_nodes = nodes.flatten().cloned().collect();
        let limits = self.attach_limits.values().flat_map(|limits| &limits.0);
        let drivers: BTreeSet<_> = limits.map(|(driver, _)| driver).collect();
        let drivers = drivers.into_iter().cloned().collect();
        let mut local = BTreeMap::<String, Resources>::new();
        for volume in self
            .volumes
            .values()
            .filter(|it| it.available && it.claim.is_none())
        {
            if let Some(host) = volume.host() {
                local
                    .entry(host.into())
                    .or_default()
                    .add(&one_local_volume(&volume.class));
            }
        }
        let local_changed = std::mem::replace(&mut self.local_volumes, local) != self.local_volumes;
        std::mem::replace(&mut self.limited_drivers, drivers) != self.limited_drivers
            || local_changed
    }

    /// Gives a node the labels and resources that [`Storage::resolve`] refers to.
    pub fn equip(&self, node: &mut Node) {
        node.labels.insert(ANY_NODE.into(), String::new());
        if self.device_nodes.contains(&node.name) {
            node.labels.insert(HAS_DEVICES.into(), String::new());
        }
        let host = node.labels.get("kubernetes.io/hostname");
        if let Some(free) = host.and_then(|host| self.local_volumes.get(host)) {
            node.allocatable.add(free);
        }
        for driver in &self.limited_drivers {
            node.allocatable.set(attachments(driver), UNLIMITED);
        }
        let limits = self.attach_limits.get(&node.name);
        for (driver, limit) in limits.into_iter().flat_map(|limits| &limits.0) {
            node.allocatable.set(attachments(driver), *limit);
        }
    }

    /// Adds what the claims demand to `shape`, and returns why the pod cannot start yet, if it cannot.
    pub fn resolve(
        &self,
        namespace: &Namespace,
        claims: &[ClaimRef],
        gated: bool,
        shape: &mut PodShape,
    ) -> Option<Reason> {
        let mut pod = Claimant {
            namespace,
            gated,
            shape,
        };
        let mut first = None;
        for claim in claims {
            let (kind, name, outcome) = match &claim.0 {
                Source::Volume(name) => (
                    "PersistentVolumeClaim",
                    Some(name),
                    self.shared_volume(name, &mut pod),
                ),
                Source::Ephemeral(name, asked) => (
                    "PersistentVolumeClaim",
                    name.as_ref(),
                    self.own_volume(name.as_deref(), asked, &mut pod),
                ),
                Source::Device(name) => (
                    "ResourceClaim",
                    Some(name),
                    self.device(Some(name), true, &mut pod),
                ),
                Source::OwnDevice(name) => (
                    "ResourceClaim",
                    name.as_ref(),
                    self.device(name.as_deref(), false, &mut pod),
                ),
            };
            // A template's own claims cannot become ready until its pods exist.
            let awaits_pod = matches!(claim.0, Source::Ephemeral(None, _));
            if let (Err(problem), false) = (outcome, awaits_pod) {
                let name = name.map_or("of the pod", String::as_str);
                let message = format!("{kind} {name} {problem}");
                first.get_or_insert(Reason::new(ReasonCode::ClaimNotReady, message));
            }
        }
        first
    }

    fn shared_volume(&self, name: &str, pod: &mut Claimant) -> Result<(), Problem> {
        let claim = self.claims.get(&(pod.namespace.clone(), name.into()));
        let claim = claim.ok_or("does not exist")?;
        if claim.modes.iter().any(|mode| mode == "ReadWriteOncePod") {
            let label = format!("{USES_CLAIM}{name}");
            pod.shape.anti_affinity.push(PodAffinityTerm {
                selector: Some(LabelSelector(vec![Requirement::equals(&label, "")])),
                namespaces: vec![pod.namespace.clone()],
                namespace_selector: None,
                topology_key: ANY_NODE.into(),
            });
            pod.shape.labels.insert(label, String::new());
        }
        self.volume(name, claim, pod)
    }

    fn own_volume(
        &self,
        name: Option<&str>,
        asked: &VolumeClaim,
        pod: &mut Claimant,
    ) -> Result<(), Problem> {
        let name = name.unwrap_or_default();
        let made = self.claims.get(&(pod.namespace.clone(), name.into()));
        self.volume(name, made.unwrap_or(asked), pod)
    }

    fn volume(&self, name: &str, claim: &VolumeClaim, pod: &mut Claimant) -> Result<(), Problem> {
        match &claim.volume {
            Some(volume) if claim.bound => {
                let volume = self.volumes.get(volume).ok_or("has lost its volume")?;
                let reach = volume.affinity.iter().cloned().chain(volume.zones());
                reach.for_each(|nodes| narrow(pod.shape, nodes));
                self.attach(volume.driver.as_ref(), pod.shape);
            }
            Some(_) => return Err("is not bound yet"),
            None => self.unbound_volume(name, claim, pod)?,
        }
        if claim.deleted {
            return Err("is being deleted");
        }
        Ok(())
    }

    fn unbound_volume(
        &self,
        name: &str,
        claim: &VolumeClaim,
        pod: &mut Claimant,
    ) -> Result<(), Problem> {
        let class = match &claim.class {
            Some(class) => self.classes.get_key_value(class),
            None => self.classes.iter().find(|(_, class)| class.is_default),
        };
        let (class_name, class) = class.ok_or("is not bound yet")?;
        self.attach(class.provisioner.as_ref(), pod.shape);
        if !class.waits_for_pod {
            return Err("is not bound yet");
        }
        let reach = match &claim.selected_node {
            Some(node) => Some(NodeSelector(vec![NodeSelectorTerm {
                name: vec![Requirement::equals("metadata.name", node)],
                ..NodeSelectorTerm::default()
            }])),
            None if class.provisioner.is_some() && class.allowed.is_none() => None,
            None => {
                let existing = self.candidates((pod.namespace, name), claim, class_name);
                let is_counted =
                    |volume: &&Volume| volume.host().is_some() && volume.claim.is_none();
                if class.provisioner.is_none()
                    && !existing.is_empty()
                    && existing.iter().all(is_counted)
                {
                    pod.shape.request.add(&one_local_volume(class_name));
                }
                let provisioned = class.provisioner.iter().map(|_| &class.allowed);
                any_of(existing.iter().map(|v| &v.affinity).chain(provisioned))
            }
        };
        match reach {
            Some(nodes) if nodes.0.is_empty() => return Err("matches no available volume"),
            Some(nodes) => narrow(pod.shape, nodes),
            None => {}
        }
        if pod.gated { Ok(()) } else { Err(NEEDS_GATE) }
    }

    /// The volume set aside for an unbound claim, or else those that could be given to it.
    fn candidates(
        &self,
        key: (&Namespace, &str),
        claim: &VolumeClaim,
        class: &str,
    ) -> Vec<&Volume> {
        let is_ours = |(namespace, name): &(Namespace, String)| (namespace, name.as_str()) == key;
        let volumes = self.volumes.values();
        let mut set_aside = volumes.clone();
        if let Some(volume) = set_aside.find(|volume| volume.claim.as_ref().is_some_and(is_ours)) {
            return vec![volume];
        }
        let free = volumes.filter(|v| v.available && v.claim.is_none() && v.class == class);
        free.filter(|volume| claim.accepts(volume)).collect()
    }

    fn attach(&self, driver: Option<&String>, shape: &mut PodShape) {
        if let Some(driver) = driver.filter(|driver| self.limited_drivers.contains(*driver)) {
            let resource = attachments(driver);
            let count = shape.request.get(resource.as_str()).saturating_add(1);
            shape.request.set(resource, count);
        }
    }

    fn device(&self, name: Option<&str>, shared: bool, pod: &mut Claimant) -> Result<(), Problem> {
        if self.serves_devices {
            let key = name.map(|name| (pod.namespace.clone(), name.into()));
            match key.and_then(|key| self.device_claims.get(&key)) {
                None if shared => return Err("does not exist"),
                Some(claim) if claim.deleted => return Err("is being deleted"),
                Some(claim) if claim.allocated => {
                    (claim.nodes.iter()).for_each(|nodes| narrow(pod.shape, nodes.clone()));
                }
                _ if self.networked_devices => {}
                _ => {
                    let equipped = all_of([Requirement::equals(HAS_DEVICES, "")]);
                    narrow(pod.shape, NodeSelector(vec![equipped]));
                }
            }
        }
        if pod.gated { Ok(()) } else { Err(NEEDS_GATE) }
    }
}

fn narrow(shape: &mut PodShape, nodes: NodeSelector) {
    if !shape.volume_affinity.contains(&nodes) {
        shape.volume_affinity.push(nodes);
    }
}

/// The union of sets of nodes, where an absent set is every node.
fn any_of<'a>(sets: impl Iterator<Item = &'a Option<NodeSelector>>) -> Option<NodeSelector> {
    let (mut terms, mut seen) = (Vec::new(), HashSet::new());
    for set in sets {
        let fresh = set.as_ref()?.0.iter().filter(|term| seen.insert(*term));
        terms.extend(fresh.cloned());
    }
    Some(NodeSelector(terms))
}

#[cfg(test)]
mod tests;
