//! Has the controller try drafts on the cluster. Like drafts that come together share a trial.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use hashlink::LruCache;
use prost::Message;
use sluice_model::JobSpec;
use sluice_proto::v1::{self, manifests_client::ManifestsClient};
use tokio::sync::{Mutex, OnceCell};
use tonic::{Code, Status, transport::Channel};

use super::draft::Draft;
use crate::api::{access::Token, errors::violated};

/// How long a change of the cluster's policies may go unnoticed here. Pods meet them when created.
const KEEP: Duration = Duration::from_secs(1);
const MOST_REMEMBERED: usize = 1024;

#[derive(Clone)]
pub(super) struct Tried {
    pub(super) spec: Arc<JobSpec>,
    pub(super) encoded_spec: Arc<[u8]>,
}

/// The hashes of the caller's token and of the draft.
type Key = ([u8; 32], [u8; 32]);
type Passed = Arc<OnceCell<(Instant, Tried)>>;

pub(super) struct Trials {
    controller: ManifestsClient<Channel>,
    passed: Mutex<LruCache<Key, Passed>>,
}

impl Trials {
    pub(super) fn new(controller: Channel) -> Self {
        Self {
            controller: ManifestsClient::new(controller)
                .max_decoding_message_size(sluice_runtime::MAX_MESSAGE_BYTES),
            passed: Mutex::new(LruCache::new(MOST_REMEMBERED)),
        }
    }

    pub(super) async fn try_out(
        &self,
        token: &Token,
        draft: &Draft,
        submitter: &str,
    ) -> Result<Tried, Status> {
        let key = (token.hash(), draft.likeness);
        let cell = {
            let mut passed = self.passed.lock().await;
            let is_fresh = |cell: &Passed| cell.get().is_none_or(|(at, _)| at.elapsed() < KEEP);
            let cell = passed
                .get(&key)
                .cloned()
                .filter(is_fresh)
                .unwrap_or_default();
            passed.insert(key, cell.clone());
            cell
        };
        let ask = || async {
            self.ask(token, draft, submitter)
                .await
                .map(|it| (Instant::now(), it))
        };
        Ok(cell.get_or_try_init(ask).await?.1.clone())
    }

    async fn ask(&self, token: &Token, draft: &Draft, submitter: &str) -> Result<Tried, Status> {
        let request = v1::PrepareRequest {
            token: token.secret().into(),
            namespace: draft.namespace.clone(),
            name: draft.first_name(),
            manifest: Some(draft.manifest.clone()),
        };
        let unanswered = |why: &str| {
            tracing::warn!(why, "the controller did not try a manifest");
            Status::unavailable("the manifest cannot be checked with Kubernetes now; try again")
        };
        let answer = self.controller.clone().prepare(request).await;
        let answer = answer
            .map_err(|status| unanswered(status.message()))?
            .into_inner();
        if let Some(first) = answer.faults.first() {
            let code = if first.forbidden {
                Code::FailedPrecondition
            } else {
                Code::InvalidArgument
            };
            let faults = answer
                .faults
                .iter()
                .map(|it| (draft.field(it.part, &it.field), &it.description));
            return Err(violated(code, faults));
        }
        let spec = JobSpec::try_from(answer.spec.ok_or_else(|| unanswered("it gave no spec"))?);
        let mut spec = spec.map_err(|error| unanswered(&error.to_string()))?;
        spec.submitter = submitter.into();
        Ok(Tried {
            encoded_spec: v1::JobSpec::from(&spec).encode_to_vec().into(),
            spec: Arc::new(spec),
        })
    }
}
