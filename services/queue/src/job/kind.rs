//! What kind of object a job stands for.

use std::{fmt, sync::Arc};

use sluice_model::{Report, WorkloadKind};

/// The kind that users are shown. Any but a Pod and a Group can be suspended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    Pod,
    Group,
    Job,
    /// Another project's, such as a RayJob. A thin pointer keeps every job small.
    Other(Arc<String>),
}

impl ObjectKind {
    /// From the `kind` column.
    pub fn named(name: &str) -> Self {
        match name {
            "Pod" => Self::Pod,
            "Group" => Self::Group,
            "Job" => Self::Job,
            other => Self::Other(Arc::new(other.into())),
        }
    }

    /// Only this is stored, so it must tell the report's `key.kind` again.
    pub(super) fn of(report: &Report) -> Self {
        match (report.key.kind, &*report.object_kind) {
            (WorkloadKind::Pod, _) => Self::Pod,
            (WorkloadKind::Group, _) => Self::Group,
            (WorkloadKind::Suspendable, "" | "Pod" | "Group") => Self::Job,
            (WorkloadKind::Suspendable, name) => Self::named(name),
        }
    }

    pub fn as_str(&self) -> &str {
        match self {
            Self::Pod => "Pod",
            Self::Group => "Group",
            Self::Job => "Job",
            Self::Other(name) => name,
        }
    }

    pub fn workload_kind(&self) -> WorkloadKind {
        match self {
            Self::Pod => WorkloadKind::Pod,
            Self::Group => WorkloadKind::Group,
            Self::Job | Self::Other(_) => WorkloadKind::Suspendable,
        }
    }
}

impl fmt::Display for ObjectKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
