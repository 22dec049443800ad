//! A leader's working copy of one cluster: its open jobs, their lanes and its inventory. No I/O.
//!
//! Each turn takes in reports and proposals, [settles](Cluster::settle) the jobs that they touched,
//! and offers those [to commit](Cluster::uncommitted). Only [after that](Cluster::committed) is anything
//! said to the controller. If a commit fails, the whole copy is thrown away, and with it the streams
//! to matchers, which may therefore be given a [preview](Cluster::preview).
//!
//! A [`Cluster`] only joins parts that each keep their own state. This file passes news to them and
//! questions on to them, and `turn` has the steps of a turn.

mod accounts;
mod arrivals;
mod crowding;
mod demands;
mod dependencies;
mod feed;
mod headroom;
mod health;
mod inventory;
mod jobs;
mod lane;
mod lane_id;
mod lanes;
mod learning;
mod lines;
mod origins;
mod outbox;
mod pauses;
mod placeholders;
mod preemptions;
mod prefetch;
mod probation;
mod quota_reservations;
mod refusals;
mod remote;
mod slurm_pools;
mod snapshot;
mod starts;
mod submitted;
mod surplus;
mod survey;
#[cfg(test)]
mod tests;
mod trial;
mod turn;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use sluice_model::{
    AttemptToken, Change, InventoryChange, JobId, NodeName, PoolName, QueueName, QueueStatus,
    Reason, Report, Resources, RunHistory, Start, Time,
};

use self::{
    accounts::Accounts,
    arrivals::{Arrivals, SharedParts},
    crowding::Crowding,
    dependencies::Dependents,
    feed::Feeds,
    headroom::Headrooms,
    health::Health,
    inventory::Inventory,
    jobs::Jobs,
    lanes::Lanes,
    learning::Learning,
    lines::Lines,
    origins::Origins,
    outbox::Outgoing,
    prefetch::Prefetch,
    refusals::Refusals,
    remote::RemoteJobs,
    slurm_pools::SlurmPools,
    snapshot::Snapshots,
    starts::Starts,
    submitted::SubmittedJobs,
    survey::Surveyor,
    trial::Trials,
};
pub(crate) use self::{
    feed::Proposals,
    outbox::Outbox,
    trial::{Entrant, Trial},
};
pub use self::{
    health::Streak,
    lane_id::LaneKey,
    lines::{Line, Members, Prospect, Times},
    outbox::Creation,
    probation::Probation,
    remote::Listing,
    submitted::job_of,
    survey::{NodeNews, NodeRow, Survey},
};
use crate::{
    job::{CreationFailure, Dependency, Job, LineId, Overrides, Shelf, Timing},
    joint::Verdict,
    tenants::{Backlog, Holdings, Remote, Tenancy},
};

pub(crate) struct Cluster {
    // Its nodes.
    inventory: Inventory,
    health: Health,
    crowding: Crowding,
    surveyor: Surveyor,
    // Its jobs, and those on their way in.
    jobs: Jobs,
    arrivals: Arrivals,
    shared: SharedParts,
    origins: Origins,
    pub(crate) prefetch: Prefetch,
    submitted: SubmittedJobs,
    remote_jobs: RemoteJobs,
    refusals: Refusals,
    // What decides when they may start.
    lanes: Lanes,
    headrooms: Headrooms,
    accounts: Accounts,
    pub(crate) dependents: Dependents,
    starts: Starts,
    learning: Learning,
    slurm_pools: SlurmPools,
    // What the matchers and the controller have yet to hear.
    feeds: Feeds,
    outgoing: Outgoing,
}

/// The start of a term.
impl Cluster {
    pub(crate) fn new(timing: Timing, window: usize, open_jobs: Vec<Job>) -> Self {
        let mut cluster = Self {
            inventory: Inventory::new(timing),
            lanes: Lanes::new(window),
            prefetch: Prefetch::new(window),
            health: Health::default(),
            crowding: Crowding::default(),
            surveyor: Surveyor::default(),
            jobs: Jobs::default(),
            arrivals: Arrivals::default(),
            shared: SharedParts::default(),
            origins: Origins::default(),
            submitted: SubmittedJobs::default(),
            remote_jobs: RemoteJobs::default(),
            refusals: Refusals::default(),
            headrooms: Headrooms::default(),
            accounts: Accounts::default(),
            dependents: Dependents::default(),
            starts: Starts::default(),
            learning: Learning::default(),
            slurm_pools: SlurmPools::default(),
            feeds: Feeds::default(),
            outgoing: Outgoing::default(),
        };
        for job in open_jobs {
            cluster.origins.remember(&job);
            cluster.insert(job);
        }
        cluster
    }

    /// For a Kubernetes pool, which exists even while it has no nodes.
    pub(crate) fn add_pool(&mut self, pool: PoolName) {
        self.inventory.add_pool(pool);
    }

    /// Call before any node is put.
    pub(crate) fn remember_avoided(&mut self, nodes: Vec<(NodeName, Streak)>) {
        (nodes.into_iter()).for_each(|(node, streak)| self.health.put(node, streak));
    }

    pub(crate) fn remember_probations(&mut self, stored: Vec<(LaneKey, Probation)>) {
        self.lanes.restore_probations(stored);
    }

    pub(crate) fn remember_run_histories(&mut self, stored: Vec<RunHistory>) {
        self.learning.restore(stored);
    }

    /// The tokens on objects whose jobs are not in memory.
    pub(crate) fn unclaimed_attempt_tokens(&self) -> Vec<AttemptToken> {
        (self.arrivals.iter())
            .filter_map(|it| it.attempt_token.clone())
            .collect()
    }

    /// Gives objects to the jobs that have come into memory, even objects that have finished, so
    /// that those jobs do not run again. The objects of a job that a restored database has `lost`
    /// become a job with its id.
    pub(crate) fn claim_arrivals(&mut self, mut lost: BTreeSet<JobId>, now: Time) {
        self.route_arrivals();
        let job_of = |report: &Report| report.attempt_token.as_ref().and_then(job_of);
        let orphans = self.arrivals.take_where(|report| {
            job_of(report).is_some_and(|id| lost.contains(&id))
                && Job::is_needed_for(report, self.inventory.nodes())
        });
        for mut report in orphans {
            match job_of(&report).filter(|id| lost.remove(id)) {
                Some(id) => {
                    report.name =
                        arrivals::gang_name(&report).map_or(report.name.clone(), Into::into);
                    self.admit(id, report, now);
                }
                None => self.arrivals.put(report),
            }
        }
    }

    /// Squares each job with the term's first reports. Returns the jobs that are stored as waiting,
    /// but have been let run, each with whether its own keys hold it.
    pub(crate) fn catch_up(&mut self, now: Time) -> Vec<(JobId, bool)> {
        let mut started = Vec::new();
        self.jobs.revise_all(usize::MAX, |open| {
            open.job.catch_up(now);
            let record = &open.job.record;
            started.extend(
                open.job
                    .was_let_run()
                    .then_some((record.id, record.spec.hold)),
            );
            true
        });
        started
    }
}

/// What the controller reports.
impl Cluster {
    pub(crate) fn observe(&mut self, mut report: Report) {
        self.shared.shrink(&mut report);
        if let Some(job) = (self.jobs.id_of(&report.key)).and_then(|id| self.jobs.edit(id)) {
            job.observe(report);
        } else if let Some(attempt) = report.attempt_token.as_ref().map(|it| it.attempt)
            && let Some(job) =
                submitted::owner_of(&report, &self.jobs).and_then(|id| self.jobs.edit(id))
        {
            if let Some(spare) = job.observe_objects(report, attempt) {
                self.outgoing.discard(&spare);
            }
        } else {
            self.arrivals.put(report);
        }
    }

    /// Hands over the objects whose submitted job has come into memory since they were reported.
    fn route_arrivals(&mut self) {
        for report in (self.arrivals).take_where(|it| submitted::owner_of(it, &self.jobs).is_some())
        {
            self.observe(report);
        }
    }

    /// The reports that need a new job, oldest first.
    pub(crate) fn take_arrivals(&mut self) -> Vec<Report> {
        self.route_arrivals();
        self.arrivals.take_oldest(self.inventory.nodes())
    }

    pub(crate) fn has_arrivals(&self) -> bool {
        !self.arrivals.is_empty()
    }

    pub(crate) fn admit(&mut self, id: JobId, mut report: Report, now: Time) {
        self.origins.pass_on(&mut report, now);
        self.insert(Job::new(id, report, now));
    }

    /// Has objects stopped that were created for an attempt that is over.
    pub(crate) fn discard(&mut self, report: &Report) {
        self.outgoing.discard(report);
    }

    pub(crate) fn hear_failure(&mut self, failure: CreationFailure) {
        let id = submitted::holder_of(&failure.attempt_token, &self.jobs).map(|it| it.record.id);
        if let Some(job) = id.and_then(|id| self.jobs.edit(id)) {
            job.hear_failure(failure);
        }
    }

    pub(crate) fn change_inventory(&mut self, mut change: InventoryChange) {
        let mut changed_node = None;
        match &mut change {
            InventoryChange::PutHeadroom(namespace, headroom) => {
                if self.headrooms.put(namespace.clone(), mem::take(headroom)) {
                    (self.jobs).unsettle_where(|job| job.record.key.namespace == *namespace);
                }
                return;
            }
            InventoryChange::PutNode(node) => {
                let is_avoided = self.health.avoidance(&node.name).is_some();
                if node.avoided != is_avoided {
                    Arc::make_mut(node).avoided = is_avoided;
                }
                self.lanes.renew_hope();
                changed_node = Some(node.name.clone());
            }
            InventoryChange::RemoveNode(name) => {
                self.health.clear(name);
                changed_node = Some(name.clone());
            }
            InventoryChange::PutUnmanagedPod(pod) => {
                if pod.placeholder {
                    self.accounts
                        .put_placeholder(pod, &self.inventory, &mut self.feeds);
                }
                self.mark_dirty(self.inventory.node_of(&pod.uid).cloned());
                self.mark_dirty(Some(pod.node.clone()));
            }
            InventoryChange::RemoveUnmanagedPod(uid) => {
                (self.accounts).remove_placeholder(uid, self.inventory.tenancy(), &mut self.feeds);
                self.mark_dirty(self.inventory.node_of(uid).cloned());
            }
            _ => {}
        }
        let pools = self.inventory.pools().len();
        for (pool, change) in self.inventory.apply(change) {
            self.feeds.push(&pool, Change::Inventory(change));
        }
        if self.inventory.pools().len() > pools {
            self.jobs.unsettle_where(|_| true);
        }
        if let Some(node) = &changed_node {
            self.jobs.unsettle(self.crowding.jobs_on(node));
            (self.accounts).recharge_node(node, &self.inventory, &mut self.feeds);
        }
        self.mark_dirty(changed_node);
    }

    /// Has a node's row written again, and its room counted again.
    fn mark_dirty(&mut self, node: Option<NodeName>) {
        if let Some(node) = node {
            self.surveyor.mark_dirty(&node);
            self.crowding.mark_dirty(node);
        }
    }
}

/// What the database says.
impl Cluster {
    /// Takes jobs that were shelved, or were another cluster's.
    pub(crate) fn unshelve(&mut self, jobs: Vec<Job>) {
        jobs.into_iter().for_each(|job| self.insert(job));
    }

    fn insert(&mut self, job: Job) {
        let id = job.record.id;
        if job.open_dependencies().next().is_some() {
            self.dependents.add(id);
        }
        let membership = self.lanes.enrol(&job);
        self.jobs.insert(job, membership, self.accounts.open());
        if let Some(open) = self.jobs.get_mut(id) {
            self.submitted.follow(open, &mut self.prefetch);
        }
    }

    /// Drops a job that another cluster has taken, with whatever had been decided for it here.
    pub(crate) fn forget(&mut self, id: JobId, now: Time) {
        let Some(open) = self.jobs.remove(id) else {
            return;
        };
        self.submitted.remove(&open, &mut self.prefetch);
        self.dependents.remove(id);
        self.jobs.unsettle(self.dependents.release(id));
        self.refusals.remove(id);
        self.headrooms.remove(&open.job);
        self.lanes.remove(&open.membership, now);
        self.feeds.retell(id, &open.demands);
        (self.accounts).close(&open.charged, self.inventory.tenancy(), &mut self.feeds);
    }

    pub(crate) fn set_tenancy(&mut self, tenancy: Tenancy) {
        let old = self.inventory.replace_tenancy(tenancy);
        let new = self.inventory.tenancy();
        for change in snapshot::tenancy_changes(Some(&old), new) {
            self.feeds.push_to_all(&change);
        }
        if old.reservations != new.reservations {
            self.surveyor.mark_all_dirty();
        }
        let changed = new.queues_changed_since(&old);
        if !changed.is_empty() {
            self.lanes.renew_hope();
        }
        self.jobs.unsettle_where(|job| {
            let namespace = &job.record.key.namespace;
            changed.contains(&job.record.spec.queue)
                || old.scopes != new.scopes
                || old.queues_listing(namespace) != new.queues_listing(namespace)
        });
        for placeholder in self.accounts.regroup(new) {
            self.change_inventory(InventoryChange::PutUnmanagedPod(placeholder));
        }
    }

    /// Says what other clusters hold.
    pub(crate) fn set_remote(&mut self, remote: Remote) {
        (self.accounts).set_remote(remote, self.inventory.tenancy(), &mut self.feeds);
    }

    /// Says what each queue has used lately.
    pub(crate) fn set_past(&mut self, past: BTreeMap<QueueName, Resources>) {
        self.accounts.set_past(past, &mut self.feeds);
    }

    pub(crate) fn set_overrides(&mut self, id: JobId, overrides: Overrides) {
        if let Some(job) = self.jobs.edit(id) {
            job.set_overrides(overrides);
        }
    }

    pub(crate) fn set_verdict(&mut self, id: JobId, verdict: Verdict) {
        self.jobs.tell(id, |job| job.set_verdict(verdict));
    }

    /// Tells one of our jobs which other clusters' pools have yet to say whether they can start it.
    pub(crate) fn set_unheard(&mut self, id: JobId, unheard: Vec<PoolName>) {
        self.jobs.tell(id, |job| job.set_unheard(unheard));
    }

    /// Takes the answer about the jobs that were `asked` about, with the prospects of the jobs that
    /// they wait for and that are not in memory.
    pub(crate) fn set_dependencies(
        &mut self,
        asked: &BTreeSet<JobId>,
        answers: BTreeMap<JobId, BTreeMap<String, Dependency>>,
        prospects: &BTreeMap<JobId, Prospect>,
    ) {
        (self.dependents).resolve(asked, answers, prospects, &mut self.jobs);
    }

    /// Keeps the remote jobs that are as listed, and returns the listed jobs that it lacks.
    pub(crate) fn keep_remote_jobs(&mut self, listed: &BTreeMap<JobId, Listing>) -> Vec<JobId> {
        let mut lacking = self.remote_jobs.keep(listed, &mut self.feeds);
        lacking.retain(|&id| !self.has_job(id));
        lacking
    }

    pub(crate) fn add_remote_job(&mut self, job: Job, listing: Listing, now: Time) {
        (self.remote_jobs).add(job, listing, self.inventory.world(now), &mut self.feeds);
    }
}

/// What the database is to be told, or asked.
impl Cluster {
    /// Absent unless the nodes have changed, and at most once a second.
    pub(crate) fn take_survey(&mut self, now: Time) -> Option<(Vec<Survey>, NodeNews)> {
        self.surveyor.take(&self.inventory, &self.health, now)
    }

    pub(crate) fn take_probation_changes(&mut self) -> Vec<(LaneKey, Option<Probation>)> {
        self.lanes.take_probation_changes()
    }

    pub(crate) fn take_holdings(&mut self) -> Holdings {
        self.accounts.take_holdings()
    }

    pub(crate) fn backlog(&self) -> &BTreeMap<QueueName, Backlog> {
        self.accounts.ledger().backlog()
    }

    /// Each queue's status, given the backlog of all clusters.
    pub(crate) fn statuses(
        &self,
        backlog: &[(QueueName, Backlog)],
    ) -> BTreeMap<QueueName, QueueStatus> {
        self.accounts
            .ledger()
            .statuses(backlog, self.inventory.tenancy())
    }

    /// The queues whose limits these proposals would be charged against.
    pub(crate) fn limits_on<'a>(
        &self,
        starts: impl Iterator<Item = &'a Start>,
    ) -> BTreeSet<QueueName> {
        let jobs = starts.filter_map(|start| self.jobs.job(start.job));
        let queues = jobs.flat_map(|job| self.inventory.tenancy().limited(&job.record.spec.queue));
        queues.map(|queue| queue.name.clone()).collect()
    }

    /// Why the jobs that are still on a shelf cannot start, if its last job here shows that.
    pub(crate) fn shelf_reason(&self, shelf: Shelf) -> Option<&Reason> {
        submitted::shelf_reason(self.jobs.get(self.prefetch.last_of(shelf)?)?, &self.lanes)
    }

    /// The jobs whose joint reservations are undecided.
    pub(crate) fn parties(&self) -> &BTreeSet<JobId> {
        self.submitted.parties()
    }

    /// Those of our jobs that another cluster could have taken.
    pub(crate) fn migratable_jobs(&self) -> Vec<JobId> {
        self.submitted.migratable().iter().copied().collect()
    }

    /// Those of them that are about to be written.
    pub(crate) fn uncommitted_migratable_jobs(&self) -> Vec<JobId> {
        (self
            .submitted
            .migratable()
            .intersection(self.jobs.uncommitted()))
        .copied()
        .collect()
    }

    /// The pools here that have said that a remote job must wait.
    pub(crate) fn take_passes(&mut self) -> Vec<(JobId, PoolName)> {
        self.remote_jobs.take_passes()
    }

    /// The remote jobs to take if they are still there, each with its pool here.
    pub(crate) fn take_invitations(&mut self) -> BTreeMap<JobId, PoolName> {
        self.remote_jobs.take_invitations(&mut self.feeds)
    }

    /// Passes the run histories that have changed on to every matcher, and returns them to be stored.
    pub(crate) fn share_run_histories(&mut self) -> Vec<Change> {
        let changes = self.learning.take_changes();
        for pool in self.inventory.pools().keys() {
            changes
                .iter()
                .for_each(|it| self.feeds.push(pool, it.clone()));
        }
        changes
    }

    /// Revises the expected runtimes that are out of date. It looks at every job.
    pub(crate) fn review_runtimes(&mut self, now: Time) {
        self.learning.review(&mut self.jobs, now);
    }

    /// Every line whose jobs can start by waiting. It may look at every job.
    pub(crate) fn lines(&self, now: Time) -> BTreeMap<LineId, Line> {
        self.lines_at(now).all()
    }

    fn lines_at(&self, now: Time) -> Lines<'_> {
        Lines::new(
            &self.jobs,
            &self.lanes,
            &self.prefetch,
            &self.headrooms,
            now,
        )
    }

    /// Expects each job that comes after others to start when the last of them ends.
    pub(crate) fn review_dependents(&mut self, lines: &BTreeMap<LineId, Line>, now: Time) {
        self.dependents.review_times(lines, &mut self.jobs, now);
    }
}

/// What the matchers are to be told.
impl Cluster {
    fn snapshots(&self) -> Snapshots<'_> {
        Snapshots {
            inventory: &self.inventory,
            jobs: &self.jobs,
            remote_jobs: &self.remote_jobs,
            accounts: &self.accounts,
            learning: &self.learning,
        }
    }

    pub(crate) fn pools(&self) -> impl Iterator<Item = &PoolName> {
        self.inventory.pools().keys()
    }

    /// How much each pool's matcher has to keep in mind.
    pub(crate) fn loads(&self) -> BTreeMap<PoolName, u64> {
        self.snapshots().loads()
    }

    pub(crate) fn has_changes(&self, pool: &PoolName) -> bool {
        self.feeds.has_unsent(pool)
    }

    /// What has changed since the pool's matcher was last told.
    pub(crate) fn take_changes(&mut self, pool: &PoolName) -> Vec<Change> {
        let mut unsent = self.feeds.take(pool);
        let resized = self
            .slurm_pools
            .news(pool, &unsent.changes, &self.inventory);
        unsent.changes.extend(resized);
        self.snapshots().spell_out(pool, unsent)
    }

    /// Makes the pool's next changes a snapshot, for a matcher that knows nothing.
    pub(crate) fn retell_everything(&mut self, pool: &PoolName) {
        let everything = self.snapshots().everything(pool);
        self.feeds.replace(pool, everything);
    }

    /// What to ask matchers in order to learn when these jobs would start. It changes nothing here.
    pub(crate) fn trial(&self, reports: Vec<Report>, now: Time) -> Trial {
        let trials = Trials {
            snapshots: self.snapshots(),
            lines: self.lines_at(now),
            lanes: &self.lanes,
            headrooms: &self.headrooms,
            slurm_pools: &self.slurm_pools,
        };
        trials.prepare(reports, now)
    }
}

/// Counts.
impl Cluster {
    pub(crate) fn has_job(&self, id: JobId) -> bool {
        self.jobs.get(id).is_some()
    }

    pub(crate) fn window(&self) -> usize {
        self.lanes.size()
    }

    pub(crate) fn jobs_in_memory(&self) -> usize {
        self.jobs.len()
    }

    pub(crate) fn jobs_set_aside(&self) -> usize {
        self.refusals.len()
    }

    pub(crate) fn avoided_nodes(&self) -> usize {
        self.health.avoided_nodes()
    }

    /// Binds that have been ordered, and not yet seen done.
    pub(crate) fn unconfirmed_binds(&self) -> usize {
        self.outgoing.unconfirmed_binds()
    }
}
