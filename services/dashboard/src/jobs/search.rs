//! Finds one page of jobs, with no index but those that the queue keeps for itself.

use sqlx::{Postgres, QueryBuilder};

use crate::database::{JobState, Snapshot};

const PAGE: usize = 50;
/// How many ids are tried in order. Beyond them matches are rare, and a scan in any order is quicker.
const NEARBY: i64 = 20_000;

/// A state, or the states that the overview counts together.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum StateFilter {
    Waiting,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

impl StateFilter {
    pub(super) const ALL: [Self; 5] = [
        Self::Waiting,
        Self::Running,
        Self::Succeeded,
        Self::Failed,
        Self::Cancelled,
    ];

    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }

    pub(super) fn parse(word: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|state| state.as_str() == word)
    }

    /// `state` is converted to text for each row that is asked for it, so cheaper tests go first.
    fn condition(self) -> &'static str {
        match self {
            Self::Waiting => "finished_at is null and state in ('new', 'pending', 'dispatched')",
            Self::Running => "state in ('assumed', 'running')",
            Self::Succeeded => "finished_at is not null and submit_status = 'statusSubmit'",
            Self::Failed => "submit_status = 'statusError'",
            Self::Cancelled => "submit_status = 'statusCancel'",
        }
    }
}

pub(super) struct Search<'a> {
    pub(super) text: Option<&'a str>,
    pub(super) state: Option<StateFilter>,
    pub(super) namespace: Option<&'a str>,
    pub(super) queue: Option<&'a str>,
    pub(super) pool: Option<&'a str>,
    pub(super) before: Option<i64>,
    pub(super) after: Option<i64>,
}

pub(super) struct Row {
    pub(super) id: i64,
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) queue: String,
    pub(super) state: JobState,
    pub(super) reason: Option<String>,
    pub(super) pods: i32,
    pub(super) submitted_at: f64,
    pub(super) estimated_start: Option<f64>,
    pub(super) started_at: Option<f64>,
    pub(super) ran: f64,
}

/// A page, and the bounds of those beside it.
pub(super) struct Found {
    pub(super) rows: Vec<Row>,
    pub(super) newer_than: Option<i64>,
    pub(super) older_than: Option<i64>,
}

impl Search<'_> {
    pub(super) async fn run(&self, at: &mut Snapshot) -> sqlx::Result<Found> {
        let mut ids = self.ids(at).await?;
        let has_more = ids.len() > PAGE;
        ids.truncate(PAGE);
        let query = sqlx::query_as!(
            Row,
            r#"select id as "id!", namespace as "namespace!", name as "name!", queue as "queue!",
                      state as "state!: JobState", left(reason, 400) as reason, pods as "pods!",
                      date_part('epoch', submitted_at) as "submitted_at!",
                      date_part('epoch', estimated_start) as estimated_start,
                      date_part('epoch', started_at) as started_at,
                      date_part('epoch', ran) as "ran!"
               from dashboard.jobs where id = any($1) order by id desc"#,
            &ids,
        );
        let rows = query.fetch_all(&mut *at.db).await?;
        let (has_newer, has_older) = match self.after {
            Some(_) => (has_more, true),
            None => (self.before.is_some(), has_more),
        };
        let (first, last) = (rows.first().map(|it| it.id), rows.last().map(|it| it.id));
        let top = first.or(self.before.map(|id| id.saturating_sub(1)));
        let bottom = last.or(self.after.map(|id| id.saturating_add(1)));
        Ok(Found {
            rows,
            newer_than: top.filter(|_| has_newer),
            older_than: bottom.filter(|_| has_older),
        })
    }

    /// A page's worth and one more, from the bound outwards.
    async fn ids(&self, at: &mut Snapshot) -> sqlx::Result<Vec<i64>> {
        let newest = sqlx::query_scalar!("select max(id) from dashboard.jobs");
        let newest = newest.fetch_one(&mut *at.db).await?.unwrap_or(0);
        let low = self.after.unwrap_or(0);
        let high = self.before.unwrap_or(i64::MAX).min(newest + 1);
        let (near, direction) = match self.after {
            Some(_) => ((low, high.min(low.saturating_add(NEARBY))), "asc"),
            None => ((low.max(high.saturating_sub(NEARBY)), high), "desc"),
        };
        let queues = self.queues(at).await?;
        let mut ids = Vec::new();
        // Adding zero keeps the planner from walking the primary key.
        for (id, (low, high)) in [("id", near), ("id + 0", (low, high))] {
            let mut query = self.matches(&queues);
            query.push(format_args!(" and {id} > ")).push_bind(low);
            query.push(format_args!(" and {id} < ")).push_bind(high);
            query.push(format_args!(
                " order by {id} {direction} limit {}",
                PAGE + 1
            ));
            ids = query.build_query_scalar().fetch_all(&mut *at.db).await?;
            if ids.len() > PAGE {
                break;
            }
        }
        Ok(ids)
    }

    /// As in the overview's counts, a queue includes those below it.
    async fn queues(&self, at: &mut Snapshot) -> sqlx::Result<Vec<String>> {
        let Some(queue) = self.queue else {
            return Ok(Vec::new());
        };
        let query = sqlx::query_scalar!(
            r#"with recursive below(name) as (
                   select $1::text union
                   select child.name from dashboard.queues as child join below on child.parent = below.name
               ) select name as "name!" from below"#,
            queue,
        );
        query.fetch_all(&mut *at.db).await
    }

    /// Built at run time, so that each mix of filters gets a plan of its own. Every value is bound.
    fn matches(&self, queues: &[String]) -> QueryBuilder<Postgres> {
        let mut query = QueryBuilder::new(match self.state {
            Some(StateFilter::Running) => "select id from dashboard.active_jobs where ",
            _ => "select id from dashboard.jobs where ",
        });
        query.push(self.state.map_or("true", StateFilter::condition));
        for (column, value) in [("namespace", self.namespace), ("pool", self.pool)] {
            if let Some(value) = value {
                query
                    .push(format_args!(" and {column} = "))
                    .push_bind(value);
            }
        }
        if self.queue.is_some() {
            query.push(" and queue = any(").push_bind(queues).push(")");
        }
        if let Some(text) = self.text {
            query.push(r#" and (strpos(lower(name collate "C"), "#);
            query
                .push_bind(text.to_ascii_lowercase())
                .push(") > 0 or id = ");
            query.push_bind(text.parse::<i64>().ok()).push(")");
        }
        query
    }
}
