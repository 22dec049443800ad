//! A model of the queue's database, in memory, for tests and simulations that run real leaders.
//!
//! It behaves as the schema in `migrations/` does: leases expire on its own clock, transactions hold
//! locks and commit whole, and constraints refuse bad rows. The [`contract`] tests run against both, to
//! keep them alike. It does not prune old jobs, and does not judge joint reservations.

pub mod contract;
mod database;
mod lease;
mod locks;
mod tables;
#[cfg(test)]
mod tests;
mod transaction;

use std::sync::Arc;

use sluice_model::{ClusterName, JobId, NodeReservation, QueueName, Report};
use sluice_proto::v1;
use sluice_queue::term::{Clock, Error, Lease, Store, Verdict, Wakes};
pub use sluice_queue::testing::{Control, Submission};
use tokio::sync::watch;
use tonic::async_trait;

pub use self::tables::{Holding, JobRow};
use self::{database::Connection, lease::ModelLease, locks::Lock};

/// Is awaited around every call of a leader, and so can delay it or make it fail. `call` is the name of
/// the method, such as `renew` or `commit`.
#[async_trait]
pub trait Hook: Send + Sync {
    /// An error keeps the call from having any effect.
    async fn before(&self, call: &'static str) -> Result<(), Error>;

    /// An error takes the place of the answer to a call that has had its effect.
    async fn after(&self, call: &'static str) -> Result<(), Error>;
}

/// One database. Its clones share it.
#[derive(Clone)]
pub struct ModelStore(Connection);

#[async_trait]
impl Store for ModelStore {
    async fn take_lease(
        &self,
        cluster: ClusterName,
        holder: &str,
        _address: &str,
    ) -> Result<Arc<dyn Lease>, Error> {
        let fence = [Lock::Lease(cluster.clone())];
        let taking = self.0.call("take_lease", &fence, |state, now| {
            state.tables.leases.take(&cluster, holder, now)
        });
        let term = taking.await?;
        Ok(Arc::new(ModelLease::new(self.0.clone(), cluster, term)))
    }
}

impl ModelStore {
    /// `clock` is the database's own.
    pub fn new(clock: Clock) -> Self {
        Self(Connection::new(clock))
    }

    /// The same database, as seen by a process whose calls pass through this hook.
    pub fn with_hook(&self, hook: Arc<dyn Hook>) -> Self {
        Self(self.0.with_hook(hook))
    }

    /// Its notifications.
    pub fn wakes(&self) -> watch::Receiver<Wakes> {
        self.0.wakes().subscribe()
    }

    /// Stores a job on its shelf. Like the other callers' methods, it takes effect at once.
    pub fn submit(&self, submission: Submission) -> JobId {
        let id = self.0.at_once(|state, now| {
            let tables = &mut state.tables;
            let after = submission.spec.after.clone();
            let id = tables.jobs.submit(submission, now);
            tables.dependencies.replace(id, &after, now);
            id
        });
        self.0.wakes().send_modify(|it| it.shelves += 1);
        id
    }

    /// Returns false if the API would refuse it, as it does any control of a finished job.
    pub fn control(&self, job: JobId, control: Control) -> bool {
        let is_taken = self.0.at_once(|state, now| {
            let tables = &mut state.tables;
            (control == Control::Cancel && tables.jobs.cancel_shelved(job, now))
                || (tables.jobs.get(job)).is_some_and(|row| tables.controls.ask(row, control))
        });
        self.notify_of_control();
        is_taken
    }

    pub fn pause_queue(&self, queue: QueueName) {
        (self.0).at_once(|state, _| state.tables.queues.pause(queue));
        self.notify_of_control();
    }

    pub fn reserve_nodes(&self, cluster: ClusterName, reservation: NodeReservation) {
        (self.0).at_once(|state, _| state.tables.queues.reserve(cluster, reservation));
        self.notify_of_control();
    }

    /// Makes these jobs the parties to a joint reservation that is in this state.
    pub fn set_verdict(&self, parties: &[JobId], verdict: &Verdict) {
        (self.0).at_once(|state, _| state.tables.jobs.set_verdict(parties, verdict));
        self.notify_of_control();
    }

    /// Says that a matcher is alive, or is leaving.
    pub fn enlist(&self, address: &str, is_leaving: bool) {
        (self.0).at_once(|state, now| state.tables.matchers.enlist(address, is_leaving, now));
    }

    /// Returns the id of the dry run.
    pub fn ask_dry_run(&self, cluster: ClusterName, reports: Vec<Report>) -> i64 {
        let id = (self.0).at_once(|state, now| state.tables.dry_runs.ask(cluster, reports, now));
        self.0.wakes().send_modify(|it| it.dry_runs += 1);
        id
    }

    pub fn dry_run_answer(&self, id: i64) -> Option<Vec<v1::Forecast>> {
        (self.0).at_once(|state, _| state.tables.dry_runs.answer_to(id))
    }

    /// Every job as it is committed, by id.
    pub fn jobs(&self) -> Vec<JobRow> {
        (self.0).at_once(|state, _| state.tables.jobs.all().cloned().collect())
    }

    pub fn job(&self, id: JobId) -> Option<JobRow> {
        (self.0).at_once(|state, _| state.tables.jobs.get(id).cloned())
    }

    /// What is charged to each account now.
    pub fn holdings(&self) -> Vec<Holding> {
        (self.0).at_once(|state, _| state.tables.usage.holdings().collect())
    }

    /// Each write of a job that a constraint has refused. A leader that works should cause none.
    pub fn refusals(&self) -> Vec<String> {
        (self.0).at_once(|state, _| state.refusals.clone())
    }

    fn notify_of_control(&self) {
        self.0.wakes().send_modify(|it| it.controls += 1);
    }
}
