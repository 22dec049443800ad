//! The commit path: a batch of jobs' journals, in one fenced transaction.

use prost::Message;
use sluice_model::{JobId, Lifetime, PoolName, Time};
use sluice_proto::internal;
use sqlx::PgTransaction;

use super::{
    Error, Lease,
    batch::{Batch, Statement, write_all, write_sparing},
    controls::put_dependencies,
    usage::put_holdings,
};
use crate::term::{Changes, JobWrite};

/// Each connection keeps a buffer as large as the largest statement that it has sent.
const MOST_JOBS_AT_ONCE: usize = 512;

/// A transaction that no other leader's can overlap or follow.
pub(crate) struct Commit<'a> {
    pub(super) lease: &'a Lease,
    pub(super) db: PgTransaction<'static>,
    /// Whether it has locked more than the fence, and so cannot simply be begun again.
    pub(super) has_locks: bool,
}

impl Commit<'_> {
    /// Writes all but the jobs that Postgres refuses, which it returns.
    pub(crate) async fn write(
        &mut self,
        changes: &Changes<'_>,
    ) -> Result<Vec<(JobId, Error)>, Error> {
        if self.has_locks {
            sqlx::query("savepoint locked")
                .execute(&mut *self.db)
                .await?;
        }
        match self.write_at_once(changes).await {
            Err(error) if error.is_refusal() => {}
            outcome => return outcome.map(|()| Vec::new()),
        }
        if self.has_locks {
            sqlx::query("rollback to locked")
                .execute(&mut *self.db)
                .await?;
        } else {
            sqlx::query("rollback and chain")
                .execute(&mut *self.db)
                .await?;
            self.lease.hold(&mut self.db).await?;
        }
        self.write_carefully(changes).await
    }

    async fn write_at_once(&mut self, changes: &Changes<'_>) -> Result<(), Error> {
        let cluster = self.lease.cluster.as_str();
        for jobs in changes.jobs.chunks(MOST_JOBS_AT_ONCE) {
            write_all(&mut self.db, put_jobs(cluster, jobs)).await?;
        }
        self.clear_old_holdings(&changes.holdings).await?;
        write_all(&mut self.db, put_holdings(cluster, &changes.holdings.rows)).await?;
        self.mark_applied(&changes.applied).await
    }

    async fn write_carefully(
        &mut self,
        changes: &Changes<'_>,
    ) -> Result<Vec<(JobId, Error)>, Error> {
        let (cluster, mut refused) = (self.lease.cluster.as_str(), Vec::new());
        for jobs in changes.jobs.chunks(MOST_JOBS_AT_ONCE) {
            let more = write_sparing(&mut self.db, jobs, |jobs| put_jobs(cluster, jobs)).await?;
            refused.extend(more.into_iter().map(|(job, error)| (job.record.id, error)));
        }
        self.clear_old_holdings(&changes.holdings).await?;
        let rows = &changes.holdings.rows;
        for ((account, ..), error) in
            write_sparing(&mut self.db, rows, |rows| put_holdings(cluster, rows)).await?
        {
            let (queue, namespace) = (account.queue.as_str(), account.namespace.as_str());
            tracing::error!(queue, namespace, %error, "Postgres refuses a row of usage");
        }
        self.mark_applied(&changes.applied).await?;
        Ok(refused)
    }

    pub(crate) async fn finish(self) -> Result<(), Error> {
        Ok(self.db.commit().await?)
    }
}

impl Lease {
    pub(crate) async fn new_ids(&self, count: usize) -> Result<Vec<JobId>, Error> {
        let ids = sqlx::query_scalar(
            "select nextval('sluice.jobs_id_seq') from generate_series(1, $1) order by 1",
        )
        .bind(i64::try_from(count).unwrap_or(i64::MAX))
        .fetch_all(&self.db)
        .await?;
        Ok(ids.into_iter().map(JobId).collect())
    }

    pub(crate) async fn begin(&self) -> Result<Commit<'_>, Error> {
        let mut db = self.db.begin().await?;
        self.hold(&mut db).await?;
        Ok(Commit {
            lease: self,
            db,
            has_locks: false,
        })
    }
}

/// Updates come first, since a workload's old job must be closed before its next is inserted.
fn put_jobs(cluster: &str, jobs: &[JobWrite<'_>]) -> Vec<Statement> {
    vec![
        update_jobs(jobs),
        insert_jobs(cluster, jobs),
        insert_transitions(jobs),
        put_assignments(jobs),
        put_dependencies(jobs),
    ]
}

fn insert_jobs(cluster: &str, jobs: &[JobWrite<'_>]) -> Statement {
    let new = jobs.iter().filter(|job| job.guard.is_none());
    Batch::new(
            new,
            "insert into sluice.jobs (
                 id, queue, priority, pods, spec, state, attempt, reason_code, reason_message,
                 estimated_start, not_before, assumed_at, started_at, finished_at, failed_pods,
                 closed, pool, pools_tried, submitter, time_limit, admitted_at, reserved_nodes,
                 reserved_until, backfilled, exit_code, labels, kind, namespace,
                 workload, name, submitted_at, cluster, displaced,
                 start_by, start_promised, line, expected_runtime, runtime_basis)
             select id, queue, priority, pods, spec, state::sluice.state, attempt, code, message,
                    to_timestamp(estimated), to_timestamp(not_before), to_timestamp(assumed),
                    to_timestamp(started), to_timestamp(finished), failed_pods, closed, pool,
                    string_to_array(tried, ','), submitter, make_interval(secs => time_limit),
                    to_timestamp(admitted), string_to_array(reserved, ','), to_timestamp(reserved_until),
                    backfilled, exit_code, labels::jsonb, kind, namespace, workload, name,
                    to_timestamp(submitted), cluster, displaced,
                    to_timestamp(start_by), promised, line, make_interval(secs => expected), basis
             from unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16,
                         $17, $18, $19, $20, $21, $22, $23, $24, $25, $26, $27, $28, $29, $30, $31, $32, $33,
                         $34, $35, $36, $37, $38)
               as new(id, queue, priority, pods, spec, state, attempt, code, message, estimated,
                      not_before, assumed, started, finished, failed_pods, closed, pool, tried,
                      submitter, time_limit, admitted, reserved, reserved_until, backfilled, exit_code,
                      labels, displaced, start_by, promised, line, expected, basis,
                      kind, namespace, workload, name, submitted, cluster)",
        )
        .changing_columns()
        .column(|job| job.record.kind.as_str())
        .column(|job| job.record.key.namespace.as_str())
        .column(|job| &*job.record.key.id)
        .column(|job| &*job.record.name)
        .column(|job| seconds(Some(job.record.submitted_at)))
        .column(|_| cluster).statement()
}

/// Each row is guarded by the state and attempt that this leader last saw committed.
fn update_jobs(jobs: &[JobWrite<'_>]) -> Statement {
    let jobs = jobs.iter();
    Batch::new(
        jobs.filter(|job| job.guard.is_some() && job.row_changed),
        "update sluice.jobs set
             queue = new.queue, priority = new.priority, pods = new.pods,
             spec = coalesce(new.spec, jobs.spec), state = new.state::sluice.state,
             attempt = new.attempt, reason_code = code, reason_message = message,
             estimated_start = to_timestamp(estimated), not_before = to_timestamp(new.not_before),
             assumed_at = to_timestamp(assumed), started_at = to_timestamp(started),
             finished_at = to_timestamp(finished), failed_pods = new.failed_pods,
             closed = new.closed, pool = new.pool, pools_tried = string_to_array(tried, ','),
             submitter = new.submitter, time_limit = make_interval(secs => new.time_limit),
             admitted_at = to_timestamp(admitted), reserved_nodes = string_to_array(reserved, ','),
             reserved_until = to_timestamp(new.reserved_until), backfilled = new.backfilled,
             exit_code = new.exit_code, labels = coalesce(new.labels::jsonb, jobs.labels),
             held_round = new.held_round, displaced = new.displaced,
             start_by = to_timestamp(new.start_by), start_promised = promised, line = new.line,
             expected_runtime = make_interval(secs => expected), runtime_basis = basis
         from unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16,
                     $17, $18, $19, $20, $21, $22, $23, $24, $25, $26, $27, $28, $29, $30,
                     $31, $32, $33, $34, $35)
            as new(id, queue, priority, pods, spec, state, attempt, code, message, estimated,
                  not_before, assumed, started, finished, failed_pods, closed, pool, tried,
                  submitter, time_limit, admitted, reserved, reserved_until, backfilled, exit_code,
                  labels, displaced, start_by, promised, line, expected, basis,
                  old_state, old_attempt, held_round)
         where jobs.id = new.id and jobs.state::text = old_state and jobs.attempt = old_attempt",
    )
    .changing_columns()
    .column(|job| job.guard.map(|(state, _)| state.as_str()))
    .column(|job| job.guard.map(|(_, attempt)| int(attempt.0)))
    .column(|job| job.record.status.held_round)
    .statement()
}

/// A job's steps in one millisecond are set a microsecond apart, so that they sort by time.
fn insert_transitions(jobs: &[JobWrite<'_>]) -> Statement {
    let steps = jobs.iter().flat_map(|job| {
        let steps = job.transitions.iter();
        steps.map(|step| (job.record.id, step))
    });
    Batch::new(
        steps,
        "insert into sluice.transitions (job_id, at, step, attempt, from_state, to_state, reason, position)
         select job_id, to_timestamp(at) + least(step, 999) * interval '1 microsecond', step,
                attempt, from_state::sluice.state, to_state::sluice.state, reason,
                (select sluice.log_position())
         from unnest($1, $2, $3, $4, $5, $6, $7)
           as new(job_id, at, step, attempt, from_state, to_state, reason)",
    )
    .column(|(job, _)| job.0)
    .column(|(_, step)| seconds(Some(step.at)))
    .column(|(_, step)| int(step.step))
    .column(|(_, step)| int(step.attempt.0))
    .column(|(_, step)| step.from.map(|state| state.as_str()))
    .column(|(_, step)| step.to.as_str())
    .column(|(_, step)| step.reason.as_ref().map(ToString::to_string))
    .statement()
}

fn put_assignments(jobs: &[JobWrite<'_>]) -> Statement {
    let assignments = jobs.iter().flat_map(|job| {
        let assignments = job.assignments.iter().copied();
        assignments.map(|assignment| (job.record.id, assignment))
    });
    Batch::new(
        assignments,
        "insert into sluice.assignments (
             job_id, serial, slot, attempt, role, node, pod, pod_uid, draining, assigned_at,
             released_at, launch, slurm_id, slurm_node, preempted_by, cells, most_grace)
        select job_id, serial, slot, attempt, role, node, pod, pod_uid, draining,
                to_timestamp(assigned), to_timestamp(released), launch, slurm_id, slurm_node, preempted_by,
                cells, make_interval(secs => most_grace)
        from unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17)
            as new(job_id, serial, slot, attempt, role, node, pod, pod_uid, draining, assigned,
                  released, launch, slurm_id, slurm_node, preempted_by, cells, most_grace)
        on conflict (job_id, serial) do update
         set role = excluded.role, pod = excluded.pod, pod_uid = excluded.pod_uid,
             draining = excluded.draining, released_at = excluded.released_at,
             launch = excluded.launch, slurm_id = excluded.slurm_id,
             slurm_node = excluded.slurm_node, preempted_by = excluded.preempted_by,
            most_grace = excluded.most_grace",
    )
    .column(|(job, _)| job.0)
    .column(|(_, it)| int(it.serial))
    .column(|(_, it)| int(it.slot))
    .column(|(_, it)| int(it.attempt.0))
    .column(|(_, it)| it.role.0.cast_signed())
    .column(|(_, it)| it.node.as_str())
    .column(|(_, it)| it.pod.as_ref().map(|pod| &*pod.name))
    .column(|(_, it)| it.pod.as_ref().map(|pod| pod.uid.as_str()))
    .column(|(_, it)| it.draining)
    .column(|(_, it)| seconds(Some(it.assigned_at)))
    .column(|(_, it)| seconds(it.released_at))
    .column(|(_, it)| Some(&*it.slurm.as_ref()?.launch))
    .column(|(_, it)| Some(i64::from(it.slurm.as_ref()?.id?.0)))
    .column(|(_, it)| Some(it.slurm.as_ref()?.node.as_ref()?.as_str()))
    .column(|(_, it)| it.preempted_by.as_deref())
    .column(|(_, it)| it.numa_nodes.0.cast_signed())
.column(|(_, it)| seconds(it.most_grace.map(|most| Time(0) + most)))
    .statement()
}

fn int(count: u32) -> i32 {
    i32::try_from(count).unwrap_or(i32::MAX)
}

/// Clamped to the years 1970 to 9999, which every client can read.
pub(super) fn seconds(time: Option<Time>) -> Option<f64> {
    time.map(|time| time.0.clamp(0, 253_402_300_799_000) as f64 / 1000.0)
}

impl Batch<&JobWrite<'_>> {
    /// `$1` to `$32`. The spec and the labels are sent only when they are new.
    fn changing_columns(self) -> Self {
        self.column(|job| job.record.id.0)
            .column(|job| job.record.spec.queue.as_str())
            .column(|job| job.record.spec.priority)
            .column(|job| int(job.record.status.pods))
            .column(|job| {
                let is_new = job.spec_changed || job.guard.is_none();
                is_new.then(|| internal::JobSpec::from(&*job.record.spec).encode_to_vec())
            })
            .column(|job| job.record.status.state.as_str())
            .column(|job| int(job.record.status.attempt.0))
            .column(|job| job.record.status.reason.as_ref().map(|r| r.code.as_str()))
            .column(|job| job.record.status.reason.as_ref().map(|r| r.message()))
            .column(|job| seconds(job.record.status.estimated_start))
            .column(|job| seconds(job.record.status.not_before))
            .column(|job| seconds(job.record.status.assumed_at))
            .column(|job| seconds(job.record.status.started_at))
            .column(|job| seconds(job.record.status.finished_at))
            .column(|job| int(job.record.status.failed_pods))
            .column(|job| job.record.status.closed)
            .column(|job| job.record.status.pool.as_ref().map(PoolName::as_str))
            .column(|job| job.record.status.pools_tried.join(","))
            .column(|job| job.record.spec.submitter.as_str())
            .column(|job| match job.record.spec.lifetime {
                Lifetime::Limited(limit) => seconds(Some(Time(0) + limit)),
                Lifetime::Open | Lifetime::Permanent => None,
            })
            .column(|job| seconds(job.record.status.admitted_at))
            .column(|job| {
                job.record
                    .status
                    .promise
                    .as_ref()
                    .map(|it| it.nodes.join(","))
            })
            .column(|job| seconds(job.record.status.promise.as_ref()?.until))
            .column(|job| job.record.status.backfilled)
            .column(|job| job.record.status.exit_code)
            .column(|job| {
                let is_new = job.labels_changed || job.guard.is_none();
                is_new.then(|| serde_json::json!(*job.record.labels).to_string())
            })
            .column(|job| int(job.record.status.displaced))
            .column(|job| seconds(job.record.status.start_by))
            .column(|job| job.record.status.is_promised)
            .column(|job| job.record.status.line.map(|line| line.0))
            .column(|job| seconds(Some(Time(0) + job.record.status.expected.as_ref()?.runtime)))
            .column(|job| Some(job.record.status.expected.as_ref()?.basis.as_str()))
    }
}
