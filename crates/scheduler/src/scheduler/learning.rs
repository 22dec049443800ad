//! What the `learned` policy expects of each job, from the runs of like jobs.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_learner::History;
use sluice_model::{
    Demand, Fingerprint, JobId, Lifetime, Namespace, RunHistory, SimilarityKey, Time,
};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Scheduler, job};
use crate::{
    Backfill,
    backlog::ClassId,
    fleet::{Ending, Owner},
};

/// A job is planned to end when its chance of having ended is this good.
const CONFIDENCE: f64 = 0.75;
/// Shorter runs count as this long in a job's typical length, so that crashes do not swamp it.
const SHORTEST_TYPICAL: Duration = Duration::from_secs(10);
/// The least that is planned for a job that has outrun every job like it.
const SHORTEST_OVERRUN: Duration = Duration::from_secs(600);

/// What is expected of a waiting job. Lengths are rounded, so that like jobs still form a class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Forecast {
    /// It will probably have ended by then.
    pub(super) length: Duration,
    /// What it is ranked by.
    pub(super) typical: Duration,
    pub(super) family: Family,
    /// Whose runs it rests on.
    similar_jobs: SimilarJobs,
}

/// Names the jobs of one namespace that share a similarity key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct SimilarJobs(u64);

impl SimilarJobs {
    fn of(demand: &Demand, key: &SimilarityKey) -> Self {
        Self(xxh3_64_with_seed(
            demand.namespace.as_str().as_bytes(),
            key.id.0,
        ))
    }
}

/// What a running job's planned end rests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum EndBasis {
    /// It is planned by its limit, or never to end.
    Needless,
    Learned,
    /// No like job was known to have run for longer.
    Lacking,
}

/// The running jobs of one similarity key whose ends are only guessed.
#[derive(Debug, Default)]
struct Runners {
    all: i64,
    unforeseen: i64,
}

/// A job's namespace and its most distant similarity key, which as a rule is its submitter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Family(u64);

impl Family {
    pub(super) fn of(demand: &Demand) -> Self {
        let mut hasher = DefaultHasher::new();
        (
            &demand.namespace,
            demand.spec.similarity_keys.last().map(|key| key.id),
        )
            .hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// Waiting jobs that have one forecast, whatever is learned.
#[derive(Debug)]
struct Cohort {
    forecast: Option<Forecast>,
    members: FxHashSet<JobId>,
}

#[derive(Debug)]
pub(super) struct Learning {
    /// Absent under the policies that do not learn.
    history: Option<History>,
    cohorts: FxHashMap<Fingerprint, Cohort>,
    runners: FxHashMap<SimilarJobs, Runners>,
    /// The keys of the run histories that have changed since the last plan.
    news: FxHashSet<Fingerprint>,
}

impl Learning {
    pub(super) fn new(policy: Backfill) -> Self {
        Self {
            history: (policy == Backfill::Learned).then(History::default),
            cohorts: FxHashMap::default(),
            runners: FxHashMap::default(),
            news: FxHashSet::default(),
        }
    }

    pub(super) fn put(&mut self, run_history: Arc<RunHistory>) {
        if let Some(history) = &mut self.history {
            self.news.insert(run_history.key);
            history.put(run_history);
        }
    }

    pub(super) fn remove(&mut self, namespace: &Namespace, key: Fingerprint) {
        if let Some(history) = &mut self.history {
            self.news.insert(key);
            history.remove(namespace, key);
        }
    }

    pub(super) fn has_news_of(&self, demand: &Demand) -> bool {
        (demand.spec.similarity_keys.iter()).any(|key| self.news.contains(&key.id))
    }

    fn forecast(history: &History, demand: &Demand) -> Option<Forecast> {
        let runtimes = history.runtimes(&demand.namespace, &demand.spec, Duration::ZERO)?;
        Some(Forecast {
            length: round_up(runtimes.quantile(CONFIDENCE)),
            typical: round_up(runtimes.typical(SHORTEST_TYPICAL)),
            family: Family::of(demand),
            similar_jobs: SimilarJobs::of(demand, runtimes.key()),
        })
    }

    /// Keeps a waiting job's forecast up to date until it is [dismissed](Self::dismiss). Slots
    /// that join a running job end with it, and get none.
    pub(super) fn enrol(&mut self, demand: &Demand) -> Option<Forecast> {
        let history = self.history.as_ref().filter(|_| demand.held.is_empty())?;
        let key = sluice_learner::cohort(&demand.namespace, &demand.spec)?;
        let cohort = self.cohorts.entry(key).or_insert_with(|| Cohort {
            forecast: Self::forecast(history, demand),
            members: FxHashSet::default(),
        });
        cohort.members.insert(demand.id);
        cohort.forecast
    }

    pub(super) fn dismiss(&mut self, demand: &Demand) {
        if !self.cohorts.is_empty()
            && let Some(key) = sluice_learner::cohort(&demand.namespace, &demand.spec)
            && let Some(cohort) = self.cohorts.get_mut(&key)
            && cohort.members.remove(&demand.id)
            && cohort.members.is_empty()
        {
            self.cohorts.remove(&key);
        }
    }

    /// Counts a running job in, or with a `sign` of -1 out again.
    pub(super) fn count_runner(&mut self, demand: &Demand, end_basis: EndBasis, sign: i64) {
        if self.history.is_none() || end_basis == EndBasis::Needless {
            return;
        }
        for key in &demand.spec.similarity_keys {
            let similar_jobs = SimilarJobs::of(demand, key);
            let runners = self.runners.entry(similar_jobs).or_default();
            runners.all += sign;
            runners.unforeseen += sign * i64::from(end_basis == EndBasis::Lacking);
            if runners.all == 0 {
                self.runners.remove(&similar_jobs);
            }
        }
    }

    /// Whether like jobs that still run speak against a forecast. Short jobs end first, so the runs
    /// that have ended are no fair sample while many others go on with no end in sight.
    pub(super) fn doubts(&self, forecast: Forecast) -> bool {
        let runners = self.runners.get(&forecast.similar_jobs);
        runners.is_some_and(|it| it.unforeseen as f64 > (1.0 - CONFIDENCE) * it.all as f64)
    }

    /// When a job that began at `since` and still runs is expected to end. Absent if nothing is
    /// known of it. Each answer is well after `now`, so a job is planned anew only a few times.
    fn end(&self, demand: &Demand, since: Time, now: Time) -> Option<(Time, EndBasis)> {
        let (history, ran) = (self.history.as_ref()?, now.since(since));
        let after = |ran| history.runtimes(&demand.namespace, &demand.spec, ran);
        let (length, end_basis) = match after(ran) {
            Some(runtimes) => (runtimes.quantile(CONFIDENCE), EndBasis::Learned),
            None if ran.is_zero() || after(Duration::ZERO).is_none() => return None,
            None => (
                ran.saturating_mul(2).max(SHORTEST_OVERRUN),
                EndBasis::Lacking,
            ),
        };
        let soonest = ran.saturating_add((ran / 4).max(Duration::from_secs(1)));
        Some((since + length.max(soonest), end_basis))
    }
}

/// To whole seconds, in two steps for each doubling.
fn round_up(span: Duration) -> Duration {
    let steps = (span.as_secs_f64().max(1.0).log2() * 2.0).ceil();
    Duration::from_secs((steps / 2.0).exp2().ceil() as u64)
}

impl Scheduler {
    /// When to plan for running work to end. It is always after `now`.
    pub(super) fn planned_end(
        &self,
        demand: &Demand,
        ending: Ending,
        since: Time,
        now: Time,
    ) -> (Time, EndBasis) {
        let unaided = job::planned_end(&demand.spec, since, now, self.estimate);
        if ending == Ending::Known {
            return (unaided, EndBasis::Needless);
        }
        match (self.learning.end(demand, since, now), demand.spec.lifetime) {
            (Some(learned), Lifetime::Open) => learned,
            (Some((end, end_basis)), _) => (end.min(unaided), end_basis),
            (None, _) => (unaided, EndBasis::Lacking),
        }
    }

    /// When the work that a reservation waits for is likely to have ended. A promise counts on
    /// limits, but like jobs may have ended well within theirs. It is the reserved time if that is
    /// not so.
    pub(super) fn likely_clear(&self, reservation: &job::Reservation) -> Time {
        let start = reservation.start;
        let history = self.learning.history.as_ref();
        // An operator's reservation may be what it waits for.
        let Some(history) = history.filter(|_| self.fleet.node_reservations.is_empty()) else {
            return start;
        };
        let likely_end = |id: JobId| {
            let job = self.jobs.get(&id)?;
            let (since, demand) = (job.running.as_ref()?.since, &job.demand);
            let expected =
                history.expect(&demand.namespace, &demand.spec, self.now.since(since))?;
            Some(since + expected.likely)
        };
        let bookings = (reservation.shares.iter()).flat_map(|it| self.fleet.bookings_on(it.node));
        let bookings = Vec::from_iter(bookings.filter(|it| it.window.end <= start));
        // What it waits for may be on another node, as a pod that repels it from a whole rack is.
        if bookings.iter().all(|it| it.window.end < start) {
            return start;
        }
        let ends = bookings.into_iter().map(|booking| {
            let learned = match booking.owner {
                Owner::Job(id) if booking.window.has_begun() => likely_end(id),
                _ => None,
            };
            learned.map_or(booking.window.end, |end| end.min(booking.window.end))
        });
        ends.max().unwrap_or(start)
    }

    /// Brings the waiting jobs' forecasts up to date with what has been learned.
    pub(super) fn revise_forecasts(&mut self) {
        let Learning {
            history: Some(history),
            cohorts,
            news,
            ..
        } = &mut self.learning
        else {
            return;
        };
        let mut revised = Vec::new();
        for cohort in cohorts.values_mut().take_while(|_| !news.is_empty()) {
            let member = cohort.members.iter().find_map(|id| self.jobs.get(id));
            if let Some(job) = member
                && (job.demand.spec.similarity_keys.iter()).any(|key| news.contains(&key.id))
            {
                let forecast = Learning::forecast(history, &job.demand);
                if std::mem::replace(&mut cohort.forecast, forecast) != forecast {
                    revised.extend(cohort.members.iter().map(|&id| (id, forecast)));
                }
            }
        }
        for (id, forecast) in revised {
            self.revise(id, forecast);
        }
    }

    pub(super) fn forget_news(&mut self) {
        self.learning.news = FxHashSet::default();
    }

    /// A job that is tried on its own account, such as one with a reservation, keeps its place.
    fn revise(&mut self, id: JobId, forecast: Option<Forecast>) -> Option<()> {
        let job = self.jobs.get_mut(&id)?;
        let member = job.member();
        let waiting = (job.waiting.as_mut()).filter(|it| it.class != ClassId::Alone(id))?;
        self.backlog.remove(waiting.class, member);
        waiting.forecast = forecast;
        waiting.scheduling_key = job::scheduling_key(&job.demand, &waiting.ask, forecast);
        waiting.class = ClassId::Like(waiting.scheduling_key);
        let (demand, ask) = (&job.demand, &waiting.ask);
        let measures = || job::measures(demand, ask, forecast, &self.fleet, self.estimate);
        self.backlog.insert(waiting.class, member, measures);
        self.needs_pass = true;
        Some(())
    }
}
