//! Lists queues, pools, nodes and reservations, through every page.

use sluice_proto::v1;

use super::{Client, Failure};

impl Client {
    pub(crate) async fn list_queues(&self) -> Result<Vec<v1::QueueInfo>, Failure> {
        all_pages(async |page_size, page_token| {
            let request = v1::ListQueuesRequest {
                page_size,
                page_token,
            };
            let call = self.call(request, async |mut to, it| to.list_queues(it).await);
            call.await.map(|page| (page.queues, page.next_page_token))
        })
        .await
    }

    /// Those that do not exist, but that unfinished jobs name.
    pub(crate) async fn missing_queues(&self) -> Result<Vec<v1::QueueInfo>, Failure> {
        let request = v1::ListQueuesRequest {
            page_size: 1,
            ..Default::default()
        };
        let call = self.call(request, async |mut to, it| to.list_queues(it).await);
        Ok(call.await?.missing_queues)
    }

    pub(crate) async fn list_pools(&self) -> Result<Vec<v1::PoolInfo>, Failure> {
        all_pages(async |page_size, page_token| {
            let request = v1::ListPoolsRequest {
                page_size,
                page_token,
            };
            let call = self.call(request, async |mut to, it| to.list_pools(it).await);
            call.await.map(|page| (page.pools, page.next_page_token))
        })
        .await
    }

    /// Those of one pool, or of all.
    pub(crate) async fn list_nodes(
        &self,
        pool: Option<&str>,
    ) -> Result<Vec<v1::NodeInfo>, Failure> {
        all_pages(async |page_size, page_token| {
            let request = v1::ListNodesRequest {
                page_size,
                page_token,
                pool: pool.unwrap_or_default().into(),
            };
            let call = self.call(request, async |mut to, it| to.list_nodes(it).await);
            call.await.map(|page| (page.nodes, page.next_page_token))
        })
        .await
    }

    pub(crate) async fn list_reservations(&self) -> Result<Vec<v1::NodeReservation>, Failure> {
        all_pages(async |page_size, page_token| {
            let request = v1::ListNodeReservationsRequest {
                page_size,
                page_token,
            };
            let call = self.call(request, async |mut to, it| {
                to.list_node_reservations(it).await
            });
            let page = call.await?;
            Ok((page.node_reservations, page.next_page_token))
        })
        .await
    }
}

/// `page` is given a size and a token, and returns the next token with its items.
async fn all_pages<T>(
    page: impl AsyncFn(i32, String) -> Result<(Vec<T>, String), Failure>,
) -> Result<Vec<T>, Failure> {
    let (mut all, mut token) = page(i32::MAX, String::new()).await?;
    while !token.is_empty() {
        let (more, next) = page(i32::MAX, token).await?;
        all.extend(more);
        token = next;
    }
    Ok(all)
}
