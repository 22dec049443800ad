//! Writing events and statuses. Whoever asked for one that fails asks again, unless it is an event.

use std::time::Duration;

use k8s_openapi::{
    api::core::v1::{self as core, EventSource, ObjectReference, Pod},
    apimachinery::pkg::apis::meta::v1::{self as meta, ObjectMeta},
    jiff::Timestamp,
};
use kube::{
    Api, Client,
    api::{Patch, PatchParams, PostParams},
    core::Request,
};
use serde_json::{Value, json};
use sluice_controller_core::{
    request::{Call, Outcome, StatusWrite, is_alarm},
    rfc3339,
};
use sluice_model::{Namespace, PodRef, Reason, ReasonCode, Time};
use sluice_workloads::{ObjectRef, keys::SCHEDULER_NAME};

use super::{WriteError, deletion_of, objects};

const TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) async fn perform(client: &Client, write: &StatusWrite) -> Outcome {
    let namespace = &write.namespace;
    for call in &write.calls {
        let outcome = tokio::time::timeout(TIMEOUT, make(client, namespace, call)).await;
        match outcome.unwrap_or(Err(WriteError::TimedOut)) {
            Ok(()) => continue,
            Err(WriteError::Overtaken) => {}
            Err(problem) => {
                let (kind, name) = subject(call);
                tracing::warn!(kind, %namespace, name, %problem, "cannot write an event or a status");
            }
        }
        return Outcome::Failed;
    }
    Outcome::Done
}

/// The kind and name of the object that a call is about.
fn subject(call: &Call) -> (&str, &str) {
    match call {
        Call::Event { object, .. } | Call::Delete(object) => (object.kind.kind, &object.name),
        Call::Unscheduled { pod, .. } => ("Pod", &pod.name),
        Call::Create(kind, object) => (
            kind.kind,
            object["metadata"]["name"].as_str().unwrap_or_default(),
        ),
        Call::Merge(kind, name, _)
        | Call::MergeStatus(kind, name, _)
        | Call::MergeAnyStatus(kind, name, _)
        | Call::ReplaceStatus(kind, name, _)
        | Call::Apply { kind, name, .. } => (kind.kind, name),
    }
}

async fn make(client: &Client, namespace: &Namespace, call: &Call) -> Result<(), WriteError> {
    let (objects, params) = (|kind: &_| objects(*kind, namespace), PatchParams::default());
    let request = match call {
        Call::Event { object, reason, at } => {
            let events = Api::namespaced(client.clone(), namespace.as_str());
            events
                .create(
                    &PostParams::default(),
                    &event(namespace, object, reason, *at),
                )
                .await?;
            return Ok(());
        }
        Call::Unscheduled {
            pod,
            reason,
            why,
            at,
        } => {
            let pods = Api::namespaced(client.clone(), namespace.as_str());
            return Ok(unscheduled(&pods, pod, reason, why, *at).await?);
        }
        Call::Create(kind, object) => {
            objects(kind).create(&PostParams::default(), object.to_string().into())?
        }
        Call::Delete(ObjectRef { kind, name, uid }) => {
            objects(kind).delete(name, &deletion_of(uid))?
        }
        Call::Merge(kind, name, patch) => {
            objects(kind).patch(name, &params, &Patch::Merge(patch))?
        }
        Call::MergeStatus(kind, name, patch) => {
            objects(kind).patch_subresource("status", name, &params, &Patch::Merge(patch))?
        }
        Call::MergeAnyStatus(kind, name, patch) => {
            return merge_any_status(client, &objects(kind), name, patch).await;
        }
        Call::ReplaceStatus(kind, name, status) => {
            let patch =
                serde_json::from_value(json!([{"op": "add", "path": "/status", "value": status}]));
            let patch = Patch::<()>::Json(patch.map_err(kube::Error::SerdeError)?);
            objects(kind).patch_subresource("status", name, &params, &patch)?
        }
        Call::Apply {
            kind,
            name,
            object,
            status,
        } => {
            let (objects, params) = (objects(kind), PatchParams::apply(SCHEDULER_NAME).force());
            let written: Value = client
                .request(objects.patch(name, &params, &Patch::Apply(object))?)
                .await?;
            let mut fields = status.as_object().into_iter().flatten();
            if fields.all(|(field, value)| written["status"][field] == *value) {
                return Ok(());
            }
            return merge_any_status(client, &objects, name, &json!({"status": status})).await;
        }
    };
    client.request_text(request).await?;
    Ok(())
}

/// Some releases of other projects' CRDs have no status subresource.
async fn merge_any_status(
    client: &Client,
    objects: &Request,
    name: &str,
    patch: &Value,
) -> Result<(), WriteError> {
    let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
    match client
        .request_text(objects.patch_subresource("status", name, &params, &patch)?)
        .await
    {
        Err(kube::Error::Api(status)) if status.code == 404 => {
            client
                .request_text(objects.patch(name, &params, &patch)?)
                .await?
        }
        outcome => outcome?,
    };
    Ok(())
}

fn event(namespace: &Namespace, object: &ObjectRef, reason: &Reason, at: Time) -> core::Event {
    use ReasonCode::{
        ClaimNotReady, DependencyCycle, InvalidKey, OverLimit, QueueForbidden, UnknownPool,
        UnknownQueue, Unsatisfiable, Unsupported,
    };
    let code = reason.code;
    let needs_a_person = matches!(
        code,
        DependencyCycle
            | OverLimit
            | QueueForbidden
            | UnknownQueue
            | ClaimNotReady
            | InvalidKey
            | UnknownPool
            | Unsatisfiable
            | Unsupported
    );
    let level = match needs_a_person || is_alarm(code) {
        true => "Warning",
        false => "Normal",
    };
    let now = Timestamp::from_millisecond(at.0).ok().map(meta::Time);
    core::Event {
        metadata: ObjectMeta {
            generate_name: Some(format!("{SCHEDULER_NAME}-")),
            ..ObjectMeta::default()
        },
        involved_object: ObjectReference {
            api_version: Some(object.kind.api_version.into()),
            kind: Some(object.kind.kind.into()),
            namespace: Some(namespace.to_string()),
            name: Some(object.name.to_string()),
            uid: Some(object.uid.to_string()),
            ..ObjectReference::default()
        },
        type_: Some(level.into()),
        reason: Some(code.to_string()),
        message: Some(reason.message().into()),
        source: Some(EventSource {
            component: Some(SCHEDULER_NAME.into()),
            host: None,
        }),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..core::Event::default()
    }
}

/// The version keeps it from marking a pod that has been bound meanwhile.
async fn unscheduled(
    pods: &Api<Pod>,
    pod: &PodRef,
    reason: &str,
    why: &Reason,
    at: Time,
) -> kube::Result<()> {
    let Some(current) = pods.get_opt(&pod.name).await? else {
        return Ok(());
    };
    let conditions = current.status.and_then(|status| status.conditions);
    let old = (conditions.iter().flatten()).find(|it| it.type_ == "PodScheduled");
    if current.metadata.uid.as_deref() != Some(pod.uid.as_str())
        || current.spec.is_some_and(|spec| spec.node_name.is_some())
        || old.is_some_and(|it| it.reason.as_deref() == Some(reason))
    {
        return Ok(());
    }
    let mut condition = json!({
        "type": "PodScheduled", "status": "False", "reason": reason, "message": why.message(),
    });
    if old.is_none() {
        condition["lastTransitionTime"] = rfc3339(at).into();
    }
    let patch = Patch::Strategic(json!({
        "metadata": {"resourceVersion": current.metadata.resource_version},
        "status": {"conditions": [condition]},
    }));
    let params = PatchParams::default();
    pods.patch_status(&pod.name, &params, &patch)
        .await
        .map(drop)
}
