//! Letting a job have the room of the placeholders that it owns.
//!
//! A placeholder keeps a deleted pod's room. While its owner is tried, it opens as much of that
//! room as one of the owner's pods asks for. If the pod starts there, the room stays open until the
//! placeholder is removed or the job loses that slot.

use std::ops::ControlFlow;

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::{JobId, NodeName, NumaSet, PodShape, PodUid, Start};

use super::{Scheduler, quota::Bound, unmanaged_pods::Placeholder};
use crate::{
    Backfill,
    backlog::{ClassId, Prospect},
    graph::{VertexId, When, Window},
    place::{First, Search, Share},
};

/// The room of one placeholder, while it is open to one pod of its owner's.
pub(super) struct Opening {
    placeholder: PodUid,
    node: VertexId,
    numa_nodes: NumaSet,
    kind: usize,
}

impl Opening {
    pub(super) fn first(&self) -> First {
        First {
            node: self.node,
            numa_nodes: self.numa_nodes,
            kind: Some(self.kind),
        }
    }
}

/// Room that is kept for a deleted pod's successor, and that a job could otherwise have.
#[derive(Clone, Copy)]
pub(super) struct Kept {
    pub(super) node: VertexId,
    /// The job is that successor.
    pub(super) is_own: bool,
}

/// Whether `pod` needs no more room than `old` had.
fn is_within(pod: &PodShape, old: &PodShape) -> bool {
    let has_as_much = |(name, amount): (&sluice_model::ResourceName, u64)| {
        old.request.get(name.as_str()) >= amount
    };
    (pod.numa.is_none() || pod.numa == old.numa) && pod.request.iter().all(has_as_much)
}

impl Scheduler {
    /// Starts the jobs that need no room but their own placeholders', which was never anybody
    /// else's.
    pub(super) fn start_in_placeholders(&mut self, starts: &mut Vec<Start>) -> ControlFlow<()> {
        let placeholder_owners = self.hopeful_placeholder_owners();
        if placeholder_owners.is_empty() {
            return ControlFlow::Continue(());
        }
        let reserved = self.lift_all();
        let (mut failed, mut flow) = (FxHashSet::default(), ControlFlow::Continue(()));
        for id in placeholder_owners {
            self.mind_labels(id);
            let class = self.waiting(id).map(|(_, waiting)| waiting.class);
            if failed.contains(&class) {
                continue;
            }
            let Some(start) = self.start_in_own_placeholders(id) else {
                failed.insert(class);
                continue;
            };
            // The pod's affinity may have spoilt a reservation.
            self.room.advance();
            if self.propose(start, starts).is_break() {
                flow = ControlFlow::Break(());
            }
        }
        for id in reserved {
            self.put_back(id);
        }
        flow
    }

    /// Lets the other jobs that own placeholders backfill, before any is taken to need victims.
    pub(super) fn offer_placeholder_owners(&mut self, starts: &mut Vec<Start>) -> ControlFlow<()> {
        if self.backfill == Backfill::Fcfs {
            return ControlFlow::Continue(());
        }
        (self.hopeful_placeholder_owners().into_iter()).try_for_each(|id| self.offer(id, starts))
    }

    fn hopeful_placeholder_owners(&self) -> Vec<JobId> {
        let is_free =
            |uid| (self.unmanaged_pods.placeholders.get(uid)).is_some_and(|p| p.taken_by.is_none());
        let placeholder_owners = self
            .placeholder_owners
            .iter()
            .filter_map(|(_, id)| self.jobs.get(id));
        let hopeful = placeholder_owners.filter(|job| {
            job.nomination().is_none() && job.demand.spec.placeholders.iter().any(is_free)
        });
        hopeful.map(|job| job.demand.id).collect()
    }

    fn start_in_own_placeholders(&mut self, id: JobId) -> Option<Start> {
        let openings = self.open_placeholders(id, true);
        let shares = self.waiting(id).and_then(|(job, waiting)| {
            let end = self.latest_end(job);
            let (caps, firsts) = (
                self.caps(id, end),
                Vec::from_iter(openings.iter().map(Opening::first)),
            );
            let search = Search::new(&self.fleet, &waiting.ask, When::During(Window::until(end)));
            search.within(&caps).only_trying(&firsts).start()
        });
        self.close_placeholders(id, openings, shares.as_deref().unwrap_or_default());
        self.start(id, &shares?, false)
    }

    /// Opens the job's placeholders to its pods. With `only_enough`, none opens to a pod that would
    /// need more than its room.
    pub(super) fn open_placeholders(&mut self, id: JobId, only_enough: bool) -> Vec<Opening> {
        let mut openings = Vec::new();
        if self.placeholder_owners.is_empty() {
            return openings;
        }
        let job = self.jobs.get(&id);
        let Some((job, waiting)) = job.and_then(|job| Some((job, job.waiting.as_ref()?))) else {
            return openings;
        };
        let (kinds, fleet) = (&waiting.ask.kinds, &mut self.fleet);
        let (mut seen, mut opened) = (FxHashSet::default(), FxHashMap::<_, u32>::default());
        for uid in (job.demand.spec.placeholders.iter()).filter(|&uid| seen.insert(uid)) {
            let placeholder = self.unmanaged_pods.placeholders.get_mut(uid);
            let Some(placeholder) = placeholder.filter(|it| it.taken_by.is_none()) else {
                continue;
            };
            let (old, numa_nodes) = (
                &placeholder.unmanaged_pod.shape,
                placeholder.unmanaged_pod.numa_nodes,
            );
            let Some(node) = fleet.find(&placeholder.unmanaged_pod.node) else {
                continue;
            };
            let takers = kinds.iter().enumerate().filter(|&(at, kind)| {
                fleet.eligibility(&kind.eligibility_id).nodes.contains(node)
                    && opened
                        .get(&(node, at))
                        .is_none_or(|&opened| opened < kind.count)
                    && (!only_enough || is_within(&kind.pod.shape, old))
            });
            let likest = takers.min_by_key(|(_, kind)| {
                let shape = &kind.pod.shape;
                (shape.request != old.request, !is_within(shape, old))
            });
            if let Some((kind, taker)) = likest {
                placeholder.keep_beside(fleet, &taker.pod.shape, numa_nodes);
                *opened.entry((node, kind)).or_default() += 1;
                openings.push(Opening {
                    placeholder: uid.clone(),
                    node,
                    numa_nodes,
                    kind,
                });
            }
        }
        openings
    }

    /// Has the placeholders keep their room again, but for what the pods that start on `shares`
    /// take.
    pub(super) fn close_placeholders(
        &mut self,
        id: JobId,
        mut openings: Vec<Opening>,
        shares: &[Share],
    ) {
        let job = self.jobs.get(&id).filter(|_| !openings.is_empty());
        let Some((job, waiting)) = job.and_then(|job| Some((job, job.waiting.as_ref()?))) else {
            return;
        };
        let (parts, mut unmatched) = (&waiting.ask.parts, shares.to_vec());
        let is_in_its_numa_nodes =
            |opening: &Opening, share: &Share| share.numa_nodes.0 & opening.numa_nodes.0 != 0;
        openings.sort_by_cached_key(|opening| {
            !(shares.iter())
                .any(|share| share.node == opening.node && is_in_its_numa_nodes(opening, share))
        });
        let mut taken = Vec::new();
        for opening in openings {
            let Some(placeholder) = self
                .unmanaged_pods
                .placeholders
                .get_mut(&opening.placeholder)
            else {
                continue;
            };
            let takers = unmatched.iter_mut().filter(|share| {
                share.count > 0
                    && (share.node, parts[share.part].kind) == (opening.node, opening.kind)
            });
            let Some(share) = takers.min_by_key(|share| !is_in_its_numa_nodes(&opening, share))
            else {
                placeholder.keep_all(&mut self.fleet);
                continue;
            };
            share.count -= 1;
            placeholder.keep_beside(
                &mut self.fleet,
                &parts[share.part].pod.shape,
                share.numa_nodes,
            );
            placeholder.taken_by = Some(id);
            let new = shares.iter().filter(|share| share.node == opening.node);
            let slots = job.slots_on(&placeholder.unmanaged_pod.node)
                + new.map(|share| share.count as usize).sum::<usize>();
            let taken_placeholders = self
                .unmanaged_pods
                .taken_placeholders
                .entry(id)
                .or_default();
            taken_placeholders.push((opening.placeholder.clone(), slots));
            taken.push(opening.placeholder);
            // Room that was held for ever now has an end.
            self.lasting.advance();
        }
        for uid in taken {
            self.recharge_placeholder(&uid);
        }
    }

    /// The placeholders that the job owns, and whose quota no other pod has had.
    fn unspent(&self, id: JobId) -> impl Iterator<Item = &Placeholder> {
        let uids = (self.jobs.get(&id).into_iter()).flat_map(|job| &job.demand.spec.placeholders);
        let mut seen = FxHashSet::default();
        let all = uids.filter(move |&uid| seen.insert(uid));
        let has_slots = |id| self.jobs.get(&id).is_some_and(|job| job.running.is_some());
        all.filter_map(|uid| self.unmanaged_pods.placeholders.get(uid))
            .filter(move |it| it.taken_by.is_none() && !it.spender.is_some_and(has_slots))
    }

    /// How much of what counts against `bound` is kept for the job, by one placeholder for each pod.
    pub(super) fn placeholder_quota(&self, id: JobId, bound: &Bound) -> i128 {
        let Some((_, waiting)) = self
            .waiting(id)
            .filter(|_| !self.placeholder_owners.is_empty())
        else {
            return 0;
        };
        let accounts = self.unspent(id).filter_map(|it| it.account.as_ref());
        let under = accounts.filter(|(queue, _)| self.tenants.is_under(*queue, bound.queue));
        let amounts = under.map(|(_, load)| load.get(bound.meter));
        amounts.take(waiting.ask.total as usize).sum()
    }

    /// A pod that starts away from its placeholder has had its quota all the same.
    pub(super) fn use_placeholder_quota(&mut self, id: JobId, pods: usize) {
        if self.placeholder_owners.is_empty() {
            return;
        }
        let held = self.jobs.get(&id).map_or(0, |job| job.demand.held.len());
        let placed = self
            .unmanaged_pods
            .taken_placeholders
            .get(&id)
            .map_or(0, Vec::len);
        let spent = self.unspent(id).take(pods.min(held.saturating_sub(placed)));
        for uid in Vec::from_iter(spent.map(|it| it.unmanaged_pod.uid.clone())) {
            (self.unmanaged_pods.placeholders.entry(uid)).and_modify(|it| it.spender = Some(id));
        }
    }

    /// Has placeholders keep their room again if the job no longer holds the slots that took it.
    pub(super) fn check_taken_placeholders(&mut self, id: JobId) {
        if self.unmanaged_pods.taken_placeholders.is_empty() {
            return;
        }
        let mut taken_placeholders = self
            .unmanaged_pods
            .taken_placeholders
            .remove(&id)
            .unwrap_or_default();
        let held = |node: &NodeName| self.jobs.get(&id).map_or(0, |job| job.slots_on(node));
        let mut back = Vec::new();
        taken_placeholders.retain(|(uid, slots)| {
            let placeholder = self.unmanaged_pods.placeholders.get_mut(uid);
            let Some(placeholder) = placeholder.filter(|it| it.taken_by == Some(id)) else {
                return false;
            };
            if held(&placeholder.unmanaged_pod.node) < *slots {
                placeholder.taken_by = None;
                placeholder.keep_all(&mut self.fleet);
                back.push(uid.clone());
            }
            placeholder.taken_by.is_some()
        });
        if !taken_placeholders.is_empty() {
            self.unmanaged_pods
                .taken_placeholders
                .insert(id, taken_placeholders);
        }
        for uid in back {
            self.recharge_placeholder(&uid);
            self.room_changed(true);
        }
    }

    /// The classes in `line` that would have room if there were no placeholders.
    pub(super) fn kept_out(&mut self, line: &[JobId]) -> FxHashMap<ClassId, Kept> {
        let mut kept = FxHashMap::default();
        if self.unmanaged_pods.placeholders.is_empty() {
            return kept;
        }
        let mut classes = FxHashMap::default();
        for &id in line {
            self.mind_labels(id);
            let when = match self.prospect(id) {
                Prospect::Fits => When::During(Window::INSTANT),
                Prospect::Blocked => When::Eventually,
                Prospect::Unsatisfiable => continue,
            };
            classes.extend(self.waiting(id).map(|(_, it)| (it.class, (id, when))));
        }
        let mut lifted = FxHashMap::<_, Vec<_>>::default();
        let placeholders = self.unmanaged_pods.placeholders.iter_mut();
        for (uid, placeholder) in placeholders.filter(|(_, it)| it.taken_by.is_none()) {
            placeholder.lift(&mut self.fleet);
            let node = self.fleet.find(&placeholder.unmanaged_pod.node);
            lifted.entry(node).or_default().push(uid.clone());
        }
        kept.extend(classes.into_iter().filter_map(|(class, (id, when))| {
            let (job, waiting) = self.waiting(id)?;
            let shares = Search::new(&self.fleet, &waiting.ask, when).least()?;
            let in_its_way = shares.iter().filter_map(|&Share { node, .. }| {
                let placeholders = |uid| job.demand.spec.placeholders.contains(uid);
                let is_own = lifted.get(&Some(node))?.iter().any(placeholders);
                Some(Kept { node, is_own })
            });
            Some((class, in_its_way.min_by_key(|kept| kept.is_own)?))
        }));
        let placeholders = self.unmanaged_pods.placeholders.values_mut();
        for placeholder in placeholders.filter(|it| it.taken_by.is_none()) {
            placeholder.keep_all(&mut self.fleet);
        }
        kept
    }
}
