//! Pods, the keys that they inherit, and the workloads that they belong to.

use std::{
    mem::replace,
    sync::Arc,
    time::{Duration, Instant},
};

use sluice_model::{
    Ending, NodeName, Phase, PodUid, Reason, ReasonCode, ServiceId, WorkloadKey, WorkloadKind,
};
use sluice_workloads::Storage;

use super::{Change, Index, Timer, Tombstone, gangs::Tie, jobs::job_id, link, unlink};
use crate::digest::{Asks, Owner, OwnerDigest, OwnerId, OwnerKind, PodDigest, Shape};

/// Watches of different kinds are seldom this far apart, so by then the owner is taken not to exist.
pub(super) const OWNER_PATIENCE: Duration = Duration::from_secs(3);
/// Real chains are two long. A made-up one may be a cycle.
const LONGEST_CHAIN: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Eviction {
    /// Once it is being deleted, nothing would show that its success came first.
    UnlessSucceeded,
    Graceful,
    /// Without waiting for a kubelet to confirm.
    Forced,
}

#[derive(Debug)]
pub(crate) struct Pod {
    pub(crate) digest: PodDigest,
    /// Its workload. Absent if it is not ours, or while it awaits its owner.
    pub(crate) home: Option<WorkloadKey>,
    pub(crate) evicted: Option<Eviction>,
    /// Whether it has been told that it is preempted.
    pub(crate) disrupted: bool,
    /// Its own keys over its owners'.
    pub(super) asks: Arc<Asks>,
    pub(super) tie: Option<Arc<Tie>>,
    /// The reason that its `PodScheduled` condition was last given.
    pub(super) told: Option<&'static str>,
    /// Whether it has been seen to be deleted from its node.
    pub(super) has_left: bool,
    /// Whether it was seen to succeed before any deletion. One that is told to stop may exit with 0 too.
    pub(super) succeeded_unasked: bool,
    inherited: Arc<Asks>,
    awaits_owner: bool,
    /// For a pod with claims, its shape with theirs, and why they are not ready.
    pub(super) resolved: Option<Box<(Shape, Option<Reason>)>>,
    /// How it went, once the API server no longer has it.
    pub(super) gone: Option<Ending>,
}

impl Pod {
    /// Absent if it has no place among its workload's members: it was deleted, and holds no node.
    pub(crate) fn phase(&self) -> Option<Phase> {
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

    pub(crate) fn is_waiting(&self) -> bool {
        self.phase() == Some(Phase::Waiting)
    }

    pub(crate) fn is_placed(&self) -> bool {
        matches!(self.phase(), Some(Phase::Bound(_) | Phase::Pinned(_)))
    }

    /// Whether it runs or is yet to, and nobody has asked it to stop.
    pub(crate) fn is_active(&self) -> bool {
        self.gone.is_none() && self.digest.finished.is_none() && !self.digest.deleting
    }

    pub(super) fn resides_on(&self) -> Option<&NodeName> {
        self.digest.node.as_ref().filter(|_| !self.digest.ours)
    }

    pub(super) fn service(&self) -> Option<ServiceId> {
        self.digest.owner.as_ref()?.service()
    }

    pub(super) fn shape(&self) -> &Shape {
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

    fn proper_home(&self) -> WorkloadKey {
        let (kind, id) = match (&self.asks.keys.group, &self.digest.owner) {
            (Some(group), _) => (WorkloadKind::Group, group.as_str().into()),
            (None, _) if let Some(tie) = &self.tie => (WorkloadKind::Group, tie.id()),
            (None, Some(owner)) if owner.kind == OwnerKind::Job => return owner.id.job_key(),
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
fn keep_irreversible(new: &mut PodDigest, old: &PodDigest) {
    new.id = old.id.clone();
    new.ours |= old.ours;
    new.node = new.node.take().or_else(|| old.node.clone());
    new.has_our_gate &= old.has_our_gate;
    new.pin = new.pin.take().or_else(|| old.pin.clone());
    new.ending = old.ending.clone().or(new.ending.take());
}

impl Index {
    pub(super) fn observe_pod(&mut self, change: Change<PodUid, Box<PodDigest>>, now: Instant) {
        let (uid, digest, ending) = match change {
            Change::Put(uid, digest) => (uid, Some(digest), None),
            Change::Deleted(uid, digest) => (uid, Some(digest), Some(Ending::Deleted)),
            Change::Vanished(uid) => (uid, None, Some(Ending::Vanished)),
        };
        if let Some(mut digest) = digest {
            // One copy of the text serves the watch, the tables and the workload's key.
            digest.id.uid = uid.clone();
            self.put_pod(*digest, now);
        }
        if let Some(ending) = ending {
            self.bury_pod(uid.clone(), ending, now);
        }
        self.follow_pod(&uid, now);
    }

    fn put_pod(&mut self, mut digest: PodDigest, now: Instant) {
        let uid = digest.id.uid.clone();
        let known = self.pods.get(&uid);
        if let Some(known) = known {
            keep_irreversible(&mut digest, &known.digest);
            if digest == known.digest {
                return;
            }
        }
        if !digest.ours && digest.finished.is_some() {
            return self.remove_pod(&uid);
        }
        let mut pod = match self.take_pod(&uid) {
            Some(mut pod) => {
                if pod.digest.blueprint.shape.id != digest.blueprint.shape.id {
                    pod.resolved = None;
                }
                pod.digest = digest;
                pod
            }
            None => Box::new(Pod {
                awaits_owner: digest.ours,
                digest,
                home: None,
                evicted: None,
                disrupted: false,
                asks: Asks::none(),
                tie: None,
                told: None,
                has_left: false,
                succeeded_unasked: false,
                inherited: Asks::none(),
                resolved: None,
                gone: None,
            }),
        };
        if let Some(owner) = &pod.digest.owner {
            link(&mut self.owned_pods, &owner.id, uid.clone());
        }
        pod.succeeded_unasked |=
            pod.digest.finished == Some(Phase::Succeeded) && !pod.digest.deleting;
        pod.awaits_owner &= !self.inheritance(pod.digest.owner.as_ref()).1;
        if pod.awaits_owner {
            let timer = Timer::StopAwaitingOwner(uid.clone());
            self.timers.insert((now + OWNER_PATIENCE, timer));
        }
        self.touch_around(&pod);
        self.arrivals.add_pod(&pod);
        self.pods.insert(uid.clone(), pod);
        self.rehome(&uid);
    }

    /// Takes a pod out of everything but its workload.
    fn take_pod(&mut self, uid: &PodUid) -> Option<Box<Pod>> {
        let pod = self.pods.remove(uid)?;
        self.forget_seeker(&pod);
        self.arrivals.remove_pod(&pod);
        if let Some(owner) = &pod.digest.owner {
            unlink(&mut self.owned_pods, &owner.id, uid);
        }
        self.touch_around(&pod);
        Some(pod)
    }

    /// Marks what depends on a pod that is not ours: its node, and its Job's wish for slots.
    fn touch_around(&mut self, pod: &Pod) {
        if pod.resides_on().is_some() {
            self.touch_unmanaged_pod(pod.digest.id.uid.clone());
        }
        if let Some(owner) = pod.digest.owner.as_ref().filter(|_| !pod.digest.ours) {
            self.touch(&owner.id.job_key());
        }
    }

    pub(super) fn remove_pod(&mut self, uid: &PodUid) {
        let home = self.take_pod(uid).and_then(|pod| pod.home);
        if let Some(workload) = home.and_then(|key| self.workloads.get_mut(&key)) {
            workload.members.remove(uid);
        }
    }

    fn bury_pod(&mut self, uid: PodUid, how: Ending, now: Instant) {
        self.stop_awaiting_owner(&uid);
        let Some(pod) = self.pods.get_mut(&uid) else {
            return;
        };
        let Some(home) = pod.home.clone() else {
            return self.remove_pod(&uid);
        };
        pod.gone = Some(pod.digest.ending.clone().unwrap_or(how));
        self.touch(&home);
        self.entomb(Tombstone::Pod(uid), now);
    }

    pub(super) fn stop_awaiting_owner(&mut self, uid: &PodUid) {
        if let Some(pod) = self.pods.get_mut(uid).filter(|pod| pod.awaits_owner) {
            pod.awaits_owner = false;
            self.rehome(uid);
        }
    }

    /// The keys of this owner and of those above it, and whether all of them are known.
    pub(super) fn inheritance<'a>(&'a self, mut next: Option<&'a Owner>) -> (Arc<Asks>, bool) {
        let mut asks = Asks::none();
        for _ in 0..LONGEST_CHAIN {
            let Some(owner) = next.filter(|owner| owner.is_watched()) else {
                break;
            };
            let Some(known) = self.owners.get(&owner.id) else {
                return (asks, false);
            };
            asks = asks.or(&known.asks);
            next = known.owner.as_ref();
        }
        (asks, true)
    }

    /// Works out a pod's keys and workload afresh, and marks that workload.
    fn rehome(&mut self, uid: &PodUid) {
        let Some(pod) = self.pod(uid).filter(|pod| pod.digest.ours) else {
            return;
        };
        let (inherited, complete) = self.inheritance(pod.digest.owner.as_ref());
        let tie = self.tie(pod);
        let pod = self.pods.get_mut(uid);
        let Some(pod) = pod.filter(|pod| complete || !pod.awaits_owner) else {
            return;
        };
        pod.awaits_owner = false;
        // Owners are deleted before their pods, which should not change workload on the way out.
        pod.inherited = match complete {
            true => inherited,
            false => inherited.or(&pod.inherited),
        };
        let asks = replace(&mut pod.asks, pod.digest.asks.or(&pod.inherited));
        let tie = replace(&mut pod.tie, tie.filter(|_| pod.asks.keys.group.is_none()));
        let mut home = pod.proper_home();
        // In another workload it would be adopted afresh, with a new queue and a new time limit.
        let is_placed = pod.digest.node.is_some() || pod.digest.pin.is_some();
        if let Some(kept) = pod.home.as_ref().filter(|it| is_placed && **it != home) {
            (home, pod.asks, pod.tie) = (kept.clone(), asks, tie);
        }
        let former = pod.home.replace(home.clone());
        if former.as_ref() != Some(&home) {
            let workload = self.workloads.entry(home.clone()).or_default();
            workload.members.insert(uid.clone());
            workload.tie = pod.tie.clone();
            let pod = &pod.digest;
            if workload.name.is_empty() {
                workload.created_at = pod.created_at;
                workload.name = match home.kind {
                    _ if let Some(tie) = &workload.tie => tie.name().into(),
                    WorkloadKind::Group => {
                        let owner = pod.owner.as_ref().map(|owner| &*owner.id.uid);
                        sluice_workloads::keys::group_name(&home.id, owner).into()
                    }
                    // A Job that is older than its namespace's opt-in has no workload until now.
                    _ if let Some(job) = job_id(&home).and_then(|id| self.jobs.get(&id)) => {
                        job.digest.name.clone()
                    }
                    _ => pod.id.name.clone(),
                };
            }
            let newest = (workload.sample.iter()).all(|sample| sample.0 <= pod.created_at);
            if home.kind == WorkloadKind::Job && newest {
                workload.sample = Some(Box::new((pod.created_at, pod.blueprint.clone())));
            }
            if let Some(former) = former {
                self.leave(uid, former, &home);
            }
        }
        if let Some((workload, pod)) = self.workloads.get_mut(&home).zip(self.pods.get(uid)) {
            let attempt_token = pod.digest.submitted.as_ref().map(|it| &it.attempt_token);
            workload.attempt_token = workload
                .attempt_token
                .take()
                .or_else(|| attempt_token.cloned());
            workload.failure = workload.failure.max(pod.digest.failure);
        }
        self.touch(&home);
    }

    fn leave(&mut self, uid: &PodUid, former: WorkloadKey, home: &WorkloadKey) {
        let Some(workload) = self.workloads.get_mut(&former) else {
            return;
        };
        workload.members.remove(uid);
        if !workload.announced {
            self.drop_if_empty(&former);
        }
        self.touch(&former);
        if let Some(outbox) = &mut self.outbox {
            outbox.together.extend([former, home.clone()]);
        }
    }

    pub(super) fn put_owner(&mut self, id: &OwnerId, digest: OwnerDigest) {
        if self.owners.get(id) == Some(&digest) {
            return;
        }
        self.remove_owner(id);
        if let Some(above) = &digest.owner {
            link(&mut self.owned_owners, &above.id, id.clone());
        }
        self.owners.insert(id.clone(), digest);
        let mut heirs = vec![id.clone()];
        for _ in 0..LONGEST_CHAIN {
            for heir in std::mem::take(&mut heirs) {
                self.track_job(&heir);
                let pods = self.owned_pods.get(&heir).cloned();
                pods.iter().flatten().for_each(|pod| self.rehome(pod));
                heirs.extend(self.owned_owners.get(&heir).into_iter().flatten().cloned());
            }
        }
    }

    pub(super) fn remove_owner(&mut self, id: &OwnerId) {
        if let Some(above) = self.owners.remove(id).and_then(|digest| digest.owner) {
            unlink(&mut self.owned_owners, &above.id, id);
        }
    }

    pub(crate) fn mark_bound(&mut self, uid: &PodUid, node: NodeName) {
        self.amend(uid, |pod| pod.digest.node = Some(node));
    }

    pub(crate) fn mark_pinned(&mut self, uid: &PodUid, node: NodeName) {
        self.amend(uid, |pod| {
            pod.digest.has_our_gate = false;
            pod.digest.pin = Some(node);
        });
    }

    pub(crate) fn mark_evicted(&mut self, uid: &PodUid, how: Eviction) {
        self.amend(uid, |pod| pod.evicted = Some(how));
    }

    pub(crate) fn mark_disrupted(&mut self, uid: &PodUid, deleted: bool) {
        self.amend(uid, |pod| {
            pod.disrupted = true;
            pod.evicted = pod.evicted.max(deleted.then_some(Eviction::Graceful));
        });
    }

    pub(crate) fn mark_hurried(&mut self, uid: &PodUid, seconds: u32) {
        self.amend(uid, |pod| pod.digest.deletion_grace = Some(seconds));
    }

    fn amend(&mut self, uid: &PodUid, change: impl FnOnce(&mut Pod)) {
        let Some(pod) = self.pods.get_mut(uid) else {
            return;
        };
        change(pod);
        if let Some(home) = pod.home.clone() {
            self.touch(&home);
        }
    }
}
