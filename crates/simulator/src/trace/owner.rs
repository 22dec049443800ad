//! The column of a log that says whose a job is.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Column {
    Account,
    Group,
    User,
    Queue,
    Partition,
}

impl Column {
    pub const ALL: &[Self] = &[
        Self::Account,
        Self::Group,
        Self::User,
        Self::Queue,
        Self::Partition,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Account => "account",
            Self::Group => "group",
            Self::User => "user",
            Self::Queue => "queue",
            Self::Partition => "partition",
        }
    }

    /// Counted from 1. SWF has no accounts; its groups are the nearest thing.
    pub(super) fn swf_field(self) -> usize {
        match self {
            Self::User => 12,
            Self::Account | Self::Group => 13,
            Self::Queue => 15,
            Self::Partition => 16,
        }
    }

    pub(super) fn sacct_name(self) -> &'static str {
        match self {
            Self::Account => "Account",
            Self::Group => "Group",
            Self::User => "User",
            Self::Queue => "QOS",
            Self::Partition => "Partition",
        }
    }
}

impl fmt::Display for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
