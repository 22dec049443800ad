//! The `Plan` stream.

use std::time::Instant;

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use sluice_model::{Change, Interner, JobSpec, PoolName, Time};
use sluice_proto::internal::{PlanRequest, PlanResponse, matcher_server};
use sluice_runtime::{Service, require_peer};
use sluice_scheduler::{Scheduler, Settings};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

use crate::{blocking, telemetry::Traces};

pub(crate) struct Matcher {
    pub(crate) settings: Settings,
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
            pool: None,
            scheduler: Scheduler::new(self.settings.clone()),
            specs: Interner::default(),
            traces: Traces::default(),
        };
        let responses = stream::try_unfold(session, Session::next_response)
            .inspect_err(|status| tracing::warn!(error = status.message(), "a plan stream failed"))
            .take_until(self.shutdown.clone().cancelled_owned());
        Ok(Response::new(responses.boxed()))
    }
}

/// All that one stream knows.
struct Session {
    requests: Streaming<PlanRequest>,
    /// Absent until the first request.
    pool: Option<PoolName>,
    scheduler: Scheduler,
    specs: Interner<JobSpec>,
    traces: Traces,
}

impl Session {
    /// Takes requests until one calls for a response, or the queue hangs up.
    async fn next_response(mut self) -> Result<Option<(PlanResponse, Self)>, Status> {
        while let Some(request) = self.requests.message().await? {
            self.check_pool(&request.pool)?;
            match blocking(move || self.step(request).map(|response| (response, self))).await? {
                (Some(response), session) => return Ok(Some((response, session))),
                (None, session) => self = session,
            }
        }
        Ok(None)
    }

    fn check_pool(&mut self, named: &str) -> Result<(), Status> {
        match &self.pool {
            None if named.is_empty() => Err(Status::invalid_argument(
                "pool: is required in a stream's first request",
            )),
            None => {
                tracing::info!(pool = named, "planning a pool");
                self.pool = Some(named.into());
                Ok(())
            }
            Some(pool) if named.is_empty() || named == pool.as_str() => Ok(()),
            Some(pool) => Err(Status::invalid_argument(format!(
                "pool: this stream plans {pool}; open another for each pool"
            ))),
        }
    }

    /// Applies a request's changes and, unless more are to follow, plans.
    fn step(&mut self, request: PlanRequest) -> Result<Option<PlanResponse>, Status> {
        let (scheduler, traces) = (&mut self.scheduler, &mut self.traces);
        let began = Instant::now();
        for (index, change) in request.changes.into_iter().enumerate() {
            let change = Change::try_from(change);
            let mut change =
                change.map_err(|invalid| invalid.within(&format!("changes[{index}]")))?;
            if let Change::PutJob(demand) = &mut change {
                demand.spec = self.specs.share(&demand.spec);
            }
            traces.follow(&change);
            scheduler.apply(change);
        }
        if request.more {
            return Ok(None);
        }
        let now = Time(request.now_millis);
        let plan = scheduler.plan(now);
        let waits = if request.explain {
            scheduler.explain(now)
        } else {
            Vec::new()
        };
        traces.planned(&plan, began);
        let lapse = scheduler.estimates_lapse_at().filter(|&at| at > now);
        let wake_at = plan.wake_at.into_iter().chain(lapse).min();
        Ok(Some(PlanResponse {
            starts: plan.starts.iter().map(Into::into).collect(),
            preemptions: plan.preemptions.iter().map(Into::into).collect(),
            wake_at_millis: wake_at.map(|time| time.0),
            waits: waits.iter().map(Into::into).collect(),
        }))
    }
}
