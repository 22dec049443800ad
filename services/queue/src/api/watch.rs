//! `WatchJobs`: each watcher reads the log of transitions at its own pace.

mod cursor;
mod log;
mod permits;

use std::{sync::Arc, time::Duration};

use futures::stream::{self, BoxStream, StreamExt};
use sluice_proto::v1::{JobEvent, WatchJobsRequest, WatchJobsResponse};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::{Code, Status};

use self::{
    cursor::Cursor,
    log::{Log, RETRY},
    permits::{Permit, Permits},
};
use super::{
    access::{Access, Token, Verb},
    errors::invalid,
    filter,
    reading::Reader,
    selector,
};
use crate::store::{self, LogKey, WatchScope, Watermark};

/// How often a watcher with no news gets a fresh token, and has its right checked.
const REFRESH: Duration = Duration::from_secs(10);
const QUICKEST_REFRESH: Duration = Duration::from_millis(100);
/// Even a paused watch repeats its token this often. The API promises 15 seconds.
const LONGEST_SILENCE: Duration = Duration::from_secs(13);

pub(super) type Events = BoxStream<'static, Result<WatchJobsResponse, Status>>;

/// What this replica's watches share.
pub(super) struct Watches {
    reader: Reader,
    log: Arc<Log>,
    permits: Permits,
    retention: Duration,
    shutdown: CancellationToken,
    _poller: AbortOnDropHandle<std::convert::Infallible>,
}

impl Watches {
    pub(super) fn new(
        reader: Reader,
        log: store::Log,
        retention: Duration,
        shutdown: CancellationToken,
    ) -> Self {
        let log = Arc::new(Log::new(log));
        let polled = log.clone();
        let poller = tokio::spawn(async move { polled.poll_for_ever().await });
        Self {
            reader,
            log,
            permits: Permits::default(),
            retention,
            shutdown,
            _poller: AbortOnDropHandle::new(poller),
        }
    }

    /// A token from which a watch misses nothing that commits after this call.
    pub(super) async fn token(&self) -> Result<String, Status> {
        Ok(Cursor::at(self.log.mark().await?).token())
    }

    pub(super) async fn watch(
        &self,
        token: &Token,
        request: WatchJobsRequest,
    ) -> Result<Events, Status> {
        let mut scope = WatchScope {
            namespace: filter::namespace(&request.namespace)?.map(Into::into),
            job_id: Some(request.job_id).filter(|&id| id != 0),
            queue: filter::name("queue", &request.queue)?.map(Into::into),
            selector: selector::checked("label_selector", &request.label_selector)?,
        };
        let resumed = match request.resume_token.as_str() {
            "" => None,
            text => Some(Cursor::parse(text).ok_or_else(|| {
                let sources = "must be the resume_token of a watch or the watch_token of a listing";
                invalid("resume_token", sources)
            })?),
        };
        if let Some(id) = scope.job_id {
            let job = self
                .reader
                .job_by_id(Verb::Watch, token, scope.namespace.as_deref(), id);
            scope.namespace = Some(job.await?.namespace);
        }
        let namespace = scope.namespace.as_deref();
        let caller = self
            .reader
            .access
            .require(token, Verb::Watch, namespace)
            .await?;

        let Watches { log, retention, .. } = self;
        let permit = self.permits.take(caller.name)?;
        let mark = log.mark().await?;
        let mut cursor = resumed.unwrap_or(Cursor::at(mark));
        if resumed.is_none() && scope.job_id.is_some() {
            cursor.next = LogKey::default();
        }
        // One from beyond the horizon is of another database, or from after this one's backup.
        if cursor.next.position > mark.horizon || has_expired(cursor, mark, *retention) {
            return Err(out_of_range());
        }
        let watcher = Watcher {
            access: self.reader.access.clone(),
            token: token.clone(),
            marks: log.subscribe(),
            log: log.clone(),
            retention: *retention,
            scope,
            cursor,
            _permit: permit,
        };
        Ok(watcher.into_stream(self.shutdown.clone()))
    }
}

fn has_expired(cursor: Cursor, mark: Watermark, retention: Duration) -> bool {
    let age = u64::try_from(mark.now.0.saturating_sub(cursor.since));
    age.is_ok_and(|age| Duration::from_millis(age) > retention)
}

fn out_of_range() -> Status {
    Status::out_of_range(
        "the history from that token on is no longer kept; list the jobs again, and watch from \
         the listing's watch_token",
    )
}

fn response(events: Vec<JobEvent>, cursor: Cursor) -> WatchJobsResponse {
    WatchJobsResponse {
        events,
        resume_token: cursor.token(),
    }
}

struct Watcher {
    access: Arc<Access>,
    token: Token,
    log: Arc<Log>,
    marks: watch::Receiver<Watermark>,
    retention: Duration,
    scope: WatchScope,
    cursor: Cursor,
    _permit: Permit,
}

enum Progress {
    /// Until the transport asks for more.
    Resting(Box<Watcher>),
    /// A task of its own, since a stream that flow control stops midway would keep whatever
    /// connection or lock it had. The cursor is the last that was sent.
    Reading(AbortOnDropHandle<Page>, Cursor),
}

type Page = Result<(Vec<JobEvent>, Box<Watcher>), Status>;

impl Progress {
    async fn next(self) -> Result<(WatchJobsResponse, Self), Status> {
        let (mut task, sent) = match self {
            Self::Reading(task, sent) => (task, sent),
            Self::Resting(watcher) => {
                let sent = watcher.cursor;
                (AbortOnDropHandle::new(tokio::spawn(watcher.page())), sent)
            }
        };
        let Ok(page) = timeout(LONGEST_SILENCE, &mut task).await else {
            return Ok((response(Vec::new(), sent), Self::Reading(task, sent)));
        };
        let (events, watcher) = page.map_err(|_| Status::internal("the watch failed"))??;
        Ok((response(events, watcher.cursor), Self::Resting(watcher)))
    }
}

impl Watcher {
    fn into_stream(self, shutdown: CancellationToken) -> Events {
        let first = response(Vec::new(), self.cursor);
        let rest = stream::try_unfold(Progress::Resting(Box::new(self)), move |progress| {
            let next = shutdown.clone().run_until_cancelled_owned(progress.next());
            async {
                let stopping = "this server is stopping; watch again from the last resume_token";
                let next = next.await.ok_or_else(|| Status::unavailable(stopping));
                next?.map(Some)
            }
        });
        stream::iter([Ok(first)]).chain(rest).boxed()
    }

    /// Waits for events, or until it is time for a fresh token.
    async fn page(mut self: Box<Self>) -> Page {
        let due = Instant::now() + (self.retention / 4).clamp(QUICKEST_REFRESH, REFRESH);
        loop {
            match self.read().await {
                Ok(events) if !events.is_empty() || Instant::now() >= due => {
                    return Ok((events, self));
                }
                Ok(_) => {
                    let at = self.cursor.next.position;
                    let news = self
                        .marks
                        .wait_for(|mark| at < mark.end || at > mark.horizon);
                    drop(timeout_at(due, news).await);
                }
                // The controller or the database is away, so the watch pauses.
                Err(status) if status.code() == Code::Unavailable => sleep(RETRY).await,
                Err(status) => return Err(status),
            }
        }
    }

    async fn read(&mut self) -> Result<Vec<JobEvent>, Status> {
        let namespace = self.scope.namespace.as_deref();
        (self.access.require(&self.token, Verb::Watch, namespace)).await?;
        let mark = *self.marks.borrow();
        // A physical restore takes the log back, and it would grow again behind this watch.
        let position = self.cursor.next.position;
        if position > mark.horizon && position > self.log.mark().await?.horizon {
            return Err(out_of_range());
        }
        let (events, cursor) = self.log.read(&self.scope, self.cursor, mark).await?;
        // Checked last, since pruning may have overtaken a read that had to wait.
        if has_expired(self.cursor, *self.marks.borrow(), self.retention) {
            return Err(out_of_range());
        }
        let mut visible = Vec::with_capacity(events.len());
        for event in events {
            if let Some(job) = &event.job
                && self
                    .access
                    .allows_for(job, &self.token, Verb::Watch)
                    .await?
            {
                visible.push(event);
            }
        }
        self.cursor = cursor;
        Ok(visible)
    }
}
