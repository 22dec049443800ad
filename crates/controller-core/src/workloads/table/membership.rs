//! The changes to the table of workloads that add, move and remove pods, Jobs and workloads.

use std::{mem::replace, sync::Arc};

use sluice_model::{Ending, Phase, PodUid, Time, WorkloadKey, WorkloadKind};

use super::{Grouping, OWNER_PATIENCE, Sample, Scope, Tombstone, Workloads};
use crate::{
    digest::{JobDigest, OwnerDigest, OwnerId, OwnerKind, PodDigest},
    dirty::{Dirty, InventoryItem, Mark, Update},
    tables::{Change, link, unlink},
    workloads::{
        jobs::Edit,
        pod::{GroupRef, Pod, keep_irreversible},
    },
};

/// How many endings are kept while the queue is out of reach.
const MOST_TOMBSTONES: usize = 100_000;

/// Marks what depends on a pod that is not ours: its node, and its Job's wish for slots.
fn mark_around(pod: &Pod, dirty: &mut Dirty) {
    if pod.unmanaged_on().is_some() {
        dirty.mark(InventoryItem::UnmanagedPod(pod.digest.id.uid.clone()));
    }
    if let Some(node) = pod.unmanaged_site() {
        dirty.mark(Mark::Arrivals(node.clone()));
    }
    if let Some(owner) = pod.digest.owner.as_ref().filter(|_| !pod.digest.ours) {
        dirty.workload(&owner.id.job_key());
    }
}

impl Workloads {
    pub(crate) fn observe_pod(
        &mut self,
        change: Change<PodUid, Box<PodDigest>>,
        scope: &mut Scope<impl Grouping>,
    ) {
        let (uid, digest, ending) = match change {
            Change::Put(uid, digest) => (uid, Some(digest), None),
            Change::Deleted(uid, digest) => (uid, Some(digest), Some(Ending::Deleted)),
            Change::Vanished(uid) => (uid, None, Some(Ending::Vanished)),
        };
        if let Some(mut digest) = digest {
            // One copy of the text serves the watch, the tables and the workload's key.
            digest.id.uid = uid.clone();
            self.put_pod(*digest, scope);
        }
        if let Some(ending) = ending {
            self.bury_pod(uid.clone(), ending, scope);
        }
        scope.dirty.mark(Update::Pod(uid));
    }

    fn put_pod(&mut self, mut digest: PodDigest, scope: &mut Scope<impl Grouping>) {
        let uid = digest.id.uid.clone();
        let known = self.pods.get(&uid);
        if let Some(known) = known {
            keep_irreversible(&mut digest, &known.digest);
            if digest == known.digest {
                return;
            }
        }
        if !digest.ours && digest.finished.is_some() {
            return self.remove_pod(&uid, scope.dirty);
        }
        let mut pod = match self.take_pod(&uid, scope.dirty) {
            Some(mut pod) => {
                if pod.digest.blueprint.shape.id != digest.blueprint.shape.id {
                    pod.resolved = None;
                }
                pod.digest = digest;
                pod
            }
            None => Box::new(Pod::new(digest)),
        };
        if let Some(owner) = &pod.digest.owner {
            link(&mut self.owned_pods, &owner.id, uid.clone());
        }
        pod.succeeded_unasked |=
            pod.digest.finished == Some(Phase::Succeeded) && !pod.digest.deleting;
        pod.awaits_owner &= !self.owners.inheritance(pod.digest.owner.as_ref()).1;
        if pod.awaits_owner {
            self.orphanings.set(scope.now + OWNER_PATIENCE, uid.clone());
        }
        mark_around(&pod, scope.dirty);
        if let Some(node) = pod.unmanaged_site() {
            link(&mut self.unmanaged_pods, node, uid.clone());
        }
        self.pods.insert(uid.clone(), pod);
        self.rehome(&uid, scope);
    }

    /// Takes a pod out of everything but its workload.
    fn take_pod(&mut self, uid: &PodUid, dirty: &mut Dirty) -> Option<Box<Pod>> {
        let pod = self.pods.remove(uid)?;
        if let Some(node) = pod.unmanaged_site() {
            unlink(&mut self.unmanaged_pods, node, uid);
        }
        if let Some(owner) = &pod.digest.owner {
            unlink(&mut self.owned_pods, &owner.id, uid);
        }
        mark_around(&pod, dirty);
        Some(pod)
    }

    pub(crate) fn remove_pod(&mut self, uid: &PodUid, dirty: &mut Dirty) {
        let Some(pod) = self.take_pod(uid, dirty) else {
            return;
        };
        if let Some(workload) = pod.home.and_then(|key| self.all.get_mut(&key)) {
            workload.members.remove(uid);
        }
        dirty.mark(Update::Pod(uid.clone()));
    }

    /// Keeps a pod that is gone until the queue has heard how it ended.
    fn bury_pod(&mut self, uid: PodUid, how: Ending, scope: &mut Scope<impl Grouping>) {
        self.stop_awaiting_owner(&uid, scope);
        let Some(pod) = self.pods.get_mut(&uid) else {
            return;
        };
        let Some(home) = pod.home.clone() else {
            return self.remove_pod(&uid, scope.dirty);
        };
        pod.gone = Some(pod.digest.ending.clone().unwrap_or(how));
        scope.dirty.workload(&home);
        self.entomb(Tombstone::Pod(uid), scope);
    }

    fn stop_awaiting_owner(&mut self, uid: &PodUid, scope: &mut Scope<impl Grouping>) {
        if let Some(pod) = self.pods.get_mut(uid).filter(|pod| pod.awaits_owner) {
            pod.awaits_owner = false;
            self.rehome(uid, scope);
        }
    }

    pub(crate) fn tick(&mut self, scope: &mut Scope<impl Grouping>) {
        self.jobs.tick(scope.now);
        while let Some(uid) = self.orphanings.pop(scope.now) {
            self.stop_awaiting_owner(&uid, scope);
        }
    }

    /// Readies the table for the snapshot of a new stream.
    pub(crate) fn start_over(&mut self, scope: &mut Scope<impl Grouping>) {
        for workload in self.all.values_mut() {
            (workload.heard.progress, workload.heard.reason) = (None, None);
        }
        // Another controller may have reported these, so they cannot be left out.
        let awaiting = self.pods.iter().filter(|(_, pod)| pod.awaits_owner);
        for uid in Vec::from_iter(awaiting.map(|(uid, _)| uid.clone())) {
            self.stop_awaiting_owner(&uid, scope);
        }
    }

    fn group_of(&self, pod: &Pod, grouping: &impl Grouping) -> Option<Arc<GroupRef>> {
        let owner = pod
            .digest
            .owner
            .as_ref()
            .filter(|it| it.kind == OwnerKind::Suspendable);
        match owner.map(|owner| self.jobs.get(&owner.id)) {
            // Owners are deleted before their pods, which should not change workload on the way out.
            Some(None) if pod.home.is_some() => pod.group.clone(),
            // Its slots were booked for the Job.
            Some(Some(job)) if job.digest.mark.is_some() => None,
            _ => grouping.group_of(pod, self).map(Arc::new),
        }
    }

    /// Works out a pod's keys and workload afresh, and marks that workload.
    fn rehome(&mut self, uid: &PodUid, scope: &mut Scope<impl Grouping>) {
        let Some(pod) = self.pod(uid).filter(|pod| pod.digest.ours) else {
            return;
        };
        let (inherited, complete) = self.owners.inheritance(pod.digest.owner.as_ref());
        let group = self.group_of(pod, &scope.grouping);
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
        let group = replace(
            &mut pod.group,
            group.filter(|_| pod.asks.keys.group.is_none()),
        );
        let mut home = pod.proper_home();
        // In another workload it would be adopted afresh, with a new queue and a new time limit.
        let is_placed = pod.digest.node.is_some() || pod.digest.pin.is_some();
        if let Some(kept) = pod.home.as_ref().filter(|it| is_placed && **it != home) {
            (home, pod.asks, pod.group) = (kept.clone(), asks, group);
        }
        let former = pod.home.replace(home.clone());
        if former.as_ref() != Some(&home) {
            let workload = self.all.entry(home.clone()).or_default();
            workload.members.insert(uid.clone());
            workload.group = pod.group.clone();
            let pod = &pod.digest;
            let job = OwnerId::of_job(&home).and_then(|id| self.jobs.get(&id));
            if workload.name.is_empty() {
                workload.created_at = pod.created_at;
                workload.name = match home.kind {
                    _ if let Some(group) = &workload.group => group.name.clone(),
                    WorkloadKind::Group => {
                        let owner = pod.owner.as_ref().map(|owner| &*owner.id.uid);
                        sluice_workloads::keys::group_name(&home.id, owner).into()
                    }
                    // A Job that is older than its namespace's opt-in has no workload until now.
                    _ if let Some(job) = job => job.digest.name.clone(),
                    _ => pod.id.name.clone(),
                };
            }
            let set = job.map_or(0, |job| job.digest.set_of(&pod.blueprint.shape().labels));
            let is_newer = |it: &Sample| it.set == set && it.created_at > pod.created_at;
            if home.kind == WorkloadKind::Suspendable && !workload.samples.iter().any(is_newer) {
                workload.samples.retain(|it| it.set != set);
                workload.samples.reserve_exact(1);
                workload.samples.push(Sample {
                    set,
                    created_at: pod.created_at,
                    blueprint: pod.blueprint.clone(),
                });
            }
            if let Some(former) = former {
                self.leave(uid, former, &home, scope);
            }
        }
        if let Some((workload, pod)) = self.all.get_mut(&home).zip(self.pods.get(uid)) {
            let attempt_token = pod.digest.submitted.as_ref().map(|it| &it.attempt_token);
            workload.attempt_token = workload
                .attempt_token
                .take()
                .or_else(|| attempt_token.cloned());
            workload.failure = workload.failure.max(pod.digest.failure);
        }
        scope.dirty.workload(&home);
    }

    fn leave(
        &mut self,
        uid: &PodUid,
        former: WorkloadKey,
        home: &WorkloadKey,
        scope: &mut Scope<impl Grouping>,
    ) {
        let Some(workload) = self.all.get_mut(&former) else {
            return;
        };
        workload.members.remove(uid);
        if !workload.announced {
            self.drop_if_empty(&former, scope);
        }
        scope.dirty.workload(&former);
        scope.dirty.mark(Mark::Together([former, home.clone()]));
    }

    pub(crate) fn observe_owner(
        &mut self,
        change: Change<OwnerId, OwnerDigest>,
        scope: &mut Scope<impl Grouping>,
    ) {
        match change.outcome() {
            (id, Some(digest)) => {
                if self.owners.put(&id, digest) {
                    self.rehome_under(&id, scope);
                }
            }
            (id, None) => self.owners.remove(&id),
        }
    }

    /// Works out afresh the keys and workloads of all that an owner owns, however indirectly.
    pub(crate) fn rehome_under(&mut self, owner: &OwnerId, scope: &mut Scope<impl Grouping>) {
        for id in self.owners.family(owner) {
            self.track_job(&id, scope.dirty);
            let pods = self.owned_pods.get(&id).cloned();
            pods.iter()
                .flatten()
                .for_each(|pod| self.rehome(pod, scope));
        }
    }

    pub(crate) fn observe_job(
        &mut self,
        change: Change<OwnerId, Box<JobDigest>>,
        scope: &mut Scope<impl Grouping>,
    ) {
        let known = self
            .jobs
            .get(change.id())
            .map_or(0, |job| job.digest.generation);
        match change {
            // An event older than the answer to our own patch would undo it.
            Change::Put(_, digest) if known > digest.generation => {}
            Change::Put(id, digest) => self.put_job(&id, *digest, scope),
            Change::Deleted(id, digest) => {
                self.put_job(&id, *digest, scope);
                self.bury_job(id, scope);
            }
            Change::Vanished(id) => self.bury_job(id, scope),
        }
    }

    /// Takes in the API server's answer to a patch, unless the watch got there first.
    pub(crate) fn mark_patched(
        &mut self,
        key: &WorkloadKey,
        digest: JobDigest,
        scope: &mut Scope<impl Grouping>,
    ) {
        let known = self.open_job(key).map(|job| job.digest.generation);
        if let Some(id) =
            OwnerId::of_job(key).filter(|_| known.is_some_and(|n| n < digest.generation))
        {
            self.put_job(&id, digest, scope);
        }
    }

    fn put_job(&mut self, id: &OwnerId, digest: JobDigest, scope: &mut Scope<impl Grouping>) {
        let as_owner = digest.as_owner.clone();
        match (self.jobs.put(id, digest), self.all.get_mut(&id.job_key())) {
            (Edit::Nothing, _) => return,
            (Edit::Template, Some(workload)) => workload.samples.clear(),
            _ => {}
        }
        self.observe_owner(Change::Put(id.clone(), as_owner), scope);
        self.track_job(id, scope.dirty);
    }

    /// Gives a Job a workload if it should have one, and marks that.
    fn track_job(&mut self, id: &OwnerId, dirty: &mut Dirty) {
        let Some(job) = self.jobs.get(id) else { return };
        let key = id.job_key();
        // One that bears our mark waits for us, so it must at least be told why in vain.
        let queues_itself = job.digest.mark.is_some() || !self.queues_as_pods(job);
        if job.digest.ours && queues_itself {
            self.all.entry(key.clone()).or_default();
        }
        if let Some(workload) = self.all.get_mut(&key) {
            workload.name = job.digest.name.clone();
            workload.created_at = job.digest.created_at;
            let attempt_token = job.digest.submitted.as_ref().map(|it| &it.attempt_token);
            workload.attempt_token = workload
                .attempt_token
                .take()
                .or_else(|| attempt_token.cloned());
            dirty.workload(&key);
        }
        // The minimum of the group that its pods are in may depend on it.
        if let Some(home) = self
            .pods_of(id)
            .next()
            .filter(|pod| pod.group.is_some())
            .and_then(|pod| pod.home.as_ref())
        {
            dirty.workload(home);
        }
    }

    /// Keeps a Job that is gone until the queue has heard how it ended.
    fn bury_job(&mut self, id: OwnerId, scope: &mut Scope<impl Grouping>) {
        self.owners.remove(&id);
        let key = id.job_key();
        if self.all.contains_key(&key) && self.jobs.mark_gone(&id) {
            scope.dirty.workload(&key);
            self.entomb(Tombstone::Job(id), scope);
        } else {
            self.jobs.remove(&id);
        }
    }

    /// Gives a group a workload if an object declares it, with that object's name and age.
    pub(crate) fn declare(
        &mut self,
        key: &WorkloadKey,
        declared: Option<(Arc<str>, Time)>,
        scope: &mut Scope<impl Grouping>,
    ) {
        if let Some(declared) = declared {
            let workload = self.all.entry(key.clone()).or_default();
            (workload.name, workload.created_at) = declared;
        } else if self.get(key).is_some_and(|it| !it.announced) {
            self.drop_if_empty(key, scope);
        }
        scope.dirty.workload(key);
    }

    pub(crate) fn drop_if_empty(&mut self, key: &WorkloadKey, scope: &mut Scope<impl Grouping>) {
        let is_empty = self.get(key).is_some_and(|it| it.members.is_empty());
        if is_empty && self.existing_job(key).is_none() && !scope.grouping.is_declared(key, self) {
            self.all.remove(key);
            OwnerId::of_job(key)
                .iter()
                .for_each(|id| self.jobs.remove(id));
            unlink(&mut self.claimants, &key.namespace, key);
            scope.dirty.mark(Update::Dropped(key.clone()));
        }
    }

    /// Clears away the tombstones of objects that a commit has let go.
    pub(crate) fn sweep_tombstones(&mut self) {
        while (self.tombstones.front()).is_some_and(|(_, oldest)| self.home_of(oldest).is_none()) {
            self.tombstones.pop_front();
        }
    }

    fn home_of(&self, tombstone: &Tombstone) -> Option<WorkloadKey> {
        match tombstone {
            Tombstone::Pod(uid) => self.pods.get(uid)?.home.clone(),
            Tombstone::Job(id) => self.jobs.get(id).map(|_| id.job_key()),
        }
    }

    fn entomb(&mut self, tombstone: Tombstone, scope: &mut Scope<impl Grouping>) {
        self.tombstones.push_back((scope.now, tombstone));
        while self.tombstones.len() > MOST_TOMBSTONES {
            self.forget_oldest(scope);
        }
    }

    /// For a standby: the active controller has had time to report what was deleted this long ago.
    pub(crate) fn forget_deletions(
        &mut self,
        age: std::time::Duration,
        scope: &mut Scope<impl Grouping>,
    ) {
        while self
            .tombstones
            .front()
            .is_some_and(|(at, _)| *at + age < scope.now)
        {
            self.forget_oldest(scope);
        }
    }

    fn forget_oldest(&mut self, scope: &mut Scope<impl Grouping>) {
        let oldest = self.tombstones.pop_front();
        // With a stream open, a commit will see to it.
        let Some((_, oldest)) = oldest.filter(|_| !scope.is_reporting) else {
            return;
        };
        let home = self.home_of(&oldest);
        if let Tombstone::Pod(uid) = &oldest {
            self.remove_pod(uid, scope.dirty);
        }
        home.iter().for_each(|key| self.drop_if_empty(key, scope));
    }
}
