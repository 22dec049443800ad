//! What a matcher does with one stream's requests. No I/O, and no clock: each request says what time it is.

use sluice_model::{Change, Interner, JobSpec, Plan, PoolName, Time};
use sluice_proto::internal::{PlanRequest, PlanResponse};
use sluice_scheduler::Scheduler;
use tonic::Status;

use crate::Config;

/// Plans one pool, for as long as one stream lasts.
pub struct Planner {
    /// Absent until the first request.
    pool: Option<PoolName>,
    scheduler: Scheduler,
    specs: Interner<JobSpec>,
}

/// Is shown what a planner takes in and proposes, for metrics and traces.
pub(crate) trait Observer {
    fn changed(&mut self, _: &Change) {}
    fn planned(&mut self, _: &Plan) {}
}

impl Observer for () {}

impl Planner {
    pub fn new(config: &Config) -> Self {
        Self {
            pool: None,
            scheduler: Scheduler::new(config.settings()),
            specs: Interner::default(),
        }
    }

    /// Applies a request's changes and, unless it says that more follow, plans. An error ends the stream.
    pub fn handle(&mut self, request: PlanRequest) -> Result<Option<PlanResponse>, Status> {
        self.handle_observed(request, &mut ())
    }

    pub(crate) fn handle_observed(
        &mut self,
        request: PlanRequest,
        observer: &mut impl Observer,
    ) -> Result<Option<PlanResponse>, Status> {
        self.check_pool(&request.pool)?;
        let scheduler = &mut self.scheduler;
        for (index, change) in request.changes.into_iter().enumerate() {
            let change = Change::try_from(change);
            let mut change =
                change.map_err(|invalid| invalid.within(&format!("changes[{index}]")))?;
            if let Change::PutJob(demand) = &mut change {
                demand.spec = self.specs.share(&demand.spec);
            }
            observer.changed(&change);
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
        observer.planned(&plan);
        let lapse = scheduler.estimates_lapse_at().filter(|&at| at > now);
        let wake_at = plan.wake_at.into_iter().chain(lapse).min();
        Ok(Some(PlanResponse {
            starts: plan.starts.iter().map(Into::into).collect(),
            preemptions: plan.preemptions.iter().map(Into::into).collect(),
            wake_at_millis: wake_at.map(|time| time.0),
            waits: waits.iter().map(Into::into).collect(),
        }))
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
}
