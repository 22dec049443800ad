//! Stores what a leader has learned of runtimes, and when its lines of waiting jobs should start.
//!
//! No decision waits for either, so they are written beside the commits, not in them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::FutureExt;
use sluice_model::Time;

use super::tasks::{Task, Tasks};
use crate::{
    cluster::Cluster,
    term::{Error, Lease, Line, LineChanges, LineId},
};

const PERIOD: Duration = Duration::from_secs(1);
/// A review looks at every job, so each job puts the next one off by this much.
const PAUSE_PER_JOB: Duration = Duration::from_micros(100);

pub(super) struct Estimates {
    lease: Arc<dyn Lease>,
    tasks: Tasks,
    histories_due_at: Time,
    review_due_at: Time,
    /// As last written. Absent until this term has written any.
    lines: Option<BTreeMap<LineId, Line>>,
    writing: Option<Task<Result<(), Error>>>,
}

impl Estimates {
    pub(super) fn new(lease: Arc<dyn Lease>, tasks: Tasks) -> Self {
        Self {
            lease,
            tasks,
            histories_due_at: Time(0),
            review_due_at: Time(0),
            lines: None,
            writing: None,
        }
    }

    /// Begins a write, unless one is under way. It fails if the last one did. Call it after each
    /// commit, and at least once a second.
    pub(super) fn poll(&mut self, cluster: &mut Cluster, now: Time) -> Result<(), Error> {
        if let Some(writing) = &mut self.writing {
            let Some(outcome) = writing.now_or_never() else {
                return Ok(());
            };
            self.writing = None;
            outcome?;
        }
        let (mut histories, mut lines) = (Vec::new(), LineChanges::default());
        if self.histories_due_at <= now {
            histories = cluster.share_run_histories();
        }
        if !histories.is_empty() {
            self.histories_due_at = now + PERIOD;
        }
        if self.review_due_at <= now {
            lines = self.review(cluster, now);
        }
        if !(histories.is_empty() && lines.is_empty()) {
            let lease = self.lease.clone();
            let write = async move { lease.put_estimates(&histories, &lines).await };
            self.writing = Some(self.tasks.start(write));
        }
        Ok(())
    }

    /// Works out every waiting job's times afresh, and returns the lines that have moved notably.
    fn review(&mut self, cluster: &mut Cluster, now: Time) -> LineChanges {
        let jobs = u32::try_from(cluster.jobs_in_memory()).unwrap_or(u32::MAX);
        self.review_due_at = now + PERIOD.max(PAUSE_PER_JOB * jobs);
        cluster.review_runtimes(now);
        let mut new = cluster.lines(now);
        cluster.review_dependents(&new, now);

        let replaces_all = self.lines.is_none();
        let old = self.lines.get_or_insert_default();
        let gone = Vec::from_iter(old.keys().filter(|id| !new.contains_key(id)).copied());
        old.retain(|id, _| new.contains_key(id));
        new.retain(|id, line| old.get(id).is_none_or(|old| line.differs_notably(old, now)));
        old.extend(&new);
        LineChanges {
            replaces_all,
            gone,
            put: new.into_iter().collect(),
        }
    }
}
