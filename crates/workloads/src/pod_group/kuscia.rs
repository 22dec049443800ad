//! Kuscia's TaskResource: one party's gang, which holds its room until its group lets it bind.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sluice_model::{Labels, Reason, ReasonCode};

use super::{Dialect, GroupProgress, Link, PodGroup};
use crate::json::{count, items, word};

pub const API_VERSION: &str = "kuscia.secretflow/v1alpha1";
/// A pod's annotation. It is empty until a group links the pod.
pub const TASK_RESOURCE: &str = "kuscia.secretflow/task-resource";
pub const TASK_RESOURCE_UID: &str = "kuscia.secretflow/task-resource-uid";
pub const ROLE: &str = "kuscia.secretflow/role";
pub const PARTNER: &str = "partner";
/// What the pods that have yet to be linked wait under. No object can have this name.
pub const UNLINKED: &str = "(unlinked)";

/// Whether a namespace or a TaskResource with these labels stands for another cluster's party.
pub fn is_partner(labels: &Labels) -> bool {
    labels.get(ROLE).is_some_and(|role| role == PARTNER)
}

/// Each is also the type of a condition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum TaskPhase {
    #[default]
    Pending,
    Reserving,
    Reserved,
    Schedulable,
    Failed,
}

impl TaskPhase {
    pub fn of(status: &Value) -> Self {
        Self::deserialize(&status["phase"]).unwrap_or_default()
    }

    pub fn awaits_quorum(self) -> bool {
        matches!(self, Self::Reserving | Self::Reserved)
    }

    /// A merge patch of the status `old`, which moves it to this phase. `now` is in RFC 3339.
    pub fn enter(self, old: &Value, why: &str, now: &str) -> Value {
        let earlier = items(&old["conditions"]).iter().filter_map(|condition| {
            let mut condition = condition.clone();
            match Self::deserialize(&condition["type"]) {
                Ok(kind) if kind == self => return None,
                Ok(kind) if kind.awaits_quorum() && kind < self && self != Self::Failed => {}
                Ok(_) if condition["status"] == "True" => {
                    condition["status"] = "False".into();
                    condition["lastTransitionTime"] = now.into();
                }
                _ => {}
            }
            Some(condition)
        });
        let latest =
            json!({"type": self, "status": "True", "reason": why, "lastTransitionTime": now});
        json!({
            "phase": self,
            "conditions": earlier.chain([latest]).collect::<Vec<_>>(),
            "startTime": word(&old["startTime"]).unwrap_or(now),
            "lastTransitionTime": now,
            "completionTime": matches!(self, Self::Schedulable | Self::Failed).then_some(now),
        })
    }
}

/// Why a TaskResource with this status may hold no room.
pub fn blocker(name: &str, status: &Value) -> Option<Reason> {
    let message = match TaskPhase::of(status) {
        TaskPhase::Pending => format!("its TaskResource {name} is not yet Reserving"),
        TaskPhase::Failed => {
            let mut conditions = items(&status["conditions"]).iter();
            let failure = conditions.find(|it| it["type"] == "Failed" && it["status"] == "True");
            let why = failure.and_then(|it| word(&it["reason"]));
            let why = why.unwrap_or("no reason was given");
            format!("its TaskResource {name} has failed: {why}")
        }
        _ => return None,
    };
    Some(Reason::new(ReasonCode::Quorum, message))
}

pub(super) fn link(meta: &ObjectMeta) -> Option<Link> {
    let name = meta.annotations.as_ref()?.get(TASK_RESOURCE)?;
    let uid = meta.labels.iter().find_map(|it| it.get(TASK_RESOURCE_UID));
    let name = if name.is_empty() { UNLINKED } else { name };
    Some(Link {
        uid: uid.cloned(),
        ..Link::to(Dialect::Kuscia, name)
    })
}

pub(super) fn read(spec: &Value, group: &mut PodGroup) -> Result<(), String> {
    group.minimum = count(&spec["minReservedPods"]).max(1);
    Ok(())
}

/// Every other step is for its group to take.
pub(super) fn status(group: &GroupProgress, old: &Value, now: &str) -> Option<Value> {
    let (phase, why) = match (TaskPhase::of(old), group.holding) {
        (TaskPhase::Reserving, true) => (TaskPhase::Reserved, "Sluice holds room for its pods"),
        (TaskPhase::Reserved, false) => (TaskPhase::Reserving, "it lost the room that it held"),
        _ => return None,
    };
    Some(phase.enter(old, why, now))
}
