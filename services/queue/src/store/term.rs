//! Postgres as a term's store. The traits say what each method does.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use sluice_model::{
    AttemptToken, Change, ClusterName, JobId, NodeName, PoolName, QueueName, Reason, Resources,
    RunHistory,
};
use sluice_proto::{internal, v1};
use sqlx::PgPool;
use tonic::async_trait;

use super::{Commit, Lease};
use crate::term::{
    self, Backlog, Changes, Creation, Dependency, DryRun, Error, Fate, Kind, LineChanges, Listing,
    NodeNews, Overrides, Probation, Prospect, Remote, Shard, Shards, Shelf, ShelfRow, Specs,
    StoredJob, StoredTenancy, Streak, Survey, Verdict, Version,
};

type Result<T> = std::result::Result<T, Error>;

pub(crate) struct Postgres(pub(crate) PgPool);

#[async_trait]
impl term::Store for Postgres {
    async fn take_lease(
        &self,
        cluster: ClusterName,
        holder: &str,
        address: &str,
    ) -> Result<Arc<dyn term::Lease>> {
        let lease = Lease::take(self.0.clone(), cluster, holder, address).await?;
        Ok(Arc::new(lease))
    }
}

#[async_trait]
impl term::Transaction for Commit<'_> {
    async fn lock_quotas(&mut self, queues: &BTreeSet<QueueName>) -> Result<Remote> {
        Commit::lock_quotas(self, queues).await
    }

    async fn lock_migratable(&mut self, jobs: &[JobId]) -> Result<Vec<JobId>> {
        self.lock_roamers(jobs).await
    }

    async fn write(&mut self, changes: &Changes<'_>) -> Result<Vec<(JobId, Error)>> {
        Commit::write(self, changes).await
    }

    async fn commit(self: Box<Self>) -> Result<()> {
        self.finish().await
    }
}

#[async_trait]
impl term::Lease for Lease {
    async fn renew(&self) -> Result<()> {
        Lease::renew(self).await
    }

    async fn release(&self) -> Result<()> {
        Lease::release(self).await
    }

    async fn begin<'a>(&'a self) -> Result<Box<dyn term::Transaction + 'a>> {
        Ok(Box::new(Lease::begin(self).await?))
    }

    async fn new_ids(&self, count: usize) -> Result<Vec<JobId>> {
        Lease::new_ids(self, count).await
    }

    async fn open_jobs(&self) -> Result<Vec<StoredJob>> {
        Lease::open_jobs(self).await
    }

    async fn avoided_nodes(&self) -> Result<Vec<(NodeName, Streak)>> {
        Lease::avoided_nodes(self).await
    }

    async fn probations(&self) -> Result<Vec<(Kind, Probation)>> {
        Lease::probations(self).await
    }

    async fn run_histories(&self) -> Result<Vec<RunHistory>> {
        Lease::run_histories(self).await
    }

    async fn take_started(&self, tokens: &[AttemptToken]) -> Result<Vec<StoredJob>> {
        Lease::take_started(self, tokens).await
    }

    async fn reclaim_ids(&self, tokens: &[AttemptToken]) -> Result<Vec<JobId>> {
        Lease::reclaim_ids(self, tokens).await
    }

    async fn lift_holds(&self, jobs: &[(JobId, bool)]) -> Result<()> {
        Lease::lift_holds(self, jobs).await
    }

    async fn put_pools(&self, pools: &[Survey]) -> Result<()> {
        Lease::put_pools(self, pools).await
    }

    async fn put_nodes(&self, news: &NodeNews) -> Result<()> {
        Lease::put_nodes(self, news).await
    }

    async fn put_probations(&self, changes: &[(Kind, Option<Probation>)]) -> Result<()> {
        Lease::put_probations(self, changes).await
    }

    async fn put_estimates(&self, run_histories: &[Change], lines: &LineChanges) -> Result<()> {
        self.put_outlook(run_histories, lines).await
    }

    async fn shelves(&self) -> Result<Vec<ShelfRow>> {
        Lease::shelves(self).await
    }

    async fn explain_shelves(&self, reasons: &[(Shelf, Option<&Reason>)]) -> Result<()> {
        Lease::explain_shelves(self, reasons).await
    }

    async fn unshelve(&self, wanted: &[(Shelf, usize)]) -> Result<Vec<StoredJob>> {
        Lease::unshelve(self, wanted).await
    }

    async fn unshelve_these(&self, jobs: &[JobId]) -> Result<Vec<StoredJob>> {
        Lease::unshelve_these(self, jobs).await
    }

    async fn fate(&self, token: &AttemptToken) -> Result<Fate> {
        Lease::fate(self, token).await
    }

    async fn creations(&self, wanted: &[Creation]) -> Result<Vec<internal::Creation>> {
        Lease::creations(self, wanted).await
    }

    async fn overrides(&self, all: bool) -> Result<Vec<(Version, Overrides)>> {
        Lease::overrides(self, all).await
    }

    async fn dependencies(
        &self,
        jobs: &BTreeSet<JobId>,
    ) -> Result<BTreeMap<JobId, BTreeMap<String, Dependency>>> {
        Lease::dependencies(self, jobs).await
    }

    async fn prospects(&self, jobs: &[JobId]) -> Result<BTreeMap<JobId, Prospect>> {
        Lease::prospects(self, jobs.to_vec()).await
    }

    async fn verdicts(&self, parties: &[JobId]) -> Result<Vec<(JobId, Verdict)>> {
        Lease::verdicts(self, parties.iter().copied()).await
    }

    async fn put_queues(&self, specs: &Specs) -> Result<()> {
        Lease::put_queues(self, specs.clone()).await
    }

    async fn tenancy_since(&self, version: i64) -> Result<Option<StoredTenancy>> {
        super::queues::stored_tenancy_since(&self.db, &self.cluster, version).await
    }

    async fn held_elsewhere(&self) -> Result<Remote> {
        Lease::held_elsewhere(self).await
    }

    async fn record_usage(&self, half_life: Duration) -> Result<BTreeMap<QueueName, Resources>> {
        self.close_books(half_life).await
    }

    async fn put_backlog(&self, backlog: &BTreeMap<QueueName, Backlog>) -> Result<()> {
        Lease::put_backlog(self, backlog).await
    }

    async fn backlog(&self) -> Result<Vec<(QueueName, Backlog)>> {
        Lease::backlog(self).await
    }

    async fn live_matchers(&self) -> Result<Vec<String>> {
        Lease::live_matchers(self).await
    }

    async fn shards(&self) -> Result<Shards> {
        self.hands().await
    }

    async fn put_shards(&self, shards: &[Shard]) -> Result<()> {
        self.put_hands(shards).await
    }

    async fn remote_jobs(&self, per_shelf: usize) -> Result<BTreeMap<JobId, Listing>> {
        self.visitors(per_shelf).await
    }

    async fn read_jobs(&self, jobs: &[JobId]) -> Result<Vec<StoredJob>> {
        self.look_at(jobs).await
    }

    async fn adopt(&self, jobs: &[JobId]) -> Result<Vec<StoredJob>> {
        Lease::adopt(self, jobs).await
    }

    async fn follow_migratable(
        &self,
        jobs: &[JobId],
    ) -> Result<Vec<(JobId, Option<Vec<PoolName>>)>> {
        self.follow_roamers(jobs).await
    }

    async fn put_passes(&self, passes: &[(JobId, PoolName)]) -> Result<()> {
        Lease::put_passes(self, passes).await
    }

    async fn next_dry_run(&self) -> Result<Option<DryRun>> {
        let next = self.next_question().await?;
        Ok(next.map(|(id, reports)| DryRun { id, reports }))
    }

    async fn answer_dry_run(&self, id: i64, forecasts: &[v1::Forecast]) -> Result<()> {
        self.answer(id, forecasts).await
    }
}
