//! Carrying out one step. Each is safe to repeat, and to abandon.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams},
};
use serde_json::{Value, json};
use sluice_model::{NodeName, PodUid, Reason, ReasonCode, Trace};
use sluice_proto::internal::{self, KeptPod, Partition};
use sluice_runtime::{deletion_of, explain, fair::Permits, job_span, spans};
use sluice_workloads::text;
use tokio::time::timeout;
use tonic::{Code, Request};

use super::{
    Bridge,
    ordered::Ordered,
    resolve::{self, Problem, RecentReads},
    status::Update,
};
use crate::Settings;

/// Longer than the bridge or an admission webhook may take to answer.
const TIMEOUT: Duration = Duration::from_secs(35);
/// Enough to keep the bridge's `sbatch`es busy.
const MOST_SUBMISSIONS: usize = 16;

#[derive(Debug)]
pub(super) enum Step {
    CreateNode(Value),
    PatchNode(NodeName, Value),
    PatchNodeStatus(NodeName, Value),
    DeleteNode(NodeName),

    /// With the pods in the order of their slots.
    Submit(Arc<Ordered>, Vec<Arc<Pod>>, Option<Partition>),
    Release(String, u32),
    Stop(PodUid, u32),
    Report(Arc<Pod>, Box<Update>),
    /// Completes the deletion of a pod that has stopped.
    Delete(Arc<Pod>),
    Acknowledge(String),
    Remove(KeptPod),
}

pub(super) enum Outcome {
    Done,
    Failed,
    /// Nothing was submitted, because of these pods.
    Held(Vec<(PodUid, Problem)>),
    Released(String, u32),
    Stopped(u32),
    Written(Box<Pod>),
    Removed,
}

/// Takes steps, within limits on how many run at once.
pub(super) struct Executor {
    pub(super) settings: Arc<Settings>,
    pub(super) client: Client,
    pub(super) bridge: Bridge,
    recent: RecentReads,
    writes: Permits,
    submissions: Permits,
}

impl Executor {
    pub(super) fn new(settings: Arc<Settings>, client: Client, bridge: Bridge) -> Self {
        Self {
            recent: RecentReads::default(),
            writes: Permits::new(settings.concurrent_writes),
            submissions: Permits::new(MOST_SUBMISSIONS),
            settings,
            client,
            bridge,
        }
    }

    pub(super) async fn take(&self, step: Step) -> Outcome {
        let _turn = match &step {
            Step::Submit(ordered, pods, partition) => {
                let _turn = self
                    .submissions
                    .acquire(ordered.key.namespace.as_str())
                    .await;
                let span = job_span!(
                    ordered.trace,
                    "submit to Slurm",
                    otel.kind = "client",
                    k8s.namespace.name = ordered.key.namespace.as_str(),
                    sluice.launch = &*ordered.launch.name,
                );
                let trace = spans::trace_of(&span).or(ordered.trace);
                let outcome = Box::pin(self.submit(ordered, pods, partition.as_ref(), trace)).await;
                if !matches!(outcome, Outcome::Done) {
                    spans::fail(&span, "not submitted");
                }
                return outcome;
            }

            Step::Report(pod, _) | Step::Delete(pod) => {
                self.writes.acquire(text(&pod.metadata.namespace)).await
            }
            // No tenant's webhook sees these, so they share one line.
            _ => self.writes.acquire("").await,
        };
        let outcome = timeout(TIMEOUT, Box::pin(self.perform(step))).await;
        let error = match outcome.unwrap_or_else(|late| Err(late.into())) {
            Ok(outcome) => return outcome,
            Err(error) => error,
        };
        match error.downcast_ref() {
            // The object has changed or gone, which a watch will show.
            Some(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found() => {}
            Some(error) => tracing::warn!(problem = explain(error), "a write failed"),
            None => tracing::warn!(%error, "a call failed"),
        }
        Outcome::Failed
    }

    fn pods(&self, namespace: Option<&str>) -> Api<Pod> {
        Api::namespaced(self.client.clone(), namespace.unwrap_or_default())
    }

    async fn perform(&self, step: Step) -> anyhow::Result<Outcome> {
        let (nodes, mut bridge) = (Api::<Node>::all(self.client.clone()), self.bridge.clone());
        let params = PatchParams::default();
        match step {
            Step::CreateNode(node) => {
                let node = serde_json::from_value(node)?;
                nodes.create(&PostParams::default(), &node).await?;
            }
            Step::PatchNode(name, patch) => {
                let patch = Patch::Merge(patch);
                nodes.patch(name.as_str(), &params, &patch).await?;
            }
            Step::PatchNodeStatus(name, patch) => {
                let patch = Patch::Merge(patch);
                nodes.patch_status(name.as_str(), &params, &patch).await?;
            }
            Step::DeleteNode(name) => {
                (nodes.delete(name.as_str(), &DeleteParams::default())).await?;
            }

            Step::Submit(..) => {}
            Step::Release(name, id) => {
                let request = internal::ReleaseRequest { name: name.clone() };
                bridge.release(request).await?;
                return Ok(Outcome::Released(name, id));
            }
            Step::Stop(uid, grace_seconds) => {
                let uid = uid.to_string();
                bridge
                    .stop(internal::StopRequest { uid, grace_seconds })
                    .await?;
                return Ok(Outcome::Stopped(grace_seconds));
            }
            Step::Report(pod, update) => return self.report(&pod, &update).await,
            Step::Delete(pod) => {
                let params = deletion_of(text(&pod.metadata.uid)).grace_period(0);
                let pods = self.pods(pod.metadata.namespace.as_deref());
                pods.delete(&pod.name_any(), &params).await?;
            }
            Step::Acknowledge(name) => {
                bridge
                    .acknowledge(internal::AcknowledgeRequest { name })
                    .await?;
            }
            Step::Remove(KeptPod {
                uid,
                namespace,
                name,
            }) => {
                // Removal kills the pod, so a watch's silence is not proof enough.
                let pod = self.pods(Some(&namespace)).get_opt(&name).await?;
                if pod.is_some_and(|pod| pod.metadata.uid.as_ref() == Some(&uid)) {
                    return Ok(Outcome::Failed);
                }
                bridge.remove(internal::RemoveRequest { uid }).await?;
                return Ok(Outcome::Removed);
            }
        }
        Ok(Outcome::Done)
    }

    /// Names the version that it was decided on, so that it cannot overwrite an ending.
    async fn report(&self, pod: &Pod, update: &Update) -> anyhow::Result<Outcome> {
        let set = |path: &str, value: Value| json!({"op": "add", "path": path, "value": value});
        let patch = Patch::<()>::Json(serde_json::from_value(json!([
            set(
                "/metadata/resourceVersion",
                json!(pod.metadata.resource_version)
            ),
            set("/metadata/annotations", json!(update.annotations)),
            set("/status", json!(update.status)),
        ]))?);
        let (pods, name) = (self.pods(pod.metadata.namespace.as_deref()), pod.name_any());
        let mut pod = (pods.patch_status(&name, &PatchParams::default(), &patch)).await?;
        pod.metadata.managed_fields = None;
        Ok(Outcome::Written(pod.into()))
    }

    async fn submit(
        &self,
        ordered: &Ordered,
        pods: &[Arc<Pod>],
        partition: Option<&Partition>,
        trace: Option<Trace>,
    ) -> Outcome {
        let all = |problem: Problem| {
            let pods = ordered.launch.pods.values();
            Outcome::Held(pods.map(|pod| (pod.uid.clone(), problem.clone())).collect())
        };
        let refused = |why: &str| all(Problem::Refused(Reason::new(ReasonCode::SlurmRefused, why)));
        let Some(partition) = partition else {
            return refused("Slurm no longer has the pool's partition");
        };
        let request = resolve::launch(
            &self.client,
            &self.recent,
            &self.settings,
            ordered,
            pods,
            partition,
        );
        let mut request = match request.await {
            Ok(request) => Request::new(request),
            Err(problems) => return Outcome::Held(problems),
        };
        if let Some(parent) = trace.and_then(|trace| trace.to_string().parse().ok()) {
            request.metadata_mut().insert("traceparent", parent);
        }
        let why = match timeout(TIMEOUT, self.bridge.clone().submit(request)).await {
            Ok(Ok(_)) => return Outcome::Done,
            Ok(Err(status))
                if matches!(status.code(), Code::InvalidArgument | Code::OutOfRange) =>
            {
                return refused(status.message());
            }
            Ok(Err(status)) => status.message().to_owned(),
            Err(_) => "the bridge did not answer in time".to_owned(),
        };
        let message = format!("it is not submitted yet: {why}");
        all(Problem::Waits(Reason::new(
            ReasonCode::SlurmPending,
            message,
        )))
    }
}
