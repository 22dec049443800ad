//! In progress.

use sluice_proto::v1;
use tonic::Status;

use super::{Api, access::Token};

impl Api {
    pub(super) async fn explain(
        &self,
        _: &Token,
        _: v1::ExplainJobRequest,
    ) -> Result<v1::ExplainJobResponse, Status> {
        Err(Status::unimplemented(""))
    }
}
