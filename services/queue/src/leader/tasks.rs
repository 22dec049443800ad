//! Work that goes on beside the leader's turns, such as reading a matcher's stream.
//!
//! The term polls it, not the runtime. So none of it can outlive the term, or go on while a
//! simulation has frozen the term.

use std::convert::Infallible;

use futures::{
    FutureExt, StreamExt,
    future::{self, BoxFuture, RemoteHandle},
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;

#[derive(Clone)]
pub(crate) struct Tasks(mpsc::UnboundedSender<BoxFuture<'static, ()>>);

/// Yields a task's outcome. To drop it is to cancel the task.
pub(super) type Task<T> = RemoteHandle<T>;

impl Tasks {
    /// Also returns the future that runs them.
    pub(crate) fn new() -> (Self, impl Future<Output = Infallible>) {
        let (sender, receiver) = mpsc::unbounded_channel::<BoxFuture<'static, ()>>();
        let all = UnboundedReceiverStream::new(receiver).for_each_concurrent(None, |task| task);
        (Self(sender), all.then(|()| future::pending()))
    }

    pub(super) fn start<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Task<T> {
        let (work, task) = work.remote_handle();
        // Nobody receives only once the term has ended.
        let _ = self.0.send(work.boxed());
        task
    }
}
