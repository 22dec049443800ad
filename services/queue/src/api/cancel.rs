//! In progress.

use sluice_proto::v1;
use tonic::Status;

use super::{Api, access::Token};

impl Api {
    pub(super) async fn cancel_one(
        &self,
        _: &Token,
        _: v1::CancelJobRequest,
    ) -> Result<v1::Job, Status> {
        Err(Status::unimplemented(""))
    }
    pub(super) async fn cancel_many(
        &self,
        _: &Token,
        _: v1::CancelJobsRequest,
    ) -> Result<v1::CancelJobsResponse, Status> {
        Err(Status::unimplemented(""))
    }
}
