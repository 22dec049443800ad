//! What to do about one job, as a pure function of a snapshot.
//!
//! The ledger is written first, then the status, and only then is anything done. Deciding again
//! after any prefix of those steps counts nothing twice.

mod children;
mod ending;
mod pods;
mod progress;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::{
    api::core::v1::Pod,
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::Timestamp,
};
use kube::api::DynamicObject;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    Config,
    gang::Gang,
    job::{Invalid, Job},
    kinds::Kind,
    ledger::Ledger,
    spec::RunPolicy,
    status::{ConditionType, Status},
};

const OUR_MANAGER: &str = "kubeflow.org/training-operator";
/// So that a large job yields to others. The watch brings it back for the rest.
const ACTIONS_AT_ONCE: usize = 256;
const LONGEST_MESSAGE: usize = 1000;

/// A job, and only what it owns.
pub(crate) struct Snapshot {
    pub(crate) job: DynamicObject,
    pub(crate) pods: Vec<Pod>,
    pub(crate) services: Vec<ObjectMeta>,
    pub(crate) group: Option<DynamicObject>,
    /// The flavour to use, given the CRDs that are installed.
    pub(crate) gang: Gang,
    pub(crate) priorities: BTreeMap<String, i32>,
    /// The limit that its queue gives work that states none.
    pub(crate) queue_limit: Option<Duration>,
    /// What the API server said to the last plan.
    pub(crate) refusal: Option<Refusal>,
    pub(crate) now: Timestamp,
}

#[derive(Debug)]
pub(crate) enum Refusal {
    /// Trying again cannot help.
    Invalid(String),
    /// As under a full quota, or while a name is taken.
    ForNow(String),
}

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) ledger: Ledger,
    pub(crate) status: Status,
    pub(crate) events: Vec<Event>,
    pub(crate) actions: Vec<Action>,
    /// When to look again even if nothing changes.
    pub(crate) wake: Option<Duration>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Event {
    pub(crate) is_warning: bool,
    pub(crate) reason: String,
    pub(crate) message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Job,
    Pod,
    Service,
    PodGroup,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Action {
    Create(Target, Value),
    /// A merge patch.
    Patch(Target, Id, Value),
    Delete(Target, Id),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Id {
    pub(crate) name: String,
    pub(crate) uid: Option<String>,
}

impl From<&ObjectMeta> for Id {
    fn from(meta: &ObjectMeta) -> Self {
        Self {
            name: meta.name.clone().unwrap_or_default(),
            uid: meta.uid.clone(),
        }
    }
}

/// Whether the job is ours to reconcile.
pub(crate) fn is_ours(job: &DynamicObject) -> bool {
    let manager = job.data["spec"]["runPolicy"]["managedBy"].as_str();
    job.metadata.deletion_timestamp.is_none() && manager.is_none_or(|it| it == OUR_MANAGER)
}

pub(crate) fn decide<K: Kind>(seen: &Snapshot, config: &Config) -> Plan {
    let before = Status::of(&seen.job);
    let mut pass = Pass {
        seen,
        kind: K::NAME,
        plan: Plan {
            ledger: Ledger::of(&seen.job),
            status: before.clone(),
            events: Vec::new(),
            actions: Vec::new(),
            wake: None,
        },
    };
    let job = Job::<K>::read(&seen.job);
    if before.is_finished() {
        pass.repeat_failure();
    } else {
        pass.enter(ConditionType::Created, "it is created");
        match (&job, &seen.refusal) {
            (Err(Invalid(why)), _) | (_, Some(Refusal::Invalid(why))) => pass.fail(why),
            (Ok(job), _) => pass.advance(job, config),
        }
    }
    if pass.plan.status.is_finished() {
        let salvaged = || RunPolicy::deserialize(&seen.job.data["spec"]["runPolicy"]);
        let policy = job.map(|job| job.spec.run_policy().clone());
        pass.clean_up(&policy.or_else(|_| salvaged()).unwrap_or_default());
    }
    if pass.plan.status != before {
        pass.plan.status.last_reconcile_time = Some(pass.time());
    }
    pass.plan.actions.truncate(ACTIONS_AT_ONCE);
    pass.plan
}

/// A plan in the making.
struct Pass<'a> {
    seen: &'a Snapshot,
    kind: &'static str,
    plan: Plan,
}

impl Pass<'_> {
    /// Now, in the whole seconds that a status keeps.
    fn time(&self) -> Time {
        let now = self.seen.now;
        Time(Timestamp::from_second(now.as_second()).unwrap_or(now))
    }

    fn after(&self, span: Duration) -> i64 {
        later(self.seen.now.as_millisecond(), span)
    }

    /// Whether a time has come. If not, arranges to look again when it does.
    fn is_due(&mut self, millisecond: i64) -> bool {
        let left = millisecond.saturating_sub(self.seen.now.as_millisecond());
        if left > 0 {
            let left = Duration::from_millis(left.unsigned_abs());
            self.plan.wake = Some(self.plan.wake.map_or(left, |wake| wake.min(left)));
        }
        left <= 0
    }

    fn enter(&mut self, condition: ConditionType, message: &str) {
        if !self.plan.status.is(condition) {
            let (reason, now) = (format!("{}{}", self.kind, condition.as_str()), self.time());
            (self.plan.status).enter(condition, &reason, &printable(message), &now);
            let is_warning = matches!(condition, ConditionType::Restarting | ConditionType::Failed);
            self.tell(is_warning, &reason, message);
        }
    }

    fn tell(&mut self, is_warning: bool, reason: &str, message: &str) {
        self.plan.events.push(Event {
            is_warning,
            reason: reason.into(),
            message: printable(message),
        });
    }

    fn delete(&mut self, target: Target, meta: &ObjectMeta) {
        if meta.deletion_timestamp.is_none() {
            self.plan.actions.push(Action::Delete(target, meta.into()));
        }
    }
}

fn later(millisecond: i64, span: Duration) -> i64 {
    millisecond.saturating_add(span.as_millis().try_into().unwrap_or(i64::MAX))
}

/// Messages quote users' text, and are shown on terminals.
fn printable(message: &str) -> String {
    let plain = |c: char| if c.is_control() { ' ' } else { c };
    message.chars().take(LONGEST_MESSAGE).map(plain).collect()
}
