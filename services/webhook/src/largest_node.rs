//! The most of each resource on any one node, fetched in the background.

use std::{convert::Infallible, time::Duration};

use sluice_model::Resources;
use sluice_proto::internal::{GetLargestNodeRequest, pools_client::PoolsClient};
use sluice_runtime::Channel;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

const INTERVAL: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(5);

/// The value is absent while there are no nodes, or the queue does not answer. The future keeps it
/// fresh.
pub(crate) fn follow(
    queue: Channel,
) -> (
    watch::Receiver<Option<Resources>>,
    impl Future<Output = Infallible>,
) {
    let (sender, receiver) = watch::channel(None);
    let mut pools = PoolsClient::new(queue);
    let refreshing = async move {
        loop {
            let answer = timeout(TIMEOUT, pools.get_largest_node(GetLargestNodeRequest {})).await;
            let largest = match answer {
                Ok(Ok(response)) => Some(response.into_inner().allocatable),
                error => {
                    tracing::debug!(?error, "cannot ask the queue for the largest node");
                    None
                }
            };
            let largest = largest.filter(|amounts| !amounts.is_empty());
            sender.send_replace(largest.map(Resources::from_iter));
            sleep(INTERVAL).await;
        }
    };
    (receiver, refreshing)
}
