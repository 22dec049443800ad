//! Jobs whose rows Postgres refuses.
//!
//! Such a job is *set aside*, so that the rest of its commit and the term go on. It is given no more
//! room, and the controller hears nothing of it, since nothing about it is durable. The room that its
//! pods have still counts. Its row is tried again from time to time.

use std::time::Duration;

use sluice_model::{JobId, Time};

use super::Cluster;

const RETRY_PAUSE: Duration = Duration::from_secs(10);
/// Added for each job that is set aside already, so that many of them cannot fill the turns.
const PAUSE_PER_JOB: Duration = Duration::from_millis(100);

impl Cluster {
    /// Whether the job is to be left out of the next commit.
    pub(super) fn is_resting(&self, id: JobId) -> bool {
        self.set_aside.get(&id).is_some_and(Option::is_some)
    }

    pub(super) fn next_retry(&self) -> Option<Time> {
        self.set_aside.values().flatten().min().copied()
    }

    /// Puts into the next commit the jobs whose pause is over.
    pub(super) fn retry_refused(&mut self, now: Time) {
        for (&id, retry_at) in &mut self.set_aside {
            if retry_at.take_if(|at| *at <= now).is_some() {
                self.uncommitted.insert(id);
            }
        }
    }

    /// Call between a commit and [`Cluster::committed`], for each job that it left out.
    pub(crate) fn set_aside(&mut self, id: JobId, why: &dyn std::fmt::Display, now: Time) {
        let Some(entry) = self.jobs.get_mut(&id) else {
            return;
        };
        let record = &entry.job.record;
        let (namespace, name) = (record.key.namespace.as_str(), &*record.name);
        tracing::error!(job = id.0, namespace, name, error = %why, "Postgres refuses a job's row, so the job is set aside");
        let others = u32::try_from(self.set_aside.len()).unwrap_or(u32::MAX);
        let retry_at = now + RETRY_PAUSE + PAUSE_PER_JOB.saturating_mul(others);
        self.set_aside.insert(id, Some(retry_at));
        entry.job.set_aside(now);
        self.unsettled.insert(id);
    }

    pub(crate) fn jobs_set_aside(&self) -> usize {
        self.set_aside.len()
    }
}
