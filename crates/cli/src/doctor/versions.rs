//! Services that the queue has lately refused, or been refused by, for their version.

use std::time::Duration;

use sluice_proto::v1::ListPoolsRequest;
use sluice_runtime::MISMATCH_HEADER;
use tokio::time::timeout;
use tonic::{Response, metadata::MetadataValue};

use super::finding::{Check, Finding};
use crate::client::Client;

/// Finds only faults, since a replica of the queue knows only of the peers that it has met.
pub(super) async fn check(limit: Duration) -> Vec<Finding> {
    let mismatches = timeout(limit, mismatches()).await.ok().flatten();
    let fix = "If an upgrade is under way, wait for it to end. Otherwise upgrade the older service: \
               the Slurm bridge and other clusters' controllers are upgraded separately.";
    let fault = |mismatch| Check::Versions.failed(mismatch, fix);
    mismatches.into_iter().flatten().map(fault).collect()
}

/// Asks with no token, since none can be checked while the queue and the controller differ.
async fn mismatches() -> Option<Vec<String>> {
    let client = Client::from_env().ok()?;
    let call = client.call(
        ListPoolsRequest::default(),
        async |mut queue, mut request| {
            let headers = request.metadata_mut();
            headers.clear();
            headers.insert(MISMATCH_HEADER, MetadataValue::from_static(""));
            let headers = match queue.list_pools(request).await {
                Ok(answer) => answer.metadata().clone(),
                Err(refusal) => refusal.metadata().clone(),
            };
            let listed = headers.get_all(MISMATCH_HEADER).iter();
            let listed = listed.filter_map(|it| it.to_str().ok().map(str::to_owned));
            Ok(Response::new(listed.collect()))
        },
    );
    call.await.ok()
}
