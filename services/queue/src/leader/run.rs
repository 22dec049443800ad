//! Runs a term: the leader, and beside it the heartbeat that keeps its lease.

use std::{convert::Infallible, time::Duration};

use sluice_proto::internal;
use tonic::Status;

use super::{
    Leader,
    controller::{hung_up, respond},
    tasks::Tasks,
};
use crate::term::{HEARTBEAT, Lease, Requests, Responses, Term};

/// How long a lease that cannot be handed back may hold up the end of a term.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);

impl Term {
    /// Leads until something fails, the controller leaves, or `shutdown` completes. Then it tells the
    /// controller why, and hands the lease back. To drop this future is the same as a crash.
    pub async fn run(
        self,
        requests: Requests,
        responses: Responses,
        shutdown: impl Future<Output = ()>,
    ) {
        let (tasks, background) = Tasks::new();
        // The leader comes last, so that its work cannot use up the others' share of each poll.
        let Err(status) = tokio::select! {
            biased;
            () = shutdown => Err(Status::unavailable("the queue is stopping")),
            () = responses.closed() => Err(hung_up()),
            ended = keep_lease(&*self.lease, &responses) => ended,
            never = background => Ok(never),
            ended = Leader::lead(&self, requests, responses.clone(), tasks) => ended,
        };
        tracing::warn!(reason = status.message(), "no longer leading");
        let _ = responses.try_send(Err(status));
        drop(responses);
        // Failing this costs a successor only the wait for expiry.
        let _ = tokio::time::timeout(RELEASE_TIMEOUT, self.lease.release()).await;
    }
}

async fn keep_lease(lease: &dyn Lease, responses: &Responses) -> Result<Infallible, Status> {
    loop {
        respond(responses, internal::SyncResponse::default()).await?;
        tokio::time::sleep(HEARTBEAT).await;
        lease.renew().await?;
    }
}
