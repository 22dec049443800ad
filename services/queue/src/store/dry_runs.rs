//! Dry runs, on their way through `sluice.questions` between the replica that was asked and the one that leads.

use std::time::{Duration, Instant};

use prost::Message;
use sluice_model::{ClusterName, Report};
use sluice_proto::{internal, v1};
use sqlx::PgPool;

use super::{Lease, QueryError, Result, decode, types::Interval};
use crate::term::DryRun;

/// How long a caller waits for an answer.
const PATIENCE: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(15);

/// The side of the replica that was asked.
pub(crate) struct DryRuns(pub(super) PgPool);

impl DryRuns {
    /// Absent if no leader answers in time.
    pub(crate) async fn ask(
        &self,
        cluster: &ClusterName,
        reports: &[Report],
    ) -> Result<Option<Vec<v1::Forecast>>, QueryError> {
        let ask = sqlx::query_scalar!(
            r#"with asked as (insert into sluice.questions (cluster, reports) values ($1, $2) returning id)
               select id as "id!" from asked, pg_notify('sluice', 'questions')"#,
            cluster.as_str(),
            &Vec::from_iter(
                reports
                    .iter()
                    .map(|it| internal::Report::from(it).encode_to_vec())
            ),
        );
        let id = ask.fetch_one(&self.0).await?;
        let began = Instant::now();
        while began.elapsed() < PATIENCE {
            tokio::time::sleep(POLL.max(began.elapsed() / 10)).await;
            let collect = sqlx::query_scalar!(
                r#"delete from sluice.questions where id = $1 and answers is not null
                   returning answers as "answers!""#,
                id,
            );
            if let Some(answers) = collect.fetch_optional(&self.0).await? {
                let answers = answers.iter().map(|it| v1::Forecast::decode(&**it).ok());
                return Ok(answers
                    .collect::<Option<Vec<_>>>()
                    .filter(|it| !it.is_empty()));
            }
        }
        Ok(None)
    }
}

/// The oldest that somebody still waits for.
pub(super) async fn next(lease: &Lease) -> Result<Option<DryRun>> {
    let query = sqlx::query!(
        "select id, reports from sluice.questions
         where cluster = $1 and answers is null and at > now() - $2::interval order by id limit 1",
        lease.cluster(),
        Interval::from(PATIENCE),
    );
    Ok(query.fetch_optional(lease.unfenced()).await?.map(|row| {
        let reports = row
            .reports
            .iter()
            .map(|it| decode::<internal::Report, _>(String::new, it));
        DryRun {
            id: row.id,
            reports: reports.collect::<Result<_>>().unwrap_or_default(),
        }
    }))
}

/// No forecasts at all say that there is no answer to be had.
pub(super) async fn answer(db: &PgPool, id: i64, forecasts: &[v1::Forecast]) -> Result<()> {
    let answer = sqlx::query!(
        "update sluice.questions set answers = $2 where id = $1",
        id,
        &Vec::from_iter(forecasts.iter().map(Message::encode_to_vec)),
    );
    answer.execute(db).await?;
    Ok(())
}
