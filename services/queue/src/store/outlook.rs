//! The history of runs, and the times of lines.

use std::{collections::BTreeMap, time::Duration};

use futures::TryStreamExt;
use prost::Message;
use sluice_model::{Change, JobId, RunHistory, Time};
use sluice_proto::internal;

use super::{
    Error, Lease,
    batch::{Batch, Statement, write_sparing},
    commit::seconds,
    decode,
};
use crate::{
    cluster::{Line, Members, Prospect},
    term::{LineChanges, LineId},
};

/// Each connection keeps a buffer as large as the largest statement that it has sent.
const MOST_ROWS_AT_ONCE: usize = 512;

impl Lease {
    /// One that cannot be read is left out, and will be learned again.
    pub(crate) async fn run_histories(&self) -> Result<Vec<RunHistory>, Error> {
        let rows = sqlx::query_scalar("select lineage from sluice.lineages where cluster = $1");
        let mut rows = rows.bind(self.cluster.as_str()).fetch(&self.db);
        let mut all = Vec::new();
        while let Some::<Vec<u8>>(bytes) = rows.try_next().await? {
            match decode::<internal::RunHistory, _>(|| "a lineage".into(), &bytes) {
                Ok(run_history) => all.push(run_history),
                Err(error) => tracing::warn!(%error, "forgetting some past runs"),
            }
        }
        Ok(all)
    }

    /// Of those among these jobs that run, or wait with an estimate.
    pub(crate) async fn prospects(
        &self,
        jobs: Vec<JobId>,
    ) -> Result<BTreeMap<JobId, Prospect>, Error> {
        if jobs.is_empty() {
            return Ok(BTreeMap::new());
        }
        let rows = sqlx::query_as(
            "select id, (date_part('epoch', likely) * 1000)::int8, (date_part('epoch', latest) * 1000)::int8,
                    date_part('epoch', length - coalesce(now() - started_at, '0'))
             from dashboard.jobs, lateral (
                 select coalesce(started_at, estimated_start), coalesce(started_at, start_by),
                        coalesce(expected_runtime, time_limit)
             ) as it(likely, latest, length)
             where id = any($1) and finished_at is null and likely is not null and latest is not null",
        );
        let rows = rows.bind(Vec::from_iter(jobs.iter().map(|id| id.0)));
        let rows: Vec<(i64, i64, i64, Option<f64>)> = rows.fetch_all(&self.db).await?;
        let read = |(id, likely, by, left): (_, _, _, Option<f64>)| {
            let start = (Time(likely), Time(by));
            let time_left = left.map(|it| Duration::try_from_secs_f64(it).unwrap_or_default());
            (JobId(id), Prospect { start, time_left })
        };
        Ok(rows.into_iter().map(read).collect())
    }

    /// Writes changes of run histories and of lines. What Postgres refuses is only logged.
    pub(crate) async fn put_outlook(
        &self,
        lessons: &[Change],
        lines: &LineChanges,
    ) -> Result<(), Error> {
        match self.write_outlook(lessons, lines).await {
            Err(error) if error.is_refusal() => {
                tracing::error!(%error, "past runs and estimates were not stored");
                Ok(())
            }
            outcome => outcome,
        }
    }

    async fn write_outlook(&self, lessons: &[Change], lines: &LineChanges) -> Result<(), Error> {
        let (cluster, mut commit) = (self.cluster.as_str(), self.begin().await?);
        let (db, mut refused) = (&mut *commit.db, Vec::new());
        let removed = lessons.iter().filter_map(|change| match change {
            Change::RemoveRunHistory(namespace, key) => {
                Some((namespace.as_str(), key.0.cast_signed()))
            }
            _ => None,
        });
        let (namespaces, keys): (Vec<_>, Vec<_>) = removed.unzip();
        if !keys.is_empty() {
            let forget = sqlx::query(
                "delete from sluice.lineages
                 where cluster = $1 and (namespace, key) in (select * from unnest($2, $3))",
            );
            let forget = forget.bind(cluster).bind(namespaces).bind(keys);
            forget.execute(&mut *db).await?;
        }
        for rows in lessons.chunks(MOST_ROWS_AT_ONCE) {
            let more = write_sparing(db, rows, |rows| put_run_histories(cluster, rows)).await?;
            refused.extend(more.into_iter().map(|(_, error)| error));
        }
        if lines.replaces_all || !lines.gone.is_empty() {
            sqlx::query("delete from sluice.lines where cluster = $1 and ($2 or line = any($3))")
                .bind(cluster)
                .bind(lines.replaces_all)
                .bind(Vec::from_iter(lines.gone.iter().map(|id| id.0)))
                .execute(&mut *db)
                .await?;
        }
        for rows in lines.put.chunks(MOST_ROWS_AT_ONCE) {
            let more = write_sparing(db, rows, |rows| put_lines(cluster, rows)).await?;
            refused.extend(more.into_iter().map(|(_, error)| error));
        }
        if let Some(error) = refused.first() {
            tracing::error!(rows = refused.len(), %error, "Postgres refuses past runs or estimates");
        }
        commit.finish().await
    }
}

fn put_run_histories(cluster: &str, changes: &[Change]) -> Vec<Statement> {
    let run_histories = changes.iter().filter_map(|change| match change {
        Change::PutRunHistory(run_history) => Some(&**run_history),
        _ => None,
    });
    let batch = Batch::new(
        run_histories,
        "insert into sluice.lineages (cluster, namespace, key, lineage)
         select * from unnest($1, $2, $3, $4)
         on conflict (cluster, namespace, key) do update set lineage = excluded.lineage",
    )
    .column(|_| cluster)
    .column(|it| it.namespace.as_str())
    .column(|it| it.key.0.cast_signed())
    .column(|it| internal::RunHistory::from(it).encode_to_vec());
    vec![batch.statement()]
}

/// Only the database knows the ids on a shelf. With `lane =`, the plan may walk the primary key.
fn put_lines(cluster: &str, lines: &[(LineId, Line)]) -> Vec<Statement> {
    let ids = |line: &Line| match line.members {
        Members::InMemory(first, last) => (Some(first.0), Some(last.0), None),
        Members::Shelved { front, .. } => (None, None, Some(front.0)),
    };
    let batch = Batch::new(
        lines.iter(),
        "insert into sluice.lines (
             cluster, line, first_id, last_id, front_id, first_start, first_by, last_start, last_by)
         select cluster, line,
                coalesce(first_id, (select id from sluice.jobs
                                    where shelved and lane between new.line and new.line
                                    order by lane, id limit 1), front_id),
                coalesce(last_id, (select id from sluice.jobs
                                   where shelved and lane between new.line and new.line
                                   order by lane desc, id desc limit 1), front_id),
                front_id, to_timestamp(first_start), to_timestamp(first_by),
                to_timestamp(last_start), to_timestamp(last_by)
         from unnest($1, $2, $3, $4, $5, $6, $7, $8, $9)
           as new(cluster, line, first_id, last_id, front_id, first_start, first_by, last_start, last_by)
         on conflict (cluster, line) do update
         set first_id = excluded.first_id, last_id = excluded.last_id, front_id = excluded.front_id,
             first_start = excluded.first_start, first_by = excluded.first_by,
             last_start = excluded.last_start, last_by = excluded.last_by",
    )
    .column(|_| cluster)
    .column(|(id, _)| id.0)
    .column(|(_, line)| ids(line).0)
    .column(|(_, line)| ids(line).1)
    .column(|(_, line)| ids(line).2)
    .column(|(_, line)| seconds(Some(line.first.0)))
    .column(|(_, line)| seconds(Some(line.first.1)))
    .column(|(_, line)| seconds(Some(line.last.0)))
    .column(|(_, line)| seconds(Some(line.last.1)));
    vec![batch.statement()]
}
