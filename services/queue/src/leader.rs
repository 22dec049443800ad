//! One term as the leader of a cluster's pools, which lasts as long as its controller's stream.
//!
//! Every turn is: hear, settle, commit, tell. Whatever arrives during a commit joins the next
//! turn, so batches grow with the load and an idle cluster adds no delay.

use std::{
    convert::Infallible,
    mem,
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt};
use sluice_model::{InventoryChange, PoolName, Report, Time};
use sluice_proto::internal;
use sluice_runtime::{Context, now};
use tokio::sync::{mpsc, watch};
use tonic::{Status, Streaming, transport::Channel};

use crate::{
    Config,
    batches::{batches, next_batch},
    cluster::{Cluster, Creation, Outbox, Survey},
    dealer::Dealer,
    forecast::Forecaster,
    job::CreationFailure,
    matcher::{Matchers, Word},
    outlook::Outlook,
    refresh::Refresher,
    restore,
    roam::Roaming,
    stock::{self, Restocker},
    store::{self, Changes, Lease, Wakes},
    telemetry,
};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// Shorter than the lease by two heartbeats, so that a controller stops before its successor starts.
const CONTROLLER_LEASE_MILLIS: u32 = (Lease::LIFE.as_millis() - 2 * HEARTBEAT.as_millis()) as u32;

/// While the controller has this many binds to do it cannot run dry, so turns can wait for fuller
/// batches, which leaves the CPU to the API server.
const BUSY_BINDS: usize = 128;
const BUSY_PAUSE: Duration = Duration::from_millis(40);

/// A plan that comes within this shares the commit of the jobs that it places.
const PLAN_WAIT: Duration = Duration::from_millis(2);

/// Bounds a turn's intake, so that a flood of reports cannot put off the commit.
const MOST_MESSAGES_PER_TURN: usize = 1024;

/// Each may be a mebibyte.
const MOST_MANIFESTS_AT_ONCE: usize = 64;

pub(crate) type Responses = mpsc::Sender<Result<internal::SyncResponse, Status>>;

impl From<store::Error> for Status {
    fn from(error: store::Error) -> Self {
        match error {
            store::Error::Taken => Self::failed_precondition(error.to_string()),
            store::Error::PoolTaken(_) => Self::permission_denied(error.to_string()),
            _ => Self::unavailable(error.to_string()),
        }
    }
}

fn hung_up() -> Status {
    Status::cancelled("the controller closed its stream")
}

pub(crate) struct Term {
    pub(crate) pools: Vec<PoolName>,
    pub(crate) is_home: bool,
    pub(crate) context: Context,
    pub(crate) notified: watch::Receiver<Wakes>,
    pub(crate) lease: Lease,
    pub(crate) requests: Streaming<internal::SyncRequest>,
    pub(crate) responses: Responses,
}

impl Term {
    /// Returns why it ended.
    pub(crate) async fn run(self, config: &Config, matcher: Channel) -> Status {
        let (lease, responses) = (self.lease.clone(), self.responses.clone());
        let Err(status) = tokio::select! {
            ended = self.lead(config, matcher) => ended,
            ended = keep_lease(&lease, &responses) => ended,
            () = responses.closed() => Err(hung_up()),
        };
        status
    }

    async fn lead(self, config: &Config, matcher: Channel) -> Result<Infallible, Status> {
        let open_jobs = self.lease.open_jobs().await?;
        tracing::info!(open_jobs = open_jobs.len(), "leading");
        let avoided = self.lease.avoided_nodes().await?;
        let probations = self.lease.probations().await?;
        let run_histories = self.lease.run_histories().await?;
        let mut leading = telemetry::Leading::begin();
        let mut leader = Leader {
            cluster: Cluster::new(config.timing(), config.window.get(), open_jobs),
            forecaster: Forecaster::new(),
            outlook: Outlook::default(),
            dealer: Dealer::new(self.context.clone()),
            roaming: Roaming::default(),
            matchers: Matchers::new(matcher),
            restocker: Restocker::default(),
            wakes: Wakes::default(),
            refresher: Refresher::new(self.is_home, config.half_life),
            heard: Vec::new(),
            term: self,
            surveyed: Vec::new(),
            received: 0,
            acknowledged: 0,
        };
        leader.cluster.remember_avoided(avoided);
        leader.cluster.remember_probations(probations);
        leader.cluster.remember_run_histories(run_histories);
        for pool in &leader.term.pools {
            leader.cluster.add_pool(pool.clone());
        }
        // Nothing is settled, let alone placed, until all existing usage is known.
        loop {
            let request = leader.term.requests.next().await;
            if leader.absorb(request)? {
                break;
            }
        }
        restore::catch_up(&mut leader.cluster, &leader.term.lease, now()).await?;
        loop {
            leader.turn().await?;
            leading.show(
                leader.cluster.avoided_nodes(),
                leader.cluster.jobs_set_aside(),
            );
            leader.listen().await?;
        }
    }
}

async fn keep_lease(lease: &Lease, responses: &Responses) -> Result<Infallible, Status> {
    loop {
        respond(responses, internal::SyncResponse::default()).await?;
        tokio::time::sleep(HEARTBEAT).await;
        lease.renew().await?;
    }
}

async fn respond(
    responses: &Responses,
    mut response: internal::SyncResponse,
) -> Result<(), Status> {
    response.lease_millis = CONTROLLER_LEASE_MILLIS;
    responses.send(Ok(response)).await.map_err(|_| hung_up())
}

struct Leader {
    term: Term,
    cluster: Cluster,
    matchers: Matchers,
    refresher: Refresher,
    restocker: Restocker,
    dealer: Dealer,
    roaming: Roaming,
    forecaster: Forecaster,
    outlook: Outlook,
    /// Those that have been acted on.
    wakes: Wakes,
    heard: Vec<Word>,
    surveyed: Vec<Survey>,
    received: u64,
    acknowledged: u64,
}

impl Leader {
    /// Returns whether the request completed the snapshot.
    fn absorb(
        &mut self,
        request: Option<Result<internal::SyncRequest, Status>>,
    ) -> Result<bool, Status> {
        let request = request.ok_or_else(hung_up)??;
        for change in request.inventory {
            match InventoryChange::try_from(change).map(|it| self.refresher.intercept(it)) {
                Ok(Some(change)) => self.cluster.change_inventory(change),
                Ok(None) => {}
                Err(error) => tracing::error!(%error, "skipping a change of inventory"),
            }
        }
        for report in request.reports {
            // One workload that cannot be read must not stall the rest.
            match Report::try_from(report) {
                Ok(report) => self.cluster.observe(report),
                Err(error) => tracing::error!(%error, "skipping a report"),
            }
        }
        for failure in request.creation_failures {
            if let Some((attempt_token, reason)) = failure.attempt_token.zip(failure.reason) {
                self.cluster.hear_failure(CreationFailure {
                    attempt_token: attempt_token.into(),
                    reason: reason.try_into()?,
                    lasting: failure.lasting,
                });
            }
        }
        self.received = request.sequence;
        Ok(request.synced)
    }

    fn heed_wakes(&mut self) {
        let wakes = *self.term.notified.borrow_and_update();
        let before = mem::replace(&mut self.wakes, wakes);
        if wakes.controls != before.controls {
            self.refresher.hurry();
        }
        if wakes.shelves != before.shelves {
            self.restocker.hurry();
        }
        if wakes.questions != before.questions {
            self.forecaster.hurry();
        }
    }

    /// Waits until there is something to do, and takes in all that has arrived by then.
    async fn listen(&mut self) -> Result<(), Status> {
        if self.cluster.unconfirmed_binds() >= BUSY_BINDS {
            tokio::time::sleep(BUSY_PAUSE).await;
        }
        let wakes = [
            self.cluster.wake_at(),
            self.matchers.wake_at(&self.cluster),
            Some(self.restocker.due_at(&self.cluster)),
            Some(self.dealer.due_at().min(self.roaming.due_at())),
        ];
        let wake_at = wakes
            .into_iter()
            .flatten()
            .fold(self.refresher.due_at(), Time::min);
        // Capped, because the wall clock may be stepped while we sleep.
        let pause = wake_at.since(now()).min(Duration::from_secs(5));
        tokio::select! {
            request = self.term.requests.next() => drop(self.absorb(request)?),
            next = self.matchers.next() => self.heard.extend(next),
            Ok(()) = self.term.notified.changed() => {}
            () = self.forecaster.answered() => {}
            () = tokio::time::sleep(pause) => {}
        }
        self.heed_wakes();
        for _ in 0..MOST_MESSAGES_PER_TURN {
            let Some(request) = self.term.requests.next().now_or_never() else {
                break;
            };
            self.absorb(request)?;
        }
        while let Some(Some(heard)) = self.matchers.next().now_or_never() {
            self.heard.push(heard);
        }
        Ok(())
    }

    async fn turn(&mut self) -> Result<(), Status> {
        let (cluster, lease) = (&mut self.cluster, &self.term.lease);
        if let Some((pools, nodes)) = cluster.take_survey(now()) {
            if pools != self.surveyed {
                lease.put_pools(&pools).await?;
                self.surveyed = pools;
            }
            lease.put_nodes(&nodes).await?;
        }
        if self.roaming.run(cluster, lease, now()).await? {
            self.refresher.hurry();
        }
        self.refresher.run(cluster, lease, now()).await?;
        if self.dealer.due_at() <= now() {
            self.matchers.explain_silence(cluster, now());
        }
        self.dealer
            .run(cluster, &mut self.matchers, lease, now())
            .await?;
        let arrivals = stock::sort_out(cluster.take_arrivals(), cluster, lease).await?;
        self.restocker.run(cluster, lease, now()).await?;
        if !arrivals.is_empty() {
            let (ids, now) = (lease.new_ids(arrivals.len()).await?, now());
            for (id, report) in ids.into_iter().zip(arrivals) {
                cluster.admit(id, report, now);
            }
        }
        if self.heard.is_empty() && cluster.preview(now()) && self.matchers.ask(cluster, now()) {
            let plan = tokio::time::timeout(PLAN_WAIT, self.matchers.next()).await;
            self.heard.extend(plan.ok().flatten());
        }
        self.decide_and_commit().await?;
        let outbox = self.cluster.committed(now());
        self.matchers.ask(&mut self.cluster, now());
        self.order_creations(&outbox.creations).await?;
        self.tell_controller(outbox).await?;
        let probations = self.cluster.take_probation_changes();
        self.term.lease.put_probations(&probations).await?;
        (self.outlook).run(&mut self.cluster, &self.term.lease, now())?;
        Ok(self
            .forecaster
            .run(&self.cluster, &self.matchers, &self.term.lease)
            .await?)
    }

    async fn order_creations(&mut self, wanted: &[Creation]) -> Result<(), Status> {
        for wanted in wanted.chunks(MOST_MANIFESTS_AT_ONCE) {
            for creations in batches(self.term.lease.creations(wanted).await?.into_iter()) {
                let response = internal::SyncResponse {
                    creations,
                    ..Default::default()
                };
                respond(&self.term.responses, response).await?;
            }
        }
        Ok(())
    }

    async fn decide_and_commit(&mut self) -> Result<(), store::Error> {
        let (cluster, lease) = (&mut self.cluster, &self.term.lease);
        cluster.settle(now());
        let limited = cluster.limits_on(self.heard.iter().flat_map(|it| it.heard.starts()));
        let mut commit = None;
        if !limited.is_empty() {
            let commit = commit.insert(lease.begin().await?);
            cluster.set_remote(commit.lock_quotas(&limited).await?);
        }
        for heard in self.heard.drain(..) {
            self.matchers.hear(heard, cluster, now());
        }
        cluster.settle(now());
        let roamers = cluster.uncommitted_roamers();
        if !roamers.is_empty() {
            let commit = match &mut commit {
                Some(commit) => commit,
                None => commit.insert(lease.begin().await?),
            };
            for id in commit.lock_roamers(&roamers).await? {
                cluster.forget(id, now());
            }
        }
        let mut changes = Changes {
            holdings: cluster.take_holdings(),
            jobs: cluster.uncommitted(),
            applied: mem::take(&mut self.refresher.applied),
        };
        let mut commit = match commit {
            Some(commit) => commit,
            None if changes.is_empty() => return Ok(()),
            None => lease.begin().await?,
        };
        let began = Instant::now();
        let refused = commit.write(&mut changes).await?;
        commit.finish().await?;
        telemetry::committed(&changes, began);
        for (id, error) in refused {
            cluster.set_aside(id, &error, now());
        }
        self.refresher.note_commit(cluster, now());
        Ok(())
    }

    async fn tell_controller(&mut self, outbox: Outbox) -> Result<(), Status> {
        let mut orders = outbox.orders.iter().map(internal::Order::from);
        let mut notices = outbox.notices.iter().map(internal::Notice::from);
        let mut progress = outbox.progress.iter().map(internal::Progress::from);
        let committed = match self.cluster.has_arrivals() {
            true => self.acknowledged,
            false => self.received,
        };
        loop {
            let statuses = self.refresher.changed_statuses.drain(..);
            let response = internal::SyncResponse {
                orders: next_batch(&mut orders),
                notices: next_batch(&mut notices),
                queues: statuses.map(|status| (&status).into()).collect(),
                progress: next_batch(&mut progress),
                committed,
                ..Default::default()
            };
            let is_empty = response.orders.is_empty()
                && response.notices.is_empty()
                && response.queues.is_empty()
                && response.progress.is_empty();
            if is_empty && self.acknowledged == committed {
                return Ok(());
            }
            self.acknowledged = committed;
            respond(&self.term.responses, response).await?;
        }
    }
}
