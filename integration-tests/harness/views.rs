//! The `dashboard` views, for one namespace. Times are seconds since the epoch.

use sqlx::FromRow;

use super::{ReasonCode, Scope, State};

#[derive(Clone, Debug, PartialEq, FromRow)]
pub(crate) struct JobRow {
    pub(crate) id: i64,
    pub(crate) name: String,
    pub(crate) kind: String,
    pub(crate) queue: String,
    pub(crate) pool: String,
    pub(crate) priority: i32,
    pub(crate) state: String,
    pub(crate) submit_status: String,
    pub(crate) reason: Option<String>,
    pub(crate) reason_code: Option<String>,
    pub(crate) pods: i32,
    pub(crate) attempt: i32,
    pub(crate) submitted_at: f64,
    pub(crate) estimated_start: Option<f64>,
    pub(crate) started_at: Option<f64>,
    pub(crate) finished_at: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, FromRow)]
pub(crate) struct Transition {
    pub(crate) at: f64,
    pub(crate) from_state: Option<String>,
    pub(crate) to_state: String,
    pub(crate) submit_status: String,
    pub(crate) reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, FromRow)]
pub(crate) struct Assignment {
    pub(crate) slot: i32,
    pub(crate) pod: Option<String>,
    pub(crate) node: String,
    pub(crate) assigned_at: f64,
    pub(crate) released_at: Option<f64>,
}

impl Scope {
    /// Every job of the namespace, oldest first.
    pub(crate) async fn rows(&self) -> Vec<JobRow> {
        let query = sqlx::query_as(
            "SELECT id, name, kind, queue, coalesce(pool, '') AS pool, priority, state, submit_status, reason,
                    reason_code, pods, attempt,
                    date_part('epoch', submitted_at) AS submitted_at,
                    date_part('epoch', estimated_start) AS estimated_start,
                    date_part('epoch', started_at) AS started_at,
                    date_part('epoch', finished_at) AS finished_at
             FROM dashboard.jobs WHERE namespace = $1 ORDER BY id",
        );
        query
            .bind(&self.namespace)
            .fetch_all(&self.database)
            .await
            .unwrap()
    }

    /// The latest job of that name.
    pub(crate) async fn row(&self, name: &str) -> Option<JobRow> {
        self.rows().await.into_iter().rfind(|row| row.name == name)
    }

    pub(crate) async fn transitions(&self, job: &JobRow) -> Vec<Transition> {
        let query = sqlx::query_as(
            "SELECT date_part('epoch', at) AS at, from_state, to_state, submit_status, reason
             FROM dashboard.transitions WHERE job_id = $1 ORDER BY step",
        );
        query.bind(job.id).fetch_all(&self.database).await.unwrap()
    }

    /// Released ones too.
    pub(crate) async fn assignments(&self, job: &JobRow) -> Vec<Assignment> {
        let query = sqlx::query_as(
            "SELECT slot, pod, node, date_part('epoch', assigned_at) AS assigned_at,
                    date_part('epoch', released_at) AS released_at
             FROM dashboard.assignments WHERE job_id = $1 ORDER BY assigned_at, slot",
        );
        query.bind(job.id).fetch_all(&self.database).await.unwrap()
    }

    /// Waits until the namespace's jobs hold exactly `count` slots.
    pub(crate) async fn until_slots(&self, count: i64) {
        self.eventually(&format!("{count} slots to be held"), async || {
            let query = sqlx::query_scalar(
                "SELECT count(*) FROM dashboard.assignments JOIN dashboard.jobs ON id = job_id
                 WHERE namespace = $1 AND released_at IS NULL",
            );
            query
                .bind(&self.namespace)
                .fetch_one(&self.database)
                .await
                .ok()
                == Some(count)
        })
        .await;
    }

    /// Cuts a running job's time limit to a second, which no user can do. So a test can give a job
    /// ample time for the steps that come first, and need not wait it out.
    pub(crate) async fn use_up_time_limit(&self, name: &str) {
        let cut = sqlx::query(
            "INSERT INTO sluice.overrides (job_id, time_limit, actor) VALUES ($1, '1 second', 'test')",
        );
        let id = self.row(name).await.unwrap().id;
        cut.bind(id).execute(&self.database).await.unwrap();
    }

    pub(crate) async fn until_state(&self, name: &str, state: State) -> JobRow {
        self.eventually(&format!("the job {name} to be {state}"), async || {
            self.row(name)
                .await
                .filter(|row| row.state == state.as_str())
        })
        .await
    }

    /// Waits until one of the `count` brief jobs with the prefix is starting or running. On a busy
    /// machine they may all succeed between two looks, which ends the wait too.
    pub(crate) async fn until_in_flight(&self, prefix: &str, count: usize) {
        let sql = "SELECT bool_or(state IN ('assumed', 'running')) OR count(*) FILTER (WHERE state = 'succeeded') = $3
               FROM dashboard.jobs WHERE namespace = $1 AND starts_with(name, $2)";
        self.eventually(&format!("a job {prefix}* to be in flight"), async || {
            let query = sqlx::query_scalar(sql)
                .bind(&self.namespace)
                .bind(prefix)
                .bind(count as i64);
            matches!(query.fetch_one(&self.database).await, Ok(Some(true)))
        })
        .await;
    }

    pub(crate) async fn until_reason(&self, name: &str, code: ReasonCode) -> JobRow {
        self.eventually(
            &format!("the job {name} to have the reason {code}"),
            async || {
                let row = self.row(name).await;
                row.filter(|row| row.reason_code.as_deref() == Some(code.as_str()))
            },
        )
        .await
    }
}
