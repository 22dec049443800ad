//! The controller's metrics and spans.

use sluice_model::Trace;

use crate::{index::Batch, kubernetes::writes::WriteError, orders::Write};

/// Call as a batch is sent to the queue.
pub(crate) fn reported(_batch: &Batch) {}

/// Measures one write to the API server.
pub(crate) async fn writing<T>(
    _write: &Write,
    _trace: Option<Trace>,
    work: impl Future<Output = Result<T, WriteError>>,
) -> Result<T, WriteError> {
    work.await
}

/// Measures the creation of a submitted job's objects.
pub(crate) async fn creating<T, E>(
    _trace: Option<Trace>,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    work.await
}

pub(crate) fn leading(_leads: bool) {}
