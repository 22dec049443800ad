//! Room for the pods that kube-scheduler is about to put on a node.
//!
//! With a backlog, Sluice would fill any room long before kube-scheduler could. So a pod that is
//! nominated to a node, a pending daemon, and a daemon that is not even created yet are each
//! reported as an unmanaged pod. A node is always worked out whole, so a daemon has exactly one hold as
//! it goes from expected, to pending, to bound.

mod daemons;
#[cfg(test)]
mod tests;

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    mem::take,
    sync::Arc,
    time::{Duration, Instant},
};

use sluice_model::{Backend, Namespace, Node, NodeName, NumaSet, PodShape, PodUid, UnmanagedPod};
use sluice_workloads::{Prospect, Welcome};

use self::daemons::Daemons;
use super::{Change, Index, Pod, Timer};
use crate::digest::{DaemonSetDigest, OwnerId};

/// How long room is held for a pod that could come now, and does not.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub(super) struct Arrivals {
    daemons: Daemons,
    sites: HashMap<NodeName, Site>,
    holds: HashMap<PodUid, UnmanagedPod>,
    /// Nodes whose holds may be out of date.
    stale: HashSet<NodeName>,
}

/// One node.
#[derive(Debug, Default)]
struct Site {
    /// Other schedulers' pods that are on it, or going there.
    pods: HashSet<PodUid>,
    held: Vec<PodUid>,
    /// Since when each unsure pod could have come.
    unsure: HashMap<PodUid, Instant>,
    awaited: daemons::Awaited,
}

/// A pod that should have room, if there is enough for it.
struct Candidate {
    /// Those that sort first are served first.
    rank: (Prospect, Reverse<i32>),
    unmanaged_pod: UnmanagedPod,
    /// When it loses its claim.
    deadline: Option<Instant>,
}

/// With only what takes room, since the labels and rules of a pod that is not there bind nobody.
fn hold(uid: PodUid, namespace: &Namespace, node: &Node, shape: &PodShape) -> UnmanagedPod {
    UnmanagedPod {
        uid,
        namespace: namespace.clone(),
        node: node.name.clone(),
        shape: Arc::new(PodShape {
            request: shape.request.clone(),
            host_ports: shape.host_ports.clone(),
            ..PodShape::default()
        }),
        terminating: false,
        numa_nodes: NumaSet::default(),
        placeholder: false,
        queue: None,
    }
}

fn site_of(pod: &Pod) -> Option<&NodeName> {
    let arrival = || Some(&pod.digest.arrival.as_ref()?.node);
    (pod.digest.node.as_ref().or_else(arrival)).filter(|_| !pod.digest.ours)
}

impl Site {
    /// The pods that exist and are going to this node.
    fn coming(&mut self, node: &Node, pods: &[&Pod], now: Instant) -> Vec<Candidate> {
        let unsure = take(&mut self.unsure);
        let candidate = |pod: &&Pod| {
            let pod = Some(&pod.digest).filter(|it| it.node.is_none())?;
            let (uid, shape) = (&pod.id.uid, &pod.blueprint.shape.pod);
            let prospect = pod.arrival.as_ref()?.prospect;
            let deadline = match (prospect, Welcome::of(node, shape)?) {
                (Prospect::Gated, _) => return None,
                (Prospect::Unsure, Welcome::Now) => {
                    let since = unsure.get(uid).copied().unwrap_or(now);
                    self.unsure.insert(uid.clone(), since);
                    Some(since + PATIENCE)
                }
                _ => None,
            };
            deadline.is_none_or(|at| now < at).then(|| Candidate {
                rank: (prospect, Reverse(pod.blueprint.priority)),
                unmanaged_pod: hold(uid.clone(), &pod.namespace, node, shape),
                deadline,
            })
        };
        pods.iter().filter_map(candidate).collect()
    }
}

/// Drops those that would not fit even if all Sluice's pods left, which would idle the node in vain.
fn keep_those_that_fit(candidates: &mut Vec<Candidate>, node: &Node, pods: &[&Pod]) {
    if candidates.is_empty() {
        return;
    }
    let mut left = node.allocatable.clone();
    for pod in pods.iter().map(|pod| &pod.digest) {
        if pod.node.is_some() && !pod.deleting {
            left.subtract(&pod.blueprint.shape.pod.request);
        }
    }
    candidates.sort_by(|a, b| (a.rank, &a.unmanaged_pod.uid).cmp(&(b.rank, &b.unmanaged_pod.uid)));
    candidates.retain(|it| {
        let request = &it.unmanaged_pod.shape.request;
        let fits = (request.iter()).all(|(name, amount)| amount <= left.get(name.as_str()));
        if fits {
            left.subtract(request);
        }
        fits
    });
}

impl Arrivals {
    pub(super) fn add_pod(&mut self, pod: &Pod) {
        if let Some(node) = site_of(pod) {
            let site = self.sites.entry(node.clone()).or_default();
            site.pods.insert(pod.digest.id.uid.clone());
            self.suspect(node.clone());
        }
    }

    pub(super) fn remove_pod(&mut self, pod: &Pod) {
        if let Some(node) = site_of(pod)
            && let Some(site) = self.sites.get_mut(node)
        {
            site.pods.remove(&pod.digest.id.uid);
            self.suspect(node.clone());
        }
    }

    pub(super) fn suspect(&mut self, node: NodeName) {
        self.stale.insert(node);
    }

    pub(super) fn hold(&self, uid: &PodUid) -> Option<&UnmanagedPod> {
        self.holds.get(uid)
    }

    pub(super) fn held(&self) -> impl Iterator<Item = &PodUid> {
        self.holds.keys()
    }
}

impl Index {
    pub(super) fn observe_daemon_set(
        &mut self,
        change: Change<OwnerId, DaemonSetDigest>,
        now: Instant,
    ) {
        let (id, digest) = change.outcome();
        let shape = digest.as_ref().and_then(|it| it.shape.clone());
        match digest {
            Some(digest) => self.put_owner(&id, digest.as_owner),
            None => self.remove_owner(&id),
        }
        let arrivals = &mut self.arrivals;
        let awaited = arrivals.sites.values().map(|site| &site.awaited);
        if arrivals.daemons.put(id, shape, awaited, now) {
            arrivals.stale.extend(self.nodes.keys().cloned());
        }
    }

    /// Brings the holds up to date. Call before anything is said of nodes or unmanaged pods.
    pub(super) fn review_arrivals(&mut self, now: Instant) {
        for name in take(&mut self.arrivals.stale) {
            self.review_site(name, now);
        }
    }

    fn review_site(&mut self, name: NodeName, now: Instant) {
        let mut site = self.arrivals.sites.remove(&name).unwrap_or_default();
        let mut candidates = Vec::new();
        match (self.nodes.get(&name)).filter(|node| node.backend == Backend::Kubernetes) {
            Some(node) => {
                let pods = site.pods.iter().filter_map(|uid| self.pods.get(uid));
                let pods: Vec<&Pod> = pods.map(Box::as_ref).collect();
                candidates = site.coming(node, &pods, now);
                let count = |set: &OwnerId| self.owned_pods.get(set).map_or(0, HashSet::len);
                let daemons = &mut self.arrivals.daemons;
                candidates.extend(daemons.expected(node, &pods, &mut site.awaited, count, now));
                keep_those_that_fit(&mut candidates, node, &pods);
            }
            None => (site.unsure, site.awaited) = Default::default(),
        }
        if let Some(at) = candidates.iter().filter_map(|it| it.deadline).min() {
            self.timers.insert((at, Timer::Arrivals(name.clone())));
        }
        let holds = &mut self.arrivals.holds;
        let mut former = HashMap::new();
        for uid in take(&mut site.held) {
            // A pod that is now nominated elsewhere may have its hold there already.
            if holds.get(&uid).is_some_and(|it| it.node == name) {
                former.extend(holds.remove_entry(&uid));
            }
        }
        let mut changed = Vec::new();
        for Candidate { unmanaged_pod, .. } in candidates {
            let uid = unmanaged_pod.uid.clone();
            if former.remove(&uid).as_ref() != Some(&unmanaged_pod) {
                changed.push(uid.clone());
            }
            site.held.push(uid.clone());
            holds.insert(uid, unmanaged_pod);
        }
        for uid in changed.into_iter().chain(former.into_keys()) {
            self.touch_unmanaged_pod(uid);
        }
        if !(site.pods.is_empty() && site.held.is_empty() && site.awaited.is_empty()) {
            self.arrivals.sites.insert(name, site);
        }
    }
}
