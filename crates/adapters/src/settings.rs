//! What the configuration says about the adapters.

use std::time::Duration;

use sluice_workloads::ManagedPods;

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
