//! Answers dry runs. Each is planned on a stream of its own, so it disturbs no real plan.

use std::time::{Duration, UNIX_EPOCH};

use sluice_model::{Change, PoolName, Reason, ReasonCode, Time};
use sluice_proto::{
    internal::{self, matcher_client::MatcherClient},
    v1,
};
use sluice_runtime::now;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, transport::Channel};

use crate::{
    cluster::{Cluster, Entrant, Trial},
    matcher::{Matchers, Question},
    store::{Error, Lease},
};

const TIMEOUT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_secs(1);
const MOST_NODES: usize = 1000;
/// In one response, so that it stays within the 4 MiB that clients accept by default.
const MOST_NODES_IN_ALL: usize = 10_000;

/// One at a time, since each costs the matcher a whole snapshot.
pub(crate) struct Forecaster {
    due_at: Time,
    working: Option<AbortOnDropHandle<()>>,
}

impl Forecaster {
    pub(crate) fn new() -> Self {
        Self {
            due_at: Time(0),
            working: None,
        }
    }

    pub(crate) fn hurry(&mut self) {
        self.due_at = Time(0);
    }

    /// Returns when it has given an answer, and so can take another question.
    pub(crate) async fn answered(&mut self) {
        match &mut self.working {
            Some(working) => drop(working.await),
            None => std::future::pending().await,
        }
        (self.working, self.due_at) = (None, Time(0));
    }

    pub(crate) async fn run(
        &mut self,
        cluster: &Cluster,
        matchers: &Matchers,
        lease: &Lease,
    ) -> Result<(), Error> {
        if self.working.is_some() || now() < self.due_at {
            return Ok(());
        }
        self.due_at = now() + POLL;
        let Some((question, reports)) = lease.next_question().await? else {
            return Ok(());
        };
        let (trial, lease) = (cluster.trial(reports, now()), lease.clone());
        let matchers = trial
            .snapshots
            .keys()
            .map(|pool| matchers.channel(pool))
            .collect();
        self.working = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let forecasts = tokio::time::timeout(TIMEOUT, forecast(trial, matchers)).await;
            let forecasts = forecasts.ok().and_then(Result::ok).unwrap_or_default();
            if let Err(error) = lease.answer(question, &forecasts).await {
                tracing::warn!(%error, "cannot answer a dry run");
            }
        })));
        Ok(())
    }
}

async fn forecast(trial: Trial, matchers: Vec<Channel>) -> Result<Vec<v1::Forecast>, Status> {
    let mut plans = Vec::new();
    for ((pool, changes), matcher) in trial.snapshots.iter().zip(matchers) {
        plans.push((pool, plan(matcher, pool, changes, trial.now).await?));
    }
    let most_nodes = MOST_NODES.min(MOST_NODES_IN_ALL / trial.entrants.len().max(1));
    let best = |entrant: &Entrant| {
        let plan = |pool| plans.iter().find(|(planned, _)| *planned == pool);
        let offers = entrant.pools.iter().filter_map(plan);
        let offers = offers.map(|(pool, plan)| offer(entrant, pool, plan, trial.now));
        let mut best = offers.min_by_key(lateness).unwrap_or_else(|| v1::Forecast {
            start_time: entrant.times.and_then(|(start, _)| timestamp(start.0)),
            start_by_time: entrant.times.and_then(|(_, by)| timestamp(by.0)),
            reason: entrant.obstacle.as_ref().map(Into::into),
            ..Default::default()
        });
        if let Some(expected) = &entrant.expected {
            best.expected_runtime = expected.runtime.try_into().ok();
            best.runtime_basis.clone_from(&expected.basis);
        }
        best.nodes.sort_unstable();
        best.nodes.dedup();
        best.nodes.truncate(most_nodes);
        best
    };
    Ok(trial.entrants.iter().map(best).collect())
}

/// Orders a job's forecasts, best first.
pub(crate) fn lateness(forecast: &v1::Forecast) -> impl Ord + use<> {
    let is = |code: ReasonCode| {
        forecast
            .reason
            .as_ref()
            .is_some_and(|it| it.code == code.as_str())
    };
    let start = forecast.start_time.filter(|_| forecast.reason.is_some());
    let start = start.map_or(i64::MAX, |time| time.seconds);
    (
        forecast.reason.is_some(),
        start,
        is(ReasonCode::UnknownPool),
        is(ReasonCode::Unsatisfiable),
        is(ReasonCode::PoolClosed),
    )
}

fn offer(
    entrant: &Entrant,
    pool: &PoolName,
    plan: &internal::PlanResponse,
    now: Time,
) -> v1::Forecast {
    let start = plan.starts.iter().find(|start| start.job == entrant.id.0);
    let wait = plan.waits.iter().find(|wait| wait.job == entrant.id.0);
    let (start_by, start_promised) = match start {
        Some(_) => (Some(now.0), false),
        None => wait.map_or((None, false), |it| (it.start_by_millis, it.is_promised)),
    };
    let (start, reason, nodes) = match (start, wait.cloned()) {
        (Some(start), _) => (
            Some(now.0),
            None,
            start.placements.iter().map(|it| it.node.clone()).collect(),
        ),
        (None, Some(wait)) => (
            wait.estimated_start_millis,
            wait.reason,
            wait.promise.unwrap_or_default().nodes,
        ),
        (None, None) => {
            let reason = Reason::new(ReasonCode::Behind, "earlier jobs are being placed");
            (None, Some((&reason).into()), Vec::new())
        }
    };
    v1::Forecast {
        start_time: start.and_then(timestamp),
        start_by_time: start_by.and_then(timestamp),
        start_promised,
        reason,
        pool: pool.to_string(),
        nodes,
        ..Default::default()
    }
}

fn timestamp(millis: i64) -> Option<prost_types::Timestamp> {
    Some((UNIX_EPOCH + Duration::from_millis(millis.try_into().ok()?)).into())
}

async fn plan(
    matcher: Channel,
    pool: &PoolName,
    changes: &[Change],
    now: Time,
) -> Result<internal::PlanResponse, Status> {
    let question = Question {
        pool: pool.clone(),
        changes: changes.to_vec(),
        now,
        explain: true,
    };
    let mut client =
        MatcherClient::new(matcher).max_decoding_message_size(sluice_runtime::MAX_MESSAGE_BYTES);
    let plan = client
        .plan(tokio_stream::iter(question.into_requests()))
        .await?
        .into_inner()
        .message()
        .await?;
    plan.ok_or_else(|| Status::unavailable("the matcher gave no plan"))
}
