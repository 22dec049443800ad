//! What a check says. A fault cannot be stated without its fix.

use anstyle::Style;
use serde::{Serialize, Serializer};
use sluice_slurm_bridge::doctor::Subject;

use crate::terminal::{BAD, GOOD, PLAIN, WARY};

/// How many objects a finding names before it counts the rest.
pub(super) const MOST_NAMED: usize = 5;
/// The fix for anything of the chart's that is missing or altered.
pub(super) const REINSTALL: &str =
    "Run `helm upgrade --install` with the values that you installed with, or restart `sluice up`.";

pub(super) type Findings = kube::Result<Vec<Finding>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Check {
    ApiServer,
    QueueCrd,
    Workloads,
    Rights,
    Certificates,
    WebhookRules,
    Admission,
    Namespaces,
    Rivals,
    Queue,
    Token,
    Database,
    Pools,
    Nodes,
    Matchers,
    Starts,
    Versions,
    BridgeConfig,
    Slurm(Subject),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    Skipped,
    Warning,
    Failed,
}

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    pub(super) check: Check,
    pub(super) status: Status,
    pub(super) message: String,
    pub(super) fix: Option<String>,
}

impl Status {
    pub(super) fn label(self) -> (&'static str, Style) {
        match self {
            Self::Ok => ("ok", GOOD),
            Self::Skipped => ("skipped", PLAIN),
            Self::Warning => ("warning", WARY),
            Self::Failed => ("FAILED", BAD),
        }
    }
}

impl Check {
    /// Those that need the API server, in the order in which they are started.
    pub(super) const IN_CLUSTER: [Self; 8] = [
        Self::QueueCrd,
        Self::Workloads,
        Self::Rights,
        Self::Certificates,
        Self::WebhookRules,
        Self::Admission,
        Self::Namespaces,
        Self::Rivals,
    ];
    /// Those that need the queue's API.
    pub(super) const IN_QUEUE: [Self; 7] = [
        Self::Queue,
        Self::Token,
        Self::Database,
        Self::Pools,
        Self::Nodes,
        Self::Matchers,
        Self::Starts,
    ];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::ApiServer => "api-server",
            Self::QueueCrd => "queue-crd",
            Self::Workloads => "workloads",
            Self::Rights => "rights",
            Self::Certificates => "certificates",
            Self::WebhookRules => "webhook-rules",
            Self::Admission => "admission",
            Self::Namespaces => "namespaces",
            Self::Rivals => "rivals",
            Self::Queue => "queue",
            Self::Token => "token",
            Self::Database => "database",
            Self::Pools => "pools",
            Self::Nodes => "nodes",
            Self::Matchers => "matchers",
            Self::Starts => "starts",
            Self::Versions => "versions",
            Self::BridgeConfig => "config",
            Self::Slurm(subject) => subject.as_str(),
        }
    }

    pub(super) fn ok(self, message: impl Into<String>) -> Finding {
        self.finding(Status::Ok, message.into(), None)
    }

    pub(super) fn skipped(self, why: impl Into<String>) -> Finding {
        self.finding(Status::Skipped, why.into(), None)
    }

    pub(super) fn warning(self, message: impl Into<String>, fix: impl Into<String>) -> Finding {
        self.finding(Status::Warning, message.into(), Some(fix.into()))
    }

    pub(super) fn failed(self, message: impl Into<String>, fix: impl Into<String>) -> Finding {
        self.finding(Status::Failed, message.into(), Some(fix.into()))
    }

    /// The faults, or if there are none, the news that all is well.
    pub(super) fn unless(self, faults: Vec<Finding>, well: impl Into<String>) -> Vec<Finding> {
        match faults.is_empty() {
            true => vec![self.ok(well)],
            false => faults,
        }
    }

    fn finding(self, status: Status, message: String, fix: Option<String>) -> Finding {
        Finding {
            check: self,
            status,
            message,
            fix,
        }
    }
}

impl Serialize for Check {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
