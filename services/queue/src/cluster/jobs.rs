//! The open jobs, and which of them need attention.

use std::{collections::BTreeSet, mem};

use rustc_hash::FxHashMap;
use sluice_model::{JobId, Time, WorkloadKey};

use super::{accounts::Charged, demands::Demands, lanes::Membership, outbox::Sent};
use crate::job::{Job, Shelf};

/// A job, and what each other part of the cluster last took from it, so as to notice a change.
pub(super) struct OpenJob {
    pub(super) job: Job,
    pub(super) membership: Membership,
    pub(super) demands: Demands,
    pub(super) charged: Charged,
    pub(super) sent: Sent,
    pub(super) shelf: Option<Shelf>,
    wake_at: Option<Time>,
}

#[derive(Default)]
pub(super) struct Jobs {
    /// Each is boxed, since a map keeps spare room for up to as many again.
    all: FxHashMap<JobId, Box<OpenJob>>,
    by_workload: FxHashMap<WorkloadKey, JobId>,
    timers: BTreeSet<(Time, JobId)>,
    /// Those that have heard something since they were last settled.
    unsettled: BTreeSet<JobId>,
    /// Those that may have changed since the last commit.
    uncommitted: BTreeSet<JobId>,
}

impl Jobs {
    pub(super) fn insert(&mut self, job: Job, membership: Membership, charged: Charged) {
        let id = job.record.id;
        self.by_workload.insert(job.record.key.clone(), id);
        self.unsettled.insert(id);
        let open = OpenJob {
            job,
            membership,
            demands: Demands::default(),
            charged,
            sent: Sent::default(),
            shelf: None,
            wake_at: None,
        };
        self.all.insert(id, Box::new(open));
    }

    pub(super) fn remove(&mut self, id: JobId) -> Option<Box<OpenJob>> {
        self.set_timer(id, None);
        let open = self.all.remove(&id)?;
        self.by_workload.remove(&open.job.record.key);
        Some(open)
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn get(&self, id: JobId) -> Option<&OpenJob> {
        self.all.get(&id).map(Box::as_ref)
    }

    /// The caller must mark the job if it changes it.
    pub(super) fn get_mut(&mut self, id: JobId) -> Option<&mut OpenJob> {
        self.all.get_mut(&id).map(Box::as_mut)
    }

    pub(super) fn job(&self, id: JobId) -> Option<&Job> {
        self.get(id).map(|open| &open.job)
    }

    pub(super) fn id_of(&self, workload: &WorkloadKey) -> Option<JobId> {
        self.by_workload.get(workload).copied()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &OpenJob> + Clone {
        self.all.values().map(Box::as_ref)
    }

    /// For a change after which the job must be settled.
    pub(super) fn edit(&mut self, id: JobId) -> Option<&mut Job> {
        let open = self.all.get_mut(&id)?;
        self.unsettled.insert(id);
        Some(&mut open.job)
    }

    /// Tells a job something, and has it settled if it says that that was news. Returns the same.
    pub(super) fn tell(&mut self, id: JobId, tell: impl FnOnce(&mut Job) -> bool) -> bool {
        let is_news = self.get_mut(id).is_some_and(|open| tell(&mut open.job));
        self.unsettled.extend(is_news.then_some(id));
        is_news
    }

    /// Lets `revise` change each job's row, until it has changed `most`. Returns how many it did.
    pub(super) fn revise_all(
        &mut self,
        most: usize,
        mut revise: impl FnMut(&mut OpenJob) -> bool,
    ) -> usize {
        let revised = (self.all.iter_mut()).filter_map(|(&id, open)| revise(open).then_some(id));
        let revised = Vec::from_iter(revised.take(most));
        self.uncommitted.extend(&revised);
        revised.len()
    }

    pub(super) fn unsettle(&mut self, ids: impl IntoIterator<Item = JobId>) {
        self.unsettled.extend(ids);
    }

    /// It looks at every job.
    pub(super) fn unsettle_where(&mut self, is_affected: impl Fn(&Job) -> bool) {
        let affected = self.all.iter().filter(|(_, open)| is_affected(&open.job));
        self.unsettled.extend(affected.map(|(id, _)| id));
    }

    pub(super) fn unsettled(&self) -> &BTreeSet<JobId> {
        &self.unsettled
    }

    pub(super) fn pop_unsettled(&mut self) -> Option<JobId> {
        self.unsettled.pop_first()
    }

    pub(super) fn mark_uncommitted(&mut self, ids: impl IntoIterator<Item = JobId>) {
        self.uncommitted.extend(ids);
    }

    pub(super) fn uncommitted(&self) -> &BTreeSet<JobId> {
        &self.uncommitted
    }

    pub(super) fn take_uncommitted(&mut self) -> BTreeSet<JobId> {
        mem::take(&mut self.uncommitted)
    }

    /// Says when a job must be settled again even if it hears nothing.
    pub(super) fn set_timer(&mut self, id: JobId, at: Option<Time>) {
        let Some(open) = self.all.get_mut(&id) else {
            return;
        };
        if let Some(old) = mem::replace(&mut open.wake_at, at) {
            self.timers.remove(&(old, id));
        }
        self.timers.extend(at.map(|at| (at, id)));
    }

    pub(super) fn unsettle_due(&mut self, now: Time) {
        let due = self.timers.iter().take_while(|timer| timer.0 <= now);
        self.unsettled.extend(due.map(|timer| timer.1));
    }

    pub(super) fn wake_at(&self) -> Option<Time> {
        let is_due = !self.unsettled.is_empty();
        (is_due.then_some(Time(0))).or_else(|| self.timers.first().map(|timer| timer.0))
    }
}
