//! Shows a leader's matchers the jobs that wait in other clusters, and takes those that they can start.

use std::time::Duration;

use sluice_model::Time;

use crate::{
    cluster::Cluster,
    store::{Error, Lease},
};

const IDLE_PERIOD: Duration = Duration::from_secs(1);
const BUSY_PERIOD: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Roaming {
    due_at: Time,
}

impl Roaming {
    pub(crate) fn due_at(&self) -> Time {
        self.due_at
    }

    /// Returns whether it took any, whose controls and dependencies must then be read.
    pub(crate) async fn run(
        &mut self,
        cluster: &mut Cluster,
        lease: &Lease,
        now: Time,
    ) -> Result<bool, Error> {
        let invitations = cluster.take_invitations();
        let mut jobs = Vec::new();
        if !invitations.is_empty() {
            jobs = lease
                .adopt(&Vec::from_iter(invitations.keys().copied()))
                .await?;
        }
        for job in &mut jobs {
            if let Some(pool) = invitations.get(&job.record.id) {
                job.arrive_in(pool.clone(), now);
            }
        }
        let took_any = !jobs.is_empty();
        cluster.unshelve(jobs);
        if self.due_at <= now {
            self.look_around(cluster, lease, now).await?;
        }
        Ok(took_any)
    }

    async fn look_around(
        &mut self,
        cluster: &mut Cluster,
        lease: &Lease,
        now: Time,
    ) -> Result<(), Error> {
        lease.put_passes(&cluster.take_passes()).await?;
        let roamers = cluster.roamers();
        if !roamers.is_empty() {
            for (id, unheard) in lease.follow_roamers(&roamers).await? {
                match unheard {
                    Some(pools) => cluster.set_unheard(id, pools),
                    None => cluster.forget(id, now),
                }
            }
        }
        let mut listed = lease.visitors(cluster.window()).await?;
        self.due_at = now
            + if listed.is_empty() {
                IDLE_PERIOD
            } else {
                BUSY_PERIOD
            };
        for job in lease.look_at(&cluster.keep_visitors(&listed)).await? {
            if let Some(listing) = listed.remove(&job.record.id) {
                cluster.add_visitor(job, listing, now);
            }
        }
        Ok(())
    }
}
