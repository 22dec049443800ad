//! Dry runs, on their way between the replica that was asked and the one that leads.

use std::time::{Duration, Instant};

use prost::Message;
use sluice_model::{ClusterName, Report};
use sluice_proto::{internal, v1};
use sqlx::PgPool;

use super::{Error, Lease, decode};

const PATIENCE: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(15);

/// Absent if no leader answers in time.
pub(crate) async fn ask(
    db: &PgPool,
    cluster: &ClusterName,
    reports: &[Report],
) -> sqlx::Result<Option<Vec<v1::Forecast>>> {
    let reports = reports
        .iter()
        .map(|it| internal::Report::from(it).encode_to_vec());
    let id: i64 = sqlx::query_scalar(
        "with asked as (insert into sluice.questions (cluster, reports) values ($1, $2) returning id)
         select id from asked, pg_notify('sluice', 'questions')",
    )
    .bind(cluster.as_str())
    .bind(reports.collect::<Vec<_>>())
    .fetch_one(db)
    .await?;
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        tokio::time::sleep(POLL.max(began.elapsed() / 10)).await;
        let collect =
            "delete from sluice.questions where id = $1 and answers is not null returning answers";
        let answers: Option<Vec<Vec<u8>>> = sqlx::query_scalar(collect)
            .bind(id)
            .fetch_optional(db)
            .await?;
        if let Some(answers) = answers {
            let answers = answers.iter().map(|it| v1::Forecast::decode(&**it).ok());
            return Ok(answers
                .collect::<Option<Vec<_>>>()
                .filter(|it| !it.is_empty()));
        }
    }
    Ok(None)
}

impl Lease {
    /// The oldest that somebody still waits for.
    pub(crate) async fn next_question(&self) -> Result<Option<(i64, Vec<Report>)>, Error> {
        let question: Option<(i64, Vec<Vec<u8>>)> = sqlx::query_as(
            "select id, reports from sluice.questions
             where cluster = $1 and answers is null and at > now() - make_interval(secs => $2)
             order by id limit 1",
        )
        .bind(self.cluster.as_str())
        .bind(PATIENCE.as_secs_f64())
        .fetch_optional(&self.db)
        .await?;
        Ok(question.map(|(id, reports)| {
            let reports = reports
                .iter()
                .map(|it| decode::<internal::Report, _>(String::new, it));
            (id, reports.collect::<Result<_, _>>().unwrap_or_default())
        }))
    }

    /// No forecasts at all say that there is no answer to be had.
    pub(crate) async fn answer(
        &self,
        question: i64,
        forecasts: &[v1::Forecast],
    ) -> Result<(), Error> {
        sqlx::query("update sluice.questions set answers = $2 where id = $1")
            .bind(question)
            .bind(
                forecasts
                    .iter()
                    .map(Message::encode_to_vec)
                    .collect::<Vec<_>>(),
            )
            .execute(&self.db)
            .await?;
        Ok(())
    }
}
