//! The jobs that come after others, and the cycles among them.
//!
//! The database resolves each name in `after` to a job. If that job is in memory, its end reaches
//! its dependents at once, so a whole chain fails in one turn. Only the rest must be asked about.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
};

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::{JobId, Time};

use super::{
    jobs::Jobs,
    learning::MOST_REVISED,
    lines::{Line, Prospect, Times, have_moved},
};
use crate::job::{Cause, Dependencies, Dependency, Job, LineId};

/// How many fresh dependents, and how many polled ones, one query asks about. It bounds a turn.
const MOST_AT_ONCE: usize = 2048;

#[derive(Default)]
pub(crate) struct Dependents {
    all: BTreeSet<JobId>,
    /// Those with news for the database to resolve or record, which are asked about first.
    fresh: BTreeSet<JobId>,
    /// Those that wait for a name, or for a job that is not in memory. They are asked about in turn.
    polled: BTreeSet<JobId>,
    last_polled: Option<JobId>,
    /// Pairs of an unfinished job in memory and a job that waits for it.
    edges: BTreeSet<(JobId, JobId)>,
    /// For each dependent, those of its awaited jobs that are shelved or in another cluster.
    prospects: FxHashMap<JobId, Vec<(JobId, Prospect)>>,
}

impl Dependents {
    pub(super) fn add(&mut self, id: JobId) {
        self.all.insert(id);
        self.fresh.insert(id);
    }

    pub(super) fn remove(&mut self, id: JobId) {
        self.all.remove(&id);
        self.polled.remove(&id);
        self.prospects.remove(&id);
    }

    pub(crate) fn has_any_to_ask_about(&self) -> bool {
        !(self.fresh.is_empty() && self.polled.is_empty())
    }

    pub(crate) fn take_to_ask_about(&mut self) -> BTreeSet<JobId> {
        let from = JobId((self.last_polled).map_or(i64::MIN, |last| last.0.saturating_add(1)));
        let in_turn = self.polled.range(from..).chain(self.polled.range(..from));
        let mut batch: Vec<_> = in_turn.take(MOST_AT_ONCE).copied().collect();
        self.last_polled = batch.last().copied();
        // From both ends, so that one tenant's flood does not put off another's newer job.
        batch.extend(iter::from_fn(|| self.fresh.pop_first()).take(MOST_AT_ONCE / 2));
        batch.extend(iter::from_fn(|| self.fresh.pop_last()).take(MOST_AT_ONCE / 2));
        batch.into_iter().collect()
    }

    fn prospect(&self, dependent: JobId, awaited: JobId) -> Option<Prospect> {
        let mut all = self.prospects.get(&dependent)?.iter();
        all.find(|it| it.0 == awaited).map(|it| it.1)
    }

    /// The jobs that waited for one that has ended, or has left this cluster.
    pub(super) fn release(&mut self, awaited: JobId) -> Vec<JobId> {
        let edges = (awaited, JobId(i64::MIN))..=(awaited, JobId(i64::MAX));
        let waiting: Vec<_> = (self.edges.extract_if(edges, |_| true))
            .map(|edge| edge.1)
            .collect();
        self.fresh.extend(&waiting);
        waiting
    }

    /// Takes the database's answers about the jobs that were `asked` about.
    pub(super) fn resolve(
        &mut self,
        asked: &BTreeSet<JobId>,
        mut answers: BTreeMap<JobId, BTreeMap<String, Dependency>>,
        prospects: &BTreeMap<JobId, Prospect>,
        jobs: &mut Jobs,
    ) {
        let mut any_changed = false;
        for &id in asked {
            let resolved = answers.remove(&id).unwrap_or_default();
            let known = (resolved.values()).filter_map(|it| Some((it.on, *prospects.get(&it.on)?)));
            if self.all.contains(&id) {
                self.prospects.insert(id, known.collect());
            }
            any_changed |= edit(id, jobs, |it| it.resolved = resolved);
        }
        if !any_changed {
            return;
        }
        let resolved = |&id: &JobId| Some((id, &jobs.job(id)?.dependencies().resolved));
        let mut cycles = cycles(&self.all.iter().filter_map(resolved).collect());
        for &id in &self.all {
            edit(id, jobs, |it| it.cycle = cycles.remove(&id));
        }
    }

    /// Call before settling a job. Tells it how the jobs in memory that it waits for have ended.
    pub(super) fn follow(&mut self, id: JobId, jobs: &mut Jobs) {
        let Some(job) = jobs.job(id) else {
            return;
        };
        let (mut ended, mut is_waiting, mut must_ask) = (BTreeMap::new(), false, false);
        for (_, dependency) in job.open_dependencies() {
            is_waiting = true;
            match dependency.and_then(|it| Some((it.on, jobs.job(it.on)?.state()))) {
                Some((on, state)) if state.is_finished() => drop(ended.insert(on, state)),
                Some((on, _)) => drop(self.edges.insert((on, id))),
                None => must_ask = true,
            }
        }
        let is_new = is_waiting && !self.all.contains(&id);
        if is_new || job.journal.after_changed || !ended.is_empty() {
            self.add(id);
        }
        match must_ask {
            true => self.polled.insert(id),
            false => self.polled.remove(&id),
        };
        if !ended.is_empty() {
            edit(id, jobs, |all| {
                for dependency in all.resolved.values_mut() {
                    dependency.outcome = dependency.outcome.or(ended.get(&dependency.on).copied());
                }
            });
        }
    }

    /// Expects each job that waits only for others to start when the last of them ends.
    pub(super) fn review_times(&self, lines: &BTreeMap<LineId, Line>, jobs: &mut Jobs, now: Time) {
        let mut revised = 0;
        for &id in &self.all {
            let Some(job) = jobs
                .job(id)
                .filter(|it| it.record.has_cause(Cause::AwaitsDependency))
            else {
                continue;
            };
            let new = self.last_end(job, lines, jobs, now);
            let is_news = match (new, job.record.status.times()) {
                (Some(new), Some(old)) => have_moved(new, old, now),
                (new, old) => new != old,
            };
            if is_news && let Some(open) = jobs.get_mut(id) {
                let status = &mut open.job.record.status;
                (status.estimated_start, status.start_by) = new.unzip();
                jobs.mark_uncommitted([id]);
                revised += 1;
            }
            if revised == MOST_REVISED {
                break;
            }
        }
    }

    /// When all that a job comes after will have ended. Absent if that is unknown for any.
    fn last_end(
        &self,
        job: &Job,
        lines: &BTreeMap<LineId, Line>,
        jobs: &Jobs,
        now: Time,
    ) -> Option<Times> {
        job.open_dependencies()
            .try_fold((now, now), |latest, (_, it)| {
                let prospect = match jobs.job(it?.on) {
                    Some(awaited) => Prospect::of(awaited, lines, now)?,
                    None => self.prospect(job.record.id, it?.on)?,
                };
                let end = prospect.end(now);
                Some((latest.0.max(end.0), latest.1.max(end.1)))
            })
    }
}

/// Edits what a job knows of its dependencies, and returns whether that changed anything.
fn edit(id: JobId, jobs: &mut Jobs, edit: impl FnOnce(&mut Dependencies)) -> bool {
    jobs.tell(id, |job| {
        let mut dependencies = job.dependencies().clone();
        edit(&mut dependencies);
        job.set_dependencies(dependencies)
    })
}

/// Describes a cycle for each job that is on one that a depth-first walk finds.
fn cycles(all: &FxHashMap<JobId, &BTreeMap<String, Dependency>>) -> FxHashMap<JobId, String> {
    let edges = |id: &JobId| {
        all.get(id)
            .into_iter()
            .flat_map(|resolved| resolved.iter())
            .filter(|it| it.1.outcome.is_none())
    };
    let mut starts: Vec<_> = all.keys().copied().collect();
    starts.sort_unstable();
    let (mut cycles, mut visited) = (FxHashMap::default(), FxHashSet::default());
    for start in starts {
        // Each job on the path, the name by which it was reached, and its edges still to follow.
        let mut path = Vec::from_iter(visited.insert(start).then(|| (start, "", edges(&start))));
        let mut depths = FxHashMap::from_iter([(start, 0)]);
        while let Some((id, _, ahead)) = path.last_mut() {
            let Some((name, next)) = ahead.next() else {
                depths.remove(id);
                path.pop();
                continue;
            };
            if let Some(around) = depths.get(&next.on).and_then(|&depth| path.get(depth..)) {
                let between = around.iter().skip(1).take(16).map(|step| step.1);
                let names: Vec<_> = [&**name]
                    .into_iter()
                    .chain(between)
                    .chain([&**name])
                    .collect();
                let words = names.join(" comes after ");
                for step in around {
                    cycles.entry(step.0).or_insert_with(|| words.clone());
                }
            } else if visited.insert(next.on) {
                depths.insert(next.on, path.len());
                path.push((next.on, name, edges(&next.on)));
            }
        }
    }
    cycles
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cycle_is_named_to_its_members_and_a_diamond_is_none() {
        let after = |jobs: &[i64]| {
            let on = |&id: &i64| {
                (
                    format!("j{id}"),
                    Dependency {
                        on: JobId(id),
                        outcome: None,
                    },
                )
            };
            jobs.iter().map(on).collect()
        };
        let edges: [&[i64]; 7] = [&[1], &[2], &[1], &[4, 5], &[6], &[6], &[]];
        let edges: [BTreeMap<_, _>; 7] = edges.map(after);
        let found = cycles(&(0..).map(JobId).zip(&edges).collect());
        let words = "j1 comes after j2 comes after j1".to_owned();
        assert_eq!(
            found,
            FxHashMap::from_iter([(JobId(1), words.clone()), (JobId(2), words)])
        );
    }
}
