//! On a Slurm pool, the pods that are offered slots together become one Slurm job: a launch.

use std::{collections::BTreeMap, sync::Arc};

use sluice_model::{
    Backend, Launch, Lifetime, Member, Phase, Reason, ReasonCode, Resources, State,
};

use super::{
    cause::Setback,
    record::Record,
    slot::{Occupancy, OnSlurm, Slot},
    world::World,
};

impl Slot {
    /// What has been learnt is kept, since a restarted controller may not know it yet.
    pub(super) fn follow_slurm(&mut self, member: &Member) {
        let Some((known, seen)) = self.assignment.slurm.as_mut().zip(member.slurm.as_ref()) else {
            return;
        };
        let before = known.clone();
        known.id = seen.id.or(known.id);
        known.node = seen.node.clone().or(known.node.take());
        self.changed |= *known != before;
    }
}

pub(super) fn is_on_slurm(record: &Record, world: World) -> bool {
    let pool = record.status.pool.as_ref();
    pool.and_then(|pool| world.pools.get(pool)) == Some(&Backend::Slurm)
}

/// Makes one launch of those of these slots, in rising order, that are on Slurm.
pub(super) fn launch(record: &Record, slots: &mut [Slot], serials: &[u32], world: World) {
    let (job, attempt) = (record.id, record.status.attempt.0);
    let mut name: Option<Arc<str>> = None;
    for slot in slots {
        let assignment = &mut slot.assignment;
        let node = world.nodes.get(&assignment.node);
        if let Some(pod) = &assignment.pod
            && node.is_some_and(|node| node.backend == Backend::Slurm)
            && serials.binary_search(&assignment.serial).is_ok()
        {
            // A pod is in only one launch of an attempt, so its UID tells the launches apart.
            let launch = name.get_or_insert_with(|| {
                let tag: String = pod.uid.as_str().chars().take(8).collect();
                format!("sluice-{job}-{attempt}-{tag}").into()
            });
            assignment.slurm = Some(OnSlurm {
                launch: launch.clone(),
                id: None,
                node: None,
            });
        }
    }
}

/// How a job's launches stand.
#[derive(Clone, Copy)]
pub(super) struct Launches<'a> {
    pub(super) record: &'a Record,
    pub(super) slots: &'a [Slot],
    pub(super) members: &'a [Member],
}

impl<'a> Launches<'a> {
    /// Those that are to be in Slurm.
    pub(super) fn wanted(self) -> Vec<Launch> {
        let limit = match self.record.spec.lifetime {
            Lifetime::Limited(limit) => Some(limit),
            Lifetime::Open | Lifetime::Permanent => None,
        };
        let mut launches = BTreeMap::new();
        for slot in self.slots.iter().filter(|s| s.is_active() && s.is_filled()) {
            let assignment = &slot.assignment;
            if let Some((slurm, pod)) = assignment.slurm.as_ref().zip(assignment.pod.clone()) {
                let launch = launches.entry(&slurm.launch).or_insert_with(|| Launch {
                    name: slurm.launch.clone(),
                    pods: BTreeMap::new(),
                    limit,
                    priority: self.record.spec.priority,
                    job: self.record.id,
                    slurm_id: slurm.id,
                });
                launch.pods.insert(assignment.slot, pod);
            }
        }
        launches.into_values().collect()
    }

    /// A gang cannot start whole once a pod has left its launch.
    pub(super) fn breakage(self) -> Option<Setback> {
        let has_left = |slot: &Slot| slot.is_vacant() || slot.occupancy == Occupancy::Terminating;
        let mut slots = self.slots.iter();
        let is_broken = self.record.state() == State::Assumed
            && slots.any(|slot| slot.is_active() && slot.awaits_slurm() && has_left(slot));
        is_broken.then(|| match self.failure() {
            Some(reason) => Setback::reported(reason.clone()),
            None => {
                let message = "one of its pods was deleted before Slurm started it";
                Setback::Failed(Reason::new(ReasonCode::MembersMissing, message))
            }
        })
    }

    fn reason(self, of: impl Fn(&Phase) -> bool) -> Option<&'a Reason> {
        let mut members = self.members.iter().filter(|member| of(&member.phase));
        members.find_map(|member| member.slurm.as_ref()?.reason.as_ref())
    }

    /// Why one of its pods failed on Slurm.
    pub(super) fn failure(self) -> Option<&'a Reason> {
        self.reason(|phase| *phase == Phase::Failed)
    }

    /// Whether it waits for its account to have fewer jobs in Slurm.
    pub(super) fn find_slurm_full(self) -> bool {
        let reason = self.reason(|phase| matches!(phase, Phase::Bound(_)));
        reason.is_some_and(|it| it.code == ReasonCode::SlurmFull)
    }

    /// The requests of those of its pods whose launch Slurm does not take for now.
    pub(super) fn paused(self) -> Resources {
        let is_paused = |member: &&Member| {
            let reason = member.slurm.as_ref().and_then(|it| it.reason.as_ref());
            matches!(member.phase, Phase::Bound(_))
                && reason.is_some_and(|it| {
                    matches!(it.code, ReasonCode::SlurmPaused | ReasonCode::SlurmFull)
                })
        };
        let (paused, mut total) = (self.members.iter().filter(is_paused), Resources::default());
        for role in paused.filter_map(|member| self.record.spec.role(member.role)) {
            total.add(&role.shape.request);
        }
        total
    }

    /// Why Slurm has not started one of its pods.
    pub(super) fn wait(self) -> Option<Reason> {
        (self.reason(|phase| matches!(phase, Phase::Bound(_)))).cloned()
    }
}
