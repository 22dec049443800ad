//! What the queue tells a matcher, and what it hears back.

use std::{sync::Arc, time::Duration};

use sluice_model as model;

use super::{messages, millis, optional, read, repeated, required};
use crate::{Invalid, internal};

impl From<&model::Placement> for internal::Placement {
    fn from(placement: &model::Placement) -> Self {
        Self {
            role: placement.role.0,
            node: placement.node.as_str().to_owned(),
            numa_nodes: placement.numa_nodes.0,
        }
    }
}

impl TryFrom<internal::Placement> for model::Placement {
    type Error = Invalid;

    fn try_from(placement: internal::Placement) -> Result<Self, Invalid> {
        Ok(Self {
            role: model::RoleId(placement.role),
            node: placement.node.into(),
            numa_nodes: model::NumaSet(placement.numa_nodes),
        })
    }
}

impl From<&model::Demand> for internal::Demand {
    fn from(demand: &model::Demand) -> Self {
        let count = |&(model::RoleId(role), count): &_| internal::RoleCount { role, count };
        Self {
            id: demand.id.0,
            attempt: demand.attempt.0,
            namespace: demand.namespace.as_str().to_owned(),
            submitted_at_millis: demand.submitted_at.0,
            spec: Some(demand.spec.as_ref().into()),
            held: messages(&demand.held),
            leaving: messages(&demand.leaving),
            started_at_millis: demand.started_at.map(|time| time.0),
            wanted: demand.wanted.iter().map(count).collect(),
            minimum: demand.minimum,
            admitted: demand.admitted,
            more_behind: demand.more_behind,
            displaced: demand.displaced,
            retry: demand.retry.as_deref().map(Into::into),
        }
    }
}

impl TryFrom<internal::Demand> for model::Demand {
    type Error = Invalid;

    fn try_from(demand: internal::Demand) -> Result<Self, Invalid> {
        let count = |wanted: internal::RoleCount| (model::RoleId(wanted.role), wanted.count);
        Ok(Self {
            id: model::JobId(demand.id),
            attempt: model::Attempt(demand.attempt),
            namespace: demand.namespace.into(),
            submitted_at: model::Time(demand.submitted_at_millis),
            spec: Arc::new(required("spec", demand.spec)?),
            held: repeated("held", demand.held)?,
            leaving: repeated("leaving", demand.leaving)?,
            started_at: demand.started_at_millis.map(model::Time),
            wanted: demand.wanted.into_iter().map(count).collect(),
            minimum: demand.minimum,
            admitted: demand.admitted,
            more_behind: demand.more_behind,
            displaced: demand.displaced,
            retry: optional("retry", demand.retry)?.map(Box::new),
        })
    }
}

impl From<&model::Retry> for internal::Retry {
    fn from(retry: &model::Retry) -> Self {
        Self {
            avoid: retry.avoid.iter().map(ToString::to_string).collect(),
            movable: messages(&retry.movable),
        }
    }
}

impl TryFrom<internal::Retry> for model::Retry {
    type Error = Invalid;

    fn try_from(retry: internal::Retry) -> Result<Self, Invalid> {
        Ok(Self {
            avoid: retry.avoid.into_iter().map(Into::into).collect(),
            movable: repeated("movable", retry.movable)?,
        })
    }
}

impl From<&model::Change> for internal::Change {
    fn from(change: &model::Change) -> Self {
        use internal::change::Kind;
        let kind = match change {
            model::Change::Inventory(change) => Kind::Inventory(change.into()),
            model::Change::PutJob(demand) => Kind::PutJob(demand.into()),
            model::Change::RemoveJob(id) => Kind::RemoveJob(id.0),
            model::Change::PutUsage(usage) => Kind::PutUsage(usage.into()),
            model::Change::PutReservation(hold) => Kind::PutReservation(hold.into()),
            model::Change::KeepPromise(job, start, nodes) => {
                Kind::KeepPromise(internal::KeptPromise {
                    job: job.0,
                    start_millis: start.0,
                    nodes: nodes.iter().map(ToString::to_string).collect(),
                })
            }
            model::Change::RemoveReservation(name) => Kind::RemoveReservation(name.clone()),
            model::Change::PutRunHistory(run_history) => {
                Kind::PutRunHistory(run_history.as_ref().into())
            }
            model::Change::RemoveRunHistory(namespace, key) => {
                Kind::RemoveRunHistory(internal::RunHistoryKey {
                    namespace: namespace.to_string(),
                    key: key.0,
                })
            }
        };
        Self { kind: Some(kind) }
    }
}

impl TryFrom<internal::Change> for model::Change {
    type Error = Invalid;

    fn try_from(change: internal::Change) -> Result<Self, Invalid> {
        use internal::change::Kind;
        match change.kind.ok_or_else(|| Invalid::missing("kind"))? {
            Kind::Inventory(change) => read("inventory", change).map(Self::Inventory),
            Kind::PutJob(demand) => read("put_job", demand).map(Self::PutJob),
            Kind::RemoveJob(id) => Ok(Self::RemoveJob(model::JobId(id))),
            Kind::PutUsage(usage) => read("put_usage", usage).map(Self::PutUsage),
            Kind::PutReservation(hold) => read("put_reservation", hold).map(Self::PutReservation),
            Kind::KeepPromise(it) => Ok(Self::KeepPromise(
                model::JobId(it.job),
                model::Time(it.start_millis),
                it.nodes.into_iter().map(Into::into).collect(),
            )),
            Kind::RemoveReservation(name) => Ok(Self::RemoveReservation(name)),
            Kind::PutRunHistory(it) => {
                Ok(Self::PutRunHistory(Arc::new(read("put_run_history", it)?)))
            }
            Kind::RemoveRunHistory(it) => Ok(Self::RemoveRunHistory(
                it.namespace.into(),
                model::Fingerprint(it.key),
            )),
        }
    }
}

impl From<&model::RunHistory> for internal::RunHistory {
    fn from(run_history: &model::RunHistory) -> Self {
        let run = |run: &model::PastRun| internal::PastRun {
            ran_millis: millis(run.ran),
            is_complete: run.is_complete,
            shape: run.shape,
            limit_millis: run.limit.map(millis),
        };
        Self {
            namespace: run_history.namespace.to_string(),
            key: run_history.key.0,
            updated_at_millis: run_history.updated_at.0,
            runs: run_history.runs.iter().map(run).collect(),
        }
    }
}

impl TryFrom<internal::RunHistory> for model::RunHistory {
    type Error = Invalid;

    fn try_from(run_history: internal::RunHistory) -> Result<Self, Invalid> {
        let run = |run: internal::PastRun| model::PastRun {
            ran: Duration::from_millis(run.ran_millis),
            is_complete: run.is_complete,
            shape: run.shape,
            limit: run.limit_millis.map(Duration::from_millis),
        };
        Ok(Self {
            namespace: run_history.namespace.into(),
            key: model::Fingerprint(run_history.key),
            updated_at: model::Time(run_history.updated_at_millis),
            runs: run_history.runs.into_iter().map(run).collect(),
        })
    }
}

impl From<&model::Start> for internal::Start {
    fn from(start: &model::Start) -> Self {
        Self {
            job: start.job.0,
            attempt: start.attempt.0,
            placements: messages(&start.placements),
            vacates: messages(&start.vacates),
            backfill: start.backfill,
        }
    }
}

impl TryFrom<internal::Start> for model::Start {
    type Error = Invalid;

    fn try_from(start: internal::Start) -> Result<Self, Invalid> {
        Ok(Self {
            backfill: start.backfill,
            job: model::JobId(start.job),
            attempt: model::Attempt(start.attempt),
            placements: repeated("placements", start.placements)?,
            vacates: repeated("vacates", start.vacates)?,
        })
    }
}

impl From<&model::Wait> for internal::Wait {
    fn from(wait: &model::Wait) -> Self {
        Self {
            job: wait.job.0,
            reason: Some((&wait.reason).into()),
            estimated_start_millis: wait.estimated_start.map(|time| time.0),
            start_by_millis: wait.start_by.map(|time| time.0),
            is_promised: wait.is_promised,
            promise: wait.promise.as_ref().map(|promise| internal::Promise {
                nodes: promise.nodes.iter().map(ToString::to_string).collect(),
                until_millis: promise.until.map(|time| time.0),
            }),
        }
    }
}

impl TryFrom<internal::Wait> for model::Wait {
    type Error = Invalid;

    fn try_from(wait: internal::Wait) -> Result<Self, Invalid> {
        Ok(Self {
            job: model::JobId(wait.job),
            reason: required("reason", wait.reason)?,
            estimated_start: wait.estimated_start_millis.map(model::Time),
            start_by: wait.start_by_millis.map(model::Time),
            is_promised: wait.is_promised,
            promise: wait.promise.map(|promise| model::Promise {
                nodes: promise.nodes.into_iter().map(Into::into).collect(),
                until: promise.until_millis.map(model::Time),
            }),
        })
    }
}

impl From<&model::Preemption> for internal::Preemption {
    fn from(preemption: &model::Preemption) -> Self {
        let victim = |victim: &model::Victim| internal::Victim {
            job: victim.job.0,
            attempt: victim.attempt.0,
            slots: messages(&victim.slots),
        };
        Self {
            job: preemption.job.0,
            attempt: preemption.attempt.0,
            victims: preemption.victims.iter().map(victim).collect(),
            most_grace_millis: preemption.most_grace.map(millis),
            hurried: preemption.hurried.iter().map(|job| job.0).collect(),
        }
    }
}

impl TryFrom<internal::Preemption> for model::Preemption {
    type Error = Invalid;

    fn try_from(preemption: internal::Preemption) -> Result<Self, Invalid> {
        let victims = preemption.victims.into_iter().map(|victim| {
            Ok(model::Victim {
                job: model::JobId(victim.job),
                attempt: model::Attempt(victim.attempt),
                slots: repeated("victims.slots", victim.slots)?,
            })
        });
        Ok(Self {
            job: model::JobId(preemption.job),
            attempt: model::Attempt(preemption.attempt),
            victims: victims.collect::<Result<_, Invalid>>()?,
            most_grace: preemption.most_grace_millis.map(Duration::from_millis),
            hurried: preemption.hurried.into_iter().map(model::JobId).collect(),
        })
    }
}
