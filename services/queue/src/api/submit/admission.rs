//! Whether a queue takes a submission: its rules, and the limits on its backlog.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use sluice_model::{ClusterName, JobSpec, Lifetime, PoolName, QueueName, Reason, ReasonCode};
use tokio::sync::{Mutex, MutexGuard};
use tonic::{Code, Status};

use super::draft::Draft;
use crate::{
    Config,
    api::{errors::violated, memo::Memo},
    store::{self, CheckedSubmission, Pool},
    tenants::Tenancy,
};

/// How long what was read of queues and pools is used.
const KEEP: Duration = Duration::from_millis(250);
/// How long a refusal is put off, since a Queue or a pool that was made a moment ago may
/// still be on its way to the database.
const PATIENCE: Duration = Duration::from_millis(1500);
/// Each namespace may have one of this many parts of a queue's limit, however full the queue is.
const SHARES: u64 = 100;
const KEEP_SHARE: Duration = Duration::from_secs(1);
const MOST_SHARES_REMEMBERED: usize = 1024;

/// A namespace's waiting jobs in a full queue, with what this replica has let in since.
type Waiting = Result<Arc<AtomicU64>, Status>;

pub(super) struct Admission {
    store: store::Admission,
    cluster: ClusterName,
    max_backlog: u64,
    max_active_backlog: Option<u64>,
    known: Mutex<Known>,
    /// By queue and namespace.
    shares: Memo<(String, String), Waiting>,
}

#[derive(Default)]
struct Known {
    read_at: Option<Instant>,
    version: i64,
    tenancy: Tenancy,
    pools: Vec<Pool>,
    /// The waiting jobs of each queue, with what this replica has let in since.
    waiting: HashMap<String, u64>,
    /// By queue, the waiting jobs that are in leaders' memory, or are first on a shelf and soon will be.
    active: HashMap<String, u64>,
}

impl Known {
    fn lacks_pool(&self, spec: &JobSpec) -> Option<Reason> {
        let exists = |pool: &PoolName| self.pools.iter().any(|known| known.name == *pool);
        (!spec.pools.is_empty() && !spec.pools.iter().any(exists)).then(|| {
            let (named, known) = (
                spec.pools.join(", "),
                Vec::from_iter(self.pools.iter().map(|it| it.name.as_str())).join(", "),
            );
            let message = format!("sluice.dev/pool names {named}, but the pools are {known}");
            Reason::new(ReasonCode::UnknownPool, message)
        })
    }
}

impl Admission {
    pub(super) fn new(store: store::Admission, cluster: ClusterName, config: &Config) -> Self {
        Self {
            store,
            cluster,
            max_backlog: config.max_backlog,
            max_active_backlog: config.max_active_backlog,
            known: Mutex::default(),
            shares: Memo::new(MOST_SHARES_REMEMBERED),
        }
    }

    async fn known(&self) -> Result<MutexGuard<'_, Known>, Status> {
        let mut known = self.known.lock().await;
        if known.read_at.is_none_or(|at| at.elapsed() >= KEEP) {
            if let Some(stored) = self
                .store
                .tenancy_since(&self.cluster, known.version)
                .await?
            {
                known.version = stored.version;
                known.tenancy = stored.into_tenancy();
            }
            let depths = self.store.depths().await?.into_iter();
            let counts = depths.map(|it| ((it.queue.clone(), it.waiting), (it.queue, it.active)));
            (known.waiting, known.active) = counts.unzip();
            known.pools = self.store.pools().await?;
            known.read_at = Some(Instant::now());
        }
        Ok(known)
    }

    /// Its queue and the lifetime that it has there, or that queue's refusal. A paused queue refuses nothing.
    pub(super) async fn queue_and_lifetime(
        &self,
        draft: &Draft,
        spec: &JobSpec,
    ) -> Result<(QueueName, Lifetime), Status> {
        let (began, namespace) = (Instant::now(), draft.namespace.as_str().into());
        loop {
            let known = self.known().await?;
            let queue = known.tenancy.queue_for(&namespace, spec);
            let refusal = known.tenancy.refuses(&queue, &namespace, spec.lifetime);
            let Some(refusal) = refusal
                .filter(|it| it.code != ReasonCode::QueuePaused)
                .or_else(|| known.lacks_pool(spec))
            else {
                let lifetime = known.tenancy.lifetime(&queue, spec.lifetime);
                return Ok((queue, lifetime));
            };
            if began.elapsed() >= PATIENCE {
                return Err(violated(
                    Code::FailedPrecondition,
                    [(draft.path(), refusal.message())],
                ));
            }
            drop(known);
            tokio::time::sleep(KEEP).await;
        }
    }

    /// Those of these that exist, in the same order.
    pub(super) async fn pools(&self, named: &[PoolName]) -> Result<Vec<Pool>, Status> {
        let known = self.known().await?;
        let find = |name: &PoolName| known.pools.iter().find(|pool| pool.name == *name).cloned();
        Ok(named.iter().filter_map(find).collect())
    }

    /// A full queue still takes a little from each namespace, so that one cannot shut the others out.
    pub(super) async fn count_in(&self, submissions: &[CheckedSubmission]) -> Result<(), Status> {
        let mut adding = HashMap::<&str, HashMap<&str, u64>>::new();
        for it in submissions {
            let namespaces = adding.entry(&it.job.queue).or_default();
            *namespaces.entry(&it.job.namespace).or_default() += it.jobs() as u64;
        }
        let mut known = self.known().await?;
        let full: Vec<_> = (adding.iter())
            .filter_map(|(queue, more)| {
                Some((
                    queue,
                    more,
                    self.fullness(&known, queue, more.values().sum())?,
                ))
            })
            .collect();
        if !full.is_empty() {
            drop(known);
            for (queue, namespaces, (limit, refusal)) in full {
                let share = limit.div_ceil(SHARES);
                for (namespace, &more) in namespaces {
                    if !self.take_share(queue, namespace, more, share).await? {
                        return Err(Status::resource_exhausted(refusal));
                    }
                }
            }
            known = self.known().await?;
        }
        for (queue, more) in adding {
            *known.waiting.entry(queue.into()).or_default() += more.values().sum::<u64>();
        }
        Ok(())
    }

    /// The limit that keeps a queue from taking `more` jobs, and the words for that.
    fn fullness(&self, known: &Known, queue: &str, more: u64) -> Option<(u64, String)> {
        let active = known.active.get(queue).zip(self.max_active_backlog);
        if let Some((active, most)) = active.filter(|&(&active, most)| active >= most) {
            let refusal = format!(
                "the queue {queue} has {active} waiting jobs that must be kept in memory, as jobs that are \
                 unlike all others must; wait for some to start, give jobs the same requests and limits, \
                 or have queue.max_active_backlog raised"
            );
            return Some((most, refusal));
        }
        let waiting = known.waiting.get(queue).copied().unwrap_or(0);
        let most = self.max_backlog;
        (waiting.saturating_add(more) > most).then(|| {
            let refusal = format!(
                "the queue {queue} has {waiting} waiting jobs, and {more} more would pass its limit of {most}; \
                 wait for some to start, cancel some, or have queue.max_backlog raised"
            );
            (most, refusal)
        })
    }

    /// Counts `more` jobs in, if the namespace then has at most `share` that wait in the queue.
    async fn take_share(
        &self,
        queue: &str,
        namespace: &str,
        more: u64,
        share: u64,
    ) -> Result<bool, Status> {
        if more > share {
            return Ok(false);
        }
        let count = async {
            let count = self.store.waiting(queue, namespace, share).await;
            let count = count
                .map(|it| Arc::new(AtomicU64::new(it)))
                .map_err(Status::from);
            (count, Instant::now() + KEEP_SHARE)
        };
        let key = (queue.into(), namespace.into());
        let waiting = self.shares.get(key, count).await?;
        let add = |waiting: u64| waiting.checked_add(more).filter(|&sum| sum <= share);
        Ok(waiting.fetch_update(Relaxed, Relaxed, add).is_ok())
    }
}
