//! All that the controller knows of its cluster, and what the queue has yet to hear. No I/O, no clock.
//!
//! [`Index::observe`] takes in a change and marks what it may affect. [`Index::flush`] describes
//! whatever is marked, and returns the descriptions that differ from those last sent.

mod agenda;
mod arrivals;
mod change;
mod cleanup;
mod flux_jobs;
mod gangs;
pub(crate) mod godel;
mod inventory;
mod job_sets;
mod jobs;
mod mirrors;
mod outbox;
mod pod_groups;
mod pods;
mod report;
mod roster;
mod similarity_keys;
mod slurm;
mod tenants;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod trial;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use sluice_model::{
    Attempt, AttemptToken, Budget, Headroom, Interner, JobSpec, Labels, Namespace, Node, NodeName,
    PodUid, QueueName, Time, WorkloadKey,
};
use sluice_workloads::{
    AttachLimits, DeviceClaim, DeviceSlice, FailedExit, Storage, Volume, VolumeClaim, VolumeClass,
    job_set::JobSet,
};

pub(crate) use self::{
    agenda::Agenda,
    change::Change,
    cleanup::{Chore, Target},
    flux_jobs::FluxJobDigest,
    jobs::Job,
    mirrors::Mirror,
    outbox::{Batch, BatchNumber},
    pod_groups::{PodGroupDigest, key as pod_group_key},
    pods::{Eviction, Pod},
    tenants::QueueDigest,
    trial::{Trial, Verdict},
};
use crate::{
    digest::{
        Asks, Blueprint, DaemonSetDigest, JobDigest, NamespaceDigest, OwnerDigest, OwnerId,
        PodDigest, TemplateId,
    },
    pools::Pools,
};

pub(crate) type Named = (Namespace, String);

#[derive(Debug)]
pub(crate) enum Observation {
    Node(Change<NodeName, Node>),
    Namespace(Change<Namespace, NamespaceDigest>),
    Pod(Change<PodUid, Box<PodDigest>>),
    Job(Change<OwnerId, Box<JobDigest>>),
    Owner(Change<OwnerId, OwnerDigest>),
    DaemonSet(Change<OwnerId, DaemonSetDigest>),
    Quota(Change<Named, Vec<Headroom>>),
    Claim(Change<Named, VolumeClaim>),
    Volume(Change<String, Volume>),
    Class(Change<String, VolumeClass>),
    AttachLimits(Change<NodeName, AttachLimits>),
    DeviceClaim(Change<Named, DeviceClaim>),
    DeviceSlice(Change<String, DeviceSlice>),
    Queue(Change<QueueName, Box<QueueDigest>>),
    Budget(Change<Named, Option<Budget>>),
    PriorityClass(Change<String, Arc<Asks>>),
    PodGroup(Change<WorkloadKey, Box<PodGroupDigest>>),
    JobSet(Change<OwnerId, job_sets::JobSetDigest>),
    FluxJob(Change<Named, FluxJobDigest>),
    FluxJobsServed(bool),
    Godel(godel::Observation),
}

#[derive(Debug, Default)]
struct Workload {
    name: Arc<str>,
    created_at: Time,
    /// Includes pods that are gone, until the queue has committed that.
    members: BTreeSet<PodUid>,
    /// For a Job, its newest real pod since the template last changed.
    sample: Option<Box<(Time, Blueprint)>>,
    /// For a group that some other resource defines, its newest pod's.
    tie: Option<Arc<gangs::Tie>>,
    /// This and the next outlast the objects that they were read from.
    attempt_token: Option<AttemptToken>,
    failure: Option<FailedExit>,
    mirror: mirrors::Heard,
    attempt: Attempt,
    /// Whether the queue may have heard of it.
    announced: bool,
    /// Whether it may have changed since `sent`.
    stale: bool,
    sent: Option<outbox::Sent>,
    quiet_until: Option<Instant>,
    /// Its ending is committed and none of its pods is live, so there is nothing more to say.
    settled: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    StopAwaitingOwner(PodUid),
    Report(WorkloadKey),
    ForgetSize(TemplateId),
    Expire(WorkloadKey),
    Chore(Chore),
    Arrivals(NodeName),
    Godel(godel::Timer),
}

/// A deleted object that is kept until the queue knows how it ended.
#[derive(Debug)]
enum Tombstone {
    Pod(PodUid),
    Job(OwnerId),
}

/// Workloads whose reports depend on other objects of their namespace.
type Dependents = HashMap<Namespace, HashSet<WorkloadKey>>;

#[derive(Debug, Default)]
pub(crate) struct Index {
    pools: Pools,
    nodes: HashMap<NodeName, Node>,
    namespaces: HashMap<Namespace, Labels>,
    quotas: HashMap<Namespace, BTreeMap<String, Vec<Headroom>>>,
    storage: Storage,
    storage_needs_survey: bool,
    /// Boxed, as are the workloads, since a table has up to twice the room that it needs.
    pods: HashMap<PodUid, Box<Pod>>,
    jobs: HashMap<OwnerId, Job>,
    owners: HashMap<OwnerId, OwnerDigest>,
    owned_pods: HashMap<OwnerId, HashSet<PodUid>>,
    owned_owners: HashMap<OwnerId, HashSet<OwnerId>>,
    workloads: HashMap<WorkloadKey, Box<Workload>>,
    specs: Interner<JobSpec>,
    claimants: Dependents,
    arrivals: arrivals::Arrivals,
    sizes: jobs::Sizes,
    tenants: tenants::Tenants,
    pod_groups: HashMap<WorkloadKey, pod_groups::Known>,
    job_sets: HashMap<OwnerId, Arc<JobSet>>,
    flux_jobs: flux_jobs::FluxJobs,
    mirrors: mirrors::Mirrors,
    godel: godel::Godel,
    cleanup: cleanup::Cleanup,
    tombstones: VecDeque<(Instant, Tombstone)>,
    timers: BTreeSet<(Instant, Timer)>,
    /// Absent while there is no stream to the queue.
    outbox: Option<outbox::Outbox>,
}

impl Index {
    pub(crate) fn new(pools: Pools, serves_devices: bool) -> Self {
        let mut index = Self {
            pools,
            ..Self::default()
        };
        index.storage.serves_devices = serves_devices;
        index
    }

    pub(crate) fn observe(&mut self, observation: Observation, now: Instant) {
        match observation {
            Observation::Node(change) => self.observe_node(change),
            Observation::Namespace(change) => self.observe_namespace(change),
            Observation::Pod(change) => self.observe_pod(change, now),
            Observation::Job(change) => self.observe_job(change, now),
            Observation::Owner(Change::Put(id, owner)) => self.put_owner(&id, owner),
            Observation::Owner(Change::Deleted(id, _) | Change::Vanished(id)) => {
                self.remove_owner(&id);
            }
            Observation::DaemonSet(change) => self.observe_daemon_set(change, now),
            Observation::Quota(change) => self.observe_quota(change),
            Observation::Claim(change) => self.observe_claim(change),
            Observation::Volume(change) => self.observe_volume(change),
            Observation::Class(change) => self.observe_class(change),
            Observation::AttachLimits(change) => self.observe_attach_limits(change),
            Observation::DeviceClaim(change) => self.observe_device_claim(change),
            Observation::DeviceSlice(change) => self.observe_device_slice(change),
            Observation::Queue(change) => self.observe_queue(change),
            Observation::Budget(change) => self.observe_budget(change),
            Observation::PriorityClass(change) => self.observe_priority_class(change),
            Observation::PodGroup(change) => self.observe_pod_group(change, now),
            Observation::JobSet(change) => self.observe_job_set(change),
            Observation::FluxJob(change) => self.observe_flux_job(change, now),
            Observation::FluxJobsServed(served) => self.serve_flux_jobs(served, now),
            Observation::Godel(observation) => self.observe_godel(observation, now),
        }
    }

    /// When [`Index::tick`] next has something to do.
    pub(crate) fn next_tick(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at)
    }

    pub(crate) fn tick(&mut self, now: Instant) {
        while self.next_tick().is_some_and(|at| at <= now) {
            match self.timers.pop_first() {
                Some((_, Timer::StopAwaitingOwner(pod))) => self.stop_awaiting_owner(&pod),
                Some((_, Timer::Report(key))) => self.requeue(key),
                Some((_, Timer::Expire(key))) => self.expire_pod_group(key, now),
                Some((_, Timer::ForgetSize(template))) => self.sizes.forget(template, &self.jobs),
                Some((_, Timer::Chore(chore))) => self.line_up(chore),
                Some((_, Timer::Godel(timer))) => self.tick_godel(timer, now),
                Some((_, Timer::Arrivals(node))) => self.arrivals.suspect(node),
                None => {}
            }
        }
        self.review_arrivals(now);
    }

    /// A pod that still exists.
    pub(crate) fn pod(&self, uid: &PodUid) -> Option<&Pod> {
        self.kept_pod(uid).filter(|pod| pod.gone.is_none())
    }

    /// A pod that exists, or whose end the queue has yet to commit.
    fn kept_pod(&self, uid: &PodUid) -> Option<&Pod> {
        self.pods.get(uid).map(Box::as_ref)
    }

    /// A workload's pods that still exist.
    pub(crate) fn members(&self, key: &WorkloadKey) -> impl Iterator<Item = &Pod> {
        self.all_members(key).filter(|pod| pod.gone.is_none())
    }

    fn all_members(&self, key: &WorkloadKey) -> impl Iterator<Item = &Pod> {
        let members = self.workloads.get(key).into_iter().flat_map(|w| &w.members);
        members.filter_map(|uid| self.kept_pod(uid))
    }

    pub(crate) fn has_node(&self, node: &NodeName) -> bool {
        self.nodes.contains_key(node) || self.godel.managed_nodes.contains_key(node)
    }

    pub(crate) fn has_quota(&self, namespace: &Namespace) -> bool {
        self.quotas.contains_key(namespace)
    }

    /// Says that the index shows the effect of every bind for an earlier attempt.
    pub(crate) fn set_attempt(&mut self, key: &WorkloadKey, attempt: Attempt) {
        let Some(workload) = self.workloads.get_mut(key) else {
            return;
        };
        let before = std::mem::replace(&mut workload.attempt, attempt);
        if before != attempt && attempt > Attempt::FIRST {
            workload.settled = false;
            self.touch(key);
        }
    }
}

fn link<K: Clone + Eq + std::hash::Hash, V: Eq + std::hash::Hash>(
    sets: &mut HashMap<K, HashSet<V>>,
    key: &K,
    value: V,
) {
    sets.entry(key.clone()).or_default().insert(value);
}

fn unlink<K: Eq + std::hash::Hash, V: Eq + std::hash::Hash>(
    sets: &mut HashMap<K, HashSet<V>>,
    key: &K,
    value: &V,
) {
    if let Some(set) = sets.get_mut(key)
        && set.remove(value)
        && set.is_empty()
    {
        sets.remove(key);
    }
}
