//! Reads jobs, their assignments and their transitions, as the `dashboard` views show them.

use std::collections::HashMap;

use sluice_model::{LabelSelector, State, Time};
use sluice_proto::v1::{self, Job};
use sqlx::{FromRow, PgPool, QueryBuilder, types::JsonValue};

use super::{Result, selector};
use crate::store::types::{Interval, Timestamp, public_reason};

/// The columns of [`JobRow`]: as text to build on, or as a checked query with this ending.
macro_rules! select_jobs {
    (@[] $start:literal) => { $start };
    (@[$ending:literal, $($values:tt)*] $start:literal) => {
        sqlx::query_as!(JobRow, $start + $ending, $($values)*)
    };
    ($($ending_and_values:tt)*) => {
        select_jobs!(@[$($ending_and_values)*]
            "select id, namespace, name, kind, queue, pool, priority, state, reason_code, reason_message,
                    pods, attempt, submitter, cluster, pools_tried, labels, array_index, exit_code,
                    backfilled, from_api, joint_id, start_promised, runtime_basis, expected_runtime,
                    start_by, time_limit, waited, ran, submitted_at, estimated_start, started_at, finished_at,
                    (select case when shelved then (select reason_figures from sluice.shelves where lane = stored.lane)
                                 else reason_figures end
                     from sluice.jobs as stored where stored.id = shown.id) as reason_figures
             from dashboard.jobs as shown")
    };
}

/// Which jobs a listing has. Each absent or empty part lets all through.
pub(crate) struct JobFilter<'a> {
    pub(crate) namespace: Option<&'a str>,
    pub(crate) queue: Option<&'a str>,
    pub(crate) states: Vec<&'static str>,
    /// Leaves out jobs that finished before this.
    pub(crate) min_finish: Option<Timestamp>,
    pub(crate) selector: Option<LabelSelector>,
}

pub(crate) struct JobAssignment {
    pub(crate) job_id: i64,
    pub(crate) assignment: v1::Assignment,
}

#[derive(Clone)]
pub(crate) struct Jobs(pub(super) PgPool);

impl Jobs {
    pub(crate) async fn by_id(&self, id: i64) -> Result<Option<Job>> {
        let query = select_jobs!(" where id = $1", id);
        Ok(query.fetch_optional(&self.0).await?.map(Job::from))
    }

    pub(super) async fn by_ids(&self, ids: &[i64]) -> Result<HashMap<i64, Job>> {
        let rows = select_jobs!(" where id = any($1)", ids)
            .fetch_all(&self.0)
            .await?;
        let jobs = rows.into_iter().map(Job::from);
        Ok(jobs.map(|job| (job.id, job)).collect())
    }

    pub(crate) async fn newest_named(&self, namespace: &str, name: &str) -> Result<Option<Job>> {
        let query = select_jobs!(
            " where namespace = $1 and name = $2 order by id desc limit 1",
            namespace,
            name,
        );
        Ok(query.fetch_optional(&self.0).await?.map(Job::from))
    }

    pub(crate) async fn newest_unfinished(
        &self,
        namespace: &str,
        name: &str,
    ) -> Result<Option<Job>> {
        let id = sqlx::query_scalar!(
            "select max(id) from sluice.jobs where namespace = $1 and name = $2 and finished_at is null",
            namespace,
            name,
        );
        match id.fetch_one(&self.0).await? {
            Some(id) => self.by_id(id).await,
            None => Ok(None),
        }
    }

    /// Only the filters in use are in the statement, so that each mix gets a plan of its own.
    pub(crate) async fn list(
        &self,
        filter: &JobFilter<'_>,
        after: i64,
        most: u16,
    ) -> Result<Vec<Job>> {
        let JobFilter {
            namespace,
            queue,
            states,
            min_finish,
            selector,
        } = filter;
        let mut query = QueryBuilder::new(select_jobs!());
        query.push(" where id > ").push_bind(after);
        if let Some(namespace) = namespace {
            query.push(" and namespace = ").push_bind(namespace);
        }
        if let Some(queue) = queue {
            query.push(" and queue = ").push_bind(queue);
        }
        if !states.is_empty() {
            query.push(" and state = any(").push_bind(states).push(")");
        }
        if let Some(time) = min_finish {
            query.push(" and (finished_at is null or finished_at >= ");
            query.push_bind(time).push(")");
        }
        if let Some(selector) = selector {
            selector::push_tests(&mut query, selector);
        }
        query.push(" order by id limit ").push_bind(i64::from(most));
        let rows = query.build_query_as::<JobRow>().fetch_all(&self.0).await?;
        Ok(rows.into_iter().map(Job::from).collect())
    }

    /// By job, and for each job the open ones first, and then the newest.
    pub(crate) async fn assignments(&self, jobs: &[i64], most: i64) -> Result<Vec<JobAssignment>> {
        let query = sqlx::query!(
            r#"select job_id as "job_id!", slot as "slot!", pod, node as "node!",
                      assigned_at as "assigned_at!", released_at
               from dashboard.assignments where job_id = any($1)
               order by job_id, released_at is not null, assigned_at desc, slot limit $2"#,
            jobs,
            most,
        );
        let rows = query.map(|row| JobAssignment {
            job_id: row.job_id,
            assignment: v1::Assignment {
                slot: row.slot.into(),
                pod: row.pod.unwrap_or_default(),
                node: row.node,
                assign_time: row.assigned_at.to_proto(),
                release_time: row.released_at.and_then(Timestamp::to_proto),
            },
        });
        Ok(rows.fetch_all(&self.0).await?)
    }

    /// When the job's latest pod of this name gave up its slot: `Some(None)` if it has not yet, and
    /// `None` if the job has placed no such pod.
    pub(crate) async fn pod_release(&self, job: i64, pod: &str) -> Result<Option<Option<Time>>> {
        let query = sqlx::query_scalar!(
            "select released_at from sluice.assignments
             where job_id = $1 and pod = $2 order by released_at desc nulls first limit 1",
            job,
            pod,
        );
        let found = query.fetch_optional(&self.0).await?;
        Ok(found.map(|released| released.map(Time::from)))
    }

    /// The transitions with these jobs and steps, in the same order.
    pub(super) async fn transitions(
        &self,
        jobs: &[i64],
        steps: &[i32],
    ) -> Result<Vec<v1::Transition>> {
        let query = sqlx::query_as!(
            TransitionRow,
            r#"select job_id as "job_id!", step as "step!", at as "at!", from_state, to_state as "to_state!",
                      reason, attempt as "attempt!",
                      (select reason_figures from sluice.transitions as stored
                       where (stored.job_id, stored.step) = (wanted.job_id, wanted.step)) as reason_figures
               from unnest($1::int8[], $2::int4[]) with ordinality as wanted(job_id, step, rank)
               join dashboard.transitions using (job_id, step) order by rank"#,
            jobs,
            steps,
        );
        Ok(query.map(Into::into).fetch_all(&self.0).await?)
    }

    /// A job's last transitions, oldest first.
    pub(crate) async fn history(&self, job: i64, most: i64) -> Result<Vec<v1::Transition>> {
        let query = sqlx::query_as!(
            TransitionRow,
            r#"select job_id as "job_id!", step as "step!", at as "at!", from_state, to_state as "to_state!",
                      reason, attempt as "attempt!",
                      (select reason_figures from sluice.transitions as stored
                       where (stored.job_id, stored.step) = (last.job_id, last.step)) as reason_figures
               from (select * from dashboard.transitions where job_id = $1 order by step desc limit $2) as last
               order by step"#,
            job,
            most,
        );
        Ok(query.map(Into::into).fetch_all(&self.0).await?)
    }
}

/// Postgres does not say which of a view's columns can be null, so all are optional here.
#[derive(FromRow)]
struct JobRow {
    id: Option<i64>,
    namespace: Option<String>,
    name: Option<String>,
    kind: Option<String>,
    queue: Option<String>,
    pool: Option<String>,
    priority: Option<i32>,
    state: Option<String>,
    reason_code: Option<String>,
    reason_message: Option<String>,
    reason_figures: Option<JsonValue>,
    pods: Option<i32>,
    attempt: Option<i32>,
    submitter: Option<String>,
    cluster: Option<String>,
    pools_tried: Option<Vec<String>>,
    labels: Option<JsonValue>,
    array_index: Option<i32>,
    exit_code: Option<i32>,
    backfilled: Option<bool>,
    from_api: Option<bool>,
    joint_id: Option<i64>,
    time_limit: Option<Interval>,
    waited: Option<Interval>,
    ran: Option<Interval>,
    submitted_at: Option<Timestamp>,
    estimated_start: Option<Timestamp>,
    start_by: Option<Timestamp>,
    start_promised: Option<bool>,
    expected_runtime: Option<Interval>,
    runtime_basis: Option<String>,
    started_at: Option<Timestamp>,
    finished_at: Option<Timestamp>,
}

impl From<JobRow> for Job {
    fn from(row: JobRow) -> Self {
        let state = row.state.as_deref().and_then(State::parse);
        let submit_status = state.map(|state| v1::SubmitStatus::from(state.submit_status()));
        let labels = row
            .labels
            .and_then(|json| serde_json::from_value(json).ok());
        Self {
            id: row.id.unwrap_or_default(),
            namespace: row.namespace.unwrap_or_default(),
            name: row.name.unwrap_or_default(),
            kind: row.kind.unwrap_or_default(),
            queue: row.queue.unwrap_or_default(),
            pool: row.pool.unwrap_or_default(),
            priority: row.priority.unwrap_or_default(),
            state: state.map(v1::JobState::from).unwrap_or_default().into(),
            submit_status: submit_status.unwrap_or_default().into(),
            reason: (row.reason_code.zip(row.reason_message))
                .map(|(code, message)| public_reason(code, message, row.reason_figures)),
            pods: row.pods.unwrap_or_default(),
            attempt: row.attempt.unwrap_or_default(),
            submit_time: row.submitted_at.and_then(Timestamp::to_proto),
            estimated_start_time: row.estimated_start.and_then(Timestamp::to_proto),
            start_by_time: row.start_by.and_then(Timestamp::to_proto),
            start_promised: row.start_promised.unwrap_or_default(),
            expected_runtime: row.expected_runtime.and_then(Interval::to_proto),
            runtime_basis: row.runtime_basis.unwrap_or_default(),
            start_time: row.started_at.and_then(Timestamp::to_proto),
            finish_time: row.finished_at.and_then(Timestamp::to_proto),
            submitter: row.submitter.unwrap_or_default(),
            cluster: row.cluster.unwrap_or_default(),
            pools_tried: row.pools_tried.unwrap_or_default(),
            labels: labels.unwrap_or_default(),
            array_index: row.array_index,
            exit_code: row.exit_code,
            backfilled: row.backfilled.unwrap_or_default(),
            from_api: row.from_api.unwrap_or_default(),
            joint_id: row.joint_id.unwrap_or_default(),
            time_limit: row.time_limit.and_then(Interval::to_proto),
            waited: row.waited.and_then(Interval::to_proto),
            ran: row.ran.and_then(Interval::to_proto),
            ..Self::default()
        }
    }
}

struct TransitionRow {
    job_id: i64,
    step: i32,
    at: Timestamp,
    from_state: Option<String>,
    to_state: String,
    /// "Code: message".
    reason: Option<String>,
    reason_figures: Option<JsonValue>,
    attempt: i32,
}

impl From<TransitionRow> for v1::Transition {
    fn from(row: TransitionRow) -> Self {
        Self {
            job_id: row.job_id,
            step: row.step,
            time: row.at.to_proto(),
            from_state: public_state(&row.from_state.unwrap_or_default()).into(),
            to_state: public_state(&row.to_state).into(),
            reason: row.reason.map(|text| {
                let (code, message) = text.split_once(": ").unwrap_or((&text, ""));
                public_reason(code.into(), message.into(), row.reason_figures)
            }),
            attempt: row.attempt,
        }
    }
}

/// Unspecified for a word that this version does not know.
pub(super) fn public_state(word: &str) -> v1::JobState {
    State::parse(word).map(Into::into).unwrap_or_default()
}
