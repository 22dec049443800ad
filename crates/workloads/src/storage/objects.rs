//! The parts of claims, volumes and their similarity keys that bear on placement.

use k8s_openapi::api::{
    core::v1::{
        PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimSpec, PodSpec, PodStatus,
    },
    resource::v1::{ResourceClaim, ResourceSlice},
    storage::v1::{CSINode, StorageClass},
};
use sluice_model::{
    LabelSelector, Labels, Namespace, NodeName, NodeSelector, Operator, Requirement,
};

use crate::{
    quantity::{Amounts, ResourceList},
    selectors::{all_of, label_selector, node_selector},
};

const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";
const CLASS_ANNOTATION: &str = "volume.beta.kubernetes.io/storage-class";
/// Each label that places a volume, and the name under which nodes now carry it.
const ZONE_LABELS: [(&str, &str); 4] = [
    ("topology.kubernetes.io/zone", "topology.kubernetes.io/zone"),
    (
        "topology.kubernetes.io/region",
        "topology.kubernetes.io/region",
    ),
    (
        "failure-domain.beta.kubernetes.io/zone",
        "topology.kubernetes.io/zone",
    ),
    (
        "failure-domain.beta.kubernetes.io/region",
        "topology.kubernetes.io/region",
    ),
];

fn annotation<'a>(annotations: &'a Option<Labels>, key: &str) -> Option<&'a String> {
    annotations.as_ref()?.get(key)
}

fn size(list: Option<&ResourceList>) -> u128 {
    Amounts::of(list).0.get("storage").copied().unwrap_or(0)
}

/// One of the claims that a pod names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClaimRef(pub(super) Source);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Volume(String),
    /// Made for this pod alone. A template has no name for it yet.
    Ephemeral(Option<String>, Box<VolumeClaim>),
    Device(String),
    /// Made for this pod alone, and named once it has been.
    OwnDevice(Option<String>),
}

impl ClaimRef {
    /// Every claim of a pod, or without its name, of a template.
    pub fn all(pod: Option<&str>, spec: &PodSpec, status: Option<&PodStatus>) -> Vec<Self> {
        let volumes = spec.volumes.iter().flatten().filter_map(|volume| {
            if let Some(named) = &volume.persistent_volume_claim {
                return Some(Source::Volume(named.claim_name.clone()));
            }
            let template = volume.ephemeral.as_ref()?.volume_claim_template.as_ref()?;
            let name = pod.map(|pod| format!("{pod}-{}", volume.name));
            Some(Source::Ephemeral(
                name,
                VolumeClaim::asking(&template.spec).into(),
            ))
        });
        let devices = spec.resource_claims.iter().flatten().map(|claim| {
            let made = status.and_then(|status| status.resource_claim_statuses.as_ref());
            let made = made.into_iter().flatten().find(|m| m.name == claim.name);
            match &claim.resource_claim_name {
                Some(name) => Source::Device(name.clone()),
                None => Source::OwnDevice(made.and_then(|made| made.resource_claim_name.clone())),
            }
        });
        volumes.chain(devices).map(Self).collect()
    }

    /// The claim that the next pod from the same template will have in its place.
    #[must_use]
    pub fn for_successor(&self) -> Self {
        Self(match self.0.clone() {
            Source::Ephemeral(_, claim) => Source::Ephemeral(None, claim),
            Source::OwnDevice(_) => Source::OwnDevice(None),
            shared => shared,
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VolumeClaim {
    pub(super) volume: Option<String>,
    pub(super) bound: bool,
    pub(super) deleted: bool,
    /// Absent for the default class, and empty for none.
    pub(super) class: Option<String>,
    /// Where the default scheduler has already asked for it to be provisioned.
    pub(super) selected_node: Option<String>,
    pub(super) modes: Vec<String>,
    block: bool,
    size: u128,
    selector: LabelSelector,
}

impl VolumeClaim {
    pub fn of(claim: &PersistentVolumeClaim) -> Self {
        let asked = claim.spec.as_ref().map(Self::asking).unwrap_or_default();
        let annotation = |key| annotation(&claim.metadata.annotations, key).cloned();
        Self {
            bound: annotation("pv.kubernetes.io/bind-completed").is_some(),
            deleted: claim.metadata.deletion_timestamp.is_some(),
            class: annotation(CLASS_ANNOTATION).or(asked.class),
            selected_node: annotation("volume.kubernetes.io/selected-node"),
            ..asked
        }
    }

    fn asking(spec: &PersistentVolumeClaimSpec) -> Self {
        Self {
            volume: spec.volume_name.clone().filter(|name| !name.is_empty()),
            class: spec.storage_class_name.clone(),
            modes: spec.access_modes.clone().unwrap_or_default(),
            block: spec.volume_mode.as_deref() == Some("Block"),
            size: size(spec.resources.as_ref().and_then(|r| r.requests.as_ref())),
            selector: spec
                .selector
                .as_ref()
                .map(label_selector)
                .unwrap_or_default(),
            ..Self::default()
        }
    }

    pub(super) fn accepts(&self, volume: &Volume) -> bool {
        volume.size >= self.size
            && volume.block == self.block
            && self.modes.iter().all(|mode| volume.modes.contains(mode))
            && self.selector.matches(&volume.labels)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    pub(super) affinity: Option<NodeSelector>,
    pub(super) driver: Option<String>,
    pub(super) class: String,
    pub(super) available: bool,
    pub(super) claim: Option<(Namespace, String)>,
    labels: Labels,
    modes: Vec<String>,
    block: bool,
    size: u128,
}

impl Volume {
    pub fn of(volume: &PersistentVolume) -> Self {
        let (meta, spec) = (&volume.metadata, volume.spec.clone().unwrap_or_default());
        let phase = volume.status.as_ref().and_then(|s| s.phase.as_deref());
        let class = annotation(&meta.annotations, CLASS_ANNOTATION).cloned();
        let affinity = spec.node_affinity.and_then(|affinity| affinity.required);
        Self {
            affinity: affinity.as_ref().map(node_selector),
            driver: spec.csi.map(|csi| csi.driver),
            class: class.or(spec.storage_class_name).unwrap_or_default(),
            available: phase == Some("Available") && meta.deletion_timestamp.is_none(),
            claim: (spec.claim_ref).and_then(|claim| Some((claim.namespace?.into(), claim.name?))),
            labels: meta.labels.clone().unwrap_or_default(),
            modes: spec.access_modes.unwrap_or_default(),
            block: spec.volume_mode.as_deref() == Some("Block"),
            size: size(spec.capacity.as_ref()),
        }
    }

    /// The only namespace whose pods it matters to, if there is just one.
    pub fn claimed_in(&self) -> Option<&Namespace> {
        self.claim.as_ref().map(|(namespace, _)| namespace)
    }

    /// The one host that can use it, if it is a local volume.
    pub fn host(&self) -> Option<&str> {
        let [term] = &self.affinity.as_ref()?.0[..] else {
            return None;
        };
        let is_host = |test: &&Requirement| {
            test.key == "kubernetes.io/hostname" && test.operator == Operator::In
        };
        match &term.labels.0.iter().find(is_host)?.values[..] {
            [host] => Some(host),
            _ => None,
        }
    }

    /// What its zone and region labels demand. As in kube-scheduler, a node with no such label passes.
    pub(super) fn zones(&self) -> impl Iterator<Item = NodeSelector> {
        let test = |key: &str, operator, values| Requirement {
            key: key.into(),
            operator,
            values,
        };
        let absent = move |key| test(key, Operator::DoesNotExist, Vec::new());
        ZONE_LABELS.iter().filter_map(move |&(key, current)| {
            let zones: Vec<_> = self.labels.get(key)?.split("__").map(Into::into).collect();
            let within = |key| test(key, Operator::In, zones.clone());
            let unzoned = all_of(ZONE_LABELS.map(|(key, _)| absent(key)));
            let renamed = (key != current).then(|| all_of([absent(key), within(current)]));
            let terms = [all_of([within(key)]), unzoned].into_iter().chain(renamed);
            Some(NodeSelector(terms.collect()))
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumeClass {
    pub(super) waits_for_pod: bool,
    pub(super) is_default: bool,
    pub(super) provisioner: Option<String>,
    pub(super) allowed: Option<NodeSelector>,
}

impl VolumeClass {
    pub fn of(class: &StorageClass) -> Self {
        let terms = class.allowed_topologies.iter().flatten().map(|term| {
            let tests = term.match_label_expressions.iter().flatten();
            all_of(tests.map(|test| Requirement {
                key: test.key.clone(),
                operator: Operator::In,
                values: test.values.clone(),
            }))
        });
        let default = "storageclass.kubernetes.io/is-default-class";
        let default = annotation(&class.metadata.annotations, default);
        Self {
            waits_for_pod: class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"),
            is_default: default.is_some_and(|value| value == "true"),
            provisioner: Some(class.provisioner.clone()).filter(|name| name != NO_PROVISIONER),
            allowed: Some(NodeSelector(terms.collect())).filter(|terms| !terms.0.is_empty()),
        }
    }
}

/// How many volumes of each CSI driver one node can attach.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AttachLimits(pub(super) Vec<(String, u64)>);

impl AttachLimits {
    pub fn of(node: &CSINode) -> Self {
        let limits = node.spec.drivers.iter().filter_map(|driver| {
            let count = driver.allocatable.as_ref()?.count?;
            Some((driver.name.clone(), u64::try_from(count).ok()?))
        });
        Self(limits.collect())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceClaim {
    pub(super) deleted: bool,
    pub(super) allocated: bool,
    pub(super) nodes: Option<NodeSelector>,
}

impl DeviceClaim {
    pub fn of(claim: &ResourceClaim) -> Self {
        let allocation = claim.status.as_ref().and_then(|s| s.allocation.as_ref());
        let nodes = allocation.and_then(|allocation| allocation.node_selector.as_ref());
        Self {
            deleted: claim.metadata.deletion_timestamp.is_some(),
            allocated: allocation.is_some(),
            nodes: nodes.map(node_selector),
        }
    }
}

/// Where the devices of one ResourceSlice are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceSlice {
    /// Absent if several nodes can reach them.
    pub node: Option<NodeName>,
}

impl DeviceSlice {
    pub fn of(slice: &ResourceSlice) -> Self {
        let node = slice.spec.node_name.as_deref().filter(|n| !n.is_empty());
        Self {
            node: node.map(Into::into),
        }
    }
}
