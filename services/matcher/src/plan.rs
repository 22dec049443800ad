//! The `Plan` stream.

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use sluice_proto::internal::{PlanRequest, PlanResponse, matcher_server};
use sluice_runtime::{Service, require_peer};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

use crate::{Config, Planner, blocking, telemetry::Passes};

pub(crate) struct Matcher {
    pub(crate) config: Config,
    pub(crate) shutdown: CancellationToken,
}

#[tonic::async_trait]
impl matcher_server::Matcher for Matcher {
    type PlanStream = BoxStream<'static, Result<PlanResponse, Status>>;

    async fn plan(
        &self,
        request: Request<Streaming<PlanRequest>>,
    ) -> Result<Response<Self::PlanStream>, Status> {
        require_peer(&request, &[Service::Queue])?;
        let session = Session {
            requests: request.into_inner(),
            planner: Planner::new(&self.config),
            passes: Passes::new(),
        };
        let responses = stream::try_unfold(session, Session::next_response)
            .inspect_err(|status| tracing::warn!(error = status.message(), "a plan stream failed"))
            .take_until(self.shutdown.clone().cancelled_owned());
        Ok(Response::new(responses.boxed()))
    }
}

/// One stream, and the planner that serves it.
struct Session {
    requests: Streaming<PlanRequest>,
    planner: Planner,
    passes: Passes,
}

impl Session {
    /// Takes requests until one calls for a response, or the queue hangs up.
    async fn next_response(mut self) -> Result<Option<(PlanResponse, Self)>, Status> {
        while let Some(request) = self.requests.message().await? {
            match blocking(move || self.handle(request).map(|response| (response, self))).await? {
                (Some(response), session) => return Ok(Some((response, session))),
                (None, session) => self = session,
            }
        }
        Ok(None)
    }

    fn handle(&mut self, request: PlanRequest) -> Result<Option<PlanResponse>, Status> {
        self.passes.begin();
        self.planner.handle_observed(request, &mut self.passes)
    }
}
