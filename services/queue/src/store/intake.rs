//! Stores submitted jobs. Small calls that arrive together share one transaction.

use std::{
    collections::{BTreeMap, HashSet},
    mem,
    sync::Arc,
    time::Duration,
};

use prost::Message;
use sluice_model::{ClusterName, JobSpec, Reason, ReasonCode, State};
use sluice_proto::v1;
use sqlx::{PgConnection, PgPool, types::Json};
use tokio::sync::{mpsc, oneshot};

use super::{
    QueryError,
    batch::batch,
    jobs::new_ids,
    types::{Interval, Timestamp},
};
use crate::{
    fair_semaphore::{FairSemaphore, Permit},
    job::Shelf,
};

/// A call with more jobs or bytes has a transaction to itself, so that it delays no small one.
const MOST_SHARING: usize = 64;
const MOST_BYTES_SHARING: usize = 128 << 10;
const MOST_CALLS_TOGETHER: usize = 256;
/// How many transactions may be open besides the shared one.
const APART_FOR_EACH_NAMESPACE: usize = 2;
const APART_IN_ALL: usize = 4;
/// The shared transaction waits only briefly for a lock, since a large call may hold the same
/// idempotency key or shelf for many seconds.
const BEGIN_SHARED: &str = "begin; set local lock_timeout = '200ms'";
/// About what a row of `sluice.dependencies` costs.
const DEPENDENCY_BYTES: usize = 256;
/// The reason of a job that nothing keeps out of the queue, until a leader takes it.
const STORED: &str = "it is stored, and is planned next unless jobs just like it came first";

/// One submission that has passed every check.
pub(crate) struct CheckedSubmission {
    /// Its first job, but for the id.
    pub(crate) job: v1::Job,
    pub(crate) name: String,
    pub(crate) array_size: Option<u32>,
    pub(crate) manifest: Arc<[u8]>,
    pub(crate) submitter: Arc<[u8]>,
    pub(crate) spec: Arc<JobSpec>,
    pub(crate) encoded_spec: Arc<[u8]>,
    pub(crate) shelf: Shelf,
    /// The clusters that may take it. It begins in the first.
    pub(crate) clusters: Vec<ClusterName>,
    /// Why it is `new`. Without one it is `pending`.
    pub(crate) obstacle: Option<Reason>,
}

impl CheckedSubmission {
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

/// All that one call stores.
pub(crate) struct Work {
    pub(crate) submissions: Vec<CheckedSubmission>,
    pub(crate) receipt: Option<Receipt>,
    pub(crate) joint: Option<JointTerms>,
}

pub(crate) enum Stored {
    Now(v1::BatchSubmitJobsResponse),
    KeyIsTaken,
}

type Outcome = Result<Stored, QueryError>;

impl Work {
    fn jobs(&self) -> usize {
        self.submissions.iter().map(CheckedSubmission::jobs).sum()
    }

    fn is_small(&self) -> bool {
        let bytes =
            |it: &CheckedSubmission| it.manifest.len() + it.jobs() * it.bytes_for_each_job();
        self.jobs() <= MOST_SHARING
            && self.submissions.iter().map(bytes).sum::<usize>() <= MOST_BYTES_SHARING
    }

    /// The namespace whose permits it takes.
    fn namespace(&self) -> &str {
        self.submissions.first().map_or("", |it| &it.job.namespace)
    }
}

struct Call {
    work: Work,
    caller: oneshot::Sender<Outcome>,
}

pub(crate) struct Intake {
    db: PgPool,
    small: mpsc::Sender<Call>,
    apart: Arc<FairSemaphore>,
}

impl Intake {
    pub(crate) fn start(db: PgPool) -> Self {
        let (small, calls) = mpsc::channel(MOST_CALLS_TOGETHER);
        let apart = FairSemaphore::new(APART_FOR_EACH_NAMESPACE, APART_IN_ALL);
        tokio::spawn(share_transactions(db.clone(), calls, apart.clone()));
        Self { db, small, apart }
    }

    /// Waits until there is room for a large call. A small one needs no permit.
    pub(crate) async fn permit_for(&self, work: &Work) -> Option<Permit> {
        match work.is_small() {
            true => None,
            false => Some(self.apart.take(work.namespace()).await),
        }
    }

    /// Returns once it is durable.
    pub(crate) async fn store(&self, work: Work, permit: Option<Permit>) -> Outcome {
        let closed = || QueryError::from(sqlx::Error::PoolClosed);
        let (caller, told) = oneshot::channel();
        let call = Call { work, caller };
        match permit {
            // Postgres works on if the caller leaves, so the permit must last until it is done.
            Some(permit) => drop(tokio::spawn(store_apart(
                self.db.clone(),
                vec![call],
                permit,
            ))),
            None => self.small.send(call).await.map_err(|_| closed())?,
        }
        told.await.map_err(|_| closed())?
    }

    /// The digest and the response of the call that took this key.
    pub(crate) async fn earlier(
        &self,
        receipt: &Receipt,
    ) -> Result<Option<(Vec<u8>, Vec<u8>)>, QueryError> {
        let query = sqlx::query!(
            "select digest, response from sluice.requests where submitter = $1 and key = $2",
            receipt.submitter,
            receipt.key,
        );
        let found = query.fetch_optional(&self.db).await?;
        Ok(found.map(|row| (row.digest, row.response)))
    }
}

/// If one call is refused or must wait for a lock, each namespace's calls go on by themselves.
async fn share_transactions(
    db: PgPool,
    mut calls: mpsc::Receiver<Call>,
    apart: Arc<FairSemaphore>,
) {
    let mut together = Vec::new();
    while calls.recv_many(&mut together, MOST_CALLS_TOGETHER).await > 0 {
        let mut together = mem::take(&mut together);
        together.retain(|call| !call.caller.is_closed());
        match store(&db, BEGIN_SHARED, &together).await {
            Err(error) if error.is_refusal() || error.is_lock_timeout() => {
                let mut namespaces = BTreeMap::<String, Vec<_>>::new();
                for call in together {
                    let namespace = call.work.namespace().into();
                    namespaces.entry(namespace).or_default().push(call);
                }
                for (namespace, calls) in namespaces {
                    let (db, apart) = (db.clone(), apart.clone());
                    tokio::spawn(async move {
                        let permit = apart.take(&namespace).await;
                        store_apart(db, calls, permit).await;
                    });
                }
            }
            outcome => answer(together, outcome),
        }
    }
}

/// Only the calls that Postgres refuses fail.
async fn store_apart(db: PgPool, mut calls: Vec<Call>, _permit: Permit) {
    calls.retain(|call| !call.caller.is_closed());
    match store(&db, "begin", &calls).await {
        Err(error) if error.is_refusal() && calls.len() > 1 => {
            for call in calls {
                let alone = vec![call];
                let outcome = store(&db, "begin", &alone).await;
                answer(alone, outcome);
            }
        }
        outcome => answer(calls, outcome),
    }
}

fn answer(calls: Vec<Call>, outcomes: Result<Vec<Stored>, QueryError>) {
    let mut outcomes = outcomes.map(Vec::into_iter);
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
async fn store(
    db: &PgPool,
    begin: &'static str,
    asked: &[Call],
) -> Result<Vec<Stored>, QueryError> {
    let is_abandoned = || asked.iter().all(|call| call.caller.is_closed());
    if is_abandoned() {
        return Ok(Vec::new());
    }
    let calls: &[&Work] = &Vec::from_iter(asked.iter().map(|call| &call.work));
    let count: usize = calls.iter().map(|it| it.jobs()).sum();
    let mut db = db.begin_with(begin).await?;
    let ids = new_ids(&mut *db, count).await?;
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
                call.submissions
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
        let (mut results, mut joint_id) = (Vec::with_capacity(call.submissions.len()), None);
        for submission in &call.submissions {
            let job_ids: Vec<_> = ids.by_ref().take(submission.jobs()).collect();
            let mut job = submission.job.clone();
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
    let insert = batch! {
        for (&(submitter, key), (digest, response)) in &keyed;
        write {
            "submitter": "text" = submitter,
            "key": "text" = key,
            "digest": "bytea" = &digest[..],
            "response": "bytea" = response.encode_to_vec(),
        }
        sql {
            "insert into sluice.requests (" COLUMNS ") select " VALUES " from " ROWS "
             on conflict do nothing returning submitter, key"
        }
    };
    let granted = insert.query.map(|row| (row.submitter, row.key));
    let granted = granted.fetch_all(db).await?;
    Ok(granted.into_iter().collect())
}

/// Writes the submissions, their jobs, and those jobs' dependencies and first transitions.
async fn insert(db: &mut PgConnection, rows: &[(&CheckedSubmission, &[i64])]) -> sqlx::Result<()> {
    let all_ids = Vec::from_iter(rows.iter().flat_map(|(_, ids)| ids.iter().copied()));
    let with_offsets = rows.iter().scan(0, |offset: &mut usize, &(it, ids)| {
        Some((it, ids, mem::replace(offset, *offset + ids.len())))
    });
    // Each row of the batch is a submission, so that its labels are sent and parsed only once.
    // Its jobs are a slice of `$1`, and all have its COLUMNS.
    let insert = batch! {
        for (it, ids, offset) in with_offsets;
        parameters [&all_ids];
        write {
            "submission": "int8" = ids.first().copied(),
            "cluster": "text" = it.job.cluster.as_str(),
            "roams": "text[]" =
                (it.clusters.len() > 1).then(|| Vec::from_iter(it.clusters.iter().map(ClusterName::as_str))),
            "lane": "int8" = it.shelf.0,
            "kind": "text" = it.job.kind.as_str(),
            "namespace": "text" = it.job.namespace.as_str(),
            "labels": "jsonb" = Json(&it.job.labels),
            "queue": "text" = it.job.queue.as_str(),
            "priority": "int4" = it.job.priority,
            "pods": "int4" = it.job.pods,
            "spec": "bytea" = &*it.encoded_spec,
            "submitter": "text" = it.job.submitter.as_str(),
            "time_limit": "interval" = it.job.time_limit.and_then(|limit| Duration::try_from(limit).ok()),
            "submitted_at": "timestamptz" = it.job.submit_time.and_then(Timestamp::from_proto),
            "state": "state" = it.obstacle.as_ref().map_or(State::Pending, |_| State::New),
            "reason_code": "text" = it.obstacle.as_ref().map_or(ReasonCode::Behind, |it| it.code).as_str(),
            "reason_message": "text" = it.obstacle.as_ref().map_or(STORED, Reason::message),
        }
        read {
            "skipped": "int8" = offset,
            "jobs": "int8" = ids.len(),
            "is_array": "bool" = it.array_size.is_some(),
            "name": "text" = it.name.as_str(),
            "secret": "text" = format!("{:024x}", rand::random::<u128>() >> 32),
            "manifest": "bytea" = &*it.manifest,
            "identity": "bytea" = &*it.submitter,
            "after": "text[]" = Vec::from_iter(it.spec.after.iter().map(String::as_str)),
        }
        sql {
            "with submitted as materialized (select * from " ROWS "), job as (
                 select " COLUMNS ", name, secret, after, id, case when is_array then rank - 1 end as array_index
                 from submitted, unnest(($1::int8[])[skipped + 1 : skipped + jobs]) with ordinality as it(id, rank)
             ), submissions as (
                 insert into sluice.submissions (id, manifest, submitter, spec, jobs)
                 select submission, manifest, identity, spec, jobs from submitted
             ), jobs as (
                 insert into sluice.jobs (" COLUMNS ",
                     id, array_index, workload, name, pools_tried, attempt, failed_pods, closed, shelved)
                 select " VALUES ",
                     id, array_index, to_hex(id) || '-' || secret, concat_ws('-', name, array_index), '{}', 1, 0, false, true
                 from job as new
             ), dependencies as (
                 insert into sluice.dependencies (job_id, name)
                 select distinct id, unnest(after) from job where after <> '{}'
             )
             insert into sluice.transitions (job_id, at, step, attempt, from_state, to_state, reason, position)
             select id, submitted_at + step * interval '1 microsecond', step, 1, from_state, to_state,
                    case when state = 'new' then reason_code || ': ' || reason_message end,
                    (select sluice.log_position())
             from job join (values (0, null::sluice.state, 'new'::sluice.state), (1, 'new', 'pending'))
                 as steps(step, from_state, to_state) on step = 0 or state = 'pending'"
        }
    };
    insert.write_any(&mut *db).await?;

    // The counts come last, since a leader that takes jobs from a shelf must wait for its row.
    let count = batch! {
        for &(it, ids) in rows;
        read {
            "shelf": "int8" = it.shelf.0,
            "cluster": "text" = it.job.cluster.as_str(),
            "queue": "text" = it.job.queue.as_str(),
            "jobs": "int8" = ids.len(),
        }
        sql {
            "with counted as (
                 insert into sluice.shelves (lane, cluster, queue, jobs)
                 select shelf, min(cluster), min(queue), sum(jobs) from " ROWS " group by shelf order by shelf
                 on conflict (lane) do update set jobs = shelves.jobs + excluded.jobs
             )
             select pg_notify('sluice', 'shelves')"
        }
    };
    count.write_any(db).await.map(drop)
}

/// Makes a call's jobs the parties to a joint reservation.
async fn join(
    db: &mut PgConnection,
    terms: JointTerms,
    response: &v1::BatchSubmitJobsResponse,
) -> sqlx::Result<()> {
    let parties = response
        .results
        .iter()
        .flat_map(|it| it.job_ids.first().copied());
    let join = sqlx::query!(
        "with joint as (
             insert into sluice.joints (id, quorum, hold_timeout, retry_interval, ends_at)
             values (($1::int8[])[1], $2, $3, $4, now() + $5::interval)
         )
         update sluice.jobs set joint = $1[1] where id = any($1)",
        &Vec::from_iter(parties),
        terms.quorum,
        Interval::from(terms.hold_timeout),
        Interval::from(terms.retry_interval),
        Interval::from(terms.lifetime),
    );
    join.execute(db).await.map(drop)
}
