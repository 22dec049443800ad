//! Keeps a leader's working copy in step with what others write to the database, and the reverse:
//! queues, controls, dependencies, other clusters' usage, and accounts.

use std::{collections::BTreeMap, mem, time::Duration};

use sluice_model::{InventoryChange, QueueName, QueueStatus, Time};

use crate::{
    cluster::Cluster,
    store::{Error, Lease, Version},
    tenants::{Backlog, Specs},
};

const PERIOD: Duration = Duration::from_secs(1);
/// After a commit that may have ended or added a job that others wait for.
const DEPENDENCY_DELAY: Duration = Duration::from_millis(200);
const LONGEST_BOOKS_PERIOD: Duration = Duration::from_secs(10);

pub(crate) struct Refresher {
    half_life: Duration,
    /// The Queue resources. Absent unless this is the home cluster.
    defined: Option<Specs>,
    mirrored: bool,
    version: i64,
    due_at: Time,
    books_due_at: Time,
    /// As last written.
    backlog: Option<BTreeMap<QueueName, Backlog>>,
    has_committed: bool,
    statuses: BTreeMap<QueueName, QueueStatus>,
    /// For the next commit and the next response.
    pub(crate) applied: Vec<Version>,
    pub(crate) changed_statuses: Vec<QueueStatus>,
}

impl Refresher {
    pub(crate) fn new(is_home: bool, half_life: Duration) -> Self {
        Self {
            half_life,
            defined: is_home.then(Specs::new),
            mirrored: false,
            version: 0,
            due_at: Time(0),
            books_due_at: Time(0),
            backlog: None,
            has_committed: false,
            statuses: BTreeMap::new(),
            applied: Vec::new(),
            changed_statuses: Vec::new(),
        }
    }

    /// Keeps a change to the queues, which reaches the working copy through the database, and
    /// hands back any other.
    pub(crate) fn intercept(&mut self, change: InventoryChange) -> Option<InventoryChange> {
        let (name, spec) = match change {
            InventoryChange::PutQueue(spec) => (spec.name.clone(), Some(spec)),
            InventoryChange::RemoveQueue(name) => (name, None),
            other => return Some(other),
        };
        let defined = self.defined.as_mut()?;
        self.statuses.remove(&name);
        match spec {
            Some(spec) => defined.insert(name, spec),
            None => defined.remove(&name),
        };
        self.mirrored = false;
        self.hurry();
        None
    }

    pub(crate) fn hurry(&mut self) {
        self.due_at = Time(0);
    }

    pub(crate) fn due_at(&self) -> Time {
        self.due_at
    }

    pub(crate) fn note_commit(&mut self, cluster: &Cluster, now: Time) {
        self.has_committed = true;
        if cluster.dependents.has_any_to_ask_about() {
            self.due_at = self.due_at.min(now + DEPENDENCY_DELAY);
        }
    }

    pub(crate) async fn run(
        &mut self,
        cluster: &mut Cluster,
        lease: &Lease,
        now: Time,
    ) -> Result<(), Error> {
        if now < self.due_at {
            return Ok(());
        }
        self.due_at = now + PERIOD;
        if let Some(defined) = &self.defined
            && !mem::replace(&mut self.mirrored, true)
        {
            lease.put_queues(defined.clone()).await?;
        }
        if let Some(tenancy) = lease.tenancy_since(&mut self.version).await? {
            cluster.set_tenancy(tenancy);
        }
        let overrides = lease.overrides(!self.has_committed).await?;
        let jobs = overrides.iter().map(|((job, _), _)| *job);
        let absent: Vec<_> = jobs.filter(|&job| !cluster.has_job(job)).collect();
        cluster.unshelve(lease.unshelve_these(&absent).await?);
        for (version, overrides) in overrides {
            cluster.set_overrides(version.0, overrides);
            self.applied.push(version);
        }
        let dependents = cluster.dependents.take_to_ask_about();
        if !dependents.is_empty() {
            let answers = lease.dependencies(&dependents).await?;
            let open =
                (answers.values().flat_map(BTreeMap::values)).filter(|it| it.outcome.is_none());
            let afar = open.map(|it| it.on).filter(|&id| !cluster.has_job(id));
            let prospects = lease.prospects(afar.collect()).await?;
            cluster.set_dependencies(&dependents, answers, &prospects);
        }
        if !cluster.parties().is_empty() {
            for (job, verdict) in lease.verdicts(cluster.parties().iter().copied()).await? {
                cluster.set_verdict(job, verdict);
            }
        }
        cluster.set_remote(lease.held_elsewhere().await?);
        if self.books_due_at <= now {
            self.books_due_at = now + (self.half_life / 4).min(LONGEST_BOOKS_PERIOD);
            match lease.close_books(self.half_life).await {
                // What has accrued stays in the holdings, for the next try.
                Err(error) if error.is_refusal() => {
                    tracing::error!(%error, "usage was not recorded")
                }
                past => cluster.set_past(past?),
            }
        }
        if self.has_committed {
            self.share_backlog(cluster, lease).await?;
        }
        Ok(())
    }

    async fn share_backlog(&mut self, cluster: &Cluster, lease: &Lease) -> Result<(), Error> {
        if self.backlog.as_ref() != Some(cluster.backlog()) {
            lease.put_backlog(cluster.backlog()).await?;
            self.backlog = Some(cluster.backlog().clone());
        }
        if self.defined.is_some() {
            let statuses = cluster.statuses(&lease.backlog().await?);
            let changed = statuses
                .iter()
                .filter(|&(name, it)| self.statuses.get(name) != Some(it));
            self.changed_statuses
                .extend(changed.map(|(_, status)| status.clone()));
            self.statuses = statuses;
        }
        Ok(())
    }
}
