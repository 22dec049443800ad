//! Carrying out one write. Each names its object's UID, so it cannot touch a namesake.

use std::time::Duration;

use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Pod, ResourceQuota},
};
use kube::{
    Api, Client, Resource,
    api::{DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams, Preconditions},
    core::Request,
};
use serde_json::{Value, json};
use sluice_model::{Binding, Labels, PodRef, QuotaCharge, Reason, WorkloadKey};
use sluice_workloads::{
    headroom,
    keys::{GATE, SUSPENSION, SuspendMark},
    lasting_tolerations, pin_patch,
};

use super::{disruption::disrupt, explain};
use crate::{
    index::Eviction,
    orders::{EXPIRED, JobWrite, Write},
};

/// Longer than one admission webhook may take, so that a write is seldom given up and then lands.
const TIMEOUT: Duration = Duration::from_secs(35);

/// Trying again may help with each, for as long as the order stands.
#[derive(Debug, thiserror::Error)]
pub(crate) enum WriteError {
    #[error("the object has changed or gone, which the watch will show")]
    Overtaken,
    #[error("{0}")]
    NoRoom(Reason),
    #[error("the API server did not answer in time")]
    TimedOut,
    #[error("{}", explain(.0))]
    Failed(kube::Error),
}

impl From<kube::Error> for WriteError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) if matches!(status.code, 404 | 409) => Self::Overtaken,
            other => Self::Failed(other),
        }
    }
}

impl From<kube::core::request::Error> for WriteError {
    fn from(error: kube::core::request::Error) -> Self {
        Self::Failed(kube::Error::BuildRequest(error))
    }
}

/// Returns the Job as it now is, if it was a Job that was written.
pub(crate) async fn perform(
    client: &Client,
    key: &WorkloadKey,
    write: &Write,
    annotations: &Labels,
) -> Result<Option<Box<Job>>, WriteError> {
    let pods = Request::new(Pod::url_path(&(), Some(key.namespace.as_str())));
    let work = async {
        match write {
            Write::Bind(binding) => bind(client, &pods, binding, annotations).await?,
            Write::BindToSlurm(binding) => {
                ready_for_slurm(client, &pods, binding).await?;
                bind(client, &pods, binding, annotations).await?;
            }
            Write::Pin(binding) => pin(client, &pods, binding, annotations).await?,
            Write::Confirm { pod, is_gated } => {
                refuse_if_placed(&read(client, &pods, pod).await?, *is_gated)?;
            }
            Write::Evict(pod, how) => evict(client, &pods, pod, *how, None).await?,
            Write::Hurry(pod, seconds) => {
                evict(client, &pods, pod, Eviction::Graceful, Some(*seconds)).await?;
            }
            Write::Disrupt(write) => disrupt(client, &pods, write).await?,
            Write::Job(name, write) => {
                return Box::pin(patch_job(client, key, name, write))
                    .await
                    .map(Some);
            }
        }
        Ok(None)
    };
    let outcome = tokio::time::timeout(TIMEOUT, work).await;
    outcome.unwrap_or(Err(WriteError::TimedOut))
}

async fn bind(
    client: &Client,
    pods: &Request,
    binding: &Binding,
    annotations: &Labels,
) -> Result<(), WriteError> {
    let Binding { pod, node, .. } = binding;
    let mut body = json!({
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": pod.name, "uid": pod.uid.as_str()},
        "target": {"kind": "Node", "name": node.as_str()},
    });
    if !annotations.is_empty() {
        body["metadata"]["annotations"] = json!(annotations);
    }
    let (params, body) = (PostParams::default(), body.to_string().into());
    let request = pods.create_subresource("binding", &pod.name, &params, body)?;
    client.request_text(request).await?;
    Ok(())
}

async fn read(client: &Client, pods: &Request, pod: &PodRef) -> Result<Value, WriteError> {
    let request = pods.get(&pod.name, &GetParams::default())?;
    let current: Value = client.request(request).await?;
    let is_same = current["metadata"]["uid"] == pod.uid.as_str();
    is_same.then_some(current).ok_or(WriteError::Overtaken)
}

fn refuse_if_placed(pod: &Value, was_gated: bool) -> Result<(), WriteError> {
    let spec = &pod["spec"];
    let mut gates = spec["schedulingGates"].as_array().into_iter().flatten();
    let is_pinned = was_gated && !gates.any(|gate| gate["name"] == GATE);
    match is_pinned || !spec["nodeName"].is_null() {
        true => Err(WriteError::Overtaken),
        false => Ok(()),
    }
}

async fn pin(
    client: &Client,
    pods: &Request,
    binding: &Binding,
    annotations: &Labels,
) -> Result<(), WriteError> {
    let Binding { pod, node, .. } = binding;
    let current = read(client, pods, pod).await?;
    let mut patch = pin_patch(&current, node).ok_or(WriteError::Overtaken)?;
    for (key, value) in annotations {
        patch["metadata"]["annotations"][key] = value.as_str().into();
    }
    let request = pods.patch(&pod.name, &PatchParams::default(), &Patch::Merge(patch))?;
    client.request_text(request).await?;
    Ok(())
}

/// A gated pod is pinned too, so that the default scheduler cannot take it before it is bound.
async fn ready_for_slurm(
    client: &Client,
    pods: &Request,
    binding: &Binding,
) -> Result<(), WriteError> {
    let Binding { pod, node, .. } = binding;
    let current = read(client, pods, pod).await?;
    let mut patch = pin_patch(&current, node).unwrap_or_default();
    if let Some(tolerations) = lasting_tolerations(&current["spec"]["tolerations"]) {
        patch["metadata"]["resourceVersion"] = current["metadata"]["resourceVersion"].clone();
        patch["spec"]["tolerations"] = tolerations;
    }
    if !patch.is_null() {
        let request = pods.patch(&pod.name, &PatchParams::default(), &Patch::Merge(patch))?;
        client.request_text(request).await?;
    }
    Ok(())
}

/// Refuses a pod that succeeded before anybody asked it to stop, so that the watch shows that first.
pub(super) fn refuse_if_succeeded(pod: &Value) -> Result<(), WriteError> {
    match pod["status"]["phase"] == "Succeeded" && pod["metadata"]["deletionTimestamp"].is_null() {
        true => Err(WriteError::Overtaken),
        false => Ok(()),
    }
}

/// `grace_seconds` takes the place of the pod's own grace period.
pub(super) async fn evict(
    client: &Client,
    pods: &Request,
    pod: &PodRef,
    how: Eviction,
    grace_seconds: Option<u32>,
) -> Result<(), WriteError> {
    let mut resource_version = None;
    if how == Eviction::UnlessSucceeded {
        let current = read(client, pods, pod).await?;
        refuse_if_succeeded(&current)?;
        let version = current["metadata"]["resourceVersion"].as_str();
        resource_version = version.map(Into::into);
    }
    let params = DeleteParams {
        grace_period_seconds: (how == Eviction::Forced).then_some(0).or(grace_seconds),
        preconditions: Some(Preconditions {
            uid: Some(pod.uid.to_string()),
            resource_version,
        }),
        ..DeleteParams::default()
    };
    client
        .request_text(pods.delete(&pod.name, &params)?)
        .await?;
    Ok(())
}

async fn patch_job(
    client: &Client,
    key: &WorkloadKey,
    name: &str,
    write: &JobWrite,
) -> Result<Box<Job>, WriteError> {
    if let JobWrite::Resume(Some(charge)) = write {
        check_quotas(client, key, charge).await?;
    }
    let patch = serde_json::from_value(job_patch(key, write).into());
    let patch = Patch::<()>::Json(patch.map_err(kube::Error::SerdeError)?);
    let jobs = Api::<Job>::namespaced(client.clone(), key.namespace.as_str());
    Ok(jobs
        .patch(name, &PatchParams::default(), &patch)
        .await?
        .into())
}

/// The tests make it fail if the Job's user has suspended it meanwhile.
fn job_patch(key: &WorkloadKey, write: &JobWrite) -> Vec<Value> {
    let op = |op, path: &str, value: Value| json!({"op": op, "path": path, "value": value});
    let mark = format!("/metadata/annotations/{}", SUSPENSION.replace('/', "~1"));
    let switch = |from: SuspendMark, to: SuspendMark| {
        vec![
            op("test", &mark, from.as_str().into()),
            op("test", "/spec/suspend", (from == SuspendMark::Queue).into()),
            op("replace", &mark, to.as_str().into()),
            op(
                "replace",
                "/spec/suspend",
                (to == SuspendMark::Queue).into(),
            ),
        ]
    };
    let mut patch = vec![op("test", "/metadata/uid", (*key.id).into())];
    patch.extend(match write {
        JobWrite::Resume(_) => switch(SuspendMark::Queue, SuspendMark::Released),
        JobWrite::Suspend => switch(SuspendMark::Released, SuspendMark::Queue),
        JobWrite::Seize { has_annotations } => {
            let annotations = "/metadata/annotations";
            let mut ops = vec![op("test", "/spec/suspend", false.into())];
            if !has_annotations {
                ops.push(op("test", annotations, Value::Null));
                ops.push(op("add", annotations, json!({})));
            }
            ops.push(op("add", &mark, SuspendMark::Queue.as_str().into()));
            ops.push(op("replace", "/spec/suspend", true.into()));
            ops
        }
        JobWrite::Fail => {
            let mut ops = switch(SuspendMark::Queue, SuspendMark::Released);
            ops.push(op("add", "/spec/activeDeadlineSeconds", 0.into()));
            ops
        }
        JobWrite::Expire => vec![op(
            "add",
            "/spec/activeDeadlineSeconds",
            EXPIRED.as_secs().into(),
        )],
    });
    patch
}

/// Reads them afresh, since the watch may not yet show the pods of the Job that went before.
async fn check_quotas(
    client: &Client,
    key: &WorkloadKey,
    charge: &QuotaCharge,
) -> Result<(), WriteError> {
    let quotas = Api::<ResourceQuota>::namespaced(client.clone(), key.namespace.as_str());
    let quotas = quotas.list(&ListParams::default()).await?;
    let mut entries = quotas.iter().flat_map(headroom);
    let short = entries.find(|it| charge.under(&it.key) > it.left);
    short.map_or(Ok(()), |it| Err(WriteError::NoRoom(it.shortage(charge))))
}
