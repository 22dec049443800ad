//! `sluice.internal.Pools`: where controllers attach, and webhooks and matchers ask.

use futures::StreamExt;
use sluice_model::ClusterName;
use sluice_proto::internal::{self, pools_server};
use sluice_runtime::{Context, Service, require_peer};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::TaskTracker;
use tonic::{Request, Response, Status, Streaming};
use tracing::Instrument;

use crate::{resize, store, term::Replica};

pub(crate) struct Pools {
    pub(crate) replica: Replica,
    pub(crate) store: store::Postgres,
    pub(crate) context: Context,
    pub(crate) terms: TaskTracker,
}

#[tonic::async_trait]
impl pools_server::Pools for Pools {
    type SyncStream = ReceiverStream<Result<internal::SyncResponse, Status>>;

    async fn sync(
        &self,
        request: Request<Streaming<internal::SyncRequest>>,
    ) -> Result<Response<Self::SyncStream>, Status> {
        let peer = require_peer(&request, &[Service::Controller])?;
        let mut requests = request.into_inner();
        let hello = requests.message().await?.and_then(|first| first.hello);
        let hello = hello.filter(|hello| !hello.instance.is_empty());
        let hello = hello.ok_or_else(|| {
            Status::invalid_argument("the first message must have hello.instance")
        })?;
        let cluster = ClusterName::from(hello.cluster.as_str());
        if !peer.speaks_for(&cluster) {
            return Err(Status::permission_denied(format!(
                "the certificate must have the DNS name {cluster}.{}",
                Service::Controller.dns_name()
            )));
        }
        let span = tracing::info_span!("term", %cluster);
        let term = self.replica.begin_term(hello).await?;
        let (responses, outbound) = mpsc::channel(16);
        let shutdown = self.context.shutdown().clone().cancelled_owned();
        let lead = term.run(requests.boxed(), responses, shutdown);
        self.terms.spawn(lead.instrument(span));
        Ok(Response::new(ReceiverStream::new(outbound)))
    }

    async fn enlist(
        &self,
        request: Request<internal::EnlistRequest>,
    ) -> Result<Response<internal::EnlistResponse>, Status> {
        require_peer(&request, &[Service::Matcher])?;
        let internal::EnlistRequest { address, leaving } = request.into_inner();
        let dialled = self.context.dial(&address, Service::Matcher);
        dialled.map_err(|error| Status::invalid_argument(format!("address: {error}")))?;
        self.store.enlist(&address, leaving).await?;
        Ok(Response::new(internal::EnlistResponse {}))
    }

    async fn get_largest_node(
        &self,
        request: Request<internal::GetLargestNodeRequest>,
    ) -> Result<Response<internal::GetLargestNodeResponse>, Status> {
        require_peer(&request, &[Service::Webhook])?;
        let allocatable = self.store.largest_node().await?;
        Ok(Response::new(internal::GetLargestNodeResponse {
            allocatable,
        }))
    }

    async fn check_resize(
        &self,
        request: Request<internal::CheckResizeRequest>,
    ) -> Result<Response<internal::CheckResizeResponse>, Status> {
        require_peer(&request, &[Service::Webhook])?;
        let refusal = resize::refusal(&self.store, request.into_inner()).await?;
        let refusal = refusal.unwrap_or_default();
        Ok(Response::new(internal::CheckResizeResponse { refusal }))
    }
}
