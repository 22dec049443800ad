//! How a cluster is shared: queues, their quotas, and what may be taken from whom.

use std::{collections::BTreeMap, fmt, time::Duration};

use crate::{
    LabelSelector, Namespace, Node, NodeSelector, QueueName, Reason, ResourceName, Resources, Time,
};

/// Unlike [`Resources`], an absent resource is unconstrained, which is not the same as zero.
pub type Amounts = BTreeMap<ResourceName, u64>;

/// The nodes whose use a quota counts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Scope {
    #[default]
    Everywhere,
    Labelled {
        key: String,
        value: String,
    },
}

impl Scope {
    pub fn covers(&self, node: &Node) -> bool {
        match self {
            Self::Everywhere => true,
            Self::Labelled { key, value } => node.labels.get(key) == Some(value),
        }
    }
}

/// `key=value`, or nothing for everywhere.
impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Everywhere => Ok(()),
            Self::Labelled { key, value } => write!(f, "{key}={value}"),
        }
    }
}

impl From<&str> for Scope {
    fn from(text: &str) -> Self {
        text.split_once('=')
            .map_or(Self::Everywhere, |(key, value)| Self::Labelled {
                key: key.into(),
                value: value.into(),
            })
    }
}

/// Counts the queue's own jobs and all its descendants'.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Quota {
    /// If empty, the sum of its children's.
    pub guaranteed: Amounts,
    pub limit: Amounts,
}

/// What is in use within each scope.
pub type Usage = BTreeMap<Scope, Resources>;

/// A `Queue` resource. Any queue may have jobs, children or both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueueSpec {
    pub name: QueueName,
    pub parent: Option<QueueName>,
    /// Its share among its siblings. At least 1.
    pub weight: u32,
    pub quotas: BTreeMap<Scope, Quota>,
    /// Who may use it. Absent for all.
    pub namespaces: Option<Vec<Namespace>>,
    pub default_duration: Option<Duration>,
    pub max_duration: Option<Duration>,
    pub paused: bool,
    /// Why its resource cannot be read. Its quotas are then unknown, so it starts nothing.
    pub fault: Option<String>,
    /// It has no resource. Only `default` exists without one.
    pub implicit: bool,
}

impl QueueSpec {
    /// A top-level queue with no quota, as `default` is until somebody defines it.
    pub fn named(name: QueueName) -> Self {
        Self {
            name,
            parent: None,
            weight: 1,
            quotas: BTreeMap::new(),
            namespaces: None,
            default_duration: None,
            max_duration: None,
            paused: false,
            fault: None,
            implicit: false,
        }
    }
}

/// What a matcher cannot see of a queue's own jobs. Its descendants' are not included.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueueUsage {
    pub queue: QueueName,
    /// Held now in other pools.
    pub elsewhere: Usage,
    /// The mean of what it has held in all pools, with each moment's weight halving every half-life.
    pub past: Resources,
}

/// A queue across all clusters, its descendants included, for its resource's `status`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueueStatus {
    pub queue: QueueName,
    pub usage: Usage,
    pub waiting: u64,
    pub running: u64,
    /// Why it takes no jobs: it is paused, its parent is missing, or it is in a cycle.
    pub problem: Option<Reason>,
}

/// Nodes that an operator has set aside for a time. Work that would overlap it does not start there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeReservation {
    pub name: String,
    pub nodes: NodeSelector,
    pub start: Time,
    pub end: Time,
    /// The queue that, with its descendants, may use them. Absent for maintenance.
    pub queue: Option<QueueName>,
}

/// A PodDisruptionBudget.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Budget {
    pub namespace: Namespace,
    pub name: String,
    pub selector: LabelSelector,
    /// How many more of its pods may be disrupted now.
    pub allowed: u32,
}

/// A job's part in preemption. By default it may both preempt and be preempted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PreemptionPolicy {
    /// `preemptionPolicy: Never`.
    pub never_preempts: bool,
    /// Like `protected_for`, this does not keep borrowed room from the queue that is guaranteed it.
    pub protected: bool,
    /// It is safe until it has run this long.
    pub protected_for: Duration,
    /// Whether it can lose the pods above its minimum and run on, as a group can.
    pub divisible: bool,
    pub application: Option<String>,
    /// If present, it preempts only work that one of these matches.
    pub victims: Option<Vec<VictimFilter>>,
}

/// Each absent part matches anything.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct VictimFilter {
    pub queue: Option<QueueName>,
    pub application: Option<String>,
}
