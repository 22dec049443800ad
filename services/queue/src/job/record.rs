//! What the database holds of a job.

use std::{sync::Arc, time::Duration};

use sluice_learner::Expectation;
use sluice_model::{
    Attempt, JobId, JobSpec, Labels, Lifetime, PoolName, Promise, Reason, Report, State, Time,
    WorkloadKey,
};

use super::{cause::Cause, kind::ObjectKind};

/// Shared by like jobs of one priority that wait where no matcher sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LineId(pub i64);

/// How long a job is likely to run.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Expected {
    pub runtime: Duration,
    /// As in "like 14 earlier runs of nightly-etl, 38 to 52 min".
    pub basis: String,
}

impl From<Expectation> for Expected {
    fn from(expectation: Expectation) -> Self {
        Self {
            runtime: expectation.likely,
            basis: expectation.to_string().replace(char::is_control, " "),
        }
    }
}

/// The columns of a job's row that change as it moves.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Status {
    pub state: State,
    /// Why it is in that state, where the queue acts on that.
    pub cause: Option<Cause>,
    /// What its user is told. It decides nothing.
    pub reason: Option<Reason>,
    pub attempt: Attempt,
    /// Where it runs, or waits with the right to a reservation.
    pub pool: Option<PoolName>,
    pub pools_tried: Vec<PoolName>,
    pub estimated_start: Option<Time>,
    pub start_by: Option<Time>,
    /// Whether `start_by` is a promise.
    pub is_promised: bool,
    pub promise: Option<Promise>,
    /// Present while its times are those of a line, and not its own.
    pub line: Option<LineId>,
    pub expected: Option<Arc<Expected>>,
    pub backfilled: bool,
    pub exit_code: Option<i32>,
    /// The round of its joint reservation in which it holds its nodes.
    pub held_round: Option<i32>,
    /// The gang's size. Unlike the spec's count, it does not fall as pods finish.
    pub pods: u32,
    /// The end of its backoff.
    pub not_before: Option<Time>,
    /// When it was given its `minResources`.
    pub admitted_at: Option<Time>,
    pub assumed_at: Option<Time>,
    pub started_at: Option<Time>,
    pub finished_at: Option<Time>,
    /// Its pods that failed and were not replaced.
    pub failed_pods: u32,
    /// How many slots it has lost with their nodes, and not yet had replaced.
    pub displaced: u32,
    /// It has finished, every slot is freed, and nothing is left to stop.
    pub closed: bool,
}

impl Status {
    pub(super) fn forget_estimate(&mut self) {
        (self.estimated_start, self.start_by, self.is_promised) = (None, None, false);
        (self.promise, self.line) = (None, None);
    }

    /// Its likely start, and the time to start by.
    pub(crate) fn times(&self) -> Option<(Time, Time)> {
        self.estimated_start.zip(self.start_by)
    }

    /// When its reservation begins, if it has one.
    pub(crate) fn reserved_from(&self) -> Option<Time> {
        (self.start_by.filter(|_| self.is_promised)).or(self.estimated_start)
    }

    pub(super) fn enter_pool(&mut self, pool: PoolName) {
        self.note_tried(&pool);
        self.pool = Some(pool);
    }

    /// Returns whether that was news.
    pub(super) fn note_tried(&mut self, pool: &PoolName) -> bool {
        let is_news = !self.pools_tried.contains(pool);
        if is_news {
            self.pools_tried.reserve_exact(1);
            self.pools_tried.push(pool.clone());
        }
        is_news
    }
}

/// A job as the database holds it.
#[derive(Clone, Debug)]
pub struct Record {
    pub id: JobId,
    /// For a submitted job, its `id` is the secret part of its attempt tokens.
    pub key: WorkloadKey,
    pub kind: ObjectKind,
    pub labels: Arc<Labels>,
    pub name: Arc<str>,
    pub submitted_at: Time,
    pub spec: Arc<JobSpec>,
    pub status: Status,
    /// How many transitions and assignments it has ever had, which numbers the next of each.
    pub steps: u32,
    pub serials: u32,
}

impl Record {
    pub(super) fn new(id: JobId, report: &Report) -> Self {
        let status = Status {
            state: State::New,
            cause: None,
            reason: None,
            // A group's name is reused, and the controller remembers its earlier attempts.
            attempt: report.attempt.max(Attempt::FIRST),
            pool: None,
            pools_tried: Vec::new(),
            estimated_start: None,
            start_by: None,
            is_promised: false,
            promise: None,
            line: None,
            expected: None,
            backfilled: false,
            held_round: None,
            exit_code: None,
            pods: report.spec.pods(),
            not_before: None,
            admitted_at: None,
            assumed_at: None,
            started_at: None,
            finished_at: None,
            failed_pods: 0,
            displaced: 0,
            closed: false,
        };
        Self {
            id,
            key: report.key.clone(),
            kind: ObjectKind::of(report),
            labels: report.labels.clone(),
            name: report.name.clone(),
            submitted_at: report.created_at,
            spec: report.spec.clone(),
            status,
            steps: 0,
            serials: 0,
        }
    }

    pub(crate) fn state(&self) -> State {
        self.status.state
    }

    pub(crate) fn has_cause(&self, cause: Cause) -> bool {
        self.status.cause == Some(cause)
    }

    /// Whether it is starting or running.
    pub(crate) fn is_placed(&self) -> bool {
        matches!(self.state(), State::Assumed | State::Running)
    }

    /// When a running job reaches its time limit.
    pub(crate) fn limit_end(&self) -> Option<Time> {
        match (self.state(), self.spec.lifetime) {
            (State::Running, Lifetime::Limited(limit)) => Some(self.status.started_at? + limit),
            _ => None,
        }
    }

    /// How long its present attempt has run.
    pub(crate) fn ran(&self, now: Time) -> Duration {
        (self.status.started_at).map_or(Duration::ZERO, |start| now.since(start))
    }

    /// How much longer it should run, by earlier runs of like jobs or else by its limit.
    pub(crate) fn time_left(&self, now: Time) -> Option<Duration> {
        let length = match (&self.status.expected, self.spec.lifetime) {
            (Some(expected), _) => expected.runtime,
            (None, Lifetime::Limited(limit)) => limit,
            (None, _) => return None,
        };
        Some(length.saturating_sub(self.ran(now)))
    }
}
