//! One term's calls. [`Lease`] says what each does.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use sluice_model::{
    AttemptToken, Change, ClusterName, JobId, NodeName, PoolName, QueueName, Reason, Resources,
    RunHistory, Time,
};
use sluice_proto::{internal, v1};
use sluice_queue::term::{
    Backlog, Creation, Dependency, DryRun, Error, Fate, LEASE_LIFE, LaneKey, Lease, LineChanges,
    Listing, NodeNews, Overrides, Probation, Prospect, Remote, Shard, Shards, Shelf, ShelfRow,
    Specs, StoredJob, StoredTenancy, Streak, Survey, Transaction, Verdict, Version,
};
use tonic::async_trait;

use crate::{
    database::{Connection, State},
    locks::Lock,
    tables::{Federation, JobRow, Tables},
    transaction::ModelTransaction,
};

type Result<T> = std::result::Result<T, Error>;

pub(crate) struct ModelLease {
    connection: Connection,
    cluster: ClusterName,
    term: u64,
}

impl ModelLease {
    pub(crate) fn new(connection: Connection, cluster: ClusterName, term: u64) -> Self {
        Self {
            connection,
            cluster,
            term,
        }
    }

    async fn unfenced<T>(
        &self,
        name: &'static str,
        work: impl FnOnce(&mut Tables, Time) -> T,
    ) -> Result<T> {
        self.connection
            .call(name, &[], |state, now| Ok(work(&mut state.tables, now)))
            .await
    }

    async fn fenced<T>(
        &self,
        name: &'static str,
        work: impl FnOnce(&mut Tables, Time) -> T,
    ) -> Result<T> {
        self.connection
            .call(name, &[], |state, now| {
                state.tables.leases.check(&self.cluster, self.term)?;
                Ok(work(&mut state.tables, now))
            })
            .await
    }

    /// Like any change to the lease, it waits for the cluster's open transactions.
    async fn expire_in(&self, name: &'static str, life: Duration) -> Result<()> {
        let fence = [Lock::Lease(self.cluster.clone())];
        self.connection
            .call(name, &fence, |state, now| {
                state.tables.leases.check(&self.cluster, self.term)?;
                state.tables.leases.expire_in(&self.cluster, life, now);
                Ok(())
            })
            .await
    }

    fn federation<'a>(&'a self, tables: &'a Tables, now: Time) -> Federation<'a> {
        Federation {
            tables,
            cluster: &self.cluster,
            now,
        }
    }

    fn take_shelved(&self, tables: &mut Tables, jobs: &[JobId]) -> Vec<StoredJob> {
        let rows = jobs.iter().filter_map(|&id| tables.jobs.get(id));
        let ours = rows.filter(|it| it.shelved && it.cluster == self.cluster);
        let ids = Vec::from_iter(ours.map(|it| it.record.id));
        tables.jobs.take(&ids, &self.cluster)
    }

    /// The new leader has applied none of their controls.
    fn take_remote(&self, state: &mut State, jobs: &[JobId], now: Time) -> Vec<StoredJob> {
        let federation = self.federation(&state.tables, now);
        let unlocked = jobs
            .iter()
            .filter(|&&id| !state.locks.is_held(&Lock::Job(id)));
        let rows = unlocked.filter_map(|&id| state.tables.jobs.get(id));
        let ids = Vec::from_iter(
            rows.filter(|it| federation.may_come(it))
                .map(|it| it.record.id),
        );
        ids.iter()
            .for_each(|&id| state.tables.controls.mark_applied(id, 0));
        state.tables.jobs.take(&ids, &self.cluster)
    }
}

#[async_trait]
impl Lease for ModelLease {
    async fn renew(&self) -> Result<()> {
        self.expire_in("renew", LEASE_LIFE).await
    }

    async fn release(&self) -> Result<()> {
        self.expire_in("release", Duration::ZERO).await
    }

    async fn begin<'a>(&'a self) -> Result<Box<dyn Transaction + 'a>> {
        let beginning = self.connection.call("begin", &[], |state, _| {
            state.tables.leases.check(&self.cluster, self.term)?;
            let id = state.locks.begin(self.cluster.clone());
            Ok(ModelTransaction::new(&self.connection, &self.cluster, id))
        });
        Ok(Box::new(beginning.await?))
    }

    async fn new_ids(&self, count: usize) -> Result<Vec<JobId>> {
        self.unfenced("new_ids", |tables, _| {
            (0..count).map(|_| tables.jobs.new_id()).collect()
        })
        .await
    }

    async fn open_jobs(&self) -> Result<Vec<StoredJob>> {
        self.unfenced("open_jobs", |tables, _| {
            let ours = tables.jobs.all().filter(|it| it.cluster == self.cluster);
            let open = ours.filter(|it| !it.shelved && !it.record.status.closed);
            open.map(|it| tables.jobs.read(it)).collect()
        })
        .await
    }

    async fn avoided_nodes(&self) -> Result<Vec<(NodeName, Streak)>> {
        self.unfenced("avoided_nodes", |tables, now| {
            tables.inventory.avoided_nodes(&self.cluster, now)
        })
        .await
    }

    async fn probations(&self) -> Result<Vec<(LaneKey, Probation)>> {
        self.unfenced("probations", |tables, _| {
            tables.estimates.probations(&self.cluster)
        })
        .await
    }

    async fn run_histories(&self) -> Result<Vec<RunHistory>> {
        self.unfenced("run_histories", |tables, _| {
            tables.estimates.run_histories(&self.cluster)
        })
        .await
    }

    async fn take_started(&self, tokens: &[AttemptToken]) -> Result<Vec<StoredJob>> {
        self.connection
            .call("take_started", &[], |state, now| {
                let started = |token: &AttemptToken| {
                    let row = state.tables.jobs.named_by(token)?;
                    let status = &row.record.status;
                    let is_behind = row.shelved || row.cluster != self.cluster;
                    (is_behind && !status.closed && status.attempt <= token.attempt)
                        .then_some(row.record.id)
                };
                let ids = Vec::from_iter(BTreeSet::from_iter(tokens.iter().filter_map(started)));
                if !ids.is_empty() {
                    state.tables.leases.check(&self.cluster, self.term)?;
                }
                let mut jobs = self.take_shelved(&mut state.tables, &ids);
                jobs.extend(self.take_remote(state, &ids, now));
                Ok(jobs)
            })
            .await
    }

    async fn reclaim_ids(&self, tokens: &[AttemptToken]) -> Result<Vec<JobId>> {
        self.fenced("reclaim_ids", |tables, _| {
            let unused = tables.jobs.unused_ids(tokens);
            unused.iter().for_each(|&id| tables.jobs.skip_ids_to(id));
            unused
        })
        .await
    }

    async fn lift_holds(&self, jobs: &[(JobId, bool)]) -> Result<()> {
        self.fenced("lift_holds", |tables, _| {
            for &(job, is_held_by_key) in jobs {
                tables.controls.lift_hold(job, is_held_by_key);
            }
        })
        .await
    }

    async fn put_pools(&self, pools: &[Survey]) -> Result<()> {
        self.fenced("put_pools", |tables, _| {
            tables.inventory.put_pools(&self.cluster, pools)
        })
        .await?
    }

    async fn put_nodes(&self, news: &NodeNews) -> Result<()> {
        self.fenced("put_nodes", |tables, _| {
            tables.inventory.put_nodes(&self.cluster, news)
        })
        .await
    }

    async fn put_probations(&self, changes: &[(LaneKey, Option<Probation>)]) -> Result<()> {
        self.fenced("put_probations", |tables, _| {
            tables.estimates.put_probations(&self.cluster, changes)
        })
        .await
    }

    async fn put_estimates(&self, run_histories: &[Change], lines: &LineChanges) -> Result<()> {
        self.fenced("put_estimates", |tables, _| {
            tables
                .estimates
                .put_run_histories(&self.cluster, run_histories);
            tables
                .estimates
                .put_lines(&self.cluster, lines, &tables.jobs);
        })
        .await
    }

    async fn shelves(&self) -> Result<Vec<ShelfRow>> {
        self.unfenced("shelves", |tables, _| tables.jobs.shelves(&self.cluster))
            .await
    }

    async fn explain_shelves(&self, reasons: &[(Shelf, Option<&Reason>)]) -> Result<()> {
        self.unfenced("explain_shelves", |tables, _| {
            for &(shelf, reason) in reasons {
                tables.jobs.explain_shelf(shelf, reason);
            }
        })
        .await
    }

    async fn unshelve(&self, wanted: &[(Shelf, usize)]) -> Result<Vec<StoredJob>> {
        self.fenced("unshelve", |tables, _| {
            let fronts = wanted
                .iter()
                .flat_map(|&(shelf, count)| tables.jobs.on_shelf(shelf).take(count));
            let ids = Vec::from_iter(fronts);
            tables.jobs.take(&ids, &self.cluster)
        })
        .await
    }

    async fn unshelve_these(&self, jobs: &[JobId]) -> Result<Vec<StoredJob>> {
        self.fenced("unshelve_these", |tables, _| {
            self.take_shelved(tables, jobs)
        })
        .await
    }

    async fn fate(&self, token: &AttemptToken) -> Result<Fate> {
        self.unfenced("fate", |tables, _| tables.jobs.fate(token, &self.cluster))
            .await
    }

    async fn creations(&self, wanted: &[Creation]) -> Result<Vec<internal::Creation>> {
        self.unfenced("creations", |tables, _| {
            let mut creations =
                Vec::from_iter(wanted.iter().filter_map(|it| tables.jobs.creation(it)));
            creations.sort_by_key(|it| it.job_id);
            creations
        })
        .await
    }

    async fn overrides(&self, all: bool) -> Result<Vec<(Version, Overrides)>> {
        self.unfenced("overrides", |tables, _| {
            let is_wanted =
                |job: &JobRow| job.cluster == self.cluster && !(all && job.record.status.closed);
            let rows = tables.controls.read(all);
            rows.filter(|((job, _), _)| tables.jobs.get(*job).is_some_and(is_wanted))
                .collect()
        })
        .await
    }

    async fn dependencies(
        &self,
        jobs: &BTreeSet<JobId>,
    ) -> Result<BTreeMap<JobId, BTreeMap<String, Dependency>>> {
        self.fenced("dependencies", |tables, now| {
            let resolved = jobs
                .iter()
                .map(|&id| (id, tables.dependencies.resolve(id, &tables.jobs, now)));
            resolved.filter(|(_, names)| !names.is_empty()).collect()
        })
        .await
    }

    async fn prospects(&self, jobs: &[JobId]) -> Result<BTreeMap<JobId, Prospect>> {
        self.unfenced("prospects", |tables, now| {
            let prospect = |id| {
                tables
                    .estimates
                    .prospect(tables.jobs.get(id)?, &tables.jobs, now)
            };
            jobs.iter()
                .filter_map(|&id| Some((id, prospect(id)?)))
                .collect()
        })
        .await
    }

    async fn verdicts(&self, parties: &[JobId]) -> Result<Vec<(JobId, Verdict)>> {
        self.unfenced("verdicts", |tables, _| {
            parties
                .iter()
                .filter_map(|&id| Some((id, tables.jobs.verdict(id)?)))
                .collect()
        })
        .await
    }

    async fn put_queues(&self, specs: &Specs) -> Result<()> {
        self.fenced("put_queues", |tables, _| tables.queues.put(specs))
            .await
    }

    async fn tenancy_since(&self, version: i64) -> Result<Option<StoredTenancy>> {
        self.unfenced("tenancy_since", |tables, now| {
            tables.queues.since(version, &self.cluster, now)
        })
        .await
    }

    async fn held_elsewhere(&self) -> Result<Remote> {
        self.unfenced("held_elsewhere", |tables, _| {
            tables.usage.held_beyond(&self.cluster)
        })
        .await
    }

    async fn record_usage(&self, half_life: Duration) -> Result<BTreeMap<QueueName, Resources>> {
        self.fenced("record_usage", |tables, now| {
            tables.usage.record(&self.cluster, half_life, now)
        })
        .await
    }

    async fn put_backlog(&self, backlog: &BTreeMap<QueueName, Backlog>) -> Result<()> {
        self.fenced("put_backlog", |tables, _| {
            tables.usage.put_backlog(&self.cluster, backlog)
        })
        .await
    }

    async fn backlog(&self) -> Result<Vec<(QueueName, Backlog)>> {
        self.unfenced("backlog", |tables, _| {
            let one = Backlog {
                waiting: 1,
                running: 0,
            };
            let shelved = tables
                .jobs
                .shelved_queues()
                .map(|queue| (queue.clone(), one));
            tables.usage.backlogs().chain(shelved).collect()
        })
        .await
    }

    async fn live_matchers(&self) -> Result<Vec<String>> {
        self.unfenced("live_matchers", |tables, now| tables.matchers.live(now))
            .await
    }

    async fn shards(&self) -> Result<Shards> {
        self.unfenced("shards", |tables, now| {
            tables.matchers.shards(&self.cluster, &tables.leases, now)
        })
        .await
    }

    async fn put_shards(&self, shards: &[Shard]) -> Result<()> {
        self.fenced("put_shards", |tables, _| {
            tables.matchers.put_shards(&self.cluster, shards)
        })
        .await
    }

    async fn remote_jobs(&self, per_shelf: usize) -> Result<BTreeMap<JobId, Listing>> {
        self.unfenced("remote_jobs", |tables, now| {
            self.federation(tables, now).remote_jobs(per_shelf)
        })
        .await
    }

    async fn read_jobs(&self, jobs: &[JobId]) -> Result<Vec<StoredJob>> {
        self.unfenced("read_jobs", |tables, _| {
            let rows = jobs.iter().filter_map(|&id| tables.jobs.get(id));
            rows.map(|row| StoredJob {
                assignments: Vec::new(),
                ..tables.jobs.read(row)
            })
            .collect()
        })
        .await
    }

    async fn adopt(&self, jobs: &[JobId]) -> Result<Vec<StoredJob>> {
        self.connection
            .call("adopt", &[], |state, now| {
                state.tables.leases.check(&self.cluster, self.term)?;
                Ok(self.take_remote(state, jobs, now))
            })
            .await
    }

    async fn follow_migratable(
        &self,
        jobs: &[JobId],
    ) -> Result<Vec<(JobId, Option<Vec<PoolName>>)>> {
        self.unfenced("follow_migratable", |tables, now| {
            let federation = self.federation(tables, now);
            let follow = |job: &JobRow| {
                (
                    job.record.id,
                    (job.cluster == self.cluster).then(|| federation.unheard(job)),
                )
            };
            jobs.iter()
                .filter_map(|&id| tables.jobs.get(id))
                .map(follow)
                .collect()
        })
        .await
    }

    async fn put_passes(&self, passes: &[(JobId, PoolName)]) -> Result<()> {
        self.unfenced("put_passes", |tables, _| {
            tables.passes.extend(passes.iter().cloned())
        })
        .await
    }

    async fn next_dry_run(&self) -> Result<Option<DryRun>> {
        self.unfenced("next_dry_run", |tables, now| {
            tables.dry_runs.next(&self.cluster, now)
        })
        .await
    }

    async fn answer_dry_run(&self, id: i64, forecasts: &[v1::Forecast]) -> Result<()> {
        self.unfenced("answer_dry_run", |tables, _| {
            tables.dry_runs.answer(id, forecasts)
        })
        .await
    }
}
