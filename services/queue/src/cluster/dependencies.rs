//! The jobs that come after others, and the cycles among them.
//!
//! The database resolves each name in `after` to a job. If that job is in memory, its end reaches
//! its dependents at once, so a whole chain fails in one turn. Only the rest must be asked about.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
};

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::JobId;

use super::{Cluster, Prospect};
use crate::job::{Dependencies, Dependency};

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

    pub(super) fn ids(&self) -> Vec<JobId> {
        self.all.iter().copied().collect()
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

    pub(super) fn prospect(&self, dependent: JobId, awaited: JobId) -> Option<Prospect> {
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
}

impl Cluster {
    /// Takes the database's answer about the jobs that were `asked` about, with the prospects of
    /// the jobs that they wait for and that are not in memory.
    pub(crate) fn set_dependencies<'a>(
        &mut self,
        asked: &BTreeSet<JobId>,
        answers: impl IntoIterator<Item = (JobId, BTreeMap<String, Dependency>)>,
        prospects: impl IntoIterator<Item = (&'a JobId, &'a Prospect)>,
    ) {
        let (mut answers, prospects) =
            (BTreeMap::from_iter(answers), BTreeMap::from_iter(prospects));
        let mut any_changed = false;
        for &id in asked {
            let resolved = answers.remove(&id).unwrap_or_default();
            let known =
                (resolved.values()).filter_map(|it| Some((it.on, **prospects.get(&it.on)?)));
            if self.dependents.all.contains(&id) {
                self.dependents.prospects.insert(id, known.collect());
            }
            any_changed |= self.edit_dependencies(id, |it| it.resolved = resolved);
        }
        if !any_changed {
            return;
        }
        let resolved = |id: &JobId| Some((*id, &self.jobs.get(id)?.job.dependencies().resolved));
        let mut cycles = cycles(&self.dependents.all.iter().filter_map(resolved).collect());
        for id in self.dependents.all.clone() {
            self.edit_dependencies(id, |it| it.cycle = cycles.remove(&id));
        }
    }

    /// Returns whether the edit changed anything.
    fn edit_dependencies(&mut self, id: JobId, edit: impl FnOnce(&mut Dependencies)) -> bool {
        let Some(entry) = self.jobs.get_mut(&id) else {
            return false;
        };
        let mut dependencies = entry.job.dependencies().clone();
        edit(&mut dependencies);
        let is_news = entry.job.set_dependencies(dependencies);
        self.unsettled.extend(is_news.then_some(id));
        is_news
    }

    /// Call before settling a job. Tells it how the jobs in memory that it waits for have ended.
    pub(super) fn follow_dependencies(&mut self, id: JobId) {
        let Some(entry) = self.jobs.get(&id) else {
            return;
        };
        let (mut ended, mut is_waiting, mut must_ask) = (FxHashMap::default(), false, false);
        for (_, dependency) in entry.job.open_dependencies() {
            is_waiting = true;
            match dependency.and_then(|it| Some((it.on, self.jobs.get(&it.on)?.job.state()))) {
                Some((on, state)) if state.is_finished() => drop(ended.insert(on, state)),
                Some((on, _)) => drop(self.dependents.edges.insert((on, id))),
                None => must_ask = true,
            }
        }
        let is_new = is_waiting && !self.dependents.all.contains(&id);
        if is_new || entry.job.journal.after_changed || !ended.is_empty() {
            self.dependents.add(id);
        }
        match must_ask {
            true => self.dependents.polled.insert(id),
            false => self.dependents.polled.remove(&id),
        };
        if !ended.is_empty() {
            self.edit_dependencies(id, |all| {
                for dependency in all.resolved.values_mut() {
                    dependency.outcome = dependency.outcome.or(ended.get(&dependency.on).copied());
                }
            });
        }
    }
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
