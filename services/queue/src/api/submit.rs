//! `SubmitJob` and `BatchSubmitJobs`: read, authorise, try on the cluster, admit to a queue, store.

mod admission;
mod budget;
mod draft;
mod dry_run;
mod joint;
mod routes;
mod trials;

use std::{
    collections::{BTreeMap, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;
use sha2::{Digest, Sha256};
use sluice_model::{ClusterName, JobSpec, Lifetime, Reason, ReasonCode, State, Trace};
use sluice_proto::{
    internal,
    v1::{self, BatchSubmitJobsRequest, BatchSubmitJobsResponse},
};
use sluice_runtime::now;
use tonic::Status;

use self::{
    admission::Admission,
    draft::Draft,
    trials::{Trials, Tried},
};
use super::{
    access::{Access, Token, Verb},
    controllers::Controllers,
    errors::{exhausted, invalid, missing},
};
use crate::{
    Config,
    fair_semaphore::FairSemaphore,
    job::Shelf,
    store::{
        self, CheckedSubmission, DryRuns, Intake, QueryError, Receipt, Stored, Timestamp, Work,
    },
    telemetry,
};

const MOST_SUBMISSIONS: usize = 1000;
const MOST_JOBS: usize = 100_000;
const LONGEST_KEY: usize = 128;
const TRIALS_AT_ONCE: usize = 8;
/// A larger request is parsed on another thread, so that it keeps no other call waiting.
const MOST_BYTES_READ_IN_PLACE: usize = 16 << 10;

/// Half of the 1,024 calls, of any kind, that a replica takes at once.
const MOST_CALLS_FOR_EACH_NAMESPACE: usize = 512;

pub(super) struct Submissions {
    access: Arc<Access>,
    home_cluster: String,
    /// The calls in progress, by namespace.
    calls: Arc<FairSemaphore>,
    /// The large requests that are being parsed, by user, since their namespaces are not yet known.
    readings: Arc<FairSemaphore>,
    /// The dry runs in progress, by namespace.
    dry_run_permits: Arc<FairSemaphore>,
    trials: Trials,
    admission: Admission,
    intake: Intake,
    dry_runs: DryRuns,
}

impl Submissions {
    pub(super) fn new(
        access: Arc<Access>,
        controllers: Arc<Controllers>,
        admission: store::Admission,
        intake: Intake,
        dry_runs: DryRuns,
        config: &Config,
    ) -> Self {
        let cluster = ClusterName::from(config.home_cluster.as_str());
        Self {
            access,
            home_cluster: config.home_cluster.clone(),
            calls: FairSemaphore::new(MOST_CALLS_FOR_EACH_NAMESPACE, 1024),
            readings: FairSemaphore::new(2, 4),
            dry_run_permits: FairSemaphore::new(4, 64),
            trials: Trials::new(controllers),
            admission: Admission::new(admission, cluster, config),
            intake,
            dry_runs,
        }
    }
}

/// A submission's place in its request, to name in errors.
#[derive(Clone, Copy)]
enum Path {
    Single,
    InBatch(usize),
}

impl std::fmt::Display for Path {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Single => f.write_str("submission"),
            Self::InBatch(index) => write!(f, "submissions[{index}]"),
        }
    }
}

struct Submitter {
    name: String,
    encoded: Arc<[u8]>,
}

impl Submissions {
    pub(super) async fn submit_one(
        &self,
        token: &Token,
        request: v1::SubmitJobRequest,
    ) -> Result<v1::SubmitJobResponse, Status> {
        let batch = BatchSubmitJobsRequest {
            submissions: vec![request.submission.ok_or_else(|| missing("submission"))?],
            idempotency_key: request.idempotency_key,
            validate_only: request.validate_only,
            joint: None,
        };
        let mut response = self.submit(token, batch, |_| Path::Single).await?;
        Ok(response.results.pop().unwrap_or_default())
    }

    pub(super) async fn submit_batch(
        &self,
        token: &Token,
        request: BatchSubmitJobsRequest,
    ) -> Result<BatchSubmitJobsResponse, Status> {
        if !(1..=MOST_SUBMISSIONS).contains(&request.submissions.len()) {
            let rule = format!(
                "must have 1 to {MOST_SUBMISSIONS}; send more in several calls, or as an array"
            );
            return Err(invalid("submissions", rule));
        }
        self.submit(token, request, Path::InBatch).await
    }

    async fn submit(
        &self,
        token: &Token,
        mut request: BatchSubmitJobsRequest,
        path: fn(usize) -> Path,
    ) -> Result<BatchSubmitJobsResponse, Status> {
        let (key, is_dry) = (
            std::mem::take(&mut request.idempotency_key),
            request.validate_only,
        );
        if key.len() > LONGEST_KEY || !key.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            let rule =
                format!("must be at most {LONGEST_KEY} printable ASCII characters, such as a UUID");
            return Err(invalid("idempotency_key", rule));
        }
        let joint = request
            .joint
            .map(|terms| joint::read(terms, &request.submissions))
            .transpose()?;
        let is_keyed = !key.is_empty() && !is_dry;
        let is_small = request.encoded_len() <= MOST_BYTES_READ_IN_PLACE;
        let read = move || {
            let digest = is_keyed.then(|| Sha256::digest(request.encode_to_vec()).into());
            let drafts = request.submissions.into_iter().enumerate();
            let drafts = drafts.map(|(index, submission)| Draft::read(submission, path(index)));
            Ok::<_, Status>((digest, budget::gather(drafts)?))
        };
        // Nothing is parsed for a stranger.
        self.access.know(token).await?;
        let (digest, drafts) = match is_small {
            true => read()?,
            false => {
                let (user, _) = self.access.identify(token).await?;
                let permit = self.readings.take(&user).await;
                let reading = tokio::task::spawn_blocking(move || {
                    let _permit = permit;
                    read()
                });
                (reading.await).map_err(|_| Status::internal("the request could not be read"))??
            }
        };
        if drafts.iter().map(Draft::jobs).sum::<usize>() > MOST_JOBS {
            let rule =
                format!("may make at most {MOST_JOBS} jobs in all; send the rest in another call");
            return Err(invalid("submissions", rule));
        }
        let submitter = self.submitter(token, &drafts).await?;
        let namespace = drafts.first().map(|it| it.namespace.clone());
        let namespace = namespace.unwrap_or_default();
        let _call = self.calls.try_take(&namespace).ok_or_else(|| {
            let message = format!(
                "the namespace {namespace} has {MOST_CALLS_FOR_EACH_NAMESPACE} submissions in \
                 progress; make fewer calls at once, or use batches"
            );
            exhausted(message, Duration::from_secs(1))
        })?;
        let receipt = digest.map(|digest| Receipt {
            submitter: submitter.name.clone(),
            key,
            digest,
        });

        let stored = async {
            let submissions = self
                .check_all(token, drafts, &submitter, is_dry, joint.is_some())
                .await?;
            budget::check_rows(&submissions, path)?;
            if is_dry {
                let _permit = self.dry_run_permits.take(&namespace).await;
                return dry_run::forecast(&self.dry_runs, submissions)
                    .await
                    .map(Stored::Now);
            }
            let work = Work {
                submissions,
                receipt: receipt.clone(),
                joint,
            };
            // Counted only once it has its permit, or calls that wait for one could all pass the limit.
            let permit = self.intake.permit_for(&work).await;
            self.admission.count_in(&work.submissions).await?;
            self.intake.store(work, permit).await.map_err(unstored)
        };
        // A repeat gets the first call's answer, even if the cluster or the queue would now refuse it.
        let failure = match stored.await {
            Ok(Stored::Now(response)) => return Ok(response),
            Ok(Stored::KeyIsTaken) => {
                Status::unavailable("idempotency_key: it has just expired; try again")
            }
            Err(failure) => failure,
        };
        match &receipt {
            Some(receipt) => self.replay(receipt).await?.ok_or(failure),
            None => Err(failure),
        }
    }

    /// Requires the right to submit in every namespace that is named.
    async fn submitter(&self, token: &Token, drafts: &[Draft]) -> Result<Submitter, Status> {
        let mut namespaces: Vec<_> = drafts.iter().map(|draft| &*draft.namespace).collect();
        namespaces.sort_unstable();
        namespaces.dedup();
        let mut identity = internal::Identity::default();
        for namespace in namespaces {
            identity = self
                .access
                .require(token, Verb::Create, Some(namespace))
                .await?;
        }
        Ok(Submitter {
            encoded: identity.encode_to_vec().into(),
            name: identity.name,
        })
    }

    /// Tries each unlike draft on its clusters, and admits it to its queue.
    async fn check_all(
        &self,
        token: &Token,
        drafts: Vec<Draft>,
        submitter: &Submitter,
        is_dry: bool,
        is_party: bool,
    ) -> Result<Vec<CheckedSubmission>, Status> {
        let Self {
            trials, admission, ..
        } = self;
        let mut unlike = BTreeMap::new();
        for (index, draft) in drafts.iter().enumerate().rev() {
            unlike.insert(draft.trial_key, index);
        }
        // In the request's order, so that the first fault is the one that is told.
        let mut firsts: Vec<_> = unlike.into_values().collect();
        firsts.sort_unstable();
        let mut attempts = Vec::new();
        for draft in firsts.into_iter().filter_map(|index| drafts.get(index)) {
            attempts.push(async move {
                let tried = trials
                    .try_out(&self.home_cluster, token, draft, &submitter.name)
                    .await?;
                let (queue, lifetime) = admission.queue_and_lifetime(draft, &tried.spec).await?;
                let tried = tried.in_queue(queue);
                let (tried, clusters) = self.route(token, draft, tried, is_party).await?;
                Ok::<_, Status>((draft.trial_key, (tried, clusters, lifetime)))
            });
        }
        let tried: HashMap<_, _> = stream::iter(attempts)
            .buffered(TRIALS_AT_ONCE)
            .try_collect()
            .await?;
        let (parent, time) = (token.trace(), Timestamp::from(now()).to_proto());
        let checked = |draft: Draft| {
            let (tried, clusters, lifetime) = tried.get(&draft.trial_key)?;
            let trace = match is_dry {
                true => None,
                false => telemetry::trace_submission(
                    parent.or(tried.spec.trace),
                    &draft.namespace,
                    &draft.name,
                ),
            };
            let mut checked = checked(draft, tried, trace, submitter, clusters);
            if is_party {
                // Its partners cannot wait for it to come to the front of a shelf.
                checked.shelf = Shelf(rand::random());
            }
            checked.job.submit_time = time;
            if let Lifetime::Limited(limit) = lifetime {
                checked.job.time_limit = (*limit).try_into().ok();
            }
            Some(checked)
        };
        Ok(drafts.into_iter().filter_map(checked).collect())
    }

    async fn replay(&self, receipt: &Receipt) -> Result<Option<BatchSubmitJobsResponse>, Status> {
        let earlier = self.intake.earlier(receipt).await;
        let Some((digest, response)) = earlier? else {
            return Ok(None);
        };
        if digest != receipt.digest {
            let message =
                "idempotency_key: it was used for a different request; give each request its own";
            return Err(Status::already_exists(message));
        }
        let response = BatchSubmitJobsResponse::decode(&*response);
        let mut response =
            response.map_err(|_| Status::internal("the first answer cannot be read"))?;
        response
            .results
            .iter_mut()
            .for_each(|result| result.replayed = true);
        Ok(Some(response))
    }
}

fn checked(
    draft: Draft,
    tried: &Tried,
    trace: Option<Trace>,
    submitter: &Submitter,
    clusters: &[ClusterName],
) -> CheckedSubmission {
    let Tried {
        mut spec,
        mut encoded_spec,
    } = tried.clone();
    // Drafts share a trial whatever their names.
    let family = match draft.array_size {
        Some(_) => draft.name.clone(),
        None => sluice_learner::stem(&draft.name),
    };
    let program = sluice_learner::program_of(&spec.similarity_keys);
    let similarity_keys = sluice_learner::similarity_keys(&family, program, &spec.submitter);
    if trace.is_some() || similarity_keys != spec.similarity_keys {
        let own = Arc::make_mut(&mut spec);
        (own.trace, own.similarity_keys) = (trace, similarity_keys);
        encoded_spec = internal::JobSpec::from(&*spec).encode_to_vec().into();
    }
    let obstacle = obstacle(&spec);
    let state = obstacle.as_ref().map_or(State::Pending, |_| State::New);
    CheckedSubmission {
        shelf: shelf(clusters, &draft.namespace, &spec),
        clusters: clusters.into(),
        job: v1::Job {
            name: draft.first_name(),
            namespace: draft.namespace,
            kind: draft.kind.as_str().into(),
            queue: spec.queue.to_string(),
            priority: spec.priority,
            state: v1::JobState::from(state).into(),
            submit_status: v1::SubmitStatus::from(state.submit_status()).into(),
            reason: obstacle.as_ref().map(Into::into),
            pods: i32::try_from(spec.pods()).unwrap_or(i32::MAX),
            attempt: 1,
            submitter: submitter.name.clone(),
            cluster: clusters
                .first()
                .map(ToString::to_string)
                .unwrap_or_default(),
            from_api: true,
            labels: draft.labels,
            array_index: draft.array_size.map(|_| 0),
            ..Default::default()
        },
        name: draft.name,
        array_size: draft.array_size,
        manifest: draft.manifest.encode_to_vec().into(),
        submitter: submitter.encoded.clone(),
        spec,
        encoded_spec,
        obstacle,
    }
}

/// Why the job cannot start yet. It says only what stays true while the job is shelved, where nobody would correct it.
pub(super) fn obstacle(spec: &JobSpec) -> Option<Reason> {
    if spec.hold {
        return Some(Reason::new(
            ReasonCode::Held,
            "it was submitted held: `sluice release` lets it go",
        ));
    }
    let after = (!spec.after.is_empty()).then(|| spec.after.join(", "))?;
    Some(Reason::new(
        ReasonCode::Dependency,
        format!("it comes after {after}"),
    ))
}

/// The key of the submitted jobs that can wait behind one another: they need the same, at
/// one priority, so what stops the first stops all. A build that hashes differently only begins new
/// shelves beside the old.
pub(super) fn shelf(clusters: &[ClusterName], namespace: &str, spec: &JobSpec) -> Shelf {
    let JobSpec {
        priority,
        queue_is_implied,
        hold,
        after,
        // The scheduling key covers these.
        queue: _,
        roles: _,
        minimum: _,
        lifetime: _,
        grace: _,
        may_reserve: _,
        topology: _,
        pools: _,
        preemption: _,
        min_resources: _,
        placeholders: _,
        service: _,
        quota_charge: _,
        // These have no say in whether a job can start.
        submitter: _,
        start_timeout: _,
        trace: _,
        suggested_nodes: _,
        is_gang: _,
        similarity_keys: _,
    } = spec;
    let mut hasher = DefaultHasher::new();
    (clusters, namespace, spec.scheduling_key()).hash(&mut hasher);
    (priority, queue_is_implied, hold, after).hash(&mut hasher);
    Shelf(hasher.finish().cast_signed())
}

/// What a caller is told when its jobs were not stored.
fn unstored(error: QueryError) -> Status {
    tracing::warn!(%error, "submitted jobs were not stored");
    if error.is_disk_full() {
        Status::resource_exhausted(
            "the database's disk is full, so nothing was queued; tell an operator",
        )
    } else if error.is_refusal() {
        invalid(
            "submission",
            "the database cannot store it; look for unusual characters or lengths in its labels, \
             and in your user name",
        )
    } else {
        Status::unavailable(
            "the database did not confirm it; try again with the same idempotency_key",
        )
    }
}
