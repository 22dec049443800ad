//! A TaskResourceGroup's status, which is all that is remembered of its attempts.

use serde::{Deserialize, Serialize};
use sluice_model::Time;

use super::objects::{stamp, unstamp};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(super) enum Phase {
    Creating,
    Reserving,
    ReserveFailed,
    Reserved,
    Failed,
    #[default]
    #[serde(other)]
    Pending,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Status {
    pub(super) phase: Phase,
    pub(super) retry_count: i64,
    conditions: Vec<Condition>,
    start_time: Option<String>,
    last_transition_time: Option<String>,
    pub(super) completion_time: Option<String>,
}

/// Its type is text, so that those which others write are kept.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    r#type: String,
    status: String,
    reason: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_transition_time: Option<String>,
}

/// What a condition is about.
#[derive(Clone, Copy)]
pub(super) enum Topic {
    Validated,
    Created,
    Reserved,
    Scheduled,
    Expired,
    Failed,
}

impl Topic {
    fn as_str(self) -> &'static str {
        match self {
            Self::Validated => "TaskResourceGroupValidated",
            Self::Created => "TaskResourcesCreated",
            Self::Reserved => "TaskResourcesReserved",
            Self::Scheduled => "TaskResourcesScheduled",
            Self::Expired => "TaskResourceGroupExpired",
            Self::Failed => "TaskResourceGroupFailed",
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Truth {
    True,
    False,
    Unknown,
}

impl Truth {
    fn as_str(self) -> &'static str {
        match self {
            Self::True => "True",
            Self::False => "False",
            Self::Unknown => "Unknown",
        }
    }
}

impl Status {
    pub(super) fn enter(mut self, phase: Phase, now: Time) -> Self {
        self.phase = phase;
        self.start_time.get_or_insert_with(|| stamp(now));
        self.last_transition_time = Some(stamp(now));
        self
    }

    pub(super) fn say(mut self, topic: Topic, truth: Truth, reason: &str, now: Time) -> Self {
        let since = self
            .condition(topic, truth)
            .and_then(|it| it.last_transition_time.clone());
        let new = Condition {
            r#type: topic.as_str().into(),
            status: truth.as_str().into(),
            reason: reason.into(),
            last_transition_time: since.or_else(|| Some(stamp(now))),
        };
        match self
            .conditions
            .iter_mut()
            .find(|it| it.r#type == new.r#type)
        {
            Some(old) => *old = new,
            None => self.conditions.push(new),
        }
        self
    }

    fn condition(&self, topic: Topic, truth: Truth) -> Option<&Condition> {
        let mut all = self.conditions.iter();
        all.find(|it| it.r#type == topic.as_str() && it.status == truth.as_str())
    }

    pub(super) fn reason(&self, topic: Topic, truth: Truth) -> Option<&str> {
        Some(&self.condition(topic, truth)?.reason)
    }

    /// When it entered its phase.
    pub(super) fn since(&self) -> Time {
        unstamp(self.last_transition_time.as_deref()).unwrap_or_default()
    }

    /// When a party first held room in this attempt.
    pub(super) fn held_since(&self) -> Option<Time> {
        let waiting = self.condition(Topic::Reserved, Truth::Unknown)?;
        Some(unstamp(waiting.last_transition_time.as_deref()).unwrap_or_default())
    }
}
