//! The leader's end of its controller's stream.

use futures::StreamExt;
use sluice_model::{InventoryChange, QueueStatus, Report};
use sluice_proto::internal;
use tonic::Status;

use super::batches::{batches, next_batch};
use crate::{
    cluster::Outbox,
    job::CreationFailure,
    term::{HEARTBEAT, LEASE_LIFE, Requests, Responses},
};

/// How long a controller may go on writing after each message. It is two heartbeats shorter than the
/// leader's lease, so that a controller stops before its successor starts.
const CONTROLLER_LEASE_MILLIS: u32 = (LEASE_LIFE.as_millis() - 2 * HEARTBEAT.as_millis()) as u32;

pub(crate) fn hung_up() -> Status {
    Status::cancelled("the controller closed its stream")
}

pub(crate) async fn respond(
    responses: &Responses,
    mut response: internal::SyncResponse,
) -> Result<(), Status> {
    response.lease_millis = CONTROLLER_LEASE_MILLIS;
    responses.send(Ok(response)).await.map_err(|_| hung_up())
}

/// What one of the controller's messages says.
pub(super) struct Update {
    pub(super) inventory: Vec<InventoryChange>,
    pub(super) reports: Vec<Report>,
    pub(super) creation_failures: Vec<CreationFailure>,
    /// Whether all that the cluster holds has now been reported.
    pub(super) completes_snapshot: bool,
}

pub(super) struct ControllerLink {
    requests: Requests,
    responses: Responses,
    /// The sequence number of the last message that was read.
    received: u64,
    /// That of the last message of which the controller has been told that it is committed.
    acknowledged: u64,
}

impl ControllerLink {
    pub(super) fn new(requests: Requests, responses: Responses) -> Self {
        Self {
            requests,
            responses,
            received: 0,
            acknowledged: 0,
        }
    }

    /// Loses nothing if it is cancelled.
    pub(super) async fn next(&mut self) -> Result<Update, Status> {
        let request = self.requests.next().await.ok_or_else(hung_up)??;
        let mut creation_failures = Vec::new();
        for failure in request.creation_failures {
            if let Some((attempt_token, reason)) = failure.attempt_token.zip(failure.reason) {
                creation_failures.push(CreationFailure {
                    attempt_token: attempt_token.into(),
                    reason: reason.try_into()?,
                    lasting: failure.lasting,
                });
            }
        }
        self.received = request.sequence;
        Ok(Update {
            inventory: readable(request.inventory, "a change of inventory"),
            reports: readable(request.reports, "a report"),
            creation_failures,
            completes_snapshot: request.synced,
        })
    }

    pub(super) async fn order_creations(
        &mut self,
        creations: Vec<internal::Creation>,
    ) -> Result<(), Status> {
        for creations in batches(creations.into_iter()) {
            let response = internal::SyncResponse {
                creations,
                ..Default::default()
            };
            respond(&self.responses, response).await?;
        }
        Ok(())
    }

    /// Sends orders and news. With `is_all_committed`, it also acknowledges every message so far.
    pub(super) async fn tell(
        &mut self,
        outbox: Outbox,
        mut statuses: Vec<QueueStatus>,
        is_all_committed: bool,
    ) -> Result<(), Status> {
        let mut orders = outbox.orders.iter().map(internal::Order::from);
        let mut notices = outbox.notices.iter().map(internal::Notice::from);
        let mut progress = outbox.progress.iter().map(internal::Progress::from);
        let committed = match is_all_committed {
            true => self.received,
            false => self.acknowledged,
        };
        loop {
            let response = internal::SyncResponse {
                orders: next_batch(&mut orders),
                notices: next_batch(&mut notices),
                queues: statuses.drain(..).map(|it| (&it).into()).collect(),
                progress: next_batch(&mut progress),
                committed,
                ..Default::default()
            };
            let is_empty = response.orders.is_empty()
                && response.notices.is_empty()
                && response.queues.is_empty()
                && response.progress.is_empty();
            if is_empty && self.acknowledged == committed {
                return Ok(());
            }
            self.acknowledged = committed;
            respond(&self.responses, response).await?;
        }
    }
}

/// Leaves out what cannot be read, so that one bad workload or node does not stall the rest.
fn readable<W, M>(messages: Vec<W>, what: &str) -> Vec<M>
where
    M: TryFrom<W, Error: std::fmt::Display>,
{
    let read = |message| {
        let read = M::try_from(message);
        read.inspect_err(|error| tracing::error!(%error, "skipping {what}"))
            .ok()
    };
    messages.into_iter().filter_map(read).collect()
}
