//! A term: the time for which one replica leads one cluster, which lasts as long as the stream
//! from that cluster's controller.
//!
//! A term reaches the world only through its [`Replica`] and that stream. It spawns no task, draws no
//! random number, and takes its delays from tokio's clock. So the same code runs on Postgres and gRPC,
//! and in a simulation where one seed gives one history.

mod rows;
mod store;

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::stream::BoxStream;
use sluice_model::{PoolName, Time};
use sluice_proto::internal;
use tokio::sync::{mpsc, watch};
use tonic::{Status, async_trait};

pub use self::{
    rows::{
        Changes, DryRun, Fate, JobWrite, LineChanges, Shard, Shards, ShelfRow, StoredJob,
        StoredTenancy, Version, Wakes,
    },
    store::{Error, LEASE_LIFE, Lease, Store, Transaction},
};
use crate::{
    Config,
    leader::{self, Leader, Tasks},
};
pub use crate::{
    cluster::{
        Creation, LaneKey, Line, Listing, Members, NodeNews, NodeRow, Probation, Prospect, Streak,
        Survey, Times, job_of,
    },
    job::{
        Assignment, Cause, Dependency, Expected, LineId, ObjectKind, OnSlurm, Overrides, Record,
        Shelf, Status as JobStatus, Transition,
    },
    joint::{Phase, Verdict},
    tenants::{Account, Backlog, Holdings, Remote, Specs},
};

/// How often the lease is renewed, and the controller told that it may go on writing.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(1);

/// How long a lease that cannot be handed back may hold up the end of a term.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);

/// Tells the time of day, which may be stepped either way.
pub type Clock = Arc<dyn Fn() -> Time + Send + Sync>;

/// What a controller sends after its hello.
pub type Requests = BoxStream<'static, Result<internal::SyncRequest, Status>>;

/// The way back to the controller.
pub type Responses = mpsc::Sender<Result<internal::SyncResponse, Status>>;

/// What a matcher answers on one stream.
pub type Plans = BoxStream<'static, Result<internal::PlanResponse, Status>>;

/// The way to matchers.
#[async_trait]
pub trait Dial: Send + Sync {
    /// Opens a stream to the matcher that enlisted with this address, or else to the configured one.
    async fn open(
        &self,
        address: Option<&str>,
        requests: BoxStream<'static, internal::PlanRequest>,
    ) -> Result<Plans, Status>;
}

/// What all the terms of one queue process share.
#[derive(Clone)]
pub struct Replica {
    pub config: Arc<Config>,
    pub store: Arc<dyn Store>,
    pub clock: Clock,
    pub matchers: Arc<dyn Dial>,
    pub wakes: watch::Receiver<Wakes>,
}

impl Replica {
    /// Takes the lease on a controller's cluster, unless another controller's leader holds it.
    pub async fn begin_term(&self, hello: internal::Hello) -> Result<Term, Status> {
        let is_home = hello.cluster == self.config.home_cluster;
        let taking = (self.store).take_lease(hello.cluster.into(), &hello.instance, &hello.address);
        Ok(Term {
            lease: taking.await?,
            replica: self.clone(),
            pools: hello.pools.into_iter().map(PoolName::from).collect(),
            is_home,
        })
    }
}

/// A term whose lease has been taken.
pub struct Term {
    pub(crate) replica: Replica,
    pub(crate) lease: Arc<dyn Lease>,
    /// The cluster's Kubernetes pools.
    pub(crate) pools: Vec<PoolName>,
    /// Whether this is the cluster whose Queue resources define the queues.
    pub(crate) is_home: bool,
}

impl Term {
    /// Leads until something fails, the controller leaves, or `shutdown` completes. Then it tells the
    /// controller why, and hands the lease back. To drop this future is the same as a crash.
    pub async fn run(
        self,
        requests: Requests,
        responses: Responses,
        shutdown: impl Future<Output = ()>,
    ) {
        let (tasks, background) = Tasks::new();
        // The leader comes last, so that its work cannot use up the others' share of each poll.
        let Err(status) = tokio::select! {
            biased;
            () = shutdown => Err(Status::unavailable("the queue is stopping")),
            () = responses.closed() => Err(leader::hung_up()),
            ended = keep_lease(&*self.lease, &responses) => ended,
            never = background => Ok(never),
            ended = Leader::lead(&self, requests, responses.clone(), tasks) => ended,
        };
        tracing::warn!(reason = status.message(), "no longer leading");
        let _ = responses.try_send(Err(status));
        drop(responses);
        // Failing this costs a successor only the wait for expiry.
        let _ = tokio::time::timeout(RELEASE_TIMEOUT, self.lease.release()).await;
    }
}

async fn keep_lease(lease: &dyn Lease, responses: &Responses) -> Result<Infallible, Status> {
    loop {
        leader::respond(responses, internal::SyncResponse::default()).await?;
        tokio::time::sleep(HEARTBEAT).await;
        lease.renew().await?;
    }
}
