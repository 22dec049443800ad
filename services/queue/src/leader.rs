//! The leader of one cluster, for one term. It listens, takes a [turn](Leader::turn), and listens again.
//!
//! The [`Cluster`] decides everything about jobs, and does no I/O. This module and its helpers carry
//! things to it and from it. Whatever arrives during one turn joins the next, so batches grow with the
//! load, and an idle cluster adds no delay.

mod batches;
mod commit;
mod controller;
mod dry_runs;
mod estimates;
mod inventory;
mod matchers;
mod migration;
mod prefetch;
mod queues;
mod refresh;
mod restore;
mod run;
mod shard_assigner;
mod sharding;
mod tasks;

use std::{convert::Infallible, mem, sync::Arc, time::Duration};

use futures::FutureExt;
use sluice_model::Time;
use tokio::sync::watch;
use tonic::Status;

use self::{
    commit::Commit,
    controller::{ControllerLink, Update},
    dry_runs::DryRuns,
    estimates::Estimates,
    inventory::InventoryWriter,
    matchers::Matchers,
    migration::Migration,
    prefetch::Prefetcher,
    queues::QueueMirror,
    refresh::Refresher,
    shard_assigner::ShardAssigner,
    tasks::Tasks,
};
use crate::{
    cluster::Cluster,
    telemetry,
    term::{Clock, Error, Lease, Requests, Responses, StoredJob, Term, Wakes},
};

/// While the controller has this many binds to do it cannot run dry, so turns can wait for fuller
/// batches, which leaves the CPU to the API server.
const BUSY_BINDS: usize = 128;
const BUSY_PAUSE: Duration = Duration::from_millis(40);

/// How long a small turn waits for a plan, so that one commit can both store its jobs and place them.
const PLAN_WAIT: Duration = Duration::from_millis(2);

/// Bounds a turn's intake, so that a flood of reports cannot put off the commit.
const MOST_MESSAGES_PER_TURN: usize = 1024;

/// No sleep is longer, because the wall clock may be stepped meanwhile.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);

/// Manifests are read in groups of this many, since each may be as large as a mebibyte.
const MOST_MANIFESTS_AT_ONCE: usize = 64;

pub(crate) struct Leader {
    clock: Clock,
    lease: Arc<dyn Lease>,
    cluster: Cluster,
    controller: ControllerLink,
    matchers: Matchers,
    wakes: watch::Receiver<Wakes>,
    /// The counts of notifications when they were last looked at.
    heeded: Wakes,
    inventory: InventoryWriter,
    migration: Migration,
    queues: QueueMirror,
    refresher: Refresher,
    shard_assigner: ShardAssigner,
    prefetcher: Prefetcher,
    estimates: Estimates,
    dry_runs: DryRuns,
}

impl Leader {
    /// Returns why the term ended.
    pub(crate) async fn lead(
        term: &Term,
        requests: Requests,
        responses: Responses,
        tasks: Tasks,
    ) -> Result<Infallible, Status> {
        let cluster = load(term).await?;
        let mut leading = telemetry::Leading::begin();
        let mut leader = Self::new(
            term,
            cluster,
            ControllerLink::new(requests, responses),
            tasks,
        );
        leader.await_snapshot().await?;
        loop {
            leader.turn().await?;
            let cluster = &leader.cluster;
            leading.show(cluster.avoided_nodes(), cluster.jobs_set_aside());
            leader.listen().await?;
        }
    }

    fn new(term: &Term, cluster: Cluster, controller: ControllerLink, tasks: Tasks) -> Self {
        let (replica, lease) = (&term.replica, &term.lease);
        Self {
            clock: replica.clock.clone(),
            lease: lease.clone(),
            cluster,
            controller,
            matchers: Matchers::new(replica.matchers.clone(), tasks.clone()),
            wakes: replica.wakes.clone(),
            heeded: Wakes::default(),
            inventory: InventoryWriter::default(),
            migration: Migration::default(),
            queues: QueueMirror::new(term.is_home),
            refresher: Refresher::new(replica.config.half_life),
            shard_assigner: ShardAssigner::default(),
            prefetcher: Prefetcher::default(),
            estimates: Estimates::new(lease.clone(), tasks.clone()),
            dry_runs: DryRuns::new(lease.clone(), replica.matchers.clone(), tasks),
        }
    }

    /// Nothing is decided, let alone placed, until all existing usage is known.
    async fn await_snapshot(&mut self) -> Result<(), Status> {
        loop {
            let update = self.controller.next().await?;
            let completes_snapshot = update.completes_snapshot;
            self.absorb(update);
            if completes_snapshot {
                break;
            }
        }
        Ok(restore::catch_up(&mut self.cluster, &*self.lease, (self.clock)()).await?)
    }

    /// Waits until there is something to do, and takes in all that has arrived by then.
    async fn listen(&mut self) -> Result<(), Status> {
        if self.cluster.unconfirmed_binds() >= BUSY_BINDS {
            tokio::time::sleep(BUSY_PAUSE).await;
        }
        let pause = self.wake_at().since((self.clock)()).min(LONGEST_SLEEP);
        // Whichever comes first, all are then looked at, so the order starves none.
        tokio::select! {
            biased;
            update = self.controller.next() => self.absorb(update?),
            () = self.matchers.receive() => {}
            Ok(()) = self.wakes.changed() => {}
            () = self.dry_runs.answered() => {}
            () = tokio::time::sleep(pause) => {}
        }
        for _ in 0..MOST_MESSAGES_PER_TURN {
            match self.controller.next().now_or_never() {
                Some(update) => self.absorb(update?),
                None => break,
            }
        }
        while self.matchers.receive().now_or_never().is_some() {}
        self.dry_runs.answered().now_or_never();
        self.heed_wakes();
        Ok(())
    }

    /// When a turn is next due, if nothing arrives.
    fn wake_at(&self) -> Time {
        let periodic = (self.refresher.due_at())
            .min(self.prefetcher.due_at(&self.cluster))
            .min(self.shard_assigner.due_at())
            .min(self.migration.due_at());
        let timers = [self.cluster.wake_at(), self.matchers.wake_at(&self.cluster)];
        timers.into_iter().flatten().fold(periodic, Time::min)
    }

    fn absorb(&mut self, update: Update) {
        for change in update.inventory {
            match self.queues.intercept(change) {
                Some(change) => self.cluster.change_inventory(change),
                None if self.queues.has_unwritten_definitions() => self.refresher.hurry(),
                None => {}
            }
        }
        for report in update.reports {
            self.cluster.observe(report);
        }
        for failure in update.creation_failures {
            self.cluster.hear_failure(failure);
        }
    }

    fn heed_wakes(&mut self) {
        let wakes = *self.wakes.borrow_and_update();
        let before = mem::replace(&mut self.heeded, wakes);
        if wakes.controls != before.controls {
            self.refresher.hurry();
        }
        if wakes.shelves != before.shelves {
            self.prefetcher.hurry();
        }
        if wakes.dry_runs != before.dry_runs {
            self.dry_runs.hurry();
        }
    }

    /// One turn. If any step fails, the term ends, and with it all that was not committed.
    async fn turn(&mut self) -> Result<(), Status> {
        // First, so that the decisions below obey the latest queues and controls.
        self.exchange_with_store().await?;
        // Before any plan is taken, since a new job may have pods that already use nodes.
        self.take_in_jobs().await?;
        // Safe before the commit, because a matcher only proposes.
        self.await_quick_plan().await;
        self.decide_and_commit().await?;
        // Only now, so that Kubernetes never holds a pod that the database does not know of.
        self.act().await?;
        // Last, because no pod should wait for any of this.
        Ok(self.publish_advice().await?)
    }

    /// Shares nodes, remote jobs, queues, controls and matchers with other replicas. Each helper has a
    /// period of its own, so in most turns this makes no call.
    async fn exchange_with_store(&mut self) -> Result<(), Error> {
        let (cluster, lease, now) = (&mut self.cluster, &*self.lease, &self.clock);
        self.inventory.write(cluster, lease, now()).await?;
        // Before the refresh, which then reads the controls and dependencies of the jobs that came.
        if self.migration.adopt(cluster, lease, now()).await? {
            self.refresher.hurry();
        }
        self.migration.poll(cluster, lease, now()).await?;
        (self.refresher.poll(cluster, &mut self.queues, lease, now())).await?;
        if self.shard_assigner.due_at() <= now() {
            self.matchers.explain_silence(cluster, now());
        }
        (self
            .shard_assigner
            .poll(cluster, &mut self.matchers, lease, now()))
        .await
    }

    /// Gives a job to each workload that has none, and takes submitted jobs from their shelves.
    async fn take_in_jobs(&mut self) -> Result<(), Error> {
        let (cluster, lease, now) = (&mut self.cluster, &*self.lease, &self.clock);
        let arrivals = prefetch::match_to_stored(cluster.take_arrivals(), cluster, lease).await?;
        self.prefetcher.poll(cluster, lease, now()).await?;
        if !arrivals.is_empty() {
            let (ids, now) = (lease.new_ids(arrivals.len()).await?, now());
            for (id, report) in ids.into_iter().zip(arrivals) {
                cluster.admit(id, report, now);
            }
        }
        Ok(())
    }

    /// Shows a small turn's jobs to their matchers, and waits a moment for a plan.
    async fn await_quick_plan(&mut self) {
        let (cluster, now) = (&mut self.cluster, &self.clock);
        if !self.matchers.has_events()
            && cluster.preview(now())
            && self.matchers.ask(cluster, now())
        {
            let _ = tokio::time::timeout(PLAN_WAIT, self.matchers.receive()).await;
        }
    }

    /// Moves jobs on, takes the matchers' proposals, and writes the outcome in one transaction.
    async fn decide_and_commit(&mut self) -> Result<(), Error> {
        let (cluster, now) = (&mut self.cluster, &self.clock);
        let mut commit = Commit::new(&*self.lease);
        // Reports first, so that a proposal is refused if its job or its nodes have changed.
        cluster.settle(now());
        // A limit is checked under its queue's lock, so that two clusters cannot pass it together.
        let limited = cluster.limits_on(self.matchers.proposed_starts());
        if !limited.is_empty() {
            cluster.set_remote(commit.transaction().await?.lock_quotas(&limited).await?);
        }
        self.matchers.apply_events(cluster, now());
        cluster.settle(now());
        // Whichever cluster locks a migratable job's row first has the job.
        let migratable = cluster.uncommitted_migratable_jobs();
        if !migratable.is_empty() {
            let transaction = commit.transaction().await?;
            for id in transaction.lock_migratable(&migratable).await? {
                cluster.forget(id, now());
            }
        }
        if let Some(refused) = commit
            .finish(cluster, self.refresher.take_applied())
            .await?
        {
            for (id, error) in refused {
                cluster.set_aside(id, &error, now());
            }
            self.refresher.note_commit(cluster, now());
        }
        Ok(())
    }

    /// Tells matchers and the controller what has been committed. Matchers go first, so that they plan
    /// while the rest is sent.
    async fn act(&mut self) -> Result<(), Status> {
        let (cluster, now) = (&mut self.cluster, &self.clock);
        let outbox = cluster.committed(now());
        self.matchers.ask(cluster, now());
        for wanted in outbox.creations.chunks(MOST_MANIFESTS_AT_ONCE) {
            let creations = self.lease.creations(wanted).await?;
            self.controller.order_creations(creations).await?;
        }
        // A report that is still waiting for its job has not been committed.
        let is_all_committed = !cluster.has_arrivals();
        let statuses = self.queues.take_changed_statuses();
        (self.controller.tell(outbox, statuses, is_all_committed)).await
    }

    /// Stores what a successor or a user would like to know, and answers dry runs.
    async fn publish_advice(&mut self) -> Result<(), Error> {
        let (cluster, now) = (&mut self.cluster, &self.clock);
        let probations = cluster.take_probation_changes();
        if !probations.is_empty() {
            self.lease.put_probations(&probations).await?;
        }
        self.estimates.poll(cluster, now())?;
        self.dry_runs.poll(cluster, &self.matchers, now()).await
    }
}

/// The working copy, as the previous leader left it in the database.
async fn load(term: &Term) -> Result<Cluster, Error> {
    let (config, lease) = (&term.replica.config, &term.lease);
    let open_jobs = StoredJob::into_jobs(lease.open_jobs().await?);
    tracing::info!(open_jobs = open_jobs.len(), "leading");
    let mut cluster = Cluster::new(config.timing(), config.window.get(), open_jobs);
    cluster.remember_avoided(lease.avoided_nodes().await?);
    cluster.remember_probations(lease.probations().await?);
    cluster.remember_run_histories(lease.run_histories().await?);
    for pool in &term.pools {
        cluster.add_pool(pool.clone());
    }
    Ok(cluster)
}
