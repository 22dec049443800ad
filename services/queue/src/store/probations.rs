//! The lanes that are on probation, so that a new leader does not try all their jobs at once.

use sluice_model::{Reason, ReasonCode, Time};
use sqlx::Row;

use super::{Error, Lease, batch::Batch, commit::seconds, load::time};
use crate::cluster::{Kind, Probation};

impl Lease {
    pub(crate) async fn probations(&self) -> Result<Vec<(Kind, Probation)>, Error> {
        let rows = sqlx::query(
            "select kind, at_once, reason_code, reason_message, date_part('epoch', pause) as pause,
                date_part('epoch', paused_until) as paused_until,
                date_part('epoch', last_failed_at) as last_failed_at
            from sluice.probations where cluster = $1",
        );
        let mut all = Vec::new();
        for row in rows.bind(self.cluster.as_str()).fetch_all(&self.db).await? {
            let time = |column| time(&row, column).map(Option::unwrap_or_default);
            let code = ReasonCode::parse(row.try_get("reason_code")?);
            let message: &str = row.try_get("reason_message")?;
            let probation = Probation {
                at_once: row.try_get::<i64, _>("at_once")?.try_into().unwrap_or(1),
                pause: time("pause")?.since(Time(0)),
                paused_until: time("paused_until")?,
                last_failed_at: time("last_failed_at")?,
                reason: Reason::new(code.unwrap_or(ReasonCode::StartTimeout), message),
            };
            all.push((Kind(row.try_get("kind")?), probation));
        }
        Ok(all)
    }

    /// Replaces the rows of these kinds. One with no probation is left with none.
    pub(crate) async fn put_probations(
        &self,
        changes: &[(Kind, Option<Probation>)],
    ) -> Result<(), Error> {
        if changes.is_empty() {
            return Ok(());
        }
        let mut commit = self.begin().await?;
        sqlx::query("delete from sluice.probations where cluster = $1 and kind = any($2)")
            .bind(self.cluster.as_str())
            .bind(Vec::from_iter(changes.iter().map(|(kind, _)| kind.0)))
            .execute(&mut *commit.db)
            .await?;
        Batch::new(
            (changes.iter()).filter_map(|(kind, it)| Some((kind, it.as_ref()?))),
            "insert into sluice.probations (cluster, kind, at_once, pause, paused_until,
                last_failed_at, reason_code, reason_message)
            select cluster, kind, at_once, make_interval(secs => pause), to_timestamp(paused_until),
                to_timestamp(last_failed_at), code, message
            from unnest($1, $2, $3, $4, $5, $6, $7, $8)
                as new(cluster, kind, at_once, pause, paused_until, last_failed_at, code, message)",
        )
        .column(|_| self.cluster.as_str())
        .column(|(kind, _)| kind.0)
        .column(|(_, it)| i64::try_from(it.at_once).unwrap_or(i64::MAX))
        .column(|(_, it)| it.pause.as_secs_f64())
        .column(|(_, it)| seconds(Some(it.paused_until)))
        .column(|(_, it)| seconds(Some(it.last_failed_at)))
        .column(|(_, it)| it.reason.code.as_str())
        .column(|(_, it)| it.reason.message())
        .write(&mut commit.db)
        .await?;
        commit.finish().await
    }
}
