//! In progress.

use sluice_proto::v1;
use tonic::Status;

use super::{Api, access::Token};

impl Api {
    pub(super) async fn pools(
        &self,
        _: &Token,
        _: v1::ListPoolsRequest,
    ) -> Result<v1::ListPoolsResponse, Status> {
        Err(Status::unimplemented(""))
    }
    pub(super) async fn nodes(
        &self,
        _: &Token,
        _: v1::ListNodesRequest,
    ) -> Result<v1::ListNodesResponse, Status> {
        Err(Status::unimplemented(""))
    }
}
