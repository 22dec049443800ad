//! One change to one object. Each names the object's UID, so it cannot touch a namesake.

use std::{fmt, path::Path};

use anyhow::anyhow;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, Patch, PatchParams, Preconditions},
};
use serde_json::{Value, json};
use sluice_workloads::keys::{GATE, MANAGED, PIN, RESULT, SLURM_IN_USE, SUSPENSION};

use super::copy;
use crate::cluster::{Cluster, Object, explain};

/// A Job's controller counts a deleted pod as a failure only while it has this.
const JOB_TRACKING: &str = "batch.kubernetes.io/job-tracking";

/// In the order in which they are taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Action {
    Revoke,
    DeleteRules,
    OptOut,
    Unfinalize,
    DeleteNode,
    Ungate,
    DeletePod,
    Replace,
    LeaveSuspended,
    Resume,
}

impl Action {
    pub(super) fn plan(self) -> &'static str {
        match self {
            Self::Revoke => "delete the controller's role bindings, so that it can undo nothing",
            Self::DeleteRules => "delete the webhook's rules",
            Self::OptOut => "opt namespaces out",
            Self::Unfinalize => "remove Sluice's finalizers from pods, Jobs and nodes",
            Self::DeleteNode => "delete Slurm's idle virtual nodes",
            Self::Ungate => "lift Sluice's gate from pods",
            Self::DeletePod => "delete unbound pods that their owners make again, at no retry",
            Self::Replace => "replace other unbound pods and unstarted Jobs with copies",
            Self::LeaveSuspended => "hand held Jobs to their users, still suspended",
            Self::Resume => "resume Jobs that Sluice suspended",
        }
    }

    fn deed(self) -> &'static str {
        match self {
            Self::Revoke | Self::DeleteRules | Self::DeleteNode => "deleted",
            Self::OptOut => "opted out",
            Self::Unfinalize => "freed of its finalizer",
            Self::Ungate => "ungated",
            Self::DeletePod => "deleted, for its owner to make again",
            Self::Replace => "replaced with a copy",
            Self::LeaveSuspended => "left suspended",
            Self::Resume => "resumed",
        }
    }
}

pub(super) struct Step {
    pub(super) action: Action,
    pub(super) resource: ApiResource,
    pub(super) namespace: Option<String>,
    pub(super) name: String,
    pub(super) uid: Option<String>,
    /// The version that was surveyed.
    version: Option<String>,
}

impl Step {
    pub(super) fn new<K: Object>(action: Action, object: &K) -> Self {
        Self {
            action,
            resource: ApiResource::erase::<K>(&()),
            namespace: object.namespace(),
            name: object.name_any(),
            uid: object.uid(),
            version: object.resource_version(),
        }
    }

    /// Such as `pod team/render`.
    pub(super) fn subject(&self) -> String {
        let kind = self.resource.kind.to_lowercase();
        match &self.namespace {
            Some(namespace) => format!("{kind} {namespace}/{}", self.name),
            None => format!("{kind} {}", self.name),
        }
    }

    /// Whether it was taken. If the object has changed or gone, the next survey decides afresh.
    pub(super) async fn take(&self, cluster: &Cluster, save_dir: &Path) -> anyhow::Result<bool> {
        let client = cluster.client.clone();
        let api: Api<DynamicObject> = match &self.namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &self.resource),
            None => Api::all_with(client, &self.resource),
        };
        let patch = async |mut patch: Value| {
            patch["metadata"]["uid"] = json!(self.uid);
            let (params, patch) = (PatchParams::default(), Patch::Strategic(patch));
            api.patch(&self.name, &params, &patch).await
        };
        let without = |names: &[&str]| json!({"$deleteFromPrimitiveList/finalizers": names});
        let unmarked = json!({"annotations": {SUSPENSION: null}});
        let change = match self.action {
            Action::Replace => return copy::replace(&api, self, save_dir).await,
            Action::Revoke | Action::DeleteRules | Action::DeleteNode => {
                return settled(self.delete(&api, DeleteParams::default(), None).await);
            }
            // Both writes name a version, so a pod that has been bound since is left alone.
            Action::DeletePod => {
                let mut metadata = without(&[JOB_TRACKING]);
                metadata["resourceVersion"] = json!(self.version);
                let deletion = async {
                    let version = patch(json!({"metadata": metadata}))
                        .await?
                        .resource_version();
                    self.delete(&api, DeleteParams::default(), version).await
                };
                return settled(deletion.await);
            }
            Action::OptOut => json!({"metadata": {"labels": {MANAGED: null}}}),
            Action::Unfinalize => json!({"metadata": without(&[RESULT, SLURM_IN_USE])}),
            Action::Ungate => json!({
                "metadata": {"annotations": {PIN: null}},
                "spec": {"schedulingGates": [{"$patch": "delete", "name": GATE}]},
            }),
            Action::LeaveSuspended => json!({"metadata": unmarked}),
            Action::Resume => json!({"metadata": unmarked, "spec": {"suspend": false}}),
        };
        settled(patch(change).await)
    }

    pub(super) async fn delete(
        &self,
        api: &Api<DynamicObject>,
        params: DeleteParams,
        resource_version: Option<String>,
    ) -> kube::Result<()> {
        let params = params.preconditions(Preconditions {
            uid: self.uid.clone(),
            resource_version,
        });
        api.delete(&self.name, &params).await.map(drop)
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.subject(), self.action.deed())
    }
}

/// False if the object had changed or gone.
pub(super) fn settled<T>(outcome: kube::Result<T>) -> anyhow::Result<bool> {
    match outcome {
        Ok(_) => Ok(true),
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(false),
        Err(error) => Err(anyhow!(explain(&error))),
    }
}
