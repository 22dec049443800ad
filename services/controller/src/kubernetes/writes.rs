//! Carrying out one step of an order. Each names its object's UID, so it cannot touch a namesake.

use k8s_openapi::api::core::v1::ResourceQuota;
use kube::{
    Api, Client,
    api::{ListParams, Patch, PatchParams, PostParams},
    core::Request,
};
use serde_json::{Value, json};
use sluice_controller_core::{
    Object,
    request::{Eviction, JobRef, JobWrite, OrderWrite, Write},
};
use sluice_model::{Binding, Labels, QuotaCharge, WorkloadKey};
use sluice_workloads::{ObjectKind, headroom, keys::GATE, pin_patch};

use super::{
    WRITE_TIMEOUT, WriteError,
    disruption::disrupt,
    objects,
    pods::{evict, read},
};

/// Returns the Job as it now is, if it was a Job that was written.
pub(crate) async fn perform(
    client: &Client,
    order: &OrderWrite,
) -> Result<Option<Box<Object>>, WriteError> {
    let OrderWrite {
        key,
        write,
        annotations,
        ..
    } = order;
    let pods = objects(ObjectKind::POD, &key.namespace);
    let work = async {
        match write {
            Write::Bind(binding) => bind(client, &pods, binding, annotations).await?,
            Write::BindToSlurm(binding, is_gated) => {
                // Pinned, so that the default scheduler cannot take it once its gate is lifted.
                if *is_gated {
                    pin(client, &pods, binding, &Labels::new()).await?;
                }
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
            Write::Disrupt(write) => disrupt(client, &pods, write, order.at).await?,
            Write::Job(job, write) => {
                return Box::pin(patch_job(client, key, job, write)).await.map(Some);
            }
        }
        Ok(None)
    };
    let outcome = tokio::time::timeout(WRITE_TIMEOUT, work).await;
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

async fn patch_job(
    client: &Client,
    key: &WorkloadKey,
    job: &JobRef,
    write: &JobWrite,
) -> Result<Box<Object>, WriteError> {
    if let JobWrite::Resume(Some(charge)) = write {
        check_quotas(client, key, charge).await?;
    }
    let patch = serde_json::from_value(write.patch(job.kind, &key.id).into());
    let patch = Patch::<()>::Json(patch.map_err(kube::Error::SerdeError)?);
    let jobs = objects(job.kind.kind(), &key.namespace);
    Ok(client
        .request(jobs.patch(&job.name, &PatchParams::default(), &patch)?)
        .await?)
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
