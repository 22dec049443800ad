//! The stream to the queue: its lease, its sequence numbers, and cutting batches into messages.

use std::{collections::VecDeque, time::Duration};

use prost::Message;
use sluice_model::{PodShape, Reason, ReasonCode, Report};
use sluice_proto::internal;

use crate::{
    reporter::{Batch, BatchNumber},
    time::Instant,
};

/// How long a new stream may be silent before its first message.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
/// A message is closed once it passes this.
const MESSAGE_BYTES: usize = 1 << 20;

/// One stream.
#[derive(Debug)]
pub(crate) struct Session {
    largest_message: usize,
    /// The stream is given up at this time, unless the queue is heard from. No write may start after it.
    lease_until: Instant,
    /// Whether the queue has been heard from at all, which begins this controller's term.
    has_begun: bool,
    unsent: VecDeque<internal::SyncRequest>,
    is_sending: bool,
    sequence: u64,
    /// Each uncommitted batch, with the sequence of its last message.
    uncommitted: VecDeque<(u64, BatchNumber)>,
}

impl Session {
    pub(crate) fn new(largest_message: usize, now: Instant) -> Self {
        Self {
            largest_message,
            lease_until: now + HANDSHAKE_TIMEOUT,
            has_begun: false,
            unsent: VecDeque::new(),
            is_sending: false,
            sequence: 0,
            uncommitted: VecDeque::new(),
        }
    }

    pub(crate) fn lease_until(&self) -> Instant {
        self.lease_until
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.has_begun
    }

    pub(crate) fn renew(&mut self, lease_millis: u32, now: Instant) {
        self.lease_until = now + Duration::from_millis(lease_millis.into());
        self.has_begun = true;
    }

    /// Whether all has been sent. Until then changes pile up in the reporter, where they coalesce.
    pub(crate) fn is_idle(&self) -> bool {
        self.unsent.is_empty() && !self.is_sending
    }

    /// The next message, once the stream has taken the last.
    pub(crate) fn next_message(&mut self) -> Option<internal::SyncRequest> {
        let message = self.unsent.pop_front_if(|_| !self.is_sending)?;
        self.is_sending = true;
        Some(message)
    }

    pub(crate) fn sent(&mut self) {
        self.is_sending = false;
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
            let reports: Vec<_> = reports
                .iter()
                .map(|it| encode(it, self.largest_message))
                .collect();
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
fn encode(report: &Report, largest_message: usize) -> internal::Report {
    let encoded = internal::Report::from(report);
    if encoded.encoded_len() <= largest_message / 2 {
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
    let limit = largest_message >> 21;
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
        let mut session = Session::new(64 << 20, Instant::default());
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
