//! The log of transitions: how far it may be read, and pages of it.

use std::{convert::Infallible, time::Duration};

use sluice_model::LabelSelector;
use sluice_proto::v1::JobEvent;
use sqlx::{FromRow, PgPool, QueryBuilder};
use tokio::sync::{Notify, Semaphore, watch};
use tonic::Status;

use super::cursor::{Cursor, Place};
use crate::api::{
    jobs::{self, history, status},
    selector,
};

const POLL: Duration = Duration::from_millis(50);
pub(super) const RETRY: Duration = Duration::from_secs(1);
/// The poller takes one more.
const CONNECTIONS: usize = 2;
/// How many transitions one read looks at, whether or not they pass the filter.
const SCANNED: usize = 1000;
const PAGE_BYTES: i64 = 1 << 20;

/// The state of the log at one moment. Times are milliseconds since the Unix epoch.
#[derive(Clone, Copy, Default, FromRow)]
pub(super) struct Mark {
    pub(super) now: i64,
    pub(super) horizon: i64,
    /// Just past the last transition below the horizon. Cursors stop here, because a crash of
    /// Postgres may hand out again the positions that nothing has committed.
    pub(super) end: i64,
    /// The time of the first transition beyond `end`, or else `now`.
    since: i64,
}

impl Mark {
    /// Is owed all that commits after this mark, and the little that the horizon still hides.
    pub(super) fn cursor(self) -> Cursor {
        Cursor {
            next: Place::start_of(self.end),
            since: self.now,
        }
    }
}

/// Which jobs a watch is about. Each absent part lets all through.
pub(super) struct Scope {
    pub(super) namespace: Option<String>,
    pub(super) job_id: Option<i64>,
    pub(super) queue: Option<String>,
    pub(super) selector: Option<LabelSelector>,
}

#[derive(FromRow)]
struct Entry {
    #[sqlx(flatten)]
    place: Place,
    at: i64,
    /// About how large its event is. Absent if its job is out of scope.
    bytes: Option<i64>,
}

pub(super) struct Log {
    db: PgPool,
    connections: Semaphore,
    /// Always the latest, but receivers are woken only when its `end` moves.
    marks: watch::Sender<Mark>,
    subscribed: Notify,
}

impl Log {
    pub(super) fn new(db: PgPool) -> Self {
        Self {
            db,
            connections: Semaphore::new(CONNECTIONS),
            marks: watch::Sender::default(),
            subscribed: Notify::new(),
        }
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<Mark> {
        let marks = self.marks.subscribe();
        self.subscribed.notify_one();
        marks
    }

    pub(super) async fn poll_for_ever(&self) -> Infallible {
        loop {
            while self.marks.receiver_count() == 0 {
                self.subscribed.notified().await;
            }
            let is_reachable = self.mark().await.is_ok();
            tokio::time::sleep(if is_reachable { POLL } else { RETRY }).await;
        }
    }

    pub(super) async fn mark(&self) -> Result<Mark, Status> {
        let query = sqlx::query_as(
            r#"select horizon, "end", (date_part('epoch', now()) * 1000)::bigint as now,
                      (date_part('epoch', least(now(), (
                          select at from sluice.transitions where position >= horizon
                          order by position limit 1))) * 1000)::bigint as since
               from sluice.log_horizon() as horizon, lateral (
                   select coalesce(max(position) + 1, 0) as "end"
                   from sluice.transitions where position < horizon) as last"#,
        );
        let mark: Mark = query.fetch_one(&self.db).await.map_err(status)?;
        (self.marks).send_if_modified(|old| std::mem::replace(old, mark).end != mark.end);
        Ok(mark)
    }

    /// Reads at most one page towards the end of `mark`, and says where to go on from.
    pub(super) async fn read(
        &self,
        scope: &Scope,
        mut cursor: Cursor,
        mark: Mark,
    ) -> Result<(Vec<JobEvent>, Cursor), Status> {
        let end = Place::start_of(mark.end);
        if cursor.next >= end {
            cursor.advance(end, mark.since);
            return Ok((Vec::new(), cursor));
        }
        let _connection = self.connections.acquire().await;
        let entries = self.scan(scope, cursor.next, mark.end).await?;
        let (page, rest) = entries.split_at(page_length(&entries));
        match rest.first() {
            Some(next) => cursor.advance(next.place, next.at.min(mark.since)),
            None => cursor.advance(end, mark.since),
        }
        let wanted = page.iter().filter(|entry| entry.bytes.is_some());
        let steps: Vec<_> = wanted.map(|it| (it.place.job_id, it.place.step)).collect();
        Ok((self.events(&steps).await?, cursor))
    }

    /// The scope is tested in a subquery, so that no plan can cost more than the rows scanned.
    async fn scan(&self, scope: &Scope, from: Place, end: i64) -> Result<Vec<Entry>, Status> {
        let mut query = QueryBuilder::new(
            "select position, job_id, step, (date_part('epoch', at) * 1000)::bigint as at, (
                 select 1024::bigint + octet_length(labels::text)
                        + octet_length(concat(reason, reason_message, submitter))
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
        query.push(format_args!(" limit {}", SCANNED + 1));
        let entries = query.build_query_as().fetch_all(&self.db).await;
        entries.map_err(status)
    }

    async fn events(&self, steps: &[(i64, i32)]) -> Result<Vec<JobEvent>, Status> {
        if steps.is_empty() {
            return Ok(Vec::new());
        }
        let transitions = history::steps(&self.db, steps).await?;
        let jobs = jobs::by_ids(&self.db, steps.iter().map(|step| step.0).collect()).await?;
        let events = transitions.into_iter().filter_map(|transition| {
            Some(JobEvent {
                job: Some(jobs.get(&transition.job_id)?.clone()),
                transition: Some(transition),
            })
        });
        Ok(events.collect())
    }
}

/// At least one, so that a watch always gets on.
fn page_length(entries: &[Entry]) -> usize {
    let mut bytes = 0;
    let fitting = entries.iter().take(SCANNED).take_while(|entry| {
        let is_first = bytes == 0;
        bytes += entry.bytes.unwrap_or(0);
        is_first || bytes <= PAGE_BYTES
    });
    fitting.count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn length(sizes: &[Option<i64>]) -> usize {
        let entry = |&bytes| Entry {
            place: Place::default(),
            at: 0,
            bytes,
        };
        page_length(&sizes.iter().map(entry).collect::<Vec<_>>())
    }

    #[test]
    fn a_page_is_bounded_by_rows_and_by_bytes_but_is_never_stuck() {
        let half = Some(PAGE_BYTES / 2);
        assert_eq!(length(&[None; SCANNED + 1]), SCANNED);
        assert_eq!(length(&[half, None, half, half]), 3);
        assert_eq!(length(&[None, Some(PAGE_BYTES + 1), half]), 2);
    }
}
