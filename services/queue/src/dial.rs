//! Opens streams to matchers over gRPC.

use std::sync::{Mutex, PoisonError};

use futures::{StreamExt, stream::BoxStream};
use hashlink::LruCache;
use sluice_proto::internal::{PlanRequest, matcher_client::MatcherClient};
use sluice_runtime::{Channel, Context, MAX_MESSAGE_BYTES, Service};
use tonic::Status;

use crate::term::{Dial, Plans};

/// How many matchers' connections are kept for reuse. Each restart may bring a new address.
const MOST_CHANNELS: usize = 64;

pub(crate) struct GrpcMatchers {
    context: Context,
    configured: Channel,
    enlisted: Mutex<LruCache<String, Channel>>,
}

impl GrpcMatchers {
    pub(crate) fn new(context: Context, configured: Channel) -> Self {
        Self {
            context,
            configured,
            enlisted: Mutex::new(LruCache::new(MOST_CHANNELS)),
        }
    }

    fn channel(&self, address: Option<&str>) -> Result<Channel, Status> {
        let Some(address) = address else {
            return Ok(self.configured.clone());
        };
        let mut enlisted = self.enlisted.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(channel) = enlisted.get(address) {
            return Ok(channel.clone());
        }
        let channel = self.context.dial(address, Service::Matcher);
        let channel = channel.map_err(|error| Status::unavailable(error.to_string()))?;
        enlisted.insert(address.into(), channel.clone());
        Ok(channel)
    }
}

#[tonic::async_trait]
impl Dial for GrpcMatchers {
    async fn open(
        &self,
        address: Option<&str>,
        requests: BoxStream<'static, PlanRequest>,
    ) -> Result<Plans, Status> {
        let client = MatcherClient::new(self.channel(address)?);
        let mut client = client.max_decoding_message_size(MAX_MESSAGE_BYTES);
        // Named as a plain struct, since the compiler cannot prove a boxed stream's future `Send`.
        let requests = OwnedRequests(requests);
        Ok(client.plan(requests).await?.into_inner().boxed())
    }
}

struct OwnedRequests(BoxStream<'static, PlanRequest>);

impl futures::Stream for OwnedRequests {
    type Item = PlanRequest;

    fn poll_next(
        mut self: std::pin::Pin<&mut Self>,
        context: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Option<PlanRequest>> {
        self.0.poll_next_unpin(context)
    }
}
