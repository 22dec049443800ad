//! Answers dry runs. Each is planned on a stream of its own, so it disturbs no real plan.

use std::{collections::BTreeMap, mem, sync::Arc, time::Duration};

use futures::{StreamExt, future, stream};
use sluice_model::Time;
use sluice_proto::v1;
use tonic::Status;

use super::{
    matchers::{Matchers, PoolUpdate},
    tasks::{Task, Tasks},
};
use crate::{
    cluster::{Cluster, Trial},
    forecast::forecasts,
    term::{Dial, DryRun, Error, Lease},
};

const TIMEOUT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_secs(1);

/// Takes one at a time, since each costs a matcher a whole snapshot.
pub(super) struct DryRuns {
    lease: Arc<dyn Lease>,
    dial: Arc<dyn Dial>,
    tasks: Tasks,
    due_at: Time,
    working: Option<Task<()>>,
}

impl DryRuns {
    pub(super) fn new(lease: Arc<dyn Lease>, dial: Arc<dyn Dial>, tasks: Tasks) -> Self {
        Self {
            lease,
            dial,
            tasks,
            due_at: Time(0),
            working: None,
        }
    }

    pub(super) fn hurry(&mut self) {
        self.due_at = Time(0);
    }

    /// Returns when it has answered one, and so can take another.
    pub(super) async fn answered(&mut self) {
        match &mut self.working {
            Some(working) => working.await,
            None => future::pending().await,
        }
        (self.working, self.due_at) = (None, Time(0));
    }

    pub(super) async fn poll(
        &mut self,
        cluster: &Cluster,
        matchers: &Matchers,
        now: Time,
    ) -> Result<(), Error> {
        if self.working.is_some() || now < self.due_at {
            return Ok(());
        }
        self.due_at = now + POLL;
        let Some(DryRun { id, reports }) = self.lease.next_dry_run().await? else {
            return Ok(());
        };
        let trial = cluster.trial(reports, now);
        let addresses = Vec::from_iter(trial.snapshots.keys().map(|it| matchers.address_for(it)));
        let (lease, dial) = (self.lease.clone(), self.dial.clone());
        self.working = Some(self.tasks.start(async move {
            let planned = tokio::time::timeout(TIMEOUT, plan(trial, addresses, &*dial)).await;
            let forecasts = planned.ok().and_then(Result::ok).unwrap_or_default();
            if let Err(error) = lease.answer_dry_run(id, &forecasts).await {
                tracing::warn!(%error, "cannot answer a dry run");
            }
        }));
        Ok(())
    }
}

/// `addresses` has the matcher of each of the trial's pools, in order.
async fn plan(
    mut trial: Trial,
    addresses: Vec<Option<String>>,
    dial: &dyn Dial,
) -> Result<Vec<v1::Forecast>, Status> {
    let mut plans = BTreeMap::new();
    for ((pool, changes), address) in mem::take(&mut trial.snapshots).into_iter().zip(addresses) {
        let snapshot = PoolUpdate {
            pool: pool.clone(),
            changes,
            now: trial.now,
            explain: true,
        };
        let requests = stream::iter(snapshot.into_requests()).boxed();
        let plan = dial.open(address.as_deref(), requests).await?.next().await;
        let plan = plan.ok_or_else(|| Status::unavailable("the matcher gave no plan"))?;
        plans.insert(pool, plan?);
    }
    Ok(forecasts(&trial.entrants, &plans, trial.now))
}
