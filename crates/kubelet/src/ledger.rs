//! All that the kubelet knows in one term, and what that has yet to be checked against. No I/O.

mod decide;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::{Node, Pod};
use sluice_model::{NodeName, PodUid, Reason, WorkloadKey};
use sluice_proto::internal::{self, KeptPod, SlurmCluster, WatchResponse};
use sluice_workloads::{
    slurm::{SlurmOrder, node_of_pool},
    text,
};

use super::{
    feeds::{Feed, Seen},
    ordered::Ordered,
    resolve::Problem,
    steps::{Outcome, Step},
};
use crate::Settings;

const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(5);
/// How long the watch has to show a launch that was accepted, before it is submitted again.
const SUBMISSION_PATIENCE: Duration = Duration::from_secs(10);

/// What a step is about. Each has one step in flight at most.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Target {
    Node(NodeName),

    /// A launch as the queue names it.
    Ordered(Arc<str>),
    /// A launch as the bridge names it.
    Launch(String),
    Pod(PodUid),
}

/// A pod on a virtual node, and what has been done about it in this term.
#[derive(Default)]
struct BoundPod {
    pod: Arc<Pod>,
    problem: Option<Problem>,
    /// The shortest grace period that the bridge has been given.
    stopped: Option<u32>,
    /// When its status was last written, or else when there first was something to write.
    quiet_since: Option<Instant>,
    /// When a timer is set for its deadline.
    alarm: Option<Instant>,
}

/// What the bridge has.
#[derive(Default)]
struct Slurm {
    cluster: SlurmCluster,
    launches: HashMap<String, internal::Launch>,
    /// Each pod's launch, and its place there.
    places: HashMap<PodUid, (String, usize)>,
    kept: HashMap<PodUid, KeptPod>,
    released: HashMap<String, u32>,
}

#[derive(Default)]
enum Contact {
    #[default]
    Awaited,
    /// With the cause.
    Lost(String),
    Made(Box<Slurm>),
}

#[derive(Default)]
pub(super) struct Ledger {
    settings: Arc<Settings>,
    /// Absent until listed.
    nodes: Option<HashMap<NodeName, Node>>,
    /// The nodes whose pods have been listed.
    listed: HashSet<NodeName>,
    pods: HashMap<PodUid, BoundPod>,
    bridge: Contact,
    /// Each workload's launches and expired pods.
    orders: HashMap<WorkloadKey, (Vec<Arc<str>>, Vec<PodUid>)>,
    ordered: HashMap<Arc<str>, Arc<Ordered>>,
    ordered_pods: HashMap<PodUid, Arc<Ordered>>,
    expired: HashSet<PodUid>,
    /// Ordered launches that the bridge has just taken, which its watch may not show yet.
    accepted: HashSet<Arc<str>>,
    dirty: BTreeSet<Target>,
    /// Those with a step in flight, and whether each has been touched since.
    busy: HashMap<Target, bool>,
    /// Those that take no step before this time.
    resting: HashMap<Target, Instant>,
    failures: HashMap<Target, u32>,
    timers: BTreeSet<(Instant, Target)>,
}

fn version(pod: &Pod) -> Option<u64> {
    pod.metadata.resource_version.as_ref()?.parse().ok()
}

fn node_of(pod: &Pod) -> &str {
    let spec = pod.spec.as_ref();
    spec.and_then(|s| s.node_name.as_deref()).unwrap_or("")
}

impl Ledger {
    pub(super) fn new(settings: Arc<Settings>) -> Self {
        Self {
            settings,
            ..Self::default()
        }
    }

    pub(super) fn node_names(&self) -> impl Iterator<Item = &NodeName> {
        self.nodes.iter().flat_map(HashMap::keys)
    }

    fn slurm(&self) -> Option<&Slurm> {
        match &self.bridge {
            Contact::Made(slurm) => Some(slurm),
            Contact::Awaited | Contact::Lost(_) => None,
        }
    }

    pub(super) fn receive(&mut self, order: SlurmOrder) {
        let (names, expired) = self.orders.remove(&order.key).unwrap_or_default();
        for old in names.iter().filter_map(|name| self.ordered.remove(name)) {
            for pod in old.launch.pods.values() {
                self.ordered_pods.remove(&pod.uid);
            }
        }
        for uid in &expired {
            self.expired.remove(uid);
        }
        let names: Vec<_> = order.launches.iter().map(|l| l.name.clone()).collect();
        for launch in order.launches {
            let ordered = Arc::new(Ordered {
                key: order.key.clone(),
                launch,
                requires_topology: order.requires_topology,
                trace: order.trace,
            });
            for pod in ordered.launch.pods.values() {
                self.ordered_pods.insert(pod.uid.clone(), ordered.clone());
                self.touch_pod(&pod.uid);
            }
            self.ordered.insert(ordered.launch.name.clone(), ordered);
        }
        for uid in &order.expired {
            self.expired.insert(uid.clone());
            self.touch_pod(uid);
        }
        if !names.is_empty() || !order.expired.is_empty() {
            self.orders.insert(order.key, (names, order.expired));
        }
    }

    pub(super) fn take_in(&mut self, item: Feed) {
        match item {
            Feed::Node(seen) => self.see_node(seen),
            Feed::Pod(node, Seen::All(pods)) => {
                let uids: HashSet<PodUid> = pods.iter().map(|p| text(&p.metadata.uid)).collect();
                (self.pods)
                    .retain(|uid, it| node_of(&it.pod) != node.as_str() || uids.contains(uid));
                for pod in pods {
                    let bound = self.pods.entry(text(&pod.metadata.uid)).or_default();
                    bound.pod = pod.into();
                }
                self.listed.insert(node);
                self.touch_everything();
            }
            Feed::Pod(_, Seen::Put(pod)) => self.put_pod(pod),
            Feed::Pod(node, Seen::Deleted(pod)) => {
                let uid: PodUid = text(&pod.metadata.uid);
                self.pods.remove(&uid);
                self.resting.remove(&Target::Pod(uid.clone()));
                self.touch_pod(&uid);
                self.dirty.insert(Target::Node(node));
            }
            Feed::Snapshot(parts) => {
                self.bridge = Contact::Made(Box::default());
                parts.into_iter().for_each(|part| self.hear(part));
                self.touch_everything();
            }
            Feed::Change(change) => self.hear(change),
            Feed::BridgeLost(cause) => {
                self.bridge = Contact::Lost(cause);
                self.touch_everything();
            }
        }
    }

    fn see_node(&mut self, seen: Seen<Node>) {
        let named = |node: Node| (text::<NodeName>(&node.metadata.name), node);
        let nodes = self.nodes.get_or_insert_default();
        match seen {
            Seen::All(all) => {
                *nodes = all.into_iter().map(named).collect();
                return self.touch_everything();
            }
            Seen::Put(node) => nodes.extend([named(*node)]),
            Seen::Deleted(node) => drop(nodes.remove(&named(*node).0)),
        }
        self.touch_nodes();
    }

    /// A watch event may be older than the answer to our own write.
    fn put_pod(&mut self, pod: Box<Pod>) {
        let uid: PodUid = text(&pod.metadata.uid);
        let bound = self.pods.entry(uid.clone()).or_default();
        let versions = version(&bound.pod).zip(version(&pod));
        if versions.is_none_or(|(known, seen)| seen > known) {
            bound.pod = pod.into();
            self.touch_pod(&uid);
        }
    }

    fn hear(&mut self, change: WatchResponse) {
        let Contact::Made(slurm) = &mut self.bridge else {
            return;
        };
        let mut touched = Vec::<PodUid>::new();
        for name in change.forgotten_launches {
            slurm.released.remove(&name);
            for pod in slurm
                .launches
                .remove(&name)
                .into_iter()
                .flat_map(|l| l.pods)
            {
                slurm.places.remove(pod.uid.as_str());
                touched.push(pod.uid.into());
            }
        }
        for launch in change.launches {
            for (place, pod) in launch.pods.iter().enumerate() {
                let uid = PodUid::from(pod.uid.as_str());
                slurm
                    .places
                    .insert(uid.clone(), (launch.name.clone(), place));
                touched.push(uid);
            }
            slurm.launches.insert(launch.name.clone(), launch);
        }
        for pod in change.kept_pods {
            touched.push(pod.uid.as_str().into());
            slurm.kept.insert(pod.uid.as_str().into(), pod);
        }
        for uid in change.removed_pods {
            slurm.kept.remove(uid.as_str());
        }
        if let Some(cluster) = change.cluster {
            slurm.cluster = cluster;
            self.touch_nodes();
            // None is submitted until the partitions are known.
            self.dirty
                .extend(self.ordered.keys().cloned().map(Target::Ordered));
        }
        touched.iter().for_each(|uid| self.touch_pod(uid));
    }

    fn touch_pod(&mut self, uid: &PodUid) {
        let place = self.slurm().and_then(|slurm| slurm.places.get(uid));
        let launch = place.map(|(name, _)| Target::Launch(name.clone()));
        let ordered = self.ordered_pods.get(uid);
        let ordered = ordered.map(|ordered| Target::Ordered(ordered.launch.name.clone()));
        let targets = [Some(Target::Pod(uid.clone())), launch, ordered];
        self.dirty.extend(targets.into_iter().flatten());
    }

    fn touch_nodes(&mut self) {
        let partitions = self.slurm().into_iter().flat_map(|s| &s.cluster.partitions);
        let names = partitions.map(|partition| node_of_pool(&partition.pool));
        for name in Vec::from_iter(names.chain(self.node_names().cloned())) {
            self.dirty.insert(Target::Node(name));
        }
    }

    fn touch_everything(&mut self) {
        let kept = self.slurm().into_iter().flat_map(|slurm| slurm.kept.keys());
        for uid in Vec::from_iter(self.pods.keys().chain(kept).cloned()) {
            self.touch_pod(&uid);
        }
        self.touch_nodes();
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at)
    }

    pub(super) fn start_next(&mut self, now: Instant) -> Option<(Target, Step)> {
        while self.next_timer().is_some_and(|at| at <= now) {
            let (_, target) = self.timers.pop_first()?;
            if self.resting.get(&target).is_some_and(|end| *end <= now) {
                self.resting.remove(&target);
            }
            if let Target::Ordered(name) = &target {
                self.accepted.remove(name);
            }
            self.dirty.insert(target);
        }
        while let Some(target) = self.dirty.pop_first() {
            if let Some(touched) = self.busy.get_mut(&target) {
                *touched = true;
            } else if !self.resting.contains_key(&target) {
                let Some(step) = self.decide(&target, now) else {
                    self.failures.remove(&target);
                    continue;
                };
                self.busy.insert(target.clone(), false);
                return Some((target, step));
            }
        }
        None
    }

    pub(super) fn finish(&mut self, target: Target, outcome: Outcome, now: Instant) {
        let touched = self.busy.remove(&target) == Some(true);
        let slurm = match &mut self.bridge {
            Contact::Made(slurm) => Some(slurm),
            Contact::Awaited | Contact::Lost(_) => None,
        };
        match (outcome, &target) {
            (Outcome::Failed, _) => return self.back_off(target, now),
            (Outcome::Held(problems), _) => {
                self.note(&target, problems);
                return self.back_off(target, now);
            }
            (Outcome::Written(pod), Target::Pod(uid)) => {
                if let Some(bound) = self.pods.get_mut(uid) {
                    bound.quiet_since = Some(now);
                    // Even if the API server kept something else, writing again would not help.
                    self.put_pod(pod);
                }
                self.dirty.extend(touched.then_some(target));
                return;
            }
            (Outcome::Stopped(grace), Target::Pod(uid)) => {
                (self.pods.get_mut(uid).into_iter()).for_each(|it| it.stopped = Some(grace));
            }
            (Outcome::Removed, Target::Pod(uid)) => {
                slurm.and_then(|slurm| slurm.kept.remove(uid));
                self.touch_pod(uid);
            }
            (Outcome::Released(name, id), _) => {
                slurm.and_then(|slurm| slurm.released.insert(name, id));
            }
            (_, Target::Ordered(name)) => {
                self.note(&target, Vec::new());
                self.accepted.insert(name.clone());
                let patience = (now + SUBMISSION_PATIENCE, target.clone());
                self.timers.insert(patience);
            }

            // A watch will show the effect.
            _ => return self.back_off(target, now),
        }
        self.dirty.insert(target);
    }

    fn back_off(&mut self, target: Target, now: Instant) {
        let failures = self.failures.entry(target.clone()).or_default();
        let pause = FIRST_RETRY.saturating_mul(2u32.saturating_pow(*failures));
        *failures = failures.saturating_add(1);
        let until = now + pause.min(SLOWEST_RETRY);
        self.resting.insert(target.clone(), until);
        self.timers.insert((until, target));
    }

    /// Replaces the problems of an ordered launch's pods, but keeps any refusal.
    fn note(&mut self, target: &Target, problems: Vec<(PodUid, Problem)>) {
        let Target::Ordered(name) = target else {
            return;
        };
        let mut problems: HashMap<_, _> = problems.into_iter().collect();
        let ordered = self.ordered.get(name).cloned();
        for pod in ordered.iter().flat_map(|o| o.launch.pods.values()) {
            if let Some(bound) = self.pods.get_mut(&pod.uid)
                && bound.refusal().is_none()
            {
                bound.problem = problems.remove(&pod.uid);
                self.dirty.insert(Target::Pod(pod.uid.clone()));
            }
        }
    }
}

impl BoundPod {
    fn refusal(&self) -> Option<&Reason> {
        match &self.problem {
            Some(Problem::Refused(reason)) => Some(reason),
            _ => None,
        }
    }
}
