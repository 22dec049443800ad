//! Telling a pod that it is being preempted.

use kube::{
    Client,
    api::{Patch, PatchParams},
    core::Request,
};
use serde_json::{Value, json};
use sluice_controller_core::{
    request::{Disrupt, grace_seconds},
    rfc3339,
};
use sluice_model::Time;

use super::{
    WriteError,
    pods::{evict, refuse_if_succeeded},
};

/// What kube-scheduler writes, and so what `podFailurePolicy` rules and other tools look for.
const REASON: &str = "PreemptionByScheduler";
/// A Job's controller counts a deleted pod as a failure only while it has this.
const JOB_TRACKING: &str = "batch.kubernetes.io/job-tracking";

pub(super) async fn disrupt(
    client: &Client,
    pods: &Request,
    write: &Disrupt,
    at: Time,
) -> Result<(), WriteError> {
    let (name, uid) = (&*write.pod.name, write.pod.uid.as_str());
    let params = PatchParams::default();
    let condition = json!({
        "type": "DisruptionTarget",
        "status": "True",
        "reason": REASON,
        "message": write.reason.message(),
        "lastTransitionTime": rfc3339(at),
    });
    let patch = json!({"metadata": {"uid": uid}, "status": {"conditions": [condition]}});
    let request = pods.patch_subresource("status", name, &params, &Patch::Strategic(patch))?;
    let marked: Value = client.request(request).await?;
    if write.spare_retries {
        // Without the finalizer, its Job would not count a success either.
        refuse_if_succeeded(&marked)?;
        let metadata = json!({"uid": uid, "$deleteFromPrimitiveList/finalizers": [JOB_TRACKING]});
        let patch = Patch::Strategic(json!({"metadata": metadata}));
        let request = pods.patch(name, &params, &patch)?;
        client.request_text(request).await?;
    }
    if let Some(grace) = write.grace {
        let seconds = grace_seconds(grace);
        evict(client, pods, &write.pod, write.eviction, Some(seconds)).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests;
