//! What a pool is made of, apart from Sluice's own jobs.

use std::{fmt, sync::Arc};

use crate::{
    Budget, Headroom, Labels, Namespace, NodeName, NumaNodes, NumaSet, PodShape, PodUid, PoolName,
    QueueName, QueueSpec, ResourceName, Resources, Taint, TaintEffect,
};

crate::state::words! {
    /// What runs a node's pods.
    #[derive(Default)]
    Backend {
        #[default]
        Kubernetes = "kubernetes",
        /// The node stands for a whole partition, in which Slurm picks the real nodes.
        Slurm = "slurm",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub name: NodeName,
    pub pool: PoolName,
    pub backend: Backend,
    pub labels: Labels,
    pub allocatable: Resources,
    pub taints: Vec<Taint>,
    pub cordoned: bool,
    pub ready: bool,
    pub numa_nodes: NumaNodes,
    /// Jobs keep failing on it, so it is used last. Only the queue service sets this.
    pub avoided: bool,
}

/// Why a node would not take a pod even if it were empty, resources aside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Refusal<'a> {
    NotReady,
    /// With the value of its [`Node::CLOSED`] taint.
    Closed(&'a str),
    Cordoned,
    Taint(&'a Taint),
    NodeAffinity,
    VolumeAffinity,
}

impl Node {
    /// The taint of a Slurm partition that starts no jobs. No pod tolerates it. Its value completes
    /// "the partition is", with dashes for spaces.
    pub const CLOSED: &str = "sluice.dev/slurm-closed";

    /// The labels of a Slurm partition that give the most of each resource on one of its real nodes.
    pub const SIZE_LABELS: [(&str, &str); 3] = [
        (ResourceName::CPU, "sluice.dev/slurm-node-millicores"),
        (ResourceName::MEMORY, "sluice.dev/slurm-node-bytes"),
        ("nvidia.com/gpu", "sluice.dev/slurm-node-gpus"),
    ];

    /// The most of each resource that one pod can have here. In a partition, that is one real node's.
    pub fn most_for_one_pod(&self) -> Resources {
        let mut most = self.allocatable.clone();
        for (name, label) in Self::SIZE_LABELS {
            if let Some(size) = self.labels.get(label).and_then(|it| it.parse().ok()) {
                most.set(name.into(), size);
            }
        }
        most
    }

    /// The state of its partition, if it has the [`CLOSED`](Self::CLOSED) taint.
    pub fn closed_state(&self) -> Option<&str> {
        let taint = self.taints.iter().find(|it| it.key == Self::CLOSED)?;
        Some(&taint.value)
    }

    /// The first of the rules that depend on nothing but this node and this shape to fail.
    pub fn refuses(&self, shape: &PodShape) -> Option<Refusal<'_>> {
        let tolerates_cordon = || {
            let key = "node.kubernetes.io/unschedulable";
            let mut tolerations = shape.tolerations.iter();
            tolerations.any(|toleration| toleration.covers(key, "", TaintEffect::NoSchedule))
        };
        let bars = |taint: &&Taint| {
            taint.effect != TaintEffect::PreferNoSchedule && !shape.tolerates(taint)
        };
        if !shape.node_affinity.iter().all(|rule| rule.matches(self)) {
            Some(Refusal::NodeAffinity)
        } else if !shape.volume_affinity.iter().all(|rule| rule.matches(self)) {
            Some(Refusal::VolumeAffinity)
        } else if !self.ready {
            Some(Refusal::NotReady)
        } else if let Some(how) = self.closed_state() {
            Some(Refusal::Closed(how))
        } else if self.cordoned && !tolerates_cordon() {
            Some(Refusal::Cordoned)
        } else {
            self.taints.iter().find(bars).map(Refusal::Taint)
        }
    }
}

/// Completes "the node is …" and "3 nodes are …".
impl fmt::Display for Refusal<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotReady => f.write_str("not ready"),
            Self::Closed(how) => {
                let how = how.replace('-', " ");
                write!(f, "closed, since its Slurm partition is {how}")
            }
            Self::Cordoned => f.write_str("cordoned"),
            Self::Taint(taint) => write!(f, "tainted {}, which is not tolerated", taint.key),
            Self::NodeAffinity => f.write_str("outside the node selector or node affinity"),
            Self::VolumeAffinity => f.write_str("out of reach of a volume or device claim"),
        }
    }
}

/// An unfinished pod that is not Sluice's to place, and that is on its node or known to be coming
/// there, as a DaemonSet's is. It is planned as permanent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnmanagedPod {
    pub uid: PodUid,
    pub namespace: Namespace,
    pub node: NodeName,
    pub shape: Arc<PodShape>,
    /// Still uses its node, but no longer counts towards topology spread.
    pub terminating: bool,
    pub numa_nodes: NumaSet,
    /// It is no pod, but keeps a deleted one's room for the job that owns it.
    pub placeholder: bool,
    /// The queue that a placeholder counts against. A controller leaves it out if the deleted pod
    /// named none, and the queue service fills it in.
    pub queue: Option<QueueName>,
}

/// Each is safe to repeat. An unmanaged pod may name a node that has not been put yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InventoryChange {
    PutNode(Arc<Node>),
    RemoveNode(NodeName),
    PutUnmanagedPod(UnmanagedPod),
    RemoveUnmanagedPod(PodUid),
    PutNamespace(Namespace, Labels),
    RemoveNamespace(Namespace),
    PutBudget(Budget),
    RemoveBudget(Namespace, String),
    /// Only the home cluster's controller defines queues. A matcher hears of those that reach the
    /// top of the tree, in any order, and plans a job of any other as if its queue had no quota.
    PutQueue(Arc<QueueSpec>),
    RemoveQueue(QueueName),
    /// Replaces what is left of a namespace's ResourceQuotas. No matcher hears of it.
    PutHeadroom(Namespace, Vec<Headroom>),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_pod_can_have_only_one_real_node_of_a_partition() {
        let mut node = Node {
            allocatable: Resources::from_iter([("cpu", 16_000), ("pods", 100)]),
            ..Node::default()
        };
        assert_eq!(node.most_for_one_pod(), node.allocatable);
        node.labels
            .insert("sluice.dev/slurm-node-millicores".into(), "4000".into());
        assert_eq!(
            node.most_for_one_pod(),
            Resources::from_iter([("cpu", 4000), ("pods", 100)])
        );
    }
}
