//! Reads the jobs that a leader keeps in memory.

use std::{collections::HashMap, sync::Arc};

use futures::TryStreamExt;
use sluice_model::{
    Attempt, Interner, JobId, JobSpec, PodRef, Promise, Reason, ReasonCode, RoleId, SlurmId, State,
    Time, WorkloadKey,
};
use sluice_proto::internal;
use sqlx::{PgConnection, Row, postgres::PgRow};

use super::{Error, Lease, decode};
use crate::{
    job::{Assignment, Cause, Expected, LineId, ObjectKind, OnSlurm, Record, Shelf, Status},
    term::StoredJob,
};

macro_rules! select_jobs {
    ($which:literal) => {
        concat!(
            "select jobs.id, kind, namespace, workload, name, pods, jobs.spec, state::text, attempt,
                    reason_code, reason_message, failed_pods, displaced, pool, pools_tried, labels::text,
                    reserved_nodes, backfilled, exit_code, lane, submissions.spec as submitted_spec,
                    roams is not null as roams, held_round, joint, phase, round, message,
                    date_part('epoch', submitted_at) as submitted_at,
                    date_part('epoch', estimated_start) as estimated_start,
                    date_part('epoch', start_by) as start_by, start_promised, line, runtime_basis,
                    date_part('epoch', expected_runtime) as expected_runtime,
                    date_part('epoch', reserved_until) as reserved_until,
                    date_part('epoch', not_before) as not_before,
                    date_part('epoch', admitted_at) as admitted_at,
                    date_part('epoch', assumed_at) as assumed_at,
                    date_part('epoch', started_at) as started_at,
                    date_part('epoch', finished_at) as finished_at,
                    (select coalesce(max(step) + 1, 0) from sluice.transitions where job_id = jobs.id) as steps,
                    (select coalesce(max(serial) + 1, 0) from sluice.assignments where job_id = jobs.id) as serials
             from sluice.jobs left join sluice.submissions on submissions.id = submission
             left join sluice.joints on joints.id = joint where ",
            $which
        )
    };
}

impl Lease {
    /// Only a cluster's leader writes these, so the two reads agree.
    pub(crate) async fn open_jobs(&self) -> Result<Vec<StoredJob>, Error> {
        let mut assignments: HashMap<i64, Vec<Assignment>> = HashMap::new();
        let mut rows = sqlx::query(
            "select job_id, serial, slot, assignments.attempt, role, node, cells, pod, pod_uid, draining,
                    launch, slurm_id, slurm_node, preempted_by, date_part('epoch', most_grace) as most_grace,
                    date_part('epoch', assigned_at) as assigned_at
             from sluice.assignments join sluice.jobs on id = job_id
             where cluster = $1 and not closed and not shelved and released_at is null
             order by job_id, slot",
        )
        .bind(self.cluster.as_str())
        .fetch(&self.db);
        while let Some(row) = rows.try_next().await? {
            let of_job = assignments.entry(row.try_get("job_id")?).or_default();
            of_job.push(assignment(&row)?);
        }

        let (mut jobs, mut specs) = (Vec::new(), Interner::default());
        let mut rows = sqlx::query(select_jobs!("cluster = $1 and not closed and not shelved"))
            .bind(self.cluster.as_str())
            .fetch(&self.db);
        while let Some(row) = rows.try_next().await? {
            let slots = assignments.remove(&row.try_get("id")?).unwrap_or_default();
            jobs.push(job(&row, slots, &mut specs)?);
        }
        Ok(jobs)
    }
}

/// For jobs that have had no assignments.
pub(super) async fn unplaced(db: &mut PgConnection, ids: &[i64]) -> Result<Vec<StoredJob>, Error> {
    let rows = sqlx::query(select_jobs!("jobs.id = any($1)")).bind(ids);
    let mut rows = rows.fetch(db);
    let (mut jobs, mut specs) = (Vec::with_capacity(ids.len()), Interner::default());
    while let Some(row) = rows.try_next().await? {
        jobs.push(job(&row, Vec::new(), &mut specs)?);
    }
    Ok(jobs)
}

fn job(
    row: &PgRow,
    assignments: Vec<Assignment>,
    specs: &mut Interner<JobSpec>,
) -> Result<StoredJob, Error> {
    let mut record = record(row)?;
    record.spec = specs.share(&record.spec);
    let joint: Option<i64> = row.try_get("joint")?;
    let mut job = StoredJob {
        record,
        assignments,
        is_migratable: row.try_get("roams")?,
        verdict: joint.map(|_| super::joints::verdict(row)).transpose()?,
        submission: None,
    };
    let Some(lane) = row.try_get("lane")? else {
        return Ok(job);
    };
    let submitted: &[u8] = row.try_get("submitted_spec")?;
    let spec = match submitted == row.try_get::<&[u8], _>("spec")? {
        true => job.record.spec.clone(),
        false => specs.share(&decode::<internal::JobSpec, _>(
            || format!("job {}", job.record.id),
            submitted,
        )?),
    };
    job.submission = Some((Shelf(lane), spec));
    Ok(job)
}

fn text<'r>(row: &'r PgRow, column: &str) -> sqlx::Result<&'r str> {
    row.try_get(column)
}

fn count(row: &PgRow, column: &str) -> sqlx::Result<u32> {
    Ok(row.try_get::<i32, _>(column)?.unsigned_abs())
}

pub(super) fn time(row: &PgRow, column: &str) -> sqlx::Result<Option<Time>> {
    let seconds: Option<f64> = row.try_get(column)?;
    Ok(seconds.map(|seconds| Time((seconds * 1000.0).round() as i64)))
}

fn assignment(row: &PgRow) -> sqlx::Result<Assignment> {
    let uid: Option<&str> = row.try_get("pod_uid")?;
    let name: Option<&str> = row.try_get("pod")?;
    let launch: Option<&str> = row.try_get("launch")?;
    let slurm_id: Option<i64> = row.try_get("slurm_id")?;
    let slurm_node: Option<&str> = row.try_get("slurm_node")?;
    Ok(Assignment {
        serial: count(row, "serial")?,
        slot: count(row, "slot")?,
        attempt: Attempt(count(row, "attempt")?),
        role: RoleId(row.try_get::<i64, _>("role")?.cast_unsigned()),
        node: text(row, "node")?.into(),
        numa_nodes: sluice_model::NumaSet(row.try_get::<i64, _>("cells")?.cast_unsigned()),
        pod: uid.zip(name).map(|(uid, name)| PodRef {
            uid: uid.into(),
            name: name.into(),
        }),
        slurm: launch.map(|launch| OnSlurm {
            launch: launch.into(),
            id: slurm_id.and_then(|id| id.try_into().ok()).map(SlurmId),
            node: slurm_node.map(Into::into),
        }),
        preempted_by: row
            .try_get::<Option<&str>, _>("preempted_by")?
            .map(Into::into),
        most_grace: time(row, "most_grace")?.map(|most| most.since(Time(0))),
        draining: row.try_get("draining")?,
        assigned_at: time(row, "assigned_at")?.unwrap_or_default(),
        released_at: None,
    })
}

fn record(row: &PgRow) -> Result<Record, Error> {
    let job: i64 = row.try_get("id")?;
    let corrupt = |problem: String| Error::Corrupt {
        what: format!("job {job}"),
        problem,
    };
    let spec: JobSpec =
        decode::<internal::JobSpec, _>(|| format!("job {job}"), row.try_get("spec")?)?;
    let kind = ObjectKind::named(text(row, "kind")?);
    let state = State::parse(text(row, "state")?);
    let state = state.ok_or_else(|| corrupt("unknown state".into()))?;
    // A newer release may have written a code that this one does not know.
    let code: Option<&str> = row.try_get("reason_code")?;
    let code = code.map(|code| ReasonCode::parse(code).unwrap_or(ReasonCode::Unsupported));
    let message: Option<&str> = row.try_get("reason_message")?;
    let tried: Vec<String> = row.try_get("pools_tried")?;
    let reserved: Option<Vec<String>> = row.try_get("reserved_nodes")?;
    let until = time(row, "reserved_until")?;
    let basis: Option<String> = row.try_get("runtime_basis")?;
    let runtime = time(row, "expected_runtime")?.map(|it| it.since(Time(0)));
    let labels = serde_json::from_str(text(row, "labels")?);
    Ok(Record {
        labels: Arc::new(labels.map_err(|error| corrupt(error.to_string()))?),
        id: JobId(job),
        key: WorkloadKey {
            kind: kind.workload_kind(),
            namespace: text(row, "namespace")?.into(),
            id: text(row, "workload")?.into(),
        },
        kind,
        name: text(row, "name")?.into(),
        submitted_at: time(row, "submitted_at")?.unwrap_or_default(),
        spec: Arc::new(spec),
        status: Status {
            state,
            attempt: Attempt(count(row, "attempt")?),
            pool: row.try_get::<Option<&str>, _>("pool")?.map(Into::into),
            pools_tried: tried.into_iter().map(Into::into).collect(),
            reason: code
                .zip(message)
                .map(|(code, text)| Reason::new(code, text)),
            cause: code.and_then(|code| Cause::of(state, code)),
            estimated_start: time(row, "estimated_start")?,
            start_by: time(row, "start_by")?,
            is_promised: row.try_get("start_promised")?,
            line: row.try_get::<Option<i64>, _>("line")?.map(LineId),
            expected: (runtime.zip(basis))
                .map(|(runtime, basis)| Arc::new(Expected { runtime, basis })),
            promise: reserved.map(|nodes| Promise {
                nodes: nodes.into_iter().map(Into::into).collect(),
                until,
            }),
            backfilled: row.try_get("backfilled")?,
            exit_code: row.try_get("exit_code")?,
            held_round: row.try_get("held_round")?,
            pods: count(row, "pods")?,
            not_before: time(row, "not_before")?,
            admitted_at: time(row, "admitted_at")?,
            assumed_at: time(row, "assumed_at")?,
            started_at: time(row, "started_at")?,
            finished_at: time(row, "finished_at")?,
            failed_pods: count(row, "failed_pods")?,
            displaced: count(row, "displaced")?,
            closed: false,
        },
        steps: count(row, "steps")?,
        serials: count(row, "serials")?,
    })
}
