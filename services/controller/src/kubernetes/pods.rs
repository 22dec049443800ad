//! Reading and deleting one pod. Each call names its UID, so it cannot touch a namesake.

use kube::{
    Client,
    api::{DeleteParams, GetParams, Preconditions},
    core::Request,
};
use serde_json::Value;
use sluice_controller_core::request::Eviction;
use sluice_model::PodRef;

use super::WriteError;

pub(super) async fn read(
    client: &Client,
    pods: &Request,
    pod: &PodRef,
) -> Result<Value, WriteError> {
    let request = pods.get(&pod.name, &GetParams::default())?;
    let current: Value = client.request(request).await?;
    let is_same = current["metadata"]["uid"] == pod.uid.as_str();
    is_same.then_some(current).ok_or(WriteError::Overtaken)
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
