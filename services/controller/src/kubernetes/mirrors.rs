//! Writing PodGroups' statuses, FluxJobs, and the conditions of waiting pods.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    api::{DynamicObject, Patch, PatchParams},
};
use serde_json::{Value, json};
use sluice_model::{Namespace, PodRef, PodUid, Reason, ReasonCode, SubmitStatus};
use sluice_workloads::{flux_job, keys::SCHEDULER_NAME};

use super::{events, explain, resource, stamp};
use crate::{
    index::Mirror,
    notices::{Event, Object},
};

const TIMEOUT: Duration = Duration::from_secs(5);

/// Returns the pod whose condition is still to be written. Watches show what else is.
pub(crate) async fn write(client: Client, mirror: Mirror) -> Option<PodUid> {
    let problem = match tokio::time::timeout(TIMEOUT, perform(client, &mirror)).await {
        Ok(Ok(())) => return None,
        Ok(Err(kube::Error::Api(status))) if matches!(status.code, 404 | 409) => None,
        Ok(Err(error)) => Some(explain(&error)),
        Err(elapsed) => Some(elapsed.to_string()),
    };
    let (kind, namespace, name) = match &mirror {
        Mirror::PodGroup {
            namespace, object, ..
        }
        | Mirror::TaskResource {
            namespace, object, ..
        } => (object.kind, namespace, &*object.name),
        Mirror::Unscheduled { namespace, pod, .. } => ("Pod", namespace, &*pod.name),
        Mirror::FluxJob { id, .. } | Mirror::RefuseFluxJob(id, _) => {
            (flux_job::KIND, &id.0, &*id.1)
        }
    };
    if let Some(problem) = problem {
        tracing::warn!(kind, %namespace, name, problem, "cannot write a job's status");
    }
    match mirror {
        Mirror::Unscheduled { pod, .. } => Some(pod.uid),
        _ => None,
    }
}

async fn perform(client: Client, mirror: &Mirror) -> kube::Result<()> {
    let api = |namespace: &Namespace, api_version, kind| {
        let resource = resource(api_version, kind);
        Api::<DynamicObject>::namespaced_with(client.clone(), namespace.as_str(), &resource)
    };
    let flux_jobs = |namespace| api(namespace, flux_job::API_VERSION, flux_job::KIND);
    match mirror {
        Mirror::PodGroup {
            namespace,
            object,
            status,
        } => {
            let api = api(namespace, object.api_version, object.kind);
            let patch = json!({"metadata": {"uid": object.uid}, "status": status});
            patch_status(&api, &object.name, patch).await
        }
        Mirror::TaskResource {
            namespace,
            object,
            version,
            status,
        } => {
            let api = api(namespace, object.api_version, object.kind);
            let patch =
                Patch::Merge(json!({"metadata": {"resourceVersion": version}, "status": status}));
            api.patch(&object.name, &PatchParams::default(), &patch)
                .await
                .map(drop)
        }
        Mirror::Unscheduled {
            namespace,
            pod,
            reason,
            why,
        } => {
            let pods = Api::namespaced(client.clone(), namespace.as_str());
            unscheduled(&pods, pod, reason, why).await
        }
        Mirror::FluxJob { id, spec, status } => {
            let (api, name) = (flux_jobs(&id.0), &id.1);
            if let Some((owner, spec)) = spec {
                let params = PatchParams::apply(SCHEDULER_NAME).force();
                let whole = Patch::Apply(flux_job(name, owner, spec));
                let written = api.patch(name, &params, &whole).await?;
                if written.data["status"]["submitStatus"] == *status {
                    return Ok(());
                }
            }
            patch_status(&api, name, json!({"status": {"submitStatus": status}})).await
        }
        Mirror::RefuseFluxJob((namespace, name), uid) => {
            let status = json!({"submitStatus": SubmitStatus::Error.as_str()});
            let patch = json!({"metadata": {"uid": uid}, "status": status});
            patch_status(&flux_jobs(namespace), name, patch).await?;
            let object = Object {
                api_version: flux_job::API_VERSION,
                kind: flux_job::KIND,
                name: name.as_str().into(),
                uid: uid.clone(),
            };
            let why = "a FluxJob written by hand runs nothing: \
                       create the Pod or Job, and Sluice writes its FluxJob";
            let event = Event {
                namespace: namespace.clone(),
                object,
                reason: Reason::new(ReasonCode::Unsupported, why),
            };
            events::record(client.clone(), event).await;
            Ok(())
        }
    }
}

/// Some releases of these CRDs have no status subresource.
async fn patch_status(api: &Api<DynamicObject>, name: &str, patch: Value) -> kube::Result<()> {
    let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
    match api.patch_status(name, &params, &patch).await {
        Err(kube::Error::Api(status)) if status.code == 404 => {
            api.patch(name, &params, &patch).await.map(drop)
        }
        outcome => outcome.map(drop),
    }
}

fn flux_job(name: &str, owner: &Object, spec: &flux_job::Spec) -> Value {
    let owner = json!({
        "apiVersion": owner.api_version, "kind": owner.kind, "name": owner.name, "uid": owner.uid,
    });
    let labels = json!({flux_job::MANAGED_BY: SCHEDULER_NAME});
    json!({
        "apiVersion": flux_job::API_VERSION, "kind": flux_job::KIND,
        "metadata": {"name": name, "labels": labels, "ownerReferences": [owner]},
        "spec": spec,
    })
}

/// The version keeps it from marking a pod that has been bound meanwhile.
async fn unscheduled(
    pods: &Api<Pod>,
    pod: &PodRef,
    reason: &str,
    why: &Reason,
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
        condition["lastTransitionTime"] = stamp().into();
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
