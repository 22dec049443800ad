//! Making digests of objects as they arrive.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    api::{
        apps::v1::DaemonSet,
        core::v1::{Node, Pod, PodSpec, PodStatus, PodTemplateSpec},
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::Deserialize;
use sluice_model::{
    Ending, Fingerprint, Interner, Labels, Namespace, PodRef, PodShape, Reason, ReasonCode,
};
use sluice_workloads::{
    self as workloads, Arrival, Asks, ClaimRef, DEFAULT_GRACE_SECONDS, ManagedPods, ObjectKind,
    Suspendable, created_at, field,
    keys::{self, SuspendMark},
    limits, text,
};

use super::{
    job::{JobDigest, PodSetDigest, Template},
    owner::{DaemonSetDigest, Owner, OwnerDigest, OwnerId, OwnerKind},
    pod::{Blueprint, NO_LABELS, PodDigest, Size},
    submitted::Submitted,
};
use crate::{
    details::{Detail, JobReader, PodReader},
    objects::Object,
    settings::Settings,
};

fn seconds(seconds: i64) -> Duration {
    Duration::from_secs(u64::try_from(seconds).unwrap_or(0))
}

/// What a pod runs. No `env` value is part of it.
fn program(spec: &PodSpec) -> Fingerprint {
    let words = spec.containers.iter().flat_map(|container| {
        let command = container.command.iter().chain(&container.args).flatten();
        container.image.iter().chain(command)
    });
    sluice_learner::program(words.map(String::as_str))
}

/// What the adapters add to the reading of objects.
#[derive(Debug, Default)]
pub(crate) struct Readers {
    pub(crate) suspendable: Vec<&'static dyn Suspendable>,
    /// Kinds whose keys pass down to their pods.
    pub(crate) owners: Vec<ObjectKind>,
    pub(crate) pods: Vec<PodReader>,
    pub(crate) jobs: Vec<JobReader>,
}

/// Makes digests, and knows which work is Sluice's. Each watch has its own.
#[derive(Clone, Debug)]
pub struct Digester {
    managed: ManagedPods,
    has_slurm: bool,
    readers: Arc<Readers>,
    shapes: Interner<PodShape>,
    labels: Interner<Labels>,
    details: Interner<Vec<Detail>>,
    asks: Interner<Asks>,
    /// That of the last pod, which the next is likely to share.
    namespace: Namespace,
}

impl Digester {
    pub(crate) fn new(settings: &Settings, readers: Readers) -> Self {
        Self {
            managed: settings.managed.clone(),
            has_slurm: settings.has_slurm,
            readers: readers.into(),
            shapes: Interner::default(),
            labels: Interner::default(),
            details: Interner::default(),
            asks: Interner::default(),
            namespace: Namespace::default(),
        }
    }

    pub fn managed(&self) -> &ManagedPods {
        &self.managed
    }

    pub(crate) fn node(&self, node: &Node) -> sluice_model::Node {
        let mut node = workloads::node(node);
        workloads::as_partition(&mut node, self.has_slurm);
        node
    }

    fn owner_of(&self, meta: &ObjectMeta) -> Option<Owner> {
        let mut owners = meta.owner_references.iter().flatten();
        let owner = owners.find(|owner| owner.controller == Some(true))?;
        let named = (owner.api_version.as_str(), owner.kind.as_str());
        let is_named = |kind: ObjectKind| (kind.api_version, kind.kind) == named;
        let kind = match named {
            _ if self
                .readers
                .suspendable
                .iter()
                .any(|it| is_named(it.kind())) =>
            {
                OwnerKind::Suspendable
            }
            _ if self.readers.owners.iter().copied().any(is_named) => OwnerKind::Watched,
            ("batch/v1", "CronJob") => OwnerKind::Watched,
            ("apps/v1", "ReplicaSet" | "Deployment" | "StatefulSet") => OwnerKind::Service,
            ("apps/v1", "DaemonSet") => OwnerKind::DaemonSet,
            ("v1", "ReplicationController") => OwnerKind::ReplicationController,
            _ => OwnerKind::Other,
        };
        let id = OwnerId {
            namespace: text(&meta.namespace),
            uid: workloads::plain_name(&owner.uid).into(),
        };
        Some(Owner { kind, id })
    }

    pub(crate) fn owner(&self, meta: &ObjectMeta) -> OwnerDigest {
        OwnerDigest {
            asks: Asks::of(meta),
            owner: self.owner_of(meta),
        }
    }

    fn blueprint(
        &self,
        meta: &ObjectMeta,
        spec: &PodSpec,
        status: Option<&PodStatus>,
    ) -> Blueprint {
        let name = status.and(meta.name.as_deref());
        let mut keyed = meta.labels.iter().chain(&meta.annotations);
        let may_go_to_slurm = status.is_none() || keyed.any(|it| it.contains_key(keys::POOL));
        let grace = spec.termination_grace_period_seconds;
        let mut shape = workloads::pod_shape(meta, spec, status);
        let excess = limits::excess(meta, spec);
        if excess.is_some() {
            shape = PodShape {
                request: shape.request,
                ..PodShape::default()
            };
        }
        Blueprint {
            excess: excess.map(|why| Reason::new(ReasonCode::Unsupported, why).into()),
            shape: shape.into(),
            claims: ClaimRef::all(name, spec, status),
            needs_kubelet: may_go_to_slurm
                && !workloads::slurm::unsupported_fields(spec).is_empty(),
            priority: spec.priority.unwrap_or(0),
            priority_class: spec.priority_class_name.as_deref().map(Into::into),
            never_preempts: spec.preemption_policy.as_deref() == Some("Never"),
            details: self
                .readers
                .pods
                .iter()
                .filter_map(|read| read(meta, spec, status))
                .collect(),
            grace: seconds(grace.unwrap_or(DEFAULT_GRACE_SECONDS)),
        }
    }

    /// The size of a template's pods, given one that admission has seen.
    pub fn size(&self, pod: Pod) -> Size {
        let spec = pod.spec.unwrap_or_default();
        Size {
            blueprint: self.blueprint(&pod.metadata, &spec, None),
            charge: workloads::pod_charge(&spec),
            refusal: None,
        }
    }

    /// `deleted` says that this is the last state of a pod that is gone.
    pub fn pod(
        &mut self,
        meta: &ObjectMeta,
        spec: &PodSpec,
        status: &PodStatus,
        deleted: bool,
    ) -> PodDigest {
        let mut blueprint = self.blueprint(meta, spec, Some(status));
        let (ours, owner) = (self.managed.includes(meta, spec), self.owner_of(meta));
        let shape = &mut blueprint.shape;
        shape.pod = self.shapes.share(&shape.pod);
        let labels = match ours {
            true => self.labels.share(&shape.pod.labels),
            false => NO_LABELS.clone(),
        };
        blueprint.details.share(&mut self.details);
        // A Job's pods have whatever its template says, which nobody vouches for.
        let may_be_submitted = ours
            && owner
                .iter()
                .all(|owner| owner.kind != OwnerKind::Suspendable);
        let gates = || spec.scheduling_gates.iter().flatten().map(|g| &g.name);
        let has_our_gate = gates().any(|gate| gate == keys::GATE);
        let ours_to_bind = self.managed.names_us(spec);
        let pin = workloads::pinned_to(meta).filter(|_| !has_our_gate);
        let node = spec.node_name.as_deref().filter(|node| !node.is_empty());
        let deleting = deleted || meta.deletion_timestamp.is_some();
        let is_daemon = owner.iter().any(|it| it.kind == OwnerKind::DaemonSet);
        let is_coming = !ours && node.is_none() && !deleting;
        let arrival = is_coming.then(|| Arrival::of(spec, status, is_daemon));

        if meta.namespace.as_deref() != Some(self.namespace.as_str()) {
            self.namespace = text(&meta.namespace);
        }
        PodDigest {
            id: PodRef {
                uid: text(&meta.uid),
                name: text(&meta.name),
            },
            namespace: self.namespace.clone(),
            created_at: created_at(meta),
            owner,
            asks: self.asks.share(&Asks::of(meta)),
            blueprint,
            program: program(spec),
            deadline: spec.active_deadline_seconds.map(seconds),
            ours,
            ours_to_bind,
            has_our_gate,
            other_gate: gates().find(|gate| *gate != keys::GATE).cloned(),
            pin: pin.map(Into::into),
            node: node.map(Into::into),
            arrival: arrival.flatten().map(Box::new),
            deleting,
            deletion_grace: (meta.deletion_grace_period_seconds)
                .map(|seconds| u32::try_from(seconds.max(0)).unwrap_or(u32::MAX)),
            is_excused: (meta.annotations.iter())
                .any(|it| it.get(keys::OUTCOME).is_some_and(|it| it == "succeeded")),

            slurm: workloads::slurm_progress(status).map(Box::new),

            labels,
            trace: ours.then(|| workloads::trace(meta)).flatten().map(Box::new),
            submitted: may_be_submitted
                .then(|| Submitted::pod(meta, status))
                .flatten(),
            failure: ours
                .then(|| workloads::last_failure(spec, status, deleting))
                .flatten(),
            finished: workloads::final_phase(status),
            ending: workloads::pod_ending(status, deleting),
        }
    }

    pub(crate) fn daemon_set(&self, set: &DaemonSet) -> DaemonSetDigest {
        let template = set.spec.as_ref().map(|spec| &spec.template);
        let mut meta = (template.and_then(|it| it.metadata.clone())).unwrap_or_default();
        meta.namespace.clone_from(&set.metadata.namespace);
        // Pods that are ours wait their turn in the queue.
        let spec = template.and_then(|it| it.spec.as_ref());
        let spec = spec
            .filter(|it| !self.managed.includes(&meta, it) && limits::excess(&meta, it).is_none());
        DaemonSetDigest {
            as_owner: self.owner(&set.metadata),
            shape: (spec.and_then(|_| workloads::daemon_shape(set))).map(Arc::new),
        }
    }

    /// `deleted` says that this is the last state of an object that is gone.
    pub fn job(&self, kind: &'static dyn Suspendable, job: &Object, deleted: bool) -> JobDigest {
        let Object {
            metadata: meta,
            data,
        } = job;
        let sets = kind.pod_sets(data);
        let read = |path| PodTemplateSpec::deserialize(field(data, path)).unwrap_or_default();
        let templates = Vec::from_iter(sets.iter().map(|set| read(&set.template)));
        let specs = || templates.iter().filter_map(|it| it.spec.as_ref());
        let metas = || templates.iter().filter_map(|it| it.metadata.as_ref());
        let mark = SuspendMark::read(meta);
        let names_us = specs().any(|spec| self.managed.names_us(spec));
        let ours = (mark.is_some() || names_us) && !self.managed.is_exempt(meta);
        let deleting = deleted || meta.deletion_timestamp.is_some();
        let ending = kind.ending(data).or(deleting.then_some(Ending::Deleted));
        let switch = field(data, kind.suspend_field()).as_bool();
        let deadline = kind
            .deadline_field()
            .and_then(|path| field(data, path).as_i64());
        JobDigest {
            kind,
            name: text(&meta.name),
            created_at: created_at(meta),
            generation: meta.generation.unwrap_or(0),
            as_owner: self.owner(meta),
            template_asks: metas().fold(Asks::none(), |all, it| all.or(&Asks::of_template(it))),
            program: specs().map(program).min(),
            cron_job: (meta.owner_references.iter().flatten())
                .find(|owner| owner.kind == "CronJob")
                .map(|owner| workloads::plain_name(&owner.name).into()),
            ours,
            labels: (meta.labels.as_ref())
                .filter(|_| ours && limits::excess(meta, &PodSpec::default()).is_none())
                .map(|labels| Arc::new(labels.clone())),
            trace: workloads::trace(meta).map(Box::new),
            submitted: Submitted::of(meta),
            mark,

            is_managed_elsewhere: kind.is_managed_elsewhere(meta, data),
            joins_a_group: metas().any(workloads::joins_a_group),
            details: self
                .readers
                .jobs
                .iter()
                .filter_map(|read| read(meta))
                .collect(),
            has_annotations: meta.annotations.is_some(),
            has_switch: switch.is_some(),
            names_us,
            suspended: switch == Some(true),
            has_run: kind.has_run(data),
            deadline: deadline.map(seconds),
            pod_sets: (sets.into_iter().zip(templates))
                .map(|(set, template)| PodSetDigest {
                    template: (ours && ending.is_none())
                        .then(|| Template::of(meta, template))
                        .flatten(),
                    wanted: set.wanted,
                    is_indexed: set.is_indexed,
                    selector: set.selector,
                })
                .collect(),
            ending,
        }
    }
}
