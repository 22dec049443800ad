//! What a job wants of the matchers, and what each is shown of it.

use std::{sync::Arc, time::Duration};

use sluice_model::{
    Attempt, Demand, JobSpec, Lifetime, Measure, Placement, PoolName, Reason, ReasonCode,
    ResourceName, Retry, RoleId, Start, State, Time,
};

use super::{
    cause::{Cause, Obstacle},
    record::Record,
    slot::{Occupancy, Slot},
    slots::{RoleCounts, Slots},
    traits::Traits,
    world::{Timing, World},
};

/// What a pool may do for a job.
#[derive(Clone, Copy)]
pub(super) struct Access {
    /// It may propose slots.
    pub(super) is_asked: bool,
    /// It may reserve and preempt for the job. Any other pool can only start it at once.
    pub(super) is_home: bool,
}

/// The slots that a job is queueing for.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Wanted {
    pub(super) slots: Vec<(RoleId, u32)>,
    /// The fewest of them worth having.
    pub(super) minimum: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Needs<'a> {
    pub(super) record: &'a Record,
    pub(super) slots: &'a Slots,
    pub(super) traits: Traits,
    pub(super) is_set_aside: bool,
}

impl Needs<'_> {
    /// Present for a group with too few pods to be queued.
    pub(super) fn missing_pods(self) -> Option<Obstacle> {
        let ended = (self.slots).count(|it| it.is_active() && it.has_started() && it.is_vacant());
        let minimum = self.record.spec.minimum;
        let present = self.record.spec.pods().saturating_add(ended);
        (self.traits.is_group() && present < minimum.max(1)).then(|| {
            let message = format!("{present} of its {minimum} pods exist");
            let reason = Reason::new(ReasonCode::MembersMissing, message)
                .with(Measure::Needed, ResourceName::PODS, minimum.into())
                .with(Measure::Available, ResourceName::PODS, present.into());
            Obstacle::MissingPods(reason)
        })
    }

    /// Absent if it wants nothing. It has no slots in it if all that it wants is its `minResources`.
    pub(super) fn wanted(self) -> Option<Wanted> {
        let (record, spec) = (self.record, &self.record.spec);
        let minimum = match record.state() {
            _ if self.is_set_aside => return None,
            State::Dispatched if self.missing_pods().is_some() => {
                return record.seeks_admission().then(Wanted::default);
            }
            State::Dispatched => spec.minimum,
            State::Running if record.has_cause(Cause::Preempted) => return None,
            State::Running if self.slots.iter().any(Slot::is_active) => 1,
            // With nothing left running it is a gang again, though of no more pods than it has.
            State::Running => spec.minimum.min(spec.pods()),
            _ => return None,
        };
        let mut slots = self.slots.shortfall(spec, |_| true);
        // Only what replaces lost slots goes ahead of others, so it is asked for first and alone.
        if record.state() == State::Running && record.status.displaced > 0 {
            let mut left = record.status.displaced.max(minimum);
            slots.retain_mut(|(_, count)| {
                *count = left.min(*count);
                left -= *count;
                *count > 0
            });
        }
        let minimum = minimum.max(1);
        (!slots.is_empty()).then_some(Wanted { slots, minimum })
    }

    /// Whether a proposal is for this attempt, on nodes of its pool that still accept the pods.
    pub(super) fn can_use(self, start: &Start, pool: &PoolName, world: World) -> bool {
        let is_accepted = |at: &Placement| {
            let site = (world.nodes.get(&at.node)).zip(self.record.spec.role(at.role));
            site.is_some_and(|(node, role)| {
                node.pool == *pool && node.refuses(&role.shape).is_none()
            })
        };
        start.attempt == self.record.status.attempt
            && !self.is_set_aside
            && start.placements.iter().all(is_accepted)
    }

    /// Whether these new slots are no more than it wants, and enough to be worth having.
    pub(super) fn is_met_by(self, placements: &[Placement]) -> bool {
        self.wanted().is_some_and(|wanted| {
            let mut left = RoleCounts::from_iter(wanted.slots);
            let is_min_resources_alone = placements.is_empty() && self.record.seeks_admission();
            placements.iter().all(|it| left.take(it.role))
                && (is_min_resources_alone || placements.len() >= wanted.minimum as usize)
        })
    }

    /// How its victims' histories name it, if this attempt still wants room.
    pub(super) fn as_preemptor(self, attempt: Attempt) -> Option<Arc<str>> {
        let record = self.record;
        let (namespace, name, id) = (&record.key.namespace, &record.name, record.id);
        (self.wanted().is_some() && record.status.attempt == attempt)
            .then(|| format!("{namespace}/{name} (job {id}, queue {})", record.spec.queue).into())
    }

    /// All that it holds and wants, in whichever pools. Absent if that is nothing.
    pub(super) fn whole(
        self,
        retry: Option<Box<Retry>>,
        more_behind: bool,
        timing: &Timing,
    ) -> Option<WholeDemand> {
        let (record, status, wanted) = (self.record, &self.record.status, self.wanted());
        if wanted.is_none() && self.slots.is_empty() && !record.is_admitted() {
            return None;
        }
        let (is_asking, wanted) = (wanted.is_some(), wanted.unwrap_or_default());
        let is_stopping = !record.is_placed() || record.has_cause(Cause::Preempted);
        let may_be_replaced = |slot: &Slot| slot.owned && !self.traits.is_lone_pod();
        let is_leaving = |slot: &&Slot| {
            !slot.is_active()
                || (slot.occupancy == Occupancy::Terminating && !may_be_replaced(slot))
        };
        let demand = Demand {
            id: record.id,
            attempt: status.attempt,
            namespace: record.key.namespace.clone(),
            submitted_at: record.submitted_at,
            spec: record.spec.clone(),
            held: self.slots.iter().map(Slot::placement).collect(),
            leaving: (self.slots.iter().filter(is_leaving).map(Slot::placement)).collect(),
            started_at: self.held_since(is_stopping),
            wanted: wanted.slots,
            minimum: wanted.minimum,
            admitted: record.is_admitted(),
            more_behind,
            displaced: is_asking && status.displaced > 0,
            retry,
        };
        Some(WholeDemand {
            demand,
            counts_min_resources: record.is_admitted() || (is_asking && record.seeks_admission()),
            is_stopping: is_stopping && !self.slots.is_empty(),
            grace: (timing.preemption_grace).filter(|_| self.slots.iter().any(Slot::is_preempted)),
        })
    }

    /// From when the matcher is to count the time that its slots are held for.
    fn held_since(self, is_stopping: bool) -> Option<Time> {
        let assigned_at = self.slots.iter().map(|it| it.assignment.assigned_at).min();
        if is_stopping {
            assigned_at.map(|at| self.record.status.finished_at.unwrap_or(at))
        } else if self.record.limit_end().is_some() {
            self.record.status.started_at
        } else {
            assigned_at
        }
    }
}

/// A job's demand in all pools together, with its own spec.
pub(super) struct WholeDemand {
    demand: Demand,
    /// Whether its `minResources` is held or asked for.
    counts_min_resources: bool,
    /// Its slots are free once its pods have stopped, whatever time it was given.
    is_stopping: bool,
    /// What replaces its grace period, because it is being preempted.
    grace: Option<Duration>,
}

impl WholeDemand {
    /// The part that concerns one pool. Absent if that is nothing.
    pub(super) fn share(
        &self,
        access: Access,
        is_here: impl Fn(&Placement) -> bool,
    ) -> Option<Demand> {
        let mut demand = self.demand.clone();
        demand.held.retain(&is_here);
        demand.leaving.retain(&is_here);
        if !access.is_asked {
            demand.wanted.clear();
            (demand.displaced, demand.retry) = (false, None);
        }
        let has_min_resources =
            self.counts_min_resources && access.is_asked && !demand.spec.min_resources.is_empty();
        if demand.held.is_empty() && demand.wanted.is_empty() && !has_min_resources {
            return None;
        }
        self.narrow(&mut demand.spec, access, has_min_resources);
        Some(demand)
    }

    /// The one place where a matcher is shown a spec other than the job's, for what a `Demand` has
    /// no field to say. Most jobs need none of this, and go on sharing their spec.
    fn narrow(&self, spec: &mut Arc<JobSpec>, access: Access, has_min_resources: bool) {
        // A matcher takes any `minResources` that it sees as held, or else as a request.
        if !has_min_resources && !spec.min_resources.is_empty() {
            Arc::make_mut(spec).min_resources = Default::default();
        }
        if self.is_stopping {
            Arc::make_mut(spec).lifetime = Lifetime::Limited(Duration::ZERO);
        }
        if let Some(grace) = self.grace {
            Arc::make_mut(spec).grace = grace;
        }
        if !access.is_home {
            let spec = Arc::make_mut(spec);
            (spec.may_reserve, spec.preemption.never_preempts) = (false, true);
        }
    }
}
