//! The plain data that passes between a leader and its store.

use std::{collections::BTreeMap, sync::Arc};

use sluice_model::{
    Attempt, JobId, JobSpec, NodeReservation, PoolName, QueueName, Reason, Report, State,
};

use super::{Assignment, Holdings, Line, LineId, Record, Shelf, Specs, Transition, Verdict};
use crate::{job::Job, tenants::Tenancy};

/// A job as it is read from the database.
#[derive(Clone, Debug)]
pub struct StoredJob {
    pub record: Record,
    /// Those that are not released, by slot.
    pub assignments: Vec<Assignment>,
    /// Whether another cluster may take it while it waits.
    pub is_migratable: bool,
    /// The state of its joint reservation, if it is a party to one.
    pub verdict: Option<Verdict>,
    /// If it came through the API: its shelf, and the spec that it was submitted with.
    pub submission: Option<(Shelf, Arc<JobSpec>)>,
}

impl StoredJob {
    pub(crate) fn into_job(self) -> Job {
        let mut job = Job::unreported(self.record, self.assignments);
        job.set_migratable(self.is_migratable);
        if let Some(verdict) = self.verdict {
            job.set_verdict(verdict);
        }
        match self.submission {
            Some((shelf, spec)) => job.into_submitted(shelf, spec),
            None => job,
        }
    }

    pub(crate) fn into_jobs(stored: Vec<Self>) -> Vec<Job> {
        stored.into_iter().map(Self::into_job).collect()
    }
}

/// What one commit writes of one job.
#[derive(Clone, Debug)]
pub struct JobWrite<'a> {
    pub record: &'a Record,
    /// The state and attempt that its row must still have. Absent for a job that has no row yet.
    pub guard: Option<(State, Attempt)>,
    /// If not, only its transitions and assignments are written, and the guard is not checked.
    pub row_changed: bool,
    /// A row keeps its spec and its labels unless these say otherwise.
    pub spec_changed: bool,
    pub labels_changed: bool,
    /// Whether the names in its spec's `after` have changed.
    pub after_changed: bool,
    pub transitions: &'a [Transition],
    /// Those that are new or changed. Releases come first, so that no slot or pod is open twice.
    pub assignments: Vec<&'a Assignment>,
}

impl<'a> JobWrite<'a> {
    pub(crate) fn of(job: &'a Job) -> Self {
        let journal = &job.journal;
        Self {
            record: &job.record,
            guard: (journal.stored.as_ref()).map(|stored| (stored.state, stored.attempt)),
            row_changed: job.row_changed(),
            spec_changed: journal.spec_changed,
            labels_changed: journal.labels_changed,
            after_changed: journal.after_changed,
            transitions: &journal.transitions,
            assignments: job.changed_assignments().collect(),
        }
    }
}

/// A job, and how many times operators have changed its overrides.
pub type Version = (JobId, i64);

/// All that one turn has changed.
#[derive(Debug, Default)]
pub struct Changes<'a> {
    pub jobs: Vec<JobWrite<'a>>,
    pub holdings: Holdings,
    /// The overrides whose effects are among these changes.
    pub applied: Vec<Version>,
}

impl Changes<'_> {
    pub(crate) fn is_empty(&self) -> bool {
        let no_holdings = self.holdings.rows.is_empty() && !self.holdings.complete;
        self.jobs.is_empty() && self.applied.is_empty() && no_holdings
    }
}

/// What the database says of the job that an attempt token names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Shelved(JobId),
    /// It has ended, or has gone on to another cluster.
    Gone,
    Unknown,
}

/// What the database holds of one shelf.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShelfRow {
    pub shelf: Shelf,
    pub jobs: usize,
    pub reason: Option<Reason>,
}

/// The queues, and what operators have done to them and to this cluster's nodes.
#[derive(Clone, Debug)]
pub struct StoredTenancy {
    /// Rises with every change to any of the rest.
    pub version: i64,
    pub queues: Specs,
    /// Who paused each queue that was paused by a control.
    pub pauses: BTreeMap<QueueName, String>,
    pub reservations: BTreeMap<String, NodeReservation>,
}

impl StoredTenancy {
    pub(crate) fn into_tenancy(self) -> Tenancy {
        Tenancy {
            reservations: self.reservations,
            ..Tenancy::new(self.queues, &self.pauses)
        }
    }
}

/// One pool, and the matcher that plans it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    pub pool: PoolName,
    /// Its nodes and the jobs that its matcher sees, and at least one.
    pub load: u64,
    /// The address of an enlisted matcher. Without one, the configured matcher plans it.
    pub matcher: Option<String>,
}

#[derive(Debug, Default)]
pub struct Shards {
    pub ours: Vec<Shard>,
    pub others: Vec<Shard>,
}

/// Changes to the start times of lines of waiting jobs.
#[derive(Default)]
pub struct LineChanges {
    /// Whether those of earlier terms are to go first.
    pub replaces_all: bool,
    pub gone: Vec<LineId>,
    pub put: Vec<(LineId, Line)>,
}

impl LineChanges {
    pub(crate) fn is_empty(&self) -> bool {
        !self.replaces_all && self.gone.is_empty() && self.put.is_empty()
    }
}

/// Jobs of which a caller wants to know when they would start.
#[derive(Clone, Debug)]
pub struct DryRun {
    pub id: i64,
    pub reports: Vec<Report>,
}

/// How many notifications of each kind the database has sent. Leaders poll too, so one that is lost
/// only delays them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wakes {
    pub controls: u64,
    pub shelves: u64,
    pub dry_runs: u64,
}
