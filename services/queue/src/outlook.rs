//! Stores what a leader has learned of runtimes, and when its lines should start.
//!
//! No decision waits for either, so they are written beside the commits, not in them.

use std::{collections::BTreeMap, time::Duration};

use futures::FutureExt;
use sluice_model::Time;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    cluster::{Cluster, Line},
    job::LineId,
    store::{Error, Lease, LineChanges},
};

const PERIOD: Duration = Duration::from_secs(1);
/// A review looks at every job, so each job puts the next one off by this much.
const PAUSE_PER_JOB: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(crate) struct Outlook {
    lessons_due_at: Time,
    review_due_at: Time,
    /// As last written. Absent until this term has written any.
    lines: Option<BTreeMap<LineId, Line>>,
    writing: Option<AbortOnDropHandle<Result<(), Error>>>,
}

impl Outlook {
    /// Call after each commit, and at least once a second.
    pub(crate) fn run(
        &mut self,
        cluster: &mut Cluster,
        lease: &Lease,
        now: Time,
    ) -> Result<(), Error> {
        if let Some(writing) = self.writing.take_if(|it| it.is_finished())
            && let Some(Ok(outcome)) = writing.now_or_never()
        {
            outcome?;
        }
        if self.writing.is_some() {
            return Ok(());
        }
        let (mut lessons, mut lines) = (Vec::new(), LineChanges::default());
        if self.lessons_due_at <= now {
            lessons = cluster.share_lessons();
        }
        if !lessons.is_empty() {
            self.lessons_due_at = now + PERIOD;
        }
        if self.review_due_at <= now {
            let jobs = u32::try_from(cluster.jobs_in_memory()).unwrap_or(u32::MAX);
            self.review_due_at = now + PERIOD.max(PAUSE_PER_JOB * jobs);
            cluster.review_runtimes(now);
            let latest = cluster.lines(now);
            cluster.review_dependents(&latest, now);
            lines = self.changes(latest, now);
        }
        if !(lessons.is_empty() && lines.is_empty()) {
            let lease = lease.clone();
            let write = async move { lease.put_outlook(&lessons, &lines).await };
            self.writing = Some(AbortOnDropHandle::new(tokio::spawn(write)));
        }
        Ok(())
    }

    fn changes(&mut self, mut new: BTreeMap<LineId, Line>, now: Time) -> LineChanges {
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
