//! The pods that DaemonSets have yet to create, and how long they are waited for.

use std::{cmp::Reverse, mem::take, sync::Arc, time::Duration};

use sluice_model::{Namespace, Node, PodShape, Resources, Time};
use sluice_workloads::{Prospect, Welcome};

use super::candidate::{Candidate, PATIENCE, hold};
use crate::{
    digest::OwnerId,
    tables::{Map, Set},
    time::Instant,
    workloads::Pod,
};

/// Each DaemonSet is tried against every node, so any more are not anticipated.
const MOST_PER_NAMESPACE: usize = 100;
/// How long room that was held in vain counts against its namespace.
const MEMORY: Duration = Duration::from_mins(10);

/// The DaemonSets that owe one node a pod, and since when. No time means that it is given up on.
pub(super) type Awaited = Map<OwnerId, Option<Instant>>;

#[derive(Debug, Default)]
pub(super) struct Daemons {
    sets: Map<OwnerId, DaemonSet>,
    /// Without this, making a DaemonSet afresh whenever patience ran out would hold room for ever.
    wasted: Map<Namespace, Waste>,
}

/// For how long room has been held for pods that never came.
#[derive(Clone, Copy, Debug)]
struct Waste {
    span: Duration,
    until: Instant,
}

#[derive(Debug)]
struct DaemonSet {
    shape: Arc<PodShape>,
    /// The request of its newest pod, which has what admission adds, such as a LimitRange's defaults.
    admitted: (Time, Resources),
    /// The most pods that it has had, and when it first had them. On thousands of nodes, its
    /// controller takes minutes to make them all.
    record: (usize, Instant),
    /// Its namespace's, as it was when its template last changed.
    handicap: Option<Waste>,
}

impl DaemonSet {
    fn deadline(&self, since: Instant, now: Instant) -> Instant {
        let handicap = self.handicap.filter(|it| now < it.until);
        let patience = PATIENCE.saturating_sub(handicap.map_or(Duration::ZERO, |it| it.span));
        since.max(self.record.1) + patience
    }
}

fn waste(wasted: &mut Map<Namespace, Waste>, set: &OwnerId, more: Duration, now: Instant) {
    wasted.retain(|_, it| now < it.until);
    let (span, until) = (Duration::ZERO, now + MEMORY);
    let waste = wasted.entry(set.namespace.clone());
    waste.or_insert(Waste { span, until }).span += more;
}

impl Daemons {
    /// Returns whether that changes anything. With no shape, none of its pods is expected.
    pub(super) fn put<'a>(
        &mut self,
        id: OwnerId,
        shape: Option<Arc<PodShape>>,
        awaited: impl Iterator<Item = &'a Awaited>,
        now: Instant,
    ) -> bool {
        if self.sets.get(&id).map(|set| &set.shape) == shape.as_ref() {
            return false;
        }
        let former = self.sets.remove(&id);
        if let Some(former) = &former
            && let Some(since) = awaited.filter_map(|it| *it.get(&id)?).min()
        {
            let span = now.since(since.max(former.record.1));
            waste(&mut self.wasted, &id, span, now);
        }
        let neighbours = self.sets.keys().filter(|it| it.namespace == id.namespace);
        let has_room = neighbours.count() < MOST_PER_NAMESPACE;
        let Some(shape) = shape.filter(|_| has_room) else {
            return former.is_some();
        };
        let set = DaemonSet {
            shape,
            admitted: Default::default(),
            record: (former.map_or(0, |it| it.record.0), now),
            handicap: self.wasted.get(&id.namespace).copied(),
        };
        self.sets.insert(id, set);
        true
    }

    /// The daemons that a node should have and has not. `count` says how many pods a set has in all.
    pub(super) fn expected(
        &mut self,
        node: &Node,
        pods: &[&Pod],
        awaited: &mut Awaited,
        count: impl Fn(&OwnerId) -> usize,
        now: Instant,
    ) -> Vec<Candidate> {
        let mut present = Set::default();
        for pod in pods.iter().map(|pod| &pod.digest) {
            if let Some(owner) = &pod.owner
                && let Some(set) = self.sets.get_mut(&owner.id)
            {
                present.insert(&owner.id);
                if pod.created_at >= set.admitted.0 {
                    set.admitted = (pod.created_at, pod.blueprint.shape.pod.request.clone());
                }
            }
        }
        let (former, mut candidates) = (take(awaited), Vec::new());
        for (id, set) in &mut self.sets {
            if count(id) > set.record.0 {
                set.record = (count(id), now);
            }
            let deadline = match Welcome::of(node, &set.shape).filter(|_| !present.contains(id)) {
                None => continue,
                Some(Welcome::OnceReady) => None,
                Some(Welcome::Now) => {
                    let since = former.get(id).copied().unwrap_or(Some(now));
                    let deadline = since.map(|since| set.deadline(since, now));
                    let is_late = deadline.is_none_or(|at| at <= now);
                    awaited.insert(id.clone(), since.filter(|_| !is_late));
                    if is_late {
                        if since.is_some() {
                            waste(&mut self.wasted, id, PATIENCE, now);
                        }
                        continue;
                    }
                    deadline
                }
            };
            let uid = format!("daemon/{}/{}", id.uid, node.name).into();
            let mut unmanaged_pod = hold(uid, &id.namespace, node, &set.shape);
            (Arc::make_mut(&mut unmanaged_pod.shape).request).raise_to(&set.admitted.1);
            candidates.push(Candidate {
                rank: (Prospect::Unsure, Reverse(i32::MIN)),
                unmanaged_pod,
                deadline,
            });
        }
        candidates
    }
}
