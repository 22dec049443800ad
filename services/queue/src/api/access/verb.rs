//! The rights that calls need, and the words for their lack.

use tonic::Status;

/// What a caller must be allowed to do to pods or, for the last three, to nodes or Queues.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::api) enum Verb {
    Get,
    List,
    ReadLogs,
    Watch,
    Create,
    Delete,
    ListNodes,
    ListQueues,
    Operate,
}

impl Verb {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Get | Self::ReadLogs => "get",
            Self::List | Self::ListNodes | Self::ListQueues => "list",
            Self::Watch => "watch",
            Self::Create => "create",
            Self::Delete => "delete",
            Self::Operate => "operate",
        }
    }

    pub(super) fn resource(self) -> &'static str {
        match self {
            Self::Get | Self::List | Self::ReadLogs | Self::Watch | Self::Create | Self::Delete => {
                ""
            }
            Self::ListNodes => "nodes",
            Self::ListQueues | Self::Operate => "queues.sluice.dev",
        }
    }

    pub(in crate::api) fn refusal_in(self, cluster: &str, user: &str, namespace: &str) -> Status {
        let (verb, part) = (
            self.as_str(),
            if self == Self::ReadLogs { "/log" } else { "" },
        );
        Status::permission_denied(format!(
            "{user:?} may not {verb} pods{part} in the namespace {namespace} of the cluster {cluster}"
        ))
    }

    /// For a right to Queues, without which the user may not do `deed`.
    pub(in crate::api) fn refusal(self, user: &str, deed: &str) -> Status {
        let role = match self {
            Self::Operate | Self::ListNodes => "sluice-operator",
            _ => "sluice-viewer",
        };
        let (verb, resource) = (self.as_str(), self.resource());
        Status::permission_denied(format!(
            "{user:?} may not {deed}: that takes the right to {verb} {resource}, \
             which the ClusterRole {role} gives"
        ))
    }
}
