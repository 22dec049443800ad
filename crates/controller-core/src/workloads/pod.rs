//! One pod: its digest, and what the controller has worked out about it.

use std::sync::Arc;

use sluice_model::{
    Ending, NodeName, Phase, PodShape, Reason, ReasonCode, ServiceId, WorkloadKey, WorkloadKind,
};
use sluice_workloads::{Asks, Storage};

use crate::{
    details::Detail,
    digest::{OwnerKind, PodDigest, Shape},
    request::Eviction,
};

/// A group that some other resource defines, as one of its pods names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupRef {
    /// Unique in its namespace. It must contain a `/`, so that no `sluice.dev/group` is the same.
    pub id: Arc<str>,
    /// What users see its job called.
    pub name: Arc<str>,
    /// What its adapter needs to know the group again.
    pub detail: Detail,
}

#[derive(Debug)]
pub struct Pod {
    pub digest: PodDigest,
    /// Its workload. Absent if it is not ours, or while it awaits its owner.
    pub home: Option<WorkloadKey>,
    pub evicted: Option<Eviction>,
    /// Whether it has been told that it is preempted.
    pub disrupted: bool,
    /// Its own keys over its owners'.
    pub asks: Arc<Asks>,
    pub group: Option<Arc<GroupRef>>,

    /// Whether it was seen to succeed before any deletion. One that is told to stop may exit with 0 too.
    pub(crate) succeeded_unasked: bool,
    /// Its owners' keys.
    pub(super) inherited: Arc<Asks>,
    /// It has no workload yet, since the watch has not shown its owners.
    pub(super) awaits_owner: bool,
    /// For a pod with claims, its shape with theirs, and why they are not ready.
    pub(super) resolved: Option<Box<(Shape, Option<Reason>)>>,
    /// How it went, once the API server no longer has it.
    pub gone: Option<Ending>,
}

impl Pod {
    pub(super) fn new(digest: PodDigest) -> Self {
        Self {
            awaits_owner: digest.ours,
            digest,
            home: None,
            evicted: None,
            disrupted: false,
            asks: Asks::none(),
            group: None,
            succeeded_unasked: false,
            inherited: Asks::none(),
            resolved: None,
            gone: None,
        }
    }

    /// What an adapter's [`PodReader`](crate::PodReader) kept of it.
    pub fn detail<T: 'static>(&self) -> Option<&T> {
        self.digest.blueprint.details.get()
    }

    /// What it asks of a node, with what its claims add.
    pub fn resolved_shape(&self) -> &PodShape {
        &self.shape().pod
    }

    /// Absent if it has no place among its workload's members: it was deleted, and holds no node.
    pub fn phase(&self) -> Option<Phase> {
        let pod = &self.digest;
        if let Some(finished) = &pod.finished {
            // A kubelet gives the pods that it stops a last phase, which is no result of theirs.
            let was_stopped = match finished {
                Phase::Succeeded => pod.ending != Some(Ending::Succeeded),
                _ => pod.ending == Some(Ending::Deleted),
            };
            return (!was_stopped).then(|| finished.clone());
        }
        match (&pod.node, &pod.pin) {
            _ if self.gone.is_some() => None,
            (Some(node), _) if pod.deleting => Some(Phase::Terminating(node.clone())),
            (Some(node), _) => Some(Phase::Bound(node.clone())),
            _ if pod.deleting => None,
            (None, Some(node)) if !pod.ours_to_bind => Some(Phase::Pinned(node.clone())),
            _ => Some(Phase::Waiting),
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.phase() == Some(Phase::Waiting)
    }

    pub fn is_placed(&self) -> bool {
        matches!(self.phase(), Some(Phase::Bound(_) | Phase::Pinned(_)))
    }

    /// Whether it runs or is yet to, and nobody has asked it to stop.
    pub fn is_active(&self) -> bool {
        self.gone.is_none() && self.digest.finished.is_none() && !self.digest.deleting
    }

    /// The node that another scheduler's pod is on, or is going to.
    pub(super) fn unmanaged_site(&self) -> Option<&NodeName> {
        let arrival = || Some(&self.digest.arrival.as_ref()?.node);
        (self.digest.node.as_ref().or_else(arrival)).filter(|_| !self.digest.ours)
    }

    /// The node that another scheduler's pod is bound to.
    pub(crate) fn unmanaged_on(&self) -> Option<&NodeName> {
        self.digest.node.as_ref().filter(|_| !self.digest.ours)
    }

    pub(crate) fn service(&self) -> Option<ServiceId> {
        self.digest.owner.as_ref()?.service()
    }

    pub(crate) fn shape(&self) -> &Shape {
        let resolved = self.resolved.as_deref();
        resolved.map_or(&self.digest.blueprint.shape, |(shape, _)| shape)
    }

    /// Once placed, a pod keeps the role that it was placed in, although its claims then get bound.
    pub(super) fn resolve(&mut self, storage: &Storage) {
        let pod = &self.digest;
        let claims = &pod.blueprint.claims;
        if claims.is_empty() || (self.resolved.is_some() && !self.is_waiting()) {
            return;
        }
        let mut shape = (*pod.blueprint.shape.pod).clone();
        let gated = pod.has_our_gate && !pod.ours_to_bind;
        let unready = storage.resolve(&pod.namespace, claims, gated, &mut shape);
        self.resolved = Some(Box::new((shape.into(), unready)));
    }

    /// Why it could not be bound even if it had a slot.
    pub(crate) fn blocker(&self) -> Option<Reason> {
        let gated = self.digest.other_gate.as_ref().map(|gate| {
            let pod = &self.digest.id.name;
            let message = format!("pod {pod} has the scheduling gate {gate}");
            Reason::new(ReasonCode::SchedulingGate, message)
        });
        let excess = self.digest.blueprint.excess.as_deref().cloned();
        let blocker = (excess.or(gated)).or_else(|| self.resolved.as_ref()?.1.clone());
        blocker.filter(|_| self.is_waiting())
    }

    /// The workload that its keys, its group and its owner now put it in.
    pub(super) fn proper_home(&self) -> WorkloadKey {
        let (kind, id) = match (&self.asks.keys.group, &self.digest.owner) {
            (Some(group), _) => (WorkloadKind::Group, group.as_str().into()),
            (None, _) if let Some(group) = &self.group => (WorkloadKind::Group, group.id.clone()),
            (None, Some(owner)) if owner.kind == OwnerKind::Suspendable => {
                return owner.id.job_key();
            }
            _ => (WorkloadKind::Pod, self.digest.id.uid.clone().into()),
        };
        WorkloadKey {
            kind,
            namespace: self.digest.namespace.clone(),
            id,
        }
    }
}

/// Keeps what cannot be undone, which a watch event older than our own write would lack.
pub(super) fn keep_irreversible(new: &mut PodDigest, old: &PodDigest) {
    new.id = old.id.clone();
    new.ours |= old.ours;
    new.node = new.node.take().or_else(|| old.node.clone());
    new.has_our_gate &= old.has_our_gate;
    new.pin = new.pin.take().or_else(|| old.pin.clone());
    new.ending = old.ending.clone().or(new.ending.take());
}
