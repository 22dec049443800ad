//! The little that is kept of each pod, Job and owner. An update that leaves it equal costs nothing.

mod asks;
mod namespace;
mod owner;
mod submitted;

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use k8s_openapi::{
    api::{
        apps::v1::DaemonSet,
        batch::v1::Job,
        core::v1::{Node, Pod, PodSpec, PodStatus},
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use sluice_model::{
    Ending, Fingerprint, Interner, Labels, Namespace, NodeName, Phase, PodRef, PodShape,
    QuotaCharge, Reason, ReasonCode, RoleId, SlurmProgress, Time, Trace,
};
pub(crate) use sluice_workloads::text;
use sluice_workloads::{
    self as workloads, Arrival, ClaimRef, DEFAULT_GRACE_SECONDS, FailedExit, ManagedPods, Wanted,
    godel::{Marks, Treatment},
    job_set::Keeper,
    keys::{self, SuspendMark},
    limits,
    pod_group::Link,
};
use xxhash_rust::xxh3::xxh3_128;

pub(crate) use self::{
    asks::Asks,
    namespace::NamespaceDigest,
    owner::{Owner, OwnerDigest, OwnerId, OwnerKind},
    submitted::Submitted,
};
use crate::Config;

pub(crate) static NO_LABELS: LazyLock<Arc<Labels>> = LazyLock::new(Arc::default);

fn seconds(seconds: i64) -> Duration {
    Duration::from_secs(u64::try_from(seconds).unwrap_or(0))
}

pub(crate) fn created_at(meta: &ObjectMeta) -> Time {
    let stamp = meta.creation_timestamp.as_ref();
    Time(stamp.map_or(0, |stamp| stamp.0.as_millisecond()))
}

/// What a pod runs. No `env` value is part of it.
fn program(spec: &PodSpec) -> Fingerprint {
    let words = spec.containers.iter().flat_map(|container| {
        let command = container.command.iter().chain(&container.args).flatten();
        container.image.iter().chain(command)
    });
    sluice_learner::program(words.map(String::as_str))
}

/// A shape, and the role that it names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) id: RoleId,
    pub(crate) pod: Arc<PodShape>,
}

impl From<PodShape> for Shape {
    fn from(shape: PodShape) -> Self {
        Self {
            id: shape.role_id(),
            pod: Arc::new(shape),
        }
    }
}

/// What a pod asks for, whether it exists yet or not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Blueprint {
    /// Before claims are resolved.
    pub(crate) shape: Shape,
    pub(crate) claims: Vec<ClaimRef>,
    pub(crate) priority: i32,
    pub(crate) priority_class: Option<Arc<str>>,
    pub(crate) never_preempts: bool,
    pub(crate) treatment: Treatment,
    /// Slurm would refuse it. Known only for templates, and for pods that name a pool.
    pub(crate) needs_kubelet: bool,
    pub(crate) grace: Duration,
    /// It has more labels or rules than Sluice will match, so `shape` has only its request.
    pub(crate) excess: Option<Box<Reason>>,
}

impl Blueprint {
    fn of(meta: &ObjectMeta, spec: &PodSpec, status: Option<&PodStatus>) -> Self {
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
        Self {
            excess: excess.map(|why| Reason::new(ReasonCode::Unsupported, why).into()),
            shape: shape.into(),
            claims: ClaimRef::all(name, spec, status),
            needs_kubelet: may_go_to_slurm
                && !workloads::slurm::unsupported_fields(spec).is_empty(),
            priority: spec.priority.unwrap_or(0),
            priority_class: spec.priority_class_name.as_deref().map(Into::into),
            never_preempts: spec.preemption_policy.as_deref() == Some("Never"),
            treatment: Treatment::of(meta, spec),
            grace: seconds(grace.unwrap_or(DEFAULT_GRACE_SECONDS)),
        }
    }
}

/// What a template's pods will ask for once admitted.
#[derive(Clone, Debug)]
pub(crate) struct Size {
    pub(crate) blueprint: Blueprint,
    pub(crate) charge: QuotaCharge,
    /// Why admission would refuse the pods, whoever made them.
    pub(crate) refusal: Option<Reason>,
}

impl Size {
    pub(crate) fn of(pod: Pod) -> Self {
        let spec = pod.spec.unwrap_or_default();
        Self {
            blueprint: Blueprint::of(&pod.metadata, &spec, None),
            charge: workloads::pod_charge(&spec),
            refusal: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PodDigest {
    pub(crate) id: PodRef,
    pub(crate) namespace: Namespace,
    pub(crate) created_at: Time,
    pub(crate) owner: Option<Owner>,
    pub(crate) asks: Arc<Asks>,
    pub(crate) blueprint: Blueprint,
    pub(crate) program: Fingerprint,
    pub(crate) deadline: Option<Duration>,
    pub(crate) ours: bool,
    /// Whether it names Sluice as its scheduler, so that nobody else will bind it.
    pub(crate) ours_to_bind: bool,
    pub(crate) has_our_gate: bool,
    pub(crate) other_gate: Option<String>,
    pub(crate) pin: Option<NodeName>,
    pub(crate) node: Option<NodeName>,
    /// Only for another scheduler's pod that is not bound yet.
    pub(crate) arrival: Option<Box<Arrival>>,
    pub(crate) deleting: bool,
    /// The seconds that its deletion gives it to stop.
    pub(crate) deletion_grace: Option<u32>,
    /// Its owner says that its group has succeeded.
    pub(crate) is_excused: bool,
    pub(crate) link: Option<Box<Link>>,
    /// Known only with a `link`, since nothing but a PodGroup's status tells it.
    pub(crate) running: bool,
    pub(crate) slurm: Option<Box<SlurmProgress>>,
    pub(crate) godel: Option<Arc<Marks>>,
    /// Kept only if it is ours, as are the next three.
    pub(crate) labels: Arc<Labels>,
    pub(crate) trace: Option<Box<Trace>>,
    pub(crate) submitted: Option<Box<Submitted>>,
    pub(crate) failure: Option<FailedExit>,
    pub(crate) finished: Option<Phase>,
    pub(crate) ending: Option<Ending>,
}

/// A Job's pod template, as the JSON of a pod that belongs to no Job in particular.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Template {
    pub(crate) id: TemplateId,
    pub(crate) namespace: Namespace,
    pub(crate) json: Arc<str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct TemplateId(u128);

impl Template {
    fn of(job: &Job) -> Option<Self> {
        let json = serde_json::to_string(&workloads::anonymous_pod(job)).ok()?;
        Some(Self {
            id: TemplateId(xxh3_128(json.as_bytes())),
            namespace: text(&job.metadata.namespace),
            json: json.into(),
        })
    }

    pub(crate) fn size_with(&self, defaults: &workloads::Defaults) -> Size {
        let mut pod: Pod = serde_json::from_str(&self.json).unwrap_or_default();
        defaults.apply(pod.spec.get_or_insert_default());
        Size::of(pod)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct JobDigest {
    pub(crate) name: Arc<str>,
    pub(crate) created_at: Time,
    pub(crate) generation: i64,
    /// What it passes on to its pods.
    pub(crate) as_owner: OwnerDigest,
    pub(crate) template_asks: Arc<Asks>,
    pub(crate) program: Option<Fingerprint>,
    /// The name of the CronJob that made it.
    pub(crate) cron_job: Option<Box<str>>,
    /// Whether it bears Sluice's mark or its template names Sluice.
    pub(crate) ours: bool,
    /// Kept only while it is ours and has not ended.
    pub(crate) template: Option<Template>,
    /// Kept only if it is ours.
    pub(crate) labels: Option<Arc<Labels>>,
    pub(crate) trace: Option<Box<Trace>>,
    pub(crate) submitted: Option<Box<Submitted>>,
    pub(crate) mark: Option<SuspendMark>,
    pub(crate) keeper: Option<Box<Keeper>>,
    /// Whether its template names a PodGroup.
    pub(crate) linked: bool,
    pub(crate) has_annotations: bool,
    pub(crate) names_us: bool,
    pub(crate) is_indexed: bool,
    pub(crate) suspended: bool,
    pub(crate) wanted: Wanted,
    pub(crate) has_run: bool,
    pub(crate) deadline: Option<Duration>,
    pub(crate) ending: Option<Ending>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DaemonSetDigest {
    pub(crate) as_owner: OwnerDigest,
    /// Present if room is to be held for the pods that it has yet to create.
    pub(crate) shape: Option<Arc<PodShape>>,
}

/// Makes digests, and knows which work is Sluice's.
#[derive(Clone, Debug)]
pub(crate) struct Digester {
    pub(crate) config: Arc<Config>,
    managed: ManagedPods,
    shapes: Interner<PodShape>,
    labels: Interner<Labels>,
    marks: Interner<Marks>,
    asks: Interner<Asks>,
    /// That of the last pod, which the next is likely to share.
    namespace: Namespace,
}

impl Digester {
    pub(crate) fn new(config: Arc<Config>) -> Self {
        Self {
            managed: config.managed_pods(),
            config,
            shapes: Interner::default(),
            labels: Interner::default(),
            marks: Interner::default(),
            asks: Interner::default(),
            namespace: Namespace::default(),
        }
    }

    pub(crate) fn names_us(&self, spec: &PodSpec) -> bool {
        self.managed.names_us(spec)
    }

    pub(crate) fn is_exempt(&self, meta: &ObjectMeta) -> bool {
        self.managed.is_exempt(meta)
    }

    /// Whether a pod is Sluice's to place.
    pub(crate) fn claims(&self, meta: &ObjectMeta, spec: &PodSpec) -> bool {
        self.managed.includes(meta, spec)
    }

    pub(crate) fn node(&self, node: &Node) -> sluice_model::Node {
        let mut node = workloads::node(node);
        workloads::as_partition(&mut node, self.config.slurm_bridge.is_some());
        node
    }

    /// `deleted` says that this is the last state of a pod that is gone.
    pub(crate) fn pod(
        &mut self,
        meta: &ObjectMeta,
        spec: &PodSpec,
        status: &PodStatus,
        deleted: bool,
    ) -> PodDigest {
        let mut blueprint = Blueprint::of(meta, spec, Some(status));
        let (ours, owner) = (self.managed.includes(meta, spec), Owner::of(meta));
        let shape = &mut blueprint.shape;
        shape.pod = self.shapes.share(&shape.pod);
        let labels = match ours {
            true => self.labels.share(&shape.pod.labels),
            false => NO_LABELS.clone(),
        };
        let godel = Marks::read(meta).map(|marks| self.marks.share(&marks));
        // A Job's pods have whatever its template says, which nobody vouches for.
        let may_be_submitted = ours && owner.iter().all(|owner| owner.kind != OwnerKind::Job);
        let gates = || spec.scheduling_gates.iter().flatten().map(|g| &g.name);
        let has_our_gate = gates().any(|gate| gate == keys::GATE);
        let ours_to_bind = self.names_us(spec);
        let pin = workloads::pinned_to(meta).filter(|_| !has_our_gate);
        let node = spec.node_name.as_deref().filter(|node| !node.is_empty());
        let deleting = deleted || meta.deletion_timestamp.is_some();
        let is_daemon = owner.iter().any(|it| it.kind == OwnerKind::DaemonSet);
        let is_coming = !ours && node.is_none() && !deleting;
        let arrival = is_coming.then(|| Arrival::of(spec, status, is_daemon));
        let link = Link::read(meta).map(Box::new);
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
            running: link.is_some() && status.phase.as_deref() == Some("Running"),
            link,
            slurm: workloads::slurm_progress(status).map(Box::new),
            godel,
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
            as_owner: OwnerDigest::of(&set.metadata),
            shape: (spec.and_then(|_| workloads::daemon_shape(set))).map(Arc::new),
        }
    }

    pub(crate) fn job(&self, job: &Job, deleted: bool) -> JobDigest {
        let (no_spec, no_status) = Default::default();
        let meta = &job.metadata;
        let spec = job.spec.as_ref().unwrap_or(&no_spec);
        let status = job.status.as_ref().unwrap_or(&no_status);
        let mark = SuspendMark::read(meta);
        let names_us = spec.template.spec.iter().any(|spec| self.names_us(spec));
        let ours = (mark.is_some() || names_us) && !self.is_exempt(meta);
        let deleting = deleted || meta.deletion_timestamp.is_some();
        let ending = workloads::job_ending(status).or(deleting.then_some(Ending::Deleted));
        let template_meta = spec.template.metadata.as_ref();
        JobDigest {
            name: text(&meta.name),
            created_at: created_at(meta),
            generation: meta.generation.unwrap_or(0),
            as_owner: OwnerDigest::of(meta),
            template_asks: template_meta.map_or_else(Asks::none, Asks::of_template),
            program: spec.template.spec.as_ref().map(program),
            cron_job: (meta.owner_references.iter().flatten())
                .find(|owner| owner.kind == "CronJob")
                .map(|owner| workloads::plain_name(&owner.name).into()),
            ours,
            template: (ours && ending.is_none())
                .then(|| Template::of(job))
                .flatten(),
            labels: (meta.labels.as_ref())
                .filter(|_| ours && limits::excess(meta, &PodSpec::default()).is_none())
                .map(|labels| Arc::new(labels.clone())),
            trace: workloads::trace(meta).map(Box::new),
            submitted: Submitted::of(meta),
            mark,
            keeper: Keeper::of(meta, spec.managed_by.as_deref()).map(Box::new),
            linked: template_meta.and_then(Link::read).is_some(),
            has_annotations: meta.annotations.is_some(),
            names_us,
            is_indexed: spec.completion_mode.as_deref() == Some("Indexed"),
            suspended: spec.suspend == Some(true),
            wanted: Wanted::of(spec, status),
            has_run: status.succeeded > Some(0) || status.failed > Some(0),
            deadline: spec.active_deadline_seconds.map(seconds),
            ending,
        }
    }
}
