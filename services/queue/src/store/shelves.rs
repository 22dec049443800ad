//! Submitted jobs that wait in the database alone, and their way out of it.
//!
//! Whatever changes jobs locks them before their shelves' counts, and those in order.

use prost::Message;
use sluice_model::{AttemptToken, JobId, Reason, ReasonCode};
use sluice_proto::internal;
use sqlx::{PgConnection, postgres::PgArguments, query::QueryScalar};

use super::{Error, Lease, batch::Batch, load};
use crate::{
    cluster::{Creation, job_of},
    term::{Fate, Shelf, ShelfRow, StoredJob},
};

impl Lease {
    pub(crate) async fn shelves(&self) -> Result<Vec<ShelfRow>, Error> {
        type Row = (i64, i64, Option<String>, Option<String>);
        let rows = sqlx::query_as(
            "select lane, jobs, reason_code, reason_message from sluice.shelves where cluster = $1",
        );
        let rows: Vec<Row> = rows.bind(self.cluster.as_str()).fetch_all(&self.db).await?;
        let read = |(lane, jobs, code, message): Row| {
            let code = code.as_deref().and_then(ReasonCode::parse);
            Some(ShelfRow {
                shelf: Shelf(lane),
                jobs: usize::try_from(jobs).ok()?,
                reason: code
                    .zip(message)
                    .map(|(code, message)| Reason::new(code, message)),
            })
        };
        Ok(rows.into_iter().filter_map(read).collect())
    }

    /// Gives a reason to all the jobs of a shelf at once. A shelf that is locked is left for next time.
    pub(crate) async fn explain_shelves(
        &self,
        reasons: &[(Shelf, Option<&Reason>)],
    ) -> Result<(), Error> {
        if !reasons.is_empty() {
            Batch::new(
                reasons.iter(),
                "update sluice.shelves set reason_code = code, reason_message = message
                from unnest($1, $2, $3) as new(lane, code, message)
                where shelves.lane = new.lane and shelves.lane in (
                    select lane from sluice.shelves where lane = any($1) for update skip locked)",
            )
            .column(|(shelf, _)| shelf.0)
            .column(|(_, reason)| reason.map(|it| it.code.as_str()))
            .column(|(_, reason)| reason.map(Reason::message))
            .into_query()
            .execute(&self.db)
            .await?;
        }
        Ok(())
    }

    /// Takes up to so many of the oldest jobs of each shelf.
    pub(crate) async fn unshelve(
        &self,
        wanted: &[(Shelf, usize)],
    ) -> Result<Vec<StoredJob>, Error> {
        let as_row = |&(shelf, count): &(Shelf, usize)| (shelf.0, count as i64);
        let (lanes, counts): (Vec<_>, Vec<_>) = wanted.iter().map(as_row).unzip();
        // With `lane =`, the plan may walk the primary key through all older jobs.
        let take = sqlx::query_scalar(
            "update sluice.jobs set shelved = false where id = any(array(
                 select id from unnest($1, $2) as wanted(lane, count), lateral (
                     select id from sluice.jobs where shelved and lane between wanted.lane and wanted.lane
                     order by lane, id limit wanted.count for update skip locked) as front))
             returning id",
        );
        self.unshelve_by(take.bind(lanes).bind(counts)).await
    }

    /// Takes those of these jobs that are shelved, out of their turn.
    pub(crate) async fn unshelve_these(&self, jobs: &[JobId]) -> Result<Vec<StoredJob>, Error> {
        if jobs.is_empty() {
            return Ok(Vec::new());
        }
        let take = sqlx::query_scalar(
            "update sluice.jobs set shelved = false where id = any(array(
                 select id from sluice.jobs where id = any($1) and shelved and cluster = $2
                 order by id for update))
             returning id",
        );
        let jobs: Vec<_> = jobs.iter().map(|id| id.0).collect();
        self.unshelve_by(take.bind(jobs).bind(self.cluster.as_str()))
            .await
    }

    async fn unshelve_by(
        &self,
        take: QueryScalar<'_, sqlx::Postgres, i64, PgArguments>,
    ) -> Result<Vec<StoredJob>, Error> {
        let mut commit = self.begin().await?;
        let ids = take.fetch_all(&mut *commit.db).await?;
        let jobs = load::unplaced(&mut commit.db, &ids).await?;
        count_off(&mut commit.db, &ids).await?;
        commit.finish().await?;
        Ok(jobs)
    }

    pub(crate) async fn fate(&self, attempt_token: &AttemptToken) -> Result<Fate, Error> {
        let Some(job) = job_of(attempt_token) else {
            return Ok(Fate::Unknown);
        };
        let found = sqlx::query_as(
            "select shelved and cluster = $3, closed or (cluster <> $3 and attempt > $4)
             from sluice.jobs where id = $1 and workload = $2",
        );
        let found = found
            .bind(job.0)
            .bind(&*attempt_token.token)
            .bind(self.cluster.as_str())
            .bind(i64::from(attempt_token.attempt.0));
        Ok(match found.fetch_optional(&self.db).await? {
            Some((true, _)) => Fate::Shelved(job),
            Some((_, true)) => Fate::Gone,
            _ => Fate::Unknown,
        })
    }

    /// Manifests are read only now, so that no leader keeps one in memory.
    pub(crate) async fn creations(
        &self,
        wanted: &[Creation],
    ) -> Result<Vec<internal::Creation>, Error> {
        type Row = (i64, String, String, Option<i32>, Vec<u8>, Vec<u8>);
        let rows: Vec<Row> = sqlx::query_as(
            "select jobs.id, namespace, name, array_index, manifest, submissions.submitter
             from sluice.jobs join sluice.submissions on submissions.id = submission
             where jobs.id = any($1) order by jobs.id",
        )
        .bind(wanted.iter().map(|it| it.job.0).collect::<Vec<_>>())
        .fetch_all(&self.db)
        .await?;
        let read = |(job_id, namespace, name, index, manifest, submitter): Row| {
            let wanted = wanted.iter().find(|it| it.job.0 == job_id)?;
            // The controller refuses one that cannot be read, which fails that job alone.
            Some(internal::Creation {
                attempt_token: Some((&wanted.attempt_token).into()),
                job_id,
                namespace,
                name,
                manifest: internal::Manifest::decode(&*manifest).ok(),
                submitter: internal::Identity::decode(&*submitter).ok(),
                array_index: index.map(i32::unsigned_abs),
                repeated: wanted.repeated,
                trace: wanted.trace.map(|it| it.to_string()).unwrap_or_default(),
            })
        };
        Ok(rows.into_iter().filter_map(read).collect())
    }
}

/// Cancels those of these jobs that are shelved, and returns them.
pub(crate) async fn cancel_shelved(
    db: &mut PgConnection,
    jobs: &[i64],
    reason: &Reason,
) -> sqlx::Result<Vec<i64>> {
    let cancelled: Vec<i64> = sqlx::query_scalar(
        "with chosen as (
             select id, state as was from sluice.jobs where id = any($1) and shelved order by id for update
         ), cancelled as (
             update sluice.jobs set state = 'cancelled', shelved = false, closed = true,
                    finished_at = now(), reason_code = $2, reason_message = $3
             from chosen where jobs.id = chosen.id returning jobs.id, was
         )
         insert into sluice.transitions (job_id, at, step, attempt, from_state, to_state, reason, position)
         select id, now(), case was when 'new' then 1 else 2 end, 1, was, 'cancelled', $2 || ': ' || $3,
                (select sluice.log_position())
         from cancelled returning job_id",
    )
    .bind(jobs)
    .bind(reason.code.as_str())
    .bind(reason.message())
    .fetch_all(&mut *db)
    .await?;
    count_off(db, &cancelled).await?;
    Ok(cancelled)
}

/// For jobs that have just left their shelves.
pub(super) async fn count_off(db: &mut PgConnection, jobs: &[i64]) -> sqlx::Result<()> {
    if jobs.is_empty() {
        return Ok(());
    }
    let emptied: Vec<i64> = sqlx::query_scalar(
        "with counted as (
             insert into sluice.shelves (lane, cluster, queue, jobs)
             select lane, min(cluster), min(queue), -count(*) from sluice.jobs where id = any($1)
             group by lane order by lane
             on conflict (lane) do update set jobs = shelves.jobs + excluded.jobs
             returning lane, jobs
         )
         select lane from counted where jobs <= 0",
    )
    .bind(jobs)
    .fetch_all(&mut *db)
    .await?;
    if !emptied.is_empty() {
        let forget = sqlx::query("delete from sluice.shelves where lane = any($1)");
        forget.bind(emptied).execute(db).await?;
    }
    Ok(())
}
