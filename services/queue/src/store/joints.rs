//! Joint reservations. Leaders write what their parties hold, and any one replica at a time judges.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use sluice_model::{JobId, Time};
use sqlx::{PgPool, Row, postgres::PgRow};

use super::{Error, Lease, load::time};
use crate::joint::{Joint, Party, Phase, Verdict, judge};

const BUSY_PERIOD: Duration = Duration::from_millis(100);
const IDLE_PERIOD: Duration = Duration::from_millis(500);

pub(crate) async fn arbitrate_for_ever(db: &PgPool) -> Infallible {
    loop {
        let any_open = arbitrate(db).await.unwrap_or_else(|error| {
            tracing::debug!(%error, "cannot judge joint reservations");
            false
        });
        tokio::time::sleep(if any_open { BUSY_PERIOD } else { IDLE_PERIOD }).await;
    }
}

/// Returns whether any was undecided.
async fn arbitrate(db: &PgPool) -> sqlx::Result<bool> {
    let any = "select exists (select from sluice.joints where phase in ('gathering', 'resting'))";
    if !sqlx::query_scalar(any).fetch_one(db).await? {
        return Ok(false);
    }
    let mut db = db.begin().await?;
    let turn = "select pg_try_advisory_xact_lock(hashtext('sluice.joints')), date_part('epoch', now()) as now";
    let turn = sqlx::query(turn).fetch_one(&mut *db).await?;
    if !turn.try_get(0)? {
        return Ok(true);
    }
    // A cluster that has no leader could not bind, so its holds do not count.
    let rows = sqlx::query(
        "select joints.id, quorum, phase, round, message, pool, namespace || '/' || jobs.name as name,
                finished_at is not null as has_ended,
                case when clusters.expires_at > now() then held_round end as held_round,
                date_part('epoch', hold_timeout) as hold_timeout, date_part('epoch', ends_at) as ends_at,
                date_part('epoch', retry_interval) as retry_interval,
                date_part('epoch', since) as since, date_part('epoch', held_since) as held_since
         from sluice.joints join sluice.jobs on joint = joints.id
         left join sluice.clusters on clusters.name = cluster
         where phase in ('gathering', 'resting') order by jobs.id",
    );
    let mut before = BTreeMap::new();
    for row in rows.fetch_all(&mut *db).await? {
        let joint = before
            .entry(row.try_get::<i64, _>("id")?)
            .or_insert(joint(&row)?);
        joint.parties.push(Party {
            name: row.try_get("name")?,
            pool: row.try_get::<Option<&str>, _>("pool")?.map(Into::into),
            held_round: row.try_get("held_round")?,
            has_ended: row.try_get("has_ended")?,
        });
    }
    let mut joints: Vec<_> = before.values().cloned().collect();
    judge(&mut joints, time(&turn, "now")?.unwrap_or_default());
    for joint in joints.iter().filter(|&it| before.get(&it.id) != Some(it)) {
        let seconds = |time: Time| time.0 as f64 / 1000.0;
        sqlx::query(
            "update sluice.joints
             set phase = $2, round = $3, message = $4, since = to_timestamp($5), held_since = to_timestamp($6)
             where id = $1 returning pg_notify('sluice', '')",
        )
        .bind(joint.id)
        .bind(joint.verdict.phase.as_str())
        .bind(joint.verdict.round)
        .bind(&joint.verdict.message)
        .bind(seconds(joint.since))
        .bind(joint.held_since.map(seconds))
        .execute(&mut *db)
        .await?;
    }
    db.commit().await?;
    Ok(true)
}

fn joint(row: &PgRow) -> sqlx::Result<Joint> {
    let moment = |column| Ok::<_, sqlx::Error>(time(row, column)?.unwrap_or_default());
    Ok(Joint {
        id: row.try_get("id")?,
        quorum: row.try_get::<i32, _>("quorum")?.unsigned_abs() as usize,
        hold_timeout: moment("hold_timeout")?.since(Time(0)),
        retry_interval: moment("retry_interval")?.since(Time(0)),
        ends_at: moment("ends_at")?,
        verdict: verdict(row)?,
        since: moment("since")?,
        held_since: time(row, "held_since")?,
        parties: Vec::new(),
    })
}

/// A phase that a newer release has written keeps the parties from holding.
pub(super) fn verdict(row: &PgRow) -> sqlx::Result<Verdict> {
    Ok(Verdict {
        phase: Phase::parse(row.try_get("phase")?).unwrap_or(Phase::Resting),
        round: row.try_get("round")?,
        message: row.try_get("message")?,
    })
}

impl Lease {
    pub(crate) async fn verdicts(
        &self,
        parties: impl Iterator<Item = JobId>,
    ) -> Result<Vec<(JobId, Verdict)>, Error> {
        let rows = sqlx::query(
            "select jobs.id, phase, round, message from sluice.jobs join sluice.joints on joints.id = joint
             where jobs.id = any($1)",
        )
        .bind(parties.map(|id| id.0).collect::<Vec<_>>())
        .fetch_all(&self.db)
        .await?;
        let read = |row: &PgRow| Ok((JobId(row.try_get("id")?), verdict(row)?));
        rows.iter().map(read).collect()
    }
}
