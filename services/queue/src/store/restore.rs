//! Mends a database that is behind its cluster.

use sluice_model::{AttemptToken, JobId};

use super::{Error, Lease};
use crate::{cluster::job_of, term::StoredJob};

/// How far an attempt token may move the ids on. Outside managed namespaces, anybody can write one.
const MOST_IDS_SKIPPED: i64 = 100_000_000;

impl Lease {
    /// Takes the jobs that these attempt tokens show to have started here, but which are stored as
    /// shelved, or as waiting in another cluster.
    pub(crate) async fn take_started(
        &self,
        attempt_tokens: &[AttemptToken],
    ) -> Result<Vec<StoredJob>, Error> {
        let row = |it: &AttemptToken| {
            let token = it.token.to_string();
            Some((job_of(it)?.0, token, i64::from(it.attempt.0)))
        };
        let (ids, tokens, attempts): (Vec<_>, Vec<_>, Vec<_>) =
            attempt_tokens.iter().filter_map(row).collect();
        let found: Vec<(i64, bool)> = sqlx::query_as(
            "select distinct id, cluster = $4
             from unnest($1, $2, $3) as ticket(id, workload, made_for) join sluice.jobs using (id, workload)
             where not closed and attempt <= made_for and (shelved or cluster <> $4)",
        )
        .bind(ids)
        .bind(tokens)
        .bind(attempts)
        .bind(self.cluster.as_str())
        .fetch_all(&self.db)
        .await?;
        let those = |are_here: bool| {
            let chosen = found.iter().filter(|it| it.1 == are_here);
            Vec::from_iter(chosen.map(|it| JobId(it.0)))
        };
        let (mut jobs, elsewhere) = (self.unshelve_these(&those(true)).await?, those(false));
        if !elsewhere.is_empty() {
            jobs.extend(self.adopt(&elsewhere).await?);
        }
        Ok(jobs)
    }

    /// Returns the ids in these attempt tokens that no job has, and sees that no new job is given one.
    pub(crate) async fn reclaim_ids(
        &self,
        attempt_tokens: &[AttemptToken],
    ) -> Result<Vec<JobId>, Error> {
        let ids: Vec<_> = attempt_tokens
            .iter()
            .filter_map(job_of)
            .map(|id| id.0)
            .collect();
        let free = || {
            let query = sqlx::query_scalar::<_, i64>(
                "select it.id from unnest($1) as it(id), sluice.jobs_id_seq
                 where it.id between 1 and last_value + $2
                   and not exists (select from sluice.jobs where id = it.id)",
            );
            query.bind(&ids).bind(MOST_IDS_SKIPPED)
        };
        if free().fetch_all(&self.db).await?.is_empty() {
            return Ok(Vec::new());
        }
        let mut commit = self.begin().await?;
        // Changes nothing, but waits for submissions that have taken ids, and holds back others.
        let lock = sqlx::query("alter sequence sluice.jobs_id_seq increment by 1");
        lock.execute(&mut *commit.db).await?;
        let free = free().fetch_all(&mut *commit.db).await?;
        sqlx::query(
            "select setval('sluice.jobs_id_seq', greatest(last_value, $1)) from sluice.jobs_id_seq",
        )
        .bind(free.iter().max())
        .execute(&mut *commit.db)
        .await?;
        commit.finish().await?;
        Ok(free.into_iter().map(JobId).collect())
    }

    /// Records the releases that these jobs must have had, if they were held: by a control, or,
    /// where the flag says so, by their own keys.
    pub(crate) async fn lift_holds(&self, jobs: &[(JobId, bool)]) -> Result<(), Error> {
        if jobs.is_empty() {
            return Ok(());
        }
        let mut commit = self.begin().await?;
        sqlx::query(
            "insert into sluice.overrides (job_id, actor, held)
             select id, '', false from unnest($1, $2) as it(id, by_key)
             where by_key or exists (select from sluice.overrides where job_id = id and held)
             on conflict (job_id) do update set held = false, version = overrides.version + 1",
        )
        .bind(Vec::from_iter(jobs.iter().map(|(id, _)| id.0)))
        .bind(Vec::from_iter(jobs.iter().map(|(_, by_key)| *by_key)))
        .execute(&mut *commit.db)
        .await?;
        commit.finish().await
    }
}
