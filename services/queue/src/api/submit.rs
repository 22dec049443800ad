//! In progress.

use sluice_proto::v1;
use tonic::Status;

use super::{Api, access::Token};

impl Api {
    pub(super) async fn submit_one(
        &self,
        _: &Token,
        _: v1::SubmitJobRequest,
    ) -> Result<v1::SubmitJobResponse, Status> {
        Err(Status::unimplemented(""))
    }
    pub(super) async fn submit_batch(
        &self,
        _: &Token,
        _: v1::BatchSubmitJobsRequest,
    ) -> Result<v1::BatchSubmitJobsResponse, Status> {
        Err(Status::unimplemented(""))
    }
}
