//! The Sync stream to the queue: keeping one open, and cutting batches into messages.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use backon::BackoffBuilder;
use prost::Message;
use sluice_model::{Notice, Order, PodShape, Progress, QueueStatus, Reason, ReasonCode, Report};
use sluice_proto::internal::{self, pools_client::PoolsClient};
use sluice_runtime::{Channel, MAX_MESSAGE_BYTES, reconnect_backoff};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{Code, Status};

use crate::index::{Batch, BatchNumber};

const STANDBY_PAUSE: Duration = Duration::from_secs(1);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
/// A message is closed once it passes this.
const MESSAGE_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub(crate) enum News {
    Opened(Session),
    Heard(Heard),
    Closed,
    /// Another controller holds the cluster.
    StandingBy,
}

#[derive(Debug)]
pub(crate) struct Heard {
    pub(crate) orders: Vec<Order>,
    pub(crate) notices: Vec<Notice>,
    pub(crate) queues: Vec<QueueStatus>,
    pub(crate) progress: Vec<Progress>,
    pub(crate) creations: Vec<internal::Creation>,
    pub(crate) committed: u64,
    /// No write may start after this.
    pub(crate) lease_until: Instant,
}

/// Opens one stream after another, until nobody listens for news.
pub(crate) async fn maintain(
    channel: Channel,
    hello: internal::Hello,
    news: mpsc::UnboundedSender<News>,
) {
    let mut queue = PoolsClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let mut pauses = reconnect_backoff().build();
    let mut last_complaint = String::new();
    loop {
        let began = Instant::now();
        let Err(status) = converse(&mut queue, &hello, &news).await;
        if began.elapsed() > STANDBY_PAUSE {
            pauses = reconnect_backoff().build();
            last_complaint.clear();
        }
        let standby = status.code() == Code::FailedPrecondition;
        let problem = status.message();
        match standby {
            _ if problem == last_complaint => {}
            true => tracing::info!(reason = problem, "standing by"),
            false => tracing::warn!(problem, "no stream to the queue; trying again"),
        }
        last_complaint = problem.into();
        let (outcome, pause) = match standby {
            true => (News::StandingBy, STANDBY_PAUSE),
            false => (News::Closed, pauses.next().unwrap_or(STANDBY_PAUSE)),
        };
        if news.send(outcome).is_err() {
            return;
        }
        tokio::time::sleep(pause).await;
    }
}

async fn converse(
    queue: &mut PoolsClient<Channel>,
    hello: &internal::Hello,
    news: &mpsc::UnboundedSender<News>,
) -> Result<std::convert::Infallible, Status> {
    let silent = || Status::deadline_exceeded("the queue has gone silent");
    let tell = |item| news.send(item).map_err(|_| Status::cancelled("stopping"));
    let hello = internal::SyncRequest {
        hello: Some(hello.clone()),
        ..internal::SyncRequest::default()
    };
    let (sender, requests) = mpsc::channel(1);
    let requests = tokio_stream::once(hello).chain(ReceiverStream::new(requests));
    let opened = timeout(HANDSHAKE_TIMEOUT, queue.sync(requests)).await;
    let mut responses = opened.map_err(|_| silent())??.into_inner();
    let mut session = Some(Session::new(sender));
    let mut lease_until = Instant::now() + HANDSHAKE_TIMEOUT;
    loop {
        let response = tokio::time::timeout_at(lease_until.into(), responses.message()).await;
        let response = response.map_err(|_| silent())??;
        let response = response.ok_or_else(|| Status::unavailable("the queue hung up"))?;
        // After this process was frozen, what lay in its buffers is too old to act on.
        let now = Instant::now();
        if now > lease_until {
            return Err(silent());
        }
        lease_until = now + Duration::from_millis(response.lease_millis.into());
        if let Some(session) = session.take() {
            tracing::info!("leading the cluster");
            tell(News::Opened(session))?;
        }
        let orders = response.orders.into_iter().map(Order::try_from);
        let notices = response.notices.into_iter().map(Notice::try_from);
        let queues = response.queues.into_iter().map(QueueStatus::try_from);
        let progress = response.progress.into_iter().map(Progress::try_from);
        tell(News::Heard(Heard {
            orders: orders.collect::<Result<_, _>>()?,
            // A newer queue may give a reason that this build has no name for.
            notices: notices.flatten().collect(),
            queues: queues.flatten().collect(),
            progress: progress.flatten().collect(),
            creations: response.creations,
            committed: response.committed,
            lease_until,
        }))?;
    }
}

/// The sending half of one stream.
#[derive(Debug)]
pub(crate) struct Session {
    sender: mpsc::Sender<internal::SyncRequest>,
    unsent: VecDeque<internal::SyncRequest>,
    sequence: u64,
    /// Each uncommitted batch, with the sequence of its last message.
    uncommitted: VecDeque<(u64, BatchNumber)>,
}

impl Session {
    fn new(sender: mpsc::Sender<internal::SyncRequest>) -> Self {
        Self {
            sender,
            unsent: VecDeque::new(),
            sequence: 0,
            uncommitted: VecDeque::new(),
        }
    }

    /// While it is not, changes pile up in the index, where they coalesce.
    pub(crate) fn is_idle(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Hands one message to the stream, once there is one and it has room. Safe to cancel.
    pub(crate) async fn send(&mut self) {
        if !self.is_idle()
            && let Ok(permit) = self.sender.reserve().await
            && let Some(message) = self.unsent.pop_front()
        {
            return permit.send(message);
        }
        std::future::pending().await
    }

    pub(crate) fn enqueue(&mut self, batch: &Batch) {
        let (mut message, mut bytes) = (internal::SyncRequest::default(), 0);
        let mut make_room =
            |session: &mut Self, message: &mut internal::SyncRequest, needed: usize| {
                if bytes > 0 && bytes + needed > MESSAGE_BYTES {
                    session.push(std::mem::take(message));
                    bytes = 0;
                }
                bytes += needed;
            };
        for change in batch.inventory.iter().map(internal::InventoryChange::from) {
            make_room(self, &mut message, change.encoded_len());
            message.inventory.push(change);
        }
        for reports in [&batch.together[..]]
            .into_iter()
            .chain(batch.reports.chunks(1))
        {
            let reports: Vec<_> = reports.iter().map(encode).collect();
            make_room(
                self,
                &mut message,
                reports.iter().map(Message::encoded_len).sum(),
            );
            message.reports.extend(reports);
        }
        message.synced = batch.synced;
        self.push(message);
        self.uncommitted.push_back((self.sequence, batch.number));
    }

    pub(crate) fn enqueue_failure(&mut self, failure: internal::CreationFailure) {
        self.push(internal::SyncRequest {
            creation_failures: vec![failure],
            ..internal::SyncRequest::default()
        });
    }

    fn push(&mut self, mut message: internal::SyncRequest) {
        self.sequence += 1;
        message.sequence = self.sequence;
        self.unsent.push_back(message);
    }

    /// The newest batch that has just become wholly durable.
    pub(crate) fn commit(&mut self, sequence: u64) -> Option<BatchNumber> {
        let covered = self
            .uncommitted
            .partition_point(|(last, _)| *last <= sequence);
        self.uncommitted
            .drain(..covered)
            .next_back()
            .map(|(_, batch)| batch)
    }
}

/// A report too large to send would end every stream, so it is cut down and kept out of the queue.
fn encode(report: &Report) -> internal::Report {
    let encoded = internal::Report::from(report);
    if encoded.encoded_len() <= MAX_MESSAGE_BYTES / 2 {
        return encoded;
    }
    let mut report = report.clone();
    for role in &mut std::sync::Arc::make_mut(&mut report.spec).roles {
        let request = role.shape.request.clone();
        role.shape = PodShape {
            request,
            ..PodShape::default()
        }
        .into();
    }
    let limit = MAX_MESSAGE_BYTES >> 21;
    let message =
        format!("its pods' labels and constraints pass {limit} MiB; make them more alike");
    report.blocker = Some(Reason::new(ReasonCode::Unsupported, message));
    report
        .members
        .retain(|m| m.phase != sluice_model::Phase::Waiting);
    internal::Report::from(&report)
}

#[cfg(test)]
mod tests {
    use sluice_model::InventoryChange;

    use super::*;

    #[test]
    fn a_large_batch_is_cut_up_and_commits_only_with_its_last_message() {
        let labels = [("filler".to_owned(), "x".repeat(MESSAGE_BYTES / 3))];
        let change = InventoryChange::PutNamespace("ns".into(), labels.into());
        let mut session = Session::new(mpsc::channel(1).0);
        session.enqueue(&Batch {
            inventory: vec![change; 5],
            synced: true,
            ..Batch::default()
        });
        let outline = |m: &internal::SyncRequest| (m.sequence, m.inventory.len(), m.synced);
        let outline: Vec<_> = session.unsent.iter().map(outline).collect();
        assert_eq!(outline, [(1, 2, false), (2, 2, false), (3, 1, true)]);
        assert_eq!(session.commit(2), None);
        assert_eq!(session.commit(3), Some(BatchNumber::default()));
    }
}
