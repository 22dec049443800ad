//! Carrying out a plan. It decides nothing.

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::{
    api::core::v1::{Pod, Service},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{
    Client, Resource, ResourceExt,
    api::{DeleteParams, DynamicObject, Patch, PatchParams, PostParams, Preconditions},
    core::{ApiResource, Request},
};
use serde_json::{Value, json};

use crate::{
    decide::{Action, Event, Plan, Refusal, Snapshot, Target},
    ledger::{LEDGER, Ledger},
    status::Status,
};

const WRITES_AT_ONCE: usize = 8;
const COMPONENT: &str = "sluice-training";

#[derive(Debug)]
pub(crate) enum Failure {
    /// The job has changed or gone, which the watch will show.
    Overtaken,
    Refused(Refusal),
    Failed(kube::Error),
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) if matches!(status.code, 404 | 409) => Self::Overtaken,
            other => Self::Failed(other),
        }
    }
}

pub(crate) struct Executor<'a> {
    pub(crate) client: &'a Client,
    pub(crate) resource: ApiResource,
    pub(crate) seen: &'a Snapshot,
}

impl Executor<'_> {
    pub(crate) async fn execute(&self, plan: &Plan) -> Result<(), Failure> {
        self.record(plan).await?;
        for event in &plan.events {
            self.publish(event).await;
        }
        // Like actions go together, so that Services and the PodGroup exist before their pods.
        let rank = |action: &Action| match action {
            Action::Create(target, _) => Some(*target),
            _ => None,
        };
        let batches: Vec<_> = plan.actions.chunk_by(|a, b| rank(a) == rank(b)).collect();
        for batch in batches {
            let actions = stream::iter(batch).map(Ok);
            (actions.try_for_each_concurrent(WRITES_AT_ONCE, |action| self.act(action))).await?;
        }
        Ok(())
    }

    /// Each write carries the version that was read, so a stale plan goes no further.
    async fn record(&self, plan: &Plan) -> kube::Result<()> {
        let (job, jobs) = (&self.seen.job, self.request(Target::Job));
        let (name, params) = (job.name_any(), PatchParams::default());
        let mut version = job.resource_version();
        if plan.ledger != Ledger::of(job) {
            let annotations = json!({LEDGER: json!(plan.ledger).to_string()});
            let patch =
                json!({"metadata": {"resourceVersion": version, "annotations": annotations}});
            let request = jobs.patch(&name, &params, &Patch::Merge(patch));
            let request = request.map_err(kube::Error::BuildRequest)?;
            let written: DynamicObject = self.client.request(request).await?;
            version = written.resource_version();
        }
        if plan.status != Status::of(job) {
            let mut whole = json!(job);
            whole["metadata"]["resourceVersion"] = json!(version);
            whole["status"] = json!(plan.status);
            let body = whole.to_string().into();
            let request = jobs.replace_subresource("status", &name, &PostParams::default(), body);
            let request = request.map_err(kube::Error::BuildRequest)?;
            self.client.request_text(request).await?;
        }
        Ok(())
    }

    fn request(&self, target: Target) -> Request {
        let namespace = self.seen.job.metadata.namespace.as_deref();
        Request::new(match target {
            Target::Pod => Pod::url_path(&(), namespace),
            Target::Service => Service::url_path(&(), namespace),
            Target::Job => DynamicObject::url_path(&self.resource, namespace),
            Target::PodGroup => {
                let group = self.seen.gang.resource();
                group.map_or_else(String::new, |it| DynamicObject::url_path(&it, namespace))
            }
        })
    }

    async fn act(&self, action: &Action) -> Result<(), Failure> {
        let request = match action {
            Action::Create(target, object) => {
                (self.request(*target)).create(&PostParams::default(), object.to_string().into())
            }
            Action::Patch(target, id, patch) => {
                let mut patch = patch.clone();
                patch["metadata"]["uid"] = json!(id.uid);
                (self.request(*target)).patch(
                    &id.name,
                    &PatchParams::default(),
                    &Patch::Merge(patch),
                )
            }
            Action::Delete(target, id) => {
                let params = DeleteParams::background().preconditions(Preconditions {
                    uid: id.uid.clone(),
                    resource_version: None,
                });
                self.request(*target).delete(&id.name, &params)
            }
        };
        let request = request.map_err(kube::Error::BuildRequest)?;
        match (self.client.request_text(request).await, action) {
            (Ok(_), _) => Ok(()),
            (Err(kube::Error::Api(status)), Action::Create(..)) if status.code == 422 => {
                Err(Failure::Refused(Refusal::Invalid(status.message)))
            }
            (Err(kube::Error::Api(status)), Action::Create(..)) => {
                Err(Failure::Refused(Refusal::ForNow(status.message)))
            }
            (Err(kube::Error::Api(status)), _) if matches!(status.code, 404 | 409) => Ok(()),
            (Err(error), _) => Err(Failure::Failed(error)),
        }
    }

    /// An event is named after what it says, so saying it again adds nothing.
    async fn publish(&self, event: &Event) {
        let (job, now) = (&self.seen.job, Time(self.seen.now));
        let said = json!([
            job.uid(),
            Ledger::of(job).retries,
            event.reason,
            event.message
        ]);
        let hash = xxhash_rust::xxh3::xxh3_64(said.to_string().as_bytes());
        let body: Value = json!({
            "metadata": {"name": format!("{}.{hash:016x}", self.resource.plural)},
            "involvedObject": job.object_ref(&self.resource),
            "type": if event.is_warning { "Warning" } else { "Normal" },
            "reason": event.reason, "message": event.message,
            "source": {"component": COMPONENT},
            "firstTimestamp": now, "lastTimestamp": now, "count": 1,
        });
        let path =
            k8s_openapi::api::core::v1::Event::url_path(&(), job.metadata.namespace.as_deref());
        let request = Request::new(path).create(&PostParams::default(), body.to_string().into());
        if let Ok(request) = request
            && let Err(Failure::Failed(error)) =
                self.client.request_text(request).await.map_err(Into::into)
        {
            tracing::warn!(%error, "cannot write an event");
        }
    }
}
