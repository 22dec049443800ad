//! What a job's fate depends on, beyond the job itself.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;
use sluice_model::{Backend, Node, NodeName, PoolName, Time};

use crate::tenants::Tenancy;

pub(crate) type Nodes = FxHashMap<NodeName, Arc<Node>>;
pub(crate) type Pools = BTreeMap<PoolName, Backend>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    /// How long a placed job may make no progress before it goes back.
    pub(crate) assume_timeout: Duration,
    /// Replaces `assume_timeout` once a pod is pinned, since provisioning a volume is slow.
    pub(crate) pin_timeout: Duration,
    /// How long a pod keeps its slot on a node that has been removed.
    pub(crate) lost_node_grace: Duration,
    /// How long a group keeps a failed or deleted member's slot for its owner to fill.
    pub(crate) replacement_wait: Duration,
    /// How long a gang that is below its minimum may hold its room.
    pub(crate) repair_timeout: Duration,
    /// Replaces a victim's own grace period.
    pub(crate) preemption_grace: Option<Duration>,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            assume_timeout: Duration::from_mins(1),
            pin_timeout: Duration::from_mins(5),
            lost_node_grace: Duration::from_secs(30),
            replacement_wait: Duration::from_secs(15),
            repair_timeout: Duration::from_mins(2),
            preemption_grace: None,
        }
    }
}

/// The cluster at one moment, as its jobs see it.
#[derive(Clone, Copy)]
pub(crate) struct World<'a> {
    pub(crate) now: Time,
    pub(crate) nodes: &'a Nodes,
    pub(crate) pools: &'a Pools,
    pub(crate) tenancy: &'a Tenancy,
    pub(crate) timing: &'a Timing,
}
