//! Keeps a stream to one pool's matcher open, and translates what passes on it.

use std::sync::Arc;

use backon::BackoffBuilder;
use futures::{StreamExt, stream};
use sluice_model::{Change, PoolName, Preemption, Start, Time, Wait};
use sluice_proto::internal;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use crate::{cluster::Proposals, leader::batches::next_batch, term::Dial};

/// What has changed in a pool, for a matcher to answer with a plan.
pub(crate) struct PoolUpdate {
    pub(crate) pool: PoolName,
    pub(crate) changes: Vec<Change>,
    pub(crate) now: Time,
    /// Whether the plan should say why the other jobs wait.
    pub(crate) explain: bool,
}

impl PoolUpdate {
    /// Makes each request only as it is sent, since a whole snapshot's would dwarf the working copy.
    pub(crate) fn into_requests(self) -> impl Iterator<Item = internal::PlanRequest> + Send {
        let mut changes = (self.changes.into_iter()).map(|it| internal::Change::from(&it));
        let mut more = true;
        std::iter::from_fn(move || {
            let batch = more.then(|| next_batch(&mut changes))?;
            more = changes.len() > 0;
            Some(internal::PlanRequest {
                pool: self.pool.to_string(),
                changes: batch,
                more,
                now_millis: self.now.0,
                explain: self.explain,
            })
        })
    }
}

pub(super) enum Event {
    /// Has the way to send updates. Lockstep keeps more than one from piling up there.
    Opened(mpsc::UnboundedSender<PoolUpdate>),
    Planned {
        proposals: Proposals,
        wake_at: Option<Time>,
    },
    Closed,
}

/// An event, and where it comes from.
pub(super) struct Message {
    pub(super) pool: PoolName,
    pub(super) link: u64,
    pub(super) event: Event,
}

pub(super) struct Connector {
    pub(super) dial: Arc<dyn Dial>,
    pub(super) address: Option<String>,
    pub(super) pool: PoolName,
    pub(super) link: u64,
    pub(super) leader: mpsc::Sender<Message>,
}

impl Connector {
    pub(super) async fn stay_connected(self, jitter_seed: u64) {
        let backoff = sluice_runtime::reconnect_backoff().with_jitter_seed(jitter_seed);
        let mut pauses = backoff.build();
        loop {
            let mut has_planned = false;
            if let Err(status) = self.relay(&mut has_planned).await {
                tracing::warn!(error = status.message(), "no stream to a matcher");
            }
            if has_planned {
                pauses = backoff.build();
            }
            self.send(Event::Closed).await;
            tokio::time::sleep(pauses.next().unwrap_or_default()).await;
        }
    }

    /// Opens one stream, and passes on its plans until it ends.
    async fn relay(&self, has_planned: &mut bool) -> Result<(), Status> {
        let (updates, outbound) = mpsc::unbounded_channel();
        let opening = (self.dial).open(self.address.as_deref(), as_requests(outbound));
        let mut plans = opening.await?;
        self.send(Event::Opened(updates)).await;
        while let Some(plan) = plans.next().await.transpose()? {
            *has_planned = true;
            self.send(read(plan)?).await;
        }
        Ok(())
    }

    async fn send(&self, event: Event) {
        let (pool, link) = (self.pool.clone(), self.link);
        // Nobody listens only once the term has ended.
        let _ = self.leader.send(Message { pool, link, event }).await;
    }
}

fn as_requests(
    updates: mpsc::UnboundedReceiver<PoolUpdate>,
) -> stream::BoxStream<'static, internal::PlanRequest> {
    let updates = UnboundedReceiverStream::new(updates);
    updates
        .flat_map(|it| stream::iter(it.into_requests()))
        .boxed()
}

fn read(plan: internal::PlanResponse) -> Result<Event, Status> {
    let starts = plan.starts.into_iter().map(Start::try_from);
    let preemptions = plan.preemptions.into_iter().map(Preemption::try_from);
    let waits = plan.waits.into_iter().map(Wait::try_from);
    Ok(Event::Planned {
        proposals: Proposals {
            starts: starts.collect::<Result<_, _>>()?,
            preemptions: preemptions.collect::<Result<_, _>>()?,
            waits: waits.collect::<Result<_, _>>()?,
        },
        wake_at: plan.wake_at_millis.map(Time),
    })
}
