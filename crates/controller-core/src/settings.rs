//! What the configuration says about the controller's decisions.

use std::time::Duration;

use sluice_model::{Labels, PoolName};
use sluice_workloads::ManagedPods;

#[derive(Clone, Debug)]
pub struct Settings {
    pub pools: Pools,
    pub managed: ManagedPods,
    pub has_slurm: bool,
    /// Whether the API server has dynamic resource allocation.
    pub serves_devices: bool,
    /// How many orders may be in flight at once, and as many creations.
    pub concurrent_writes: usize,
    /// How long the pods of submitted jobs outlast their end.
    pub keep_finished: Duration,
    /// The longest message that the queue accepts.
    pub largest_message: usize,
}

/// Which pool each Kubernetes node is in.
#[derive(Clone, Debug, Default)]
pub struct Pools {
    /// Each with the labels that its nodes have. The first match wins.
    pub selected: Vec<(PoolName, Labels)>,
    /// The pool of all other nodes.
    pub rest: PoolName,
}

impl Pools {
    /// The pool of the other nodes comes first.
    pub fn names(&self) -> impl Iterator<Item = &PoolName> {
        std::iter::once(&self.rest).chain(self.selected.iter().map(|(name, _)| name))
    }

    pub fn of_node(&self, labels: &Labels) -> &PoolName {
        let fits = |wanted: &Labels| wanted.iter().all(|(k, v)| labels.get(k) == Some(v));
        let first = self.selected.iter().find(|(_, wanted)| fits(wanted));
        first.map_or(&self.rest, |(name, _)| name)
    }
}
