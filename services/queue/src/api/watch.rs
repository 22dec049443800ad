//! In progress.

use sluice_proto::v1;
use tonic::Status;

use super::{Api, access::Token};

pub(super) type Events = futures::stream::BoxStream<'static, Result<v1::WatchJobsResponse, Status>>;

/// What this replica's watches share.
pub(super) struct Watches;

impl Watches {
    pub(super) fn new(
        _db: sqlx::PgPool,
        _retention: std::time::Duration,
        _shutdown: tokio_util::sync::CancellationToken,
    ) -> Self {
        Self
    }
}

impl Api {
    pub(super) async fn watch(&self, _: &Token, _: v1::WatchJobsRequest) -> Result<Events, Status> {
        Err(Status::unimplemented(""))
    }
}
