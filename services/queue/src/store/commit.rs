//! The commit path: all that a turn has changed, in one fenced transaction.

use std::collections::BTreeSet;

use sluice_model::{JobId, QueueName};
use sqlx::PgTransaction;
use tonic::async_trait;

use super::{
    Error, Lease, Result,
    batch::{write_all, write_sparing},
    controls, jobs, migratable, usage,
};
use crate::term::{Changes, Remote, Transaction};

/// How many jobs one statement writes. Each connection keeps a buffer as large as the largest
/// statement that it has sent.
const MOST_JOBS_AT_ONCE: usize = 512;

pub(super) struct Commit<'a> {
    lease: &'a Lease,
    db: PgTransaction<'static>,
    /// Whether it has locked more than the fence, and so cannot simply be begun again.
    has_locks: bool,
}

#[async_trait]
impl Transaction for Commit<'_> {
    async fn lock_quotas(&mut self, queues: &BTreeSet<QueueName>) -> Result<Remote> {
        self.has_locks = true;
        usage::lock_quotas(&mut self.db, queues).await?;
        usage::held_elsewhere(&mut *self.db, self.lease.cluster()).await
    }

    async fn lock_migratable(&mut self, jobs: &[JobId]) -> Result<Vec<JobId>> {
        self.has_locks = true;
        migratable::lock(&mut self.db, self.lease.cluster(), jobs).await
    }

    async fn write(&mut self, changes: &Changes<'_>) -> Result<Vec<(JobId, Error)>> {
        if self.has_locks {
            sqlx::query!("savepoint locked")
                .execute(&mut *self.db)
                .await?;
        }
        match self.write_at_once(changes).await {
            Err(error) if error.is_refusal() => {}
            outcome => return outcome.map(|()| Vec::new()),
        }
        if self.has_locks {
            sqlx::query!("rollback to locked")
                .execute(&mut *self.db)
                .await?;
        } else {
            sqlx::query!("rollback and chain")
                .execute(&mut *self.db)
                .await?;
            self.lease.hold(&mut self.db).await?;
        }
        self.write_carefully(changes).await
    }

    async fn commit(self: Box<Self>) -> Result<()> {
        Ok(self.db.commit().await?)
    }
}

impl<'a> Commit<'a> {
    pub(super) async fn begin(lease: &'a Lease) -> Result<Self> {
        Ok(Self {
            lease,
            db: lease.begin().await?,
            has_locks: false,
        })
    }

    async fn write_at_once(&mut self, changes: &Changes<'_>) -> Result<()> {
        let (cluster, db) = (self.lease.cluster(), &mut *self.db);
        for some in changes.jobs.chunks(MOST_JOBS_AT_ONCE) {
            write_all(db, jobs::put(cluster, some)).await?;
        }
        usage::clear_old_holdings(db, cluster, &changes.holdings).await?;
        write_all(db, usage::put_holdings(cluster, &changes.holdings.rows)).await?;
        controls::mark_applied(db, cluster, &changes.applied).await
    }

    /// Leaves out the rows that Postgres refuses, and returns the jobs among them.
    async fn write_carefully(&mut self, changes: &Changes<'_>) -> Result<Vec<(JobId, Error)>> {
        let (cluster, db, mut refused) = (self.lease.cluster(), &mut *self.db, Vec::new());
        for some in changes.jobs.chunks(MOST_JOBS_AT_ONCE) {
            let more = write_sparing(db, some, |some| jobs::put(cluster, some)).await?;
            refused.extend(more.into_iter().map(|(job, error)| (job.record.id, error)));
        }
        usage::clear_old_holdings(db, cluster, &changes.holdings).await?;
        let put = |rows| usage::put_holdings(cluster, rows);
        for ((account, ..), error) in write_sparing(db, &changes.holdings.rows, put).await? {
            let (queue, namespace) = (account.queue.as_str(), account.namespace.as_str());
            tracing::error!(queue, namespace, %error, "Postgres refuses a row of usage");
        }
        controls::mark_applied(db, cluster, &changes.applied).await?;
        Ok(refused)
    }
}
