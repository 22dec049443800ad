//! Turns matchers' plans for a dry run into what its caller is told. No I/O.

use std::{
    collections::BTreeMap,
    time::{Duration, UNIX_EPOCH},
};

use sluice_model::{PoolName, Reason, ReasonCode, Time};
use sluice_proto::{internal, v1};

use crate::cluster::Entrant;

/// How many nodes one forecast names, and how many all of a response do. The latter keeps it within
/// the 4 MiB that clients accept by default.
const MOST_NODES: usize = 1000;
const MOST_NODES_IN_ALL: usize = 10_000;

/// The best offer to each job, of the pools that it could go to.
pub(crate) fn forecasts(
    entrants: &[Entrant],
    plans: &BTreeMap<PoolName, internal::PlanResponse>,
    now: Time,
) -> Vec<v1::Forecast> {
    let most_nodes = MOST_NODES.min(MOST_NODES_IN_ALL / entrants.len().max(1));
    let best = |entrant: &Entrant| {
        let offers = entrant
            .pools
            .iter()
            .filter_map(|it| plans.get_key_value(it));
        let offers = offers.map(|(pool, plan)| offer(entrant, pool, plan, now));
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
    entrants.iter().map(best).collect()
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
