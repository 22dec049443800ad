//! Pods on Slurm. Their progress is kept in conditions, which their users cannot write.

mod support;

use k8s_openapi::api::core::v1::{PodCondition, PodStatus};
use sluice_model::{
    Backend, Launch, Node, NodeName, PodUid, Reason, ReasonCode, Resources, SlurmId, SlurmProgress,
    Trace, WorkloadKey,
};

pub use self::support::unsupported_fields;
use crate::{
    arrival::NO_NETWORK,
    keys::{SLURM_POOL, SLURM_TAINT},
    node::OUTAGES,
};

/// The resource that stands for Slurm's GPUs.
pub const GPU: &str = "nvidia.com/gpu";

/// Its message is the Slurm job's id.
const SUBMITTED: &str = "sluice.dev/SlurmSubmitted";
/// Its message is the Slurm node's name.
const STARTED: &str = "sluice.dev/SlurmStarted";
/// Its reason is a [`ReasonCode`].
const HINDERED: &str = "sluice.dev/SlurmHindered";

/// The part of an order that concerns Slurm. It replaces the workload's last.
#[derive(Debug, PartialEq, Eq)]
pub struct SlurmOrder {
    pub key: WorkloadKey,
    pub launches: Vec<Launch>,
    /// Pods that are out of time.
    pub expired: Vec<PodUid>,
    pub requires_topology: bool,
    pub trace: Option<Trace>,
}

/// The name of the virtual node that stands for a pool's partition.
pub fn node_of_pool(pool: &str) -> NodeName {
    format!("sluice-{pool}").into()
}

/// Whether a pod asks for more than any one real node behind a partition's node has.
pub fn is_too_large(request: &Resources, node: &Node) -> bool {
    Node::SIZE_LABELS.iter().any(|(name, label)| {
        let most = node.labels.get(*label).and_then(|it| it.parse().ok());
        most.is_some_and(|most| request.get(name) > most)
    })
}

/// Absent unless [`slurm_conditions`] are in the status.
pub fn slurm_progress(status: &PodStatus) -> Option<SlurmProgress> {
    let find = |kind: &str| status.conditions.iter().flatten().find(|c| c.type_ == kind);
    let holding = |kind| find(kind).filter(|condition| condition.status == "True");
    let message = |kind| holding(kind)?.message.as_deref();
    find(SUBMITTED)?;
    let code = holding(HINDERED).and_then(|c| ReasonCode::parse(c.reason.as_deref()?));
    Some(SlurmProgress {
        id: message(SUBMITTED)
            .and_then(|id| id.parse().ok())
            .map(SlurmId),
        node: message(STARTED).map(|name| crate::plain_name(name).into()),
        reason: code.map(|code| Reason::new(code, message(HINDERED).unwrap_or_default())),
    })
}

pub fn slurm_conditions(progress: &SlurmProgress) -> Vec<PodCondition> {
    let condition = |kind: &str, message: Option<String>| PodCondition {
        type_: kind.into(),
        status: if message.is_some() { "True" } else { "False" }.into(),
        message: message.filter(|message| !message.is_empty()),
        ..PodCondition::default()
    };
    let reason = progress.reason.as_ref();
    vec![
        condition(SUBMITTED, progress.id.map(|id| id.0.to_string())),
        condition(STARTED, progress.node.as_ref().map(ToString::to_string)),
        PodCondition {
            reason: reason.map(|reason| reason.code.to_string()),
            ..condition(HINDERED, reason.map(|reason| reason.message().into()))
        },
    ]
}

/// If a node stands for a partition, makes it that pool's only node, and open to any pod.
/// Its readiness says only whether a controller has been heard from, which the queue knows.
pub fn as_partition(node: &mut Node, has_bridge: bool) {
    if let Some(pool) = node.labels.get(SLURM_POOL) {
        (node.pool, node.backend) = (pool.as_str().into(), Backend::Slurm);
        node.ready = has_bridge;
        // A cloud finds no route to it, and its pods need none.
        let is_moot =
            |key: &str| [SLURM_TAINT, NO_NETWORK].contains(&key) || OUTAGES.contains(&key);
        node.taints.retain(|taint| !is_moot(&taint.key));
    }
}
