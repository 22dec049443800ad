//! Submitted jobs that wait in the database alone, and their way out of it.
//!
//! A shelf's id is in the column `lane`, which kept its name so that an upgrade can be rolled back.
//! Whatever changes jobs locks them before their shelves' counts, and those in order.

use prost::Message;
use sluice_model::{AttemptToken, JobId, Reason, ReasonCode};
use sluice_proto::internal;
use sqlx::{PgConnection, PgPool, PgTransaction};

use super::{
    Lease, Result,
    batch::batch,
    jobs::ids,
    load,
    types::{figures_of, reason},
};
use crate::term::{Creation, Fate, Shelf, ShelfRow, StoredJob, job_of};

pub(super) async fn list(lease: &Lease) -> Result<Vec<ShelfRow>> {
    let query = sqlx::query!(
        "select lane as shelf, jobs, reason_code, reason_message, reason_figures
         from sluice.shelves where cluster = $1",
        lease.cluster(),
    );
    let shelves = query
        .fetch_all(lease.unfenced())
        .await?
        .into_iter()
        .filter_map(|row| {
            let code = row.reason_code.as_deref().and_then(ReasonCode::parse);
            Some(ShelfRow {
                shelf: Shelf(row.shelf),
                jobs: usize::try_from(row.jobs).ok()?,
                reason: (code.zip(row.reason_message))
                    .map(|(code, message)| reason(code, &message, row.reason_figures)),
            })
        });
    Ok(shelves.collect())
}

/// Gives a reason to all the jobs of a shelf at once. A shelf that is locked is left for next time.
pub(super) async fn explain(db: &PgPool, reasons: &[(Shelf, Option<&Reason>)]) -> Result<()> {
    let shelves = Vec::from_iter(reasons.iter().map(|(shelf, _)| shelf.0));
    let update = batch! {
        for &(shelf, reason) in reasons;
        parameters [&shelves];
        write {
            "reason_code": "text" = reason.map(|it| it.code.as_str()),
            "reason_message": "text" = reason.map(Reason::message),
            "reason_figures": "jsonb" = reason.and_then(figures_of),
        }
        read { "shelf": "int8" = shelf.0 }
        sql {
            "update sluice.shelves set (" COLUMNS ") = (" VALUES ") from " ROWS "
             where lane = new.shelf
               and lane in (select lane from sluice.shelves where lane = any($1) for update skip locked)"
        }
    };
    update.write_any(db).await?;
    Ok(())
}

/// Takes up to so many of the oldest jobs of each shelf.
pub(super) async fn take(lease: &Lease, wanted: &[(Shelf, usize)]) -> Result<Vec<StoredJob>> {
    // With `lane =`, the plan may walk the primary key through all older jobs.
    let take = batch! {
        for &(shelf, count) in wanted;
        read {
            "shelf": "int8" = shelf.0,
            "count": "int8" = count,
        }
        sql {
            "update sluice.jobs set shelved = false where id = any(array(
                 select id from " ROWS ", lateral (
                     select id from sluice.jobs where shelved and lane between new.shelf and new.shelf
                     order by lane, id limit new.count for update skip locked) as front))
             returning id"
        }
    };
    let mut db = lease.begin().await?;
    let taken = take.query.map(|row| row.id).fetch_all(&mut *db).await?;
    finish_taking(db, &taken).await
}

/// Takes those of these jobs that are shelved, out of their turn.
pub(super) async fn take_these(lease: &Lease, jobs: &[JobId]) -> Result<Vec<StoredJob>> {
    if jobs.is_empty() {
        return Ok(Vec::new());
    }
    let take = sqlx::query_scalar!(
        "update sluice.jobs set shelved = false where id = any(array(
             select id from sluice.jobs where id = any($1) and shelved and cluster = $2
             order by id for update))
         returning id",
        &ids(jobs),
        lease.cluster(),
    );
    let mut db = lease.begin().await?;
    let taken = take.fetch_all(&mut *db).await?;
    finish_taking(db, &taken).await
}

async fn finish_taking(mut db: PgTransaction<'_>, taken: &[i64]) -> Result<Vec<StoredJob>> {
    let jobs = load::unplaced(&mut db, taken).await?;
    count_off(&mut db, taken).await?;
    db.commit().await?;
    Ok(jobs)
}

pub(super) async fn fate(lease: &Lease, token: &AttemptToken) -> Result<Fate> {
    let Some(job) = job_of(token) else {
        return Ok(Fate::Unknown);
    };
    let query = sqlx::query!(
        r#"select shelved and cluster = $3 as "is_shelved!",
                  closed or (cluster <> $3 and attempt > $4::int8) as "is_gone!"
           from sluice.jobs where id = $1 and workload = $2"#,
        job.0,
        &*token.token,
        lease.cluster(),
        i64::from(token.attempt.0),
    );
    Ok(match query.fetch_optional(lease.unfenced()).await? {
        Some(found) if found.is_shelved => Fate::Shelved(job),
        Some(found) if found.is_gone => Fate::Gone,
        _ => Fate::Unknown,
    })
}

/// The orders to create these jobs' objects.
pub(super) async fn creations(db: &PgPool, wanted: &[Creation]) -> Result<Vec<internal::Creation>> {
    let query = sqlx::query!(
        "select jobs.id, namespace, name, array_index, manifest, submissions.submitter
         from sluice.jobs join sluice.submissions on submissions.id = submission
         where jobs.id = any($1) order by jobs.id",
        &ids(wanted.iter().map(|it| &it.job)),
    );
    let creations = query.fetch_all(db).await?.into_iter().filter_map(|row| {
        let wanted = wanted.iter().find(|it| it.job.0 == row.id)?;
        // The controller refuses one that cannot be read, which fails that job alone.
        Some(internal::Creation {
            attempt_token: Some((&wanted.attempt_token).into()),
            job_id: row.id,
            namespace: row.namespace,
            name: row.name,
            manifest: internal::Manifest::decode(&*row.manifest).ok(),
            submitter: internal::Identity::decode(&*row.submitter).ok(),
            array_index: row.array_index.map(i32::unsigned_abs),
            repeated: wanted.repeated,
            trace: wanted.trace.map(|it| it.to_string()).unwrap_or_default(),
        })
    });
    Ok(creations.collect())
}

/// Cancels those of these jobs that are shelved, and returns them.
pub(super) async fn cancel_shelved(
    db: &mut PgConnection,
    jobs: &[i64],
    reason: &Reason,
) -> sqlx::Result<Vec<i64>> {
    let cancel = sqlx::query_scalar!(
        "with chosen as (
             select id, state as was from sluice.jobs where id = any($1) and shelved order by id for update
         ), cancelled as (
             update sluice.jobs set state = 'cancelled', cause = 'cancelled', shelved = false, closed = true,
                    finished_at = now(), reason_code = $2, reason_message = $3
             from chosen where jobs.id = chosen.id returning jobs.id, was
         )
         insert into sluice.transitions (job_id, at, step, attempt, from_state, to_state, reason, position)
         select id, now(), case was when 'new' then 1 else 2 end, 1, was, 'cancelled', $2 || ': ' || $3,
                (select sluice.log_position())
         from cancelled returning job_id",
        jobs,
        reason.code.as_str(),
        reason.message(),
    );
    let cancelled = cancel.fetch_all(&mut *db).await?;
    count_off(db, &cancelled).await?;
    Ok(cancelled)
}

/// Lowers the counts of the shelves that these jobs have just left.
pub(super) async fn count_off(db: &mut PgConnection, jobs: &[i64]) -> sqlx::Result<()> {
    if jobs.is_empty() {
        return Ok(());
    }
    let count = sqlx::query_scalar!(
        r#"with counted as (
               insert into sluice.shelves (lane, cluster, queue, jobs)
               select lane, min(cluster), min(queue), -count(*) from sluice.jobs where id = any($1)
               group by lane order by lane
               on conflict (lane) do update set jobs = shelves.jobs + excluded.jobs
               returning lane, jobs
           )
           select lane as "shelf!" from counted where jobs <= 0"#,
        jobs,
    );
    let emptied = count.fetch_all(&mut *db).await?;
    if !emptied.is_empty() {
        let forget = sqlx::query!("delete from sluice.shelves where lane = any($1)", &emptied);
        forget.execute(db).await?;
    }
    Ok(())
}
