//! The way to each cluster's controllers.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use sluice_runtime::{Context, Service};
use sqlx::PgPool;
use tonic::{Status, transport::Channel};

use super::{jobs::status, memo::Memo};

const KEEP_LIST: Duration = Duration::from_millis(500);
const KEEP_CHANNEL: Duration = Duration::from_hours(1);
const MOST_CLUSTERS: usize = 1024;

/// By cluster, the address of its controllers while one of them leads.
type Addresses = Arc<BTreeMap<String, Option<String>>>;

pub(super) struct Controllers {
    db: PgPool,
    context: Context,
    pub(super) home_cluster: String,
    pub(super) home: Channel,
    addresses: Memo<(), Result<Addresses, Status>>,
    channels: Memo<String, Option<Channel>>,
}

impl Controllers {
    pub(super) fn new(db: PgPool, context: Context, home_cluster: String, home: Channel) -> Self {
        let (addresses, channels) = (Memo::new(1), Memo::new(MOST_CLUSTERS));
        Self {
            db,
            context,
            home_cluster,
            home,
            addresses,
            channels,
        }
    }

    /// Every cluster but home.
    pub(super) async fn abroad(&self) -> Result<Addresses, Status> {
        let read = async {
            let sql = "select name, case when expires_at > now() then address end from sluice.clusters where name <> $1";
            let rows = sqlx::query_as(sql)
                .bind(&self.home_cluster)
                .fetch_all(&self.db)
                .await;
            let rows = rows.map(|rows| Arc::new(rows.into_iter().collect()));
            (rows.map_err(status), Instant::now() + KEEP_LIST)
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
            .abroad()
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
