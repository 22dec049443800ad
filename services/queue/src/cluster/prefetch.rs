//! How many submitted jobs of each shelf to keep in memory.
//!
//! A short backlog is all here. Of a long one, each shelf has a few jobs here, and more while they
//! are starting quickly. The last of them is its *edge*: the matcher ends a pass that starts it, and
//! is not asked again until more of the shelf has been fetched, so no younger job passes the unseen ones.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use rustc_hash::FxHashMap;
use sluice_model::JobId;

use crate::job::Shelf;

/// The depth of a shelf whose jobs are not starting.
const LEAST: usize = 8;
/// Up to this many jobs in all, shelves are fetched in full whether or not they are moving.
const ALLOWANCE: usize = 1024;
/// Bounds a turn.
const MOST_AT_ONCE: usize = 2048;

/// The jobs of one shelf that are in memory.
#[derive(Default)]
struct Fetched {
    jobs: BTreeSet<JobId>,
    /// How many have left lately.
    pace: usize,
}

#[derive(Default)]
pub(crate) struct Prefetch {
    window: usize,
    here: FxHashMap<Shelf, Fetched>,
    total: usize,
    /// What the database is believed to hold. No count is zero.
    shelved: BTreeMap<Shelf, usize>,
    edges: BTreeSet<JobId>,
    /// A shelf that has more has lost its last job here.
    ran_dry: bool,
}

impl Prefetch {
    pub(super) fn new(window: usize) -> Self {
        Self {
            window,
            ..Self::default()
        }
    }

    pub(super) fn add(&mut self, shelf: Shelf, job: JobId) {
        self.total += usize::from(self.here.entry(shelf).or_default().jobs.insert(job));
    }

    /// Only a shelf whose jobs are being placed runs dry, so that mass cancellations stall no plan.
    pub(super) fn remove(&mut self, shelf: Shelf, job: JobId, was_placed: bool) {
        if let Some(fetched) = self.here.get_mut(&shelf)
            && fetched.jobs.remove(&job)
        {
            self.total -= 1;
            fetched.pace += 1;
            self.ran_dry |=
                was_placed && fetched.jobs.is_empty() && self.shelved.contains_key(&shelf);
        }
    }

    pub(crate) fn set_shelved(&mut self, mut shelved: BTreeMap<Shelf, usize>) {
        shelved.retain(|_, count| *count > 0);
        self.shelved = shelved;
    }

    /// Call about once a second.
    pub(crate) fn slow_down(&mut self) {
        self.here.retain(|_, fetched| {
            fetched.pace /= 2;
            fetched.pace > 0 || !fetched.jobs.is_empty()
        });
    }

    /// How many jobs to take off each shelf now. If that is too many for one turn, shelves share it evenly.
    pub(crate) fn wanted(&self) -> Vec<(Shelf, usize)> {
        let mut wanted: Vec<_> = self.shortfalls().collect();
        if wanted.iter().map(|(_, count)| count).sum::<usize>() <= MOST_AT_ONCE {
            return wanted;
        }
        let share = (MOST_AT_ONCE / wanted.len().max(1)).max(1);
        wanted.truncate(MOST_AT_ONCE);
        wanted
            .iter_mut()
            .for_each(|(_, count)| *count = share.min(*count));
        wanted
    }

    pub(crate) fn wants_more(&self) -> bool {
        self.shortfalls().next().is_some()
    }

    fn shortfalls(&self) -> impl Iterator<Item = (Shelf, usize)> {
        let full = self.window.saturating_mul(3);
        let mut spare = ALLOWANCE.saturating_sub(self.total);
        self.shelved.iter().filter_map(move |(&shelf, &there)| {
            let fetched = self.here.get(&shelf);
            let (here, pace) = fetched.map_or((0, 0), |it| (it.jobs.len(), it.pace));
            // Refilling only once a third has gone keeps the batches large.
            let up_to = |depth: usize| match here <= depth - depth.div_ceil(3) {
                true => (depth - here).min(there),
                false => 0,
            };
            let count = match up_to(full) {
                count if count <= spare => count,
                _ => up_to((3 * pace).max(LEAST).min(full)),
            };
            spare = spare.saturating_sub(count);
            (count > 0).then_some((shelf, count))
        })
    }

    /// Any that could not be taken are left until the next reading.
    pub(crate) fn count_off(&mut self, taken: &[(Shelf, usize)]) {
        self.ran_dry = false;
        for (shelf, count) in taken {
            match self.shelved.get_mut(shelf) {
                Some(left) if *left > *count => *left -= count,
                _ => drop(self.shelved.remove(shelf)),
            }
        }
    }

    /// Returns the jobs that have become edges, or ceased to be.
    pub(super) fn find_edges(&mut self) -> Vec<JobId> {
        let edges = self
            .shelved
            .keys()
            .filter_map(|&it| self.last_of(it))
            .collect();
        let old = mem::replace(&mut self.edges, edges);
        old.symmetric_difference(&self.edges).copied().collect()
    }

    /// Each shelf that has jobs in the database alone, and how many.
    pub(super) fn shelved(&self) -> impl Iterator<Item = (Shelf, usize)> {
        self.shelved.iter().map(|(&shelf, &jobs)| (shelf, jobs))
    }

    /// The last job here of a shelf.
    pub(super) fn last_of(&self, shelf: Shelf) -> Option<JobId> {
        self.here.get(&shelf)?.jobs.last().copied()
    }

    pub(super) fn is_edge(&self, job: JobId) -> bool {
        self.edges.contains(&job)
    }

    /// Whether a shelf that has more has lost its last job here since the last fetch.
    pub(crate) fn ran_dry(&self) -> bool {
        self.ran_dry
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: usize = 256;

    fn shelved(shelves: i64, each: usize) -> Prefetch {
        let mut prefetch = Prefetch::new(WINDOW);
        prefetch.set_shelved((0..shelves).map(|shelf| (Shelf(shelf), each)).collect());
        fetch(&mut prefetch);
        prefetch
    }

    fn fetch(prefetch: &mut Prefetch) {
        let wanted = prefetch.wanted();
        for &(shelf, count) in &wanted {
            let there = prefetch.shelved[&shelf];
            for left in (there - count..there).rev() {
                prefetch.add(shelf, JobId((shelf.0 << 32) - left as i64));
            }
        }
        prefetch.count_off(&wanted);
        prefetch.find_edges();
    }

    /// Starts all that are here, and returns how many that was.
    fn drain(prefetch: &mut Prefetch, shelf: Shelf) -> usize {
        let jobs = prefetch.here[&shelf].jobs.clone();
        assert!(prefetch.is_edge(*jobs.last().unwrap()));
        jobs.iter()
            .for_each(|&job| prefetch.remove(shelf, job, true));
        assert!(prefetch.ran_dry());
        jobs.len()
    }

    #[test]
    fn a_short_backlog_is_all_here_and_a_long_one_is_not_much_more() {
        let short = shelved(50, 20);
        assert_eq!((short.total, short.edges.len()), (1000, 0));
        let long = shelved(50, 20_000);
        assert_eq!((long.total, long.edges.len()), (768 + 49 * LEAST, 50));
        assert!(!long.wants_more());
    }

    #[test]
    fn a_shelf_whose_jobs_end_without_being_placed_holds_up_no_plan() {
        let mut prefetch = shelved(1, 20_000);
        for job in prefetch.here[&Shelf(0)].jobs.clone() {
            prefetch.remove(Shelf(0), job, false);
        }
        assert!(prefetch.wants_more() && !prefetch.ran_dry());
    }

    #[test]
    fn a_shelf_deepens_while_its_jobs_start_and_not_afterwards() {
        let (mut prefetch, shelf) = (shelved(50, 20_000), Shelf(7));
        let depths = [(); 6].map(|()| {
            let depth = drain(&mut prefetch, shelf);
            fetch(&mut prefetch);
            depth
        });
        assert_eq!(depths, [8, 24, 96, 384, 768, 768]);
        drain(&mut prefetch, shelf);
        (0..12).for_each(|_| prefetch.slow_down());
        fetch(&mut prefetch);
        assert_eq!(drain(&mut prefetch, shelf), LEAST);
    }
}
