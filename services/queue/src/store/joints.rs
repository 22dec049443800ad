//! Joint reservations. Leaders write what their parties hold, and any one replica at a time judges.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use sluice_model::JobId;
use sqlx::PgPool;

use super::{Result, jobs::ids, types::Timestamp};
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
    let any = sqlx::query_scalar!(
        r#"select exists (select from sluice.joints where phase in ('gathering', 'resting')) as "any!""#,
    );
    if !any.fetch_one(db).await? {
        return Ok(false);
    }
    let mut db = db.begin().await?;
    let turn = sqlx::query!(
        r#"select pg_try_advisory_xact_lock(hashtext('sluice.joints')) as "is_ours!", now() as "now!""#,
    );
    let turn = turn.fetch_one(&mut *db).await?;
    if !turn.is_ours {
        return Ok(true);
    }
    // A cluster that has no leader could not bind, so its holds do not count.
    let parties = sqlx::query!(
        r#"select joints.id as "id!", quorum as "quorum!", phase as "phase!", round as "round!",
                  message as "message!", hold_timeout as "hold_timeout!", retry_interval as "retry_interval!",
                  ends_at as "ends_at!", since as "since!", held_since, pool,
                  namespace || '/' || jobs.name as "name!", finished_at is not null as "has_ended!",
                  case when clusters.expires_at > now() then held_round end as held_round
           from sluice.joints join sluice.jobs on joint = joints.id
           left join sluice.clusters on clusters.name = cluster
           where phase in ('gathering', 'resting') order by jobs.id"#,
    );
    let mut before = BTreeMap::new();
    for row in parties.fetch_all(&mut *db).await? {
        let joint = before.entry(row.id).or_insert(Joint {
            id: row.id,
            quorum: row.quorum.unsigned_abs() as usize,
            hold_timeout: row.hold_timeout.into(),
            retry_interval: row.retry_interval.into(),
            ends_at: row.ends_at.into(),
            verdict: verdict(&row.phase, row.round, row.message),
            since: row.since.into(),
            held_since: row.held_since.map(Into::into),
            parties: Vec::new(),
        });
        joint.parties.push(Party {
            name: row.name,
            pool: row.pool.map(Into::into),
            held_round: row.held_round,
            has_ended: row.has_ended,
        });
    }
    let mut joints: Vec<_> = before.values().cloned().collect();
    judge(&mut joints, turn.now.into());
    for joint in joints.iter().filter(|&it| before.get(&it.id) != Some(it)) {
        let update = sqlx::query!(
            "update sluice.joints set phase = $2, round = $3, message = $4, since = $5, held_since = $6
             where id = $1 returning pg_notify('sluice', '')",
            joint.id,
            joint.verdict.phase.as_str(),
            joint.verdict.round,
            joint.verdict.message.as_str(),
            Timestamp::from(joint.since),
            joint.held_since.map(Timestamp::from),
        );
        update.execute(&mut *db).await?;
    }
    db.commit().await?;
    Ok(true)
}

/// A phase that a later version has written keeps the parties from holding.
pub(super) fn verdict(phase: &str, round: i32, message: String) -> Verdict {
    Verdict {
        phase: Phase::parse(phase).unwrap_or(Phase::Resting),
        round,
        message,
    }
}

pub(super) async fn verdicts(db: &PgPool, parties: &[JobId]) -> Result<Vec<(JobId, Verdict)>> {
    let query = sqlx::query!(
        "select jobs.id, phase, round, message from sluice.jobs join sluice.joints on joints.id = joint
         where jobs.id = any($1)",
        &ids(parties),
    );
    let verdicts = query.map(|row| (JobId(row.id), verdict(&row.phase, row.round, row.message)));
    Ok(verdicts.fetch_all(db).await?)
}
