//! The runs that are remembered.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use sluice_model::{
    Change, Fingerprint, JobSpec, Kin, Lifetime, Lineage, Namespace, PastRun, Time,
};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{Expectation, Runtimes, runtimes::Sample};

pub(crate) const MOST_RUNS: usize = 32;
pub(crate) const MOST_LINEAGES: usize = 20_000;
/// With fewer complete runs than this, nothing is known.
const FEWEST_RUNS: usize = 2;
/// How much a run counts, beside the next newer one.
const FADING: f64 = 0.8;
/// How many times more a run counts for having the job's shape, and again for having its limit.
const RESEMBLANCE: f64 = 4.0;

/// The latest runs of each kind of job, by namespace.
///
/// Each kin has a lineage of all its runs, and one for each shape and limit, so that a rare shape is
/// not crowded out by a common one.
#[derive(Clone, Debug, Default)]
pub struct History {
    shelves: BTreeMap<Namespace, Shelf>,
    len: usize,
    changed: BTreeSet<(Namespace, Fingerprint)>,
}

/// One namespace's lineages.
#[derive(Clone, Debug, Default)]
struct Shelf {
    lineages: BTreeMap<Fingerprint, Arc<Lineage>>,
    by_age: BTreeSet<(Time, Fingerprint)>,
}

/// What tells the runs of one kin apart.
#[derive(Clone, Copy)]
struct Build {
    shape: u32,
    limit: Option<Duration>,
}

impl Build {
    fn of(spec: &JobSpec) -> Self {
        let roles = spec.roles.iter().filter(|role| role.count > 0);
        let roles = roles.map(|role| {
            let request = role.shape.request.iter();
            let each = request.fold(1, |hash, (name, amount)| {
                mix(xxh3_64_with_seed(name.as_str().as_bytes(), hash), amount)
            });
            each.wrapping_mul(role.count.into())
        });
        let limit = match spec.lifetime {
            Lifetime::Limited(limit) => Some(limit),
            Lifetime::Open | Lifetime::Permanent => None,
        };
        let shape = mix(0, roles.fold(0, u64::wrapping_add)) as u32;
        Self { shape, limit }
    }

    /// The key of the kin's runs of this build.
    fn key(self, kin: Fingerprint) -> Fingerprint {
        let limit = self.limit.map_or(u64::MAX, |limit| limit.as_secs());
        Fingerprint(mix(mix(kin.0, self.shape.into()), limit))
    }

    /// Newer runs count for more, as do those of this build.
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
fn kin(spec: &JobSpec) -> impl Iterator<Item = &Kin> {
    let ends = spec.service.is_none() && spec.lifetime != Lifetime::Permanent;
    spec.kin.iter().take(if ends { Kin::MOST } else { 0 })
}

/// Equal for jobs of which any history says the same. Absent if none could say anything.
pub fn cohort(namespace: &Namespace, spec: &JobSpec) -> Option<Fingerprint> {
    kin(spec).next()?;
    let seed = xxh3_64(namespace.as_str().as_bytes());
    let all = kin(spec).fold(seed, |hash, kin| mix(hash, kin.id.0));
    Some(Build::of(spec).key(Fingerprint(all)))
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
        let build = Build::of(spec);
        let run = PastRun {
            ran,
            is_complete,
            shape: build.shape,
            limit: build.limit,
        };
        for key in kin(spec).flat_map(|kin| [kin.id, build.key(kin.id)]) {
            self.append(namespace, key, run, now);
        }
        while self.len > MOST_LINEAGES && self.evict().is_some() {}
    }

    fn append(&mut self, namespace: &Namespace, key: Fingerprint, run: PastRun, now: Time) {
        // "Longer than a minute" is no news of jobs that take an hour, and would push real runs out.
        let mut complete = self.runs(namespace, key).iter().filter(|it| it.is_complete);
        if !run.is_complete && complete.all(|earlier| earlier.ran > run.ran) {
            return;
        }
        let mut lineage = self.take(namespace, key).unwrap_or_else(|| {
            Arc::new(Lineage {
                namespace: namespace.clone(),
                key,
                updated_at: now,
                runs: Vec::new(),
            })
        });
        let Lineage {
            updated_at, runs, ..
        } = Arc::make_mut(&mut lineage);
        *updated_at = now;
        runs.drain(..runs.len().saturating_sub(MOST_RUNS - 1));
        runs.reserve_exact(1);
        runs.push(run);
        self.put(lineage);
        self.changed.insert((namespace.clone(), key));
    }

    /// The namespace that has the most loses its stalest, so that none can crowd the others out.
    fn evict(&mut self) -> Option<()> {
        let (namespace, shelf) = (self.shelves.iter()).max_by_key(|it| it.1.lineages.len())?;
        let (namespace, key) = (namespace.clone(), shelf.by_age.first()?.1);
        self.take(&namespace, key)?;
        self.changed.insert((namespace, key));
        Some(())
    }

    /// What [`Self::record`] has changed since the last call: one change for each key.
    pub fn take_changes(&mut self) -> Vec<Change> {
        let changed = std::mem::take(&mut self.changed).into_iter();
        let changes = changed.map(|(namespace, key)| match self.get(&namespace, key) {
            Some(lineage) => Change::PutLineage(lineage.clone()),
            None => Change::RemoveLineage(namespace, key),
        });
        changes.collect()
    }

    /// Adds or replaces a lineage that was stored, or that another history recorded.
    pub fn put(&mut self, lineage: Arc<Lineage>) {
        self.take(&lineage.namespace, lineage.key);
        let shelf = self.shelves.entry(lineage.namespace.clone()).or_default();
        shelf.by_age.insert((lineage.updated_at, lineage.key));
        shelf.lineages.insert(lineage.key, lineage);
        self.len += 1;
    }

    pub fn remove(&mut self, namespace: &Namespace, key: Fingerprint) {
        self.take(namespace, key);
    }

    fn take(&mut self, namespace: &Namespace, key: Fingerprint) -> Option<Arc<Lineage>> {
        let shelf = self.shelves.get_mut(namespace)?;
        let lineage = shelf.lineages.remove(&key)?;
        shelf.by_age.remove(&(lineage.updated_at, key));
        if shelf.lineages.is_empty() {
            self.shelves.remove(namespace);
        }
        self.len -= 1;
        Some(lineage)
    }

    pub fn lineages(&self) -> impl Iterator<Item = &Arc<Lineage>> {
        (self.shelves.values()).flat_map(|shelf| shelf.lineages.values())
    }

    fn get(&self, namespace: &Namespace, key: Fingerprint) -> Option<&Arc<Lineage>> {
        self.shelves.get(namespace)?.lineages.get(&key)
    }

    fn runs(&self, namespace: &Namespace, key: Fingerprint) -> &[PastRun] {
        (self.get(namespace, key)).map_or(&[], |lineage| &lineage.runs)
    }

    /// How long a job may run in all, given that it has run for `ran`. It goes by the closest kin
    /// that is known and has run for longer, and is absent if there is none.
    pub fn runtimes<'a>(
        &self,
        namespace: &Namespace,
        spec: &'a JobSpec,
        ran: Duration,
    ) -> Option<Runtimes<'a>> {
        kin(spec).find_map(|kin| {
            let all = self.runs(namespace, kin.id);
            if !is_known(all) {
                return None;
            }
            let build = Build::of(spec);
            let alike = self.runs(namespace, build.key(kin.id));
            let samples = build.weigh(all).chain(build.weigh(alike));
            Runtimes::new(samples, ran, build.limit, kin)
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
        let kin = runtimes.kin().id;
        let alike = self.runs(namespace, Build::of(spec).key(kin));
        match is_known(alike) && alike.iter().any(|run| run.ran > ran) {
            true => runtimes.summary(alike, ran),
            false => runtimes.summary(self.runs(namespace, kin), ran),
        }
    }
}
