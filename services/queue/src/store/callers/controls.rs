//! Writes what callers ask of jobs. A shelved job is cancelled here and now. Anything else becomes
//! a row of `sluice.overrides`, which the job's leader applies.

use std::time::Duration;

use prost::Message;
use sluice_model::{LabelSelector, Reason, ReasonCode};
use sluice_proto::internal;
use sqlx::{PgConnection, PgPool, QueryBuilder};

use super::{QueryError, Result, audit::AuditRecord, selector};
use crate::store::{shelves::cancel_shelved, types::Interval};

/// How many jobs one transaction cancels.
const MOST_AT_ONCE: i64 = 2000;

/// What a job's row of `sluice.overrides` asks for. Each value is safe to apply twice.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct OverridesRow {
    pub(crate) held: Option<bool>,
    pub(crate) priority: Option<i32>,
    pub(crate) time_limit: Option<Duration>,
    pub(crate) requeue_attempt: Option<i32>,
    pub(crate) cancelled: bool,
}

/// A job whose overrides no other call can change meanwhile.
#[derive(Default)]
pub(crate) struct LockedJob {
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) kind: String,
    pub(crate) state: String,
    pub(crate) attempt: i32,
    pub(crate) priority: i32,
    pub(crate) time_limit: Option<Duration>,
    pub(crate) on_slurm: bool,
    pub(crate) is_submitted: bool,
    pub(crate) submitter: String,
    /// Whether it has `sluice.dev/hold`.
    pub(crate) is_held_by_key: bool,
    /// Who last held it through the API.
    pub(crate) holder: Option<String>,
    pub(crate) overrides: OverridesRow,
}

/// A job's new overrides, and the words for the audit record.
pub(crate) struct Change {
    pub(crate) overrides: OverridesRow,
    pub(crate) action: &'static str,
    pub(crate) detail: String,
}

/// The unfinished jobs of one namespace that match a selector.
pub(crate) struct Selection<'a> {
    pub(crate) namespace: &'a str,
    pub(crate) selector: &'a LabelSelector,
    /// The selector as it was typed, for the audit record.
    pub(crate) text: &'a str,
    /// A job that did not come through the API must be in one of these.
    pub(crate) clusters: &'a [String],
}

pub(crate) struct Controls(pub(super) PgPool);

impl Controls {
    /// Locks the job's overrides, and writes what `decide` makes of them. Returns whether it wrote
    /// anything, or `None` if there is no such job.
    pub(crate) async fn change<E: From<QueryError>>(
        &self,
        job: i64,
        actor: &str,
        decide: impl FnOnce(&LockedJob) -> Result<Option<Change>, E>,
    ) -> Result<Option<bool>, E> {
        let mut db = self.0.begin().await.map_err(QueryError::from)?;
        let Some(locked) = lock(&mut db, job).await? else {
            return Ok(None);
        };
        let Some(change) = decide(&locked)? else {
            db.rollback().await.map_err(QueryError::from)?;
            return Ok(Some(false));
        };
        put(&mut db, job, change.overrides, actor).await?;
        let record = AuditRecord {
            actor,
            action: change.action,
            job: Some((job, &locked.namespace)),
            target: &locked.name,
            detail: &change.detail,
        };
        record.commit(db).await.map_err(QueryError::from)?;
        Ok(Some(true))
    }

    /// Cancels the job if it is shelved, and returns whether it was.
    pub(crate) async fn cancel_shelved(
        &self,
        job: i64,
        namespace: &str,
        name: &str,
        actor: &str,
    ) -> Result<bool> {
        let mut db = self.0.begin().await?;
        if cancel_shelved(&mut db, &[job], &cancelled_by(actor))
            .await?
            .is_empty()
        {
            db.rollback().await?;
            return Ok(false);
        }
        let record = AuditRecord {
            actor,
            action: "cancel",
            job: Some((job, namespace)),
            target: name,
            detail: "",
        };
        record.commit(db).await?;
        Ok(true)
    }

    /// Returns how many jobs it cancelled, or with `is_dry` would have, and those among them that
    /// are left to their leaders.
    pub(crate) async fn cancel_all(
        &self,
        selection: &Selection<'_>,
        actor: &str,
        is_dry: bool,
    ) -> Result<(i64, Vec<i64>)> {
        // The newest go first, so that cancelling one does not let the next of them start.
        let (mut before, mut count, mut left_to_leaders) = (i64::MAX, 0, Vec::new());
        loop {
            let mut db = self.0.begin().await?;
            let chosen = matching(&mut db, selection, before).await?;
            let Some(&oldest) = chosen.last() else {
                return Ok((count, left_to_leaders));
            };
            before = oldest;
            count += chosen.len() as i64;
            if !is_dry {
                left_to_leaders.extend(cancel(&mut db, &chosen, actor).await?);
                let record = AuditRecord {
                    actor,
                    action: "cancel",
                    job: None,
                    target: selection.text,
                    detail: &format!(
                        "{} jobs in the namespace {}",
                        chosen.len(),
                        selection.namespace
                    ),
                };
                record.commit(db).await?;
            }
        }
    }

    /// Whether a leader has yet to commit the effect of a control of any of these jobs.
    pub(crate) async fn any_unapplied(&self, jobs: &[i64]) -> Result<bool> {
        let query = sqlx::query_scalar!(
            "select bool_or(applied < version) from sluice.overrides where job_id = any($1)",
            jobs,
        );
        Ok(query.fetch_one(&self.0).await?.unwrap_or(false))
    }
}

fn cancelled_by(actor: &str) -> Reason {
    Reason::new(ReasonCode::Cancelled, format!("by {actor}"))
}

/// Makes controls of one job take turns, without locking the row that its leader writes.
async fn lock(db: &mut PgConnection, job: i64) -> Result<Option<LockedJob>> {
    let lock = sqlx::query!(
        "insert into sluice.overrides (job_id, actor, version)
         select id, '', 0 from sluice.jobs where id = $1
         on conflict (job_id) do update set version = overrides.version",
        job,
    );
    lock.execute(&mut *db).await?;
    let query = sqlx::query!(
        r#"select namespace, name, kind, state::text as "state!", attempt, submitter, spec, held,
                  requeue_attempt, cancelled, submission is not null as "is_submitted!",
                  jobs.priority, overrides.priority as new_priority,
                  jobs.time_limit, overrides.time_limit as new_time_limit,
                  exists (select from sluice.pools where name = jobs.pool and backend = 'slurm') as "on_slurm!",
                  (select actor from sluice.controls where job_id = $1 and action = 'hold'
                   order by id desc limit 1) as holder
           from sluice.jobs join sluice.overrides on job_id = id where id = $1"#,
        job,
    );
    Ok(query.fetch_optional(db).await?.map(|row| LockedJob {
        namespace: row.namespace,
        name: row.name,
        kind: row.kind,
        state: row.state,
        attempt: row.attempt,
        priority: row.priority,
        time_limit: row.time_limit.map(Into::into),
        on_slurm: row.on_slurm,
        is_submitted: row.is_submitted,
        submitter: row.submitter,
        is_held_by_key: internal::JobSpec::decode(&*row.spec).is_ok_and(|spec| spec.hold),
        holder: row.holder,
        overrides: OverridesRow {
            held: row.held,
            priority: row.new_priority,
            time_limit: row.new_time_limit.map(Into::into),
            requeue_attempt: row.requeue_attempt,
            cancelled: row.cancelled,
        },
    }))
}

async fn put(db: &mut PgConnection, job: i64, overrides: OverridesRow, actor: &str) -> Result<()> {
    let OverridesRow {
        held,
        priority,
        time_limit,
        requeue_attempt,
        cancelled,
    } = overrides;
    let update = sqlx::query!(
        "update sluice.overrides
         set held = $2, priority = $3, time_limit = $4, requeue_attempt = $5, cancelled = $6,
             actor = $7, version = version + 1
         where job_id = $1",
        job,
        held,
        priority,
        time_limit.map(Interval::from),
        requeue_attempt,
        cancelled,
        actor,
    );
    update.execute(db).await?;
    Ok(())
}

/// The newest with ids below `before` that nobody has cancelled yet.
async fn matching(
    db: &mut PgConnection,
    selection: &Selection<'_>,
    before: i64,
) -> Result<Vec<i64>> {
    let mut query = QueryBuilder::new(
        "select id from sluice.jobs where finished_at is null
         and not exists (select from sluice.overrides where job_id = id and cancelled)",
    );
    query
        .push(" and namespace = ")
        .push_bind(selection.namespace);
    query.push(" and id < ").push_bind(before);
    query.push(" and (submission is not null or cluster = any(");
    query.push_bind(selection.clusters).push("))");
    selector::push_tests(&mut query, selection.selector);
    query
        .push(" order by id desc limit ")
        .push_bind(MOST_AT_ONCE);
    Ok(query.build_query_scalar().fetch_all(db).await?)
}

/// Returns the jobs that are left to their leaders.
async fn cancel(db: &mut PgConnection, jobs: &[i64], actor: &str) -> Result<Vec<i64>> {
    cancel_shelved(db, jobs, &cancelled_by(actor)).await?;
    let ask = sqlx::query_scalar!(
        "insert into sluice.overrides (job_id, actor, cancelled)
         select id, $2, true from sluice.jobs where id = any($1) and finished_at is null order by id
         on conflict (job_id) do update set cancelled = true, actor = $2, version = overrides.version + 1
         returning job_id",
        jobs,
        actor,
    );
    Ok(ask.fetch_all(db).await?)
}
