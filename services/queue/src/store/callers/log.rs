//! The log of transitions, which watches read in the order of their transactions' ids.

use sluice_model::{LabelSelector, Time};
use sluice_proto::v1::JobEvent;
use sqlx::{FromRow, PgPool, QueryBuilder};

use super::{Jobs, Result, selector};
use crate::store::types::Timestamp;

/// What the log is sorted by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, FromRow)]
pub(crate) struct LogKey {
    pub(crate) position: i64,
    pub(crate) job_id: i64,
    pub(crate) step: i32,
}

impl LogKey {
    pub(crate) fn start_of(position: i64) -> Self {
        Self {
            position,
            ..Self::default()
        }
    }
}

/// How far the log may be read at one moment. Its times are by the database's clock.
#[derive(Clone, Copy, Default)]
pub(crate) struct Watermark {
    pub(crate) now: Time,
    /// Every transition at a lower position that will ever commit has done so.
    pub(crate) horizon: i64,
    /// Just past the last transition below the horizon. Cursors stop here, because a crash of
    /// Postgres may hand out again the positions that nothing has committed.
    pub(crate) end: i64,
    /// The time of the first transition beyond `end`, or else `now`.
    pub(crate) since: Time,
}

/// Which jobs a watch is about. Each absent part lets all through.
pub(crate) struct WatchScope {
    pub(crate) namespace: Option<String>,
    pub(crate) job_id: Option<i64>,
    pub(crate) queue: Option<String>,
    pub(crate) selector: Option<LabelSelector>,
}

#[derive(FromRow)]
pub(crate) struct ScannedStep {
    #[sqlx(flatten)]
    pub(crate) key: LogKey,
    pub(crate) at: Timestamp,
    /// About how large its event is. Absent if its job is out of scope.
    pub(crate) bytes: Option<i64>,
}

pub(crate) struct Log(pub(super) PgPool);

impl Log {
    pub(crate) async fn watermark(&self) -> Result<Watermark> {
        let query = sqlx::query_as!(
            Watermark,
            r#"select horizon as "horizon!", "end" as "end!", now() as "now!",
                      least(now(), (select at from sluice.transitions where position >= horizon
                                    order by position limit 1)) as "since!"
               from sluice.log_horizon() as horizon, lateral (
                   select coalesce(max(position) + 1, 0) as "end"
                   from sluice.transitions where position < horizon) as last"#,
        );
        Ok(query.fetch_one(&self.0).await?)
    }

    /// Up to `most` transitions from `from` on, below the position `end`, whether in scope or not.
    /// The scope is tested in a subquery, so that no plan can cost more than the rows scanned.
    pub(crate) async fn scan(
        &self,
        scope: &WatchScope,
        from: LogKey,
        end: i64,
        most: usize,
    ) -> Result<Vec<ScannedStep>> {
        let mut query = QueryBuilder::new(
            "select position, job_id, step, at, (
                 select 1024::bigint + octet_length(labels::text)
                        + octet_length(concat(reason, reason_message, submitter,
                                              transitions.reason_figures, jobs.reason_figures))
                 from sluice.jobs where id = job_id",
        );
        if let Some(namespace) = &scope.namespace {
            query.push(" and namespace = ").push_bind(namespace);
        }
        if let Some(queue) = &scope.queue {
            query.push(" and queue = ").push_bind(queue);
        }
        if let Some(selector) = &scope.selector {
            selector::push_tests(&mut query, selector);
        }
        query.push(") as bytes from sluice.transitions where (position, job_id, step) >= (");
        (query.separated(", ").push_bind(from.position))
            .push_bind(from.job_id)
            .push_bind(from.step);
        query.push(") and position < ").push_bind(end);
        // Adding 0 keeps the plan from walking the whole log in order to find one job.
        if let Some(id) = scope.job_id {
            query.push(" and job_id = ").push_bind(id);
            query.push(" order by position + 0, step");
        } else {
            query.push(" order by position, job_id, step");
        }
        query.push(format_args!(" limit {most}"));
        Ok(query.build_query_as().fetch_all(&self.0).await?)
    }

    /// These transitions in the same order, each with its job as it is now. Pruned ones are left out.
    pub(crate) async fn events(&self, keys: &[LogKey]) -> Result<Vec<JobEvent>> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let (ids, steps): (Vec<_>, Vec<_>) = keys.iter().map(|it| (it.job_id, it.step)).unzip();
        let jobs = Jobs(self.0.clone());
        let transitions = jobs.transitions(&ids, &steps).await?;
        let jobs = jobs.by_ids(&ids).await?;
        let events = transitions.into_iter().filter_map(|transition| {
            Some(JobEvent {
                job: Some(jobs.get(&transition.job_id)?.clone()),
                transition: Some(transition),
            })
        });
        Ok(events.collect())
    }
}
