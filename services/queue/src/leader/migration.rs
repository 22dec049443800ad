//! Moves waiting jobs between clusters.
//!
//! A submitted job that may run in several clusters is *migratable*. It belongs to one of them, and
//! to the others it is a *remote job*, which they show to their matchers, and adopt if they can start it.

use std::time::Duration;

use sluice_model::Time;

use crate::{
    cluster::Cluster,
    term::{Error, Lease, StoredJob},
};

/// How often it looks for remote jobs while there are none, and while there are some.
const IDLE_PERIOD: Duration = Duration::from_secs(1);
const BUSY_PERIOD: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Migration {
    due_at: Time,
}

impl Migration {
    pub(super) fn due_at(&self) -> Time {
        self.due_at
    }

    /// Takes the remote jobs that a matcher here could start, and returns whether it got any.
    pub(super) async fn adopt(
        &self,
        cluster: &mut Cluster,
        lease: &dyn Lease,
        now: Time,
    ) -> Result<bool, Error> {
        let invitations = cluster.take_invitations();
        if invitations.is_empty() {
            return Ok(false);
        }
        let invited = Vec::from_iter(invitations.keys().copied());
        let mut jobs = StoredJob::into_jobs(lease.adopt(&invited).await?);
        for job in &mut jobs {
            if let Some(pool) = invitations.get(&job.record.id) {
                job.arrive_in(pool.clone(), now);
            }
        }
        let took_any = !jobs.is_empty();
        cluster.unshelve(jobs);
        Ok(took_any)
    }

    /// Says which remote jobs cannot start here, learns which of our jobs have left, and lists remote
    /// jobs afresh.
    pub(super) async fn poll(
        &mut self,
        cluster: &mut Cluster,
        lease: &dyn Lease,
        now: Time,
    ) -> Result<(), Error> {
        if now < self.due_at {
            return Ok(());
        }
        let passes = cluster.take_passes();
        if !passes.is_empty() {
            lease.put_passes(&passes).await?;
        }
        let migratable = cluster.migratable_jobs();
        if !migratable.is_empty() {
            for (id, unheard) in lease.follow_migratable(&migratable).await? {
                match unheard {
                    Some(pools) => cluster.set_unheard(id, pools),
                    None => cluster.forget(id, now),
                }
            }
        }
        let mut listed = lease.remote_jobs(cluster.window()).await?;
        self.due_at = match listed.is_empty() {
            true => now + IDLE_PERIOD,
            false => now + BUSY_PERIOD,
        };
        let unread = cluster.keep_remote_jobs(&listed);
        if !unread.is_empty() {
            for job in lease.read_jobs(&unread).await? {
                if let Some(listing) = listed.remove(&job.record.id) {
                    cluster.add_remote_job(job.into_job(), listing, now);
                }
            }
        }
        Ok(())
    }
}
