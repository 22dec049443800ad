//! A turn's transaction, which is begun only if the turn has something to lock or to write.

use std::time::Instant;

use sluice_model::JobId;

use crate::{
    cluster::Cluster,
    telemetry,
    term::{Changes, Error, JobWrite, Lease, Transaction, Version},
};

pub(super) struct Commit<'a> {
    lease: &'a dyn Lease,
    begun: Option<Box<dyn Transaction + 'a>>,
}

impl<'a> Commit<'a> {
    pub(super) fn new(lease: &'a dyn Lease) -> Self {
        Self { lease, begun: None }
    }

    pub(super) async fn transaction(&mut self) -> Result<&mut (dyn Transaction + 'a), Error> {
        let transaction = self.take_or_begin().await?;
        Ok(&mut **self.begun.insert(transaction))
    }

    /// Commits all that the cluster has changed, and returns the jobs that the database refused.
    /// Absent if there was nothing to commit.
    pub(super) async fn finish(
        mut self,
        cluster: &mut Cluster,
        applied: Vec<Version>,
    ) -> Result<Option<Vec<(JobId, Error)>>, Error> {
        let holdings = cluster.take_holdings();
        let mut jobs = cluster.uncommitted();
        let changes = Changes {
            jobs: jobs.iter().copied().map(JobWrite::of).collect(),
            holdings,
            applied,
        };
        if self.begun.is_none() && changes.is_empty() {
            return Ok(None);
        }
        let mut transaction = self.take_or_begin().await?;
        let began = Instant::now();
        let refused = transaction.write(&changes).await?;
        transaction.commit().await?;
        jobs.retain(|job| refused.iter().all(|(id, _)| *id != job.record.id));
        telemetry::committed(&jobs, began.elapsed());
        Ok(Some(refused))
    }

    async fn take_or_begin(&mut self) -> Result<Box<dyn Transaction + 'a>, Error> {
        match self.begun.take() {
            Some(transaction) => Ok(transaction),
            None => self.lease.begin().await,
        }
    }
}
