//! Jobs whose rows Postgres refuses.
//!
//! Such a job is *set aside*, so that the rest of its commit and the term go on. It is given no more
//! room, and the controller hears nothing of it, since nothing about it is durable. The room that its
//! pods have still counts. Its row is tried again from time to time.

use std::{collections::BTreeMap, fmt::Display, time::Duration};

use sluice_model::{JobId, Time};

use crate::job::Job;

const RETRY_PAUSE: Duration = Duration::from_secs(10);
/// Added for each job that is set aside already, so that many of them cannot fill the turns.
const PAUSE_PER_JOB: Duration = Duration::from_millis(100);

/// Each job that is set aside, with when to try its row again, unless that is now.
#[derive(Default)]
pub(super) struct Refusals(BTreeMap<JobId, Option<Time>>);

impl Refusals {
    pub(super) fn add(&mut self, job: &mut Job, why: &dyn Display, now: Time) {
        let (id, record) = (job.record.id, &job.record);
        let (namespace, name) = (record.key.namespace.as_str(), &*record.name);
        tracing::error!(job = id.0, namespace, name, error = %why, "Postgres refuses a job's row, so the job is set aside");
        let others = u32::try_from(self.len()).unwrap_or(u32::MAX);
        let retry_at = now + RETRY_PAUSE + PAUSE_PER_JOB.saturating_mul(others);
        self.0.insert(id, Some(retry_at));
        job.set_aside(now);
    }

    /// Returns whether it was set aside.
    pub(super) fn remove(&mut self, id: JobId) -> bool {
        self.0.remove(&id).is_some()
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn contains(&self, id: JobId) -> bool {
        self.0.contains_key(&id)
    }

    /// Whether the job is to be left out of the next commit.
    pub(super) fn is_resting(&self, id: JobId) -> bool {
        self.0.get(&id).is_some_and(Option::is_some)
    }

    pub(super) fn wake_at(&self) -> Option<Time> {
        self.0.values().flatten().min().copied()
    }

    /// The jobs whose pause has just ended, for the next commit.
    pub(super) fn take_due(&mut self, now: Time) -> impl Iterator<Item = JobId> {
        (self.0.iter_mut()).filter_map(move |(&id, at)| at.take_if(|at| *at <= now).map(|_| id))
    }
}
