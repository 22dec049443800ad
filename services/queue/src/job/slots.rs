//! A job's slots, kept true to their pods and their nodes.
//!
//! Others read them as a slice. A method that finds slots to be of no more use returns them as
//! [`Spent`], and only `Job::release` frees them.

mod vacant;

use std::{ops::Deref, sync::Arc, time::Duration};

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::{JobSpec, Member, Phase, Placement, PodRef, PodUid, RoleId, Time};

use super::{
    cause::Setback,
    journal::PodEnd,
    launches,
    record::Record,
    slot::{Assignment, Defect, Occupancy, Outcome, Slot},
    traits::{PodMaker, Traits},
    workload::occupied_node,
    world::World,
};

/// A number for each role.
#[derive(Default)]
pub(super) struct RoleCounts(FxHashMap<RoleId, u32>);

impl RoleCounts {
    pub(super) fn get(&self, role: RoleId) -> u32 {
        self.0.get(&role).copied().unwrap_or(0)
    }

    /// Uses up one of a role's count, if any is left.
    pub(super) fn take(&mut self, role: RoleId) -> bool {
        let left = self.0.get_mut(&role).filter(|left| **left > 0);
        left.map(|left| *left -= 1).is_some()
    }
}

impl FromIterator<(RoleId, u32)> for RoleCounts {
    fn from_iter<T: IntoIterator<Item = (RoleId, u32)>>(counts: T) -> Self {
        let mut all = Self::default();
        for (role, count) in counts {
            *all.0.entry(role).or_default() += count;
        }
        all
    }
}

/// Slots that are to be freed, by their serials in rising order.
#[derive(Default)]
#[must_use]
pub(super) struct Spent(Vec<u32>);

impl<'a> FromIterator<&'a Slot> for Spent {
    fn from_iter<T: IntoIterator<Item = &'a Slot>>(slots: T) -> Self {
        Self::of(slots.into_iter().map(|it| it.assignment.serial).collect())
    }
}

impl Spent {
    fn of(mut serials: Vec<u32>) -> Self {
        serials.sort_unstable();
        Self(serials)
    }

    fn contains(&self, slot: &Slot) -> bool {
        self.0.binary_search(&slot.assignment.serial).is_ok()
    }
}

/// What a report has shown of the pods in slots.
#[derive(Default)]
pub(super) struct PodNews {
    /// Those that have just ended, in slots that were not being given up.
    pub(super) ends: Vec<PodEnd>,
    /// A running pod has been resized to ask for more.
    pub(super) has_grown: bool,
}

/// What became of the slots that are of no more use.
#[derive(Default)]
pub(super) struct Faults {
    /// What was wrong with the first that was not being given up anyway.
    pub(super) first: Option<Setback>,
    pub(super) spent: Spent,
    /// How many pods were lost that nobody will replace.
    pub(super) irreplaceable: u32,
    /// How many slots that are still wanted were lost with their nodes.
    pub(super) displaced: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Slots {
    held: Vec<Slot>,
    /// Pods that were given up with their node, and must not be adopted again.
    written_off: Vec<PodRef>,
}

impl Deref for Slots {
    type Target = [Slot];

    fn deref(&self) -> &[Slot] {
        &self.held
    }
}

fn has_grown(spec: &JobSpec, was: RoleId, is: RoleId) -> bool {
    let roles = || spec.role(was).zip(spec.role(is));
    was != is
        && roles().is_some_and(|(was, is)| {
            let mut amounts = is.shape.request.iter();
            amounts.any(|(name, amount)| amount > was.shape.request.get(name.as_str()))
        })
}

impl Slots {
    pub(super) fn stored(assignments: Vec<Assignment>) -> Self {
        Self {
            held: assignments.into_iter().map(Slot::stored).collect(),
            written_off: Vec::new(),
        }
    }

    pub(super) fn written_off(&self) -> &[PodRef] {
        &self.written_off
    }

    pub(super) fn count(&self, counts: impl Fn(&Slot) -> bool) -> u32 {
        let count = self.iter().filter(|slot| counts(slot)).count();
        u32::try_from(count).unwrap_or(u32::MAX)
    }

    pub(super) fn by_role(&self, counts: impl Fn(&Slot) -> bool) -> RoleCounts {
        let counted = self.iter().filter(|slot| counts(slot));
        counted.map(|slot| (slot.assignment.role, 1)).collect()
    }

    /// For each role that wants more slots than the active ones that count, how many more.
    pub(super) fn shortfall(
        &self,
        spec: &JobSpec,
        counts: impl Fn(&Slot) -> bool,
    ) -> Vec<(RoleId, u32)> {
        let held = self.by_role(|slot| slot.is_active() && counts(slot));
        (spec.roles.iter())
            .map(|role| (role.id, role.count.saturating_sub(held.get(role.id))))
            .filter(|&(_, more)| more > 0)
            .collect()
    }

    /// Those of these pods that have neither a slot nor been written off.
    pub(super) fn unslotted<'a>(&self, members: &'a [Member]) -> impl Iterator<Item = &'a Member> {
        let slotted = self.iter().filter_map(|it| it.assignment.pod.as_ref());
        let known: FxHashSet<_> = slotted
            .chain(&self.written_off)
            .map(|pod| &pod.uid)
            .collect();
        (members.iter()).filter(move |member| !known.contains(&member.pod.uid))
    }

    /// Those that pass the test, for `Job::release`.
    pub(super) fn spend(&self, is_spent: impl Fn(&Slot) -> bool) -> Spent {
        self.iter().filter(|slot| is_spent(slot)).collect()
    }

    /// Only for `Job::release`.
    pub(super) fn remove(&mut self, spent: Spent) -> impl Iterator<Item = Slot> {
        self.held.extract_if(.., move |slot| spent.contains(slot))
    }

    /// Opens a slot for each placement, under the lowest numbers that are free.
    pub(super) fn open(&mut self, record: &mut Record, placements: Vec<Placement>, now: Time) {
        self.held.reserve_exact(placements.len());
        let taken: FxHashSet<u32> = self.iter().map(|it| it.assignment.slot).collect();
        let numbers = (0..).filter(|number| !taken.contains(number));
        for (placement, slot) in placements.into_iter().zip(numbers) {
            let assignment = Assignment {
                serial: record.serials,
                slot,
                attempt: record.status.attempt,
                role: placement.role,
                node: placement.node,
                numa_nodes: placement.numa_nodes,
                pod: None,
                slurm: None,
                draining: false,
                preempted_by: None,
                most_grace: None,
                assigned_at: now,
                released_at: None,
            };
            record.serials += 1;
            self.held.push(Slot {
                changed: true,
                ..Slot::stored(assignment)
            });
        }
    }

    /// Gives a slot to each pod found on a node without one, so that it is counted there: a pod
    /// that somebody else bound, or that the database has forgotten. Returns whether there were any.
    pub(super) fn adopt(
        &mut self,
        record: &mut Record,
        members: &[Member],
        is_stopping: bool,
        world: World,
    ) -> bool {
        let stray = |member| {
            let placement = Placement {
                node: occupied_node(member, world.nodes)?.clone(),
                role: member.role,
                numa_nodes: Default::default(),
            };
            Some((placement, member))
        };
        let (placements, strays): (Vec<_>, Vec<_>) =
            self.unslotted(members).filter_map(stray).unzip();
        if strays.is_empty() {
            return false;
        }
        let (first, mut serials) = (self.len(), Vec::new());
        self.open(record, placements, world.now);
        for (slot, stray) in self.held.iter_mut().skip(first).zip(strays) {
            slot.assignment.draining = is_stopping || matches!(stray.phase, Phase::Terminating(_));
            slot.assignment.pod = Some(stray.pod.clone());
            serials.push(slot.assignment.serial);
        }
        launches::launch(record, &mut self.held, &serials, world);
        true
    }

    /// Brings each slot in line with what is reported of its pod.
    pub(super) fn follow(&mut self, members: &[Member], spec: &JobSpec) -> PodNews {
        let mut news = PodNews::default();
        if self.held.is_empty() && self.written_off.is_empty() {
            return news;
        }
        let members: FxHashMap<_, _> = members.iter().map(|it| (&it.pod.uid, it)).collect();
        for slot in &mut self.held {
            let Some(pod) = &slot.assignment.pod else {
                continue;
            };
            let member = members.get(&pod.uid).copied();
            let (before, occupancy) = (slot.occupancy, slot.occupancy_by(member, spec));
            slot.enter(occupancy);
            let succeeded = occupancy == Occupancy::Ended(Outcome::Succeeded);
            let failed = matches!(
                occupancy,
                Occupancy::Ended(Outcome::Failed) | Occupancy::Unusable(Defect::Rejected)
            );
            // Slurm picks the real nodes, so there is no avoiding one.
            if (succeeded || failed)
                && occupancy != before
                && slot.is_active()
                && slot.assignment.slurm.is_none()
            {
                let node = slot.assignment.node.clone();
                news.ends.push(PodEnd { node, succeeded });
            }
            if let Some(member) = member {
                slot.owned = member.owned;
                slot.follow_slurm(member);
                news.has_grown |= occupancy == Occupancy::Bound
                    && has_grown(spec, slot.assignment.role, member.role);
                if slot.is_filled() || slot.is_tied() {
                    slot.set_role(member.role);
                }
            }
        }
        let is_bound = |member: &&Member| matches!(member.phase, Phase::Bound(_));
        (self.written_off).retain(|pod| members.get(&pod.uid).is_some_and(is_bound));
        news
    }

    /// Gives up the slots that are of no more use, and writes off the pods that are bound in them.
    pub(super) fn find_faults(&mut self, spec: &JobSpec, traits: Traits, world: World) -> Faults {
        let (mut faults, mut spent) = (Faults::default(), Vec::new());
        for slot in &mut self.held {
            let Some(fault) = slot.fault(spec, world) else {
                continue;
            };
            if slot.is_active() {
                // A Job may want another pod after one that succeeded, but a group does not.
                let is_done = traits.pod_maker() != PodMaker::Workload
                    && slot.occupancy == Occupancy::Ended(Outcome::Succeeded);
                faults.displaced += u32::from(matches!(fault, Setback::NodeLost(_)) && !is_done);
                faults.first.get_or_insert(fault);
            }
            match slot.occupancy {
                // The pod may yet be bound here, so the room is kept until it cannot be.
                Occupancy::Offered | Occupancy::Pinned => {
                    slot.set_draining(true);
                    continue;
                }
                Occupancy::Bound => {
                    self.written_off.extend(slot.assignment.pod.clone());
                    faults.irreplaceable += u32::from(slot.is_active() && !slot.owned);
                }
                _ => {}
            }
            spent.push(slot.assignment.serial);
        }
        faults.spent = Spent::of(spent);
        faults
    }

    pub(super) fn set_draining(&mut self, draining: bool) {
        (self.held.iter_mut()).for_each(|slot| slot.set_draining(draining));
    }

    /// Marks slots that are about to be exchanged for others, so that their failed pods do not
    /// count as failed for good.
    pub(super) fn drain(&mut self, moved: &Spent) {
        let slots = self.held.iter_mut().filter(|slot| moved.contains(slot));
        slots.for_each(|slot| slot.set_draining(true));
    }

    /// Drains the slots whose pods pass the test. Returns whether there were any.
    pub(super) fn drain_pods(&mut self, test: impl Fn(&PodUid) -> bool) -> bool {
        let mut any = false;
        for slot in self.held.iter_mut().filter(|slot| slot.is_active()) {
            if (slot.assignment.pod.as_ref()).is_some_and(|pod| test(&pod.uid)) {
                slot.set_draining(true);
                any = true;
            }
        }
        any
    }

    /// Drains the slots that are named, or all if none is.
    pub(super) fn preempt(&mut self, preemptor: &Arc<str>, named: &[Placement]) {
        let mut left = named.to_vec();
        // The last slots go first, as a gang's first pods often lead it.
        for slot in self.held.iter_mut().rev().filter(|slot| slot.is_active()) {
            let at = left.iter().position(|it| *it == slot.placement());
            if at.map(|at| left.swap_remove(at)).is_some() || named.is_empty() {
                slot.assignment.preempted_by = Some(preemptor.clone());
                slot.set_draining(true);
            }
        }
    }

    /// Gives the pods that are on their way out no more than this long to stop.
    pub(super) fn hurry(&mut self, preemptor: &Arc<str>, most_grace: Duration) {
        let is_leaving = |slot: &&mut Slot| {
            slot.occupancy == Occupancy::Terminating || (!slot.is_active() && !slot.is_vacant())
        };
        for slot in self.held.iter_mut().filter(is_leaving) {
            let assignment = &mut slot.assignment;
            if assignment.most_grace.is_none_or(|old| most_grace < old) {
                assignment.most_grace = Some(most_grace);
                (assignment.preempted_by).get_or_insert_with(|| preemptor.clone());
                slot.changed = true;
            }
        }
    }

    /// Gives the pinned pods their whole time to be bound again.
    pub(super) fn renew_pin_deadlines(&mut self) {
        let pinned = (self.held.iter_mut()).filter(|it| it.occupancy == Occupancy::Pinned);
        pinned.for_each(|slot| slot.deadline = None);
    }

    pub(super) fn mark_committed(&mut self) {
        self.held.iter_mut().for_each(|slot| slot.changed = false);
    }
}
