//! The writes that a decision can ask for.

use serde_json::Value;

use super::{
    group::Spec,
    objects::{Id, Task},
    status::Status,
};

#[derive(Debug)]
pub(super) enum Write {
    /// The group's parties, with their names filled in.
    Name(Spec),
    /// The group's. It comes last, and presumes the others.
    Status(Status),
    /// A TaskResource, with its manifest.
    Create(Id, Value),
    /// A TaskResource as it was read, with a patch of its status.
    Move(Box<Task>, Value),
    /// A pod, with its patch.
    Link(Id, Value),
}
