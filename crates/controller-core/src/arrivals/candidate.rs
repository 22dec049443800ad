//! The room that one pod is to have on the node that it is going to.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use sluice_model::{Namespace, Node, NumaSet, PodShape, PodUid, UnmanagedPod};
use sluice_workloads::Prospect;

use crate::time::Instant;

/// How long room is held for a pod that could come now, and does not.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

/// A pod that should have room, if there is enough for it.
pub(super) struct Candidate {
    /// Those that sort first are served first.
    pub(super) rank: (Prospect, Reverse<i32>),
    pub(super) unmanaged_pod: UnmanagedPod,
    /// When it loses that room.
    pub(super) deadline: Option<Instant>,
}

/// With only what takes room, since the labels and rules of a pod that is not there bind nobody.
pub(super) fn hold(
    uid: PodUid,
    namespace: &Namespace,
    node: &Node,
    shape: &PodShape,
) -> UnmanagedPod {
    UnmanagedPod {
        uid,
        namespace: namespace.clone(),
        node: node.name.clone(),
        shape: Arc::new(PodShape {
            request: shape.request.clone(),
            host_ports: shape.host_ports.clone(),
            ..PodShape::default()
        }),
        terminating: false,
        numa_nodes: NumaSet::default(),
        placeholder: false,
        queue: None,
    }
}
