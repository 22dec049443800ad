//! How often reports are flushed and statuses written, given the writes that start and stop pods.

use std::{collections::BTreeMap, time::Duration};

use crate::time::Instant;

/// The least time between two flushes. The first change after a lull goes at once.
const FLUSH_INTERVAL: Duration = Duration::from_millis(4);
/// With this many writes waiting their turn, fuller batches leave more CPU to the API server.
const BUSY_BACKLOG: usize = 256;
const BUSY_FLUSH_INTERVAL: Duration = Duration::from_millis(100);
/// The least time between two of one writer's statuses.
const STATUS_INTERVAL: Duration = Duration::from_millis(20);
/// The same, while pods are being started or stopped.
const BUSY_STATUS_INTERVAL: Duration = Duration::from_millis(500);
/// For [`Pace::InLulls`]: how long a lull is, and how long a write waits for one.
const LULL: Duration = Duration::from_millis(500);
const LONGEST_WAIT_FOR_LULL: Duration = Duration::from_secs(2);
/// The kubelet makes about ten requests for each pod that is bound to Slurm, and statuses yield to
/// those too: for this long for each pod, and for `MOST_SLURM_WORK` after the last.
const SLURM_WORK_PER_POD: Duration = Duration::from_millis(250);
const MOST_SLURM_WORK: Duration = Duration::from_secs(3);

/// How far a writer of statuses gives way to the writes that start and stop pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// Fifty writes a second, or two while those are in flight.
    Steady,
    /// Only once those have paused, or else one every two seconds.
    InLulls,
}

/// `W` names a writer of statuses.
pub(crate) struct Pacer<W> {
    last_flush: Option<Instant>,
    last_order: Instant,
    /// Until then the kubelet counts as writing, for the pods that were last bound to Slurm.
    slurm_busy_until: Instant,
    last_status: BTreeMap<W, Instant>,
}

impl<W: Ord> Pacer<W> {
    pub(crate) fn new() -> Self {
        Self {
            last_flush: None,
            last_order: Instant::default(),
            slurm_busy_until: Instant::default(),
            last_status: BTreeMap::new(),
        }
    }

    pub(crate) fn note_order(&mut self, is_slurm_bind: bool, now: Instant) {
        self.last_order = now;
        if is_slurm_bind {
            let until = self.slurm_busy_until.max(now) + SLURM_WORK_PER_POD;
            self.slurm_busy_until = until.min(now + MOST_SLURM_WORK);
        }
    }

    pub(crate) fn note_flush(&mut self, now: Instant) {
        self.last_flush = Some(now);
    }

    pub(crate) fn note_status(&mut self, writer: W, now: Instant) {
        self.last_status.insert(writer, now);
    }

    /// The earliest time for the next flush. `backlog` is how many steps of orders wait to start.
    pub(crate) fn flush_turn(&self, backlog: usize) -> Instant {
        let interval = match backlog >= BUSY_BACKLOG {
            true => BUSY_FLUSH_INTERVAL,
            false => FLUSH_INTERVAL,
        };
        self.last_flush
            .map_or(Instant::default(), |at| at + interval)
    }

    /// The earliest time for a writer's next status. `is_busy` says that an order is in flight.
    pub(crate) fn status_turn(
        &self,
        writer: &W,
        pace: Pace,
        is_busy: bool,
        now: Instant,
    ) -> Instant {
        let last = self.last_status.get(writer).copied().unwrap_or_default();
        let at_the_latest = last + LONGEST_WAIT_FOR_LULL;
        match pace {
            Pace::Steady if is_busy || now < self.slurm_busy_until => last + BUSY_STATUS_INTERVAL,
            Pace::Steady => last + STATUS_INTERVAL,
            Pace::InLulls if is_busy => at_the_latest,
            Pace::InLulls => (self.last_order + LULL).clamp(last + STATUS_INTERVAL, at_the_latest),
        }
    }
}

/// When to look again at a status. One that is due and was not started is waiting for a slot, so
/// there is no use in looking at once.
pub(crate) fn not_at_once(due: Instant, now: Instant) -> Instant {
    match due <= now {
        true => now + STATUS_INTERVAL,
        false => due,
    }
}
