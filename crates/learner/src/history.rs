//! The runs that are remembered.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use sluice_model::{
    Change, Fingerprint, JobSpec, Lifetime, Namespace, PastRun, Role, RunHistory, SimilarityKey,
    Time,
};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{Expectation, Runtimes, runtimes::Sample};

pub(crate) const MOST_RUNS: usize = 32;
pub(crate) const MOST_RUN_HISTORIES: usize = 20_000;
/// With fewer complete runs than this, nothing is known.
const FEWEST_RUNS: usize = 2;
/// How much a run counts, beside the next newer one.
const FADING: f64 = 0.8;
/// How many times more a run counts for having the job's shape, and again for having its limit.
const RESEMBLANCE: f64 = 4.0;

/// The latest runs of each kind of job, by namespace.
///
/// Each similarity key has a history of all its runs, and one for each shape and limit, so that a
/// rare shape is not crowded out by a common one.
#[derive(Clone, Debug, Default)]
pub struct History {
    namespaces: BTreeMap<Namespace, NamespaceHistory>,
    len: usize,
    changed: BTreeSet<(Namespace, Fingerprint)>,
}

/// One namespace's run histories.
#[derive(Clone, Debug, Default)]
struct NamespaceHistory {
    run_histories: BTreeMap<Fingerprint, Arc<RunHistory>>,
    by_age: BTreeSet<(Time, Fingerprint)>,
}

/// What tells the runs under one similarity key apart: their pods' counts and requests, and their
/// limit. Its hashes are stored, so they must not change.
#[derive(Clone, Copy)]
struct Variant {
    shape: u32,
    limit: Option<Duration>,
}

impl Variant {
    fn of(spec: &JobSpec) -> Self {
        let JobSpec {
            roles,
            lifetime,
            // These choose the histories that a run is recorded in.
            similarity_keys: _,
            submitter: _,
            service: _,
            // These bear on when a job starts or is stopped, and not on how much work it has.
            queue: _,
            queue_is_implied: _,
            priority: _,
            minimum: _,
            is_gang: _,
            grace: _,
            may_reserve: _,
            preemption: _,
            hold: _,
            after: _,
            min_resources: _,
            start_timeout: _,
            quota_charge: _,
            trace: _,
            // Where a job runs may change its speed, but it asks for the same work there. Keeping
            // such runs apart would leave too few of each to learn from.
            topology: _,
            pools: _,
            placeholders: _,
            suggested_nodes: _,
        } = spec;
        let roles = roles.iter().filter(|role| role.count > 0);
        // A role's id, like the rest of its shape, is about where it runs.
        let roles = roles.map(
            |Role {
                 id: _,
                 shape,
                 count,
             }| {
                let each = shape.request.iter().fold(1, |hash, (name, amount)| {
                    mix(xxh3_64_with_seed(name.as_str().as_bytes(), hash), amount)
                });
                each.wrapping_mul((*count).into())
            },
        );
        let limit = match *lifetime {
            Lifetime::Limited(limit) => Some(limit),
            Lifetime::Open | Lifetime::Permanent => None,
        };
        let shape = mix(0, roles.fold(0, u64::wrapping_add)) as u32;
        Self { shape, limit }
    }

    /// The key of the history that has only this variant's runs under `key`.
    fn key(self, key: Fingerprint) -> Fingerprint {
        let limit = self.limit.map_or(u64::MAX, |limit| limit.as_secs());
        Fingerprint(mix(mix(key.0, self.shape.into()), limit))
    }

    /// Newer runs count for more, as do those of this variant.
    fn weigh(self, runs: &[PastRun]) -> impl Iterator<Item = Sample> {
        let times = |is_same| if is_same { RESEMBLANCE } else { 1.0 };
        runs.iter().rev().scan(1.0, move |freshness, run| {
            let weight =
                *freshness * times(run.shape == self.shape) * times(run.limit == self.limit);
            *freshness *= FADING;
            Some(Sample {
                ran: run.ran,
                is_complete: run.is_complete,
                weight,
            })
        })
    }
}

fn mix(hash: u64, value: u64) -> u64 {
    xxh3_64_with_seed(&value.to_le_bytes(), hash)
}

fn is_known(runs: &[PastRun]) -> bool {
    runs.iter().filter(|run| run.is_complete).count() >= FEWEST_RUNS
}

/// Services do not end, so there is nothing to learn of them.
fn similarity_keys(spec: &JobSpec) -> impl Iterator<Item = &SimilarityKey> {
    let ends = spec.service.is_none() && spec.lifetime != Lifetime::Permanent;
    spec.similarity_keys
        .iter()
        .take(if ends { SimilarityKey::MOST } else { 0 })
}

/// Equal for jobs of which any history says the same. Absent if none could say anything.
pub fn cohort(namespace: &Namespace, spec: &JobSpec) -> Option<Fingerprint> {
    similarity_keys(spec).next()?;
    let seed = xxh3_64(namespace.as_str().as_bytes());
    let all = similarity_keys(spec).fold(seed, |hash, key| mix(hash, key.id.0));
    Some(Variant::of(spec).key(Fingerprint(all)))
}

impl History {
    /// Notes an attempt that has stopped. It `is_complete` if it succeeded, failed or reached its
    /// limit, and not if it was preempted, cancelled or otherwise cut short.
    pub fn record(
        &mut self,
        namespace: &Namespace,
        spec: &JobSpec,
        ran: Duration,
        is_complete: bool,
        now: Time,
    ) {
        let variant = Variant::of(spec);
        let run = PastRun {
            ran,
            is_complete,
            shape: variant.shape,
            limit: variant.limit,
        };
        for key in similarity_keys(spec).flat_map(|key| [key.id, variant.key(key.id)]) {
            self.append(namespace, key, run, now);
        }
        while self.len > MOST_RUN_HISTORIES && self.evict().is_some() {}
    }

    fn append(&mut self, namespace: &Namespace, key: Fingerprint, run: PastRun, now: Time) {
        // "Longer than a minute" is no news of jobs that take an hour, and would push real runs out.
        let mut complete = self.runs(namespace, key).iter().filter(|it| it.is_complete);
        if !run.is_complete && complete.all(|earlier| earlier.ran > run.ran) {
            return;
        }
        let mut run_history = self.take(namespace, key).unwrap_or_else(|| {
            Arc::new(RunHistory {
                namespace: namespace.clone(),
                key,
                updated_at: now,
                runs: Vec::new(),
            })
        });
        let RunHistory {
            updated_at, runs, ..
        } = Arc::make_mut(&mut run_history);
        *updated_at = now;
        runs.drain(..runs.len().saturating_sub(MOST_RUNS - 1));
        runs.reserve_exact(1);
        runs.push(run);
        self.put(run_history);
        self.changed.insert((namespace.clone(), key));
    }

    /// The namespace that has the most loses its stalest, so that none can crowd the others out.
    fn evict(&mut self) -> Option<()> {
        let (namespace, history) =
            (self.namespaces.iter()).max_by_key(|it| it.1.run_histories.len())?;
        let (namespace, key) = (namespace.clone(), history.by_age.first()?.1);
        self.take(&namespace, key)?;
        self.changed.insert((namespace, key));
        Some(())
    }

    /// What [`Self::record`] has changed since the last call: one change for each key.
    pub fn take_changes(&mut self) -> Vec<Change> {
        let changed = std::mem::take(&mut self.changed).into_iter();
        let changes = changed.map(|(namespace, key)| match self.get(&namespace, key) {
            Some(run_history) => Change::PutRunHistory(run_history.clone()),
            None => Change::RemoveRunHistory(namespace, key),
        });
        changes.collect()
    }

    /// Adds or replaces a run history that was stored, or that another history recorded.
    pub fn put(&mut self, run_history: Arc<RunHistory>) {
        self.take(&run_history.namespace, run_history.key);
        let history = self
            .namespaces
            .entry(run_history.namespace.clone())
            .or_default();
        history
            .by_age
            .insert((run_history.updated_at, run_history.key));
        history.run_histories.insert(run_history.key, run_history);
        self.len += 1;
    }

    pub fn remove(&mut self, namespace: &Namespace, key: Fingerprint) {
        self.take(namespace, key);
    }

    fn take(&mut self, namespace: &Namespace, key: Fingerprint) -> Option<Arc<RunHistory>> {
        let history = self.namespaces.get_mut(namespace)?;
        let run_history = history.run_histories.remove(&key)?;
        history.by_age.remove(&(run_history.updated_at, key));
        if history.run_histories.is_empty() {
            self.namespaces.remove(namespace);
        }
        self.len -= 1;
        Some(run_history)
    }

    pub fn run_histories(&self) -> impl Iterator<Item = &Arc<RunHistory>> {
        (self.namespaces.values()).flat_map(|history| history.run_histories.values())
    }

    fn get(&self, namespace: &Namespace, key: Fingerprint) -> Option<&Arc<RunHistory>> {
        self.namespaces.get(namespace)?.run_histories.get(&key)
    }

    fn runs(&self, namespace: &Namespace, key: Fingerprint) -> &[PastRun] {
        (self.get(namespace, key)).map_or(&[], |run_history| &run_history.runs)
    }

    /// How long a job may run in all, given that it has run for `ran`. It goes by the closest
    /// similarity key that has enough runs, and a longer one. It is absent if there is none.
    pub fn runtimes<'a>(
        &self,
        namespace: &Namespace,
        spec: &'a JobSpec,
        ran: Duration,
    ) -> Option<Runtimes<'a>> {
        similarity_keys(spec).find_map(|key| {
            let all = self.runs(namespace, key.id);
            if !is_known(all) {
                return None;
            }
            let variant = Variant::of(spec);
            let alike = self.runs(namespace, variant.key(key.id));
            let samples = variant.weigh(all).chain(variant.weigh(alike));
            Runtimes::new(samples, ran, variant.limit, key)
        })
    }

    /// [`Self::runtimes`], summed up for people. It cites the runs of the job's own shape and limit
    /// if they say enough, since those count most.
    pub fn expect(
        &self,
        namespace: &Namespace,
        spec: &JobSpec,
        ran: Duration,
    ) -> Option<Expectation> {
        let runtimes = self.runtimes(namespace, spec, ran)?;
        let key = runtimes.key().id;
        let alike = self.runs(namespace, Variant::of(spec).key(key));
        match is_known(alike) && alike.iter().any(|run| run.ran > ran) {
            true => runtimes.summary(alike, ran),
            false => runtimes.summary(self.runs(namespace, key), ran),
        }
    }
}
