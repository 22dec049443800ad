//! What the queue tells a matcher, and what it hears back.

use std::{sync::Arc, time::Duration};

use sluice_model as model;

use super::{messages, millis, optional, read, repeated, required};
use crate::{Invalid, v1};

impl From<&model::Placement> for v1::Placement {
    fn from(placement: &model::Placement) -> Self {
        Self {
            role: placement.role.0,
            node: placement.node.as_str().to_owned(),
            cells: placement.cells.0,
        }
    }
}

impl TryFrom<v1::Placement> for model::Placement {
    type Error = Invalid;

    fn try_from(placement: v1::Placement) -> Result<Self, Invalid> {
        Ok(Self {
            role: model::RoleId(placement.role),
            node: placement.node.into(),
            cells: model::CellSet(placement.cells),
        })
    }
}

impl From<&model::Demand> for v1::Demand {
    fn from(demand: &model::Demand) -> Self {
        let count = |&(model::RoleId(role), count): &_| v1::RoleCount { role, count };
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

impl TryFrom<v1::Demand> for model::Demand {
    type Error = Invalid;

    fn try_from(demand: v1::Demand) -> Result<Self, Invalid> {
        let count = |wanted: v1::RoleCount| (model::RoleId(wanted.role), wanted.count);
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

impl From<&model::Retry> for v1::Retry {
    fn from(retry: &model::Retry) -> Self {
        Self {
            avoid: retry.avoid.iter().map(ToString::to_string).collect(),
            movable: messages(&retry.movable),
        }
    }
}

impl TryFrom<v1::Retry> for model::Retry {
    type Error = Invalid;

    fn try_from(retry: v1::Retry) -> Result<Self, Invalid> {
        Ok(Self {
            avoid: retry.avoid.into_iter().map(Into::into).collect(),
            movable: repeated("movable", retry.movable)?,
        })
    }
}

impl From<&model::Change> for v1::Change {
    fn from(change: &model::Change) -> Self {
        use v1::change::Kind;
        let kind = match change {
            model::Change::Inventory(change) => Kind::Inventory(change.into()),
            model::Change::PutJob(demand) => Kind::PutJob(demand.into()),
            model::Change::RemoveJob(id) => Kind::RemoveJob(id.0),
            model::Change::PutUsage(usage) => Kind::PutUsage(usage.into()),
            model::Change::PutReservation(hold) => Kind::PutReservation(hold.into()),
            model::Change::KeepPromise(job, start, nodes) => Kind::KeepPromise(v1::KeptPromise {
                job: job.0,
                start_millis: start.0,
                nodes: nodes.iter().map(ToString::to_string).collect(),
            }),
            model::Change::RemoveReservation(name) => Kind::RemoveReservation(name.clone()),
            model::Change::PutLineage(lineage) => Kind::PutLineage(lineage.as_ref().into()),
            model::Change::RemoveLineage(namespace, key) => Kind::RemoveLineage(v1::LineageKey {
                namespace: namespace.to_string(),
                key: key.0,
            }),
        };
        Self { kind: Some(kind) }
    }
}

impl TryFrom<v1::Change> for model::Change {
    type Error = Invalid;

    fn try_from(change: v1::Change) -> Result<Self, Invalid> {
        use v1::change::Kind;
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
            Kind::PutLineage(it) => Ok(Self::PutLineage(Arc::new(read("put_lineage", it)?))),
            Kind::RemoveLineage(it) => Ok(Self::RemoveLineage(
                it.namespace.into(),
                model::Fingerprint(it.key),
            )),
        }
    }
}

impl From<&model::Lineage> for v1::Lineage {
    fn from(lineage: &model::Lineage) -> Self {
        let run = |run: &model::PastRun| v1::PastRun {
            ran_millis: millis(run.ran),
            is_complete: run.is_complete,
            shape: run.shape,
            limit_millis: run.limit.map(millis),
        };
        Self {
            namespace: lineage.namespace.to_string(),
            key: lineage.key.0,
            updated_at_millis: lineage.updated_at.0,
            runs: lineage.runs.iter().map(run).collect(),
        }
    }
}

impl TryFrom<v1::Lineage> for model::Lineage {
    type Error = Invalid;

    fn try_from(lineage: v1::Lineage) -> Result<Self, Invalid> {
        let run = |run: v1::PastRun| model::PastRun {
            ran: Duration::from_millis(run.ran_millis),
            is_complete: run.is_complete,
            shape: run.shape,
            limit: run.limit_millis.map(Duration::from_millis),
        };
        Ok(Self {
            namespace: lineage.namespace.into(),
            key: model::Fingerprint(lineage.key),
            updated_at: model::Time(lineage.updated_at_millis),
            runs: lineage.runs.into_iter().map(run).collect(),
        })
    }
}

impl From<&model::Start> for v1::Start {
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

impl TryFrom<v1::Start> for model::Start {
    type Error = Invalid;

    fn try_from(start: v1::Start) -> Result<Self, Invalid> {
        Ok(Self {
            backfill: start.backfill,
            job: model::JobId(start.job),
            attempt: model::Attempt(start.attempt),
            placements: repeated("placements", start.placements)?,
            vacates: repeated("vacates", start.vacates)?,
        })
    }
}

impl From<&model::Wait> for v1::Wait {
    fn from(wait: &model::Wait) -> Self {
        Self {
            job: wait.job.0,
            reason: Some((&wait.reason).into()),
            estimated_start_millis: wait.estimated_start.map(|time| time.0),
            start_by_millis: wait.start_by.map(|time| time.0),
            is_promised: wait.is_promised,
            promise: wait.promise.as_ref().map(|promise| v1::Promise {
                nodes: promise.nodes.iter().map(ToString::to_string).collect(),
                until_millis: promise.until.map(|time| time.0),
            }),
        }
    }
}

impl TryFrom<v1::Wait> for model::Wait {
    type Error = Invalid;

    fn try_from(wait: v1::Wait) -> Result<Self, Invalid> {
        let reason = wait.reason.ok_or_else(|| Invalid::missing("reason"))?;
        Ok(Self {
            job: model::JobId(wait.job),
            reason: reason.read_or(model::ReasonCode::Resources),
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

impl From<&model::Takeover> for v1::Takeover {
    fn from(takeover: &model::Takeover) -> Self {
        let victim = |victim: &model::Victim| v1::Victim {
            job: victim.job.0,
            attempt: victim.attempt.0,
            slots: messages(&victim.slots),
        };
        Self {
            job: takeover.job.0,
            attempt: takeover.attempt.0,
            victims: takeover.victims.iter().map(victim).collect(),
            most_grace_millis: takeover.most_grace.map(millis),
            hurried: takeover.hurried.iter().map(|job| job.0).collect(),
        }
    }
}

impl TryFrom<v1::Takeover> for model::Takeover {
    type Error = Invalid;

    fn try_from(takeover: v1::Takeover) -> Result<Self, Invalid> {
        let victims = takeover.victims.into_iter().map(|victim| {
            Ok(model::Victim {
                job: model::JobId(victim.job),
                attempt: model::Attempt(victim.attempt),
                slots: repeated("victims.slots", victim.slots)?,
            })
        });
        Ok(Self {
            job: model::JobId(takeover.job),
            attempt: model::Attempt(takeover.attempt),
            victims: victims.collect::<Result<_, Invalid>>()?,
            most_grace: takeover.most_grace_millis.map(Duration::from_millis),
            hurried: takeover.hurried.into_iter().map(model::JobId).collect(),
        })
    }
}
