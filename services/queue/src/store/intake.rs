//! Stores submitted jobs. Small calls that arrive together share one transaction.

use std::{
    collections::{BTreeMap, HashSet},
    mem,
    sync::Arc,
    time::Duration,
};

use prost::Message;
use sluice_model::{ClusterName, JobSpec, Reason};
use sluice_proto::v1;
use sqlx::{PgConnection, PgPool};
use tokio::sync::{mpsc, oneshot};

use super::batch::Batch;
use crate::{
    job::Shelf,
    turns::{Turn, Turns},
};

/// A call with more jobs or bytes has a transaction to itself, so that it delays no small one.
const MOST_SHARING: usize = 64;
const MOST_BYTES_SHARING: usize = 128 << 10;
const MOST_CALLS_TOGETHER: usize = 256;
/// Transactions besides the shared one.
const APART_FOR_EACH_NAMESPACE: usize = 2;
const APART_IN_ALL: usize = 4;
/// A large call may hold the same idempotency key or shelf for many seconds.
const BEGIN_SHARED: &str = "begin; set local lock_timeout = '200ms'";
/// About what a row of `sluice.dependencies` costs.
const DEPENDENCY_BYTES: usize = 256;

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

    /// What each job's rows repeat. The manifest is stored only once.
    pub(crate) fn bytes_for_each_job(&self) -> usize {
        let labels = self.job.labels.iter();
        let labels: usize = labels.map(|(key, value)| key.len() + value.len()).sum();
        labels + self.encoded_spec.len() + self.spec.after.len() * DEPENDENCY_BYTES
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

impl Work {
    fn jobs(&self) -> usize {
        self.entries.iter().map(Entry::jobs).sum()
    }

    fn is_small(&self) -> bool {
        let bytes = |it: &Entry| it.manifest.len() + it.jobs() * it.bytes_for_each_job();
        self.jobs() <= MOST_SHARING
            && self.entries.iter().map(bytes).sum::<usize>() <= MOST_BYTES_SHARING
    }

    /// Whose turns it takes.
    fn namespace(&self) -> &str {
        self.entries.first().map_or("", |it| &it.job.namespace)
    }
}

struct Call {
    work: Work,
    caller: oneshot::Sender<Outcome>,
}

pub(crate) struct Intake {
    db: PgPool,
    small: mpsc::Sender<Call>,
    apart: Arc<Turns>,
}

impl Intake {
    pub(crate) fn start(db: PgPool) -> Self {
        let (small, calls) = mpsc::channel(MOST_CALLS_TOGETHER);
        let apart = Turns::new(APART_FOR_EACH_NAMESPACE, APART_IN_ALL);
        tokio::spawn(share_transactions(db.clone(), calls, apart.clone()));
        Self { db, small, apart }
    }

    /// Waits until there is room for a large call. A small one needs no turn.
    pub(crate) async fn turn_for(&self, work: &Work) -> Option<Turn> {
        match work.is_small() {
            true => None,
            false => Some(self.apart.take(work.namespace()).await),
        }
    }

    /// Returns once it is durable.
    pub(crate) async fn store(&self, work: Work, turn: Option<Turn>) -> Outcome {
        let closed = || Arc::new(sqlx::Error::PoolClosed);
        let (caller, told) = oneshot::channel();
        let call = Call { work, caller };
        match turn {
            // Postgres works on if the caller leaves, so the turn must last until it is done.
            Some(turn) => drop(tokio::spawn(store_apart(self.db.clone(), vec![call], turn))),
            None => self.small.send(call).await.map_err(|_| closed())?,
        }
        told.await.map_err(|_| closed())?
    }

    /// Whether Postgres refuses what was written, and would do so again.
    pub(crate) fn is_refusal(error: &sqlx::Error) -> bool {
        // Bad data, a broken constraint, or something too large.
        has_code(error, &["22", "23", "54"])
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

fn has_code(error: &sqlx::Error, prefixes: &[&str]) -> bool {
    let code = error.as_database_error().and_then(|it| it.code());
    code.is_some_and(|code| prefixes.iter().any(|it| code.starts_with(it)))
}

/// If one call is refused or must wait for a lock, each namespace's calls go on by themselves.
async fn share_transactions(db: PgPool, mut calls: mpsc::Receiver<Call>, apart: Arc<Turns>) {
    const LOCK_NOT_AVAILABLE: &str = "55P03";
    let mut together = Vec::new();
    while calls.recv_many(&mut together, MOST_CALLS_TOGETHER).await > 0 {
        let mut together = mem::take(&mut together);
        together.retain(|call| !call.caller.is_closed());
        match store(&db, BEGIN_SHARED, &together).await {
            Err(error) if Intake::is_refusal(&error) || has_code(&error, &[LOCK_NOT_AVAILABLE]) => {
                let mut namespaces = BTreeMap::<String, Vec<_>>::new();
                for call in together {
                    let namespace = call.work.namespace().into();
                    namespaces.entry(namespace).or_default().push(call);
                }
                for (namespace, calls) in namespaces {
                    let (db, apart) = (db.clone(), apart.clone());
                    tokio::spawn(async move {
                        let turn = apart.take(&namespace).await;
                        store_apart(db, calls, turn).await;
                    });
                }
            }
            outcome => answer(together, outcome),
        }
    }
}

/// Only the calls that Postgres refuses fail.
async fn store_apart(db: PgPool, mut calls: Vec<Call>, _turn: Turn) {
    calls.retain(|call| !call.caller.is_closed());
    match store(&db, "begin", &calls).await {
        Err(error) if Intake::is_refusal(&error) && calls.len() > 1 => {
            for call in calls {
                let alone = vec![call];
                let outcome = store(&db, "begin", &alone).await;
                answer(alone, outcome);
            }
        }
        outcome => answer(calls, outcome),
    }
}

fn answer(calls: Vec<Call>, outcomes: sqlx::Result<Vec<Stored>>) {
    let mut outcomes = outcomes.map(Vec::into_iter).map_err(Arc::new);
    for Call { caller, .. } in calls {
        let outcome = outcomes
            .as_mut()
            .map(Iterator::next)
            .map_err(|error| error.clone());
        if let Some(outcome) = outcome.transpose() {
            caller.send(outcome).ok();
        }
    }
}

/// Stores nothing if every caller has left.
async fn store(db: &PgPool, begin: &'static str, asked: &[Call]) -> sqlx::Result<Vec<Stored>> {
    let is_abandoned = || asked.iter().all(|call| call.caller.is_closed());
    if is_abandoned() {
        return Ok(Vec::new());
    }
    let calls: &[&Work] = &Vec::from_iter(asked.iter().map(|call| &call.work));
    let count: usize = calls.iter().map(|it| it.jobs()).sum();
    let mut db = db.begin_with(begin).await?;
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
    if is_abandoned() {
        return Ok(Vec::new());
    }
    db.commit().await?;
    crate::telemetry::submitted(rows.iter().map(|(_, ids)| ids.len()).sum());
    Ok(outcomes)
}

/// Hands out `ids` in order, as each call's response. A joint has the id of its first party.
fn number(calls: &[&Work], ids: Vec<i64>) -> Vec<v1::BatchSubmitJobsResponse> {
    let mut ids = ids.into_iter();
    let respond = |call: &&Work| {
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
    calls: &[&Work],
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
