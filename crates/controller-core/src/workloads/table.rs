//! The table of workloads: what can be read from it, and what is noted in it.

mod membership;

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use sluice_model::fair::Slots;
use sluice_model::{
    Attempt, AttemptToken, Namespace, NodeName, Notice, PodUid, Progress, Report, Time, WorkloadKey,
};
use sluice_workloads::{Asks, FailedExit, Storage, Wanted};

use super::{
    heard::Heard,
    jobs::{Job, Jobs},
    owners::Owners,
    pod::{GroupRef, Pod},
};
use crate::{
    digest::{Blueprint, Digester, OwnerId, Size, Template, TemplateId},
    dirty::{Dirty, InventoryItem, Update},
    request::{CleanupTask, Eviction, Write},
    tables::{Map, Set, link},
    time::{Instant, Timers},
};

/// How long a pod waits for the watch to show its owner. Watches of different kinds are seldom this
/// far apart, so by then the owner is taken not to exist.
pub(crate) const OWNER_PATIENCE: Duration = Duration::from_secs(3);

/// What the table must ask the adapters.
pub(crate) trait Grouping {
    fn group_of(&self, pod: &Pod, workloads: &Workloads) -> Option<GroupRef>;
    /// Whether an object declares this group, so that it is a workload even with no pods.
    fn is_declared(&self, key: &WorkloadKey, workloads: &Workloads) -> bool;
}

/// What a change of membership needs from outside the table.
pub(crate) struct Scope<'a, G> {
    pub(crate) grouping: G,
    pub(crate) dirty: &'a mut Dirty,
    pub(crate) now: Instant,
    /// Whether there is a stream to the queue, whose commits will clear tombstones away.
    pub(crate) is_reporting: bool,
}

#[derive(Debug, Default)]
pub struct Workload {
    pub name: Arc<str>,
    pub created_at: Time,
    /// For a group that some other resource defines, how its newest pod names it.
    pub group: Option<Arc<GroupRef>>,
    pub heard: Heard,
    /// Read from its objects, and kept when they are gone.
    pub(crate) attempt_token: Option<AttemptToken>,
    /// How the last of its containers to fail did so. This too is kept when its pod is gone.
    pub(crate) failure: Option<FailedExit>,
    /// The attempt to echo to the queue.
    pub(crate) attempt: Attempt,
    /// Includes pods that are gone, until the queue has committed that.
    members: BTreeSet<PodUid>,
    /// For each of a Job's pod sets, its newest real pod since the templates last changed.
    samples: Vec<Sample>,
    /// Whether the queue may have heard of it.
    announced: bool,
}

#[derive(Debug)]
struct Sample {
    set: usize,
    created_at: Time,
    blueprint: Blueprint,
}

/// A deleted object that is kept until the queue knows how it ended.
#[derive(Debug)]
enum Tombstone {
    Pod(PodUid),
    Job(OwnerId),
}

#[derive(Debug, Default)]
pub struct Workloads {
    /// Boxed, as are the pods, since a table has up to twice the room that it needs.
    all: Map<WorkloadKey, Box<Workload>>,
    pods: Map<PodUid, Box<Pod>>,
    jobs: Jobs,
    owners: Owners,
    owned_pods: Map<OwnerId, Set<PodUid>>,
    /// Other schedulers' pods, by the node that they are on or going to.
    unmanaged_pods: Map<NodeName, Set<PodUid>>,
    /// Workloads whose reports depend on their namespace's volume or device claims.
    claimants: Map<Namespace, Set<WorkloadKey>>,
    tombstones: VecDeque<(Instant, Tombstone)>,
    /// When each pod stops waiting for its owner.
    orphanings: Timers<PodUid>,
}

impl Workloads {
    pub fn get(&self, key: &WorkloadKey) -> Option<&Workload> {
        self.all.get(key).map(Box::as_ref)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&WorkloadKey, &Workload)> {
        self.all.iter().map(|(key, workload)| (key, &**workload))
    }

    /// Every pod that is kept, whoever's it is.
    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().map(Box::as_ref)
    }

    /// A pod that still exists.
    pub fn pod(&self, uid: &PodUid) -> Option<&Pod> {
        self.kept_pod(uid).filter(|pod| pod.gone.is_none())
    }

    /// A pod that exists, or whose end the queue has yet to commit.
    pub fn kept_pod(&self, uid: &PodUid) -> Option<&Pod> {
        self.pods.get(uid).map(Box::as_ref)
    }

    /// A workload's pods that still exist.
    pub fn members(&self, key: &WorkloadKey) -> impl Iterator<Item = &Pod> + use<'_> {
        self.all_members(key).filter(|pod| pod.gone.is_none())
    }

    /// The same, with those whose end the queue has yet to commit.
    pub fn all_members(&self, key: &WorkloadKey) -> impl Iterator<Item = &Pod> + use<'_> {
        let members = self.all.get(key).into_iter().flat_map(|w| &w.members);
        members.filter_map(|uid| self.kept_pod(uid))
    }

    pub fn pods_of(&self, owner: &OwnerId) -> impl Iterator<Item = &Pod> + use<'_> {
        let uids = self.owned_pods.get(owner).into_iter().flatten();
        uids.filter_map(|uid| self.kept_pod(uid))
    }

    pub(crate) fn count_pods_of(&self, owner: &OwnerId) -> usize {
        self.owned_pods.get(owner).map_or(0, Set::len)
    }

    /// Other schedulers' pods that are on this node, or going there.
    pub(crate) fn unmanaged_pods_at(&self, node: &NodeName) -> Vec<&Pod> {
        let uids = self.unmanaged_pods.get(node).into_iter().flatten();
        uids.filter_map(|uid| self.kept_pod(uid)).collect()
    }

    /// An owner's own keys. Absent if it does not exist.
    pub fn asks_of(&self, owner: &OwnerId) -> Option<&Arc<Asks>> {
        self.owners.get(owner).map(|it| &it.asks)
    }

    pub fn jobs_of(&self, owner: &OwnerId) -> impl Iterator<Item = &Job> + use<'_> {
        self.owners
            .children(owner)
            .filter_map(|id| self.jobs.get(id))
    }

    pub fn job_by_id(&self, id: &OwnerId) -> Option<&Job> {
        self.jobs.get(id)
    }

    /// The Job behind a workload, even if it has been deleted.
    pub fn job(&self, key: &WorkloadKey) -> Option<&Job> {
        self.jobs.get(&OwnerId::of_job(key)?)
    }

    /// The Job behind a workload, if it has not been deleted.
    pub fn existing_job(&self, key: &WorkloadKey) -> Option<&Job> {
        self.job(key).filter(|job| !job.gone)
    }

    /// The Job behind a workload, if it has not ended.
    pub fn open_job(&self, key: &WorkloadKey) -> Option<&Job> {
        self.job(key).filter(|job| job.digest.ending.is_none())
    }

    /// A Job's keys, in the order in which its pods will inherit them.
    pub fn job_asks(&self, job: &Job) -> Arc<Asks> {
        let own = &job.digest.as_owner;
        let (inherited, _) = self.owners.inheritance(own.owner.as_ref());
        job.digest.template_asks.or(&own.asks).or(&inherited)
    }

    /// Whether a Job's pods queue in some group, in place of the Job itself.
    pub(crate) fn queues_as_pods(&self, job: &Job) -> bool {
        let digest = &job.digest;
        digest.joins_a_group
            || digest.is_managed_elsewhere
            || self.job_asks(job).keys.group.is_some()
    }

    /// The slots that each of a Job's pod sets wants.
    pub(crate) fn slots_by_set(&self, key: &WorkloadKey) -> Vec<u32> {
        let Some((job, id)) = self.open_job(key).zip(OwnerId::of_job(key)) else {
            return Vec::new();
        };
        let mut counts = vec![(0u32, 0u32); job.digest.pod_sets.len()];
        for pod in self.pods_of(&id).filter(|pod| pod.is_active()) {
            if let Some((ours, others)) =
                counts.get_mut(job.digest.set_of(&pod.digest.blueprint.shape().labels))
            {
                let is_ours = pod.digest.ours && pod.home.iter().all(|home| home == key);
                let count = if is_ours { ours } else { others };
                *count = count.saturating_add(1);
            }
        }
        let sets = job.digest.pod_sets.iter().zip(counts);
        let wanted = sets.map(|(set, (ours, others))| match set.wanted {
            Wanted::Slots(slots) => slots.saturating_sub(others),
            Wanted::Remaining(most) => ours.min(most),
        });
        wanted.collect()
    }

    /// The slots that a Job wants in all, and how many of them must start together.
    pub(crate) fn slots_wanted(&self, key: &WorkloadKey) -> (u32, u32) {
        let wanted = self
            .slots_by_set(key)
            .into_iter()
            .fold(0, u32::saturating_add);
        (
            wanted,
            self.open_job(key)
                .map_or(0, |job| self.minimum_of(job, wanted)),
        )
    }

    /// How many of the pods that a Job wants must start together.
    pub(crate) fn minimum_of(&self, job: &Job, wanted: u32) -> u32 {
        self.job_asks(job)
            .keys
            .min_available
            .unwrap_or(wanted)
            .min(wanted)
    }

    /// What the next pod of one of a Job's sets is likely to ask for.
    pub(crate) fn expected(&self, key: &WorkloadKey, set: usize) -> Option<&Blueprint> {
        let sample = self.get(key)?.samples.iter().find(|it| it.set == set);
        let template = || Some(&self.job(key)?.size(set)?.blueprint);
        sample.map(|it| &it.blueprint).or_else(template)
    }

    /// When the newest of a namespace's objects that name a submitter was created.
    pub(crate) fn last_signed(&self, namespace: &Namespace) -> Option<Time> {
        let pods = self
            .pods()
            .map(|pod| (&pod.digest.namespace, &pod.digest.asks));
        let owners = self.owners.iter().map(|(id, it)| (&id.namespace, &it.asks));
        let inside = pods.chain(owners).filter(|(its, _)| *its == namespace);
        inside
            .filter_map(|(_, asks)| Some(asks.submitter.as_ref()?.1))
            .max()
    }

    /// Sizes a Job's templates or asks for that, and returns whether the workload can be described now.
    pub(crate) fn ensure_size(&mut self, key: &WorkloadKey) -> bool {
        let is_sized = OwnerId::of_job(key).is_none_or(|id| self.jobs.ensure_size(&id));
        is_sized
            || self
                .pod_sets(key)
                .all(|set| self.expected(key, set).is_some())
    }

    /// The index of each of a Job's pod sets.
    pub(crate) fn pod_sets(&self, key: &WorkloadKey) -> std::ops::Range<usize> {
        0..self.job(key).map_or(0, |job| job.digest.pod_sets.len())
    }

    /// The same, but takes templates as they are written if it must.
    pub(crate) fn guess_size(&mut self, key: &WorkloadKey, digester: &Digester) {
        if let Some(id) = OwnerId::of_job(key).filter(|_| !self.ensure_size(key)) {
            self.jobs.guess_size(&id, digester);
        }
    }

    /// A template to size, to be answered with [`Workloads::sized`].
    pub(crate) fn next_to_size(&mut self, slots: &Slots) -> Option<Template> {
        self.jobs.next_to_size(slots)
    }

    pub(crate) fn sized(
        &mut self,
        template: TemplateId,
        size: Size,
        dirty: &mut Dirty,
        now: Instant,
    ) {
        self.jobs.sized(template, size, dirty, now);
    }

    /// Resolves the claims of a workload's pods, and notes whether a change to claims would affect it.
    pub(crate) fn resolve_claims(&mut self, key: &WorkloadKey, storage: &Storage) {
        let mut expected = self.pod_sets(key).filter_map(|set| self.expected(key, set));
        let mut claims = expected.any(|it| !it.claims.is_empty()) && self.open_job(key).is_some();
        drop(expected);
        for uid in self.all.get(key).into_iter().flat_map(|w| &w.members) {
            if let Some(pod) = self.pods.get_mut(uid) {
                pod.resolve(storage);
                claims |= pod.resolved.is_some() && pod.is_waiting();
            }
        }
        if claims {
            link(&mut self.claimants, &key.namespace, key.clone());
        }
    }

    pub(crate) fn resolve_unmanaged_pod(&mut self, uid: &PodUid, storage: &Storage) {
        if let Some(pod) = self
            .pods
            .get_mut(uid)
            .filter(|pod| pod.unmanaged_on().is_some())
        {
            pod.resolve(storage);
        }
    }

    /// Makes every pod's claims be resolved afresh.
    pub(crate) fn unresolve_claims(&mut self, dirty: &mut Dirty) {
        for (uid, pod) in &mut self.pods {
            match (pod.resolved.take(), &pod.home) {
                (None, _) => {}
                (_, Some(key)) => dirty.workload(key),
                (_, None) => dirty.mark(InventoryItem::UnmanagedPod(uid.clone())),
            }
        }
        self.mark_claimants(None, dirty);
    }

    /// Those of one namespace, or of all. Each is noted again when it is next described.
    pub(crate) fn mark_claimants(&mut self, namespace: Option<&Namespace>, dirty: &mut Dirty) {
        let keys = match namespace {
            Some(namespace) => Vec::from_iter(self.claimants.remove(namespace).unwrap_or_default()),
            None => self.claimants.drain().flat_map(|(_, keys)| keys).collect(),
        };
        keys.iter().for_each(|key| dirty.workload(key));
    }

    /// Returns whether the queue must hear of it.
    pub(crate) fn set_attempt(&mut self, key: &WorkloadKey, attempt: Attempt) -> bool {
        let Some(workload) = self.all.get_mut(key) else {
            return false;
        };
        let before = std::mem::replace(&mut workload.attempt, attempt);
        before != attempt && attempt > Attempt::FIRST
    }

    /// Notes a write that has succeeded, so that nothing need wait for the watch to show it.
    pub(crate) fn mark_written(&mut self, namespace: &Namespace, write: &Write, dirty: &mut Dirty) {
        let Some(id) = write
            .pod()
            .filter(|_| !matches!(write, Write::Confirm { .. }))
        else {
            return;
        };
        if let Write::Evict(..) | Write::Hurry(..) | Write::Disrupt(_) = write {
            dirty.mark(Update::Evicted(namespace.clone(), id.clone()));
        }
        let Some(pod) = self.pods.get_mut(&id.uid) else {
            return;
        };
        match write {
            Write::Bind(to) | Write::BindToSlurm(to, _) => pod.digest.node = Some(to.node.clone()),
            Write::Pin(to) => {
                (pod.digest.has_our_gate, pod.digest.pin) = (false, Some(to.node.clone()))
            }
            Write::Evict(_, how) => pod.evicted = Some(*how),
            Write::Disrupt(it) => {
                pod.disrupted = true;
                pod.evicted = pod.evicted.max(it.grace.map(|_| Eviction::Graceful));
            }
            Write::Hurry(_, seconds) => pod.digest.deletion_grace = Some(*seconds),
            Write::Job(..) | Write::Confirm { .. } => {}
        }
        pod.home.iter().for_each(|home| dirty.workload(home));
    }

    /// The same, for a cleanup.
    pub(crate) fn mark_cleaned(&mut self, task: &CleanupTask, dirty: &mut Dirty) {
        match task {
            CleanupTask::DeletePod(uid) => {
                if let Some(pod) = self.pods.get_mut(uid) {
                    pod.evicted = Some(Eviction::Graceful);
                    pod.home.iter().for_each(|home| dirty.workload(home));
                }
            }
            CleanupTask::ReleasePod(uid) => {
                if let Some(marks) = self
                    .pods
                    .get_mut(uid)
                    .and_then(|it| it.digest.submitted.as_mut())
                {
                    marks.has_finalizer = false;
                }
            }
            CleanupTask::ReleaseJob(key) => OwnerId::of_job(key)
                .iter()
                .for_each(|id| self.jobs.mark_released(id)),
        }
    }

    /// Notes a workload's newest report, and whether it is being sent.
    pub(crate) fn mark_described(&mut self, report: &Report, is_sent: bool, dirty: &mut Dirty) {
        if let Some(workload) = self.all.get_mut(&report.key) {
            workload.heard.reflect(report);
            workload.announced |= is_sent;
            dirty.mark(Update::Described(report.key.clone()));
        }
    }

    pub(crate) fn hear_progress(&mut self, mut progress: Progress, dirty: &mut Dirty) {
        // Its own copy of the key would be kept for as long as the job runs.
        if let Some((key, _)) = self.all.get_key_value(&progress.key) {
            progress.key = key.clone();
        }
        if let Some(workload) = self.all.get_mut(&progress.key) {
            dirty.mark(Update::Progress(progress.key.clone()));
            workload.heard.hear(progress);
        }
    }

    pub(crate) fn hear_reason(&mut self, Notice { key, reason }: &Notice, dirty: &mut Dirty) {
        if let Some(workload) = self.all.get_mut(key) {
            workload.heard.reason = Some(reason.clone());
            dirty.mark(Update::Reason(key.clone()));
        }
    }

    pub(crate) fn next_wake(&self) -> Option<Instant> {
        self.orphanings
            .due()
            .into_iter()
            .chain(self.jobs.next_wake())
            .min()
    }

    /// Whether nothing at all is kept.
    #[cfg(test)]
    pub(crate) fn is_empty(&self) -> bool {
        self.all.is_empty()
            && self.pods.is_empty()
            && self.jobs.is_empty()
            && self.tombstones.is_empty()
            && self.owned_pods.is_empty()
            && self.owners.iter().next().is_none()
    }
}
