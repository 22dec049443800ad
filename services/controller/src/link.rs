//! Keeping a Sync stream to the queue open, and moving messages over it.

use std::time::{Duration, Instant};

use backon::BackoffBuilder;
use sluice_controller_core::LinkEvent;
use sluice_proto::internal::{Hello, SyncRequest, pools_client::PoolsClient};
use sluice_runtime::{Channel, MAX_MESSAGE_BYTES, reconnect_backoff};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::timeout,
};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{Code, Status};
use tracing::Instrument;

const STANDBY_PAUSE: Duration = Duration::from_secs(1);
const OPENING_TIMEOUT: Duration = Duration::from_secs(15);

/// The driver's end of one stream.
struct Stream {
    sender: mpsc::Sender<SyncRequest>,
    /// Ends it, for a reason.
    hang_up: oneshot::Sender<String>,
}

/// An event, and the stream if it is the opening of one.
type News = (LinkEvent, Option<Stream>);

pub(crate) struct Link {
    /// What the task that opens streams starts with.
    unstarted: Option<(Channel, Hello, mpsc::UnboundedSender<News>)>,
    task: JoinSet<()>,
    news: mpsc::UnboundedReceiver<News>,
    stream: Option<Stream>,
    unsent: Option<SyncRequest>,
}

impl Link {
    pub(crate) fn new(queue: Channel, hello: Hello) -> Self {
        let (told, news) = mpsc::unbounded_channel();
        Self {
            unstarted: Some((queue, hello, told)),
            task: JoinSet::new(),
            news,
            stream: None,
            unsent: None,
        }
    }

    pub(crate) fn start(&mut self) {
        if let Some((queue, hello, told)) = self.unstarted.take() {
            self.task
                .spawn(maintain(queue, hello, told).instrument(tracing::info_span!("link")));
        }
    }

    pub(crate) fn is_started(&self) -> bool {
        self.unstarted.is_none()
    }

    /// It goes during a later [`Link::next`], which then gives [`LinkEvent::Sent`].
    pub(crate) fn send(&mut self, message: SyncRequest) {
        self.unsent = Some(message);
    }

    pub(crate) fn hang_up(&mut self, why: String) {
        if let Some(stream) = self.stream.take() {
            stream.hang_up.send(why).ok();
        }
    }

    /// Absent if the task has died. Safe to cancel.
    pub(crate) async fn next(&mut self) -> Option<LinkEvent> {
        let sent = async {
            let stream = self.stream.as_ref().filter(|_| self.unsent.is_some())?;
            stream
                .sender
                .reserve()
                .await
                .ok()?
                .send(self.unsent.take()?);
            Some(LinkEvent::Sent)
        };
        let news = tokio::select! {
            Some(event) = sent => return Some(event),
            news = self.news.recv() => news?,
        };
        Some(self.take_in(news))
    }

    /// An event that has come already.
    pub(crate) fn try_next(&mut self) -> Option<LinkEvent> {
        let news = self.news.try_recv().ok()?;
        Some(self.take_in(news))
    }

    fn take_in(&mut self, (event, stream): News) -> LinkEvent {
        if !matches!(event, LinkEvent::Heard(_)) {
            (self.stream, self.unsent) = (stream, None);
        }
        event
    }
}

/// Opens one stream after another, until nobody listens for news.
async fn maintain(channel: Channel, hello: Hello, news: mpsc::UnboundedSender<News>) {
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
            true => (LinkEvent::StandingBy, STANDBY_PAUSE),
            false => (LinkEvent::Closed, pauses.next().unwrap_or(STANDBY_PAUSE)),
        };
        if news.send((outcome, None)).is_err() {
            return;
        }
        tokio::time::sleep(pause).await;
    }
}

async fn converse(
    queue: &mut PoolsClient<Channel>,
    hello: &Hello,
    news: &mpsc::UnboundedSender<News>,
) -> Result<std::convert::Infallible, Status> {
    let stopping = || Status::cancelled("stopping");
    let tell = |event, stream| news.send((event, stream)).map_err(|_| stopping());
    let hello = SyncRequest {
        hello: Some(hello.clone()),
        ..SyncRequest::default()
    };
    let ((sender, requests), (hang_up, mut hung_up)) = (mpsc::channel(1), oneshot::channel());
    let requests = tokio_stream::once(hello).chain(ReceiverStream::new(requests));
    let opened = timeout(OPENING_TIMEOUT, queue.sync(requests)).await;
    let opened = opened.map_err(|_| Status::deadline_exceeded("the queue has gone silent"))?;
    let mut responses = opened?.into_inner();
    tell(LinkEvent::Opened, Some(Stream { sender, hang_up }))?;
    let mut is_first = true;
    loop {
        let response = tokio::select! {
            biased;
            why = &mut hung_up => return Err(why.map_or_else(|_| stopping(), Status::aborted)),
            response = responses.message() => response?,
        };
        let response = response.ok_or_else(|| Status::unavailable("the queue hung up"))?;
        if std::mem::take(&mut is_first) {
            tracing::info!("leading the cluster");
        }
        tell(LinkEvent::Heard(response), None)?;
    }
}
