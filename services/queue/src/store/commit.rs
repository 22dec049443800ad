//! The commit path: a batch of jobs' journals, in one fenced transaction.
//!
//! Each table takes one statement for the whole batch, whose rows travel as an array per column.

use prost::Message;
use sluice_model::{JobId, PoolName, Time};
use sluice_proto::v1;
use sqlx::{
    Encode, PgConnection, Postgres, Type,
    postgres::{PgArguments, PgHasArrayType},
    query::Query,
};

use super::{Error, Lease};
use crate::job::Job;

/// Bounds how long the cluster's row is held, and so how long renewing the lease can be kept waiting.
const MOST_JOBS: usize = 2000;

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

    /// Each job's changes are atomic. The batch need not be, as nobody has yet heard of any.
    pub(crate) async fn commit(&self, jobs: &[&Job]) -> Result<(), Error> {
        for jobs in jobs.chunks(MOST_JOBS) {
            let mut transaction = self.db.begin().await?;
            self.hold(&mut transaction).await?;
            update_jobs(&mut transaction, jobs).await?;
            self.insert_jobs(&mut transaction, jobs).await?;
            insert_transitions(&mut transaction, jobs).await?;
            put_assignments(&mut transaction, jobs).await?;
            transaction.commit().await?;
        }
        Ok(())
    }

    async fn insert_jobs(&self, db: &mut PgConnection, jobs: &[&Job]) -> Result<(), Error> {
        let new = jobs
            .iter()
            .copied()
            .filter(|job| job.journal.stored.is_none());
        let mut batch = Batch::new(
            new,
            "insert into sluice.jobs (
                 id, queue, priority, pods, spec, state, attempt, reason_code, reason_message,
                 estimated_start, not_before, assumed_at, started_at, finished_at, failed_pods,
                 closed, pool, pools_tried, kind, namespace, workload, name, submitted_at, cluster)
             select id, queue, priority, pods, spec, state::sluice.state, attempt, code, message,
                    to_timestamp(estimated), to_timestamp(not_before), to_timestamp(assumed),
                    to_timestamp(started), to_timestamp(finished), failed_pods, closed, pool,
                    string_to_array(tried, ','), kind, namespace, workload, name,
                    to_timestamp(submitted), $24
             from unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16,
                         $17, $18, $19, $20, $21, $22, $23)
               as new(id, queue, priority, pods, spec, state, attempt, code, message, estimated,
                      not_before, assumed, started, finished, failed_pods, closed, pool, tried,
                      kind, namespace, workload, name, submitted)",
        )
        .changing_columns()
        .column(|job| job.record.key.kind.as_str())
        .column(|job| job.record.key.namespace.as_str())
        .column(|job| &*job.record.key.id)
        .column(|job| &*job.record.name)
        .column(|job| seconds(Some(job.record.submitted_at)));
        batch.query = batch.query.bind(self.cluster.as_str());
        batch.write(db).await
    }
}

/// Each row is guarded by the state and attempt that this leader last saw committed.
async fn update_jobs(db: &mut PgConnection, jobs: &[&Job]) -> Result<(), Error> {
    let jobs = jobs.iter().copied();
    Batch::new(
        jobs.filter(|job| job.journal.stored.is_some() && job.row_changed()),
        "update sluice.jobs set
             queue = new.queue, priority = new.priority, pods = new.pods,
             spec = coalesce(new.spec, jobs.spec), state = new.state::sluice.state,
             attempt = new.attempt, reason_code = code, reason_message = message,
             estimated_start = to_timestamp(estimated), not_before = to_timestamp(new.not_before),
             assumed_at = to_timestamp(assumed), started_at = to_timestamp(started),
             finished_at = to_timestamp(finished), failed_pods = new.failed_pods,
             closed = new.closed, pool = new.pool, pools_tried = string_to_array(tried, ',')
         from unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16,
                     $17, $18, $19, $20)
           as new(id, queue, priority, pods, spec, state, attempt, code, message, estimated,
                  not_before, assumed, started, finished, failed_pods, closed, pool, tried,
                  old_state, old_attempt)
         where jobs.id = new.id and jobs.state::text = old_state and jobs.attempt = old_attempt",
    )
    .changing_columns()
    .column(|job| job.journal.stored.as_ref().map(|old| old.state.as_str()))
    .column(|job| job.journal.stored.as_ref().map(|old| int(old.attempt.0)))
    .write(db)
    .await
}

/// A job's steps in one millisecond are set a microsecond apart, so that they sort by time.
async fn insert_transitions(db: &mut PgConnection, jobs: &[&Job]) -> Result<(), Error> {
    let steps = jobs.iter().flat_map(|job| {
        let steps = job.journal.transitions.iter();
        steps.map(|step| (job.record.id, step))
    });
    Batch::new(
        steps,
        "insert into sluice.transitions (job_id, at, step, attempt, from_state, to_state, reason)
         select job_id, to_timestamp(at) + least(step, 999) * interval '1 microsecond', step,
                attempt, from_state::sluice.state, to_state::sluice.state, reason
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
    .write(db)
    .await
}

async fn put_assignments(db: &mut PgConnection, jobs: &[&Job]) -> Result<(), Error> {
    let assignments = jobs.iter().flat_map(|job| {
        let assignments = job.changed_assignments();
        assignments.map(|assignment| (job.record.id, assignment))
    });
    Batch::new(
        assignments,
        "insert into sluice.assignments (
             job_id, serial, slot, attempt, role, node, pod, pod_uid, draining, assigned_at,
             released_at, launch, slurm_id, slurm_node)
         select job_id, serial, slot, attempt, role, node, pod, pod_uid, draining,
                to_timestamp(assigned), to_timestamp(released), launch, slurm_id, slurm_node
         from unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14)
           as new(job_id, serial, slot, attempt, role, node, pod, pod_uid, draining, assigned,
                  released, launch, slurm_id, slurm_node)
         on conflict (job_id, serial) do update
         set role = excluded.role, pod = excluded.pod, pod_uid = excluded.pod_uid,
             draining = excluded.draining, released_at = excluded.released_at,
             launch = excluded.launch, slurm_id = excluded.slurm_id,
             slurm_node = excluded.slurm_node",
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
    .write(db)
    .await
}

fn int(count: u32) -> i32 {
    i32::try_from(count).unwrap_or(i32::MAX)
}

/// Clamped to the years 1970 to 9999, which every client can read.
fn seconds(time: Option<Time>) -> Option<f64> {
    time.map(|time| time.0.clamp(0, 253_402_300_799_000) as f64 / 1000.0)
}

/// A statement that must write exactly one row for each of its own.
struct Batch<Row> {
    rows: Vec<Row>,
    query: Query<'static, Postgres, PgArguments>,
}

impl<Row: Copy> Batch<Row> {
    fn new(rows: impl Iterator<Item = Row>, sql: &'static str) -> Self {
        Self {
            rows: rows.collect(),
            query: sqlx::query(sql),
        }
    }

    fn column<'a, T>(mut self, value: impl Fn(Row) -> T) -> Self
    where
        T: Encode<'a, Postgres> + Type<Postgres> + PgHasArrayType,
    {
        let values: Vec<T> = self.rows.iter().copied().map(value).collect();
        self.query = self.query.bind(values);
        self
    }

    async fn write(self, db: &mut PgConnection) -> Result<(), Error> {
        if self.rows.is_empty() {
            return Ok(());
        }
        let written = self.query.execute(db).await?.rows_affected();
        (written == self.rows.len() as u64)
            .then_some(())
            .ok_or(Error::Conflict)
    }
}

impl Batch<&Job> {
    /// `$1` to `$18`. The spec is sent only when it is new.
    fn changing_columns(self) -> Self {
        self.column(|job| job.record.id.0)
            .column(|job| job.record.spec.queue.as_str())
            .column(|job| job.record.spec.priority)
            .column(|job| int(job.record.status.pods))
            .column(|job| {
                let is_new = job.journal.spec_changed || job.journal.stored.is_none();
                is_new.then(|| v1::JobSpec::from(&*job.record.spec).encode_to_vec())
            })
            .column(|job| job.state().as_str())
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
    }
}
