//! The open transactions, and the locks that they hold.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use sluice_model::{ClusterName, JobId, QueueName};
use sluice_queue::term::Error;
use tokio::time::Instant;

/// A transaction whose leader says nothing for this long is rolled back, so that a frozen leader cannot
/// keep its successor waiting. Postgres calls this `idle_in_transaction_session_timeout`.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lock {
    /// A cluster's lease row. Its leader's transactions share it, and a change to it waits for them all.
    Lease(ClusterName),
    Quota(QueueName),
    Job(JobId),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TransactionId(u64);

struct Holder {
    locks: BTreeSet<Lock>,
    times_out_at: Instant,
}

#[derive(Default)]
pub(crate) struct Locks {
    open: BTreeMap<TransactionId, Holder>,
    begun: u64,
}

impl Locks {
    /// Begins a transaction that shares this cluster's lease row.
    pub(crate) fn begin(&mut self, cluster: ClusterName) -> TransactionId {
        self.begun += 1;
        let holder = Holder {
            locks: [Lock::Lease(cluster)].into(),
            times_out_at: Instant::now() + IDLE_TIMEOUT,
        };
        self.open.insert(TransactionId(self.begun), holder);
        TransactionId(self.begun)
    }

    pub(crate) fn end(&mut self, transaction: TransactionId) {
        self.open.remove(&transaction);
    }

    pub(crate) fn is_held(&self, lock: &Lock) -> bool {
        self.open.values().any(|holder| holder.locks.contains(lock))
    }

    /// Takes all of these locks, or else none, and returns when to try again at the latest. It fails if
    /// the transaction has timed out. One that keeps trying is not idle.
    pub(crate) fn try_acquire(
        &mut self,
        transaction: Option<TransactionId>,
        locks: &[Lock],
    ) -> Result<Option<Instant>, Error> {
        if transaction.is_none() && self.open.is_empty() {
            return Ok(None);
        }
        let now = Instant::now();
        self.open.retain(|_, holder| now < holder.times_out_at);
        let others = self.open.iter().filter(|(id, _)| Some(**id) != transaction);
        let blockers = others.filter(|(_, it)| locks.iter().any(|lock| it.locks.contains(lock)));
        let blocked_until = blockers.map(|(_, holder)| holder.times_out_at).min();
        if let Some(transaction) = transaction {
            let timed_out = || Error::Unavailable("the transaction was idle for too long".into());
            let holder = self.open.get_mut(&transaction).ok_or_else(timed_out)?;
            holder.times_out_at = now + IDLE_TIMEOUT;
            if blocked_until.is_none() {
                holder.locks.extend(locks.iter().cloned());
            }
        }
        Ok(blocked_until.map(|at| at.min(now + IDLE_TIMEOUT / 2)))
    }
}
