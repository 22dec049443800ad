//! What is kept of a pod.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use sluice_model::{
    Ending, Fingerprint, Labels, Namespace, NodeName, Phase, PodRef, PodShape, QuotaCharge, Reason,
    RoleId, SlurmProgress, Time, Trace,
};
use sluice_workloads::{Arrival, Asks, ClaimRef, FailedExit};

use super::{owner::Owner, submitted::Submitted};
use crate::details::Details;

pub(crate) static NO_LABELS: LazyLock<Arc<Labels>> = LazyLock::new(Arc::default);

/// A shape, and the role that it names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) id: RoleId,
    pub(crate) pod: Arc<PodShape>,
}

impl From<PodShape> for Shape {
    fn from(shape: PodShape) -> Self {
        Self {
            id: shape.role_id(),
            pod: Arc::new(shape),
        }
    }
}

/// What a pod asks for, whether it exists yet or not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blueprint {
    /// Before claims are resolved.
    pub(crate) shape: Shape,
    pub(crate) claims: Vec<ClaimRef>,
    pub(crate) priority: i32,
    pub(crate) priority_class: Option<Arc<str>>,
    pub(crate) never_preempts: bool,
    pub details: Details,
    /// Slurm would refuse it. Known only for templates, and for pods that name a pool.
    pub(crate) needs_kubelet: bool,
    pub(crate) grace: Duration,
    /// It has more labels or rules than Sluice will match, so `shape` has only its request.
    pub(crate) excess: Option<Box<Reason>>,
}

impl Blueprint {
    /// What it asks of a node, before its claims are resolved.
    pub fn shape(&self) -> &PodShape {
        &self.shape.pod
    }
}

/// What a template's pods will ask for once admitted.
#[derive(Clone, Debug)]
pub struct Size {
    pub blueprint: Blueprint,
    pub(crate) charge: QuotaCharge,
    /// Why admission would refuse the pods, whoever made them.
    pub(crate) refusal: Option<Reason>,
}

/// One pod, as the API server last showed it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodDigest {
    pub id: PodRef,
    pub namespace: Namespace,
    pub created_at: Time,
    pub owner: Option<Owner>,
    pub(crate) asks: Arc<Asks>,
    pub blueprint: Blueprint,
    pub(crate) program: Fingerprint,
    pub(crate) deadline: Option<Duration>,
    /// Whether it is Sluice's to place.
    pub ours: bool,
    /// Whether it names Sluice as its scheduler, so that nobody else will bind it.
    pub(crate) ours_to_bind: bool,
    pub(crate) has_our_gate: bool,
    pub(crate) other_gate: Option<String>,
    pub pin: Option<NodeName>,
    pub node: Option<NodeName>,
    /// Only for another scheduler's pod that is not bound yet.
    pub(crate) arrival: Option<Box<Arrival>>,
    pub deleting: bool,
    /// The seconds that its deletion gives it to stop.
    pub(crate) deletion_grace: Option<u32>,
    /// Its owner says that its group has succeeded.
    pub(crate) is_excused: bool,

    pub(crate) slurm: Option<Box<SlurmProgress>>,

    /// Kept only if it is ours, as are the next three.
    pub labels: Arc<Labels>,
    pub(crate) trace: Option<Box<Trace>>,
    pub(crate) submitted: Option<Box<Submitted>>,
    pub(crate) failure: Option<FailedExit>,
    pub finished: Option<Phase>,
    pub ending: Option<Ending>,
}
