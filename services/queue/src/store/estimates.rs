//! What start times are estimated from: the histories of runs, and the times of lines.

use std::collections::BTreeMap;

use futures::TryStreamExt;
use prost::Message;
use sluice_model::{Change, JobId, RunHistory};
use sluice_proto::internal;
use sqlx::PgPool;

use super::{
    Lease, Result,
    batch::{Statement, batch, write_sparing},
    decode,
    jobs::ids,
};
use crate::term::{Line, LineChanges, LineId, Members, Prospect};

/// How many rows one statement writes. Each connection keeps a buffer as large as the largest
/// statement that it has sent.
const MOST_ROWS_AT_ONCE: usize = 512;

/// One that cannot be read is left out, and will be learned again.
pub(super) async fn run_histories(lease: &Lease) -> Result<Vec<RunHistory>> {
    let query = sqlx::query_scalar!(
        "select runs from sluice.run_histories where cluster = $1",
        lease.cluster()
    );
    let (mut rows, mut all) = (query.fetch(lease.unfenced()), Vec::new());
    while let Some(bytes) = rows.try_next().await? {
        match decode::<internal::RunHistory, _>(|| "a run history".into(), &bytes) {
            Ok(run_history) => all.push(run_history),
            Err(error) => tracing::warn!(%error, "forgetting some past runs"),
        }
    }
    Ok(all)
}

/// The expected times of those among these jobs that run, or wait with an estimate.
pub(super) async fn prospects(db: &PgPool, jobs: &[JobId]) -> Result<BTreeMap<JobId, Prospect>> {
    if jobs.is_empty() {
        return Ok(BTreeMap::new());
    }
    let query = sqlx::query!(
        r#"select id as "id!", likely as "likely!", latest as "latest!",
                  length - coalesce(now() - started_at, '0') as time_left
           from dashboard.jobs, lateral (
               select coalesce(started_at, estimated_start), coalesce(started_at, start_by),
                      coalesce(expected_runtime, time_limit)
           ) as it(likely, latest, length)
           where id = any($1) and finished_at is null and likely is not null and latest is not null"#,
        &ids(jobs),
    );
    let prospects = query.fetch_all(db).await?.into_iter().map(|row| {
        let (start, time_left) = (
            (row.likely.into(), row.latest.into()),
            row.time_left.map(Into::into),
        );
        (JobId(row.id), Prospect { start, time_left })
    });
    Ok(prospects.collect())
}

/// Writes changes of run histories and of lines. What Postgres refuses is only logged.
pub(super) async fn put(
    lease: &Lease,
    run_histories: &[Change],
    lines: &LineChanges,
) -> Result<()> {
    match write(lease, run_histories, lines).await {
        Err(error) if error.is_refusal() => {
            tracing::error!(%error, "past runs and estimates were not stored");
            Ok(())
        }
        outcome => outcome,
    }
}

async fn write(lease: &Lease, run_histories: &[Change], lines: &LineChanges) -> Result<()> {
    let (cluster, mut db, mut refused) = (lease.cluster(), lease.begin().await?, Vec::new());
    remove_run_histories(cluster, run_histories)
        .write_any(&mut *db)
        .await?;
    for rows in run_histories.chunks(MOST_ROWS_AT_ONCE) {
        let more = write_sparing(&mut db, rows, |rows| put_run_histories(cluster, rows)).await?;
        refused.extend(more.into_iter().map(|(_, error)| error));
    }
    if lines.replaces_all || !lines.gone.is_empty() {
        let delete = sqlx::query!(
            "delete from sluice.lines where cluster = $1 and ($2 or line = any($3))",
            cluster,
            lines.replaces_all,
            &Vec::from_iter(lines.gone.iter().map(|id| id.0)),
        );
        delete.execute(&mut *db).await?;
    }
    for rows in lines.put.chunks(MOST_ROWS_AT_ONCE) {
        let more = write_sparing(&mut db, rows, |rows| put_lines(cluster, rows)).await?;
        refused.extend(more.into_iter().map(|(_, error)| error));
    }
    if let Some(error) = refused.first() {
        tracing::error!(rows = refused.len(), %error, "Postgres refuses past runs or estimates");
    }
    Ok(db.commit().await?)
}

fn remove_run_histories(cluster: &str, changes: &[Change]) -> Statement {
    let removed = changes.iter().filter_map(|change| match change {
        Change::RemoveRunHistory(namespace, key) => Some((namespace, key)),
        _ => None,
    });
    batch! {
        for (namespace, key) in removed;
        parameters [cluster];
        read {
            "namespace": "text" = namespace.as_str(),
            "key": "int8" = key.0.cast_signed(),
        }
        sql {
            "delete from sluice.run_histories
             where cluster = $1 and (namespace, key) in (select namespace, key from " ROWS ")"
        }
    }
}

fn put_run_histories(cluster: &str, changes: &[Change]) -> Vec<Statement> {
    let run_histories = changes.iter().filter_map(|change| match change {
        Change::PutRunHistory(run_history) => Some(&**run_history),
        _ => None,
    });
    vec![batch! {
        for it in run_histories;
        write {
            "cluster": "text" = cluster,
            "namespace": "text" = it.namespace.as_str(),
            "key": "int8" = it.key.0.cast_signed(),
            "runs": "bytea" = internal::RunHistory::from(it).encode_to_vec(),
        }
        sql {
            "insert into sluice.run_histories (" COLUMNS ") select " VALUES " from " ROWS "
             on conflict (cluster, namespace, key) do update set runs = excluded.runs"
        }
    }]
}

/// Only the database knows the ids on a shelf, so the statement looks them up. It says `between`,
/// since with `lane =` the plan may walk the primary key.
fn put_lines(cluster: &str, lines: &[(LineId, Line)]) -> Vec<Statement> {
    let rows = lines.iter().map(|(id, line)| match line.members {
        Members::InMemory(first, last) => (id, line, Some(first), Some(last), None),
        Members::Shelved { front, .. } => (id, line, None, None, Some(front)),
    });
    vec![batch! {
        for (id, line, first, last, front) in rows;
        write {
            "cluster": "text" = cluster,
            "line": "int8" = id.0,
            "front_id": "int8" = front,
            "first_start": "timestamptz" = line.first.0,
            "first_by": "timestamptz" = line.first.1,
            "last_start": "timestamptz" = line.last.0,
            "last_by": "timestamptz" = line.last.1,
        }
        read {
            "first_id": "int8" = first,
            "last_id": "int8" = last,
        }
        sql {
            "insert into sluice.lines (" COLUMNS ", first_id, last_id)
             select " VALUES ",
                    coalesce(first_id, (select id from sluice.jobs
                                        where shelved and lane between new.line and new.line
                                        order by lane, id limit 1), front_id),
                    coalesce(last_id, (select id from sluice.jobs
                                       where shelved and lane between new.line and new.line
                                       order by lane desc, id desc limit 1), front_id)
             from " ROWS "
             on conflict (cluster, line) do update
             set first_id = excluded.first_id, last_id = excluded.last_id, front_id = excluded.front_id,
                 first_start = excluded.first_start, first_by = excluded.first_by,
                 last_start = excluded.last_start, last_by = excluded.last_by"
        }
    }]
}
