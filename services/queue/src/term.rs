//! A term: the time for which one replica leads one cluster, which lasts as long as the stream
//! from that cluster's controller.
//!
//! A term reaches the world only through its [`Replica`] and that stream. It spawns no task, draws no
//! random number, and takes its delays from tokio's clock. So the same code runs on Postgres and gRPC,
//! and in a simulation where one seed gives one history.

mod rows;
mod store;

use std::{sync::Arc, time::Duration};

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
use crate::Config;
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
