//! The model as a fixture, on tokio's paused clock.

mod leader;

use std::{sync::Arc, time::Duration};

use sluice_model::{ClusterName, JobId, NodeReservation, Report, Time};
use sluice_proto::v1;
use sluice_queue::term::{Clock, Store, Verdict, Wakes};
use tokio::{sync::watch, time::Instant};
use tonic::async_trait;

use crate::{Control, ModelStore, Submission, contract::Fixture};

pub(crate) struct Model {
    clock: Clock,
    store: ModelStore,
}

impl Model {
    pub(crate) fn new() -> Self {
        let began = Instant::now();
        let clock: Clock = Arc::new(move || Time(1_800_000_000_000) + began.elapsed());
        Self {
            store: ModelStore::new(clock.clone()),
            clock,
        }
    }
}

#[async_trait]
impl Fixture for Model {
    fn store(&self) -> &dyn Store {
        &self.store
    }

    fn now(&self) -> Time {
        (self.clock)()
    }

    async fn age(&self, by: Duration) {
        tokio::time::advance(by).await;
    }

    fn wakes(&self) -> watch::Receiver<Wakes> {
        self.store.wakes()
    }

    async fn submit(&self, submission: Submission) -> JobId {
        self.store.submit(submission)
    }

    async fn control(&self, job: JobId, control: Control) {
        assert!(self.store.control(job, control));
    }

    async fn pause_queue(&self, queue: &str) {
        self.store.pause_queue(queue.into());
    }

    async fn reserve_nodes(&self, cluster: ClusterName, reservation: NodeReservation) {
        self.store.reserve_nodes(cluster, reservation);
    }

    async fn set_verdict(&self, parties: &[JobId], verdict: &Verdict) {
        self.store.set_verdict(parties, verdict);
    }

    async fn enlist(&self, address: &str, is_leaving: bool) {
        self.store.enlist(address, is_leaving);
    }

    async fn ask_dry_run(&self, cluster: ClusterName, reports: Vec<Report>) -> i64 {
        self.store.ask_dry_run(cluster, reports)
    }

    async fn dry_run_answer(&self, id: i64) -> Option<Vec<v1::Forecast>> {
        self.store.dry_run_answer(id)
    }
}
