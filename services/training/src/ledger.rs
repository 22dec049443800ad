//! What must be remembered about a job. It is an annotation, since Kubeflow's CRDs would prune it
//! from the status, and is written before anything that it accounts for is done.

use kube::{ResourceExt, api::DynamicObject};
use serde::{Deserialize, Serialize};

use crate::gang::Gang;

pub(crate) const LEDGER: &str = "training.sluice.dev/ledger";
/// The annotation of a pod or PodGroup that says which run it was made for.
pub(crate) const RUN: &str = "training.sluice.dev/run";

/// Times are milliseconds since the epoch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Ledger {
    /// The job's, so that a copy of its manifest starts afresh.
    pub(crate) uid: String,
    /// Rises whenever the gang must queue again.
    pub(crate) run: u32,
    /// Pods of earlier runs than this are deleted, even if they succeeded.
    pub(crate) keep_from: u32,
    /// Whether a pod of this run has been seen.
    pub(crate) launched: bool,
    /// How this run's pods are tied together.
    pub(crate) gang: Gang,
    pub(crate) running_since: Option<i64>,
    /// Failures that have been charged to `backoffLimit`.
    pub(crate) retries: u32,
    /// The UIDs of the pods among those that still exist.
    pub(crate) charged: Vec<String>,
    /// How often in a row the API server has refused to create something.
    pub(crate) refusals: u32,
    /// Nothing is created before this.
    pub(crate) not_before: Option<i64>,
    /// The job failed on a limit, so its pods must stop whatever `cleanPodPolicy` says.
    pub(crate) halted: bool,
}

impl Ledger {
    pub(crate) fn of(job: &DynamicObject) -> Self {
        let uid = job.uid().unwrap_or_default();
        let text = job.annotations().get(LEDGER);
        let written = text.and_then(|text| serde_json::from_str::<Self>(text).ok());
        written.filter(|it| it.uid == uid).unwrap_or(Self {
            uid,
            ..Self::default()
        })
    }

    /// Starts another run, which replicas that have succeeded sit out.
    pub(crate) fn next_run(&mut self) {
        self.run = self.run.saturating_add(1);
        (self.launched, self.running_since) = (false, None);
    }

    /// Starts another run, of every replica.
    pub(crate) fn start_over(&mut self) {
        self.next_run();
        self.keep_from = self.run;
    }
}

pub(crate) fn run_of(object: &impl ResourceExt) -> u32 {
    let run = object.annotations().get(RUN);
    run.and_then(|run| run.parse().ok()).unwrap_or(0)
}
