//! Kinds whose objects can be suspended, so that they have no pods while they wait.
//!
//! The webhook suspends such an object as it is created, and the controller resumes it when the
//! queue has room for it. All that either knows about a kind is in its [`Suspendable`].

use std::{borrow::Cow, fmt::Debug};

use k8s_openapi::{
    api::batch::v1::{Job, JobSpec, JobStatus},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::Deserialize;
use serde_json::Value;
use sluice_model::{Ending, Labels};

use crate::{ObjectKind, Wanted, job_ending, job_set::ExternalManager, pod_group::Link};

/// One kind of object that can be suspended, and that owns its pods.
///
/// `object` is JSON with the object's `spec` and `status`, and a path is dotted, as for [`field`](crate::field).
pub trait Suspendable: Debug + Send + Sync {
    fn kind(&self) -> ObjectKind;

    /// The path of the boolean that suspends it.
    fn suspend_field(&self) -> &str;

    /// The path of the seconds after which its own controller fails it. One that has none is
    /// suspended when it runs out of time.
    fn deadline_field(&self) -> Option<&str> {
        None
    }

    /// Its pod templates, and how many pods it wants of each.
    fn pod_sets(&self, object: &Value) -> Vec<PodSet>;

    /// How it ended, if it has.
    fn ending(&self, object: &Value) -> Option<Ending>;

    /// Whether any of its pods has finished. If so, wanting no more is not worth telling its user.
    fn has_run(&self, _object: &Value) -> bool {
        false
    }

    /// Whether another controller suspends and resumes it, so that Sluice must not.
    fn is_managed_elsewhere(&self, meta: &ObjectMeta, _object: &Value) -> bool {
        ExternalManager::of(meta, None).is_some()
    }
}

impl PartialEq for dyn Suspendable {
    fn eq(&self, other: &Self) -> bool {
        self.kind() == other.kind()
    }
}

impl Eq for dyn Suspendable {}

/// The pods that are made from one template.
#[derive(Clone, Debug)]
pub struct PodSet {
    /// The path of the template.
    pub template: Cow<'static, str>,
    /// The path of the most pods that it runs at once, if one field says so. Unset, that field is 1.
    pub count_field: Option<Cow<'static, str>>,
    pub wanted: Wanted,
    /// Whether each pod has a completion index.
    pub is_indexed: bool,
    /// The labels that tell its pods from those of the object's later sets.
    pub selector: Labels,
}

/// Whether a template makes its pods members of a PodGroup, so that they must exist to queue.
pub fn joins_a_group(template: &ObjectMeta) -> bool {
    Link::read(template).is_some()
}

/// Kubernetes' own Job.
#[derive(Debug)]
pub struct BatchJob;

fn job_status(job: &Value) -> JobStatus {
    JobStatus::deserialize(&job["status"]).unwrap_or_default()
}

impl Suspendable for BatchJob {
    fn kind(&self) -> ObjectKind {
        ObjectKind::of::<Job>()
    }

    fn suspend_field(&self) -> &str {
        "spec.suspend"
    }

    fn deadline_field(&self) -> Option<&str> {
        Some("spec.activeDeadlineSeconds")
    }

    fn pod_sets(&self, job: &Value) -> Vec<PodSet> {
        let number = |name| i32::deserialize(&job["spec"][name]).ok();
        let counts = JobSpec {
            parallelism: number("parallelism"),
            completions: number("completions"),
            ..JobSpec::default()
        };
        vec![PodSet {
            template: "spec.template".into(),
            count_field: Some("spec.parallelism".into()),
            wanted: Wanted::of(&counts, &job_status(job)),
            is_indexed: job["spec"]["completionMode"] == "Indexed",
            selector: Labels::new(),
        }]
    }

    fn ending(&self, job: &Value) -> Option<Ending> {
        job_ending(&job_status(job))
    }

    fn has_run(&self, job: &Value) -> bool {
        ["succeeded", "failed"]
            .iter()
            .any(|count| job["status"][count].as_i64() > Some(0))
    }

    fn is_managed_elsewhere(&self, meta: &ObjectMeta, job: &Value) -> bool {
        ExternalManager::of(meta, job["spec"]["managedBy"].as_str()).is_some()
    }
}
