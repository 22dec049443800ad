//! What the scheduler keeps about one job.

use std::{
    collections::BTreeSet,
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use sluice_model::{Demand, JobId, JobSpec, Lifetime, NodeName, Time, Wait};

use super::{
    borrowing::{Basis, Tenure},
    explain::FirstTold,
    learning::{Forecast, Foresight},
    preempt::Vacancy,
};
use crate::{
    backlog::{AREA_BITS, ClassId, Measures},
    fleet::{Ending, Fleet, Hold, Pod},
    graph::{Horizon, Set},
    place::{Ask, Share, Term},
    tenants::QueueId,
};

/// A job past its limit is planned to stay for as long again as it has overstayed, within these.
const SHORTEST_OVERSTAY: Duration = Duration::from_secs(1);
const LONGEST_OVERSTAY: Duration = Duration::from_secs(60);
/// No window is empty.
const SHORTEST_TERM: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(super) struct Job {
    /// Its `held` includes what has been proposed.
    pub(super) demand: Demand,
    pub(super) queue: QueueId,
    pub(super) running: Option<Running>,
    pub(super) waiting: Option<Box<Waiting>>,
}

#[derive(Debug)]
pub(super) struct Running {
    pub(super) hold: Hold,
    pub(super) since: Time,
    pub(super) ending: Ending,
    pub(super) foresight: Foresight,
}

#[derive(Debug)]
pub(super) struct Waiting {
    pub(super) ask: Ask,
    pub(super) scheduling_key: u64,
    pub(super) class: ClassId,
    pub(super) reservation: Option<Reservation>,
    /// Its reservation needs the room of several jobs.
    pub(super) is_gathering: bool,
    /// Its reservation was given beyond the depth. It keeps that, and takes no older job's turn to reserve.
    pub(super) is_extra: bool,
    /// When each of its [stalls](super::stalls) began.
    pub(super) stalled_at: Vec<Time>,
    pub(super) vacancy: Option<Box<Vacancy>>,
    pub(super) drain: Option<Drain>,
    pub(super) forecast: Option<Forecast>,
    pub(super) tenure: Option<Box<Tenure>>,
    pub(super) first_told: Option<FirstTold>,
    pub(super) told: Option<Wait>,
}

#[derive(Debug)]
pub(super) struct Reservation {
    pub(super) start: Time,
    pub(super) shares: Vec<Share>,
    pub(super) basis: Basis,
    /// Whether its hold is [`Ending::Assured`].
    pub(super) is_assured: bool,
    /// The shares that the job was last told of for this start. Empty if none.
    pub(super) told: Vec<Share>,
    /// Absent only within a pass, while a job ahead looks past it.
    pub(super) hold: Option<Hold>,
}

/// The nodes and NUMA nodes being emptied for a job. Chasing each new guess would empty none, so it keeps to
/// them; but work that never ends must not trap it, so it may choose again after ever longer waits.
#[derive(Debug)]
pub(super) struct Drain {
    pub(super) nodes: Set,
    pub(super) since: Time,
    pub(super) patience: Duration,
}

impl Job {
    pub(super) fn member(&self) -> (Time, JobId) {
        (self.demand.submitted_at, self.demand.id)
    }

    pub(super) fn slots_on(&self, node: &NodeName) -> usize {
        let held = self.demand.held.iter();
        held.filter(|slot| slot.node == *node).count()
    }

    pub(super) fn reservation(&self) -> Option<&Reservation> {
        self.waiting.as_ref()?.reservation.as_ref()
    }

    pub(super) fn vacancy(&self) -> Option<&Vacancy> {
        self.waiting.as_ref()?.vacancy.as_deref()
    }

    pub(super) fn term(&self, estimate: Duration) -> Term {
        let forecast = self.waiting.as_ref().and_then(|waiting| waiting.forecast);
        let estimate = forecast.map_or(estimate, |forecast| forecast.length);
        match (term(&self.demand.spec, estimate), &self.running) {
            (Term::For(limit), Some(running)) if running.ending == Ending::Borrowed => {
                Term::Until(running.hold.window.end.max(running.since + limit))
            }
            (Term::For(_), Some(running)) => Term::Until(running.hold.window.end),
            (term, _) => term,
        }
    }
}

fn term(spec: &JobSpec, estimate: Duration) -> Term {
    match spec.lifetime {
        Lifetime::Limited(limit) => Term::For(limit.saturating_add(spec.grace).max(SHORTEST_TERM)),
        Lifetime::Open => Term::Guessed(estimate),
        Lifetime::Permanent => Term::Forever,
    }
}

/// When to plan for running work to end, if nothing has been learned of it. It is always after `now`.
pub(super) fn planned_end(spec: &JobSpec, since: Time, now: Time, estimate: Duration) -> Time {
    let term = term(spec, estimate);
    let mut end = term.expected_end(since);
    while end <= now && end != Time::NEVER {
        end = match term {
            Term::Guessed(_) => end + end.since(since),
            _ => now + now.since(end).clamp(SHORTEST_OVERSTAY, LONGEST_OVERSTAY),
        };
    }
    end
}

/// Equal for jobs that fit in the same places, unless other pods' anti-affinity tells them apart.
/// Preferences never decide whether a job fits, and each job's own are read when it starts.
pub(super) fn scheduling_key(demand: &Demand, ask: &Ask, forecast: Option<Forecast>) -> u64 {
    let spec = &demand.spec;
    let mut hasher = DefaultHasher::new();
    (spec.scheduling_key(), spec.priority, ask.minimum, forecast).hash(&mut hasher);
    // Of a gang's labels, only those that its own rules select on bear on those rules.
    let selectors = ask.pods().flat_map(Pod::selectors);
    let keys: BTreeSet<_> = selectors.flat_map(|s| &s.0).map(|test| &test.key).collect();
    for part in &ask.parts {
        let position = spec.roles.iter().position(|role| role.id == part.role);
        (position, part.count).hash(&mut hasher);
        let labels = part.pod.shape.labels.iter();
        labels
            .filter(|(key, _)| keys.contains(key))
            .for_each(|label| label.hash(&mut hasher));
    }
    ask.has_rules.then_some(&demand.namespace).hash(&mut hasher);
    hasher.finish()
}

impl Waiting {
    /// The class that the job belongs in, given the anti-affinity that there is now. Every member
    /// of a class is repelled by all that went into its id, so none fits where its head does not.
    /// A job that `is_apart` may be refused room that a like job of another namespace could have.
    pub(super) fn due_class(&self, fleet: &Fleet, is_apart: bool) -> ClassId {
        if let ClassId::Alone(_) = self.class {
            return self.class;
        }
        let repellers = fleet.repellers(self.ask.pods());
        if repellers.is_empty() && !is_apart {
            return ClassId::Like(self.scheduling_key);
        }
        let mut hasher = DefaultHasher::new();
        self.scheduling_key.hash(&mut hasher);
        self.ask.kinds[0].pod.namespace.hash(&mut hasher);
        for repeller in repellers {
            (repeller.pod, repeller.ties.id, repeller.term).hash(&mut hasher);
        }
        ClassId::Like(hasher.finish())
    }
}

/// A job's area is its length times its share of the resource that it wants the most of.
pub(super) fn measures(
    demand: &Demand,
    ask: &Ask,
    forecast: Option<Forecast>,
    fleet: &Fleet,
    estimate: Duration,
) -> Measures {
    let spec = &demand.spec;
    let mut shape = xxhash_rust::xxh3::Xxh3Default::new();
    let growing = (!demand.held.is_empty()).then_some(demand.id);
    (
        ask.minimum,
        spec.lifetime,
        spec.grace,
        &spec.topology.required,
        growing,
        forecast.map(|forecast| forecast.length),
        ask.is_service,
    )
        .hash(&mut shape);
    for kind in &ask.kinds {
        (&kind.eligibility_id, &kind.pod.request, kind.count).hash(&mut shape);
        kind.pod.shape.numa.hash(&mut shape);
    }
    let length = term(spec, estimate).expected_end(Time(0)).since(Time(0));
    let length = forecast.map_or(length, |forecast| forecast.length);
    let areas = ask.kinds.iter().map(|kind| {
        let by_resource = kind.pod.request.iter().map(|&(resource, amount)| {
            let wanted = u128::from(amount) * u128::from(kind.count);
            let all = fleet.graph.room(fleet.root, resource, Horizon::Empty);
            wanted.saturating_mul(length.as_millis() << AREA_BITS) / all.max(1)
        });
        by_resource.max().unwrap_or(0)
    });
    Measures {
        queue: ask.queue,
        shape: shape.finish(),
        priority: spec.priority,
        is_displaced: demand.displaced,
        length,
        typical: forecast.map(|forecast| forecast.typical),
        area: areas.fold(0, u128::saturating_add),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end(lifetime: Lifetime, now: i64) -> Time {
        let spec = JobSpec {
            lifetime,
            grace: Duration::from_secs(30),
            ..JobSpec::default()
        };
        planned_end(
            &spec,
            Time(0),
            Time::from_seconds(now),
            Duration::from_secs(100),
        )
    }

    #[test]
    fn an_estimate_doubles_each_time_it_is_outrun() {
        let ends = [99, 100, 750].map(|now| end(Lifetime::Open, now));
        assert_eq!(ends, [100, 200, 800].map(Time::from_seconds));
    }

    #[test]
    fn a_job_past_its_limit_and_grace_is_planned_to_end_shortly() {
        let limited = Lifetime::Limited(Duration::from_secs(70));
        let ends = [0, 100, 5000].map(|now| end(limited, now));
        assert_eq!(ends, [100, 101, 5060].map(Time::from_seconds));
    }
}
