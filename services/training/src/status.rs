//! A job's status, in Kubeflow's form.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::DynamicObject;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sluice_workloads::crd::{DateTime, types_only};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = types_only)]
pub(crate) struct Status {
    /// The last is the job's state.
    pub(crate) conditions: Vec<Condition>,
    pub(crate) replica_statuses: BTreeMap<String, ReplicaStatus>,
    /// When the job was first seen, or last resumed.
    #[schemars(with = "Option<DateTime>")]
    pub(crate) start_time: Option<Time>,
    #[schemars(with = "Option<DateTime>")]
    pub(crate) completion_time: Option<Time>,
    /// When the status last changed.
    #[schemars(with = "Option<DateTime>")]
    pub(crate) last_reconcile_time: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Condition {
    /// Created, Running, Restarting, Suspended, Succeeded or Failed.
    pub(crate) r#type: String,
    pub(crate) status: String,
    pub(crate) reason: String,
    pub(crate) message: String,
    #[schemars(with = "Option<DateTime>")]
    pub(crate) last_update_time: Option<Time>,
    #[schemars(with = "Option<DateTime>")]
    pub(crate) last_transition_time: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ReplicaStatus {
    /// Pods that are running.
    pub(crate) active: u32,
    pub(crate) succeeded: u32,
    /// Pods that have failed, or are being deleted.
    pub(crate) failed: u32,
    /// The label selector of the role's pods.
    pub(crate) selector: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ConditionType {
    Created,
    Running,
    Restarting,
    Suspended,
    Succeeded,
    Failed,
}

impl ConditionType {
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

    pub(crate) fn is(&self, condition: ConditionType) -> bool {
        let mut conditions = self.conditions.iter();
        conditions.any(|it| it.r#type == condition.as_str() && it.status == "True")
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.is(ConditionType::Succeeded) || self.is(ConditionType::Failed)
    }

    /// Makes `condition` the last condition, and retires those that it contradicts.
    pub(crate) fn enter(
        &mut self,
        condition: ConditionType,
        reason: &str,
        message: &str,
        now: &Time,
    ) {
        let displaced = match condition {
            ConditionType::Restarting => ConditionType::Running,
            _ => ConditionType::Restarting,
        };
        let gone = [condition.as_str(), displaced.as_str()];
        self.conditions.retain(|it| !gone.contains(&&*it.r#type));
        self.leave(ConditionType::Running, reason, message, now);
        self.conditions.push(Condition {
            r#type: condition.as_str().into(),
            status: "True".into(),
            reason: reason.into(),
            message: message.into(),
            last_update_time: Some(now.clone()),
            last_transition_time: Some(now.clone()),
        });
    }

    pub(crate) fn leave(
        &mut self,
        condition: ConditionType,
        reason: &str,
        message: &str,
        now: &Time,
    ) {
        let conditions = self.conditions.iter_mut();
        for it in conditions.filter(|it| it.r#type == condition.as_str() && it.status == "True") {
            (it.status, it.reason, it.message) = ("False".into(), reason.into(), message.into());
            it.last_update_time = Some(now.clone());
            it.last_transition_time = Some(now.clone());
        }
    }
}
