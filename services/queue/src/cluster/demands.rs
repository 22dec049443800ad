//! What the matchers are shown of one job.

use sluice_model::{Demand, NodeName, PoolName};

/// One for each pool that the job concerns.
#[derive(Default, PartialEq)]
pub(super) struct Demands(Box<[(PoolName, Demand)]>);

impl From<Vec<(PoolName, Demand)>> for Demands {
    fn from(demands: Vec<(PoolName, Demand)>) -> Self {
        Self(demands.into())
    }
}

impl Demands {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn get(&self, pool: &PoolName) -> Option<&Demand> {
        let found = self.0.iter().find(|(shown_in, _)| shown_in == pool);
        found.map(|(_, demand)| demand)
    }

    pub(super) fn pools(&self) -> impl Iterator<Item = &PoolName> {
        self.0.iter().map(|(pool, _)| pool)
    }

    /// The node of each slot that the job holds.
    pub(super) fn nodes(&self) -> impl Iterator<Item = &NodeName> {
        let held = self.0.iter().flat_map(|(_, demand)| &demand.held);
        held.map(|placement| &placement.node)
    }
}
