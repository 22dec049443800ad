//! Queues, quotas, budgets and reservations.

use std::{collections::BTreeMap, time::Duration};

use sluice_model as model;

use super::{millis, optional, read, required};
use crate::{Invalid, internal};

fn write_amounts(amounts: &model::Amounts) -> BTreeMap<String, u64> {
    amounts
        .iter()
        .map(|(name, &amount)| (name.to_string(), amount))
        .collect()
}

fn read_amounts(amounts: BTreeMap<String, u64>) -> model::Amounts {
    amounts
        .into_iter()
        .map(|(name, amount)| (name.into(), amount))
        .collect()
}

fn write_scoped<'a, M, W: From<&'a M>>(
    scoped: &'a BTreeMap<model::Scope, M>,
) -> BTreeMap<String, W> {
    scoped
        .iter()
        .map(|(scope, value)| (scope.to_string(), value.into()))
        .collect()
}

fn read_scoped<W, M: TryFrom<W, Error = Invalid>>(
    field: &str,
    scoped: BTreeMap<String, W>,
) -> Result<BTreeMap<model::Scope, M>, Invalid> {
    let read_one = |(scope, value): (String, W)| Ok((scope.as_str().into(), read(field, value)?));
    scoped.into_iter().map(read_one).collect()
}

impl From<&model::Quota> for internal::Quota {
    fn from(quota: &model::Quota) -> Self {
        Self {
            guaranteed: write_amounts(&quota.guaranteed),
            limit: write_amounts(&quota.limit),
        }
    }
}

impl TryFrom<internal::Quota> for model::Quota {
    type Error = Invalid;

    fn try_from(quota: internal::Quota) -> Result<Self, Invalid> {
        Ok(Self {
            guaranteed: read_amounts(quota.guaranteed),
            limit: read_amounts(quota.limit),
        })
    }
}

impl From<&model::QueueSpec> for internal::QueueSpec {
    fn from(queue: &model::QueueSpec) -> Self {
        Self {
            name: queue.name.to_string(),
            parent: queue.parent.as_ref().map(ToString::to_string),
            weight: queue.weight,
            quotas: write_scoped(&queue.quotas),
            restricted: queue.namespaces.is_some(),
            namespaces: queue
                .namespaces
                .iter()
                .flatten()
                .map(ToString::to_string)
                .collect(),
            default_duration_millis: queue.default_duration.map(millis),
            max_duration_millis: queue.max_duration.map(millis),
            paused: queue.paused,
            fault: queue.fault.clone(),
            implicit: queue.implicit,
        }
    }
}

impl TryFrom<internal::QueueSpec> for model::QueueSpec {
    type Error = Invalid;

    fn try_from(queue: internal::QueueSpec) -> Result<Self, Invalid> {
        let namespaces = queue.namespaces.into_iter().map(Into::into);
        Ok(Self {
            name: queue.name.into(),
            parent: queue.parent.map(Into::into),
            weight: queue.weight.max(1),
            quotas: read_scoped("quotas", queue.quotas)?,
            namespaces: queue.restricted.then(|| namespaces.collect()),
            default_duration: queue.default_duration_millis.map(Duration::from_millis),
            max_duration: queue.max_duration_millis.map(Duration::from_millis),
            paused: queue.paused,
            fault: queue.fault,
            implicit: queue.implicit,
        })
    }
}

impl From<&model::QueueUsage> for internal::QueueUsage {
    fn from(usage: &model::QueueUsage) -> Self {
        Self {
            queue: usage.queue.to_string(),
            elsewhere: write_scoped(&usage.elsewhere),
            past: Some((&usage.past).into()),
        }
    }
}

impl TryFrom<internal::QueueUsage> for model::QueueUsage {
    type Error = Invalid;

    fn try_from(usage: internal::QueueUsage) -> Result<Self, Invalid> {
        Ok(Self {
            queue: usage.queue.into(),
            elsewhere: read_scoped("elsewhere", usage.elsewhere)?,
            past: optional("past", usage.past)?.unwrap_or_default(),
        })
    }
}

impl From<&model::QueueStatus> for internal::QueueStatus {
    fn from(status: &model::QueueStatus) -> Self {
        Self {
            queue: status.queue.to_string(),
            usage: write_scoped(&status.usage),
            waiting: status.waiting,
            running: status.running,
            problem: status.problem.as_ref().map(Into::into),
        }
    }
}

impl TryFrom<internal::QueueStatus> for model::QueueStatus {
    type Error = Invalid;

    fn try_from(status: internal::QueueStatus) -> Result<Self, Invalid> {
        Ok(Self {
            queue: status.queue.into(),
            usage: read_scoped("usage", status.usage)?,
            waiting: status.waiting,
            running: status.running,
            problem: optional("problem", status.problem)?,
        })
    }
}

impl From<&model::NodeReservation> for internal::NodeHold {
    fn from(hold: &model::NodeReservation) -> Self {
        Self {
            name: hold.name.clone(),
            nodes: Some((&hold.nodes).into()),
            start_millis: hold.start.0,
            end_millis: hold.end.0,
            queue: hold.queue.as_ref().map(ToString::to_string),
        }
    }
}

impl TryFrom<internal::NodeHold> for model::NodeReservation {
    type Error = Invalid;

    fn try_from(hold: internal::NodeHold) -> Result<Self, Invalid> {
        Ok(Self {
            name: hold.name,
            nodes: required("nodes", hold.nodes)?,
            start: model::Time(hold.start_millis),
            end: model::Time(hold.end_millis),
            queue: hold.queue.map(Into::into),
        })
    }
}

impl From<&model::Budget> for internal::Budget {
    fn from(budget: &model::Budget) -> Self {
        Self {
            namespace: budget.namespace.to_string(),
            name: budget.name.clone(),
            selector: Some((&budget.selector).into()),
            allowed: budget.allowed,
        }
    }
}

impl TryFrom<internal::Budget> for model::Budget {
    type Error = Invalid;

    fn try_from(budget: internal::Budget) -> Result<Self, Invalid> {
        Ok(Self {
            namespace: budget.namespace.into(),
            name: budget.name,
            selector: optional("selector", budget.selector)?.unwrap_or_default(),
            allowed: budget.allowed,
        })
    }
}

impl From<&model::PreemptionPolicy> for internal::PreemptionPolicy {
    fn from(terms: &model::PreemptionPolicy) -> Self {
        let filter = |filter: &model::VictimFilter| internal::VictimFilter {
            queue: filter.queue.as_ref().map(ToString::to_string),
            application: filter.application.clone(),
        };
        Self {
            never_preempts: terms.never_preempts,
            protected: terms.protected,
            protected_for_millis: millis(terms.protected_for),
            divisible: terms.divisible,
            application: terms.application.clone(),
            selective: terms.victims.is_some(),
            victims: terms.victims.iter().flatten().map(filter).collect(),
        }
    }
}

impl TryFrom<internal::PreemptionPolicy> for model::PreemptionPolicy {
    type Error = Invalid;

    fn try_from(terms: internal::PreemptionPolicy) -> Result<Self, Invalid> {
        let victims = terms.victims.into_iter().map(|filter| model::VictimFilter {
            queue: filter.queue.map(Into::into),
            application: filter.application,
        });
        Ok(Self {
            never_preempts: terms.never_preempts,
            protected: terms.protected,
            protected_for: Duration::from_millis(terms.protected_for_millis),
            divisible: terms.divisible,
            application: terms.application,
            victims: terms.selective.then(|| victims.collect()),
        })
    }
}
