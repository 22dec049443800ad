//! The queue's metrics and spans.

use std::time::Instant;

use crate::store::Changes;

/// Call once a leader's turn is durable. Its commit began at `began`.
pub(crate) fn committed(_changes: &Changes<'_>, _began: Instant) {}

/// Call once submitted jobs are durable.
pub(crate) fn submitted(_jobs: usize) {}

/// Counts this replica as a leader while it lives.
pub(crate) struct Leading;

impl Leading {
    pub(crate) fn begin() -> Self {
        Self
    }
}

/// The span of one submission, under the caller's `traceparent` if it sent one, and its jobs' trace.
pub(crate) fn submission(
    _parent: Option<sluice_model::Trace>,
    _namespace: &str,
    _name: &str,
) -> (tracing::Span, Option<sluice_model::Trace>) {
    (tracing::Span::none(), None)
}
