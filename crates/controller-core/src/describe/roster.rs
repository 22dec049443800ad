//! A workload's pods, sorted into the members and roles of its report.

use std::collections::BTreeMap;

use sluice_model::{Member, Phase, Reason, Role, RoleId};
use sluice_workloads::COMPLETION_INDEX;

use crate::{digest::Shape, tables::Set, workloads::Pod};

/// Kubernetes' own bound on an indexed Job's parallelism.
const MOST_INDEXED: u32 = 100_000;

/// How many pods of one set should have slots.
pub(super) struct Wish {
    pub(super) wanted: u32,
    /// The shape of those that have yet to be made.
    pub(super) expected: Option<Shape>,
    pub(super) is_indexed: bool,
}

pub(super) struct Roster<'a> {
    /// Those that the report lists, the placed ones first.
    pub(super) listed: Vec<(&'a Pod, Phase)>,
    /// Why one of its pods cannot be bound, unless others already run.
    pub(super) blocker: Option<Reason>,
    pub(super) any_placed: bool,
}

impl<'a> Roster<'a> {
    pub(super) fn new(pods: &[&'a Pod]) -> Self {
        let any_placed = pods.iter().any(|pod| pod.is_placed());
        // The queue heeds no such blocker once a job runs, and would give the pod a slot.
        let has_run = any_placed || pods.iter().any(|pod| pod.digest.node.is_some());
        let shown = pods
            .iter()
            .filter(|pod| !has_run || pod.blocker().is_none());
        let mut listed: Vec<_> = shown.filter_map(|&pod| Some((pod, pod.phase()?))).collect();
        listed.sort_by_key(|(_, phase)| *phase == Phase::Waiting);
        let blocker = || pods.iter().find_map(|pod| pod.blocker());
        Self {
            listed,
            blocker: (!any_placed).then(blocker).flatten(),
            any_placed,
        }
    }

    pub(super) fn members(&self) -> Vec<Member> {
        let member = |(pod, phase): &(&Pod, Phase)| Member {
            pod: pod.digest.id.clone(),
            role: pod.shape().id,
            phase: phase.clone(),
            owned: pod.digest.owner.is_some(),
            slurm: pod.digest.slurm.clone(),
        };
        self.listed.iter().map(member).collect()
    }

    /// If a Job's rules test its pods' index, the shape of each index that has no pod, lowest first.
    fn indexed(&self, expected: &Shape, is_indexed: bool) -> impl Iterator<Item = Shape> {
        let is_tested = is_indexed && expected.pod.selects_on(COMPLETION_INDEX);
        let present = self.listed.iter().filter(|(_, phase)| {
            is_tested
                && !matches!(
                    phase,
                    Phase::Failed | Phase::Rejected | Phase::Terminating(_)
                )
        });
        let taken: Set<_> = present
            .filter_map(|(pod, _)| pod.shape().pod.labels.get(COMPLETION_INDEX))
            .collect();
        let indexes = (0..u32::MAX)
            .take_while(move |_| is_tested)
            .map(|index| index.to_string());
        indexes
            .filter(move |index| !taken.contains(index))
            .map(|index| {
                let mut shape = (*expected.pod).clone();
                shape.labels.insert(COMPLETION_INDEX.into(), index);
                shape.into()
            })
    }

    /// Counts active pods up to `wanted`, and gives what is left of that to the `expected` shape.
    fn count(
        &self,
        set: &Wish,
        is_of_set: impl Fn(&Pod) -> bool,
        roles: &mut BTreeMap<RoleId, Role>,
    ) {
        let mut wanted = set.wanted;
        let mut count = |shape: &Shape, pods: u32| {
            let role = roles.entry(shape.id).or_insert_with(|| Role {
                id: shape.id,
                shape: shape.pod.clone(),
                count: 0,
            });
            role.count += pods;
        };
        for (pod, _) in self
            .listed
            .iter()
            .filter(|(p, _)| p.digest.finished.is_none() && is_of_set(p))
        {
            let counts = u32::from(pod.is_active() && wanted > 0);
            wanted -= counts;
            count(pod.shape(), counts);
        }
        if let Some(expected) = set.expected.as_ref().filter(|_| wanted > 0) {
            let mut indexed = self
                .indexed(expected, set.is_indexed)
                .take(wanted.min(MOST_INDEXED) as usize)
                .peekable();
            match indexed.peek() {
                Some(_) => indexed.for_each(|shape| count(&shape, 1)),
                None => count(expected, wanted),
            }
        }
    }

    /// The roles of all the pods. `set_of` says which of the `sets` a pod is in.
    pub(super) fn roles(&self, sets: &[Wish], set_of: impl Fn(&Pod) -> usize) -> Vec<Role> {
        let mut roles = BTreeMap::new();
        for (index, set) in sets.iter().enumerate() {
            self.count(set, |pod| set_of(pod) == index, &mut roles);
        }
        roles.into_values().collect()
    }
}
