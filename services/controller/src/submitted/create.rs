//! Creating one placed job's objects. Doing so again makes nothing twice.

use std::{
    collections::{HashMap, HashSet},
    sync::{Mutex, PoisonError},
    time::Duration,
};

use backon::{ExponentialBuilder, Retryable};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Client;
use prost::Message;
use sluice_controller_core::request::{Create, Outcome};
use sluice_model::{Attempt, JobId, Reason, ReasonCode, Trace, WorkloadKind};
use sluice_proto::internal::Identity;
use sluice_runtime::fair::Permits;
use sluice_workloads::{attempt_token, keys};
use tokio::time::Instant;

use super::{
    checks,
    endpoint::Endpoint,
    refusal::{Fault, Refusal},
    render::{Part, Stamp, Work},
    scrub::scrub,
};
use crate::{
    config::Config,
    kubernetes::{access, explain},
    telemetry,
};

const PODS_AT_ONCE: usize = 16;
/// How long a submitter's rights are taken on trust.
const TRUST: Duration = Duration::from_secs(1);
const REVIEW_TIMEOUT: Duration = Duration::from_secs(10);
const BRIEFLY: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_times(4);

/// An order to create, with its manifest read.
struct Commission {
    work: Work,
    submitter: Identity,
    /// Some of its objects may exist.
    repeated: bool,
    /// Whether the webhook sees its namespace.
    is_managed: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Failure {
    pub(super) reason: Reason,
    pub(super) lasting: bool,
}

impl Failure {
    pub(super) fn lasting(code: ReasonCode, message: &str) -> Self {
        let (reason, lasting) = (Reason::new(code, message), true);
        Self { reason, lasting }
    }

    pub(super) fn of(work: &Work, refusal: Refusal) -> Self {
        let passing = |code, message: &str| Self {
            lasting: false,
            ..Self::lasting(code, message)
        };
        let why = match refusal {
            Refusal::Faults(faults) => {
                let told = faults.iter().map(|fault| {
                    let description = scrub(work, &fault.description);
                    match fault.field.as_str() {
                        "" => description,
                        field => format!("{field}: {description}"),
                    }
                });
                let told = told.collect::<Vec<_>>().join("; ");
                return Self::lasting(ReasonCode::PodsRefused, &told);
            }
            Refusal::QuotaFull(why) => return passing(ReasonCode::ResourceQuota, &why),
            Refusal::NameTaken => "other objects have both of the names that it could have".into(),
            Refusal::Unauthenticated => "the API server does not know the controller".into(),
            Refusal::Denied(why) | Refusal::Passing(why) => scrub(work, &why),
        };
        passing(ReasonCode::PodsRefused, &why)
    }
}

pub(crate) struct Creator {
    client: Client,
    keep_finished: Duration,
    /// Bounds the objects being created, over all jobs.
    permits: Permits,
    /// When each encoded identity was last asked about and allowed, in each namespace.
    allowed: Mutex<HashMap<(Vec<u8>, String), Instant>>,
}

impl Creator {
    pub(crate) fn new(client: Client, config: &Config) -> Self {
        Self {
            client,
            permits: Permits::new(config.concurrent_writes.get().into()),
            keep_finished: config.keep_finished,
            allowed: Mutex::default(),
        }
    }

    pub(crate) async fn perform(&self, create: Create) -> Outcome {
        let (job, trace) = (create.creation.job_id, Trace::parse(&create.creation.trace));
        let outcome = telemetry::creating(trace, async {
            let read = self
                .read(create)
                .map_err(|why| Failure::lasting(ReasonCode::PodsRefused, why));
            self.create(&read?).await
        });
        let Err(Failure { reason, lasting }) = outcome.await else {
            return Outcome::Done;
        };
        tracing::info!(job, code = %reason.code, lasting, "cannot create a job");
        Outcome::NotCreated { reason, lasting }
    }

    fn read(&self, create: Create) -> Result<Commission, &'static str> {
        let Create {
            attempt_token,
            creation,
            is_managed,
        } = create;
        let submitter = creation.submitter.ok_or("its submitter is not known")?;
        let stamp = Stamp {
            attempt_token,
            job_id: JobId(creation.job_id),
            submitter: Some(submitter.name.clone()),
            array_index: creation.array_index,
            trace: Trace::parse(&creation.trace),
            keep_finished: self.keep_finished,
        };
        Ok(Commission {
            work: Work::read(creation.namespace, creation.name, creation.manifest, stamp)?,
            submitter,
            repeated: creation.repeated,
            is_managed,
        })
    }

    async fn create(&self, commission: &Commission) -> Result<(), Failure> {
        let work = &commission.work;
        if !commission.is_managed && work.parts.iter().any(|part| work.names_a_node(part)) {
            let faults = vec![checks::unconverted_node_name(work)];
            return Err(Failure::of(work, Refusal::Faults(faults)));
        }
        // A Job outlives the attempt that it was made for.
        let may_be_older = work.kind == WorkloadKind::Suspendable
            && work.stamp.attempt_token.attempt > Attempt::FIRST;
        let mut some_may_exist = commission.repeated || may_be_older;
        let attempt = || self.attempt(commission, std::mem::replace(&mut some_may_exist, true));
        let is_passing =
            |failure: &Failure| !failure.lasting && failure.reason.code == ReasonCode::PodsRefused;
        attempt.retry(BRIEFLY).when(is_passing).await
    }

    async fn attempt(&self, commission: &Commission, some_may_exist: bool) -> Result<(), Failure> {
        let Commission {
            work, submitter, ..
        } = commission;
        let failed = |refusal| Failure::of(work, refusal);
        let allowed = self.may_create(submitter, &work.namespace).await;
        if !allowed.map_err(failed)? {
            let (user, namespace) = (&submitter.name, &work.namespace);
            let message = format!("{user} may no longer create pods in the namespace {namespace}");
            return Err(Failure::lasting(ReasonCode::Unauthorized, &message));
        }
        self.create_all(work, some_may_exist).await.map_err(failed)
    }

    async fn may_create(&self, submitter: &Identity, namespace: &str) -> Result<bool, Refusal> {
        let key = (submitter.encode_to_vec(), namespace.to_owned());
        let allowed = || self.allowed.lock().unwrap_or_else(PoisonError::into_inner);
        let asked = Instant::now();
        if allowed().get(&key).is_some_and(|at| at.elapsed() < TRUST) {
            return Ok(true);
        }
        let review = access::may_create_pods(&self.client, submitter, namespace);
        let status = match tokio::time::timeout(REVIEW_TIMEOUT, review).await {
            Ok(review) => review.map_err(|error| explain(&error)),
            Err(elapsed) => Err(elapsed.to_string()),
        };
        let unknown = |why| Refusal::Passing(format!("cannot check its submitter's rights: {why}"));
        let status = status.map_err(unknown)?;
        if status.allowed {
            let mut allowed = allowed();
            allowed.retain(|_, at| at.elapsed() < TRUST);
            allowed.insert(key, asked);
        } else if let Some(why) = status.evaluation_error
            && status.denied != Some(true)
        {
            return Err(unknown(why));
        }
        Ok(status.allowed)
    }

    async fn create_all(&self, work: &Work, some_may_exist: bool) -> Result<(), Refusal> {
        let endpoint = Endpoint::new(&self.client, work.kind, &work.namespace);
        let mut made = HashSet::new();
        // One may have its fallback name, although its namesake has gone since.
        if some_may_exist {
            let selector = format!("{}={}", keys::JOB_ID, work.stamp.job_id);
            let found = endpoint.labelled(&selector).await?.into_iter();
            made.extend(found.filter(|it| is_ours(work, it)).flat_map(|it| it.name));
        }
        if work.kind == WorkloadKind::Suspendable && !made.is_empty() {
            return Ok(());
        }
        let mut missing = Vec::new();
        for part in &work.parts {
            let is_missing = |i: &u32| !work.names(part, *i).iter().any(|it| made.contains(it));
            for index in (0..part.count).filter(is_missing) {
                missing.push(self.create_one(&endpoint, work, part, index));
            }
        }
        let outcomes = stream::iter(missing).buffer_unordered(PODS_AT_ONCE);
        outcomes.try_collect().await
    }

    async fn create_one(
        &self,
        endpoint: &Endpoint<'_>,
        work: &Work,
        part: &Part,
        index: u32,
    ) -> Result<(), Refusal> {
        let _permit = self.permits.acquire(&work.namespace).await;
        for name in work.names(part, index) {
            match endpoint.create(&work.render(part, index, &name)).await {
                Err(Refusal::NameTaken) => {}
                Err(Refusal::Faults(faults)) => {
                    let added_env = work.env(part, index).len();
                    let relocated = |fault: Fault| fault.relocated("", added_env);
                    return Err(Refusal::Faults(faults.into_iter().map(relocated).collect()));
                }
                outcome => return outcome,
            }
            let namesake = endpoint.get(&name).await?;
            if namesake.is_some_and(|namesake| is_ours(work, &namesake)) {
                return Ok(());
            }
        }
        Err(Refusal::NameTaken)
    }
}

pub(super) fn is_ours(work: &Work, object: &ObjectMeta) -> bool {
    let ours = &work.stamp.attempt_token;
    attempt_token(object).is_some_and(|its| match work.kind {
        WorkloadKind::Suspendable => its.token == ours.token,
        _ => its == *ours,
    })
}
