//! Submitted jobs: their indexes, and whose objects an attempt token marks.

use std::{collections::BTreeSet, mem};

use sluice_model::{AttemptToken, JobId, Reason, ReasonCode, Report, State, WorkloadKey};

use super::Cluster;
use crate::{
    job::{CreationFailure, Job, Shelf, stop_order},
    joint::Verdict,
};

/// A token is the job's id in hexadecimal, a hyphen, and a random part.
pub fn job_of(attempt_token: &AttemptToken) -> Option<JobId> {
    let (id, _) = attempt_token.token.split_once('-')?;
    i64::from_str_radix(id, 16).ok().map(JobId)
}

impl Cluster {
    pub(crate) fn unshelve(&mut self, jobs: Vec<Job>) {
        jobs.into_iter().for_each(|job| self.insert(job));
    }

    /// Brings the indexes of submitted jobs in line with one of them.
    pub(super) fn index_submitted(&mut self, id: JobId) {
        let Some(entry) = self.jobs.get_mut(&id).filter(|it| it.job.is_submitted()) else {
            return;
        };
        let shelf = entry.job.shelf();
        let old = mem::replace(&mut entry.shelf, shelf);
        // It can be taken until it is placed, and that is not so before the commit.
        let was_waiting = entry
            .job
            .journal
            .stored
            .as_ref()
            .is_some_and(|it| it.state.is_waiting());
        if entry.job.roams && (was_waiting || entry.job.state().is_waiting()) {
            self.roamers.insert(id);
        } else {
            self.roamers.remove(&id);
        }
        if entry.job.awaits_verdict() {
            self.parties.insert(id);
        } else {
            self.parties.remove(&id);
        }
        if old != shelf {
            old.inspect(|&old| self.stocks.remove(old, id, !entry.job.slots.is_empty()));
            shelf.inspect(|&shelf| self.stocks.add(shelf, id));
        }
    }

    /// Why the jobs that are still on a shelf cannot start, if its last job here shows that.
    pub(crate) fn shelf_reason(&self, shelf: Shelf) -> Option<&Reason> {
        use ReasonCode::{
            OverLimit, QueueForbidden, QueueInvalid, QueuePaused, UnknownPool, UnknownQueue,
        };
        let entry = self.jobs.get(&self.stocks.last_of(shelf)?)?;
        match (entry.place, entry.job.state()) {
            (Some(place), _) => self.lanes.obstacle(place),
            (None, State::New) => entry.job.news().filter(|it| {
                matches!(
                    it.code,
                    OverLimit
                        | QueueForbidden
                        | QueueInvalid
                        | QueuePaused
                        | UnknownPool
                        | UnknownQueue
                )
            }),
            (None, _) => None,
        }
    }

    /// The jobs whose joint reservations are undecided.
    pub(crate) fn parties(&self) -> &BTreeSet<JobId> {
        &self.parties
    }

    pub(crate) fn set_verdict(&mut self, id: JobId, verdict: Verdict) {
        if self
            .jobs
            .get_mut(&id)
            .is_some_and(|it| it.job.set_verdict(verdict))
        {
            self.unsettled.insert(id);
        }
    }

    fn holder_of(&mut self, attempt_token: &AttemptToken) -> Option<&mut Job> {
        let job = &mut self.jobs.get_mut(&job_of(attempt_token)?)?.job;
        (job.is_submitted() && job.record.key.id == attempt_token.token).then_some(job)
    }

    /// Hands back a report that is of no open submitted job's objects.
    pub(super) fn observe_objects(&mut self, report: Report) -> Option<Report> {
        let Some(attempt_token) = report.attempt_token.clone() else {
            return Some(report);
        };
        let is_its_own = |job: &&mut Job| {
            let WorkloadKey {
                kind, namespace, ..
            } = &job.record.key;
            (*kind, namespace) == (report.key.kind, &report.key.namespace)
        };
        let Some(job) = self.holder_of(&attempt_token).filter(is_its_own) else {
            return Some(report);
        };
        let (id, spare) = (
            job.record.id,
            job.observe_objects(report, attempt_token.attempt),
        );
        self.unsettled.insert(id);
        spare.inspect(|report| self.discard(report));
        None
    }

    pub(crate) fn hear_failure(&mut self, failure: CreationFailure) {
        if let Some(job) = self.holder_of(&failure.attempt_token) {
            let id = job.record.id;
            job.hear_failure(failure);
            self.unsettled.insert(id);
        }
    }

    /// Has objects stopped that were created for an attempt that is over.
    pub(crate) fn discard(&mut self, report: &Report) {
        let ending = report.ending.as_ref();
        let order = stop_order(&report.key, report.attempt, &report.members, ending);
        self.discards.extend(order);
    }
}
