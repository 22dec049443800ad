//! Submitted jobs: whose objects an attempt token marks, and which jobs the database must be asked about.

use std::{collections::BTreeSet, mem};

use sluice_model::{AttemptToken, JobId, Reason, ReasonCode, Report, State};

use super::{
    jobs::{Jobs, OpenJob},
    lanes::Lanes,
    prefetch::Prefetch,
};
use crate::job::Job;

/// A token is the job's id in hexadecimal, a hyphen, and a random part.
pub fn job_of(attempt_token: &AttemptToken) -> Option<JobId> {
    let (id, _) = attempt_token.token.split_once('-')?;
    i64::from_str_radix(id, 16).ok().map(JobId)
}

/// The open job that a token is of.
pub(super) fn holder_of<'a>(attempt_token: &AttemptToken, jobs: &'a Jobs) -> Option<&'a Job> {
    let job = jobs.job(job_of(attempt_token)?)?;
    (job.is_submitted() && job.record.key.id == attempt_token.token).then_some(job)
}

/// The open job that these objects were created for.
pub(super) fn owner_of(report: &Report, jobs: &Jobs) -> Option<JobId> {
    let record = &holder_of(report.attempt_token.as_ref()?, jobs)?.record;
    let (ours, theirs) = (&record.key, &report.key);
    ((ours.kind, &ours.namespace) == (theirs.kind, &theirs.namespace)).then_some(record.id)
}

/// What to tell the jobs that are still on a shelf, from its last job in memory: that job's reason,
/// if it holds for all like it.
pub(super) fn shelf_reason<'a>(last: &'a OpenJob, lanes: &'a Lanes) -> Option<&'a Reason> {
    use ReasonCode::{
        OverLimit, QueueForbidden, QueueInvalid, QueuePaused, UnknownPool, UnknownQueue,
    };
    match (last.membership.position(), last.job.state()) {
        (Some(position), _) => lanes.obstacle(position),
        (None, State::New) => last.job.news().filter(|it| {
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

#[derive(Default)]
pub(super) struct SubmittedJobs {
    /// Those that another cluster could have taken.
    migratable: BTreeSet<JobId>,
    /// Those whose joint reservations are undecided.
    parties: BTreeSet<JobId>,
}

impl SubmittedJobs {
    pub(super) fn migratable(&self) -> &BTreeSet<JobId> {
        &self.migratable
    }

    pub(super) fn parties(&self) -> &BTreeSet<JobId> {
        &self.parties
    }

    /// Brings these sets, and the count of its shelf, in line with a job.
    pub(super) fn follow(&mut self, open: &mut OpenJob, prefetch: &mut Prefetch) {
        let (job, id) = (&open.job, open.job.record.id);
        if !job.is_submitted() {
            return;
        }
        // It can be taken until it is placed, and that is not so before the commit.
        let was_waiting = (job.journal.stored.as_ref()).is_some_and(|it| it.state.is_waiting());
        let can_be_taken = job.is_migratable() && (was_waiting || job.state().is_waiting());
        for (set, is_in) in [
            (&mut self.migratable, can_be_taken),
            (&mut self.parties, job.awaits_verdict()),
        ] {
            match is_in {
                true => set.insert(id),
                false => set.remove(&id),
            };
        }
        let shelf = job.shelf();
        let old = mem::replace(&mut open.shelf, shelf);
        if old != shelf {
            old.inspect(|&old| prefetch.remove(old, id, !job.slots.is_empty()));
            shelf.inspect(|&shelf| prefetch.add(shelf, id));
        }
    }

    /// For a job that has left memory.
    pub(super) fn remove(&mut self, open: &OpenJob, prefetch: &mut Prefetch) {
        let id = open.job.record.id;
        self.migratable.remove(&id);
        self.parties.remove(&id);
        open.shelf
            .inspect(|&shelf| prefetch.remove(shelf, id, false));
    }
}
