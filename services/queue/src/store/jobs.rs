//! The statements with which a commit writes jobs: one for each table.

use std::time::Duration;

use prost::Message;
use sluice_model::{JobId, Lifetime, PoolName, Reason};
use sluice_proto::internal;
use sqlx::{PgExecutor, types::Json};

use super::{
    batch::{Statement, batch},
    types::{Timestamp, figures_of},
};
use crate::term::{JobWrite, Record};

/// Ids that no job has had, in rising order.
pub(super) async fn new_ids(db: impl PgExecutor<'_>, count: usize) -> sqlx::Result<Vec<i64>> {
    let query = sqlx::query_scalar!(
        r#"select array(select nextval('sluice.jobs_id_seq') from generate_series(1, $1::int8)) as "ids!""#,
        i64::try_from(count).unwrap_or(i64::MAX),
    );
    let mut ids = query.fetch_one(db).await?;
    ids.sort_unstable();
    Ok(ids)
}

/// As a parameter.
pub(super) fn ids<'a>(jobs: impl IntoIterator<Item = &'a JobId>) -> Vec<i64> {
    jobs.into_iter().map(|id| id.0).collect()
}

/// Updates come first, since a workload's old job must be closed before its next is inserted.
pub(super) fn put(cluster: &str, jobs: &[JobWrite<'_>]) -> Vec<Statement> {
    vec![
        update(jobs),
        insert(cluster, jobs),
        insert_transitions(jobs),
        put_assignments(jobs),
        put_dependencies(jobs),
    ]
}

/// A `batch!` of jobs that also writes the columns that change as a job moves.
macro_rules! batch_of_jobs {
    (for ($job:ident, $record:ident) in $jobs:expr; write { $($written:tt)* } $($rest:tt)*) => {
        batch! {
            for ($job, $record, status) in $jobs.map(|it| (it, it.record, &it.record.status));
            write {
                "queue": "text" = $record.spec.queue.as_str(),
                "priority": "int4" = $record.spec.priority,
                "submitter": "text" = $record.spec.submitter.as_str(),
                "time_limit": "interval" = time_limit($record),
                "state": "state" = status.state,
                "attempt": "int4" = status.attempt.0,
                "cause": "text" = status.cause.map(|it| it.as_str()),
                "reason_code": "text" = status.reason.as_ref().map(|it| it.code.as_str()),
                "reason_message": "text" = status.reason.as_ref().map(Reason::message),
                "reason_figures": "jsonb" = status.reason.as_ref().and_then(figures_of),
                "pool": "text" = status.pool.as_ref().map(PoolName::as_str),
                "pools_tried": "text[]" = Vec::from_iter(status.pools_tried.iter().map(PoolName::as_str)),
                "pods": "int4" = status.pods,
                "failed_pods": "int4" = status.failed_pods,
                "displaced": "int4" = status.displaced,
                "estimated_start": "timestamptz" = status.estimated_start,
                "start_by": "timestamptz" = status.start_by,
                "start_promised": "bool" = status.is_promised,
                "reserved_nodes": "text[]" =
                    Some(Vec::from_iter(status.promise.as_ref()?.nodes.iter().map(|it| it.as_str()))),
                "reserved_until": "timestamptz" = status.promise.as_ref()?.until,
                "line": "int8" = status.line.map(|line| line.0),
                "expected_runtime": "interval" = status.expected.as_ref().map(|it| it.runtime),
                "runtime_basis": "text" = status.expected.as_ref().map(|it| it.basis.as_str()),
                "backfilled": "bool" = status.backfilled,
                "held_round": "int4" = status.held_round,
                "not_before": "timestamptz" = status.not_before,
                "admitted_at": "timestamptz" = status.admitted_at,
                "assumed_at": "timestamptz" = status.assumed_at,
                "started_at": "timestamptz" = status.started_at,
                "finished_at": "timestamptz" = status.finished_at,
                "exit_code": "int4" = status.exit_code,
                "closed": "bool" = status.closed,
                $($written)*
            }
            $($rest)*
        }
    };
}

fn time_limit(record: &Record) -> Option<Duration> {
    match record.spec.lifetime {
        Lifetime::Limited(limit) => Some(limit),
        Lifetime::Open | Lifetime::Permanent => None,
    }
}

fn encoded_spec(record: &Record) -> Vec<u8> {
    internal::JobSpec::from(&*record.spec).encode_to_vec()
}

fn insert(cluster: &str, jobs: &[JobWrite<'_>]) -> Statement {
    batch_of_jobs! {
        for (job, record) in jobs.iter().filter(|job| job.guard.is_none());
        write {
            "id": "int8" = record.id,
            "cluster": "text" = cluster,
            "kind": "text" = record.kind.as_str(),
            "namespace": "text" = record.key.namespace.as_str(),
            "workload": "text" = &*record.key.id,
            "name": "text" = &*record.name,
            "submitted_at": "timestamptz" = record.submitted_at,
            "spec": "bytea" = encoded_spec(record),
            "labels": "jsonb" = Json(&*record.labels),
        }
        sql { "insert into sluice.jobs (" COLUMNS ") select " VALUES " from " ROWS }
    }
}

/// Each row is guarded by the state and attempt that this leader last saw committed. The spec and
/// the labels are sent only when they have changed.
fn update(jobs: &[JobWrite<'_>]) -> Statement {
    batch_of_jobs! {
        for (job, record) in jobs.iter().filter(|job| job.guard.is_some() && job.row_changed);
        write {}
        read {
            "id": "int8" = record.id,
            "old_state": "text" = job.guard.map(|(state, _)| state.as_str()),
            "old_attempt": "int4" = job.guard.map(|(_, attempt)| attempt.0),
            "spec": "bytea" = job.spec_changed.then(|| encoded_spec(record)),
            "labels": "jsonb" = job.labels_changed.then_some(Json(&*record.labels)),
        }
        sql {
            "update sluice.jobs
             set (" COLUMNS ") = (" VALUES "),
                 spec = coalesce(new.spec, jobs.spec), labels = coalesce(new.labels, jobs.labels)
             from " ROWS "
             where jobs.id = new.id and jobs.state::text = old_state and jobs.attempt = old_attempt"
        }
    }
}

fn insert_transitions(jobs: &[JobWrite<'_>]) -> Statement {
    let transitions = jobs
        .iter()
        .flat_map(|job| job.transitions.iter().map(|it| (job.record.id, it)));
    batch! {
        for (job, it) in transitions;
        write {
            "job_id": "int8" = job,
            "step": "int4" = it.step,
            // A job's steps in one millisecond are set a microsecond apart, so that they sort by time.
            "at": "timestamptz" =
                Timestamp::from_micros(Timestamp::from(it.at).micros() + i64::from(it.step.min(999))),
            "attempt": "int4" = it.attempt.0,
            "from_state": "state" = it.from,
            "to_state": "state" = it.to,
            "reason": "text" = it.reason.as_ref().map(ToString::to_string),
            "reason_figures": "jsonb" = it.reason.as_ref().and_then(figures_of),
        }
        sql {
            "insert into sluice.transitions (" COLUMNS ", position)
             select " VALUES ", (select sluice.log_position()) from " ROWS
        }
    }
}

fn put_assignments(jobs: &[JobWrite<'_>]) -> Statement {
    let assignments = jobs
        .iter()
        .flat_map(|job| job.assignments.iter().map(|&it| (job.record.id, it)));
    batch! {
        for (job, it) in assignments;
        write {
            "job_id": "int8" = job,
            "serial": "int4" = it.serial,
            "slot": "int4" = it.slot,
            "attempt": "int4" = it.attempt.0,
            "role": "int8" = it.role.0.cast_signed(),
            "node": "text" = it.node.as_str(),
            "cells": "int8" = it.numa_nodes.0.cast_signed(),
            "pod": "text" = it.pod.as_ref().map(|pod| &*pod.name),
            "pod_uid": "text" = it.pod.as_ref().map(|pod| pod.uid.as_str()),
            "draining": "bool" = it.draining,
            "assigned_at": "timestamptz" = it.assigned_at,
            "released_at": "timestamptz" = it.released_at,
            "launch": "text" = Some(&*it.slurm.as_ref()?.launch),
            "slurm_id": "int8" = Some(i64::from(it.slurm.as_ref()?.id?.0)),
            "slurm_node": "text" = Some(it.slurm.as_ref()?.node.as_ref()?.as_str()),
            "preempted_by": "text" = it.preempted_by.as_deref(),
            "most_grace": "interval" = it.most_grace,
        }
        sql {
            "insert into sluice.assignments (" COLUMNS ") select " VALUES " from " ROWS "
             on conflict (job_id, serial) do update
             set role = excluded.role, pod = excluded.pod, pod_uid = excluded.pod_uid,
                 draining = excluded.draining, released_at = excluded.released_at,
                 launch = excluded.launch, slurm_id = excluded.slurm_id,
                 slurm_node = excluded.slurm_node, preempted_by = excluded.preempted_by,
                 most_grace = excluded.most_grace"
        }
    }
}

/// A name that stays in a job's `after` keeps what it was resolved to.
fn put_dependencies(jobs: &[JobWrite<'_>]) -> Statement {
    batch! {
        for job in jobs.iter().filter(|job| job.after_changed);
        read {
            "job_id": "int8" = job.record.id,
            "names": "text[]" = Vec::from_iter(job.record.spec.after.iter().map(String::as_str)),
        }
        sql {
            "with wanted as (select * from " ROWS "), dropped as (
                 delete from sluice.dependencies using wanted
                 where dependencies.job_id = wanted.job_id and name <> all(names)
             ), added as (
                 insert into sluice.dependencies (job_id, name)
                 select job_id, unnest(names) from wanted on conflict do nothing
             )
             select from wanted"
        }
    }
}
