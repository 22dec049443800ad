//! Has the controller try drafts on the cluster. Like drafts that come together share a trial.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use prost::Message;
use sluice_model::{JobSpec, QueueName};
use sluice_proto::internal::{self, manifests_client::ManifestsClient};
use tonic::{Code, Status};

use super::draft::Draft;
use crate::{
    api::{access::Token, controllers::Controllers, errors::violated, memo::Memo},
    fair_semaphore::FairSemaphore,
};

/// How long a change of the cluster's policies may go unnoticed here. Pods meet them when created.
const KEEP: Duration = Duration::from_secs(1);
const MOST_REMEMBERED: usize = 1024;
/// More would only wait in the controller, and use up the calls that it takes at once.
const AT_ONCE_FOR_EACH_NAMESPACE: usize = 32;
const AT_ONCE_IN_ALL: usize = 128;

#[derive(Clone)]
pub(super) struct Tried {
    pub(super) spec: Arc<JobSpec>,
    pub(super) encoded_spec: Arc<[u8]>,
}

impl Tried {
    pub(super) fn of(spec: JobSpec) -> Self {
        Self {
            encoded_spec: internal::JobSpec::from(&spec).encode_to_vec().into(),
            spec: Arc::new(spec),
        }
    }

    pub(super) fn in_queue(self, queue: QueueName) -> Self {
        match self.spec.queue == queue {
            true => self,
            false => Self::of(JobSpec {
                queue,
                ..Arc::unwrap_or_clone(self.spec)
            }),
        }
    }
}

/// The cluster, and the hashes of the caller's token and of the draft.
type Key = (String, [u8; 32], [u8; 32]);

#[derive(Clone)]
enum Failure {
    Refused(Vec<internal::ManifestFault>),
    Unanswered,
}

pub(super) struct Trials {
    controllers: Arc<Controllers>,
    outcomes: Memo<Key, Result<Tried, Failure>>,
    permits: Arc<FairSemaphore>,
}

impl Trials {
    pub(super) fn new(controllers: Arc<Controllers>) -> Self {
        Self {
            controllers,
            outcomes: Memo::new(MOST_REMEMBERED),
            permits: FairSemaphore::new(AT_ONCE_FOR_EACH_NAMESPACE, AT_ONCE_IN_ALL),
        }
    }

    pub(super) async fn try_out(
        &self,
        cluster: &str,
        token: &Token,
        draft: &Draft,
        submitter: &str,
    ) -> Result<Tried, Status> {
        let ask = async {
            let _permit = self.permits.take(&draft.namespace).await;
            let outcome = self.ask(cluster, token, draft, submitter).await;
            let life = outcome.as_ref().map_or(Duration::ZERO, |_| KEEP);
            (outcome, Instant::now() + life)
        };
        match self
            .outcomes
            .get((cluster.into(), token.hash(), draft.trial_key), ask)
            .await
        {
            Ok(tried) => Ok(tried),
            Err(Failure::Unanswered) => Err(Status::unavailable(
                "the manifest cannot be checked with Kubernetes now; try again",
            )),
            Err(Failure::Refused(faults)) => {
                let code = match faults.iter().all(|fault| fault.forbidden) {
                    true => Code::FailedPrecondition,
                    false => Code::InvalidArgument,
                };
                let faults = faults
                    .iter()
                    .map(|it| (draft.field(it.part, &it.field), &it.description));
                Err(violated(code, faults))
            }
        }
    }

    async fn ask(
        &self,
        cluster: &str,
        token: &Token,
        draft: &Draft,
        submitter: &str,
    ) -> Result<Tried, Failure> {
        let request = internal::PrepareRequest {
            token: if cluster == self.controllers.home_cluster {
                token.secret().into()
            } else {
                String::new()
            },
            namespace: draft.namespace.clone(),
            name: draft.first_name(),
            manifest: Some(draft.manifest.clone()),
        };
        let unanswered = |why: &str| {
            tracing::warn!(why, "the controller did not try a manifest");
            Failure::Unanswered
        };
        let channel = self
            .controllers
            .of(cluster)
            .await
            .map_err(|status| unanswered(status.message()))?;
        let mut controller = ManifestsClient::new(channel)
            .max_decoding_message_size(sluice_runtime::MAX_MESSAGE_BYTES);
        let answer = controller.prepare(request).await;
        let answer = answer
            .map_err(|status| unanswered(status.message()))?
            .into_inner();
        if !answer.faults.is_empty() {
            return Err(Failure::Refused(answer.faults));
        }
        let spec = JobSpec::try_from(answer.spec.ok_or_else(|| unanswered("it gave no spec"))?);
        let mut spec = spec.map_err(|error| unanswered(&error.to_string()))?;
        spec.submitter = submitter.into();
        Ok(Tried::of(spec))
    }
}
