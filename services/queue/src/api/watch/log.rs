//! The log of transitions: how far it may be read, and pages of it.

use std::{convert::Infallible, time::Duration};

use sluice_model::Time;
use sluice_proto::v1::JobEvent;
use tokio::sync::{Notify, Semaphore, watch};
use tonic::Status;

use super::cursor::Cursor;
use crate::store::{self, LogKey, ScannedStep, WatchScope, Watermark};

const POLL: Duration = Duration::from_millis(50);
pub(super) const RETRY: Duration = Duration::from_secs(1);
/// How many watchers read at once. The poller takes one more connection.
const CONNECTIONS: usize = 2;
/// How many transitions one read looks at, whether or not they pass the filter.
const SCANNED: usize = 1000;
const PAGE_BYTES: i64 = 1 << 20;

impl Cursor {
    /// Is owed all that commits after this watermark, and the little that its horizon still hides.
    pub(super) fn at(mark: Watermark) -> Self {
        Self {
            next: LogKey::start_of(mark.end),
            since: mark.now.0,
        }
    }
}

/// Polls the watermark while anybody watches, and shares a few connections between the watchers.
pub(super) struct Log {
    store: store::Log,
    connections: Semaphore,
    /// Always the latest, but receivers are woken only when its `end` moves.
    marks: watch::Sender<Watermark>,
    subscribed: Notify,
}

impl Log {
    pub(super) fn new(store: store::Log) -> Self {
        Self {
            store,
            connections: Semaphore::new(CONNECTIONS),
            marks: watch::Sender::default(),
            subscribed: Notify::new(),
        }
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<Watermark> {
        let marks = self.marks.subscribe();
        self.subscribed.notify_one();
        marks
    }

    pub(super) async fn poll_for_ever(&self) -> Infallible {
        loop {
            while self.marks.receiver_count() == 0 {
                self.subscribed.notified().await;
            }
            let is_reachable = self.mark().await.is_ok();
            tokio::time::sleep(if is_reachable { POLL } else { RETRY }).await;
        }
    }

    pub(super) async fn mark(&self) -> Result<Watermark, Status> {
        let mark = self.store.watermark().await?;
        (self.marks).send_if_modified(|old| std::mem::replace(old, mark).end != mark.end);
        Ok(mark)
    }

    /// Reads at most one page towards the end of `mark`, and says where to go on from.
    pub(super) async fn read(
        &self,
        scope: &WatchScope,
        mut cursor: Cursor,
        mark: Watermark,
    ) -> Result<(Vec<JobEvent>, Cursor), Status> {
        let end = LogKey::start_of(mark.end);
        if cursor.next >= end {
            cursor.advance(end, mark.since.0);
            return Ok((Vec::new(), cursor));
        }
        let _connection = self.connections.acquire().await;
        let scanned = self
            .store
            .scan(scope, cursor.next, mark.end, SCANNED + 1)
            .await?;
        let (page, rest) = scanned.split_at(page_length(&scanned));
        match rest.first() {
            Some(next) => cursor.advance(next.key, Time::from(next.at).min(mark.since).0),
            None => cursor.advance(end, mark.since.0),
        }
        let in_scope = page.iter().filter(|step| step.bytes.is_some());
        let keys: Vec<_> = in_scope.map(|step| step.key).collect();
        Ok((self.store.events(&keys).await?, cursor))
    }
}

/// How many of these fit on a page: at least one, so that a watch always gets on.
fn page_length(steps: &[ScannedStep]) -> usize {
    let mut bytes = 0;
    let fitting = steps.iter().take(SCANNED).take_while(|step| {
        let is_first = bytes == 0;
        bytes += step.bytes.unwrap_or(0);
        is_first || bytes <= PAGE_BYTES
    });
    fitting.count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn length(sizes: &[Option<i64>]) -> usize {
        let step = |&bytes| ScannedStep {
            key: LogKey::default(),
            at: store::Timestamp::default(),
            bytes,
        };
        page_length(&sizes.iter().map(step).collect::<Vec<_>>())
    }

    #[test]
    fn a_page_is_bounded_by_rows_and_by_bytes_but_is_never_stuck() {
        let half = Some(PAGE_BYTES / 2);
        assert_eq!(length(&[None; SCANNED + 1]), SCANNED);
        assert_eq!(length(&[half, None, half, half]), 3);
        assert_eq!(length(&[None, Some(PAGE_BYTES + 1), half]), 2);
    }
}
