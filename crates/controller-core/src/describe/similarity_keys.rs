//! What makes a workload like others, so that its runtime can be learned from theirs.

use sluice_learner::{similarity_keys, stem};
use sluice_model::{Report, SimilarityKey};
use sluice_workloads::keys;

use crate::{
    digest::OwnerKind,
    workloads::{Pod, Workloads},
};

/// Empty for a service, which has no runtime.
pub(super) fn of(workloads: &Workloads, pods: &[&Pod], report: &Report) -> Vec<SimilarityKey> {
    if report.spec.service.is_some() {
        return Vec::new();
    }
    let own = workloads.job(&report.key);
    let program = match own {
        Some(job) => job.digest.program,
        // The same one, in whatever order a gang's pods were created.
        None => pods.iter().map(|pod| pod.digest.program).min(),
    };
    let job = own.or_else(|| {
        let owner = pods.first()?.digest.owner.as_ref();
        workloads.job(
            &owner
                .filter(|it| it.kind == OwnerKind::Suspendable)?
                .id
                .job_key(),
        )
    });
    let cron_job = job.and_then(|job| job.digest.cron_job.as_deref());
    let array = report.labels.get(keys::ARRAY).map(String::as_str);
    let family = (cron_job.or(array)).map_or_else(|| stem(&report.name), Into::into);
    similarity_keys(&family, program, &report.spec.submitter)
}
