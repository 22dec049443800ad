//! Stopping a pod early: who asked first, and when KILL is due.

use std::{cell::OnceCell, convert::Infallible, io, path::Path, time::Duration};

use sluice_proto::internal::PodStateReason;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::watch,
    time::{Instant, sleep},
};

use crate::{container::Halt, files::read_listed, status::Cause};

/// Polled, since network file systems announce no changes.
const REQUEST_POLL: Duration = Duration::from_millis(250);
const MAX_GRACE: Duration = Duration::from_secs(365 * 24 * 3600);

pub(crate) struct Stop {
    /// The pod's own grace period.
    pub(crate) grace: Duration,
    cause: OnceCell<Cause>,
    deadline: watch::Sender<Option<Instant>>,
}

impl Stop {
    pub(crate) fn new(grace: Duration) -> Self {
        Self {
            grace,
            cause: OnceCell::new(),
            deadline: watch::Sender::new(None),
        }
    }

    /// The first cause and the earliest deadline stand.
    pub(crate) fn begin(&self, cause: Cause, grace: Option<Duration>) {
        let _ = self.cause.set(cause);
        let due = Instant::now() + grace.unwrap_or(self.grace).min(MAX_GRACE);
        if self.deadline.borrow().is_none_or(|deadline| due < deadline) {
            self.deadline.send_replace(Some(due));
        }
    }

    pub(crate) fn halt(&self) -> Halt {
        self.deadline.subscribe()
    }

    pub(crate) fn cause(&self) -> Option<Cause> {
        self.cause.get().cloned()
    }
}

pub(crate) struct Requests {
    terminate: Signal,
    interrupt: Signal,
}

impl Requests {
    pub(crate) fn listen() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    /// Passes on signals, and requests left in `file`.
    pub(crate) async fn forward(&mut self, file: &Path, stop: &Stop) -> Infallible {
        let mut signalled = None;
        loop {
            // Read first: a signal that follows a request is part of it.
            let request = read_listed(file).ok().flatten();
            if let Some(millis) =
                request.and_then(|bytes| str::from_utf8(&bytes).ok()?.parse().ok())
            {
                let cause = Cause::new(PodStateReason::StopRequested, "the pod was asked to stop");
                stop.begin(cause, Some(Duration::from_millis(millis)));
            } else if let Some(name) = signalled {
                let message = format!("the pod's Slurm task received {name}");
                stop.begin(Cause::new(PodStateReason::Signalled, message), None);
            }
            signalled = tokio::select! {
                _ = self.terminate.recv() => Some("SIGTERM"),
                _ = self.interrupt.recv() => Some("SIGINT"),
                () = sleep(REQUEST_POLL) => None,
            };
        }
    }
}
