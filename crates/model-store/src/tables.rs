//! What is committed. Each part stands for one table of the schema, or for a few that change together.

mod constraints;
mod controls;
mod dependencies;
mod dry_runs;
mod estimates;
mod inventory;
mod jobs;
mod leases;
mod matchers;
mod migration;
mod queues;
mod usage;

pub use self::{jobs::JobRow, usage::Holding};
pub(crate) use self::{jobs::new_status, migration::Federation};

#[derive(Default)]
pub(crate) struct Tables {
    pub(crate) controls: controls::Controls,
    pub(crate) dependencies: dependencies::Dependencies,
    pub(crate) dry_runs: dry_runs::DryRuns,
    pub(crate) estimates: estimates::Estimates,
    pub(crate) inventory: inventory::Inventory,
    pub(crate) jobs: jobs::Jobs,
    pub(crate) leases: leases::Leases,
    pub(crate) matchers: matchers::Matchers,
    pub(crate) passes: migration::Passes,
    pub(crate) queues: queues::Queues,
    pub(crate) usage: usage::Usage,
}
