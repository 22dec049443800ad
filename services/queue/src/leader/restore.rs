//! Begins a term by squaring the database with the cluster, in case it was restored from a backup.
//!
//! The controller's snapshot is the newer of the two. After an ordinary failover this changes nothing.

use std::collections::BTreeSet;

use sluice_model::Time;

use crate::{
    cluster::Cluster,
    term::{Error, Lease, StoredJob},
};

/// Call once the snapshot is whole, and before the first turn.
pub(super) async fn catch_up(
    cluster: &mut Cluster,
    lease: &dyn Lease,
    now: Time,
) -> Result<(), Error> {
    let tokens = cluster.unclaimed_attempt_tokens();
    if !tokens.is_empty() {
        cluster.unshelve(StoredJob::into_jobs(lease.take_started(&tokens).await?));
        let lost = BTreeSet::from_iter(lease.reclaim_ids(&tokens).await?);
        cluster.claim_arrivals(lost, now);
    }
    lease.lift_holds(&cluster.catch_up(now)).await
}
