//! Brings submitted jobs from their shelves in the database into the working copy, as their turn nears.

use std::time::Duration;

use sluice_model::{Report, Time};

use crate::{
    cluster::Cluster,
    term::{Error, Fate, Lease, StoredJob},
};

const POLL: Duration = Duration::from_secs(1);
/// Under a flood of submissions, the shelves are read no more often than this.
const LEAST_PAUSE: Duration = Duration::from_millis(25);

#[derive(Default)]
pub(super) struct Prefetcher {
    /// When the shelves were last counted.
    counted_at: Time,
    /// When the number of jobs to keep from each shelf was last lowered.
    slowed_at: Time,
    /// Whether jobs have been submitted since the count.
    has_news: bool,
}

impl Prefetcher {
    pub(super) fn hurry(&mut self) {
        self.has_news = true;
    }

    pub(super) fn due_at(&self, cluster: &Cluster) -> Time {
        match cluster.prefetch.wants_more() {
            true => Time(0),
            false => self.count_due_at(),
        }
    }

    pub(super) async fn poll(
        &mut self,
        cluster: &mut Cluster,
        lease: &dyn Lease,
        now: Time,
    ) -> Result<(), Error> {
        if self.count_due_at() <= now {
            (self.counted_at, self.has_news) = (now, false);
            count_shelves(cluster, lease).await?;
        }
        if self.slowed_at + POLL <= now {
            self.slowed_at = now;
            cluster.prefetch.slow_down();
        }
        let wanted = cluster.prefetch.wanted();
        if !wanted.is_empty() {
            cluster.unshelve(StoredJob::into_jobs(lease.unshelve(&wanted).await?));
        }
        cluster.prefetch.count_off(&wanted);
        Ok(())
    }

    fn count_due_at(&self) -> Time {
        self.counted_at + if self.has_news { LEAST_PAUSE } else { POLL }
    }
}

/// Reads how many jobs each shelf has, and writes why they wait where that has changed.
async fn count_shelves(cluster: &mut Cluster, lease: &dyn Lease) -> Result<(), Error> {
    let shelves = lease.shelves().await?;
    let news = Vec::from_iter(shelves.iter().filter_map(|row| {
        let reason = cluster.shelf_reason(row.shelf);
        (reason != row.reason.as_ref()).then_some((row.shelf, reason))
    }));
    if !news.is_empty() {
        lease.explain_shelves(&news).await?;
    }
    let counts = shelves.iter().map(|row| (row.shelf, row.jobs));
    cluster.prefetch.set_shelved(counts.collect());
    Ok(())
}

/// Deals with the reports of objects that were created for a submitted job that is not in memory, and
/// returns the rest. If the database has lost that job, its objects are adopted as any others would be.
pub(super) async fn match_to_stored(
    arrivals: Vec<Report>,
    cluster: &mut Cluster,
    lease: &dyn Lease,
) -> Result<Vec<Report>, Error> {
    let mut rest = Vec::with_capacity(arrivals.len());
    for report in arrivals {
        let fate = match &report.attempt_token {
            Some(attempt_token) => lease.fate(attempt_token).await?,
            None => Fate::Unknown,
        };
        match fate {
            Fate::Unknown => rest.push(report),
            Fate::Gone => cluster.discard(&report),
            Fate::Shelved(job) => {
                cluster.unshelve(StoredJob::into_jobs(lease.unshelve_these(&[job]).await?));
                cluster.observe(report);
            }
        }
    }
    Ok(rest)
}
