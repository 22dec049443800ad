//! Who leads each cluster.

use std::{collections::BTreeMap, time::Duration};

use sluice_model::{ClusterName, Time};
use sluice_queue::term::{Error, LEASE_LIFE};

struct Row {
    term: u64,
    holder: String,
    expires_at: Time,
}

#[derive(Default)]
pub(crate) struct Leases(BTreeMap<ClusterName, Row>);

impl Leases {
    /// Returns the number of the new term.
    pub(crate) fn take(
        &mut self,
        cluster: &ClusterName,
        holder: &str,
        now: Time,
    ) -> Result<u64, Error> {
        let old = self.0.get(cluster);
        if old.is_some_and(|old| now < old.expires_at && old.holder != holder) {
            return Err(Error::Taken);
        }
        let term = old.map_or(1, |old| old.term + 1);
        let row = Row {
            term,
            holder: holder.into(),
            expires_at: now + LEASE_LIFE,
        };
        self.0.insert(cluster.clone(), row);
        Ok(term)
    }

    /// The fence. A lease that has expired still passes, until somebody else takes it.
    pub(crate) fn check(&self, cluster: &ClusterName, term: u64) -> Result<(), Error> {
        match self.0.get(cluster) {
            Some(row) if row.term == term => Ok(()),
            _ => Err(Error::Deposed),
        }
    }

    pub(crate) fn expire_in(&mut self, cluster: &ClusterName, life: Duration, now: Time) {
        if let Some(row) = self.0.get_mut(cluster) {
            row.expires_at = now + life;
        }
    }

    pub(crate) fn has_leader(&self, cluster: &ClusterName, now: Time) -> bool {
        self.0.get(cluster).is_some_and(|row| now < row.expires_at)
    }
}
