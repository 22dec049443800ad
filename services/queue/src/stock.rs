//! Brings submitted jobs from the database into a leader's working copy, as their turn nears.

use std::time::Duration;

use sluice_model::{Report, Time};

use crate::{
    cluster::Cluster,
    store::{Error, Fate, Lease},
};

const POLL: Duration = Duration::from_secs(1);
/// Under a flood of submissions, the shelves are read no more often than this.
const LEAST_PAUSE: Duration = Duration::from_millis(25);

#[derive(Default)]
pub(crate) struct Restocker {
    read_at: Time,
    slowed_at: Time,
    has_news: bool,
}

impl Restocker {
    pub(crate) fn hurry(&mut self) {
        self.has_news = true;
    }

    fn read_due_at(&self) -> Time {
        self.read_at + if self.has_news { LEAST_PAUSE } else { POLL }
    }

    pub(crate) fn due_at(&self, cluster: &Cluster) -> Time {
        match cluster.stocks.wants_more() {
            true => Time(0),
            false => self.read_due_at(),
        }
    }

    pub(crate) async fn run(
        &mut self,
        cluster: &mut Cluster,
        lease: &Lease,
        now: Time,
    ) -> Result<(), Error> {
        if self.read_due_at() <= now {
            (self.read_at, self.has_news) = (now, false);
            let shelves = lease.shelves().await?;
            let news = shelves.iter().filter_map(|row| {
                let reason = cluster.shelf_reason(row.shelf);
                (reason != row.reason.as_ref()).then_some((row.shelf, reason))
            });
            lease.explain_shelves(&news.collect::<Vec<_>>()).await?;
            let counts = shelves.iter().map(|row| (row.shelf, row.jobs));
            cluster.stocks.set_shelved(counts.collect());
        }
        if self.slowed_at + POLL <= now {
            self.slowed_at = now;
            cluster.stocks.slow_down();
        }
        let wanted = cluster.stocks.wanted();
        if !wanted.is_empty() {
            cluster.unshelve(lease.unshelve(&wanted).await?);
        }
        cluster.stocks.count_off(&wanted);
        Ok(())
    }
}

/// Deals with the arrivals that were created for a submitted job that is not in memory, and returns
/// the rest. If the database has lost that job, its objects are adopted as any others would be.
pub(crate) async fn sort_out(
    arrivals: Vec<Report>,
    cluster: &mut Cluster,
    lease: &Lease,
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
                cluster.unshelve(lease.unshelve_these(&[job]).await?);
                cluster.observe(report);
            }
        }
    }
    Ok(rest)
}
