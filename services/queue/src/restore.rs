//! Begins a term by squaring the database with the cluster, in case it was restored from a backup.
//!
//! The controller's snapshot is the newer of the two. After an ordinary failover this changes nothing.

use std::collections::BTreeSet;

use sluice_model::Time;

use crate::{
    cluster::Cluster,
    store::{Error, Lease},
};

/// Call once the snapshot is whole, and before anything is settled.
pub(crate) async fn catch_up(cluster: &mut Cluster, lease: &Lease, now: Time) -> Result<(), Error> {
    let attempt_tokens = cluster.unclaimed_attempt_tokens();
    if !attempt_tokens.is_empty() {
        cluster.unshelve(lease.take_started(&attempt_tokens).await?);
        let lost = BTreeSet::from_iter(lease.reclaim_ids(&attempt_tokens).await?);
        cluster.claim_arrivals(lost, now);
    }
    lease.lift_holds(&cluster.catch_up(now)).await
}
