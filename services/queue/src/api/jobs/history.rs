//! Reads jobs' transitions.

use sluice_proto::v1::{Reason, Transition};
use sqlx::{FromRow, PgPool};
use tonic::Status;

use super::{state, status, timestamp};

/// The transitions with these jobs and steps, in the same order.
pub(in crate::api) async fn steps(
    db: &PgPool,
    steps: &[(i64, i32)],
) -> Result<Vec<Transition>, Status> {
    let (jobs, steps): (Vec<_>, Vec<_>) = steps.iter().copied().unzip();
    let query = sqlx::query_as(
        "select job_id, step, date_part('epoch', at) as at, from_state, to_state, reason, attempt
         from unnest($1, $2) with ordinality as wanted(job_id, step, place)
         join dashboard.transitions using (job_id, step) order by place",
    );
    read(query.bind(jobs).bind(steps).fetch_all(db).await)
}

/// A job's last transitions, oldest first.
pub(in crate::api) async fn latest(
    db: &PgPool,
    job: i64,
    most: i64,
) -> Result<Vec<Transition>, Status> {
    let query = sqlx::query_as(
        "select job_id, step, date_part('epoch', at) as at, from_state, to_state, reason, attempt
         from (select * from dashboard.transitions where job_id = $1 order by step desc limit $2)
             as last
         order by step",
    );
    read(query.bind(job).bind(most).fetch_all(db).await)
}

fn read(rows: sqlx::Result<Vec<Row>>) -> Result<Vec<Transition>, Status> {
    Ok(rows.map_err(status)?.into_iter().map(Into::into).collect())
}

#[derive(FromRow)]
struct Row {
    job_id: i64,
    step: i32,
    at: f64,
    from_state: Option<String>,
    to_state: String,
    /// "Code: message".
    reason: Option<String>,
    attempt: i32,
}

impl From<Row> for Transition {
    fn from(row: Row) -> Self {
        Self {
            job_id: row.job_id,
            step: row.step,
            time: timestamp(row.at),
            from_state: state(&row.from_state.unwrap_or_default()).into(),
            to_state: state(&row.to_state).into(),
            reason: row.reason.map(|text| {
                let (code, message) = text.split_once(": ").unwrap_or((&text, ""));
                Reason {
                    figures: Vec::new(),
                    code: code.into(),
                    message: message.into(),
                }
            }),
            attempt: row.attempt,
        }
    }
}
