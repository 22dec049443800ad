//! What is kept of a Job, or of any other object that Sluice can suspend.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    api::core::v1::{Pod, PodTemplateSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use sluice_model::{Ending, Fingerprint, Labels, Namespace, Time, Trace};
use sluice_workloads::{
    Asks, Defaults, Suspendable, Wanted, anonymous_pod, keys::SuspendMark, text,
};
use xxhash_rust::xxh3::xxh3_128;

use super::{
    owner::{Owner, OwnerDigest},
    submitted::Submitted,
};
use crate::details::Details;

/// A Job's pod template, as the JSON of a pod that belongs to no Job in particular.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template {
    pub(crate) id: TemplateId,
    pub namespace: Namespace,
    pub json: Arc<str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct TemplateId(u128);

impl Template {
    pub(super) fn of(job: &ObjectMeta, template: PodTemplateSpec) -> Option<Self> {
        let json = serde_json::to_string(&anonymous_pod(job, template)).ok()?;
        Some(Self {
            id: TemplateId(xxh3_128(json.as_bytes())),
            namespace: text(&job.namespace),
            json: json.into(),
        })
    }

    /// The pod as admission would leave it, if it applied only these defaults.
    pub fn pod_with(&self, defaults: &Defaults) -> Pod {
        let mut pod: Pod = serde_json::from_str(&self.json).unwrap_or_default();
        defaults.apply(pod.spec.get_or_insert_default());
        pod
    }
}

/// The pods that are made from one template. A Job has one such set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PodSetDigest {
    /// Kept only while its Job is ours and has not ended.
    pub(crate) template: Option<Template>,
    pub(crate) wanted: Wanted,
    pub(crate) is_indexed: bool,
    /// The labels that tell its pods from those of the other sets.
    pub(crate) selector: Labels,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobDigest {
    pub(crate) kind: &'static dyn Suspendable,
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
    pub(crate) pod_sets: Box<[PodSetDigest]>,
    /// Kept only if it is ours.
    pub(crate) labels: Option<Arc<Labels>>,
    pub(crate) trace: Option<Box<Trace>>,
    pub(crate) submitted: Option<Box<Submitted>>,
    pub(crate) mark: Option<SuspendMark>,
    /// Another controller suspends and resumes it, so Sluice must not.
    pub(crate) is_managed_elsewhere: bool,
    /// Its template makes its pods members of some other gang.
    pub(crate) joins_a_group: bool,
    pub details: Details,
    /// Whether its suspend field is there at all.
    pub(crate) has_switch: bool,
    pub(crate) has_annotations: bool,
    pub(crate) names_us: bool,

    pub suspended: bool,

    pub(crate) has_run: bool,
    pub(crate) deadline: Option<Duration>,
    pub(crate) ending: Option<Ending>,
}

impl JobDigest {
    pub fn owner(&self) -> Option<&Owner> {
        self.as_owner.owner.as_ref()
    }

    /// How many pods its controller will keep running from now on.
    pub fn still_wanted(&self) -> u32 {
        let slots = self
            .pod_sets
            .iter()
            .map(|set| match (&self.ending, set.wanted) {
                (None, Wanted::Slots(slots)) => slots,
                _ => 0,
            });
        slots.fold(0, u32::saturating_add)
    }

    /// The index of the set that a pod with these labels is in: the first that selects it, or else 0.
    pub(crate) fn set_of(&self, labels: &Labels) -> usize {
        let selects =
            |set: &PodSetDigest| set.selector.iter().all(|(k, v)| labels.get(k) == Some(v));
        self.pod_sets.iter().position(selects).unwrap_or(0)
    }

    pub(crate) fn template_ids(&self) -> impl Iterator<Item = Option<TemplateId>> {
        self.pod_sets
            .iter()
            .map(|set| Some(set.template.as_ref()?.id))
    }
}
