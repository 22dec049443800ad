//! What the scheduler keeps about one job.

use std::{
    collections::BTreeSet,
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use sluice_model::{Demand, JobId, JobSpec, Lifetime, NodeName, Time, Wait};

use super::{
    borrowing::{Basis, Borrowing},
    explain::FirstTold,
    learning::{EndBasis, Forecast},
    preempt::Nomination,
};
use crate::{
    backlog::{AREA_BITS, ClassId, Measures},
    fleet::{Ending, Fleet, Hold, Pod},
    graph::{Horizon, Set},
    place::{Ask, HoldTime, Kind, Share},
    tenants::QueueId,
};

/// A job past its limit is planned to stay for as long again as it has overstayed, within these.
const SHORTEST_OVERSTAY: Duration = Duration::from_secs(1);
const LONGEST_OVERSTAY: Duration = Duration::from_secs(60);
/// The least time that a job is planned to hold its slots, since a window cannot be empty.
const SHORTEST_HOLD: Duration = Duration::from_millis(1);

/// One job, which may both hold slots and wait for more.
#[derive(Debug)]
pub(super) struct Job {
    /// Its `held` includes what has been proposed.
    pub(super) demand: Demand,
    pub(super) queue: QueueId,
    pub(super) running: Option<Running>,
    pub(super) waiting: Option<Box<Waiting>>,
}

/// The slots that a job holds.
#[derive(Debug)]
pub(super) struct Running {
    pub(super) hold: Hold,
    pub(super) since: Time,
    pub(super) ending: Ending,
    pub(super) end_basis: EndBasis,
}

/// What a job still wants, and all that is kept for it meanwhile.
#[derive(Debug)]
pub(super) struct Waiting {
    pub(super) ask: Ask,
    pub(super) scheduling_key: u64,
    pub(super) class: ClassId,
    pub(super) reservation: Option<Reservation>,
    /// Its reservation needs the room of several jobs.
    pub(super) is_gathering: bool,
    /// Its reservation was given beyond the depth. It keeps that, and takes no older job's turn to
    /// reserve.
    pub(super) is_extra: bool,
    /// When each of its [stalls](super::stalls) began.
    pub(super) stalled_at: Vec<Time>,
    pub(super) nomination: Option<Box<Nomination>>,
    pub(super) drain: Option<Drain>,
    pub(super) forecast: Option<Forecast>,
    pub(super) borrowing: Option<Box<Borrowing>>,
    pub(super) first_told: Option<FirstTold>,
    pub(super) told: Option<Wait>,
}

/// A backfill reservation: room on particular nodes that is kept for a job from `start`.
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

/// The nodes and NUMA nodes that are being emptied for a job. It keeps to them, since moving with
/// each new guess would empty none. So that endless work cannot trap it, it may choose again, after
/// ever longer waits.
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

    pub(super) fn nomination(&self) -> Option<&Nomination> {
        self.waiting.as_ref()?.nomination.as_deref()
    }

    pub(super) fn hold_time(&self, estimate: Duration) -> HoldTime {
        let forecast = self.waiting.as_ref().and_then(|waiting| waiting.forecast);
        let estimate = forecast.map_or(estimate, |forecast| forecast.length);
        match (hold_time(&self.demand.spec, estimate), &self.running) {
            (HoldTime::For(limit), Some(running)) if running.ending == Ending::Borrowed => {
                HoldTime::Until(running.hold.window.end.max(running.since + limit))
            }
            (HoldTime::For(_), Some(running)) => HoldTime::Until(running.hold.window.end),
            (hold_time, _) => hold_time,
        }
    }
}

fn hold_time(spec: &JobSpec, estimate: Duration) -> HoldTime {
    match spec.lifetime {
        Lifetime::Limited(limit) => {
            HoldTime::For(limit.saturating_add(spec.grace).max(SHORTEST_HOLD))
        }
        Lifetime::Open => HoldTime::Guessed(estimate),
        Lifetime::Permanent => HoldTime::Forever,
    }
}

/// When to plan for running work to end, if nothing has been learned of it. It is always after `now`.
pub(super) fn planned_end(spec: &JobSpec, since: Time, now: Time, estimate: Duration) -> Time {
    let hold_time = hold_time(spec, estimate);
    let mut end = hold_time.expected_end(since);
    while end <= now && end != Time::NEVER {
        end = match hold_time {
            HoldTime::Guessed(_) => end + end.since(since),
            _ => now + now.since(end).clamp(SHORTEST_OVERSTAY, LONGEST_OVERSTAY),
        };
    }
    end
}

/// Equal for jobs that fit in the same places, unless other pods' anti-affinity tells them apart.
/// Preferences never decide whether a job fits, and each job's own are read when it starts.
pub(super) fn scheduling_key(demand: &Demand, ask: &Ask, forecast: Option<Forecast>) -> u64 {
    let Demand {
        spec,
        namespace,
        // `ask` has these.
        wanted: _,
        minimum: _,
        // A job that has any of these is in a class of its own.
        held: _,
        leaving: _,
        started_at: _,
        admitted: _,
        displaced: _,
        // These order the jobs of a class, and say what follows a start.
        id: _,
        submitted_at: _,
        attempt: _,
        more_behind: _,
        // Nodes to avoid are a preference.
        retry: _,
    } = demand;
    let Ask {
        parts,
        minimum,
        has_rules,
        // These follow from the spec's key and the parts.
        queue: _,
        kinds: _,
        total: _,
        has_affinity_or_spread: _,
        is_service: _,
        required: _,
        preferred: _,
        // Preferences.
        has_pod_preferences: _,
        avoid: _,
        // As for the demand's.
        held: _,
    } = ask;
    let mut hasher = DefaultHasher::new();
    (spec.scheduling_key(), spec.priority, minimum, forecast).hash(&mut hasher);
    // Of a gang's labels, only those that its own rules select on bear on those rules.
    let selectors = ask.pods().flat_map(Pod::selectors);
    let keys: BTreeSet<_> = selectors.flat_map(|s| &s.0).map(|test| &test.key).collect();
    for part in parts {
        let position = spec.roles.iter().position(|role| role.id == part.role);
        (position, part.count).hash(&mut hasher);
        let labels = part.pod.shape.labels.iter();
        labels
            .filter(|(key, _)| keys.contains(key))
            .for_each(|label| label.hash(&mut hasher));
    }
    // Only rules about other pods make a namespace matter.
    has_rules.then_some(namespace).hash(&mut hasher);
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
        let anti_affinity_terms = fleet.anti_affinity_terms(self.ask.pods());
        if anti_affinity_terms.is_empty() && !is_apart {
            return ClassId::Like(self.scheduling_key);
        }
        let mut hasher = DefaultHasher::new();
        self.scheduling_key.hash(&mut hasher);
        self.ask.kinds[0].pod.namespace.hash(&mut hasher);
        for anti_affinity_term in anti_affinity_terms {
            (
                anti_affinity_term.pod,
                anti_affinity_term.pod_terms.id,
                anti_affinity_term.term,
            )
                .hash(&mut hasher);
        }
        ClassId::Like(hasher.finish())
    }
}

/// Equal for jobs, of any queue, that need the same resources of the same nodes for as long. If one
/// has no room even with its rules and its queue's limits set aside, neither have the others.
fn room_key(demand: &Demand, ask: &Ask, forecast: Option<Forecast>) -> u64 {
    let Ask {
        kinds,
        minimum,
        is_service,
        required,
        held,
        // What is set aside: the queue, and the labels and rules in which parts of a kind differ.
        queue: _,
        parts: _,
        has_rules: _,
        has_affinity_or_spread: _,
        // The sum of the kinds' counts.
        total: _,
        // Preferences.
        has_pod_preferences: _,
        avoid: _,
        preferred: _,
    } = ask;
    let mut hasher = xxhash_rust::xxh3::Xxh3Default::new();
    // A job that is growing must stay near its own slots, and end with them.
    let growing = (!held.is_empty()).then_some(demand.id);
    let length = (
        demand.spec.lifetime,
        demand.spec.grace,
        forecast.map(|it| it.length),
    );
    (minimum, is_service, required, growing, length).hash(&mut hasher);
    for Kind {
        pod,
        eligibility_id,
        count,
    } in kinds
    {
        (eligibility_id, &pod.request, &pod.shape.numa, count).hash(&mut hasher);
    }
    hasher.finish()
}

/// What the policies order a job by. Its area is its length times its share of the resource that it
/// wants the most of.
pub(super) fn measures(
    demand: &Demand,
    ask: &Ask,
    forecast: Option<Forecast>,
    fleet: &Fleet,
    estimate: Duration,
) -> Measures {
    let spec = &demand.spec;
    let length = hold_time(spec, estimate)
        .expected_end(Time(0))
        .since(Time(0));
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
        shape: room_key(demand, ask, forecast),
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
