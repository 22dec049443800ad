//! Doing one cleanup. Each names its object's UID, so it cannot touch a namesake.

use kube::{
    Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use sluice_controller_core::request::{CleanupTask, Outcome, Target};
use sluice_workloads::{ObjectRef, keys};

use super::{WRITE_TIMEOUT, WriteError, deletion_of, objects};

pub(crate) async fn perform(client: &Client, task: &CleanupTask, target: &Target) -> Outcome {
    let outcome = tokio::time::timeout(WRITE_TIMEOUT, write(client, task, target)).await;
    match outcome.unwrap_or(Err(WriteError::TimedOut)) {
        Ok(()) => return Outcome::Done,
        Err(WriteError::Overtaken) => {}
        Err(error) => {
            tracing::warn!(namespace = %target.namespace, ?task, %error, "a write failed")
        }
    }
    Outcome::Failed
}

async fn write(client: &Client, task: &CleanupTask, target: &Target) -> Result<(), WriteError> {
    let ObjectRef { kind, name, uid } = &target.object;
    let objects = objects(*kind, &target.namespace);
    let request = match task {
        CleanupTask::ReleasePod(_) | CleanupTask::ReleaseJob(_) => {
            let metadata =
                json!({"uid": uid, "$deleteFromPrimitiveList/finalizers": [keys::RESULT]});
            let patch = Patch::Strategic(json!({"metadata": metadata}));
            objects.patch_metadata(name, &PatchParams::default(), &patch)?
        }
        CleanupTask::DeletePod(_) => objects.delete(name, &deletion_of(uid))?,
    };
    client.request_text(request).await?;
    Ok(())
}
