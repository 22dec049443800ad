//! Reads the jobs that a leader keeps in memory.

use std::{collections::HashMap, sync::Arc};

use futures::TryStreamExt;
use sluice_model::{
    Attempt, Interner, JobId, JobSpec, Labels, NumaSet, PodRef, Promise, ReasonCode, RoleId,
    SlurmId, State, WorkloadKey,
};
use sluice_proto::internal;
use sqlx::{
    PgConnection,
    types::{Json, JsonValue},
};

use super::{
    Error, Lease, Result, decode, joints,
    types::{Interval, Timestamp, reason},
};
use crate::job::{Assignment, Cause, Expected, LineId, ObjectKind, OnSlurm, Record, Shelf, Status};
use crate::term::StoredJob;

struct JobRow {
    id: i64,
    kind: String,
    namespace: String,
    workload: String,
    name: String,
    spec: Vec<u8>,
    labels: Json<Labels>,
    submitted_at: Timestamp,
    state: String,
    attempt: i32,
    cause: Option<String>,
    reason_code: Option<String>,
    reason_message: Option<String>,
    reason_figures: Option<JsonValue>,
    pool: Option<String>,
    pools_tried: Vec<String>,
    pods: i32,
    failed_pods: i32,
    displaced: i32,
    estimated_start: Option<Timestamp>,
    start_by: Option<Timestamp>,
    start_promised: bool,
    reserved_nodes: Option<Vec<String>>,
    reserved_until: Option<Timestamp>,
    line: Option<i64>,
    expected_runtime: Option<Interval>,
    runtime_basis: Option<String>,
    backfilled: bool,
    held_round: Option<i32>,
    not_before: Option<Timestamp>,
    admitted_at: Option<Timestamp>,
    assumed_at: Option<Timestamp>,
    started_at: Option<Timestamp>,
    finished_at: Option<Timestamp>,
    exit_code: Option<i32>,
    steps: i32,
    serials: i32,
    is_migratable: bool,
    shelf: Option<i64>,
    submitted_spec: Option<Vec<u8>>,
    joint_phase: Option<String>,
    joint_round: Option<i32>,
    joint_message: Option<String>,
}

macro_rules! select_jobs {
    ($which:literal, $value:expr) => {
        sqlx::query_as!(
            JobRow,
            r#"select jobs.id as "id!", kind as "kind!", namespace as "namespace!", workload as "workload!",
                      name as "name!", jobs.spec as "spec!", labels as "labels!: Json<Labels>",
                      submitted_at as "submitted_at!", state::text as "state!", attempt as "attempt!",
                      cause, reason_code, reason_message, reason_figures, pool, pools_tried as "pools_tried!",
                      pods as "pods!", failed_pods as "failed_pods!", displaced as "displaced!",
                      estimated_start, start_by, start_promised as "start_promised!", reserved_nodes,
                      reserved_until, line, expected_runtime, runtime_basis, backfilled as "backfilled!",
                      held_round, not_before, admitted_at, assumed_at, started_at, finished_at, exit_code,
                      (select coalesce(max(step) + 1, 0) from sluice.transitions where job_id = jobs.id) as "steps!",
                      (select coalesce(max(serial) + 1, 0) from sluice.assignments where job_id = jobs.id) as "serials!",
                      roams is not null as "is_migratable!", lane as shelf, submissions.spec as "submitted_spec?",
                      phase as "joint_phase?", round as "joint_round?", message as "joint_message?"
               from sluice.jobs left join sluice.submissions on submissions.id = submission
               left join sluice.joints on joints.id = joint where "# + $which,
            $value
        )
    };
}

/// Only a cluster's leader writes these, so the two reads agree.
pub(super) async fn open_jobs(lease: &Lease) -> Result<Vec<StoredJob>> {
    let mut assignments = open_assignments(lease).await?;
    let query = select_jobs!(
        "cluster = $1 and not closed and not shelved",
        lease.cluster()
    );
    let mut rows = query.fetch(lease.unfenced());
    let (mut jobs, mut specs) = (Vec::new(), Interner::default());
    while let Some(row) = rows.try_next().await? {
        let slots = assignments.remove(&row.id).unwrap_or_default();
        jobs.push(row.into_job(slots, &mut specs)?);
    }
    Ok(jobs)
}

/// Reads jobs that have no open assignments.
pub(super) async fn unplaced(db: &mut PgConnection, ids: &[i64]) -> Result<Vec<StoredJob>> {
    let mut rows = select_jobs!("jobs.id = any($1)", ids).fetch(db);
    let (mut jobs, mut specs) = (Vec::with_capacity(ids.len()), Interner::default());
    while let Some(row) = rows.try_next().await? {
        jobs.push(row.into_job(Vec::new(), &mut specs)?);
    }
    Ok(jobs)
}

/// By job, in the order of their slots.
async fn open_assignments(lease: &Lease) -> Result<HashMap<i64, Vec<Assignment>>> {
    let query = sqlx::query!(
        "select job_id, serial, slot, assignments.attempt, role, node, cells as numa_nodes, pod, pod_uid,
                draining, launch, slurm_id, slurm_node, preempted_by, most_grace, assigned_at
         from sluice.assignments join sluice.jobs on id = job_id
         where cluster = $1 and not closed and not shelved and released_at is null
         order by job_id, slot",
        lease.cluster(),
    );
    let (mut rows, mut all) = (query.fetch(lease.unfenced()), HashMap::<_, Vec<_>>::new());
    while let Some(row) = rows.try_next().await? {
        all.entry(row.job_id).or_default().push(Assignment {
            serial: row.serial.unsigned_abs(),
            slot: row.slot.unsigned_abs(),
            attempt: Attempt(row.attempt.unsigned_abs()),
            role: RoleId(row.role.cast_unsigned()),
            node: row.node.into(),
            numa_nodes: NumaSet(row.numa_nodes.cast_unsigned()),
            pod: (row.pod_uid.zip(row.pod)).map(|(uid, name)| PodRef {
                uid: uid.into(),
                name: name.into(),
            }),
            slurm: row.launch.map(|launch| OnSlurm {
                launch: launch.into(),
                id: row.slurm_id.and_then(|id| id.try_into().ok()).map(SlurmId),
                node: row.slurm_node.map(Into::into),
            }),
            preempted_by: row.preempted_by.map(Into::into),
            most_grace: row.most_grace.map(Into::into),
            draining: row.draining,
            assigned_at: row.assigned_at.into(),
            released_at: None,
        });
    }
    Ok(all)
}

/// In a rolling upgrade, an old leader may still end a job after the migration, and it writes no
/// cause. Without one, the next leader would not stop that job's pods.
fn cause_of_ending(state: State, code: Option<ReasonCode>) -> Option<Cause> {
    match (state, code?) {
        (State::Failed, ReasonCode::TimeLimit) => Some(Cause::TimeLimit),
        (State::Failed, ReasonCode::DependencyFailed) => Some(Cause::DependencyFailed),
        (State::Cancelled, ReasonCode::Cancelled) => Some(Cause::Cancelled),
        _ => None,
    }
}

impl JobRow {
    /// Jobs with equal specs share one, through `specs`.
    fn into_job(
        self,
        assignments: Vec<Assignment>,
        specs: &mut Interner<JobSpec>,
    ) -> Result<StoredJob> {
        let what = || format!("job {}", self.id);
        let corrupt = |problem: &str| Error::Corrupt {
            what: what(),
            problem: problem.into(),
        };
        let spec = specs.share(&decode::<internal::JobSpec, _>(what, &self.spec)?);
        let submission = match (self.shelf.map(Shelf), self.submitted_spec) {
            (None, _) => None,
            (Some(_), None) => return Err(corrupt("its submission is missing")),
            (Some(shelf), Some(bytes)) if bytes == self.spec => Some((shelf, spec.clone())),
            (Some(shelf), Some(bytes)) => Some((
                shelf,
                specs.share(&decode::<internal::JobSpec, _>(what, &bytes)?),
            )),
        };
        // A later version may have written a code that this one does not know.
        let code = (self.reason_code)
            .map(|code| ReasonCode::parse(&code).unwrap_or(ReasonCode::Unsupported));
        let state = State::parse(&self.state).ok_or_else(|| corrupt("unknown state"))?;
        let status = Status {
            state,
            attempt: Attempt(self.attempt.unsigned_abs()),
            cause: cause_of_ending(state, code).or(self.cause.as_deref().and_then(Cause::parse)),
            reason: (code.zip(self.reason_message))
                .map(|(code, message)| reason(code, &message, self.reason_figures)),
            pool: self.pool.map(Into::into),
            pools_tried: self.pools_tried.into_iter().map(Into::into).collect(),
            pods: self.pods.unsigned_abs(),
            failed_pods: self.failed_pods.unsigned_abs(),
            displaced: self.displaced.unsigned_abs(),
            estimated_start: self.estimated_start.map(Into::into),
            start_by: self.start_by.map(Into::into),
            is_promised: self.start_promised,
            promise: self.reserved_nodes.map(|nodes| Promise {
                nodes: nodes.into_iter().map(Into::into).collect(),
                until: self.reserved_until.map(Into::into),
            }),
            line: self.line.map(LineId),
            expected: (self.expected_runtime.zip(self.runtime_basis)).map(|(runtime, basis)| {
                Arc::new(Expected {
                    runtime: runtime.into(),
                    basis,
                })
            }),
            backfilled: self.backfilled,
            held_round: self.held_round,
            not_before: self.not_before.map(Into::into),
            admitted_at: self.admitted_at.map(Into::into),
            assumed_at: self.assumed_at.map(Into::into),
            started_at: self.started_at.map(Into::into),
            finished_at: self.finished_at.map(Into::into),
            exit_code: self.exit_code,
            closed: false,
        };
        let kind = ObjectKind::named(&self.kind);
        let record = Record {
            id: JobId(self.id),
            key: WorkloadKey {
                kind: kind.workload_kind(),
                namespace: self.namespace.into(),
                id: self.workload.into(),
            },
            kind,
            name: self.name.into(),
            labels: Arc::new(self.labels.0),
            submitted_at: self.submitted_at.into(),
            spec,
            status,
            steps: self.steps.unsigned_abs(),
            serials: self.serials.unsigned_abs(),
        };
        let joint = self
            .joint_phase
            .zip(self.joint_round)
            .zip(self.joint_message);
        Ok(StoredJob {
            record,
            assignments,
            is_migratable: self.is_migratable,
            verdict: joint.map(|((phase, round), message)| joints::verdict(&phase, round, message)),
            submission,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_job_that_has_ended_takes_a_cause_from_its_code() {
        let cause = |state, code| cause_of_ending(state, Some(code));
        assert_eq!(
            cause(State::Cancelled, ReasonCode::Cancelled),
            Some(Cause::Cancelled)
        );
        assert_eq!(
            cause(State::Failed, ReasonCode::TimeLimit),
            Some(Cause::TimeLimit)
        );
        assert_eq!(cause(State::Cancelled, ReasonCode::Deleted), None);
        assert_eq!(cause(State::Running, ReasonCode::TimeLimit), None);
    }
}
