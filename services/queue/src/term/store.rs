//! All that a term needs from the database.
//!
//! Postgres implements these traits in `store/`, and `sluice-model-store` does so in memory. One suite
//! of contract tests, in that crate, holds both to what is said here.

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
use tonic::{Status, async_trait};

use super::{
    Backlog, Changes, Creation, Dependency, DryRun, Fate, LaneKey, LineChanges, Listing, NodeNews,
    Overrides, Probation, Prospect, Remote, Shard, Shards, Shelf, ShelfRow, Specs, StoredJob,
    StoredTenancy, Streak, Survey, Verdict, Version,
};

/// How long a silent leader keeps its cluster.
pub const LEASE_LIFE: Duration = Duration::from_secs(8);

/// Any of these but a [refusal](Error::Refused) ends a term. The controller then reconnects, and a new
/// one begins.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The call may or may not have taken effect.
    #[error("the database failed: {0}")]
    Unavailable(String),
    /// The database objects to what was written, so a new term would fare no better.
    #[error("the database failed: {0}")]
    Refused(String),
    #[error("another controller is active for this cluster")]
    Taken,
    #[error("another cluster has a pool named {0}: give this one another name")]
    PoolTaken(PoolName),
    #[error("another leader has taken over this cluster, or the database was restored")]
    Deposed,
    #[error("a job was changed by something other than its leader")]
    Conflict,
    #[error("{what} cannot be read: {problem}")]
    Corrupt { what: String, problem: String },
}

impl Error {
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Refused(_))
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error {
            Error::Taken => Self::failed_precondition(error.to_string()),
            Error::PoolTaken(_) => Self::permission_denied(error.to_string()),
            _ => Self::unavailable(error.to_string()),
        }
    }
}

type Result<T> = std::result::Result<T, Error>;

/// The database, as a replica sees it before it leads.
#[async_trait]
pub trait Store: Send + Sync {
    /// Begins a term, once the previous leader's last transaction has ended.
    ///
    /// `holder` names a controller process, and `address` is where it can be reached. Another holder's
    /// lease must have expired, or this fails with [`Error::Taken`]. The same holder need not wait, since
    /// a controller that reconnects has given up its old stream.
    async fn take_lease(
        &self,
        cluster: ClusterName,
        holder: &str,
        address: &str,
    ) -> Result<Arc<dyn Lease>>;
}

/// The database, as one cluster's leader sees it for one term.
///
/// Each call takes effect whole or not at all. One that is marked *fenced* fails with [`Error::Deposed`]
/// once a later term has begun. The rest only read, or write advice that does no harm if it is late.
#[async_trait]
pub trait Lease: Send + Sync {
    // The term.

    /// Makes the lease last for another [`LEASE_LIFE`]. Fenced.
    async fn renew(&self) -> Result<()>;

    /// Makes the lease expire now. Fenced.
    async fn release(&self) -> Result<()>;

    /// Begins a commit. Fenced.
    async fn begin<'a>(&'a self) -> Result<Box<dyn Transaction + 'a>>;

    /// Ids that no job has had, in rising order.
    async fn new_ids(&self, count: usize) -> Result<Vec<JobId>>;

    // What a term begins with.

    /// This cluster's jobs that are neither closed nor shelved.
    async fn open_jobs(&self) -> Result<Vec<StoredJob>>;

    /// The nodes that are still being avoided because jobs kept failing on them.
    async fn avoided_nodes(&self) -> Result<Vec<(NodeName, Streak)>>;

    /// The lanes whose jobs keep failing to start.
    async fn probations(&self) -> Result<Vec<(LaneKey, Probation)>>;

    async fn run_histories(&self) -> Result<Vec<RunHistory>>;

    // Mending a database that was restored from a backup.

    /// Takes the jobs that these tokens show to have started here, but which are stored as shelved, or
    /// as waiting in another cluster. Fenced.
    async fn take_started(&self, tokens: &[AttemptToken]) -> Result<Vec<StoredJob>>;

    /// Returns the ids in these tokens that no job has, and sees that no new job is given one. Fenced.
    async fn reclaim_ids(&self, tokens: &[AttemptToken]) -> Result<Vec<JobId>>;

    /// Records the releases that these jobs must have had, if they were held: by a control, or, where
    /// the flag says so, by their own keys. Fenced.
    async fn lift_holds(&self, jobs: &[(JobId, bool)]) -> Result<()>;

    // What the leader publishes beside its commits.

    /// Replaces this cluster's pools. A pool's name belongs to the first cluster that has it. Fenced.
    async fn put_pools(&self, pools: &[Survey]) -> Result<()>;

    /// Fenced.
    async fn put_nodes(&self, news: &NodeNews) -> Result<()>;

    /// Sets or ends the probation of each of these lanes. Fenced.
    async fn put_probations(&self, changes: &[(LaneKey, Option<Probation>)]) -> Result<()>;

    /// Writes changes of run histories, and of lines' start times. What is refused is only logged. Fenced.
    async fn put_estimates(&self, run_histories: &[Change], lines: &LineChanges) -> Result<()>;

    // Submitted jobs.

    /// This cluster's shelves that have jobs.
    async fn shelves(&self) -> Result<Vec<ShelfRow>>;

    /// Gives a reason to all the jobs of each shelf at once. A shelf that is locked is left as it is.
    async fn explain_shelves(&self, reasons: &[(Shelf, Option<&Reason>)]) -> Result<()>;

    /// Takes up to so many of the oldest jobs of each shelf. Fenced.
    async fn unshelve(&self, wanted: &[(Shelf, usize)]) -> Result<Vec<StoredJob>>;

    /// Takes those of these jobs that are on this cluster's shelves, out of their turn. Fenced.
    async fn unshelve_these(&self, jobs: &[JobId]) -> Result<Vec<StoredJob>>;

    /// What has become of the job that a token names.
    async fn fate(&self, token: &AttemptToken) -> Result<Fate>;

    /// The orders to create these jobs' objects, by id. Manifests are read only now, so that no leader
    /// keeps one in memory.
    async fn creations(&self, wanted: &[Creation]) -> Result<Vec<internal::Creation>>;

    // Controls, dependencies and joint reservations.

    /// What operators have asked of this cluster's jobs: what is not yet applied or, with `all`, what
    /// was asked of any open job.
    async fn overrides(&self, all: bool) -> Result<Vec<(Version, Overrides)>>;

    /// Resolves what it can of the names that these jobs come after, and returns all that are resolved.
    /// Fenced.
    async fn dependencies(
        &self,
        jobs: &BTreeSet<JobId>,
    ) -> Result<BTreeMap<JobId, BTreeMap<String, Dependency>>>;

    /// The expected times of those among these jobs that run, or wait with an estimate.
    async fn prospects(&self, jobs: &[JobId]) -> Result<BTreeMap<JobId, Prospect>>;

    /// The state of the joint reservation of each of these jobs that has one.
    async fn verdicts(&self, parties: &[JobId]) -> Result<Vec<(JobId, Verdict)>>;

    // Queues and their usage.

    /// Replaces all queues. Fenced.
    async fn put_queues(&self, specs: &Specs) -> Result<()>;

    /// Absent if `version` is still current. Zero never is.
    async fn tenancy_since(&self, version: i64) -> Result<Option<StoredTenancy>>;

    /// What all other clusters hold.
    async fn held_elsewhere(&self) -> Result<Remote>;

    /// Adds what this cluster has held since the last call to each queue's decaying mean, and returns
    /// the means. Fenced.
    async fn record_usage(&self, half_life: Duration) -> Result<BTreeMap<QueueName, Resources>>;

    /// Replaces this cluster's counts of the jobs that are in its leader's memory. Fenced.
    async fn put_backlog(&self, backlog: &BTreeMap<QueueName, Backlog>) -> Result<()>;

    /// The counts of all clusters and all shelves. A queue's rows are to be added up.
    async fn backlog(&self) -> Result<Vec<(QueueName, Backlog)>>;

    // Matchers.

    /// The addresses of the matchers that have enlisted lately, in order.
    async fn live_matchers(&self) -> Result<Vec<String>>;

    /// Which matcher plans each pool of the clusters that have a leader.
    async fn shards(&self) -> Result<Shards>;

    /// Replaces this cluster's. Fenced.
    async fn put_shards(&self, shards: &[Shard]) -> Result<()>;

    // Jobs that may migrate between clusters.

    /// The first few of each shelf of other clusters' jobs that may come here.
    async fn remote_jobs(&self, per_shelf: usize) -> Result<BTreeMap<JobId, Listing>>;

    /// Reads jobs that hold no slots, without taking them.
    async fn read_jobs(&self, jobs: &[JobId]) -> Result<Vec<StoredJob>>;

    /// Takes those of these remote jobs that may still come here, and are not locked. Fenced.
    async fn adopt(&self, jobs: &[JobId]) -> Result<Vec<StoredJob>>;

    /// For each of these jobs, the pools that have yet to say whether they can start it, or nothing if
    /// another cluster has taken it.
    async fn follow_migratable(
        &self,
        jobs: &[JobId],
    ) -> Result<Vec<(JobId, Option<Vec<PoolName>>)>>;

    /// Records that these pools cannot start these remote jobs now, so that their later pools may.
    async fn put_passes(&self, passes: &[(JobId, PoolName)]) -> Result<()>;

    // Dry runs.

    /// The oldest for this cluster that somebody still waits for.
    async fn next_dry_run(&self) -> Result<Option<DryRun>>;

    /// No forecasts at all say that there is no answer to be had.
    async fn answer_dry_run(&self, id: i64, forecasts: &[v1::Forecast]) -> Result<()>;
}

/// One commit. No new term can begin until it ends, and to drop it is to roll it back.
#[async_trait]
pub trait Transaction: Send {
    /// Keeps other clusters from charging these queues until it ends. Returns what they hold now.
    async fn lock_quotas(&mut self, queues: &BTreeSet<QueueName>) -> Result<Remote>;

    /// Keeps other clusters from taking these jobs until it ends. Returns those that they have taken.
    async fn lock_migratable(&mut self, jobs: &[JobId]) -> Result<Vec<JobId>>;

    /// Writes all but the jobs that the database refuses, which it returns. It fails with
    /// [`Error::Conflict`] if a job's row is not as its guard says.
    async fn write(&mut self, changes: &Changes<'_>) -> Result<Vec<(JobId, Error)>>;

    async fn commit(self: Box<Self>) -> Result<()>;
}
