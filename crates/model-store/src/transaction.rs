//! A leader's commit. What it writes is kept apart, and reaches the tables all at once.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use sluice_model::{ClusterName, JobId, QueueName, Time};
use sluice_queue::term::{Changes, Error, Holdings, Remote, Transaction, Version};
use tonic::async_trait;

use crate::{
    database::Connection,
    locks::{Lock, TransactionId},
    tables::{JobRow, Tables},
};

pub(crate) struct ModelTransaction<'a> {
    connection: &'a Connection,
    cluster: &'a ClusterName,
    id: TransactionId,
    written: Uncommitted,
}

#[derive(Default)]
struct Uncommitted {
    jobs: BTreeMap<JobId, JobRow>,
    /// The jobs whose `after` has changed.
    dependents: Vec<JobId>,
    holdings: Vec<Holdings>,
    applied: Vec<Version>,
}

impl<'a> ModelTransaction<'a> {
    pub(crate) fn new(
        connection: &'a Connection,
        cluster: &'a ClusterName,
        id: TransactionId,
    ) -> Self {
        Self {
            connection,
            cluster,
            id,
            written: Uncommitted::default(),
        }
    }
}

impl Drop for ModelTransaction<'_> {
    fn drop(&mut self) {
        self.connection.end(self.id);
    }
}

#[async_trait]
impl Transaction for ModelTransaction<'_> {
    async fn lock_quotas(&mut self, queues: &BTreeSet<QueueName>) -> Result<Remote, Error> {
        let locks = Vec::from_iter(queues.iter().cloned().map(Lock::Quota));
        let cluster = self.cluster;
        self.connection
            .call_in(Some(self.id), "lock_quotas", &locks, |state, _| {
                Ok(state.tables.usage.held_beyond(cluster))
            })
            .await
    }

    async fn lock_migratable(&mut self, jobs: &[JobId]) -> Result<Vec<JobId>, Error> {
        let cluster = self.cluster;
        let is_ours = |tables: &Tables, id: JobId| {
            tables
                .jobs
                .get(id)
                .is_some_and(|row| row.cluster == *cluster)
        };
        let locks = self.connection.at_once(|state, _| {
            let ours = jobs
                .iter()
                .copied()
                .filter(|&id| is_ours(&state.tables, id));
            Vec::from_iter(ours.map(Lock::Job))
        });
        self.connection
            .call_in(Some(self.id), "lock_migratable", &locks, |state, _| {
                Ok(jobs
                    .iter()
                    .copied()
                    .filter(|&id| !is_ours(&state.tables, id))
                    .collect())
            })
            .await
    }

    async fn write(&mut self, changes: &Changes<'_>) -> Result<Vec<(JobId, Error)>, Error> {
        let locks = Vec::from_iter(changes.jobs.iter().map(|job| Lock::Job(job.record.id)));
        let (cluster, written) = (self.cluster, &mut self.written);
        self.connection
            .call_in(Some(self.id), "write", &locks, |state, _| {
                let refused = written.add(changes, cluster, &state.tables)?;
                (state.refusals).extend(
                    refused
                        .iter()
                        .map(|(id, error)| format!("job {id}: {error}")),
                );
                Ok(refused)
            })
            .await
    }

    async fn commit(mut self: Box<Self>) -> Result<(), Error> {
        let written = mem::take(&mut self.written);
        let (connection, cluster, id) = (self.connection, self.cluster, self.id);
        connection
            .call_in(Some(id), "commit", &[], |state, now| {
                written.put_in(&mut state.tables, cluster, now);
                // The locks go now, however long the answer takes.
                state.locks.end(id);
                connection.announce_free_locks();
                Ok(())
            })
            .await
    }
}

impl Uncommitted {
    /// Returns the jobs that a constraint refuses, of which nothing is written.
    fn add(
        &mut self,
        changes: &Changes<'_>,
        cluster: &ClusterName,
        tables: &Tables,
    ) -> Result<Vec<(JobId, Error)>, Error> {
        // A workload's old job must be closed before its next is inserted.
        let (old, new): (Vec<_>, Vec<_>) = changes.jobs.iter().partition(|it| it.guard.is_some());
        let mut refused = Vec::new();
        for write in old.into_iter().chain(new) {
            let id = write.record.id;
            match tables.jobs.written(write, cluster, &self.jobs) {
                Ok(row) => {
                    self.jobs.insert(id, row);
                    self.dependents.extend(write.after_changed.then_some(id));
                }
                Err(error) if error.is_refusal() => refused.push((id, error)),
                Err(error) => return Err(error),
            }
        }
        self.holdings.push(Holdings {
            complete: changes.holdings.complete,
            rows: changes.holdings.rows.clone(),
        });
        self.applied.extend(&changes.applied);
        Ok(refused)
    }

    fn put_in(self, tables: &mut Tables, cluster: &ClusterName, now: Time) {
        for row in self.dependents.iter().filter_map(|id| self.jobs.get(id)) {
            (tables.dependencies).replace(row.record.id, &row.record.spec.after, now);
        }
        self.jobs.into_values().for_each(|row| tables.jobs.put(row));
        for holdings in self.holdings {
            tables.usage.put_holdings(cluster, holdings, now);
        }
        for (job, version) in self.applied {
            if (tables.jobs.get(job)).is_some_and(|row| row.cluster == *cluster) {
                tables.controls.mark_applied(job, version);
            }
        }
    }
}
