//! The lanes that are on probation, so that a new leader does not try all their jobs at once.

use sluice_model::ReasonCode;

use super::{
    Lease, Result,
    batch::batch,
    types::{figures_of, reason},
};
use crate::term::{LaneKey, Probation};

pub(super) async fn list(lease: &Lease) -> Result<Vec<(LaneKey, Probation)>> {
    let query = sqlx::query!(
        "select lane, at_once, pause, paused_until, last_failed_at, reason_code, reason_message, reason_figures
         from sluice.probations where cluster = $1",
        lease.cluster(),
    );
    let probations = query.map(|row| {
        let code = ReasonCode::parse(&row.reason_code).unwrap_or(ReasonCode::StartTimeout);
        let probation = Probation {
            at_once: row.at_once.try_into().unwrap_or(1),
            pause: row.pause.into(),
            paused_until: row.paused_until.into(),
            last_failed_at: row.last_failed_at.into(),
            reason: reason(code, &row.reason_message, row.reason_figures),
        };
        (LaneKey(row.lane), probation)
    });
    Ok(probations.fetch_all(lease.unfenced()).await?)
}

/// Replaces the rows of these lanes. One with no probation is left with none.
pub(super) async fn put(lease: &Lease, changes: &[(LaneKey, Option<Probation>)]) -> Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let mut db = lease.begin().await?;
    let delete = sqlx::query!(
        "delete from sluice.probations where cluster = $1 and lane = any($2)",
        lease.cluster(),
        &Vec::from_iter(changes.iter().map(|(lane, _)| lane.0)),
    );
    delete.execute(&mut *db).await?;
    let insert = batch! {
        for (lane, it) in changes.iter().filter_map(|(lane, it)| Some((lane, it.as_ref()?)));
        write {
            "cluster": "text" = lease.cluster(),
            "lane": "int8" = lane.0,
            "at_once": "int8" = it.at_once,
            "pause": "interval" = it.pause,
            "paused_until": "timestamptz" = it.paused_until,
            "last_failed_at": "timestamptz" = it.last_failed_at,
            "reason_code": "text" = it.reason.code.as_str(),
            "reason_message": "text" = it.reason.message(),
            "reason_figures": "jsonb" = figures_of(&it.reason),
        }
        sql { "insert into sluice.probations (" COLUMNS ") select " VALUES " from " ROWS }
    };
    insert.write_each(&mut db).await?;
    Ok(db.commit().await?)
}
