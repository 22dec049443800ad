//! Reads jobs from the `dashboard` views.

pub(super) mod history;

use std::{collections::HashMap, ops::RangeInclusive, time::Duration};

use prost_types::Timestamp;
use sluice_model::State;
use sluice_proto::v1::{self, Assignment, Job};
use sqlx::{FromRow, PgPool, Postgres, QueryBuilder};
use tonic::Status;

use super::{filter::Filter, selector};

/// The years 1 to 9999, which are all that a protobuf timestamp may hold.
pub(super) const TIMESTAMP_SECONDS: RangeInclusive<i64> = -62_135_596_800..=253_402_300_799;
/// In one response, so that it stays within the 4 MiB that clients accept by default.
const MOST_ASSIGNMENTS: u16 = 5000;

const SELECT_JOBS: &str = "
    SELECT id, namespace, name, kind, queue, pool, priority, state, reason_code, reason_message,
           pods, attempt, submitter, cluster, pools_tried, labels::text AS label_json, array_index,
           exit_code, backfilled, from_api, joint_id, start_promised, runtime_basis,
           extract(epoch FROM expected_runtime)::float8 AS expected_runtime,
           extract(epoch FROM start_by)::float8 AS start_by,
           extract(epoch FROM time_limit)::float8 AS time_limit,
           extract(epoch FROM waited)::float8 AS waited,
           extract(epoch FROM ran)::float8 AS ran,
           extract(epoch FROM submitted_at)::float8 AS submitted,
           extract(epoch FROM estimated_start)::float8 AS estimated,
           extract(epoch FROM started_at)::float8 AS started,
           extract(epoch FROM finished_at)::float8 AS finished
    FROM dashboard.jobs";

const SELECT_ASSIGNMENTS: &str = "
    SELECT job_id, slot::bigint, pod, node,
           extract(epoch FROM assigned_at)::float8 AS assigned,
           extract(epoch FROM released_at)::float8 AS released
    FROM dashboard.assignments
    WHERE job_id = ANY($1)
    ORDER BY job_id, released_at IS NOT NULL, assigned_at DESC, slot
    LIMIT $2";

pub(super) async fn by_id(db: &PgPool, id: i64) -> Result<Option<Job>, Status> {
    let mut query = QueryBuilder::new(SELECT_JOBS);
    query.push(" WHERE id = ").push_bind(id);
    Ok(fetch(db, query).await?.pop())
}

pub(super) async fn by_ids(db: &PgPool, ids: Vec<i64>) -> Result<HashMap<i64, Job>, Status> {
    let mut query = QueryBuilder::new(SELECT_JOBS);
    query.push(" WHERE id = ANY(").push_bind(ids).push(")");
    let jobs = fetch(db, query).await?;
    Ok(jobs.into_iter().map(|job| (job.id, job)).collect())
}

pub(super) async fn newest_named(
    db: &PgPool,
    namespace: &str,
    name: &str,
) -> Result<Option<Job>, Status> {
    let mut query = QueryBuilder::new(SELECT_JOBS);
    query.push(" WHERE namespace = ").push_bind(namespace);
    query.push(" AND name = ").push_bind(name);
    query.push(" ORDER BY id DESC LIMIT 1");
    Ok(fetch(db, query).await?.pop())
}

/// Only the filters in use are in the statement, so that each mix gets a plan of its own.
pub(super) async fn list(
    db: &PgPool,
    filter: &Filter<'_>,
    after: i64,
    limit: u16,
) -> Result<Vec<Job>, Status> {
    let mut query = QueryBuilder::new(SELECT_JOBS);
    query.push(" WHERE id > ").push_bind(after);
    if let Some(namespace) = filter.namespace {
        query.push(" AND namespace = ").push_bind(namespace);
    }
    if let Some(queue) = filter.queue {
        query.push(" AND queue = ").push_bind(queue);
    }
    if !filter.states.is_empty() {
        query
            .push(" AND state = ANY(")
            .push_bind(&filter.states)
            .push(")");
    }
    if let Some(seconds) = filter.min_finish {
        query.push(" AND (finished_at IS NULL OR finished_at >= to_timestamp(");
        query.push_bind(seconds).push("))");
    }
    if let Some(selector) = &filter.selector {
        selector::push_tests(&mut query, selector);
    }
    query
        .push(" ORDER BY id LIMIT ")
        .push_bind(i64::from(limit));
    fetch(db, query).await
}

/// Fills in as many of `jobs`, which rise by id, as one response has room for, and says how many.
/// The first always counts, even if only some of its assignments fit.
pub(super) async fn add_assignments(db: &PgPool, jobs: &mut [Job]) -> Result<usize, Status> {
    let ids: Vec<i64> = jobs.iter().map(|job| job.id).collect();
    let rows = sqlx::query_as(SELECT_ASSIGNMENTS)
        .bind(ids)
        .bind(i64::from(MOST_ASSIGNMENTS) + 1);
    let rows = rows.fetch_all(db).await.map_err(status)?;
    Ok(deal(rows, jobs, MOST_ASSIGNMENTS.into()))
}

fn deal(mut rows: Vec<AssignmentRow>, jobs: &mut [Job], room: usize) -> usize {
    let cut_short = rows.get(room).map(|row| row.job_id);
    rows.truncate(room);
    let mut rows = rows.into_iter().peekable();
    for (index, job) in jobs.iter_mut().enumerate() {
        job.assignments_truncated = cut_short == Some(job.id);
        while let Some(row) = rows.next_if(|row| row.job_id == job.id) {
            job.assignments.push(row.into());
        }
        job.assignments.sort_by_key(|assignment| {
            let time = assignment.assign_time.unwrap_or_default();
            (assignment.slot, time.seconds, time.nanos)
        });
        if job.assignments_truncated {
            return index.max(1);
        }
    }
    jobs.len()
}

async fn fetch(db: &PgPool, mut query: QueryBuilder<Postgres>) -> Result<Vec<Job>, Status> {
    let rows = query.build_query_as::<JobRow>().fetch_all(db).await;
    Ok(rows.map_err(status)?.into_iter().map(Job::from).collect())
}

/// The details are for the log, not for callers.
pub(super) fn status(error: sqlx::Error) -> Status {
    tracing::warn!(%error, "a query failed");
    // The SQLSTATE classes of lost connections, conflicts, exhaustion and shutdown.
    let passing = |code: &str| {
        ["08", "40", "53", "57"]
            .iter()
            .any(|class| code.starts_with(class))
    };
    let may_pass = match &error {
        sqlx::Error::Database(error) => error.code().is_some_and(|code| passing(&code)),
        sqlx::Error::ColumnDecode { .. } | sqlx::Error::ColumnNotFound(_) => false,
        _ => true,
    };
    if may_pass {
        Status::unavailable("the database cannot be reached now; try again")
    } else {
        Status::internal("a query failed; the queue's log says why")
    }
}

/// Times are seconds since the Unix epoch.
#[derive(FromRow)]
struct JobRow {
    id: i64,
    namespace: String,
    name: String,
    kind: String,
    queue: String,
    pool: Option<String>,
    priority: i32,
    state: String,
    reason_code: Option<String>,
    reason_message: Option<String>,
    pods: i32,
    attempt: i32,
    submitter: String,
    cluster: String,
    pools_tried: Vec<String>,
    label_json: String,
    array_index: Option<i32>,
    exit_code: Option<i32>,
    backfilled: bool,
    from_api: bool,
    joint_id: Option<i64>,
    time_limit: Option<f64>,
    waited: f64,
    ran: f64,
    submitted: f64,
    estimated: Option<f64>,
    start_by: Option<f64>,
    start_promised: bool,
    expected_runtime: Option<f64>,
    runtime_basis: Option<String>,
    started: Option<f64>,
    finished: Option<f64>,
}

impl From<JobRow> for Job {
    fn from(row: JobRow) -> Self {
        let state = State::parse(&row.state);
        let submit_status = state.map(|state| v1::SubmitStatus::from(state.submit_status()));
        Self {
            id: row.id,
            namespace: row.namespace,
            name: row.name,
            kind: row.kind,
            queue: row.queue,
            pool: row.pool.unwrap_or_default(),
            priority: row.priority,
            state: state.map(v1::JobState::from).unwrap_or_default().into(),
            submit_status: submit_status.unwrap_or_default().into(),
            reason: row.reason_code.map(|code| v1::Reason {
                figures: Vec::new(),
                code,
                message: row.reason_message.unwrap_or_default(),
            }),
            pods: row.pods,
            attempt: row.attempt,
            submit_time: timestamp(row.submitted),
            estimated_start_time: row.estimated.and_then(timestamp),
            start_by_time: row.start_by.and_then(timestamp),
            start_promised: row.start_promised,
            expected_runtime: row.expected_runtime.and_then(duration),
            runtime_basis: row.runtime_basis.unwrap_or_default(),
            start_time: row.started.and_then(timestamp),
            finish_time: row.finished.and_then(timestamp),
            submitter: row.submitter,
            cluster: row.cluster,
            pools_tried: row.pools_tried,
            labels: serde_json::from_str(&row.label_json).unwrap_or_default(),
            array_index: row.array_index,
            exit_code: row.exit_code,
            backfilled: row.backfilled,
            from_api: row.from_api,
            joint_id: row.joint_id.unwrap_or_default(),
            time_limit: row.time_limit.and_then(duration),
            waited: duration(row.waited),
            ran: duration(row.ran),
            ..Self::default()
        }
    }
}

#[derive(FromRow)]
struct AssignmentRow {
    job_id: i64,
    slot: i64,
    pod: Option<String>,
    node: String,
    assigned: f64,
    released: Option<f64>,
}

impl From<AssignmentRow> for Assignment {
    fn from(row: AssignmentRow) -> Self {
        Self {
            slot: row.slot,
            pod: row.pod.unwrap_or_default(),
            node: row.node,
            assign_time: timestamp(row.assigned),
            release_time: row.released.and_then(timestamp),
        }
    }
}

/// Unspecified for a word that this release does not know.
pub(super) fn state(word: &str) -> v1::JobState {
    State::parse(word).map(Into::into).unwrap_or_default()
}

/// To the microsecond, as Postgres keeps it.
fn duration(seconds: f64) -> Option<prost_types::Duration> {
    let micros = (seconds * 1e6).round() as u64;
    Duration::from_micros(micros).try_into().ok()
}

/// To the microsecond, as Postgres keeps it. A time that protobuf cannot hold is absent.
pub(super) fn timestamp(seconds: f64) -> Option<Timestamp> {
    let micros = (seconds * 1e6).round() as i64;
    let time = Timestamp {
        seconds: micros.div_euclid(1_000_000),
        nanos: i32::try_from(micros.rem_euclid(1_000_000) * 1000).ok()?,
    };
    TIMESTAMP_SECONDS.contains(&time.seconds).then_some(time)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each job that is kept, how many assignments it got and whether it has more.
    fn dealt(counts: &[i64], room: usize) -> Vec<(usize, bool)> {
        let row = |job_id, slot| AssignmentRow {
            job_id,
            slot,
            pod: None,
            node: "n1".into(),
            assigned: 0.0,
            released: None,
        };
        let jobs = || (1..).zip(counts);
        let rows = jobs().flat_map(|(id, &count)| (0..count).map(move |slot| row(id, slot)));
        let mut jobs: Vec<_> = jobs()
            .map(|(id, _)| Job {
                id,
                ..Job::default()
            })
            .collect();
        let kept = deal(rows.take(room + 1).collect(), &mut jobs, room);
        let kept = jobs.iter().take(kept);
        kept.map(|job| (job.assignments.len(), job.assignments_truncated))
            .collect()
    }

    #[test]
    fn a_page_ends_before_a_job_whose_assignments_do_not_fit() {
        assert_eq!(dealt(&[2, 0, 2], 4), [(2, false), (0, false), (2, false)]);
        assert_eq!(dealt(&[2, 0, 3, 1], 4), [(2, false), (0, false)]);
    }

    #[test]
    fn a_job_too_large_for_any_page_is_cut_short() {
        assert_eq!(dealt(&[9, 1], 4), [(4, true)]);
    }

    #[test]
    fn times_keep_their_microseconds_and_endless_ones_are_absent() {
        let time = timestamp(1_800_000_000.000_001).unwrap();
        assert_eq!((time.seconds, time.nanos), (1_800_000_000, 1000));
        assert_eq!(timestamp(f64::INFINITY), None);
    }
}
