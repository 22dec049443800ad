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
use tonic::async_trait;

use super::{
    Lease, Postgres, Result, commit::Commit, controls, dry_runs, estimates, jobs, joints, load,
    matchers, migratable, pools, probations, queues, restore, shelves, usage,
};
use crate::term::{
    self, Backlog, Creation, Dependency, DryRun, Fate, LEASE_LIFE, LaneKey, LineChanges, Listing,
    NodeNews, Overrides, Probation, Prospect, Remote, Shard, Shards, Shelf, ShelfRow, Specs,
    StoredJob, StoredTenancy, Streak, Survey, Verdict, Version,
};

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
impl term::Lease for Lease {
    async fn renew(&self) -> Result<()> {
        self.expire_in(LEASE_LIFE).await
    }

    async fn release(&self) -> Result<()> {
        self.expire_in(Duration::ZERO).await
    }

    async fn begin<'a>(&'a self) -> Result<Box<dyn term::Transaction + 'a>> {
        Ok(Box::new(Commit::begin(self).await?))
    }

    async fn new_ids(&self, count: usize) -> Result<Vec<JobId>> {
        let ids = jobs::new_ids(self.unfenced(), count).await?;
        Ok(ids.into_iter().map(JobId).collect())
    }

    async fn open_jobs(&self) -> Result<Vec<StoredJob>> {
        load::open_jobs(self).await
    }

    async fn avoided_nodes(&self) -> Result<Vec<(NodeName, Streak)>> {
        pools::avoided_nodes(self).await
    }

    async fn probations(&self) -> Result<Vec<(LaneKey, Probation)>> {
        probations::list(self).await
    }

    async fn run_histories(&self) -> Result<Vec<RunHistory>> {
        estimates::run_histories(self).await
    }

    async fn take_started(&self, tokens: &[AttemptToken]) -> Result<Vec<StoredJob>> {
        restore::take_started(self, tokens).await
    }

    async fn reclaim_ids(&self, tokens: &[AttemptToken]) -> Result<Vec<JobId>> {
        restore::reclaim_ids(self, tokens).await
    }

    async fn lift_holds(&self, jobs: &[(JobId, bool)]) -> Result<()> {
        restore::lift_holds(self, jobs).await
    }

    async fn put_pools(&self, pools: &[Survey]) -> Result<()> {
        pools::put(self, pools).await
    }

    async fn put_nodes(&self, news: &NodeNews) -> Result<()> {
        pools::put_nodes(self, news).await
    }

    async fn put_probations(&self, changes: &[(LaneKey, Option<Probation>)]) -> Result<()> {
        probations::put(self, changes).await
    }

    async fn put_estimates(&self, run_histories: &[Change], lines: &LineChanges) -> Result<()> {
        estimates::put(self, run_histories, lines).await
    }

    async fn shelves(&self) -> Result<Vec<ShelfRow>> {
        shelves::list(self).await
    }

    async fn explain_shelves(&self, reasons: &[(Shelf, Option<&Reason>)]) -> Result<()> {
        shelves::explain(self.unfenced(), reasons).await
    }

    async fn unshelve(&self, wanted: &[(Shelf, usize)]) -> Result<Vec<StoredJob>> {
        shelves::take(self, wanted).await
    }

    async fn unshelve_these(&self, jobs: &[JobId]) -> Result<Vec<StoredJob>> {
        shelves::take_these(self, jobs).await
    }

    async fn fate(&self, token: &AttemptToken) -> Result<Fate> {
        shelves::fate(self, token).await
    }

    async fn creations(&self, wanted: &[Creation]) -> Result<Vec<internal::Creation>> {
        shelves::creations(self.unfenced(), wanted).await
    }

    async fn overrides(&self, all: bool) -> Result<Vec<(Version, Overrides)>> {
        controls::overrides(self, all).await
    }

    async fn dependencies(
        &self,
        jobs: &BTreeSet<JobId>,
    ) -> Result<BTreeMap<JobId, BTreeMap<String, Dependency>>> {
        controls::dependencies(self, jobs).await
    }

    async fn prospects(&self, jobs: &[JobId]) -> Result<BTreeMap<JobId, Prospect>> {
        estimates::prospects(self.unfenced(), jobs).await
    }

    async fn verdicts(&self, parties: &[JobId]) -> Result<Vec<(JobId, Verdict)>> {
        joints::verdicts(self.unfenced(), parties).await
    }

    async fn put_queues(&self, specs: &Specs) -> Result<()> {
        queues::put(self, specs).await
    }

    async fn tenancy_since(&self, version: i64) -> Result<Option<StoredTenancy>> {
        queues::tenancy_since(self.unfenced(), self.cluster(), version).await
    }

    async fn held_elsewhere(&self) -> Result<Remote> {
        usage::held_elsewhere(self.unfenced(), self.cluster()).await
    }

    async fn record_usage(&self, half_life: Duration) -> Result<BTreeMap<QueueName, Resources>> {
        usage::record(self, half_life).await
    }

    async fn put_backlog(&self, backlog: &BTreeMap<QueueName, Backlog>) -> Result<()> {
        usage::put_backlog(self, backlog).await
    }

    async fn backlog(&self) -> Result<Vec<(QueueName, Backlog)>> {
        usage::backlog(self.unfenced()).await
    }

    async fn live_matchers(&self) -> Result<Vec<String>> {
        matchers::live(self.unfenced()).await
    }

    async fn shards(&self) -> Result<Shards> {
        matchers::shards(self).await
    }

    async fn put_shards(&self, shards: &[Shard]) -> Result<()> {
        matchers::put_shards(self, shards).await
    }

    async fn remote_jobs(&self, per_shelf: usize) -> Result<BTreeMap<JobId, Listing>> {
        migratable::remote_jobs(self, per_shelf).await
    }

    async fn read_jobs(&self, jobs: &[JobId]) -> Result<Vec<StoredJob>> {
        migratable::read(self.unfenced(), jobs).await
    }

    async fn adopt(&self, jobs: &[JobId]) -> Result<Vec<StoredJob>> {
        migratable::adopt(self, jobs).await
    }

    async fn follow_migratable(
        &self,
        jobs: &[JobId],
    ) -> Result<Vec<(JobId, Option<Vec<PoolName>>)>> {
        migratable::follow(self, jobs).await
    }

    async fn put_passes(&self, passes: &[(JobId, PoolName)]) -> Result<()> {
        migratable::put_passes(self.unfenced(), passes).await
    }

    async fn next_dry_run(&self) -> Result<Option<DryRun>> {
        dry_runs::next(self).await
    }

    async fn answer_dry_run(&self, id: i64, forecasts: &[v1::Forecast]) -> Result<()> {
        dry_runs::answer(self.unfenced(), id, forecasts).await
    }
}
