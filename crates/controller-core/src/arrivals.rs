//! Room for the pods that kube-scheduler is about to put on a node.
//!
//! With a backlog, Sluice would fill any room long before kube-scheduler could. So a pod that is
//! nominated to a node, a pending daemon, and a daemon that is not even created yet are each
//! reported as an unmanaged pod. A node is always worked out whole, so a daemon has exactly one hold as
//! it goes from expected, to pending, to bound.

mod candidate;
mod daemons;
#[cfg(test)]
mod tests;

use std::{cmp::Reverse, mem::take, sync::Arc};

use sluice_model::{Backend, Node, NodeName, PodShape, PodUid, UnmanagedPod};
use sluice_workloads::{Prospect, Welcome};

use self::{
    candidate::{Candidate, PATIENCE, hold},
    daemons::Daemons,
};
use crate::{
    digest::OwnerId,
    dirty::{Dirty, InventoryItem},
    tables::{Map, Set},
    time::{Instant, Timers},
    view::View,
    workloads::Pod,
};

#[derive(Debug, Default)]
pub(crate) struct Arrivals {
    daemons: Daemons,
    sites: Map<NodeName, Site>,
    holds: Map<PodUid, UnmanagedPod>,
    /// Nodes whose holds may be out of date.
    stale: Set<NodeName>,
    deadlines: Timers<NodeName>,
}

/// One node.
#[derive(Debug, Default)]
struct Site {
    held: Vec<PodUid>,
    /// Since when each unsure pod could have come.
    unsure: Map<PodUid, Instant>,
    awaited: daemons::Awaited,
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
    pub(crate) fn mark_dirty(&mut self, node: NodeName) {
        self.stale.insert(node);
    }

    pub(crate) fn hold(&self, uid: &PodUid) -> Option<&UnmanagedPod> {
        self.holds.get(uid)
    }

    pub(crate) fn held(&self) -> impl Iterator<Item = &PodUid> {
        self.holds.keys()
    }

    /// With no shape, none of the DaemonSet's pods is expected.
    pub(crate) fn put_daemon_set(
        &mut self,
        id: OwnerId,
        shape: Option<Arc<PodShape>>,
        view: View,
        now: Instant,
    ) {
        let awaited = self.sites.values().map(|site| &site.awaited);
        if self.daemons.put(id, shape, awaited, now) {
            self.stale.extend(view.inventory.node_names().cloned());
        }
    }

    pub(crate) fn next_wake(&self) -> Option<Instant> {
        self.deadlines.due()
    }

    /// Brings the holds up to date. Call before anything is said of nodes or unmanaged pods.
    pub(crate) fn review(&mut self, view: View, dirty: &mut Dirty, now: Instant) {
        self.stale
            .extend(std::iter::from_fn(|| self.deadlines.pop(now)));
        for name in take(&mut self.stale) {
            self.review_site(name, view, dirty, now);
        }
    }

    fn review_site(&mut self, name: NodeName, view: View, dirty: &mut Dirty, now: Instant) {
        let mut site = self.sites.remove(&name).unwrap_or_default();
        let mut candidates = Vec::new();
        match view
            .inventory
            .node(&name)
            .filter(|node| node.backend == Backend::Kubernetes)
        {
            Some(node) => {
                let pods = view.workloads.unmanaged_pods_at(&name);
                candidates = site.coming(node, &pods, now);
                let count = |set: &OwnerId| view.workloads.count_pods_of(set);
                let daemons = &mut self.daemons;
                candidates.extend(daemons.expected(node, &pods, &mut site.awaited, count, now));
                keep_those_that_fit(&mut candidates, node, &pods);
            }
            None => (site.unsure, site.awaited) = Default::default(),
        }
        if let Some(at) = candidates.iter().filter_map(|it| it.deadline).min() {
            self.deadlines.set(at, name.clone());
        }
        let holds = &mut self.holds;
        let mut former = Map::default();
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
            dirty.mark(InventoryItem::UnmanagedPod(uid));
        }
        if !(site.unsure.is_empty() && site.held.is_empty() && site.awaited.is_empty()) {
            self.sites.insert(name, site);
        }
    }
}
