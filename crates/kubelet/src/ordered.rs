//! What the queue has ordered.

use sluice_model::{Launch, Trace, WorkloadKey};

/// A launch that the queue wants.
#[derive(Debug)]
pub(super) struct Ordered {
    pub(super) key: WorkloadKey,
    pub(super) launch: Launch,
    pub(super) requires_topology: bool,
    pub(super) trace: Option<Trace>,
}
