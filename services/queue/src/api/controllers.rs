//! The way to each cluster's controllers.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use sluice_runtime::{Channel, Context, Service};
use tonic::Status;

use super::memo::Memo;
use crate::store::Fleet;

const KEEP_LIST: Duration = Duration::from_millis(500);
const KEEP_CHANNEL: Duration = Duration::from_hours(1);
const MOST_CLUSTERS: usize = 1024;

/// By cluster, the address of its controllers while one of them leads.
type Addresses = Arc<BTreeMap<String, Option<String>>>;

pub(super) struct Controllers {
    store: Fleet,
    context: Context,
    pub(super) home_cluster: String,
    pub(super) home: Channel,
    addresses: Memo<(), Result<Addresses, Status>>,
    channels: Memo<String, Option<Channel>>,
}

impl Controllers {
    pub(super) fn new(store: Fleet, context: Context, home_cluster: String, home: Channel) -> Self {
        let (addresses, channels) = (Memo::new(1), Memo::new(MOST_CLUSTERS));
        Self {
            store,
            context,
            home_cluster,
            home,
            addresses,
            channels,
        }
    }

    /// Every cluster but home.
    pub(super) async fn remote(&self) -> Result<Addresses, Status> {
        let read = async {
            let found = self.store.remote_clusters(&self.home_cluster).await;
            (
                found.map(Arc::new).map_err(Status::from),
                Instant::now() + KEEP_LIST,
            )
        };
        self.addresses.get((), read).await
    }

    /// Fails at once for a cluster with no leader, so that its outage keeps no call waiting.
    pub(super) async fn of(&self, cluster: &str) -> Result<Channel, Status> {
        if cluster == self.home_cluster {
            return Ok(self.home.clone());
        }
        let away = || {
            Status::unavailable(format!(
                "the cluster {cluster} cannot be reached now; try again"
            ))
        };
        let address = self
            .remote()
            .await?
            .get(cluster)
            .cloned()
            .flatten()
            .ok_or_else(away)?;
        let dial = async {
            let channel = self.context.dial(&address, Service::Controller).ok();
            (channel, Instant::now() + KEEP_CHANNEL)
        };
        self.channels
            .get(address.clone(), dial)
            .await
            .ok_or_else(away)
    }
}
