//! What is kept of an object that was created for a submitted job.

use k8s_openapi::{api::core::v1::PodStatus, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use sluice_model::{AttemptToken, Time};
use sluice_workloads::{attempt_token, created_at, ended_at, final_phase, keys};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Submitted {
    pub(crate) attempt_token: AttemptToken,
    pub(crate) has_finalizer: bool,
    /// Only for a pod that has finished.
    pub(crate) ended_at: Option<Time>,
}

impl Submitted {
    /// Absent unless it has an attempt token.
    pub(super) fn of(meta: &ObjectMeta) -> Option<Box<Self>> {
        Some(Box::new(Self {
            attempt_token: attempt_token(meta)?,
            has_finalizer: (meta.finalizers.iter().flatten()).any(|it| it == keys::RESULT),
            ended_at: None,
        }))
    }

    pub(super) fn pod(meta: &ObjectMeta, status: &PodStatus) -> Option<Box<Self>> {
        let mut submitted = Self::of(meta)?;
        let ended = || ended_at(status).unwrap_or(created_at(meta));
        submitted.ended_at = final_phase(status).map(|_| ended());
        Some(submitted)
    }
}
