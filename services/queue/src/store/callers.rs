//! What the public API reads and writes. Each part owns the SQL of one group of calls.

mod admission;
mod audit;
mod controls;
mod explanations;
mod fleet;
mod jobs;
mod log;
mod queues;
mod reservations;
mod selector;

use std::sync::Arc;

use sqlx::PgPool;

pub(crate) use self::{
    admission::{Admission, Pool},
    controls::{Change, Controls, LockedJob, OverridesRow, Selection},
    explanations::{BlockerSearch, Explanations},
    fleet::{Fleet, Slots},
    jobs::{JobAssignment, JobFilter, Jobs},
    log::{Log, LogKey, ScannedStep, WatchScope, Watermark},
    queues::{QueueRow, Queues},
    reservations::{NewReservation, Reservations},
};
use super::{DryRuns, Intake};

/// The parts, which share the connections that are set aside for callers.
pub(crate) struct Callers {
    pub(crate) admission: Admission,
    pub(crate) controls: Controls,
    pub(crate) explanations: Explanations,
    pub(crate) fleet: Fleet,
    pub(crate) intake: Intake,
    pub(crate) jobs: Jobs,
    pub(crate) log: Log,
    pub(crate) dry_runs: DryRuns,
    pub(crate) queues: Queues,
    pub(crate) reservations: Reservations,
}

impl Callers {
    pub(crate) fn new(db: PgPool) -> Self {
        Self {
            admission: Admission(db.clone()),
            controls: Controls(db.clone()),
            explanations: Explanations(db.clone()),
            fleet: Fleet(db.clone()),
            intake: Intake::start(db.clone()),
            jobs: Jobs(db.clone()),
            log: Log(db.clone()),
            dry_runs: DryRuns(db.clone()),
            queues: Queues(db.clone()),
            reservations: Reservations(db),
        }
    }
}

/// A statement that failed. Calls that share a transaction share its error.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub(crate) struct QueryError(Arc<sqlx::Error>);

impl From<sqlx::Error> for QueryError {
    fn from(error: sqlx::Error) -> Self {
        Self(Arc::new(error))
    }
}

impl QueryError {
    /// Whether its SQLSTATE begins with one of these.
    fn has_code(&self, prefixes: &[&str]) -> bool {
        let code = self.0.as_database_error().and_then(|it| it.code());
        code.is_some_and(|code| prefixes.iter().any(|it| code.starts_with(it)))
    }

    /// Whether trying again may work: after a lost connection, a conflict, exhaustion or shutdown.
    pub(crate) fn may_pass(&self) -> bool {
        match *self.0 {
            sqlx::Error::Database(_) => self.has_code(&["08", "40", "53", "57"]),
            sqlx::Error::ColumnDecode { .. } | sqlx::Error::ColumnNotFound(_) => false,
            _ => true,
        }
    }

    /// Whether Postgres would refuse it again, for bad data, a broken constraint or its size.
    pub(crate) fn is_refusal(&self) -> bool {
        self.has_code(&["22", "23", "54"])
    }

    pub(crate) fn is_disk_full(&self) -> bool {
        self.has_code(&["53100"])
    }

    pub(super) fn is_lock_timeout(&self) -> bool {
        self.has_code(&["55P03"])
    }
}

type Result<T, E = QueryError> = std::result::Result<T, E>;
