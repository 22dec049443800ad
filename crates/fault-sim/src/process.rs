//! A simulated process: a set of tasks that are frozen together and killed together.

use std::{
    cell::RefCell,
    future::poll_fn,
    mem,
    panic::AssertUnwindSafe,
    pin::pin,
    task::{Poll, Waker},
};

use futures::FutureExt;
use tokio::task::AbortHandle;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span};

use crate::shared::Shared;

thread_local! {
    /// The panics of the simulation that is running on this thread.
    static PANICS: RefCell<Vec<String>> = RefCell::default();
}

/// Starts a task that belongs to no process. Tokio would hide its panic, so that is kept for [`take_panics`].
pub(crate) fn spawn(work: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
    let task = tokio::spawn(async move {
        if let Err(panic) = AssertUnwindSafe(work).catch_unwind().await {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text
                .or_else(|| panic.downcast_ref().copied())
                .unwrap_or_default();
            PANICS.with_borrow_mut(|all| all.push(text.into()));
        }
    });
    task.abort_handle()
}

pub(crate) fn take_panics() -> Vec<String> {
    PANICS.take()
}

#[derive(Default)]
struct State {
    /// How many faults are freezing it.
    freezes: u32,
    /// The tasks that would have run, had it not been frozen.
    held: Vec<Waker>,
    tasks: Vec<AbortHandle>,
    connections: CancellationToken,
    is_dead: bool,
}

/// One run of a program. A restart is a new process, with none of the old one's memory.
#[derive(Clone)]
pub(crate) struct Process(Shared<State>, Span);

impl Process {
    /// Its log lines are marked with `span`.
    pub(crate) fn new(span: Span) -> Self {
        Self(Shared::default(), span)
    }
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        let process = self.clone();
        let task = spawn(async move {
            let mut work = pin!(work.instrument(process.1.clone()));
            poll_fn(|context| match process.may_run(context.waker()) {
                true => work.as_mut().poll(context),
                false => Poll::Pending,
            })
            .await;
        });
        let mut state = self.0.lock();
        if state.is_dead {
            task.abort();
        }
        state.tasks.retain(|it| !it.is_finished());
        state.tasks.push(task.clone());
        task
    }

    fn may_run(&self, waker: &Waker) -> bool {
        let mut state = self.0.lock();
        if state.freezes > 0 {
            state.held.push(waker.clone());
        }
        state.freezes == 0
    }

    pub(crate) fn freeze(&self) {
        self.0.lock().freezes += 1;
    }

    pub(crate) fn thaw(&self) {
        let mut state = self.0.lock();
        state.freezes -= 1;
        state.held.drain(..).for_each(Waker::wake);
    }

    pub(crate) fn kill(&self) {
        let mut state = self.0.lock();
        state.is_dead = true;
        state.tasks.drain(..).for_each(|task| task.abort());
        state.connections.cancel();
    }

    /// Whether it would take a new connection.
    pub(crate) fn is_responsive(&self) -> bool {
        let state = self.0.lock();
        !state.is_dead && state.freezes == 0
    }

    /// Cancelled when the connections that it has now are lost.
    pub(crate) fn connections(&self) -> CancellationToken {
        self.0.lock().connections.clone()
    }

    /// What its peers do once it has missed their pings.
    pub(crate) fn disconnect(&self) {
        let mut state = self.0.lock();
        if !state.is_dead {
            mem::take(&mut state.connections).cancel();
        }
    }
}
