//! The kinds of workload that Sluice queues, and its support for other projects' resources.
//!
//! Each is an [`Adapter`], and [`all`] is the one list of them. Their formats are read in
//! `sluice-workloads`; what the controller keeps and does about them is here.

mod flux_jobs;
mod godel;
mod job_sets;
mod pod_groups;

use std::time::Duration;

use sluice_controller_core::{Adapter, Suspends};
use sluice_workloads::{BatchJob, ManagedPods, Suspendable};

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub managed: ManagedPods,
    /// Whether to mirror jobs as FluxJobs, where that CRD is installed.
    pub flux_jobs: bool,
    /// Whether to repeat each pod's progress in Gödel's annotations.
    pub godel_mirror: bool,
    /// The longest that a deleted pod's room is kept, whatever it asks for.
    pub godel_longest_reservation: Duration,
}

/// Every adapter. Where two would put one pod in a group, the earlier wins.
pub fn all(settings: &Settings) -> Vec<Box<dyn Adapter>> {
    let mut all: Vec<Box<dyn Adapter>> = vec![
        Box::new(Suspends(&BatchJob)),
        Box::new(pod_groups::PodGroups::new(settings)),
        Box::new(job_sets::JobSets::default()),
        Box::new(godel::Godel::new(settings)),
    ];
    if settings.flux_jobs {
        all.push(Box::new(flux_jobs::FluxJobs::default()));
    }
    all
}

/// The kinds that the webhook suspends.
pub fn suspendable_kinds() -> Vec<&'static dyn Suspendable> {
    all(&Settings::default())
        .iter()
        .filter_map(|it| it.suspends())
        .collect()
}
