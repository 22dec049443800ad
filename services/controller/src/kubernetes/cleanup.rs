//! Doing one chore. Each names its object's UID, so it cannot touch a namesake.

use std::time::Duration;

use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use kube::{
    Client, Resource,
    api::{Patch, PatchParams},
    core::Request,
};
use serde_json::json;
use sluice_workloads::keys;

use super::{deletion_of, writes::WriteError};
use crate::index::{Chore, Target};

const TIMEOUT: Duration = Duration::from_secs(35);

/// Returns the chore, and whether it was done.
pub(crate) async fn perform(client: Client, chore: Chore, target: Target) -> (Chore, bool) {
    let outcome = tokio::time::timeout(TIMEOUT, write(&client, &chore, &target)).await;
    let outcome = outcome.unwrap_or(Err(WriteError::TimedOut));
    match &outcome {
        Ok(()) | Err(WriteError::Overtaken) => {}
        Err(error) => {
            tracing::warn!(namespace = %target.namespace, ?chore, %error, "a write failed")
        }
    }
    (chore, outcome.is_ok())
}

async fn write(client: &Client, chore: &Chore, target: &Target) -> Result<(), WriteError> {
    let (namespace, name, uid) = (Some(target.namespace.as_str()), &target.name, &target.uid);
    let objects = Request::new(match chore {
        Chore::ReleaseJob(_) => Job::url_path(&(), namespace),
        Chore::ReleasePod(_) | Chore::DeletePod(_) => Pod::url_path(&(), namespace),
    });
    let request = match chore {
        Chore::ReleasePod(_) | Chore::ReleaseJob(_) => {
            let metadata =
                json!({"uid": uid, "$deleteFromPrimitiveList/finalizers": [keys::RESULT]});
            let patch = Patch::Strategic(json!({"metadata": metadata}));
            objects.patch_metadata(name, &PatchParams::default(), &patch)?
        }
        Chore::DeletePod(_) => objects.delete(name, &deletion_of(uid))?,
    };
    client.request_text(request).await?;
    Ok(())
}
