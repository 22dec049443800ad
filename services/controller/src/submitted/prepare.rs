//! Trying a submission on the cluster, and saying what job it would be.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use futures::{StreamExt, stream};
use http::HeaderValue;
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use serde_json::{Value, json};
use sluice_controller_core::{Controller, Digester, Object, OwnerId, Trial, Verdict};
use sluice_kubelet::Rehearsals;
use sluice_model::{
    Attempt, AttemptToken, JobId, JobSpec, PoolName, Reason, ReasonCode, WorkloadKind,
};
use sluice_proto::internal::{self, PrepareRequest, PrepareResponse, manifests_server::Manifests};
use sluice_runtime::{Service, fair::Permits, require_peer};
use sluice_workloads::{BatchJob, anonymous_pod, keys, limits, pod_charge};
use tokio::sync::{mpsc, oneshot};
use tonic::{Request, Response, Status};

use super::{
    checks,
    endpoint::Endpoint,
    guess,
    refusal::{Fault, Refusal},
    render::{Part, Stamp, Work},
    scrub::scrub,
};
use crate::{config::Config, kubernetes::sizing};

const TIMEOUT: Duration = Duration::from_secs(20);
const MOST_AT_ONCE: usize = 32;
const PARTS_AT_ONCE: usize = 4;
const MOST_FAULTS: usize = 50;
/// Long enough for a new namespace to get its service account, and to reach the watch.
const BRIEFLY: ConstantBuilder = ConstantBuilder::new()
    .with_delay(Duration::from_millis(100))
    .with_max_times(10);

/// A question for [`Controller::judge`]. The answer is absent if it has not heard of the namespace.
pub type Inquiry = (Trial, oneshot::Sender<Option<Verdict>>);

/// One pod of each part as admission leaves it, with how many there are to be.
type Admitted = Vec<(Pod, u32)>;

enum Stop {
    /// Each with the index of its part.
    Refused(Vec<(usize, Fault)>),
    Undecided(Status),
}

impl From<Status> for Stop {
    fn from(status: Status) -> Self {
        Self::Undecided(status)
    }
}

fn refuse_for(faults: Vec<(usize, Fault)>) -> Result<(), Stop> {
    match faults.is_empty() {
        true => Ok(()),
        false => Err(Stop::Refused(faults)),
    }
}

fn unreadable() -> Status {
    Status::internal("cannot read an object that the API server accepts")
}

/// Tries submissions.
pub struct Preparer {
    digester: Digester,
    keep_finished: Duration,
    client: Client,
    /// Has none of the controller's credentials.
    bare_client: Option<Client>,
    driver: mpsc::Sender<Inquiry>,
    permits: Permits,
    /// Absent without Slurm.
    rehearsals: Option<Rehearsals>,
}

/// One submission, and its caller's credentials.
struct Case<'a> {
    preparer: &'a Preparer,
    work: Work,
    /// Absent for a caller of another cluster, whose token would mean nothing here.
    caller: Option<HeaderValue>,
}

impl Preparer {
    /// Whoever owns the controller must answer the inquiries.
    pub fn new(
        config: &Config,
        client: Client,
        controller: &Controller,
    ) -> (Self, mpsc::Receiver<Inquiry>) {
        let (driver, inquiries) = mpsc::channel(MOST_AT_ONCE);
        let preparer = Self {
            digester: controller.digester().clone(),
            keep_finished: config.keep_finished,
            client,
            bare_client: None,
            driver,
            permits: Permits::new(MOST_AT_ONCE),
            rehearsals: None,
        };
        (preparer, inquiries)
    }

    /// Lets it try pods as their callers, and on Slurm.
    pub(crate) fn with(self, bare_client: Client, rehearsals: Option<Rehearsals>) -> Self {
        Self {
            bare_client: Some(bare_client),
            rehearsals,
            ..self
        }
    }

    /// What job a manifest would be, or what is wrong with it.
    pub async fn decide(&self, asked: PrepareRequest) -> Result<PrepareResponse, Status> {
        let decision = tokio::time::timeout(TIMEOUT, async {
            let _permit = self.permits.acquire(&asked.namespace).await;
            self.open(asked)?.decide().await
        });
        let late = |_| Status::unavailable("the cluster did not try the manifest in time");
        let (spec, faults) = match decision.await.map_err(late)? {
            Ok(spec) => (Some((&spec).into()), Vec::new()),
            Err(Stop::Refused(faults)) => (None, faults),
            Err(Stop::Undecided(status)) => return Err(status),
        };
        let faults = faults.into_iter().take(MOST_FAULTS).map(encode).collect();
        Ok(PrepareResponse { spec, faults })
    }

    fn open(&self, asked: PrepareRequest) -> Result<Case<'_>, Status> {
        let caller = HeaderValue::try_from(format!("Bearer {}", asked.token)).ok();
        let mut caller = caller.ok_or_else(|| Status::unauthenticated("the token is not text"))?;
        caller.set_sensitive(true);
        let caller = Some(caller).filter(|_| !asked.token.is_empty());
        // No job has this id or this attempt, so no object has the fallback name.
        let stamp = Stamp {
            attempt_token: AttemptToken {
                token: "trial".into(),
                attempt: Attempt(0),
            },
            job_id: JobId(0),
            submitter: None,
            array_index: None,
            trace: None,
            keep_finished: self.keep_finished,
        };
        let work = Work::read(asked.namespace, asked.name, asked.manifest, stamp);
        Ok(Case {
            preparer: self,
            work: work.map_err(Status::invalid_argument)?,
            caller,
        })
    }

    async fn judge(&self, trial: &Trial) -> Result<Verdict, Status> {
        let ask = || async {
            let (reply, answer) = oneshot::channel();
            self.driver.send((trial.clone(), reply)).await.ok();
            answer.await.ok().flatten().ok_or(())
        };
        let verdict = ask.retry(BRIEFLY).await;
        verdict.map_err(|()| Status::unavailable("the controller has not seen the namespace yet"))
    }
}

impl Case<'_> {
    async fn decide(&self) -> Result<JobSpec, Stop> {
        let work = &self.work;
        let mut digester = self.preparer.digester.clone();
        let parts = || work.parts.iter().enumerate();
        let mut faults =
            Vec::from_iter(checks::namespace(work, digester.managed()).map(|it| (0, it)));
        for (number, part) in parts() {
            faults.extend(checks::part(work, part).into_iter().map(|it| (number, it)));
        }
        refuse_for(faults)?;

        let ((trial, pods), is_suspended) = match (work.kind, &work.parts[..]) {
            (WorkloadKind::Suspendable, [job]) => (
                self.try_job(job, &digester).await?,
                job.written["spec"]["suspend"] == true,
            ),
            _ => (self.try_pods(&mut digester).await?, false),
        };
        let mut verdict = self.preparer.judge(&trial).await?;
        let bound = parts().filter(|(_, part)| !verdict.is_managed && work.names_a_node(part));
        let bound = bound.map(|(number, _)| (number, checks::unconverted_node_name(work)));
        let obstacle = verdict.obstacle.map(|reason| Fault {
            forbidden: reason.code == ReasonCode::ResourceQuota,
            ..Fault::new("", reason.message())
        });
        let excess = || limits::gang_excess(&verdict.spec.roles).map(|it| Fault::new("", it));
        let obstacle = obstacle.or_else(excess);
        refuse_for(bound.chain(obstacle.map(|fault| (0, fault))).collect())?;
        (self.rehearse(&mut verdict.spec, &verdict.slurm_pools, &pods)).await?;
        Ok(JobSpec {
            hold: verdict.spec.hold || is_suspended,
            is_gang: verdict.spec.is_gang || work.kind == WorkloadKind::Group,
            // That of a dry run is nobody's.
            trace: None,
            ..verdict.spec
        })
    }

    /// Takes the Slurm pools that would refuse a job off its list, and refuses it if none is left.
    async fn rehearse(
        &self,
        spec: &mut JobSpec,
        pools: &[PoolName],
        pods: &Admitted,
    ) -> Result<(), Stop> {
        let Some(rehearsals) = &self.preparer.rehearsals else {
            return Ok(());
        };
        let mut faults = Vec::new();
        for pool in pools {
            if let Some((part, why)) = Box::pin(rehearsals.refusal(pool, spec, pods)).await {
                let why = format!("the pool {pool} would refuse it: {why}");
                faults.push((part, Fault::new("", why)));
                spec.pools.retain(|it| it != pool);
            }
        }
        match spec.pools.is_empty() {
            true => refuse_for(faults),
            false => Ok(()),
        }
    }

    async fn try_pods(&self, digester: &mut Digester) -> Result<(Trial, Admitted), Stop> {
        let work = &self.work;
        let tries = work.parts.iter().enumerate().map(|(number, part)| {
            let last = part.count - 1;
            let names = work.names(part, last);
            self.try_pod(number, part, names.map(|it| work.render(part, last, &it)))
        });
        let tries = stream::iter(tries.collect::<Vec<_>>()).buffered(PARTS_AT_ONCE);
        let outcomes: Vec<_> = tries.collect().await;
        let (mut pods, mut admitted, mut faults) = (Vec::new(), Vec::new(), Vec::new());
        for (outcome, part) in outcomes.into_iter().zip(&work.parts) {
            match outcome {
                Ok(mut pod) => {
                    let spec = &*pod.spec.get_or_insert_default();
                    let digest = digester.pod(&pod.metadata, spec, &Default::default(), false);
                    pods.push((digest, pod_charge(spec), part.count));
                    admitted.push((pod, part.count));
                }
                Err(Stop::Refused(more)) => faults.extend(more),
                Err(undecided) => return Err(undecided),
            }
        }
        refuse_for(faults)?;
        Ok((Trial::Pods(pods), admitted))
    }

    async fn try_job(&self, part: &Part, digester: &Digester) -> Result<(Trial, Admitted), Stop> {
        let work = &self.work;
        let jobs = Endpoint::new(&self.preparer.client, work.kind, &work.namespace);
        let forms = work.names(part, 0).map(|name| work.render(part, 0, &name));
        let object = match dry_run(&jobs, &forms).await {
            Ok(admitted) => admitted,
            Err(Refusal::QuotaFull(_)) => forms[0].clone(),
            // It is the controller that asked, so neither is the caller's fault.
            Err(Refusal::Denied(_) | Refusal::Unauthenticated) => {
                let advice = "the controller may not create Jobs; upgrade the Helm release";
                return Err(Status::unavailable(advice).into());
            }
            Err(refusal) => return Err(self.stop(refusal, 0, part, "")),
        };
        let spec = work.pod_of(&object)["spec"].clone();
        let mut job: Object = guess::typed(object).ok_or_else(unreadable)?;
        let template = guess::typed(job.data["spec"]["template"].clone()).ok_or_else(unreadable)?;
        let metadata = anonymous_pod(&job.metadata, template).metadata;
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
        let pod = self.try_pod(0, part, [pod]).await?;
        // The webhook has told who the caller is.
        let marks = pod.metadata.annotations.iter().flatten();
        let submitter = marks.filter(|(key, _)| *key == keys::SUBMITTER);
        let submitter = submitter.map(|(key, user)| (key.clone(), user.clone()));
        (job.metadata.annotations.get_or_insert_default()).extend(submitter);
        let (id, digest) = (
            OwnerId::of(&job.metadata),
            digester.job(&BatchJob, &job, false),
        );
        let size = digester.size(pod.clone());
        Ok((Trial::Job(id, digest.into(), size.into()), vec![(pod, 1)]))
    }

    /// As the caller.
    async fn try_pod<const N: usize>(
        &self,
        number: usize,
        part: &Part,
        forms: [Value; N],
    ) -> Result<Pod, Stop> {
        let (preparer, work) = (self.preparer, &self.work);
        let pods = |client| Endpoint::new(client, WorkloadKind::Pod, &work.namespace);
        let pods = match (&self.caller, &preparer.bare_client) {
            (Some(caller), Some(bare)) => pods(bare).authorized_by(caller),
            (Some(_), None) => return Err(Status::unimplemented("cannot act as a caller").into()),
            (None, _) => pods(&preparer.client),
        };
        let pod: Pod = match dry_run(&pods, &forms).await {
            Ok(admitted) => guess::typed(admitted).ok_or_else(unreadable)?,
            Err(Refusal::QuotaFull(_)) => {
                let written = forms.into_iter().next().and_then(guess::typed);
                let mut pod = written.ok_or_else(unreadable)?;
                let namespace = work.namespace.as_str().into();
                let defaults = sizing::defaults(preparer.client.clone(), &namespace).await;
                guess::admit(&mut pod, &defaults);
                pod
            }
            Err(refusal) => return Err(self.stop(refusal, number, part, work.pod_path())),
        };
        // Admission may have added to it.
        let excess = |spec| checks::excesses(&pod.metadata, spec, work.pod_path());
        let excesses = pod.spec.iter().flat_map(excess);
        refuse_for(excesses.map(|fault| (number, fault)).collect())?;
        let managed = preparer.digester.managed();
        let fault = match &pod.spec {
            Some(spec) if spec.node_name.iter().any(|node| !node.is_empty()) => {
                checks::unconverted_node_name(work)
            }
            Some(spec) if managed.includes(&pod.metadata, spec) => return Ok(pod),
            _ => Fault::forbidden(
                &format!("{}spec.schedulerName", work.pod_path()),
                "the cluster's admission gives this pod to another scheduler; use another namespace",
            ),
        };
        Err(Stop::Refused(vec![(number, fault)]))
    }

    /// `path` leads from the part to the object that was refused.
    fn stop(&self, refusal: Refusal, number: usize, part: &Part, path: &str) -> Stop {
        let undecided = |why: &str| {
            let why = scrub(&self.work, why);
            Status::unavailable(format!("cannot try the manifest on the cluster: {why}")).into()
        };
        let faults = match refusal {
            Refusal::Faults(faults) => faults,
            Refusal::Denied(why) => vec![Fault::forbidden("", &why)],
            Refusal::Unauthenticated => {
                return Status::unauthenticated("the cluster does not accept the token").into();
            }
            Refusal::NameTaken => return undecided("every name that was tried is in use"),
            Refusal::Passing(why) | Refusal::QuotaFull(why) => return undecided(&why),
        };
        let added_env = self.work.env(part, 0).len();
        let faults = faults.into_iter().map(|it| it.relocated(path, added_env));
        Stop::Refused(faults.map(|fault| (number, fault)).collect())
    }
}

/// Tries the first of an object's forms whose name is free.
async fn dry_run(endpoint: &Endpoint<'_>, forms: &[Value]) -> Result<Value, Refusal> {
    for object in forms {
        let attempt = (|| endpoint.dry_run(object)).retry(BRIEFLY);
        match attempt.when(|it| matches!(it, Refusal::Passing(_))).await {
            Err(Refusal::NameTaken) => {}
            outcome => return outcome,
        }
    }
    Err(Refusal::NameTaken)
}

fn encode((part, fault): (usize, Fault)) -> internal::ManifestFault {
    // Both quote users' text, which a reason bounds and makes safe for a terminal.
    let tidy = |text| Reason::new(ReasonCode::PodsRefused, text).message().into();
    internal::ManifestFault {
        part: u32::try_from(part).unwrap_or(u32::MAX),
        field: tidy(fault.field),
        description: tidy(fault.description),
        forbidden: fault.forbidden,
    }
}

#[tonic::async_trait]
impl Manifests for Preparer {
    async fn prepare(
        &self,
        request: Request<PrepareRequest>,
    ) -> Result<Response<PrepareResponse>, Status> {
        require_peer(&request, &[Service::Queue])?;
        self.decide(request.into_inner()).await.map(Response::new)
    }
}
