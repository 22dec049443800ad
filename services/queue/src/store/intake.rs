//! Stores submitted jobs. Small calls that arrive together share one transaction.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use prost::Message;
use sluice_model::{ClusterName, JobSpec, Reason};
use sluice_proto::v1;
use sqlx::{PgConnection, PgPool};
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::batch::Batch;
use crate::job::Shelf;

/// A call with more jobs has a transaction to itself, so that it delays no small one.
const MOST_SHARING: usize = 64;
const MOST_CALLS_TOGETHER: usize = 256;
const MOST_LARGE_AT_ONCE: usize = 2;

/// One submission that has passed every check.
pub(crate) struct Entry {
    /// Its first job, but for the id.
    pub(crate) job: v1::Job,
    pub(crate) name: String,
    pub(crate) array_size: Option<u32>,
    pub(crate) manifest: Arc<[u8]>,
    pub(crate) submitter: Arc<[u8]>,
    pub(crate) spec: Arc<JobSpec>,
    pub(crate) encoded_spec: Arc<[u8]>,
    pub(crate) shelf: Shelf,
    /// Those that may take it. It begins in the first.
    pub(crate) clusters: Vec<ClusterName>,
    /// Why it is `new`. Without one it is `pending`.
    pub(crate) obstacle: Option<Reason>,
}

impl Entry {
    pub(crate) fn jobs(&self) -> usize {
        self.array_size.map_or(1, |size| size as usize)
    }
}

/// What an idempotency key stands for.
#[derive(Clone)]
pub(crate) struct Receipt {
    pub(crate) submitter: String,
    pub(crate) key: String,
    pub(crate) digest: [u8; 32],
}

#[derive(Clone, Copy)]
pub(crate) struct JointTerms {
    pub(crate) quorum: i32,
    pub(crate) hold_timeout: Duration,
    pub(crate) retry_interval: Duration,
    pub(crate) lifetime: Duration,
}

/// All of one call.
pub(crate) struct Work {
    pub(crate) entries: Vec<Entry>,
    pub(crate) receipt: Option<Receipt>,
    pub(crate) joint: Option<JointTerms>,
}

pub(crate) enum Stored {
    Now(v1::BatchSubmitJobsResponse),
    KeyIsTaken,
}

type Outcome = Result<Stored, Arc<sqlx::Error>>;

pub(crate) struct Intake {
    db: PgPool,
    small: mpsc::Sender<(Work, oneshot::Sender<Outcome>)>,
    large: Semaphore,
}

impl Intake {
    pub(crate) fn start(db: PgPool) -> Self {
        let (small, calls) = mpsc::channel(MOST_CALLS_TOGETHER);
        tokio::spawn(share_transactions(db.clone(), calls));
        let large = Semaphore::new(MOST_LARGE_AT_ONCE);
        Self { db, small, large }
    }

    /// Returns once it is durable.
    pub(crate) async fn store(&self, work: Work) -> Outcome {
        let closed = || Arc::new(sqlx::Error::PoolClosed);
        if work.entries.iter().map(Entry::jobs).sum::<usize>() > MOST_SHARING {
            let _turn = self.large.acquire().await;
            return store(&self.db, &[work]).await?.pop().ok_or_else(closed);
        }
        let (tell, told) = oneshot::channel();
        self.small.send((work, tell)).await.map_err(|_| closed())?;
        told.await.map_err(|_| closed())?
    }

    /// The digest and the response of the call that took this key.
    pub(crate) async fn earlier(
        &self,
        receipt: &Receipt,
    ) -> sqlx::Result<Option<(Vec<u8>, Vec<u8>)>> {
        sqlx::query_as(
            "select digest, response from sluice.requests where submitter = $1 and key = $2",
        )
        .bind(&receipt.submitter)
        .bind(&receipt.key)
        .fetch_optional(&self.db)
        .await
    }
}

async fn share_transactions(
    db: PgPool,
    mut calls: mpsc::Receiver<(Work, oneshot::Sender<Outcome>)>,
) {
    let mut waiting = Vec::new();
    while calls.recv_many(&mut waiting, MOST_CALLS_TOGETHER).await > 0 {
        let still_wanted = waiting.drain(..).filter(|(_, caller)| !caller.is_closed());
        let (work, callers): (Vec<_>, Vec<_>) = still_wanted.unzip();
        let mut outcomes = store(&db, &work)
            .await
            .map(Vec::into_iter)
            .map_err(Arc::new);
        for caller in callers {
            let outcome = outcomes
                .as_mut()
                .map(Iterator::next)
                .map_err(|error| error.clone());
            if let Some(outcome) = outcome.transpose() {
                caller.send(outcome).ok();
            }
        }
    }
}

async fn store(db: &PgPool, calls: &[Work]) -> sqlx::Result<Vec<Stored>> {
    let count: usize = calls
        .iter()
        .flat_map(|it| &it.entries)
        .map(Entry::jobs)
        .sum();
    let mut db = db.begin().await?;
    let ids: Vec<i64> = sqlx::query_scalar(
        "select array(select nextval('sluice.jobs_id_seq') from generate_series(1, $1))",
    )
    .bind(count as i64)
    .fetch_one(&mut *db)
    .await?;
    let responses = number(calls, ids);
    let mut granted = take_keys(&mut db, calls, &responses).await?;
    let outcomes: Vec<_> = (calls.iter().zip(responses))
        .map(|(call, response)| match &call.receipt {
            Some(it) if !granted.remove(&(it.submitter.clone(), it.key.clone())) => {
                Stored::KeyIsTaken
            }
            _ => Stored::Now(response),
        })
        .collect();
    let mut rows = Vec::new();
    for (call, outcome) in calls.iter().zip(&outcomes) {
        if let Stored::Now(response) = outcome {
            rows.extend(
                call.entries
                    .iter()
                    .zip(response.results.iter().map(|it| &*it.job_ids)),
            );
        }
    }
    insert(&mut db, &rows).await?;
    for (call, outcome) in calls.iter().zip(&outcomes) {
        if let (Some(terms), Stored::Now(response)) = (call.joint, outcome) {
            join(&mut db, terms, response).await?;
        }
    }
    db.commit().await?;
    crate::telemetry::submitted(rows.iter().map(|(_, ids)| ids.len()).sum());
    Ok(outcomes)
}

/// Hands out `ids` in order, as each call's response. A joint has the id of its first party.
fn number(calls: &[Work], ids: Vec<i64>) -> Vec<v1::BatchSubmitJobsResponse> {
    let mut ids = ids.into_iter();
    let respond = |call: &Work| {
        let (mut results, mut joint_id) = (Vec::with_capacity(call.entries.len()), None);
        for entry in &call.entries {
            let job_ids: Vec<_> = ids.by_ref().take(entry.jobs()).collect();
            let mut job = entry.job.clone();
            job.id = job_ids.first().copied().unwrap_or_default();
            if call.joint.is_some() {
                job.joint_id = *joint_id.get_or_insert(job.id);
            }
            results.push(v1::SubmitJobResponse {
                job: Some(job),
                job_ids,
                ..Default::default()
            });
        }
        v1::BatchSubmitJobsResponse { results }
    };
    calls.iter().map(respond).collect()
}

/// Returns the keys that were free. Of calls with the same key, the first gets it.
async fn take_keys(
    db: &mut PgConnection,
    calls: &[Work],
    responses: &[v1::BatchSubmitJobsResponse],
) -> sqlx::Result<HashSet<(String, String)>> {
    // In order, so that replicas cannot deadlock.
    let mut keyed = BTreeMap::new();
    for (receipt, response) in calls
        .iter()
        .zip(responses)
        .filter_map(|(call, it)| Some((call.receipt.as_ref()?, it)))
    {
        keyed
            .entry((&*receipt.submitter, &*receipt.key))
            .or_insert((receipt.digest, response));
    }
    if keyed.is_empty() {
        return Ok(HashSet::new());
    }
    let granted = sqlx::query_as(
        "insert into sluice.requests (submitter, key, digest, response)
         select * from unnest($1, $2, $3, $4) on conflict do nothing returning submitter, key",
    )
    .bind(keyed.keys().map(|it| it.0).collect::<Vec<_>>())
    .bind(keyed.keys().map(|it| it.1).collect::<Vec<_>>())
    .bind(keyed.values().map(|it| &it.0[..]).collect::<Vec<_>>())
    .bind(
        keyed
            .values()
            .map(|it| it.1.encode_to_vec())
            .collect::<Vec<_>>(),
    )
    .fetch_all(db)
    .await?;
    Ok(granted.into_iter().collect())
}

async fn insert(db: &mut PgConnection, rows: &[(&Entry, &[i64])]) -> sqlx::Result<()> {
    let first = |ids: &[i64]| ids.first().copied();
    let jobs = rows.iter().flat_map(|&(entry, ids)| {
        let indexes = (0..).map(|index: i32| entry.array_size.map(|_| index));
        ids.iter()
            .zip(indexes)
            .map(move |(&id, index)| (id, (first(ids), index)))
    });
    let (ids, (submissions, indexes)): (Vec<_>, (Vec<_>, Vec<_>)) = jobs.unzip();
    Batch::new(rows.iter(), include_str!("intake.sql"))
        .column(|(_, ids)| first(ids))
        .column(|(_, ids)| ids.len() as i64)
        .column(|(it, _)| &*it.manifest)
        .column(|(it, _)| &*it.submitter)
        .column(|(it, _)| &*it.encoded_spec)
        .column(|(it, _)| it.shelf.0)
        .column(|_| format!("{:024x}", rand::random::<u128>() >> 32))
        .column(|(it, _)| &*it.job.kind)
        .column(|(it, _)| &*it.job.namespace)
        .column(|(it, _)| &*it.name)
        .column(|(it, _)| serde_json::json!(it.job.labels).to_string())
        .column(|(it, _)| &*it.job.queue)
        .column(|(it, _)| it.job.priority)
        .column(|(it, _)| it.job.pods)
        .column(|(it, _)| &*it.job.submitter)
        .column(|(it, _)| {
            it.job
                .time_limit
                .map(|limit| limit.seconds as f64 + f64::from(limit.nanos) / 1e9)
        })
        .column(|(it, _)| {
            it.job
                .submit_time
                .map(|time| time.seconds as f64 + f64::from(time.nanos) / 1e9)
        })
        .column(|(it, _)| it.obstacle.as_ref().map(|reason| reason.code.as_str()))
        .column(|(it, _)| it.obstacle.as_ref().map(Reason::message))
        .column(|(it, _)| it.spec.after.join(","))
        .column(|(it, _)| it.clusters.join(","))
        .into_query()
        .bind(ids)
        .bind(submissions)
        .bind(indexes)
        .execute(&mut *db)
        .await?;

    // Last, since a leader that restocks must wait for these rows.
    Batch::new(
        rows.iter(),
        "with counted as (
             insert into sluice.shelves (lane, cluster, queue, jobs)
             select lane, min(cluster), min(queue), sum(jobs)
             from unnest($1, $2, $3, $4) as new(lane, queue, jobs, cluster)
             group by lane order by lane
             on conflict (lane) do update set jobs = shelves.jobs + excluded.jobs
         )
         select pg_notify('sluice', 'shelves')",
    )
    .column(|(it, _)| it.shelf.0)
    .column(|(it, _)| &*it.job.queue)
    .column(|(_, ids)| ids.len() as i64)
    .column(|(it, _)| &*it.job.cluster)
    .into_query()
    .execute(db)
    .await?;
    Ok(())
}

async fn join(
    db: &mut PgConnection,
    terms: JointTerms,
    response: &v1::BatchSubmitJobsResponse,
) -> sqlx::Result<()> {
    let parties: Vec<_> = response
        .results
        .iter()
        .flat_map(|it| it.job_ids.first().copied())
        .collect();
    sqlx::query(
        "with joint as (
             insert into sluice.joints (id, quorum, hold_timeout, retry_interval, ends_at)
             values ($1[1], $2, make_interval(secs => $3), make_interval(secs => $4), now() + make_interval(secs => $5))
         )
         update sluice.jobs set joint = $1[1] where id = any($1)",
    )
    .bind(parties)
    .bind(terms.quorum)
    .bind(terms.hold_timeout.as_secs_f64())
    .bind(terms.retry_interval.as_secs_f64())
    .bind(terms.lifetime.as_secs_f64())
    .execute(db)
    .await
    .map(drop)
}
