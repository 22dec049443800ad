//! A job's status, in Kubeflow's form.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::DynamicObject;
use serde::Deserialize;

use crate::schema::described;

described! {
    struct Status {
        /// The last is the job's state.
        conditions: Vec<Condition>,
        replica_statuses: BTreeMap<String, ReplicaStatus>,
        /// When the job was first seen, or last resumed.
        start_time: Option<Time>,
        completion_time: Option<Time>,
        /// When the status last changed.
        last_reconcile_time: Option<Time>,
    }
}

described! {
    struct Condition {
        /// Created, Running, Restarting, Suspended, Succeeded or Failed.
        r#type: String,
        status: String,
        reason: String,
        message: String,
        last_update_time: Option<Time>,
        last_transition_time: Option<Time>,
    }
}

described! {
    struct ReplicaStatus {
        /// Pods that are running.
        active: u32,
        succeeded: u32,
        /// Pods that have failed, or are being deleted.
        failed: u32,
        /// The label selector of the role's pods.
        selector: String,
    }
}

/// A condition's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Created,
    Running,
    Restarting,
    Suspended,
    Succeeded,
    Failed,
}

impl Stage {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Created => "Created",
            Self::Running => "Running",
            Self::Restarting => "Restarting",
            Self::Suspended => "Suspended",
            Self::Succeeded => "Succeeded",
            Self::Failed => "Failed",
        }
    }
}

impl Status {
    pub(crate) fn of(job: &DynamicObject) -> Self {
        Self::deserialize(&job.data["status"]).unwrap_or_default()
    }

    pub(crate) fn is(&self, stage: Stage) -> bool {
        let mut conditions = self.conditions.iter();
        conditions.any(|it| it.r#type == stage.as_str() && it.status == "True")
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.is(Stage::Succeeded) || self.is(Stage::Failed)
    }

    /// Makes `stage` the last condition, and retires those that it contradicts.
    pub(crate) fn enter(&mut self, stage: Stage, reason: &str, message: &str, now: &Time) {
        let displaced = match stage {
            Stage::Restarting => Stage::Running,
            _ => Stage::Restarting,
        };
        let gone = [stage.as_str(), displaced.as_str()];
        self.conditions.retain(|it| !gone.contains(&&*it.r#type));
        self.leave(Stage::Running, reason, message, now);
        self.conditions.push(Condition {
            r#type: stage.as_str().into(),
            status: "True".into(),
            reason: reason.into(),
            message: message.into(),
            last_update_time: Some(now.clone()),
            last_transition_time: Some(now.clone()),
        });
    }

    pub(crate) fn leave(&mut self, stage: Stage, reason: &str, message: &str, now: &Time) {
        let conditions = self.conditions.iter_mut();
        for it in conditions.filter(|it| it.r#type == stage.as_str() && it.status == "True") {
            (it.status, it.reason, it.message) = ("False".into(), reason.into(), message.into());
            it.last_update_time = Some(now.clone());
            it.last_transition_time = Some(now.clone());
        }
    }
}
