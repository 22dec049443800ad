//! Once a second, and when notified, brings the working copy up to date with what others write to the
//! database: queues, controls, dependencies, joint reservations and other clusters' usage. It writes
//! this cluster's usage and backlog for them in turn.

use std::{collections::BTreeMap, mem, time::Duration};

use sluice_model::{QueueName, Time};

use super::queues::QueueMirror;
use crate::{
    cluster::Cluster,
    term::{Backlog, Error, Lease, StoredJob, Version},
};

const PERIOD: Duration = Duration::from_secs(1);
/// How soon it runs after a commit that may have ended or added a job that others wait for.
const DEPENDENCY_DELAY: Duration = Duration::from_millis(200);
const LONGEST_USAGE_PERIOD: Duration = Duration::from_secs(10);

pub(super) struct Refresher {
    half_life: Duration,
    due_at: Time,
    usage_due_at: Time,
    tenancy_version: i64,
    /// As last written.
    backlog: Option<BTreeMap<QueueName, Backlog>>,
    /// Whether this term has made a commit. Until then, the working copy's counts are incomplete.
    has_committed: bool,
    /// The overrides that jobs have been given since the last commit.
    applied: Vec<Version>,
}

impl Refresher {
    pub(super) fn new(half_life: Duration) -> Self {
        Self {
            half_life,
            due_at: Time(0),
            usage_due_at: Time(0),
            tenancy_version: 0,
            backlog: None,
            has_committed: false,
            applied: Vec::new(),
        }
    }

    pub(super) fn hurry(&mut self) {
        self.due_at = Time(0);
    }

    pub(super) fn due_at(&self) -> Time {
        self.due_at
    }

    /// The overrides for the next commit to mark as applied.
    pub(super) fn take_applied(&mut self) -> Vec<Version> {
        mem::take(&mut self.applied)
    }

    pub(super) fn note_commit(&mut self, cluster: &Cluster, now: Time) {
        self.has_committed = true;
        if cluster.dependents.has_any_to_ask_about() {
            self.due_at = self.due_at.min(now + DEPENDENCY_DELAY);
        }
    }

    pub(super) async fn poll(
        &mut self,
        cluster: &mut Cluster,
        queues: &mut QueueMirror,
        lease: &dyn Lease,
        now: Time,
    ) -> Result<(), Error> {
        if now < self.due_at {
            return Ok(());
        }
        self.due_at = now + PERIOD;
        queues.write_definitions(lease).await?;
        if let Some(stored) = lease.tenancy_since(self.tenancy_version).await? {
            self.tenancy_version = stored.version;
            cluster.set_tenancy(stored.into_tenancy());
        }
        self.read_controls(cluster, lease).await?;
        read_dependencies(cluster, lease).await?;
        read_verdicts(cluster, lease).await?;
        cluster.set_remote(lease.held_elsewhere().await?);
        self.record_usage(cluster, lease, now).await?;
        if self.has_committed {
            self.write_backlog(cluster, lease).await?;
            queues.update_statuses(cluster, lease).await?;
        }
        Ok(())
    }

    /// A shelved job that has been given a control is taken out of its turn, to obey it.
    async fn read_controls(
        &mut self,
        cluster: &mut Cluster,
        lease: &dyn Lease,
    ) -> Result<(), Error> {
        let overrides = lease.overrides(!self.has_committed).await?;
        let jobs = overrides.iter().map(|((job, _), _)| *job);
        let absent: Vec<_> = jobs.filter(|&job| !cluster.has_job(job)).collect();
        if !absent.is_empty() {
            cluster.unshelve(StoredJob::into_jobs(lease.unshelve_these(&absent).await?));
        }
        for (version, overrides) in overrides {
            cluster.set_overrides(version.0, overrides);
            self.applied.push(version);
        }
        Ok(())
    }

    async fn record_usage(
        &mut self,
        cluster: &mut Cluster,
        lease: &dyn Lease,
        now: Time,
    ) -> Result<(), Error> {
        if now < self.usage_due_at {
            return Ok(());
        }
        self.usage_due_at = now + (self.half_life / 4).min(LONGEST_USAGE_PERIOD);
        match lease.record_usage(self.half_life).await {
            // What has accrued stays in the holdings, for the next try.
            Err(error) if error.is_refusal() => tracing::error!(%error, "usage was not recorded"),
            past => cluster.set_past(past?),
        }
        Ok(())
    }

    async fn write_backlog(&mut self, cluster: &Cluster, lease: &dyn Lease) -> Result<(), Error> {
        if self.backlog.as_ref() != Some(cluster.backlog()) {
            lease.put_backlog(cluster.backlog()).await?;
            self.backlog = Some(cluster.backlog().clone());
        }
        Ok(())
    }
}

async fn read_dependencies(cluster: &mut Cluster, lease: &dyn Lease) -> Result<(), Error> {
    let dependents = cluster.dependents.take_to_ask_about();
    if dependents.is_empty() {
        return Ok(());
    }
    let answers = lease.dependencies(&dependents).await?;
    let open = (answers.values().flat_map(BTreeMap::values)).filter(|it| it.outcome.is_none());
    let not_in_memory = Vec::from_iter(open.map(|it| it.on).filter(|&id| !cluster.has_job(id)));
    let prospects = lease.prospects(&not_in_memory).await?;
    cluster.set_dependencies(&dependents, answers, &prospects);
    Ok(())
}

async fn read_verdicts(cluster: &mut Cluster, lease: &dyn Lease) -> Result<(), Error> {
    let parties = Vec::from_iter(cluster.parties().iter().copied());
    if !parties.is_empty() {
        for (job, verdict) in lease.verdicts(&parties).await? {
            cluster.set_verdict(job, verdict);
        }
    }
    Ok(())
}
